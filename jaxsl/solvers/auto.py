"""The default solver: the methods for a linear problem, and the choice among them.

Each method takes the solver, for its limits, the problem, and a start or None. A fallback also
takes the answer of the method that failed. A smooth method with a fallback converges only at full
rank.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.model import Task
from jaxsl.core.status import RUNNING, Info, Status, first_status
from jaxsl.linalg.coded_design import CodedDesign
from jaxsl.linalg.sparse_design import SparseDesign
from jaxsl.runtime.contexts import for_one_eager_fit
from jaxsl.runtime.fallback import fallback_for_entries
from jaxsl.runtime.limits import largest_factorised
from jaxsl.solvers.base import Iterative, Report, Run, gradient_tolerance, score_tolerance
from jaxsl.solvers.function import MAX_DENSE_HESSIAN, FunctionProblem
from jaxsl.solvers.lbfgs import LBFGS
from jaxsl.solvers.linear.least_squares import LeastSquares, factorised_side
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.newton import careful, proximal, quick, sampled
from jaxsl.solvers.newton.careful_proximal import careful_proximal_newton
from jaxsl.solvers.newton.checks import with_separation
from jaxsl.solvers.newton.sampled_gram import break_even
from jaxsl.solvers.newton.solver import Newton
from jaxsl.solvers.newton.truncated import truncated_newton
from jaxsl.solvers.piecewise.augmented_lagrangian import by_conjugate_gradients
from jaxsl.solvers.piecewise.duality import Goal
from jaxsl.solvers.piecewise.interior_point import InteriorPoint

Answer = tuple[Array, Info]

# For any function: a Hessian costs about one gradient for each parameter.
_MAX_NEWTON_PARAMETERS = 64
# The largest matrix that least squares or an interior-point method factorises unasked.
_MAX_FACTORISED = 4096
# On a sparse design, an interior-point method is worth this many times Newton's arithmetic.
_KINK_ALLOWANCE = 32
# Rows x parameters^2 from which a sample's curvature is quicker than that of all the rows.
_LEAST_SAMPLED_WORK = 2**21
# Past this, even a sample that holds most of the rows is worth taking.
_COSTLY_HESSIAN_WORK = 2**27
# Below this, one eager fit would save a few hundredths of a second, and compile for seconds more.
_LEAST_EAGER_WORK = 2**29
# A lasso that needs more steps than this has a Gram matrix with too few digits.
_MAX_PROXIMAL_STEPS = 100


class Plan(NamedTuple):
    """Two of the methods below. The fallback takes over wherever the first one fails."""

    first: Callable[..., Any]
    fallback: Callable[..., Any] | None = None


def choose_method(problem: LinearProblem, *, history: bool = False, is_eager: bool = False) -> Plan:
    """How `Auto` solves a linear problem. It depends on shapes and structure alone."""
    if problem.penalty.nonsmooth is not None:
        is_too_wide = (
            proximal.goes_by_products(problem) and problem.n_parameters > MAX_DENSE_HESSIAN
        )
        return Plan(proximal_newton, None if is_too_wide else careful_lasso)
    if isinstance(problem.design, CodedDesign) and (plan := _plan_for_factors(problem, history)):
        return plan
    is_sparse = isinstance(problem.design, SparseDesign)
    affordable = largest_factorised(problem.design.dtype)
    most, most_direct = min(MAX_DENSE_HESSIAN, affordable), min(_MAX_FACTORISED, affordable)
    hessian_fits = problem.n_parameters <= most

    if not problem.rows.loss.smooth:
        is_costly = is_sparse and not problem.has_cheap_hessian(_KINK_ALLOWANCE)
        # A hinge nearly always has the ridge that the augmented Lagrangian needs. One that lacks
        # it pays for compiling the fallback.
        if problem.rows.loss.task is Task.BINARY and break_even(problem):
            is_costly = not problem.has_cheap_hessian()
        if problem.n_parameters <= most_direct and not is_costly:
            return Plan(interior_point)
        if hessian_fits:
            return Plan(augmented_lagrangian_if_unique, interior_point)
        return Plan(augmented_lagrangian)

    is_direct = problem.rows.loss.is_quadratic and (not is_sparse or problem.has_cheap_hessian())
    is_direct = is_direct and factorised_side(problem.design) <= most_direct
    if is_direct and not history:
        return Plan(least_squares)

    if not is_direct and (is_sparse or problem.design.n_columns > most):
        if not hessian_fits:
            return Plan(matrix_free_newton)
        if problem.has_cheap_hessian():
            return Plan(careful_newton)
        return Plan(matrix_free_newton_if_unique, careful_newton_onward)

    if not hessian_fits:
        return Plan(sampled_lbfgs)
    if _is_worth_sampling(problem, is_eager):
        return Plan(sampled_lbfgs_until_in_doubt, careful_newton_onward)
    if history:
        return Plan(careful_newton)
    return Plan(quick_newton, careful_newton)


def _plan_for_factors(problem: LinearProblem, history: bool) -> Plan | None:
    """Their Hessian is made of cross-tables, and so is cheap if it can be factorised."""
    loss = problem.rows.loss
    if problem.design.values.is_redundant:  # type: ignore[attr-defined]
        return Plan(matrix_free_newton)
    if not loss.smooth:
        return Plan(interior_point) if problem.n_parameters <= _MAX_FACTORISED else None
    if problem.n_parameters > (_MAX_FACTORISED if loss.is_quadratic else MAX_DENSE_HESSIAN):
        return None
    return Plan(careful_newton) if history else Plan(quick_newton, careful_newton)


class Auto(Iterative):
    """The default solver: Newton's method for small problems, and L-BFGS for large ones.

    The choice depends on shapes and structure alone. For `minimize` and `Differentiable` it is
    Newton's method up to 64 parameters. For a linear model:

    - Squared error goes to `LeastSquares`, unless a history is asked for.
    - Piecewise-linear losses go to `InteriorPoint`, or if they are too large for it, to an
      augmented Lagrangian method.
    - An L1 penalty goes to the proximal form of Newton's method. No other solver serves one.
    - With many rows, L-BFGS takes its curvature from a sample of them and its gradients from all of
      them. It hands over to Newton's method where the sample cannot be trusted.
    - Data that these find hard, such as collinear columns, goes to Newton's method in float64.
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

    is_automatic: ClassVar[bool] = True

    def solve(self, problem: FunctionProblem, start: Array) -> tuple[Array, Info]:
        method = Newton if start.size <= _MAX_NEWTON_PARAMETERS else LBFGS
        solver = method(max_iter=self.max_iter, tol=self.tol, history=self.history)
        return solver.solve(problem, start)

    def plan(self, problem: LinearProblem) -> Plan:
        return choose_method(problem, history=self.history, is_eager=for_one_eager_fit.value)

    def solve_linear(self, problem: LinearProblem, start: Array | None) -> tuple[Array, Info]:
        plan = self.plan(problem)
        x, info = plan.first(self, problem, start)
        answer: Answer = x, Report.of(x, info)
        if plan.fallback is None:
            return answer
        has_failed = (info.status == Status.STALLED.value) | (info.status == Status.NONFINITE.value)
        arguments = self, problem, start, answer
        return fallback_for_entries(problem.valid & has_failed, plan.fallback, arguments, answer)


def _is_worth_sampling(problem: LinearProblem, is_eager: bool) -> bool:
    n_rows = problem.design.n_rows
    n_columns = problem.design.n_columns
    work = n_rows * problem.n_parameters**2
    is_tall = n_rows >= max(2**14, 200 * n_columns) and work > _LEAST_SAMPLED_WORK
    is_costly = n_rows >= 32 * n_columns and work > _COSTLY_HESSIAN_WORK
    return (is_tall or is_costly) and (not is_eager or work > _LEAST_EAGER_WORK)


def least_squares(solver: Iterative, problem: LinearProblem, start: Array | None) -> Answer:
    return LeastSquares().solve_linear(problem, start)


def quick_newton(solver: Iterative, problem: LinearProblem, start: Array | None) -> Answer:
    x = problem.informed_start(start)
    run = quick.quick_newton(problem, x, score_tolerance(solver, x), solver.max_iter)
    return _at_full_rank(problem, run, problem.valid & (run.status != Status.CONVERGED.value))


def careful_newton(solver: Iterative, problem: LinearProblem, start: Any, *_: Any) -> Answer:
    x = problem.informed_start(start)
    # Unless it is to be reported, the first value is not worth a pass.
    value = problem.value(x) if solver.history or not solver.max_iter else jnp.zeros((), x.dtype)
    tol = careful_tolerance(solver, problem)
    return careful.careful_newton(problem, solver.begin(x, value), tol, solver.max_iter)


def careful_newton_onward(solver: Iterative, problem: LinearProblem, _: Any, last: Any) -> Answer:
    run = _resumed(problem, *last)
    return careful.careful_newton(problem, run, careful_tolerance(solver, problem), solver.max_iter)


def sampled_lbfgs(solver: Iterative, problem: LinearProblem, start: Array | None) -> Answer:
    run = sampled.sampled_lbfgs(solver, problem, start, has_fallback=False)
    return run.x, with_separation(problem, run).report()


def sampled_lbfgs_until_in_doubt(solver: Iterative, problem: LinearProblem, start: Any) -> Answer:
    return _at_full_rank(problem, sampled.sampled_lbfgs(solver, problem, start, has_fallback=True))


def matrix_free_newton(solver: Iterative, problem: LinearProblem, start: Array | None) -> Answer:
    run = _begun(solver, problem, start)
    run = truncated_newton(problem, run, score_tolerance(solver, run.x), solver.max_iter)
    return run.x, run.report()


def matrix_free_newton_if_unique(solver: Iterative, problem: LinearProblem, start: Any) -> Answer:
    """Where the minimiser may not be unique, it takes a few steps toward a method with a rank."""
    is_unique = _has_one_minimiser(problem)
    max_iter = jnp.where(is_unique, solver.max_iter, min(6, solver.max_iter // 2))
    run = _begun(solver, problem, start)
    run = truncated_newton(problem, run, score_tolerance(solver, run.x), max_iter)
    return _at_full_rank(problem, run, ~is_unique & jnp.isfinite(run.value))


def proximal_newton(solver: Iterative, problem: LinearProblem, start: Array | None) -> Answer:
    run = _begun(solver, problem, start)
    tol = solver.tolerance(gradient_tolerance(run.x))
    hands_over = problem.n_parameters <= MAX_DENSE_HESSIAN and not proximal.goes_by_products(
        problem
    )
    max_iter = min(solver.max_iter, _MAX_PROXIMAL_STEPS) if hands_over else solver.max_iter
    run = proximal.proximal_newton(problem, run, tol, max_iter)
    gives_up = run.running & (max_iter < solver.max_iter), Status.STALLED
    return run.x, run.replace(status=first_status(gives_up, otherwise=run.status)).report()


def careful_lasso(solver: Iterative, problem: LinearProblem, _: Any, last: Any) -> Answer:
    run = _resumed(problem, *last)
    tol = careful_tolerance(solver, problem)
    return careful_proximal_newton(problem, run, tol, solver.max_iter)


def interior_point(solver: Iterative, problem: LinearProblem, start: Any, *_: Any) -> Answer:
    method = InteriorPoint(max_iter=solver.max_iter, tol=solver.tol, history=solver.history)
    return method.solve_linear(problem, start)


def augmented_lagrangian(solver: Iterative, problem: LinearProblem, start: Array | None) -> Answer:
    run = _begun(solver, problem, start)
    run = by_conjugate_gradients(problem, run, Goal.of(solver, run.x))
    return run.x, run.report()


def augmented_lagrangian_if_unique(solver: Iterative, problem: LinearProblem, start: Any) -> Answer:
    is_unique = _has_one_minimiser(problem)
    goal = Goal.of(solver, problem.weights)._replace(max_iter=is_unique * solver.max_iter)
    run = by_conjugate_gradients(problem, _begun(solver, problem, start), goal)
    return _at_full_rank(problem, run, ~is_unique & jnp.isfinite(run.value))


def careful_tolerance(solver: Iterative, problem: LinearProblem) -> ArrayLike:
    """Where the curvature can jump, a step does not square the error, so it goes to more digits."""
    is_smooth = problem.rows.loss.is_likelihood
    return score_tolerance(solver, problem.design if is_smooth else np.float64())


def _begun(solver: Iterative, problem: LinearProblem, start: Array | None) -> Run:
    x = problem.informed_start(start)
    return solver.begin(x, problem.value(x))


def _resumed(problem: LinearProblem, x: Array, info: Info) -> Run:
    x = problem.informed_start(x)
    return Run(x, info.objective, info.optimality, jnp.int32(RUNNING), info.n_iter, info.history)


def _at_full_rank(problem: LinearProblem, run: Run, is_in_doubt: Any = False) -> Answer:
    status = first_status((is_in_doubt, Status.STALLED), otherwise=run.status)
    return run.x, run.replace(status=status).report(jnp.int32(problem.design.n_columns))


def _has_one_minimiser(problem: LinearProblem) -> Array:
    """A ridge below a millionth of a column's mean square cannot be relied on to pick one."""
    squares = problem.design.absolute_moment(problem.weights[:, None], 2)[:, 0]
    return jnp.all((problem.penalty.quadratic() > 1e-6 * squares)[int(problem.design.intercept) :])
