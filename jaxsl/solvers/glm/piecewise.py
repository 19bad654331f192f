"""A linear problem with a piecewise-linear loss, as a linear or quadratic program.

Minimise `sum(weights * t) + |root @ u|^2 / 2`, where each term's `t` is at least each of its
pieces. Arrays over pieces are (pieces, terms, rows), so that arithmetic runs along the rows.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.dataset import replace_rows
from jaxsl.core.model import Task
from jaxsl.core.pytree import Pytree
from jaxsl.linalg.basis import Basis
from jaxsl.linalg.design import ByColumn, Design
from jaxsl.linalg.far_rows import FAR, usual_sizes
from jaxsl.linalg.sampling import typical_row
from jaxsl.linalg.sparse_design import SparseDesign, curvature_gram
from jaxsl.runtime.batching import any_entry
from jaxsl.runtime.precision import epsilon, inner, safe_divide
from jaxsl.solvers.glm.problem import LinearProblem, with_offset

# A Hessian that is right to this does not slow the method.
_HARMLESS_ERROR = 1e-10
# The most numbers in a design that is copied to be read faster.
_MAX_WRITTEN_OUT = 2**22
# A loss above this many typical ones is an outlier's.
_OUTLYING = 10
# A gradient within this share of the terms that it sums may be only their errors.
_BALANCED = 1e-3


class Pieces(Pytree):
    """`problem` in terms of its pieces, with the measures that a duality gap is made of.

    Attributes:
        design: the problem's design, in whatever coordinates the solver steps.
    """

    problem: LinearProblem
    design: Design

    @staticmethod
    def of_problem(problem: LinearProblem) -> "Pieces":
        mask = functools.partial(replace_rows, problem.weights == 0, weights=problem.weights)
        y, offset = jax.tree.map(mask, (problem.y, problem.offset))
        return Pieces(problem.replace(y=y, offset=offset), problem.design)

    @property
    def live(self) -> Array:
        return self.problem.weights[None, None] > 0

    def mean(self, array: Array) -> Array:
        """The weighted mean over rows, summed over any other axes."""
        return inner(self.problem.weights, array.reshape(-1, array.shape[-1]).sum(axis=0))

    def scores(self, u: Array) -> Array:
        """Before any offset, and zero on deleted rows: (rows, K)."""
        design = self.design.replace(basis=None)
        basis = self.design.basis
        x = u if basis is None else basis @ u
        scores = design.per_row(lambda block: block.matvec(x))
        return jnp.where(self.problem.weights[:, None] > 0, scores, 0)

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

    def relative(
        self, gap: Array, scores: Array, pieces: Array, penalty: Array, typical: Array
    ) -> Array:
        """A gap as a fraction of the objective.

        The losses are cut off, or one huge outlier would hide it. In an exact fit it is measured
        against the rounding of the scores.
        """
        losses = largest(pieces)
        # A row well inside a flat piece has no loss to round, however large its score.
        sizes = jnp.abs(scores).T
        is_near = pieces >= losses - epsilon(gap) ** 0.5 * sizes.max(axis=0)[None, None]
        matters = jnp.any(is_near & (pieces != 0), axis=(0, 1)) | (is_near.sum(axis=0) > 1).any(0)
        rounding = 2 * epsilon(gap) * self.mean(jnp.where(matters[None], sizes, 0))
        size = self.mean(jnp.minimum(losses, _OUTLYING * typical)) + penalty
        size = jnp.maximum(size, rounding / gap_tolerance(gap))
        return safe_divide(jnp.minimum(gap, self.mean(losses) + penalty), size)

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

    def mixed_slopes(self, scores: Array, mixture: Array) -> Array:
        """Each row's subgradient, where every term is this `mixture` of its pieces: (rows, K)."""
        return jax.vjp(self.pieces, scores)[1](mixture)[0]

    def slack(self, pieces: Array, mixture: Array, rounding: Array) -> Array:
        """How far the mixture is below the loss, where that is more than a row's `rounding`."""
        return self.mean(mixture * (largest(pieces) - pieces - rounding[None, None]).clip(0))

    def _row_pieces(self, score: Array, y: Array) -> Array:
        rows: Any = self.problem.rows
        pieces = rows.loss.pieces(score.reshape(rows.score_shape), y)
        return pieces.reshape(len(pieces), -1)


class Program(Pieces):
    """`problem` in the coordinates `u` of a basis.

    Attributes:
        root: the square root of the ridge penalty.
        column_sizes: roughly the norms of the problem's own columns.
    """

    root: Array
    column_sizes: Array

    @classmethod
    def of(cls, problem: LinearProblem, basis: Basis) -> Self:
        root = jnp.sqrt(problem.ridge)[:, None] * basis.matrix
        sizes = jnp.abs(basis.inverse).max(axis=0)
        design = basis.express(problem.design)
        is_dense = not isinstance(design, SparseDesign)
        if is_dense and not design.is_one_block and design.values.size <= _MAX_WRITTEN_OUT:
            # Each step reads it seven times. Left unrotated, one copy serves a whole batch.
            design = ByColumn(problem.design.dense().T, basis=basis.matrix)
        return cls(Pieces.of_problem(problem).problem, design, root, sizes)

    def penalty(self, u: Array) -> Array:
        return jnp.sum((self.root @ u) ** 2) / 2

    def change(self, direction: Array) -> Array:
        """What a step does to the pieces."""
        return self.change_in_scores(self.scores(direction))

    def change_in_scores(self, change: Array) -> Array:
        """What a (rows, K) change in the scores does to the pieces."""
        return (self.slopes() * change.T[:, None, None]).sum(axis=0)

    def gradient(self, u: Array, multipliers: Array) -> Array:
        """The gradient of the Lagrangian, in which each term is a mixture of its pieces."""
        gradient = self.design.replace(basis=None).total(
            lambda block, weights, rows: block.rmatvec(weights[:, None] * rows),
            self.problem.weights,
            self._row_slopes(multipliers),
        )
        gradient = gradient if self.design.basis is None else self.design.basis.T @ gradient
        return gradient + self.root.T @ (self.root @ u)

    def imbalance(self, x: Array, multipliers: Array) -> Array:
        """The largest gradient in a column of the problem's own, for an entry of its usual size.

        Whitening shrinks a column by its farthest row, and so hides a gradient from the others.
        """
        problem = self.problem

        def visit(block: Design, weights: Array, rows: Array) -> tuple[Array, Array]:
            slopes = weights[:, None] * rows
            return block.rmatvec(slopes), block.absolute_moment(jnp.abs(slopes), 1)

        gradient, terms = problem.design.total(
            visit, problem.weights, self._row_slopes(multipliers)
        )
        excess = jnp.abs(gradient + problem.ridge[:, None] * x) - _BALANCED * terms
        sizes = usual_sizes(problem.design, problem.weights)
        is_shrunk = self.column_sizes > FAR * sizes
        return jnp.where(is_shrunk[:, None], excess / sizes[:, None], 0).max()

    def hessian(self, factors: Array) -> Array:
        """The Hessian, where each row's curvature in its scores is the square of its `factors`."""
        n_outputs = len(factors)
        if n_outputs == 1:
            curvature = over_pieces(factors[0] ** 2).reshape(-1, 1, 1)
        else:
            curvature = jnp.einsum("kptn,lptn->nkl", factors, factors)
        if self._ignores_shifts:
            curvature += jnp.trace(curvature, axis1=1, axis2=2)[:, None, None] / n_outputs**2

        penalty = jnp.kron(self.root.T @ self.root, jnp.eye(n_outputs, dtype=factors.dtype))
        return self._gram(curvature) + penalty

    def without_shifts(self, u: Array) -> Array:
        return u - u.mean(axis=1, keepdims=True) if self._ignores_shifts else u

    def _row_slopes(self, multipliers: Array) -> Array:
        rows = jax.vmap(lambda slopes: over_pieces(slopes * multipliers).sum(axis=0), out_axes=1)
        return rows(self.slopes())

    def _gram(self, curvature: Array) -> Array:
        gram = functools.partial(
            curvature_gram, curvature=self.problem.weights[:, None, None] * curvature
        )
        matrix = self.design.basis
        if matrix is None:
            return gram(self.design)

        def rotated_afterwards() -> Array:
            identity = jnp.eye(curvature.shape[1], dtype=matrix.dtype)
            rotation = jnp.kron(self.column_sizes[:, None] * matrix, identity)
            scale = safe_divide(1, self.column_sizes)
            return rotation.T @ gram(self.design.replace(basis=None), scale=scale) @ rotation

        # Rotating every row doubles the cost, and saves digits only on collinear columns.
        inflation = jnp.max(jnp.abs(self.column_sizes[:, None] * matrix)) ** 2
        loses_digits = inflation > max(2, _HARMLESS_ERROR / epsilon(matrix))
        rotated = self.problem.design.replace(basis=matrix)
        return lax.cond(any_entry(loses_digits), lambda: gram(rotated), rotated_afterwards)

    @property
    def _ignores_shifts(self) -> bool:
        return self.problem.rows.loss.task is Task.MULTICLASS


def over_pieces(parts: Iterable[Array], combine: Callable[..., Array] = jnp.add) -> Array:
    """Fold the first axis away. Unlike a reduction, this fuses with its neighbours."""
    return functools.reduce(combine, parts)


def largest(pieces: Array) -> Array:
    return over_pieces(pieces, jnp.maximum)[None]


def spread(pieces: Array) -> Array:
    return largest(pieces) + largest(-pieces)


def nearest_mixture(multipliers: Array, pieces: Array, width: Array) -> Array:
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


def gap_tolerance(like: Array) -> float:
    return 1e-8 if like.dtype == jnp.float64 else 1e-4
