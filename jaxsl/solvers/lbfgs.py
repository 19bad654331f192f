"""Limited-memory BFGS (Nocedal and Wright, Numerical Optimization, 2nd ed., section 7.2)."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.pytree import require_count, static
from jaxsl.runtime.batching import select
from jaxsl.runtime.limits import check_memory
from jaxsl.runtime.precision import inner, safe_divide, tiny
from jaxsl.solvers.exact_line_search import Wolfe
from jaxsl.solvers.first_order import FirstOrder
from jaxsl.solvers.function import Evaluate, Point
from jaxsl.solvers.line_search import LineSearch, line_through, require_line_search


class Secants(NamedTuple):
    """The latest steps and the changes in gradient over them, newest first; the rest are zero."""

    steps: Array
    changes: Array

    @classmethod
    def empty(cls, size: int, like: Array) -> Self:
        work = "L-BFGS would remember {} parameters"
        remedy = "use LBFGS with a shorter memory"
        check_memory(work, (size, like.size), like.dtype, remedy, copies=4)
        zeros = jnp.zeros((size, *like.shape), like.dtype)
        return cls(zeros, zeros)

    @property
    def is_empty(self) -> Array:
        return ~self.steps[0].any()

    def add(self, before: Point, after: Point) -> "Secants":
        """Remember a step if it met positive curvature, scaled so that the curvature is 1."""
        step = after.x - before.x
        change = after.gradient - before.gradient
        curvature = inner(step, change)
        scale = lax.rsqrt(curvature)
        pair = Secants(step * scale, change * scale)
        longer = jax.tree.map(lambda new, old: jnp.concatenate([new[None], old[:-1]]), pair, self)
        return select(curvature > tiny(step), longer, self)

    def solve(self, gradient: Array, precondition: Callable[[Array], Array]) -> Array:
        """The two-loop recursion, about a multiple of the inverse Hessian `precondition`."""

        def remove(vector: Array, pair: Secants) -> tuple[Array, Array]:
            amount = inner(pair.steps, vector)
            return vector - amount * pair.changes, amount

        def restore(vector: Array, entry: tuple[Secants, Array]) -> tuple[Array, None]:
            pair, amount = entry
            return vector + (amount - inner(pair.changes, vector)) * pair.steps, None

        rest, amounts = lax.scan(remove, gradient, self)
        scale = safe_divide(1, inner(self.changes[0], precondition(self.changes[0])))
        middle = jnp.where(scale > 0, scale, 1) * precondition(rest)
        return lax.scan(restore, middle, (self, amounts), reverse=True)[0]


class LBFGS(FirstOrder):
    r"""Limited-memory BFGS, a quasi-Newton method for a smooth objective with many parameters.

    $$
    x_{k+1} = x_k - t_k B_k \nabla f(x_k)
    $$

    `B` approximates the inverse Hessian from the last few steps and the changes in gradient over
    them, and is never formed. A linear model is solved on orthonormal columns, so their units do
    not matter.

    Args:
        max_iter: The most steps to take.
        tol: The size of gradient to stop at, which is reported as `info.optimality`. None is 1e-5
            in float32 and 1e-9 in float64.
        history: Whether to keep every iterate and its objective, in `info.history`.
        memory: How many steps to remember.
        line_search: What chooses `t`. None is `Wolfe()`.

    Examples:
        >>> import jaxsl as sl, numpy as np
        >>> def bowl(x):
        ...     return (x[0] - 1) ** 2 + 100 * (x[1] - 2) ** 2
        >>> x, info = sl.minimize(bowl, np.zeros(2), solver=sl.solvers.LBFGS())
        >>> print(np.array(x).round(2))
        [1. 2.]

    References:
        Nocedal and Wright (2006), *Numerical Optimization*, 2nd ed., Springer, section 7.2.
    """

    _: KW_ONLY
    memory: int = static(default=10)
    line_search: LineSearch | None = None

    whitens: ClassVar[bool] = True
    relative_work: ClassVar[int] = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("memory", self.memory, least=1)
        require_line_search(self.line_search)

    def first_memory(self, point: Point) -> Secants:
        return Secants.empty(self.memory, point.x)

    def step(
        self, evaluate: Evaluate, point: Point, memory: Secants, active: Array
    ) -> tuple[Point, Secants]:
        direction = -memory.solve(point.gradient, lambda vector: vector)
        # With no curvature to go by, the first trial moves no coordinate by more than 1.
        direction *= jnp.where(memory.is_empty, safe_divide(1, jnp.abs(direction).max()), 1)
        line = line_through(evaluate, point, direction)
        trial = (self.line_search or Wolfe()).search(line, jnp.ones_like(point.value), active)
        failed = jnp.all(trial.point.x == point.x)
        return trial.point, select(failed, self.first_memory(point), memory.add(point, trial.point))
