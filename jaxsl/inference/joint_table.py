"""The table that `test`, `anova` and `compare` return."""

import functools
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.pytree import static
from jaxsl.core.tabular import Tabular
from jaxsl.inference.figures import MAX_ROWS, derived, p_text, precise
from jaxsl.inference.student import upper_tail, upper_tail_on_host
from jaxsl.reports.table import Table, crossed, positions, sampled

_FIGURES = ("statistic", "df", "df_denominator", "p_value")


class Tests(Tabular):
    """One joint test, or one for each of `names`, as `test`, `anova` and `compare` return them.

    It prints as a table. The outputs of a regression add a last axis.

    Attributes:
        statistic: F, or chi-squared where `df_denominator` is infinite. It is NaN if the fit
            failed, a coefficient is not identified, or there are too few clusters.
        df: How many constraints are tested.
        df_denominator: The degrees of freedom of F's denominator.
        status: The fit's `Status` code.
        names: The term that each test is of, or None for one test.
        method: How the errors were estimated, in words.

    Examples:
        >>> import jaxsl as sl
        >>> X, y = [[0], [1], [2], [3]], [1, 0, 3, 2]
        >>> result = sl.fit(sl.LinearRegression(), X, y)
        >>> found = sl.inference.test(result, X, y, terms="x0")
        >>> print(f"{found.df:.0f} and {found.df_denominator:.0f} df, p = {found.p_value:.2f}")
        1 and 2 df, p = 0.40
    """

    statistic: Array
    df: Array
    df_denominator: Array
    status: Array
    names: tuple[str, ...] | None = static(default=None)
    _title: str = static(default="")
    method: str = static(default="")
    # With a parameter tested at the edge of its range, the p-value is the mean of those on `df`
    # and `df - 1` (Self and Liang, Journal of the American Statistical Association 82, 1987).
    _is_at_edge: bool = static(default=False)

    __test__: ClassVar[bool] = False  # For pytest.

    @property
    def p_value(self) -> Array:
        """The chance of a `statistic` at least this large, if the constraints hold."""
        on_host = functools.partial(self._tail, np, upper_tail_on_host)
        traceable = functools.partial(self._tail, jnp, upper_tail)
        figures = self.statistic, self.df, self.df_denominator
        return derived(on_host, traceable, self.status.ndim, *figures)

    def _tail(self, backend: Any, tail: Any, statistic: Any, df: Any, denominator: Any) -> Any:
        p_value = tail(statistic, df, denominator)
        if not self._is_at_edge:
            return p_value
        fewer = tail(statistic, backend.maximum(df - 1, 1), denominator)
        return (p_value + backend.where(df > 1, fewer, statistic <= 0)) / 2

    def _columns(self) -> dict[str, Any]:
        batch = self.status.shape
        outputs = self.df_denominator.shape[len(batch) :]
        denominator = np.asarray(self.df_denominator)
        if self.names:
            denominator = np.expand_dims(denominator, len(batch))
        tail = functools.partial(self._tail, np, upper_tail_on_host)
        p_values = precise(tail, len(batch), self.statistic, self.df, self.df_denominator)
        figures = self.statistic, self.df, denominator, p_values
        terms = {"term": self.names or ("joint",)}
        keys = crossed(positions(batch), terms, {"output": range(*outputs)} if outputs else {})
        flat = (np.broadcast_to(figure, self.statistic.shape).ravel() for figure in figures)
        return keys | dict(zip(_FIGURES, flat, strict=True))

    def _table(self) -> Table:
        columns = self._columns()
        keys = [name for name in columns if name not in ("term", *_FIGURES)]
        is_f = not np.isinf(self.df_denominator).all()

        def row(index: int) -> list[Any]:
            statistic, df, denominator, p_value = (columns[figure][index] for figure in _FIGURES)
            degrees = [f"{df:.4g}", f"{denominator:.6g}"] if is_f else [f"{df:.4g}"]
            cells = [f"{statistic:.5g}", *degrees, p_text(p_value)]
            cells = (
                ["no test: penalised, not identified, or the fit failed"]
                if np.isnan(statistic)
                else cells
            )
            return [columns["term"][index], *(columns[key][index] for key in keys), *cells]

        figures = ["F", "df", "df_denominator", "p"] if is_f else ["chi2", "df", "p"]
        rows = sampled(self.statistic.size, MAX_ROWS, row)
        return Table(["", *keys, *figures], rows, [self._title], [self.method])
