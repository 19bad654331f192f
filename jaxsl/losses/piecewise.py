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
    r"""The absolute error, whose best score is the median of y.

    $$
    \ell(s, y) = |y - s|
    $$

    It has a kink at zero, so a linear model fits it by `solvers.InteriorPoint`.

    Examples:
        >>> import jaxsl as sl
        >>> float(sl.losses.Absolute()(1.0, 4.0))
        3.0
    """

    depends_on_residual: ClassVar[bool] = True
    is_quantile: ClassVar[bool] = True

    def pieces(self, score: Array, y: Array) -> Array:
        return jnp.stack([y - score, score - y])


class Quantile(PiecewiseLinear):
    r"""The pinball loss of quantile regression, whose best score is the quantile `q` of y.

    $$
    \ell(s, y) = \max(q r, (q - 1) r), \quad r = y - s
    $$

    Args:
        q: Which quantile, strictly between 0 and 1.

    Examples:
        For the upper quartile, a score that is too low costs three times as much as one too high.

        >>> import jaxsl as sl
        >>> loss = sl.losses.Quantile(0.75)
        >>> float(loss(0.0, 1.0)), float(loss(0.0, -1.0))
        (0.75, 0.25)

    References:
        Koenker and Bassett (1978), "Regression quantiles", *Econometrica*.
    """

    q: ArrayLike = number(FRACTION)

    depends_on_residual: ClassVar[bool] = True
    is_quantile: ClassVar[bool] = True

    def pieces(self, score: Array, y: Array) -> Array:
        residual = y - score
        return jnp.stack([self.q * residual, (self.q - 1) * residual])
