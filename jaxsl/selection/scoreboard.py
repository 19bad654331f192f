"""The table of candidates that `grid_search` returns."""

import numbers
from typing import Any

import numpy as np

from jaxsl.core.fit import Fit
from jaxsl.core.model import Model
from jaxsl.core.pytree import static
from jaxsl.core.status import Status, is_usable
from jaxsl.core.tabular import Tabular
from jaxsl.reports.table import Table, sampled
from jaxsl.reports.text import counted, describe

Settings = dict[str, Any]

_MAX_ROWS = 30


class Search(Tabular):
    """The outcome of `grid_search`, on the host. It prints as a table of the candidates.

    Attributes:
        candidates: Every combination of the grid, each as a dict, the last name varying fastest.
        scores: `(candidates, splits)`, the metric on the test rows, never negated.
        status: `(candidates, splits)`, each fit's `Status` code.
        best: The chosen candidate's position.
        model: The chosen candidate.
        fit: That model fitted to all the rows, or None with `refit=False`.
        metric: The name of the score.
        rule: The name of the rule that chose.

    Examples:
        >>> import jaxsl as sl
        >>> X, y = [[-1], [1], [-1], [1]], [-1, 1, -3, 3]
        >>> splits = sl.selection.kfold(4, 2)
        >>> search = sl.selection.grid_search(
        ...     sl.LinearRegression(), X, y, splits,
        ...     grid={"l2": [0.0, 1.0, 9.0]}, metric=sl.metrics.mean_squared_error,
        ... )
        >>> search.scores.shape, search.best, float(search.model.l2)
        ((3, 2), 1, 1.0)
    """

    candidates: list[Settings]
    scores: np.ndarray
    status: np.ndarray
    best: int
    model: Model
    fit: Fit | None
    metric: str = static()
    rule: str = static()

    @property
    def mean(self) -> np.ndarray:
        """Each candidate's mean score, or NaN if any split failed or had no finite score."""
        return eligible(self.scores, self.status).mean(axis=1)

    @property
    def standard_error(self) -> np.ndarray:
        """The standard error of each `mean`, as if the splits were independent; NaN for one."""
        return standard_error(eligible(self.scores, self.status))

    def _settings(self) -> dict[str, list[Any]]:
        """Each name's values: numbers if they all are, and otherwise text."""
        columns = {name: [each[name] for each in self.candidates] for name in self.candidates[0]}
        return {name: _of_one_kind(values) for name, values in columns.items()}

    def _columns(self) -> dict[str, Any]:
        first_failure = self.status[np.arange(len(self.status)), (self.status != 0).argmax(axis=1)]
        return self._settings() | {
            "mean": self.mean,
            "standard_error": self.standard_error,
            "status": [Status(code).name for code in first_failure],
            "chosen": np.arange(len(self.scores)) == self.best,
            **{f"split_{split}": scores for split, scores in enumerate(self.scores.T)},
        }

    def _table(self) -> Table:
        columns = self._columns()
        names = [*self.candidates[0], "mean", "standard_error", "status"]

        def row(index: int) -> list[str]:
            values = (columns[name][index] for name in names)
            cells = (value if isinstance(value, str) else describe(value) for value in values)
            return [f"{index} *" if index == self.best else str(index), *cells]

        count, splits = self.scores.shape
        title = f"{self.metric} of {counted(count, 'candidate')} on {counted(splits, 'split')}"
        choice = f"* chosen by rule={self.rule!r}: {describe(self.model)}"
        # The best mean is one of the extremes, and another rule may not choose it.
        keep = [self.best, int(np.nanargmin(self.mean)), int(np.nanargmax(self.mean))]
        return Table(["", *names], sampled(count, _MAX_ROWS, row, keep), [title], [choice])


def eligible(scores: np.ndarray, status: np.ndarray) -> np.ndarray:
    return np.where(is_usable(status) & np.isfinite(scores), scores, np.nan)


def standard_error(scores: np.ndarray) -> np.ndarray:
    n_splits = scores.shape[1]
    return (
        scores.std(axis=1) / np.sqrt(n_splits - 1) if n_splits > 1 else np.full(len(scores), np.nan)
    )


def _of_one_kind(values: list[Any]) -> list[Any]:
    if all(isinstance(value, numbers.Real) for value in values):
        return np.array(values).tolist()
    return [value if isinstance(value, str) else describe(value) for value in values]
