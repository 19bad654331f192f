"""Bringing X to the device without losing the digits of an off-centre column."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.dataset import Columns
from jaxsl.core.schema import first_features, outline
from jaxsl.core.table import Table
from jaxsl.inputs.arrays import describe, is_sparse, working_dtype
from jaxsl.inputs.sharded import on_host
from jaxsl.linalg.coded import CodedColumns, CodedMatrix, Factor
from jaxsl.linalg.sparse import PartlyFilled, SparseColumns, SparseMatrix
from jaxsl.runtime.buffers import aligned_empty
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.placement import can_copy
from jaxsl.runtime.tracing import is_eager, is_traced


def as_columns(
    X: Any, dtype: np.dtype, live: np.ndarray | None = None, origin: np.ndarray | None = None
) -> Columns:
    """Subtract `origin`, or one found from the `live` rows, before any rounding to `dtype`."""
    if isinstance(X, SparseColumns):
        return X if X.dtype == dtype else _cast(X, dtype)
    if isinstance(X, Table):
        return _coded_columns(X, dtype, live, origin)
    if is_sparse(X):
        return _sparse_columns(X, dtype, live, origin)
    zero = np.zeros(X.shape[1:], dtype)
    if isinstance(X, Array):
        if X.dtype.kind in "iu" and not is_traced(X):
            if _is_on_host(X) and not X.committed:
                return as_columns(np.asarray(X), dtype, live, origin)
            with jax.ensure_compile_time_eval():
                return _from_integers(X, zero, live, origin)
        with jax.ensure_compile_time_eval():
            return Columns(X if X.dtype == dtype else X.astype(dtype), jax.device_put(zero))
    values = aligned_empty(X.shape, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        if X.dtype.kind in "iu" or X.dtype.itemsize > dtype.itemsize:
            origin = _origin(X, dtype, live) if origin is None else origin
            np.subtract(X, origin.astype(np.float64)[None], out=values, casting="unsafe")
        else:
            origin = zero
            values[...] = X
    if is_eager():
        # It may yet be padded, and a compiled call moves it in less time than device_put takes.
        return Columns(values, origin)  # type: ignore[arg-type]
    with jax.ensure_compile_time_eval():
        return Columns(*jax.device_put((values, origin)))


@compiled
def _from_integers(X: Array, zero: Array, live: Array | None, origin: Array | None) -> Columns:
    """What the host would make of whole numbers, on the device where they lie."""
    X = X.astype(jnp.int32) if X.dtype.itemsize < 4 else X
    if origin is None:
        where = None if live is None else jnp.expand_dims(live, range(1, X.ndim))
        ends = jnp.iinfo(X.dtype)
        least = X.min(axis=0, where=where, initial=X.dtype.type(ends.max))
        most = X.max(axis=0, where=where, initial=X.dtype.type(ends.min))
        origin = jnp.where(least <= most, jnp.zeros_like(least).clip(least, most), 0)
        origin = origin.astype(zero.dtype)
    # A float holds each of the two parts exactly.
    low = X & 2047
    values = ((X - low).astype(float) - origin[None]) + low.astype(float)
    return Columns(values.astype(zero.dtype), origin)


@compiled
def finite_rows(values: Array | PartlyFilled) -> Array:
    # A product reads the matrix about three times as fast as a reduction of booleans.
    matrix = values if isinstance(values, PartlyFilled) else values.reshape(len(values), -1)
    return jnp.isfinite(matrix @ jnp.full(matrix.shape[1], _share(matrix), matrix.dtype))


def find_finite_rows(X: Any, columns: Columns) -> np.ndarray:
    """`finite_rows` of a concrete X. What may yet be padded must not compile for its own size."""
    if isinstance(columns, CodedColumns):
        matrix = columns.values
        finite = find_finite_rows(X, Columns(matrix.filled, columns.origin))
        return np.all([finite, *(~np.asarray(factor.is_gap) for factor in matrix.factors)], axis=0)
    if _is_on_host(columns.values) and can_copy(columns.values):
        values = np.asarray(columns.values).reshape(len(X), -1)
        # Not by BLAS, whose threads would go on spinning and slow the fit by a fifth.
        with np.errstate(all="ignore"):
            is_clean = np.isfinite(np.einsum("ij->", values))
        return np.ones(len(X), bool) if is_clean else np.isfinite(values).all(axis=1)
    with jax.ensure_compile_time_eval():
        return np.asarray(on_host(finite_rows(columns.values)))


def without_gaps(columns: Columns) -> Columns:
    """Its numbers with zero for NaN, so that a check sees only infinities."""

    def zeroed(values: Any) -> Any:
        return (jnp if is_traced(values) else np).where(values != values, 0, values)

    if not isinstance(columns, CodedColumns):
        return columns.replace(values=zeroed(columns.values))
    return Columns(zeroed(columns.values.filled), columns.origin)


def refuse_row(X: Any, columns: Any, row: int, names: tuple[str, ...] | None) -> None:
    if isinstance(X, Table):  # Its gaps have been refused already.
        names = tuple(source.name for source in X.schema if source.levels is None)
        numbers = getattr(columns.values, "filled", columns.values)
        refuse_row(X.numbers, Columns(numbers, columns.origin), row, names)
    with jax.ensure_compile_time_eval():
        held = np.ravel(columns.take(jnp.array([row])).values)
        given = held if isinstance(X, SparseColumns) else np.ravel(_given_row(X, row))
    column = int(np.argmin(np.isfinite(held)))
    raise ValueError(
        f"X must be finite, but row {row}, column {repr(names[column]) if names else column} is "
        f"{describe(given[column], working_dtype(X))}. Fill it in, drop the row, or give the row "
        'a sample_weight of 0. For NaN there are also missing="drop" and features.Impute.'
    )


def _share(matrix: Any) -> float:
    """A weight for each column so small that no finite row's sum can overflow."""
    return 0.25 / max(1, matrix.shape[1])


def _is_on_host(values: Any) -> bool:
    if isinstance(values, Array):
        return [device.platform for device in values.devices()] == ["cpu"]
    return isinstance(values, np.ndarray)


def _given_row(X: Any, row: int) -> np.ndarray:
    return X[[row]].toarray() if is_sparse(X) else np.asarray(X[row])


def _sparse_columns(
    X: Any, dtype: np.dtype, live: np.ndarray | None, origin: np.ndarray | None
) -> SparseColumns:
    """An `origin` marks rows that are to be scored, which need no layout by column."""
    from jaxsl.inputs.sparse import lay_out, split_filled  # It imports scipy.sparse.

    numbers, values, rest = split_filled(X)
    filled = as_columns(values, dtype, live, None if origin is None else origin[numbers])
    whole_origin = np.zeros(X.shape[1], dtype)
    whole_origin[numbers] = filled.origin
    layouts = lay_out(rest, dtype, both_ways=origin is None)
    matrix = SparseMatrix(filled.values, numbers, *layouts, X.shape[1])  # type: ignore[arg-type]
    with jax.ensure_compile_time_eval():
        return SparseColumns(*jax.device_put((matrix, whole_origin)))


def _coded_columns(
    X: Table, dtype: np.dtype, live: np.ndarray | None, origin: np.ndarray | None
) -> CodedColumns:
    placed = list(zip(X.schema, first_features(X.schema), strict=True))
    numeric = [start for source, start in placed if source.levels is None]
    starts = tuple(start for source, start in placed if source.levels is not None)
    widths = [source.width for source in X.schema if source.levels is not None]
    factors = tuple(Factor(c, None, width) for c, width in zip(X.codes, widths, strict=True))
    filled = as_columns(X.numbers, dtype, live, None if origin is None else origin[numeric])
    whole_origin: Any = np.zeros(X.shape[1], dtype)
    whole_origin[numeric] = filled.origin
    matrix = CodedMatrix(filled.values, factors, starts)
    shares = X.shares and tuple(block.astype(dtype) for block in X.shares)
    averages = jax.tree.map(lambda average: average.astype(dtype), X.averages)
    sources = outline(X.schema) if X.is_named else None
    return CodedColumns(matrix, whole_origin, sources, shares, averages)


def _cast(X: SparseColumns, dtype: np.dtype) -> SparseColumns:
    with jax.ensure_compile_time_eval():
        return jax.tree.map(lambda part: part.astype(dtype) if part.dtype == X.dtype else part, X)


def _origin(X: np.ndarray, dtype: np.dtype, live: np.ndarray | None) -> np.ndarray:
    """Each column's value nearest zero, or zero if it has both signs: no entry grows."""
    rows = X if live is None or live.all() else X[live]
    if not len(rows):
        return np.zeros(X.shape[1:], dtype)
    origin = np.clip(0, np.fmin.reduce(rows, axis=0), np.fmax.reduce(rows, axis=0)).astype(dtype)
    return np.where(np.isfinite(origin), origin, dtype.type(0))
