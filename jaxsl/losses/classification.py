"""Negative log-likelihoods of class labels."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.pytree import POSITIVE, UNIT_INTERVAL, number
from jaxsl.losses.base import Binary, Multiclass
from jaxsl.losses.special import log_normal_cdf, log_softmax, normal_cdf, sigmoid, softplus


class Logistic(Binary):
    """`log(1 + exp(-y * score))`: the score is the log odds of the positive class."""

    is_likelihood: ClassVar[bool] = True

    def __call__(self, score: Array, y: Array) -> Array:
        return softplus(-jnp.multiply(y, score))

    def probabilities(self, score: Array) -> Array:
        return sigmoid(_both_sides(score))

    def log_probabilities(self, score: Array) -> Array:
        return -softplus(-_both_sides(score))

    def constant_score(self, y: Array, weights: Array) -> Array:
        return _log_odds(y, weights)


class Probit(Binary):
    """`-log(Phi(y * score))`, where Phi is the standard normal distribution function."""

    is_likelihood: ClassVar[bool] = True

    def __call__(self, score: Array, y: Array) -> Array:
        return -log_normal_cdf(jnp.multiply(y, score))

    def probabilities(self, score: Array) -> Array:
        return normal_cdf(jnp.stack([-score, score]))

    def log_probabilities(self, score: Array) -> Array:
        return log_normal_cdf(jnp.stack([-score, score]))

    def constant_score(self, y: Array, weights: Array) -> Array:
        log_odds = _log_odds(y, weights)
        return -jnp.sign(log_odds) * jax.scipy.special.ndtri(sigmoid(-jnp.abs(log_odds)))


class Softmax(Multiclass):
    """The cross-entropy `-sum(p * log(softmax(score / temperature)))`.

    `p` is one at the true class, or else y itself, where that is a row of K probabilities.

    Args:
        temperature: what the scores are divided by.
        smoothing: puts `(1 - smoothing) * p + smoothing / K` in place of p. None is none.

    Returns:
        A loss, for `Linear` or `Differentiable`.

    >>> score = jnp.log(jnp.array([0.5, 0.25, 0.25]))
    >>> print(f"{Softmax()(score, 0):.4f} {Softmax(smoothing=0.3)(score, 0):.4f}")
    0.6931 0.8318
    """

    _: KW_ONLY
    temperature: ArrayLike = number(POSITIVE, default=1.0)
    smoothing: ArrayLike | None = number(UNIT_INTERVAL, default=None)

    is_likelihood: ClassVar[bool] = True
    takes_probabilities: ClassVar[bool] = True

    def __call__(self, score: Array, y: Array) -> Array:
        logits = score / self.temperature
        if self._is_soft(y):
            return -jnp.sum(self._shares(score, y) * log_softmax(logits))
        # On the odds against the true class, so that a confident row keeps its small gradient.
        is_true = jnp.arange(len(score), dtype=jnp.int32) == y
        rivals = jax.nn.logsumexp(jnp.where(is_true, -jnp.inf, logits))
        return softplus(rivals - jnp.where(is_true, logits, 0).sum())

    def margins(self, score: Array, y: Array) -> Array | None:
        if not self._is_soft(y):
            return super().margins(score, y)
        # The classes that share a row may rise only together, which the last margin sees to.
        shares = self._shares(score, y)
        top = shares.argmax().astype(jnp.int32)
        leads: Any = super().margins(score, top)
        within = jnp.where(shares > 0, score - score[top], 0).sum()
        return jnp.append(leads, jnp.where(jnp.sum(shares > 0) > 1, within, leads[0]))

    def probabilities(self, score: Array) -> Array:
        return jax.nn.softmax(score / self.temperature)

    def log_probabilities(self, score: Array) -> Array:
        return log_softmax(score / self.temperature)

    def _is_soft(self, y: Array) -> bool:
        return self.smoothing is not None or jnp.ndim(y) > 0

    def _shares(self, score: Array, y: Array) -> Array:
        shares = y if jnp.ndim(y) else jax.nn.one_hot(y, len(score), dtype=score.dtype)
        if self.smoothing is None:
            return shares
        return shares + self.smoothing * (1 / len(score) - shares)


def _both_sides(score: Array) -> Array:
    """`[-score, score]`, in a form that fuses. A stack would be written out for a whole batch."""
    signs = jnp.array([-1, 1], jnp.result_type(score))
    return jnp.expand_dims(signs, range(1, 1 + jnp.ndim(score))) * jnp.expand_dims(score, 0)


def _log_odds(y: Array, weights: Array) -> Array:
    return jnp.log(jnp.where(y > 0, weights, 0).sum() / jnp.where(y < 0, weights, 0).sum())
