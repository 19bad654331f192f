"""A Fit as a table."""

import collections
import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxsl.core.labels import Labels
from jaxsl.core.status import Status
from jaxsl.core.table import GAP, Table, crossed, positions, sampled
from jaxsl.core.terms import Layout, Names, Terms, path_name, terms_of
from jaxsl.core.text import counted, describe, listed

if TYPE_CHECKING:
    from jaxsl.core.fit import Fit

_MAX_ROWS = 30
_MAX_SCORES = 8
_MAX_BESIDE_FITS = 4


def input_names(result: "Fit") -> Names:
    return result.feature_names or tuple(f"x{j}" for j in range(_n_inputs(result)))


def class_names(labels: Labels | None) -> tuple[Any, ...] | None:
    """The labels, or their positions if the fits of a batch have different ones."""
    if labels is None:
        return None
    each = np.asarray(labels.values).reshape(-1, labels.count)
    return tuple(each[0].tolist() if (each == each[:1]).all() else range(labels.count))


def learned(result: "Fit") -> Terms:
    layout = Layout(result.info.status.shape, input_names(result), class_names(result._labels))
    return terms_of(result.model, result.params, layout)


def varying(result: "Fit") -> dict[str, np.ndarray]:
    """The hyperparameters that are one number for each fit, and differ, with the batch flat."""
    batch = result.info.status.shape
    return {
        path_name(path): np.asarray(leaf).ravel()
        for path, leaf in jax.tree.leaves_with_path(result.model)
        if np.shape(leaf) == batch and _shared(leaf, batch) is ...
    }


def fit_columns(result: "Fit") -> dict[str, Any]:
    terms, fits = learned(result), positions(result.info.status.shape) | varying(result)
    scores = {terms.across: terms.scores} if terms.scores else {}
    return crossed(fits, {"term": terms.names}, scores) | {terms.quantity: terms.values.ravel()}


def fit_table(result: "Fit") -> Table:
    terms, batch = learned(result), result.info.status.shape
    table = _table_of_fits(result, terms) if batch else _table_of_terms(terms)
    model = jax.tree.map(lambda leaf: _shared(leaf, batch), result.model)
    above = [f"{describe(model)} on {_data(result)}", _outcome(result)]
    return table._replace(above=above, below=[terms.note] * bool(terms.note))


def _table_of_terms(terms: Terms) -> Table:
    def row(index: int) -> list[str]:
        return [terms.names[index], *_cells(terms.values[index], _MAX_SCORES)]

    headings = terms.scores or (terms.quantity,)
    return Table(
        ["", *headings[:_MAX_SCORES], *[GAP] * (len(headings) > _MAX_SCORES)],
        sampled(len(terms.names), _MAX_ROWS, row),
    )


def _table_of_fits(result: "Fit", terms: Terms) -> Table:
    """A row for each fit, with its first few values."""
    batch, settings = result.info.status.shape, varying(result)
    status, objective = np.asarray(result.info.status), np.asarray(result.info.objective)

    def row(index: int) -> list[Any]:
        at = np.unravel_index(index, batch)
        return [
            ", ".join(map(str, at)),
            *(describe(values[index]) for values in settings.values()),
            Status(status[at]).name,
            describe(objective[at]),
            *_cells(terms.values[at].ravel(), _MAX_BESIDE_FITS),
        ]

    scores = [f" [{score}]" for score in terms.scores] or [""]
    first = [name + score for name in terms.names[: _MAX_BESIDE_FITS + 1] for score in scores]
    first = first[:_MAX_BESIDE_FITS] + [GAP] * (len(first) > _MAX_BESIDE_FITS)
    rows = sampled(status.size, _MAX_ROWS, row, keep=np.flatnonzero(status)[:3].tolist())
    return Table(["fit", *settings, "status", "objective", *first], rows)


def _cells(values: np.ndarray, limit: int) -> list[str]:
    return [f"{value:.5g}" for value in values[:limit]] + [GAP] * (len(values) > limit)


def _shared(leaf: Any, batch: tuple[int, ...]) -> Any:
    """What every fit of the batch has here, or `...` if they differ."""
    each = np.asarray(leaf).reshape(math.prod(batch), *np.shape(leaf)[len(batch) :])
    return each[0] if len(each) == 1 or (len(each) and (each == each[:1]).all()) else ...


def _n_inputs(result: "Fit") -> int:
    return math.prod(result._origin.shape[result.info.status.ndim :])


def _data(result: "Fit") -> str:
    parts = [counted(_n_inputs(result), "column")]
    if classes := class_names(result._labels):
        parts.append(f"{len(classes)} classes ({listed(map(repr, classes))})")
    parts += ["weights"] * result._used_weights + ["an offset"] * result._used_offset
    return ", ".join(parts)


def _outcome(result: "Fit") -> str:
    info = result.info
    statuses = [Status(code).name for code in np.ravel(np.asarray(info.status)).tolist()]
    if info.status.shape:
        counts = (f"{n:,} {name}" for name, n in collections.Counter(statuses).most_common())
        return f"a batch of shape {info.status.shape}: {', '.join(counts)}"
    if not int(info.n_iter) and not float(info.objective):
        return statuses[0]
    steps = counted(int(info.n_iter), "step")
    return f"{statuses[0]} after {steps}, objective {describe(info.objective)}"
