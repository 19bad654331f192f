"""The optimisers of optax, as solvers."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.pytree import require_count, static
from jaxsl.solvers.base import Layout
from jaxsl.solvers.first_order import FirstOrder
from jaxsl.solvers.function import Evaluate, Point


class Optax(FirstOrder):
    """Any optax optimiser, as its factory and arguments: `Optax(optax.adam, learning_rate=0.1)`.

    The optimiser sees the parameters as you do, such as `LinearParams(coef, intercept)`, so masks
    and labels apply. Each step uses all the rows, unless there is a `batch_size`.

    Args:
        factory: What makes the optimiser from `arguments`, such as `optax.adam` itself.
        max_iter: The most steps to take, where there are no `epochs`.
        tol: The size of gradient to stop at. None is 1e-5 in float32 and 1e-9 in float64. It cannot
            be given with `epochs`.
        history: Whether to keep every iterate and its objective, in `info.history`.
        batch_size: With `epochs`, the rows in a step. Each epoch shuffles them, by the fit's `key`.
        epochs: For `Linear` and `Differentiable` models, how many passes to make over the rows, in
            place of any test of convergence. The fit then ends `UNCHECKED`, with no warning, and a
            history has a row for each epoch.
        **arguments: What the factory is called with. Floats, arrays and a whole `learning_rate` are
            traceable, and the others are static.

    Examples:
        >>> import jax, jaxsl as sl, optax
        >>> solver = sl.solvers.Optax(optax.sgd, learning_rate=0.2, batch_size=2, epochs=100)
        >>> X, y = [[0.0], [1.0], [2.0], [-1.0]], [1.0, 3.0, 5.0, -1.0]
        >>> result = sl.fit(sl.LinearRegression(solver=solver), X, y, key=jax.random.key(0))
        >>> print(f"{result.params.coef[0]:.3f} after {result.info.n_iter} steps")
        2.000 after 200 steps
    """

    factory: Callable[..., Any] = static()
    numbers: dict[str, Any]
    options: tuple[tuple[str, Any], ...] = static()
    batch_size: int | None = static(default=None)
    epochs: int | None = static(default=None)

    needs_newer_generator: ClassVar[bool] = True
    steps_as_given: ClassVar[bool] = True

    @property
    def runs_epochs(self) -> bool:
        return self.epochs is not None

    def __init__(
        self,
        factory: Callable[..., Any],
        *,
        max_iter: int = 10_000,
        tol: ArrayLike | None = None,
        history: bool = False,
        batch_size: int | None = None,
        epochs: int | None = None,
        **arguments: Any,
    ) -> None:
        if not callable(factory):
            raise TypeError(
                "Optax takes the optimiser's factory and its arguments apart: write "
                "Optax(optax.adam, learning_rate=0.1), not Optax(optax.adam(0.1))."
            )
        budget = {"batch_size": batch_size, "epochs": epochs}
        given = {name: value for name, value in budget.items() if value is not None}
        # A factory of the user's own may have arguments of these names, as for its schedule.
        claimed = given and given.keys() & inspect.signature(factory).parameters.keys()
        numbers, options = _parted(arguments | {name: given[name] for name in claimed})
        vars(self).update(budget if len(claimed) < len(given) else dict.fromkeys(budget))
        vars(self).update(max_iter=max_iter, tol=tol, history=history)
        vars(self).update(factory=factory, numbers=numbers, options=options)
        self.__post_init__()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size is not None:
            require_count("batch_size", self.batch_size, least=1)
            if self.epochs is None:
                raise TypeError("batch_size needs epochs=, the number of passes over the rows.")
        if self.epochs is not None:
            require_count("epochs", self.epochs, least=1)
            if self.tol is not None:
                raise TypeError("epochs takes the place of a test of convergence; leave tol out.")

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
        if self.epochs is not None:
            raise TypeError("epochs is for fitting Linear and Differentiable models; use max_iter.")
        solver = object.__new__(_OptaxOnTree)
        vars(solver).update(vars(self), layout=layout)
        return solver

    @property
    def descends(self) -> bool:
        return False

    def optimiser(self) -> Any:
        import optax  # Slow to import, and only this solver needs it.

        return optax.with_extra_args_support(self.factory(**self.arguments))


class _OptaxOnTree(Optax):
    layout: Layout = static(default=None)

    def first_memory(self, point: Point) -> Any:
        with in_precision_of(point.x):
            return self.optimiser().init(self.layout.to_tree(point.x))

    def step(
        self, evaluate: Evaluate, point: Point, memory: Any, active: Array
    ) -> tuple[Point, Any]:
        to_tree, to_array = self.layout
        value = _differentiable_value(evaluate, jnp.result_type(float) == jnp.float64)
        gradient = to_tree(point.gradient)
        with in_precision_of(point.x):
            update, memory = self.optimiser().update(
                gradient,
                memory,
                to_tree(point.x),
                value=point.value,
                grad=gradient,
                value_fn=lambda params: value(to_array(params)),
            )
        return evaluate(point.x + to_array(update)), memory


def in_precision_of(x: Array) -> AbstractContextManager[Any]:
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
