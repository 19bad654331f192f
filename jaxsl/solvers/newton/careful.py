"""Newton's method in float64, for any smooth loss and design. It finds the rank and separation.

It steps within the directions T that the rows determine, and factorises by Cholesky QR:

    H = (X T)' W (X T) + T' diag(ridge) T = L L'        direction = -T H^-1 T' g        T <- T L'^-1

So each step's factor whitens the next step's columns, and H stays near the identity however far
the rows' curvatures W drift apart. It is as stable as the Householder QR of R's glm, and needs only
sums over blocks of rows.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsl.linalg.basis import SHIFT, row_space
from jaxsl.linalg.cholesky import inverse_root
from jaxsl.linalg.design import Design
from jaxsl.runtime.batching import only_if, select
from jaxsl.runtime.float64 import in_float64
from jaxsl.runtime.precision import epsilon, inner
from jaxsl.solvers.backtracking import Backtracking
from jaxsl.solvers.base import Report, Run
from jaxsl.solvers.exact_line_search import Wolfe
from jaxsl.solvers.line_search import LineSearch
from jaxsl.solvers.linear.problem import LinearProblem, with_offset
from jaxsl.solvers.linear.rows import Sizes, line_in_scores, weighted
from jaxsl.solvers.newton.checks import can_separate, certified, has_settled
from jaxsl.solvers.newton.driver import FIRST_DAMPING, LONG_STEP, Criteria, drive, next_damping

# Each row keeps this share of the mean curvature, so that no direction is left with none.
_LEAST_CURVATURE = 1e-12
# Where the loss is mostly straight, a step with more damping than this is short for that reason.
_SLIGHT_DAMPING = 0.01
# A margin that falls by less than this share of the largest rise is level.
_LEVEL = 1e-7


class _State(NamedTuple):
    """T, the rows' mean curvature, and the objective at the start."""

    whitener: Array
    curvature: Array
    first_value: Array
    damping: Array | None


def careful_newton(
    problem: LinearProblem,
    run: Run,
    tol: ArrayLike,
    max_iter: ArrayLike,
    line_search: LineSearch | None = None,
    least_norm: bool = True,
) -> tuple[Array, Report]:
    """Continue `run` until a step changes no score by more than `tol`.

    Of many minimisers it finds that of `least_norm`, or else one near the start.
    """
    minimise = functools.partial(_minimise, run.x.dtype, least_norm)
    arguments = problem.replace(centring=None), run.replace(state=None), line_search, tol
    return in_float64(minimise, *arguments, jnp.int32(max_iter), dtype=run.x.dtype)


def _minimise(
    dtype: Any,
    least_norm: bool,
    problem: LinearProblem,
    run: Run,
    search: LineSearch | None,
    tol: Array,
    max_iter: Array,
) -> tuple[Array, Report]:
    eps = float(jnp.finfo(dtype).eps)
    rows = problem.rows
    penalty = problem.penalty
    # Where the curvature can jump, Newton's step may be far too short as well as too long.
    searcher = search or (Backtracking() if rows.loss.is_likelihood else Wolfe(flatness=0.1))
    design = problem.design.for_gram().replace(row_scratch=problem.design.row_scratch).cached()
    n_free = int(problem.design.intercept) if least_norm else None
    basis, _, lengths = row_space(design, problem.weights, penalty.quadratic(), eps, n_free)
    shortness = jnp.sign(problem.weights) / jnp.maximum(lengths, 1)
    problem = problem.replace(design=design)
    identity = np.eye(rows.n_outputs)

    def method(run: Run, active: Array) -> tuple[Array, Criteria, _State]:
        x = run.x
        whitener, curvature, first_value, damping = run.state
        floor = _LEAST_CURVATURE * curvature + 1e-100

        def visit(block: Design, weights: Array, own: Any) -> tuple[Any, Array]:
            y, offset, shortness = own
            linear = block.matvec(x)
            scores = with_offset(linear, offset)
            scores = rows.from_top(scores, scores)
            terms = rows.terms(scores, y, weights)
            sizes = Sizes.of(terms, scores, weights)
            terms = terms if damping is None else terms.damped(damping)
            least = floor * weights * shortness * shortness
            stiffness = rows.pin_shifts(terms.curvature) + least[:, None, None] * identity[None]
            hessian = block.rotated(whitener).block_gram(stiffness)
            both = block.rmatvec(jnp.concatenate([terms.gradient, weighted(least, linear)], axis=1))
            return (terms.value.sum(), both, sizes, hessian), scores

        own = problem.y, problem.offset, shortness
        (loss, both, sizes, hessian), scores = design.scan(visit, problem.weights, own)
        gradient, floored = jnp.split(both, 2, axis=1)
        gradient += penalty.smooth_gradient(x)
        ridge = jnp.einsum("ij,ik->jk", whitener, penalty.smooth_gradient(whitener))
        hessian += ridge if len(identity) == 1 else jnp.kron(ridge, identity)
        inverse = inverse_root(hessian, SHIFT)

        def solve(vector: Array) -> Array:
            return whitener @ inverse.solve((whitener.T @ vector).ravel()).reshape(x.shape)

        uphill = rows.without_shifts(solve(gradient))
        direction = -uphill
        decrement = inner(gradient, uphill)

        moves = rows.from_top(scores, problem.moves(direction))
        held = problem.rise(x, direction)
        magnitude = sizes.value + held[0]
        along = problem.smooth_model, problem.weights, scores, moves
        line = line_in_scores(*along, loss + held[0], decrement, magnitude, held)
        trial = searcher.search(line, jnp.ones_like(loss), active)
        change = sizes.largest_change(scores, moves, problem.weights)
        criteria = Criteria(
            trial.value,
            decrement,
            change,
            is_stuck=trial.step == 0,
            rounding=epsilon(x) ** (2 / 3) * magnitude,
            # The shift must not be what made the step short.
            is_exact=inverse.inflations.max() < 0.1 / SHIFT,
        )
        criteria = certified(problem, criteria, x, direction, active & (change <= LONG_STEP))
        moved = select(criteria.is_stuck, x, x + trial.step * direction)
        first_value = jnp.maximum(first_value, magnitude)
        if can_separate(problem):
            # The last of these is the part of x that has left all its rows without curvature.
            suspects = jnp.stack([moved, direction, solve(floored)])
            is_suspected = active & has_settled(decrement, first_value, eps)
            proof = functools.partial(_recedes, problem, suspects, shortness)
            is_separated = only_if(is_suspected, proof, jnp.array(False))
            criteria = criteria._replace(is_separated=is_separated)
        if damping is not None:
            criteria = criteria._replace(is_exact=criteria.is_exact & (damping <= _SLIGHT_DAMPING))
            damping = next_damping(damping, trial.step)
        if len(identity) > 1:
            inverse = inverse_root(jnp.einsum("ikjk->ij", hessian.reshape(2 * x.shape)), SHIFT)
        whitener = whitener @ inverse.root.T
        return moved, criteria, _State(whitener, sizes.curvature, first_value, damping)

    zero = jnp.zeros_like(run.value)
    damping = None if rows.loss.is_likelihood else zero + FIRST_DAMPING
    state = _State(basis.matrix, zero, zero, damping)
    x = rows.without_shifts(run.x)
    x = basis.matrix @ (basis.inverse @ x) if least_norm else x
    run = drive(method, run.replace(x=x, state=state), tol, max_iter)
    x = run.x
    if rows.loss.is_shift_invariant:
        x = problem.safe_to_round(x, design.largest_entries(problem.weights), eps)
    return Report.rounded(x, run.report(basis.rank), dtype)


def _recedes(problem: LinearProblem, directions: Array, shortness: Array) -> Array:
    """Whether the unpenalised part of some direction raises a margin and lowers none.

    Each row is cut to a usual length, or beside one far out the others would seem not to move.
    """

    def recedes(direction: Array) -> Array:
        free = ~problem.penalty.is_penalised()[:, None] * direction
        margins: Any = problem.rows.margins(problem.moves(free), problem.y)
        margins = margins * shortness[:, None]
        return margins.min() > -_LEVEL * margins.max()

    return jax.vmap(recedes)(directions).any()
