"""Rows that stand for all the rows, chosen without randomness."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.runtime.precision import where
from jaxsl.runtime.shards import count_shards, in_shards

_GOLDEN_RATIO = (1 + 5**0.5) / 2
_CENTRE_ROWS = 15


def spread_rows(weights: Array, count: int) -> Array:
    """Draw `count` rows in proportion to `weights`, one from each equal slice of their total.

    Slices cover sorted rows evenly, and the place in each moves so as not to echo periodic rows.
    """
    # Even weights are a constant, whose running sum XLA would take seconds to fold.
    weights = lax.optimization_barrier(lax.stop_gradient(weights))
    slices = np.arange(count)
    places = ((slices + (0.5 + slices * _GOLDEN_RATIO) % 1) / count).astype(weights.dtype)
    method = "compare_all" if count * len(weights) < 2**14 else "scan"
    search = functools.partial(jnp.searchsorted, method=method)
    if (n_shards := count_shards(weights)) == 1:
        running = jnp.cumsum(weights)
        rows = search(running, places * running[-1])
    else:
        # Each device counts its own rows that come before each place.
        running = jnp.cumsum(in_shards(weights, n_shards), axis=1)
        ends = jnp.cumsum(running[:, -1])
        within = (places * ends[-1])[None] - (ends - running[:, -1])[:, None]
        rows = jax.vmap(search)(running, within).sum(axis=0, dtype=jnp.int32)
    # Rounding in the running sum can land on a row that has no share.
    drawn = weights[rows]
    return where(drawn > 0, rows, rows[jnp.argmax(drawn)])


def spread_order(count: int) -> np.ndarray:
    """An order of `count` places, any run of which is spread evenly over them all."""
    return np.argsort(np.arange(count) * _GOLDEN_RATIO % 1).astype(np.int32)


def typical_row(values: Array, weights: Array | None) -> Array:
    """Each column's median over a few rows.

    Being one of the column's own values, it leaves a constant column exactly zero and a rare
    indicator sparse, and no outlier drags it away.
    """
    if weights is None:
        places = np.linspace(0, len(values) - 1, _CENTRE_ROWS).astype(np.int32)
        rows = jnp.asarray(values).at[places].get(wrap_negative_indices=False)
    else:
        rows = values[spread_rows(weights, _CENTRE_ROWS)]
    rows = lax.stop_gradient(rows)
    # Counting is far quicker than a batch of tiny sorts.
    finite = jnp.isfinite(rows)
    at_or_below = jnp.sum(finite[None] & (rows[None] <= rows[:, None]), axis=1)
    upper_half = finite & (at_or_below + at_or_below >= finite.sum(axis=0, keepdims=True))
    median = where(upper_half, rows, jnp.inf).min(axis=0)
    return where(jnp.isfinite(median), median, 0)
