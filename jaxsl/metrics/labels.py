"""Measures of predicted labels."""

import jax.numpy as jnp
from jax import Array

from jaxsl.inputs.scoring import Scored
from jaxsl.linalg.segments import segment_totals
from jaxsl.metrics.base import built_in
from jaxsl.runtime.precision import safe_divide

_AVERAGES = ("auto", "macro", "weighted", "micro", None)


@built_in("labels", greater_is_better=True)
def accuracy(scored: Scored) -> Array:
    """The share of rows whose label is right."""
    return scored.average(scored.y == scored.prediction)


@built_in("labels", greater_is_better=False)
def error_rate(scored: Scored) -> Array:
    """The share of rows whose label is wrong."""
    return scored.average(scored.y != scored.prediction)


@built_in("labels", greater_is_better=None)
def confusion_matrix(scored: Scored) -> Array:
    """The weight of the rows of each true class (down) and predicted class (across)."""
    size = scored.n_classes
    cells = segment_totals(scored.weight, scored.y * size + scored.prediction, size * size)
    return cells.reshape(size, size)


@built_in("labels", greater_is_better=True)
def precision(scored: Scored, average: str | None = "auto") -> Array:
    """Of the rows predicted to be in a class, the share that are; 0 if there are none.

    `average="auto"` takes the later of two classes, and is "macro" for more: the mean over the
    classes that occur. The others are "weighted", "micro", and None for one value for each class.
    """
    return _ratio(scored, average, predicted_part=1)


@built_in("labels", greater_is_better=True)
def recall(scored: Scored, average: str | None = "auto") -> Array:
    """Of the rows in a class, the share predicted to be. `average` is as for `precision`."""
    return _ratio(scored, average, predicted_part=0)


@built_in("labels", greater_is_better=True)
def f1(scored: Scored, average: str | None = "auto") -> Array:
    """The harmonic mean of a class's precision and recall. `average` is as for `precision`."""
    return _ratio(scored, average, predicted_part=0.5)


def _ratio(scored: Scored, average: str | None, predicted_part: float) -> Array:
    if average not in _AVERAGES:
        raise ValueError(f"average must be one of {_AVERAGES}, not {average!r}.")
    matrix = confusion_matrix.formula(scored)
    true = matrix.sum(axis=1)
    predicted = matrix.sum(axis=0)
    ratios = safe_divide(
        jnp.diagonal(matrix), predicted_part * predicted + (1 - predicted_part) * true
    )
    if average is None:
        return ratios
    if average == "auto" and scored.n_classes <= 2:
        return ratios[-1]
    if average == "micro":
        return jnp.trace(matrix) / matrix.sum()
    return jnp.average(
        ratios, weights=true if average == "weighted" else jnp.sign(true + predicted)
    )
