"""Finding a frame's schema: which columns are factors, and their levels."""

from typing import Any

import numpy as np

from jaxsl.core.schema import Request, Schema, Source, feature_names
from jaxsl.inputs.headers import (
    as_frame,
    columns_of,
    first_repeat,
)
from jaxsl.inputs.levels import (
    declared,
    find_levels,
    require_clean,
    with_reference,
)
from jaxsl.inputs.series import Coded, Column, brief

# Float64 holds every whole number up to here.
_EXACT_INTEGERS = 2**53


def find_sources(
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
            if name in as_levels and isinstance(own, Coded) and not own.is_declared:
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


def require_distinct_features(schema: Schema) -> None:
    could_clash = any("[" in source.name for source in schema)
    if could_clash and (repeat := first_repeat(feature_names(schema))) is not None:
        first, second, *_ = (source.name for source in schema if repeat in source.features)
        raise ValueError(
            f"X's columns {brief(first)} and {brief(second)} both give a feature named "
            f"{brief(repeat)}. Rename one of them."
        )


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
