"""Matching whatever has pandas labels by those labels, and never by position."""

import copy
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxsl.core.pytree import Pytree, fields_of
from jaxsl.inputs.levels import listed

T = TypeVar("T")


def is_pandas(value: Any) -> bool:
    # Whoever holds one of its objects has imported it.
    pandas = sys.modules.get("pandas")
    return bool(pandas) and isinstance(value, pandas.Series | pandas.DataFrame)  # type: ignore[union-attr]


def labels_of(value: Any) -> list[Any] | None:
    """Those of a series' entries or a frame's columns, unless they only count from zero."""
    if not is_pandas(value):
        return None
    labels = value.keys().tolist()
    return None if labels == list(range(len(labels))) else labels


def aligned(name: str, value: Any, wanted: Sequence[Any] | None, *, fill: Any = None) -> Any:
    """With an entry or a column for each of `wanted`. A factor's name stands for all its levels."""
    if (labels := labels_of(value)) is None:
        return value
    if wanted is None:
        raise ValueError(
            f"{name} is labelled {listed(labels)}, but what it applies to has no names here. Pass "
            f"{name}.to_numpy() to match it by position."
        )
    places = {str(label): place for place, label in enumerate(labels)}
    chosen = [
        places.get(str(each), places.get(str(each).rpartition("[")[0], -1)) for each in wanted
    ]
    if len(places) < len(labels):
        raise ValueError(f"{name} has a label twice: {listed(labels)}.")
    if unused := [label for place, label in enumerate(labels) if place not in set(chosen)]:
        raise ValueError(f"{name} is labelled {listed(unused)}, not among {listed(wanted)}.")
    if fill is None and -1 in chosen:
        raise ValueError(f"{name} has no entry for {wanted[chosen.index(-1)]!r}.")
    array = np.asarray(value)
    if array.ndim == 2 and set(map(str, value.index)) == set(places) and fill is None:
        array = np.asarray(value.rename(index=str).loc[list(places)])[chosen]  # As a covariance is.
    return np.insert(array, array.shape[-1], fill or 0, axis=-1)[..., chosen]


def with_labels_matched(node: T, features: Any, classes: Callable[[], Any]) -> T:
    """A model whose labelled hyperparameters are in the order of the features or classes."""
    if type(node) is tuple:
        return tuple(with_labels_matched(part, features, classes) for part in node)  # type: ignore[return-value, attr-defined]
    if not isinstance(node, Pytree):
        return node
    changed = copy.copy(node)
    for field in fields_of(node):
        value = getattr(node, field.name)
        if field.name == "transforms":
            steps = []
            for step in value:
                steps.append(with_labels_matched(step, features, classes))
                features = features and step.names(features)
            value = tuple(steps)
        elif "domain" in field.metadata and is_pandas(value):
            value = aligned(field.name, value, classes() if field.name == "priors" else features)
        elif not field.metadata.get("static"):
            value = with_labels_matched(value, features, classes)
        vars(changed)[field.name] = value
    return changed


def with_rows_matched(columns: dict[str, Any]) -> dict[str, Any]:
    """Each series in the order of the first."""
    series = {name: value for name, value in columns.items() if is_pandas(value)}
    first, index = next(((name, value.index) for name, value in series.items()), (None, None))
    for name, value in series.items():
        if not value.index.equals(index):
            is_shuffled = len(value) == len(index) and value.index.isin(index).all()  # type: ignore[arg-type]
            if not (is_shuffled and value.index.is_unique):
                raise ValueError(
                    f"X's columns {first!r} and {name!r} are series with different row labels. "
                    "Pass arrays to pair their rows by position."
                )
            series[name] = value.loc[index]
    return columns | series
