"""A classifier's y that has a column for each class: probabilities, or many labels a row."""

from typing import Any

import numpy as np

from jaxsl.core.labels import Labels
from jaxsl.core.pytree import Domain
from jaxsl.inputs.arrays import AnyArray, rounded
from jaxsl.inputs.labels import given_classes
from jaxsl.inputs.vectors import columns_in, read_numbers
from jaxsl.runtime.tracing import is_traced

_SHOWN = 6


def is_label_table(labels: AnyArray) -> bool:
    return labels.ndim == 2 and labels.shape[1] > 1


def read_label_table(
    y: Any, classes: Any, support: Domain, required: np.ndarray, dtype: np.dtype
) -> tuple[AnyArray, Labels]:
    """The columns keep their order. They are named by `classes`, a frame's header, or from 0."""
    table = rounded(read_numbers("y", y), dtype)
    if len(table) != len(required):
        raise ValueError(f"X has {len(required)} rows, but y has {len(table)}.")
    names = [column.series.name for column in columns_in("y", y)] or np.arange(table.shape[1])
    labels = given_classes(names if classes is None else classes)
    if labels.count != table.shape[1]:
        raise ValueError(f"y has {table.shape[1]} columns, but there are {labels.count} classes.")
    if classes is not None and isinstance(names, list) and not is_traced(labels):
        _require_order(names, np.asarray(labels.values).tolist())
    if is_traced(table):
        return table, labels
    with np.errstate(invalid="ignore"):
        bad = ~np.asarray(support.contains(table)).all(axis=1) & required
    if bad.any():
        row = np.array2string(np.asarray(table[bad.argmax()]), precision=4, threshold=_SHOWN)
        raise ValueError(
            f"y has a column for each class, so each row must hold {support.description}, but "
            f"row {bad.argmax()} is {row}."
        )
    return table, labels


def _require_order(names: list[Any], classes: list[Any]) -> None:
    if names != classes and set(names) == set(classes):
        raise ValueError(f"y's columns are {names}, but the classes are in the order {classes}.")
