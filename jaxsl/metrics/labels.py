"""Measures of predicted labels."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsl.inputs.scoring import Scored
from jaxsl.linalg.segments import segment_totals
from jaxsl.metrics.base import built_in
from jaxsl.runtime.precision import safe_divide

_AVERAGES = ("auto", "macro", "weighted", "micro", None)


@built_in("labels", greater_is_better=True)
def accuracy(scored: Scored) -> Array:
    """The weighted share of rows whose label is right, or whose many labels all are.

    Args:
        y: The true labels, `(n,)`. With many labels a row, an `(n, K)` table of 0 and 1.
        prediction: The predicted labels, in the shape of `y`.
        sample_weight: `(n,)` weights, which count as repeats of a row. None is all ones.
        classes: All the labels. It is not needed, even where they are traced.

    Returns:
        A scalar from 0 to 1.

    Examples:
        >>> import jaxsl as sl
        >>> y, guess = ["cat", "cat", "dog", "dog"], ["cat", "dog", "dog", "dog"]
        >>> float(sl.metrics.accuracy(y, guess))
        0.75
        >>> float(sl.metrics.accuracy(y, guess, sample_weight=[1, 4, 1, 2]))
        0.5
    """
    return scored.average(_hits(scored))


@built_in("labels", greater_is_better=False)
def error_rate(scored: Scored) -> Array:
    """The weighted share of rows whose label is wrong, which is `1 - accuracy`.

    Args:
        y: The true labels, `(n,)`. With many labels a row, an `(n, K)` table of 0 and 1.
        prediction: The predicted labels, in the shape of `y`.
        sample_weight: `(n,)` weights, which count as repeats of a row. None is all ones.
        classes: All the labels. It is not needed, even where they are traced.

    Returns:
        A scalar from 0 to 1. Lower is better.

    Examples:
        >>> import jaxsl as sl
        >>> float(sl.metrics.error_rate([0, 0, 1, 1], [0, 1, 1, 1]))
        0.25
    """
    return scored.average(1 - _hits(scored))


@built_in("labels", greater_is_better=True)
def balanced_accuracy(scored: Scored) -> Array:
    """The mean of the recalls of the classes in y, so that a rare one counts as much as any.

    Args:
        y: The true labels, `(n,)`. With many labels a row, an `(n, K)` table of 0 and 1.
        prediction: The predicted labels, in the shape of `y`.
        sample_weight: `(n,)` weights, which count as repeats of a row. None is all ones.
        classes: All the labels. By default they are those in `y` and `prediction`, so pass it if
            those are traced or hold only one label.

    Returns:
        A scalar from 0 to 1. Always guessing one of K classes gives `1 / K`.

    Examples:
        >>> import jaxsl as sl
        >>> float(sl.metrics.balanced_accuracy([0, 0, 0, 1], [0, 0, 0, 0]))
        0.5
    """
    hits, true, _ = _totals(scored)
    return jnp.mean(safe_divide(hits, true), where=true > 0)


@built_in("labels", greater_is_better=None)
def confusion_matrix(scored: Scored) -> Array:
    """The weight of the rows of each true class (down) and predicted class (across).

    It cannot rank models, so `selection.grid_search` refuses it.

    Args:
        y: The true labels, `(n,)`.
        prediction: The predicted labels, `(n,)`.
        sample_weight: `(n,)` weights, which count as repeats of a row. None is all ones.
        classes: All the labels. By default they are those in `y` and `prediction`, so pass it if
            those are traced or hold only one label.

    Returns:
        A `(K, K)` array of floats, with the classes in sorted order.

    Examples:
        >>> import jaxsl as sl
        >>> y, guess = ["cat", "cat", "dog", "dog"], ["cat", "dog", "dog", "dog"]
        >>> print(sl.metrics.confusion_matrix(y, guess))
        [[1. 1.]
         [0. 2.]]
    """
    size = scored.n_classes
    if scored.has_many_labels:
        raise ValueError("Rows with many labels have no one confusion matrix; pass one column.")
    if scored.y.ndim == 2:
        return segment_totals(scored.weight[:, None] * scored.y, scored.prediction, size).T
    cells = segment_totals(scored.weight, scored.y * size + scored.prediction, size * size)
    return cells.reshape(size, size)


@built_in("labels", greater_is_better=True)
def precision(scored: Scored, average: str | None = "auto", positive: Any = None) -> Array:
    r"""Of the rows predicted to be in a class, the share that are; 0 if there are none.

    From the weights of the true and false positives:

    $$
    \frac{TP}{TP + FP}
    $$

    Args:
        y: The true labels, `(n,)`. With many labels a row, an `(n, K)` table of 0 and 1.
        prediction: The predicted labels, in the shape of `y`.
        sample_weight: `(n,)` weights, which count as repeats of a row. None is all ones.
        classes: All the labels. By default they are those in `y` and `prediction`, so pass it if
            those are traced or hold only one label.
        average: How the classes are combined. `"auto"` takes the later of two classes, and is
            `"macro"` for more, or with many labels a row. `"macro"` is the mean over the classes
            that occur, `"weighted"` weighs each by its true rows, `"micro"` pools the counts, and
            None keeps the classes apart.
        positive: The one class to measure, against all the others, in place of any average.

    Returns:
        A scalar from 0 to 1, or `(K,)` with `average=None`.

    Examples:
        >>> import jaxsl as sl
        >>> y, guess = [0, 0, 0, 1], [0, 0, 1, 1]
        >>> float(sl.metrics.precision(y, guess))
        0.5
        >>> sl.metrics.precision(y, guess, average=None).tolist()
        [1.0, 0.5]
    """
    return _ratio(scored, average, positive, predicted_part=1)


@built_in("labels", greater_is_better=True)
def recall(scored: Scored, average: str | None = "auto", positive: Any = None) -> Array:
    r"""Of the rows in a class, the share predicted to be; 0 if there are none.

    From the weights of the true positives and false negatives:

    $$
    \frac{TP}{TP + FN}
    $$

    Args:
        y: The true labels, `(n,)`. With many labels a row, an `(n, K)` table of 0 and 1.
        prediction: The predicted labels, in the shape of `y`.
        sample_weight: `(n,)` weights, which count as repeats of a row. None is all ones.
        classes: All the labels. By default they are those in `y` and `prediction`, so pass it if
            those are traced or hold only one label.
        average: How the classes are combined. `"auto"` takes the later of two classes, and is
            `"macro"` for more, or with many labels a row. `"macro"` is the mean over the classes
            that occur, `"weighted"` weighs each by its true rows, `"micro"` pools the counts, and
            None keeps the classes apart.
        positive: The one class to measure, against all the others, in place of any average.

    Returns:
        A scalar from 0 to 1, or `(K,)` with `average=None`.

    Examples:
        >>> import jaxsl as sl
        >>> float(sl.metrics.recall([0, 0, 1, 1], [0, 0, 0, 1]))
        0.5
    """
    return _ratio(scored, average, positive, predicted_part=0)


@built_in("labels", greater_is_better=True)
def f1(scored: Scored, average: str | None = "auto", positive: Any = None) -> Array:
    r"""The harmonic mean of a class's precision and recall.

    From the weights of the true positives, false positives and false negatives:

    $$
    F_1 = \frac{2 TP}{2 TP + FP + FN}
    $$

    Args:
        y: The true labels, `(n,)`. With many labels a row, an `(n, K)` table of 0 and 1.
        prediction: The predicted labels, in the shape of `y`.
        sample_weight: `(n,)` weights, which count as repeats of a row. None is all ones.
        classes: All the labels. By default they are those in `y` and `prediction`, so pass it if
            those are traced or hold only one label.
        average: How the classes are combined. `"auto"` takes the later of two classes, and is
            `"macro"` for more, or with many labels a row. `"macro"` is the mean over the classes
            that occur, `"weighted"` weighs each by its true rows, `"micro"` pools the counts, and
            None keeps the classes apart.
        positive: The one class to measure, against all the others, in place of any average.

    Returns:
        A scalar from 0 to 1, or `(K,)` with `average=None`.

    Examples:
        The precision is 1/2 and the recall is 1.

        >>> import jaxsl as sl
        >>> print(f"{sl.metrics.f1([0, 0, 0, 1], [0, 0, 1, 1]):.3f}")
        0.667
    """
    return _ratio(scored, average, positive, predicted_part=0.5)


def _ratio(
    scored: Scored, average: str | None, positive: int | None, predicted_part: float
) -> Array:
    if average not in _AVERAGES:
        raise ValueError(f"average must be one of {_AVERAGES}, not {average!r}.")
    hits, true, predicted = _totals(scored)
    wholes = predicted_part * predicted + (1 - predicted_part) * true
    ratios = safe_divide(hits, wholes)
    if positive is not None:
        if average != "auto" or positive not in range(scored.n_classes):
            raise ValueError("positive must name one class or column, and takes no average=.")
        return ratios[positive]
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
