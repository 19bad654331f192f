"""The methods that `Auto` chooses among for a linear problem.

Each takes the solver, for its limits, the problem, and a start or None. A fallback also takes the
answer of the method that stalled. A method that has a fallback converges only at full rank.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.status import Info, Status
from jaxsl.runtime.batching import only_if
from jaxsl.runtime.precision import epsilon
from jaxsl.solvers.base import Iterative
from jaxsl.solvers.interior_point import InteriorPoint
from jaxsl.solvers.least_squares import LeastSquares
from jaxsl.solvers.line_search import Backtracking
from jaxsl.solvers.linear.newton import exact_newton
from jaxsl.solvers.linear.piecewise import Pieces, gap_tolerance
from jaxsl.solvers.linear.plain import plain_newton
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.linear.sampled import sampled_descent
from jaxsl.solvers.linear.separation import with_separation
from jaxsl.solvers.loop import RUNNING, Run, first_status
from jaxsl.solvers.wide.multipliers import method_of_multipliers
from jaxsl.solvers.wide.newton import truncated_newton

Answer = tuple[Array, Info]

# A ridge below this share of a column's mean square cannot be relied on to pick one minimiser.
_WEAK_RIDGE = 1e-6
# Steps toward a minimum that an exact method is going to finish.
_WARM_UP = 6


def least_squares(solver: Iterative, problem: LinearProblem, start: Array | None) -> Answer:
    return LeastSquares().solve_linear(problem, start)


def undamped_newton(solver: Iterative, problem: LinearProblem, start: Array | None) -> Answer:
    x = problem.informed_start(start)
    run = plain_newton(problem, x, _score_tolerance(solver, x), solver.max_iter)
    return _stalled_if(problem.valid & (run.status != Status.CONVERGED.value), problem, run)


def safeguarded_newton(solver: Iterative, problem: LinearProblem, start: Array | None) -> Answer:
    return _finished_by_newton(solver, problem, _begun(solver, problem, start))


def safeguarded_newton_afresh(
    solver: Iterative, problem: LinearProblem, start: Array | None, stalled: Answer
) -> Answer:
    return safeguarded_newton(solver, problem, start)


def safeguarded_newton_onward(
    solver: Iterative, problem: LinearProblem, start: Array | None, stalled: Answer
) -> Answer:
    x, info = stalled
    run = Run(x, info.objective, info.optimality, jnp.int32(RUNNING), info.n_iter, info.history)
    return _finished_by_newton(solver, problem, run)


def sampled_lbfgs(solver: Iterative, problem: LinearProblem, start: Array | None) -> Answer:
    run = _sampled(solver, problem, start, has_fallback=False)
    return run.x, with_separation(problem, run).report()


def sampled_lbfgs_until_in_doubt(
    solver: Iterative, problem: LinearProblem, start: Array | None
) -> Answer:
    run = _sampled(solver, problem, start, has_fallback=True)
    return run.x, run.report(jnp.int32(problem.design.n_columns))


def matrix_free_newton(solver: Iterative, problem: LinearProblem, start: Array | None) -> Answer:
    run = _begun(solver, problem, start)
    end = truncated_newton(problem, run, _score_tolerance(solver, run.x), solver.max_iter)
    has_free_column = jnp.any(problem.ridge[int(problem.design.intercept) :] == 0)
    run = only_if(has_free_column, lambda: with_separation(problem, end), end)
    return run.x, run.report()


def matrix_free_newton_if_unique(
    solver: Iterative, problem: LinearProblem, start: Array | None
) -> Answer:
    """Where the minimiser may not be unique, it leaves the rank to a method that can find it."""
    is_unique = _has_one_minimiser(problem)
    max_iter = jnp.where(is_unique, solver.max_iter, min(_WARM_UP, solver.max_iter // 2))
    run = _begun(solver, problem, start)
    run = truncated_newton(problem, run, _score_tolerance(solver, run.x), max_iter)
    return _stalled_if(~is_unique & jnp.isfinite(run.value), problem, run)


def interior_point(solver: Iterative, problem: LinearProblem, start: Array | None) -> Answer:
    method = InteriorPoint(max_iter=solver.max_iter, tol=solver.tol, history=solver.history)
    return method.solve_linear(problem, start)


def interior_point_afresh(
    solver: Iterative, problem: LinearProblem, start: Array | None, stalled: Answer
) -> Answer:
    return interior_point(solver, problem, None)


def multipliers(solver: Iterative, problem: LinearProblem, start: Array | None) -> Answer:
    run = _by_multipliers(solver, problem, start, solver.max_iter)
    return run.x, run.report()


def multipliers_if_unique(solver: Iterative, problem: LinearProblem, start: Array | None) -> Answer:
    is_unique = _has_one_minimiser(problem)
    run = _by_multipliers(solver, problem, start, jnp.where(is_unique, solver.max_iter, 0))
    return _stalled_if(~is_unique & jnp.isfinite(run.value), problem, run)


def _begun(solver: Iterative, problem: LinearProblem, start: Array | None) -> Run:
    x = problem.informed_start(start)
    return solver.begin(x, problem.value(x))


def _score_tolerance(solver: Iterative, like: Array) -> ArrayLike:
    return solver.tolerance(epsilon(like) ** 0.5)


def _stalled_if(is_in_doubt: Array, problem: LinearProblem, run: Run) -> Answer:
    status = first_status((is_in_doubt, Status.STALLED), otherwise=run.status)
    return run.x, run.replace(status=status).report(jnp.int32(problem.design.n_columns))


def _finished_by_newton(solver: Iterative, problem: LinearProblem, run: Run) -> Answer:
    tol = _score_tolerance(solver, run.x)
    run, rank = exact_newton(problem, run, Backtracking(), tol, solver.max_iter)
    return run.x, run.report(rank)


def _sampled(
    solver: Iterative, problem: LinearProblem, start: Array | None, has_fallback: bool
) -> Run:
    x = problem.informed_start(start)
    tol = _score_tolerance(solver, x)
    return sampled_descent(
        problem, x, solver.begin, tol, solver.max_iter, cold=start is None, wary=has_fallback
    )


def _by_multipliers(
    solver: Iterative, problem: LinearProblem, start: Array | None, max_iter: ArrayLike
) -> Run:
    x = problem.informed_start(start)
    gaps = solver.tolerance(gap_tolerance(x)), solver.tolerance(gap_tolerance(x) / 100)
    return method_of_multipliers(Pieces.of_problem(problem), x, solver.begin, gaps, max_iter)


def _has_one_minimiser(problem: LinearProblem) -> Array:
    squares = problem.design.absolute_moment(problem.shares[:, None], 2)[:, 0]
    return jnp.all((problem.ridge > _WEAK_RIDGE * squares)[int(problem.design.intercept) :])
