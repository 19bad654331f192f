"""The default solver, and the choice of a method from the shape of the problem."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from jaxsl.core.status import Info, Status
from jaxsl.linalg.sparse_design import SparseDesign
from jaxsl.losses.regression import Squared
from jaxsl.runtime.contexts import for_one_eager_fit
from jaxsl.runtime.fallback import fallback_for_entries
from jaxsl.solvers import methods
from jaxsl.solvers.base import Iterative, gradient_tolerance
from jaxsl.solvers.function import MAX_DENSE_HESSIAN, FunctionProblem
from jaxsl.solvers.gradient import LBFGS
from jaxsl.solvers.lasso.newton import proximal_newton
from jaxsl.solvers.lasso.problem import LassoProblem
from jaxsl.solvers.least_squares import factorised_side
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.newton import Newton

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


class Plan(NamedTuple):
    """Two of `jaxsl.solvers.methods`. The fallback takes over wherever the first one stalls."""

    first: Callable[..., methods.Answer]
    fallback: Callable[..., methods.Answer] | None = None


def choose_method(problem: LinearProblem, *, history: bool = False, is_eager: bool = False) -> Plan:
    """How `Auto` solves a linear problem. It depends on shapes and structure alone."""
    is_sparse = isinstance(problem.design, SparseDesign)
    hessian_fits = problem.n_parameters <= MAX_DENSE_HESSIAN

    if not problem.rows.loss.smooth:
        wastes_zeros = is_sparse and not problem.has_cheap_hessian(_KINK_ALLOWANCE)
        if problem.n_parameters <= _MAX_FACTORISED and not wastes_zeros:
            return Plan(methods.interior_point)
        if hessian_fits:
            return Plan(methods.multipliers_if_unique, methods.interior_point_afresh)
        return Plan(methods.multipliers)

    is_squared = type(problem.rows.loss) is Squared
    is_direct = is_squared and factorised_side(problem.design) <= _MAX_FACTORISED
    is_direct = is_direct and (not is_sparse or problem.has_cheap_hessian())
    if is_direct and not history:
        return Plan(methods.least_squares)

    if not is_direct and (is_sparse or problem.design.n_columns > MAX_DENSE_HESSIAN):
        if not hessian_fits:
            return Plan(methods.matrix_free_newton)
        if problem.has_cheap_hessian():
            return Plan(methods.safeguarded_newton)
        return Plan(methods.matrix_free_newton_if_unique, methods.safeguarded_newton_onward)

    if not hessian_fits:
        return Plan(methods.sampled_lbfgs)
    if _is_worth_sampling(problem, is_eager):
        return Plan(methods.sampled_lbfgs_until_in_doubt, methods.safeguarded_newton_onward)
    if history:
        return Plan(methods.safeguarded_newton)
    return Plan(methods.undamped_newton, methods.safeguarded_newton_afresh)


class Auto(Iterative):
    """Newton's method for small problems, and L-BFGS for large ones.

    On a large linear model, L-BFGS takes its curvature from a sample of rows and its gradients
    from all of them. It hands over to Newton's method where the sample cannot be trusted.
    Squared error goes to `LeastSquares`, unless a history is asked for, piecewise-linear losses
    to `InteriorPoint`, and an L1 penalty to the proximal form of Newton's method.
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
        has_stalled = answer[1].status == Status.STALLED.value
        arguments = self, problem, start, answer
        return fallback_for_entries(has_stalled, plan.fallback, arguments, answer)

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
