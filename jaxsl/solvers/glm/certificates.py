"""Checks on all the rows, for what can pass for a minimum and is none.

Separation is proved by a direction along which the objective falls for ever. A short step may also
be the work of a jump in the curvature, and a short rank that of far rows.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.core.status import Info, Status, first_status
from jaxsl.linalg.basis import find_basis
from jaxsl.linalg.design import Design
from jaxsl.linalg.far_rows import far_rows_rule
from jaxsl.linalg.sparse_design import absolute_matvec, curvature_gram
from jaxsl.runtime.fallback import fallbacks_are_left_out, with_fallbacks
from jaxsl.runtime.precision import epsilon, safe_divide
from jaxsl.solvers.base import Run
from jaxsl.solvers.function import MAX_DENSE_HESSIAN
from jaxsl.solvers.glm.problem import LinearProblem, with_offset
from jaxsl.solvers.glm.rows import SCORE_ROUNDINGS, Terms, weighted

# A row's slope may miss the quadratic model's by this share of a typical slope, and by this share
# of the change that the model expects.
_SLOPE_MISS = 0.01
_CHANGE_MISS = 0.1
# Well above what the last step of a run that has converged can leave.
_IMBALANCE = 0.05
# About how near an edge of the curvature Newton's method leaves a row that belongs on it.
_EDGE_ROUNDINGS = 16
# A chance of an extra zero that is this close to 0 or 1 is taken to be at its limit.
_LEAST_DOUBT = 1e-5


def can_separate(problem: LinearProblem) -> bool:
    scores = jax.ShapeDtypeStruct((len(problem.y), problem.rows.n_outputs), problem.design.dtype)
    return jax.eval_shape(problem.rows.margins, scores, problem.y) is not None


def recedes(problem: LinearProblem, direction: Array, negligible: Array | float) -> Array:
    """Whether the unpenalised part of `direction` raises some margins and lowers none.

    A coefficient that moves no score by more than `negligible` is taken for zero. A margin may
    fall by the rounding of its own terms and no more: measured against the largest rise, one
    far-off row would pass for separation.
    """
    reach = problem.design.largest_entries(problem.weights)
    falls, rises = margin_moves(problem, free_part(problem, direction, reach, negligible))
    return ~falls & rises


def free_part(
    problem: LinearProblem, direction: Array, reach: Array, negligible: Array | float
) -> Array:
    """`direction` less what is penalised, or negligible on columns of magnitude `reach`."""
    # Rivals of an absent or separated class move together, and most classes stay where they are.
    ignores = problem.rows.ignores_shifts(direction.dtype)
    if ignores is not None:
        middle = jnp.sort(direction, axis=1)[:, direction.shape[1] // 2, None]
        direction -= jnp.where(ignores, middle, 0)
    matters = (problem.ridge[:, None] == 0) & (jnp.abs(direction) * reach[:, None] > negligible)
    return jnp.where(matters, direction, 0)


def margin_moves(problem: LinearProblem, direction: Array) -> tuple[Array, Array]:
    """Whether `direction` lowers some margin, and whether it raises one."""
    design = problem.design
    live = problem.weights[:, None] > 0

    def change(block: Design) -> tuple[Array, Array]:
        terms = absolute_matvec(block, jnp.abs(direction).max(axis=1, keepdims=True))
        return block.matvec(direction), terms

    scores, terms = design.per_row(change)
    margins = problem.rows.margins(scores, problem.y)
    assert margins is not None
    slack = epsilon(direction) ** 0.5 * terms
    return ~jnp.all(~live | (margins >= -slack)), jnp.any(live & (margins > 16 * slack))


def separates(problem: LinearProblem, x: Array) -> Array:
    """Whether the unpenalised part of `x` gives every row a positive margin."""
    free = jnp.where(problem.ridge[:, None] == 0, x, 0)
    margins = problem.rows.margins(problem.replace(offset=None).scores(free), problem.y)
    assert margins is not None
    return jnp.all((problem.weights[:, None] == 0) | (margins > 0))


def with_separation(problem: LinearProblem, run: Run) -> Run:
    """Mark a run whose last iterate separates the rows completely."""
    if not can_separate(problem):
        return run
    proof = (separates(problem, run.x), Status.SEPARATED)
    return run.replace(status=first_status(proof, otherwise=run.status))


def follows_its_model(problem: LinearProblem, x: Array, step: Array) -> Array:
    """Whether every row's slope changes along `step` as its curvature at `x` says.

    The gradient at the end of Newton's step is then zero too. A row that crosses a jump in the
    curvature, as at Huber's `delta`, can make the step short while the minimum is far.
    """

    def visit(block: Design, weights: Array, rows: Any) -> tuple[Array, Array]:
        y, offset = rows
        scores = with_offset(block.matvec(x), offset)
        miss, slope = slope_misses(problem, scores, block.matvec(step), y)
        return weighted(weights, slope).sum(), jnp.where(weights > 0, miss, 0)

    typical, misses = problem.design.scan(visit, problem.weights, (problem.y, problem.offset))
    return is_small_miss(misses.max(), typical)


def slope_misses(
    problem: LinearProblem, scores: Array, change: Array, y: Array
) -> tuple[Array, Array]:
    """For each row, how far its slope misses the model after `change`, and that slope's size."""
    _, before, curvature = problem.rows.derivatives(scores, y)
    after = problem.rows.derivatives(scores + change, y)[1]
    expected = (curvature * change[:, None]).sum(axis=2)
    terms = jnp.abs(before) + jnp.abs(curvature * scores[:, None]).sum(axis=2)
    allowed = _CHANGE_MISS * jnp.abs(expected) + SCORE_ROUNDINGS * epsilon(scores) * terms
    miss = jnp.abs(after - before - expected) - allowed
    return miss.max(axis=1), jnp.abs(before).sum(axis=1)


def is_small_miss(miss: Any, typical_slope: Any) -> Any:
    return miss <= _SLOPE_MISS * typical_slope


def is_lost_in_rounding(problem: LinearProblem, x: Array) -> Array:
    """Whether the rounding of some column's gradient leaves its farthest row's score in doubt.

    That is so when far rows, where the loss is straight, pull equally both ways. Only the slight
    pull of the other rows then places the minimum. With no such pull, every place is a minimum.
    """

    def visit(block: Design, weights: Array, rows: Any) -> tuple[Array, Array]:
        y, offset = rows
        scores = with_offset(block.matvec(x), offset)
        terms = problem.rows.terms(scores, y, weights)
        # A row at the very edge of its curvature holds the coefficient on one side only.
        nudge = _EDGE_ROUNDINGS * epsilon(x) * jnp.abs(scores)
        sides = [problem.rows.terms(scores + side, y, weights).diagonal for side in (-nudge, nudge)]
        firm = jnp.minimum(*map(jnp.abs, sides))
        return block.absolute_moment(jnp.abs(terms.slope), 1), block.absolute_moment(firm, 2)

    slopes, curvatures = problem.design.total(visit, problem.weights, (problem.y, problem.offset))
    doubts = safe_divide(epsilon(x) * slopes, curvatures + problem.ridge[:, None])
    reach = problem.design.largest_entries(problem.weights)[:, None]
    return jnp.any(doubts * reach > problem.evaluate(x).sizes.score_unit + reach * jnp.abs(x))


def is_unbalanced(problem: LinearProblem, x: Array) -> Array:
    """Whether some column's gradient is large beside the terms that it sums.

    The curvature of a far row can make Newton's step short, however hard the other rows pull.
    """

    def magnitudes(block: Design, terms: Terms) -> list[Array]:
        return [block.absolute_moment(jnp.abs(part), 1) for part in (terms.slope, terms.diagonal)]

    point, sizes, (slopes, curvatures), _ = problem.evaluate(x, magnitudes)
    terms = slopes + curvatures * sizes.score_unit
    allowed = _IMBALANCE * (terms + jnp.abs(problem.ridge[:, None] * x))
    # A column of zeros has only the rounding of its coefficient to show.
    return jnp.any((terms > 0) & (jnp.abs(point.gradient) > allowed))


def fades(problem: LinearProblem, doubt: Array) -> Array:
    """Whether some unpenalised direction moves only rows whose probability is at its limit.

    `doubt` is each row's `p * (1 - p)`. A mixture can fall for ever in this way while some rows'
    losses rise, so no margins prove it.
    """
    design = problem.design
    doubt = weighted(problem.weights, doubt)
    if design.n_columns > MAX_DENSE_HESSIAN:
        return doubt.sum() < _LEAST_DOUBT
    with with_fallbacks():
        basis = find_basis(design, problem.weights, jnp.zeros_like(problem.ridge))
    gram = curvature_gram(design.replace(basis=basis.whitener), doubt[:, None, None])
    # A penalty of any size holds its own coefficient.
    held = jnp.where(problem.ridge > 0, safe_divide(1, jnp.sum(basis.whitener**2, axis=1)), 0)
    return jnp.linalg.eigvalsh(gram + basis.white_penalty(held))[0] < _LEAST_DOUBT


def hides_a_direction(problem: LinearProblem, rank: Array) -> Array:
    """Whether a short `rank` may be the work of far rows, and not of dependent columns."""
    if fallbacks_are_left_out():  # Only a fallback finds a short rank.
        return jnp.array(False)
    is_short = rank < problem.design.n_columns
    # Whitening loses a direction at an inflation of about 1 / (16 eps)^2, and this is well short.
    limit = epsilon(problem.weights) ** -1.25
    return far_rows_rule(problem.design, problem.weights, limit, suspected=is_short)


def stalled_if(is_in_doubt: Array, info: Info) -> Info:
    """Withdraw a claim of convergence."""
    is_withdrawn = is_in_doubt & (info.status == Status.CONVERGED.value)
    return info.replace(status=first_status((is_withdrawn, Status.STALLED), otherwise=info.status))
