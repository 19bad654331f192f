"""Data frames: numbers pass, text and categories become indicators, and columns go by name."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxsl.core.model import Model
from jaxsl.core.schema import Request, Schema, Source
from jaxsl.core.table import Table
from jaxsl.inputs.aligning import is_pandas, with_rows_matched
from jaxsl.inputs.arrays import AnyArray, is_sparse, refuse_formula, require_dense
from jaxsl.inputs.derived import with_derived
from jaxsl.inputs.factors import cells_for, coded_for
from jaxsl.inputs.gaps import indicators_for
from jaxsl.inputs.headers import (
    as_frame,
    columns_of,
    require_named,
    require_separated,
    select,
)
from jaxsl.inputs.levels import (
    level_positions,
    spelling,
)
from jaxsl.inputs.series import Coded, Column, as_coded, brief, of_dates, of_objects
from jaxsl.inputs.sources import find_sources, require_distinct_features
from jaxsl.inputs.tables import Allowed, checked_table
from jaxsl.inputs.vectors import columns_in, numbers_in, read_labels, read_numbers
from jaxsl.linalg.coded import is_worth_coding
from jaxsl.runtime.tracing import is_traced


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
            model, find_sources(requests, columns, cells, live), is_penalised=is_penalised
        )
        require_distinct_features(schema)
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
    return checked_table(schema, columns, vectors, required, model, allowed)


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
            return checked_table(schema, {}, vectors, np.zeros(len(X), bool), model, Allowed())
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
    return checked_table(schema, columns, vectors, required, model, allowed._replace(gaps=True))


def _read_levels(title: str, given: Any) -> Any:
    columns = columns_in(title, given)
    cells = columns[0].read(as_levels=True) if len(columns) == 1 else read_labels(title, given)
    if not isinstance(cells, Coded) and cells.dtype.kind == "M":
        cells = of_dates(np.asarray(cells))
    return cells.spread(np.array(cells.values, object), None) if isinstance(cells, Coded) else cells


def _live_rows(sample_weight: Any, n_rows: int) -> np.ndarray | None:
    """None if the weights are absent or traced, or so wrong that their own check will say so."""
    if sample_weight is None or is_traced(sample_weight):
        return None
    weight = np.asarray(read_numbers("sample_weight", sample_weight))
    return weight != 0 if weight.shape == (n_rows,) else None


def _vector(source: Source, column: Column, cells: Any) -> np.ndarray:
    """Numbers with NaN for a gap, or positions in the levels."""
    if source.levels is None:
        return numbers_in(column, cells)
    return level_positions(as_coded(cells), source.levels)
