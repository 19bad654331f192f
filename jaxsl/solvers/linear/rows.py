"""Each row's loss and its derivatives in the row's scores."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.model import Task
from jaxsl.core.pytree import Pytree, static
from jaxsl.linalg.cholesky import diagonal, plus_diagonal
from jaxsl.losses.base import Loss, row_loss
from jaxsl.runtime.precision import epsilon, magnitudes, safe_divide, tiny, where
from jaxsl.solvers.line_search import Line, Trial

if TYPE_CHECKING:
    from jaxtyping import Float

# A change in a score is judged beside this share of the score too, which allows for its rounding.
SCORE_SHARE = 0.01
# Likewise for a gradient: the share of `curvature * score` that is added to its size.
_GRADIENT_SHARE = 0.1
# The roundings that a sum of a few products leaves in a score.
SCORE_ROUNDINGS = 4

# Each row's loss and its gradient, at (n, K) scores.
RowModel = Callable[[Array], tuple[Array, Array]]


class Terms(NamedTuple):
    """Each row's loss and its derivatives, times its weight, and so zero on a deleted row."""

    value: Float[Array, "rows"]
    gradient: Float[Array, "rows K"]
    curvature: Float[Array, "rows K K"]
    # Where a loss has it in closed form, to read it costs K numbers a row and not K squared.
    known_diagonal: Float[Array, "rows K"] | None = None

    @property
    def diagonal(self) -> Float[Array, "rows K"]:
        if self.known_diagonal is not None:
            return self.known_diagonal
        return jax.vmap(diagonal)(self.curvature)

    def damped(self, damping: Array, *, convex: bool = False) -> Terms:
        """With some of the `lacking_curvature`. If `convex`, a concave row counts as straight."""
        own = jnp.maximum(self.diagonal, 0) if convex else self.diagonal
        extra = damping * lacking_curvature(self.value, self.gradient, own)
        extra = extra + (own - self.diagonal) if convex else extra
        return Terms(self.value, self.gradient, jax.vmap(plus_diagonal)(self.curvature, extra))


def lacking_curvature(value: Array, gradient: Array, diagonal: Array) -> Array:
    """What each row lacks of the curvature of the parabola that touches zero.

    A row where the loss is straight, as in Huber's tails, or concave has none of its own. To add
    all of this is iteratively reweighted least squares.
    """
    depth = value - 2 * jnp.minimum(value.min(), 0)
    return jnp.maximum(gradient * safe_divide(gradient, 2 * depth[:, None]) - diagonal, 0)


class Sizes(NamedTuple):
    """Sums over rows that set the scale of a problem, whatever its units."""

    value: Array
    gradient: Array
    curvature: Array
    mean_score: Array
    curved_score: Array

    @classmethod
    def of(cls, terms: Any, scores: Array, weights: Array) -> Sizes:
        """From the rows' weighted `value`, `gradient` and `diagonal` of curvature."""
        own = terms.diagonal
        curved = where(own != 0, own * scores, 0)
        parts = terms.value[:, None], terms.gradient, own, weighted(weights, scores), curved
        sizes = cls(*map(_total_magnitude, parts))
        return (
            sizes
            if scores.shape[1] == 1
            else sizes._replace(mean_score=sizes.mean_score / scores.shape[1])
        )

    @property
    def score(self) -> Array:
        """A typical score. High-leverage rows with vanishing curvature can rule the plain mean."""
        is_ruled = self.curved_score < self.mean_score * self.curvature
        return where(is_ruled, self.curved_score / self.curvature, self.mean_score)

    @property
    def magnitude(self) -> Array:
        """The size of the losses, allowing for what rounding a score does to a small one."""
        return self.value + 16 * epsilon(self.value) ** 0.5 * self.gradient * self.score

    @property
    def score_unit(self) -> Array:
        """A change in score that matters: a typical row's Newton step.

        In an exact fit that is zero, and the scores' own size, which sets their rounding, is left.
        """
        return safe_divide(self.gradient, self.curvature) + SCORE_SHARE * self.score

    @property
    def typical_gradient(self) -> Array:
        """The size of the rows' gradients, allowing for what rounding a score does to them."""
        return self.gradient + _GRADIENT_SHARE * self.curvature * self.score

    def rounding(self, magnitude: Array) -> Array:
        """The Newton decrement that is lost in an objective whose terms have this `magnitude`."""
        eps = epsilon(magnitude)
        return eps * magnitude + (SCORE_ROUNDINGS * eps * self.score) ** 2 * self.curvature

    def largest_change(self, scores: Array, change: Array, weights: Array) -> Array:
        """The most that `change` moves a live row's score, relative to a change that matters."""
        return weighted(jnp.sign(weights), relative_change(change, scores, self.score_unit)).max()


class RowLoss(Pytree):
    """A loss on (n, K) scores, where K is 1 for a `loss` that takes a scalar."""

    loss: Loss
    score_shape: tuple[int, ...] = static()

    @property
    def n_outputs(self) -> int:
        return self.score_shape[0] if self.score_shape else 1

    def __call__(self, score: Array, y: Array) -> Array:
        return row_loss(self.loss, score.reshape(self.score_shape), y)

    def terms(self, scores: Float[Array, "rows K"], y: Array, weights: Array) -> Terms:
        """Under `jit`, the terms that are not used cost nothing."""
        if not self.score_shape:
            value, gradient, curvature = (weighted(weights, a) for a in self._scalars(scores, y))
            return Terms(value, gradient[:, None], curvature[:, None, None], curvature[:, None])
        parts = [*self.derivatives(scores, y), jax.vmap(self.loss.curvature_diagonal)(scores)]
        return Terms(*jax.tree.map(functools.partial(weighted, weights), parts))

    def with_gradients(self, scores: Array, y: Array) -> tuple[Array, Array]:
        return jax.vmap(jax.value_and_grad(self))(scores, y)

    def derivatives(self, scores: Array, y: Array) -> tuple[Array, Array, Array]:
        if not self.score_shape:
            value, gradient, curvature = self._scalars(scores, y)
            return value, gradient[:, None], curvature[:, None, None]

        def of_row(score: Array, y: Array) -> tuple[Array, tuple[Array, Array]]:
            value, gradient = jax.value_and_grad(self)(score, y)
            return gradient, (value, gradient)

        curvature, (value, gradient) = jax.vmap(jax.jacfwd(of_row, has_aux=True))(scores, y)
        return value, gradient, curvature

    def expected_curvatures(self, scores: Array, observed: Array) -> Array:
        """The curvature averaged over the responses that the model expects of each row."""
        loss = self.loss
        if not loss.is_likelihood or loss.depends_on_residual or loss.has_canonical_link:
            return observed
        if loss.task is Task.REGRESSION:
            # A family's curvature is linear in y.
            return self.derivatives(scores, loss.mean(scores[:, 0]))[2]
        chances = jax.vmap(loss.probabilities)(scores.reshape(len(scores), *self.score_shape))

        def if_class(index: Array) -> Array:
            y = loss.target(jnp.full(len(scores), index), scores.dtype)
            return self.derivatives(scores, y)[2]

        by_class = jax.lax.map(if_class, jnp.arange(chances.shape[1], dtype=jnp.int32))
        return jnp.einsum("nk,kncd->ncd", chances, by_class)

    def _scalars(self, scores: Array, y: Array) -> tuple[Array, Array, Array]:
        """One score a row needs no Jacobian."""
        ones = jnp.ones(len(scores), scores.dtype)

        def gradients(scores: Array) -> tuple[Array, Array]:
            return self.with_gradients(scores, y)[::-1]

        gradient, curvature, value = jax.jvp(gradients, (scores.ravel(),), (ones,), has_aux=True)
        return value, gradient, curvature

    def values(self, scores: Array, y: Array, weights: Array) -> Float[Array, "rows"]:
        return weighted(weights, jax.vmap(self)(scores, y))

    def margins(self, scores: Array, y: Array) -> Array | None:
        return jax.vmap(self.loss.margins)(scores.reshape(len(y), *self.score_shape), y)

    def ignores_shifts(self, dtype: jnp.dtype) -> Any:
        """Whether adding one number to all K scores changes nothing; None if it cannot be so."""
        loss = self.loss
        if self.n_outputs == 1 or loss.depends_on_residual or loss.score_names:
            return None
        if loss.is_shift_invariant is not None:
            return loss.is_shift_invariant or None
        is_multiclass = loss.task is Task.MULTICLASS
        probes = np.cos(np.arange(2 * self.n_outputs, dtype=dtype)).reshape(2, -1)
        # The user's own loss on K responses may be a softmax on probabilities.
        shares = (2 - probes) / (2 - probes).sum(axis=1, keepdims=True)
        responses = np.arange(2, dtype=np.int32) if is_multiclass else shares
        gradients = jax.vmap(jax.grad(jax.lax.stop_gradient(self)))(probes, responses)
        return abs(gradients.sum(axis=1)).sum() < epsilon(gradients) ** 0.5 * abs(gradients).sum()

    def pin_shifts(self, curvature: Array) -> Array:
        """Give curvature to a shift that the loss ignores, so that the Hessian can be inverted."""
        ignores = self.ignores_shifts(curvature.dtype)
        if ignores is None:
            return curvature
        typical = jax.vmap(diagonal)(curvature).sum(axis=1) / self.n_outputs**2
        return curvature + (ignores * typical)[:, None, None]

    def from_top(self, scores: Array, change: Array) -> Array:
        """A `change` in each row's `scores`, less any common shift that could hide it."""
        if not self.loss.is_shift_invariant:
            return change
        is_top = scores == scores.max(axis=1, keepdims=True)
        return change - where(is_top, change, -jnp.inf).max(axis=1, keepdims=True)

    def without_shifts(self, x: Array) -> Array:
        """The equivalent coefficients that sum to zero over the classes."""
        ignores = self.ignores_shifts(x.dtype)
        return x if ignores is None else x - ignores * x.mean(axis=1, keepdims=True)


def line_in_scores(
    model: RowModel,
    weights: Array,
    scores: Array,
    change: Array,
    value: Array,
    decrement: Array,
    magnitude: Array,
    penalty: tuple[Any, Array, Array],
) -> Line:
    """The objective along a step that makes this `change` in the scores. It needs no design.

    `penalty` is that term's value, slope and curvature along the step.
    """
    level, rise, curvature = penalty

    def at(length: Array) -> Trial:
        values, gradients = model(scores + length * change)
        loss = weighted(weights, values).sum()
        slope = weighted(weights, jnp.sum(gradients * change, axis=1)).sum()
        added = length * curvature
        return Trial(length, loss + level + length * (rise + added / 2), slope + rise + added)

    return Line(at, Trial(jnp.zeros_like(value), value, -decrement), magnitude)


def relative_change(change: Array, score: Array, unit: Array) -> Array:
    """A change in a score, or in one of its terms, as a multiple of one that matters."""
    return jnp.abs(change) / (unit + tiny(score) + SCORE_SHARE * jnp.abs(score))


def weighted(weights: Array, rows: Array) -> Array:
    """Multiply by `weights`, leaving nothing of a deleted row even if it is NaN."""
    if rows.size == len(rows):
        return _weighted(weights, rows.ravel()).reshape(rows.shape)
    return _weighted(jnp.expand_dims(weights, range(1, rows.ndim)), rows)


@jax.jit
def _weighted(weights: Array, rows: Array) -> Array:
    return where(weights > 0, weights * rows, 0)


@jax.jit
def _total_magnitude(array: Array) -> Array:
    return magnitudes(array).sum()
