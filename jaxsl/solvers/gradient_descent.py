"""Gradient descent."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import ClassVar, NamedTuple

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
    r"""Gradient descent, with a fixed step, a schedule or a line search.

    $$
    x_{k+1} = x_k - t_k \nabla f(x_k)
    $$

    It steps in the user's coordinates, so it is slow on columns of very different scales. A model's
    objective is a mean over the rows, and not a sum, which sets the scale of `t`.

    Args:
        max_iter: The most steps to take.
        tol: The size of gradient to stop at, which is reported as `info.optimality`. None is 1e-5
            in float32 and 1e-9 in float64.
        history: Whether to keep every iterate and its objective, in `info.history`.
        step_size: Alone, a fixed step. With a `line_search`, the first step tried each time. It may
            be a schedule, such as optax's, which is a function of the number of steps taken.
        line_search: What chooses `t`. With no `step_size`, it is `Backtracking()` by default, and
            starts from twice the last step.

    Examples:
        >>> import jaxsl as sl
        >>> solver = sl.solvers.GradientDescent(step_size=0.25, history=True)
        >>> x, info = sl.minimize(lambda x: x**2, 8.0, solver=solver)
        >>> info.history.params[:4].tolist()
        [8.0, 4.0, 2.0, 1.0]

    References:
        Boyd and Vandenberghe (2004), *Convex Optimization*, Cambridge University Press, algorithm
        9.3.
    """

    _: KW_ONLY
    step_size: ArrayLike | Callable[[Array], ArrayLike] | None = number(
        POSITIVE, default=None, or_function=True
    )
    line_search: LineSearch | None = None
    max_iter: int = static(default=50_000)

    steps_as_given: ClassVar[bool] = True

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
