"""The optimisers of optax, as solvers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.pytree import static
from jaxsl.solvers.first_order import FirstOrder
from jaxsl.solvers.function import Evaluate, Point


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
