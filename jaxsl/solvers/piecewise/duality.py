"""When a duality gap ends a run: the loop of every method for losses with kinks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.status import Status, first_status
from jaxsl.runtime.batching import select
from jaxsl.solvers.base import Iterative, Run, iterate


class Round(NamedTuple):
    """Where a round leaves a method. The dual variables are (pieces, terms, rows)."""

    state: Any
    x: Array
    duals: Any
    value: Array
    gap: Array


class Goal(NamedTuple):
    """A run converges at a relative gap of `tol`, and goes on to `aim` if that comes quickly."""

    tol: ArrayLike
    aim: ArrayLike
    max_iter: ArrayLike

    @classmethod
    def of(cls, solver: Iterative, like: Any) -> "Goal":
        default = gap_tolerance(like)
        return cls(solver.tolerance(default), solver.tolerance(default / 100), solver.max_iter)


def close_gap(
    advance: Callable[[Any, Array], Round], run: Run, goal: Goal, patience: tuple[int, int]
) -> Run:
    """`run.state` is a method's state and duals. It ends with the best round, and its duals.

    `patience` counts rounds in which the gap fails to halve: the first ends a run that has
    converged, and the second any run.
    """

    def step(run: Run, active: Array) -> Run:
        own, best_duals, milestone, idle = run.state
        own, x, duals, value, gap = advance(own, active)
        # The gap does not fall in every round, and rounding ends by spoiling the iterates.
        latest = run.replace(x=x, value=value, optimality=gap), duals
        best, duals = select(gap <= run.optimality, latest, (run, best_duals))
        halves = gap < milestone / 2
        idle = jnp.where(halves, 0, idle + 1)
        has_slowed = (best.optimality <= goal.tol) & (idle >= patience[0])
        status = first_status(
            ((gap <= goal.aim) | has_slowed, Status.CONVERGED),
            (~jnp.isfinite(gap) | (idle >= patience[1]), Status.STALLED),
        )
        milestone = jnp.where(halves, gap, milestone)
        return best.replace(status=status, state=(own, duals, milestone, idle))

    run = run.replace(state=(*run.state, run.optimality, jnp.int32(0)))
    run = iterate(step, run, goal.max_iter)
    status = first_status((run.optimality <= goal.tol, Status.CONVERGED), otherwise=run.status)
    return run.replace(status=status, state=run.state[1])


def gap_tolerance(like: Any) -> float:
    return 1e-8 if like.dtype == jnp.float64 else 1e-4
