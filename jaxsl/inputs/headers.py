"""A data frame's columns by name, and what their names say about how a file was read."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable
from typing import Any

from jaxsl.core.extras import nw
from jaxsl.inputs.arrays import AnyArray
from jaxsl.inputs.levels import listed
from jaxsl.inputs.series import Column, brief

# What pandas, polars and pyarrow call a column whose header is empty.
_UNNAMED = re.compile(r"\s*|Unnamed: \d+|_duplicated_\d+")


def as_frame(name: str, value: Any) -> nw.DataFrame[Any] | None:
    """The value as a data frame, if it is one."""
    if isinstance(value, AnyArray):
        return None
    if _is_arrow(value):
        _require_distinct(name, value.column_names)
        return nw.from_arrow(value, backend="pyarrow")
    if nw.dependencies.is_into_dataframe(value):
        _require_distinct(name, value.columns)
        return nw.from_native(value, eager_only=True)
    if isinstance(nw.from_native(value, pass_through=True), nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame; collect it first, as with {name}.collect().")
    return None


def columns_of(name: str, frame: nw.DataFrame[Any]) -> dict[str, Column]:
    return {
        str(label): Column(f"{name}'s column {brief(str(label))}", frame.get_column(label))
        for label in frame.columns
    }


def require_named(columns: dict[str, Column]) -> None:
    """Refuse the columns that a file's reader made up, which would silently become features."""
    for label in columns:
        _require_name("X", label)


def require_separated(name: str, columns: Iterable[Column]) -> None:
    """Refuse a lone column that holds a file's whole lines."""
    if len(columns := list(columns)) != 1:
        return
    header = str(columns[0].series.name)
    series = columns[0].series
    if separators := [mark for mark in ";\t|, " if _parts_lines(mark, header, series)]:
        raise ValueError(
            f"{name} is one column named {brief(header)}: the file was read with the wrong "
            f"separator. Read it again with {separators[0]!r} as the separator or, if that is "
            "one name, rename the column."
        )


def select(columns: dict[str, Column], names: list[str]) -> dict[str, Column]:
    """The named columns, in that order."""
    if not (absent := [name for name in names if name not in columns]):
        return {name: columns[name] for name in names}
    require_separated("X", [column for column in columns.values() if isinstance(column, Column)])
    spare = {_letters(name): name for name in columns.keys() - set(names)}
    if near := [name for name in absent if _letters(name) in spare]:
        advice = (
            f"Rename {brief(spare[_letters(near[0])])} to {brief(near[0])}: letter case, spaces "
            "and punctuation count."
        )
    else:
        advice = f"It has {listed(columns)}; add or rename columns to match."
    raise ValueError(
        f"X lacks the columns {listed(absent)}, which the model was fitted on. {advice}"
    )


def column_named(frame: nw.DataFrame[Any], argument: str, name: str) -> Any:
    """As the frame's own library holds it."""
    labels = {str(label): label for label in frame.columns}
    if name not in labels:
        require_separated("X", columns_of("X", frame).values())
        raise ValueError(
            f"{argument} is the column {brief(name)}, which X lacks. It has {listed(labels)}."
        )
    return frame.get_column(labels[name]).to_native()


def first_repeat(names: Iterable[str]) -> str | None:
    return next((name for name, count in collections.Counter(names).items() if count > 1), None)


def _is_arrow(value: Any) -> bool:
    """A Table or a RecordBatch. The type is asked, since pandas answers for a column's name."""
    return hasattr(type(value), "column_names") and hasattr(value, "__arrow_c_stream__")


def _require_distinct(name: str, labels: Iterable[Any]) -> None:
    if (repeat := first_repeat(map(str, labels))) is not None:
        _require_name(name, repeat)
        raise ValueError(
            f"{name} has a repeated column, {brief(repeat)}. Drop or rename all but one of them."
        )


def _require_name(name: str, label: str) -> None:
    if label.startswith("sep="):
        raise ValueError(
            f"{name} has a column {brief(label)}: a line that names the separator was read as the "
            "header. Read the file again with that separator, and skip its first line."
        )
    if _UNNAMED.fullmatch(label):
        raise ValueError(
            f"{name}'s column {label!r} has no name of its own. It may be row numbers saved with "
            "the file or a separator at the end of each line, or the header may stand below a "
            "title. Drop or name the column, or tell the file's reader (index_col=0, skiprows=)."
        )


def _parts_lines(mark: str, header: str, series: nw.Series[Any]) -> bool:
    count = header.count(mark)
    if mark in ";\t":
        # The cells prove nothing: after a decimal comma, pandas keeps only a line's last piece.
        return count > 0
    # These may well be part of one name, as in "City, State".
    if count < 2 or series.dtype != nw.String:
        return False
    return all(str(line).count(mark) >= count for line in series.head(5).to_list())


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name)).casefold()
