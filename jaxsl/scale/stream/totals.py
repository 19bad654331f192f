"""What one pass over a stream totals for a linear model, and the Newton step that follows.

The evaluation and the step are those of the fit in memory. Checkpoints hold the names of these
classes and fields.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.model import Solution, Task
from jaxsl.core.status import Info
from jaxsl.inputs.columns import as_columns
from jaxsl.linalg.basis import Basis
from jaxsl.linalg.cholesky import is_faint
from jaxsl.linalg.design import Design
from jaxsl.models.linear import Anchor, Linear
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.precision import epsilon, inner, safe_divide
from jaxsl.scale.stream.batches import Layout
from jaxsl.solvers.glm.certificates import (
    can_separate,
    free_part,
    margin_moves,
    separates,
    slope_misses,
)
from jaxsl.solvers.glm.coordinate_descent import Quadratic, minimise_quadratic
from jaxsl.solvers.glm.dense import newton_step, with_ridge
from jaxsl.solvers.glm.lasso import LassoProblem, l1_norm, l1_rise
from jaxsl.solvers.glm.newton import negligible_change
from jaxsl.solvers.glm.problem import Centring, LinearProblem, with_offset
from jaxsl.solvers.glm.rows import Sizes, Terms, relative_change, weighted
from jaxsl.solvers.line_search import Line, Trial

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
    problem = centred_problem(model, block, anchor)
    design = basis.express(problem.design)
    end = probe.base + probe.step

    def hessian(block: Design, terms: Terms) -> Array:
        if model.l1 is None:
            return problem.block_hessian(block, terms.damped(probe.damping))
        return block.block_gram(terms.convex().damped(probe.damping).curvature)

    point, sizes, curvature, _ = problem.in_coordinates(design).evaluate(end, hessian)
    start, change = jnp.split(design.matvec(jnp.hstack([probe.base, probe.step])), 2, axis=1)
    start = with_offset(start, problem.offset)

    def along(fraction: Array) -> tuple[Array, Array]:
        terms = problem.rows.terms(start + fraction * change, problem.y, problem.weights)
        return terms.value.sum(), inner(terms.slope, weighted(jnp.sign(problem.weights), change))

    values, slopes = lax.map(along, FRACTIONS.astype(end.dtype))
    miss = jnp.zeros((), end.dtype)
    if not model.loss.is_likelihood:
        miss = slope_misses(problem, start, change, problem.y)[0].max()
    either = _lasso(model, problem).with_either_penalty()
    # The rows that pad a block are copies of its first, and so change no maximum.
    peaks = Peaks(
        relative_change(change, start, probe.unit).max(),
        jnp.linalg.norm(design.dense(), axis=1).max(),
        problem.design.largest_entries(problem.weights),
        *_separation(either, basis.matrix @ end, probe.escape),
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
) -> Report:
    """Add the penalties to a pass's totals, judge its step, and find Newton's next."""
    sums, peaks = totals
    problem = centred_problem(model, row, anchor)
    sizes = sums.sizes
    end = probe.base + probe.step
    root = jnp.sqrt(problem.ridge)[:, None] * basis.matrix
    lasso = _lasso(model, problem)
    l1 = lasso.l1 * jnp.abs(jnp.diagonal(basis.matrix))
    trials = _penalised(sums, probe, root, l1)
    magnitude = sizes.magnitude + jnp.sum((root @ end) ** 2) / 2 + l1_norm(l1, end)
    start = Trial(trials.step[-1], trials.value[-1], trials.slope[-1])
    line = Line(lambda _: start, start, probe.magnitude)

    gradient, hessian = with_ridge(root, end, sums.gradient, sums.hessian)
    if model.l1 is None:
        step, pivot = newton_step(problem.rows, gradient, hessian, basis.kept)
        resolved = ~is_faint(pivot)
    else:
        step = _proximal_step(LassoProblem(problem, l1), end, gradient, hessian, sizes)
        resolved = jnp.array(True)
    unit = sizes.score_unit
    either = lasso.with_either_penalty()
    escape = free_part(either, basis.matrix @ step, peaks.entries, negligible_change(unit))
    return Report(
        trials.value,
        line.improves(trials),
        Probe(end, step, probe.damping, unit, magnitude, escape),
        decrement=-inner(gradient, step) - l1_rise(l1, end, step),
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
    x = model.lasso(problem).levelled(x)
    return model.solution(problem, mean, x, info)


def _penalised(sums: Sums, probe: Probe, root: Array, l1: Array) -> Trial:
    """The objective at each of `FRACTIONS`, with the L1 penalty's chord, which lies above it."""
    fractions = FRACTIONS.astype(root.dtype)
    base = probe.base
    change = root @ probe.step
    rise = l1_rise(l1, base, probe.step)
    moved = (root @ base)[None] + fractions[:, None, None] * change[None]
    values = sums.values + jnp.sum(moved**2, axis=(1, 2)) / 2 + l1_norm(l1, base) + fractions * rise
    slopes = sums.slopes + jnp.sum(moved * change[None], axis=(1, 2)) + rise
    return Trial(jnp.asarray(fractions), values, slopes)


def _proximal_step(
    problem: LassoProblem, at: Array, gradient: Array, hessian: Array, sizes: Sizes
) -> Array:
    model = Quadratic(
        hessian,
        gradient.ravel(),
        l1=jnp.repeat(problem.l1, at.shape[1]),
        centre=at.ravel(),
        capacity=jnp.int32(3 * at.size),  # Enough for every coefficient to join at once.
        noise=epsilon(at) * sizes.slope,
    )
    return problem.without_shift(at, minimise_quadratic(model, jnp.array(True)).reshape(at.shape))


def _separation(problem: LinearProblem, x: Array, escape: Array) -> tuple[Array, Array, Array]:
    if not can_separate(problem):
        return jnp.array(True), jnp.array(False), jnp.array(False)
    return ~separates(problem, x), *margin_moves(problem, escape)


def _lasso(model: Linear, problem: LinearProblem) -> LassoProblem:
    """With a penalty of zero if the model has none."""
    return (model.replace(l1=0.0) if model.l1 is None else model).lasso(problem)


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
