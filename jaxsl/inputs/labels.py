"""Turning labels into positions in their classes."""

import decimal
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.labels import Labels
from jaxsl.core.model import Task
from jaxsl.inputs.arrays import AnyArray
from jaxsl.inputs.vectors import Declared, read_groups, read_labels
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.precision import where
from jaxsl.runtime.shards import row_at
from jaxsl.runtime.tracing import is_traced
from jaxsl.runtime.warning import warn_caller

# Fractional labels, nearly all different and more than this many, are a regression's y.
_MAX_FRACTIONAL_CLASSES = 20
_FOR_SHARES = "If they are probabilities, fit Linear(losses.Binomial())."


def encode_labels(
    y: AnyArray,
    classes: Any,
    task: Task,
    weight: AnyArray | None,
    *,
    strict: bool = True,
    declared: Declared | None = None,
) -> tuple[AnyArray, Labels]:
    """Give each row's position, or -1 for a bad label that is deleted, traced or not `strict`.

    The classes stand in the order of `classes`, else in the `declared` one, else sorted.
    """
    if y.ndim != 1:
        raise ValueError(f"y must hold one label for each row, but its shape is {y.shape}.")
    labels = None if classes is None else given_classes(classes)
    if is_traced((y, labels)):
        labels = labels or _traced_classes(y, task, weight)
        index: AnyArray = _traced_positions(y, labels)
    else:
        index, labels = _encode_on_host(np.asarray(y), labels, weight, strict, declared)
    if task is Task.BINARY and labels.count > 2:
        raise ValueError(
            f"This model separates two classes, but there are {labels.count}: "
            f"{_preview(labels)}. Use SoftmaxRegression for more."
            + (f" {_FOR_SHARES}" if _look_like_shares(labels) else "")
        )
    return index, labels


def warn_of_shares(labels: Labels) -> None:
    if labels.count == 2 and _look_like_shares(labels):
        warn_caller(
            f"y holds {_preview(labels)}, which are taken as the names of two classes. "
            f"{_FOR_SHARES} If they are names, list them in classes=."
        )


def _look_like_shares(labels: Labels) -> bool:
    if is_traced(labels) or labels.values.dtype.kind != "f":
        return False
    values = np.asarray(labels.values)
    return bool(values.min() >= 0 and values.max() <= 1 and (values % 1).any())


def in_order(classes: np.ndarray, declared: Declared | None) -> np.ndarray:
    """Sorted classes, put in a categorical's order. Any that it lacks come last."""
    if declared is None:
        return classes
    name = str if classes.dtype.kind in "US" else float
    ranks = {name(value): rank for rank, value in enumerate(declared.values)}
    places = [ranks.get(name(label), len(ranks)) for label in classes.tolist()]
    return classes[np.argsort(places, kind="stable")]


def require_order(labels: Labels, declared: Declared | None) -> None:
    """For an ordinal y whose classes were not given. The alphabet is no order of theirs."""
    is_text = not is_traced(labels) and labels.values.dtype.kind in "US"
    if (
        is_text
        and not (declared and declared.is_ordered)
        and labels.others == tuple(sorted(labels.others))
    ):
        raise ValueError(
            f"y's classes {_preview(labels)} are text with no order. List them from lowest to "
            "highest in classes=, or make y an ordered categorical."
        )


def require_two_classes(index: np.ndarray, labels: Labels, live: np.ndarray | None) -> None:
    present = index if live is None else index[live]
    present = present[present >= 0] if present.min(initial=0) < 0 else present
    if len(present) and present.min() == present.max():
        where = "" if live is None else " on the rows of positive sample_weight"
        only = np.asarray(labels.values).tolist()[present[0]]
        raise ValueError(f"y has only one class{where}, {only!r}; a classifier needs two or more.")


def group_numbers(name: str, groups: Any) -> np.ndarray:
    """Number the distinct values of a concrete vector of labels, or of dates."""
    array = np.asarray(read_groups(name, groups))
    if array.ndim != 1:
        raise ValueError(f"{name} must hold one label for each row, not shape {array.shape}.")
    labels, missing = plain_labels(name, array)
    if missing.any():
        raise ValueError(f"{name} is missing in row {missing.argmax()}.")
    if (
        labels.dtype.kind in "iu"
        and len(labels)
        and 0 <= labels.min() <= labels.max() < 4 * len(labels)
    ):
        # Counting takes a tenth of the time that sorting does.
        return (np.cumsum(np.bincount(labels.astype(int)) > 0, dtype=np.int32) - 1)[labels]
    return np.unique(labels, return_inverse=True)[1].astype(np.int32)


def given_classes(classes: Any) -> Labels:
    array = read_labels("classes", classes)
    if array.ndim != 1 or len(array) < 2:
        raise ValueError(f"classes must list two or more labels, but its shape is {array.shape}.")
    if is_traced(array):
        return Labels(jnp.asarray(array))
    listed, missing = plain_labels("classes", np.asarray(array))
    if missing.any() or len(np.unique(listed)) < len(listed):
        raise ValueError(
            f"classes must be distinct and not missing, but they are {array.tolist()}."
        )
    return Labels.from_host(listed)


def _encode_on_host(
    y: np.ndarray, labels: Labels | None, weight: AnyArray | None, strict: bool, declared: Any
) -> tuple[np.ndarray, Labels]:
    y, missing = plain_labels("y", y)
    # With traced weights, any row may turn out to be deleted.
    live = np.ones(len(y), bool) if weight is None or is_traced(weight) else np.asarray(weight) > 0
    required = live & (strict and not is_traced(weight))
    if (bad := missing & required).any():
        raise ValueError(f"y is missing, NaN or infinite in row {bad.argmax()}; drop that row.")
    if labels is None:
        labels = Labels.from_host(in_order(_found_classes(y[live & ~missing]), declared))
    classes = np.asarray(labels.values)
    if (classes.dtype.kind in "biuf") != (y.dtype.kind in "biuf"):
        raise ValueError(f"y has dtype {y.dtype}, unlike classes={_preview(labels)}.")
    if y.dtype.kind == classes.dtype.kind == "f":
        classes = classes.astype(y.dtype)
    if len(classes) == 2:
        is_later = y == classes[1]
        index = is_later.astype(np.int32)
        unknown = missing | ~(is_later | (y == classes[0]))
    else:
        order = np.argsort(classes).astype(np.int32)
        index = order[np.searchsorted(classes[order], y).clip(max=len(classes) - 1)]
        unknown = missing | (classes[index] != y)
    if (bad := unknown & required).any():
        row = bad.argmax()
        raise ValueError(
            f"y is {y[row].item()!r} in row {row}, not one of classes={_preview(labels)}."
        )
    index[unknown] = -1
    return index, labels


def _found_classes(y: np.ndarray) -> np.ndarray:
    classes = _distinct(y)
    if not len(classes):
        raise ValueError("y has no labels: every row is missing.")
    is_many = len(classes) > max(_MAX_FRACTIONAL_CLASSES, len(y) / 2)
    if is_many and y.dtype.kind == "f" and (classes % 1).any():
        raise ValueError(
            f"y looks continuous, with {len(classes)} different values in {len(y)} rows. Use a "
            "regression, such as Linear(losses.Binomial()) for probabilities, or pass classes= if "
            "they are labels."
        )
    return classes


def _distinct(y: np.ndarray) -> np.ndarray:
    """`np.unique`, without the sort where there are only two numbers."""
    if y.dtype.kind in "biuf" and len(y):
        ends = np.unique([y.min(), y.max()])
        if ((y == ends[0]) | (y == ends[-1])).all():
            return ends
    return np.unique(y)


def plain_labels(name: str, array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Labels in a dtype that NumPy can sort, and which of them are missing."""
    if array.dtype.kind in "OT":
        cells = array.tolist()
        missing = np.array([_is_missing(cell) for cell in cells])
        present = [cell for cell, gone in zip(cells, missing, strict=True) if not gone] or [0]
        is_text = [isinstance(cell, str) for cell in present]
        if any(is_text) != all(is_text):
            odd = present[is_text.index(not is_text[0])]
            raise TypeError(f"{name} mixes text and numbers, such as {present[0]!r} and {odd!r}.")
        if any(isinstance(cell, decimal.Decimal) for cell in present):
            cells = [0 if gone else float(cell) for cell, gone in zip(cells, missing, strict=True)]
            present = [float(present[0])]
        array = np.array([present[0] if m else c for c, m in zip(cells, missing, strict=True)])
    else:
        missing = np.zeros(len(array), bool)
    if array.dtype.kind not in "biufUS":
        raise TypeError(f"{name} must hold numbers, booleans or text, not dtype {array.dtype}.")
    return array, missing | ~np.isfinite(array) if array.dtype.kind == "f" else missing


def _is_missing(cell: Any) -> bool:
    # NaN is unequal to itself, and pandas' NA compares as itself.
    same = cell == cell
    return cell is None or not isinstance(same, bool | np.bool_) or not same


def _traced_classes(y: AnyArray, task: Task, weight: AnyArray | None) -> Labels:
    if task is not Task.BINARY:
        raise ValueError(
            "y is traced, so the number of classes cannot be read from it; pass classes=, such as "
            "jnp.arange(K)."
        )
    return Labels(_extreme_labels(y, weight))


@compiled
def _extreme_labels(y: Array, weight: Array | None) -> Array:
    if weight is not None:
        y = where(weight > 0, y, row_at(y, jnp.argmax(weight)))
    return jax.lax.stop_gradient(jnp.stack([y.min(), y.max()]))


def _traced_positions(y: AnyArray, labels: Labels) -> Array:
    if not all(array.dtype.kind in "biuf" for array in (y, labels.values)):
        raise TypeError(
            "Where y or classes is traced, both must be numbers; encode the text first."
        )
    return _positions(y, labels.values)


@compiled
def _positions(y: Array, classes: Array) -> Array:
    with jax.numpy_dtype_promotion("standard"):
        matches = (y[:, None] == classes[None]).astype(jnp.int32)
    position = matches @ np.arange(len(classes), dtype=np.int32)
    is_known = matches.sum(axis=1) == 1
    if jnp.issubdtype(y.dtype, jnp.floating):
        is_known &= jnp.isfinite(y)
    return where(is_known, position, -1).astype(jnp.int32)


def _preview(labels: Labels) -> str:
    if is_traced(labels):
        return "a traced array"
    shown = [repr(label) for label in np.asarray(labels.values)[:5].tolist()]
    if labels.count > len(shown):
        shown.append("...")
    return f"[{', '.join(shown)}]"
