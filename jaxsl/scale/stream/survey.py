"""The compiled part of a Newton pass: totals over one block, and what all the totals mean.

A pass is too dear to spend on a line search. So the one that gathers the Hessian at the end of a
step also tries shorter steps, and looks for proof of separation.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.dataset import Dataset
from jaxsl.core.model import Solution
from jaxsl.core.status import Info
from jaxsl.linalg.basis import Basis
from jaxsl.linalg.cholesky import is_faint, solve_with_pivot
from jaxsl.models.linear import Anchor, Linear
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.precision import epsilon, inner, safe_divide
from jaxsl.solvers.lasso.problem import LassoProblem, l1_norm
from jaxsl.solvers.lasso.quadratic import Quadratic, minimise_quadratic
from jaxsl.solvers.line_search import Line, Trial
from jaxsl.solvers.linear.damping import convex, damped_curvature
from jaxsl.solvers.linear.problem import Centring, LinearProblem, with_offset
from jaxsl.solvers.linear.rows import LONG_STEP, Sizes, weighted
from jaxsl.solvers.linear.separation import can_separate, free_part, margin_moves, separates

# The fractions of a step that each pass tries: the whole of it first, and none of it last.
FRACTIONS = np.array([1, 2**-1, 2**-2, 2**-3, 2**-5, 2**-7, 2**-10, 2**-14, 0])


class Probe(NamedTuple):
    """A step from `base`, in the basis.

    Attributes:
        unit: a change in score that matters.
        magnitude: the size of the objective's terms at `base`.
        escape: the part of the step, as coefficients, along which the objective may fall for ever.
    """

    base: Array
    step: Array
    damping: Array
    unit: Array
    magnitude: Array
    escape: Array


class Sums(NamedTuple):
    """The mean loss and its slope at each of `FRACTIONS`, and the rest at the step's end."""

    values: Array
    slopes: Array
    gradient: Array
    hessian: Array
    sizes: Sizes


class Peaks(NamedTuple):
    """Maxima over the rows.

    Attributes:
        change: in a score along the step, relative to one that matters.
        row_length: in the basis.
        entries: each column's magnitude.
        overlaps: whether some row has a margin that is not positive.
        falls, rises: whether the escape lowers some margin, and whether it raises one.
    """

    change: Array
    row_length: Array
    entries: Array
    overlaps: Array
    falls: Array
    rises: Array


class Report(NamedTuple):
    """The objective along the step, and the next step from its end.

    Attributes:
        improves: at each of `FRACTIONS`.
        rounding: a decrement this small is lost in the rounding of the objective.
        bound: on the next step's `Peaks.change`.
        resolved: whether the Hessian is far enough from singular for a small decrement to count.
    """

    values: Array
    improves: Array
    following: Probe
    decrement: Array
    rounding: Array
    bound: Array
    hessian: Array
    resolved: Array


def centred_problem(model: Linear, data: Dataset, anchor: Anchor | None) -> LinearProblem:
    """The problem on some of the rows, centred as all are.

    Their weights are shares of the whole, and their y is already less the anchor's level.
    """
    problem = model.problem(data).replace(y=model.target(data), shares=data.weight)
    if anchor is None:
        return problem
    centring = Centring(anchor.row.origin + anchor.row.values, anchor.level.ravel())
    design = problem.design.replace(centre=anchor.row.values)
    return problem.replace(design=design, centring=centring)


@compiled
def survey(
    model: Linear, block: Dataset, anchor: Anchor | None, basis: Basis, probe: Probe
) -> tuple[Sums, Peaks]:
    problem = centred_problem(model, block, anchor)
    rows, y, shares = problem.rows, problem.y, problem.shares
    design, end = basis.express(problem.design), probe.base + probe.step
    products = design.matvec(jnp.hstack([probe.base, end, probe.step]))
    start, scores, change = jnp.split(products, 3, axis=1)
    start, scores = with_offset(start, problem.offset), with_offset(scores, problem.offset)

    def along(fraction: Array) -> tuple[Array, Array]:
        terms = rows.terms(start + fraction * change, y, shares)
        return terms.value.sum(), inner(terms.slope, weighted(jnp.sign(shares), change))

    terms = rows.terms(scores, y, shares)
    terms = terms if model.l1 is None else convex(terms)
    terms = terms._replace(curvature=damped_curvature(terms, probe.damping))
    curvature = rows.pin_shifts(terms.curvature) if model.l1 is None else terms.curvature
    values, slopes = lax.map(along, FRACTIONS.astype(scores.dtype))
    sums = Sums(
        values,
        slopes,
        gradient=design.rmatvec(terms.slope),
        hessian=design.block_gram(curvature),
        sizes=Sizes.of(terms, scores, shares),
    )
    # The rows that pad a block are copies of its first, and so change no maximum.
    return sums, Peaks(
        safe_divide(jnp.abs(change), probe.unit + 0.01 * jnp.abs(start)).max(),
        jnp.linalg.norm(design.dense(), axis=1).max(),
        problem.design.largest_entries(shares),
        *_separation(_either_penalty(model, problem), basis.matrix @ end, probe.escape),
    )


@compiled
def assess(
    model: Linear,
    row: Dataset,
    anchor: Anchor | None,
    basis: Basis,
    probe: Probe,
    totals: tuple[Sums, Peaks],
) -> Report:
    """Add the penalties to a pass's totals, judge its step, and find Newton's next."""
    (sums, peaks), problem = totals, centred_problem(model, row, anchor)
    sizes, end, eps = sums.sizes, probe.base + probe.step, epsilon(probe.base)
    root = jnp.sqrt(problem.ridge)[:, None] * basis.matrix
    l1 = _l1(model, problem) * jnp.abs(jnp.diagonal(basis.matrix))
    trials = _penalised(sums, probe, root, l1)
    magnitude = sizes.magnitude + jnp.sum((root @ end) ** 2) / 2 + l1_norm(l1, end)
    start = Trial(trials.step[-1], trials.value[-1], trials.slope[-1])
    line = Line(lambda _: start, start, probe.magnitude)

    gradient = sums.gradient + root.T @ (root @ end)
    hessian = sums.hessian + jnp.kron(root.T @ root, jnp.eye(end.shape[1], dtype=end.dtype))
    if model.l1 is None:
        uphill, pivot = solve_with_pivot(hessian, gradient.ravel())
        step, resolved = problem.rows.without_shifts(-uphill.reshape(end.shape)), ~is_faint(pivot)
    else:
        resolved = jnp.array(True)
        step = _proximal_target(LassoProblem(problem, l1), end, gradient, hessian) - end
    unit = sizes.score_unit
    negligible = eps**0.25 * LONG_STEP * unit
    either = _either_penalty(model, problem)
    escape = free_part(either, basis.matrix @ step, peaks.entries, negligible)
    return Report(
        trials.value,
        line.improves(trials, 1e-4),
        Probe(end, step, jnp.maximum(probe.damping / 10, eps), unit, magnitude, escape),
        decrement=-inner(gradient, step) - _rise(l1, end, step),
        rounding=sizes.rounding(magnitude),
        bound=safe_divide(peaks.row_length * jnp.linalg.norm(step, axis=0).max(), unit),
        hessian=hessian,
        resolved=resolved,
    )


@compiled
def solution_at(
    model: Linear, mean: Dataset, anchor: Anchor | None, basis: Basis, x: Array, info: Info
) -> Solution:
    problem = centred_problem(model, mean, anchor)
    if model.l1 is None:
        return model.solution(problem, mean, x, info.replace(rank=basis.rank))
    x = LassoProblem(problem, _l1(model, problem)).levelled(x)
    return model.solution(problem, mean, x, info)


def _penalised(sums: Sums, probe: Probe, root: Array, l1: Array) -> Trial:
    """The objective at each of `FRACTIONS`, with the L1 penalty's chord, which lies above it."""
    fractions, base = FRACTIONS.astype(root.dtype), probe.base
    change, rise = root @ probe.step, _rise(l1, base, probe.step)
    moved = (root @ base)[None] + fractions[:, None, None] * change[None]
    values = sums.values + jnp.sum(moved**2, axis=(1, 2)) / 2 + l1_norm(l1, base) + fractions * rise
    slopes = sums.slopes + jnp.sum(moved * change[None], axis=(1, 2)) + rise
    return Trial(jnp.asarray(fractions), values, slopes)


def _rise(l1: Array, base: Array, step: Array) -> Array:
    return inner(l1[:, None], jnp.abs(base + step) - jnp.abs(base))


def _proximal_target(problem: LassoProblem, at: Array, gradient: Array, hessian: Array) -> Array:
    l1, unlimited = jnp.repeat(problem.l1, at.shape[1]), jnp.int32(3 * at.size)
    quadratic = Quadratic(hessian, gradient.ravel(), l1, at.ravel(), unlimited)
    return problem.without_shifts(minimise_quadratic(quadratic, jnp.array(True)).reshape(at.shape))


def _separation(problem: LinearProblem, x: Array, escape: Array) -> tuple[Array, Array, Array]:
    if not can_separate(problem):
        return jnp.array(True), jnp.array(False), jnp.array(False)
    return ~separates(problem, x), *margin_moves(problem, escape)


def _l1(model: Linear, problem: LinearProblem) -> Array:
    """One for each of the design's columns."""
    first = int(model.fit_intercept)
    l1 = 0 if model.l1 is None else model.l1
    return jnp.pad(jnp.full(len(problem.ridge) - first, l1, problem.ridge.dtype), (first, 0))


def _either_penalty(model: Linear, problem: LinearProblem) -> LinearProblem:
    """For the proofs of separation, which only ask whether a column has a penalty."""
    return problem.replace(ridge=problem.ridge + _l1(model, problem))
