"""Handing a problem to its solver, or refusing a solver that cannot serve it."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxsl.core.status import Info, translated
from jaxsl.losses.base import Loss
from jaxsl.losses.piecewise import PiecewiseLinear
from jaxsl.runtime.batching import only_if
from jaxsl.runtime.closures import hoisted
from jaxsl.runtime.precision import epsilon, nan_unless
from jaxsl.solvers.auto import Auto, score_tolerance
from jaxsl.solvers.backtracking import Backtracking
from jaxsl.solvers.base import Layout, Run, Solver
from jaxsl.solvers.first_order import FirstOrder
from jaxsl.solvers.function import MAX_DENSE_HESSIAN, FunctionProblem
from jaxsl.solvers.glm import whitened
from jaxsl.solvers.glm.dense import safeguarded_newton
from jaxsl.solvers.glm.lasso import LassoProblem
from jaxsl.solvers.glm.matrix_free import truncated_newton
from jaxsl.solvers.glm.problem import LinearProblem
from jaxsl.solvers.implicit import solve_differentiably, without_derivatives
from jaxsl.solvers.lbfgs import LBFGS
from jaxsl.solvers.newton import Newton, check_hessian_memory

T = TypeVar("T")

# The search for a start with positive scores is piecewise quadratic, and seldom takes ten steps.
_MAX_FEASIBILITY_STEPS = 50


def solve_linear(solver: Solver, problem: LinearProblem, start: Array | None) -> tuple[Array, Info]:
    start = feasible_start(problem, start)
    if isinstance(solver, FirstOrder):
        return whitened.descend(solver, problem, start)
    if not isinstance(solver, Newton):
        return solver.solve_linear(problem, start)
    check_hessian_memory(problem.n_parameters, problem.weights)
    x = problem.textbook_start(start)
    run = solver.begin(x, problem.value(x))
    search = solver.line_search or Backtracking()
    run, rank = safeguarded_newton(
        problem, run, search, score_tolerance(solver, x), solver.max_iter
    )
    return run.x, run.report(rank)


def solve_lasso(solver: Auto, problem: LassoProblem, start: Array | None) -> tuple[Array, Info]:
    return solver.solve_lasso(problem, feasible_start(problem.smooth, start))


def minimize_tree(
    function: Callable[[Any], Array], init: Any, solver: Solver | None, valid: Array
) -> tuple[Any, Info]:
    """Unless `valid`, the start is NaN and the solver stops at once."""
    start, unravel = ravel_pytree(init)
    if not start.size:
        raise ValueError("init holds no numbers, so there is nothing to minimise over.")

    def objective(x: Array) -> Array:
        value = jnp.asarray(function(unravel(x)))
        if value.shape:
            raise ValueError(f"The function must return one number, not shape {value.shape}.")
        return value.astype(x.dtype)

    solver = (solver or Auto()).seeing(Layout(unravel, lambda tree: ravel_pytree(tree)[0]))
    problem = FunctionProblem(hoisted(objective, start))
    x, info = solve_differentiably(type(solver).solve, solver, problem, nan_unless(valid, start))
    return unravel(x), info.replace(history=translated(info.history, unravel))


def require_served(
    loss: Loss, solver: Solver, *, has_l1: bool = False, is_linear: bool = True
) -> None:
    """Refuse a solver that relies on curvature where the objective has kinks."""
    loss_name = type(loss).__name__
    solver_name = type(solver).__name__
    if has_l1 and not loss.smooth:
        raise TypeError(
            f"l1 needs a smooth loss, and {loss_name} has kinks; use l2, or a loss such as Huber "
            "or SquaredHinge."
        )
    if has_l1 and not isinstance(solver, Auto):
        raise TypeError(f"{solver_name} cannot serve an l1 penalty; use Auto, the default.")
    is_exact = is_linear and isinstance(loss, PiecewiseLinear)
    needs_curvature = Newton | LBFGS if is_exact else Newton | LBFGS | Auto
    if not loss.smooth and isinstance(solver, needs_curvature):
        remedy = "InteriorPoint, the default," if is_exact else "solver=Optax(...)"
        raise TypeError(
            f"{solver_name} needs a smooth loss, and {loss_name} has kinks; use {remedy} or "
            "GradientDescent."
        )


def guard_kinks(loss: Loss, inputs: T) -> T:
    """`inputs` to a fit, which refuse differentiation if the implicit rule would be wrong."""
    if loss.smooth:
        return inputs
    reason = (
        f"its minimum lies on the kinks of {type(loss).__name__}, which only a linear model's "
        "default solver finds exactly"
    )
    return without_derivatives(inputs, reason)


class _Shortfall(Loss):
    """Zero once a score is at least y."""

    def __call__(self, score: Array, y: Array) -> Array:
        return jnp.where(score < y, score - y, 0) ** 2


def feasible_start(problem: LinearProblem, init: Array | None) -> Array | None:
    """`init`, or for a loss of positive scores alone, a start that has them if any start does."""
    loss = problem.rows.loss
    if not loss.needs_positive_scores:
        return init
    x = problem.informed_start(init)
    if problem.design.intercept and problem.offset is None:
        return x

    def raise_scores() -> Array:
        goal = jnp.full_like(problem.y, loss.constant_score(problem.y, problem.weights))  # type: ignore[arg-type]
        rows = problem.rows.replace(loss=_Shortfall())
        easier = problem.replace(rows=rows, y=goal, ridge=jnp.zeros_like(problem.ridge))
        run = Run.start(x, easier.value(x), _MAX_FEASIBILITY_STEPS, keep_history=False)
        if problem.n_parameters > MAX_DENSE_HESSIAN:
            return truncated_newton(easier, run, epsilon(x) ** 0.5, _MAX_FEASIBILITY_STEPS).x
        return safeguarded_newton(
            easier, run, Backtracking(), epsilon(x) ** 0.5, _MAX_FEASIBILITY_STEPS
        )[0].x

    return only_if(~jnp.isfinite(problem.value(x)), raise_scores, x)
