"""Looping over rows a block at a time, so that scratch memory does not grow with their number."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.runtime.placement import on_cpu
from jaxsl.runtime.tracing import is_open

T = TypeVar("T")
Carry = TypeVar("Carry")

# Half a gigabyte in float32.
_ACCELERATOR_TILE = 2**27


def tile_size(count: int, cost: int, cpu_budget: int) -> int:
    """How many of `count` items, each of `cost` numbers, make up one of several even tiles.

    A CPU wants a tile that stays in cache. An accelerator wants few launches. An open
    number of items cannot be cut.
    """
    if is_open(count):
        return count
    budget = cpu_budget if on_cpu() else max(cpu_budget, _ACCELERATOR_TILE)
    n_tiles = -(-count // max(1, budget // max(1, cost)))
    return max(1, -(-count // max(1, n_tiles)))


class Block(NamedTuple):
    """Where a block lies. The last steps back to be whole, so that one program serves them all.

    Attributes:
        is_new: False for the rows that it repeats.
    """

    start: Array
    is_new: Array

    @classmethod
    def at(cls, first: Array, size: int, count: int) -> "Block":
        if not count % size:
            return cls(first, jnp.ones(size, bool))
        start = jnp.minimum(first, count - size)
        return cls(start, start + jnp.arange(size, dtype=start.dtype) >= first)

    @property
    def positions(self) -> Array:
        return self.start + jnp.arange(len(self.is_new), dtype=self.start.dtype)

    def of(self, rows: T, axis: int = 0) -> T:
        size = len(self.is_new)
        return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, self.start, size, axis), rows)


def scan_blocks(
    visit: Callable[[Carry, Block], tuple[Carry, T]],
    carry: Carry,
    count: int,
    size: int,
    reverse: bool = False,
) -> tuple[Carry, T]:
    """`lax.scan` over `count` rows in blocks of `size`. Results for each row are joined."""

    def joined(blocks: Array) -> Array:
        flat = lax.collapse(blocks, 0, 2)
        whole = count // size * size
        return flat if whole == count else jnp.concatenate([flat[:whole], flat[whole - count :]])

    carry, blocks = lax.scan(
        lambda carry, first: visit(carry, Block.at(first, size, count)),
        carry,
        jnp.arange(0, count, size, dtype=jnp.int32),
        reverse=reverse,
    )
    return carry, jax.tree.map(joined, blocks)


def sum_blocks(visit: Callable[[Block], T], count: int, size: int) -> T:
    """The sum of `visit` over the blocks. It must get nothing from a row that is not new."""
    visit = jax.jit(visit)  # Traced once for its shapes and for the loop.
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(visit, Block.at(jnp.int32(0), size, count)))

    def accumulate(total: T, block: Block) -> tuple[T, None]:
        return jax.tree.map(jnp.add, total, visit(block)), None

    return scan_blocks(accumulate, zero, count, size)[0]


def map_blocks(function: Callable[[Block], T], count: int, size: int) -> T:
    """For a function that gives an entry for each row of a block."""
    return scan_blocks(lambda _, block: (None, function(block)), None, count, size)[1]


def map_rows(function: Callable[[Any], T], rows: Any, size: int) -> T:
    """`jax.vmap(function)(rows)`, `size` rows at a time.

    Unlike `lax.map`, it compiles no second copy of `function` for the last, short tile.
    """
    count = jax.tree.leaves(rows)[0].shape[0]
    if is_open(count) or count <= size:
        return jax.vmap(function)(rows)
    if size == 1:
        return lax.map(jax.checkpoint(function), rows)
    return map_blocks(jax.checkpoint(lambda block: jax.vmap(function)(block.of(rows))), count, size)
