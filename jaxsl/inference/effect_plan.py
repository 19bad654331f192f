"""Which of X's columns get a slope as their effect, and which a change of level."""

from typing import Any, NamedTuple

import numpy as np

from jaxsl.core.dataset import Dataset
from jaxsl.core.fit import Fit
from jaxsl.core.model import Model
from jaxsl.core.schema import Schema, Source, first_features
from jaxsl.linalg.coded import CodedColumns
from jaxsl.runtime.tracing import is_traced

# A column that holds anything but 0 and 1 nearly always shows it within this many rows.
_FIRST_ROWS = 256


class Change(NamedTuple):
    """One effect: the `count` columns from `first` on, set to zeros and then to one at `on`.

    Where factors are held as codes, `factor` is the one to set to its first level and to `code`.
    """

    first: Any
    count: Any
    on: Any
    factor: Any = -1
    code: Any = 0
    # Where every level has a column: that of the first, or its code.
    off: Any = -1


class Plan(NamedTuple):
    """The numeric columns to differentiate in, the changes, and where each comes in the table."""

    slopes: Any
    changes: Change
    order: Any


def planned(result: Fit, data: Dataset, discrete: bool) -> tuple[tuple[str, ...], Plan]:
    X = data.X
    if len(X.shape) != 2:
        raise ValueError(f"effects needs X to be (rows, columns), but its shape is {X.shape}.")
    schema = result._schema or tuple(map(Source, result._inputs()))
    used = _used_columns(result.model, schema)
    is_coded = isinstance(X, CodedColumns)
    is_indicator = _indicators(data) & discrete
    names: list[str] = []
    slopes = {}
    changes = {}
    n_numeric = 0
    n_factors = 0
    for source, start in zip(schema, first_features(schema), strict=True):
        column = n_numeric if is_coded else start
        for code, name in enumerate(source.features if source.name in used else (), start=1):
            if code == source.first_code:
                continue
            if source.levels is not None and is_coded:
                changes[len(names)] = Change(0, 0, 0, n_factors, code, source.first_code)
            elif source.levels is not None or is_indicator[column]:
                changes[len(names)] = Change(
                    column, source.width, column + code - 1, off=column if source.first_code else -1
                )
            else:
                slopes[len(names)] = column
            names.append(name)
        n_numeric += source.levels is None
        n_factors += source.levels is not None
    if not names:
        raise ValueError("The model uses no column of X, so there are no effects.")
    stacked = Change(*np.array([*changes.values()], np.int32).reshape(-1, len(Change._fields)).T)
    order = np.argsort([*slopes, *changes]).astype(np.int32)
    return tuple(names), Plan(np.array([*slopes.values()], np.int32), stacked, order)


def _used_columns(model: Model, schema: Schema) -> set[str]:
    """Less any that a formula only absorbs."""
    names = [source.name for source in schema]
    if not model.formula:
        return set(names)
    used = {name for term in model.formula.feature_terms(schema) for name in term.sources}
    if twice := [name for name in used if names.count(name) > 1]:
        raise ValueError(
            f"The formula reads {twice[0]!r} in two ways, as numbers and as levels, so it has no "
            "one effect. Give one of them a column of its own."
        )
    return used


def _indicators(data: Dataset) -> np.ndarray:
    """Whether each numeric column holds 0 and 1 alone."""
    numbers = data.X.numbers()
    if is_traced(numbers):
        return np.zeros(numbers.shape[1], bool)
    values = np.asarray(numbers.values)
    is_deleted = np.zeros(len(values), bool)
    if data.weight is not None:
        is_deleted = (
            np.isnan(values).any(1) if is_traced(data.weight) else np.asarray(data.weight) == 0
        )

    def holds(rows: slice, columns: Any) -> np.ndarray:
        cells = values[rows, columns] + np.asarray(numbers.origin)[None, columns]
        return ((cells == 0) | (cells == 1) | is_deleted[rows, None]).all(axis=0)

    flags = holds(slice(_FIRST_ROWS), slice(None))
    flags[flags] = holds(slice(None), flags)
    return flags
