"""A linear model whose outputs each have a ridge penalty of their own."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.core.model import Task
from jaxsl.core.status import Status, is_usable
from jaxsl.losses.base import FunctionLoss
from jaxsl.losses.unknowns import unknowns
from jaxsl.models.linear import Linear
from jaxsl.penalties.separable import ElasticNet, Ridge
from jaxsl.runtime.fallback import fallback
from jaxsl.solvers.base import Report
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.linear.spectral import has_spectrum, ridge_by_spectrum

Answer = tuple[Array, Any]
Solve = Callable[[Linear, LinearProblem, Any], Answer]


def solve_each_output(solve: Solve, model: Linear, problem: LinearProblem, start: Any) -> Answer:
    """`problem` has the model's other penalties, and no ridge."""
    l2 = jnp.asarray(model.l2)
    n_features = problem.shape[0] - model.fit_intercept
    loss = model.loss
    are_apart = model.task is Task.REGRESSION and problem.y.ndim == 2 and not loss.score_names
    if not are_apart or isinstance(loss, FunctionLoss) or unknowns(loss):
        raise ValueError(
            f"l2 has shape {l2.shape}, which means a penalty for each output. That needs an (n, K) "
            "y and a built-in regression loss with nothing to estimate. To try several penalties, "
            "use jax.vmap."
        )
    if l2.shape not in ((1, problem.shape[1]), (n_features, problem.shape[1])):
        raise ValueError(
            f"l2 has shape {l2.shape}. For a penalty on each of y's {problem.shape[1]} outputs it "
            f"must be (1, {problem.shape[1]}) or ({n_features}, {problem.shape[1]})."
        )
    if getattr(model.solver, "history", False):
        raise TypeError("Outputs with their own l2 are fitted apart, and so have no one history.")
    apart = functools.partial(_apart, solve)
    if len(l2) > 1 or model.solver or not has_spectrum(problem):
        return apart(model, problem, start)

    @jax.custom_jvp
    def together(model: Linear, problem: LinearProblem) -> Answer:
        answer = ridge_by_spectrum(problem, jnp.asarray(model.l2))
        is_needed = problem.valid & (answer[1].status == Status.STALLED.value)
        return fallback(is_needed, lambda: apart(model, problem, None), answer)

    together.defjvp(lambda at, toward: jax.jvp(functools.partial(apart, start=None), at, toward))
    return together(model, problem)


def _apart(solve: Solve, model: Linear, problem: LinearProblem, start: Any) -> Answer:
    n_columns, n_outputs = problem.shape
    first = int(model.fit_intercept)
    l2 = jnp.pad(jnp.broadcast_to(model.l2, (n_columns - first, n_outputs)), ((first, 0), (0, 0)))

    def solve_one(output: Array) -> Answer:
        def own(array: Any) -> Any:
            return array if array is None or array.shape[-1] == 1 else array[..., output, None]

        ridge, lasso = Ridge(l2[:, output]), problem.penalty.nonsmooth
        centring = problem.centring and problem.centring.replace(
            response=own(problem.centring.response)
        )
        alone = problem.replace(
            rows=problem.rows.replace(score_shape=(1,)),
            y=own(problem.y),
            offset=own(problem.offset),
            penalty=ridge if lasso is None else ElasticNet(ridge, lasso),
            centring=centring,
        )
        x, info = solve(model, alone, own(start))
        return x, Report.of(x, info)

    x, each = jax.vmap(solve_one)(jnp.arange(n_outputs, dtype=jnp.int32))
    return x[..., 0].T, each.replace(
        status=each.status[jnp.argmin(is_usable(each.status))],
        n_iter=each.n_iter.max(),
        objective=each.objective.sum(),
        optimality=each.optimality.max(),
        rank=None if each.rank is None else each.rank.min(),
        remainder=each.remainder[..., 0].T,
    )
