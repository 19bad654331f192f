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
    """The outcome of `grid_search`, on the host.

    Attributes:
        candidates: every combination of the grid, the last name varying fastest.
        scores, status: (candidates, splits).
        best: the chosen candidate's position.
        model: the chosen candidate.
        fit: that model fitted to all the rows; None with `refit=False`.
        metric, rule: the names of the score, and of the rule that chose.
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
        return Table(["", *names], sampled(count, _MAX_ROWS, row, [self.best]), [title], [choice])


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
