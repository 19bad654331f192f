"""The ridge and the lasso, which act on each coefficient alone. Solvers know only their methods.

A penalty is a quadratic, plus perhaps a part that is not smooth:

    P(x) = sum(quadratic * x**2) / 2 + nonsmooth(x)

The first axis of x, and of every array that a penalty holds, runs over the design's columns.
"""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.penalties.base import Penalty
from jaxsl.runtime.precision import inner


class Separable(Penalty):
    """Smooth methods read only `quadratic`, and leave `nonsmooth` to the proximal ones."""

    def quadratic(self) -> Array:
        """The diagonal of the smooth part's Hessian."""
        raise NotImplementedError

    def in_units(self, units: Array) -> Self:
        """The same penalty, as a function of `x / units`."""
        raise NotImplementedError

    @property
    def nonsmooth(self) -> "Lasso | None":
        return None

    def value(self, x: Array) -> Array:
        kinked = self.nonsmooth
        return self.smooth_value(x) if kinked is None else self.smooth_value(x) + kinked.value(x)

    def smooth_value(self, x: Array) -> Array:
        return inner(x, self.smooth_gradient(x)) / 2

    def smooth_gradient(self, x: Array) -> Array:
        return along(self.quadratic(), x) * x

    def is_penalised(self) -> Array:
        """For each column, whether the penalty keeps its coefficients from growing for ever."""
        kinked = self.nonsmooth
        is_curved = self.quadratic() > 0
        return is_curved if kinked is None else is_curved | (kinked.threshold() > 0)

    def map(self, function: Callable[[Array], Array]) -> Self:
        """With `function` applied to each strength, to scale it, or to take or add columns."""
        return jax.tree.map(function, self)


class Ridge(Separable):
    """`sum(strength * x**2) / 2`."""

    strength: Array

    def quadratic(self) -> Array:
        return self.strength

    def in_units(self, units: Array) -> Self:
        return self.replace(strength=self.strength * units * units)


class Lasso(Separable):
    """`sum(strength * |x|)`."""

    strength: Array

    def quadratic(self) -> Array:
        return jnp.zeros_like(self.strength)

    def in_units(self, units: Array) -> Self:
        return self.replace(strength=self.strength * units)

    @property
    def nonsmooth(self) -> "Lasso":
        return self

    def value(self, x: Array) -> Array:
        """With a derivative of zero at zero."""
        return inner(along(self.strength, x) * jnp.sign(x), x)

    def threshold(self) -> Array:
        """For each column, the largest gradient under which a coefficient stays at zero."""
        return self.strength

    def free(self, x: Array) -> Array:
        """The active set: the coefficients that are not on a kink."""
        return (x != 0) | (along(self.strength, x) == 0)

    def prox(self, x: Array, step: ArrayLike) -> Array:
        """The `z` that minimises `step * value(z) + |z - x|^2 / 2`: soft thresholding."""
        limit = step * along(self.strength, x)
        return x - x.clip(-limit, limit)

    def steps(self, longest: Array) -> Array:
        return longest

    def least_subgradient(self, x: Array, gradient: Array) -> Array:
        """Of this plus a smooth function that has this `gradient`. It is zero at a minimum."""
        off_kink = gradient + along(self.strength, x) * jnp.sign(x)
        return jnp.where(x == 0, self.prox(gradient, 1), off_kink)

    def rise(self, x: Array, step: Array) -> Array:
        """`value(x + step) - value(x)`, exact even for a step that is lost in x's rounding."""
        keeps_sign = jnp.sign(x + step) == jnp.sign(x)
        rise = jnp.where(keeps_sign, jnp.sign(x) * step, jnp.abs(x + step) - jnp.abs(x))
        return inner(along(self.strength, x), rise)

    def steps_to_kink(self, x: Array, step: Array) -> Array:
        """The multiple of `step` that takes each coefficient to zero, or infinity if none does."""
        approaches = (along(self.strength, x) > 0) & (jnp.sign(x) * step < 0)
        return jnp.where(approaches, -x / step, jnp.inf)


class ElasticNet(Separable):
    """A smooth penalty plus a lasso."""

    smooth: Separable
    lasso: Lasso

    def quadratic(self) -> Array:
        return self.smooth.quadratic()

    def in_units(self, units: Array) -> Self:
        return self.replace(smooth=self.smooth.in_units(units), lasso=self.lasso.in_units(units))

    @property
    def nonsmooth(self) -> Lasso:
        return self.lasso


def along(by_column: Array, x: Array) -> Array:
    return lax.broadcast_in_dim(by_column, x.shape, (0,))
