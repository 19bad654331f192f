"""Huber's regression with its threshold taken from the residuals, as in R's `MASS::rlm`.

Fitting and `delta = 1.345 * median|residual| / 0.6745` alternate until neither changes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.status import Info, Status, first_status
from jaxsl.linalg.order import median
from jaxsl.losses.unknowns import filled
from jaxsl.runtime.batching import repeat_while
from jaxsl.runtime.precision import epsilon, inner
from jaxsl.solvers.implicit import differentiable_at
from jaxsl.solvers.linear.problem import LinearProblem

# It keeps 95% of the efficiency of least squares on normal errors, whose median size is 0.6745.
_THRESHOLD = 1.345 / 0.6745
_MAX_ROUNDS = 200


class _Round(NamedTuple):
    """`x` and `info` are from the fit at `delta`, whose residuals ask for `wanted`."""

    x: Array
    info: Any
    delta: Array
    wanted: Array
    number: Array


def with_robust_scale(
    solve: Callable[[Any, LinearProblem, Array], tuple[Array, Info]],
    model: Any,
    problem: LinearProblem,
    start: Array | None,
) -> tuple[Array, Array, Info]:
    """The coefficients, and the threshold. Derivatives pass through both."""
    if problem.rows.score_shape:
        raise ValueError(
            "Huber estimates delta for one response; give it, or vmap over y's columns."
        )
    model, fixed, start = lax.stop_gradient((model, problem, start))

    @jax.jit  # Traced once for its shapes and for the loop.
    def refit(x: Array, delta: Array, number: Array) -> _Round:
        x, info = solve(model, _at(fixed, delta), x)
        return _Round(x, info, delta, _threshold(fixed, x), number + 1)

    def is_moving(last: _Round) -> Array:
        return jnp.abs(last.wanted - last.delta) > epsilon(last.delta) ** 0.5 / 4 * last.delta

    def is_going(last: _Round) -> Array:
        return (last.number == 0) | (is_moving(last) & (last.number < _MAX_ROUNDS))

    x = _at(fixed, jnp.ones((), fixed.design.dtype)).informed_start(start)
    delta, number = _threshold(fixed, x), jnp.int32(0)
    blank = jax.tree.map(jnp.zeros_like, refit.eval_shape(x, delta, number))
    first = blank._replace(x=x, wanted=delta)
    end = repeat_while(is_going, lambda last: refit(last.x, last.wanted, last.number), first)
    is_unsettled = end.info.converged & is_moving(end)
    status = first_status((is_unsettled, Status.MAX_ITER), otherwise=end.info.status)
    info = end.info.replace(status=status)

    def miss(delta: Array) -> Array:
        return delta - _threshold(problem, differentiable_at(_at(problem, delta), end.x, info)[0])

    delta = lax.custom_root(miss, end.delta, lambda _, at: at, lambda f, b: b / f(jnp.ones_like(b)))
    x, info = differentiable_at(_at(problem, delta), end.x, info)
    return x, delta, info


def _at(problem: LinearProblem, delta: Array) -> LinearProblem:
    loss = filled(problem.rows.loss, {"delta": delta})
    return problem.replace(rows=problem.rows.replace(loss=loss))


def _threshold(problem: LinearProblem, x: Array) -> Array:
    is_live = problem.weights > 0
    sizes = jnp.where(is_live, jnp.abs(problem.y - problem.scores(x)[:, 0]), 0)
    # Where most rows are fitted exactly, their residuals are only rounding.
    typical = inner(problem.weights, jnp.where(is_live, jnp.abs(problem.y), 0))
    least = 64 * epsilon(x) * jnp.where(typical > 0, typical, 1)
    return jnp.maximum(_THRESHOLD * median(sizes, problem.weights), lax.stop_gradient(least))
