"""How a frame's factors become features: which levels have a column, and which cells occur."""

from typing import Any

import numpy as np

from jaxsl.core.model import Model
from jaxsl.core.schema import NO_LEVEL, Schema, Source, count_features
from jaxsl.inputs.hyperparameters import vector_lengths
from jaxsl.inputs.series import Coded, Column, brief


def coded_for(model: Model | None, schema: Schema, *, is_penalised: bool = False) -> Schema:
    """With a column for every level, wherever the model would tell the first from the others."""
    if model is None:
        return schema
    formula = model.formula
    absorbed = absorbed_names(model, schema)
    absorbed -= formula.fixed_factors(schema) if formula and not formula.absorbs else set()
    chosen = [s for s in schema if s.coding == "full_rank" and s.levels and s.name not in absorbed]
    if not (is_penalised or model.penalises_levels):
        # A formula sees to its own intercept.
        chosen = chosen[:1] if model.lacks_intercept and not formula else []
    elif not is_penalised and (named := model.penalised_terms) is not None:
        terms = formula.feature_terms(schema) if formula else ()
        named |= {source for term in terms if term.name in named for source in term.sources}
        chosen = [source for source in chosen if source.name in named]
    if chosen:
        # One penalty or width for each feature says how many there are to be.
        width = len(formula.feature_names(schema)) if formula else count_features(schema)
        chosen = [] if width in vector_lengths(model) else chosen
    return tuple(
        Source(source.name, (NO_LEVEL, *(source.levels or ())), "without_first")
        if source in chosen
        else source
        for source in schema
    )


def cells_for(model: Model, schema: Schema, vectors: list[Any], live: np.ndarray) -> Schema:
    """A source for each crossing of factors that is absorbed, or has a cell with no estimate."""
    found = {}
    for names, is_absorbed in model.formula.crossed(schema):
        if len(names) > 1 and (is_absorbed or not model.penalises_levels):
            cells, n_possible = _cells(names, schema, vectors)
            occurring = np.unique(cells.codes[live & (cells.codes >= 0)]).tolist()
            if is_absorbed or len(occurring) < n_possible:
                levels = tuple(cells.values[code] for code in occurring)
                found[names] = Source(":".join(names), levels, "cells", names)
    return tuple(found.values())


def cell_column(cells: Source, schema: Schema, vectors: list[Any]) -> Column:
    title = f"X's interaction {brief(cells.name)}"
    return Column(title, None, _cells(cells.parts, schema, vectors)[0])  # type: ignore[arg-type]


def absorbed_names(model: Model | None, schema: Schema) -> set[str]:
    """Of the factors after any of a formula's bars, and of their crossings."""
    crossed = model.formula.crossed(schema) if model and model.formula else ()
    return {n for names, is_absorbed in crossed if is_absorbed for n in (*names, ":".join(names))}


def grouping_names(model: Model | None, schema: Schema) -> set[str]:
    """Of the factors and crossings that only group random effects."""
    if not (model and model.formula) or model.formula.absorbs:
        return set()
    return absorbed_names(model, schema) - model.formula.fixed_factors(schema)


def _cells(names: tuple[str, ...], schema: Schema, vectors: list[Any]) -> tuple[Coded, int]:
    """The first factor varies fastest. The count is of those that could occur."""
    factors = {s.name: (s.levels, v) for s, v in zip(schema, vectors, strict=False) if s.levels}
    levels, positions = zip(*(factors[name] for name in names), strict=True)
    codes = np.zeros(len(positions[0]), np.int64)
    n_possible = 1
    for own, position in zip(levels[::-1], positions[::-1], strict=True):
        _, rows, codes = np.unique(codes * (len(own) + 1) + position.clip(-1), True, True)
        n_possible *= len(own)
    values = [
        repr(tuple(own[max(p[row], 0)] for own, p in zip(levels, positions, strict=True)))
        for row in rows
    ]
    return Coded(np.where(np.min(positions, axis=0) < 0, -1, codes), values), n_possible
