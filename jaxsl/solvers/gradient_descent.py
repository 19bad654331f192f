"""Gradient descent."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxsl.core.pytree import POSITIVE, number, static
from jaxsl.solvers.backtracking import Backtracking
from jaxsl.solvers.first_order import FirstOrder
from jaxsl.solvers.function import Evaluate, Point
from jaxsl.solvers.line_search import LineSearch, line_through, require_line_search


class _Memory(NamedTuple):
    guess: Array
    n_steps: Array


class GradientDescent(FirstOrder):
    """`x - step * gradient`, in the user's coordinates.

    Boyd and Vandenberghe, Convex Optimization, algorithm 9.3.

    Args:
        step_size: alone, a fixed step. With a `line_search`, the first step tried each time.
            It may be a schedule, such as optax's: a function of the number of steps taken.
        line_search: by default `Backtracking()`. With no `step_size`, it starts from twice the last
            step.

    >>> import jaxsl as sl
    >>> solver = GradientDescent(step_size=0.25, history=True)
    >>> sl.minimize(lambda x: x**2, 8.0, solver=solver)[1].history.params[:4].tolist()
    [8.0, 4.0, 2.0, 1.0]
    """

    _: KW_ONLY
    step_size: ArrayLike | Callable[[Array], ArrayLike] | None = number(
        POSITIVE, default=None, or_function=True
    )
    line_search: LineSearch | None = None
    max_iter: int = static(default=50_000)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_line_search(self.line_search)
        if callable(self.step_size) and not isinstance(self.step_size, Partial):
            vars(self)["step_size"] = Partial(self.step_size)

    @property
    def descends(self) -> bool:
        return self.step_size is None or self.line_search is not None

    def first_memory(self, point: Point) -> _Memory:
        return _Memory(jnp.ones_like(point.value), jnp.int32(0))

    def step(
        self, evaluate: Evaluate, point: Point, memory: _Memory, active: Array
    ) -> tuple[Point, _Memory]:
        size = self.step_size(memory.n_steps) if callable(self.step_size) else self.step_size
        step = memory.guess if size is None else jnp.full_like(point.value, size)
        count = memory.n_steps + 1
        if not self.descends:
            # x <- x - t grad f(x)
            return evaluate(point.x - step * point.gradient), _Memory(step, count)
        # The same, with t from a search along that line.
        line = line_through(evaluate, point, -point.gradient)
        trial = (self.line_search or Backtracking()).search(line, step, active)
        return trial.point, _Memory(2 * trial.step, count)
