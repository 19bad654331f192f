"""A classifier on the plane."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from jaxsl.api.prediction import decision_function, predict_index
from jaxsl.core.fit import Fit
from jaxsl.core.pytree import require_count
from jaxsl.plot.canvas import axes_for, colours, dots, literal, padded, plane, with_legend
from jaxsl.plot.inputs import input_names, rate_offset, read_inputs, read_rows, require_one


def decision_regions(
    result: Fit,
    X: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    levels: Sequence[float] = (),
    of: Callable[[Fit, np.ndarray], Any] | None = None,
    limits: Any = None,
    resolution: int = 300,
    ax: Axes | None = None,
) -> Axes:
    """Shade each class's region of the plane, under the rows of a two-column X.

    Args:
        result: One `Fit` of a classifier on two columns.
        X: The `(n, 2)` rows to draw.
        y: Their labels.
        sample_weight: A weight for each row. Those of zero weight are not drawn.
        levels: Where to draw contours, such as `[-1, 0, 1]` for a hinge's margin.
        of: What they are contours of, as `of(result, points)`. By default it is
            `decision_function`. If it has a column for each class, each is drawn in its class's
            colour.
        limits: `((left, right), (bottom, top))`. By default they lie a little beyond the rows.
        resolution: The number of points along each side of the grid.
        ax: The axes to draw on. None makes a new figure.

    Returns:
        The axes.

    Examples:
        >>> import jaxsl as sl, matplotlib.pyplot as plt
        >>> from jaxsl import plot
        >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], ["left", "left", "right", "right"]
        >>> result = sl.fit(sl.LogisticRegression(l2=0.1), X, y)
        >>> ax = plot.decision_regions(result, X, y, levels=[0], resolution=50)
        >>> ax.get_legend_handles_labels()[1]
        ['left', 'right']
        >>> plt.close(ax.figure)
    """
    require_one("decision_regions", result, classifier=True)
    require_count("resolution", resolution, least=2)
    rows = read_rows(read_inputs, result, X, y, sample_weight, plot="decision_regions", n_columns=2)
    grid = plane(padded(rows.values, 0.08) if limits is None else limits, resolution)
    points = grid.reshape(-1, 2)
    offset = rate_offset(result)
    index = np.asarray(predict_index(result, points, offset=offset))
    classes = np.asarray(result.classes).tolist()

    ax = axes_for(ax)
    palette = colours(len(classes))
    _shade(ax, grid, index, palette)
    if len(levels):
        heights = of(result, points) if of else decision_function(result, points, offset=offset)
        _outline(ax, grid, np.asarray(heights, float), sorted(levels), palette)
    for k, (label, colour) in enumerate(zip(classes, palette, strict=True)):
        own = rows.values[rows.y == k]
        ax.scatter(*own.T, color=colour, label=literal(label), zorder=2, **dots(len(rows.y)))
    across, up = map(literal, input_names(result) or ("x0", "x1"))
    ax.set(xlabel=across, ylabel=up, xlim=grid[0, [0, -1], 0], ylim=grid[[0, -1], 0, 1])
    return with_legend(ax, loc="upper left", bbox_to_anchor=(1, 1))


def _shade(ax: Axes, grid: np.ndarray, index: np.ndarray, palette: list[Any]) -> None:
    ax.pcolormesh(
        *grid.transpose(2, 0, 1),
        np.ma.masked_less(index, 0).reshape(grid.shape[:2]),
        cmap=ListedColormap(palette),
        vmin=-0.5,
        vmax=len(palette) - 0.5,
        alpha=0.2,
        rasterized=True,
    )


def _outline(
    ax: Axes, grid: np.ndarray, heights: np.ndarray, levels: list[float], palette: list[Any]
) -> None:
    layers = heights.reshape(*grid.shape[:2], -1).transpose(2, 0, 1)
    styles = ["dashed" if level else "solid" for level in levels]
    for k, layer in enumerate(layers):
        colour = palette[k] if len(layers) == len(palette) else "0.2"
        ax.contour(
            *grid.transpose(2, 0, 1),
            layer,
            levels,
            colors=[colour],
            linestyles=styles,
            linewidths=1,
        )
