"""Checking what a plot is given."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxsl.api.named import rows_for
from jaxsl.core.fit import Fit
from jaxsl.core.model import Task
from jaxsl.core.pytree import FINITE
from jaxsl.core.schema import feature_names
from jaxsl.inputs.frames import read_table
from jaxsl.inputs.labels import encode_labels
from jaxsl.inputs.queries import prepare_queries, require_fit
from jaxsl.inputs.training import one_for_each_row, read_weight, within
from jaxsl.inputs.vectors import read_labels, read_numbers, require_aligned
from jaxsl.linalg.coded import CodedColumns
from jaxsl.plot.canvas import settings_text

_FLOAT = np.dtype(np.float64)


class Rows(NamedTuple):
    """The rows of positive weight: what the fit made of each, and y, with labels as positions."""

    values: np.ndarray
    y: np.ndarray
    weight: np.ndarray


def require_one(plot: str, result: Fit, *, classifier: bool | None = None) -> None:
    require_fit(result)
    if shape := result.info.status.shape:
        raise ValueError(f"{plot} draws one fit, not a batch of shape {shape}; pass result[i].")
    if classifier is not None and classifier != (result.classes is not None):
        wanted = "a classifier" if classifier else "a regression"
        raise TypeError(f"{plot} is for {wanted}, which this {type(result.model).__name__} is not.")


def read_inputs(result: Fit, X: Any, *, plot: str, n_columns: int) -> np.ndarray:
    """X as the fit reads it, for a plot that has an axis for each column."""
    columns = prepare_queries(result, X, offset=0)[1]
    if columns.shape[1:] != (n_columns,):
        raise ValueError(
            f"{plot} needs a fit on exactly {n_columns} of X's columns, and this one has "
            f"{np.prod(columns.shape[1:])}."
        )
    if hasattr(X, "toarray"):
        return X.toarray()
    columns = columns.written_out() if isinstance(columns, CodedColumns) else columns
    return np.asarray(columns.values, _FLOAT) + np.asarray(columns.origin, _FLOAT)


def input_names(result: Fit) -> tuple[str, ...]:
    """Of the columns that `read_inputs` gives, before any formula."""
    return feature_names(result._schema) if result._schema else result._inputs()


def read_rows(
    verb: Callable[..., Any], result: Fit, X: Any, y: Any, sample_weight: Any, **options: Any
) -> Rows:
    """Pair `verb(result, X, **options)` with y."""
    X, y, sample_weight, offset = rows_for(result, X, y, sample_weight, options.get("offset"))
    options |= {"offset": offset} if "offset" in options else {}
    require_aligned(X=X, y=y, sample_weight=sample_weight, offset=offset)
    if result._schema is not None:  # Encoded here, where deleted rows may have gaps.
        X = read_table(X, result._schema, sample_weight, result.model)[0]
    values = np.asarray(verb(result, X, **options))
    weight = read_weight(sample_weight, len(values), _FLOAT)
    weight = np.ones(len(values)) if weight is None else np.asarray(weight)
    live = weight > 0
    if result.classes is None:
        given = one_for_each_row("y", read_numbers("y", y), len(values), max_ndim=2)
        y = within(FINITE, "y", given, _FLOAT, live)
    else:
        classes = np.asarray(result.classes).reshape(-1, result.classes.shape[-1])[0]
        given = one_for_each_row("y", read_labels("y", y), len(values))
        y = encode_labels(given, classes, Task.MULTICLASS, weight)[0]
    if (bad := live & np.isnan(values).reshape(len(values), -1).any(axis=1)).any():
        raise ValueError(
            f"Row {bad.argmax()} cannot be drawn: either that row of X holds NaN, or the fit "
            "failed (see check)."
        )
    return Rows(values[live], np.asarray(y)[live], weight[live])


def fit_names(result: Fit) -> list[str]:
    """What tells the fits of a batch apart, with the batch flat; one empty name for one fit."""
    settings = result._report().varying()
    status = result.info.status
    return [
        settings_text({name: values[index] for name, values in settings.items()})
        or (f"fit {index}" if status.shape else "")
        for index in range(status.size)
    ]


def rate_offset(result: Fit) -> int | None:
    """Points that are not among the rows have no offset of their own."""
    return 0 if result._used_offset else None
