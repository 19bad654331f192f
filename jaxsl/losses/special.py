"""Functions whose automatic derivatives fail in the tails, with derivatives that hold."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.custom_jvp
def sigmoid(z: Array) -> Array:
    small = jnp.exp(-jnp.abs(z))
    return jnp.where(z >= 0, 1, small) / (1 + small)


sigmoid.defjvps(lambda dz, value, z: dz * value * sigmoid(-z))


@jax.custom_jvp
def softplus(z: Array) -> Array:
    """log(1 + exp(z))."""
    return jnp.maximum(z, 0) + jnp.log1p(jnp.exp(-jnp.abs(z)))


softplus.defjvps(lambda dz, _, z: dz * sigmoid(z))


def normal_cdf(z: Array) -> Array:
    return lax.erfc(-z / math.sqrt(2)) / 2


@jax.custom_jvp
def log_normal_cdf(z: Array) -> Array:
    tail = normal_cdf(-jnp.abs(z))
    far_left = _log_normal_density(z) - jnp.log(_inverse_mills(z))
    return jnp.where(z > 0, jnp.log1p(-tail), jnp.where(z < -_far(z), far_left, jnp.log(tail)))


@jax.custom_jvp
def _inverse_mills(z: Array) -> Array:
    """The normal density over the normal distribution function."""
    near = jnp.maximum(z, -_far(z))
    ratio = jnp.exp(_log_normal_density(near)) / normal_cdf(near)
    return jnp.where(z < -_far(z), _far_excess(z) - z, ratio)


@_inverse_mills.defjvp
def _inverse_mills_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (z,), (dz,) = primals, tangents
    ratio = _inverse_mills(z)
    return ratio, -ratio * jnp.where(z < -_far(z), _far_excess(z), z + ratio) * dz


log_normal_cdf.defjvps(lambda dz, _, z: dz * _inverse_mills(z))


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
