"""The choice of method for a kernel problem, and the checks on its answer."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.model import Task
from jaxsl.core.status import Info, Status, first_status
from jaxsl.runtime.chunks import entries_at_once, in_chunks
from jaxsl.runtime.fallback import fallback_for_entries
from jaxsl.solvers.auto import Auto, Plan
from jaxsl.solvers.base import score_tolerance
from jaxsl.solvers.implicit import differentiable_at
from jaxsl.solvers.kernel import envelope, newton, smo
from jaxsl.solvers.kernel.conditions import KinkConditions, SmoothConditions
from jaxsl.solvers.kernel.problem import KernelProblem
from jaxsl.solvers.kernel.system import MATRICES_HELD, is_factorised, least_squares_solver
from jaxsl.solvers.linear.problem import with_offset
from jaxsl.solvers.newton.checks import can_separate, margin_moves, stalled_if
from jaxsl.solvers.piecewise.duality import Goal

# x, the report, and for a loss with kinks, its multipliers.
Answer = tuple[Array, Info, Any]

# A fit has not converged if the rounding of a score is more than this share of the scores' unit.
_MOST_ROUNDING = 3e-3


def choose_method(problem: KernelProblem) -> Plan:
    """It depends on shapes and structure alone."""
    if problem.constant.rows.loss.smooth:
        return Plan(kernel_newton)
    if problem.shape[1] == 1:
        return Plan(kernel_smo, kernel_augmented_lagrangian)
    return Plan(kernel_augmented_lagrangian)


def solve_kernel(solver: Auto, problem: KernelProblem) -> tuple[Array, Info]:
    """The minimiser, through which derivatives pass by the implicit rule."""
    frozen = lax.stop_gradient((solver, problem))
    x, info, dual = in_chunks(_solve, functools.partial(_chunk_size, problem))(*frozen)
    conditions = SmoothConditions(problem) if dual is None else KinkConditions(problem, dual)
    return differentiable_at(conditions, x, info)


def kernel_newton(solver: Auto, problem: KernelProblem) -> Answer:
    constant = problem.constant

    def model(scores: Array) -> tuple[Array, Array]:
        return constant.smooth_model(with_offset(scores, constant.offset))

    solve = least_squares_solver(problem) if constant.rows.loss.is_quadratic else None
    x = problem.start()
    limits = score_tolerance(solver, x), solver.max_iter
    run = newton.newton(problem, model, x, jnp.where(problem.live, x[:1], 0), *limits, solve)
    return run.x, run.report(), None


def kernel_smo(solver: Auto, problem: KernelProblem) -> Answer:
    run = smo.smo(problem, Goal.of(solver, problem.gram))
    return run.x, run.report(), run.state


def kernel_augmented_lagrangian(solver: Auto, problem: KernelProblem) -> Answer:
    run = envelope.minimise_envelopes(problem, Goal.of(solver, problem.gram))
    return run.x, run.report(), run.state


def _solve(solver: Auto, problem: KernelProblem) -> Answer:
    plan = choose_method(problem)
    answer = plan.first(solver, problem)
    if plan.fallback is not None:
        has_failed = problem.constant.valid & (answer[1].status == Status.STALLED.value)
        answer = fallback_for_entries(has_failed, plan.fallback, (solver, problem), answer)
    x, info, dual = answer
    info = stalled_if(_is_lost_in_rounding(problem, x), info)
    status = first_status((_intercept_recedes(problem), Status.SEPARATED), otherwise=info.status)
    return x, info.replace(status=status), dual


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


def _chunk_size(problem: KernelProblem, _: Any, is_mapped: KernelProblem) -> int:
    n_rows, n_outputs = problem.shape
    side = is_factorised(problem) * n_rows * n_outputs
    if problem.constant.rows.loss.is_quadratic:
        parts = is_mapped.gram, is_mapped.l2, is_mapped.constant.weights
        side = n_rows * any(jax.tree.leaves(parts))
    # A step holds about eight arrays that have a curvature for each row.
    numbers = 8 * n_rows * n_outputs**2 + (MATRICES_HELD - 1) * side**2
    return entries_at_once(numbers, problem.gram.dtype)
