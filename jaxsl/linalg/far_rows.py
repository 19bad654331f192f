"""Rows that lie far out in two columns at once, as a code for a missing value does.

Such rows make the two columns look alike, and so hide what the other rows say of their difference.
A row that is far out in one column does no such harm, since scaling that column absorbs it.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsl.linalg.design import Design, Shear
from jaxsl.linalg.sampling import spread_rows
from jaxsl.linalg.sparse_design import SparseDesign
from jaxsl.runtime.batching import only_if, pooled
from jaxsl.runtime.precision import safe_divide

# Enough rows for a column's usual size to be right within a small factor.
_USUAL_ROWS = 128
# A row is far out at this many times the usual size. No ordinary column has a tail so long.
FAR = 100.0


def usual_sizes(design: Design, weight: Array) -> Array:
    """Each column's geometric mean magnitude, zeros aside. Infinity if it shows only zeros."""
    weight = _shared(design, weight)
    if isinstance(design, SparseDesign):
        sizes = design.geometric_means(weight > 0)
    else:
        entries = jnp.abs(design.take(spread_rows(jnp.sign(weight), _USUAL_ROWS)).dense())
        sizes = jnp.exp(jnp.mean(jnp.log(entries), axis=0, where=entries > 0))
    return jnp.where(sizes > 0, sizes, jnp.inf)


def largest_entries(design: Design, weight: Array) -> Array:
    """`design.largest_entries`, found once for all the fits of a batch that share the design."""
    return design.largest_entries(_shared(design, weight))


def second_largest(design: Design, sizes: Array) -> Array:
    """For each row, its second largest entry, with each measured against its column's size."""

    def second(entries: Array) -> Array:
        is_largest = jnp.arange(entries.shape[1])[None] == entries.argmax(axis=1)[:, None]
        return jnp.where(is_largest, 0, entries).max(axis=1)

    if isinstance(design, SparseDesign):
        return second(design.large_entries(1 / sizes))
    return design.per_row(lambda block: second(jnp.abs(block.dense()) / sizes[None]))


def without_far_rows(design: Design, weight: Array) -> Array:
    """Weights under which no row counts for more than one that is only just far out."""
    excess = second_largest(design, usual_sizes(design, weight)) / FAR
    return weight / jnp.maximum(excess, 1) ** 2


def shear_for(design: Design, weight: Array, ridge: Array) -> Shear:
    """One that leaves the farthest row far out in a single column, if that helps the other rows.

    A code less itself is exactly zero, so the difference of two columns is then seen clearly.
    Penalised columns are left alone, since a ridge on sheared ones would not be diagonal.
    """
    first = int(design.intercept)
    is_live = _shared(design, weight) > 0
    sizes = usual_sizes(design, weight)

    def farthest(design: Design) -> Array:
        return jnp.where(is_live, second_largest(design, sizes), 0)

    before = farthest(design)
    row = design.take(before.argmax()[None]).dense()[0, first:]
    entries = jnp.where(_shared(design, ridge)[first:] > 0, 0, jnp.abs(row) / sizes[first:])
    pivot = entries.argmax()
    ratios = jnp.where(entries > FAR, safe_divide(row, row[pivot]), 0).at[pivot].set(0)

    def helps() -> Array:
        return farthest(design.replace(shear=Shear(pivot, ratios))).max() < before.max() / 2

    is_used = only_if(ratios.any(), helps, jnp.array(False))
    return Shear(pivot, jnp.where(is_used, ratios, 0))


def far_rows_rule(
    design: Design,
    weight: Array,
    limit: float,
    *,
    curvatures: Callable[[], Array] | None = None,
    largest: Array | None = None,
    negligible: Any = 0,
    suspected: Any = True,
) -> Array:
    """Whether far rows inflate the variance of some coefficient by more than about `limit`.

    Args:
        curvatures: gives each row's weight in the Hessian, if that is not `weight`.
        largest: the columns' `largest_entries`, which spare most designs the pass over the rows.
        negligible: for each column, a size at which its entries cannot move its coefficient.
    """
    sizes = usual_sizes(design, weight)
    if largest is not None:
        suspected &= jnp.sum((largest > FAR * sizes) & (FAR * sizes > negligible)) > 1

    def inflation() -> Array:
        share = weight if curvatures is None else curvatures()
        entries = second_largest(design, sizes)
        is_far = (entries > FAR) & (share > 0)
        return safe_divide(jnp.where(is_far, share * entries * entries, 0).sum(), share.sum())

    return only_if(suspected, lambda: inflation() > limit, jnp.array(False))


def _shared(design: Design, weight: Array) -> Array:
    return pooled(weight, unless_batched=design.values)
