"""How solvers got to their answers."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxsl.core.fit import Fit
from jaxsl.core.status import History, Info
from jaxsl.plot.canvas import axes_for, caption, literal, padded, plane, with_legend
from jaxsl.plot.inputs import fit_names
from jaxsl.reports.terms import entries_of

Runs = Fit | Info | Mapping[str, Fit | Info]

_RESOLUTION = 120
_CONTOURS: dict[str, Any] = {"colors": "0.7", "linewidths": 0.7, "linestyles": "solid", "zorder": 1}
# Where a diverging run leaves the picture, in multiples of what the picture holds.
_FAR = 1e3


class _Run(NamedTuple):
    label: str | None
    history: History
    has_converged: bool


def convergence(runs: Runs, *, minimum: float | None = None, ax: Axes | None = None) -> Axes:
    """Draw the objective's excess over its minimum at each step, on a logarithmic scale.

    Args:
        runs: A `Fit` or an `Info` whose solver had `history=True`, a batch of them, or a dict of
            them by label.
        minimum: The objective's least value. By default it is the least that the runs reached, if
            one of them converged. Otherwise it is unknown, and the objective itself is drawn.
        ax: The axes to draw on. None makes a new figure.

    Returns:
        The axes.

    Examples:
        >>> import jaxsl as sl, matplotlib.pyplot as plt, numpy as np
        >>> from jaxsl import plot
        >>> def bowl(x):
        ...     return x[0] ** 2 + 3 * x[1] ** 2
        >>> solver = sl.solvers.GradientDescent(step_size=0.25, history=True)
        >>> x, info = sl.minimize(bowl, np.array([4.0, 2.0]), solver=solver)
        >>> ax = plot.convergence({"fixed step": info}, minimum=0.0)
        >>> ax.lines[0].get_ydata()[:3].tolist()
        [28.0, 7.0, 1.75]
        >>> plt.close(ax.figure)
    """
    each = _read_runs(runs)
    seen = np.concatenate([run.history.objective for run in each])
    least = float(seen[np.isfinite(seen)].min(initial=np.inf)) if minimum is None else minimum
    if is_unknown := minimum is None and not any(run.has_converged for run in each):
        least = min(0, 2 * least)
    excess = seen[np.isfinite(seen)].astype(float) - least
    # The last steps have an excess of zero, which a logarithm cannot show.
    floor = np.finfo(seen.dtype).eps * abs(least) or excess[excess > 0].min(initial=1) / 10

    ax = axes_for(ax, len(each))
    for label, history, _ in each:
        heights = np.maximum(history.objective.astype(float) - least, floor)
        marker = "." if len(heights) <= 100 else ""
        ax.semilogy(np.minimum(heights, 1e100), marker=marker, label=label)
    starts = np.array([run.history.objective[0] for run in each], float) - least
    if excess.max(initial=0) > (top := _FAR * np.nanmax([floor, *starts])):
        ax.set_ylim(max(floor, excess.min()) / 3, top)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(
        xlabel="step",
        ylabel="objective" if is_unknown and not least else f"objective above {least:.5g}",
    )
    return with_legend(ax)


def solver_steps(
    fun: Callable[..., Any],
    runs: Runs,
    *,
    args: tuple[Any, ...] = (),
    coordinates: tuple[int, int] | None = None,
    limits: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each run's iterates over the contours of `fun(params, *args)`.

    Args:
        fun: What was minimised. For a model it is `lambda params: objective(model, params, X, y)`.
        runs: A `Fit` or an `Info` whose solver had `history=True`, a batch of them, or a dict of
            them by label.
        args: The other arguments of `fun`.
        coordinates: Which two of the flattened parameters to draw, if more than two move. The
            contours hold the others at the best end of any run.
        limits: `((left, right), (bottom, top))`. By default they lie around the steps that are no
            worse than their start.
        ax: The axes to draw on. None makes a new figure.

    Returns:
        The axes.

    Examples:
        >>> import jaxsl as sl, matplotlib.pyplot as plt, numpy as np
        >>> from jaxsl import plot
        >>> def bowl(x):
        ...     return x[0] ** 2 + 3 * x[1] ** 2
        >>> solver = sl.solvers.GradientDescent(step_size=0.25, history=True)
        >>> x, info = sl.minimize(bowl, np.array([4.0, 2.0]), solver=solver)
        >>> ax = plot.solver_steps(bowl, info)
        >>> ax.lines[0].get_xydata()[:3].tolist()
        [[4.0, 2.0], [2.0, -1.0], [1.0, 0.5]]
        >>> plt.close(ax.figure)
    """
    each = _read_runs(runs)
    terms = [entries_of(history.params, history.objective.shape) for _, history, _ in each]
    steps = [entries.values[..., 0].astype(float) for entries in terms]
    pair = _pair(steps, coordinates)
    if limits is None:
        descents = [run.history.objective <= run.history.objective[0] for run in each]
        limits = _around(np.vstack([s[at][:, pair] for s, at in zip(steps, descents, strict=True)]))
    grid = plane(limits, _RESOLUTION)
    heights = _heights(fun, args, _best_end(each), pair, grid)

    ax = axes_for(ax, len(each))
    reach = _FAR * np.abs(grid).max()
    levels = np.quantile(heights[np.isfinite(heights)], np.linspace(0.04, 0.98, 16) ** 2)
    ax.contour(*grid.transpose(2, 0, 1), heights, np.unique(levels), **_CONTOURS)
    for run, iterates in zip(each, steps, strict=True):
        path = iterates[:, pair]
        path = np.where(np.abs(path).max(axis=1, keepdims=True) <= reach, path, np.nan)
        (line,) = ax.plot(*path.T, ".-", linewidth=1, ms=5, label=run.label)
        ax.scatter(path[0, 0], path[0, 1], s=60, facecolor="none", edgecolor=line.get_color())
    across, up = (literal(terms[0].names[j]) for j in pair)
    ax.set(xlabel=across, ylabel=up, xlim=limits[0], ylim=limits[1])
    return with_legend(ax)


def _read_runs(runs: Runs) -> list[_Run]:
    named: Mapping[Any, Any] = runs if isinstance(runs, Mapping) else {None: runs}
    if not named:
        raise ValueError("runs is empty; give at least one Fit or Info.")
    return [run for label, batch in named.items() for run in _unbatched(label, batch)]


def _unbatched(label: Any, result: Any) -> list[_Run]:
    if not isinstance(result, Fit | Info):
        raise TypeError(f"A run must be a Fit or an Info, not {type(result).__name__}.")
    info = jax.device_get(result.info if isinstance(result, Fit) else result)
    if info.history is None:
        raise ValueError(
            "This run kept no steps. Give its solver history=True, as in Newton(history=True); for "
            "a wrapper, draw result.info.members."
        )

    def taken(at: tuple[int, ...]) -> History:
        return jax.tree.map(lambda rows: rows[at][: info.n_iter[at] + 1], info.history)

    places = list(np.ndindex(info.status.shape))
    numbered = [f"run {index}" if at else "" for index, at in enumerate(places)]
    names = fit_names(result) if isinstance(result, Fit) else numbered
    return [
        _Run(caption(label, name), taken(at), bool(info.converged[at]))
        for name, at in zip(names, places, strict=True)
    ]


def _pair(steps: list[np.ndarray], coordinates: tuple[int, int] | None) -> list[int]:
    if len({iterates.shape[1] for iterates in steps}) > 1:
        raise ValueError("The runs have different numbers of parameters; draw them apart.")
    every = np.vstack(steps)
    count = every.shape[1]
    moving = np.flatnonzero((every != every[:1]).any(axis=0)).tolist()
    pair = list(coordinates) if coordinates is not None else [0, 1] if count == 2 else moving
    if len(pair) != 2 or len(set(pair) & set(range(count))) != 2:
        raise ValueError(
            f"solver_steps draws two parameters, and {len(moving)} of these {count} move; choose "
            f"two different ones with coordinates=(i, j), each from 0 to {count - 1}."
        )
    return pair


def _around(points: np.ndarray) -> np.ndarray:
    if not len(points):
        raise ValueError("No run has a finite objective, so there are no steps to draw.")
    return padded(points, 0.3)


def _best_end(runs: list[_Run]) -> Any:
    best = min(runs, key=lambda run: np.nan_to_num(run.history.objective[-1], nan=np.inf))
    return jax.tree.map(lambda rows: rows[-1], best.history.params)


def _heights(
    fun: Callable[..., Any], args: Any, params: Any, pair: list[int], grid: np.ndarray
) -> np.ndarray:
    flat, unravel = ravel_pytree(params)

    @jax.jit
    def along(points: jax.Array, args: Any) -> jax.Array:
        def at(point: jax.Array) -> Any:
            return fun(unravel(flat.at[np.array(pair)].set(point)), *args)

        # A line of the grid at a time, since each point may read a whole data set.
        return jax.lax.map(jax.vmap(at), points)

    return np.asarray(along(grid.astype(flat.dtype), args), float)
