"""The method for tall data: L-BFGS, with gradients from all the rows and curvature from a sample.

    x <- x - B g,        B = the L-BFGS update of (the sample's Hessian)^-1

A pilot fit to the sample gives a start and the first preconditioner. A later one takes its
diagonal from all the rows, and only its correlations from a sample.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.status import Status
from jaxsl.linalg.design import Design
from jaxsl.linalg.leverage import inflates_variance
from jaxsl.runtime.batching import is_batched, only_if, select
from jaxsl.runtime.contexts import for_one_eager_fit
from jaxsl.runtime.precision import epsilon
from jaxsl.solvers.base import Iterative, Run, score_tolerance
from jaxsl.solvers.function import Point
from jaxsl.solvers.lbfgs import Secants
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.linear.rows import relative_change
from jaxsl.solvers.newton.checks import certified, stalled_if
from jaxsl.solvers.newton.driver import SHRINK, Criteria, SearchDirection, drive
from jaxsl.solvers.newton.pilot import PILOT_TOLERANCE, find_start
from jaxsl.solvers.newton.sampled_hessian import (
    MOST_SHIFT,
    SHIFT_ROUNDINGS,
    Preconditioner,
    estimate_hessian,
    is_coupled,
    is_misled,
)

_SECANTS = 10
# Once scores have moved this far, a preconditioner no longer vouches for convergence.
_MAX_DRIFT = 0.5
# A step of L-BFGS can fall short of the minimum by about this factor.
_SHORTFALL = 8
# The largest entry of a normal column is a few times its usual size, and this is allowed for.
_USUAL_TAIL = 8
# Rows that a sample may miss can hide a direction by no more than this factor.
_MAX_INFLATION = 30


class _Limits(NamedTuple):
    """When to estimate the Hessian again, and when to give up.

    Attributes:
        drifted_age, age: the most steps with one estimate, if the scores have drifted and if not.
    """

    drifted_age: int
    age: float
    n_estimates: float
    shortest: float


# Newton's method is the cheaper way after five estimates, or a step that fails four times over.
_WITH_FALLBACK = _Limits(drifted_age=3, age=20, n_estimates=5, shortest=SHRINK**4)
# A batch shares its sample's correlations, which mislead once its entries' curvatures part ways.
_MOST_SHARED_ESTIMATES = 2
# Without a Newton fallback the preconditioner is costly, so it is rebuilt less often.
_ALONE = _Limits(drifted_age=40, age=jnp.inf, n_estimates=jnp.inf, shortest=SHRINK**40)


class _Estimate(NamedTuple):
    """A preconditioner, the secants gathered since, and how many steps have used it."""

    preconditioner: Preconditioner
    secants: Secants
    age: Array
    number: Array
    last_size: Array


class _State(NamedTuple):
    search: SearchDirection
    estimate: _Estimate
    is_usable: Array
    optimality: Array


def sampled_lbfgs(solver: Iterative, problem: LinearProblem, start: Any, has_fallback: bool) -> Run:
    """A run that `has_fallback` stalls as soon as its preconditioner is in doubt."""
    x = problem.informed_start(start)
    tol = score_tolerance(solver, x)
    if not is_coupled(problem):
        problem = problem.replace(design=problem.design.for_gradients())
    limits = _WITH_FALLBACK if has_fallback else _ALONE
    most_estimates: ArrayLike = limits.n_estimates
    if has_fallback:
        is_shared = is_batched(problem.weights[0] + problem.penalty.quadratic()[-1])
        most_estimates = jnp.where(is_shared, _MOST_SHARED_ESTIMATES, most_estimates)
    begun = find_start(problem, x, is_cold=start is None)
    largest = begun.largest

    def fresh(preconditioner: Preconditioner, number: Array) -> _Estimate:
        secants = Secants.empty(_SECANTS, x)
        return _Estimate(preconditioner, secants, jnp.int32(0), number, jnp.zeros((), x.dtype))

    def method(run: Run, active: Array) -> tuple[Array, Criteria, _State]:
        last: _State = run.state
        point = problem.read_alone(_point, Design.for_one_vector, last.search.x)
        is_accepted = last.search.accepts(point)
        is_first = last.search.decrement == 0
        old = last.estimate
        secants = select(is_first, old.secants, old.secants.add(last.search.origin, point))

        has_drifted = old.preconditioner.size_of(point.x - old.preconditioner.x) > _MAX_DRIFT
        is_late = (old.age >= limits.drifted_age) | (last.optimality < PILOT_TOLERANCE)
        is_stale = ~last.is_usable | (has_drifted & is_late) | (old.age >= limits.age)
        estimate = only_if(
            active & is_accepted & is_stale,
            lambda: fresh(estimate_hessian(problem, point.x, False)[1], old.number + 1),
            old._replace(secants=secants),
        )
        preconditioner = estimate.preconditioner
        direction = -estimate.secants.solve(point.gradient, preconditioner.solve)
        direction = problem.rows.without_shifts(direction)

        # A high-leverage row moves further than the rest, and converges at its own pace.
        reach, unit = largest[:, None], preconditioner.unit
        by_term = relative_change(reach * direction, reach * point.x, unit)
        is_usual = reach < _USUAL_TAIL * preconditioner.spread
        by_term = jnp.where(is_usual, by_term / _USUAL_TAIL, by_term * _SHORTFALL / 2)
        size = jnp.maximum(preconditioner.size_of(direction), by_term.max())
        size = jnp.maximum(size, preconditioner.size_of(preconditioner.solve(point.gradient)))
        # The last step leaves an error that depends on how fast the steps have been shrinking.
        rate = jnp.where(size < estimate.last_size, size / estimate.last_size, 1)
        optimality = size * jnp.maximum(_SHORTFALL * rate, 1)

        estimate = estimate._replace(age=estimate.age + 1, last_size=size)
        search = SearchDirection(point, direction, jnp.ones_like(size))
        moved = _State(search, estimate, jnp.array(True), optimality)
        stayed = last._replace(search=last.search.shortened(), is_usable=last.is_usable & ~is_first)
        state = select(is_accepted, moved, stayed)

        # The gradient's rounding moves a score by a few times the inflation times epsilon.
        is_resolved = preconditioner.inflation * epsilon(x) ** 0.5 < 0.2
        is_in_doubt = ~is_resolved | (estimate.number > most_estimates)
        has_failed = ~is_accepted & (last.search.length <= limits.shortest)
        criteria = Criteria(
            state.search.origin.value,
            state.search.decrement,
            state.optimality,
            is_stuck=has_failed,
            is_exact=is_accepted & (is_stale | ~has_drifted),
            gives_up=has_fallback and is_accepted & is_in_doubt,
        )
        criteria = certified(problem, criteria, point.x, direction, active & (optimality <= tol))
        return state.search.origin.x, criteria, state

    run = solver.begin(x, begun.value)
    first = SearchDirection.first(x, begun.value, begun.guess)
    state = _State(
        first, fresh(begun.preconditioner, jnp.int32(0)), begun.is_usable, run.optimality
    )
    run = drive(method, run.replace(state=state), tol, solver.max_iter)
    run = run.state.search.finish(run)

    is_hidden = inflates_variance(
        problem.design,
        problem.weights,
        _MAX_INFLATION if has_fallback else MOST_SHIFT / (SHIFT_ROUNDINGS * epsilon(x)),
        # With a fallback at hand, rows that have lost their curvature need not be told apart.
        curvatures=None if has_fallback else functools.partial(problem.row_curvatures, run.x),
        largest=largest,
        suspected=run.status == Status.CONVERGED.value,
    )
    if has_fallback and not is_coupled(problem) and not for_one_eager_fit.value:
        is_hidden |= only_if(
            is_batched(run.value) & (run.status == Status.CONVERGED.value),
            lambda: is_misled(problem, run.state.estimate.preconditioner),
            jnp.array(False),
        )
    return stalled_if(is_hidden, run)


def _point(problem: LinearProblem, x: Array) -> Point:
    return problem.evaluate(x).point
