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
        scores: `(candidates, splits)`, the metric on the test rows, never negated. With
            `per_output`, it has a last axis for the outputs, as `mean` and `standard_error` have.
        status: `(candidates, splits)`, each fit's `Status` code.
        best: The chosen candidate's position, or with `per_output` one for each output.
        model: The chosen candidate.
        fit: That model fitted to all the rows, or None with `refit=False`.
        metric: The name of the score.
        rule: The name of the rule that chose.
        others: The scores of any further metrics, by name.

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
    best: Any
    model: Model
    fit: Fit | None
    metric: str = static()
    rule: str = static()
    others: dict[str, np.ndarray] | None = None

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
        scores = _over_outputs(self.scores)
        counts = np.bincount(np.ravel(self.best), minlength=len(scores))
        others = {n: eligible(s, self.status) for n, s in (self.others or {}).items()}
        return self._settings() | {
            "mean": eligible(scores, self.status).mean(axis=1),
            "standard_error": standard_error(eligible(scores, self.status)),
            **{
                name: values.reshape(len(values), -1).mean(axis=1)
                for name, values in others.items()
            },
            "status": [Status(code).name for code in first_failure],
            "chosen": counts if np.ndim(self.best) else counts > 0,
            **{f"split_{split}": own for split, own in enumerate(scores.T)},
        }

    def _table(self) -> Table:
        columns = self._columns()
        names = [*self.candidates[0], "mean", "standard_error", *(self.others or ()), "status"]
        names += ["chosen"] * np.ndim(self.best)

        def row(index: int) -> list[str]:
            values = (columns[name][index] for name in names)
            cells = (value if isinstance(value, str) else describe(value) for value in values)
            return [f"{index} *" if columns["chosen"][index] else str(index), *cells]

        count, splits = self.status.shape
        title = f"{self.metric} of {counted(count, 'candidate')} on {counted(splits, 'split')}"
        choice = f"* chosen by rule={self.rule!r}: {describe(self.model)}"
        # The best mean is one of the extremes, and another rule may not choose it.
        means = columns["mean"]
        keep = [
            int(at) for at in (columns["chosen"].argmax(), np.nanargmin(means), np.nanargmax(means))
        ]
        return Table(["", *names], sampled(count, _MAX_ROWS, row, keep), [title], [choice])


def eligible(scores: np.ndarray, status: np.ndarray) -> np.ndarray:
    is_sound = np.expand_dims(is_usable(status), tuple(range(2, scores.ndim)))
    return np.where(is_sound & np.isfinite(scores), scores, np.nan)


def _over_outputs(scores: np.ndarray) -> np.ndarray:
    """The mean of those that have a score."""
    return scores if scores.ndim == 2 else np.ma.masked_invalid(scores).mean(axis=2).filled(np.nan)


def standard_error(scores: np.ndarray) -> np.ndarray:
    n_splits = scores.shape[1]
    return scores.std(axis=1) / np.sqrt(n_splits - 1) if n_splits > 1 else scores[:, 0] * np.nan


def _of_one_kind(values: list[Any]) -> list[Any]:
    if all(isinstance(value, numbers.Real) for value in values):
        return np.array(values).tolist()
    return [value if isinstance(value, str) else describe(value) for value in values]
