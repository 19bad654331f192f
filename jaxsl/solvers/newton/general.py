"""Newton's method in float64, for a loss on any linear scores plus any smooth penalty.

    F(x) = sum(weights * loss(moves(x) + offset, y)) + penalty(x)        direction = -H^-1 F'(x)

The caller says how to solve with H, and so can use its structure.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.status import Info
from jaxsl.losses.base import Loss, row_loss
from jaxsl.runtime.batching import only_if, select
from jaxsl.runtime.precision import epsilon, inner, safe_divide, where
from jaxsl.solvers.base import Run
from jaxsl.solvers.exact_line_search import Wolfe
from jaxsl.solvers.line_search import Line, Trial
from jaxsl.solvers.linear.problem import LinearProblem, with_offset
from jaxsl.solvers.linear.rows import RowLoss, Sizes, relative_change, weighted
from jaxsl.solvers.newton.checks import can_separate
from jaxsl.solvers.newton.driver import FIRST_DAMPING, LONG_STEP, Criteria, drive, next_damping

Map = Callable[[Array], Array]

# A separated score stops near 25 under this share of a usual curvature. Others move by as little.
_TAIL = 1e-9
_MAX_STEPS = 200


class Coercive(Loss):
    """A loss plus a trace of `log(1 + score^2)`, so that separated data have a minimum too.

    They are the data whose minimum depends on that trace.
    """

    loss: Loss
    strength: Array

    def __call__(self, score: Array, y: Array) -> Array:
        return row_loss(self.loss, score, y) + self.tail(score)

    def tail(self, score: Array) -> Array:
        score = score - score.mean() if getattr(self.loss, "is_shift_invariant", False) else score
        return self.strength * jnp.log1p(score * score).sum()


def tail_strength(problem: LinearProblem, curvature: Array) -> Array | None:
    """For `Coercive`, from a row's usual curvature. None if the loss cannot separate."""
    return _TAIL * jnp.minimum(curvature, 1) if can_separate(problem) else None


def coercive(rows: RowLoss, strength: Array | None) -> RowLoss:
    return rows if strength is None else rows.replace(loss=Coercive(rows.loss, strength))


class Objective(NamedTuple):
    """F. Of `problem` it reads the rows' loss, y, weights and offset.

    Attributes:
        transposed: the transpose of `moves`.
        solver: from x and the rows' weighted (n, K, K) curvatures, to a solver for H.
    """

    problem: LinearProblem
    moves: Map
    transposed: Map
    penalty: Map
    solver: Callable[[Array, Array], Map]

    def scores(self, x: Array) -> Array:
        return with_offset(self.moves(x), self.problem.offset)

    def value(self, x: Array) -> Array:
        """Safe to differentiate."""
        return self.problem.mean_loss(self.scores(x)) + self.penalty(x)


def stationary(function: Map, x: Array, solve: Map, *, steps: bool = False) -> Array:
    """A function's minimum x, with its derivatives of every order. `solve` is for the Hessian.

    If it `steps`, one Newton step is taken first, which is exact for a quadratic.
    """

    def found(gradient: Map, x: Array) -> Array:
        return x - solve(gradient(x)) if steps else x

    def tangent(product: Map, vector: Array) -> Array:
        return lax.custom_linear_solve(product, vector, lambda _, b: solve(b), symmetric=True)

    return lax.custom_root(jax.grad(function), lax.stop_gradient(x), found, tangent)


def general_newton(objective: Objective, x: Array, tol: Any) -> tuple[Array, Info]:
    """Step from x until no score changes by more than `tol`."""
    problem = objective.problem
    rows, weights = problem.rows, problem.weights

    def method(run: Run, active: Array) -> tuple[Array, Criteria, Array]:
        x, damping = run.x, run.state
        scores = objective.scores(x)
        terms = rows.terms(scores, problem.y, weights)
        sizes = Sizes.of(terms, scores, weights)
        level, gradient = jax.value_and_grad(objective.penalty)(x)
        gradient += objective.transposed(terms.gradient)
        # Far from the minimum, a concave row counts as straight.
        curvature = where(
            run.optimality <= LONG_STEP,
            terms.curvature,
            terms.damped(damping, convex=True).curvature,
        )
        solve = objective.solver(x, curvature)
        direction = -solve(gradient)
        moves = objective.moves(direction)
        decrement = -inner(gradient, direction)

        def at(length: Array) -> Trial:
            values, slopes = rows.with_gradients(scores + length * moves, problem.y)
            held, rise = jax.jvp(objective.penalty, (x + length * direction,), (direction,))
            slope = weighted(weights, jnp.sum(slopes * moves, axis=1)).sum()
            return Trial(length, weighted(weights, values).sum() + held, slope + rise)

        start = Trial(jnp.zeros_like(level), terms.value.sum() + level, -decrement)
        magnitude = sizes.magnitude + jnp.abs(level)
        # A step may also gain by the penalty alone, and move no score.
        gain = jnp.sqrt(safe_divide(jnp.abs(decrement), sizes.curvature))
        change = relative_change(gain, sizes.score, sizes.score_unit)
        change = jnp.maximum(change, sizes.largest_change(scores, moves, weights))
        # The slope along so short a step may be only rounding.
        is_short = change <= tol
        line = Line(at, start, magnitude)
        trial = Wolfe(flatness=0.1).search(line, jnp.ones_like(level), active & ~is_short)
        length = where(is_short, 1, trial.step)

        def depends_on_tail() -> Array:
            slopes = jax.vmap(jax.grad(rows.loss.tail))(scores)  # type: ignore[attr-defined]
            moved = objective.moves(solve(objective.transposed(weighted(weights, slopes))))
            return sizes.largest_change(scores, moved, weights) > LONG_STEP

        is_separated: Any = False
        if isinstance(rows.loss, Coercive):
            is_near = active & (change <= jnp.maximum(tol, LONG_STEP**2))
            is_separated = only_if(is_near, depends_on_tail, jnp.array(False))
        criteria = Criteria(
            trial.value,
            decrement,
            change,
            is_stuck=length == 0,
            rounding=epsilon(x) ** (2 / 3) * magnitude,
            is_exact=jnp.abs(curvature - terms.curvature).sum() <= LONG_STEP**2 * sizes.curvature,
            is_separated=is_separated,
        )
        moved = select(length == 0, x, x + length * direction)
        return moved, criteria, next_damping(damping, length)

    run = Run.start(x, 0 * x.sum(), 0, keep_history=False)
    run = drive(method, run.replace(state=jnp.full_like(run.value, FIRST_DAMPING)), tol, _MAX_STEPS)
    return run.x, run.report()
