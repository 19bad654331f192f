"""Truncated Newton: each step is solved by conjugate gradients, as exactly as it is worth.

Nocedal and Wright, Numerical Optimization, 2nd ed., algorithm 7.1. The Hessian is only ever a
product, so this serves sparse and wide designs.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.core.status import Status, first_status
from jaxsl.linalg.design import Design
from jaxsl.linalg.far_rows import far_rows_rule
from jaxsl.losses.regression import Squared
from jaxsl.runtime.batching import only_if, repeat_while
from jaxsl.runtime.precision import epsilon, inner, safe_divide
from jaxsl.solvers.base import Run
from jaxsl.solvers.exact_line_search import Wolfe
from jaxsl.solvers.glm.newton import Evidence, Step, drive
from jaxsl.solvers.glm.problem import LinearProblem
from jaxsl.solvers.glm.rows import Sizes, Terms, relative_change, weighted
from jaxsl.solvers.glm.sampled_gram import break_even, sampled_root
from jaxsl.solvers.line_search import Line, Trial

# The share of the gradient that a step may leave, far from the minimum and near it.
_LOOSEST_FORCING = 0.1
_TIGHTEST_FORCING = 0.01
MAX_PRODUCTS = 1000
# Scaling by the whole diagonal would scatter the many eigenvalues that equal the ridge penalty.
_DIAGONAL_SHARE = 0.3
# Columns within this factor of the usual curvature are scaled alike, for the sake of a least norm.
_ALIKE = 1e3
# Centring leaves this many roundings of a column's curvature, so that none comes out negative.
_LEAST_UNEXPLAINED = 64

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
    def at(cls, model: RowModel, scores: Array, weights: Array) -> Self:
        slope, linear, value = jax.linearize(lambda s: model(s)[::-1], scores, has_aux=True)

        def bend(change: Array) -> Array:
            return weighted(weights, linear(change))

        def own_curvature(unit: Array) -> Array:
            return (bend(jnp.broadcast_to(unit, scores.shape)) * unit[None]).sum(axis=1)

        terms = weighted(weights, value), weighted(weights, slope)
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
            return terms.damped(damping).curvature[:, 0, 0]

        return self.stiffened(jax.vmap(one_output, 1, 1)(self.slope, self.diagonal) - self.diagonal)

    def sizes(self, scores: Array, weights: Array) -> Sizes:
        return Sizes.of_parts(self.value, self.slope, self.diagonal, scores, weights)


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
        return cls(
            problem,
            rows,
            means,
            squares * (1 - explained).clip(_LEAST_UNEXPLAINED * epsilon(squares)),
        )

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
        design = self.problem.design
        step = self.step_of(u)
        change = design.per_row(lambda block: block.matvec(step))
        change = jnp.where(self.problem.weights[:, None] > 0, change, 0)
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


class Direction(NamedTuple):
    """A step, what it does to the scores, and whether it is as exact as was asked.

    Attributes:
        is_slow: whether it or an earlier one took enough products to repay a sampled Gram matrix.
    """

    step: Array
    change: Array
    solved: Array
    is_slow: Array


class _Search(NamedTuple):
    """A step `u`, the model's gradient after it, and that gradient's preconditioned `size`."""

    u: Array
    change: Array
    gradient: Array
    direction: Array
    size: Array
    n_steps: Array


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

    def turn(last: _Search, u: Array, change: Array, gradient: Array) -> _Search:
        downhill = -rows.without_shifts(precondition(gradient))
        size = -jnp.vdot(gradient, downhill)
        direction = downhill + safe_divide(size, last.size) * last.direction
        return _Search(u, change, gradient, direction, size, last.n_steps + 1)

    def advance(last: _Search) -> _Search:
        product, change = hessian.times(last.direction)
        product = rows.without_shifts(product) + epsilon(scale) * scale * last.direction
        length = safe_divide(last.size, jnp.maximum(jnp.vdot(last.direction, product), 0))
        moved = last.u + length * last.direction, last.change + length * change
        return turn(last, *moved, last.gradient + length * product)

    zero = jnp.zeros_like(gradient)
    no_change = jnp.zeros_like(hessian.rows.slope)
    blank = _Search(zero, no_change, zero, zero, zero[0, 0], jnp.int32(-1))
    start = turn(blank, zero, no_change, rows.without_shifts(hessian.centred(gradient)))
    goal = jnp.maximum(forcing**2 * start.size, _rounding(hessian, scale))
    end = repeat_while(
        lambda s: active & (s.size > goal) & (s.n_steps < MAX_PRODUCTS), advance, start
    )
    # In extreme units a square underflows, and a slope goes unseen.
    unseen = jnp.any((inverse_scale == 0) & (gradient != 0)) | (
        (start.size == 0) & start.gradient.any()
    )
    is_slow |= end.n_steps > (most_products or MAX_PRODUCTS)
    return Direction(hessian.step_of(end.u), end.change, (end.size <= goal) & ~unseen, is_slow)


def _sampled_if(is_wanted: Array, hessian: Hessian, inverse_scale: Array) -> Map:
    scale = jnp.sqrt(inverse_scale[:, 0])
    curvatures = jnp.maximum(hessian.rows.diagonal[:, 0], 0)
    arguments = hessian.problem, curvatures, hessian.means[:, 0], scale
    root = only_if(is_wanted, lambda: sampled_root(*arguments), jnp.diag(scale))
    return lambda gradient: ((root @ gradient[:, 0]) @ root)[:, None]


def _preconditioner(hessian: Hessian) -> Array:
    problem = hessian.problem
    diagonal = hessian.loss_diagonal
    n_columns, _ = problem.shape
    if type(problem.rows.loss) is Squared and n_columns > problem.design.n_rows:
        # Steps that are combinations of the rows lead to the exact fit of least norm.
        usual = jnp.exp(jnp.mean(jnp.log(diagonal), where=diagonal > 0))
        alike = jnp.where(diagonal > 0, usual.clip(diagonal / _ALIKE, diagonal * _ALIKE), 0)
        is_free = (problem.ridge <= usual / _ALIKE).at[: int(problem.design.intercept)].set(False)
        diagonal = jnp.where(is_free[:, None], alike, diagonal)
    return _DIAGONAL_SHARE * diagonal + problem.ridge[:, None]


def _rounding(hessian: Hessian, scale: Array) -> Array:
    """What summing the slopes leaves in a gradient. Chasing it would run along any null space."""
    rows = hessian.rows
    informed = safe_divide(hessian.loss_diagonal, scale).sum()
    typical = safe_divide(jnp.sum(rows.slope**2), rows.diagonal.sum())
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
    gradient = gradient_of(problem, rows.slope, x)
    sizes = rows.sizes(scores, problem.weights)
    direction = newton_direction(Hessian.of(problem, rows), gradient, forcing, active, is_slow)
    step = direction.step
    change = direction.change
    pull = problem.ridge[:, None] * step
    decrement = -inner(gradient, step)
    penalty = problem.penalty(x)
    rise = inner(pull, x)
    bend = inner(pull, step)

    def at(length: Array) -> Trial:
        values, slopes = (
            weighted(problem.weights, a) for a in rows.model(scores + length * change)
        )
        value = values.sum() + penalty + length * (rise + length * bend / 2)
        return Trial(length, value, inner(slopes, change) + rise + length * bend)

    start = Trial(jnp.zeros_like(rise), rows.value.sum() + penalty, -decrement)
    line = Line(at, start, sizes.magnitude + penalty)
    trial = Wolfe(flatness=0.1).search(line, jnp.ones_like(rise), active & (decrement > 0))
    moved = x + jnp.where(trial.step > 0, trial.step * step, 0)
    return TruncatedStep(moved, direction, trial, decrement, sizes)


def truncated_newton(problem: LinearProblem, run: Run, tol: ArrayLike, max_iter: ArrayLike) -> Run:
    """Continue `run` until a step changes no score, nor any term of one, by more than `tol`."""
    model = smooth_model(problem)
    largest = problem.design.largest_entries(problem.weights)
    reach = largest[:, None]

    def method(run: Run, damping: Array, active: Array) -> Step:
        scores = problem.scores(run.x)
        rows = Rows.at(model, scores, problem.weights).damped(damping)
        forcing = jnp.sqrt(run.optimality).clip(_TIGHTEST_FORCING, _LOOSEST_FORCING)
        taken = truncated_step(problem, rows, run.x, scores, forcing, active, run.state)
        direction = taken.direction
        sizes = taken.sizes

        by_score = sizes.largest_change(scores, direction.change, problem.weights)
        by_term = relative_change(reach * direction.step, reach * run.x, sizes.score_unit).max()
        change = jnp.maximum(by_score, by_term)
        evidence = Evidence(
            taken.trial.value,
            taken.decrement,
            sizes.rounding(sizes.magnitude + problem.penalty(taken.x)),
            change=change,
            optimality=change,
            length=taken.length,
            is_exact=direction.solved,
        )
        return Step(run.x, direction.step, taken.x, sizes.score_unit, evidence, direction.is_slow)

    run = run.replace(x=problem.rows.without_shifts(run.x), state=jnp.array(False))
    run = drive(problem, method, run, tol, max_iter)[0].replace(state=None)

    def curvatures() -> Array:
        rows = Rows.at(model, problem.scores(run.x), problem.weights)
        return jnp.abs(rows.diagonal).mean(axis=1)

    is_hidden = far_rows_rule(
        problem.design,
        problem.weights,
        0.01 / epsilon(run.x),  # Past this, a product with the Hessian keeps under two digits.
        curvatures=curvatures,
        largest=largest,
        suspected=run.status == Status.CONVERGED.value,
    )
    return run.replace(status=first_status((is_hidden, Status.STALLED), otherwise=run.status))
