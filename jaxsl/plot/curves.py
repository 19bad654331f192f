"""A fit beside its rows."""

from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jaxsl.api.prediction import decision_function, predict, predict_proba
from jaxsl.core.fit import Fit
from jaxsl.core.model import Task
from jaxsl.inference.intervals import confidence_interval, prediction_interval
from jaxsl.inference.view import served_model
from jaxsl.inputs.queries import require_fit
from jaxsl.losses.base import Loss
from jaxsl.losses.unknowns import fitted_loss
from jaxsl.models.differentiable import Differentiable
from jaxsl.models.on_features import behind_features
from jaxsl.plot.canvas import GUIDE, axes_for, caption, dots, literal, with_legend
from jaxsl.plot.inputs import (
    fit_names,
    input_names,
    rate_offset,
    read_inputs,
    read_rows,
    require_one,
)
from jaxsl.reports.fits import class_names

_BANDS = {"confidence": confidence_interval, "prediction": prediction_interval}
_POINTS = 300


def fitted_curve(
    result: Fit,
    X: Any,
    y: Any = None,
    *,
    band: str | None = "auto",
    level: float = 0.95,
    sample_weight: Any = None,
    label: str | None = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Draw the mean, or a classifier's probability, along one column, with the rows and a band.

    Args:
        result: A `Fit` on one column. A batch gets a curve for each fit.
        X: The `(n, 1)` rows to draw. A band needs those that were fitted.
        y: Their responses or labels.
        band: `"confidence"` for the mean, `"prediction"` for a new row, or None. `"auto"` is the
            first for one fit that `inference` serves, if it has a likelihood and one score a row
            and is not `Differentiable`, and is otherwise None.
        level: The coverage of the band.
        sample_weight: The weights that were fitted. Rows of zero weight are not drawn.
        label: A name for the legend, to tell apart several calls on the same axes.
        ax: The axes to draw on. None makes a new figure.
        **options: Those of `inference.summary`, such as `cov=` and `offset=`, for the band. The
            curve is at an offset of zero.

    Returns:
        The axes.

    Examples:
        >>> import jaxsl as sl, matplotlib.pyplot as plt
        >>> from jaxsl import plot
        >>> X, y = [[0], [1], [2], [3]], [1, 0, 3, 2]
        >>> result = sl.fit(sl.LinearRegression(), X, y)
        >>> ax = plot.fitted_curve(result, X, y, label="line")
        >>> ax.get_legend_handles_labels()[1]
        ['line', 'line, 95% confidence band']
        >>> plt.close(ax.figure)
    """
    require_fit(result)
    rows = read_rows(read_inputs, result, X, y, sample_weight, plot="fitted_curve", n_columns=1)
    grid = np.linspace(rows.values.min(), rows.values.max(), _POINTS)[:, None]
    curves, names = _curves(result, grid)
    band = _chosen_band(result, band)
    options |= {"level": level, "sample_weight": sample_weight, "new_offset": rate_offset(result)}
    interval = _BANDS[band](result, X, y, X_new=grid, **options) if band else None

    ax = axes_for(ax, len(curves))
    classes = class_names(result._labels)
    if classes is None or len(classes) == 2:
        for response in rows.y.reshape(len(rows.y), -1).T:
            ax.scatter(rows.values[:, 0], response, color="0.45", **dots(len(rows.y)))
    lines = [
        ax.plot(grid[:, 0], curve, label=caption(label, *name))[0]
        for curve, name in zip(curves, names, strict=True)
    ]
    if interval is not None:
        ends = [_by_curve(result, end) for end in (interval.lower, interval.upper)]
        _fill(ax, lines, ends, caption(label, f"{100 * level:g}% {band} band"))
    ax.set(
        xlabel=literal((*input_names(result), "x0")[0]), ylabel=literal(_response_name(y, classes))
    )
    return with_legend(ax)


def residuals(
    result: Fit,
    X: Any,
    y: Any = None,
    *,
    kind: str = "response",
    sample_weight: Any = None,
    offset: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a regression's residuals against its predictions.

    Args:
        result: One `Fit` of a regression.
        X: Any rows.
        y: Their responses.
        kind: `"response"` is `y - prediction`. `"deviance"`, for a GLM, is the signed root of the
            row's unit deviance, whose spread is even if the family fits.
        sample_weight: A weight for each row. Those of zero weight are not drawn.
        offset: What is added to each row's score.
        ax: The axes to draw on. None makes a new figure.

    Returns:
        The axes.

    Examples:
        >>> import jaxsl as sl, matplotlib.pyplot as plt
        >>> from jaxsl import plot
        >>> X, y = [[0], [1], [2], [3]], [1, 0, 3, 2]
        >>> result = sl.fit(sl.LinearRegression(), X, y)
        >>> ax = plot.residuals(result, X, y)
        >>> ax.collections[0].get_offsets()[:, 1].round(1).tolist()
        [0.4, -1.2, 1.2, -0.4]
        >>> plt.close(ax.figure)
    """
    require_one("residuals", result, classifier=False)
    if kind not in ("response", "deviance"):
        raise ValueError(f'kind must be "response" or "deviance", not {kind!r}.')
    mean, response, _ = read_rows(predict, result, X, y, sample_weight, offset=offset)
    if response.shape != mean.shape:
        raise ValueError(f"y's rows have shape {response.shape[1:]}, unlike the fit's.")
    errors = response - mean
    if kind == "deviance":
        rows = read_rows(decision_function, result, X, y, sample_weight, offset=offset)
        errors = np.sign(errors) * np.sqrt(_unit_deviances(result, rows.values, response))

    ax = axes_for(ax, mean[0].size)
    ax.axhline(0, **GUIDE)
    for k, points in enumerate(np.stack([mean, errors]).reshape(2, len(mean), -1).T):
        ax.scatter(*points.T, label=f"output {k}" if mean.ndim > 1 else None, **dots(len(mean)))
    ax.set(xlabel="prediction", ylabel="residual" if kind == "response" else "deviance residual")
    return with_legend(ax)


def _curves(result: Fit, grid: np.ndarray) -> tuple[np.ndarray, list[tuple[Any, ...]]]:
    """(curves, points), and for each curve its fit and its class or output."""
    classes = class_names(result._labels)
    verb = predict if classes is None else predict_proba
    values = np.asarray(verb(result, grid, offset=rate_offset(result)))
    values = values[..., 1] if classes and len(classes) == 2 else values
    has_several = values.ndim > result.info.status.ndim + 1
    scores = classes or [f"output {k}" for k in range(values.shape[-1])] if has_several else [None]
    names = [(fit, score) for fit in fit_names(result) for score in scores]
    return _by_curve(result, values), names


def _by_curve(result: Fit, values: Any) -> np.ndarray:
    return np.moveaxis(np.asarray(values), result.info.status.ndim, -1).reshape(-1, _POINTS)


def _chosen_band(result: Fit, band: str | None) -> str | None:
    if band not in ("auto", None, *_BANDS):
        raise ValueError(f'band must be "confidence", "prediction", "auto" or None, not {band!r}.')
    if band != "auto":
        return band
    try:
        model = served_model(result.model)
    except TypeError:
        return None
    # With no likelihood there may be no classical errors; `cov=` and an explicit band give one.
    has_errors = not hasattr(model, "loss") or model.loss.is_likelihood
    is_simple = not result.info.status.shape and model.task is not Task.MULTICLASS
    is_simple &= (
        not isinstance(model, Differentiable) and not getattr(model, "loss", Loss).score_names
    )
    return "confidence" if has_errors and is_simple else None


def _fill(ax: Axes, lines: list[Line2D], ends: list[np.ndarray], label: str | None) -> None:
    for line, lower, upper in zip(lines, *ends, strict=True):
        if np.isfinite(lower).any():
            style = {"color": line.get_color(), "alpha": 0.2, "linewidth": 0, "label": label}
            ax.fill_between(line.get_xdata(), lower, upper, **style)
            label = None


def _response_name(y: Any, classes: tuple[Any, ...] | None) -> Any:
    if classes is None:
        return getattr(y, "name", None) or "y"
    return f"probability of {classes[1]}" if len(classes) == 2 else "probability"


def _unit_deviances(result: Fit, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    loss = getattr(behind_features(result.model), "loss", None)
    if loss is None or not loss.is_likelihood:
        raise TypeError('kind="deviance" needs a GLM, such as Linear(losses.Poisson()).')
    by_row = scores if loss.score_names else scores.ravel()
    halves = jax.jit(jax.vmap(fitted_loss(loss, result.params)))(
        by_row, y.ravel().astype(scores.dtype)
    )
    return 2 * np.asarray(halves).clip(0).reshape(y.shape)
