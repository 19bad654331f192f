"""An objective at one point, and the line through it."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsl.runtime.precision import inner
from jaxsl.solvers.line_search import Line, Trial


class Point(NamedTuple):
    """The objective and its gradient at `x`.

    Attributes:
        magnitude: the size of the terms that `value` sums, which sets its rounding error.
        optimality: the size of the gradient, free of units where the problem allows.
    """

    x: Array
    value: Array
    gradient: Array
    magnitude: Array
    optimality: Array

    @property
    def finite(self) -> Array:
        return jnp.isfinite(self.value) & jnp.isfinite(self.gradient).all()


Evaluate = Callable[[Array], Point]


def line_through(evaluate: Evaluate, point: Point, direction: Array) -> Line:
    def trial(step: Array, there: Point) -> Trial:
        return Trial(step, there.value, inner(there.gradient, direction), there)

    return Line(
        at=lambda step: trial(step, evaluate(point.x + step * direction)),
        start=trial(jnp.zeros_like(point.value), point),
        magnitude=point.magnitude,
    )
