"""The losses of support vector machines, which are zero once a row clears a margin."""

from dataclasses import KW_ONLY

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.pytree import NON_NEGATIVE, POSITIVE, Domain, number, static
from jaxsl.losses.base import Binary, Multiclass
from jaxsl.losses.piecewise import PiecewiseLinear

_FITTABLE = Domain(
    "positive to be fitted, since at 0 the minimiser is all zeros (for margin 0, use Perceptron)",
    POSITIVE.contains,
)


class Hinge(PiecewiseLinear, Binary):
    """`max(0, margin - y * score)`. `objective` accepts a margin of 0, and `fit` does not."""

    _: KW_ONLY
    margin: ArrayLike = number(NON_NEGATIVE, default=1.0, to_fit=_FITTABLE)

    def pieces(self, score: Array, y: Array) -> Array:
        return _or_zero(self.margin - jnp.multiply(y, score))


class SquaredHinge(Binary):
    """`max(0, margin - y * score)**2`, which is smooth."""

    _: KW_ONLY
    margin: ArrayLike = number(NON_NEGATIVE, default=1.0, to_fit=_FITTABLE)

    def __call__(self, score: Array, y: Array) -> Array:
        shortfall = self.margin - jnp.multiply(y, score)
        return jnp.where(shortfall < 0, 0, shortfall) ** 2

    def margins(self, score: Array, y: Array) -> None:
        """There is always a minimum, so separation is no failure."""


class MulticlassHinge(PiecewiseLinear, Multiclass):
    """The sum over rival classes k of `max(0, margin - score[y] + score[k])` (Weston-Watkins).

    With `worst_rival`, only the largest term counts (Crammer-Singer).

    >>> score = jnp.array([1.0, 0.5, 2.0])
    >>> float(MulticlassHinge()(score, 0)), float(MulticlassHinge(worst_rival=True)(score, 0))
    (2.5, 2.0)
    """

    _: KW_ONLY
    margin: ArrayLike = number(NON_NEGATIVE, default=1.0, to_fit=_FITTABLE)
    worst_rival: bool = static(default=False)

    def __call__(self, score: Array, y: Array) -> Array:
        return super().__call__(score, y).sum()

    def pieces(self, score: Array, y: Array) -> Array:
        shortfalls = self.margin - leads(jnp.asarray(score), y)
        return jnp.pad(shortfalls, (1, 0)) if self.worst_rival else _or_zero(shortfalls)


def leads(score: Array, y: Array) -> Array:
    """How far the true class's score is ahead of each of its K - 1 rivals'."""
    index = jnp.arange(len(score), dtype=jnp.int32)
    rivals = jnp.where(index[:-1] < y, score[:-1], score[1:])
    return jnp.where(index == y, score, 0).sum() - rivals


def _or_zero(shortfall: ArrayLike) -> Array:
    return jnp.stack([jnp.zeros_like(shortfall), shortfall])
