"""Mehrotra's predictor-corrector method, for the losses that are made of straight pieces.

Each term's bound t lies above its pieces by some slacks, and Newton's steps follow the central path

    gradient of the Lagrangian = 0,        slacks * multipliers = barrier -> 0

It works in float64, since the Hessian's condition grows as the barrier falls.
Nocedal and Wright, Numerical Optimization, 2nd ed., algorithms 14.3 and 16.4.
"""

import functools
from dataclasses import KW_ONLY
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.pytree import static
from jaxsl.core.status import Info
from jaxsl.linalg.basis import Basis, row_space, whitened
from jaxsl.linalg.cholesky import inverse_root
from jaxsl.losses.piecewise import PiecewiseLinear
from jaxsl.runtime.batching import any_entry, select
from jaxsl.runtime.float64 import in_float64
from jaxsl.runtime.limits import check_matrix_memory, check_row_memory
from jaxsl.runtime.precision import epsilon, magnitudes, safe_divide, where
from jaxsl.solvers.base import Iterative, Report, Run
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.piecewise.duality import Goal, Round, close_gap, gap_tolerance
from jaxsl.solvers.piecewise.pieces import Program, largest, over_pieces, spread

# The share of the way to a zero slack or multiplier that a step may go.
_TO_BOUNDARY = 0.99
# Within this many tolerances of the minimum, a step is refined so many times.
_NEAR = 30
_REFINEMENTS = 3


class _Iterate(NamedTuple):
    """A term's slacks are how far its bound is above each piece, and its multipliers sum to one."""

    u: Array
    slacks: Array
    multipliers: Array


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
        require_program(problem)
        x = problem.informed_start(start)
        dtype = x.dtype

        def solve(solver: Iterative, problem: LinearProblem, x: Array, goal: Goal) -> Any:
            # A ridge on a column of zeros would leave rounding in an objective that may be zero.
            is_used = problem.design.largest_entries(problem.weights) > 0
            n_held = jnp.sum(~is_used & problem.penalty.is_penalised(), dtype=jnp.int32)
            problem = problem.replace(penalty=problem.penalty.map(lambda part: part * is_used))
            run, _, rank = central_path(dtype, solver, problem, x, goal)
            return Report.rounded(run.x, run.report(rank + n_held), dtype)

        return in_float64(solve, self, problem, x, Goal.of(self, x), dtype=dtype)


def central_path(
    dtype: Any, solver: Iterative, problem: LinearProblem, x: Array, goal: Goal
) -> tuple[Run, Program, Array]:
    """For a problem that was widened from `dtype`. The run's state is its best iterate."""
    rows = problem.design.for_gram(), problem.weights, problem.penalty.quadratic()
    basis, scale, _ = row_space(*rows, float(jnp.finfo(dtype).eps), problem.design.intercept)
    basis = whitened(basis, *rows)
    program = Program.of(problem, basis.matrix)
    typical = program.typical_spread()

    def advance(last: tuple[_Iterate, Array, Array], active: Array) -> Round:
        new = _step(program, *last)
        scores = program.scores(new.u)
        pieces = program.pieces(scores)
        gap = _gap(program, basis, scale, new, pieces, typical)
        value, gap = program.value_and_gap(gap, scores, pieces, program.penalty(new.u), typical)
        return Round((new, pieces, gap), basis.matrix @ new.u, new, value, gap)

    u = problem.rows.without_shifts(basis.inverse @ x)
    pieces = program.pieces(program.scores(u))
    run = solver.begin(x, program.mean(largest(pieces)) + program.penalty(u))
    first = _centred(program, u, pieces)
    run = run.replace(state=((first, pieces, run.optimality), first))
    return close_gap(advance, run, goal, patience=(1, 100)), program, basis.rank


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


def _step(program: Program, here: _Iterate, pieces: Array, gap: Array) -> _Iterate:
    u, slacks, multipliers = here
    stiffness = multipliers / slacks
    excess = functools.partial(_excess, _normalised(stiffness))
    hessian = program.hessian(jnp.sqrt(stiffness)[None] * jax.vmap(excess)(program.slopes()))
    # A shift above the rounding keeps refinement from diverging.
    inverse = inverse_root(hessian, 4 * epsilon(u))

    def balanced(step: _Iterate) -> _Iterate:
        """With what it takes to bring the Lagrangian's gradient to zero."""
        gradient = program.gradient(u + step.u, multipliers + step.multipliers)
        direction = program.problem.rows.without_shifts(
            -inverse.solve(gradient.ravel()).reshape(u.shape)
        )
        shortfall = excess(program.change(direction))
        changes = step.slacks - shortfall, step.multipliers + multipliers * (shortfall / slacks)
        return _Iterate(step.u + direction, *(jnp.where(program.live, c, 0) for c in changes))

    def toward(products: Array) -> _Iterate:
        """What brings `slacks * multipliers` to `products`, before it is balanced."""
        wanted = products / multipliers
        shortfall = excess(pieces) + excess(wanted)
        changes = wanted - slacks - shortfall, multipliers * (shortfall / slacks)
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
    return _moved(program, here, step, _TO_BOUNDARY)


def _moved(program: Program, here: _Iterate, step: _Iterate, fraction: float) -> _Iterate:
    """Take the step, but at most `fraction` of the way to a zero slack or multiplier."""
    primal = fraction / jnp.maximum(fraction, jnp.max(-step.slacks / here.slacks))
    dual = fraction / jnp.maximum(fraction, jnp.max(-step.multipliers / here.multipliers))
    # A penalty ties the multipliers to the coefficients, so both must move alike.
    both = jnp.minimum(primal, dual)
    primal, dual = select(program.root.any(), (both, both), (primal, dual))
    return _Iterate(
        here.u + primal * step.u,
        here.slacks + primal * step.slacks,
        _normalised(here.multipliers + dual * step.multipliers),
    )


def _gap(
    program: Program, basis: Basis, scale: Array, here: _Iterate, pieces: Array, typical: Array
) -> Array:
    """The duality gap, as a sum of positive terms, in which nothing cancels."""
    gap = program.mean(here.multipliers * (largest(pieces) - pieces))
    # What the multipliers lack of being feasible costs at most a typical move in score, or less
    # where a ridge holds the column.
    reach = program.usual_spread(pieces, typical)
    own = basis.inverse.T @ program.gradient(here.u, here.multipliers)
    held = own * own / (2 * program.problem.penalty.quadratic()[:, None])
    is_held = held < reach * jnp.abs(scale[:, None] * own)
    own = where(is_held, 0, own)
    # Whitening shrinks a column by its farthest row, so columns of their usual size count too.
    free = jnp.maximum(jnp.linalg.norm(basis.matrix.T @ own), jnp.abs(scale[:, None] * own).max())
    return gap + reach * free + where(is_held, held, 0).sum()


def _excess(weights: Array, values: Array) -> Array:
    """`values` less their weighted mean, accurate even where one weight is almost 1."""
    return over_pieces(w[None] * (values - v[None]) for w, v in zip(weights, values, strict=True))


def _normalised(weights: Array) -> Array:
    return weights / over_pieces(weights)[None]


def require_program(problem: LinearProblem) -> None:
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
