"""Several fits' summaries in one table."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxsl.core.pytree import static
from jaxsl.core.tabular import Tabular
from jaxsl.inference.summary_table import Summary
from jaxsl.reports.table import Table

_STARS = (0.05, 0.01, 0.001)
_FOOTER = ("n_obs", "r_squared", "log_likelihood", "aic")


class SideBySide(Tabular):
    """The summaries of several fits, as `table` returns them.

    It prints with a column for each fit, as text or in a notebook as HTML. `to_frame` gives every
    figure of every summary in long form, with the fit's name in the column `model`.

    Attributes:
        summaries: Each fit's `Summary`.
        names: What each is called.

    Examples:
        >>> import jaxsl as sl
        >>> X, y = [[0], [1], [2], [3]], [1, 0, 3, 2]
        >>> line = sl.inference.summary(sl.fit(sl.LinearRegression(), X, y), X, y)
        >>> sl.inference.table({"line": line}).to_frame()["model"].tolist()
        ['line', 'line']
    """

    summaries: tuple[Summary, ...]
    names: tuple[str, ...] = static()

    def to_html(self) -> str:
        """The table as HTML, in which names are escaped."""
        return self._table().html()

    def _columns(self) -> dict[str, Any]:
        parts = [_by_term(summary) for summary in self.summaries]
        models = [name for name, part in zip(self.names, parts, strict=True) for _ in part["term"]]
        joined = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        return {"model": models} | joined | {"term": joined["term"].tolist()}

    def _table(self) -> Table:
        def cells(part: dict[str, Any]) -> dict[str, tuple[str, str]]:
            figures = zip(part["term"], part["coef"], part["se"], part["p_value"], strict=True)
            return {
                term: (f"{coef:.4g}" + "*" * sum(p < cut for cut in _STARS), f"({se:.4g})")
                for term, coef, se, p in figures
            }

        columns = [cells(_by_term(summary)) for summary in self.summaries]
        rows = [
            [term if line == 0 else "", *(own.get(term, ("", ""))[line] for own in columns)]
            for term in dict.fromkeys(term for own in columns for term in own)
            for line in (0, 1)
        ]
        for name in _FOOTER:
            if any(shown := [_figure(getattr(summary, name)) for summary in self.summaries]):
                rows.append([name, *shown])
        notes = [
            f"{name}: {'exp(coef); ' * (summary._logarithms is not None)}{summary.method}"
            for name, summary in zip(self.names, self.summaries, strict=True)
        ]
        legend = "Standard errors are in brackets. * p < 0.05, ** p < 0.01, *** p < 0.001"
        return Table(["", *self.names], rows, (), [legend, *notes])


def table(summaries: Any) -> SideBySide:
    """Set several models side by side, with a row for each term that any of them has.

    Args:
        summaries: A list of what `summary` returns, or a dict of them by name.

    Returns:
        A `SideBySide`, which prints as a table, and has `to_html()` and `to_frame()`.

    Examples:
        >>> import jaxsl as sl, pandas as pd
        >>> frame = pd.DataFrame({"x": [0, 1, 2, 3], "z": [0, 1, 0, 0], "y": [1, 0, 3, 2]})
        >>> fits = [sl.fit(sl.LinearRegression(), frame, f) for f in ("y ~ x", "y ~ x + z")]
        >>> both = sl.inference.table([sl.inference.summary(each, frame) for each in fits])
        >>> both.to_frame()["term"].tolist()
        ['intercept', 'x', 'intercept', 'x', 'z']
    """
    if isinstance(summaries, list | tuple):
        summaries = {f"({place})": each for place, each in enumerate(summaries, start=1)}
    is_named = isinstance(summaries, Mapping) and summaries
    if not is_named or not all(isinstance(each, Summary) for each in summaries.values()):
        raise TypeError("table takes a list or a dict of summaries, from summary(result, X).")
    if any(each.status.shape for each in summaries.values()):
        raise ValueError("table takes the summaries of single fits; pass one for each of a batch.")
    return SideBySide(tuple(summaries.values()), tuple(map(str, summaries)))


def _by_term(summary: Summary) -> dict[str, Any]:
    """Its columns, with any class or output as a part of the term's name."""
    columns = summary._columns()
    terms = columns.pop("term")
    for across in summary._scores():
        terms = [f"{t} [{score}]" for t, score in zip(terms, columns.pop(across), strict=True)]
    return {"term": np.array(terms, object), "coef": columns.pop(summary._figures[0])} | columns


def _figure(value: Any) -> str:
    if value is None or np.isnan(value).all():
        return ""
    return " ".join(f"{x:.0f}" if abs(x) >= 1e5 else f"{x:.5g}" for x in np.unique(value))
