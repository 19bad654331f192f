"""A `Table` from a frame's vectors, with its gaps and unseen levels refused or marked."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsl.core.schema import Schema
from jaxsl.core.table import Table
from jaxsl.inputs.factors import absorbed_names, cell_column, grouping_names
from jaxsl.inputs.gaps import gaps_in, refuse_faults
from jaxsl.inputs.levels import (
    UNSEEN,
    level_positions,
    refuse_misspelled,
)
from jaxsl.inputs.series import Column
from jaxsl.inputs.shares import average_levels
from jaxsl.runtime.tracing import is_traced


class Allowed(NamedTuple):
    """What new rows may have: gaps, and unseen levels as "nan" or the "average" of `shares`."""

    gaps: bool = False
    unseen: str | None = None
    shares: Any = None


def checked_table(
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
    groupings = set() if allowed.unseen == "nan" else grouping_names(model, schema)
    strict = [(source, v) for source, v in factors if source.name not in groupings]
    refuse_faults(columns, {} if allowed.gaps else gaps, () if allowed.unseen else strict, required)
    table = _table(schema, vectors, len(required))
    table = _with_unseen(table, factors, absorbed, imputes, allowed) if allowed.unseen else table
    return _with_new_groups(table, factors, groupings, columns) if groupings else table


def _with_new_groups(
    table: Table, factors: Any, names: set[str], columns: dict[str, Column]
) -> Table:
    """An unseen level of a grouping is an average one, which has no effect."""
    codes = list(table.codes)
    for place, (source, positions) in enumerate(factors):
        if source.name in names:
            is_new = positions == UNSEEN
            for own, part in factors:
                is_new = is_new | ((part == UNSEEN) & (own.name in source.parts))
            if is_new.any() and not source.parts:
                refuse_misspelled(columns[source.name], is_new, source.levels)
            codes[place] = np.where(is_new, np.int32(source.width + 2), codes[place])
    return table.replace(codes=tuple(codes))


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
