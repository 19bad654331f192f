"""Gradient descent, L-BFGS and the optimisers of optax."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.pytree import POSITIVE, number, require_count, static
from jaxsl.runtime.batching import select
from jaxsl.runtime.precision import safe_divide
from jaxsl.solvers.descent import FirstOrder
from jaxsl.solvers.line_search import Backtracking, LineSearch, Wolfe, require_line_search
from jaxsl.solvers.point import Evaluate, Point, line_through
from jaxsl.solvers.secant import Secants


class GradientDescent(FirstOrder):
    """`x - step * gradient`, in the user's coordinates.

    `step_size` alone is a fixed step. With a `line_search` it is the first step tried each time.
    Without it the search, `Backtracking()` by default, starts from twice the last step.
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
        self, evaluate: Evaluate, point: Point, memory: Array, active: Array
    ) -> tuple[Point, Array]:
        line = line_through(evaluate, point, -point.gradient)
        if not self.descends:
            return line.at(memory).point, memory
        trial = (self.line_search or Backtracking()).search(line, memory, active)
        return trial.point, 2 * trial.step if self.step_size is None else memory


class LBFGS(FirstOrder):
    """Limited-memory BFGS over the last `memory` steps, with `Wolfe()` as its line search.

    A linear model is solved on orthonormal columns, so their units do not matter.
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


class Optax(FirstOrder):
    """Any optax optimiser, as its factory and arguments: `Optax(optax.adam, learning_rate=0.1)`.

    Floats and arrays among the arguments are traceable; the others are static.
    """

    factory: Callable[..., Any] = static()
    numbers: dict[str, Any]
    options: tuple[tuple[str, Any], ...] = static()

    def __init__(
        self,
        factory: Callable[..., Any],
        *,
        max_iter: int = 10_000,
        tol: ArrayLike | None = None,
        history: bool = False,
        **arguments: Any,
    ) -> None:
        if not callable(factory):
            raise TypeError(
                "Optax takes the optimiser's factory and its arguments apart: write "
                "Optax(optax.adam, learning_rate=0.1), not Optax(optax.adam(0.1))."
            )
        numbers = {name: value for name, value in arguments.items() if _is_number(name, value)}
        options = tuple(sorted(item for item in arguments.items() if item[0] not in numbers))
        vars(self).update(max_iter=max_iter, tol=tol, history=history)
        vars(self).update(factory=factory, numbers=numbers, options=options)
        self.__post_init__()

    @property
    def descends(self) -> bool:
        return False

    def first_memory(self, point: Point) -> Any:
        return self._optimiser().init(point.x)

    def step(
        self, evaluate: Evaluate, point: Point, memory: Any, active: Array
    ) -> tuple[Point, Any]:
        update, new_memory = self._optimiser().update(
            point.gradient,
            memory,
            point.x,
            value=point.value,
            grad=point.gradient,
            value_fn=_differentiable_value(evaluate),
        )
        return evaluate(point.x + update), new_memory

    def _optimiser(self) -> Any:
        import optax  # Slow to import, and only this solver needs it.

        return optax.with_extra_args_support(self.factory(**self.numbers, **dict(self.options)))


def _is_number(name: str, value: Any) -> bool:
    # Any other int may be a size, such as `memory_size`.
    is_whole_rate = name == "learning_rate" and isinstance(value, int)
    return is_whole_rate or isinstance(value, float | np.floating | np.ndarray | Array)


def _differentiable_value(evaluate: Evaluate) -> Callable[[Array], Array]:
    """The objective for optax's line searches, with the gradient that `evaluate` gives."""

    @jax.custom_jvp
    def value(x: Array) -> Array:
        return evaluate(x).value

    @value.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        point = evaluate(*primals)
        return point.value, jnp.vdot(point.gradient, *tangents)

    return value
