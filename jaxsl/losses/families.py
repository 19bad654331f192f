"""The families of generalised linear models. Each loss is half the unit deviance."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.pytree import NON_NEGATIVE, POSITIVE, Domain, number, static
from jaxsl.losses.base import Loss
from jaxsl.losses.special import (
    expm1,
    factorial_excess,
    log_gumbel_cdf,
    log_normal_cdf,
    normal_cdf,
    polynomial,
    scaled_expm1,
    sigmoid,
    softplus,
    stirling_tail,
)
from jaxsl.losses.unknowns import estimated, require_known
from jaxsl.runtime.tracing import is_traced

_PROPORTION = Domain(
    "a proportion from 0 to 1 (trials go in sample_weight)", lambda y: (y >= 0) & (y <= 1)
)
# Below this `alpha * count`, the negative binomial's derivatives in alpha would be rounding.
_NEAR_POISSON = 0.1
_LARGEST_LOG = 80.0
_POWER = Domain("at least 1 and finite", lambda power: (power >= 1) & (power < np.inf))


class _BinomialLink(NamedTuple):
    log_success: Callable[[Array], Array]
    log_failure: Callable[[Array], Array]
    probability: Callable[[Array], Array]
    score: Callable[[Array], Array]


_BINOMIAL_LINKS = {
    "logit": _BinomialLink(
        lambda z: -softplus(-z), lambda z: -softplus(z), sigmoid, jax.scipy.special.logit
    ),
    "probit": _BinomialLink(
        log_normal_cdf, lambda z: log_normal_cdf(-z), normal_cdf, jax.scipy.special.ndtri
    ),
    "cloglog": _BinomialLink(
        log_gumbel_cdf,
        # Capped, because a success gives this no weight, and 0 * inf is NaN.
        lambda z: -jnp.exp(jnp.minimum(z, 80)),
        lambda z: -jnp.expm1(-jnp.exp(z)),
        lambda p: jnp.log(-jnp.log1p(-p)),
    ),
}


class Binomial(Loss):
    """A regression on proportions, with the numbers of trials as `sample_weight`.

    `link` is "logit", "probit" or "cloglog". The variance is `mean * (1 - mean)`.
    """

    _: KW_ONLY
    link: str = static(default="logit")

    is_likelihood: ClassVar[bool] = True

    def __post_init__(self) -> None:
        _require_link(self.link, tuple(_BINOMIAL_LINKS))

    def __call__(self, score: Array, y: Array) -> Array:
        link = _BINOMIAL_LINKS[self.link]
        successes = _count_loss(link.log_success(score), y)
        return successes + _count_loss(link.log_failure(score), 1 - y)

    @property
    def support(self) -> Domain:
        return _PROPORTION

    def mean(self, score: Array) -> Array:
        return _BINOMIAL_LINKS[self.link].probability(score)

    def constant_score(self, y: Array, weights: Array) -> Array:
        return _BINOMIAL_LINKS[self.link].score(_average(y, weights))

    def margins(self, score: Array, y: Array) -> Array:
        return jnp.stack([jnp.where(y > 0, score, -score), jnp.where(y < 1, -score, score)]).ravel()

    def saturated(self, y: Array, weight: Array, dispersion: Array) -> Array:
        parts = factorial_excess(weight * y) + factorial_excess(weight * (1 - y))
        return factorial_excess(weight) - parts


class _LogLinked(Loss):
    """A family with mean `exp(score)`, where a response of zero pulls the score down for ever."""

    is_likelihood: ClassVar[bool] = True

    @property
    def support(self) -> Domain:
        return NON_NEGATIVE

    def mean(self, score: Array) -> Array:
        return jnp.exp(score)

    def constant_score(self, y: Array, weights: Array) -> Array:
        return jnp.log(_average(y, weights))

    def margins(self, score: Array, y: Array) -> Array:
        return jnp.stack([jnp.where(y > 0, score, -score), -score]).ravel()


class Poisson(_LogLinked):
    """Counts, with mean `exp(score)` and variance `mean`. Pass `log(exposure)` as the offset."""

    def __call__(self, score: Array, y: Array) -> Array:
        return _count_loss(score, y)

    def saturated(self, y: Array, weight: Array, dispersion: Array) -> Array:
        return -weight * factorial_excess(y)


class NegativeBinomial(_LogLinked):
    """Counts, with mean `exp(score)` and variance `mean + alpha * mean**2`.

    Args:
        alpha: None estimates it, as `result.params.alpha`. That is R's `1 / theta`, and is zero
            for counts that vary no more than Poisson's.

    >>> import jaxsl as sl
    >>> model = sl.Linear(NegativeBinomial(alpha=None))
    >>> result = sl.fit(model, [[0], [0], [0], [1], [1], [1]], [0, 1, 8, 2, 3, 19])
    >>> print(f"{result.params.alpha:.2f}")
    1.08
    """

    _: KW_ONLY
    alpha: ArrayLike | None = estimated("non-negative", default=1.0)

    def __call__(self, score: Array, y: Array) -> Array:
        # It is a binomial's, for y successes and 1 / alpha failures at odds of alpha * mean.
        alpha = self._floored()
        log_odds = score + jnp.log(alpha)
        own_odds = y * alpha
        successes = _count_loss(-softplus(-log_odds), own_odds / (1 + own_odds))
        failures = _count_loss(-softplus(log_odds), 1 / (1 + own_odds))
        return (y + 1 / alpha) * (successes + failures)

    def saturated(self, y: Array, weight: Array, dispersion: Array) -> Array:
        size = 1 / self._floored()
        parts = factorial_excess(y) + factorial_excess(size) + jnp.log1p(y / size)
        return weight * (factorial_excess(y + size) - parts)

    def negative_log_likelihood(self, score: Array, y: Array) -> Array:
        alpha = jnp.asarray(self.alpha)
        mean = jnp.exp(jnp.minimum(score, _LARGEST_LOG))
        is_near = alpha * jnp.maximum(jnp.maximum(y, mean), 3) < _NEAR_POISSON
        far = self.replace(alpha=jnp.where(is_near, 1, alpha))
        near = _near_poisson(jnp.where(is_near, alpha, 0), jnp.where(is_near, score, 0), y)
        return jnp.where(is_near, near, Loss.negative_log_likelihood(far, score, y))

    def first_guess(self, y: Array, weights: Array) -> dict[str, Array]:
        """Half of what the variance of y calls for, since the columns will explain some."""
        weights = weights / weights.sum()
        mean = _average(y, weights)[0]
        excess = jnp.maximum(_average((y - mean) ** 2, weights)[0] - mean, mean / 10)
        return {"alpha": jnp.where(mean > 0, excess / mean**2 / 2, 1)}

    def _floored(self) -> Array:
        require_known(self, "The loss alone")
        alpha = jnp.asarray(self.alpha)
        return jnp.where(alpha == 0, jnp.finfo(jnp.result_type(alpha, float)).eps ** 2, alpha)


class Tweedie(_LogLinked):
    """Mean `exp(score)` and variance `dispersion * mean**power`.

    A power of 1 is Poisson's and 2 is Gamma's. Between them y may be zero, as a total of claims is.
    """

    _: KW_ONLY
    power: ArrayLike = number(_POWER, default=1.5)

    has_dispersion: ClassVar[bool] = True

    def __call__(self, score: Array, y: Array) -> Array:
        log_y = _log_or_zero(y)
        upper = 2 - jnp.asarray(self.power)
        lower = 1 - jnp.asarray(self.power)
        gap = jnp.where(y > 0, score - log_y, 0)
        at_zero = jnp.where(y > 0, 0, score)
        positive = jnp.exp(upper * log_y) * (scaled_expm1(upper, gap) - scaled_expm1(lower, gap))
        zero = jnp.exp(upper * at_zero) / jnp.where(y > 0, 1, upper)
        # The last term is zero, and is there for the derivative in y.
        return jnp.where(y > 0, positive, zero - y * scaled_expm1(lower, at_zero.clip(-40)))

    @property
    def support(self) -> Domain:
        def contains(y: Array) -> Array:
            if is_traced(self.power) and not is_traced(y):
                return NON_NEGATIVE.contains(y)
            return POSITIVE.contains(y) | ((y == 0) & (2 - self.power > 0))  # type: ignore[operator]

        return Domain("finite and positive, or zero with a power below 2", contains)

    def saturated(self, y: Array, weight: Array, dispersion: Array) -> Array:
        """The density has no closed form."""
        return jnp.full_like(y, jnp.nan)


class Gamma(Loss):
    """Positive amounts, with variance `dispersion * mean**2`.

    The mean is `exp(score)` for `link="log"`, and `1 / score` for `link="inverse"`.
    """

    _: KW_ONLY
    link: str = static(default="log")

    is_likelihood: ClassVar[bool] = True
    has_dispersion: ClassVar[bool] = True

    def __post_init__(self) -> None:
        _require_link(self.link, ("log", "inverse"))

    def __call__(self, score: Array, y: Array) -> Array:
        if self.link == "inverse":
            return y * score - 1 - jnp.log(y * score)
        log_ratio = jnp.log(y) - score
        return jnp.expm1(log_ratio) - log_ratio

    @property
    def support(self) -> Domain:
        return POSITIVE

    @property
    def needs_positive_scores(self) -> bool:
        return self.link == "inverse"

    def mean(self, score: Array) -> Array:
        """Under the inverse link, a new row whose score is negative has no mean, and gets NaN."""
        return jnp.exp(score) if self.link == "log" else jnp.where(score < 0, jnp.nan, 1 / score)

    def constant_score(self, y: Array, weights: Array) -> Array:
        average = _average(y, weights)
        return jnp.log(average) if self.link == "log" else 1 / average

    def saturated(self, y: Array, weight: Array, dispersion: Array) -> Array:
        return -weight * (factorial_excess(1 / dispersion) + jnp.log(dispersion * y))


def _count_loss(log_mean: Array, y: Array) -> Array:
    """`y * log(y / mean) - (y - mean)`, on the log ratio so that its large terms do not cancel."""
    gap = log_mean - _log_or_zero(y)
    return jnp.where(y > 0, y * (expm1(gap) - gap), jnp.exp(gap) - y * gap)


def _near_poisson(alpha: Array, score: Array, y: Array) -> Array:
    """The negative binomial's loss as Poisson's plus terms in alpha, in which nothing cancels."""
    mean = jnp.exp(score)
    ratio = alpha * (y - mean) / (1 + alpha * mean)
    # ((1 + r) log(1 + r) - r) / r^2
    n_terms = 16 if score.dtype == jnp.float64 else 8
    series = polynomial(-ratio, [1 / ((k + 1) * (k + 2)) for k in range(n_terms)])
    stirling = stirling_tail(alpha) - stirling_tail(alpha / (1 + alpha * y))
    poisson = _count_loss(score, y) + factorial_excess(y)
    return poisson - ratio * (y - mean) * series + jnp.log1p(alpha * y) / 2 + stirling


def _log_or_zero(y: Array) -> Array:
    return jnp.log(jnp.where(y > 0, y, 1))


def _average(y: Array, weights: Array) -> Array:
    rows = y.reshape(len(y), -1)
    return weights @ jnp.where(weights[:, None] > 0, rows, 0)


def _require_link(link: object, known: tuple[str, ...]) -> None:
    if link not in known:
        raise ValueError(f"link must be one of {known}, not {link!r}.")
