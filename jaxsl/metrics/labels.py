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
    """The share of rows whose label is right, or whose many labels all are."""
    return scored.average(_hits(scored))


@built_in("labels", greater_is_better=False)
def error_rate(scored: Scored) -> Array:
    """The share of rows whose label is wrong."""
    return scored.average(1 - _hits(scored))


@built_in("labels", greater_is_better=True)
def balanced_accuracy(scored: Scored) -> Array:
    """The mean of the recalls of the classes in y, so that a rare one counts as much as any.

    Args:
        y: the true labels.
        prediction: the predicted ones.

    Returns:
        A number from 0 to 1. Always guessing one of K classes gives `1 / K`.

    >>> float(balanced_accuracy([0, 0, 0, 1], [0, 0, 0, 0]))
    0.5
    """
    hits, true, _ = _totals(scored)
    return jnp.mean(safe_divide(hits, true), where=true > 0)


@built_in("labels", greater_is_better=None)
def confusion_matrix(scored: Scored) -> Array:
    """The weight of the rows of each true class (down) and predicted class (across)."""
    size = scored.n_classes
    if scored.has_many_labels:
        raise ValueError("Rows with many labels have no one confusion matrix; pass one column.")
    if scored.y.ndim == 2:
        return segment_totals(scored.weight[:, None] * scored.y, scored.prediction, size).T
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
    hits, true, predicted = _totals(scored)
    wholes = predicted_part * predicted + (1 - predicted_part) * true
    ratios = safe_divide(hits, wholes)
    if average is None:
        return ratios
    if average == "auto" and scored.n_classes <= 2 and not scored.has_many_labels:
        return ratios[-1]
    if average == "micro":
        return safe_divide(hits.sum(), wholes.sum())
    weights = true if average == "weighted" else jnp.sign(true + predicted)
    return safe_divide(ratios @ weights, weights.sum())


def _hits(scored: Scored) -> Array:
    """How right each row is. Where y holds probabilities, that is the predicted class's."""
    if scored.has_many_labels:
        return (scored.y == scored.prediction).all(axis=1).astype(scored.weight.dtype)
    if scored.y.ndim == 2:
        return jnp.take_along_axis(scored.y, scored.prediction[:, None], axis=1)[:, 0]
    return (scored.y == scored.prediction).astype(scored.weight.dtype)


def _totals(scored: Scored) -> tuple[Array, Array, Array]:
    """For each class, the weight of the rows rightly put in it, truly in it, and put in it."""
    if scored.has_many_labels:
        guess = scored.by_class(scored.prediction)
        return scored.average(scored.y * guess), scored.average(scored.y), scored.average(guess)
    matrix = confusion_matrix.formula(scored)
    return jnp.diagonal(matrix), matrix.sum(axis=1), matrix.sum(axis=0)
