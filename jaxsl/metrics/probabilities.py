"""Measures of probabilities and scores: (n, K), or (n,) for the later of two classes."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.inputs.scoring import Scored
from jaxsl.metrics.base import built_in


@built_in("probabilities", greater_is_better=False)
def log_loss(scored: Scored) -> Array:
    """The mean of `-log(probability of the true class)`. Nothing is clipped, so it can be inf."""
    chance = jnp.take_along_axis(_by_class(scored), scored.y[:, None], axis=1)[:, 0]
    return scored.average(-jnp.log(chance))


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
    scores = scored.prediction
    if scored.n_classes == 2:
        return _area(
            scores if scores.ndim == 1 else scores[:, 1] - scores[:, 0],
            scored.y == 1,
            scored.weight,
        )
    members = scored.y[None] == jnp.arange(scored.n_classes, dtype=jnp.int32)[:, None]
    return jax.vmap(_area, (1, 0, None))(scores, members, scored.weight).mean()


def _by_class(scored: Scored) -> Array:
    chances = scored.prediction
    return jnp.stack([1 - chances, chances], axis=1) if chances.ndim == 1 else chances


def _area(scores: Array, is_positive: Array, weight: Array) -> Array:
    order = jnp.argsort(scores)
    scores = scores[order]
    is_positive = is_positive[order]
    weight = weight[order] / weight.max()
    positives = jnp.where(is_positive, weight, 0)
    negatives = jnp.where(is_positive, 0, weight)
    below = jnp.pad(jnp.cumsum(negatives), (1, 0))
    beaten = sum(below[jnp.searchsorted(scores, scores, side)] for side in ("left", "right")) / 2
    return jnp.sum(positives * beaten) / (positives.sum() * below[-1])
