"""Losses made of straight pieces, which an interior-point method minimises exactly."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.pytree import FRACTION, number
from jaxsl.losses.base import Loss


class PiecewiseLinear(Loss):
    """The largest of a few affine functions of the score, or a sum of such; never negative."""

    smooth: ClassVar[bool] = False

    def pieces(self, score: Array, y: Array) -> Array:
        """The affine functions, down the first axis. Any other axis runs over the terms."""
        raise NotImplementedError

    def __call__(self, score: Array, y: Array) -> Array:
        return self.pieces(score, y).max(axis=0)

    def margins(self, score: Array, y: Array) -> None:
        """There is always a minimum, so separation is no failure."""


class Absolute(PiecewiseLinear):
    """`|y - score|`: the score is the median of y."""

    depends_on_residual: ClassVar[bool] = True

    def pieces(self, score: Array, y: Array) -> Array:
        return jnp.stack([y - score, score - y])


class Quantile(PiecewiseLinear):
    """`max(q * r, (q - 1) * r)` for the residual `r = y - score`: the score is y's quantile `q`.

    >>> Quantile(0.75)(0.0, jnp.array([-1.0, 1.0])).tolist()
    [0.25, 0.75]
    """

    q: ArrayLike = number(FRACTION)

    depends_on_residual: ClassVar[bool] = True

    def pieces(self, score: Array, y: Array) -> Array:
        residual = y - score
        return jnp.stack([self.q * residual, (self.q - 1) * residual])
