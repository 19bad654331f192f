"""The rows that a prediction is averaged over: with some columns set, or of one group."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsl.api.named import looked_up, on_live_rows
from jaxsl.core.dataset import Dataset
from jaxsl.core.extras import nw
from jaxsl.core.fit import Fit
from jaxsl.core.schema import feature_names
from jaxsl.inputs.headers import as_frame
from jaxsl.inputs.labels import group_numbers
from jaxsl.inputs.levels import listed, spelling
from jaxsl.inputs.queries import prepare_queries
from jaxsl.inputs.training import one_for_each_row
from jaxsl.inputs.vectors import declared_order, read_groups, read_numbers, require_aligned
from jaxsl.runtime.tracing import is_traced

MAX_SCENARIOS = 1000


def read_settings(result: Fit, at: Any) -> dict[str, list[Any]]:
    if at is None:
        return {}
    if not isinstance(at, Mapping):
        raise TypeError(f'at must map columns to values, such as {{"age": [30, 50]}}, not {at!r}.')
    settings = {}
    for name, values in at.items():
        _require_column(result, name)
        settings[name] = np.ravel(np.array(values, object)).tolist()
        if not settings[name]:
            raise ValueError(f"at[{name!r}] must give one or more values.")
    return settings


def values_of(result: Fit, X: Any, data: Dataset, name: Any) -> list[Any]:
    """A factor's levels, or the distinct values of a column of numbers."""
    _require_column(result, name)
    for source in result._schema or ():
        if source.name == name and source.levels:
            return list(source.levels[source.first_code :])
    column = np.asarray(read_numbers(name, _column(result, X, name)))
    column = column if data.weight is None else column[np.asarray(data.weight) > 0]
    return np.unique(column[~np.isnan(column)]).tolist()


def with_columns_set(
    result: Fit, X: Any, data: Dataset, settings: dict[str, list[Any]]
) -> Iterator[tuple[str, Dataset]]:
    """The training rows at each combination of the settings, and its name."""
    _require_few(math.prod(map(len, settings.values())))
    for values in itertools.product(*settings.values()):
        setting = dict(zip(settings, values, strict=True))
        columns = data.X
        if setting:
            columns = prepare_queries(result, _set(result, X, setting), 0, None, data.weight)[1]
        yield ", ".join(f"{n}={spelling(v)}" for n, v in setting.items()), data.replace(X=columns)


def groups_of(result: Fit, X: Any, data: Dataset, by: Any) -> list[tuple[str, Any]]:
    """The name and the weights of each group of rows."""
    if by is None:
        return [("", data.weight)]
    given = _column(result, X, by) if isinstance(by, str) else by
    if is_traced(given):
        raise TypeError("by= makes a row of the table for each group, so it cannot be traced.")
    require_aligned(X=X, by=given)
    order = declared_order(given)
    given = on_live_rows("by", given, data.weight)
    numbers = one_for_each_row("by", group_numbers("by", given), len(data.y))
    weight: Any = np.ones(len(numbers), data.X.dtype) if data.weight is None else data.weight
    live = np.arange(len(numbers)) if is_traced(weight) else np.flatnonzero(weight)
    codes, firsts = np.unique(numbers[live], return_index=True)
    _require_few(len(codes))
    names = dict(zip(map(spelling, read_groups("by", given)[live[firsts]]), codes, strict=True))
    ranked = names if order is None else [n for n in map(spelling, order.values) if n in names]
    prefix = f"{by}=" if isinstance(by, str) else ""
    return [(prefix + name, weight * (numbers == names[name])) for name in ranked]


def _require_column(result: Fit, name: Any) -> None:
    if name not in (known := _columns_of(result)):
        raise ValueError(f"{name!r} is no column that the fit uses; they are {listed(known)}.")


def _columns_of(result: Fit) -> list[str]:
    if result._schema is None:
        return list(result._inputs())
    made, inputs = result.model.formula.derived_names if result.model.formula else ((), ())
    names = [source.name for source in result._schema if not source.parts]
    return [*(name for name in names if name not in made), *inputs]


def _column(result: Fit, X: Any, name: str) -> Any:
    if as_frame("X", X) is not None:
        return looked_up(X, "by", name)
    _require_column(result, name)
    return X[name] if isinstance(X, Mapping) else read_numbers("X", X)[:, _place(result, name)]


def _set(result: Fit, X: Any, setting: dict[str, Any]) -> Any:
    if isinstance(X, Mapping):
        return dict(X) | {name: np.full(len(X[name]), value) for name, value in setting.items()}
    if (frame := as_frame("X", X)) is not None:
        labels = {str(label): label for label in frame.columns}
        if result._schema is None:
            labels = dict(zip(result._inputs(), frame.columns, strict=False))
        return frame.with_columns(
            nw.lit(v).alias(labels[n]) for n, v in setting.items()
        ).to_native()
    X = read_numbers("X", X)
    backend = jnp if is_traced(X) else np
    for name, value in setting.items():
        X = backend.where(np.arange(X.shape[1])[None] == _place(result, name), float(value), X)
    return X


def _place(result: Fit, name: str) -> int:
    inputs = feature_names(result._schema) if result._schema else result._inputs()
    if name not in inputs:
        raise TypeError(f"To set or group by the factor {name!r}, pass X as a data frame.")
    return inputs.index(name)


def _require_few(count: int) -> None:
    if count > MAX_SCENARIOS:
        raise ValueError(
            f"There would be {count:,} groups or settings, and the limit is {MAX_SCENARIOS:,}. For "
            "a column of numbers, choose some values with at=."
        )
