"""How a fit ended."""

import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.pytree import Axis, Pytree, along
from jaxsl.runtime.batching import any_entry
from jaxsl.runtime.precision import where
from jaxsl.runtime.tracing import is_traced


class Status(enum.IntEnum):
    """Why a solver stopped.

    `info.status` holds these values as an integer array. They never change; new ones are appended.

    Attributes:
        CONVERGED: the solver's test was met, or the model needs no solver.
        MAX_ITER: the solver ran out of steps.
        STALLED: the solver can go no further, but it has not reached the minimum.
        NONFINITE: the objective or its derivatives are NaN or infinite.
        INVALID_INPUT: a traced argument was bad, and so could not raise. The parameters are NaN.
        SEPARATED: the objective has no minimum, and some parameters grow without limit.
        UNCHECKED: no test of convergence was asked for: the epochs were run, or the parameters were
            given.

    Examples:
        >>> import jaxsl as sl
        >>> result = sl.fit(sl.LinearRegression(), [[0], [1], [2]], [1, 3, 5])
        >>> sl.Status(int(result.info.status)).name
        'CONVERGED'
    """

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
    """The start and every iterate of a solver that was given `history=True`.

    Each array has `max_iter + 1` rows. Those after row `info.n_iter` repeat it. A fit by epochs has
    the start and a row for each epoch instead.

    Attributes:
        params: the parameters, with a first axis over the iterates.
        objective: the objective at each iterate.

    Examples:
        Each step halves the distance to 3.

        >>> import numpy as np
        >>> import jaxsl as sl
        >>> solver = sl.solvers.GradientDescent(step_size=0.25, max_iter=50, history=True)
        >>> _, info = sl.minimize(lambda x: (x - 3) ** 2, 1.0, solver=solver)
        >>> info.history.params.shape
        (51,)
        >>> print(np.array(info.history.params)[:4].round(2))
        [1.   2.   2.5  2.75]
    """

    params: Any
    objective: Array


class Info(Pytree):
    """A solver's report: `result.info`, or the second result of `minimize`.

    In a batch, every array has the batch axes first. For a model that needs no solver, such as
    `LDA` or k-NN, `n_iter`, `objective` and `optimality` are zero.

    Attributes:
        status: a `Status`, as an integer array.
        n_iter: the steps taken.
        objective: the objective at the returned parameters.
        optimality: the figure that the solver last compared with its `tol`.
        history: the iterates, a `History`, if the solver was given `history=True`; otherwise None.
        rank: for a linear model, how many of its columns (the intercept among them) the data
            and the penalty determine. It is None where the solver does not find that out.
        members: for a multiclass wrapper, the reports of its two-class members, along the last
            axis. The wrapper has their worst status, their summed objective, and their largest
            `n_iter` and `optimality`.

    Examples:
        The second column repeats the first, so the rank is 2 of 3.

        >>> import jaxsl as sl
        >>> info = sl.fit(sl.LinearRegression(), [[0, 0], [1, 1], [2, 2]], [1, 3, 5]).info
        >>> bool(info.converged), int(info.rank)
        (True, 2)
    """

    status: Array
    n_iter: Array
    objective: Array
    optimality: Array
    history: History | None = None
    rank: Array | None = along(counts=Axis.COLUMNS, default=None)  # A ridge holds padding ones.
    members: "Info | None" = along(default=None)

    @property
    def converged(self) -> Array:
        """Whether the status is `CONVERGED`, as a boolean array of the batch's shape."""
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


def first_status(*cases: tuple[Any, Status], otherwise: Status | Array = RUNNING) -> Array:
    """The status of the first case that holds."""
    status = jnp.int32(otherwise)
    for holds, outcome in reversed(cases):
        status = status if holds is False else where(holds, jnp.int32(outcome), status)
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
    """Raised by `check` for a fit that did not converge.

    The message gives the status and its remedy, and for a batch the entries that failed.

    Examples:
        >>> import jaxsl as sl
        >>> import jax, numpy as np
        >>> path = jax.vmap(lambda l2: sl.fit(sl.LinearRegression(l2=l2), [[0], [1]], [0, 1]))
        >>> try:
        ...     sl.check(path(np.array([1.0, -1.0])))
        ... except sl.FitError as error:
        ...     print(str(error).splitlines()[0])
        1 of 2 fits failed.
    """


class ConvergenceWarning(UserWarning):
    """A solver stopped before it reached a minimum.

    The result is still returned, with a status of `MAX_ITER`, `STALLED` or `NONFINITE`. A traced
    fit does not warn, and has only the status.

    Examples:
        >>> import jaxsl as sl
        >>> import warnings
        >>> hurried = sl.LogisticRegression(solver=sl.solvers.Newton(max_iter=1))
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     result = sl.fit(hurried, [[0], [1], [2], [3]], [0, 1, 0, 1])
        >>> caught[0].category is sl.ConvergenceWarning
        True
    """


class SeparationWarning(UserWarning):
    """The objective has no minimum at finite parameters.

    That is so in logistic regression when a plane separates the classes. The result is still
    returned, with the status `SEPARATED`. Add a penalty such as `l2=1e-4`, or use
    `FirthRegression`. A traced fit does not warn, and has only the status.

    Examples:
        >>> import warnings
        >>> import jaxsl as sl
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     result = sl.fit(sl.LogisticRegression(), [[0], [0], [1], [1]], [0, 0, 1, 1])
        >>> caught[0].category.__name__, sl.Status(int(result.info.status)).name
        ('SeparationWarning', 'SEPARATED')
    """
