"""The first pass for a smooth loss: a start from a sample, and a basis from all the rows.

The sample has a bounded size, and stands for a stream of unknown length in any order. A row's
chance of being kept is in proportion to its share of the weight, of its class or response, and of
the columns' sizes. So a rare class, a rare indicator and a far-off row are all seen. Those shares
only fall as rows arrive, and a row that has been dropped is never wanted again.

It is fitted by the passes that will read the stream, so that nothing more is compiled.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.api.fitting import fit_prepared
from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.model import Solution, Task
from jaxsl.core.status import Status
from jaxsl.inputs.training import Prepared, prepare_inputs
from jaxsl.linalg.basis import Basis, column_scales, find_basis
from jaxsl.linalg.design import Design
from jaxsl.linalg.leverage import FAR, second_largest, usual_sizes
from jaxsl.linalg.running_moments import Moments, equivalent_rows, typical_values, without_rounding
from jaxsl.models.linear import Anchor, Linear
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.limits import check_matrix_memory
from jaxsl.runtime.precision import safe_divide
from jaxsl.scale.stream.batches import Answer, Layout, Stage, blocks_of, rows_that_fit
from jaxsl.scale.stream.newton import Ending, NewtonPass
from jaxsl.scale.stream.totals import Reference
from jaxsl.solvers.auto import Auto
from jaxsl.solvers.dispatch import feasible_start

_ROWS_PER_COLUMN = 256
_LEAST_ROWS_PER_COLUMN = 8
_LEAST_ROWS = 2**15
_MOST_ELEMENTS = 2**24
# The expected size as a fraction of the capacity, which lets it grow between thinnings.
_FILL = 0.8
# 2**64 over the golden ratio. Its multiples spread evenly, and echo no period in the rows.
_GOLDEN_STEP = np.uint64(0x9E3779B97F4A7C15)

# The pilot need be no nearer its own minimum than that is to the stream's.
_PILOT_SOLVER = Auto(max_iter=100, tol=0.01)


@dataclass
class Sample:
    """The first `count` rows of `table`, each kept while its draw is below its chance.

    Attributes:
        sizes: each column's weighted absolute distances from `centre`, summed over the stream.
        class_weights: likewise, the weight of each class. A regression has one class.
    """

    table: np.ndarray
    draws: np.ndarray
    centre: np.ndarray
    sizes: np.ndarray
    class_weights: np.ndarray
    count: int = 0
    n_seen: int = 0

    @classmethod
    def empty(cls, layout: Layout) -> Self:
        wanted = max(_LEAST_ROWS, _ROWS_PER_COLUMN * layout.n_columns)
        allowed = max(_MOST_ELEMENTS // layout.width, _LEAST_ROWS_PER_COLUMN * layout.n_columns)
        capacity = min(wanted, allowed)
        zeros = np.zeros(layout.width - 1)
        table = np.zeros((capacity, layout.width))
        draws = np.zeros(capacity)
        return cls(table, draws, centre=zeros, sizes=zeros, class_weights=np.zeros(1))

    @property
    def is_whole(self) -> bool:
        return self.n_seen <= len(self.table)

    def add(self, layout: Layout, table: np.ndarray) -> None:
        if not self.n_seen:
            self.centre = typical_values(table[:, :-1])
        places = np.arange(self.n_seen, self.n_seen + len(table), dtype=np.uint64)
        draws = (places * _GOLDEN_STEP) / 2.0**64
        distances = self._distances(table)
        self.n_seen += len(table)
        self.sizes = self.sizes + np.einsum("n,nj->j", table[:, -1], distances)
        weights = np.bincount(_classes(layout, table), table[:, -1], len(self.class_weights))
        self.class_weights = weights + np.pad(
            self.class_weights, (0, len(weights) - len(self.class_weights))
        )
        kept = np.flatnonzero(draws < self._chances(layout, table, distances))
        if self.count + len(kept) > len(self.table):
            self._thin(layout)
        self._append(table[kept], draws[kept])

    def finish(self, layout: Layout) -> np.ndarray:
        """The rows, weighted in place to stand for all. The rest of `table` has no weight."""
        if not self.is_whole:
            chances = self._thin(layout)
            weight = self.table[: self.count, -1] / chances
            self.table[:, -1] = np.pad(weight / weight.max(), (0, len(self.table) - self.count))
        return self.table[: self.count]

    def _distances(self, table: np.ndarray) -> np.ndarray:
        distances = table[:, :-1] - self.centre
        return np.abs(distances, out=distances)

    def _chances(self, layout: Layout, table: np.ndarray, distances: np.ndarray) -> np.ndarray:
        if self.is_whole:
            return np.ones(len(table))
        # Half for the columns, a quarter for the classes, and a quarter for y and any offset.
        parts = np.where(np.arange(len(self.sizes)) < layout.n_columns, 0.5, 0.25)
        parts[: layout.n_columns] /= max(1, layout.n_columns)
        if layout.classes is not None:
            parts[layout.n_columns] = 0
        for_classes = 0.25 if layout.classes is None else 0.5
        per_size = np.divide(parts, self.sizes, out=np.zeros_like(parts), where=self.sizes > 0)
        own_class = self.class_weights[_classes(layout, table)] * len(self.class_weights)
        shares = table[:, -1] * (
            np.einsum("nj,j->n", distances, per_size) + for_classes / own_class
        )
        return np.fmin(1, _FILL * len(self.table) * shares / (parts.sum() + for_classes))

    def _thin(self, layout: Layout) -> np.ndarray:
        """Drop the rows whose chance has fallen below their draw; give the others' chances."""
        size = rows_that_fit(layout.width)
        survivors = []
        held = [blocks_of(part[: self.count], size) for part in (self.table, self.draws)]
        self.count = 0
        for rows, draws in zip(*held, strict=True):
            chances = self._chances(layout, rows, self._distances(rows))
            kept = draws < chances
            self._append(rows[kept], draws[kept])
            survivors.append(chances[kept])
        return np.concatenate(survivors)

    def _append(self, rows: np.ndarray, draws: np.ndarray) -> None:
        # The capacity is twenty standard deviations above the expected size, but it is a bound.
        count = min(len(rows), len(self.table) - self.count)
        places = slice(self.count, self.count + count)
        self.table[places] = rows[:count]
        self.draws[places] = draws[:count]
        self.count += count


def _classes(layout: Layout, table: np.ndarray) -> np.ndarray:
    if layout.classes is None:
        return np.zeros(len(table), int)
    return layout.split(table).y.astype(int)


class _Start(NamedTuple):
    """What the sample shows before any step.

    Attributes:
        null, null_value: the coefficients of the best constant score, and its objective.
        prior: a penalty worth about one of the rows that have each column.
        nearness: for each row, what its weight is multiplied by so that it hides no direction.
    """

    origin: Any
    anchor: Anchor | None
    null: Array
    null_value: Array
    ridge: Array
    prior: Array
    nearness: Array


@dataclass
class PilotPass(Stage):
    moments: Moments
    sample: Sample

    @classmethod
    def begin(cls, model: Linear, layout: Layout) -> Self:
        _check_memory(model, layout)
        return cls(Moments.empty(layout.n_columns), Sample.empty(layout))

    def check_memory(self, model: Linear, layout: Layout) -> None:
        _check_memory(model, layout)

    def add(self, model: Linear, layout: Layout, table: np.ndarray) -> None:
        self.moments.add(table[:, : layout.n_columns], table[:, -1])
        self.sample.add(layout, table)

    def conclude(self, model: Linear, layout: Layout) -> Stage:
        table = self.sample.finish(layout)
        if self.sample.is_whole:
            return Recheck(table)
        # The sample at its full capacity, so that streams of any length compile alike.
        start = jax.device_get(_start(model, _prepare(model, layout, self.sample.table).data))
        mean = (self.moments.anchor[0] - start.origin) + self.moments.shift[0]
        reference = Reference(start.origin, start.anchor, mean.astype(layout.dtype))
        nearness = np.asarray(start.nearness[: len(table)], float)
        # The sample has a basis of its own, as it may lack the rows that tell two columns apart.
        own_basis = _basis(model, _moments_of(table, layout, nearness), reference, start.ridge)
        x = _pilot_fit(model, layout, table, reference, start, own_basis)
        basis = _basis(model, self.moments, reference, start.ridge)
        has_high_leverage = bool(nearness.min() < 1)
        if has_high_leverage and np.sum(own_basis.kept) > np.sum(basis.kept):
            basis = own_basis
        return NewtonPass.towards(x, start.null, reference, basis, has_high_leverage)


@dataclass
class Recheck(Stage):
    """Every row was kept, so `fit` itself will do.

    They are read again all the same, so that a source that cannot be shows up in a small trial.
    """

    table: np.ndarray

    def add(self, model: Linear, layout: Layout, table: np.ndarray) -> None:
        pass

    def conclude(self, model: Linear, layout: Layout) -> Answer:
        result = fit_prepared(_prepare(model, layout, self.table), None, None)
        return Answer(Solution(result.params, result.info, result._state), result._origin)


def _moments_of(table: np.ndarray, layout: Layout, nearness: np.ndarray) -> Moments:
    moments = Moments.empty(layout.n_columns)
    size = rows_that_fit(layout.width)
    for block, factor in zip(blocks_of(table, size), blocks_of(nearness, size), strict=True):
        moments.add(block[:, : layout.n_columns], block[:, -1] * factor)
    return moments


def _pilot_fit(
    model: Linear,
    layout: Layout,
    table: np.ndarray,
    reference: Reference,
    start: _Start,
    basis: Basis,
) -> np.ndarray:
    layout = replace(layout, total_weight=table[:, -1].sum())

    def minimise(model: Linear) -> Ending:
        stage: NewtonPass | Ending = NewtonPass.towards(start.null, start.null, reference, basis)
        while isinstance(stage, NewtonPass):
            for block in blocks_of(table, stage.block_rows(model, layout)):
                stage.add(model, layout, block)
            stage = stage.advance(model, layout, _PILOT_SOLVER)
        return stage

    ending = minimise(model)
    if ending.status == Status.SEPARATED and ending.value > 0.01 * start.null_value:
        # In part only, as by an indicator. The rows left out may well pull its coefficient back.
        ending = minimise(model.replace(l2=model.l2 + start.prior))
    return ending.x


def _prepare(model: Linear, layout: Layout, table: np.ndarray) -> Prepared:
    X, y, offset, weight = layout.split(table)
    X = X.astype(layout.source, copy=False)
    classes = None
    if layout.n_classes is not None:
        y = layout.positions(y)
        classes = np.arange(layout.n_classes)
    given = None if (weight == 1).all() else weight
    return prepare_inputs(model, X, y, given, offset, classes, allow_one_class=True)


@compiled
def _start(model: Linear, sample: Dataset) -> _Start:
    problem = model.problem(sample)
    anchor = None
    design = problem.design
    null = problem.rows.without_shifts(problem.informed_start(feasible_start(problem, None)))
    if problem.centring is not None and design.centre is not None:
        level = problem.centring.response.reshape(problem.rows.score_shape)
        anchor = Anchor(Columns(design.centre, sample.X.origin), level, jnp.zeros_like(level))
    point, sizes, _, _ = problem.evaluate(null)
    prior = sizes.curvature / problem.shape[1] * _one_row_of_variance(design, problem.weights)
    nearness = (
        1 / jnp.maximum(second_largest(design, usual_sizes(design, problem.weights)) / FAR, 1) ** 2
    )
    return _Start(
        sample.X.origin, anchor, null, point.value, problem.penalty.quadratic(), prior, nearness
    )


def _one_row_of_variance(design: Design, weights: Array) -> Array:
    """Each feature's mean square, over the number of rows that in effect have it."""

    def moments(block: Design, weights: Array, _: Any) -> list[Array]:
        live = jnp.sign(weights)
        powers = (weights, 2), (live, 1), (live, 2)
        return [block.absolute_moment(weight[:, None], power) for weight, power in powers]

    variance, first, second = design.total(moments, weights)
    one_row = variance * safe_divide(second, first**2)
    return jnp.nan_to_num(one_row[int(design.intercept) :, 0], posinf=0)


def _basis(model: Linear, moments: Moments, reference: Reference, ridge: Array) -> Basis:
    """The basis that the rows themselves would give, from a few with the same moments."""
    origin, anchor, _ = reference
    centre = -origin if anchor is None else anchor.row.values
    mean = (moments.anchor[0] - origin) - centre + moments.shift[0]
    root = without_rounding(moments.root, len(mean), moments.rounding)
    # The mean is among them in case there are no columns, and so no others.
    rows = np.vstack([equivalent_rows(root) + mean, mean]).astype(origin.dtype)
    find = _whitening if model.l1 is None else _scaling
    weights = np.full(len(rows), 1 / len(rows), rows.dtype)
    return jax.device_get(find(Design(rows, intercept=model.fit_intercept), weights, ridge))  # type: ignore[arg-type]


_whitening = compiled(find_basis)


@compiled
def _scaling(design: Design, weights: Array, ridge: Array) -> Basis:
    """A basis that keeps zeros zero, as an L1 penalty needs."""
    scale = column_scales(design, weights, ridge)
    scale = jnp.where(scale > 0, scale, 1)
    matrix = jnp.diag(scale)
    return Basis(matrix, jnp.diag(1 / scale), matrix, scale > 0)


def _check_memory(model: Linear, layout: Layout) -> None:
    n_outputs = layout.n_classes if model.task is Task.MULTICLASS else layout.n_responses
    size = (layout.n_columns + model.fit_intercept) * (n_outputs or 1)
    work = "fit_stream would factorise a {} Hessian"
    check_matrix_memory(work, size, float, "use fewer columns or classes, LDA, or fit on a sample")
