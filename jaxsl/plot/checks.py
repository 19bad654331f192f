"""Whether a model suits its rows: calibration, and the usual panels of residuals."""

from typing import Any

import numpy as np
import scipy
from matplotlib.axes import Axes

from jaxsl import inference
from jaxsl.api.named import looked_up, rows_for
from jaxsl.api.prediction import predict, predict_proba
from jaxsl.core.fit import Fit
from jaxsl.core.pytree import POSITIVE, require_count
from jaxsl.inputs.training import one_for_each_row, read_weight, within
from jaxsl.inputs.vectors import read_numbers, require_aligned
from jaxsl.plot.canvas import GUIDE, axes_for, caption, dots, literal, panels_for, with_legend
from jaxsl.plot.classifiers import against_the_rest
from jaxsl.plot.inputs import read_rows, require_one

_NAMED_ROWS = 3
_TREND_BINS = 20
_ROWS_IN_A_BIN = 15
_COOKS_CONTOURS = (0.5, 1.0)
_FLOAT = np.dtype(float)


def calibration(
    result: Fit,
    X: Any,
    y: Any = None,
    *,
    bins: int = 10,
    sample_weight: Any = None,
    offset: Any = None,
    exposure: Any = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw what was observed against what was predicted, in bins of equal weight.

    For a classifier that is each class's share, or the later one's of two. For a regression it is
    `sum(y) / sum(exposure)`. A well calibrated model lies along the diagonal.

    Args:
        result: One `Fit`, of a classifier with probabilities or of a regression on one response.
        X: Any rows, which are best held out.
        y: Their labels or responses.
        bins: How many bins the predictions are sorted into.
        sample_weight: A weight for each row.
        offset: What is added to each row's score.
        exposure: What each count or amount is over, such as years insured. Rows are then ranked by
            their predicted rate. It leaves the predictions alone, so pass `offset=` too.
        label: A name for the legend, to tell apart several calls on the same axes.
        ax: The axes to draw on. None makes a new figure.

    Returns:
        The axes.

    Examples:
        >>> import jaxsl as sl, matplotlib.pyplot as plt
        >>> from jaxsl import plot
        >>> X, y = [[0], [1], [2], [3]], ["no", "yes", "no", "yes"]
        >>> result = sl.fit(sl.LogisticRegression(), X, y)
        >>> ax = plot.calibration(result, X, y, bins=2)
        >>> ax.get_xlabel(), ax.get_ylabel()
        ('predicted probability of yes', 'observed share')
        >>> plt.close(ax.figure)
    """
    require_one("calibration", result)
    require_count("bins", bins, least=1)
    if result.classes is None:
        return _of_regression(result, X, y, bins, sample_weight, offset, exposure, label, ax)
    if exposure is not None:
        raise TypeError("exposure is for counts and amounts, and this fit is a classifier.")
    rows = read_rows(predict_proba, result, X, y, sample_weight, offset=offset)

    ax = axes_for(ax, rows.values[0].size)
    ax.plot([0, 1], [0, 1], **GUIDE)
    for name, chances, is_member in against_the_rest(result, rows):
        ax.plot(*_binned(chances, is_member, rows.weight, bins), ".-", label=caption(label, name))
    classes = np.asarray(result.classes).tolist()
    whose = f" of {literal(classes[1])}" if len(classes) == 2 else ""
    ax.set(xlabel=f"predicted probability{whose}", ylabel="observed share", aspect="equal")
    return with_legend(ax, loc="upper left")


def diagnostics(
    result: Fit, X: Any, y: Any = None, *, ax: Any = None, **options: Any
) -> np.ndarray:
    """Draw R's four panels: residuals, their normal quantiles, their spread, and their leverage.

    The three rows of largest Cook's distance are marked with their positions.

    Args:
        result: One `Fit` that `inference.diagnostics` serves.
        X: The inputs that were fitted.
        y: The responses or labels that were fitted.
        ax: Four axes. None makes a new figure.
        **options: Those of `inference.diagnostics`, such as `sample_weight=`.

    Returns:
        An array of the four axes.

    Examples:
        >>> import jaxsl as sl, matplotlib.pyplot as plt
        >>> from jaxsl import plot
        >>> X, y = [[0], [1], [2], [3]], [1, 0, 3, 2]
        >>> result = sl.fit(sl.LinearRegression(), X, y)
        >>> axes = plot.diagnostics(result, X, y)
        >>> [ax.get_title() for ax in axes]
        ['Residuals and fit', 'Normal quantiles', 'Spread and fit', 'Influence']
        >>> plt.close(axes[0].figure)
    """
    require_one("diagnostics", result)
    found = inference.diagnostics(result, X, y, **options)
    rows = np.flatnonzero(np.isfinite(np.asarray(found.standardized)))
    if not len(rows):
        raise ValueError(
            "There are no residuals to draw: the fit failed, or fits every row exactly."
        )
    figures = found.score, found.deviance, found.standardized, found.leverage, found.cooks_distance
    score, residual, standardized, leverage, cooks = (np.asarray(f, float)[rows] for f in figures)
    ranks = np.argsort(np.argsort(standardized))
    normal = scipy.special.ndtri((ranks + 0.5) / len(rows))
    spread = np.sqrt(np.abs(standardized))
    panels = [
        ("Residuals and fit", "fitted score", score, "deviance residual", residual),
        ("Normal quantiles", "normal quantile", normal, "standardized residual", standardized),
        ("Spread and fit", "fitted score", score, "root of |standardized residual|", spread),
        ("Influence", "leverage", leverage, "standardized residual", standardized),
    ]

    axes = panels_for(ax, len(panels), n_across=2)
    for panel, (title, xlabel, across, ylabel, up) in zip(axes, panels, strict=True):
        panel.scatter(across, up, **dots(len(rows)))
        for at in np.argsort(-cooks)[:_NAMED_ROWS]:
            place = across[at], up[at]
            panel.annotate(str(rows[at]), place, (3, 3), textcoords="offset points", size="small")
        panel.set(title=title, xlabel=xlabel, ylabel=ylabel)
    bins = int(np.clip(len(rows) // _ROWS_IN_A_BIN, 1, _TREND_BINS))
    for panel, up in ((axes[0], residual), (axes[2], spread)):
        panel.plot(*_binned(score, up, np.ones(len(rows)), bins), color="C3")
    axes[0].axhline(0, **GUIDE)
    axes[1].axline((0, 0), slope=1, **GUIDE)
    _draw_cooks_contours(axes[3], leverage.max(), found.dfbeta.shape[1])
    return axes


def _of_regression(
    result: Fit,
    X: Any,
    y: Any,
    bins: int,
    sample_weight: Any,
    offset: Any,
    exposure: Any,
    label: str | None,
    ax: Axes | None,
) -> Axes:
    exposure = looked_up(X, "exposure", exposure)
    X, y, sample_weight, offset = rows_for(result, X, y, sample_weight, offset)
    mean, response, weight = read_rows(predict, result, X, y, sample_weight, offset=offset)
    if mean.ndim > 1 or response.ndim > 1:
        raise ValueError("calibration draws one response; fit each column of y.")
    size = np.ones(len(mean))
    if exposure is not None:
        require_aligned(y=y, exposure=exposure)
        given = one_for_each_row("exposure", read_numbers("exposure", exposure), len(y))
        weights = read_weight(sample_weight, len(y), _FLOAT)
        live = np.ones(len(y), bool) if weights is None else np.asarray(weights) > 0
        size = np.asarray(within(POSITIVE, "exposure", given, _FLOAT, live))[live]
    predicted, observed = _binned(mean / size, response / size, weight * size, bins)

    ax = axes_for(ax)
    ax.axline((predicted[0], predicted[0]), slope=1, **GUIDE)
    ax.plot(predicted, observed, ".-", label=caption(label))
    quantity = "mean" if exposure is None else "rate"
    ax.set(xlabel=f"predicted {quantity}", ylabel=f"observed {quantity}")
    return with_legend(ax, loc="upper left")


def _binned(x: np.ndarray, y: np.ndarray, weight: np.ndarray, bins: int) -> list[np.ndarray]:
    """The means of both, in bins of x."""
    edges = np.quantile(x, np.arange(1, bins) / bins, weights=weight, method="inverted_cdf")
    place = np.unique(np.searchsorted(edges, x), return_inverse=True)[1]
    return [np.bincount(place, weight * v) / np.bincount(place, weight) for v in (x, y)]


def _draw_cooks_contours(ax: Axes, largest: float, n_parameters: int) -> None:
    ax.axhline(0, **GUIDE)
    limits = ax.get_ylim()
    leverage = np.linspace(largest / 100, largest, 100)
    for distance in _COOKS_CONTOURS:
        reach = np.sqrt(distance * n_parameters * (1 - leverage) / leverage)
        if reach.min() < max(map(abs, limits)):
            style = "--" if distance < 1 else ":"
            ax.plot(leverage, reach, style, color="C3", label=f"Cook's distance {distance:g}")
            ax.plot(leverage, -reach, style, color="C3")
    ax.set_ylim(limits)
    with_legend(ax)
