"""The table of coefficients that `summary` returns."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.labels import Labels
from jaxsl.core.model import Model
from jaxsl.core.pytree import static
from jaxsl.core.status import Status
from jaxsl.core.tabular import Tabular
from jaxsl.inference.student import (
    critical_value,
    critical_value_on_host,
    two_sided_p,
    two_sided_p_on_host,
)
from jaxsl.models.pipeline import innermost
from jaxsl.reports.fits import class_names, common_model, notes_on
from jaxsl.reports.table import Table, crossed, positions, sampled
from jaxsl.reports.terms import scores_of
from jaxsl.reports.text import counted, describe
from jaxsl.runtime.tracing import is_traced

_MAX_ROWS = 120
_FIGURES = ("coef", "se", "statistic", "p_value", "conf_low", "conf_high")


class Summary(Tabular):
    """Estimates and tests, the intercept first: (terms,), or (terms, K) for K scores.

    Attributes:
        se: NaN for a coefficient that is not identified or has no finite estimate, and for all if
            the fit failed.
        df: the degrees of freedom of `statistic`; infinite where it is a z and not a t.
        dispersion: Pearson's estimate where it is estimated: for least squares, RSS / df_residual.
        log_likelihood: NaN, like `aic`, for a loss that has none.
        r_squared: for least squares, else None. Without an intercept it is uncentred.
        noise_variance: for least squares, the Gaussian maximum-likelihood estimate RSS / n_obs.
        method: how the errors were estimated, and from which information matrix.
        set_aside: with absorbed factors, the counts of groups and of rows that say nothing about
            the slopes, and are not in `n_obs`.
    """

    coef: Array
    se: Array
    df: Array
    level: Array
    dispersion: Array
    deviance: Array
    log_likelihood: Array
    aic: Array
    r_squared: Array | None
    noise_variance: Array | None
    n_obs: Array
    df_residual: Array
    rank: Array
    status: Array
    names: tuple[str, ...] = static()
    method: str = static()
    _labels: Labels | None = None
    _model: Model | None = None
    set_aside: Array | None = None

    @property
    def statistic(self) -> Array:
        return self._derived(np.divide, jnp.divide, self.coef, self.se)

    @property
    def p_value(self) -> Array:
        """Two-sided."""
        return self._derived(two_sided_p_on_host, two_sided_p, self.statistic, self.df)

    @property
    def conf_int(self) -> Array:
        """The lower and upper ends at `level`, on a last axis."""
        critical = self._derived(critical_value_on_host, critical_value, self.level, self.df)
        on_host = functools.partial(_ends, np)
        traceable = functools.partial(_ends, jnp)
        return self._derived(on_host, traceable, self.coef, critical, self.se)

    def _derived(
        self, on_host: Callable[..., Any], traceable: Callable[..., Array], *figures: Any
    ) -> Array:
        """Concrete figures are worked on in NumPy, so that a table prints without compiling."""
        if is_traced(figures):
            return traceable(*(self._beside_coef(jnp.asarray(f)) for f in figures))
        with np.errstate(all="ignore"):
            values = on_host(*(self._beside_coef(np.asarray(f, np.float64)) for f in figures))
            values = values.astype(self.coef.dtype)
        # JAX has no subnormal numbers.
        is_subnormal = np.abs(values) < np.finfo(values.dtype).tiny
        return jax.device_put(np.where(is_subnormal, values.dtype.type(0), values))

    def _beside_coef(self, value: Any) -> Any:
        """Line up a number for each fit, or for each output, with the coefficients."""
        batch = self.status.ndim
        extra = (1,) * (self.coef.ndim - np.ndim(value))
        return value.reshape(value.shape[:batch] + extra + value.shape[batch:])

    def _scores(self) -> dict[str, tuple[Any, ...]]:
        """The column of classes or outputs, where there are several."""
        if self.coef.ndim == self.status.ndim + 1:
            return {}
        scores, across = scores_of(self.coef.shape[-1], class_names(self._labels))
        return {across: scores}

    def _columns(self) -> dict[str, Any]:
        ends = np.moveaxis(np.asarray(self.conf_int), -1, 0)
        figures = self.coef, self.se, self.statistic, self.p_value, *ends
        keys = crossed(positions(self.status.shape), {"term": self.names}, self._scores())
        return keys | {n: np.asarray(f).ravel() for n, f in zip(_FIGURES, figures, strict=True)}

    def _table(self) -> Table:
        columns = self._columns()
        batch = positions(self.status.shape)
        scores = self._scores()
        per_fit = self.coef.size // max(1, self.status.size)

        def row(index: int) -> list[Any]:
            name = columns["term"][index] + "".join(f" [{columns[n][index]}]" for n in scores)
            coef, *test = (columns[figure][index] for figure in _FIGURES)
            cells = [f"{value:.4g}" for value in test]
            cells[2] = cells[2] if test[2] else "<1e-37"  # A p-value that underflowed.
            cells = [self._why_no_test(index // per_fit)] if np.isnan(test[0]) else cells
            return [name, *(columns[axis][index] for axis in batch), f"{coef:.5g}", *cells]

        letter = "z" if np.isinf(self.df).all() else "t"
        levels = "/".join(f"{100 * level:g}%" for level in np.unique(np.asarray(self.level))[:3])
        headings = ["", *batch, "coef", "se", letter, "p", f"{levels} low", f"{levels} high"]
        below = [self.method] if batch else [*self._goodness(), self.method]
        return Table(headings, sampled(self.coef.size, _MAX_ROWS, row), self._meaning(), below)

    def _meaning(self) -> list[str]:
        if self._model is None:
            return []
        model = common_model(self._model, self.status.shape)
        notes = notes_on(model, class_names(self._labels), self.rank, len(self.names))
        if np.asarray(getattr(innermost(self._model), "l2", 0)).any():
            notes.append("The errors are those of the penalised estimate, and leave out its bias.")
        if self.set_aside is not None and not self.status.shape:
            n_groups, n_rows = np.asarray(self.set_aside).tolist()
            aside = f"{counted(n_groups, 'group')} of {counted(n_rows, 'row')}"
            notes += [f"Set aside, as they say nothing of the slopes: {aside}."] if n_rows else []
        return [describe(model), *notes]

    def _why_no_test(self, fit: int) -> str:
        status = Status(np.asarray(self.status).flat[fit])
        has_others = np.isfinite(np.asarray(self.se).reshape(self.status.size, -1)[fit]).any()
        if status == Status.SEPARATED and has_others:
            return "no test: separated, with no finite estimate"
        if status != Status.CONVERGED:
            return f"no test: the fit is {status.name}"
        if np.all(np.asarray(self.df_residual).reshape(self.status.size, -1)[fit] < 0.5):
            return "no test: no residual degrees of freedom"
        return "no test: not identified"

    def _goodness(self) -> list[str]:
        def line(*names: str) -> str:
            figures = {name: getattr(self, name) for name in names}
            return ", ".join(
                f"{name} {' '.join(f'{x:.6g}' for x in np.asarray(values).flat)}"
                for name, values in figures.items()
                if values is not None and not np.isnan(values).all()
            )

        return [
            line("n_obs", "rank", "df_residual", "dispersion"),
            line("deviance", "log_likelihood", "aic", "r_squared"),
        ]


def _ends(backend: Any, coef: Any, critical: Any, se: Any) -> Any:
    return backend.stack([coef - critical * se, coef + critical * se], axis=-1)
