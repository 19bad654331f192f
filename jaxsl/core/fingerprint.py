"""A few numbers by which a fit knows its own rows, whatever their order, origin or padding."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.dataset import Dataset
from jaxsl.runtime.precision import epsilon, inner, safe_divide, where

# Other rows from the same source differ by about 1 / sqrt(n).
TOLERANCE = 1e-4


def fingerprint(data: Dataset) -> Array:
    """The count and total weight of the rows, then some moments of y and of X's first column."""
    return _measured(lax.stop_gradient(data))[0]


def has_fingerprint(data: Dataset, expected: Array) -> Array:
    """The total weight aside, since a survey's weights are rescaled."""
    found, rounding = _measured(lax.stop_gradient(data))
    sizes = jnp.abs(found).at[-1].set(1)
    is_near = jnp.abs(found - expected)[2:] <= (TOLERANCE + rounding) * sizes[2:]
    return (found[0] == expected[0]) & (is_near.all() | (rounding > 1))


def _measured(data: Dataset) -> tuple[Array, Array]:
    """With the share of the moments that the rounding of X and y can account for."""
    weights = data.normalised_weights
    is_live = weights > 0
    numbers = getattr(data.X.values, "filled", data.X.values)
    numbers = numbers.reshape(len(weights), -1)
    x = numbers[:, 0] if numbers.shape[1] else jnp.zeros_like(weights)
    y = data.y.reshape(len(weights), -1)[:, 0].astype(weights.dtype)

    def standardised(values: Array, origin: Array) -> tuple[Array, Array, Array]:
        is_known = is_live & (values == values)  # A gap may yet be imputed.
        top = values.max(where=is_known, initial=-jnp.inf)
        values = where(is_known, values - top, 0)
        values -= inner(weights, values)
        spread = inner(weights, jnp.abs(values))
        rounding = safe_divide(4 * epsilon(values) * (jnp.abs(top) + origin), spread)
        return safe_divide(values, spread), spread, rounding

    x, x_spread, x_rounding = standardised(x, jnp.abs(data.X.origin).max(initial=0))
    y, y_spread, y_rounding = standardised(y, jnp.zeros_like(x_spread))
    agreement = safe_divide(inner(weights, x * y), inner(weights, jnp.abs(x * y)))
    count = jnp.sum(is_live, dtype=jnp.int32).astype(weights.dtype)
    moments = inner(weights, weights), x_spread, y_spread, agreement
    return jnp.stack([count, data.total_weight, *moments]), x_rounding + y_rounding
