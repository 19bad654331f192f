"""What the search knows a distance by."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxsl.core.dataset import Columns
from jaxsl.core.pytree import Pytree, fields_of
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.tracing import is_traced


class Distance(Pytree):
    """A distance between two rows, `distance(a, b)`. Subclasses define `between`.

    Attributes:
        ignores_origin: whether it depends on `a - b` alone.
        embeds: whether `key` is the squared Euclidean distance between rows after `embed`.
        is_costly: whether one pair is a long computation, with loops of its own.
        shortlist: how many rows k-NN compares with a query by default; None is all of them.
    """

    ignores_origin: ClassVar[bool] = False
    embeds: ClassVar[bool] = False
    is_costly: ClassVar[bool] = False
    shortlist: ClassVar[int | None] = None

    def __call__(self, a: ArrayLike, b: ArrayLike) -> Array:
        distance, (first, second) = self._prepare(a, b)
        return _between(distance, first, second)

    def between(self, a: Array, b: Array) -> Array:
        raise NotImplementedError

    def squared(self, a: Array, b: Array) -> Array:
        """The square of `between`. Where that is a root, this is smooth at zero and it is not."""
        return self.between(a, b) ** 2

    def key(self, a: Array, b: Array) -> Array:
        """A number that ranks pairs as `between` does. It is never differentiated."""
        return self.between(a, b)

    def embed(self, rows: Array, centre: Array) -> Array:
        """Rows as vectors whose Euclidean distances stand in for this one: (n, ...) to (n, e).

        `centre` is a typical row, to subtract before any arithmetic that would round.
        """
        return rows.reshape(len(rows), centre.size)

    def coordinates(self, X: Columns) -> Array:
        """The rows as `between` takes them, where it does not ignore the origin."""
        return X.dense()

    def similarity(self, distance: Array) -> Array:
        return 1 / (1 + distance)

    def prepared(self, rows: Array | None, weight: Array | None) -> "Distance":
        """The same distance, with whatever it learns from training rows or factorises once."""
        return self

    def is_sound(self) -> Array:
        """Whether `prepared` succeeded."""
        return jnp.array(True)

    def is_measurable(self, rows: Any) -> Any:
        """Which finite rows have a distance at all, in NumPy for NumPy rows."""
        return np.ones(len(rows), bool)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Refuse rows of a shape that this distance cannot compare."""

    def check_pair(self, a: tuple[int, ...], b: tuple[int, ...]) -> None:
        if a != b:
            raise ValueError(f"a and b must have the same shape, but they have {a} and {b}.")

    def refuse(self, name: str) -> None:
        raise ValueError(f"{name} has no {type(self).__name__} distance to anything.")

    def _prepare(self, a: ArrayLike, b: ArrayLike) -> tuple[Self, list[Array]]:
        """Check the arguments of a direct call, which `fit` has not checked."""
        pair = {"a": as_row(a), "b": as_row(b)}
        self.check_pair(pair["a"].shape, pair["b"].shape)
        for name, row in pair.items():
            self.check_shape(row.shape)
            if isinstance(row, np.ndarray) and not self.is_measurable(row[None])[0]:
                self.refuse(name)
        _check_numbers(self)
        is_single = all(row.dtype.kind == "f" and row.itemsize <= 4 for row in pair.values())
        dtype = jax.dtypes.canonicalize_dtype(np.float32 if is_single else np.float64)
        rows = list(pair.values())
        if self.ignores_origin and all(isinstance(row, np.ndarray) for row in rows):
            # Subtracting before rounding keeps the digits of rows far from the origin.
            rows = [rows[0].astype(float) - rows[1], np.zeros(rows[1].shape)]
        cast = jax.tree.map(lambda number: jnp.asarray(number, dtype), self)
        return cast, [jnp.asarray(row, dtype) for row in rows]


class FunctionDistance(Distance):
    """The user's own `function(a, b)`."""

    function: Partial

    def between(self, a: Array, b: Array) -> Array:
        distance = jnp.asarray(self.function(a, b))
        if distance.shape:
            raise ValueError(
                f"distance(a, b) must give one number for two rows, not shape {distance.shape}."
            )
        return distance.astype(a.dtype)


def as_distance(distance: Distance | Callable[[Array, Array], Array]) -> Distance:
    if isinstance(distance, Distance):
        return distance
    if isinstance(distance, type) or not callable(distance):
        raise TypeError(
            "distance must be an instance from jaxsl.distances, such as Cosine(), or a function "
            f"f(a, b), not {distance!r}."
        )
    return FunctionDistance(distance if isinstance(distance, Partial) else Partial(distance))


def safe_sqrt(square: Array) -> Array:
    """The square root, with a slope of zero at zero."""
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def as_row(value: Any) -> Any:
    return jnp.asarray(value) if is_traced(value) else np.asarray(value)


def _check_numbers(distance: Distance) -> None:
    for field in fields_of(distance):
        if domain := field.metadata.get("domain"):
            value = as_row(getattr(distance, field.name))
            if value.ndim or (isinstance(value, np.ndarray) and not domain.contains(value)):
                raise ValueError(f"{field.name} must be {domain.description}, but it is {value}.")


@compiled
def _between(distance: Distance, a: Array, b: Array) -> Array:
    return distance.prepared(None, None).between(a, b)
