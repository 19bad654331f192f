"""Reading SciPy's sparse matrices, and laying them out for the device."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from scipy import sparse

from jaxsl.linalg.padded_rows import RUN, PaddedRows
from jaxsl.runtime.buffers import aligned_empty

_MAX_SIDE = 2**31 - 2**24
_WIDTHS = (2, 4, 8)
# Summing a strip into its line costs about as much as gathering this many entries.
_STRIP_COST = 2


class HostSparse(sparse.csr_array):
    """Sorted rows without duplicates. Unlike SciPy's own classes, it has a length."""

    def __len__(self) -> int:
        return self.shape[0]


def read_sparse(X: Any) -> HostSparse:
    """The matrix that `X.toarray()` would be. X is left as it is."""
    if X.ndim != 2:
        raise ValueError(f"X must be (rows, columns), but its shape is {X.shape}.")
    if max(X.shape) > _MAX_SIDE:
        raise ValueError(f"A sparse X can have {_MAX_SIDE:,} rows or columns, not {X.shape}.")
    matrix = HostSparse(X)
    matrix.check_format()
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def split_filled(X: HostSparse) -> tuple[np.ndarray, np.ndarray, sparse.csr_array]:
    """The columns with an entry in most rows: their numbers and their values; and the rest."""
    is_filled = 2 * np.bincount(X.indices, minlength=X.shape[1]) > len(X)
    numbers = np.flatnonzero(is_filled).astype(np.int32)
    if not len(numbers):
        return numbers, np.empty((len(X), 0), X.dtype), X
    filled = X[:, numbers]
    kept = ~is_filled[X.indices]
    rest = X.data[kept], X.indices[kept], X.indptr - filled.indptr
    return numbers, filled.toarray(), sparse.csr_array(rest, shape=X.shape)


def lay_out(
    X: sparse.csr_array, dtype: np.dtype, both_ways: bool
) -> tuple[PaddedRows, PaddedRows | None, PaddedRows | None]:
    """X's finite entries by row and, if that is wanted, by column; and any others by row."""
    X, faults = _split_faults(X, dtype)
    with ThreadPoolExecutor(1) as helper:
        by_column = helper.submit(lambda: _lines(X.tocsc()) if both_ways else None)
        return _lines(X), by_column.result(), None if faults is None else _lines(faults)


def _split_faults(X: sparse.csr_array, dtype: np.dtype) -> tuple[Any, Any]:
    def holding(values: np.ndarray) -> sparse.csr_array:
        return sparse.csr_array((values, X.indices, X.indptr), shape=X.shape)

    with np.errstate(over="ignore"):
        values = X.data.astype(dtype, copy=False)
    is_finite = np.isfinite(values)
    if is_finite.all():
        return holding(values), None
    faults = holding(np.where(is_finite, 0, values)).copy()
    faults.eliminate_zeros()
    return holding(np.where(is_finite, values, 0)), faults


def _lines(X: Any) -> PaddedRows:
    lengths = np.diff(X.indptr)
    width = min(_WIDTHS, key=lambda w: (w + _STRIP_COST) * _strips(lengths, w).sum(dtype=np.int64))
    counts = _strips(lengths, width)
    first = np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)
    total = _rounded_up(int(first[-1]))
    longest = int(counts.max(initial=1))
    line = np.full(total, max(0, len(lengths) - 1), np.int32)
    line[: first[-1]] = np.repeat(np.arange(len(lengths), dtype=np.int32), counts)

    used = np.zeros(total, np.uint8)
    used[: first[-1]] = width
    used[first[1:][counts > 0] - 1] = (lengths[counts > 0] - 1) % width + 1
    is_entry = np.tri(width + 1, width, -1, bool).take(used, axis=0)
    values = _padded(X.data, is_entry, X.dtype)
    places = _padded(X.indices, is_entry, np.int32)
    runs = _run_lines(line, len(lengths)) if longest > RUN else None
    return PaddedRows(values, places, line, first, runs, 1 << (longest - 1).bit_length())  # type: ignore[arg-type]


def _padded(entries: np.ndarray, is_entry: np.ndarray, dtype: Any) -> np.ndarray:
    strips = aligned_empty(is_entry.shape, dtype)
    strips.fill(0)
    strips[is_entry] = entries
    return strips


def _strips(lengths: np.ndarray, width: int) -> np.ndarray:
    return (lengths + (width - 1)) // width


def _rounded_up(count: int) -> int:
    """To four binary digits, so that matrices of about one size share a compiled program."""
    unit = max(64, 1 << max(0, count.bit_length() - 4))
    return max(1, -(-count // unit)) * unit


def _run_lines(line: np.ndarray, n_lines: int) -> np.ndarray:
    lines = np.zeros(n_lines + len(line) // RUN, np.int32)
    lines[line + np.arange(len(line), dtype=np.int32) // RUN] = line
    return np.maximum.accumulate(lines)
