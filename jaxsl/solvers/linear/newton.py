"""Newton's method on all the rows of a linear problem, in a well-conditioned basis."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.status import Status
from jaxsl.linalg.basis import Basis, find_basis
from jaxsl.linalg.cholesky import is_faint, solve_with_pivot
from jaxsl.linalg.design import Design
from jaxsl.runtime.batching import only_if, repeat_while, select
from jaxsl.runtime.fallback import with_fallbacks
from jaxsl.runtime.precision import epsilon, inner, safe_divide
from jaxsl.solvers.line_search import Line, LineSearch, Trial
from jaxsl.solvers.linear.damping import FIRST_DAMPING, damped_curvature, next_damping
from jaxsl.solvers.linear.problem import LinearProblem, with_offset
from jaxsl.solvers.linear.rows import LONG_STEP, Sizes
from jaxsl.solvers.linear.separation import can_separate, recedes, separates, with_separation
from jaxsl.solvers.loop import RUNNING, Run, first_status, iterate

_PATIENCE = 8
MAX_BASES = 8


class _Memory(NamedTuple):
    coordinates: Array
    damping: Array
    decrement: Array
    idle: Array
    outgrown: Array


class _Stage(NamedTuple):
    """A run, its latest basis, and the row weights for the next."""

    run: Run
    basis: Basis
    weight: Array
    n_bases: Array


class _Step(NamedTuple):
    """Newton's step in the basis, and what it does to the scores."""

    direction: Array
    scores: Array
    change: Array
    value: Array
    decrement: Array
    sizes: Sizes
    pivot: Array


def exact_newton(
    problem: LinearProblem, run: Run, line_search: LineSearch, tol: ArrayLike, max_iter: int
) -> tuple[Run, Array]:
    """Continue `run` until a step changes no score by more than `tol`; also give the rank.

    The first basis counts all the rows alike. A far-off row can rule it and then lose its
    curvature, so a Hessian that is nearly singular calls for a basis that weighs rows as it does.
    """
    first_value = jnp.abs(run.value)

    def in_next_basis(last: _Stage) -> _Stage:
        basis, run = find_basis(problem.design, last.weight, problem.ridge), last.run
        # Rows that have lost their curvature still determine the directions that they did.
        is_whole = (basis.rank >= last.basis.rank) & jnp.isfinite(basis.matrix).all()
        is_usable = (last.n_bases == 0) | is_whole
        basis = select(is_usable, basis, last.basis)
        n_bases = jnp.where(is_usable, last.n_bases + 1, MAX_BASES)
        advance = _stepper(problem, basis, line_search, tol, first_value, n_bases < MAX_BASES)
        coordinates = basis.inverse @ problem.rows.without_shifts(run.x)
        run = run.replace(
            status=first_status((run.memory.outgrown, RUNNING), otherwise=run.status),
            memory=run.memory._replace(coordinates=coordinates, outgrown=jnp.array(False)),
        )
        run = iterate(advance, run, max_iter)
        return _Stage(run, basis, _reweighted(problem, run.x, last.weight), n_bases)

    damping, decrement = (jnp.full_like(run.value, x) for x in (FIRST_DAMPING, jnp.inf))
    memory = _Memory(run.x, damping, decrement, jnp.int32(0), jnp.array(False))
    blank = Basis.blank(problem.design)
    start = _Stage(run.replace(memory=memory), blank, problem.shares, jnp.int32(0))
    with with_fallbacks():
        end = repeat_while(lambda s: (s.n_bases == 0) | s.run.memory.outgrown, in_next_basis, start)
    return with_separation(problem, end.run.replace(memory=None)), end.basis.rank


def _reweighted(problem: LinearProblem, x: Array, last: Array) -> Array:
    """The rows' curvatures, but no row loses more than half the digits of its `last` share."""

    def visit(block: Design, shares: Array, rows: Any) -> tuple[Any, Array]:
        terms = problem.rows.terms(with_offset(block.matvec(x), rows[1]), rows[0], shares)
        return (), jnp.abs(terms.diagonal).mean(axis=1)

    weight = problem.design.scan(visit, problem.shares, (problem.y, problem.offset))[1]
    return jnp.maximum(weight, epsilon(x) ** 0.5 * weight.sum() * (last / last.sum()))


def _stepper(
    problem: LinearProblem,
    basis: Basis,
    line_search: LineSearch,
    tol: ArrayLike,
    first_value: Array,
    can_outgrow: Array,
) -> Callable[[Run, Array], Run]:
    design, eps = basis.express(problem.design), epsilon(first_value)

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
        is_finite = jnp.isfinite(step.decrement + step.value)
        outgrown = can_outgrow & is_finite & ~separated & is_faint(step.pivot)
        status = first_status(
            (~is_finite, Status.NONFINITE),
            (separated, Status.SEPARATED),
            (outgrown, Status.STALLED),
            (optimality <= tol, Status.CONVERGED),
            ((at_floor | (stuck & (step.decrement <= rounding))) & ~is_long, Status.CONVERGED),
            (stuck, Status.STALLED),
        )
        damping = next_damping(last.damping, trial.step)
        memory = _Memory(coordinates, damping, step.decrement, idle, outgrown)
        return run.replace(
            x=x, value=trial.value, optimality=optimality, status=status, memory=memory
        )

    return advance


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
    uphill, pivot = solve_with_pivot(hessian, gradient.ravel())
    # A direction that has faded may have been hiding those that the basis dropped.
    own = jnp.diagonal(hessian).reshape(gradient.shape).sum(axis=1)
    faded = safe_divide(own.min(where=basis.kept, initial=jnp.inf), own.max())
    pivot = jnp.where(basis.kept.all(), pivot, jnp.minimum(pivot, faded))
    direction = problem.rows.without_shifts(-uphill.reshape(gradient.shape))
    change = design.per_row(lambda block: block.matvec(direction))
    value = loss + jnp.sum(penalised**2) / 2
    return _Step(direction, scores, change, value, -inner(gradient, direction), sizes, pivot)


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
