"""Losses on the residual."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.losses.base import Loss
from jaxsl.losses.unknowns import estimated, require_known


class Squared(Loss):
    r"""Half the squared error, the loss of least squares.

    $$
    \ell(s, y) = \frac{1}{2} (s - y)^2
    $$

    Examples:
        >>> import jaxsl as sl
        >>> float(sl.losses.Squared()(1.0, 4.0))
        4.5
    """

    depends_on_residual: ClassVar[bool] = True
    is_likelihood: ClassVar[bool] = True
    has_dispersion: ClassVar[bool] = True
    is_quadratic: ClassVar[bool] = True

    def __call__(self, score: Array, y: Array) -> Array:
        return (score - y) ** 2 / 2

    def saturated(self, y: Array, weight: Array, dispersion: Array) -> Array:
        return -weight * jnp.log(2 * jnp.pi * dispersion) / 2


class Huber(Loss):
    r"""Huber's loss: squared for small residuals, and linear for large ones.

    No row pulls on the fit harder than one with a residual of `delta`. For `r = s - y`:

    $$
    \ell(s, y) = \begin{cases}
    r^2 / 2 & |r| \le \delta \\
    \delta (|r| - \delta / 2) & |r| > \delta
    \end{cases}
    $$

    Args:
        delta: The size of residual at which the loss turns linear, in the units of y. None is
            1.345 robust scales of the residuals, as in R's `MASS::rlm`. A `Linear` fit finds it, as
            `result.params.delta`.

    Examples:
        >>> import jaxsl as sl
        >>> loss = sl.losses.Huber(delta=1.0)
        >>> float(loss(0.0, 0.5)), float(loss(0.0, 10.0))
        (0.125, 9.5)

    References:
        Huber (1964), "Robust estimation of a location parameter", *Annals of Mathematical
        Statistics*.
    """

    _: KW_ONLY
    delta: ArrayLike | None = estimated("positive")

    depends_on_residual: ClassVar[bool] = True
    has_robust_scale: ClassVar[bool] = True

    def __call__(self, score: Array, y: Array) -> Array:
        require_known(self, "The loss alone")
        delta: Any = self.delta
        residual = score - y
        is_small = jnp.abs(residual) <= delta
        small = jnp.where(is_small, residual, 0)
        return jnp.where(is_small, small**2 / 2, delta * (jnp.abs(residual) - delta / 2))
