"""The table of estimates that `contrast`, `delta` and `effects` return."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.pytree import static
from jaxsl.core.tabular import Tabular
from jaxsl.inference.figures import (
    MAX_ROWS,
    derived,
    precise,
    t_cells,
    t_headings,
    t_interval,
    t_p_value,
    t_statistic,
)
from jaxsl.inference.student import two_sided_p_on_host
from jaxsl.reports.table import Table, crossed, positions, sampled
from jaxsl.reports.terms import entries_of

_FIGURES = ("estimate", "se", "statistic", "p_value", "conf_low", "conf_high")
_exp = functools.partial(derived, np.exp, jnp.exp, 0)


class Estimates(Tabular):
    """Functions of a fit with their standard errors, as `contrast` and `effects` return them.

    It prints as a table. `se`, `statistic` and `p_value` are each shaped as `estimate` is.

    Attributes:
        estimate: The values, as an array or any pytree.
        se: Their standard errors. It is NaN for a function that is not identified, and for all if
            the fit failed.
        df: The degrees of freedom of `statistic`, which are infinite where it is a z and not a t.
        level: The coverage of `conf_int`.
        status: The fit's `Status` code.
        names: The names along the first axis after any batch axes, or None if it has none.
        classes: The labels along a second axis, if there is an estimate for each class.
        method: How the errors were estimated, in words.

    Examples:
        >>> import jaxsl as sl, numpy as np
        >>> X, y = [[0], [1], [2], [3]], [1, 0, 3, 2]
        >>> result = sl.fit(sl.LinearRegression(), X, y)
        >>> table = sl.inference.effects(result, X, y)
        >>> print(np.array(table.estimate).round(1), np.array(table.conf_int).round(1))
        [0.6] [[-1.8  3. ]]
    """

    estimate: Any
    se: Any
    df: Array
    level: Array
    status: Array
    names: tuple[str, ...] | None = static(default=None)
    classes: tuple[Any, ...] | None = static(default=None)
    _title: str = static(default="")
    method: str = static(default="")
    # `se`, but NaN for an estimate that a penalty biases.
    _test_se: Any = None
    # After `exp`, the estimates that the tests and intervals come from.
    _logarithms: Any = None

    @property
    def statistic(self) -> Any:
        """The t or z of each estimate: `estimate / se`."""
        return self._each(t_statistic)

    @property
    def p_value(self) -> Any:
        """The two-sided p-value of each estimate, against zero."""
        return self._each(t_p_value, self.df)

    @property
    def conf_int(self) -> Any:
        """The lower and upper ends at `level`, on a last axis."""
        ends = self._each(t_interval, self.df, self.level)
        return ends if self._logarithms is None else jax.tree.map(_exp, ends)

    def exp(self) -> "Estimates":
        """Odds ratios or rate ratios: `exp(estimate)`, with the ends of `conf_int` likewise.

        Returns:
            An `Estimates` with the same tests, whose `se` is by the delta method.
        """
        if self._logarithms is not None:
            raise TypeError("These estimates are ratios already.")
        ratios = jax.tree.map(_exp, self.estimate)
        se = jax.tree.map(functools.partial(derived, np.multiply, jnp.multiply, 0), ratios, self.se)
        tested = self.se if self._test_se is None else self._test_se
        return self.replace(estimate=ratios, se=se, _test_se=tested, _logarithms=self.estimate)

    def _each(self, function: Callable[..., Array], *common: Array) -> Any:
        of_leaf = functools.partial(function, self.status.ndim)
        se = self.se if self._test_se is None else self._test_se
        estimate = self.estimate if self._logarithms is None else self._logarithms
        return jax.tree.map(lambda *own: of_leaf(*own, *common), estimate, se)

    def _columns(self) -> dict[str, Any]:
        batch = self.status.shape
        ends = self.conf_int
        low = jax.tree.map(lambda both: np.asarray(both)[..., 0], ends)
        high = jax.tree.map(lambda both: np.asarray(both)[..., 1], ends)
        statistic = self.statistic
        p_values = jax.tree.map(
            lambda t: precise(two_sided_p_on_host, len(batch), t, self.df), statistic
        )
        figures = self.estimate, self.se, statistic, p_values, low, high
        entries = [entries_of(figure, batch, "value") for figure in figures]
        classes = {"class": self.classes} if self.classes else {}
        keys = crossed(positions(batch), {"term": self.names or entries[0].names}, classes)
        return keys | {n: each.values.ravel() for n, each in zip(_FIGURES, entries, strict=True)}

    def _table(self) -> Table:
        columns = self._columns()
        batch = positions(self.status.shape)

        def row(index: int) -> list[Any]:
            name = columns["term"][index]
            name += f" [{columns['class'][index]}]" if self.classes else ""
            estimate, *test = (columns[figure][index] for figure in _FIGURES)
            cells = (
                ["no error: not identified, or the fit failed"]
                if np.isnan(test[0])
                else t_cells(*test)
            )
            return [name, *(columns[axis][index] for axis in batch), f"{estimate:.5g}", *cells]

        headings = [
            "",
            *batch,
            "estimate" if self._logarithms is None else "exp(estimate)",
            *t_headings(self.df, self.level),
        ]
        rows = sampled(len(columns["term"]), MAX_ROWS, row)
        above, below = ([line] if line else [] for line in (self._title, self.method))
        return Table(headings, rows, above, below)
