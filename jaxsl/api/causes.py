"""Finding on the host what in the data or the solver is to blame for a troubled fit."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import Array

from jaxsl.api.outcome import warn_of_divergence, warn_unless_converged
from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.fit import Fit
from jaxsl.core.model import Model, Task
from jaxsl.core.schema import Schema, feature_names
from jaxsl.core.status import Status
from jaxsl.inputs.arrays import is_sharded
from jaxsl.inputs.levels import listed
from jaxsl.linalg.coded import CodedColumns
from jaxsl.linalg.leverage import FAR
from jaxsl.losses.families import Binomial
from jaxsl.runtime.compiling import compiled
from jaxsl.solvers.first_order import FirstOrder

# Enough rows for a column's median and usual spread.
_SAMPLE_ROWS = 1001


def warn_of_trouble(result: Fit, data: Dataset, init: Any, key: Any) -> None:
    """Of a fit that did not end as it was asked to."""
    info = result.info
    model = result.model
    status = Status(int(info.status))
    if status == Status.SEPARATED:
        warn_unless_converged(info, model, separating_levels(model, data, result._schema))
    elif status != Status.MAX_ITER or not has_fixed_steps(_solver_of(model)):
        warn_unless_converged(info, model, high_leverage_rows(data, result._schema))
    elif info.objective > _first_objective(model, data, init, key):
        warn_of_divergence()
    else:
        warn_unless_converged(info, model)


def has_fixed_steps(solver: Any) -> bool:
    return isinstance(solver, FirstOrder) and not solver.descends


def _solver_of(model: Model) -> Any:
    return _solver_of(model.model) if hasattr(model, "model") else getattr(model, "solver", None)


@compiled
def _first_objective(model: Model, data: Dataset, init: Any, key: Array | None) -> Array:
    return model.objective(model.init_params(data, key) if init is None else init, data)


def high_leverage_rows(data: Dataset, schema: Schema | None) -> str:
    """Names the rows that are far out in two columns at once, if there are any."""
    if (values := _live_values(data)) is None or values.shape[1] < 2:
        return ""
    numbers = np.flatnonzero(_is_live(data))
    sample = values[:: 1 + len(values) // _SAMPLE_ROWS]
    centre = np.median(sample, axis=0)
    distances = np.ma.masked_equal(np.abs(sample - centre), 0)
    usual = np.ma.median(distances, axis=0).filled(np.inf)
    is_far = (values > centre + FAR * usual) | (values < centre - FAR * usual)
    rows = np.flatnonzero(is_far.sum(axis=1) > 1)
    if not len(rows):
        return ""
    names = _names(schema, len(centre))
    columns = [names[j] for j in np.flatnonzero(is_far[rows].any(axis=0))]
    return (
        f"Rows {listed(numbers[rows].tolist())} lie so far out in columns {listed(columns)} at "
        f"once that {values.dtype} cannot hold their scores. If that is a code for a missing "
        "value, replace it or drop the rows."
    )


def separating_levels(model: Model, data: Dataset, schema: Schema | None) -> str:
    """Names the levels and indicators whose rows lack a class, or have no events."""
    values = _live_values(data)
    if values is None and not (isinstance(data.X, CodedColumns) and schema):
        return ""
    y = np.asarray(data.y)[_is_live(data)]
    if (
        model.task is Task.REGRESSION
        and y.ndim > 1
        and (silent := np.flatnonzero((y == y[:1]).all(axis=0)).tolist())
    ):
        return f"The outputs {listed(silent)} never vary. The others have been fitted."
    if model.task is Task.REGRESSION:
        outcomes = [y > 0, y < 1] if isinstance(getattr(model, "loss", None), Binomial) else [y > 0]
    elif y.ndim > 1:
        outcomes = [*(y > 0).T, *((y == 0).T if model.has_many_labels else ())]
    else:
        outcomes = [y == label for label in np.unique(y)]
    if values is None:
        names = list(_lacking_levels(data, schema or (), outcomes))
    else:
        groups = _groups(values + np.asarray(data.X.origin), schema)
        names = [name for name, rows in groups if not all(seen[rows].any() for seen in outcomes)]
    if not names and values is not None and model.task is Task.BINARY and not model.formula:
        sides = [values[seen] for seen in outcomes]
        lows, highs = (np.array([end(side, axis=0) for side in sides]) for end in (np.min, np.max))
        parts = (lows.max(axis=0) >= highs.min(axis=0)) & (lows.min(axis=0) < highs.max(axis=0))
        columns = [_names(schema, values.shape[1])[j] for j in np.flatnonzero(parts)]
        return (
            f"Each of the columns {listed(columns)} separates them alone."
            if columns
            else "No one column does it alone."
        )
    fault = "have no events, or nothing else" if len(outcomes) > 1 else "have no events"
    fault = "lack some class" if model.task is Task.MULTICLASS else fault
    return f"The rows of {listed(names)} {fault}." if names else ""


def _lacking_levels(data: Dataset, schema: Schema, outcomes: list[np.ndarray]) -> Iterator[str]:
    """Of a table that is held as codes, those that have rows but lack one of the `outcomes`."""
    matrix: Any = data.X.values
    sources = [source for source in schema if source.levels is not None]
    for (name, levels, *_), factor in zip(sources, matrix.factors, strict=True):
        codes = np.asarray(factor.codes)[_is_live(data)]
        lacking = [
            np.setdiff1d(codes, codes[seen.reshape(len(codes), -1).any(1)]) for seen in outcomes
        ]
        yield from (
            f"{name}[{(levels or ())[code]}]" for code in np.unique(np.concatenate(lacking))
        )


def _groups(values: np.ndarray, schema: Schema | None) -> Iterator[tuple[Any, np.ndarray]]:
    """The rows of each level, and of each column that is partly zero and otherwise positive."""
    columns = dict(zip(_names(schema, values.shape[1]), values.T, strict=True))
    for name, column in columns.items():
        if column.min() == 0 < column.max():
            yield name if schema else f"column {name}", column > 0
    for source in schema or ():
        if source.levels and source.features:
            has_other = np.any([columns[feature] for feature in source.features], axis=0)
            if not has_other.all():
                yield f"{source.name}[{source.levels[0]}]", ~has_other


def _live_values(data: Dataset) -> np.ndarray | None:
    """None unless X is a plain matrix that is cheap to look through."""
    X = data.X
    if type(X) is not Columns or len(X.shape) != 2 or is_sharded(X.values):
        return None
    if X.values.size > 2**27:
        return None
    values = np.asarray(X.values)
    return values if data.weight is None else values[_is_live(data)]


def _is_live(data: Dataset) -> np.ndarray:
    return np.ones(len(data.y), bool) if data.weight is None else np.asarray(data.weight) > 0


def _names(schema: Schema | None, count: int) -> tuple[Any, ...]:
    return feature_names(schema) if schema else tuple(range(count))
