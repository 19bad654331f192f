"""Functions whose automatic derivatives fail in the tails, with derivatives that hold."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.runtime.precision import where


@jax.custom_jvp
@jax.jit
def sigmoid(z: Array) -> Array:
    small = jnp.exp(-jnp.abs(z))
    return where(z >= 0, 1, small) / (1 + small)


sigmoid.defjvps(lambda dz, value, z: dz * value * sigmoid(-z))


@jax.custom_jvp
@jax.jit
def softplus(z: Array) -> Array:
    """log(1 + exp(z))."""
    return jnp.maximum(z, 0) + jnp.log1p(jnp.exp(-jnp.abs(z)))


softplus.defjvps(lambda dz, _, z: dz * sigmoid(z))


def log_softmax(logits: Array) -> Array:
    """Along the last axis. Unlike JAX's, it keeps the small logarithm of a likely class."""
    is_top = jax.nn.one_hot(logits.argmax(axis=-1), logits.shape[-1], dtype=bool)
    gaps = logits - where(is_top, logits, 0).sum(axis=-1, keepdims=True)
    return gaps - jnp.log1p(where(is_top, 0, jnp.exp(gaps)).sum(axis=-1, keepdims=True))


def normal_cdf(z: Array) -> Array:
    return lax.erfc(-z / math.sqrt(2)) / 2


# These two are looked up when they are traced, since their module is slow to import.
def normal_quantile(p: Array) -> Array:
    return jax.scipy.special.ndtri(p)


def logit(p: Array) -> Array:
    return jax.scipy.special.logit(p)


@jax.custom_jvp
def log_normal_cdf(z: Array) -> Array:
    tail = normal_cdf(-jnp.abs(z))
    far_left = _log_normal_density(z) - jnp.log(_inverse_mills(z))
    return where(z > 0, jnp.log1p(-tail), where(z < -_far(z), far_left, jnp.log(tail)))


@jax.custom_jvp
@jax.jit
def _inverse_mills(z: Array) -> Array:
    """The normal density over the normal distribution function."""
    near = jnp.maximum(z, -_far(z))
    ratio = jnp.exp(_log_normal_density(near)) / normal_cdf(near)
    return where(z < -_far(z), _far_excess(z) - z, ratio)


@_inverse_mills.defjvp
def _inverse_mills_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (z,) = primals
    (dz,) = tangents
    ratio = _inverse_mills(z)
    return ratio, -ratio * where(z < -_far(z), _far_excess(z), z + ratio) * dz


log_normal_cdf.defjvps(lambda dz, _, z: dz * _inverse_mills(z))


@jax.jit
def _far_excess(z: Array) -> Array:
    """z + _inverse_mills(z) on the far left, where they cancel, by Laplace's continued fraction."""
    x = jnp.maximum(-z, _far(z))
    fraction = jnp.zeros_like(x)
    for term in range(24 if z.dtype == jnp.float64 else 14, 0, -1):
        fraction = term / (x + fraction)
    return fraction


def _far(z: Array) -> float:
    return 6.0 if z.dtype == jnp.float64 else 3.0


def _log_normal_density(z: Array) -> Array:
    return -(z**2 + math.log(2 * math.pi)) / 2


def log_gumbel_cdf(z: Array) -> Array:
    """log(1 - exp(-exp(z))), by its series where the two terms cancel."""
    is_left = z < math.log(0.1)
    small = jnp.exp(where(is_left, z, -3))
    large = jnp.exp(where(is_left, 0, z.clip(max=7)))
    even = polynomial(small**2, (0, 1 / 24, -1 / 2880, 1 / 181440, -1 / 9676800))
    return where(is_left, z - small / 2 + even, jnp.log1p(-jnp.exp(-large)))


@jax.custom_jvp
def expm1(z: Array) -> Array:
    """JAX's derivative is the value plus one, which is only rounding on the far left."""
    return jnp.expm1(z)


expm1.defjvps(lambda dz, _, z: dz * jnp.exp(z))


def scaled_expm1(rate: Array, z: Array) -> Array:
    """expm1(rate * z) / rate, smooth through a rate of zero."""
    is_tiny = jnp.abs(rate * z) < 1e-2
    series = polynomial(where(is_tiny, rate * z, 0), [1 / math.factorial(k) for k in range(1, 9)])
    return where(is_tiny, z * series, expm1(rate * z) / where(is_tiny, 1, rate))


def factorial_excess(n: Array) -> Array:
    """log(n!) - (n log n - n), by Stirling's series where the two cancel."""
    is_small = n < (30 if n.dtype == jnp.float64 else 3)
    small = where(is_small, n, 1)
    large = where(is_small, 30, n)
    direct = lax.lgamma(small + 1) - small * (jnp.log(where(small > 0, small, 1)) - 1)
    tail = stirling_tail(1 / large)
    return where(is_small, where(n > 0, direct, 0), jnp.log(2 * math.pi * large) / 2 + tail)


def stirling_tail(reciprocal: Array) -> Array:
    """log(n!) less Stirling's approximation to it, from 1 / n."""
    return reciprocal * polynomial(reciprocal**2, (1 / 12, -1 / 360, 1 / 1260, -1 / 1680))


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    value = jnp.zeros_like(x)
    for coefficient in reversed(coefficients):
        value = value * x + coefficient
    return value
