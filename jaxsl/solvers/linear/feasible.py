"""A start for a loss that is defined on only some scores."""

import jax.numpy as jnp
from jax import Array

from jaxsl.losses.base import Loss
from jaxsl.runtime.batching import only_if
from jaxsl.runtime.precision import epsilon
from jaxsl.solvers.function import MAX_DENSE_HESSIAN
from jaxsl.solvers.line_search import Backtracking
from jaxsl.solvers.linear.newton import exact_newton
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.loop import Run
from jaxsl.solvers.wide.newton import truncated_newton

_MAX_STEPS = 50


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
        goal = jnp.full_like(problem.y, loss.constant_score(problem.y, problem.shares))  # type: ignore[arg-type]
        rows = problem.rows.replace(loss=_Shortfall())
        easier = problem.replace(rows=rows, y=goal, ridge=jnp.zeros_like(problem.ridge))
        run = Run.start(x, easier.value(x), _MAX_STEPS, keep_history=False)
        if problem.n_parameters > MAX_DENSE_HESSIAN:
            return truncated_newton(easier, run, epsilon(x) ** 0.5, _MAX_STEPS).x
        return exact_newton(easier, run, Backtracking(), epsilon(x) ** 0.5, _MAX_STEPS)[0].x

    return only_if(~jnp.isfinite(problem.value(x)), raise_scores, x)
