"""The default solver, which picks a method from the shape of the problem."""

from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jaxsl.core.batching import only_if
from jaxsl.core.precision import epsilon
from jaxsl.core.status import Info, Status
from jaxsl.solvers.base import Iterative, gradient_tolerance
from jaxsl.solvers.function import MAX_DENSE_HESSIAN, FunctionProblem
from jaxsl.solvers.gradient import LBFGS
from jaxsl.solvers.interior_point import InteriorPoint
from jaxsl.solvers.lasso.newton import proximal_newton
from jaxsl.solvers.lasso.problem import LassoProblem
from jaxsl.solvers.least_squares import LeastSquares, hasty_least_squares
from jaxsl.solvers.line_search import Backtracking
from jaxsl.solvers.linear.newton import exact_newton
from jaxsl.solvers.linear.plain import plain_newton
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.linear.sampled import sampled_descent
from jaxsl.solvers.linear.separation import with_separation
from jaxsl.solvers.loop import RUNNING, Run, first_status
from jaxsl.solvers.newton import Newton
from jaxsl.solvers.wide.choice import goes_by_products, solve_by_products

Ranked = tuple[Run, Array]
_MAX_NEWTON_PARAMETERS = 64


class Auto(Iterative):
    """Newton's method for small problems, and L-BFGS for large ones.

    On a large linear model, L-BFGS takes its curvature from a sample of rows and its gradients
    from all of them. It hands over to Newton's method where the sample cannot be trusted.
    Squared error goes to `LeastSquares`, unless a history is asked for, piecewise-linear losses
    to `InteriorPoint`, and an L1 penalty to the proximal form of Newton's method.
    """

    # Rows x parameters^2 from which a tall problem takes its curvature from a sample.
    least_sampled_work: ClassVar[int] = 2**21

    def solve(self, problem: FunctionProblem, start: Array) -> tuple[Array, Info]:
        method = Newton if start.size <= _MAX_NEWTON_PARAMETERS else LBFGS
        solver = method(max_iter=self.max_iter, tol=self.tol, history=self.history)
        return solver.solve(problem, start)

    def solve_linear(self, problem: LinearProblem, start: Array | None) -> tuple[Array, Info]:
        if goes_by_products(problem):
            return solve_by_products(self, problem, start)
        if not problem.rows.loss.smooth:
            solver = InteriorPoint(max_iter=self.max_iter, tol=self.tol, history=self.history)
            return solver.solve_linear(problem, start)
        if LeastSquares.serves(problem) and not self.history:
            return LeastSquares().solve_linear(problem, start)
        x = problem.informed_start(start)
        tol = self.tolerance(epsilon(x) ** 0.5)

        def sampled(wary: bool) -> Run:
            cold = start is None
            return sampled_descent(problem, x, self.begin, tol, self.max_iter, cold=cold, wary=wary)

        def careful(run: Run) -> Ranked:
            return exact_newton(problem, run, Backtracking(), tol, self.max_iter)

        def afresh() -> Ranked:
            return careful(self.begin(x, problem.value(x)))

        if problem.n_parameters > MAX_DENSE_HESSIAN:
            run = sampled(wary=False)
            return run.x, with_separation(problem, run).report()
        if not _is_small(problem, self.least_sampled_work):
            quick = sampled(wary=True)
            gave_up = quick.status == Status.STALLED.value
            resumed = quick.replace(status=first_status((gave_up, RUNNING), otherwise=quick.status))
            run, rank = self.rescue(problem, quick, gave_up, lambda: careful(resumed))
        elif self.history:
            run, rank = afresh()
        else:
            quick = plain_newton(problem, x, tol, self.max_iter)
            gave_up = (quick.status != Status.CONVERGED.value) & problem.valid
            run, rank = self.rescue(problem, quick, gave_up, afresh)
        return run.x, run.report(rank)

    def rescue(
        self, problem: LinearProblem, run: Run, gave_up: Array, remedy: Callable[[], Ranked]
    ) -> Ranked:
        """`remedy()` where the quick method gave up. It converges only at full rank."""
        return only_if(gave_up, remedy, (run, jnp.int32(problem.design.n_columns)))

    def solve_lasso(self, problem: LassoProblem, start: Array | None) -> tuple[Array, Info]:
        x = problem.smooth.informed_start(start)
        tol = self.tolerance(gradient_tolerance(x))
        run = proximal_newton(problem, x, self.begin, tol, self.max_iter)
        return run.x, run.report()


class Hasty(Auto):
    """`Auto` without its remedies, which are most of what it compiles and are seldom needed.

    Where this converges, `Auto` gives the same answer, to within `tol`.
    """

    # A sample saves milliseconds on one fit of middling size, and takes seconds to compile.
    least_sampled_work: ClassVar[int] = 2**26

    def solve_linear(self, problem: LinearProblem, start: Array | None) -> tuple[Array, Info]:
        if LeastSquares.serves(problem):
            return hasty_least_squares(problem)
        return super().solve_linear(problem, start)

    def rescue(
        self, problem: LinearProblem, run: Run, gave_up: Array, remedy: Callable[[], Ranked]
    ) -> Ranked:
        return run, jnp.int32(problem.design.n_columns)


def _is_small(problem: LinearProblem, least_work: int) -> bool:
    """Whether Hessians on all the rows cost about as little as a sample's would."""
    rows, columns, size = problem.design.n_rows, problem.design.n_columns, problem.n_parameters
    tall = rows >= max(2**14, 200 * columns) and rows * size**2 > least_work
    costly = rows * size**2 > 2**27 and rows >= 32 * columns
    return not (tall or costly)
