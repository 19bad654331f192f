"""Exact search at the speed of a matrix product, for distances that are Euclidean underneath.

`|x|^2 + |q|^2 - 2 x.q` is quick, but cancels. Less a bound on its rounding, it is a floor under
each squared distance. The groups of rows with the lowest floors are measured directly, and the
answer is proved if its k-th row is below the floor of every other group. Any query that is left
unproved is searched directly.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.batching import any_entry
from jaxsl.core.limits import require_row_room
from jaxsl.core.precision import epsilon
from jaxsl.core.tiles import map_rows, tile_size
from jaxsl.distances.base import Distance
from jaxsl.linalg.sampling import typical_row
from jaxsl.search.direct import direct_search, keys_to, least

_BLOCK_ROWS = 1024
_TILE_QUERIES = 1024
_FLOORS_PER_TILE = 2**23
_MEASURED_ELEMENTS = 2**19
_SPARE_GROUPS = 4
_REDONE_QUERIES = 16
# Below this many differences in all, measuring them is as quick, and compiles sooner.
_WORTH_SCREENING = 2**22
_FEWEST_QUERIES = 4


class _Layout(NamedTuple):
    """Rows are cut into blocks, and each block into groups. `chosen` groups are measured."""

    block: int
    group: int
    chosen: int


def exact_search(distance: Distance, rows: Array, live: Array, queries: Array, k: int) -> Array:
    """What `direct_search` gives, by the quickest way that the distance allows."""
    work, remedy = "The search would list {} neighbours", "lower k, or pass the rows in batches"
    require_row_room(work, (len(queries), k), queries, remedy, copies=4, varies_with=(rows, live))
    layout = _layout(len(rows), rows[0].size, k)
    is_large = len(queries) >= _FEWEST_QUERIES and len(queries) * rows.size >= _WORTH_SCREENING
    if not (distance.embeds and is_large and 4 * layout.chosen * layout.group <= len(rows)):
        return direct_search(distance, rows, live, queries, k)
    index, proved = _screened(distance, rows, live, queries, k, layout)
    unproved = ~proved & jnp.isfinite(queries).reshape(len(queries), -1).all(axis=1)
    return _redone(distance, rows, live, queries, index, unproved)


def _redone(
    distance: Distance, rows: Array, live: Array, queries: Array, index: Array, unproved: Array
) -> Array:
    """Search the unproved queries directly, a few at a time, for as long as any are left."""
    size, count = min(len(queries), _REDONE_QUERIES), unproved.sum(dtype=jnp.int32)
    (waiting,) = jnp.nonzero(unproved, size=len(queries))

    def redo(state: tuple[Array, Array]) -> tuple[Array, Array]:
        done, index = state
        which = lax.dynamic_slice_in_dim(waiting, done, size)
        found = direct_search(distance, rows, live, queries[which], index.shape[1])
        return done + size, index.at[which].set(found)

    return lax.while_loop(lambda state: any_entry(state[0] < count), redo, (jnp.int32(0), index))[1]


def _layout(n_rows: int, width: int, k: int) -> _Layout:
    # Larger groups leave fewer floors to choose among, and more rows to measure.
    chosen = k + _SPARE_GROUPS
    balance = math.sqrt(4 * n_rows / (chosen * width))
    group = 2 ** min(6, max(0, round(math.log2(balance))))
    return _Layout(min(_BLOCK_ROWS, n_rows // group * group), group, chosen)


def _screened(
    distance: Distance, rows: Array, live: Array, queries: Array, k: int, layout: _Layout
) -> tuple[Array, Array]:
    n_rows, (block, group, chosen) = len(rows), layout
    middle = typical_row(rows.reshape(n_rows, -1), live.astype(rows.dtype)).reshape(rows.shape[1:])
    points, centre = distance.embed(rows, middle), distance.embed(middle[None], middle)
    deflation = 1 - (points.shape[1] + 16) * epsilon(rows)
    firsts = jnp.arange(0, n_rows, block, dtype=jnp.int32)
    # The last block steps back to be whole, and passes over the rows it repeats.
    starts = jnp.minimum(firsts, n_rows - block)
    members = starts[:, None] + jnp.arange(block, dtype=jnp.int32)[None]
    counts = live[members] & (members >= firsts[:, None])

    def centred(start: Array) -> Array:
        return lax.dynamic_slice_in_dim(points, start, block) - centre

    lengths = lax.map(lambda start: jnp.sum(centred(start) ** 2, axis=1), starts)
    halves = jnp.where(counts, deflation * lengths / 2, jnp.inf)
    # Where squares overflow, a floor says nothing.
    in_range = jnp.where(counts, lengths, 0).max() < jnp.finfo(rows.dtype).max / 8

    def screen(query: Array) -> tuple[Array, Array]:
        point = (distance.embed(query[None], middle) - centre)[0]

        def best_in_groups(part: tuple[Array, Array]) -> Array:
            start, half = part
            counted = jnp.where(half[:, None] < jnp.inf, centred(start), 0)
            return (counted @ point - half).reshape(-1, group).max(axis=1)

        scores, groups = lax.top_k(lax.map(best_in_groups, (starts, halves)).ravel(), chosen)
        # Slicing what top_k gives would make XLA sort the whole row, at several times the cost.
        return jnp.sort(groups), deflation * jnp.sum(point**2) - 2 * scores.min()

    def measure(task: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        query, groups, floor = task
        index, is_counted = (
            table.reshape(-1, group)[groups].ravel() for table in (members, counts)
        )
        keys, index = least(keys_to(distance, query, rows[index], is_counted), index, k)
        return index, in_range & (keys.max() < floor) & jnp.isfinite(floor)

    per_query = max(members.size // group, _FLOORS_PER_TILE // _TILE_QUERIES)
    groups, floors = map_rows(screen, queries, tile_size(len(queries), per_query, _FLOORS_PER_TILE))
    tile = tile_size(len(queries), chosen * group * rows[0].size, _MEASURED_ELEMENTS)
    return map_rows(measure, (queries, groups, floors), tile)
