"""Levelling the columns that are constant but for rounding."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.model import Model
from jaxsl.core.table import Table
from jaxsl.inputs.arrays import AnyArray, is_sharded
from jaxsl.linalg.noise import MAX_COPIED, is_narrow
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.precision import where
from jaxsl.runtime.tracing import is_traced

# So few rows clear nearly every column, which is then not read.
_SAMPLE_ROWS = 16


def without_noise(model: Model, X: Any, live: np.ndarray | None) -> Any:
    """X, with one value in place of each column that is noise on the `live` rows."""
    if isinstance(X, Table):
        return X.replace(numbers=without_noise(model, X.numbers, live))
    is_matrix = isinstance(X, AnyArray) and X.ndim == 2 and X.dtype.kind == "f"
    if not is_matrix or X.dtype.itemsize < 4 or is_sharded(X):
        return X
    if is_traced(X) or (isinstance(X, Array) and any(d.platform != "cpu" for d in X.devices())):
        return X if model.blanks_noise and X.size > MAX_COPIED else _levelled(X)
    values = np.asarray(X)
    rows = np.arange(len(X)) if live is None else np.flatnonzero(live)
    sample = values[rows[:: 1 + len(rows) // _SAMPLE_ROWS]]
    with np.errstate(invalid="ignore", over="ignore"):
        suspects = np.flatnonzero(is_narrow(sample.min(axis=0), sample.max(axis=0)))
        columns = values[np.ix_(rows, suspects)]
        low = columns.min(axis=0)
        high = columns.max(axis=0)
        is_noise = is_narrow(low, high) & (low < high)
    if not is_noise.any():
        return X
    values = values.copy()
    values[np.ix_(rows, suspects[is_noise])] = low[is_noise]
    return values


@jax.custom_jvp
def _at_most(X: Array, ceiling: Array) -> Array:
    return lax.min(X, lax.broadcast_in_dim(ceiling, X.shape, (1,)))


# Derivatives pass through, as they do for a column that is exactly constant.
_at_most.defjvps(lambda tangent, *_: tangent, None)


@compiled
def _levelled(X: Array) -> Array:
    values = lax.stop_gradient(X)
    low = values.min(axis=0)
    ceiling = where(is_narrow(low, values.max(axis=0)), low, jnp.inf)
    return _at_most(X, lax.optimization_barrier(ceiling))  # Else it is found anew for each row.
