"""Data frames of numbers, whose columns are known by name."""

from typing import Any

import narwhals as nw
import numpy as np

from jaxsl.inputs.arrays import AnyArray, as_numbers

Names = tuple[str, ...]


def read_table(X: Any, expected: Names | None = None) -> tuple[AnyArray, Names | None]:
    """X as an array and its column names, in the `expected` order if it is a data frame."""
    if not nw.dependencies.is_into_dataframe(X):
        return as_numbers("X", X), None
    frame = nw.from_native(X, eager_only=True)
    columns = {str(name): frame.get_column(name) for name in frame.columns}
    names = expected or tuple(columns)
    if missing := [name for name in names if name not in columns]:
        raise ValueError(f"X lacks the columns {missing}, which the model was fitted on.")
    if not names:
        return np.empty((len(frame), 0)), names
    return np.column_stack([_numbers(name, columns[name]) for name in names]), names


def _numbers(name: str, column: nw.Series[Any]) -> np.ndarray:
    if not (column.dtype.is_numeric() or column.dtype == nw.Boolean):
        raise TypeError(
            f"X's column {name!r} has type {column.dtype}; convert it to numbers or to indicators."
        )
    is_plain = column.dtype in (nw.Float32, nw.Boolean) and not column.null_count()
    return (column if is_plain else column.cast(nw.Float64)).to_numpy()
