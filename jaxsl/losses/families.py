"""The families of generalised linear models. Each loss is half the unit deviance."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple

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
    logit,
    normal_cdf,
    normal_quantile,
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
# Terms of the compound Poisson density, which span at least eight standard deviations each way.
_N_COUNTS = 48
_POWER = Domain("at least 1 and finite", lambda power: (power >= 1) & (power < np.inf))


class _BinomialLink(NamedTuple):
    log_success: Callable[[Array], Array]
    log_failure: Callable[[Array], Array]
    probability: Callable[[Array], Array]
    score: Callable[[Array], Array]


_BINOMIAL_LINKS = {
    "logit": _BinomialLink(lambda z: -softplus(-z), lambda z: -softplus(z), sigmoid, logit),
    "probit": _BinomialLink(
        log_normal_cdf, lambda z: log_normal_cdf(-z), normal_cdf, normal_quantile
    ),
    "cloglog": _BinomialLink(
        log_gumbel_cdf,
        # Capped, because a success gives this no weight, and 0 * inf is NaN.
        lambda z: -jnp.exp(jnp.minimum(z, 80)),
        lambda z: -jnp.expm1(-jnp.exp(z)),
        lambda p: jnp.log(-jnp.log1p(-p)),
    ),
    # These two are NaN for a probability outside its range, which a line search backs away from.
    "log": _BinomialLink(jnp.positive, lambda z: jnp.log(-expm1(z)), jnp.exp, jnp.log),
    "identity": _BinomialLink(jnp.log, lambda z: jnp.log1p(-z), jnp.positive, jnp.positive),
}


class Binomial(Loss):
    r"""The binomial family: a regression on proportions, with the trials as `sample_weight`.

    y is from 0 to 1, and one trial has variance `mean * (1 - mean)`. The loss is half the unit
    deviance of the mean:

    $$
    \ell = y \log \frac{y}{\mu} + (1 - y) \log \frac{1 - y}{1 - \mu}
    $$

    Args:
        link: `"logit"`, `"probit"` or `"cloglog"`, for a mean of `1 / (1 + exp(-score))`,
            `Phi(score)` or `1 - exp(-exp(score))`. `"log"` gives risk ratios and `"identity"` risk
            differences. With those, every training row's mean must stay between 0 and 1, and a fit
            whose best one would not is `STALLED`.

    Examples:
        One success in 10 trials, and 15 in 20:

        >>> import jaxsl as sl, numpy as np
        >>> model = sl.Linear(sl.losses.Binomial())
        >>> result = sl.fit(model, [[0], [1]], [0.1, 0.75], sample_weight=[10, 20])
        >>> print(f"odds ratio {np.exp(result.params.coef[0]):.1f}")
        odds ratio 27.0

    References:
        McCullagh and Nelder (1989), *Generalized Linear Models*, 2nd ed., Chapman and Hall.
    """

    _: KW_ONLY
    link: str = static(default="logit")

    is_likelihood: ClassVar[bool] = True
    takes_shares: ClassVar[bool] = True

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

    @property
    def score_range(self) -> tuple[float, float] | None:
        return {"log": (-np.inf, 0), "identity": (0, 1)}.get(self.link)

    def margins(self, score: Array, y: Array) -> Array | None:
        if self.link == "identity":
            return None
        rising = -score if self.link == "log" else jnp.where(y < 1, -score, score)
        return jnp.stack([jnp.where(y > 0, score, -score), rising]).ravel()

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
    r"""The Poisson family: counts, with mean `exp(score)` and a variance equal to the mean.

    y may be any number that is not negative. Pass `log(exposure)` as the offset. The loss is half
    the unit deviance of the mean:

    $$
    \ell = y \log \frac{y}{\mu} - (y - \mu)
    $$

    Examples:
        >>> import jaxsl as sl, numpy as np
        >>> X, y = [[0], [0], [1], [1]], [1, 3, 5, 7]
        >>> result = sl.fit(sl.Linear(sl.losses.Poisson()), X, y)
        >>> print(f"rate ratio {np.exp(result.params.coef[0]):.2f}")
        rate ratio 3.00

    References:
        McCullagh and Nelder (1989), *Generalized Linear Models*, 2nd ed., Chapman and Hall.
    """

    takes_counts: ClassVar[bool] = True

    def __call__(self, score: Array, y: Array) -> Array:
        return _count_loss(score, y)

    def saturated(self, y: Array, weight: Array, dispersion: Array) -> Array:
        return -weight * factorial_excess(y)


class NegativeBinomial(_LogLinked):
    r"""The negative binomial family, for counts that vary more than Poisson's.

    The mean is `exp(score)`, and the variance is `mean + alpha * mean**2`. The loss is half the
    unit deviance of the mean:

    $$
    \ell = y \log \frac{y}{\mu} - (y + 1 / \alpha) \log \frac{1 + \alpha y}{1 + \alpha \mu}
    $$

    Args:
        alpha: A positive number, which is R's `1 / theta`. None estimates it by maximum likelihood,
            as `result.params.alpha`. The estimate is zero for counts that vary no more than
            Poisson's.

    Examples:
        >>> import jaxsl as sl
        >>> model = sl.Linear(sl.losses.NegativeBinomial(alpha=None))
        >>> result = sl.fit(model, [[0], [0], [0], [1], [1], [1]], [0, 1, 8, 2, 3, 19])
        >>> print(f"{result.params.alpha:.2f}")
        1.08

    References:
        Cameron and Trivedi (2013), *Regression Analysis of Count Data*, 2nd ed., Cambridge
        University Press.
    """

    _: KW_ONLY
    alpha: ArrayLike | None = estimated("non-negative")
    takes_counts: ClassVar[bool] = True
    has_orthogonal_estimates: ClassVar[bool] = True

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
    r"""The Tweedie family, with mean `exp(score)` and variance `dispersion * mean**power`.

    A power of 1 is Poisson's and 2 is Gamma's. Below 2, y may be zero, as a total of claims is. The
    loss is half the unit deviance of the mean, or its limit at powers of 1 and 2:

    $$
    \ell = \frac{y^{2-p}}{(1-p)(2-p)} - \frac{y \mu^{1-p}}{1-p} + \frac{\mu^{2-p}}{2-p}
    $$

    The density has no closed form, so for a given power a summary's
    `log_likelihood` and `aic` are NaN.

    Args:
        power: `p`, which is at least 1. None estimates it, from 1.01 to 1.99, and the dispersion by
            maximum likelihood, as `result.params.power` and `result.params.dispersion`.

    Examples:
        A score of 0 is a mean of 1.

        >>> import jaxsl as sl
        >>> loss = sl.losses.Tweedie(power=1.5)
        >>> [round(float(loss(0.0, y)), 3) for y in (0.0, 1.0, 9.0)]
        [2.0, 0.0, 8.0]

    References:
        Jørgensen (1987), "Exponential dispersion models", *Journal of the Royal Statistical
        Society, Series B*.
    """

    _: KW_ONLY
    power: Any = number(_POWER, default=1.5)

    has_dispersion: ClassVar[bool] = True

    def for_fitting(self) -> Loss:
        return CompoundPoisson() if self.power is None else self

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
            return POSITIVE.contains(y) | ((y == 0) & (2 - self.power > 0))

        return Domain("finite and positive, or zero with a power below 2", contains)

    def saturated(self, y: Array, weight: Array, dispersion: Array) -> Array:
        """The density has no closed form."""
        return jnp.full_like(y, jnp.nan)

    def saturated_for_dispersion(self, y: Array, weight: Array, dispersion: Array) -> Array:
        """The series for a power between 1 and 2, and else the extended quasi-likelihood's."""
        has_series = (self.power > 1) & (self.power < 2)
        power = jnp.where(has_series, self.power, 1.5)
        series = CompoundPoisson(power=power, dispersion=dispersion).saturated(
            y, weight, dispersion
        )
        return jnp.where(has_series, series, -weight * jnp.log(2 * jnp.pi * dispersion) / 2)


class CompoundPoisson(_LogLinked):
    """Tweedie's likelihood for powers between 1 and 2: a Poisson count of gamma amounts.

    The density is a sum over that count (Dunn and Smyth, Statistics and Computing 15, 2005).
    """

    _: KW_ONLY
    power: ArrayLike | None = estimated("between 1 and 2", start=1.5)
    dispersion: ArrayLike | None = estimated("positive")

    has_orthogonal_estimates: ClassVar[bool] = True
    has_one_dispersion: ClassVar[bool] = True

    def __call__(self, score: Array, y: Array) -> Array:
        require_known(self, "The loss alone")
        return Tweedie(power=self.power)(score, y) / jnp.asarray(self.dispersion)

    def saturated(self, y: Array, weight: Array, dispersion: Array) -> Array:
        power, log_y = jnp.asarray(self.power), _log_or_zero(y)[..., None]
        shape = (2 - power) / (power - 1)
        log_rate = (2 - power) * log_y - jnp.log((2 - power) * jnp.asarray(self.dispersion))
        # The terms make a bell about the rate. A wide one is summed in strides, which is as exact.
        rate = jax.lax.stop_gradient(jnp.exp(log_rate))
        stride = jnp.floor(jax.lax.stop_gradient(jnp.sqrt(rate * (power - 1))) / 1.5).clip(1)
        first = jnp.maximum(1, jnp.round(rate) - _N_COUNTS // 2 * stride)
        counts = first + stride * jnp.expand_dims(
            jnp.arange(_N_COUNTS, dtype=y.dtype), range(y.ndim)
        )
        terms = (
            jnp.log(stride * counts * shape) - log_y - (1 + shape) * _count_loss(log_rate, counts)
        )
        terms -= factorial_excess(counts) + factorial_excess(counts * shape)
        return weight * jnp.where(y > 0, jax.nn.logsumexp(terms, axis=-1), 0)

    def first_guess(self, y: Array, weights: Array) -> dict[str, Array]:
        weights = weights / weights.sum()
        mean = _average(y, weights)[0]
        return {"dispersion": _average((y - mean) ** 2, weights)[0] / mean**1.5 / 2}


class Gamma(Loss):
    r"""The gamma family: positive amounts, with variance `dispersion * mean**2`.

    The loss is half the unit deviance of the mean, and depends on the ratio alone:

    $$
    \ell = \frac{y}{\mu} - 1 - \log \frac{y}{\mu}
    $$

    Args:
        link: `"log"` for a mean of `exp(score)`, or `"inverse"` for `1 / score`. Under the inverse
            link, a new row whose score is negative is predicted as NaN.

    Examples:
        Twice the mean costs the same at any scale.

        >>> import jaxsl as sl, numpy as np
        >>> loss = sl.losses.Gamma()
        >>> print(f"{loss(np.log(1.0), 2.0):.3f} {loss(np.log(100.0), 200.0):.3f}")
        0.307 0.307

    References:
        McCullagh and Nelder (1989), *Generalized Linear Models*, 2nd ed., Chapman and Hall.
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
    def score_range(self) -> tuple[float, float] | None:
        return (0, np.inf) if self.link == "inverse" else None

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
