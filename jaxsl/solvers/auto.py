"""The default solver: the methods for a linear problem, and the choice among them.

Each method takes the solver, for its limits, the problem, and a start or None. A fallback also
takes the answer of the method that failed. A method with a fallback converges only at full rank.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.status import RUNNING, Info, Status, first_status
from jaxsl.linalg.coded_design import CodedDesign
from jaxsl.linalg.sparse_design import SparseDesign
from jaxsl.losses.hinge import Hinge
from jaxsl.losses.regression import Squared
from jaxsl.runtime.batching import only_if
from jaxsl.runtime.contexts import for_one_eager_fit
from jaxsl.runtime.fallback import fallback_for_entries
from jaxsl.runtime.precision import epsilon
from jaxsl.solvers.backtracking import Backtracking
from jaxsl.solvers.base import Iterative, Run, gradient_tolerance
from jaxsl.solvers.exact_line_search import Wolfe
from jaxsl.solvers.function import MAX_DENSE_HESSIAN, FunctionProblem
from jaxsl.solvers.glm import dense, sampled
from jaxsl.solvers.glm.certificates import with_separation
from jaxsl.solvers.glm.interior_point import InteriorPoint
from jaxsl.solvers.glm.lasso import LassoProblem, proximal_newton
from jaxsl.solvers.glm.least_squares import LeastSquares, factorised_side
from jaxsl.solvers.glm.matrix_free import truncated_newton
from jaxsl.solvers.glm.multipliers import method_of_multipliers
from jaxsl.solvers.glm.piecewise import Pieces, gap_tolerance
from jaxsl.solvers.glm.problem import LinearProblem
from jaxsl.solvers.glm.sampled_gram import break_even
from jaxsl.solvers.lbfgs import LBFGS
from jaxsl.solvers.newton import Newton

Answer = tuple[Array, Info]

# For any function: a Hessian costs about one gradient for each parameter.
_MAX_NEWTON_PARAMETERS = 64
# The largest matrix that least squares or an interior-point method factorises unasked.
_MAX_FACTORISED = 4096
# On a sparse design, an interior-point method is worth this many times Newton's arithmetic.
_KINK_ALLOWANCE = 32
# Rows x parameters^2 from which a sample's curvature is quicker than that of all the rows. For one
# eager fit it must also repay a longer compilation.
_LEAST_SAMPLED_WORK = 2**21
_LEAST_SAMPLED_EAGER_WORK = 2**26
# Past this, even a sample that holds most of the rows is worth taking.
_COSTLY_HESSIAN_WORK = 2**27
# A ridge below this share of a column's mean square cannot be relied on to pick one minimiser.
_WEAK_RIDGE = 1e-6
# Steps toward a minimum that an exact method is going to finish.
_WARM_UP = 6


class Plan(NamedTuple):
    """Two of the methods below. The fallback takes over wherever the first one fails."""

    first: Callable[..., Answer]
    fallback: Callable[..., Answer] | None = None


def choose_method(problem: LinearProblem, *, history: bool = False, is_eager: bool = False) -> Plan:
    """How `Auto` solves a linear problem. It depends on shapes and structure alone."""
    if isinstance(problem.design, CodedDesign) and (plan := _plan_for_factors(problem, history)):
        return plan
    is_sparse = isinstance(problem.design, SparseDesign)
    hessian_fits = problem.n_parameters <= MAX_DENSE_HESSIAN

    if not problem.rows.loss.smooth:
        wastes_zeros = is_sparse and not problem.has_cheap_hessian(_KINK_ALLOWANCE)
        # A hinge nearly always has the ridge that the method of multipliers needs. One that lacks
        # it pays for compiling the fallback.
        if type(problem.rows.loss) is Hinge and break_even(problem):
            wastes_zeros = not problem.has_cheap_hessian()
        if problem.n_parameters <= _MAX_FACTORISED and not wastes_zeros:
            return Plan(interior_point)
        if hessian_fits:
            return Plan(multipliers_if_unique, interior_point_afresh)
        return Plan(multipliers)

    is_squared = type(problem.rows.loss) is Squared
    is_direct = is_squared and factorised_side(problem.design) <= _MAX_FACTORISED
    is_direct = is_direct and (not is_sparse or problem.has_cheap_hessian())
    if is_direct and not history:
        return Plan(least_squares)

    if not is_direct and (is_sparse or problem.design.n_columns > MAX_DENSE_HESSIAN):
        if not hessian_fits:
            return Plan(matrix_free_newton)
        if problem.has_cheap_hessian():
            return Plan(safeguarded_newton)
        return Plan(matrix_free_newton_if_unique, safeguarded_newton_onward)

    if not hessian_fits:
        return Plan(sampled_lbfgs)
    if _is_worth_sampling(problem, is_eager):
        return Plan(sampled_lbfgs_until_in_doubt, safeguarded_newton_onward)
    if history:
        return Plan(safeguarded_newton)
    return Plan(undamped_newton, safeguarded_newton_afresh)


def _plan_for_factors(problem: LinearProblem, history: bool) -> Plan | None:
    """Their Hessian is made of cross-tables, and so is cheap if it can be factorised."""
    loss = problem.rows.loss
    if problem.design.values.is_redundant:  # type: ignore[attr-defined]
        return Plan(matrix_free_newton)
    if not loss.smooth:
        return Plan(interior_point) if problem.n_parameters <= _MAX_FACTORISED else None
    if problem.n_parameters > (_MAX_FACTORISED if type(loss) is Squared else MAX_DENSE_HESSIAN):
        return None
    return Plan(safeguarded_newton) if history else Plan(undamped_newton, safeguarded_newton_afresh)


class Auto(Iterative):
    """The default solver: Newton's method for small problems, and L-BFGS for large ones.

    The choice depends on shapes and structure alone. For `minimize` and `Differentiable` it is
    Newton's method up to 64 parameters. For a linear model:

    - Squared error goes to `LeastSquares`, unless a history is asked for.
    - Piecewise-linear losses go to `InteriorPoint`, or if they are too large for it, to the method
      of multipliers.
    - An L1 penalty goes to the proximal form of Newton's method. No other solver serves one.
    - With many rows, L-BFGS takes its curvature from a sample of them and its gradients from all of
      them. It hands over to Newton's method where the sample cannot be trusted.
    - With very many columns, or sparse ones whose Hessian is costly, Newton's steps come from
      conjugate gradients.

    Args:
        max_iter: The most steps to take.
        tol: The value of `info.optimality` to stop at, whose meaning is the chosen method's. None
            suits that method and the precision of the data.
        history: Whether to keep every iterate and its objective, in `info.history`.

    Examples:
        >>> import jaxsl as sl
        >>> x, info = sl.minimize(lambda x: (x - 3) ** 2, 0.0, solver=sl.solvers.Auto(max_iter=50))
        >>> round(float(x), 3), bool(info.converged)
        (3.0, True)
    """

    def solve(self, problem: FunctionProblem, start: Array) -> tuple[Array, Info]:
        method = Newton if start.size <= _MAX_NEWTON_PARAMETERS else LBFGS
        solver = method(max_iter=self.max_iter, tol=self.tol, history=self.history)
        return solver.solve(problem, start)

    def plan(self, problem: LinearProblem) -> Plan:
        return choose_method(problem, history=self.history, is_eager=for_one_eager_fit.value)

    def solve_linear(self, problem: LinearProblem, start: Array | None) -> tuple[Array, Info]:
        plan = self.plan(problem)
        answer = plan.first(self, problem, start)
        if plan.fallback is None:
            return answer
        status = answer[1].status
        has_failed = (status == Status.STALLED.value) | (status == Status.NONFINITE.value)
        arguments = self, problem, start, answer
        return fallback_for_entries(problem.valid & has_failed, plan.fallback, arguments, answer)

    def solve_lasso(self, problem: LassoProblem, start: Array | None) -> tuple[Array, Info]:
        x = problem.smooth.informed_start(start)
        tol = self.tolerance(gradient_tolerance(x))
        run = proximal_newton(problem, x, self.begin, tol, self.max_iter)
        return run.x, run.report()


def _is_worth_sampling(problem: LinearProblem, is_eager: bool) -> bool:
    n_rows = problem.design.n_rows
    n_columns = problem.design.n_columns
    work = n_rows * problem.n_parameters**2
    least_work = _LEAST_SAMPLED_EAGER_WORK if is_eager else _LEAST_SAMPLED_WORK
    is_tall = n_rows >= max(2**14, 200 * n_columns) and work > least_work
    is_costly = n_rows >= 32 * n_columns and work > _COSTLY_HESSIAN_WORK
    return is_tall or is_costly


def least_squares(solver: Iterative, problem: LinearProblem, start: Array | None) -> Answer:
    return LeastSquares().solve_linear(problem, start)


def undamped_newton(solver: Iterative, problem: LinearProblem, start: Array | None) -> Answer:
    x = problem.informed_start(start)
    run = dense.undamped_newton(problem, x, score_tolerance(solver, x), solver.max_iter)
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
    x = problem.informed_start(x)
    run = Run(x, problem.value(x), info.optimality, jnp.int32(RUNNING), info.n_iter, info.history)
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
    end = truncated_newton(problem, run, score_tolerance(solver, run.x), solver.max_iter)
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
    run = truncated_newton(problem, run, score_tolerance(solver, run.x), max_iter)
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


def score_tolerance(solver: Iterative, like: Array) -> ArrayLike:
    return solver.tolerance(epsilon(like) ** 0.5)


def _stalled_if(is_in_doubt: Array, problem: LinearProblem, run: Run) -> Answer:
    status = first_status((is_in_doubt, Status.STALLED), otherwise=run.status)
    return run.x, run.replace(status=status).report(jnp.int32(problem.design.n_columns))


def _finished_by_newton(solver: Iterative, problem: LinearProblem, run: Run) -> Answer:
    tol = score_tolerance(solver, run.x)
    # Where the curvature can jump, Newton's step may be far too short as well as too long.
    search = Backtracking() if problem.rows.loss.is_likelihood else Wolfe(flatness=0.1)
    run, rank = dense.safeguarded_newton(problem, run, search, tol, solver.max_iter)
    return run.x, run.report(rank)


def _sampled(
    solver: Iterative, problem: LinearProblem, start: Array | None, has_fallback: bool
) -> Run:
    x = problem.informed_start(start)
    tol = score_tolerance(solver, x)
    return sampled.sampled_lbfgs(
        problem,
        x,
        solver.begin,
        tol,
        solver.max_iter,
        is_cold=start is None,
        has_fallback=has_fallback,
    )


def _by_multipliers(
    solver: Iterative, problem: LinearProblem, start: Array | None, max_iter: ArrayLike
) -> Run:
    x = problem.informed_start(start)
    gaps = solver.tolerance(gap_tolerance(x)), solver.tolerance(gap_tolerance(x) / 100)
    return method_of_multipliers(Pieces.of_problem(problem), x, solver.begin, gaps, max_iter)


def _has_one_minimiser(problem: LinearProblem) -> Array:
    squares = problem.design.absolute_moment(problem.weights[:, None], 2)[:, 0]
    return jnp.all((problem.ridge > _WEAK_RIDGE * squares)[int(problem.design.intercept) :])
