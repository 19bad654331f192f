"""Measures of probabilities and scores: (n, K), or (n,) for the later of two classes."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.inputs.scoring import Scored
from jaxsl.linalg.doubled import Doubled
from jaxsl.metrics.base import built_in
from jaxsl.runtime.batching import select


@built_in("probabilities", greater_is_better=False)
def log_loss(scored: Scored) -> Array:
    """The mean of `-log(probability of the true class)`. Nothing is clipped, so it can be inf."""
    chances = scored.prediction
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
    """The mean squared error of the probabilities: of one class out of two, or summed over more."""
    chances = _by_class(scored)
    squares = (chances - jax.nn.one_hot(scored.y, scored.n_classes, dtype=chances.dtype)) ** 2
    return scored.average(squares[:, 1] if scored.n_classes == 2 else squares.sum(axis=1))


@built_in("scores", greater_is_better=True)
def roc_auc(scored: Scored) -> Array:
    """The chance that a positive row outscores a negative one, with a tie counting half.

    For K classes it is the mean of each against the rest. It is NaN if a class has no rows.
    """
    scores = Doubled.of(scored.prediction)
    scores = scores if scored.remainder is None else scores.replace(low=scored.remainder)
    if scored.n_classes == 2:
        scores = scores if scores.high.ndim == 1 else _difference(scores[:, 1], scores[:, 0])
        return _area(scores, scored.y == 1, scored.weight)
    members = scored.y[None] == jnp.arange(scored.n_classes, dtype=jnp.int32)[:, None]
    return jax.vmap(_area, (1, 0, None))(scores, members, scored.weight).mean()


def _of_true_class(scored: Scored, table: Array) -> Array:
    return jnp.take_along_axis(table, scored.y[:, None], axis=1)[:, 0]


def _by_class(scored: Scored) -> Array:
    chances = scored.prediction
    return jnp.stack([1 - chances, chances], axis=1) if chances.ndim == 1 else chances


def _difference(later: Doubled, earlier: Doubled) -> Doubled:
    """Doubled, so that a probability near one does not swallow its small complement."""
    plain = later.high - earlier.high
    return select(jnp.isfinite(plain), later - earlier, Doubled.of(plain))


def _area(scores: Doubled, is_positive: Array, weight: Array) -> Array:
    signed = jnp.where(is_positive, weight, -weight) / weight.max()
    high, low, signed = lax.sort((scores.high, scores.low, signed), num_keys=2)
    positives = jnp.maximum(signed, 0)
    below = jnp.pad(jnp.cumsum(jnp.maximum(-signed, 0)), (1, 0))
    # A row beats the negatives before its run of ties, and half of those within it.
    is_boundary = jnp.pad((high[1:] != high[:-1]) | (low[1:] != low[:-1]), 1, constant_values=True)
    before = lax.cummax(jnp.where(is_boundary, below, 0))[:-1]
    through = lax.cummin(jnp.where(is_boundary, below, below[-1]), reverse=True)[1:]
    return jnp.sum(positives * (before + through) / 2) / (positives.sum() * below[-1])
