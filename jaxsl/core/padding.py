"""Padding arrays to a few sizes, so that one compiled program serves many.

A padding row is a copy of the last one, with a weight of zero. A padding column is zero. All of it
is done in NumPy, because an eager `jnp.pad` or slice would compile for each shape.
"""

from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.status import Info

T = TypeVar("T")

# The most numbers that are copied to be padded: of a NumPy array, and of one that JAX holds.
MAX_HOST_NUMBERS = 2**24
_MAX_DEVICE_NUMBERS = 2**21

# A pass over this many numbers takes about a millisecond unoptimised, so waste below it is free.
_NEGLIGIBLE = 2**18
_CHEAP = 2**21
_LEAST_ROWS = 1024
# With an intercept, a power of two.
_COLUMNS = (15, 31, 63, 127)


def padded_size(count: int, cost: int, least: int = _LEAST_ROWS) -> int:
    """A shared size for `count` items of `cost` numbers each. The cheaper, the fewer the sizes."""
    digits = (count - 1).bit_length()
    power_of_four = 1 << (digits + digits % 2)
    size = max(least, power_of_four)
    while size > power_of_four and size * cost > _NEGLIGIBLE:
        size //= 4
    if size * cost <= _NEGLIGIBLE:
        return max(size, count)
    step = 1 << (digits if count * cost <= _CHEAP else max(0, digits - 3))
    return -(-count // step) * step


def padded_width(n_columns: int, cost: int) -> int:
    """A shared number of columns of `cost` numbers each, if that is cheap."""
    width = next((width for width in _COLUMNS if width >= n_columns), n_columns)
    return width if width * cost <= _CHEAP else n_columns


def can_pad(X: Columns) -> bool:
    return X.pads_rows and can_copy(X.values)


def can_copy(tree: Any) -> bool:
    """Whether every array is small enough, and was not put on a device of the user's choosing."""

    def is_copyable(leaf: Any) -> bool:
        if isinstance(leaf, Array):
            return leaf.size <= _MAX_DEVICE_NUMBERS and not leaf.committed
        return np.size(leaf) <= MAX_HOST_NUMBERS

    return all(map(is_copyable, jax.tree.leaves(tree)))


class Padding(NamedTuple):
    """How many rows and columns to add, or if negative to remove, after any batch axes.

    `n_columns` is how many there are before any are added, where the model lets them be padded.
    """

    rows: int = 0
    columns: int = 0
    n_columns: int | None = None
    batch_ndim: int = 0

    def __neg__(self) -> "Padding":
        return self._replace(rows=-self.rows, columns=-self.columns)

    def batched(self, ndim: int = 1) -> "Padding":
        return self._replace(batch_ndim=self.batch_ndim + ndim)

    def of_rows(self, tree: T) -> T:
        return jax.tree.map(lambda array: _resized(array, self.batch_ndim, self.rows), tree)

    def of_weights(self, tree: T) -> T:
        return jax.tree.map(lambda array: _resized(array, self.batch_ndim, self.rows, 0), tree)

    def of_columns(self, tree: T, fill: float = 0, axis: int = 0) -> T:
        axis += self.batch_ndim
        return jax.tree.map(lambda array: _resized(array, axis, self.columns, fill), tree)

    def of_matrix(self, X: Columns) -> Columns:
        values = self.of_rows(self.of_columns(X.values, axis=1))
        return X.replace(values=values, origin=self.of_columns(X.origin))

    def of_dataset(self, data: Dataset) -> Dataset:
        """It always has weights, so that weighted and unweighted rows share a program."""
        weight = np.ones(len(data.y), data.X.dtype) if data.weight is None else data.weight
        return data.replace(
            X=self.of_matrix(data.X),
            y=self.of_rows(data.y),
            y_remainder=self.of_rows(data.y_remainder),
            weight=self.of_weights(weight),
            offset=self.of_rows(data.offset),
        )

    def of_rank(self, rank: Any) -> Any:
        """A padding column has a ridge, and so counts in the rank."""
        if rank is None or not self.columns:
            return rank
        return np.asarray(rank) + np.int32(self.columns)

    def of_info(self, info: Info) -> Info:
        members = info.members and self.of_info(info.members)
        return info.replace(rank=self.of_rank(info.rank), members=members)


def on_device(tree: T) -> T:
    """With a JAX array for each leaf that padding left in NumPy."""
    return jax.tree.map(
        lambda leaf: leaf if isinstance(leaf, Array) else jax.device_put(leaf), tree
    )


def _resized(array: Any, axis: int, change: int, fill: float | None = None) -> Any:
    """Longer or shorter along `axis`. Without a `fill`, the last entry is repeated."""
    if not change:
        return array
    array = np.asarray(array)
    before = (slice(None),) * axis
    if change < 0:
        return array[(*before, slice(change))]
    shape = (*array.shape[:axis], change, *array.shape[axis + 1 :])
    extra = array[(*before, slice(-1, None))] if fill is None else array.dtype.type(fill)
    return np.concatenate([array, np.broadcast_to(extra, shape)], axis)
