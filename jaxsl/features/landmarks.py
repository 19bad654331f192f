"""Choosing training rows to centre features on."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxsl.core.dataset import Columns, normalised
from jaxsl.core.pytree import Pytree
from jaxsl.runtime.precision import safe_divide


class Landmarks(Pytree):
    """`active` is False for a row that is deleted or repeats another: its feature is zero.

    `bandwidth` is the median distance, if the transform was given none.
    """

    rows: Columns
    active: Array
    bandwidth: Array | None = None


def every_row(X: Columns, weights: Array) -> Landmarks:
    order, totals, _ = _distinct_rows(*lax.stop_gradient((X.values, normalised(weights))))
    return Landmarks(
        X.without_deleted_rows(weights), jnp.zeros(len(order), bool).at[order].set(totals > 0)
    )


def sampled_rows(X: Columns, weights: Array, count: int, key: Array) -> Landmarks:
    """Draw distinct rows in proportion to their total weight, whatever their order."""
    if count > len(weights):
        raise ValueError(
            f"{count:,} centers cannot be drawn from {len(weights):,} rows; ask for fewer."
        )
    chosen, totals = _drawn(X, weights, count, key, X.dtype)
    return Landmarks(X.take(chosen).without_deleted_rows(totals), totals > 0)


def sampled_with_weights(X: Columns, weights: Array, count: int) -> tuple[Array, Array]:
    """The positions of `count` rows that stand for all of them, the same in every run."""
    chosen, totals = _drawn(X, weights, count, jax.random.key(0), jnp.float32)
    # If rows were left out, the heavy ones have been favoured in the draw already.
    return chosen, jnp.where(totals.min() > 0, 1, totals)


def _drawn(
    X: Columns, weights: Array, count: int, key: Array, dtype: DTypeLike
) -> tuple[Array, Array]:
    order, totals, rank = _distinct_rows(*lax.stop_gradient((X.values, normalised(weights))))
    noise = jax.vmap(lambda index: jax.random.gumbel(jax.random.fold_in(key, index), dtype=dtype))(
        rank
    )
    chosen = lax.top_k(jnp.log(totals) + noise, count)[1]
    return order[chosen], totals[chosen]


def _distinct_rows(values: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Sort the live rows so that equal ones meet.

    Returns the order, each run's total share at its first row (zero at the others), and the
    number of the run that each row is in.
    """
    live = weights > 0
    low = values.min(axis=0, where=live[:, None], initial=jnp.inf)
    high = values.max(axis=0, where=live[:, None], initial=-jnp.inf)
    mix = safe_divide(1.5 + jnp.cos(jnp.arange(len(low), dtype=values.dtype)), high - low)
    # A column at a time, so that equal rows are sure to round alike.
    sketch, _ = lax.scan(
        lambda total, column: (total + (column[0] - column[1]) * column[2], None),
        jnp.zeros_like(weights),
        (values.T, low, mix),
    )
    order = jnp.argsort(jnp.where(live, sketch, jnp.inf))
    is_first = jnp.any(values[order] != values[jnp.roll(order, 1)], axis=1).at[0].set(True)
    run = jnp.cumsum(is_first, dtype=jnp.int32) - 1
    totals = jax.ops.segment_sum(weights[order], run, len(run))
    return order, jnp.where(is_first, totals[run], 0), run
