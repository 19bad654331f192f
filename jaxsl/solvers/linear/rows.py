"""Each row's loss and its derivatives in the row's scores."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.model import Task
from jaxsl.core.pytree import Pytree, static
from jaxsl.losses.base import Loss, row_loss
from jaxsl.runtime.precision import epsilon, safe_divide

# A step that moves some score by this much of a typical one is far from converged.
LONG_STEP = 0.02


class Terms(NamedTuple):
    """Weighted by the rows' shares, and zero on deleted rows: (n,), (n, K) and (n, K, K)."""

    value: Array
    slope: Array
    curvature: Array

    @property
    def diagonal(self) -> Array:
        return jnp.diagonal(self.curvature, axis1=1, axis2=2)


class Sizes(NamedTuple):
    """Sums over rows that set the scale of a problem, whatever its units."""

    value: Array
    slope: Array
    curvature: Array
    mean_score: Array
    curved_score: Array

    @classmethod
    def of(cls, terms: Terms, scores: Array, shares: Array) -> "Sizes":
        return cls.of_parts(terms.value, terms.slope, terms.diagonal, scores, shares)

    @classmethod
    def of_parts(
        cls, value: Array, slope: Array, diagonal: Array, scores: Array, shares: Array
    ) -> "Sizes":
        curved = jnp.where(diagonal != 0, diagonal * scores, 0)
        parts = value, slope, diagonal, weighted(shares / scores.shape[1], scores), curved
        return cls(*(jnp.abs(part).sum() for part in parts))

    @property
    def score(self) -> Array:
        """A typical score. Far-off rows that have lost their curvature can rule the plain mean."""
        is_ruled = self.curved_score < self.mean_score * self.curvature
        return jnp.where(is_ruled, safe_divide(self.curved_score, self.curvature), self.mean_score)

    @property
    def magnitude(self) -> Array:
        """The size of the losses, with room for what rounding a score does to a small one."""
        return self.value + 16 * epsilon(self.value) ** 0.5 * self.slope * self.score

    @property
    def score_unit(self) -> Array:
        """A change in score that matters: a typical row's Newton step.

        In an exact fit that is zero, and the scores' own size, which sets their rounding, is left.
        """
        return safe_divide(self.slope, self.curvature) + 0.01 * self.score

    @property
    def typical_slope(self) -> Array:
        """The size of the rows' slopes, with room for what rounding a score does to them."""
        return self.slope + 0.1 * self.curvature * self.score

    def rounding(self, magnitude: Array) -> Array:
        """The Newton decrement that is lost in an objective whose terms have this `magnitude`."""
        eps = epsilon(magnitude)
        return eps * magnitude + (4 * eps * self.score) ** 2 * self.curvature

    def largest_change(self, scores: Array, change: Array, shares: Array) -> Array:
        """The most that `change` moves a live row's score, relative to a change that matters."""
        relative = safe_divide(jnp.abs(change), self.score_unit + 0.01 * jnp.abs(scores))
        return jnp.where(shares[:, None] > 0, relative, 0).max()


class RowLoss(Pytree):
    """A loss on (n, K) scores, where K is 1 for a `loss` that takes a scalar."""

    loss: Loss
    score_shape: tuple[int, ...] = static()

    @property
    def n_outputs(self) -> int:
        return self.score_shape[0] if self.score_shape else 1

    def __call__(self, score: Array, y: Array) -> Array:
        return row_loss(self.loss, score.reshape(self.score_shape), y)

    def terms(self, scores: Array, y: Array, shares: Array) -> Terms:
        """Under `jit`, the terms that are not used cost nothing."""
        return Terms(*(weighted(shares, part) for part in self.derivatives(scores, y)))

    def derivatives(self, scores: Array, y: Array) -> tuple[Array, Array, Array]:
        def slope(score: Array, y: Array) -> tuple[Array, tuple[Array, Array]]:
            value, slope = jax.value_and_grad(self)(score, y)
            return slope, (value, slope)

        curvature, (value, slope_) = jax.vmap(jax.jacfwd(slope, has_aux=True))(scores, y)
        return value, slope_, curvature

    def margins(self, scores: Array, y: Array) -> Array | None:
        return jax.vmap(self.loss.margins)(scores.reshape(len(y), *self.score_shape), y)

    def ignores_shifts(self, dtype: jnp.dtype) -> Array | None:
        """Whether adding one number to all K scores changes nothing; None if it cannot be so."""
        if self.loss.task is not Task.MULTICLASS:
            return None
        probes = np.cos(np.arange(2 * self.n_outputs, dtype=dtype)).reshape(2, -1)
        slopes = jax.vmap(jax.grad(jax.lax.stop_gradient(self)))(probes, jnp.int32([0, 1]))
        return jnp.abs(slopes.sum(axis=1)).sum() < epsilon(slopes) ** 0.5 * jnp.abs(slopes).sum()

    def pin_shifts(self, curvature: Array) -> Array:
        """Give curvature to a shift that the loss ignores, so that the Hessian can be inverted."""
        ignores = self.ignores_shifts(curvature.dtype)
        if ignores is None:
            return curvature
        typical = jnp.trace(curvature, axis1=1, axis2=2) / self.n_outputs**2
        return curvature + jnp.where(ignores, typical, 0)[:, None, None]

    def without_shifts(self, x: Array) -> Array:
        """The equivalent coefficients that sum to zero over the classes."""
        ignores = self.ignores_shifts(x.dtype)
        return x if ignores is None else x - jnp.where(ignores, x.mean(axis=1, keepdims=True), 0)


def weighted(shares: Array, rows: Array) -> Array:
    """Multiply by `shares`, leaving nothing of a deleted row even if it is NaN."""
    shares = jnp.expand_dims(shares, range(1, rows.ndim))
    return jnp.where(shares > 0, shares * rows, 0)
