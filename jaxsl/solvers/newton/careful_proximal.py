"""Proximal Newton in float64, by QR, for columns whose Gram matrix keeps no digits.

    R'R = X' W X + diag(ridge)        step = argmin  g' s + |R s|^2 / 2 + penalty(x + s)

The step comes from the feature-sign search of Lee, Battle, Raina and Ng (NIPS 2006).
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.linalg.design import Design
from jaxsl.linalg.sparse_design import in_dense_blocks
from jaxsl.penalties.separable import Lasso
from jaxsl.runtime.batching import repeat_while
from jaxsl.runtime.float64 import in_float64
from jaxsl.runtime.precision import epsilon, inner, where
from jaxsl.solvers.backtracking import Backtracking
from jaxsl.solvers.base import Report, Run
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.linear.rows import line_in_scores
from jaxsl.solvers.newton.driver import FIRST_DAMPING, Criteria, drive, next_damping
from jaxsl.solvers.newton.proximal import Proximal, without_shift, working_size

# This share of a usual curvature makes R regular, whatever the rank of X.
_LEAST_CURVATURE = 1e-12
# A zero enters the support if its gradient passes the penalty by more than this share.
_SLACK = 1e-7
# A round adds or drops one coefficient, and the next step carries on from where these leave off.
_MAX_ROUNDS = 100


def careful_proximal_newton(
    problem: LinearProblem, run: Run, tol: ArrayLike, max_iter: int
) -> tuple[Array, Report]:
    """Continue `run` until a step changes no score by more than `tol`."""
    minimise = functools.partial(_minimise, run.x.dtype, max_iter)
    return in_float64(minimise, problem.replace(centring=None), run, tol, dtype=run.x.dtype)


def _minimise(dtype: Any, max_iter: int, problem: LinearProblem, run: Run, tol: Array) -> Any:
    lasso: Any = problem.penalty.nonsmooth
    n_outputs = problem.shape[1]
    usual = jnp.nan_to_num(problem.design.geometric_means(problem.weights), nan=1)
    is_whole = working_size(problem) == problem.shape[0]
    own = None if is_whole else Proximal.of(problem)

    def method(run: Run, active: Array) -> tuple[Array, Criteria, Array]:
        x, damping = run.x, run.state
        here = problem.evaluate(x, rows=lambda s, t: (s, t.damped(damping, convex=True).curvature))
        point, sizes, _, (scores, curvature) = here
        columns = slice(None) if own is None else own.working_set(own.urgency(here))

        def on_set(part: Array) -> Array:
            return jnp.repeat(part[columns], n_outputs)

        ridge = problem.penalty.quadratic() + _LEAST_CURVATURE * sizes.curvature * usual**2
        root = _root(problem, columns, curvature, on_set(ridge))
        model = root, point.gradient[columns].ravel(), x[columns].ravel(), lasso.map(on_set)
        step, is_solved = _feature_sign(*model, active)
        step = jnp.zeros_like(x).at[columns].set(step.reshape(-1, n_outputs))
        step = without_shift(problem, x, step)

        # Along the step, the penalty is bounded by its chord.
        level, slope, bend = problem.rise(x, step)
        level, rise = level + lasso.value(x), lasso.rise(x, step)
        decrement = -inner(point.gradient, step) - rise
        moves = problem.rows.from_top(scores, problem.moves(step))
        along = problem.smooth_model, problem.weights, scores, moves
        value, magnitude = point.value + lasso.value(x), sizes.value + level
        line = line_in_scores(*along, value, decrement, magnitude, (level, slope + rise, bend))
        trial = Backtracking().search(line, jnp.ones_like(value), active)
        criteria = Criteria(
            trial.value,
            jnp.abs(decrement),
            sizes.largest_change(scores, moves, problem.weights),
            is_stuck=trial.step == 0,
            rounding=epsilon(x) ** (2 / 3) * magnitude,
            is_exact=is_solved if own is None else is_solved & ~own.is_crowded(x),
        )
        return x + trial.step * step, criteria, next_damping(damping, trial.step)

    run = drive(method, run.replace(state=jnp.full_like(run.value, FIRST_DAMPING)), tol, max_iter)
    return Report.rounded(run.x, run.report(), dtype)


def _root(problem: LinearProblem, columns: Any, curvature: Array, ridge: Array) -> Array:
    """R, by Householder's QR of a block of rows at a time."""
    n_outputs = problem.shape[1]

    def stacked(top: Array, bottom: Array) -> Array:
        return jnp.triu(lax.linalg.qr(jnp.vstack([top, bottom]), full_matrices=False)[1])

    def visit(block: Design, weights: Array, curvature: Array) -> tuple[Array, Any]:
        if n_outputs == 1:
            roots = jnp.sqrt(curvature)
        else:
            values, vectors = jnp.linalg.eigh(curvature)
            roots = vectors * jnp.sqrt(values.clip(0))[:, None]
        roots = where(weights[:, None, None] > 0, roots, 0)
        rows = jnp.einsum("ij,ikl->iljk", block.dense()[:, columns], roots)
        return stacked(jnp.zeros(2 * ridge.shape), rows.reshape(-1, len(ridge))), ()

    design = in_dense_blocks(problem.design.for_gram())
    design = design.replace(row_scratch=n_outputs * len(ridge))
    root = design.scan(visit, problem.weights, curvature, combine=stacked)[0]
    return stacked(root, jnp.diag(jnp.sqrt(ridge)))


class _Search(NamedTuple):
    step: Array
    signs: Array
    is_solved: Array
    n_rounds: Array


def _feature_sign(
    root: Array, gradient: Array, x: Array, lasso: Lasso, active: Array
) -> tuple[Array, Array]:
    """The best step, or one that at least descends, and whether it is the best."""
    strength = lasso.threshold()
    target = -_solve_upper(root, gradient, transpose=True)
    places = np.arange(len(x))

    def advance(last: _Search) -> _Search:
        is_free = (last.signs != 0) | (strength == 0)
        order = jnp.argsort(~is_free)
        back, leads = jnp.argsort(order), is_free[order]
        augmented = jnp.column_stack([root[:, order], target - root @ last.step])
        upper, fitted = jnp.split(lax.linalg.qr(augmented, full_matrices=False)[1], [len(x)], 1)
        leading = where(leads[None], upper, np.eye(len(x)))
        residual = _solve_upper(leading, (strength * last.signs)[order], transpose=True)
        direction = _solve_upper(leading, where(leads, fitted[:, 0] - residual, 0))[back]
        # Minus the gradient at the step's end. Taken from residuals, it has nothing to cancel.
        downhill = (where(leads, residual, fitted[:, 0]) @ upper)[back]

        shrinks = (strength > 0) & (last.signs * direction < 0)
        crossing = where(shrinks, -(x + last.step) / direction, jnp.inf)
        length = jnp.minimum(crossing.min(), 1)
        leaves = crossing <= length
        excess = where(is_free, 0, jnp.abs(downhill) / strength)
        enters = (places == excess.argmax()) & (excess > 1 + _SLACK) & ~leaves.any()
        return _Search(
            where(leaves, -x, last.step + length * direction),
            where(enters, jnp.sign(downhill), last.signs * ~leaves),
            ~jnp.any(leaves | enters),
            last.n_rounds + 1,
        )

    first = _Search(jnp.zeros_like(x), jnp.sign(x), ~active, jnp.int32(0))
    end = repeat_while(lambda last: ~last.is_solved & (last.n_rounds < _MAX_ROUNDS), advance, first)
    return end.step, end.is_solved


def _solve_upper(upper: Array, vector: Array, transpose: bool = False) -> Array:
    solve = functools.partial(lax.linalg.triangular_solve, left_side=True, transpose_a=transpose)
    return solve(upper, vector[:, None])[:, 0]
