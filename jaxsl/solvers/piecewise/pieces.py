"""A linear problem with a piecewise-linear loss, as a linear or quadratic program.

Minimise `sum(weights * t) + |root @ u|^2 / 2`, where each term's `t` is at least each of its
pieces. Arrays over pieces are (pieces, terms, rows), so that arithmetic runs along the rows.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.dataset import replace_rows
from jaxsl.core.pytree import Pytree
from jaxsl.linalg.cholesky import diagonal
from jaxsl.linalg.sampling import typical_row
from jaxsl.linalg.sparse_design import curvature_gram
from jaxsl.runtime.batching import only_if
from jaxsl.runtime.precision import epsilon, inner, safe_divide
from jaxsl.solvers.linear.problem import LinearProblem, with_offset
from jaxsl.solvers.piecewise.duality import gap_tolerance

# A loss above this many typical ones is an outlier's.
_OUTLYING = 10


class Pieces(Pytree):
    """`problem` in terms of its pieces, with the measures that a duality gap is made of."""

    problem: LinearProblem

    @staticmethod
    def of_problem(problem: LinearProblem) -> "Pieces":
        weights = lax.optimization_barrier(problem.weights)  # Or XLA takes seconds to fold them.
        mask = functools.partial(replace_rows, weights == 0, weights=weights)
        y, offset = jax.tree.map(mask, (problem.y, problem.offset))
        return Pieces(problem.replace(y=y, offset=offset))

    @property
    def live(self) -> Array:
        return self.problem.weights[None, None] > 0

    def mean(self, array: Array) -> Array:
        """The weighted mean over rows, summed over any other axes."""
        return inner(self.problem.weights, array.reshape(-1, array.shape[-1]).sum(axis=0))

    def scores(self, x: Array) -> Array:
        """Before any offset, and zero on deleted rows: (rows, K)."""
        return jnp.where(self.problem.weights[:, None] > 0, self.problem.moves(x), 0)

    def pieces(self, scores: Array) -> Array:
        scores = with_offset(scores, self.problem.offset)
        return jax.vmap(self._row_pieces, out_axes=-1)(scores, self.problem.y)

    def typical_spread(self) -> Array:
        """The median distance from a kink at scores of zero, among the rows that are not on one."""
        problem = self.problem
        zero = jnp.zeros((len(problem.y), problem.rows.n_outputs), problem.weights.dtype)
        distance = spread(self.pieces(zero))[0].max(axis=0)
        return typical_row(distance[:, None], jnp.where(distance > 0, problem.weights, 0))[0]

    def usual_spread(self, pieces: Array, typical: Array) -> Array:
        """The mean distance from a kink, with outliers cut off: a typical move in score."""
        return self.mean(jnp.minimum(spread(pieces), _OUTLYING * typical)) / pieces.shape[1]

    def value_and_gap(
        self, gap: Array, scores: Array, pieces: Array, penalty: Array, typical: Array
    ) -> tuple[Array, Array]:
        """The objective, and a gap as a fraction of it.

        The losses are cut off, or one huge outlier would hide it. In an exact fit it is measured
        against the rounding of the scores, unless a penalty gives the fit a size of its own.
        """
        losses = largest(pieces)
        # A row well inside a flat piece has no loss to round, however large its score.
        sizes = jnp.where(penalty > 0, 0, jnp.abs(scores).T)
        is_near = pieces >= losses - epsilon(gap) ** 0.5 * sizes.max(axis=0)[None, None]
        matters = jnp.any(is_near & (pieces != 0), axis=(0, 1)) | (is_near.sum(axis=0) > 1).any(0)
        rounding = 2 * epsilon(gap) * self.mean(jnp.where(matters[None], sizes, 0))
        size = self.mean(jnp.minimum(losses, _OUTLYING * typical)) + penalty
        size = jnp.maximum(size, rounding / gap_tolerance(gap))
        value = self.mean(losses) + penalty
        return value, safe_divide(jnp.minimum(gap, value), size)

    def resting(self, scores: Array) -> Array:
        """Multipliers on a term's flat piece if it has one, as most rows end there; else even."""
        uneven = jnp.ones_like(scores).cumsum(axis=1)
        is_flat = jax.jvp(self.pieces, (scores,), (uneven,))[1] == 0
        chosen = (is_flat | ~is_flat.any(axis=0, keepdims=True)).astype(scores.dtype)
        return chosen / chosen.sum(axis=0, keepdims=True)

    def slopes(self) -> Array:
        """The derivative of every piece in each of its row's K scores, with K first."""
        zero = jnp.zeros(self.problem.rows.n_outputs, self.problem.weights.dtype)
        slopes = jax.vmap(jax.jacfwd(self._row_pieces), (None, 0), -1)(zero, self.problem.y)
        return jnp.moveaxis(slopes, 2, 0)

    def subgradients(self, scores: Array, duals: Array) -> Array:
        """Each row's subgradient, where every term weighs its pieces by `duals`: (rows, K)."""
        return jax.vjp(self.pieces, scores)[1](duals)[0]

    def slack(self, pieces: Array, duals: Array, rounding: Array) -> Array:
        """How far the weighed pieces are below the loss, beyond a row's `rounding`."""
        return self.mean(duals * (largest(pieces) - pieces - rounding[None, None]).clip(0))

    def _row_pieces(self, score: Array, y: Array) -> Array:
        rows: Any = self.problem.rows
        pieces = rows.loss.pieces(score.reshape(rows.score_shape), y)
        return pieces.reshape(len(pieces), -1)


class Program(Pieces):
    """`problem` in the coordinates `u` of a `basis`. `root` is the square root of the ridge."""

    basis: Array
    root: Array

    @classmethod
    def of(cls, problem: LinearProblem, basis: Array) -> Self:
        problem = Pieces.of_problem(problem.replace(design=problem.design.cached())).problem
        return cls(problem, basis, jnp.sqrt(problem.penalty.quadratic())[:, None] * basis)

    def scores(self, u: Array) -> Array:
        return super().scores(self.basis @ u)

    def penalty(self, u: Array) -> Array:
        return jnp.sum((self.root @ u) ** 2) / 2

    def change(self, direction: Array) -> Array:
        """What a step does to the pieces."""
        return (self.slopes() * self.scores(direction).T[:, None, None]).sum(axis=0)

    def gradient(self, u: Array, multipliers: Array) -> Array:
        """The gradient of the Lagrangian, in which the multipliers weigh each term's pieces."""
        rows = jax.vmap(lambda slopes: over_pieces(slopes * multipliers).sum(axis=0), out_axes=1)
        gradient = self.problem.design.total(
            lambda block, weights, rows: block.rmatvec(weights[:, None] * rows),
            self.problem.weights,
            rows(self.slopes()),
        )
        return self.basis.T @ gradient + self.root.T @ (self.root @ u)

    def hessian(self, factors: Array) -> Array:
        """The Hessian, where each row's curvature in its scores is the square of its `factors`."""
        identity = np.eye(len(factors))
        if len(factors) == 1:
            curvature = over_pieces(factors[0] ** 2).reshape(-1, 1, 1)
        else:
            curvature = jnp.einsum("kptn,lptn->nkl", factors, factors)
        curvature = self.problem.weights[:, None, None] * self.problem.rows.pin_shifts(curvature)
        design = self.problem.design.for_gram()
        # To rotate every row doubles the cost, and saves digits only on collinear columns.
        plain, turn = curvature_gram(design, curvature), jnp.kron(self.basis, identity)
        gram = turn.T @ plain @ turn
        is_kept = diagonal(plain) @ (turn * turn) <= 1e3 * diagonal(gram)
        by_rows = functools.partial(curvature_gram, design, curvature, self.basis)
        return only_if(~is_kept.all(), by_rows, gram) + jnp.kron(self.root.T @ self.root, identity)


def pieces_at(problem: LinearProblem, scores: Array, y: Array) -> Array:
    """At scores that include any offset. A deleted row has its own, as its weight may rise."""
    return Pieces(problem.replace(y=y, offset=None)).pieces(scores)


def over_pieces(parts: Iterable[Array], combine: Callable[..., Array] = jnp.add) -> Array:
    """Fold the first axis away. Unlike a reduction, this fuses with its neighbours."""
    return functools.reduce(combine, parts)


def largest(pieces: Array) -> Array:
    return over_pieces(pieces, jnp.maximum)[None]


def spread(pieces: Array) -> Array:
    return largest(pieces) + largest(-pieces)


def nearest_duals(multipliers: Array, pieces: Array, width: Array) -> Array:
    """The point of the simplex that is nearest to `multipliers + pieces / width`."""
    if len(pieces) == 2:
        second = (multipliers[1] + (pieces[1] - pieces[0]) / (2 * width)).clip(0, 1)
        return jnp.stack([1 - second, second])
    wishes = multipliers + (pieces - largest(pieces)) / width
    ranked = -jnp.sort(-lax.stop_gradient(wishes), axis=0)
    counts = jnp.arange(1, len(pieces) + 1, dtype=pieces.dtype)[:, None, None]
    is_used = wishes > ((jnp.cumsum(ranked, axis=0) - 1) / counts).max(axis=0, keepdims=True)
    total = functools.partial(jnp.sum, axis=0, keepdims=True, where=is_used)
    return jnp.where(is_used, wishes - (total(wishes) - 1) / total(jnp.ones_like(wishes)), 0)
