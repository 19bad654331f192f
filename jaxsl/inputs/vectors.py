"""What stands beside X, such as y and the weights, where a series or a data frame holds it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from jaxsl.core.extras import nw
from jaxsl.inputs.arrays import AnyArray, as_array, as_numbers
from jaxsl.inputs.headers import as_frame, columns_of, require_separated
from jaxsl.inputs.levels import refuse_text, refuse_twins, require_clean
from jaxsl.inputs.series import Coded, Column, all_numbers, as_floats, date_names


def columns_in(name: str, value: Any) -> list[Column]:
    """The columns of a series or a data frame; none for anything else."""
    if isinstance(value, AnyArray):
        return []
    if nw.dependencies.is_into_series(value):
        return [Column(name, nw.from_native(value, series_only=True))]
    frame = as_frame(name, value)
    return [] if frame is None else list(columns_of(name, frame).values())


def read_numbers(name: str, value: Any) -> AnyArray:
    """Numbers from anything. A frame of one column is that column."""
    if not (columns := columns_in(name, value)):
        return as_numbers(name, value)
    require_separated(name, columns)
    alternative = "; or, if these are labels, use a classifier" if name == "y" else ""
    vectors = [numbers_in(column, column.read(), alternative) for column in columns]
    return vectors[0] if len(vectors) == 1 else np.column_stack(vectors)


def read_labels(name: str, value: Any, *, are_classes: bool = False) -> AnyArray:
    """Labels from anything. If they `are_classes`, two spellings of one must not make two."""
    if not (columns := columns_in(name, value)):
        return as_array(name, value)
    require_separated(name, columns)
    vectors = [_labels_in(column, column.read(), are_classes) for column in columns]
    return vectors[0] if len(vectors) == 1 else np.column_stack(vectors)


def read_groups(name: str, value: Any) -> AnyArray:
    """Labels that are read as a factor's levels are: dates pass, and doubtful text does not."""
    if len(columns := columns_in(name, value)) != 1:
        array = read_labels(name, value)
        if array.dtype.kind == "M":
            dates = np.asarray(array)
            return np.where(np.isnat(dates), np.array(None), date_names(dates))
        if array.dtype.kind == "U" and array.ndim == 1:
            values, codes = np.unique(array, return_inverse=True)
            require_clean(Column(name, None), Coded(codes, values.tolist()))  # type: ignore[arg-type]
        return array
    cells = columns[0].read(as_levels=True)
    if isinstance(cells, Coded):
        require_clean(columns[0], cells)
    return _labels_in(columns[0], cells, are_classes=False)


class Declared(NamedTuple):
    """A categorical's values in its own order, and whether it says that the order is meant."""

    values: list[Any]
    is_ordered: bool


def declared_order(y: Any) -> Declared | None:
    if type(y).__name__ == "Categorical":  # pandas', outside a series.
        return Declared(y.categories.tolist(), y.ordered)
    columns = columns_in("y", y)
    if len(columns) != 1 or columns[0].series.dtype not in (nw.Categorical, nw.Enum):
        return None
    return Declared(columns[0].read().values, nw.is_ordered_categorical(columns[0].series))  # type: ignore[union-attr]


def numbers_in(column: Column, cells: np.ndarray | Coded, alternative: str = "") -> np.ndarray:
    if not isinstance(cells, Coded):
        return cells
    if not all_numbers(cells.values):
        refuse_text(column, cells, alternative)
    return as_floats(cells)


def require_aligned(**arguments: Any) -> None:
    """Refuse pandas objects whose rows are labelled differently, since rows pair by position."""
    indexed = [(name, value.index) for name, value in arguments.items() if _has_index(value)]
    for name, index in indexed[1:]:
        first, expected = indexed[0]
        if len(index) != len(expected) or index.equals(expected):
            continue
        # `equals` also tells types apart, such as integers and nullable integers.
        pairs = enumerate(zip(map(str, index), map(str, expected), strict=True))
        if differing := next(((row, a, b) for row, (a, b) in pairs if a != b), None):
            row, given, wanted = differing
            raise ValueError(
                f"{name}'s index disagrees with {first}'s: row {row} is labelled {given} in {name} "
                f"and {wanted} in {first}. Use {name}.loc[{first}.index] to pair rows by label, "
                f"or {name}.to_numpy() to pair them by position."
            )


def require_apart(X: Any, y: Any, formula: Any = None) -> None:
    """Refuse a response that was left among the features."""
    if not (responses := columns_in("y", y)) or (frame := as_frame("X", X)) is None:
        return
    used = frame.columns
    if formula:
        used = [request.name for request in formula.requests(list(map(str, used)))]
        used += formula.derived_names[1]
    for name, series in ((response.series.name, response.series) for response in responses):
        if name in used and name in frame.columns and _are_equal(frame.get_column(name), series):
            raise ValueError(
                f"X's column {name!r} is y itself, so the fit would only copy it. Drop it from "
                f"{'the formula' if formula else 'X'}."
            )


def _has_index(value: Any) -> bool:
    if isinstance(value, AnyArray | None):
        return False
    kinds = nw.dependencies
    return kinds.is_pandas_like_dataframe(value) or kinds.is_pandas_like_series(value)


def _are_equal(a: nw.Series[Any], b: nw.Series[Any]) -> bool:
    return np.array_equal(a.drop_nulls().to_numpy(), b.drop_nulls().to_numpy())


def _labels_in(column: Column, cells: np.ndarray | Coded, are_classes: bool) -> np.ndarray:
    dtype = column.series.dtype
    if not isinstance(cells, Coded):
        # Reading made floats of whole numbers with gaps, and of Python's own.
        is_changed = cells.dtype.kind == "f" and not (dtype.is_float() or dtype.is_decimal())
        return np.array(column.series.to_list(), object) if is_changed else cells
    values = cells.values
    if cells.is_declared and not all_numbers(values):
        values = list(map(str, values))
    is_blank = [isinstance(value, str) and not value.strip() for value in values]
    is_gap = cells.spread(np.array(is_blank, bool), True)
    if are_classes and not cells.is_declared:
        occurring = np.unique(cells.codes[~is_gap]).tolist()
        refuse_twins(column, cells, occurring, "list them in classes=")
    if is_gap.any() or len(set(map(type, values))) > 1:
        labels = cells.spread(np.array(values, object), None)
        labels[is_gap] = None
        return labels
    return np.array(values)[cells.codes]
