"""The problem of minimising a mean loss on linear scores, plus a ridge penalty."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.dataset import replace_rows
from jaxsl.core.pytree import Pytree
from jaxsl.linalg.basis import find_basis
from jaxsl.linalg.conjugate import conjugate_gradients
from jaxsl.linalg.design import Design
from jaxsl.linalg.sparse_design import SparseDesign, curvature_gram
from jaxsl.losses.base import mean_loss, unusable_rows
from jaxsl.runtime.batching import select
from jaxsl.runtime.limits import require_row_room
from jaxsl.runtime.precision import inner, poison_unless
from jaxsl.solvers.function import MAX_DENSE_HESSIAN
from jaxsl.solvers.linear.rows import RowLoss, Sizes, weighted
from jaxsl.solvers.point import Point

_CHEAP_PRODUCTS = 2**27


class Centring(Pytree):
    """What was subtracted from the columns and from y, which moves only the intercept."""

    columns: Array
    response: Array

    def to_user(self, x: Array) -> Array:
        return x.at[0].add(self.response - self.columns @ x[1:])

    def from_user(self, x: Array) -> Array:
        return x.at[0].add(self.columns @ x[1:] - self.response)


class LinearProblem(Pytree):
    """Minimise `sum(shares * loss(design @ x + offset, y)) + sum(ridge * x**2) / 2`.

    `x` is (columns, K), with any intercept in its first row.

    Attributes:
        offset: (n, 1), (n, K) or None.
        ridge: one entry for each column.
        centring: None without an intercept.
        valid: False makes the start NaN, so that a bad entry does not hold up its batch.
    """

    design: Design
    rows: RowLoss
    y: Array
    shares: Array
    offset: Array | None
    ridge: Array
    centring: Centring | None
    valid: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.design.n_columns, self.rows.n_outputs

    @property
    def n_parameters(self) -> int:
        return self.design.n_columns * self.rows.n_outputs

    def has_cheap_hessian(self, allowance: int = 1) -> bool:
        """Whether forming and factorising it, as for a dense design, takes only milliseconds."""
        size = self.n_parameters
        return max(self.design.n_rows, size) * size**2 <= allowance * _CHEAP_PRODUCTS

    def chunk_size(self, shares_design: bool) -> int:
        """How many entries of a batch to solve at once: what fits in cache, or else in memory."""
        design = self.design
        if isinstance(design, SparseDesign) and not self.has_cheap_hessian():
            return 1  # Sparse products share no work, so a batch would only wait for its slowest.
        cost = design.n_rows * (self.n_parameters if design.is_one_block else self.rows.n_outputs)
        cost += self.n_parameters**2
        in_cache = max(64, 2**20 // cost) if shares_design else max(8, 2**15 // cost)
        in_memory = max(1, 2**26 // cost)
        is_cached = design.is_one_block and jax.default_backend() == "cpu"
        return min(in_cache, in_memory) if is_cached else in_memory

    def to_user(self, x: Array) -> Array:
        return x if self.centring is None else self.centring.to_user(x)

    def from_user(self, x: Array) -> Array:
        return x if self.centring is None else self.centring.from_user(x)

    def take(self, rows: Array, shares: Array) -> Self:
        y, offset = jax.tree.map(lambda array: array[rows], (self.y, self.offset))
        return self.replace(design=self.design.take(rows), y=y, shares=shares, offset=offset)

    def scores(self, x: Array) -> Array:
        return with_offset(self.design.per_row(lambda block: block.matvec(x)), self.offset)

    def penalty(self, x: Array) -> Array:
        return inner(x, self.ridge[:, None] * x) / 2

    def value(self, x: Array) -> Array:
        losses = jax.vmap(self.rows)(self.scores(x), self.y)
        return weighted(self.shares, losses).sum() + self.penalty(x)

    def point(self, x: Array) -> Point:
        return self.evaluate(x)[0]

    def evaluate(self, x: Array) -> tuple[Point, Sizes]:
        """The value and the gradient, in one read of the design."""

        def visit(block: Design, shares: Array, rows: Any) -> tuple[Array, Array, Sizes]:
            y, offset = rows
            scores = with_offset(block.matvec(x), offset)
            terms = self.rows.terms(scores, y, shares)
            return terms.value.sum(), block.rmatvec(terms.slope), Sizes.of(terms, scores, shares)

        loss, gradient, sizes = self.design.total(visit, self.shares, (self.y, self.offset))
        return self.penalised(x, loss, gradient, sizes), sizes

    def penalised(self, x: Array, loss: Array, gradient: Array, sizes: Sizes) -> Point:
        penalty, gradient = self.penalty(x), gradient + self.ridge[:, None] * x
        return Point(x, loss + penalty, gradient, sizes.value + penalty, jnp.abs(gradient).max())

    def textbook_start(self, init: Array | None) -> Array:
        """`init`, or zero in the user's coordinates."""
        zero = self.from_user(jnp.zeros(self.shape, self.design.dtype))
        return poison_unless(self.valid, zero if init is None else init)

    def informed_start(self, init: Array | None) -> Array:
        """The best constant score that the loss knows of, or `init` if that is better."""
        x = jnp.zeros(self.shape, self.design.dtype)
        if self.design.intercept:
            level = self.rows.loss.constant_score(self.y, self.shares)
            x = x if level is None else x.at[0].set(jnp.where(jnp.isfinite(level), level, 0))
            if self.offset is not None:
                x = x.at[0].add(-weighted(self.shares, self.offset).sum(axis=0))
        if init is not None:
            warm, cold = lax.map(self.value, jnp.stack([init, x]))
            x = select(jnp.isfinite(warm) & ~(cold < warm), init, x)
        return poison_unless(self.valid, x)

    def objective(self, x: Array) -> Array:
        """`value`, safe to differentiate in every leaf."""
        return mean_loss(
            self.rows.loss, self._shaped_scores(x), self.y, self.shares
        ) + self.penalty(x)

    def solve_hessian(self, x: Array, vector: Array) -> Array:
        """Solve with the observed Hessian at `x`, differentiably."""
        curvature = self.rows.pin_shifts(self.curvature(x))
        if self.n_parameters > MAX_DENSE_HESSIAN:
            return self.solve_by_products(curvature, vector)
        basis = find_basis(*lax.stop_gradient((self.design, self.shares, self.ridge)))
        hessian = curvature_gram(self.design.replace(basis=basis.matrix), curvature)
        penalty = basis.matrix.T @ (self.ridge[:, None] * basis.matrix)
        penalty += jnp.diag(jnp.where(basis.kept, 0, jnp.ones_like(self.ridge)))
        hessian += jnp.kron(penalty, jnp.eye(x.shape[1], dtype=x.dtype))
        solution = jnp.linalg.solve(hessian, (basis.matrix.T @ vector).ravel())
        return basis.matrix @ solution.reshape(x.shape)

    def curvature(self, x: Array) -> Array:
        """Each row's share of the Hessian in its scores, safe to differentiate: (n, K, K)."""
        work, shape = "The derivative would hold {} curvatures", (len(self.y), *2 * x.shape[1:])
        require_row_room(work, shape, self.design.values, "use fewer rows or classes", copies=2)
        scores = self._shaped_scores(x)
        unusable = unusable_rows(self.rows.loss, scores, self.y, self.shares)
        scores, y = (replace_rows(unusable, array, self.shares) for array in (scores, self.y))
        return self.shares[:, None, None] * self.rows.derivatives(scores.reshape(len(y), -1), y)[2]

    def _shaped_scores(self, x: Array) -> Array:
        return self.scores(x).reshape(len(self.y), *self.rows.score_shape)

    def solve_by_products(self, curvature: Array, vector: Array, free: Any = True) -> Array:
        """Solve with the Hessian that has this `curvature`, on the `free` coefficients alone."""

        def product(v: Array) -> Array:
            change = self.design.matvec(v)
            rows = jnp.einsum("nkl,nl->nk", curvature, change)
            return self.design.rmatvec(rows) + self.ridge[:, None] * v

        own = jnp.abs(jnp.diagonal(curvature, axis1=1, axis2=2))
        diagonal = self.design.absolute_moment(own, 2) + self.ridge[:, None]
        return conjugate_gradients(product, vector, lax.stop_gradient(jnp.where(free, diagonal, 0)))


def with_offset(scores: Array, offset: Array | None) -> Array:
    return scores if offset is None else scores + offset
