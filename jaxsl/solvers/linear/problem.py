"""The problem of minimising a mean loss on linear scores, plus a penalty."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.dataset import replace_rows
from jaxsl.core.model import Task
from jaxsl.core.pytree import Pytree
from jaxsl.linalg.basis import column_scales, find_basis
from jaxsl.linalg.cholesky import plus_diagonal, solve_symmetric
from jaxsl.linalg.conjugate import conjugate_gradients
from jaxsl.linalg.design import Design
from jaxsl.linalg.sparse_design import SparseDesign, curvature_gram
from jaxsl.losses.base import mean_loss, unusable_rows
from jaxsl.penalties.separable import Separable
from jaxsl.runtime.batching import after, by_batching, select
from jaxsl.runtime.chunks import entries_at_once
from jaxsl.runtime.limits import check_memory, check_row_memory
from jaxsl.runtime.placement import on_cpu
from jaxsl.runtime.precision import inner, nan_unless, where
from jaxsl.solvers.function import MAX_DENSE_HESSIAN, Point
from jaxsl.solvers.linear.rows import SCORE_SHARE, RowLoss, Sizes, Terms, weighted

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

T = TypeVar("T")

# Two cores take a few milliseconds over this many multiplications.
_CHEAP_PRODUCTS = 2**27
# From this many rows, a block's gradients cost more to repeat than to keep.
_LONG_BLOCK_ROWS = 4096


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


@jax.jit
def _with_intercept_moved(x: Array, by: Centring) -> Array:
    return jnp.concatenate([x[:1] + (by.response - by.columns @ x[1:])[None], x[1:]])


class LinearProblem(Pytree):
    """Minimise `sum(weights * loss(design @ x + offset, y)) + penalty(x)`.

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
    penalty: Separable
    centring: Centring | None
    valid: Bool[Array, ""]

    @property
    def shape(self) -> tuple[int, int]:
        return self.design.n_columns, self.rows.n_outputs

    @property
    def n_parameters(self) -> int:
        return self.design.n_columns * self.rows.n_outputs

    @property
    def has_blocks_for_one_fit(self) -> bool:
        """Whether it is of one output, with a dense design that a CPU reads in blocks."""
        is_in_blocks = type(self.design) is Design and not self.design.is_one_block
        return is_in_blocks and self.shape[1] == 1 and on_cpu()

    def has_cheap_hessian(self, allowance: int = 1) -> bool:
        """Whether forming and factorising it, as for a dense design, takes only milliseconds."""
        size = self.n_parameters
        return max(self.design.n_rows, size) * size**2 <= allowance * _CHEAP_PRODUCTS

    def chunk_size(self, _: Any, is_mapped: LinearProblem, __: Any) -> int:
        """For `in_chunks`, of a function that takes a solver, this problem and a start."""
        design, size = self.design, self.n_parameters
        if isinstance(design, SparseDesign) and not self.has_cheap_hessian():
            return 1  # Sparse products share no work, so a batch would only wait for its slowest.
        numbers = design.n_rows * (size if design.is_one_block else self.shape[1]) + size**2
        numbers += 0 if design.is_one_block or on_cpu() else design.block_rows * size
        own = any(jax.tree.leaves(is_mapped.design.values)) if design.is_one_block else None
        return entries_at_once(numbers, design.dtype, has_own_data=own)

    def with_block_size(self) -> Self:
        """Read in blocks that are short enough for each row's curvature and weighted copies."""
        n_outputs = self.rows.n_outputs
        if n_outputs == 1:
            return self
        if not self.rows.loss.is_quadratic:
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

    def read_alone(
        self, read: Callable[..., T], blocks: Callable[[Design], Design], *args: Any
    ) -> T:
        """`read(self, *args)`, in other `blocks` where no `vmap` makes a batch of it."""
        if not self.has_blocks_for_one_fit:
            return read(self, *args)

        def alone(problem: LinearProblem, *args: Any) -> T:
            return read(problem.replace(design=blocks(problem.design)), *args)

        return by_batching(alone, jax.jit(read), self, *args)

    def to_user(self, x: Array) -> Array:
        return x if self.centring is None else _with_intercept_moved(x, self.centring)

    def from_user(self, x: Array) -> Array:
        back = jax.tree.map(jnp.negative, self.centring)
        return x if back is None else _with_intercept_moved(x, back)

    def gradient_to_user(self, gradient: Array) -> Array:
        if self.centring is None:
            return gradient
        moved = gradient[1:] + self.centring.columns[:, None] * gradient[:1]
        return jnp.concatenate([gradient[:1], moved])

    def take(self, rows: Array, weights: Array) -> Self:
        y, offset = jax.tree.map(lambda array: array[rows], (self.y, self.offset))
        return self.replace(design=self.design.take(rows), y=y, weights=weights, offset=offset)

    def moves(self, step: Float[Array, "columns K"]) -> Float[Array, "rows K"]:
        """What a step does to the scores."""
        return self.design.per_row(lambda block: block.matvec(step))

    def scores(self, x: Float[Array, "columns K"]) -> Float[Array, "rows K"]:
        return with_offset(self.moves(x), self.offset)

    def value(self, x: Array) -> Array:
        loss = self.rows.values(self.scores(x), self.y, self.weights).sum()
        return loss + self.penalty.value(x)

    def smooth_model(self, scores: Array) -> tuple[Array, Array]:
        """Each row's loss and its gradient, unweighted."""
        return self.rows.with_gradients(scores, self.y)

    def rise(self, x: Array, step: Array) -> tuple[Array, Array, Array]:
        """The smooth penalty's value, slope and curvature along a step."""
        product = self.penalty.smooth_gradient(step)
        return self.penalty.smooth_value(x), inner(product, x), inner(product, step)

    def evaluate(
        self,
        x: Float[Array, "columns K"],
        hessian: Callable[[Design, Terms], Any] | None = None,
        rows: Callable[[Array, Terms], Any] | None = None,
    ) -> Evaluation:
        """The smooth part's value and gradient, and any curvature, in one read of the design.

        Args:
            hessian: gives a block's part of the loss's Hessian, or of a summary of it.
            rows: gives what to keep of each row, from a block's scores and terms.
        """

        def visit(block: Design, weights: Array, own: Any) -> tuple[Any, Any]:
            y, offset = own
            scores = with_offset(block.matvec(x), offset)
            terms = self.rows.terms(scores, y, weights)
            sizes = Sizes.of(terms, scores, weights)
            value = terms.value.sum()
            if self.rows.loss.is_likelihood and self.rows.loss.task is not Task.REGRESSION:
                sizes = sizes._replace(value=jnp.abs(value))  # No row's loss is negative.
            curvature = hessian and hessian(block, terms)
            gradients = terms.gradient
            if self.shape[1] == 1 and _LONG_BLOCK_ROWS <= len(weights) < len(self.weights):
                # Or XLA works them out twice: for the intercept, and for the other columns.
                gradients = lax.optimization_barrier(gradients[:, 0])[:, None]
            totals = value, block.rmatvec(gradients), sizes, curvature
            return totals, rows and rows(scores, terms)

        totals, kept = self.design.scan(visit, self.weights, (self.y, self.offset))
        loss, gradient, sizes, curvature = totals
        penalty = self.penalty.smooth_value(x)
        gradient += self.penalty.smooth_gradient(x)
        point = Point(x, loss + penalty, gradient, sizes.value + penalty, jnp.abs(gradient).max())
        return Evaluation(point, sizes, curvature, kept)

    def gradient_at(self, x: Array) -> Point:
        """`evaluate` with no second derivatives. `optimality` sums the rows' gradients."""

        def visit(block: Design, weights: Array, own: Any) -> tuple[Array, ...]:
            y, offset = own
            values, gradients = self.rows.with_gradients(with_offset(block.matvec(x), offset), y)
            values, gradients = weighted(weights, values), weighted(weights, gradients)
            sizes = jnp.abs(values).sum(), jnp.abs(gradients).sum()
            return values.sum(), block.rmatvec(gradients), *sizes

        rows = self.y, self.offset
        loss, gradient, size, typical = self.design.total(visit, self.weights, rows)
        penalty = self.penalty.smooth_value(x)
        gradient += self.penalty.smooth_gradient(x)
        return Point(x, loss + penalty, gradient, size + penalty, typical)

    def target(self) -> Float[Array, "rows K"]:
        """For squared error: y less any offset, and zero on a deleted row."""
        y = self.y.reshape(len(self.y), -1)
        return where(self.weights[:, None] > 0, y if self.offset is None else y - self.offset, 0)

    def normal_equations(self) -> tuple[Array, Array]:
        """`X' W X` and `X' W target`, in one read of the design."""
        problem = self.replace(design=self.design.for_gram())
        # Each entry of a batch may copy a block, so only one fit can afford long ones.
        return problem.read_alone(_normal_equations, Design.for_gradients)

    def penalised(self, hessian: Array) -> Array:
        """The loss's Hessian, plus that of the smooth penalty."""
        return plus_diagonal(hessian, jnp.repeat(self.penalty.quadratic(), self.rows.n_outputs))

    def block_hessian(self, block: Design, terms: Terms) -> Float[Array, "size size"]:
        """For `evaluate`: the whole Hessian, with curvature along a shift that the loss ignores."""
        return block.block_gram(self.rows.pin_shifts(terms.curvature))

    def row_curvatures(self, x: Array) -> Float[Array, "rows"]:
        """Each row's weight in the Hessian, averaged over its scores."""
        return self.evaluate(x, rows=lambda _, terms: jnp.abs(terms.diagonal).mean(axis=1)).rows

    def in_coordinates(self, design: Design) -> Self:
        """The loss alone, on the same matrix in another basis."""
        return self.replace(design=design, penalty=self.penalty.map(jnp.zeros_like), centring=None)

    def safe_to_round(self, x: Array, largest: Array, eps: float) -> Array:
        """For a shift-invariant loss, the same fit with no odds that rounding to `eps` would lose.

        A column whose `largest` entry gives huge scores can tie two classes to many digits. Its
        coefficients are then measured from those two, and do not sum to zero.
        """
        ranked = jnp.sort(x, axis=1)
        tied = jnp.take_along_axis(ranked, jnp.diff(ranked).argmin(axis=1)[:, None], axis=1)
        is_lost = eps * largest[:, None] * jnp.abs(tied) > SCORE_SHARE
        return x - (is_lost & ~self.penalty.is_penalised()[:, None]) * tied

    def textbook_start(self, init: Array | None) -> Array:
        """`init`, or zero in the user's coordinates."""
        if init is None:
            init = jnp.zeros(self.shape, self.design.dtype)
            if self.centring is not None:
                init = jnp.concatenate([-self.centring.response[None], init[1:]])
        return nan_unless(self.valid, init)

    def informed_start(self, init: Array | None) -> Array:
        """The best constant score that the loss knows of, or `init` if that is better."""
        x = jnp.zeros(self.shape, self.design.dtype)
        if self.design.intercept:
            level = self.rows.loss.constant_score(self.y, self.weights)
            level = x[0] if level is None else x[0] + where(jnp.isfinite(level), level, 0)
            if self.offset is not None:
                level -= weighted(self.weights, self.offset).sum(axis=0)
            x = jnp.concatenate([level[None], x[1:]])
        if init is not None:
            warm, cold = lax.map(self.value, jnp.stack([init, x]))
            x = select(jnp.isfinite(warm) & ~(cold < warm), init, x)
        return nan_unless(self.valid, x)

    def objective(self, x: Array) -> Array:
        """`value`, safe to differentiate in every leaf."""
        return self.mean_loss(self.scores(x)) + self.penalty.value(x)

    def mean_loss(self, scores: Array) -> Array:
        scores = scores.reshape(len(scores), *self.rows.score_shape)
        return mean_loss(self.rows.loss, scores, self.y, self.weights)

    def solve_hessian(self, x: Array, vector: Array) -> Array:
        """Solve with the observed Hessian at `x`, differentiably."""
        if self.penalty.nonsmooth is not None:
            return self._solve_on_active_set(x, vector)
        curvature = self.rows.pin_shifts(self.curvature(x))
        if self.n_parameters > MAX_DENSE_HESSIAN:
            return self._solve_by_products(curvature, vector)
        ridge = self.penalty.quadratic()
        basis = find_basis(*lax.stop_gradient((self.design, after(x, self.weights), ridge)))
        hessian = curvature_gram(self.design, curvature, basis.matrix)
        penalty = basis.replace(whitener=basis.matrix).white_penalty(ridge)
        hessian += jnp.kron(penalty, jnp.eye(x.shape[1], dtype=x.dtype))
        solution = jnp.linalg.solve(hessian, (basis.matrix.T @ vector).ravel())
        return basis.matrix @ solution.reshape(x.shape)

    def curvature(self, x: Array) -> Array:
        """Each row's share of the Hessian in its scores, safe to differentiate: (n, K, K)."""
        work = "The derivative would hold {} curvatures"
        shape = (len(self.y), *2 * x.shape[1:])
        check_row_memory(work, shape, self.design.values, "use fewer rows or classes", copies=2)
        return self.weights[:, None, None] * self.rows.derivatives(*self.usable(self.scores(x)))[2]

    def usable(self, scores: Array) -> tuple[Float[Array, "rows K"], Array]:
        """The scores and y, with a live row in place of each deleted one that holds NaN."""
        scores = scores.reshape(len(scores), *self.rows.score_shape)
        unusable = unusable_rows(self.rows.loss, scores, self.y, self.weights)
        scores, y = (replace_rows(unusable, array, self.weights) for array in (scores, self.y))
        return scores.reshape(len(y), -1), y

    def _solve_on_active_set(self, x: Array, vector: Array) -> Array:
        """A small change in the problem leaves the zeros at zero."""
        kinked: Any = self.penalty.nonsmooth
        ridge = self.penalty.quadratic()
        has_no_kink = kinked.free(jnp.zeros_like(x))
        curvature = self.curvature(x)
        if self.n_parameters > MAX_DENSE_HESSIAN:
            level = where(has_no_kink, self.rows.without_shifts(vector), vector)
            solution = self._solve_by_products(curvature, level, kinked.free(x))
        else:
            scale = column_scales(*lax.stop_gradient((self.design, self.weights, ridge)))
            free = where(kinked.free(x), scale[:, None], 0)
            hessian = curvature_gram(self.design, curvature, jnp.diag(scale))
            hessian += jnp.diag((ridge[:, None] * free * free).ravel())
            kept = jnp.sign(free).ravel()
            unit = solve_symmetric(hessian * kept[:, None] * kept[None], (free * vector).ravel())
            solution = free * unit.reshape(x.shape)
        return where(has_no_kink, self.rows.without_shifts(solution), solution)

    def _solve_by_products(self, curvature: Array, vector: Array, free: Any = True) -> Array:
        """Solve with the Hessian that has this `curvature`, on the `free` coefficients alone."""

        def product(v: Array) -> Array:
            change = self.design.matvec(v)
            rows = jnp.einsum("nkl,nl->nk", curvature, change)
            return self.design.rmatvec(rows) + self.penalty.smooth_gradient(v)

        own = jnp.abs(jnp.diagonal(curvature, axis1=1, axis2=2))
        diagonal = self.design.absolute_moment(own, 2) + self.penalty.quadratic()[:, None]
        return conjugate_gradients(product, vector, lax.stop_gradient(where(free, diagonal, 0)))


def _normal_equations(problem: LinearProblem) -> tuple[Array, Array]:
    return problem.design.total(
        lambda block, *rows: block.normal_equations(*rows), problem.weights, problem.target()
    )


def with_offset(scores: Array, offset: Array | None) -> Array:
    return scores if offset is None else scores + offset
