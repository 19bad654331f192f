"""The method of multipliers, for the losses that are made of straight pieces.

Each kink is rounded off over some `width`, about the row's latest multipliers, and Newton's method
minimises the result. Its slopes are the next multipliers. They converge while the width stays
finite, so the Hessian stays fit for conjugate gradients, as an interior-point method's does not.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.status import Status, first_status
from jaxsl.runtime.batching import select
from jaxsl.runtime.precision import epsilon, safe_divide
from jaxsl.solvers.base import Run, iterate
from jaxsl.solvers.glm.matrix_free import Rows, gradient_of, truncated_step
from jaxsl.solvers.glm.newton import next_damping
from jaxsl.solvers.glm.piecewise import Pieces, largest, nearest_mixture, over_pieces, spread

# The share of the gradient that a step may leave.
_FORCING = 0.1
# The multipliers move once Newton's method has only this share of the gap left to close.
_SETTLED = 0.05
# The kinks then narrow by a factor, if that took few steps. After many, they move regardless.
_NARROWING = 0.3
_FEW_STEPS = 4
_MANY_STEPS = 30
# As a share of the width at which one row is as stiff as the ridge.
_FIRST_WIDTH = 0.1
# What a row keeps of its curvature on leaving a kink, lest the next step throw it back across.
_LINGERING = 0.5
_MOST_DAMPING = 0.01
# Steps in which the gap fails to halve: a few end a run that has converged, and many any run.
_PATIENCE = 15
_LONG_PATIENCE = 150


class _Rounding(NamedTuple):
    """How the kinks are rounded off, and for how many steps they have been so."""

    multipliers: Array
    width: Array
    age: Array


class _Descent(NamedTuple):
    """Where Newton's method stands. `stiffness` is the rows' recent curvature, times the width."""

    x: Array
    damping: Array
    stiffness: Array
    is_slow: Array


class _Standing(NamedTuple):
    """A point, its distance from the minimum, and a usual `move` in score and `slope` there."""

    scores: Array
    mixture: Array
    value: Array
    gap: Array
    settled: Array
    move: Array
    slope: Array


class _State(NamedTuple):
    descent: _Descent
    rounding: _Rounding
    milestone: Array
    idle: Array


def method_of_multipliers(
    program: Pieces,
    x: Array,
    begin: Callable[[Array, Array], Run],
    tolerances: tuple[ArrayLike, ArrayLike],
    max_iter: ArrayLike,
) -> Run:
    """Converge at the first of two relative duality gaps, and go on to the second if it is near."""
    tol, aim = tolerances
    problem = program.problem
    typical = program.typical_spread()
    typical = jnp.where(typical > 0, typical, 1)
    reach = problem.design.largest_entries(problem.weights)[:, None]

    def advance(run: Run, active: Array) -> Run:
        last: _State = run.state
        here = _standing(program, last.descent.x, last.rounding, typical, reach)
        rounding = _moved_on(last.rounding, here)
        gap = here.gap
        descent = _descended(program, last.descent, here, rounding, active)

        # The gap does not fall at every step, so the run holds the best iterate.
        latest = run.replace(x=last.descent.x, value=here.value, optimality=gap)
        best = select(gap <= run.optimality, latest, run)
        halves = gap < last.milestone / 2
        milestone = jnp.where(halves, gap, last.milestone)
        idle = jnp.where(halves, 0, last.idle + 1)
        status = first_status(
            ((gap <= aim) | ((best.optimality <= tol) & (idle >= _PATIENCE)), Status.CONVERGED),
            (~jnp.isfinite(gap) | (idle >= _LONG_PATIENCE), Status.STALLED),
        )
        return best.replace(status=status, state=_State(descent, rounding, milestone, idle))

    x = problem.rows.without_shifts(x)
    zero = jnp.int32(0)
    scores = program.scores(x)
    run = begin(x, program.mean(largest(program.pieces(scores))) + problem.penalty(x))
    descent = _Descent(x, jnp.ones_like(typical), jnp.zeros_like(scores), jnp.array(False))
    rounding = _Rounding(program.resting(scores), _first_width(program, typical), zero)
    state = _State(descent, rounding, run.optimality, zero)
    run = iterate(advance, run.replace(state=state), max_iter).replace(state=None)
    converged = run.optimality <= tol, Status.CONVERGED
    return run.replace(status=first_status(converged, otherwise=run.status))


def _standing(
    program: Pieces, x: Array, rounding: _Rounding, typical: Array, reach: Array
) -> _Standing:
    scores = program.scores(x)
    penalty = program.problem.penalty(x)
    pieces = program.pieces(scores)
    mixture = nearest_mixture(rounding.multipliers, pieces, rounding.width)
    usual = program.usual_spread(pieces, typical)
    slopes = program.mixed_slopes(scores, mixture)
    rounding_of_scores = 4 * epsilon(scores) * jnp.abs(scores).max(axis=1)
    slack = program.slack(pieces, mixture, rounding_of_scores)
    # A weak ridge may have far to move the coefficients of a fit that is all but exact.
    move = jnp.where(program.problem.ridge[:, None] > 0, jnp.maximum(usual, typical), usual)
    unsolved = _unsolved(program, x, slopes, safe_divide(move, reach))
    # A penalty gives an exact fit a size of its own, however far below the scores' rounding.
    floor = jnp.where(penalty > 0, 0, scores)
    # While the kinks are wide, the slack can dwarf all that a weak penalty has to gain.
    lagrangian = jnp.where(penalty > 0, penalty + abs(program.mean(mixture * pieces)), jnp.inf)
    return _Standing(
        scores,
        mixture,
        value=program.mean(largest(pieces)) + penalty,
        gap=program.relative(slack + unsolved, floor, pieces, penalty, typical),
        settled=unsolved <= _SETTLED * jnp.minimum(slack, lagrangian),
        move=usual.clip(epsilon(x) * typical, typical),
        slope=safe_divide(program.mean(slopes.T**2), program.mean(jnp.abs(slopes.T))),
    )


def _moved_on(last: _Rounding, here: _Standing) -> _Rounding:
    # Any narrower, and the rounding of the scores would swamp the multipliers.
    narrowest = epsilon(here.move) ** (1 / 3) * safe_divide(here.move, here.slope)
    width = jnp.where(last.age <= _FEW_STEPS, _NARROWING, 1) * last.width
    moved = _Rounding(here.mixture, jnp.maximum(width, narrowest), jnp.int32(1))
    return select(here.settled | (last.age >= _MANY_STEPS), moved, last._replace(age=last.age + 1))


def _descended(
    program: Pieces, last: _Descent, here: _Standing, rounding: _Rounding, active: Array
) -> _Descent:
    """One Newton step on the rounded losses."""
    problem = program.problem
    scores = here.scores
    multipliers, width, _ = rounding

    def model(scores: Array) -> tuple[Array, Array]:
        pieces = program.pieces(scores)
        mixture = nearest_mixture(rounding.multipliers, pieces, rounding.width)
        losses = over_pieces(mixture * pieces - width / 2 * (mixture - multipliers) ** 2)
        return losses.sum(axis=0), program.mixed_slopes(scores, mixture)

    rows = Rows.at(model, scores, problem.weights)
    stiffness = jnp.maximum(rows.diagonal * width, _LINGERING * last.stiffness)
    # A row away from its kinks has no curvature, so it borrows that of a parabola through them.
    distance = spread(program.pieces(scores))[0].min(axis=0) + width
    borrowed = _MOST_DAMPING * last.damping * here.slope * problem.weights / distance
    rows = rows.stiffened(borrowed[:, None] + (stiffness / width - rows.diagonal).clip(0))
    step = truncated_step(problem, rows, last.x, scores, _FORCING, active, last.is_slow)
    damping = next_damping(last.damping, step.length)
    return _Descent(step.x, damping, stiffness, step.direction.is_slow)


def _first_width(program: Pieces, typical: Array) -> Array:
    """Wide enough that a weak ridge is not lost beside the curvature of the kinks."""
    problem = program.problem
    squares = problem.design.absolute_moment(problem.weights[:, None] ** 2, 2)[:, 0]
    ratios = safe_divide(squares, problem.ridge)
    usual = jnp.exp(jnp.mean(jnp.log(ratios), where=ratios > 0))
    return jnp.fmax(typical, _FIRST_WIDTH * usual * jnp.sum(ratios > 0, dtype=usual.dtype))


def _unsolved(program: Pieces, x: Array, slopes: Array, move: Array) -> Array:
    """What the Lagrangian can still gain: exactly under a ridge, or else over a typical `move`."""
    problem = program.problem
    ridge = program.problem.ridge[:, None]
    gradient = gradient_of(problem, problem.weights[:, None] * slopes, x)
    exact = jnp.where(ridge > 0, gradient * safe_divide(gradient, 2 * ridge), jnp.inf)
    return jnp.minimum(exact, jnp.abs(gradient) * move).sum()
