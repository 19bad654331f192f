"""Student's t and Fisher's F distributions, for any degrees of freedom up to infinity."""

import math
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax

from jaxsl.losses.special import normal_cdf
from jaxsl.runtime.compiling import compiled

_NEWTON_STEPS = 8


@compiled
def two_sided_p(t: Array, df: Array) -> Array:
    """P(|T| > |t|)."""
    t, df = jnp.broadcast_arrays(jnp.abs(t), df)
    # The beta function loses digits as df grows, and Hill's transform to a normal gains them.
    is_large = df > (3000 if t.dtype == jnp.float64 else 40)
    few = jnp.where(is_large, 1, df)
    many = jnp.where(is_large, df, 100).clip(max=1e15)
    is_central = t < 1
    ratio = jnp.where(is_central, t**2, few) / (few + t**2)
    a = jnp.where(is_central, 0.5, few / 2)
    b = jnp.where(is_central, few / 2, 0.5)
    beta = lax.betainc(a, b, ratio)
    by_beta = jnp.where(is_central, 1 - beta, beta)
    return jnp.where(is_large, 2 * normal_cdf(-_normal_deviate(t.clip(max=1e9), many)), by_beta)


@compiled
def critical_value(level: Array, df: Array) -> Array:
    """The t with P(|T| <= t) = level, by Newton's method on logs, where tails are straight."""
    level, df = jnp.broadcast_arrays(level, df)

    def miss(log_t: Array) -> Array:
        return jnp.log(two_sided_p(jnp.exp(log_t), df)) - jnp.log1p(-level)

    def improve(_: int, log_t: Array) -> Array:
        value, slope = jax.jvp(miss, (log_t,), (jnp.ones_like(log_t),))
        return log_t - value / slope

    normal = -jax.scipy.special.ndtri((1 - level) / 2)
    return jnp.exp(lax.fori_loop(0, _NEWTON_STEPS, improve, jnp.log(normal)))


@compiled
def upper_tail(statistic: Array, df: Array, denominator: Array) -> Array:
    """P(F > statistic), or that of chi-squared where `denominator` is infinite."""
    statistic, df, denominator = jnp.broadcast_arrays(statistic, df, denominator)
    # The beta function loses digits as the denominator grows, and Bartlett's formula gains them.
    is_large = denominator > (1e6 if statistic.dtype == jnp.float64 else 1e3)
    few = jnp.where(is_large, 1, denominator)
    many = jnp.where(is_large, denominator, 1).clip(max=1e15)
    bartlett = (many + df / 2 - 1) * jnp.log1p(df * statistic / many)
    chi_squared = jnp.where(jnp.isinf(denominator), statistic, bartlett)
    by_beta = lax.betainc(few / 2, df / 2, few / (few + df * statistic))
    return jnp.where(is_large, lax.igammac(df / 2, chi_squared / 2), by_beta)


def upper_tail_on_host(
    statistic: np.ndarray, df: np.ndarray, denominator: np.ndarray
) -> np.ndarray:
    by_f = scipy.special.fdtrc(df, denominator, statistic)
    return np.where(np.isinf(denominator), scipy.special.chdtrc(df, statistic), by_f)


def two_sided_p_on_host(t: np.ndarray, df: np.ndarray) -> np.ndarray:
    if np.all(df == np.inf):  # To import scipy.special takes longer than a fit and its summary.
        return np.vectorize(math.erfc, [float])(np.abs(t) / 2**0.5)
    return 2 * scipy.special.stdtr(df, -np.abs(t))


def critical_value_on_host(level: np.ndarray, df: np.ndarray) -> np.ndarray:
    if np.all(df == np.inf) and np.all((level > 0) & (level < 1)):
        return -np.vectorize(NormalDist().inv_cdf, [float])((1 - level) / 2)
    return -scipy.special.stdtrit(df, (1 - level) / 2)


def _normal_deviate(t: Array, df: Array) -> Array:
    """The expansion of Hill (1970), Algorithm 395."""
    a = df - 0.5
    b = 48 * a**2
    y = a * jnp.log1p(t**2 / df)
    correction = (((-0.4 * y - 3.3) * y - 24) * y - 85.5) / (0.8 * y**2 + 100 + b)
    return ((correction + y + 3) / b + 1) * jnp.sqrt(y)
