"""Newton's method with no remedies: quick to compile and to run, and quick to give up.

It serves the usual problem, whose columns are far from dependent and whose minimum is finite.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.status import Status
from jaxsl.linalg.cholesky import bare_inverse_root
from jaxsl.linalg.design import Design
from jaxsl.runtime.batching import select
from jaxsl.runtime.precision import epsilon, inner, tiny
from jaxsl.solvers.line_search import Line, Trial
from jaxsl.solvers.linear.problem import LinearProblem, with_offset
from jaxsl.solvers.linear.rows import Sizes
from jaxsl.solvers.loop import Run, first_status, iterate

# Steps toward infinity never shorten, so a run that takes this many is likely to be separated.
_MAX_STEPS = 20
_SHRINK = 0.25
_SHORTEST = _SHRINK**3


class _Ray(NamedTuple):
    """Newton's step from the last point accepted, and the fraction of it to try next."""

    direction: Array
    start: Trial
    magnitude: Array
    length: Array


def plain_newton(problem: LinearProblem, x: Array, tol: ArrayLike, max_iter: int) -> Run:
    """Minimise from `x`. Any status but CONVERGED asks for a more careful method.

    Each step reads the design for the value, the gradient and the Hessian together, on the bet
    that the whole step will be accepted.
    """
    design = problem.design.for_gram().cached()

    def advance(run: Run, _: Array) -> Run:
        last: _Ray = run.memory
        x = run.x + last.length * last.direction
        gradient, ray, optimality, sound = _look(problem, design, x)
        trial = Trial(last.length, ray.start.value, inner(gradient, last.direction))
        line = Line(lambda _: trial, last.start, last.magnitude)
        accepted = (run.n_iter == 0) | line.improves(trial, 1e-4)
        converged = accepted & sound & (optimality <= tol)
        stalled = jnp.where(accepted, ~sound, last.length <= _SHORTEST)
        # The last step is too short to be worth another read of the design.
        moved = run.replace(
            x=jnp.where(converged, x + ray.direction, x),
            value=trial.value + jnp.where(converged, ray.start.slope / 2, 0),
            optimality=optimality,
            memory=ray,
        )
        shortened = run.replace(memory=last._replace(length=last.length * _SHRINK))
        status = first_status((converged, Status.CONVERGED), (stalled, Status.STALLED))
        return select(accepted, moved, shortened).replace(status=status)

    zero = jnp.zeros((), x.dtype)
    run = Run.start(problem.rows.without_shifts(x), zero, max_iter, keep_history=False)
    run = run.replace(memory=_Ray(jnp.zeros_like(x), Trial(zero, zero, zero), zero, zero))
    return iterate(advance, run, min(max_iter, _MAX_STEPS)).replace(memory=None)


def _look(problem: LinearProblem, design: Design, x: Array) -> tuple[Array, _Ray, Array, Array]:
    """The gradient, Newton's step, its largest change to a score, and whether to trust it."""

    def visit(block: Design, shares: Array, rows: Any) -> tuple[Any, Array]:
        y, offset = rows
        scores = with_offset(block.matvec(x), offset)
        terms = problem.rows.terms(scores, y, shares)
        hessian = block.block_gram(problem.rows.pin_shifts(terms.curvature))
        sizes = Sizes.of(terms, scores, shares)
        return (terms.value.sum(), block.rmatvec(terms.slope), sizes, hessian), scores

    totals, scores = design.scan(visit, problem.shares, (problem.y, problem.offset))
    loss, gradient, sizes, hessian = totals
    point = problem.penalised(x, loss, gradient, sizes)
    hessian += jnp.diag(jnp.repeat(problem.ridge, x.shape[1]))
    factor = bare_inverse_root(hessian)
    direction = problem.rows.without_shifts(-factor.solve(point.gradient.ravel()).reshape(x.shape))

    change = design.per_row(lambda block: block.matvec(direction))
    optimality = sizes.largest_change(scores, change, problem.shares)
    start = Trial(jnp.zeros_like(loss), point.value, inner(point.gradient, direction))
    in_range = jnp.diagonal(hessian).min() > tiny(x) / epsilon(x)
    sound = in_range & (factor.inflation * epsilon(x) ** 0.5 < 2)
    sound &= jnp.isfinite(start.value + start.slope)
    ray = _Ray(direction, start, sizes.magnitude + problem.penalty(x), jnp.ones_like(loss))
    return point.gradient, ray, optimality, sound
