"""Mapping over rows a tile at a time, so that scratch memory does not grow with their number."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


def tile_size(count: int, cost: int, cpu_budget: int) -> int:
    """How many of `count` items, each of `cost` numbers, make up one of several even tiles.

    A CPU wants a tile that stays in cache. An accelerator wants few launches.
    """
    budget = cpu_budget if jax.default_backend() == "cpu" else max(cpu_budget, 2**25)
    n_tiles = -(-count // max(1, budget // max(1, cost)))
    return max(1, -(-count // max(1, n_tiles)))


def map_rows(function: Callable[[Any], T], rows: Any, size: int) -> T:
    """`jax.vmap(function)(rows)`, `size` rows at a time.

    Unlike `lax.map`, it compiles no second copy of `function` for the last, short tile.
    """
    count = len(jax.tree.leaves(rows)[0])
    if count <= size:
        return jax.vmap(function)(rows)
    if size == 1:
        return lax.map(jax.checkpoint(function), rows)

    @jax.checkpoint
    def on_tile(start: Array) -> T:
        positions = jnp.minimum(start + jnp.arange(size, dtype=jnp.int32), count - 1)
        return jax.vmap(function)(jax.tree.map(lambda array: array[positions], rows))

    tiles = lax.map(on_tile, jnp.arange(0, count, size, dtype=jnp.int32))
    return jax.tree.map(lambda t: t.reshape(len(t) * size, *t.shape[2:])[:count], tiles)
