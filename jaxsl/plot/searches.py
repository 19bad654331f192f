"""A search's cross-validated scores."""

import collections
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxsl.plot.canvas import axes_for, caption, literal, scale_for, settings_text, with_legend
from jaxsl.selection.scoreboard import Search


def cv_curve(
    search: Search, *, over: str | None = None, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw each candidate's mean score and standard error, with the chosen one ringed.

    A candidate that failed is a cross along the bottom.

    Args:
        search: What `selection.grid_search` returns.
        over: The grid's name on the x-axis. By default it is the one with the most values. Each
            combination of the other names is a curve.
        label: A name for the legend, to tell apart several calls on the same axes.
        ax: The axes to draw on. None makes a new figure.

    Returns:
        The axes.

    Examples:
        >>> import jaxsl as sl, matplotlib.pyplot as plt
        >>> from jaxsl import plot
        >>> X, y = [[-1], [1], [-1], [1]], [-1, 1, -3, 3]
        >>> splits = sl.selection.kfold(4, 2)
        >>> search = sl.selection.grid_search(
        ...     sl.LinearRegression(), X, y, splits,
        ...     grid={"l2": [0.0, 1.0, 9.0]}, metric=sl.metrics.mean_squared_error,
        ... )
        >>> ax = plot.cv_curve(search)
        >>> ax.get_xlabel(), ax.get_ylabel()
        ('l2', 'held-out mean squared error')
        >>> plt.close(ax.figure)
    """
    if not isinstance(search, Search):
        raise TypeError(f"search must be what grid_search returns, not {type(search).__name__}.")
    settings = search._settings()
    over = over or max(settings, key=lambda name: len(set(settings[name])))
    if over not in settings:
        raise ValueError(f"over must be one of the grid's names, {list(settings)}, not {over!r}.")

    values = settings.pop(over)
    curves = collections.defaultdict(list)
    for index in range(len(values)):
        curves[settings_text({name: settings[name][index] for name in settings})].append(index)

    ax = axes_for(ax, len(curves))
    x = _placed(ax, values)
    mean = search.mean
    error = search.standard_error
    for name, members in curves.items():
        at = sorted(members, key=lambda index: x[index])
        named = caption(label, name) or "mean and its standard error"
        ax.errorbar(x[at], mean[at], error[at], fmt=".-", elinewidth=0.7, label=named)
    _mark(ax, search, x, caption(label, f"chosen: {settings_text(search.candidates[search.best])}"))
    ax.set(xlabel=literal(over), ylabel=literal(f"held-out {search.metric.replace('_', ' ')}"))
    # A curve bends away from its best point, which leaves space on the other side.
    return with_legend(
        ax, loc=f"{'upper' if mean[search.best] < np.nanmean(mean) else 'lower'} center"
    )


def _placed(ax: Axes, values: list[Any]) -> np.ndarray:
    """Where each value goes on the x-axis. Those that are not finite numbers are evenly spaced."""
    if not isinstance(values[0], str | bool) and np.isfinite(values).all():
        scale_for(ax, np.array(values))
        return np.array(values)
    places = {value: place for place, value in enumerate(dict.fromkeys(values))}
    ax.set_xticks(range(len(places)), map(literal, places))
    return np.array([places[value] for value in values])


def _mark(ax: Axes, search: Search, x: np.ndarray, label: str | None) -> None:
    ax.plot(x[search.best], search.mean[search.best], "ko", ms=11, fillstyle="none", label=label)
    if len(failed := x[np.isnan(search.mean)]):
        floor = ax.get_xaxis_transform()
        ax.plot(failed, np.full(len(failed), 0.03), "kx", transform=floor, label="failed")
