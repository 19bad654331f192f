"""The losses of support vector machines, which are zero once a row clears a margin."""

from dataclasses import KW_ONLY
from typing import ClassVar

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
    r"""The hinge loss of a support vector machine, which is zero once a row clears the margin.

    For y of -1 or +1:

    $$
    \ell(s, y) = \max(0, m - y s)
    $$

    It gives no probabilities. `Linear(Hinge(), l2=...)` is the linear SVM.

    Args:
        margin: `m`. `objective` accepts a margin of 0, and `fit` does not.

    Examples:
        >>> import jaxsl as sl
        >>> [float(sl.losses.Hinge()(score, 1.0)) for score in (-1.0, 0.5, 2.0)]
        [2.0, 0.5, 0.0]

    References:
        Cortes and Vapnik (1995), "Support-vector networks", *Machine Learning*.
    """

    _: KW_ONLY
    margin: ArrayLike = number(NON_NEGATIVE, default=1.0, to_fit=_FITTABLE)

    def pieces(self, score: Array, y: Array) -> Array:
        return _or_zero(self.margin - jnp.multiply(y, score))


class SquaredHinge(Binary):
    r"""The square of the hinge loss, which has no kink and so takes the smooth solvers and `l1`.

    For y of -1 or +1:

    $$
    \ell(s, y) = \max(0, m - y s)^2
    $$

    Args:
        margin: `m`. `objective` accepts a margin of 0, and `fit` does not.

    Examples:
        >>> import jaxsl as sl
        >>> [float(sl.losses.SquaredHinge()(score, 1.0)) for score in (-1.0, 0.5, 2.0)]
        [4.0, 0.25, 0.0]
    """

    _: KW_ONLY
    margin: ArrayLike = number(NON_NEGATIVE, default=1.0, to_fit=_FITTABLE)

    def __call__(self, score: Array, y: Array) -> Array:
        shortfall = self.margin - jnp.multiply(y, score)
        return jnp.where(shortfall < 0, 0, shortfall) ** 2

    def margins(self, score: Array, y: Array) -> None:
        """There is always a minimum, so separation is no failure."""


class MulticlassHinge(PiecewiseLinear, Multiclass):
    r"""The hinge loss for K classes: the true class's score should lead each rival's by a margin.

    By default it is Weston and Watkins's sum over the rivals:

    $$
    \ell(s, y) = \sum_{k \ne y} \max(0, m - s_y + s_k)
    $$

    Args:
        margin: `m`. `objective` accepts a margin of 0, and `fit` does not.
        worst_rival: Count only the largest term, as Crammer and Singer do.

    Examples:
        >>> import jax.numpy as jnp, jaxsl as sl
        >>> score = jnp.array([1.0, 0.5, 2.0])
        >>> float(sl.losses.MulticlassHinge()(score, 0))
        2.5
        >>> float(sl.losses.MulticlassHinge(worst_rival=True)(score, 0))
        2.0

    References:
        Weston and Watkins (1999), "Support vector machines for multi-class pattern recognition",
        *European Symposium on Artificial Neural Networks*.

        Crammer and Singer (2001), "On the algorithmic implementation of multiclass kernel-based
        vector machines", *Journal of Machine Learning Research*.
    """

    _: KW_ONLY
    margin: ArrayLike = number(NON_NEGATIVE, default=1.0, to_fit=_FITTABLE)
    worst_rival: bool = static(default=False)

    is_shift_invariant: ClassVar[bool | None] = True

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
