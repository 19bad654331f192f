"""Handing a problem to its solver, or refusing a solver that cannot serve it."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxsl.core.pytree import static
from jaxsl.core.status import Info, translated
from jaxsl.losses.base import Loss
from jaxsl.losses.piecewise import PiecewiseLinear
from jaxsl.runtime.batching import only_if
from jaxsl.runtime.closures import hoisted
from jaxsl.runtime.precision import epsilon, nan_unless
from jaxsl.solvers.auto import Auto, careful_tolerance
from jaxsl.solvers.base import Layout, Run, Solver
from jaxsl.solvers.first_order import FirstOrder
from jaxsl.solvers.function import FunctionProblem
from jaxsl.solvers.implicit import solve_differentiably, without_derivatives
from jaxsl.solvers.lbfgs import LBFGS
from jaxsl.solvers.linear.descent import descend
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.newton.careful import careful_newton
from jaxsl.solvers.newton.solver import Newton, check_hessian_memory
from jaxsl.solvers.newton.truncated import truncated_newton

T = TypeVar("T")


def solve_linear(solver: Solver, problem: LinearProblem, start: Array | None) -> tuple[Array, Info]:
    start = feasible_start(problem, start)
    if isinstance(solver, FirstOrder):
        return descend(solver, problem, start)
    if not isinstance(solver, Newton):
        return solver.solve_linear(problem, start)
    check_hessian_memory(problem.n_parameters, problem.weights)
    x = problem.textbook_start(start)
    run = solver.begin(x, problem.value(x))
    tol = careful_tolerance(solver, problem)
    return careful_newton(problem, run, tol, solver.max_iter, solver.line_search)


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
    """Zero once a score is as far from any floor or ceiling as y is."""

    has_floor: bool = static()
    has_ceiling: bool = static()

    def __call__(self, score: Array, y: Array) -> Array:
        return jnp.where(jnp.where(score < y, self.has_floor, self.has_ceiling), score - y, 0) ** 2


def feasible_start(problem: LinearProblem, init: Array | None) -> Array | None:
    """`init`, or for a loss with a `score_range`, a start within it if any start is."""
    loss = problem.rows.loss
    if not (limits := loss.score_range):
        return init
    x = problem.informed_start(init)
    if problem.design.intercept and problem.offset is None:
        return x

    def into_range() -> Array:
        goal = jnp.full_like(problem.y, loss.constant_score(problem.y, problem.weights))  # type: ignore[arg-type]
        rows = problem.rows.replace(loss=_Shortfall(*map(math.isfinite, limits)))
        easier = problem.replace(rows=rows, y=goal, penalty=problem.penalty.map(jnp.zeros_like))
        run = Run.start(x, easier.value(x), 0, keep_history=False)
        # It is piecewise quadratic, and seldom takes ten steps.
        return truncated_newton(easier, run, epsilon(x) ** 0.5, max_iter=50).x

    return only_if(~jnp.isfinite(problem.value(x)), into_range, x)
