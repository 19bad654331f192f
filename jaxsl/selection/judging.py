"""Scoring fits on new rows, and choosing among a batch of them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsl.api.named import rows_for
from jaxsl.api.outcome import mark_invalid
from jaxsl.core.dataset import Dataset
from jaxsl.core.fit import Fit
from jaxsl.core.padding import padded
from jaxsl.core.status import FitError, is_usable
from jaxsl.inputs.arrays import as_numbers
from jaxsl.inputs.queries import prepare_queries, require_fit
from jaxsl.inputs.training import read_outcome, read_weight
from jaxsl.inputs.vectors import read_numbers, require_aligned
from jaxsl.metrics.base import Metric
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.precision import nan_unless
from jaxsl.runtime.tracing import is_traced
from jaxsl.selection.measures import Metrics, read_metrics, require_metric, require_ranking
from jaxsl.selection.shared_data import SharedData


def score(
    result: Fit,
    X: Any,
    y: Any = None,
    *,
    metric: Any = None,
    sample_weight: Any = None,
    offset: Any = None,
    unseen: str | None = None,
) -> Any:
    """Measure how well a fit predicts some rows.

    The metric is taken from the scores, so a probability that rounds to 1 does no harm.

    Args:
        result: a fit, or a batch of them.
        X: (n, d) rows, as for `predict`.
        y: their labels or responses, or a column's name. None takes the name that the fit keeps.
        metric: one of `jaxsl.metrics`, or a list or a dict of them. By default it is `accuracy` for
            a classifier and `r_squared` for a regression.
        sample_weight: (n,) weights, or a column's name. None takes any that the fit keeps.
        offset: a known part of the scores, likewise.
        unseen: as for `predict`.

    Returns:
        The metric, after any batch axes, with NaN where a fit failed. Several give a dict.

    Examples:
        >>> import jaxsl as sl
        >>> result = sl.fit(sl.LinearRegression(), [[0], [1], [2]], [1, 3, 5])
        >>> error = sl.score(result, [[3], [4]], [7, 10], metric=sl.metrics.mean_absolute_error)
        >>> print(f"{error:.2f}")
        0.50
    """
    require_fit(result)
    if unseen == "average" and result.info.status.ndim:  # Each entry has its own average.
        options = {"metric": metric, "sample_weight": sample_weight, "offset": offset}
        return result.map(lambda entry: score(entry, X, y, **options, unseen=unseen))
    fitted, rows = new_rows(result, X, y, sample_weight, offset, unseen)
    return _score(fitted, rows.anonymous(), read_metrics(metric, rows.labels))


def best(batch: Fit, scores: Any, *, metric: Metric) -> Fit:
    """The entry of a batch that has the best score, among those that did not fail.

    Args:
        batch: a batch of fits.
        scores: a score for each entry. Any further axes, such as one for splits, are averaged.
        metric: what the scores are, which says whether more is better.

    Returns:
        One `Fit`. Of entries that tie, it is the first.

    Raises:
        FitError: if every entry failed or has no score. A traced call cannot raise, and gives NaN
            parameters.

    Examples:
        >>> import jaxsl as sl
        >>> X, y, error = [[-1], [1]], [-2, 2], sl.metrics.mean_squared_error
        >>> path = sl.selection.path(sl.LinearRegression(), X, y, grid={"l2": [3.0, 1.0, 0.0]})
        >>> scores = sl.score(path, X, [-1, 1], metric=error)
        >>> float(sl.selection.best(path, scores, metric=error).model.l2)
        1.0
    """
    require_fit(batch)
    require_metric(metric)
    require_ranking(metric)
    shape = batch._batch_shape()
    given = as_numbers("scores", scores)
    if given.shape[: len(shape)] != shape:
        raise ValueError(f"scores must begin with the batch's shape {shape}, not {given.shape}.")
    backend: Any = jnp if is_traced((given, batch.info.status)) else np
    status = backend.asarray(batch.info.status).ravel()
    gains = backend.asarray(given, float).reshape(len(status), -1).mean(axis=1)
    is_eligible = is_usable(status) & backend.isfinite(gains)
    gains = backend.where(is_eligible, gains if metric.greater_is_better else -gains, -np.inf)
    if backend is np and not is_eligible.any():
        raise FitError("No entry of the batch has both a usable fit and a finite score.")
    chosen = batch[backend.unravel_index(gains.argmax(), shape)]
    if backend is np:
        return chosen
    learned, info = mark_invalid(
        is_eligible.any(), (chosen._wrapped_params, chosen._state), chosen.info
    )
    return chosen.replace(params=learned[0], _state=learned[1], info=info)


def new_rows(
    result: Fit, X: Any, y: Any, sample_weight: Any, offset: Any, unseen: str | None
) -> tuple[Fit, SharedData]:
    """The fit with only what scores rows, and those rows and their y, as it encodes them."""
    X, y, sample_weight, offset = rows_for(result, X, y, sample_weight, offset)
    require_aligned(X=X, y=y, sample_weight=sample_weight)
    weight = None if sample_weight is None else read_numbers("sample_weight", sample_weight)
    if weight is not None:
        weight = read_weight(weight, weight.size, np.dtype(result._origin.dtype))
    fitted, columns, offset = prepare_queries(result, X, offset, unseen, weight)
    weight = read_weight(weight, columns.shape[0], columns.dtype)
    is_unknown = weight is None or is_traced(weight)
    required = np.full(columns.shape[0], weight is None) if is_unknown else np.asarray(weight) > 0
    classes = result.classes
    if classes is not None:
        classes = (classes if is_traced(classes) else np.asarray(classes)).reshape(
            -1, classes.shape[-1]
        )
        if not is_traced(classes) and (classes != classes[:1]).any():
            raise ValueError("The fits of this batch have different classes; score each by itself.")
        classes = classes[0]
    # Of a batch, the first model says what y may be.
    model = jax.tree.map(lambda leaf: _first(leaf, result._batch_ndim), result.model)
    y, remainder, labels = read_outcome(model, y, classes, weight, required, columns.dtype, True)
    data = Dataset(columns, y, remainder, weight, offset, np.array(True), labels and labels.count)  # type: ignore[arg-type]
    return fitted, SharedData(data, labels, None, None)


def _first(leaf: Any, batch_ndim: int) -> Any:
    return (
        (leaf if is_traced(leaf) else np.asarray(leaf))[(0,) * batch_ndim] if batch_ndim else leaf
    )


@padded(columns=True, queries=("rows",), unless=lambda _, __, metric: metric.is_own)
@compiled
def _score(result: Fit, rows: SharedData, metric: Metric | Metrics) -> Any:
    def of_one(entry: Fit) -> Any:
        values = rows.measure(metric, entry.model, rows.scores(entry))
        return nan_unless(is_usable(entry.info.status), values)

    return result.map(of_one)
