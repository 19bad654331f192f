"""What every plot does with its axes."""

import math
from collections.abc import Mapping
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxsl.reports.text import describe, printable, shortened

GUIDE: dict[str, Any] = {"color": "0.6", "linewidth": 0.8, "zorder": 1}
_MAX_LABEL = 60
_MAX_LEGEND = 20


def axes_for(ax: Axes | None, n_series: int = 1) -> Axes:
    """The user's axes or new ones, with enough colours that no two series share one."""
    if ax is None:
        ax = plt.figure(layout="constrained").add_subplot()
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, not {type(ax).__name__}.")
    if n_series > len(mpl.rcParams["axes.prop_cycle"]):
        ax.set_prop_cycle(color=colours(n_series))
    return ax


def panels_for(given: Any, count: int, n_across: int = 3) -> np.ndarray:
    """`count` of the user's axes, or a new figure of them."""
    if given is None:
        n_across = min(count, n_across)
        n_down = math.ceil(count / n_across)
        figure = plt.figure(figsize=(3.6 * n_across, 3 * n_down), layout="constrained")
        given = [figure.add_subplot(n_down, n_across, 1 + place) for place in range(count)]
    axes = np.ravel(np.array(given, object))
    if len(axes) < count:
        raise ValueError(f"ax must hold an axes for each of {count} panels, not {len(axes)}.")
    return np.array([axes_for(panel) for panel in axes[:count]], object)


def literal(name: Any) -> str:
    """Text that matplotlib draws as it stands, also in a legend that the user makes later."""
    text = shortened(printable(name), _MAX_LABEL).replace("$", r"\$")
    # A legend skips a label that starts with an underscore.
    return "\N{ZERO WIDTH SPACE}" + text if text.startswith("_") else text


def caption(*parts: Any) -> str | None:
    """A legend's label from the parts that are not None or empty."""
    return ", ".join(literal(part) for part in parts if part is not None and part != "") or None


def settings_text(settings: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name} = {value if isinstance(value, str) else describe(value)}"
        for name, value in settings.items()
    )


def with_legend(ax: Axes, **options: Any) -> Axes:
    """With a legend, unless it would be empty or hide the picture."""
    count = len(ax.get_legend_handles_labels()[1])
    if 0 < count <= _MAX_LEGEND:
        ax.legend(**{"fontsize": "small", "ncols": 1 + (count > 8), "loc": "best"} | options)
    return ax


def colours(count: int) -> list[Any]:
    """All different: the style's own if it has enough."""
    cycle = mpl.rcParams["axes.prop_cycle"].by_key().get("color", [])
    if count <= len(cycle):
        return cycle[:count]
    return list(mpl.colormaps["turbo"](np.linspace(0.05, 0.95, count)))


def broken(rows: np.ndarray) -> np.ndarray:
    """Many lines as the coordinates of one, with NaN between them."""
    return np.insert(rows.astype(float), rows.shape[1], np.nan, axis=1).ravel()


def dots(count: int) -> dict[str, Any]:
    """A scatter's style: smaller and fainter as it gets crowded."""
    size = float(np.clip(400 / count**0.6, 6, 30))
    alpha = float(np.clip(3000 / count, 0.3, 1))
    return {"s": size, "alpha": alpha, "linewidths": 0, "rasterized": count > 5000}


def padded(points: np.ndarray, margin: float) -> np.ndarray:
    """(columns, 2) limits around rows of points."""
    low = points.min(axis=0)
    high = points.max(axis=0)
    border = np.where(high > low, margin * (high - low), np.maximum(0.5, margin * np.abs(low)))
    return np.stack([low - border, high + border], axis=1)


def plane(limits: Any, resolution: int) -> np.ndarray:
    """(resolution, resolution, 2) points that cover `((left, right), (bottom, top))`."""
    if np.shape(limits) != (2, 2) or not np.isfinite(limits).all():
        raise ValueError(f"limits must be ((left, right), (bottom, top)), not {limits!r}.")
    return np.stack(np.meshgrid(*(np.linspace(a, b, resolution) for a, b in limits)), axis=-1)


def scale_for(ax: Axes, values: np.ndarray) -> None:
    """Make the x-axis logarithmic if its values span decades, and keep a zero among them."""
    positive = values[values > 0]
    if len(positive) and values.min() >= 0 and positive.max() > 30 * positive.min():
        if values.min() > 0:
            ax.set_xscale("log")
        else:
            ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(positive.min())))
    elif values.dtype.kind in "iu":
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
