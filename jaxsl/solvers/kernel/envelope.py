"""The augmented Lagrangian method in a kernel's space, where each round is a whole Newton run.

It is slower than sequential minimal optimisation where that converges, and does not mind a weak
penalty.
"""

import jax.numpy as jnp
from jax import Array

from jaxsl.runtime.precision import epsilon, inner
from jaxsl.solvers.base import Run
from jaxsl.solvers.kernel.newton import newton
from jaxsl.solvers.kernel.problem import KernelProblem
from jaxsl.solvers.kernel.system import gram_error
from jaxsl.solvers.linear.rows import weighted
from jaxsl.solvers.piecewise.augmented_lagrangian import (
    MANY_STEPS,
    Envelope,
    Minimised,
    augmented_lagrangian,
)
from jaxsl.solvers.piecewise.duality import Goal, Round
from jaxsl.solvers.piecewise.pieces import Pieces, nearest_duals


def minimise_envelopes(problem: KernelProblem, goal: Goal) -> Run:
    program = Pieces.of_problem(problem.constant)
    weights = problem.constant.weights
    typical = program.typical_spread()
    typical = jnp.where(typical > 0, typical, 1)
    # The width at which one row is as stiff as the ridge.
    stiff_width = inner(weights[:, None] ** 2, problem.diagonal) / problem.l2
    eps = epsilon(typical)
    narrowest = jnp.maximum(eps ** (1 / 3) * typical, 4 * gram_error(problem) * stiff_width)

    def minimise(last: tuple[Array, Array], envelope: Envelope, active: Array) -> Minimised:
        found = newton(problem, envelope, *last, eps**0.5, jnp.where(active, MANY_STEPS, 0))
        x = found.x
        duals = nearest_duals(envelope.duals, program.pieces(found.state[0]), envelope.width)
        scores = problem.scores(x)
        gradients = weighted(weights, program.subgradients(scores, duals))
        excess = problem.residual(x, gradients)[1:]
        unsolved = inner(excess, problem.times(excess)).clip(0) / (2 * problem.l2)
        unsolved += problem.has_intercept * typical * jnp.abs(gradients.sum(axis=0)).sum()
        value, gap = problem.duality_gap(program, x, scores, duals, typical, unsolved)
        return Minimised(Round((x, scores), x, duals, value, gap), found.n_iter, True, narrowest)

    x = problem.start()
    scores = problem.scores(x)
    first = Envelope(program, program.resting(scores), jnp.maximum(typical, 0.3 * stiff_width))
    run = Run.start(x, x[0, 0], 0, keep_history=False).replace(state=(x, scores))
    return augmented_lagrangian(minimise, first, run, goal, few_steps=8, patience=(3, 30))
