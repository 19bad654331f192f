"""Newton's method on all the rows of a linear problem, in a well-conditioned basis."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.batching import only_if
from jaxsl.core.precision import epsilon, inner
from jaxsl.core.status import Status
from jaxsl.linalg.basis import Basis, find_basis
from jaxsl.linalg.cholesky import solve_definite
from jaxsl.linalg.design import Design
from jaxsl.solvers.line_search import Line, LineSearch, Trial
from jaxsl.solvers.linear.damping import FIRST_DAMPING, damped_curvature, next_damping
from jaxsl.solvers.linear.problem import LinearProblem, with_offset
from jaxsl.solvers.linear.rows import LONG_STEP, Sizes
from jaxsl.solvers.linear.separation import can_separate, recedes, separates, with_separation
from jaxsl.solvers.loop import Run, first_status, iterate

_PATIENCE = 8


class _Memory(NamedTuple):
    coordinates: Array
    damping: Array
    decrement: Array
    idle: Array


class _Step(NamedTuple):
    """Newton's step in the basis, and what it does to the scores."""

    direction: Array
    scores: Array
    change: Array
    value: Array
    decrement: Array
    sizes: Sizes


def exact_newton(
    problem: LinearProblem, run: Run, line_search: LineSearch, tol: ArrayLike, max_iter: int
) -> tuple[Run, Array]:
    """Continue `run` until a step changes no score by more than `tol`; also give the rank."""
    basis = find_basis(problem.design, problem.shares, problem.ridge)
    design = basis.express(problem.design)
    eps, first_value = epsilon(run.x), jnp.abs(run.value)

    def advance(run: Run, active: Array) -> Run:
        last: _Memory = run.memory
        step = _newton_step(problem, basis, design, last.coordinates, last.damping)
        direction = basis.matrix @ step.direction
        line = _line(problem, step, basis.matrix @ last.coordinates, direction)
        trial = line_search.search(line, jnp.ones_like(run.value), active)
        coordinates = last.coordinates + jnp.where(trial.step > 0, trial.step * step.direction, 0)
        x = basis.matrix @ coordinates

        optimality = step.sizes.largest_change(step.scores, step.change, problem.shares)
        is_long = optimality > LONG_STEP
        rounding = step.sizes.rounding(line.magnitude)
        at_floor = (step.decrement <= rounding) & (step.decrement >= 0.8 * last.decrement)
        idle = jnp.where(at_floor, last.idle + 1, 0)
        stuck = (trial.step == 0) | (idle >= _PATIENCE)

        separated = jnp.array(False)
        if can_separate(problem):
            # Near a minimum the decrement falls quadratically; on the way to infinity, by 1/e.
            is_flat = (step.decrement <= 1e-4 * first_value) & (
                20 * step.decrement >= last.decrement
            )
            # The coefficients that stay finite should reach their limits first.
            has_settled = step.decrement <= eps**0.5 * first_value

            def proof() -> Array:
                negligible = eps**0.25 * LONG_STEP * step.sizes.score_unit
                endless = recedes(problem, direction, negligible)
                return separates(problem, x) | (has_settled & endless)

            separated = only_if(active & is_long & is_flat, proof, separated)
        status = first_status(
            (~jnp.isfinite(step.decrement + step.value), Status.NONFINITE),
            (separated, Status.SEPARATED),
            (optimality <= tol, Status.CONVERGED),
            ((at_floor | (stuck & (step.decrement <= rounding))) & ~is_long, Status.CONVERGED),
            (stuck, Status.STALLED),
        )
        damping = next_damping(last.damping, trial.step)
        memory = _Memory(coordinates, damping, step.decrement, idle)
        return run.replace(
            x=x, value=trial.value, optimality=optimality, status=status, memory=memory
        )

    memory = _Memory(
        coordinates=basis.inverse @ problem.rows.without_shifts(run.x),
        damping=jnp.full_like(run.value, FIRST_DAMPING),
        decrement=jnp.full_like(run.value, jnp.inf),
        idle=jnp.int32(0),
    )
    run = iterate(advance, run.replace(memory=memory), max_iter).replace(memory=None)
    return with_separation(problem, run), basis.rank


def _newton_step(
    problem: LinearProblem, basis: Basis, design: Design, coordinates: Array, damping: Array
) -> _Step:
    def visit(block: Design, shares: Array, rows: Any) -> tuple[Any, Array]:
        y, offset = rows
        scores = with_offset(block.matvec(coordinates), offset)
        terms = problem.rows.terms(scores, y, shares)
        terms = terms._replace(curvature=damped_curvature(terms, damping))
        hessian = block.block_gram(problem.rows.pin_shifts(terms.curvature))
        sizes = Sizes.of(terms, scores, shares)
        return (terms.value.sum(), block.rmatvec(terms.slope), hessian, sizes), scores

    totals, scores = design.scan(visit, problem.shares, (problem.y, problem.offset))
    loss, gradient, hessian, sizes = totals
    root = jnp.sqrt(problem.ridge)[:, None] * basis.matrix
    penalised = root @ coordinates
    gradient += root.T @ penalised
    hessian += jnp.kron(root.T @ root, jnp.eye(gradient.shape[1], dtype=gradient.dtype))
    direction = -solve_definite(hessian, gradient.ravel()).reshape(gradient.shape)
    direction = problem.rows.without_shifts(direction)
    change = design.per_row(lambda block: block.matvec(direction))
    value = loss + jnp.sum(penalised**2) / 2
    return _Step(direction, scores, change, value, -inner(gradient, direction), sizes)


def _line(problem: LinearProblem, step: _Step, x: Array, direction: Array) -> Line:
    """The objective along the step, which needs the scores alone and not the design."""

    def at(length: Array) -> Trial:
        terms = problem.rows.terms(step.scores + length * step.change, problem.y, problem.shares)
        moved = x + length * direction
        slope = jnp.where(problem.shares[:, None] > 0, terms.slope * step.change, 0).sum()
        slope += inner(problem.ridge[:, None] * moved, direction)
        return Trial(length, terms.value.sum() + problem.penalty(moved), slope)

    start = Trial(jnp.zeros_like(step.value), step.value, -step.decrement)
    return Line(at, start, step.sizes.magnitude + problem.penalty(x))
