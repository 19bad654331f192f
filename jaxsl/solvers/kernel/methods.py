"""The choice of method for a kernel problem, and the checks on its answer."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.model import Task
from jaxsl.core.status import Info, Status, first_status
from jaxsl.losses.regression import Squared
from jaxsl.runtime.chunks import in_chunks
from jaxsl.runtime.fallback import fallback_for_entries
from jaxsl.runtime.limits import entries_that_fit
from jaxsl.solvers.auto import Auto, Plan, score_tolerance
from jaxsl.solvers.base import Run
from jaxsl.solvers.glm.certificates import can_separate, margin_moves, stalled_if
from jaxsl.solvers.glm.piecewise import gap_tolerance
from jaxsl.solvers.glm.problem import with_offset
from jaxsl.solvers.glm.rows import Terms
from jaxsl.solvers.implicit import differentiable_at
from jaxsl.solvers.kernel import multipliers, newton, smo
from jaxsl.solvers.kernel.conditions import KinkConditions, SmoothConditions
from jaxsl.solvers.kernel.problem import KernelProblem
from jaxsl.solvers.kernel.system import MATRICES_HELD, is_factorised, least_squares_solver

# x, the report, and for a loss with kinks, its multipliers.
Answer = tuple[Array, Info, Any]

# A fit has not converged if the rounding of a score is more than this share of the scores' unit.
_MOST_ROUNDING = 3e-3
# The arrays that a step holds for each entry of a batch, each with a (K, K) curvature for each row.
_CURVATURES_HELD = 8


def choose_method(problem: KernelProblem) -> Plan:
    """It depends on shapes and structure alone."""
    loss = problem.constant.rows.loss
    if type(loss) is Squared:
        return Plan(kernel_ridge)  # type: ignore[arg-type]
    if loss.smooth:
        return Plan(kernel_newton)  # type: ignore[arg-type]
    if problem.shape[1] == 1:
        return Plan(kernel_smo, kernel_multipliers)  # type: ignore[arg-type]
    return Plan(kernel_multipliers)  # type: ignore[arg-type]


def solve_kernel(solver: Auto, problem: KernelProblem) -> tuple[Array, Info]:
    """The minimiser, through which derivatives pass by the implicit rule."""
    frozen = lax.stop_gradient((solver, problem))
    x, info, dual = in_chunks(_solve, _chunk_size(problem))(*frozen)
    conditions = SmoothConditions(problem) if dual is None else KinkConditions(problem, dual)
    return differentiable_at(conditions, x, info)


def kernel_ridge(solver: Auto, problem: KernelProblem) -> Answer:
    return _by_newton(solver, problem, least_squares_solver(problem))


def kernel_newton(solver: Auto, problem: KernelProblem) -> Answer:
    return _by_newton(solver, problem, None)


def kernel_smo(solver: Auto, problem: KernelProblem) -> Answer:
    return _with_dual(smo.smo(problem, _gaps(solver, problem), solver.max_iter))


def kernel_multipliers(solver: Auto, problem: KernelProblem) -> Answer:
    gaps = _gaps(solver, problem)
    return _with_dual(multipliers.method_of_multipliers(problem, gaps, solver.max_iter))


def _solve(solver: Auto, problem: KernelProblem) -> Answer:
    plan: Any = choose_method(problem)
    answer = plan.first(solver, problem)
    if plan.fallback is not None:
        has_failed = problem.constant.valid & (answer[1].status == Status.STALLED.value)
        answer = fallback_for_entries(has_failed, plan.fallback, (solver, problem), answer)
    x, info, dual = answer
    info = stalled_if(_is_lost_in_rounding(problem, x), info)
    status = first_status((_intercept_recedes(problem), Status.SEPARATED), otherwise=info.status)
    return x, info.replace(status=status), dual


def _by_newton(solver: Auto, problem: KernelProblem, solve: Any) -> Answer:
    constant = problem.constant

    def model(scores: Array) -> Terms:
        scores = with_offset(scores, constant.offset)
        return constant.rows.terms(scores, constant.y, constant.weights)

    x = problem.start()
    scores = jnp.where(problem.live, x[:1], 0)
    tol = score_tolerance(solver, x)
    run = newton.newton(problem, model, x, scores, tol, solver.max_iter, solve)
    return run.x, run.report(), None


def _gaps(solver: Auto, problem: KernelProblem) -> tuple[Any, Any]:
    default = gap_tolerance(problem.gram)
    return solver.tolerance(default), solver.tolerance(default / 100)


def _with_dual(run: Run) -> Answer:
    return run.x, run.report(), run.state


def _is_lost_in_rounding(problem: KernelProblem, x: Array) -> Array:
    """A weak penalty makes the terms of a score far larger than their sum."""
    constant = problem.constant
    loss = constant.rows.loss
    if loss.task is not Task.REGRESSION:
        return problem.rounding(x) > _MOST_ROUNDING * getattr(loss, "margin", 1)
    y = jnp.where(problem.live, constant.y.reshape(len(constant.y), -1), 0)
    size = constant.weights @ (jnp.abs(problem.scores(x)) + jnp.abs(y)).mean(axis=1)
    # A likelihood's score is on the scale of its link, which has a unit of its own.
    has_link = loss.is_likelihood and not loss.depends_on_residual
    return problem.rounding(x) > _MOST_ROUNDING * (1 if has_link else size)


def _intercept_recedes(problem: KernelProblem) -> Array:
    """The penalty holds all else, so only a class without rows, or no events, has no minimum."""
    constant = problem.constant
    if not (problem.has_intercept and can_separate(constant)):
        return jnp.array(False)

    def recedes(move: Array) -> Array:
        falls, rises = margin_moves(constant, jnp.zeros(constant.shape, move.dtype).at[0].set(move))
        return rises & ~falls

    units = jnp.eye(problem.shape[1], dtype=problem.gram.dtype)
    return lax.map(recedes, jnp.vstack([units, -units])).any()


def _chunk_size(problem: KernelProblem) -> Callable[..., int]:
    n_rows, n_outputs = problem.shape
    loss = problem.constant.rows.loss
    is_squared = type(loss) is Squared
    itemsize = problem.gram.dtype.itemsize

    def most(_: Any, is_mapped: KernelProblem) -> int:
        numbers = _CURVATURES_HELD * n_rows * n_outputs**2
        if is_squared:
            varies = any(
                jax.tree.leaves((is_mapped.gram, is_mapped.l2, is_mapped.constant.weights))
            )
            numbers += varies * (MATRICES_HELD - 1) * n_rows**2
        elif is_factorised(problem):
            numbers += (MATRICES_HELD - 1) * math.prod(problem.shape) ** 2
        return entries_that_fit(numbers * itemsize)

    return most
