"""The method of multipliers in a kernel's space, for any loss that is made of straight pieces.

Each kink is rounded off over some width, about the row's latest multipliers, and Newton's method
minimises the result (Yan and Li, Optimization Methods and Software 35, 2020). It is slower than
sequential minimal optimisation where that converges, and does not mind a weak penalty.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.status import Status, first_status
from jaxsl.runtime.batching import select
from jaxsl.runtime.precision import epsilon, inner
from jaxsl.solvers.base import Run, iterate
from jaxsl.solvers.glm.piecewise import Pieces, largest, nearest_mixture, over_pieces
from jaxsl.solvers.glm.rows import Terms, weighted
from jaxsl.solvers.kernel.newton import Model, newton
from jaxsl.solvers.kernel.problem import KernelProblem
from jaxsl.solvers.kernel.system import gram_error

# The kinks narrow by a factor after a round of few Newton steps. A round takes at most many.
_NARROWING = 0.3
_FEW_STEPS = 8
_MANY_STEPS = 40
# As a share of the width at which one row is as stiff as the ridge.
_FIRST_WIDTH = 0.3
# Rounds in which the gap fails to halve: a few end a run that has converged, and many any run.
_PATIENCE = 3
_LONG_PATIENCE = 30


class Dual(NamedTuple):
    """Each term's multipliers, which sum to one over its pieces: (pieces, terms, rows)."""

    mixture: Array


class _State(NamedTuple):
    x: Array
    scores: Array
    mixture: Array
    width: Array
    best: Dual
    milestone: Array
    idle: Array


def method_of_multipliers(
    problem: KernelProblem, tolerances: tuple[ArrayLike, ArrayLike], max_iter: int
) -> Run:
    """Converge at the first of two relative duality gaps, and go on to the second if it is near."""
    tol, aim = tolerances
    program = Pieces.of_problem(problem.constant)
    weights = problem.constant.weights
    typical = program.typical_spread()
    typical = jnp.where(typical > 0, typical, 1)
    stiff_width = inner(weights[:, None] ** 2, problem.diagonal) / problem.l2
    # Any narrower, and rounding would swamp the multipliers, or the ridge beside the curvature.
    narrowest = jnp.maximum(
        epsilon(typical) ** (1 / 3) * typical, 4 * gram_error(problem) * stiff_width
    )

    def advance(run: Run, active: Array) -> Run:
        last: _State = run.state
        model = _rounded(program, last.mixture, last.width)
        n_steps = jnp.where(active, _MANY_STEPS, 0)
        found = newton(problem, model, last.x, last.scores, epsilon(typical) ** 0.5, n_steps)
        x = found.x
        mixture = nearest_mixture(last.mixture, program.pieces(found.state.scores), last.width)
        scores = problem.scores(x)
        slopes = weighted(weights, program.mixed_slopes(scores, mixture))
        excess = problem.residual(x, slopes)[1:]
        unsolved = inner(excess, problem.times(excess)).clip(0) / (2 * problem.l2)
        unsolved += problem.has_intercept * typical * jnp.abs(slopes.sum(axis=0)).sum()
        value, gap = duality_gap(problem, program, x, scores, mixture, typical, unsolved)

        is_better = gap <= run.optimality
        best = select(is_better, run.replace(x=x, value=value, optimality=gap), run)
        halves = gap < last.milestone / 2
        idle = jnp.where(halves, 0, last.idle + 1)
        status = first_status(
            ((gap <= aim) | ((best.optimality <= tol) & (idle >= _PATIENCE)), Status.CONVERGED),
            (~jnp.isfinite(gap) | (idle >= _LONG_PATIENCE), Status.STALLED),
        )
        width = jnp.where(found.n_iter <= _FEW_STEPS, _NARROWING, 1) * last.width
        dual = select(is_better, Dual(mixture), last.best)
        milestone = jnp.where(halves, gap, last.milestone)
        state = _State(x, scores, mixture, jnp.maximum(width, narrowest), dual, milestone, idle)
        return best.replace(status=status, state=state)

    x = problem.start()
    scores = problem.scores(x)
    mixture = program.resting(scores)
    run = Run.start(x, x[0, 0], 0, keep_history=False)
    width = jnp.maximum(typical, _FIRST_WIDTH * stiff_width)
    state = _State(x, scores, mixture, width, Dual(mixture), run.optimality, jnp.int32(0))
    run = iterate(advance, run.replace(state=state), max_iter)
    status = first_status((run.optimality <= tol, Status.CONVERGED), otherwise=run.status)
    return run.replace(status=status, state=run.state.best)


def duality_gap(
    problem: KernelProblem,
    program: Pieces,
    x: Array,
    scores: Array,
    mixture: Array,
    typical: Array,
    unsolved: ArrayLike,
) -> tuple[Array, Array]:
    """The objective, and how far it can be above its minimum, as a fraction of itself.

    `unsolved` is what the Lagrangian could still gain at these multipliers.
    """
    pieces = program.pieces(scores)
    penalty = problem.penalty(x, scores)
    rounding = 4 * (problem.rounding(x) + epsilon(x) * jnp.abs(scores).max(axis=1))
    gap = program.slack(pieces, mixture, rounding) + unsolved
    floor = jnp.where(penalty > 0, 0, scores)
    value = program.mean(largest(pieces)) + penalty
    return value, program.relative(gap, floor, pieces, penalty, typical)


def _rounded(program: Pieces, multipliers: Array, width: Array) -> Model:
    def slopes_at(scores: Array) -> Array:
        mixture = nearest_mixture(multipliers, program.pieces(scores), width)
        return program.mixed_slopes(scores, mixture)

    def model(scores: Array) -> Terms:
        pieces = program.pieces(scores)
        mixture = nearest_mixture(multipliers, pieces, width)
        values = over_pieces(mixture * pieces - width / 2 * (mixture - multipliers) ** 2)
        slopes, change = jax.linearize(slopes_at, scores)
        units = jnp.eye(scores.shape[1], dtype=scores.dtype)
        curvature = jax.vmap(lambda unit: change(jnp.tile(unit[None], (len(scores), 1))), 0, 2)(
            units
        )
        parts = values.sum(axis=0), slopes, curvature
        return Terms(*(weighted(program.problem.weights, part) for part in parts))

    return model
