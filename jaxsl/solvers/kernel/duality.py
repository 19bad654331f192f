"""The duality gap of a kernel problem with kinks, and when it ends a run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.status import Status, first_status
from jaxsl.runtime.batching import select
from jaxsl.runtime.precision import epsilon
from jaxsl.solvers.base import Run, iterate
from jaxsl.solvers.glm.piecewise import Pieces, largest
from jaxsl.solvers.kernel.problem import KernelProblem

# Rounds in which the gap fails to halve, after which a run that has converged ends.
PATIENCE = 3


class Round(NamedTuple):
    """Where a round leaves a method. `mixture` is the multipliers: (pieces, terms, rows)."""

    state: Any
    x: Array
    mixture: Array
    value: Array
    gap: Array


class _Record(NamedTuple):
    own: Any
    best_mixture: Array
    milestone: Array
    idle: Array


def close_gap(
    advance: Callable[[Any, Array], Round],
    start: tuple[Any, Array, Array],
    tolerances: tuple[ArrayLike, ArrayLike],
    max_iter: int,
    patience: int,
) -> Run:
    """Converge at the first of two relative gaps, and go on to the second if it is near.

    `start` is a state, an x and a mixture. The run holds its best round, with that mixture.
    """
    tol, aim = tolerances

    def step(run: Run, active: Array) -> Run:
        last: _Record = run.state
        state, x, mixture, value, gap = advance(last.own, active)
        is_better = gap <= run.optimality
        best = select(is_better, run.replace(x=x, value=value, optimality=gap), run)
        halves = gap < last.milestone / 2
        idle = jnp.where(halves, 0, last.idle + 1)
        status = first_status(
            ((gap <= aim) | ((best.optimality <= tol) & (idle >= PATIENCE)), Status.CONVERGED),
            (~jnp.isfinite(gap) | (idle >= patience), Status.STALLED),
        )
        mixture = jnp.where(is_better, mixture, last.best_mixture)
        record = _Record(state, mixture, jnp.where(halves, gap, last.milestone), idle)
        return best.replace(status=status, state=record)

    state, x, mixture = start
    run = Run.start(x, x[0, 0], 0, keep_history=False)
    record = _Record(state, mixture, run.optimality, jnp.int32(0))
    run = iterate(step, run.replace(state=record), max_iter)
    status = first_status((run.optimality <= tol, Status.CONVERGED), otherwise=run.status)
    return run.replace(status=status, state=run.state.best_mixture)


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
