"""What each term of a linear model adds to the score."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from jaxsl.api.named import rows_for
from jaxsl.api.transforming import transform
from jaxsl.core.fit import Fit
from jaxsl.core.model import may_be_positive
from jaxsl.core.schema import Source, Term, first_features
from jaxsl.core.table import Table
from jaxsl.inference.coefficients import covariance, summary
from jaxsl.inference.student import critical_value_on_host
from jaxsl.inputs.frames import as_table
from jaxsl.inputs.levels import listed
from jaxsl.inputs.training import read_weight
from jaxsl.models.linear import Linear
from jaxsl.models.on_features import innermost
from jaxsl.models.pipeline import Pipeline
from jaxsl.plot.canvas import GUIDE, broken, literal, panels_for, with_legend
from jaxsl.plot.inputs import require_one
from jaxsl.reports.terms import column_terms

_POINTS = 100
_MAX_PANELS = 24
_MAX_CURVES = 10
_MAX_TICKS = 30
# The most features that are written out at once, to find their means.
_CHUNK_NUMBERS = 2**22


class _Estimates(NamedTuple):
    """The slopes, the features' training means, and the covariance times a critical value^2."""

    coef: np.ndarray
    mean: np.ndarray
    spread: np.ndarray | None


def terms(
    result: Fit,
    X: Any,
    y: Any = None,
    *,
    terms: str | Sequence[str] | None = None,
    band: bool = True,
    level: float = 0.95,
    sample_weight: Any = None,
    ax: Any = None,
    **options: Any,
) -> np.ndarray:
    r"""Draw a panel for each term of a linear model, with what it adds to the score.

    For the term's features `z`, their training mean and their coefficients, that is

    $$
    (z(x) - \bar{z}) \cdot \beta
    $$

    A term of two columns has a curve for each level, or for the quartiles, of the second. Only the
    ten commonest levels have one.

    Args:
        result: One `Fit` of a `Linear` model with one score a row, or of a pipeline that ends in
            one.
        X: The inputs that were fitted.
        y: The responses or labels that were fitted.
        terms: Which to draw, by name, up to 24. By default, all those of one or two columns.
        band: Whether to draw confidence bands. Pass False for a fit that `inference` does not
            serve, such as a lasso.
        level: The coverage of the bands.
        sample_weight: The weights that were fitted, if there were any.
        ax: An axes for each term. None makes a new figure.
        **options: Those of `inference.summary`, such as `cov=` and `offset=`.

    Returns:
        An array of the axes, one for each term.

    Examples:
        >>> import jaxsl as sl, matplotlib.pyplot as plt
        >>> from jaxsl import plot
        >>> X, y = [[0], [1], [2], [3]], [1, 0, 3, 2]
        >>> result = sl.fit(sl.LinearRegression(), X, y)
        >>> (ax,) = plot.terms(result, X, y)
        >>> ax.get_xlabel(), ax.get_ylabel()
        ('x0', 'effect on the score')
        >>> plt.close(ax.figure)
    """
    require_one("terms", result)
    if not isinstance(innermost(result.model), Linear) or np.ndim(result.params.coef) != 1:
        raise TypeError("terms needs a Linear model with one score a row; try fitted_curve.")
    every = column_terms(result.model, result._schema, result._inputs(), len(result.params.coef))
    chosen = _chosen(every, terms)
    weight = rows_for(result, X, y, sample_weight, options.get("offset")).sample_weight
    table = as_table(X, result._schema, weight, result.model)
    weight = read_weight(weight, len(table), np.dtype(float))
    weight = np.ones(len(table)) if weight is None else np.asarray(weight)
    table = table.take(weight > 0)

    coef = np.asarray(result.params.coef, float)
    spread = None
    is_mixed = result.model.is_mixed
    if band and (is_mixed or not may_be_positive(innermost(result.model).l2)):  # type: ignore[attr-defined]
        options |= {"sample_weight": sample_weight, "level": level}
        df = np.asarray(summary(result, X, y, **options).df, float).min()
        matrix = np.asarray(covariance(result, X, y, **options), float)[-len(coef) :, -len(coef) :]
        spread = matrix * critical_value_on_host(np.array(level), df) ** 2
    estimates = _Estimates(coef, _mean_features(result, table, weight[weight > 0]), spread)

    axes = panels_for(ax, len(chosen))
    starts = dict(zip(every, first_features(every), strict=True))
    for panel, term in zip(axes, chosen, strict=True):
        own = slice(starts[term], starts[term] + term.width)
        _draw(panel, result, table, term, own, estimates)
    return axes


def _chosen(every: tuple[Term, ...], names: str | Sequence[str] | None) -> list[Term]:
    drawable = {term.name: term for term in every if len(term.sources) in (1, 2)}
    names = list(drawable) if names is None else [names] if isinstance(names, str) else names
    if unknown := [name for name in names if name not in drawable]:
        raise ValueError(f"terms must be among {listed(drawable)}, not {unknown[0]!r}.")
    if not 1 <= len(names) <= _MAX_PANELS:
        raise ValueError(
            f"terms draws 1 to {_MAX_PANELS} terms of one or two columns, and there are "
            f"{len(names)}; choose with terms=."
        )
    return [drawable[name] for name in names]


def _features(result: Fit, table: Table) -> np.ndarray:
    is_piped = isinstance(result.model, Pipeline)
    return np.asarray(transform(result, table) if is_piped else table.written_out(), float)


def _mean_features(result: Fit, table: Table, weight: np.ndarray) -> np.ndarray:
    size = max(1, _CHUNK_NUMBERS // len(result.params.coef))
    chunks = (slice(start, start + size) for start in range(0, len(table), size))
    return sum(weight[rows] @ _features(result, table.take(rows)) for rows in chunks) / weight.sum()


def _draw(ax: Axes, result: Fit, table: Table, term: Term, own: slice, fitted: _Estimates) -> None:
    columns = dict(zip(table.schema, table.columns(), strict=True))
    # A formula may read one column both as numbers and as levels.
    has_levels = {source.name for source in columns if source.levels is not None}
    has_levels -= {s.name for s in columns if s.levels is None and f"C({s.name})" not in term.name}
    sources = [
        s for s in columns if s.name in term.sources and (s.name in has_levels) == bool(s.levels)
    ]
    sources.sort(key=lambda source: (source.levels is not None, term.sources.index(source.name)))
    across, *others = sources
    grid = _grid(across, columns[across])
    settings = _settings(others[0], columns[others[0]]) if others else {None: {}}

    ax.axhline(0, **GUIDE)
    for place, (label, setting) in enumerate(settings.items()):
        values = {source: column[0] for source, column in columns.items()} | setting
        rows = [grid if s == across else np.full(len(grid), values[s]) for s in table.schema]
        # A smooth is centred already, and each level's curve stands alone.
        features = _features(result, table.with_columns(rows))[:, own]
        features = features if term.is_smooth else features - fitted.mean[own]
        effect = features @ fitted.coef[own]
        reach = np.full(len(grid), np.nan)
        if fitted.spread is not None:
            reach = np.sqrt(np.sum(features @ fitted.spread[own, own] * features, axis=1).clip(0))
        ends = np.stack([effect - reach, effect + reach], axis=1)
        if across.levels is None:
            (line,) = ax.plot(grid, effect, label=label)
            ax.fill_between(grid, *ends.T, color=line.get_color(), alpha=0.2, linewidth=0)
        else:
            places = grid + 0.6 * ((place + 0.5) / len(settings) - 0.5)
            (line,) = ax.plot(places, effect, "o", ms=4, label=label)
            ax.plot(places.repeat(3), broken(ends), color=line.get_color())
    if across.levels is not None and len(grid) <= _MAX_TICKS:
        ax.set_xticks(
            grid,
            map(literal, across.levels[across.first_code :]),
            rotation=90 if len(grid) > 6 else 0,
        )
        ax.set_xlim(grid[0] - 0.5, grid[-1] + 0.5)
    title = "" if term.name == across.name else literal(term.name)
    ax.set(title=title, xlabel=literal(across.name), ylabel="effect on the score")
    with_legend(ax)


def _grid(source: Source, column: np.ndarray) -> np.ndarray:
    if source.levels is None:
        return np.linspace(np.nanmin(column), np.nanmax(column), _POINTS)
    return np.arange(source.first_code, len(source.levels), dtype=np.int32)


def _settings(source: Source, column: np.ndarray) -> dict[Any, dict[Source, Any]]:
    """A term's second column at a few values, by their labels: for levels, the commonest."""
    if source.levels is None:
        values = np.unique(np.nanquantile(column, [0.25, 0.5, 0.75], method="nearest"))
        return {literal(f"{source.name} = {value:.4g}"): {source: value} for value in values}
    codes = np.sort(
        np.argsort(-np.bincount(column)[: len(source.levels)], kind="stable")[:_MAX_CURVES]
    ).astype(np.int32)
    return {
        literal(f"{source.name} = {source.levels[code]}"): {source: code}
        for code in codes[codes >= source.first_code]
    }
