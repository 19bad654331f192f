"""The problem of minimising a mean loss on linear scores, plus a ridge penalty."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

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
from jaxsl.losses.regression import Squared
from jaxsl.runtime.batching import after, select
from jaxsl.runtime.limits import check_memory, check_row_memory, entries_that_fit
from jaxsl.runtime.placement import on_cpu
from jaxsl.runtime.precision import inner, nan_unless
from jaxsl.solvers.function import MAX_DENSE_HESSIAN, Point
from jaxsl.solvers.glm.rows import RowLoss, Sizes, Terms, weighted

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

# Two cores take a few milliseconds over this many multiplications.
_CHEAP_PRODUCTS = 2**27
# The numbers, and the fewest entries, in a chunk of a batch. These were the quickest on a CPU.
_CACHED_SHARED = (2**20, 64)
_CACHED_APART = (2**15, 8)
_NUMBERS_IN_MEMORY = 2**26


class Evaluation(NamedTuple):
    """What one pass over the rows gives. All of it but the penalty adds up over sets of rows.

    Attributes:
        hessian: the sum of whatever was asked for by that name.
        rows: likewise, arrays with an entry for each row.
    """

    point: Point
    sizes: Sizes
    hessian: Any
    rows: Any


class Centring(Pytree):
    """What was subtracted from the columns and from y, which moves only the intercept."""

    columns: Array
    response: Array

    def to_user(self, x: Array) -> Array:
        return x.at[0].add(self.response - self.columns @ x[1:])

    def from_user(self, x: Array) -> Array:
        return x.at[0].add(self.columns @ x[1:] - self.response)


class LinearProblem(Pytree):
    """Minimise `sum(weights * loss(design @ x + offset, y)) + sum(ridge * x**2) / 2`.

    `x` is (columns, K), with any intercept in its first row.

    Attributes:
        weights: they sum to one.
        offset: it has one column, or K.
        centring: None without an intercept.
        valid: False makes the start NaN, so that a bad entry does not hold up its batch.
    """

    design: Design
    rows: RowLoss
    y: Array
    weights: Float[Array, "rows"]
    offset: Float[Array, "rows #K"] | None
    ridge: Float[Array, "columns"]
    centring: Centring | None
    valid: Bool[Array, ""]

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
        if not on_cpu():
            cost += 0 if design.is_one_block else design.block_rows * self.n_parameters
            return entries_that_fit(cost * design.dtype.itemsize)
        numbers, fewest = _CACHED_SHARED if shares_design else _CACHED_APART
        in_cache = max(fewest, numbers // cost)
        in_memory = max(1, _NUMBERS_IN_MEMORY // cost)
        return min(in_cache, in_memory) if design.is_one_block else in_memory

    def with_block_size(self) -> Self:
        """Read in blocks that are short enough for each row's curvature and weighted copies."""
        n_outputs = self.rows.n_outputs
        if n_outputs == 1:
            return self
        if type(self.rows.loss) is not Squared:
            remedy = "use fewer classes or outputs, or LDA"
            work = "The fit would hold {} scores"
            shape = self.design.n_rows, n_outputs
            check_row_memory(work, shape, self.design.values, remedy, copies=3)
            work = "Each row would have a {} curvature"
            check_memory(work, (n_outputs, n_outputs), self.design.dtype, remedy, copies=2)
        # A Hessian takes a copy of the row for each score.
        width = self.design.n_columns if self.n_parameters <= MAX_DENSE_HESSIAN else 0
        scratch = n_outputs * max(n_outputs, width)
        return self.replace(design=self.design.replace(row_scratch=scratch))

    def to_user(self, x: Array) -> Array:
        return x if self.centring is None else self.centring.to_user(x)

    def from_user(self, x: Array) -> Array:
        return x if self.centring is None else self.centring.from_user(x)

    def take(self, rows: Array, weights: Array) -> Self:
        y, offset = jax.tree.map(lambda array: array[rows], (self.y, self.offset))
        return self.replace(design=self.design.take(rows), y=y, weights=weights, offset=offset)

    def scores(self, x: Float[Array, "columns K"]) -> Float[Array, "rows K"]:
        return with_offset(self.design.per_row(lambda block: block.matvec(x)), self.offset)

    def penalty(self, x: Array) -> Array:
        return inner(x, self.ridge[:, None] * x) / 2

    def value(self, x: Array) -> Array:
        return self.rows.values(self.scores(x), self.y, self.weights).sum() + self.penalty(x)

    def evaluate(
        self,
        x: Float[Array, "columns K"],
        hessian: Callable[[Design, Terms], Any] | None = None,
        rows: Callable[[Array, Terms], Any] | None = None,
    ) -> Evaluation:
        """The value and the gradient, and any curvature, in one read of the design.

        Args:
            hessian: gives a block's part of the loss's Hessian, or of a summary of it.
            rows: gives what to keep of each row, from a block's scores and terms.
        """

        def visit(block: Design, weights: Array, own: Any) -> tuple[Any, Any]:
            y, offset = own
            scores = with_offset(block.matvec(x), offset)
            terms = self.rows.terms(scores, y, weights)
            sizes = Sizes.of(terms, scores, weights)
            curvature = hessian and hessian(block, terms)
            totals = terms.value.sum(), block.rmatvec(terms.slope), sizes, curvature
            return totals, rows and rows(scores, terms)

        totals, kept = self.design.scan(visit, self.weights, (self.y, self.offset))
        loss, gradient, sizes, curvature = totals
        penalty = self.penalty(x)
        gradient += self.ridge[:, None] * x
        point = Point(x, loss + penalty, gradient, sizes.value + penalty, jnp.abs(gradient).max())
        return Evaluation(point, sizes, curvature, kept)

    def block_hessian(self, block: Design, terms: Terms) -> Float[Array, "size size"]:
        """For `evaluate`: the whole Hessian, with curvature along a shift that the loss ignores."""
        return block.block_gram(self.rows.pin_shifts(terms.curvature))

    def row_curvatures(self, x: Array, damping: Array | None = None) -> Float[Array, "rows"]:
        """Each row's weight in the Hessian, averaged over its scores."""

        def curvatures(_: Array, terms: Terms) -> Array:
            terms = terms if damping is None else terms.damped(damping)
            return jnp.abs(terms.diagonal).mean(axis=1)

        return self.evaluate(x, rows=curvatures).rows

    def in_coordinates(self, design: Design) -> Self:
        """The loss alone, on the same matrix in another basis."""
        return self.replace(design=design, ridge=jnp.zeros_like(self.ridge), centring=None)

    def textbook_start(self, init: Array | None) -> Array:
        """`init`, or zero in the user's coordinates."""
        zero = self.from_user(jnp.zeros(self.shape, self.design.dtype))
        return nan_unless(self.valid, zero if init is None else init)

    def informed_start(self, init: Array | None) -> Array:
        """The best constant score that the loss knows of, or `init` if that is better."""
        x = jnp.zeros(self.shape, self.design.dtype)
        if self.design.intercept:
            level = self.rows.loss.constant_score(self.y, self.weights)
            x = x if level is None else x.at[0].set(jnp.where(jnp.isfinite(level), level, 0))
            if self.offset is not None:
                x = x.at[0].add(-weighted(self.weights, self.offset).sum(axis=0))
        if init is not None:
            warm, cold = lax.map(self.value, jnp.stack([init, x]))
            x = select(jnp.isfinite(warm) & ~(cold < warm), init, x)
        return nan_unless(self.valid, x)

    def objective(self, x: Array) -> Array:
        """`value`, safe to differentiate in every leaf."""
        return mean_loss(
            self.rows.loss, self._shaped_scores(x), self.y, self.weights
        ) + self.penalty(x)

    def solve_hessian(self, x: Array, vector: Array) -> Array:
        """Solve with the observed Hessian at `x`, differentiably."""
        curvature = self.rows.pin_shifts(self.curvature(x))
        if self.n_parameters > MAX_DENSE_HESSIAN:
            return self.solve_by_products(curvature, vector)
        basis = find_basis(*lax.stop_gradient((self.design, after(x, self.weights), self.ridge)))
        hessian = curvature_gram(self.design.replace(basis=basis.matrix), curvature)
        penalty = basis.matrix.T @ (self.ridge[:, None] * basis.matrix)
        penalty += jnp.diag(jnp.where(basis.kept, 0, jnp.ones_like(self.ridge)))
        hessian += jnp.kron(penalty, jnp.eye(x.shape[1], dtype=x.dtype))
        solution = jnp.linalg.solve(hessian, (basis.matrix.T @ vector).ravel())
        return basis.matrix @ solution.reshape(x.shape)

    def curvature(self, x: Array) -> Array:
        """Each row's share of the Hessian in its scores, safe to differentiate: (n, K, K)."""
        work = "The derivative would hold {} curvatures"
        shape = (len(self.y), *2 * x.shape[1:])
        check_row_memory(work, shape, self.design.values, "use fewer rows or classes", copies=2)
        return self.weights[:, None, None] * self.rows.derivatives(*self.usable_rows(x))[2]

    def usable_rows(self, x: Array) -> tuple[Float[Array, "rows K"], Array]:
        """The scores and y, with a live row in place of each deleted one that holds NaN."""
        scores = self._shaped_scores(x)
        unusable = unusable_rows(self.rows.loss, scores, self.y, self.weights)
        scores, y = (replace_rows(unusable, array, self.weights) for array in (scores, self.y))
        return scores.reshape(len(y), -1), y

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
