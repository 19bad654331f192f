"""The one loop that every iterative solver runs in."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.core.pytree import Pytree
from jaxsl.core.status import History, Info, Status
from jaxsl.runtime.batching import any_entry, select
from jaxsl.runtime.limits import require_room

# A run that is still going has the status that it will keep if it runs out of steps.
RUNNING = Status.MAX_ITER


class Run(Pytree):
    """Where a solver stands. `memory` is the solver's own."""

    x: Array
    value: Array
    optimality: Array
    status: Array
    n_iter: Array
    history: History | None
    memory: Any = None

    @classmethod
    def start(cls, x: Array, value: Array, max_iter: int, keep_history: bool) -> Self:
        rows = max_iter + 1 if keep_history else 0
        if keep_history:
            work, remedy = "The history would hold {} parameters", "lower max_iter"
            require_room(work, (rows, x.size), x.dtype, remedy, copies=2, varies_with=value)
        history = History(jnp.broadcast_to(x, (rows, *x.shape)), jnp.full(rows, value))
        return cls(
            x,
            value,
            optimality=jnp.full_like(value, jnp.inf),
            status=first_status((~jnp.isfinite(value), Status.NONFINITE)),
            n_iter=jnp.int32(0),
            history=history if keep_history else None,
        )

    @property
    def running(self) -> Array:
        return self.status == RUNNING.value

    def report(self, rank: Array | None = None) -> Info:
        def pad(rows: Array, last: Array) -> Array:
            taken = jnp.arange(len(rows), dtype=jnp.int32) < self.n_iter
            return jnp.where(jnp.expand_dims(taken, range(1, rows.ndim)), rows, last[None])

        history = self.history and jax.tree.map(pad, self.history, History(self.x, self.value))
        return Info(self.status, self.n_iter, self.value, self.optimality, history, rank)


def first_status(*cases: tuple[Array, Status], otherwise: Status | Array = RUNNING) -> Array:
    """The status of the first case that holds."""
    status = jnp.int32(otherwise)
    for holds, outcome in reversed(cases):
        status = jnp.where(holds, jnp.int32(outcome), status)
    return status


def iterate(step: Callable[[Run, Array], Run], run: Run, max_iter: ArrayLike) -> Run:
    """Call `step(run, active)` until the run has a verdict or has taken `max_iter` steps.

    In a batch, entries that have finished are stepped too and the result is dropped; `active`
    lets a step keep them from prolonging its own loops.
    """

    def is_active(run: Run) -> Array:
        return run.running & (run.n_iter < max_iter)

    def advance(run: Run) -> Run:
        active, history = is_active(run), run.history
        run = run.replace(history=None)  # Selecting between two histories would copy them.
        run = select(active, step(run, active).replace(n_iter=run.n_iter + 1), run)
        if history is None:
            return run
        latest = History(run.x, run.value)
        record = jax.tree.map(lambda rows, row: rows.at[run.n_iter].set(row), history, latest)
        return run.replace(history=record)

    return lax.while_loop(lambda run: any_entry(is_active(run)), advance, run)
