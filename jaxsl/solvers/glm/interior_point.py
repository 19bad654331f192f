"""Mehrotra's predictor-corrector method, for the losses that are made of straight pieces.

Nocedal and Wright, Numerical Optimization, 2nd ed., algorithms 14.3 and 16.4.
"""

import functools
from dataclasses import KW_ONLY
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.pytree import static
from jaxsl.core.status import Info, Status, first_status
from jaxsl.linalg.basis import Basis, find_basis
from jaxsl.linalg.cholesky import InverseRoot, inverse_root
from jaxsl.linalg.design import Design
from jaxsl.linalg.doubled import Doubled
from jaxsl.linalg.sparse_design import SparseDesign
from jaxsl.losses.piecewise import PiecewiseLinear
from jaxsl.runtime.batching import any_entry, only_if, select
from jaxsl.runtime.limits import check_matrix_memory, check_row_memory
from jaxsl.runtime.precision import epsilon, magnitudes, safe_divide
from jaxsl.solvers.base import Iterative, Run, iterate
from jaxsl.solvers.glm.certificates import hides_a_direction, stalled_if
from jaxsl.solvers.glm.piecewise import Program, gap_tolerance, largest, over_pieces, spread
from jaxsl.solvers.glm.problem import LinearProblem

# The share of the way to a zero slack or multiplier that a step may go.
_TO_BOUNDARY = 0.99
# Steps in a row that do not lower the gap, after which rounding has spoiled the iterates.
_PATIENCE = 25
# While the barrier is this share of the objective, to lower it is progress too.
_FAR = 1e-3
# Within this many tolerances of the minimum, a step is refined so many times.
_NEAR = 30
_REFINEMENTS = 3


class _Iterate(NamedTuple):
    """A term's slacks are how far its bound is above each piece, and its multipliers sum to one."""

    u: Array
    slacks: Array
    multipliers: Array


class _System(NamedTuple):
    """Newton's equations: each piece's multiplier over its slack, and the Hessian's inverse."""

    stiffness: Array
    inverse: InverseRoot


class _State(NamedTuple):
    iterate: _Iterate
    pieces: Array
    barrier: Array
    idle: Array
    best: tuple[_Iterate, _System]


class InteriorPoint(Iterative):
    """Mehrotra's predictor-corrector method, for a linear model with a piecewise-linear loss.

    It is the default for `Absolute`, `Quantile`, `Hinge` and `MulticlassHinge`, and serves no other
    loss. It solves the fit as a linear program, or with `l2` a quadratic one.

    `info.optimality` is the relative duality gap: how far the objective can be above its minimum,
    as a fraction of itself.

    Args:
        max_iter: The most steps to take.
        tol: The gap at which it has converged. None is 1e-8 in float64 and 1e-4 in float32, and
            then it goes on for two more digits, if they come quickly.
        history: Whether to keep every iterate and its objective, in `info.history`.

    Examples:
        The median line ignores the outlier.

        >>> import jaxsl as sl
        >>> model = sl.Linear(sl.losses.Absolute(), solver=sl.solvers.InteriorPoint())
        >>> result = sl.fit(model, [[0], [1], [2], [3], [4]], [0, 2, 9, 6, 8])
        >>> print(f"{result.params.coef[0]:.2f}")
        2.00

    References:
        Mehrotra (1992), "On the implementation of a primal-dual interior point method", *SIAM
        Journal on Optimization*.
    """

    _: KW_ONLY
    max_iter: int = static(default=200)

    def solve_linear(self, problem: LinearProblem, start: Array | None) -> tuple[Array, Info]:
        return self.solve_with_multipliers(problem, start)[:2]

    def solve_with_multipliers(
        self, problem: LinearProblem, start: Array | None
    ) -> tuple[Array, Info, Array]:
        _require_program(problem)
        basis = find_basis(problem.design, problem.weights, problem.ridge)
        program = Program.of(problem, basis)
        x = problem.informed_start(start)
        tol = self.tolerance(gap_tolerance(x))
        aim = self.tolerance(gap_tolerance(x) / 100)
        typical = program.typical_spread()

        def advance(run: Run, active: Array) -> Run:
            last: _State = run.state
            new, system = _step(program, last.iterate, last.pieces, run.optimality)
            scores = program.scores(new.u)
            pieces = program.pieces(scores)
            barrier = program.mean(new.slacks * new.multipliers)
            value, gap = _relative_gap(program, basis, new, scores, pieces, typical)
            # Far from the minimum, the objective can fall faster than the gap and so raise it.
            is_far = barrier > _FAR * value
            gains = (gap < run.optimality) | (is_far & (gap > tol) & (barrier < last.barrier))
            idle = jnp.where(gains, 0, last.idle + 1)
            status = first_status(
                (gap <= aim, Status.CONVERGED),
                ((run.optimality <= tol) & ~(gap < run.optimality / 2), Status.CONVERGED),
                (~jnp.isfinite(gap) | (idle >= _PATIENCE), Status.STALLED),
            )
            # Rounding ends by spoiling the iterates, so the run holds the best one.
            latest = run.replace(x=basis.matrix @ new.u, value=value, optimality=gap)
            is_better = (gap <= run.optimality) | ((gap <= tol) & (value < run.value))
            best = select(is_better, latest, run)
            kept = select(is_better, (new, system), last.best)
            return best.replace(status=status, state=_State(new, pieces, barrier, idle, kept))

        u = program.without_shifts(basis.inverse @ x)
        pieces = program.pieces(program.scores(u))
        run = self.begin(x, program.mean(largest(pieces)) + program.penalty(u))
        first = _centred(program, u, pieces)
        unsolved = _System(first.slacks, InverseRoot(jnp.zeros((u.size, u.size), u.dtype), typical))
        state = _State(first, pieces, run.optimality, jnp.int32(0), (first, unsolved))
        run = iterate(advance, run.replace(state=state), self.max_iter)
        status = first_status((run.optimality <= tol, Status.CONVERGED), otherwise=run.status)
        info = run.replace(status=status).report(basis.rank)
        is_in_doubt = hides_a_direction(problem, basis.rank)
        last: _State = run.state
        unseen = program.imbalance(basis.matrix @ last.iterate.u, last.iterate.multipliers)
        is_in_doubt |= (run.value > 0) & (typical * unseen > _FAR * run.value)
        best, system = last.best
        x = _refined(program, basis, best.u, system, run)
        return x, stalled_if(is_in_doubt, info), best.multipliers


def _refined(program: Program, basis: Basis, u: Array, system: _System, run: Run) -> Array:
    """One step of iterative refinement, where the rounding of the scores shows in the objective.

    Collinear columns make a score the difference of large terms. The iterates then fit that
    score's rounding, and at a kink this costs in proportion and not as its square.
    """
    design = program.problem.design
    if isinstance(design, SparseDesign):
        return run.x

    def refine() -> Array:
        def exact_scores(block: Design) -> Doubled:
            return (block.exact()[:, :, None] * Doubled.of(run.x[None])).sum(axis=1)

        def value(scores: Array) -> Array:
            return program.mean(largest(program.pieces(scores)))

        scores = program.scores(u)
        error = (design.per_row(exact_scores) - Doubled.of(scores)).high
        error = jnp.where(program.problem.weights[:, None] > 0, error, 0)
        pull = _excess(_normalised(system.stiffness), program.change_in_scores(error))
        forces = jnp.where(program.live, system.stiffness * pull, 0)
        gradient = program.gradient(jnp.zeros_like(u), forces)
        step = program.without_shifts(-system.inverse.solve(gradient.ravel()).reshape(u.shape))
        added_penalty = jnp.sum((program.root @ u) * (program.root @ step))
        moved = value(scores + (error + program.scores(step)))
        gains = moved + added_penalty < value(scores + error)
        return jnp.where(gains, run.x + basis.matrix @ step, run.x)

    rounding = epsilon(u) * jnp.max(program.column_sizes @ jnp.abs(run.x))
    return only_if(rounding > gap_tolerance(u) * run.value, refine, run.x)


def _centred(program: Program, u: Array, pieces: Array) -> _Iterate:
    """A start at which every slack times its multiplier is about as `_lightness` asks."""
    margin = program.mean(spread(pieces)) / pieces.shape[1]
    margin = jnp.where(margin > 0, margin, 1) * _lightness(program)
    slacks = largest(pieces) - pieces + margin
    return _Iterate(u, slacks, _normalised(margin / slacks))


def _lightness(program: Program) -> Array:
    """How far from its bounds each row is kept, so that light rows do not cut short every step.

    Of the powers 0, 1/2 and 1 of the weights, this one failed least on very uneven ones.
    """
    weights = program.problem.weights[None, None]
    relative = jnp.maximum(weights / weights.max(), epsilon(weights))
    lightness = jnp.where(program.live, lax.rsqrt(relative), 1)
    return lightness / program.mean(lightness)


def _step(program: Program, here: _Iterate, pieces: Array, gap: Array) -> tuple[_Iterate, _System]:
    u, slacks, multipliers = here
    stiffness = multipliers / slacks
    excess = functools.partial(_excess, _normalised(stiffness))
    hessian = program.hessian(jnp.sqrt(stiffness)[None] * jax.vmap(excess)(program.slopes()))
    # A shift above the rounding keeps refinement from diverging.
    inverse = inverse_root(hessian, 4 * epsilon(u))

    def balanced(step: _Iterate) -> _Iterate:
        """With what it takes to bring the Lagrangian's gradient to zero."""
        gradient = program.gradient(u + step.u, multipliers + step.multipliers)
        direction = program.without_shifts(-inverse.solve(gradient.ravel()).reshape(u.shape))
        pull = excess(program.change(direction))
        changes = step.slacks - pull, step.multipliers + multipliers * (pull / slacks)
        return _Iterate(step.u + direction, *(jnp.where(program.live, c, 0) for c in changes))

    def toward(products: Array) -> _Iterate:
        """What brings `slacks * multipliers` to `products`, before it is balanced."""
        wanted = products / multipliers
        pull = excess(pieces) + excess(wanted)
        changes = wanted - slacks - pull, multipliers * (pull / slacks)
        return _Iterate(jnp.zeros_like(u), *(jnp.where(program.live, c, 0) for c in changes))

    step = balanced(toward(jnp.zeros_like(slacks)))
    predicted = _moved(program, here, step, 1.0)
    barrier = program.mean(slacks * multipliers)
    centring = (program.mean(predicted.slacks * predicted.multipliers) / barrier).clip(0, 1) ** 3
    target = centring * barrier / slacks[..., 0].size * _lightness(program)
    # The correction is for the whole predicted step. If little of that can be taken, it misleads.
    correction = step.slacks * step.multipliers
    taken = (predicted.slacks - slacks) * (predicted.multipliers - multipliers)
    trust = jnp.sqrt(safe_divide(magnitudes(taken).sum(), magnitudes(correction).sum()))
    step = toward(target - trust * correction)
    # Near the end a solve leaves more of the gradient than the gap allows, so it is refined.
    n_solves = jnp.where(any_entry(gap < _NEAR * gap_tolerance(u)), 1 + _REFINEMENTS, 1)
    step = lax.fori_loop(0, n_solves, lambda _, step: balanced(step), step)
    return _moved(program, here, step, _TO_BOUNDARY), _System(stiffness, inverse)


def _moved(program: Program, here: _Iterate, step: _Iterate, fraction: float) -> _Iterate:
    """Take the step, but at most `fraction` of the way to a zero slack or multiplier."""
    primal = fraction / jnp.maximum(fraction, jnp.max(-step.slacks / here.slacks))
    dual = fraction / jnp.maximum(fraction, jnp.max(-step.multipliers / here.multipliers))
    # A penalty ties the multipliers to the coefficients, so both must move alike.
    both = jnp.minimum(primal, dual)
    primal, dual = select(program.problem.ridge.any(), (both, both), (primal, dual))
    return _Iterate(
        here.u + primal * step.u,
        here.slacks + primal * step.slacks,
        _normalised(here.multipliers + dual * step.multipliers),
    )


def _relative_gap(
    program: Program, basis: Basis, here: _Iterate, scores: Array, pieces: Array, typical: Array
) -> tuple[Array, Array]:
    """The objective, and the gap as a sum of positive terms, in which nothing cancels."""
    losses = largest(pieces)
    penalty = program.penalty(here.u)
    gap = program.mean(here.multipliers * (losses - pieces))
    # What the multipliers lack of being feasible costs at most this, over a typical move in score.
    reach = program.usual_spread(pieces, typical)
    gradient = program.gradient(here.u, here.multipliers)
    # Where every feature has a ridge, that holds it to far less.
    own = basis.inverse.T @ gradient
    first = int(program.problem.design.intercept)
    ridge = jnp.where(basis.rank == len(own), program.problem.ridge[first:, None], 0)
    held = reach * jnp.linalg.norm(own[:first]) + jnp.sum(own[first:] ** 2 / (2 * ridge))
    gap += jnp.fmin(reach * jnp.linalg.norm(gradient), held)
    return program.mean(losses) + penalty, program.relative(gap, scores, pieces, penalty, typical)


def _excess(weights: Array, values: Array) -> Array:
    """`values` less their weighted mean, accurate even where one weight is almost 1."""
    return over_pieces(w[None] * (values - v[None]) for w, v in zip(weights, values, strict=True))


def _normalised(weights: Array) -> Array:
    return weights / over_pieces(weights)[None]


def _require_program(problem: LinearProblem) -> None:
    if not isinstance(problem.rows.loss, PiecewiseLinear):
        raise TypeError(
            "InteriorPoint serves Absolute, Quantile, Hinge and MulticlassHinge, not "
            f"{type(problem.rows.loss).__name__}; use Auto."
        )
    work = "InteriorPoint would factorise a {} matrix"
    remedy = "use a smooth loss, or Auto, which factorises none this large except for derivatives"
    check_matrix_memory(work, problem.n_parameters, problem.design.dtype, remedy)
    work = "InteriorPoint would hold {} slopes"
    shape = (len(problem.y), *2 * problem.shape[1:])
    remedy = "use a smooth loss, such as SquaredHinge or Huber, or GradientDescent"
    check_row_memory(work, shape, problem.design.values, remedy, copies=15)
