"""Rows that are spread over devices, each of which holds one equal part of them.

The compiler turns a sum over such rows into a small exchange. To slice, sort or accumulate them it
would gather them all, so that work is mapped over the parts, and each device does its own.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


def count_shards(rows: Any) -> int:
    """How many parts the first array in `rows` is in: 1 unless it lies on a mesh of devices.

    While it is traced an array shows its mesh, but not which of its axes is spread. Parts of one
    that is not spread give the same answers.
    """
    array = jax.tree.leaves(rows)[0]
    if not isinstance(array, Array) or not array.ndim:
        return 1
    mesh = jax.typeof(array).sharding.mesh
    count = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
    return 1 if count == 1 or len(array) % count else count


def in_shards(rows: T, count: int) -> T:
    """Give each array a first axis over the parts."""
    return jax.tree.map(lambda a: a.reshape(count, len(a) // count, *a.shape[1:]), rows)


def scan_shards(
    function: Callable[[Any], tuple[Any, Any]],
    rows: Any,
    combine: Callable[[Any, Any], Any] | None = None,
) -> tuple[Any, Any]:
    """`function(rows)`, for one that returns totals and arrays with an entry for each row.

    The parts' totals are summed, unless `combine` says how to merge two of them, from zero.
    """
    count = count_shards(rows)
    if count == 1:
        return function(rows)
    totals, per_row = jax.vmap(function)(in_shards(rows, count))
    joined = jax.tree.map(lambda array: lax.collapse(array, 0, 2), per_row)
    if combine is None:
        return jax.tree.map(lambda array: array.sum(axis=0, dtype=array.dtype), totals), joined
    zero = jax.tree.map(lambda array: jnp.zeros(array.shape[1:], array.dtype), totals)
    return lax.scan(lambda total, part: (combine(total, part), None), zero, totals)[0], joined


def sum_shards(function: Callable[[Any], T], rows: Any) -> T:
    """`function(rows)`, for one that sums over the rows."""
    return scan_shards(lambda part: (function(part), ()), rows)[0]


def map_shards(function: Callable[[Any], T], rows: Any) -> T:
    """`function(rows)`, for one that treats each row alone."""
    return scan_shards(lambda part: ((), function(part)), rows)[1]


def row_at(array: Array, index: Array) -> Array:
    """`array[index]`. Of spread rows, a gather fetches one where a slice would fetch them all."""
    return array[index] if count_shards(array) == 1 else jnp.asarray(array)[index[None]][0]
