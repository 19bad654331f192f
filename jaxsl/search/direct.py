"""Search that measures every distance. It is the definition that faster searches must equal."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.distances.base import Distance
from jaxsl.runtime.placement import on_cpu
from jaxsl.runtime.tiles import Block, map_rows, scan_blocks, tile_size

# A block of rows stays in cache while a tile of queries is compared with it.
_BLOCK_ELEMENTS = 2**17
_TILE_ELEMENTS = 2**21


def direct_search(distance: Distance, rows: Array, live: Array, queries: Array, k: int) -> Array:
    """The positions of each query's k nearest live rows, the lowest first among equals: (q, k)."""
    n_rows = len(rows)
    width = rows[0].size
    size = min(n_rows, max(k, tile_size(n_rows, width, _BLOCK_ELEMENTS)))

    def search(query: Array) -> Array:
        def merge(best: tuple[Array, Array], block: Block) -> tuple[tuple[Array, Array], None]:
            keys, index = best
            candidates, is_live = block.of((rows, live))
            more = keys_to(distance, query, candidates, is_live & block.is_new)
            return least(jnp.append(keys, more), jnp.append(index, block.positions), k), None

        nothing = jnp.full(k, jnp.inf, rows.dtype), jnp.zeros(k, jnp.int32)
        (_, index), _ = scan_blocks(merge, nothing, n_rows, size)
        return index

    return map_rows(search, queries, tile_size(len(queries), size * width, _TILE_ELEMENTS))


def keys_to(distance: Distance, query: Array, rows: Array, counts: Array) -> Array:
    return as_keys(map_pairs(distance, distance.key, query, rows), counts)


def as_keys(distances: Array, counts: Array) -> Array:
    """Rank rows that do not count last, and NaN first, so that it shows in the answer."""
    return jnp.where(counts, jnp.nan_to_num(distances, nan=-jnp.inf), jnp.inf)


def map_pairs(
    distance: Distance, measure: Callable[[Array, Array], Array], query: Array, rows: Array
) -> Array:
    """`measure(query, row)` for each row."""
    if distance.is_costly and on_cpu():
        # In a batch, every pair would wait at each step of a loop for the slowest.
        return lax.map(lambda row: measure(query, row), rows)
    return jax.vmap(measure, (None, 0))(query, rows)


def least(keys: Array, index: Array, k: int) -> tuple[Array, Array]:
    """The k least keys in order, and their indices. Among equals, the earlier comes first."""
    negated, places = lax.top_k(-keys, k)
    return -negated, index[places]
