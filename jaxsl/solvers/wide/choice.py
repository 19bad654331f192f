"""Which problems `Auto` solves by products alone, and when it hands them to an exact method."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsl.core.batching import only_if
from jaxsl.core.precision import epsilon
from jaxsl.core.status import Info, Status
from jaxsl.linalg.sparse_design import SparseDesign
from jaxsl.solvers.base import Iterative
from jaxsl.solvers.function import MAX_DENSE_HESSIAN
from jaxsl.solvers.interior_point import InteriorPoint
from jaxsl.solvers.least_squares import LeastSquares
from jaxsl.solvers.line_search import Backtracking
from jaxsl.solvers.linear.newton import exact_newton
from jaxsl.solvers.linear.piecewise import Pieces, gap_tolerance
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.linear.separation import with_separation
from jaxsl.solvers.loop import RUNNING, Run
from jaxsl.solvers.wide.multipliers import method_of_multipliers
from jaxsl.solvers.wide.newton import truncated_newton

# A ridge below this share of a column's mean square cannot be relied on to pick one minimiser.
_WEAK_RIDGE = 1e-6
# Steps toward a minimum that an exact method is going to finish.
_WARM_UP = 6
# An interior-point method is worth this many times more arithmetic than Newton's method.
_KINK_ALLOWANCE = 32


def goes_by_products(problem: LinearProblem) -> bool:
    """Whether a Hessian would not fit, or would waste a sparse design."""
    is_sparse = isinstance(problem.design, SparseDesign)
    if not problem.rows.loss.smooth:
        is_cheap = problem.has_cheap_hessian(_KINK_ALLOWANCE)
        return not InteriorPoint.serves(problem) or (is_sparse and not is_cheap)
    if is_sparse:
        return not (LeastSquares.serves(problem) and problem.has_cheap_hessian())
    return problem.design.n_columns > MAX_DENSE_HESSIAN and not LeastSquares.serves(problem)


def solve_by_products(
    solver: Iterative, problem: LinearProblem, start: Array | None
) -> tuple[Array, Info]:
    """Where a Hessian fits after all, an exact method finds the rank and settles any doubt."""
    solve = _solve_smooth if problem.rows.loss.smooth else _solve_kinked
    return solve(solver, problem, problem.informed_start(start))


def _solve_smooth(solver: Iterative, problem: LinearProblem, x: Array) -> tuple[Array, Info]:
    run, tol = solver.begin(x, problem.value(x)), solver.tolerance(epsilon(x) ** 0.5)
    if problem.n_parameters > MAX_DENSE_HESSIAN:
        end = truncated_newton(problem, run, tol, solver.max_iter)
        has_free_column = jnp.any(problem.ridge[int(problem.design.intercept) :] == 0)
        run = only_if(has_free_column, lambda: with_separation(problem, end), end)
        return run.x, run.report()

    def finish(run: Run) -> tuple[Array, Info]:
        run, rank = exact_newton(problem, run, Backtracking(), tol, solver.max_iter)
        return run.x, run.report(rank)

    if problem.has_cheap_hessian():
        return finish(run)
    limit: Any = jnp.where(
        _has_one_minimiser(problem), solver.max_iter, min(_WARM_UP, solver.max_iter // 2)
    )
    run = truncated_newton(problem, run, tol, limit)
    return _unless_in_doubt(problem, run, lambda: finish(run.replace(status=jnp.int32(RUNNING))))


def _solve_kinked(solver: Iterative, problem: LinearProblem, x: Array) -> tuple[Array, Info]:
    gaps = solver.tolerance(gap_tolerance(x)), solver.tolerance(gap_tolerance(x) / 100)
    solve = functools.partial(method_of_multipliers, Pieces.of_problem(problem), x, solver.begin)
    if problem.n_parameters > MAX_DENSE_HESSIAN:
        run = solve(gaps, solver.max_iter)
        return run.x, run.report()
    limit: Any = jnp.where(_has_one_minimiser(problem), solver.max_iter, 0)
    exact = InteriorPoint(max_iter=solver.max_iter, tol=solver.tol, history=solver.history)
    return _unless_in_doubt(problem, solve(gaps, limit), lambda: exact.solve_linear(problem, None))


def _unless_in_doubt(
    problem: LinearProblem, run: Run, exactly: Callable[[], tuple[Array, Info]]
) -> tuple[Array, Info]:
    in_doubt = ~_has_one_minimiser(problem) | (run.status == Status.STALLED.value)
    answer = run.x, run.report(jnp.int32(problem.design.n_columns))
    return only_if(in_doubt & jnp.isfinite(run.value), exactly, answer)


def _has_one_minimiser(problem: LinearProblem) -> Array:
    squares = problem.design.absolute_moment(problem.shares[:, None], 2)[:, 0]
    return jnp.all((problem.ridge > _WEAK_RIDGE * squares)[int(problem.design.intercept) :])
