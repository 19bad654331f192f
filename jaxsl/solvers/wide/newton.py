"""Truncated Newton: each step is solved by conjugate gradients, as exactly as it is worth."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.status import Status
from jaxsl.runtime.precision import epsilon, inner, safe_divide
from jaxsl.solvers.line_search import Line, Trial, Wolfe
from jaxsl.solvers.linear.damping import FIRST_DAMPING, next_damping
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.linear.rows import LONG_STEP, Sizes, weighted
from jaxsl.solvers.linear.separation import proves_separation
from jaxsl.solvers.loop import Run, first_status, iterate
from jaxsl.solvers.wide.directions import Direction, newton_direction
from jaxsl.solvers.wide.hessian import Hessian, Rows, gradient_of, smooth_model

_PATIENCE = 8
# The share of the gradient that a step may leave, far from the minimum and near it.
_LOOSEST, _TIGHTEST = 0.1, 0.01


class Step(NamedTuple):
    """A step that has been taken, and where it led. `decrement` is twice the gain it promised."""

    x: Array
    direction: Direction
    trial: Trial
    decrement: Array
    sizes: Sizes


class _Memory(NamedTuple):
    damping: Array
    decrement: Array
    idle: Array


def truncated_newton(problem: LinearProblem, run: Run, tol: ArrayLike, max_iter: ArrayLike) -> Run:
    """Continue `run` until a step changes no score, nor any term of one, by more than `tol`."""
    model, eps, first_value = smooth_model(problem), epsilon(run.x), jnp.abs(run.value)
    reach = problem.design.largest_entries(problem.shares)[:, None]

    def advance(run: Run, active: Array) -> Run:
        last: _Memory = run.memory
        scores = problem.scores(run.x)
        rows = Rows.at(model, scores, problem.shares).damped(last.damping)
        forcing = jnp.sqrt(run.optimality).clip(_TIGHTEST, _LOOSEST)
        x, direction, trial, decrement, sizes = truncated_step(
            problem, rows, run.x, scores, forcing, active
        )

        unit, live_scores = sizes.score_unit, weighted(jnp.sign(problem.shares), scores)
        by_term = _relative(reach * direction.step, reach * run.x, unit)
        optimality = jnp.maximum(
            _relative(direction.change, live_scores, unit).max(), by_term.max()
        )
        is_tiny = decrement <= sizes.rounding(sizes.magnitude + problem.penalty(x))
        at_floor = is_tiny & (decrement >= 0.8 * last.decrement)
        idle = jnp.where(at_floor, last.idle + 1, 0)
        stuck = (trial.step == 0) | (idle >= _PATIENCE)
        is_rounding = (at_floor | (stuck & is_tiny)) & (optimality <= LONG_STEP)

        runs_off = jnp.any((problem.ridge[:, None] == 0) & (by_term > LONG_STEP))
        suspect = active & runs_off & (decrement <= eps**0.5 * first_value)
        status = first_status(
            (~jnp.isfinite(decrement + trial.value), Status.NONFINITE),
            (
                proves_separation(problem, suspect, x, direction.step, LONG_STEP * unit),
                Status.SEPARATED,
            ),
            (direction.solved & ((optimality <= tol) | is_rounding), Status.CONVERGED),
            (stuck, Status.STALLED),
        )
        memory = _Memory(eased_damping(last.damping, trial.step), decrement, idle)
        return run.replace(
            x=x, value=trial.value, optimality=optimality, status=status, memory=memory
        )

    memory = _Memory(jnp.full_like(run.value, FIRST_DAMPING), run.optimality, jnp.int32(0))
    run = run.replace(x=problem.rows.without_shifts(run.x), memory=memory)
    return iterate(advance, run, max_iter).replace(memory=None)


def truncated_step(
    problem: LinearProblem, rows: Rows, x: Array, scores: Array, forcing: ArrayLike, active: Array
) -> Step:
    """Newton's step from `x`, with a line search that needs the scores alone and not the design."""
    gradient, sizes = gradient_of(problem, rows.slope, x), rows.sizes(scores, problem.shares)
    direction = newton_direction(Hessian.of(problem, rows), gradient, forcing, active)
    step, change, _ = direction
    pull, decrement = problem.ridge[:, None] * step, -inner(gradient, step)
    penalty, rise, bend = problem.penalty(x), inner(pull, x), inner(pull, step)

    def at(length: Array) -> Trial:
        values, slopes = (weighted(problem.shares, a) for a in rows.model(scores + length * change))
        value = values.sum() + penalty + length * (rise + length * bend / 2)
        return Trial(length, value, inner(slopes, change) + rise + length * bend)

    start = Trial(jnp.zeros_like(rise), rows.value.sum() + penalty, -decrement)
    line = Line(at, start, sizes.magnitude + penalty)
    trial = Wolfe(flatness=0.1).search(line, jnp.ones_like(rise), active & (decrement > 0))
    return Step(
        x + jnp.where(trial.step > 0, trial.step * step, 0), direction, trial, decrement, sizes
    )


def eased_damping(damping: Array, length: Array) -> Array:
    """A search for the minimum along the line cuts good steps too, so only a deep cut counts."""
    return next_damping(damping, length, short=0.5, gain=2)


def _relative(change: Array, size: Array, unit: Array) -> Array:
    return safe_divide(jnp.abs(change), unit + 0.01 * jnp.abs(size))
