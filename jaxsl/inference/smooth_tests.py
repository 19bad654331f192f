"""The table of a summary's smooths."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.fit import Fit
from jaxsl.core.pytree import static
from jaxsl.core.tabular import Tabular
from jaxsl.inference.figures import MAX_ROWS, derived, p_text, precise
from jaxsl.inference.student import upper_tail, upper_tail_on_host
from jaxsl.reports.table import Table, crossed, positions, sampled
from jaxsl.runtime.precision import nan_unless

_FIGURES = ("edf", "df", "statistic", "p_value")
_N_NODES = 48


class Smooths(Tabular):
    """Each smooth's effective degrees of freedom and test, as `summary(...).smooths` has them.

    The test is of the whole curve being zero, and is that of mgcv's `summary.gam`.

    Attributes:
        edf: The effective degrees of freedom, which are 1 for a straight line.
        df: Those of the test, which may be a fraction.
        statistic: F, or chi-squared where `df_denominator` is infinite.
        df_denominator: The residual degrees of freedom, where the dispersion is estimated.
        names: Each curve's.

    Examples:
        >>> import jaxsl as sl, pandas as pd
        >>> frame = pd.DataFrame({"x": range(8), "y": [0, 2, 1, 3, 5, 4, 7, 6]})
        >>> result = sl.fit(sl.LinearRegression(), frame, "y ~ s(x, 5)")
        >>> smooths = sl.inference.summary(result, frame).smooths
        >>> print(f"{smooths.names[0]}: edf {smooths.edf[0]:.1f}, p = {smooths.p_value[0]:.3f}")
        s(x, 5): edf 1.0, p = 0.001

    References:
        Wood (2013), "On p-values for smooth components of an extended generalized additive model",
        *Biometrika*.
    """

    edf: Array
    df: Array
    statistic: Array
    df_denominator: Array
    names: tuple[str, ...] = static()
    # Added to the statistic, and taken from it. Either is as valid, so the p-values are averaged.
    _cross: Any = None

    @property
    def p_value(self) -> Array:
        """The chance of a `statistic` at least this large, if the curve is zero."""
        on_host = functools.partial(_tail, np, upper_tail_on_host)
        traceable = functools.partial(_tail, jnp, upper_tail)
        return derived(on_host, traceable, self.df_denominator.ndim, *self._tested)

    @property
    def _tested(self) -> tuple[Array, ...]:
        return self.statistic, self._cross, self.df, self.df_denominator

    def _columns(self) -> dict[str, Any]:
        tail = functools.partial(_tail, np, upper_tail_on_host)
        p_values = precise(tail, self.df_denominator.ndim, *self._tested)
        figures = (np.ravel(each) for each in (self.edf, self.df, self.statistic, p_values))
        keys = crossed(positions(self.df_denominator.shape), {"term": self.names})
        return keys | dict(zip(_FIGURES, figures, strict=True))

    def _table(self) -> Table:
        columns, batch = self._columns(), positions(self.df_denominator.shape)

        def row(index: int) -> list[Any]:
            *figures, p_value = (columns[figure][index] for figure in _FIGURES)
            cells = [*(f"{figure:.4g}" for figure in figures), p_text(p_value)]
            cells = [cells[0], "no test"] if np.isnan(p_value) else cells
            return [columns["term"][index], *(columns[axis][index] for axis in batch), *cells]

        name = "chi2" if np.isinf(self.df_denominator).all() else "F"
        headings = ["smooth", *batch, "edf", "df", name, "p"]
        return Table(headings, sampled(self.edf.size, MAX_ROWS, row))


def smooth_figures(sandwich: Any) -> tuple[Array, ...]:
    """What a compiled program gives for `named_smooths`."""
    distribution = sandwich.distribution
    edf, rank, *squares = sandwich.posterior.smooths
    scaled = (distribution.test_statistic(part / sandwich.dispersion, rank) for part in squares)
    statistic, cross = nan_unless(jnp.isfinite(distribution.matrix).all(), tuple(scaled))
    return edf, rank, statistic, distribution.df, cross


def named_smooths(result: Fit, figures: tuple[Array, ...]) -> Smooths:
    edf, rank, statistic, df, cross = figures
    return Smooths(
        edf, rank, statistic, df, result.model.formula.smooth_names(result._schema), cross
    )


def _tail(xp: Any, tail: Any, statistic: Any, cross: Any, df: Any, denominator: Any) -> Any:
    """Of `chi2(k - 1) + a chi2(1) + b chi2(1)` for a df from k up, whose mean and variance it has.

    That is `chi2(k + 1)` times a function of a direction, which is averaged over by quadrature.
    """
    nodes, weights = np.polynomial.legendre.leggauss(_N_NODES)
    nodes, weights = (part.astype(statistic.dtype) for part in ((nodes + 1) / 2, weights / 2))

    def expanded(array: Any, axis: int) -> Any:
        return array.reshape((1,) * (statistic.ndim + axis) + (-1,) + (1,) * (1 - axis))

    whole, part = (figure[..., None, None] for figure in (xp.floor(df), df % 1))
    gap = xp.sqrt(1 - part**2)
    scales = (1 + part + gap * expanded(np.cos(np.pi * nodes), 1)) / 2
    # The square root of the share that the first k - 1 directions have.
    root = expanded(nodes, 0)
    density = expanded(weights, 0) * root ** (whole - 2)
    density = density / density.sum(axis=-2, keepdims=True) * expanded(weights, 1)
    scales = scales + (whole > 1) * root**2 * (1 - scales)
    denominator = denominator[..., None, None]
    scales = scales * xp.where(xp.isinf(denominator), 1, (whole + 1) / (whole + part))
    both = (statistic + sign * cross for sign in (-1, 1))
    tails = (tail(each[..., None, None].clip(0) / scales, whole + 1, denominator) for each in both)
    return (density * sum(tails)).sum(axis=(-2, -1)) / 2
