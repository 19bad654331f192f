"""One column of a data frame, as numbers or as codes, whichever library holds it."""

from __future__ import annotations

import datetime
import decimal
import numbers
from typing import Any, NamedTuple

import numpy as np

from jaxsl.core.extras import nw

_NUMBERS = (numbers.Real, decimal.Decimal, np.bool_)
_TIMES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
DATE_ADVICE = (
    "Turn them into numbers, such as the days since a start, or into levels by a formula's C(); "
    "or drop the column."
)


class Coded(NamedTuple):
    """Each row's position in the distinct `values`, or -1 where it has none.

    A categorical column `is_declared`: the user has said that its values are levels, and they
    come in its order.
    """

    codes: np.ndarray
    values: list[Any]
    is_declared: bool = False

    def spread(self, table: Any, missing: Any) -> np.ndarray:
        """For each row, the entry of `table` that stands for its value."""
        return np.append(table, missing)[self.codes]

    def first_row(self, code: int) -> int:
        return int(np.argmax(self.codes == code))


class Column(NamedTuple):
    """A series, or `cells` that have been read already, and what messages call it."""

    title: str
    series: nw.Series[Any]
    cells: Any = None

    def read(self, *, as_levels: bool = False) -> np.ndarray | Coded:
        """Numbers, with NaN for a missing one, or codes for anything else. Dates can be levels."""
        if self.cells is not None:
            return self.cells
        dtype = self.series.dtype
        if dtype.is_numeric() or dtype == nw.Boolean:
            return _numbers(self.series)
        if dtype == nw.Unknown and (cells := _unusual_numbers(self.series)) is not None:
            return cells
        if as_levels and dtype in (nw.Date, nw.Datetime):
            return of_dates(
                self.series.cast(nw.Datetime).to_numpy()
                if dtype == nw.Date
                else self.series.to_numpy()
            )
        if dtype.is_temporal():
            raise TypeError(f"{self.title} holds dates or times. {DATE_ADVICE}")
        coded = self._coded()
        if coded.is_declared:
            return coded
        if all_numbers(coded.values):
            return as_floats(coded)
        if as_levels and all(isinstance(v, datetime.date) for v in coded.values):
            return of_dates(
                coded.spread(np.array(coded.values, "M8[us]"), np.datetime64("NaT", "us"))
            )
        if as_levels and all(hasattr(value, "to_timestamp") for value in coded.values):
            return coded._replace(values=list(map(str, coded.values)))
        self._refuse_objects(coded)
        return coded

    def row(self, position: int) -> str:
        return f"row {position}{self.index_note(position)}"

    def index_note(self, position: int) -> str:
        """pandas' label for a row, where that is not its position."""
        index = None if self.series is None else nw.maybe_get_index(self.series)
        label = str(position if index is None else index[position])
        return "" if label == str(position) else f" (index {label})"

    def cell(self, coded: Coded, code: int) -> str:
        return f"{brief(coded.values[code])} in {self.row(coded.first_row(code))}"

    def _coded(self) -> Coded:
        advice = f"{self.title} holds lists or records; give each of their entries a column."
        if self.series.dtype.is_nested():
            raise TypeError(advice)
        try:
            return _factorize(self.series)
        except TypeError as error:  # They cannot be hashed.
            raise TypeError(advice) from error

    def _refuse_objects(self, coded: Coded) -> None:
        kinds = set(map(type, coded.values))
        if not (odd := {kind for kind in kinds if not issubclass(kind, (str, *_NUMBERS))}):
            return
        code = next(code for code, value in enumerate(coded.values) if type(value) in odd)
        cell = self.cell(coded, code)
        value = coded.values[code]
        if isinstance(value, _TIMES) or hasattr(value, "to_timestamp"):
            raise TypeError(f"{self.title} holds dates or times, such as {cell}. {DATE_ADVICE}")
        raise TypeError(
            f"{self.title} has {cell}, which is neither a real number nor text. Convert the "
            "column, or make it categorical."
        )


def date_names(dates: np.ndarray) -> np.ndarray:
    """The same for a moment whichever library held it, and in whatever unit."""
    return np.datetime_as_string(dates, unit="auto")


def of_dates(dates: np.ndarray) -> Coded:
    values, codes = np.unique(dates, return_inverse=True)
    return Coded(np.where(np.isnat(dates), -1, codes), date_names(values).tolist(), True)


def all_numbers(values: list[Any]) -> bool:
    return all(issubclass(kind, _NUMBERS) for kind in set(map(type, values)))


def as_floats(coded: Coded) -> np.ndarray:
    return coded.spread(np.array(coded.values, float), np.nan)


def as_coded(cells: np.ndarray | Coded) -> Coded:
    if isinstance(cells, Coded):
        return cells
    values, codes = np.unique(cells, return_inverse=True)
    return Coded(np.where(np.isnan(cells), -1, codes), values.tolist())


def brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _numbers(series: nw.Series[Any]) -> np.ndarray:
    if series.dtype in (nw.Decimal, nw.Int128, nw.UInt128):
        series = series.cast(nw.Float64)
    if not series.null_count():
        return series.to_numpy()
    present = series.drop_nulls().to_numpy()
    cells = np.full(len(series), np.nan, present.dtype if present.dtype.kind == "f" else float)
    cells[~series.is_null().to_numpy()] = present
    return cells


def _unusual_numbers(series: nw.Series[Any]) -> np.ndarray | None:
    """Big-endian numbers, and Arrow's short decimals and `bool8`, which narwhals does not know."""
    native = series.to_native()
    kind = getattr(native, "dtype", None)
    if isinstance(kind, np.dtype):
        return np.asarray(native, kind.newbyteorder("=")) if kind.kind in "iuf" else None
    if str(getattr(native, "type", kind)).startswith(("decimal", "extension<arrow.bool8")):
        cells = [cell if isinstance(cell, _NUMBERS) else np.nan for cell in series.to_list()]
        return np.array(cells, float)
    return None


def _factorize(series: nw.Series[Any]) -> Coded:
    # narwhals has no such call, and does not give the order of unordered categories.
    is_declared = series.dtype in (nw.Categorical, nw.Enum)
    native = series.to_native()
    if series.implementation.is_pandas_like():
        if hasattr(native, "cat"):
            return Coded(native.cat.codes.to_numpy(), native.cat.categories.tolist(), True)
        codes, values = native.factorize(sort=False)
        return Coded(codes, values.tolist(), is_declared)
    if series.implementation.is_pyarrow():
        return _from_dictionary(native, is_declared)
    if is_declared or series.dtype == nw.String:
        return _from_text(series, is_declared)
    return of_objects(series.to_list())


def _from_dictionary(chunks: Any, is_declared: bool) -> Coded:
    if chunks.null_count == len(chunks):  # It may have no type at all.
        return Coded(np.full(len(chunks), -1), [], is_declared)
    encoded = chunks.dictionary_encode().combine_chunks()
    # A dictionary may itself hold nulls, or one value twice.
    entries = of_objects(encoded.dictionary.to_pylist())
    codes = np.append(entries.codes, -1)[encoded.indices.cast("int64").fill_null(-1).to_numpy()]
    codes[chunks.is_null().to_numpy()] = -1
    return Coded(codes, entries.values, is_declared)


def _from_text(series: nw.Series[Any], is_declared: bool) -> Coded:
    text = series.cast(nw.String).drop_nulls()
    dtype = series.dtype
    values = list(dtype.categories if isinstance(dtype, nw.Enum) else text.unique().sort())
    codes = np.full(len(series), -1)
    if len(text):
        positions = text.replace_strict(values, list(range(len(values))), return_dtype=nw.Int64)
        codes[~series.is_null().to_numpy()] = positions.to_numpy()
    return Coded(codes, values, is_declared)


def of_objects(cells: list[Any]) -> Coded:
    positions: dict[Any, int] = {}
    codes = [-1 if cell is None else positions.setdefault(cell, len(positions)) for cell in cells]
    return Coded(np.array(codes, int), list(positions))
