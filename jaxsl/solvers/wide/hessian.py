"""A linear problem's Hessian, as a product."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.linalg.design import Design
from jaxsl.runtime.precision import epsilon, safe_divide
from jaxsl.solvers.linear.damping import damped_curvature
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.linear.rows import Sizes, Terms, weighted

Map = Callable[[Array], Array]
# Each row's loss and its slopes, at (n, K) scores.
RowModel = Callable[[Array], tuple[Array, Array]]


class Rows(NamedTuple):
    """The rows' weighted terms at some scores, in (n, K) arrays: none is (n, K, K).

    Attributes:
        bend: what a change in the scores does to the slopes.
    """

    value: Array
    slope: Array
    diagonal: Array
    bend: Map
    model: RowModel

    @classmethod
    def at(cls, model: RowModel, scores: Array, shares: Array) -> Self:
        slope, linear, value = jax.linearize(lambda s: model(s)[::-1], scores, has_aux=True)

        def bend(change: Array) -> Array:
            return weighted(shares, linear(change))

        def own_curvature(unit: Array) -> Array:
            return (bend(jnp.broadcast_to(unit, scores.shape)) * unit[None]).sum(axis=1)

        terms = weighted(shares, value), weighted(shares, slope)
        if scores.shape[1] == 1:
            diagonal = bend(jnp.ones_like(scores))
            return cls(*terms, diagonal, lambda change: diagonal * change, model)
        diagonal = lax.map(own_curvature, jnp.eye(scores.shape[1], dtype=scores.dtype)).T
        return cls(*terms, diagonal, bend, model)

    def stiffened(self, extra: Array) -> "Rows":
        return self._replace(
            diagonal=self.diagonal + extra, bend=lambda c: self.bend(c) + extra * c
        )

    def damped(self, damping: Array) -> "Rows":
        """With the damping of the dense solvers. A row where the loss is concave is straight."""

        def one_output(slope: Array, diagonal: Array) -> Array:
            terms = Terms(self.value, slope[:, None], jnp.maximum(diagonal, 0)[:, None, None])
            return damped_curvature(terms, damping)[:, 0, 0]

        return self.stiffened(jax.vmap(one_output, 1, 1)(self.slope, self.diagonal) - self.diagonal)

    def sizes(self, scores: Array, shares: Array) -> Sizes:
        return Sizes.of_parts(self.value, self.slope, self.diagonal, scores, shares)


def smooth_model(problem: LinearProblem) -> RowModel:
    return lambda scores: jax.vmap(jax.value_and_grad(problem.rows))(scores, problem.y)


class Hessian(NamedTuple):
    """The Hessian in coordinates `u` where the columns are centred on their weighted means.

    That moves only the intercept, and parts it from the columns, so that a diagonal can stand for
    the whole.

    Attributes:
        means: zero for the intercept itself, and for every column if there is none.
        loss_diagonal: the diagonal, without the ridge penalty.
    """

    problem: LinearProblem
    rows: Rows
    means: Array
    loss_diagonal: Array

    @classmethod
    def of(cls, problem: LinearProblem, rows: Rows) -> Self:
        design = problem.design
        squares = _down_columns(design, rows.diagonal, lambda b, w: b.absolute_moment(w, 2))
        if not design.intercept:
            return cls(problem, rows, jnp.zeros_like(squares[:, :1]), squares)
        sums = _transposed(design, rows.diagonal.sum(axis=1, keepdims=True))
        means = safe_divide(sums, sums[:1]).at[0].set(0)
        explained = safe_divide(means * sums, squares.sum(axis=1, keepdims=True))
        return cls(problem, rows, means, squares * (1 - explained).clip(64 * epsilon(squares)))

    @property
    def diagonal(self) -> Array:
        return self.loss_diagonal + self.problem.ridge[:, None]

    def step_of(self, u: Array) -> Array:
        """The change in the problem's own coordinates."""
        if not self.problem.design.intercept:
            return u
        return u.at[0].add(-self.means[:, 0] @ u)

    def centred(self, gradient: Array) -> Array:
        """A gradient in `u`, from one in the problem's own coordinates."""
        return gradient - self.means * gradient[:1]

    def times(self, u: Array) -> tuple[Array, Array]:
        """The product, and what `u` does to the scores."""
        design, step = self.problem.design, self.step_of(u)
        change = design.per_row(lambda block: block.matvec(step))
        change = jnp.where(self.problem.shares[:, None] > 0, change, 0)
        product = self.centred(_transposed(design, self.rows.bend(change)))
        return product + self.problem.ridge[:, None] * u, change


def gradient_of(problem: LinearProblem, slopes: Array, x: Array) -> Array:
    """The gradient at `x`, from the rows' weighted slopes there."""
    return _transposed(problem.design, slopes) + problem.ridge[:, None] * x


def _transposed(design: Design, rows: Array) -> Array:
    """`design.rmatvec(rows)`, in the blocks that the design likes."""
    return _down_columns(design, rows, lambda block, rows: block.rmatvec(rows))


def _down_columns(design: Design, rows: Array, total: Callable[[Design, Array], Array]) -> Array:
    everything = jnp.ones(len(rows), rows.dtype)
    return design.total(lambda b, is_new, part: total(b, is_new[:, None] * part), everything, rows)
