"""Data frames: numbers pass, text and categories become indicators, and columns go by name."""

from typing import Any, NoReturn

import numpy as np

from jaxsl.core.schema import Schema, Source, feature_names
from jaxsl.inputs.arrays import AnyArray
from jaxsl.inputs.headers import as_frame, columns_of, first_repeat, require_named, select
from jaxsl.inputs.levels import find_levels, level_positions, listed
from jaxsl.inputs.series import Coded, Column, as_coded, brief
from jaxsl.inputs.vectors import numbers_in, read_numbers
from jaxsl.runtime.limits import check_memory
from jaxsl.runtime.tracing import is_traced

# Float64 holds every whole number up to here.
_EXACT_INTEGERS = 2**53


def read_table(
    X: Any, schema: Schema | None = None, sample_weight: Any = None
) -> tuple[AnyArray, Schema | None]:
    """X as an array and, for a data frame, its encoding: `schema`, or one found from its rows.

    A row of weight zero adds no level and may have gaps, which become NaN.
    """
    if (frame := as_frame("X", X)) is None:
        return read_numbers("X", X), None
    live = _live_rows(sample_weight, len(frame))
    columns = columns_of("X", frame)
    if schema is None:
        require_named(columns)
    else:
        columns = select(columns, [source.name for source in schema])
    cells = {name: column.read() for name, column in columns.items()}
    if schema is None:
        schema = tuple(_source(name, columns[name], cells[name], live) for name in columns)
        _require_distinct_features(schema)
    # Until traced weights are known, no row is sure to count.
    required = np.full(len(frame), sample_weight is None) if live is None else live
    vectors = [_vector(s, columns[s.name], cells[s.name], required) for s in schema]
    _require_complete(columns, schema, vectors, required)
    return _matrix(schema, vectors, len(frame)), schema


def read_new_rows(X: Any, schema: Schema | None) -> AnyArray:
    """X encoded as a fit's rows were. A fit to an array takes a frame's numbers by position."""
    if schema is None and (frame := as_frame("X", X)) is not None:
        schema = tuple(Source(str(name)) for name in frame.columns)
    return read_table(X, schema)[0]


def with_declared_levels(X: Any, schema: Schema) -> Schema:
    """The frame's `schema`, with the levels that its categorical columns list and its rows lack."""
    frame = as_frame("X", X)
    assert frame is not None

    def widened(source: Source, column: Column) -> Source:
        cells = column.read()
        if not isinstance(cells, Coded) or not cells.is_declared:
            return source
        return _source(
            source.name, column, cells._replace(codes=np.arange(len(cells.values))), None
        )

    return tuple(map(widened, schema, columns_of("X", frame).values()))


def _live_rows(sample_weight: Any, n_rows: int) -> np.ndarray | None:
    """None if the weights are absent or traced, or so wrong that their own check will say so."""
    if sample_weight is None or is_traced(sample_weight):
        return None
    weight = np.asarray(read_numbers("sample_weight", sample_weight))
    return weight != 0 if weight.shape == (n_rows,) else None


def _source(name: str, column: Column, cells: Any, live: np.ndarray | None) -> Source:
    if isinstance(cells, Coded):
        return Source(name, find_levels(column, cells, live))
    if cells.dtype.kind in "iu":
        _require_resolved(column, cells if live is None else cells[live])
    return Source(name)


def _require_resolved(column: Column, integers: np.ndarray) -> None:
    """Refuse integers whose differences would keep fewer than six digits in float64."""
    if len(integers):
        low = int(integers.min())
        high = int(integers.max())
        size = max(-low, high)
        if size > _EXACT_INTEGERS and 0 < high - low < 1e6 * np.spacing(float(size)):
            raise ValueError(
                f"{column.title} holds integers from {low} to {high}, too large for float64 to "
                f"tell apart. Subtract {low} from it or, if it is an identifier, drop it."
            )


def _require_distinct_features(schema: Schema) -> None:
    if (repeat := first_repeat(feature_names(schema))) is not None:
        first, second, *_ = (source.name for source in schema if repeat in source.features)
        raise ValueError(
            f"X's columns {brief(first)} and {brief(second)} both give a feature named "
            f"{brief(repeat)}. Rename one of them."
        )


def _vector(source: Source, column: Column, cells: Any, required: np.ndarray) -> np.ndarray:
    """Numbers with NaN for a gap, or positions in the levels with -1."""
    if source.levels is None:
        return numbers_in(column, cells)
    return level_positions(column, as_coded(cells), source.levels, required)


def _require_complete(
    columns: dict[str, Column], schema: Schema, vectors: list[np.ndarray], required: np.ndarray
) -> None:
    gaps = {
        source.name: np.isnan(vector) if source.levels is None else vector < 0
        for source, vector in zip(schema, vectors, strict=True)
    }
    if spoiled := [name for name, gap in gaps.items() if (gap & required).any()]:
        _refuse_gap(columns[spoiled[0]], spoiled[0], gaps, required)


def _refuse_gap(
    column: Column, name: str, gaps: dict[str, np.ndarray], required: np.ndarray
) -> NoReturn:
    bad = gaps[name] & required
    row = int(bad.argmax())
    if len(gaps) > 1 and all(gap[row] for gap in gaps.values()):
        raise ValueError(
            f"X's {column.row(row)} is empty: {brief(name)} and every other column are missing. "
            'Drop such rows from the table, as pandas\' dropna(how="all") does.'
        )
    if len(bad) > 1 and gaps[name].all():
        advice = "The whole column is empty: fill it in, or fit without it."
    else:
        advice = f"Fill it in or drop the row; that column has {bad.sum():,} missing."
    if others := [other for other, gap in gaps.items() if other != name and (gap & required).any()]:
        advice += f" There are gaps in {listed(others)} too."
    advice += " A row with a sample_weight of 0 may have gaps."
    place = f"row {row}, column {brief(name)}{column.index_note(row)}"
    raise ValueError(f"X has a missing value in {place}. {advice}")


def _matrix(schema: Schema, vectors: list[np.ndarray], n_rows: int) -> np.ndarray:
    pairs = list(zip(schema, vectors, strict=True))
    dtype = _common_dtype([vector for source, vector in pairs if source.levels is None])
    shape = n_rows, len(feature_names(schema))
    if shape[1] > 2 * len(schema):
        remedy = "merge rare levels, or pass the indicators as a SciPy sparse matrix"
        check_memory("X and its indicators would be {} numbers", shape, dtype, remedy)
    # A feature at a time, so that each is written in one run.
    features: np.ndarray = np.zeros(shape[::-1], dtype)
    start = 0
    for source, vector in pairs:
        block = features[start : (start := start + len(source.features))]
        if source.levels is None:
            block[0] = vector
        else:
            rows = np.flatnonzero(vector > 0)
            block[vector[rows] - 1, rows] = 1
            block[:, vector < 0] = np.nan
    return features.T


def _common_dtype(numbers: list[np.ndarray]) -> type:
    """Float32 for a table of float32. Booleans and indicators have no say."""
    dtypes = {vector.dtype for vector in numbers} - {np.dtype(bool)}
    is_single = dtypes and all(dtype.kind == "f" and dtype.itemsize <= 4 for dtype in dtypes)
    return np.float32 if is_single else np.float64
