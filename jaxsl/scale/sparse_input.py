"""A sparse matrix that can be an argument of `jit` and `vmap`."""

from typing import Any

from jaxsl.inputs.arrays import as_numbers, is_sparse, working_dtype
from jaxsl.inputs.columns import as_columns
from jaxsl.linalg.sparse import SparseColumns


def sparse(X: Any) -> SparseColumns:
    """Put a SciPy sparse matrix on the device, as a pytree that can stand for X.

    `fit` and the other functions take SciPy's matrices as they are. This is for passing one through
    your own `jit` or `vmap`, and for laying it out once before many fits.

    Args:
        X: an (n, d) SciPy sparse matrix or array.

    Returns:
        A pytree with `shape` and `dtype`, which is taken wherever a sparse X is.

    Examples:
        >>> import scipy.sparse
        >>> import jaxsl as sl
        >>> X = sl.scale.sparse(scipy.sparse.csr_array([[0.0], [1.0], [2.0]]))
        >>> X
        SparseColumns(shape=(3, 1), dtype=float32)
        >>> print(f"{sl.fit(sl.LinearRegression(), X, [1, 3, 5]).params.coef[0]:.2f}")
        2.00
    """
    if not is_sparse(X):
        raise TypeError(f"X must be a SciPy sparse matrix or array, not {type(X).__name__}.")
    matrix = as_numbers("X", X)
    columns = as_columns(matrix, working_dtype(matrix))
    assert isinstance(columns, SparseColumns)
    return columns
