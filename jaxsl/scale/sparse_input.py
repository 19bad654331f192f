"""A sparse matrix that can be an argument of `jit` and `vmap`."""

from typing import Any

from jaxsl.inputs.arrays import as_numbers, is_sparse, working_dtype
from jaxsl.inputs.columns import as_columns
from jaxsl.linalg.sparse import SparseColumns


def sparse(X: Any) -> SparseColumns:
    """A SciPy sparse matrix as a pytree on the device, which every verb takes as X.

    The verbs take SciPy's matrices as they are. This is for passing one through your own `jit` or
    `vmap`, and for laying it out once before many fits. It has `shape` and `dtype`.

    >>> import jaxsl as sl, scipy.sparse
    >>> sl.scale.sparse(scipy.sparse.eye_array(1000, dtype="float32"))
    SparseColumns(shape=(1000, 1000), dtype=float32)
    """
    if not is_sparse(X):
        raise TypeError(f"X must be a SciPy sparse matrix or array, not {type(X).__name__}.")
    matrix = as_numbers("X", X)
    columns = as_columns(matrix, working_dtype(matrix))
    assert isinstance(columns, SparseColumns)
    return columns
