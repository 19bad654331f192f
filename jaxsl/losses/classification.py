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
from jaxsl.runtime.precision import where


class Logistic(Binary):
    r"""The loss of logistic regression, whose score is the log odds of the positive class.

    For y of -1 or +1:

    $$
    \ell(s, y) = \log(1 + e^{-y s})
    $$

    Examples:
        >>> import jaxsl as sl
        >>> loss = sl.losses.Logistic()
        >>> print(f"{loss(2.0, 1.0):.2f} if right, {loss(2.0, -1.0):.2f} if wrong")
        0.13 if right, 2.13 if wrong
    """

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
    r"""The loss of probit regression, in which the positive class has probability `Phi(score)`.

    `Phi` is the standard normal distribution function. For y of -1 or +1:

    $$
    \ell(s, y) = -\log \Phi(y s)
    $$

    Examples:
        >>> import jaxsl as sl
        >>> negative, positive = sl.losses.Probit().probabilities(1.96)
        >>> print(f"{negative:.3f} {positive:.3f}")
        0.025 0.975
    """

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
    r"""The cross-entropy of the softmax of K scores, for `Linear` or `Differentiable`.

    $$
    \ell(s, y) = -\sum_k p_k \log \frac{e^{s_k / T}}{\sum_j e^{s_j / T}}
    $$

    `p` is one at the true class, or else y itself, where that is a row of K probabilities.

    Args:
        temperature: `T`, which the scores are divided by.
        smoothing: Label smoothing, from 0 to 1. It puts `(1 - smoothing) * p + smoothing / K` in
            place of `p`. None is no smoothing.

    Examples:
        >>> import jax.numpy as jnp, jaxsl as sl
        >>> score = jnp.log(jnp.array([0.5, 0.25, 0.25]))
        >>> print(f"{sl.losses.Softmax()(score, 0):.3f}")  # -log(0.5)
        0.693
        >>> print(f"{sl.losses.Softmax(smoothing=0.3)(score, 0):.3f}")
        0.832
    """

    _: KW_ONLY
    temperature: ArrayLike = number(POSITIVE, default=1.0)
    smoothing: ArrayLike | None = number(UNIT_INTERVAL, default=None)

    is_likelihood: ClassVar[bool] = True
    is_shift_invariant: ClassVar[bool | None] = True
    takes_probabilities: ClassVar[bool] = True
    has_canonical_link: ClassVar[bool] = True

    def __call__(self, score: Array, y: Array) -> Array:
        logits = score / self.temperature
        if self._is_soft(y):
            return -jnp.sum(self._shares(score, y) * log_softmax(logits))
        # On the odds against the true class, so that a confident row keeps its small gradient.
        is_true = jnp.arange(len(score), dtype=jnp.int32) == y
        rivals = jax.nn.logsumexp(where(is_true, -jnp.inf, logits))
        return softplus(rivals - where(is_true, logits, 0).sum())

    def margins(self, score: Array, y: Array) -> Array | None:
        if not self._is_soft(y):
            return super().margins(score, y)
        # The classes that share a row may rise only together, which the last margin sees to.
        shares = self._shares(score, y)
        top = shares.argmax().astype(jnp.int32)
        leads: Any = super().margins(score, top)
        within = where(shares > 0, score - score[top], 0).sum()
        return jnp.append(leads, where(jnp.sum(shares > 0) > 1, within, leads[0]))

    def curvature_diagonal(self, score: Array) -> Array:
        logs = self.log_probabilities(score)
        return -jnp.exp(logs) * jnp.expm1(logs) / self.temperature**2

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
    return jnp.log(where(y > 0, weights, 0).sum() / where(y < 0, weights, 0).sum())
