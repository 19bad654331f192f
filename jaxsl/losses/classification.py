"""Negative log-likelihoods of class labels."""

from dataclasses import KW_ONLY
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.pytree import POSITIVE, number
from jaxsl.losses.base import Binary, Multiclass
from jaxsl.losses.special import log_normal_cdf, log_softmax, normal_cdf, sigmoid, softplus


class Logistic(Binary):
    """`log(1 + exp(-y * score))`: the score is the log odds of the positive class."""

    is_likelihood: ClassVar[bool] = True

    def __call__(self, score: Array, y: Array) -> Array:
        return softplus(-jnp.multiply(y, score))

    def probabilities(self, score: Array) -> Array:
        return sigmoid(jnp.stack([-score, score]))

    def log_probabilities(self, score: Array) -> Array:
        return -softplus(jnp.stack([score, -score]))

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
    """`-log(softmax(score / temperature)[y])`."""

    _: KW_ONLY
    temperature: ArrayLike = number(POSITIVE, default=1.0)

    is_likelihood: ClassVar[bool] = True

    def __call__(self, score: Array, y: Array) -> Array:
        # On the odds against the true class, so that a confident row keeps its small gradient.
        is_true = jnp.arange(len(score), dtype=jnp.int32) == y
        logits = score / self.temperature
        rivals = jax.nn.logsumexp(jnp.where(is_true, -jnp.inf, logits))
        return softplus(rivals - jnp.where(is_true, logits, 0).sum())

    def probabilities(self, score: Array) -> Array:
        return jax.nn.softmax(score / self.temperature)

    def log_probabilities(self, score: Array) -> Array:
        return log_softmax(score / self.temperature)


def _log_odds(y: Array, weights: Array) -> Array:
    return jnp.log(jnp.where(y > 0, weights, 0).sum() / jnp.where(y < 0, weights, 0).sum())
