"""What a line search is: the objective along a ray, and Armijo's test of a step on it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.pytree import Pytree, require_instance
from jaxsl.runtime.precision import epsilon, inner, where
from jaxsl.solvers.function import Evaluate, Point

# Nocedal and Wright's c1 (Numerical Optimization, 2nd ed., section 3.1).
SUFFICIENT_DECREASE = 1e-4
# Enough halvings to cross the range of float32.
MAX_TRIALS = 100
# Hager and Zhang's 1 - 2 delta, with their delta of 0.1.
_MOST_REGAINED = 0.8


class Trial(NamedTuple):
    """The objective and its slope at one step length, with whatever else was computed there."""

    step: Array
    value: Array
    slope: Array
    point: Any = None


class Line(NamedTuple):
    """An objective along a ray. `magnitude` is the size of the terms that its value sums."""

    at: Callable[[Array], Trial]
    start: Trial
    magnitude: Array

    def improves(self, trial: Trial, decrease: ArrayLike = SUFFICIENT_DECREASE) -> Array:
        """Armijo's test: `f(t) <= f(0) + decrease * t * f'(0)`.

        Where rounding hides the change in value, the slope stands in for it: `f'(t) <= 0.8 |f'(0)|`
        (Hager and Zhang, SIAM Journal on Optimization 16, 2005, the approximate Wolfe condition).
        """
        change = trial.value - self.start.value
        is_hidden = jnp.abs(change) <= epsilon(change) ** 0.5 * self.magnitude
        by_slope = trial.slope <= jnp.maximum(-_MOST_REGAINED, 2 * decrease - 1) * self.start.slope
        by_value = change <= decrease * trial.step * self.start.slope
        return where(is_hidden, by_slope, by_value) & jnp.isfinite(change + trial.slope)


class LineSearch(Pytree):
    """A rule for the step length."""

    def search(self, line: Line, first: Array, active: Array) -> Trial:
        """Try steps from `first` on; `line.start` means that none improves."""
        raise NotImplementedError


def line_through(evaluate: Evaluate, point: Point, direction: Array) -> Line:
    def trial(step: Array, there: Point) -> Trial:
        return Trial(step, there.value, inner(there.gradient, direction), there)

    return Line(
        at=lambda step: trial(step, evaluate(point.x + step * direction)),
        start=trial(jnp.zeros_like(point.value), point),
        magnitude=point.magnitude,
    )


def require_line_search(line_search: Any) -> None:
    if line_search is not None:
        wanted = "None or Backtracking(), Wolfe() or Exact() from jaxsl.solvers"
        require_instance("line_search", line_search, LineSearch, wanted)
