"""Running a first-order solver on a linear problem, and checking its answer by gradients alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.core.status import Info, Status, first_status, translated
from jaxsl.linalg.basis import column_scales, find_basis
from jaxsl.linalg.design import Design
from jaxsl.runtime.precision import inner, safe_divide
from jaxsl.solvers.base import Run, gradient_tolerance
from jaxsl.solvers.first_order import FirstOrder
from jaxsl.solvers.function import MAX_DENSE_HESSIAN, Point
from jaxsl.solvers.glm.certificates import (
    can_separate,
    hides_a_direction,
    recedes,
    stalled_if,
    with_separation,
)
from jaxsl.solvers.glm.newton import LONG_STEP, negligible_change
from jaxsl.solvers.glm.problem import LinearProblem
from jaxsl.solvers.glm.rows import Terms

# A check may find the gradient this many times as large as the solver's own measure did.
_SLACK = 100
# An entry to this power is about 1, unless it is zero.
_COUNTING_POWER = 2.0**-10


class _Whitening(NamedTuple):
    """Maps from and to orthonormal columns, or only scaled ones if there are too many."""

    from_white: Callable[[Array], Array]
    to_white: Callable[[Array], Array]
    rank: Array | None


def descend(solver: FirstOrder, problem: LinearProblem, init: Array | None) -> tuple[Array, Info]:
    """Step in the user's coordinates, or in whitened ones if the solver `whitens`.

    Either way, optimality is the correlation of the rows' slopes with the whitened columns, so
    that small units cannot pass for convergence.
    """
    whitening = _whitening(problem)
    to_problem = whitening.from_white if solver.whitens else problem.from_user
    from_problem = whitening.to_white if solver.whitens else problem.to_user

    def evaluate(coordinates: Array) -> Point:
        x, pull_back = jax.vjp(to_problem, coordinates)
        point, sizes, _, _ = problem.evaluate(x)
        (whitened,) = jax.linear_transpose(whitening.from_white, x)(point.gradient)
        optimality = safe_divide(jnp.linalg.norm(whitened), sizes.typical_slope)
        (gradient,) = pull_back(point.gradient)
        return point._replace(x=coordinates, gradient=gradient, optimality=optimality)

    def check(run: Run) -> Run:
        earlier = to_problem(run.state.milestones.earlier)
        return _checked(problem, run.replace(x=to_problem(run.x)), earlier).replace(x=run.x)

    start = from_problem(problem.textbook_start(init))
    run = solver.descend(evaluate, start, check if problem.rows.loss.smooth else None)
    run = run.replace(x=to_problem(run.x), history=translated(run.history, to_problem))
    info = with_separation(problem, run).report(whitening.rank)
    if whitening.rank is None:
        return run.x, info
    return run.x, stalled_if(hides_a_direction(problem, whitening.rank), info)


def _whitening(problem: LinearProblem) -> _Whitening:
    if problem.design.n_columns > MAX_DENSE_HESSIAN:
        scale = column_scales(problem.design, problem.weights, problem.ridge)[:, None]
        return _Whitening(lambda u: scale * u, lambda x: safe_divide(x, scale), None)
    basis = find_basis(problem.design, problem.weights, problem.ridge)
    return _Whitening(lambda u: basis.whitener @ u, basis.to_white, basis.rank)


def _checked(problem: LinearProblem, run: Run, earlier: Array) -> Run:
    """A gradient is small on the way to infinity too, and beside a far row that has no slope.

    `earlier` is where it was at least twice as large.
    """
    slack = _SLACK * jnp.maximum(run.optimality, gradient_tolerance(run.x))

    def magnitudes(block: Design, terms: Terms) -> Any:
        sizes = jnp.abs(terms.slope), jnp.abs(terms.diagonal)
        return [block.absolute_moment(size, 1) for size in sizes]

    point, sizes, (slopes, curvatures), scores = problem.evaluate(
        run.x, magnitudes, lambda scores, _: scores
    )
    # Each column's gradient must be small beside the terms that it sums, in which a row with no
    # slope has no part. A column that few rows have is less exact.
    terms = sizes._replace(
        slope=slopes, curvature=curvatures, curved_score=sizes.score * curvatures
    )
    share = problem.design.total(
        lambda block, w, _: block.absolute_moment(w[:, None], _COUNTING_POWER), problem.weights
    )
    allowed = slack * (terms.typical_slope + jnp.abs(problem.ridge[:, None] * run.x))
    is_unbalanced = jnp.any(jnp.abs(point.gradient) * jnp.sqrt(share) > allowed)
    is_in_doubt = is_unbalanced
    is_separated = jnp.array(False)

    if can_separate(problem):
        # Near a minimum, to go as far again as the last stretch went is to go uphill.
        stretch = run.x - earlier
        moves = problem.replace(offset=None).scores(stretch)
        is_long = sizes.largest_change(scores, moves, problem.weights) > jnp.maximum(
            LONG_STEP, slack
        )
        beyond = problem.rows.terms(scores + moves, problem.y, problem.weights)
        slope = jnp.where(problem.weights[:, None] > 0, beyond.slope * moves, 0).sum()
        slope += inner(problem.ridge[:, None] * (run.x + stretch), stretch)
        is_in_doubt |= is_long & (slope <= 0)
        is_separated = is_long & recedes(problem, stretch, negligible_change(sizes.score_unit))

    status = first_status(
        (is_separated, Status.SEPARATED),
        (is_in_doubt & (run.status == Status.CONVERGED.value), Status.STALLED),
        otherwise=run.status,
    )
    return run.replace(status=status)
