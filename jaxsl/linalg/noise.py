"""Columns that are constant but for rounding, as a sum of shares is.

Scaled up, the rounding would pass for a feature, with a coefficient as large as it is small.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.linalg.design import Design
from jaxsl.runtime.batching import only_if
from jaxsl.runtime.precision import where

# A sum of a few dozen terms stays within this many roundings of its true value.
_ROUNDINGS = 16
# Differences that reach this may be whole numbers, and so are data however large the column.
_LEAST_DATA = 0.5
# Most columns show in so many rows that they are not noise.
_SAMPLE_ROWS = 128
# The most numbers of a traced X that are worth a copy, where the model can do without one.
MAX_COPIED = 2**21


def is_narrow(low: Any, high: Any) -> Any:
    width = high - low
    return (width < _ROUNDINGS * np.finfo(low.dtype).eps * abs(high)) & (width < _LEAST_DATA)


def noise_columns(values: Array, usual: Array, weights: Array | None) -> Array:
    """Which columns are noise on the rows of positive weight. Most tables are not read whole.

    Args:
        usual: for each column, a value that one of those rows has.
    """
    values = lax.stop_gradient(values)
    weights = jnp.ones(len(values), values.dtype) if weights is None else weights

    def reach(block: Design, weights: Array, _: Any) -> tuple[Array, Any]:
        moves = where(weights[:, None] > 0, block.values - usual[None], 0)
        return jnp.stack([-moves.min(axis=0), moves.max(axis=0)]), ()

    def ends(values: Array, weights: Array) -> tuple[Array, Array]:
        below, above = Design(values).for_gram().scan(reach, weights, combine=jnp.maximum)[0]
        return usual - below.clip(0), usual + above.clip(0)

    def on_all_rows() -> Array:
        low, high = ends(values, weights)
        return is_narrow(low, high) & (low < high)

    sample = np.linspace(0, len(values) - 1, _SAMPLE_ROWS).astype(np.int32)
    suspects = is_narrow(*ends(values[sample], weights[sample]))
    return only_if(suspects.any(), on_all_rows, suspects)
