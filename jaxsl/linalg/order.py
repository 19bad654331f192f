"""Order statistics of weighted values, where a weight is a repeat count."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsl.runtime.precision import epsilon, safe_divide


def ranked(values: Array, weight: Array, rank: Array) -> Array:
    """The least of the non-negative `values` with a weight of `rank` at or below it.

    Such floats are ordered as their bits are, so bisection finds it exactly, and in a fraction
    of the time that sorting takes. A rank beyond the total weight gives the largest value.
    """
    integer = jnp.dtype(f"int{8 * values.dtype.itemsize}")
    bits = lax.bitcast_convert_type(lax.stop_gradient(values), integer)
    weight, rank = lax.stop_gradient((weight, rank))

    def try_bit(found: Array, bit: Array) -> tuple[Array, None]:
        below = jnp.where(bits < (found | bit), weight, 0).sum()
        return jnp.where(below < rank, found | bit, found), None

    places = jnp.arange(8 * integer.itemsize - 2, -1, -1, dtype=integer)
    found = lax.scan(try_bit, jnp.zeros((), integer), 1 << places)[0]
    return jnp.where((bits <= found) & (weight > 0), values, 0).max()


def median(values: Array, weight: Array) -> Array:
    """The median of non-negative values: the mean of the middle two, if there are two."""
    half = weight.sum() / 2
    nudge = 2 * epsilon(weight)
    return (
        ranked(values, weight, half * (1 - nudge)) + ranked(values, weight, half * (1 + nudge))
    ) / 2


def trimmed_deviation(values: Array, weight: Array) -> Array:
    """The standard deviation without the top and bottom tenth, as R's loess takes it.

    Where that is zero, as for a rare indicator, nothing is trimmed. It has the divisor n, and so
    differs from R's by a factor that is the same for every column.
    """
    order = jnp.argsort(values)
    values = values[order]
    weight = weight[order]
    ends = jnp.cumsum(weight)
    trim = jnp.ceil(ends[-1] / 10 * (1 - 4 * epsilon(weight)))
    kept = jnp.maximum(jnp.minimum(ends, ends[-1] - trim) - jnp.maximum(ends - weight, trim), 0)
    trimmed = _deviation(values, jnp.where(weight > 0, kept, 0))
    return jnp.where(trimmed > 0, trimmed, _deviation(values, weight))


def _deviation(values: Array, weight: Array) -> Array:
    weights = safe_divide(weight, weight.sum())
    moves = jnp.where(weight > 0, values - values[jnp.argmax(weight)], 0)
    extent = lax.stop_gradient(jnp.abs(moves).max())
    moves = safe_divide(moves, extent)
    variance = weights @ (moves - weights @ moves) ** 2
    return extent * jnp.sqrt(jnp.where(variance > 0, variance, 1))


def radii_on_line(places: Array, weight: Array, rank: Array, queries: Array) -> Array:
    """`ranked(abs(places - query), weight, rank)` for each query, by bisection on sorted places."""
    ends = jnp.cumsum(weight)
    # The shortest run of places, from each one, that has the weight. Their middles are in order.
    last = jnp.searchsorted(ends, jnp.pad(ends[:-1], (1, 0)) + jnp.minimum(rank, ends[-1]))
    tops = jnp.append(places, jnp.inf)[last]
    after = jnp.searchsorted(places / 2 + tops / 2, queries)
    runs = jnp.stack([after - 1, after]).clip(0, len(places) - 1)
    return jnp.maximum(queries[None] - places[runs], tops[runs] - queries[None]).min(axis=0)
