"""The table of coefficients that `summary` returns."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.labels import Labels
from jaxsl.core.model import Model, may_be_positive
from jaxsl.core.pytree import static
from jaxsl.core.status import Status
from jaxsl.core.tabular import Tabular
from jaxsl.inference.estimates import Estimates
from jaxsl.inference.figures import (
    MAX_ROWS,
    PENALISED,
    derived,
    p_text,
    precise,
    t_cells,
    t_headings,
    t_interval,
    t_statistic,
)
from jaxsl.inference.student import two_sided_p, two_sided_p_on_host, upper_tail, upper_tail_on_host
from jaxsl.models.on_features import innermost
from jaxsl.reports.fits import class_names, common_model, notes_on
from jaxsl.reports.table import Table, crossed, positions, sampled
from jaxsl.reports.terms import scores_of
from jaxsl.reports.text import counted, describe

_FIGURES = ("coef", "se", "statistic", "p_value", "conf_low", "conf_high")


class Summary(Tabular):
    """The table of coefficients that `summary` returns, with its measures of fit.

    The estimates and tests are `(terms,)`, or `(terms, K)` for K scores, with the intercept first.
    An ordinal regression has no intercept, and its cutpoints come last. A batch of fits adds its
    axes in front.

    Attributes:
        coef: The estimates.
        se: Their standard errors. It is NaN for a coefficient that is not identified or has no
            finite estimate, and for all if the fit failed.
        df: The degrees of freedom of `statistic`, which are infinite where it is a z and not a t.
            A linear mixed model has one for each coefficient.
        level: The coverage of `conf_int`.
        dispersion: Pearson's estimate where it is estimated, which for least squares is
            `RSS / df_residual`. Otherwise it is the value given, or 1. It is NaN for a quantile
            regression.
        deviance: Twice the weighted sum of the losses, which for least squares is the RSS.
        log_likelihood: NaN, like `aic` and `bic`, for a loss that has none, a quasi-likelihood or
            sampling weights.
        aic: `2 * k - 2 * log_likelihood`. Its `k` parameters include a family's estimated
            dispersion, the loss's own parameters and any absorbed effects.
        r_squared: For least squares, and otherwise None. Without an intercept it is uncentred.
        noise_variance: For least squares, the Gaussian maximum-likelihood estimate `RSS / n_obs`,
            and otherwise None.
        n_obs: The sum of frequency weights, and otherwise the number of rows of positive weight.
        df_residual: `n_obs`, less the number of identified coefficients and absorbed effects. A
            penalised coefficient counts as less than one, here and in `aic`.
        rank: The number of independent columns, the intercept among them.
        status: The fit's `Status` code.
        names: The name of each term.
        method: How the errors were estimated, and from which information matrix.
        set_aside: With absorbed factors, the counts of groups and of rows that say nothing about
            the slopes, and are not in `n_obs`.
        null_deviance: The deviance of the intercept and any offset alone, or None.
        bic: `log(n_obs) * k - 2 * log_likelihood`.
        within_r_squared: With absorbed factors, the share of what they leave that the slopes
            explain, for least squares.
        adjusted_r_squared: For least squares, `r_squared` adjusted for the degrees of freedom.
        f_statistic: For least squares with classical errors, the test against the intercept and any
            offset alone, and otherwise None.
        df_model: The degrees of freedom of that test's numerator.
        n_clusters: A count for each way of clustering, or None.
        own: The loss's own parameters, such as `own.estimate["alpha"]` and `own.se["alpha"]`, or
            None.
        smooths: A table of a formula's smooths, a `Smooths`, or None. Their own coefficients are in
            `coef`, but are not printed.
        random: A table of its random effects' standard deviations and correlations, a `Spread`, or
            None.
        log_evidence: With either, the log marginal likelihood that chose their variances. With
            random effects alone it is the `log_likelihood` too, as in lme4.

    Examples:
        >>> import jaxsl as sl
        >>> X, y = [[0], [1], [2], [3]], [1, 0, 3, 2]
        >>> result = sl.fit(sl.LinearRegression(), X, y)
        >>> table = sl.inference.summary(result, X, y)
        >>> print(f"R^2 {table.r_squared:.2f}, RSS {table.deviance:.1f}")
        R^2 0.36, RSS 3.2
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
    null_deviance: Array | None = None
    bic: Array | None = None
    adjusted_r_squared: Array | None = None
    f_statistic: Array | None = None
    df_model: Array | None = None
    n_clusters: Array | None = None
    own: Estimates | None = None
    _reference: int | None = static(default=None)
    # After `exp`, the coefficients and errors that the tests and intervals come from.
    _logarithms: tuple[Array, Array] | None = None
    within_r_squared: Array | None = None
    # `se`, but NaN for a penalised term; and any statistic that takes the place of Wald's.
    _test_se: Array | None = None
    _statistic: Array | None = None
    _conf_int: Array | None = None
    smooths: Any = None
    random: Any = None
    log_evidence: Array | None = None
    # The places of the terms that are not shown, and whether each is at a bound.
    _hidden: tuple[int, ...] = static(default=())
    _is_held: Array | None = None

    @property
    def statistic(self) -> Array:
        """The t or z of each coefficient: `coef / se`, as they are before any `exp`.

        For Firth's regression it is the signed root of the penalised likelihood ratio.
        """
        if self._statistic is not None:
            return self._statistic
        return t_statistic(self.status.ndim, *self._tested)

    @property
    def p_value(self) -> Array:
        """The two-sided p-value of each `statistic`."""
        return derived(two_sided_p_on_host, two_sided_p, self.status.ndim, self.statistic, self.df)

    @property
    def conf_int(self) -> Array:
        """The lower and upper ends at `level`, on a last axis."""
        ends = self._conf_int
        if ends is None:
            ends = t_interval(self.status.ndim, *self._tested, self.df, self.level)
        return ends if self._logarithms is None else derived(np.exp, jnp.exp, 0, ends)

    @property
    def f_p_value(self) -> Array | None:
        """The p-value of `f_statistic`, on `df_model` and `df_residual`; None if that is None."""
        if self.f_statistic is None:
            return None
        figures = self.f_statistic, self.df_model, self.df_residual
        return derived(upper_tail_on_host, upper_tail, self.status.ndim, *figures)

    def exp(self) -> "Summary":
        """Odds ratios or rate ratios: `exp(coef)`, with the ends of `conf_int` likewise.

        Returns:
            A `Summary` with the same tests. Its `se` is `exp(coef) * se`, by the delta method.

        Examples:
            The mean count goes from 2 to 6.

            >>> import jaxsl as sl
            >>> X, y = [[0], [0], [1], [1]], [1, 3, 5, 7]
            >>> table = sl.inference.summary(sl.fit(sl.Linear(sl.losses.Poisson()), X, y), X, y)
            >>> print(f"{table.exp().coef[1]:.2f}")
            3.00
        """
        if self._logarithms is not None:
            raise TypeError("This summary holds ratios already.")
        ratios = derived(np.exp, jnp.exp, 0, self.coef)
        se = derived(np.multiply, jnp.multiply, 0, ratios, self.se)
        return self.replace(coef=ratios, se=se, _logarithms=self._tested)

    @property
    def _tested(self) -> tuple[Array, Array]:
        return self._logarithms or (self.coef, self.se if self._test_se is None else self._test_se)

    def _scores(self) -> dict[str, tuple[Any, ...]]:
        """The column of classes or outputs, where there are several."""
        if self.coef.ndim == self.status.ndim + 1:
            return {}
        scores, across = scores_of(self.coef.shape[-1], class_names(self._labels), self._model)
        return {across: tuple(score for k, score in enumerate(scores) if k != self._reference)}

    def _columns(self) -> dict[str, Any]:
        ends = np.moveaxis(np.asarray(self.conf_int), -1, 0)
        p_values = precise(two_sided_p_on_host, self.status.ndim, self.statistic, self.df)
        figures = self.coef, self.se, self.statistic, p_values, *ends
        keys = crossed(positions(self.status.shape), {"term": self.names}, self._scores())
        columns = keys | {
            n: np.asarray(f).ravel() for n, f in zip(self._figures, figures, strict=True)
        }
        if self.df.shape == self.coef.shape and self.random is not None:
            columns["df"] = np.asarray(self.df).ravel()
        shown = self._shown()
        return {
            name: column[shown] if isinstance(column, np.ndarray) else [column[i] for i in shown]
            for name, column in columns.items()
        }

    def _shown(self) -> np.ndarray:
        """Places in the flattened coefficients."""
        places = np.arange(self.coef.size).reshape(self.coef.shape)
        return np.delete(places, self._hidden, self.status.ndim).ravel()

    @property
    def _figures(self) -> tuple[str, ...]:
        return _FIGURES if self._logarithms is None else ("exp(coef)", *_FIGURES[1:])

    def _table(self) -> Table:
        columns = self._columns()
        batch = positions(self.status.shape)
        scores = self._scores()
        per_fit = self.coef.size // max(1, self.status.size)
        places = self._shown()
        degrees = ["df"] if "df" in columns else []

        def row(index: int) -> list[Any]:
            name = columns["term"][index] + "".join(f" [{columns[n][index]}]" for n in scores)
            coef, *test = (columns[figure][index] for figure in self._figures)
            cells = t_cells(*test)
            if np.isnan(test[0]):
                is_held = self._is_held is not None and np.ravel(self._is_held)[places[index]]
                cells = [
                    "no test: at its bound"
                    if is_held
                    else self._why_no_test(places[index] // per_fit)
                ]
            elif not np.isnan(test[1]):
                cells += [f"{columns[name][index]:.4g}" for name in degrees]
            return [name, *(columns[axis][index] for axis in batch), f"{coef:.5g}", *cells]

        headings = ["", *batch, self._figures[0], *t_headings(self.df, self.level), *degrees]
        below = [self.method] if batch else [*self._own_lines(), *self._goodness(), self.method]
        more = [each._table() for each in (self.smooths, self.random) if each is not None]
        return Table(headings, sampled(len(places), MAX_ROWS, row), self._meaning(), below, more)

    def _own_lines(self) -> list[str]:
        if self.own is None:
            return []
        columns = self.own._columns()
        lines = []
        for name, value, se in zip(
            columns["term"], columns["estimate"], columns["se"], strict=True
        ):
            is_at_edge = value == 0 and np.isnan(se)
            error = "the edge of its range, with no error" if is_at_edge else f"se {se:.4g}"
            lines.append(f"{name} {value:.5g}, {error}")
        return lines

    def _meaning(self) -> list[str]:
        if self._model is None:
            return []
        model = common_model(self._model, self.status.shape)
        notes = notes_on(model, class_names(self._labels), self.rank, self._n_columns)
        l2 = getattr(innermost(self._model), "l2", 0)
        if self.log_evidence is None and may_be_positive(*jax.tree.leaves(l2)):
            notes.append(PENALISED)
        if self._statistic is not None:
            notes.append("The tests are by penalised likelihood ratio.")
        if self._conf_int is not None:
            notes.append("The intervals are by profile likelihood.")
        if self._reference is not None:
            reference = (class_names(self._labels) or ())[self._reference]
            notes.append(f"Each class is measured against {reference!r}.")
        if self.set_aside is not None and not self.status.shape:
            n_groups, n_rows = np.asarray(self.set_aside).tolist()
            aside = f"{counted(n_groups, 'group')} of {counted(n_rows, 'row')}"
            notes += [f"Set aside, as they say nothing of the slopes: {aside}."] if n_rows else []
        return [describe(model), *notes]

    @property
    def _n_columns(self) -> int:
        """Cutpoints stand for one column between them."""
        is_ordinal = self._model is not None and self._model.orders_classes
        return len(self.names) - (len(class_names(self._labels) or ()) - 2 if is_ordinal else 0)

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
        def text(name: str, figure: float) -> str:
            return p_text(figure) if name == "f_p_value" else f"{figure:.6g}"

        def line(*names: str) -> str:
            figures = {name: getattr(self, name) for name in names}
            if figures.get("f_p_value") is not None:
                tested = self.f_statistic, self.df_model, self.df_residual
                figures["f_p_value"] = precise(upper_tail_on_host, self.status.ndim, *tested)
            return ", ".join(
                " ".join([name, *(text(name, x) for x in np.asarray(values).flat)])
                for name, values in figures.items()
                if values is not None and not np.isnan(values).all()
            )

        evidence = [] if self.smooths is None else ["log_evidence"]
        lines = [
            line("n_obs", "n_clusters", "rank", "df_residual", "dispersion"),
            line("deviance", "null_deviance", "log_likelihood", "aic", "bic", *evidence),
            line("r_squared", "adjusted_r_squared", "within_r_squared", "f_statistic", "f_p_value"),
        ]
        return [text for text in lines if text]
