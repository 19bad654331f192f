"""A few numbers by which a fit knows its own rows, whatever their order, origin or padding."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.dataset import Dataset
from jaxsl.runtime.precision import epsilon, safe_divide, where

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

    # Side by side, as each sum is a kernel to compile.
    pair = jnp.stack([x, y])
    is_known = is_live[None] & (pair == pair)  # A gap may yet be imputed.
    top = pair.max(axis=1, where=is_known, initial=-jnp.inf)
    pair = where(is_known, pair - top[:, None], 0)
    pair -= jnp.sum(pair * weights[None], axis=1, keepdims=True)
    spread = jnp.sum(jnp.abs(pair) * weights[None], axis=1)
    origin = jnp.abs(data.X.origin).max(initial=0) * np.array([1, 0], weights.dtype)
    rounding = safe_divide(4 * epsilon(pair) * (jnp.abs(top) + origin), spread).sum()
    product = weights * jnp.prod(safe_divide(pair, spread[:, None]), axis=0)
    sums = jnp.stack([weights * weights, product, jnp.abs(product)]).sum(axis=1)
    count = jnp.sum(is_live, dtype=jnp.int32).astype(weights.dtype)
    moments = sums[0], *spread, safe_divide(sums[1], sums[2])
    return jnp.stack([count, data.total_weight, *moments]), rounding
