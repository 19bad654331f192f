"""The method of multipliers, for the losses that are made of straight pieces.

Each kink is rounded off over some `width`, about the row's latest multipliers, and Newton's method
minimises the result. Its slopes are the next multipliers. They converge while the width stays
finite, so the Hessian stays fit for conjugate gradients, as an interior-point method's does not.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.core.batching import select
from jaxsl.core.precision import epsilon, safe_divide
from jaxsl.core.status import Status
from jaxsl.solvers.linear.piecewise import Pieces, largest, over_pieces, spread
from jaxsl.solvers.loop import Run, first_status, iterate
from jaxsl.solvers.wide.hessian import Rows, gradient_of
from jaxsl.solvers.wide.newton import next_damping, truncated_step

_FORCING = 0.1
# The multipliers move once Newton's method has only this share of the gap left to close.
_SETTLED = 0.05
# The kinks then narrow by a factor, if that took few steps. After many, they move regardless.
_NARROWING, _FEW_STEPS, _MANY_STEPS = 0.3, 4, 30
# What a row keeps of its curvature on leaving a kink, lest the next step throw it back across.
_LINGERING = 0.5
_MOST_DAMPING = 0.01
# Steps in which the gap fails to halve: a few end a run that has converged, and many any run.
_PATIENCE, _LONG_PATIENCE = 15, 150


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


class _Memory(NamedTuple):
    descent: _Descent
    rounding: _Rounding
    milestone: Array
    idle: Array


def method_of_multipliers(
    program: Pieces,
    x: Array,
    begin: Callable[[Array, Array], Run],
    tolerances: tuple[ArrayLike, ArrayLike],
    max_iter: int,
) -> Run:
    """Converge at the first of two relative duality gaps, and go on to the second if it is near."""
    (tol, aim), problem, typical = tolerances, program.problem, program.typical_spread()
    typical = jnp.where(typical > 0, typical, 1)
    reach = problem.design.largest_entries(problem.shares)[:, None]

    def advance(run: Run, active: Array) -> Run:
        last: _Memory = run.memory
        x, scores = last.descent.x, program.scores(last.descent.x)
        pieces, penalty = program.pieces(scores), problem.penalty(x)
        mixture, usual = _mixture(last.rounding, pieces), program.usual_spread(pieces, typical)
        slack = program.mean(mixture * (largest(pieces) - pieces))
        unsolved = _unsolved(
            program, x, _slopes(program, scores, mixture), safe_divide(usual, reach)
        )
        gap = program.relative(slack + unsolved, scores, pieces, penalty, typical)

        # Any narrower, and the rounding of the scores would swamp the multipliers.
        narrowest = epsilon(x) ** 0.4 * usual.clip(epsilon(x) * typical, typical)
        rounding = _moved_on(last.rounding, mixture, unsolved <= _SETTLED * slack, narrowest)
        descent = _descended(program, last.descent, scores, rounding, active)

        # The gap does not fall at every step, so the run holds the best iterate.
        latest = run.replace(x=x, value=program.mean(largest(pieces)) + penalty, optimality=gap)
        best = select(gap <= run.optimality, latest, run)
        halves = gap < last.milestone / 2
        milestone, idle = (
            jnp.where(halves, gap, last.milestone),
            jnp.where(halves, 0, last.idle + 1),
        )
        status = first_status(
            ((gap <= aim) | ((best.optimality <= tol) & (idle >= _PATIENCE)), Status.CONVERGED),
            (~jnp.isfinite(gap) | (idle >= _LONG_PATIENCE), Status.STALLED),
        )
        return best.replace(status=status, memory=_Memory(descent, rounding, milestone, idle))

    x, zero = problem.rows.without_shifts(x), jnp.int32(0)
    scores = program.scores(x)
    run = begin(x, program.mean(largest(program.pieces(scores))) + problem.penalty(x))
    descent = _Descent(x, jnp.ones_like(typical), jnp.zeros_like(scores))
    memory = _Memory(
        descent, _Rounding(_resting(program, scores), typical, zero), run.optimality, zero
    )
    run = iterate(advance, run.replace(memory=memory), max_iter).replace(memory=None)
    converged = run.optimality <= tol, Status.CONVERGED
    return run.replace(status=first_status(converged, otherwise=run.status))


def _moved_on(last: _Rounding, mixture: Array, settled: Array, narrowest: Array) -> _Rounding:
    narrowed = jnp.minimum(jnp.maximum(_NARROWING * last.width, narrowest), last.width)
    moved = _Rounding(
        mixture, jnp.where(last.age <= _FEW_STEPS, narrowed, last.width), jnp.int32(1)
    )
    return select(settled | (last.age >= _MANY_STEPS), moved, last._replace(age=last.age + 1))


def _descended(
    program: Pieces, last: _Descent, scores: Array, rounding: _Rounding, active: Array
) -> _Descent:
    """One Newton step on the rounded losses."""
    problem, (multipliers, width, _) = program.problem, rounding

    def model(scores: Array) -> tuple[Array, Array]:
        pieces = program.pieces(scores)
        mixture = _mixture(rounding, pieces)
        losses = over_pieces(mixture * pieces - width / 2 * (mixture - multipliers) ** 2)
        return losses.sum(axis=0), _slopes(program, scores, mixture)

    rows = Rows.at(model, scores, problem.shares)
    stiffness = jnp.maximum(rows.diagonal * width, _LINGERING * last.stiffness)
    # A row away from its kinks has no curvature, so it borrows that of a parabola through them.
    distance = spread(program.pieces(scores))[0].min(axis=0) + width
    borrowed = _MOST_DAMPING * last.damping * problem.shares / distance
    rows = rows.stiffened(borrowed[:, None] + (stiffness / width - rows.diagonal).clip(0))
    step = truncated_step(problem, rows, last.x, scores, _FORCING, active)
    return _Descent(step.x, next_damping(last.damping, step.trial.step), stiffness)


def _resting(program: Pieces, scores: Array) -> Array:
    """Multipliers on a term's flat piece if it has one, since most rows end there; or else even."""
    uneven = jnp.ones_like(scores).cumsum(axis=1)
    is_flat = jax.jvp(program.pieces, (scores,), (uneven,))[1] == 0
    chosen = (is_flat | ~is_flat.any(axis=0, keepdims=True)).astype(scores.dtype)
    return chosen / chosen.sum(axis=0, keepdims=True)


def _slopes(program: Pieces, scores: Array, mixture: Array) -> Array:
    return jax.vjp(program.pieces, scores)[1](mixture)[0]


def _mixture(rounding: _Rounding, pieces: Array) -> Array:
    """The point of the simplex that is nearest to `multipliers + pieces / width`."""
    multipliers, width, _ = rounding
    if len(pieces) == 2:
        second = (multipliers[1] + (pieces[1] - pieces[0]) / (2 * width)).clip(0, 1)
        return jnp.stack([1 - second, second])
    wishes = multipliers + (pieces - largest(pieces)) / width
    ranked = -jnp.sort(-lax.stop_gradient(wishes), axis=0)
    counts = jnp.arange(1, len(pieces) + 1, dtype=pieces.dtype)[:, None, None]
    is_used = wishes > ((jnp.cumsum(ranked, axis=0) - 1) / counts).max(axis=0, keepdims=True)
    total = functools.partial(jnp.sum, axis=0, keepdims=True, where=is_used)
    return jnp.where(is_used, wishes - (total(wishes) - 1) / total(jnp.ones_like(wishes)), 0)


def _unsolved(program: Pieces, x: Array, slopes: Array, move: Array) -> Array:
    """What the Lagrangian can still gain: exactly under a ridge, or else over a typical `move`."""
    problem, ridge = program.problem, program.problem.ridge[:, None]
    gradient = gradient_of(problem, problem.shares[:, None] * slopes, x)
    exact = jnp.where(ridge > 0, gradient * safe_divide(gradient, 2 * ridge), jnp.inf)
    return jnp.minimum(exact, jnp.abs(gradient) * move).sum()
