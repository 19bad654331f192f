"""Gradient descent."""

from dataclasses import KW_ONLY

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.pytree import POSITIVE, number, static
from jaxsl.solvers.backtracking import Backtracking
from jaxsl.solvers.first_order import FirstOrder
from jaxsl.solvers.function import Evaluate, Point
from jaxsl.solvers.line_search import LineSearch, line_through, require_line_search


class GradientDescent(FirstOrder):
    """`x - step * gradient`, in the user's coordinates.

    Boyd and Vandenberghe, Convex Optimization, algorithm 9.3.

    Args:
        step_size: alone, a fixed step. With a `line_search`, the first step tried each time.
        line_search: by default `Backtracking()`. With no `step_size`, it starts from twice the last
            step.

    >>> import jaxsl as sl
    >>> solver = GradientDescent(step_size=0.25, history=True)
    >>> sl.minimize(lambda x: x**2, 8.0, solver=solver)[1].history.params[:4].tolist()
    [8.0, 4.0, 2.0, 1.0]
    """

    _: KW_ONLY
    step_size: ArrayLike | None = number(POSITIVE, default=None)
    line_search: LineSearch | None = None
    max_iter: int = static(default=50_000)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_line_search(self.line_search)

    @property
    def descends(self) -> bool:
        return self.step_size is None or self.line_search is not None

    def first_memory(self, point: Point) -> Array:
        return jnp.full_like(point.value, 1 if self.step_size is None else self.step_size)

    def step(
        self, evaluate: Evaluate, point: Point, step: Array, active: Array
    ) -> tuple[Point, Array]:
        if not self.descends:
            # x <- x - t grad f(x)
            return evaluate(point.x - step * point.gradient), step
        # The same, with t from a search along that line.
        line = line_through(evaluate, point, -point.gradient)
        trial = (self.line_search or Backtracking()).search(line, step, active)
        next_step = 2 * trial.step if self.step_size is None else step
        return trial.point, next_step
