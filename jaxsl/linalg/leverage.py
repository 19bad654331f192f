"""High-leverage rows that lie far out in two columns at once, as a code for a missing value does.

Such rows make the two columns look alike, and so hide what the other rows say of their difference.
A row that is far out in one column does no such harm, since scaling that column absorbs it. The
methods that work in X's precision use this to know when they cannot be believed.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsl.linalg.design import Design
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
    if not isinstance(design, SparseDesign):
        design = design.take(spread_rows(jnp.sign(weight), _USUAL_ROWS))
        weight = jnp.ones(_USUAL_ROWS, weight.dtype)
    sizes = design.geometric_means(weight)
    return jnp.where(sizes > 0, sizes, jnp.inf)


def largest_entries(design: Design, weight: Array) -> Array:
    """`design.largest_entries`, found once for all the fits of a batch that share the design."""
    return design.largest_entries(_shared(design, weight))


def second_largest(design: Design, sizes: Array) -> Array:
    """For each row, its second largest entry, with each measured against its column's size."""

    def second(block: Design) -> Array:
        entries = block.large_entries(1 / sizes)
        is_largest = jnp.arange(entries.shape[1])[None] == entries.argmax(axis=1)[:, None]
        return jnp.where(is_largest, 0, entries).max(axis=1)

    return design.per_row(second)


def inflates_variance(
    design: Design,
    weight: Array,
    limit: float,
    *,
    curvatures: Callable[[], Array] | None = None,
    largest: Array | None = None,
    negligible: Any = 0,
    suspected: Any = True,
) -> Array:
    """Whether such rows inflate the variance of some coefficient by more than about `limit`.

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
