"""Columns that are constant but for rounding, as a sum of shares is.

Scaled up, the rounding would pass for a feature, with a coefficient as large as it is small.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.runtime.batching import only_if

# A sum of a few dozen terms stays within this many roundings of its true value.
_ROUNDINGS = 16
# Differences that reach this may be whole numbers, and so are data however large the column.
_LEAST_DATA = 0.5
# A column of noise shows it in any few hundred rows.
_SAMPLE_ROWS = 256
# The most numbers of a traced X that are worth a copy, where the model can do without one.
MAX_COPIED = 2**22


def is_narrow(low: Any, high: Any) -> Any:
    width = high - low
    return (width < _ROUNDINGS * np.finfo(low.dtype).eps * abs(high)) & (width < _LEAST_DATA)


def noise_columns(values: Array, weights: Array | None) -> Array:
    """Which columns are noise on the rows of positive weight. Most tables are not read whole."""
    values = lax.stop_gradient(values)
    is_live = jnp.ones(len(values), bool) if weights is None else weights > 0

    def among(rows: Any) -> Array:
        low = values[rows].min(axis=0, where=is_live[rows, None], initial=jnp.inf)
        high = values[rows].max(axis=0, where=is_live[rows, None], initial=-jnp.inf)
        return is_narrow(low, high) & (low < high)

    suspects = among(np.linspace(0, len(values) - 1, _SAMPLE_ROWS).astype(np.int32))
    return only_if(suspects.any(), lambda: among(slice(None)), suspects)
