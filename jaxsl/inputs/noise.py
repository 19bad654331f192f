"""Columns that are constant but for rounding, as a sum of shares is.

Scaled up, the rounding would pass for a feature, with a coefficient as large as it is small.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.table import Table
from jaxsl.inputs.arrays import AnyArray, is_sharded
from jaxsl.runtime.batching import only_if
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.precision import where
from jaxsl.runtime.tracing import is_traced

# A sum of a few dozen terms stays within this many roundings of its true value.
_ROUNDINGS = 16
# Differences that reach this may be whole numbers, and so are data however large the column.
_LEAST_DATA = 0.5
# So few rows clear nearly every column, which is then not read.
_SAMPLE_ROWS = 16
# The most numbers of a traced X that are levelled, since that takes a copy.
_MAX_TRACED_NUMBERS = 2**22


def without_noise(X: Any, live: np.ndarray | None) -> Any:
    """X, with one value in place of each column that is noise on the `live` rows."""
    if isinstance(X, Table):
        return X.replace(numbers=without_noise(X.numbers, live))
    is_matrix = isinstance(X, AnyArray) and X.ndim == 2 and X.dtype.kind == "f"
    if not is_matrix or X.dtype.itemsize < 4 or is_sharded(X):
        return X
    if is_traced(X) or (isinstance(X, Array) and any(d.platform != "cpu" for d in X.devices())):
        return _levelled(X) if X.size <= _MAX_TRACED_NUMBERS else X
    values = np.asarray(X)
    rows = np.arange(len(X)) if live is None else np.flatnonzero(live)
    sample = values[rows[:: 1 + len(rows) // _SAMPLE_ROWS]]
    with np.errstate(invalid="ignore", over="ignore"):
        suspects = np.flatnonzero(_is_narrow(sample.min(axis=0), sample.max(axis=0)))
        columns = values[np.ix_(rows, suspects)]
        low = columns.min(axis=0)
        high = columns.max(axis=0)
        is_noise = _is_narrow(low, high) & (low < high)
    if not is_noise.any():
        return X
    values = values.copy()
    values[np.ix_(rows, suspects[is_noise])] = low[is_noise]
    return values


def has_unlevelled_noise(X: Any) -> Any:
    """Whether a traced X that is too large to copy has such a column, and so cannot be fitted."""
    if not (is_traced(X) and isinstance(X, Array) and X.ndim == 2 and X.size > _MAX_TRACED_NUMBERS):
        return np.False_
    return _has_noise(X) if X.dtype.kind == "f" and X.dtype.itemsize >= 4 else np.False_


@compiled
def _has_noise(X: Array) -> Array:
    def is_noise(rows: Array) -> Array:
        low, high = rows.min(axis=0), rows.max(axis=0)
        return jnp.any(_is_narrow(low, high) & (low < high))

    X = lax.stop_gradient(X)
    # A column of noise shows it in any few hundred rows.
    return only_if(is_noise(X[: _SAMPLE_ROWS**2]), lambda: is_noise(X), jnp.array(False))


def _is_narrow(low: Any, high: Any) -> Any:
    width = high - low
    return (width < _ROUNDINGS * np.finfo(low.dtype).eps * abs(high)) & (width < _LEAST_DATA)


@compiled
def _levelled(X: Array) -> Array:
    """Derivatives pass through, as they do for a column that is exactly constant."""
    values = lax.stop_gradient(X)
    low = values.min(axis=0)
    is_noise = _is_narrow(low, values.max(axis=0))
    return X - where(is_noise[None], values - low[None], 0)
