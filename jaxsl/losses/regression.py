"""Losses on the residual."""

from dataclasses import KW_ONLY
from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.pytree import POSITIVE, number
from jaxsl.losses.base import Loss


class Squared(Loss):
    """Half the squared error, `(score - y)**2 / 2`."""

    depends_on_residual: ClassVar[bool] = True
    is_likelihood: ClassVar[bool] = True
    has_dispersion: ClassVar[bool] = True

    def __call__(self, score: Array, y: Array) -> Array:
        return (score - y) ** 2 / 2

    def saturated(self, y: Array, weight: Array, dispersion: Array) -> Array:
        return -weight * jnp.log(2 * jnp.pi * dispersion) / 2


class Huber(Loss):
    """`r**2 / 2` where the residual has `|r| <= delta`, and `delta * (|r| - delta / 2)` beyond.

    `delta` is in the units of y.
    """

    _: KW_ONLY
    delta: ArrayLike = number(POSITIVE, default=1.0)

    depends_on_residual: ClassVar[bool] = True

    def __call__(self, score: Array, y: Array) -> Array:
        residual = score - y
        is_small = jnp.abs(residual) <= self.delta
        small = jnp.where(is_small, residual, 0)
        return jnp.where(is_small, small**2 / 2, self.delta * (jnp.abs(residual) - self.delta / 2))
