"""How a fit ended."""

import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.pytree import Pytree
from jaxsl.runtime.batching import any_entry
from jaxsl.runtime.tracing import is_traced


class Status(enum.IntEnum):
    """Why a solver stopped. The values never change; new ones are appended."""

    CONVERGED = 0
    MAX_ITER = 1
    STALLED = 2
    NONFINITE = 3
    INVALID_INPUT = 4
    SEPARATED = 5
    # No test of convergence was asked for: the epochs were run, or the parameters were given.
    UNCHECKED = 6


# A run that is still going has the status that it will keep if it runs out of steps.
RUNNING = Status.MAX_ITER


class History(Pytree):
    """The start and every iterate: `max_iter + 1` rows, padded with the last."""

    params: Any
    objective: Array


class Info(Pytree):
    """A solver's report.

    Attributes:
        status: a `Status`, as an integer array.
        n_iter: the steps taken.
        objective: the objective at the returned parameters.
        optimality: the figure that the solver last compared with its `tol`.
        history: the iterates, if the solver was given `history=True`.
        rank: for a linear model, how many of its columns (the intercept among them) the data
            and the penalty determine.
        members: for a wrapper, the reports of its two-class members, along the last axis.
    """

    status: Array
    n_iter: Array
    objective: Array
    optimality: Array
    history: History | None = None
    rank: Array | None = None
    members: "Info | None" = None

    @property
    def converged(self) -> Array:
        if (
            isinstance(self.status, Array)
            and not is_traced(self.status)
            and self.status.is_fully_replicated
        ):
            # On the host, where a comparison needs no program.
            with jax.ensure_compile_time_eval():
                return jax.device_put(np.asarray(self.status) == Status.CONVERGED)
        return self.status == Status.CONVERGED.value


def is_usable(status: Any) -> Any:
    """Whether a fit ended as it was asked to."""
    return (status == Status.CONVERGED.value) | (status == Status.UNCHECKED.value)


def first_status(*cases: tuple[Array, Status], otherwise: Status | Array = RUNNING) -> Array:
    """The status of the first case that holds."""
    status = jnp.int32(otherwise)
    for holds, outcome in reversed(cases):
        status = jnp.where(holds, jnp.int32(outcome), status)
    return status


def translated(history: History | None, function: Callable[[Any], Any]) -> History | None:
    """The history with `function` applied to each iterate."""
    return history and history.replace(params=jax.vmap(function)(history.params))


def wants_fallback(valid: Array, status: Array, numbers: Any) -> Array:
    """Whether `valid` input led to NaN among the `numbers`, or to a status that NaN leads to."""
    has_failed = (status == Status.STALLED.value) | (status == Status.NONFINITE.value)
    for leaf in jax.tree.leaves(numbers):
        has_failed |= jnp.issubdtype(jnp.result_type(leaf), jnp.floating) and jnp.isnan(leaf).any()
    return valid & has_failed


def any_wants_fallback(valid: Array, status: Array, numbers: Any) -> Array:
    """`wants_fallback` over the enclosing `vmap`s, so that the caller can read it."""
    return any_entry(wants_fallback(valid, status, numbers))


class FitError(RuntimeError):
    """Raised by `check` for a fit that did not converge."""


class ConvergenceWarning(UserWarning):
    """A solver stopped before it reached a minimum."""


class SeparationWarning(UserWarning):
    """The objective has no minimum at finite parameters."""
