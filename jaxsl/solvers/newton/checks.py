"""Checks on all the rows, for what can pass for a minimum and is none.

Separation is proved by a direction d along which the objective falls for ever:

    margins(X d) >= 0 on every row, and > 0 on some,        penalty(d) = 0

A short step may also be the work of a jump in the curvature.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.core.status import Info, Status, first_status
from jaxsl.linalg.basis import find_basis
from jaxsl.linalg.design import Design
from jaxsl.linalg.sparse_design import absolute_matvec, curvature_gram
from jaxsl.runtime.batching import only_if
from jaxsl.runtime.fallback import with_fallbacks
from jaxsl.runtime.precision import epsilon, safe_divide
from jaxsl.solvers.base import Run
from jaxsl.solvers.function import MAX_DENSE_HESSIAN
from jaxsl.solvers.linear.problem import LinearProblem, with_offset
from jaxsl.solvers.linear.rows import SCORE_ROUNDINGS, weighted
from jaxsl.solvers.newton.driver import LONG_STEP, Criteria

Ended = TypeVar("Ended", Info, Run)

# A row's gradient may miss the quadratic model's by this share of a typical one, and by this share
# of the change that the model expects.
_GRADIENT_MISS = 0.01
_CHANGE_MISS = 0.1
# Separation is looked for once the decrement is this small a share of the first objective.
_NEARLY_FLAT = 1e-4
# A chance of an extra zero that is this close to 0 or 1 is taken to be at its limit.
_LEAST_DOUBT = 1e-5


def can_separate(problem: LinearProblem) -> bool:
    scores = jax.ShapeDtypeStruct((len(problem.y), problem.rows.n_outputs), problem.design.dtype)
    return jax.eval_shape(problem.rows.margins, scores, problem.y) is not None


def has_settled(decrement: Array, first_value: Array, eps: float) -> Array:
    """Whether the coefficients that stay finite are near their limits, if others grow for ever."""
    return decrement <= min(_NEARLY_FLAT, eps**0.5) * first_value


def certified(
    problem: LinearProblem, criteria: Criteria, x: Array, step: Array, is_short: Array
) -> Criteria:
    """With a short step from x held to its model. A likelihood's curvature changes little."""
    if problem.rows.loss.is_likelihood:
        return criteria
    follows = only_if(is_short, lambda: follows_its_model(problem, x, step), jnp.array(True))
    return criteria._replace(is_exact=criteria.is_exact & follows)


def checked(
    problem: LinearProblem,
    criteria: Criteria,
    first_value: Array,
    ends: tuple[Array, Array, Array],
    unit: Array,
    active: Array,
) -> Criteria:
    """With every check on a step in X's precision. `ends` are its start, direction and end."""
    origin, direction, x = ends
    is_long = criteria.change > LONG_STEP
    criteria = certified(problem, criteria, origin, direction, active & ~is_long)
    if not can_separate(problem):
        return criteria

    def proof() -> Array:
        reach = problem.design.largest_entries(problem.weights)
        falls, rises = margin_moves(problem, free_part(problem, direction, reach, unit))
        return separates(problem, x) | (~falls & rises)

    is_suspected = active & is_long & has_settled(criteria.decrement, first_value, epsilon(x))
    return criteria._replace(is_separated=only_if(is_suspected, proof, jnp.array(False)))


def free_part(problem: LinearProblem, direction: Array, reach: Array, unit: Array) -> Array:
    """`direction` less what is penalised, or only error on columns of magnitude `reach`.

    `unit` is a change in score that matters.
    """
    # Rivals of an absent or separated class move together, and most classes stay where they are.
    ignores = problem.rows.ignores_shifts(direction.dtype)
    if ignores is not None:
        middle = jnp.sort(direction, axis=1)[:, direction.shape[1] // 2, None]
        direction -= jnp.where(ignores, middle, 0)
    matters = jnp.abs(direction) * reach[:, None] > epsilon(unit) ** 0.25 * LONG_STEP * unit
    return jnp.where(matters & ~problem.penalty.is_penalised()[:, None], direction, 0)


def margin_moves(problem: LinearProblem, direction: Array) -> tuple[Array, Array]:
    """Whether `direction` lowers some margin, and whether it raises one.

    A margin may fall by the rounding of its own terms and no more: measured against the largest
    rise, one high-leverage row would pass for separation.
    """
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
    free = jnp.where(problem.penalty.is_penalised()[:, None], 0, x)
    margins = problem.rows.margins(problem.moves(free), problem.y)
    assert margins is not None
    return jnp.all((problem.weights[:, None] == 0) | (margins > 0))


def with_separation(problem: LinearProblem, run: Run) -> Run:
    """Mark a run whose last iterate separates the rows completely."""
    if not can_separate(problem):
        return run
    proof = (separates(problem, run.x), Status.SEPARATED)
    return run.replace(status=first_status(proof, otherwise=run.status))


def follows_its_model(problem: LinearProblem, x: Array, step: Array) -> Array:
    """Whether every row's gradient changes along `step` as its curvature at `x` says.

    The gradient at the end of Newton's step is then zero too. A row that crosses a jump in the
    curvature, as at Huber's `delta`, can make the step short while the minimum is far.
    """

    def visit(block: Design, weights: Array, rows: Any) -> tuple[Array, Array]:
        y, offset = rows
        scores = with_offset(block.matvec(x), offset)
        miss, gradient = gradient_misses(problem, scores, block.matvec(step), y)
        return weighted(weights, gradient).sum(), jnp.where(weights > 0, miss, 0)

    typical, misses = problem.design.scan(visit, problem.weights, (problem.y, problem.offset))
    return is_small_miss(misses.max(), typical)


def gradient_misses(
    problem: LinearProblem, scores: Array, change: Array, y: Array
) -> tuple[Array, Array]:
    """For each row, how far its gradient misses the model after `change`, and its size."""
    _, before, curvature = problem.rows.derivatives(scores, y)
    after = problem.rows.derivatives(scores + change, y)[1]
    expected = (curvature * change[:, None]).sum(axis=2)
    terms = jnp.abs(before) + jnp.abs(curvature * scores[:, None]).sum(axis=2)
    allowed = _CHANGE_MISS * jnp.abs(expected) + SCORE_ROUNDINGS * epsilon(scores) * terms
    miss = jnp.abs(after - before - expected) - allowed
    return miss.max(axis=1), jnp.abs(before).sum(axis=1)


def is_small_miss(miss: Any, typical_gradient: Any) -> Any:
    return miss <= _GRADIENT_MISS * typical_gradient


def saturates(problem: LinearProblem, doubt: Array) -> Array:
    """Whether some unpenalised direction moves only rows whose probability is at its limit.

    `doubt` is each row's `p * (1 - p)`. A mixture can fall for ever in this way while some rows'
    losses rise, so no margins prove it.
    """
    design = problem.design
    doubt = weighted(problem.weights, doubt)
    if design.n_columns > MAX_DENSE_HESSIAN:
        return doubt.sum() < _LEAST_DOUBT
    with with_fallbacks():
        basis = find_basis(design, problem.weights, jnp.zeros(design.n_columns, design.dtype))
    gram = curvature_gram(design.replace(basis=basis.whitener), doubt[:, None, None])
    # A penalty of any size holds its own coefficient.
    held = problem.penalty.is_penalised() * safe_divide(1, jnp.sum(basis.whitener**2, axis=1))
    return jnp.linalg.eigvalsh(gram + basis.white_penalty(held))[0] < _LEAST_DOUBT


def stalled_if(is_in_doubt: Array, info: Ended) -> Ended:
    """Withdraw a claim of convergence."""
    is_withdrawn = is_in_doubt & (info.status == Status.CONVERGED.value)
    return info.replace(status=first_status((is_withdrawn, Status.STALLED), otherwise=info.status))
