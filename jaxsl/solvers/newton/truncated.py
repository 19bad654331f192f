"""Truncated Newton: each step is solved by conjugate gradients, as exactly as it is worth.

    |H step + g| <= forcing * |g|

Nocedal and Wright, Numerical Optimization, 2nd ed., algorithm 7.1. The Hessian is only ever a
product, so this serves sparse and wide designs.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.core.status import Status
from jaxsl.linalg.conjugate import Map, minimise
from jaxsl.linalg.design import Design
from jaxsl.linalg.leverage import inflates_variance
from jaxsl.runtime.batching import only_if
from jaxsl.runtime.precision import epsilon, inner, safe_divide
from jaxsl.solvers.base import Run
from jaxsl.solvers.exact_line_search import Wolfe
from jaxsl.solvers.line_search import Trial
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.linear.rows import (
    RowModel,
    Sizes,
    lacking_curvature,
    line_in_scores,
    relative_change,
    weighted,
)
from jaxsl.solvers.newton.checks import checked, stalled_if, with_separation
from jaxsl.solvers.newton.driver import FIRST_DAMPING, Criteria, drive, next_damping
from jaxsl.solvers.newton.sampled_gram import break_even, sampled_root

# The share of the gradient that a step may leave, far from the minimum and near it.
_LOOSEST_FORCING = 0.1
_TIGHTEST_FORCING = 0.01
MAX_PRODUCTS = 1000
# Scaling by the whole diagonal would scatter the many eigenvalues that equal the ridge penalty.
_DIAGONAL_SHARE = 0.3
# Columns within this factor of the usual curvature are scaled alike, for the sake of a least norm.
_ALIKE = 1e3


class Rows(NamedTuple):
    """The rows' weighted terms at some scores, in (n, K) arrays: none is (n, K, K).

    Attributes:
        hessian_times: what a change in the scores does to the gradients.
    """

    value: Array
    gradient: Array
    diagonal: Array
    hessian_times: Map
    model: RowModel

    @classmethod
    def at(cls, model: RowModel, scores: Array, weights: Array) -> Self:
        gradient, linear, value = jax.linearize(lambda s: model(s)[::-1], scores, has_aux=True)

        def hessian_times(change: Array) -> Array:
            return weighted(weights, linear(change))

        def own_curvature(unit: Array) -> Array:
            return (hessian_times(jnp.broadcast_to(unit, scores.shape)) * unit[None]).sum(axis=1)

        terms = weighted(weights, value), weighted(weights, gradient)
        if scores.shape[1] == 1:
            diagonal = hessian_times(jnp.ones_like(scores))
            return cls(*terms, diagonal, lambda change: diagonal * change, model)
        diagonal = lax.map(own_curvature, jnp.eye(scores.shape[1], dtype=scores.dtype)).T
        return cls(*terms, diagonal, hessian_times, model)

    def stiffened(self, extra: Array) -> "Rows":
        times, diagonal = self.hessian_times, self.diagonal + extra
        return self._replace(diagonal=diagonal, hessian_times=lambda c: times(c) + extra * c)

    def damped(self, damping: Array) -> "Rows":
        """With the damping of the dense solvers. A row where the loss is concave is straight."""
        convex = jnp.maximum(self.diagonal, 0)
        extra = damping * lacking_curvature(self.value, self.gradient, convex)
        return self.stiffened(convex - self.diagonal + extra)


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
        squares = _down_columns(design, rows.diagonal, power=2)
        if not design.intercept:
            return cls(problem, rows, jnp.zeros_like(squares[:, :1]), squares)
        sums = _down_columns(design, rows.diagonal.sum(axis=1, keepdims=True))
        means = safe_divide(sums, sums[:1]).at[0].set(0)
        explained = safe_divide(means * sums, squares.sum(axis=1, keepdims=True))
        # A few roundings of each column's curvature are left, so that none comes out negative.
        return cls(problem, rows, means, squares * (1 - explained).clip(64 * epsilon(squares)))

    @property
    def diagonal(self) -> Array:
        return self.loss_diagonal + self.problem.penalty.quadratic()[:, None]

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
        design = self.problem.design
        step = self.step_of(u)
        change = jnp.where(self.problem.weights[:, None] > 0, self.problem.moves(step), 0)
        product = self.centred(_down_columns(design, self.rows.hessian_times(change)))
        return product + self.problem.penalty.smooth_gradient(u), change


def gradient_of(problem: LinearProblem, gradients: Array, x: Array) -> Array:
    """The gradient at `x`, from the rows' weighted gradients there."""
    return _down_columns(problem.design, gradients) + problem.penalty.smooth_gradient(x)


def _down_columns(design: Design, rows: Array, power: int | None = None) -> Array:
    """`rmatvec`, or an `absolute_moment`, in the blocks that the design likes."""

    def visit(block: Design, is_new: Array, rows: Array) -> Array:
        rows = is_new[:, None] * rows
        return block.rmatvec(rows) if power is None else block.absolute_moment(rows, power)

    return design.total(visit, jnp.ones(len(rows), rows.dtype), rows)


class Direction(NamedTuple):
    """A step, what it does to the scores, and whether it is as exact as was asked.

    Attributes:
        is_slow: whether it or an earlier one took enough products to repay a sampled Gram matrix.
    """

    step: Array
    change: Array
    solved: Array
    is_slow: Array


def newton_direction(
    hessian: Hessian, gradient: Array, forcing: ArrayLike, active: Array, is_slow: Array
) -> Direction:
    """Go on until the model's gradient is `forcing` times what it was, or only rounding."""
    rows = hessian.problem.rows
    scale = _preconditioner(hessian)
    inverse_scale = safe_divide(1, scale)
    precondition: Map = functools.partial(jnp.multiply, inverse_scale)
    if most_products := break_even(hessian.problem):
        precondition = _sampled_if(active & is_slow, hessian, inverse_scale)

    def times(u: Array) -> tuple[Array, Array]:
        product, change = hessian.times(u)
        return rows.without_shifts(product) + epsilon(scale) * scale * u, change

    def uphill(gradient: Array) -> Array:
        return rows.without_shifts(precondition(gradient))

    first = rows.without_shifts(hessian.centred(gradient))
    size = inner(first, uphill(first))
    goal = jnp.maximum(forcing**2 * size, _rounding(hessian, scale))
    end = minimise(times, first, uphill, goal, active * MAX_PRODUCTS, 0 * hessian.rows.gradient)
    # In extreme units a square underflows, and a gradient goes unseen.
    unseen = jnp.any((inverse_scale == 0) & (gradient != 0)) | ((size == 0) & first.any())
    is_solved = (inner(end.gradient, uphill(end.gradient)) <= goal) & ~unseen
    is_slow |= end.n_steps > (most_products or MAX_PRODUCTS)
    return Direction(hessian.step_of(end.u), end.image, is_solved, is_slow)


def _sampled_if(is_wanted: Array, hessian: Hessian, inverse_scale: Array) -> Map:
    scale = jnp.sqrt(inverse_scale[:, 0])
    curvatures = jnp.maximum(hessian.rows.diagonal[:, 0], 0)
    arguments = hessian.problem, curvatures, hessian.means[:, 0], scale
    root = only_if(is_wanted, lambda: sampled_root(*arguments), jnp.diag(scale))
    return lambda gradient: ((root @ gradient[:, 0]) @ root)[:, None]


def _preconditioner(hessian: Hessian) -> Array:
    problem = hessian.problem
    diagonal = hessian.loss_diagonal
    ridge = problem.penalty.quadratic()
    if problem.rows.loss.is_quadratic and len(ridge) > problem.design.n_rows:
        # Steps that are combinations of the rows lead to the exact fit of least norm.
        usual = jnp.exp(jnp.mean(jnp.log(diagonal), where=diagonal > 0))
        alike = jnp.where(diagonal > 0, usual.clip(diagonal / _ALIKE, diagonal * _ALIKE), 0)
        is_free = (ridge <= usual / _ALIKE).at[: int(problem.design.intercept)].set(False)
        diagonal = jnp.where(is_free[:, None], alike, diagonal)
    return _DIAGONAL_SHARE * diagonal + ridge[:, None]


def _rounding(hessian: Hessian, scale: Array) -> Array:
    """What summing the rows leaves in a gradient. Chasing it would run along any null space."""
    rows = hessian.rows
    informed = safe_divide(hessian.loss_diagonal, scale).sum()
    typical = safe_divide(jnp.sum(rows.gradient**2), rows.diagonal.sum())
    return (2 * epsilon(scale)) ** 2 * informed * typical


class TruncatedStep(NamedTuple):
    """A step that has been taken, and where it led. `decrement` is twice the gain it promised."""

    x: Array
    direction: Direction
    trial: Trial
    decrement: Array
    sizes: Sizes

    @property
    def length(self) -> Array:
        """For the damping. An exact search cuts good steps too, so only a deep cut counts."""
        return 2 * self.trial.step


def truncated_step(
    problem: LinearProblem,
    rows: Rows,
    x: Array,
    scores: Array,
    forcing: ArrayLike,
    active: Array,
    is_slow: Array,
) -> TruncatedStep:
    """Newton's step from `x`, with a line search that needs the scores alone and not the design."""
    gradient = gradient_of(problem, rows.gradient, x)
    sizes = Sizes.of(rows, scores, problem.weights)
    direction = newton_direction(Hessian.of(problem, rows), gradient, forcing, active, is_slow)
    step = direction.step
    decrement = -inner(gradient, step)
    penalty = problem.rise(x, step)
    along = rows.model, problem.weights, scores, direction.change
    value, magnitude = rows.value.sum() + penalty[0], sizes.magnitude + penalty[0]
    line = line_in_scores(*along, value, decrement, magnitude, penalty)
    trial = Wolfe(flatness=0.1).search(line, jnp.ones_like(value), active & (decrement > 0))
    moved = x + jnp.where(trial.step > 0, trial.step * step, 0)
    return TruncatedStep(moved, direction, trial, decrement, sizes)


def truncated_newton(problem: LinearProblem, run: Run, tol: ArrayLike, max_iter: ArrayLike) -> Run:
    """Continue `run` until a step changes no score, nor any term of one, by more than `tol`."""
    largest = problem.design.largest_entries(problem.weights)
    reach = largest[:, None]
    first_value = jnp.abs(run.value)

    def rows_at(scores: Array) -> Rows:
        return Rows.at(problem.smooth_model, scores, problem.weights)

    def method(run: Run, active: Array) -> tuple[Array, Criteria, tuple[Array, Array]]:
        damping, is_slow = run.state
        scores = problem.scores(run.x)
        rows = rows_at(scores).damped(damping)
        forcing = jnp.sqrt(run.optimality).clip(_TIGHTEST_FORCING, _LOOSEST_FORCING)
        taken = truncated_step(problem, rows, run.x, scores, forcing, active, is_slow)
        x, direction, trial, decrement, sizes = taken

        by_score = sizes.largest_change(scores, direction.change, problem.weights)
        by_term = relative_change(reach * direction.step, reach * run.x, sizes.score_unit).max()
        change = jnp.maximum(by_score, by_term)
        rounding = sizes.rounding(sizes.magnitude + problem.penalty.value(x))
        criteria = Criteria(
            trial.value, decrement, change, trial.step == 0, rounding, change, direction.solved
        )
        ends = run.x, direction.step, x
        criteria = checked(problem, criteria, first_value, ends, sizes.score_unit, active)
        return x, criteria, (next_damping(damping, taken.length), direction.is_slow)

    state = jnp.full_like(run.value, FIRST_DAMPING), jnp.array(False)
    run = run.replace(x=problem.rows.without_shifts(run.x), state=state)
    run = drive(method, run, tol, max_iter)
    is_hidden = inflates_variance(
        problem.design,
        problem.weights,
        0.01 / epsilon(run.x),  # Past this, a product with the Hessian keeps under two digits.
        curvatures=lambda: jnp.abs(rows_at(problem.scores(run.x)).diagonal).mean(axis=1),
        largest=largest,
        suspected=run.status == Status.CONVERGED.value,
    )
    run = stalled_if(is_hidden, run.replace(state=None))
    has_free_column = ~problem.penalty.is_penalised()[int(problem.design.intercept) :].all()
    return only_if(has_free_column, lambda: with_separation(problem, run), run)
