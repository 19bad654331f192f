"""Each row's loss and its derivatives in the row's scores."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.model import Task
from jaxsl.core.pytree import Pytree, static
from jaxsl.losses.base import FunctionLoss, Loss, row_loss
from jaxsl.losses.classification import Softmax
from jaxsl.runtime.precision import epsilon, magnitudes, safe_divide

if TYPE_CHECKING:
    from jaxtyping import Float

# A change in a score is judged beside this share of the score too, which allows for its rounding.
SCORE_SHARE = 0.01
# Likewise for a slope: the share of `curvature * score` that is added to its size.
_SLOPE_SHARE = 0.1
# The roundings that a sum of a few products leaves in a score.
SCORE_ROUNDINGS = 4


class Terms(NamedTuple):
    """Each row's loss and its derivatives, times its weight, and so zero on a deleted row."""

    value: Float[Array, "rows"]
    slope: Float[Array, "rows K"]
    curvature: Float[Array, "rows K K"]
    # Where a loss has it in closed form, to read it costs K numbers a row and not K squared.
    known_diagonal: Float[Array, "rows K"] | None = None

    @property
    def diagonal(self) -> Float[Array, "rows K"]:
        if self.known_diagonal is not None:
            return self.known_diagonal
        return jnp.diagonal(self.curvature, axis1=1, axis2=2)

    def damped(self, damping: Array) -> Terms:
        """Move each row's curvature up toward that of the parabola that touches zero.

        A row where the loss is straight, as in Huber's tails, or concave has none of its own. At
        full damping this is iteratively reweighted least squares.
        """
        depth = self.value - 2 * jnp.minimum(self.value.min(), 0)
        parabola = self.slope * safe_divide(self.slope, 2 * depth[:, None])
        return self._stiffened(damping * jnp.maximum(parabola - self.diagonal, 0))

    def convex(self) -> Terms:
        """With a row where the loss is concave counted as straight."""
        return self._stiffened(jnp.maximum(-self.diagonal, 0))

    def _stiffened(self, extra: Float[Array, "rows K"]) -> Terms:
        return Terms(self.value, self.slope, self.curvature + jax.vmap(jnp.diag)(extra))


class Sizes(NamedTuple):
    """Sums over rows that set the scale of a problem, whatever its units."""

    value: Array
    slope: Array
    curvature: Array
    mean_score: Array
    curved_score: Array

    @classmethod
    def of(cls, terms: Terms, scores: Array, weights: Array) -> Sizes:
        return cls.of_parts(terms.value, terms.slope, terms.diagonal, scores, weights)

    @classmethod
    def of_parts(
        cls, value: Array, slope: Array, diagonal: Array, scores: Array, weights: Array
    ) -> Sizes:
        curved = jnp.where(diagonal != 0, diagonal * scores, 0)
        parts = value, slope, diagonal, weighted(weights / scores.shape[1], scores), curved
        return cls(*(magnitudes(part).sum() for part in parts))

    @property
    def score(self) -> Array:
        """A typical score. Far-off rows that have lost their curvature can rule the plain mean."""
        is_ruled = self.curved_score < self.mean_score * self.curvature
        return jnp.where(is_ruled, safe_divide(self.curved_score, self.curvature), self.mean_score)

    @property
    def magnitude(self) -> Array:
        """The size of the losses, allowing for what rounding a score does to a small one."""
        return self.value + 16 * epsilon(self.value) ** 0.5 * self.slope * self.score

    @property
    def score_unit(self) -> Array:
        """A change in score that matters: a typical row's Newton step.

        In an exact fit that is zero, and the scores' own size, which sets their rounding, is left.
        """
        return safe_divide(self.slope, self.curvature) + SCORE_SHARE * self.score

    @property
    def typical_slope(self) -> Array:
        """The size of the rows' slopes, allowing for what rounding a score does to them."""
        return self.slope + _SLOPE_SHARE * self.curvature * self.score

    def rounding(self, magnitude: Array) -> Array:
        """The Newton decrement that is lost in an objective whose terms have this `magnitude`."""
        eps = epsilon(magnitude)
        return eps * magnitude + (SCORE_ROUNDINGS * eps * self.score) ** 2 * self.curvature

    def largest_change(self, scores: Array, change: Array, weights: Array) -> Array:
        """The most that `change` moves a live row's score, relative to a change that matters."""
        relative = relative_change(change, scores, self.score_unit)
        return jnp.where(weights[:, None] > 0, relative, 0).max()


class RowLoss(Pytree):
    """A loss on (n, K) scores, where K is 1 for a `loss` that takes a scalar."""

    loss: Loss
    score_shape: tuple[int, ...] = static()

    @property
    def n_outputs(self) -> int:
        return self.score_shape[0] if self.score_shape else 1

    def __call__(self, score: Array, y: Array) -> Array:
        return row_loss(self.loss, score.reshape(self.score_shape), y)

    def terms(
        self, scores: Float[Array, "rows K"], y: Array, weights: Float[Array, "rows"]
    ) -> Terms:
        """Under `jit`, the terms that are not used cost nothing."""
        parts = [*self.derivatives(scores, y)]
        if type(self.loss) is Softmax:
            logs = jax.vmap(self.loss.log_probabilities)(scores)
            parts.append(-jnp.exp(logs) * jnp.expm1(logs) / self.loss.temperature**2)
        return Terms(*(weighted(weights, part) for part in parts))

    def derivatives(self, scores: Array, y: Array) -> tuple[Array, Array, Array]:
        def slope(score: Array, y: Array) -> tuple[Array, tuple[Array, Array]]:
            value, slope = jax.value_and_grad(self)(score, y)
            return slope, (value, slope)

        curvature, (value, slope_) = jax.vmap(jax.jacfwd(slope, has_aux=True))(scores, y)
        return value, slope_, curvature

    def values(self, scores: Array, y: Array, weights: Array) -> Float[Array, "rows"]:
        return weighted(weights, jax.vmap(self)(scores, y))

    def margins(self, scores: Array, y: Array) -> Array | None:
        return jax.vmap(self.loss.margins)(scores.reshape(len(y), *self.score_shape), y)

    def ignores_shifts(self, dtype: jnp.dtype) -> Array | None:
        """Whether adding one number to all K scores changes nothing; None if it cannot be so."""
        is_multiclass = self.loss.task is Task.MULTICLASS
        is_own = isinstance(self.loss, FunctionLoss) or not type(self.loss).__module__.startswith(
            "jaxsl."
        )
        if not is_multiclass and not (is_own and self.n_outputs > 1):
            return None
        probes = np.cos(np.arange(2 * self.n_outputs, dtype=dtype)).reshape(2, -1)
        # The user's own loss on K responses may be a softmax on probabilities.
        shares = (2 - probes) / (2 - probes).sum(axis=1, keepdims=True)
        responses = np.arange(2, dtype=np.int32) if is_multiclass else shares
        slopes = jax.vmap(jax.grad(jax.lax.stop_gradient(self)))(probes, responses)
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


def relative_change(change: Array, score: Array, unit: Array) -> Array:
    """A change in a score, or in one of its terms, as a multiple of one that matters."""
    return safe_divide(jnp.abs(change), unit + SCORE_SHARE * jnp.abs(score))


def weighted(weights: Array, rows: Array) -> Array:
    """Multiply by `weights`, leaving nothing of a deleted row even if it is NaN."""
    weights = jnp.expand_dims(weights, range(1, rows.ndim))
    return jnp.where(weights > 0, weights * rows, 0)
