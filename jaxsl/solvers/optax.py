"""The optimisers of optax, as solvers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.pytree import static
from jaxsl.solvers.base import Layout
from jaxsl.solvers.first_order import FirstOrder
from jaxsl.solvers.function import Evaluate, Point


class Optax(FirstOrder):
    """Any optax optimiser, as its factory and arguments: `Optax(optax.adam, learning_rate=0.1)`.

    Floats and arrays among the arguments are traceable; the others are static. The optimiser sees
    the parameters as you do, such as `LinearParams(coef, intercept)`, so masks and labels apply.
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
        numbers, options = _parted(arguments)
        vars(self).update(max_iter=max_iter, tol=tol, history=history)
        vars(self).update(factory=factory, numbers=numbers, options=options)
        self.__post_init__()

    def __getattr__(self, name: str) -> Any:
        arguments = self.arguments if "options" in vars(self) else {}
        if name not in arguments:
            raise AttributeError(f"This Optax was given no argument {name!r}.")
        return arguments[name]

    @property
    def arguments(self) -> dict[str, Any]:
        """What the factory is called with."""
        return self.numbers | dict(self.options)

    def replace(self, **fields: Any) -> Self:
        """Return a copy with the given fields, or arguments of the factory, changed."""
        changes = {name: fields.pop(name) for name in list(fields) if name in self.arguments}
        if changes:
            numbers, options = _parted(self.arguments | changes)
            fields |= {"numbers": numbers, "options": options}
        return super().replace(**fields)

    def seeing(self, layout: Layout) -> "Optax":
        solver = object.__new__(_OptaxOnTree)
        vars(solver).update(vars(self), layout=layout)
        return solver

    @property
    def descends(self) -> bool:
        return False

    def _optimiser(self) -> Any:
        import optax  # Slow to import, and only this solver needs it.

        return optax.with_extra_args_support(self.factory(**self.arguments))


class _OptaxOnTree(Optax):
    layout: Layout = static(default=None)

    def first_memory(self, point: Point) -> Any:
        with _in_precision_of(point.x):
            return self._optimiser().init(self.layout.to_tree(point.x))

    def step(
        self, evaluate: Evaluate, point: Point, memory: Any, active: Array
    ) -> tuple[Point, Any]:
        to_tree, to_array = self.layout
        value = _differentiable_value(evaluate, jnp.result_type(float) == jnp.float64)
        gradient = to_tree(point.gradient)
        with _in_precision_of(point.x):
            update, memory = self._optimiser().update(
                gradient,
                memory,
                to_tree(point.x),
                value=point.value,
                grad=gradient,
                value_fn=lambda params: value(to_array(params)),
            )
        return evaluate(point.x + to_array(update)), memory


def _in_precision_of(x: Array) -> AbstractContextManager[Any]:
    """optax makes its scalars in the default precision, which would widen a float32 fit."""
    return jax.enable_x64(x.dtype == jnp.float64)


def _parted(arguments: dict[str, Any]) -> tuple[dict[str, Any], tuple[tuple[str, Any], ...]]:
    numbers = {name: value for name, value in arguments.items() if _is_number(name, value)}
    return numbers, tuple(sorted(item for item in arguments.items() if item[0] not in numbers))


def _is_number(name: str, value: Any) -> bool:
    # Any other int may be a size, such as `memory_size`.
    is_whole_rate = name == "learning_rate" and isinstance(value, int)
    return is_whole_rate or isinstance(value, float | np.floating | np.ndarray | Array)


def _differentiable_value(evaluate: Evaluate, x64: bool) -> Callable[[Array], Array]:
    """The objective for optax's line searches, with the gradient that `evaluate` gives."""

    def at(x: Array) -> Point:
        with jax.enable_x64(x64):
            return evaluate(x)

    @jax.custom_jvp
    def value(x: Array) -> Array:
        return at(x).value

    @value.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        point = at(*primals)
        return point.value, jnp.vdot(point.gradient, *tangents)

    return value
