"""Coefficients: of one fit, and along a path."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxsl.core.fit import Fit
from jaxsl.core.pytree import require_count
from jaxsl.inference.summary_table import Summary
from jaxsl.inputs.queries import require_fit
from jaxsl.plot.canvas import GUIDE, axes_for, broken, caption, literal, scale_for, with_legend
from jaxsl.plot.inputs import require_one
from jaxsl.reports.terms import Terms


def coefficients(
    result: Summary | Fit,
    *,
    intercept: bool = False,
    limit: int = 25,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a summary's coefficients with their intervals, or a fit's without.

    Args:
        result: One `Summary`, or one `Fit` of a linear model.
        intercept: Whether to draw the intercept too.
        limit: The most terms to draw. The largest are kept, in their own order.
        label: A name for the legend, to tell apart several calls on the same axes.
        ax: The axes to draw on. None makes a new figure.

    Returns:
        The axes.

    Examples:
        >>> import jaxsl as sl, matplotlib.pyplot as plt
        >>> from jaxsl import plot
        >>> X, y = [[0], [1], [2], [3]], [1, 0, 3, 2]
        >>> result = sl.fit(sl.LinearRegression(), X, y)
        >>> ax = plot.coefficients(sl.inference.summary(result, X, y))
        >>> ax.get_xlabel()
        'coefficient, with its 95% interval'
        >>> plt.close(ax.figure)
    """
    require_count("limit", limit, least=1)
    terms, ends = _with_ends(result)
    first = int(terms.names[0] == "intercept" and not intercept)
    shown = first + np.sort(_largest(terms.values[first:], limit))

    ax = axes_for(ax, len(terms.scores))
    scores = terms.scores or (None,)
    are_ratios = isinstance(result, Summary) and result._logarithms is not None
    ax.axvline(int(are_ratios), **GUIDE)
    for k, score in enumerate(scores):
        places = np.arange(len(shown)) + 0.7 * ((k + 0.5) / len(scores) - 0.5)
        (points,) = ax.plot(terms.values[shown, k], places, "o", ms=5, label=caption(label, score))
        ax.plot(broken(ends[shown, k]), places.repeat(3), color=points.get_color())
    ax.set_yticks(range(len(shown)), [literal(terms.names[j]) for j in shown])
    ax.set(ylim=(len(shown) - 0.4, -0.6), xlabel="coefficient")
    if isinstance(result, Summary):
        name = "ratio" if are_ratios else "coefficient"
        ax.set_xlabel(f"{name}, with its {100 * float(result.level):g}% interval")
    if len(shown) < (count := len(terms.names) - first):
        ax.set_ylabel(f"the {len(shown)} largest of {count:,}")
    return with_legend(ax)


def penalty_path(
    results: Fit, *, over: str | None = None, limit: int = 10, ax: Axes | None = None
) -> Axes:
    """Draw the coefficients of a batch of fits against the penalty.

    Args:
        results: A `Fit` of a linear model with one batch axis, from `selection.path` or `vmap`.
        over: The hyperparameter on the x-axis, such as `"l1"`. By default it is the first that
            varies.
        limit: How many of the largest coefficients are named. The rest are grey.
        ax: The axes to draw on. None makes a new figure.

    Returns:
        The axes.

    Examples:
        >>> import jaxsl as sl, matplotlib.pyplot as plt
        >>> from jaxsl import plot
        >>> X, y = [[-1], [1], [-1], [1]], [-1, 1, -3, 3]
        >>> results = sl.selection.path(sl.LinearRegression(), X, y, grid={"l2": [3.0, 1.0, 0.0]})
        >>> ax = plot.penalty_path(results)
        >>> ax.get_xlabel(), ax.get_ylabel()
        ('l2', 'coefficient')
        >>> plt.close(ax.figure)
    """
    require_fit(results)
    require_count("limit", limit, least=0)
    terms = _coefficients_of("penalty_path", results)
    over, x = _penalties(results, over)
    order = np.argsort(x)
    first = int(terms.names[0] == "intercept")
    paths = terms.values[order, first:].reshape(len(x), -1).T
    named = np.sort(_largest(paths, limit))
    scores = terms.scores or (None,)

    ax = axes_for(ax, len(named))
    x = x[order]
    ax.axhline(0, **GUIDE)
    rest = np.delete(paths, named, axis=0)
    ax.plot(broken(np.broadcast_to(x, rest.shape)), broken(rest), color="0.8", linewidth=0.7)
    for index in named:
        term, score = divmod(index, len(scores))
        ax.plot(x, paths[index], label=caption(terms.names[first + term], scores[score]))
    scale_for(ax, x)
    ax.set(xlabel=literal(over), ylabel="coefficient")
    return with_legend(ax)


def _with_ends(result: Any) -> tuple[Terms, np.ndarray]:
    """The coefficients, and their (terms, scores, 2) intervals, NaN where there is none."""
    if not isinstance(result, Summary):
        require_one("coefficients", result)
        terms = _coefficients_of("coefficients", result)
        return terms, np.full((*terms.values.shape, 2), np.nan)
    if result.status.shape:
        raise ValueError("coefficients draws one summary, not a batch; summarise result[i].")
    values = np.asarray(result.coef).reshape(len(result.names), -1)
    terms = Terms(result.names, values, next(iter(result._scores().values()), ()))
    return terms, np.asarray(result.conf_int).reshape(*values.shape, 2)


def _coefficients_of(plot: str, result: Fit) -> Terms:
    terms = result._report().terms()
    if terms.quantity != "coef":
        raise TypeError(f"{plot} needs a linear model; {type(result.model).__name__} has no coef.")
    count = len(terms.names) - terms.n_others
    return terms._replace(names=terms.names[:count], values=terms.values[..., :count, :])


def _penalties(results: Fit, over: str | None) -> tuple[str, np.ndarray]:
    settings = results._report().varying()
    if results.info.status.ndim != 1 or not settings:
        raise ValueError(
            "penalty_path needs one batch axis along which a hyperparameter varies, as from "
            'selection.path(model, X, y, grid={"l1": penalties}).'
        )
    over = over or next(iter(settings))
    if over not in settings:
        raise ValueError(f"over must be one of {list(settings)}, which vary, not {over!r}.")
    return over, settings[over]


def _largest(rows: np.ndarray, count: int) -> np.ndarray:
    sizes = np.nan_to_num(np.abs(rows)).max(axis=1, initial=0)
    return np.argsort(-sizes, kind="stable")[:count]
