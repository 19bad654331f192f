"""Data frames: numbers pass, text and categories become indicators, and columns go by name."""

from collections.abc import Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxsl.core.model import Model
from jaxsl.core.schema import Request, Schema, Source, feature_names
from jaxsl.core.table import Table
from jaxsl.inputs.aligning import is_pandas, with_rows_matched
from jaxsl.inputs.arrays import AnyArray, refuse_formula, require_dense
from jaxsl.inputs.factors import cell_positions, cells_for, coded_for
from jaxsl.inputs.headers import (
    as_frame,
    columns_of,
    first_repeat,
    require_named,
    require_separated,
    select,
)
from jaxsl.inputs.levels import (
    declared,
    find_levels,
    level_positions,
    listed,
    require_clean,
    with_reference,
)
from jaxsl.inputs.series import Coded, Column, as_coded, brief, of_dates, of_objects
from jaxsl.inputs.vectors import columns_in, numbers_in, read_labels, read_numbers
from jaxsl.linalg.coded import is_worth_coding
from jaxsl.runtime.tracing import is_traced

# Float64 holds every whole number up to here.
_EXACT_INTEGERS = 2**53


def read_table(
    X: Any,
    schema: Schema | None = None,
    sample_weight: Any = None,
    model: Model | None = None,
    *,
    is_penalised: bool = False,
) -> tuple[Any, Schema | None]:
    """X as an array and, for a data frame, its encoding: `schema`, or one found from its rows.

    A row of weight zero adds no level and may have gaps, which become NaN. For a `model` that has
    a formula, or can use large factors as they are, X comes back as a `Table`.
    """
    formula = model and model.formula
    table = X if isinstance(X, Table) else _read(X, schema, sample_weight, model, is_penalised)
    if not isinstance(table, Table):
        return table, None
    if formula:
        return table.replace(is_named=True), table.schema
    n_indicators = table.shape[1] - table.numbers.shape[1]
    stays_coded = model and model.takes_sparse and is_worth_coding(len(table), n_indicators)
    return table if stays_coded else table.written_out(), table.schema


def read_new_rows(X: Any, schema: Schema | None, model: Model | None = None) -> Any:
    """X encoded as a fit's rows were. A fit to an array takes a frame's numbers by position."""
    if schema is None and (frame := as_frame("X", X)) is not None:
        schema = tuple(Source(str(name)) for name in frame.columns)
    return read_table(X, schema, None, model)[0]


def as_table(X: Any, schema: Schema | None, sample_weight: Any = None) -> Table:
    """A fit's rows by column. Those of a fit to an array are named x0, x1 and so on."""
    if schema is not None:
        rows = _read(X, schema, sample_weight, None)
        return rows if isinstance(rows, Table) else Table.of_encoded(rows, schema)
    require_dense("This", X)
    numbers = read_new_rows(X, None)
    numbers = numbers.astype(np.result_type(numbers.dtype, np.float32))
    return Table(numbers, (), tuple(Source(f"x{j}") for j in range(numbers.shape[1])))


def _read(
    X: Any, schema: Schema | None, sample_weight: Any, model: Any, is_penalised: bool = False
) -> Table | AnyArray:
    refuse_formula("X", X)
    formula = model and model.formula
    if schema and is_pandas(X) and X.ndim == 1 and schema[0].name in X.index:
        X = X.to_frame().T.infer_objects()  # One record.
    if isinstance(X, Mapping) and schema:
        return _from_dict(X, schema)
    if (frame := as_frame("X", X)) is None:
        if formula and schema is None:
            raise TypeError(
                "A Formula names the columns of a data frame, and X is not one. Pass a pandas, "
                "polars or pyarrow table; for an array there is features.Spline."
            )
        array = read_numbers("X", X)
        return Table.of_encoded(array, schema) if formula and schema else array
    live = _live_rows(sample_weight, len(frame))
    columns = columns_of("X", frame)
    if schema is None:
        require_separated("X", columns.values())
        if formula and not set(formula.named) <= set(columns):
            require_named(columns)  # A title above the header would explain it.
        requests = formula.requests(list(columns)) if formula else list(map(Request, columns))
        columns = {request.name: columns[request.name] for request in requests}
        require_named(columns)
        factors = {request.name for request in requests if request.kind == "levels"}
        factors -= {request.name for request in requests if request.kind == "numbers"}
    else:
        columns = select(columns, [source.name for source in schema if not source.parts])
        factors = {source.name for source in schema if source.levels is not None}
    cells = {name: column.read(as_levels=name in factors) for name, column in columns.items()}
    if is_new := schema is None:
        schema = coded_for(
            model, _sources(requests, columns, cells, live), is_penalised=is_penalised
        )
        _require_distinct_features(schema)
    assert schema is not None
    # Until traced weights are known, no row is sure to count.
    required = np.full(len(frame), sample_weight is None) if live is None else live
    own = tuple(source for source in schema if not source.parts)
    vectors = [_vector(s, columns[s.name], cells[s.name], required) for s in own]
    _require_complete(columns, own, vectors, required)
    if is_new and formula:
        schema += cells_for(model, own, vectors, np.ones_like(required) if live is None else live)
    vectors += [cell_positions(source, own, vectors, required) for source in schema[len(own) :]]
    return _table(schema, vectors, len(frame))


def _from_dict(X: Mapping[str, Any], schema: Schema) -> Table:
    """New rows as a vector for each column, whose numbers may be traced."""
    own = tuple(source for source in schema if not source.parts)
    given = with_rows_matched(select(dict(X), [source.name for source in own]))
    vectors: list[Any] = []
    for name, levels, *_ in own:
        title = f"X's column {brief(name)}"
        vector: Any = (read_numbers if levels is None else _read_levels)(title, given[name])
        if vector.ndim != 1 or len(vector) != len(vectors[0] if vectors else vector):
            raise ValueError(f"{title} must have one entry for each row, not shape {vector.shape}.")
        if levels is not None:
            required = np.ones(len(vector), bool)
            column = Column(title, None)  # type: ignore[arg-type]
            vector = level_positions(column, of_objects(vector.tolist()), levels, required)
        vectors.append(vector)
    vectors += [cell_positions(source, own, vectors, True) for source in schema[len(own) :]]
    return _table(schema, vectors, len(vectors[0]))


def _read_levels(title: str, given: Any) -> Any:
    columns = columns_in(title, given)
    cells = columns[0].read(as_levels=True) if len(columns) == 1 else read_labels(title, given)
    if not isinstance(cells, Coded) and cells.dtype.kind == "M":
        cells = of_dates(np.asarray(cells))
    return cells.spread(np.array(cells.values, object), None) if isinstance(cells, Coded) else cells


def with_declared_levels(X: Any, schema: Schema) -> Schema:
    """The frame's `schema`, with the levels that its categorical columns list and its rows lack."""
    frame = as_frame("X", X)
    assert frame is not None

    def widened(source: Source, column: Column) -> Source:
        cells = column.read()
        if not isinstance(cells, Coded) or not cells.is_declared:
            return source
        every_level = cells._replace(codes=np.arange(len(cells.values)))
        return source._replace(
            levels=(source.levels or ())[: source.first_code]
            + find_levels(column, every_level, None)
        )

    return tuple(map(widened, schema, columns_of("X", frame).values()))


def _live_rows(sample_weight: Any, n_rows: int) -> np.ndarray | None:
    """None if the weights are absent or traced, or so wrong that their own check will say so."""
    if sample_weight is None or is_traced(sample_weight):
        return None
    weight = np.asarray(read_numbers("sample_weight", sample_weight))
    return weight != 0 if weight.shape == (n_rows,) else None


def _sources(
    requests: list[Request], columns: dict[str, Column], cells: dict[str, Any], live: Any
) -> Schema:
    """A column gives two if a formula reads it both as numbers and as levels."""
    as_levels = {request.name for request in requests if request.kind == "levels"}
    sources: dict[tuple[str, bool], Source] = {}
    for name, kind, _ in requests:
        own = cells[name]
        has_levels = kind == "levels" or (kind == "either" and isinstance(own, Coded))
        if (name, has_levels) in sources:
            continue
        if has_levels:
            references = {
                each.reference for each in requests if each.name == name and each.reference
            }
            if name in as_levels and isinstance(own, Coded):
                codes = own.codes if live is None else own.codes[live]
                require_clean(
                    columns[name], own, np.flatnonzero(np.bincount(codes + 1)[1:]).tolist()
                )
            coded = declared(own) if name in as_levels else own
            levels = with_reference(
                columns[name], find_levels(columns[name], coded, live), references
            )
            sources[name, True] = Source(
                name, levels, "without_first" if references else "full_rank"
            )
        else:
            if not isinstance(own, Coded) and own.dtype.kind in "iu":
                _require_resolved(columns[name], own if live is None else own[live])
            sources[name, False] = Source(name)
    return tuple(sources.values())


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
    could_clash = any("[" in source.name for source in schema)
    if could_clash and (repeat := first_repeat(feature_names(schema))) is not None:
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


def _table(schema: Schema, vectors: list[Any], n_rows: int) -> Table:
    pairs = list(zip(schema, vectors, strict=True))
    numbers = [vector for source, vector in pairs if source.levels is None]
    codes = tuple(
        np.where(vector < 0, np.int32(max(1, len(source.levels))), vector)
        for source, vector in pairs
        if source.levels is not None
    )
    dtype = _common_dtype(numbers)
    if is_traced(numbers):
        matrix = jnp.stack(numbers).astype(jax.dtypes.canonicalize_dtype(dtype))
        return Table(matrix.T, codes, schema)
    return Table(np.array(numbers, dtype).reshape(len(numbers), n_rows).T, codes, schema)


def _common_dtype(numbers: list[np.ndarray]) -> type:
    """Float32 for a table of float32. Booleans and indicators have no say."""
    dtypes = {vector.dtype for vector in numbers} - {np.dtype(bool)}
    is_single = dtypes and all(dtype.kind == "f" and dtype.itemsize <= 4 for dtype in dtypes)
    return np.float32 if is_single else np.float64
