"""Measures of probabilities and scores: (n, K), or (n,) for the later of two classes."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.inputs.scoring import Scored
from jaxsl.linalg.doubled import Doubled
from jaxsl.metrics.base import built_in
from jaxsl.runtime.batching import select
from jaxsl.runtime.precision import safe_divide


@built_in("probabilities", greater_is_better=False)
def log_loss(scored: Scored) -> Array:
    r"""The mean of `-log(probability of the true class)`.

    $$
    -\frac{\sum_i w_i \sum_k y_{ik} \log p_{ik}}{\sum_i w_i}
    $$

    Here y is one at a row's true class. Where y holds probabilities, this is the cross-entropy.

    Args:
        y: The true labels, `(n,)`, or an `(n, K)` table of probabilities.
        prediction: Probabilities, `(n, K)`, or `(n,)` for the later of two classes.
        sample_weight: `(n,)` weights, which count as repeats of a row. None is all ones.
        classes: All the labels, one for each column of `prediction` in sorted order. Pass it if y
            lacks a class, or is traced and has more than two.

    Returns:
        A scalar. Lower is better. Nothing is clipped, so it can be infinite.

    Examples:
        >>> import jaxsl as sl
        >>> print(f"{sl.metrics.log_loss([0, 1], [0.5, 0.5]):.3f}")  # log(2)
        0.693
        >>> print(f"{sl.metrics.log_loss([0, 1], [0.1, 0.9]):.3f}")
        0.105
    """
    chances = scored.prediction
    if scored.y.ndim == 2:
        return scored.average(_cross_entropy(scored))
    if scored.linked is not None:
        return scored.average(-_of_true_class(scored, scored.linked))
    if chances.ndim == 2:
        return scored.average(-jnp.log(_of_true_class(scored, chances)))
    # Each side gets a harmless number where it is not used, or its derivative would be NaN.
    is_later = scored.y == 1
    logs = jnp.log(jnp.where(is_later, chances, 1)) + jnp.log1p(jnp.where(is_later, 0, -chances))
    return scored.average(-logs)


@built_in("probabilities", greater_is_better=False)
def brier_score(scored: Scored) -> Array:
    r"""The mean squared error of the probabilities.

    $$
    \frac{\sum_i w_i \sum_k (p_{ik} - y_{ik})^2}{\sum_i w_i}
    $$

    Here y is one at a row's true class. Of two classes, only the later is in the sum.

    Args:
        y: The true labels, `(n,)`, or an `(n, K)` table of probabilities.
        prediction: Probabilities, `(n, K)`, or `(n,)` for the later of two classes.
        sample_weight: `(n,)` weights, which count as repeats of a row. None is all ones.
        classes: All the labels, one for each column of `prediction` in sorted order. Pass it if y
            lacks a class, or is traced and has more than two.

    Returns:
        A scalar from 0 to 1 for two classes, and from 0 to 2 for more. Lower is better.

    Examples:
        >>> import jaxsl as sl
        >>> print(f"{sl.metrics.brier_score([0, 1], [0.2, 0.6]):.2f}")  # (0.2**2 + 0.4**2) / 2
        0.10

    References:
        Brier (1950), "Verification of forecasts expressed in terms of probability", *Monthly
        Weather Review*.
    """
    squares = (_by_class(scored) - scored.by_class(scored.y)) ** 2
    if scored.has_many_labels:
        return scored.average(squares.mean(axis=1))
    return scored.average(squares[:, 1] if scored.n_classes == 2 else squares.sum(axis=1))


@built_in("scores", greater_is_better=True)
def roc_auc(scored: Scored) -> Array:
    """The area under the ROC curve: the chance that a positive row outscores a negative one.

    A tie counts half. For K classes it is the mean of each against the rest.

    Args:
        y: The true labels, `(n,)`, or an `(n, K)` table of 0 and 1.
        prediction: Scores or probabilities, `(n, K)`, or `(n,)` for the later of two classes.
        sample_weight: `(n,)` weights, which count as repeats of a row. None is all ones.
        classes: All the labels, one for each column of `prediction` in sorted order. Pass it if y
            lacks a class, or is traced and has more than two.

    Returns:
        A scalar from 0 to 1, where guessing gives 0.5. It is NaN if a class has no rows.

    Examples:
        Three of the four pairs are in the right order.

        >>> import jaxsl as sl
        >>> float(sl.metrics.roc_auc([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8]))
        0.75

    References:
        Hanley and McNeil (1982), "The meaning and use of the area under a receiver operating
        characteristic (ROC) curve", *Radiology*.
    """
    return _over_classes(_roc_area, scored)


@built_in("scores", greater_is_better=True)
def average_precision(scored: Scored) -> Array:
    r"""The area under the precision-recall curve, as a sum of steps.

    With the precision `P` and the recall `R` at each distinct score t, from the top:

    $$
    \sum_t (R_t - R_{t-1}) P_t
    $$

    For K classes it is the mean of each against the rest.

    Args:
        y: The true labels, `(n,)`, or an `(n, K)` table of 0 and 1.
        prediction: Scores or probabilities, `(n, K)`, or `(n,)` for the later of two classes.
        sample_weight: `(n,)` weights, which count as repeats of a row. None is all ones.
        classes: All the labels, one for each column of `prediction` in sorted order. Pass it if y
            lacks a class, or is traced and has more than two.

    Returns:
        A scalar from 0 to 1. It is NaN if a class that it scores has no rows.

    Examples:
        The positive rows rank first and third, at precisions of 1 and 2/3.

        >>> import jaxsl as sl
        >>> print(f"{sl.metrics.average_precision([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8]):.3f}")
        0.833
    """
    return _over_classes(_precision_area, scored)


def _of_true_class(scored: Scored, table: Array) -> Array:
    if table.ndim == 1:
        return table
    if table.shape[1] == 2:
        return jnp.where(scored.y == 1, table[:, 1], table[:, 0])  # Unlike a gather, it fuses.
    return jnp.take_along_axis(table, scored.y[:, None], axis=1)[:, 0]


def _cross_entropy(scored: Scored) -> Array:
    """Of each row of a table. With many labels a row, it is the mean of theirs."""
    y = scored.y
    logs = scored.linked
    logs = jnp.log(jnp.where(y > 0, scored.prediction, 1)) if logs is None else logs
    terms = y * jnp.where(y > 0, logs, 0)
    if not scored.has_many_labels:
        return -terms.sum(axis=1)
    return -(terms + jnp.log(-jnp.expm1(jnp.where(y > 0, -jnp.inf, logs)))).mean(axis=1)


def _by_class(scored: Scored) -> Array:
    chances = scored.prediction
    return jnp.stack([1 - chances, chances], axis=1) if chances.ndim == 1 else chances


def _difference(later: Doubled, earlier: Doubled) -> Doubled:
    """Doubled, so that a probability near one does not swallow its small complement."""
    plain = later.high - earlier.high
    return select(jnp.isfinite(plain), later - earlier, Doubled.of(plain))


class _Ranking(NamedTuple):
    """The rows' weights as positives and negatives, from the highest score down."""

    positives: Array
    negatives: Array
    is_boundary: Array

    @classmethod
    def of(cls, scores: Doubled, share: Array, weight: Array) -> "_Ranking":
        weight = weight / weight.max()
        parts = -scores.high, -scores.low, weight * share, weight * (1 - share)
        high, low, positives, negatives = lax.sort(parts, num_keys=2)
        differs = (high[1:] != high[:-1]) | (low[1:] != low[:-1])
        return cls(positives, negatives, jnp.pad(differs, 1, constant_values=True))

    def totals(self, weights: Array) -> tuple[Array, Array]:
        """For each row, the sum before its run of ties, and to the end of that run."""
        sums = jnp.pad(jnp.cumsum(weights), (1, 0))
        before = lax.cummax(jnp.where(self.is_boundary, sums, 0))[:-1]
        return before, lax.cummin(jnp.where(self.is_boundary, sums, sums[-1]), reverse=True)[1:]


def _over_classes(area: Callable[[_Ranking], Array], scored: Scored) -> Array:
    def of_class(scores: Doubled, share: Array) -> Array:
        return area(_Ranking.of(scores, share, scored.weight))

    scores = Doubled.of(scored.prediction)
    scores = scores if scored.remainder is None else scores.replace(low=scored.remainder)
    shares = scored.by_class(scored.y)
    if scored.n_classes == 2 and not scored.has_many_labels:
        scores = scores if scores.high.ndim == 1 else _difference(scores[:, 1], scores[:, 0])
        return of_class(scores, shares[:, 1])
    return jax.vmap(of_class, 1)(scores, shares).mean()


def _roc_area(ranking: _Ranking) -> Array:
    # A negative row loses to the positives before its run of ties, and to half of those within it.
    before, through = ranking.totals(ranking.positives)
    negatives = ranking.negatives
    return jnp.sum(negatives * (before + through) / 2) / (negatives.sum() * through[-1])


def _precision_area(ranking: _Ranking) -> Array:
    hits = ranking.totals(ranking.positives)[1]
    misses = ranking.totals(ranking.negatives)[1]
    return jnp.sum(ranking.positives * safe_divide(hits, hits + misses)) / ranking.positives.sum()
