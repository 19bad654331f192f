"""Newton's step in a kernel's space.

    l2 * da + curvature @ (gram @ da + db) = -(l2 * a + gradients),        sum(a + da) = 0

The scores are carried from step to step. Each product with the kernel matrix sums large terms of
both signs, so fresh scores would bring fresh noise, and the steps would never become short.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.runtime.precision import epsilon, inner
from jaxsl.solvers.base import Run
from jaxsl.solvers.exact_line_search import Wolfe
from jaxsl.solvers.kernel.problem import KernelProblem
from jaxsl.solvers.kernel.system import Curvature, Solve, is_factorised, solver_for
from jaxsl.solvers.linear.rows import RowModel, Sizes, line_in_scores
from jaxsl.solvers.newton.driver import Criteria, drive
from jaxsl.solvers.newton.truncated import Rows

# The share of the residual that conjugate gradients may leave, until a step is poor.
_FORCING = 0.01


def newton(
    problem: KernelProblem,
    model: RowModel,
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

    def method(run: Run, active: Array) -> tuple[Array, Criteria, tuple[Array, Array]]:
        scores, forcing = run.state
        rows = Rows.at(model, scores, weights)
        sizes = Sizes.of(rows, scores, weights)
        share = jnp.where(active, forcing, 1)
        solver = solve or solver_for(problem, _curvature(problem, rows), share)
        step = problem.constant.rows.without_shifts(-solver(problem.residual(run.x, rows.gradient)))
        change = problem.scores(step)
        size = sizes.largest_change(scores, change, weights)

        held = problem.penalty(run.x, scores)
        rise, curvature = (problem.l2 * inner(a[1:], change - step[:1]) for a in (run.x, step))
        decrement = -inner(rows.gradient, change) - rise
        figures = rows.value.sum() + held, decrement, sizes.magnitude + jnp.abs(held)
        line = line_in_scores(model, weights, scores, change, *figures, (held, rise, curvature))
        is_short = size <= tol
        searches = active & ~is_short & (decrement > 0)
        trial = Wolfe(flatness=0.1).search(line, jnp.ones_like(size), searches)
        length = jnp.where(is_short, 1, trial.step)
        rounding = epsilon(x) ** 0.5 * line.magnitude
        is_poor = ~((size < run.optimality) | (trial.value < figures[0] - rounding)) | (length == 0)
        is_spent = is_poor & ~is_short & (forcing <= 16 * epsilon(x))
        forcing = jnp.where(is_poor, forcing / 10, forcing).clip(16 * epsilon(x))
        criteria = Criteria(trial.value, jnp.abs(decrement), size, is_stuck=is_spent)
        return run.x + length * step, criteria, (scores + length * change, forcing)

    run = Run.start(x, x[0, 0], 0, keep_history=False)
    forcing = jnp.full_like(run.value, 1 if is_factorised(problem) else _FORCING)
    return drive(method, run.replace(state=(scores, forcing)), tol, max_iter)


def _curvature(problem: KernelProblem, rows: Rows) -> Curvature:
    """With a trace on every row, or an intercept among straight losses would have no step."""
    units = jnp.eye(problem.shape[1], dtype=rows.gradient.dtype)[:, None]
    matrices = jax.vmap(rows.hessian_times, 0, 2)(units + jnp.zeros_like(rows.gradient)[None])
    curvature = Curvature.of(problem.constant.rows.pin_shifts(matrices), problem.l2)
    weights = problem.constant.weights[:, None]
    total = curvature.values.sum()
    as_stiff_as_ridge = problem.l2 / inner(weights, problem.diagonal)
    least = jnp.minimum(as_stiff_as_ridge, jnp.where(total > 0, total, jnp.inf))
    return curvature._replace(values=curvature.values + epsilon(total) ** 0.5 * least * weights)
