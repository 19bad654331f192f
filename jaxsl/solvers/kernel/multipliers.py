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

from jaxsl.runtime.precision import epsilon, inner
from jaxsl.solvers.base import Run
from jaxsl.solvers.glm.piecewise import Pieces, nearest_mixture, over_pieces
from jaxsl.solvers.glm.rows import Terms, weighted
from jaxsl.solvers.kernel.duality import Round, close_gap, duality_gap
from jaxsl.solvers.kernel.newton import Model, newton
from jaxsl.solvers.kernel.problem import KernelProblem
from jaxsl.solvers.kernel.system import gram_error

# The kinks narrow by a factor after a round of few Newton steps. A round takes at most many.
_NARROWING = 0.3
_FEW_STEPS = 8
_MANY_STEPS = 40
# As a share of the width at which one row is as stiff as the ridge.
_FIRST_WIDTH = 0.3
# Rounds in which the gap fails to halve, after which a run has stalled.
_PATIENCE = 30


class _State(NamedTuple):
    x: Array
    scores: Array
    mixture: Array
    width: Array


def method_of_multipliers(
    problem: KernelProblem, tolerances: tuple[ArrayLike, ArrayLike], max_iter: int
) -> Run:
    program = Pieces.of_problem(problem.constant)
    weights = problem.constant.weights
    typical = program.typical_spread()
    typical = jnp.where(typical > 0, typical, 1)
    stiff_width = inner(weights[:, None] ** 2, problem.diagonal) / problem.l2
    # Any narrower, and rounding would swamp the multipliers, or the ridge beside the curvature.
    narrowest = jnp.maximum(
        epsilon(typical) ** (1 / 3) * typical, 4 * gram_error(problem) * stiff_width
    )

    def advance(last: _State, active: Array) -> Round:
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
        width = jnp.where(found.n_iter <= _FEW_STEPS, _NARROWING, 1) * last.width
        state = _State(x, scores, mixture, jnp.maximum(width, narrowest))
        return Round(state, x, mixture, value, gap)

    x = problem.start()
    scores = problem.scores(x)
    mixture = program.resting(scores)
    state = _State(x, scores, mixture, jnp.maximum(typical, _FIRST_WIDTH * stiff_width))
    return close_gap(advance, (state, x, mixture), tolerances, max_iter, _PATIENCE)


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
