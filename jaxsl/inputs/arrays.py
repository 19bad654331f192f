"""Reading anything array-like, on the host unless it is JAX's already."""

import sys
from typing import Any, cast

import jax
import numpy as np
from jax import Array

from jaxsl.core.model import Model
from jaxsl.linalg.sparse import SparseColumns
from jaxsl.runtime.tracing import is_traced

AnyArray = Array | np.ndarray


def is_sharded(array: Any) -> bool:
    """Whether this is a concrete array of which no one device holds the whole."""
    return isinstance(array, Array) and not is_traced(array) and not array.is_fully_replicated


def is_sparse(value: Any) -> bool:
    # It is slow to import, and whoever holds one of its matrices has imported it.
    scipy_sparse = sys.modules.get("scipy.sparse")
    return isinstance(value, SparseColumns) or bool(scipy_sparse and scipy_sparse.issparse(value))


def arranged(model: Model, X: Any) -> Any:
    """X in the shape that `model` takes, if it takes X's kind."""
    if not model.takes_sparse:
        require_dense(f"This {type(model).__name__}", X)
    return model.arrange(X)


def require_dense(subject: str, X: Any) -> None:
    if is_sparse(X):
        raise TypeError(
            f"{subject} needs dense input, and X is sparse; pass X.toarray(). Sparse X is for "
            "fitting and applying Linear models, alone or in OneVsRest, OneVsOne or OutputCode."
        )


def refuse_formula(name: str, value: Any) -> None:
    if isinstance(value, str) or type(value).__name__ == "Formula":
        raise TypeError(
            f"{name} must be data, not {str(value)[:60]!r}. Names and formulas are for fit and "
            'its like, as in fit(model, frame, "y ~ a + b").'
        )


def as_array(name: str, value: Any) -> AnyArray:
    """X alone may be sparse, and then has only an array's `len`, `shape`, `ndim` and `dtype`."""
    if isinstance(value, Array):
        return value
    if isinstance(value, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(value), np.nan, value.data.astype(object))
    if is_sparse(value):
        if name != "X":
            raise TypeError(f"{name} is sparse, and only X may be; pass {name}.toarray().")
        from jaxsl.inputs.sparse import read_sparse

        return cast(AnyArray, value if isinstance(value, SparseColumns) else read_sparse(value))
    if value is None:
        raise TypeError(f"{name} must be an array, not None.")
    try:
        return np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jax.numpy.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular, but its rows differ in length.") from error


def as_numbers(name: str, value: Any) -> AnyArray:
    array = as_array(name, value)
    if array.dtype == object:
        return _unbox(name, np.asarray(array))
    if array.dtype.kind not in "biuf" and not jax.dtypes.issubdtype(array.dtype, np.floating):
        raise TypeError(f"{name} must hold real numbers, but its dtype is {array.dtype}.")
    return array


def working_dtype(array: AnyArray) -> np.dtype:
    """The float that JAX would hold the array in, and at least float32."""
    is_float = jax.dtypes.issubdtype(array.dtype, np.floating)
    is_narrow = is_float and array.dtype.itemsize <= 4
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float32 if is_narrow else np.float64))


def rounded(array: AnyArray, dtype: np.dtype) -> AnyArray:
    """The array in `dtype`. If it is concrete it is on the host, to be checked, and is a copy.

    JAX adopts an aligned NumPy array as it is, so the caller could otherwise change a fit later.
    """
    if is_traced(array) or is_sharded(array):
        return array.astype(dtype)
    with np.errstate(over="ignore"):
        return np.array(array, dtype)


def remainder(given: AnyArray, held: AnyArray) -> np.ndarray | None:
    """What rounding took off `given`, or None if nothing can have been."""
    if is_traced(given) or is_sharded(given) or held.dtype == np.float64:
        return None
    if np.can_cast(given.dtype, held.dtype):
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        lost = (np.asarray(given, np.float64) - held).astype(held.dtype)
    return np.where(np.isfinite(lost), lost, held.dtype.type(0))


def describe(value: Any, dtype: np.dtype) -> str:
    """Name a number that was refused, with the reason if only rounding spoiled it."""
    overflows = np.isfinite(value) and abs(float(value)) > float(np.finfo(dtype).max)
    return f"{value}, which is too large for {dtype}" if overflows else f"{value}"


def _unbox(name: str, array: np.ndarray) -> np.ndarray:
    def number(cell: Any) -> float:
        if isinstance(cell, str | bytes):
            raise TypeError
        return np.nan if cell is None else float(cell)

    numbers = np.empty(array.shape)
    for index, cell in np.ndenumerate(array):
        try:
            numbers[index] = number(cell)
        except TypeError:
            place = f"{name}{list(index)}" if index else name
            raise TypeError(f"{name} must hold real numbers, but {place} is {cell!r}.") from None
    return numbers
