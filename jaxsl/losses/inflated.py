"""Counts with more zeros than their family allows for (Lambert, Technometrics 34, 1992)."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxsl.core.pytree import NON_NEGATIVE, Domain
from jaxsl.losses.base import Loss
from jaxsl.losses.families import NegativeBinomial, Poisson
from jaxsl.losses.special import sigmoid, softplus

# A zero with a larger log mean is an extra one beyond doubt, and its count's loss would overflow.
_LARGEST_SCORE = 40.0
# The first guess at the share of extra zeros stays this far from the flat ends of the sigmoid.
_LEAST_SHARE = 0.1


class ZeroInflated(Loss):
    r"""A zero-inflated family: a zero with probability `p`, and otherwise a draw from `count`.

    A row has two scores: the count's log mean, and then the log odds of `p`. Its mean is
    `(1 - p) * exp(score[0])`. An offset with one number for each row goes to the count alone. With
    `c` as the loss of `count` at the first score:

    $$
    \ell = \begin{cases}
    -\log(p + (1 - p) e^{-c}) & y = 0 \\
    c - \log(1 - p) & y > 0
    \end{cases}
    $$

    Args:
        count: `Poisson()` or `NegativeBinomial()`, whose `alpha` may be None.

    Examples:
        With no columns, the fit is its two intercepts.

        >>> import jaxsl as sl, numpy as np
        >>> model = sl.Linear(sl.losses.ZeroInflated(sl.losses.Poisson()))
        >>> result = sl.fit(model, np.zeros((8, 0)), [0, 0, 0, 0, 4, 5, 6, 5])
        >>> mean, odds = np.exp(result.params.intercept)
        >>> print(f"mean {mean:.1f}, with {odds / (1 + odds):.0%} extra zeros")
        mean 5.0, with 50% extra zeros

    References:
        Lambert (1992), "Zero-inflated Poisson regression, with an application to defects in
        manufacturing", *Technometrics*.
    """

    count: Loss

    is_likelihood: ClassVar[bool] = True
    score_names: ClassVar[tuple[str, ...]] = ("count", "zero")

    separation: ClassVar[str | None] = (
        "the chance of an extra zero, or the count's mean, runs off to its limit for some or all "
        "rows, so there is no finite estimate. If there are no extra zeros, fit the count alone. "
        "Otherwise use fewer columns, or a penalty such as l2=1e-3."
    )

    def __post_init__(self) -> None:
        if not isinstance(self.count, Poisson | NegativeBinomial):
            raise TypeError(f"count must be Poisson() or NegativeBinomial(), not {self.count!r}.")

    def __call__(self, score: Array, y: Array) -> Array:
        return _mixed(self.count, score, y)

    def negative_log_likelihood(self, score: Array, y: Array) -> Array:
        return _mixed(self.count.negative_log_likelihood, score, y)

    @property
    def support(self) -> Domain:
        return NON_NEGATIVE

    def mean(self, score: Array) -> Array:
        return jnp.exp(score[..., 0] - softplus(score[..., 1]))

    def constant_score(self, y: Array, weights: Array) -> Array:
        """A guess: the mean of the positive counts, and the zeros that it leaves unexplained."""
        positive = jnp.where(y > 0, weights, 0)
        mean = positive @ jnp.where(positive > 0, y, 0) / positive.sum()
        share = (1 - positive.sum() - jnp.exp(-mean)).clip(_LEAST_SHARE, 1 - _LEAST_SHARE)
        return jnp.log(jnp.stack([mean, share / (1 - share)]))

    def margins(self, score: Array, y: Array) -> Array:
        log_mean, log_odds = score
        if_positive = jnp.stack([log_mean, -log_mean, -log_odds])
        return jnp.where(y > 0, if_positive, jnp.stack([-log_mean, -log_mean, log_odds]))

    def saturated(self, y: Array, weight: Array, dispersion: Array) -> Array:
        return self.count.saturated(y, weight, dispersion)

    def first_guess(self, y: Array, weights: Array) -> dict[str, Array]:
        return self.count.first_guess(y, jnp.where(y > 0, weights, 0))

    def doubt(self, scores: Array) -> Array:
        """Each row's `p * (1 - p)`, which vanishes where the log odds run off to infinity."""
        return sigmoid(scores[:, 1]) * sigmoid(-scores[:, 1])


def _mixed(count: Any, score: Array, y: Array) -> Array:
    log_mean, log_odds = score
    own = count(jnp.where(y > 0, log_mean, jnp.minimum(log_mean, _LARGEST_SCORE)), y)
    as_count = own + softplus(log_odds)
    # -log(p + (1 - p) exp(-own)), from whichever of the two terms is larger.
    gap = log_odds + own
    as_zero = jnp.where(gap > 0, softplus(-log_odds) - softplus(-gap), as_count - softplus(gap))
    return jnp.where(y > 0, as_count, as_zero)
