"""Newton's method in a kernel's space, with an exact line search.

The scores are carried from step to step. Each product with the kernel matrix sums large terms of
both signs, so fresh scores would bring fresh noise, and the steps would never become short.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.status import Status, first_status
from jaxsl.runtime.batching import repeat_while
from jaxsl.runtime.precision import epsilon, inner
from jaxsl.solvers.base import Run, iterate
from jaxsl.solvers.glm.rows import Sizes, Terms
from jaxsl.solvers.kernel.problem import KernelProblem
from jaxsl.solvers.kernel.system import Curvature, Solve, is_factorised, solver_for

# The rows' terms at given scores.
Model = Callable[[Array], Terms]

# The share of the residual that conjugate gradients may leave, and its factor after a poor step.
_FORCING = 0.01
_TIGHTENING = 0.1
# A line search ends where the slope is this share of the first.
_FLATNESS = 0.1
_MAX_TRIALS = 60
# Steps in a row that are neither the shortest yet nor lower the objective.
_PATIENCE = 5


class State(NamedTuple):
    scores: Array
    forcing: Array
    shortest: Array
    idle: Array


class _Bracket(NamedTuple):
    low: Array
    high: Array
    length: Array
    is_going: Array
    n_trials: Array


def newton(
    problem: KernelProblem,
    model: Model,
    x: Array,
    scores: Array,
    tol: ArrayLike,
    max_iter: ArrayLike,
    solve: Solve | None = None,
) -> Run:
    """It has converged once a step moves no score by more than `tol` of a typical residual.

    `solve` serves every step of a loss whose curvature is constant.
    """
    weights = problem.constant.weights

    def value_at(x: Array, scores: Array) -> Array:
        return model(scores).value.sum() + problem.penalty(x, scores)

    def advance(run: Run, active: Array) -> Run:
        last: State = run.state
        terms = model(last.scores)
        forcing = jnp.where(active, last.forcing, 1)
        solver = solve or solver_for(problem, _curvature(problem, terms), forcing)
        step = problem.constant.rows.without_shifts(-solver(problem.residual(run.x, terms.slope)))
        change = problem.scores(step)
        size = Sizes.of(terms, last.scores, weights).largest_change(last.scores, change, weights)

        def slope_at(length: Array) -> Array:
            slopes = model(last.scores + length * change).slope
            a = run.x[1:] + length * step[1:]
            return inner(slopes + problem.l2 * a, change - step[:1]) + inner(slopes, step[:1])

        is_short = size <= tol
        length = jnp.where(is_short, 1, _best_length(slope_at, active & ~is_short))
        x = run.x + length * step
        scores = last.scores + length * change
        value = value_at(x, scores)
        gains = (size < last.shortest) | (value < run.value - epsilon(x) ** 0.5 * abs(run.value))
        idle = jnp.where(gains, 0, last.idle + 1)
        is_poor = ~gains | (length == 0)
        forcing = jnp.where(is_poor, _TIGHTENING, 1) * last.forcing
        status = first_status(
            (~jnp.isfinite(size + value) | (idle >= _PATIENCE), Status.STALLED),
            (is_short, Status.CONVERGED),
        )
        state = State(scores, forcing.clip(16 * epsilon(x)), jnp.minimum(size, last.shortest), idle)
        return run.replace(x=x, value=value, optimality=size, status=status, state=state)

    run = Run.start(x, value_at(x, scores), 0, keep_history=False)
    forcing = jnp.full_like(run.value, 1 if is_factorised(problem) else _FORCING)
    state = State(scores, forcing, run.optimality, jnp.int32(0))
    return iterate(advance, run.replace(state=state), max_iter)


def _curvature(problem: KernelProblem, terms: Terms) -> Curvature:
    """With a trace on every row, or an intercept among straight losses would have no step."""
    curvature = Curvature.of(problem.constant.rows.pin_shifts(terms.curvature), problem.l2)
    weights = problem.constant.weights[:, None]
    total = curvature.values.sum()
    as_stiff_as_ridge = problem.l2 / inner(weights, problem.diagonal)
    least = jnp.minimum(as_stiff_as_ridge, jnp.where(total > 0, total, jnp.inf))
    return curvature._replace(values=curvature.values + epsilon(total) ** 0.5 * least * weights)


def _best_length(slope_at: Callable[[Array], Array], active: Array) -> Array:
    """Where the slope is flat, by doubling and then bisection; zero if the line does not fall."""
    zero = jnp.zeros_like(slope_at(0))  # type: ignore[arg-type]
    first = slope_at(zero)

    def narrow(last: _Bracket) -> _Bracket:
        slope = slope_at(last.length)
        is_flat = jnp.abs(slope) <= -_FLATNESS * first
        low = jnp.where(is_flat | (slope < 0), last.length, last.low)
        high = jnp.where(slope < 0, last.high, last.length)
        length = jnp.where(jnp.isinf(high), 2 * low, (low + high) / 2)
        is_going = ~is_flat & (last.n_trials < _MAX_TRIALS)
        return _Bracket(low, high, length, is_going, last.n_trials + 1)

    start = _Bracket(zero, zero + jnp.inf, zero + 1, active & (first < 0), jnp.int32(1))
    return repeat_while(lambda last: last.is_going, narrow, start).low
