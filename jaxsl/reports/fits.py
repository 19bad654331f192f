"""A Fit as a table."""

import collections
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsl.core.labels import Labels
from jaxsl.core.model import Model, Task
from jaxsl.core.status import Info, Status
from jaxsl.features.standardize import Standardize
from jaxsl.models.lda import LDA
from jaxsl.models.linear import Linear
from jaxsl.models.on_features import innermost
from jaxsl.reports.table import GAP, Table, crossed, positions, sampled
from jaxsl.reports.terms import Layout, Names, Terms, path_name
from jaxsl.reports.text import counted, describe, listed
from jaxsl.runtime.tracing import is_traced

_MAX_ROWS = 30
_MAX_SCORES = 8
_MAX_BESIDE_FITS = 4


class FitReport(NamedTuple):
    """What is shown of a fit, or of a batch of them.

    Attributes:
        inputs: the names of X's columns.
        extras: what else the fit was given, such as "weights".
    """

    model: Model
    params: Any
    info: Info
    inputs: Names
    classes: tuple[Any, ...] | None
    extras: tuple[str, ...]
    has_seen_X: bool = True

    @property
    def batch(self) -> tuple[int, ...]:
        return self.info.status.shape

    def terms(self) -> Terms:
        from jaxsl.reports.parameters import terms_of  # It imports every model.

        return terms_of(self.model, self.params, Layout(self.batch, self.inputs, self.classes))

    def varying(self) -> dict[str, np.ndarray]:
        """The hyperparameters that are one number for each fit, and differ, with the batch flat."""
        return {
            path_name(path): np.asarray(leaf).ravel()
            for path, leaf in jax.tree.leaves_with_path(self.model)
            if np.shape(leaf) == self.batch and _shared(leaf, self.batch) is ...
        }

    def columns(self) -> dict[str, Any]:
        terms = self.terms()
        fits = positions(self.batch) | self.varying()
        scores = {terms.across: terms.scores} if terms.scores else {}
        return crossed(fits, {"term": terms.names}, scores) | {terms.quantity: terms.values.ravel()}

    def table(self) -> Table:
        terms = self.terms()
        table = self._table_of_fits(terms) if self.batch else _table_of_terms(terms)
        model = common_model(self.model, self.batch)
        above = [f"{describe(model)} on {self._data()}", self._outcome()]
        n_columns = len(terms.names) - terms.n_others
        n_columns -= not getattr(innermost(model), "fit_intercept", True)
        is_linear = isinstance(innermost(model), Linear) or innermost(model).takes_powers
        classes = self.classes if terms.quantity == "coef" and not terms.scores else None
        notes = notes_on(model, classes, self.info.rank if is_linear else None, n_columns)
        return table._replace(above=above, below=[terms.note, *notes] if terms.note else notes)

    def _table_of_fits(self, terms: Terms) -> Table:
        """A row for each fit, with its first few values."""
        settings = self.varying()
        status = np.asarray(self.info.status)
        objective = np.asarray(self.info.objective)

        def row(index: int) -> list[Any]:
            at = np.unravel_index(index, self.batch)
            return [
                ", ".join(map(str, at)),
                *(describe(values[index]) for values in settings.values()),
                Status(status[at]).name,
                describe(objective[at]),
                *_cells(terms.values[at].ravel(), _MAX_BESIDE_FITS),
            ]

        scores = [f" [{score}]" for score in terms.scores] or [""]
        first = [name + score for name in terms.names[: _MAX_BESIDE_FITS + 1] for score in scores]
        rows = sampled(status.size, _MAX_ROWS, row, keep=np.flatnonzero(status)[:3].tolist())
        headings = ["fit", *settings, "status", "objective", *_cut(first, _MAX_BESIDE_FITS)]
        return Table(headings, rows)

    def _data(self) -> str:
        parts = [counted(len(self.inputs), "column") if self.has_seen_X else "given parameters"]
        if self.classes:
            parts.append(f"{len(self.classes)} classes ({listed(map(repr, self.classes))})")
        return ", ".join([*parts, *self.extras])

    def _outcome(self) -> str:
        info = self.info
        statuses = [Status(code).name for code in np.ravel(np.asarray(info.status)).tolist()]
        if self.batch:
            counts = (f"{n:,} {name}" for name, n in collections.Counter(statuses).most_common())
            return f"a batch of shape {self.batch}: {', '.join(counts)}"
        if not int(info.n_iter) and not float(info.objective):
            return statuses[0]
        steps = counted(int(info.n_iter), "step")
        return f"{statuses[0]} after {steps}, objective {describe(info.objective)}"


def common_model(model: Model, batch: tuple[int, ...]) -> Model:
    """With `...` for each hyperparameter in which the fits of a batch differ."""
    return jax.tree.map(lambda leaf: _shared(leaf, batch), model)


def notes_on(model: Model, classes: tuple[Any, ...] | None, rank: Any, n_columns: int) -> list[str]:
    """What changes the meaning of a table of coefficients, a line each."""
    notes = []
    if classes and (model.task is Task.BINARY or isinstance(innermost(model), LDA)):
        notes.append(f"A higher score favours {classes[-1]!r} over {classes[0]!r}.")
    if any(isinstance(step, Standardize) for step in getattr(model, "transforms", ())):
        notes.append("The columns are standardised: 1 is a standard deviation, and 0 the mean.")
    if rank is not None and (least := int(np.asarray(rank).min())) < n_columns:
        notes.append(f"The rank is only {least} of {n_columns}: other coefficients fit as well.")
    return notes


def class_names(labels: Labels | None) -> tuple[Any, ...] | None:
    """The labels, or their positions if they are traced or differ between the fits of a batch."""
    if labels is None:
        return None
    if is_traced(labels):
        return tuple(range(labels.count))
    each = np.asarray(labels.values).reshape(-1, labels.count)
    return tuple(each[0].tolist() if (each == each[:1]).all() else range(labels.count))


def _table_of_terms(terms: Terms) -> Table:
    def row(index: int) -> list[str]:
        return [terms.names[index], *_cells(terms.values[index], _MAX_SCORES)]

    headings = terms.scores or (terms.quantity,)
    shown = np.arange(len(terms.names))
    zeros = []
    if len(shown) > _MAX_ROWS and (is_zero := ~terms.values.any(axis=1)).any():
        shown = shown[~is_zero]
        zeros = [[f"and {is_zero.sum():,} that are zero"]]
    rows = sampled(len(shown), _MAX_ROWS, lambda place: row(shown[place]))
    return Table(["", *_cut(list(headings), _MAX_SCORES)], [*rows, *zeros])


def _cells(values: np.ndarray, limit: int) -> list[str]:
    return _cut([f"{value:.5g}" for value in values[: limit + 1]], limit)


def _cut(cells: list[Any], limit: int) -> list[Any]:
    return cells if len(cells) <= limit else [*cells[:limit], GAP]


def _shared(leaf: Any, batch: tuple[int, ...]) -> Any:
    """What every fit of the batch has here, or `...` if they differ."""
    each = np.asarray(leaf).reshape(math.prod(batch), *np.shape(leaf)[len(batch) :])
    return each[0] if len(each) == 1 or (len(each) and (each == each[:1]).all()) else ...
