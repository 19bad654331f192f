"""Exact search at the speed of a matrix product, for distances that are Euclidean underneath.

`|x|^2 + |q|^2 - 2 x.q` is quick, but cancels. Less a bound on its rounding, it is a floor under
each squared distance. The groups of rows with the lowest floors are measured directly, and the
answer is proved if its k-th row is below the floor of every other group. Any query that is left
unproved is searched directly. Wide rows are first screened along their principal axes alone.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.distances.base import Distance
from jaxsl.linalg.sampling import typical_row
from jaxsl.runtime.batching import any_entry, only_if
from jaxsl.runtime.limits import check_row_memory
from jaxsl.runtime.placement import on_cpu
from jaxsl.runtime.precision import epsilon
from jaxsl.runtime.tiles import Block, map_rows, tile_size
from jaxsl.search.direct import direct_search, keys_to, least
from jaxsl.search.projection import principal_axes, projection_slack

_BLOCK_ROWS = 1024
_ACCELERATOR_BLOCK_ROWS = 2**16
_TILE_QUERIES = 1024
_FLOORS_PER_TILE = 2**23
_MEASURED_ELEMENTS = 2**19
_SPARE_GROUPS = 4
_RESCREENED_QUERIES = 256
_REDONE_QUERIES = 16
# Below this many differences in all, measuring them is as quick, and compiles sooner.
_WORTH_SCREENING = 2**22
_FEWEST_QUERIES = 4
_WIDE = 192

# Each query's k positions, and whether they are proved.
_Found = tuple[Array, Array]
_Search = Callable[[Array], _Found]


class _Layout(NamedTuple):
    """Rows are cut into blocks, and each block into groups. `chosen` groups are measured."""

    block: int
    group: int
    chosen: int

    def fits(self, n_rows: int) -> bool:
        return 4 * self.chosen * self.group <= n_rows


class _Space(NamedTuple):
    """The rows, and the `points` that they become when embedded about `middle`."""

    distance: Distance
    rows: Array
    live: Array
    middle: Array
    points: Array


def exact_search(distance: Distance, rows: Array, live: Array, queries: Array, k: int) -> Array:
    """What `direct_search` gives, by the quickest way that the distance allows."""
    work = "The search would list {} neighbours"
    remedy = "lower k, or pass the rows in batches"
    check_row_memory(work, (len(queries), k), queries, remedy, copies=4, varies_with=(rows, live))
    layout = _layout(len(rows), rows[0].size, k + _SPARE_GROUPS)
    is_large = len(queries) >= _FEWEST_QUERIES and len(queries) * rows.size >= _WORTH_SCREENING
    if not (distance.embeds and is_large and layout.fits(len(rows))):
        return direct_search(distance, rows, live, queries, k)

    def directly(queries: Array) -> _Found:
        return direct_search(distance, rows, live, queries, k), jnp.ones(len(queries), bool)

    middle = typical_row(rows.reshape(len(rows), -1), live.astype(rows.dtype))
    middle = middle.reshape(rows.shape[1:])
    space = _Space(distance, rows, live, middle, distance.embed(rows, middle))
    screened = _screen(space, k, layout)
    projected = _projected(space, queries, k)
    if projected is None:
        found = screened(queries)
    else:
        found = _redone(screened, queries, projected, _RESCREENED_QUERIES)
    return _redone(directly, queries, found, _REDONE_QUERIES)[0]


def _projected(space: _Space, queries: Array, k: int) -> _Found | None:
    """A first, cheaper screen of wide rows; None where there are too few queries to repay it."""
    n_rows, width = space.points.shape
    layout = _layout(n_rows, width, 3 * (k + _SPARE_GROUPS))
    if width < _WIDE or len(queries) < 4 * width or n_rows < 16 * width or not layout.fits(n_rows):
        return None
    axes, hold_enough = principal_axes(space.points, space.live, width // 3)
    nothing = jnp.zeros((len(queries), k), jnp.int32), jnp.zeros(len(queries), bool)
    return only_if(hold_enough, lambda: _screen(space, k, layout, axes)(queries), nothing)


class _Redoing(NamedTuple):
    done: Array
    found: _Found


def _redone(search: _Search, queries: Array, found: _Found, size: int) -> _Found:
    """Search for the unproved queries again, `size` at a time, for as long as any are left."""
    unproved = ~found[1] & jnp.isfinite(queries).reshape(len(queries), -1).all(axis=1)
    size = min(len(queries), size)
    count = unproved.sum(dtype=jnp.int32)
    (waiting,) = jnp.nonzero(unproved, size=len(queries))

    def redo(last: _Redoing) -> _Redoing:
        which = lax.dynamic_slice_in_dim(waiting, last.done, size)
        latest = search(queries[which])
        found = jax.tree.map(lambda old, new: old.at[which].set(new), last.found, latest)
        return _Redoing(last.done + size, found)

    start = _Redoing(jnp.int32(0), found)
    return lax.while_loop(lambda last: any_entry(last.done < count), redo, start).found


def _layout(n_rows: int, width: int, chosen: int) -> _Layout:
    # Larger groups leave fewer floors to choose among, and more rows to measure.
    balance = math.sqrt(4 * n_rows / (chosen * width))
    group = 2 ** min(6, max(0, round(math.log2(balance))))
    block = _BLOCK_ROWS if on_cpu() else _ACCELERATOR_BLOCK_ROWS
    return _Layout(min(block, n_rows // group * group), group, chosen)


def _screen(space: _Space, k: int, layout: _Layout, axes: Array | None = None) -> _Search:
    """Prepare a search whose floors come from all the coordinates, or from those along `axes`."""
    distance, rows, live, middle, points = space
    block, group, chosen = layout
    centre = distance.embed(middle[None], middle)
    slack = (points.shape[1] + 16) * epsilon(rows) if axes is None else projection_slack(axes)
    firsts = jnp.arange(0, len(rows), block, dtype=jnp.int32)
    blocks = jax.vmap(lambda first: Block.at(first, block, len(rows)))(firsts)
    starts = blocks.start
    members = jax.vmap(lambda each: each.positions)(blocks)
    counts = live[members] & blocks.is_new

    def centred(start: Array) -> Array:
        return lax.dynamic_slice_in_dim(points, start, block) - centre

    def placed(point: Array) -> tuple[Array, Array, Array]:
        """Its coordinates, its own term of a floor, and its squared length."""
        projection = point if axes is None else point @ axes
        length = jnp.sum(point**2, axis=-1)
        return projection, jnp.sum(projection**2, axis=-1) - slack * length, length

    projections, terms, lengths = lax.map(lambda start: placed(centred(start)), starts)
    halves = jnp.where(counts, terms / 2, jnp.inf)
    # Where squares overflow, a floor says nothing.
    in_range = jnp.where(counts, lengths, 0).max() < jnp.finfo(rows.dtype).max / 8

    def screen(query: Array) -> tuple[Array, Array]:
        point, term, _ = placed((distance.embed(query[None], middle) - centre)[0])

        def best_in_groups(part: tuple[Array, Array]) -> Array:
            # All the coordinates are centred again each time, since keeping them would copy X.
            coordinates = centred(part[0]) if axes is None else part[0]
            half = part[1]
            counted = jnp.where(half[:, None] < jnp.inf, coordinates, 0)
            return (counted @ point - half).reshape(-1, group).max(axis=1)

        best = lax.map(best_in_groups, (starts if axes is None else projections, halves))
        scores, groups = lax.top_k(best.ravel(), chosen)
        # Slicing what top_k gives would make XLA sort the whole row, at several times the cost.
        return jnp.sort(groups), term - 2 * scores.min()

    def measure(task: tuple[Array, Array, Array]) -> _Found:
        query, groups, floor = task
        index, is_counted = (
            table.reshape(-1, group)[groups].ravel() for table in (members, counts)
        )
        keys, index = least(keys_to(distance, query, rows[index], is_counted), index, k)
        return index, in_range & (keys.max() < floor) & jnp.isfinite(floor)

    def search(queries: Array) -> _Found:
        per_query = max(members.size // group, block, _FLOORS_PER_TILE // _TILE_QUERIES)
        tile = tile_size(len(queries), per_query, _FLOORS_PER_TILE)
        groups, floors = map_rows(screen, queries, tile)
        tile = tile_size(len(queries), chosen * group * rows[0].size, _MEASURED_ELEMENTS)
        return map_rows(measure, (queries, groups, floors), tile)

    return search
