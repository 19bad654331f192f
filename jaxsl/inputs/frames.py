"""Data frames: numbers pass, text and categories become indicators, and columns go by name."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsl.core.model import Model
from jaxsl.core.schema import Request, Schema, Source, feature_names
from jaxsl.core.table import Table
from jaxsl.inputs.aligning import is_pandas, with_rows_matched
from jaxsl.inputs.arrays import AnyArray, is_sparse, refuse_formula, require_dense
from jaxsl.inputs.derived import with_derived
from jaxsl.inputs.factors import absorbed_names, cell_column, cells_for, coded_for
from jaxsl.inputs.gaps import gaps_in, indicators_for, refuse_faults
from jaxsl.inputs.headers import (
    as_frame,
    columns_of,
    first_repeat,
    require_named,
    require_separated,
    select,
)
from jaxsl.inputs.levels import (
    UNSEEN,
    declared,
    find_levels,
    level_positions,
    require_clean,
    spelling,
    with_reference,
)
from jaxsl.inputs.series import Coded, Column, as_coded, brief, of_dates, of_objects
from jaxsl.inputs.shares import average_levels
from jaxsl.inputs.vectors import columns_in, numbers_in, read_labels, read_numbers
from jaxsl.linalg.coded import is_worth_coding
from jaxsl.runtime.tracing import is_traced

# Float64 holds every whole number up to here.
_EXACT_INTEGERS = 2**53


class Allowed(NamedTuple):
    """What new rows may have: gaps, and unseen levels as "nan" or the "average" of `shares`."""

    gaps: bool = False
    unseen: str | None = None
    shares: Any = None


def read_table(
    X: Any,
    schema: Schema | None = None,
    sample_weight: Any = None,
    model: Model | None = None,
    *,
    is_penalised: bool = False,
    allowed: Allowed = Allowed(),  # noqa: B008
) -> tuple[Any, Schema | None]:
    """X as an array and, for a data frame, its encoding: `schema`, or one found from its rows.

    A row of weight zero adds no level and may have gaps, which become NaN. For a `model` that has
    a formula or imputes, or can use large factors as they are, X comes back as a `Table`.
    """
    table = (
        X if isinstance(X, Table) else _read(X, schema, sample_weight, model, is_penalised, allowed)
    )
    if not isinstance(table, Table):
        return table, None
    if model and (model.formula or model.imputer):
        return table.replace(is_named=True), table.schema
    n_indicators = table.shape[1] - table.numbers.shape[1]
    stays_coded = model and model.takes_sparse and is_worth_coding(len(table), n_indicators)
    return table if stays_coded and table.averages is None else table.written_out(), table.schema


def read_new_rows(
    X: Any,
    schema: Schema | None,
    model: Model | None = None,
    sample_weight: Any = None,
    allowed: Allowed = Allowed(),  # noqa: B008
) -> Any:
    """X encoded as a fit's rows were. A fit to an array takes a frame's numbers by position."""
    if schema is None and (frame := as_frame("X", X)) is not None:
        schema = tuple(Source(str(name)) for name in frame.columns)
    return read_table(X, schema, sample_weight, model, allowed=allowed)[0]


def rows_with_gaps(X: Any, schema: Schema | None, model: Model) -> Any:
    """Whether each row has a gap in some column that the model uses, and does not impute."""
    if (frame := as_frame("X", X)) is None:
        X = read_numbers("X", X)
        if model.imputer:
            return np.zeros(X.shape[0], bool)
        if is_sparse(X):
            return np.isnan(abs(X).sum(axis=1).ravel()).reshape(-1).view(np.ndarray)
        return (X != X).reshape(len(X), -1).any(axis=1)
    has_gap = np.zeros(len(frame), bool)
    for cells in () if model.imputer else _used(frame, schema, model.formula)[1].values():
        if isinstance(cells, Coded):
            has_gap |= cells.spread(np.array([not spelling(v) for v in cells.values], bool), True)
        else:
            has_gap |= np.isnan(cells)
    return has_gap


def as_table(X: Any, schema: Schema | None, sample_weight: Any, model: Model) -> Table:
    """A fit's rows by column. Those of a fit to an array are named x0, x1 and so on."""
    if schema is not None:
        rows = _read(X, schema, sample_weight, model, False, Allowed())
        return rows if isinstance(rows, Table) else Table.of_encoded(rows, schema)
    require_dense("This", X)
    numbers = read_new_rows(X, None, None, None, Allowed(gaps=bool(model.imputer)))
    numbers = numbers.astype(np.result_type(numbers.dtype, np.float32))
    return Table(numbers, (), tuple(Source(f"x{j}") for j in range(numbers.shape[1])))


def _read(
    X: Any,
    schema: Schema | None,
    sample_weight: Any,
    model: Any,
    is_penalised: bool,
    allowed: Allowed,
) -> Table | AnyArray:
    refuse_formula("X", X)
    formula = model and model.formula
    if schema and is_pandas(X) and X.ndim == 1 and schema[0].name in X.index:
        X = X.to_frame().T.infer_objects()  # One record.
    if isinstance(X, Mapping) and schema:
        return _from_dict(X, schema, model, allowed)
    if (frame := as_frame("X", X)) is None:
        if formula and schema is None:
            raise TypeError(
                "A Formula names the columns of a data frame, and X is not one. Pass a pandas, "
                "polars or pyarrow table; for an array there is features.Spline."
            )
        return _from_array(read_numbers("X", X), schema, sample_weight, model)
    live = _live_rows(sample_weight, len(frame))
    columns, cells, requests = _used(frame, schema, formula)
    if is_new := schema is None:
        schema = coded_for(
            model, _sources(requests, columns, cells, live), is_penalised=is_penalised
        )
        _require_distinct_features(schema)
    assert schema is not None
    own = tuple(source for source in schema if not source.parts)
    vectors = [_vector(source, columns[source.name], cells[source.name]) for source in own]
    counted = np.ones(len(frame), bool) if live is None else live
    if is_new and formula:
        schema += cells_for(model, own, vectors, counted)
    if is_new and model and model.imputer and model.imputer.indicators:
        schema += indicators_for(own, vectors, counted)
    # Until traced weights are known, no row is sure to count.
    required = np.full(len(frame), sample_weight is None) if live is None else live
    return _checked(schema, columns, vectors, required, model, allowed)


def _used(frame: Any, schema: Schema | None, formula: Any) -> tuple[Any, Any, list[Request]]:
    """The columns that are read and their cells, and without a schema what is asked of each."""
    columns = columns_of("X", frame)
    requests: list[Request] = []
    if schema is None:
        require_separated("X", columns.values())
        if formula and not set(formula.named) <= set(columns):
            require_named(columns)  # A title above the header would explain it.
        requests = formula.requests(list(columns)) if formula else list(map(Request, columns))
        columns = select(
            with_derived(columns, formula, True), [request.name for request in requests]
        )
        require_named(columns)
        factors = {request.name for request in requests if request.kind == "levels"}
        factors -= {request.name for request in requests if request.kind == "numbers"}
    else:
        names = [source.name for source in schema if not source.parts]
        columns = select(with_derived(columns, formula, False), names)
        factors = {source.name for source in schema if source.levels is not None}
    cells = {name: column.read(as_levels=name in factors) for name, column in columns.items()}
    return columns, cells, requests


def _from_array(X: Any, schema: Schema | None, sample_weight: Any, model: Any) -> Table | AnyArray:
    imputer = model and model.imputer
    if imputer and imputer.indicators and X.ndim == 2 and not is_sparse(X):
        own = tuple(s for s in schema or () if not s.parts)
        own = own or tuple(Source(f"x{j}") for j in range(X.shape[1]))
        if len(own) == X.shape[1] and all(source.levels is None for source in own):
            vectors = list((X if is_traced(X) else np.asarray(X)).T)
            live = _live_rows(sample_weight, len(X))
            schema = schema or own + indicators_for(
                own, vectors, np.ones(len(X), bool) if live is None else live
            )
            return _checked(schema, {}, vectors, np.zeros(len(X), bool), model, Allowed())
    return Table.of_encoded(X, schema) if schema and model and (model.formula or imputer) else X


def _from_dict(X: Mapping[str, Any], schema: Schema, model: Any, allowed: Allowed) -> Table:
    """New rows as a vector for each column, whose numbers may be traced. Gaps pass."""
    formula = model and model.formula
    own = tuple(source for source in schema if not source.parts)
    made, inputs = formula.derived_names if formula else ((), ())
    factors = {source.name for source in own if source.levels is not None}
    names = [*(source.name for source in own if source.name not in made), *inputs]
    columns: dict[str, Column] = {}
    lengths = set()
    for name, given in with_rows_matched(select(dict(X), names)).items():
        title = f"X's column {brief(name)}"
        is_text = name in factors or (
            name in inputs and not is_traced(given) and np.asarray(given).dtype.kind in "OUT"
        )
        vector: Any = (_read_levels if is_text else read_numbers)(title, given)
        lengths.add(vector.shape)
        if vector.ndim != 1 or len(lengths) > 1:
            raise ValueError(f"{title} must have one entry for each row, not shape {vector.shape}.")
        columns[name] = Column(title, None, of_objects(vector.tolist()) if is_text else vector)  # type: ignore[arg-type]
    columns = with_derived(columns, formula, False)
    vectors = [_vector(s, columns[s.name], columns[s.name].cells) for s in own]
    required = np.ones(lengths.pop(), bool)
    return _checked(schema, columns, vectors, required, model, allowed._replace(gaps=True))


def _checked(
    schema: Schema,
    columns: dict[str, Column],
    vectors: list[Any],
    required: np.ndarray,
    model: Any,
    allowed: Allowed,
) -> Table:
    """The table, from the vectors of the frame's own sources."""
    own = schema[: len(vectors)]
    imputes = bool(model and model.imputer)
    absorbed = absorbed_names(model, schema)
    gaps = {s.name: gaps_in(s, vector) for s, vector in zip(own, vectors, strict=True)}
    for source in schema[len(own) :]:
        if source.coding == "gap":
            vectors = [*vectors, gaps[source.parts[0]]]
        else:
            columns = columns | {
                source.name: (column := cell_column(source, own, vectors[: len(own)]))
            }
            vectors = [*vectors, level_positions(column.cells, source.levels or ())]
    gaps = {
        n: gap for n, gap in gaps.items() if not is_traced(gap) and (not imputes or n in absorbed)
    }
    factors = [(s, v) for s, v in zip(schema, vectors, strict=True) if s.levels is not None]
    if allowed.gaps and gaps:  # Such a row is NaN whatever its levels.
        required = required & ~np.any([*gaps.values()], axis=0)
    refuse_faults(
        columns, {} if allowed.gaps else gaps, () if allowed.unseen else factors, required
    )
    table = _table(schema, vectors, len(required))
    return _with_unseen(table, factors, absorbed, imputes, allowed) if allowed.unseen else table


def _with_unseen(
    table: Table, factors: Any, absorbed: set[str], imputes: bool, allowed: Allowed
) -> Table:
    """An unseen level is a gap so far. It becomes an average, or NaN that is not imputed."""
    unseen = {source.name: positions == UNSEEN for source, positions in factors}
    is_lost = {
        name: np.full(len(table), allowed.unseen == "nan") & rows for name, rows in unseen.items()
    }
    for cells, _ in factors:
        if cells.parts:
            unseen[cells.name] |= np.any([unseen[name] for name in cells.parts], axis=0)
            # A crossing with empty cells has no estimate there, nor an average over them.
            if cells.name not in absorbed:
                is_lost[cells.parts[0]] |= unseen[cells.name]
    codes = []
    averages = []
    usual = average_levels(table.schema, allowed.shares)
    for (source, _), own, average in zip(factors, table.codes, usual, strict=True):
        rows, lost = unseen[source.name], is_lost[source.name]
        if allowed.unseen == "nan":
            rows, average = (rows | lost) & imputes, np.full(source.width, np.nan)
        else:
            rows = rows & ~lost
        own = np.where(lost, np.int32(source.width + 1), own)
        codes.append(np.where(rows, np.int32(source.width + 2), own))
        averages.append(average if rows.any() else None)
    is_used = any(average is not None for average in averages)
    return table.replace(codes=tuple(codes), averages=tuple(averages) if is_used else None)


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


def _vector(source: Source, column: Column, cells: Any) -> np.ndarray:
    """Numbers with NaN for a gap, or positions in the levels."""
    if source.levels is None:
        return numbers_in(column, cells)
    return level_positions(as_coded(cells), source.levels)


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
