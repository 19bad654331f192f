"""What one pass over a stream totals for a linear model, and the Newton step that follows.

All of it is in float64, a block at a time, as in the careful method for a fit in memory.
Checkpoints hold the names of these classes and fields.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.model import Solution, Task
from jaxsl.inputs.columns import as_columns
from jaxsl.linalg.basis import Basis
from jaxsl.linalg.cholesky import inverse_root
from jaxsl.linalg.design import Design
from jaxsl.models.linear import Anchor, Linear
from jaxsl.penalties.separable import Lasso
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.float64 import widened
from jaxsl.runtime.precision import epsilon, inner, safe_divide
from jaxsl.scale.stream.batches import Layout
from jaxsl.solvers.base import Report
from jaxsl.solvers.line_search import Line, Trial
from jaxsl.solvers.linear.problem import Centring, LinearProblem, with_offset
from jaxsl.solvers.linear.rows import Sizes, Terms, relative_change, weighted
from jaxsl.solvers.newton.active_set import Quadratic, minimise_quadratic
from jaxsl.solvers.newton.checks import (
    can_separate,
    free_part,
    gradient_misses,
    margin_moves,
    separates,
)
from jaxsl.solvers.newton.proximal import with_centred_scores, without_shift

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
        miss: of a row's slope at the step's end, from what its curvature foretold.
    """

    change: Array
    row_length: Array
    entries: Array
    overlaps: Array
    falls: Array
    rises: Array
    miss: Any = 0.0


class Assessment(NamedTuple):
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
    problem = model.problem(data).replace(y=model.target(data), weights=data.weight)
    if anchor is None:
        return problem
    centring = Centring(anchor.row.origin + anchor.row.values, anchor.level.ravel())
    design = problem.design.replace(centre=anchor.row.values)
    return problem.replace(design=design, centring=centring)


@compiled
def block_totals(
    model: Linear, block: Dataset, anchor: Anchor | None, basis: Basis, probe: Probe
) -> tuple[Sums, Peaks]:
    problem = widened(centred_problem(model, block, anchor))
    design = problem.design.rotated(basis.matrix)
    end = probe.base + probe.step

    def hessian(block: Design, terms: Terms) -> Array:
        if problem.penalty.nonsmooth is None:
            return problem.block_hessian(block, terms.damped(probe.damping))
        return block.block_gram(terms.damped(probe.damping, convex=True).curvature)

    point, _, curvature, _ = problem.in_coordinates(design).evaluate(end, hessian)
    start, change = jnp.split(design.matvec(jnp.hstack([probe.base, probe.step])), 2, axis=1)
    start = with_offset(start, problem.offset)
    start, change = (problem.rows.from_top(start, part) for part in (start, change))
    scores = problem.rows.from_top(start + change, start + change)
    sizes = Sizes.of(
        problem.rows.terms(scores, problem.y, problem.weights), scores, problem.weights
    )

    def along(fraction: Array) -> tuple[Array, Array]:
        terms = problem.rows.terms(start + fraction * change, problem.y, problem.weights)
        return terms.value.sum(), inner(terms.gradient, weighted(jnp.sign(problem.weights), change))

    values, slopes = lax.map(along, FRACTIONS.astype(end.dtype))
    miss = jnp.zeros((), end.dtype)
    if not model.loss.is_likelihood:
        miss = gradient_misses(problem, start, change, problem.y)[0].max()
    # The rows that pad a block are copies of its first, and so change no maximum.
    peaks = Peaks(
        relative_change(change, start, probe.unit).max(),
        jnp.linalg.norm(design.dense(), axis=1).max(),
        problem.design.largest_entries(problem.weights),
        *_separation(problem, basis.matrix @ end, probe.escape),
        miss,
    )
    return Sums(values, slopes, point.gradient, curvature, sizes), peaks


@compiled
def assess(
    model: Linear,
    row: Dataset,
    anchor: Anchor | None,
    basis: Basis,
    probe: Probe,
    totals: tuple[Sums, Peaks],
) -> Assessment:
    """Add the penalties to a pass's totals, judge its step, and find Newton's next."""
    sums, peaks = totals
    problem = widened(centred_problem(model, row, anchor))
    sizes = sums.sizes
    end = probe.base + probe.step
    root = jnp.sqrt(problem.penalty.quadratic())[:, None] * basis.matrix
    # Under an L1 penalty the basis only scales the columns.
    lasso = problem.penalty.nonsmooth or Lasso(jnp.zeros_like(root[0]))
    lasso = lasso.in_units(jnp.abs(jnp.diagonal(basis.matrix)))
    trials = _penalised(sums, probe, root, lasso)
    magnitude = sizes.magnitude + jnp.sum((root @ end) ** 2) / 2 + lasso.value(end)
    start = Trial(trials.step[-1], trials.value[-1], trials.slope[-1])
    line = Line(lambda _: start, start, probe.magnitude)

    gradient = sums.gradient + root.T @ (root @ end)
    hessian = sums.hessian + jnp.kron(root.T @ root, jnp.eye(end.shape[1], dtype=end.dtype))
    if problem.penalty.nonsmooth is None:
        step, pivot = _newton_step(gradient, hessian, basis.kept)
        step = problem.rows.without_shifts(step)
        resolved = pivot >= epsilon(pivot) ** 0.5  # The solve keeps half the digits.
    else:
        step = without_shift(problem, end, _proximal_step(lasso, end, gradient, hessian, sizes))
        resolved = jnp.array(True)
    unit = sizes.score_unit
    escape = free_part(problem, basis.matrix @ step, peaks.entries, unit)
    return Assessment(
        trials.value,
        line.improves(trials),
        Probe(end, step, probe.damping, unit, magnitude, escape),
        decrement=-inner(gradient, step) - lasso.rise(end, step),
        rounding=sizes.rounding(magnitude),
        bound=safe_divide(peaks.row_length * jnp.linalg.norm(step, axis=0).max(), unit),
        hessian=hessian,
        resolved=resolved,
    )


@compiled
def safe_to_round(
    model: Linear, row: Dataset, anchor: Anchor | None, x: Array, largest: Array
) -> Array:
    return centred_problem(model, row, anchor).safe_to_round(x, largest, epsilon(row.X))


@compiled
def solution_at(
    model: Linear, mean: Dataset, anchor: Anchor | None, basis: Basis, x: Array, info: Report
) -> Solution:
    problem = centred_problem(model, mean, anchor)
    rank = basis.rank if problem.penalty.nonsmooth is None else None
    return model.solution(problem, mean, with_centred_scores(problem, x), info.replace(rank=rank))


def _penalised(sums: Sums, probe: Probe, root: Array, lasso: Lasso) -> Trial:
    """The objective at each of `FRACTIONS`, with the L1 penalty's chord, which lies above it."""
    fractions = FRACTIONS.astype(root.dtype)
    base = probe.base
    change = root @ probe.step
    rise = lasso.rise(base, probe.step)
    moved = (root @ base)[None] + fractions[:, None, None] * change[None]
    values = sums.values + jnp.sum(moved**2, axis=(1, 2)) / 2 + lasso.value(base) + fractions * rise
    slopes = sums.slopes + jnp.sum(moved * change[None], axis=(1, 2)) + rise
    return Trial(jnp.asarray(fractions), values, slopes)


def _newton_step(gradient: Array, hessian: Array, kept: Array) -> tuple[Array, Array]:
    """`-hessian^-1 @ gradient` in a basis, and the Hessian's least pivot there."""
    inverse = inverse_root(hessian, epsilon(hessian))
    uphill, pivot = inverse.solve(gradient.ravel()), 1 / inverse.inflations.max()
    # A direction with vanishing curvature may have been hiding those that the basis dropped.
    own = jnp.diagonal(hessian).reshape(gradient.shape).sum(axis=1)
    least = safe_divide(own.min(where=kept, initial=jnp.inf), own.max())
    return -uphill.reshape(gradient.shape), jnp.where(kept.all(), pivot, jnp.minimum(pivot, least))


def _proximal_step(lasso: Lasso, at: Array, gradient: Array, hessian: Array, sizes: Sizes) -> Array:
    model = Quadratic(
        hessian,
        jnp.zeros(at.size, at.dtype),
        gradient.ravel(),
        penalty=lasso.map(lambda part: jnp.repeat(part, at.shape[1])),
        centre=at.ravel(),
        noise=epsilon(at) * sizes.gradient,
    )
    return minimise_quadratic(model, jnp.array(True)).reshape(at.shape)


def _separation(problem: LinearProblem, x: Array, escape: Array) -> tuple[Array, Array, Array]:
    if not can_separate(problem):
        return jnp.array(True), jnp.array(False), jnp.array(False)
    return ~separates(problem, x), *margin_moves(problem, escape)


class Reference(NamedTuple):
    """What every block is measured from, and the `mean` of all the rows less the `origin`."""

    origin: np.ndarray
    anchor: Anchor | None
    mean: np.ndarray

    def block(self, model: Linear, layout: Layout, table: np.ndarray, size: int) -> Dataset:
        """Padded with copies of no weight, so that all blocks have one shape."""
        count = len(table)
        dtype = layout.dtype
        if count < size:
            table = np.concatenate([table, np.tile(table[:1], (size - count, 1))])
            table[count:, -1] = 0
        X, y, offset, weight = layout.split(table)
        if model.task is not Task.REGRESSION:
            y = layout.positions(y)
        else:
            y = (y if self.anchor is None else y - np.asarray(self.anchor.level)).astype(dtype)
        weights = (weight / layout.total_weight).astype(dtype)
        rows = y, None, weights, None if offset is None else offset.astype(dtype), True
        columns = as_columns(X, dtype, origin=self.origin)
        return Dataset(columns, *jax.device_put(rows)).replace(n_classes=layout.n_classes)

    def mean_row(self, model: Linear, layout: Layout) -> Dataset:
        """One row, for the work that needs only the problem's form and the columns' means."""
        kind = layout.dtype if model.task is Task.REGRESSION else np.dtype(np.int32)
        rows = np.ones((1, *layout.y_shape), kind), None, np.ones(1, layout.dtype), None, True
        X = Columns(*jax.device_put((self.mean[None], self.origin)))
        return Dataset(X, *jax.device_put(rows)).replace(n_classes=layout.n_classes)
