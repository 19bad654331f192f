"""The first pass for a smooth loss: a start from a sample, and a basis from all the rows.

The sample is fitted by the passes that will read the stream, so that nothing more is compiled: the
solver in memory takes half a gigabyte to compile for a sample of this size.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.api.fitting import fit_admitted
from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.model import Solution, Task
from jaxsl.core.status import Status
from jaxsl.inputs.training import Admitted, admit
from jaxsl.linalg.basis import Basis, column_scales, find_basis
from jaxsl.linalg.design import Design
from jaxsl.models.linear import Anchor, Linear
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.limits import require_matrix_room
from jaxsl.runtime.precision import safe_divide
from jaxsl.scale.stream.layout import Layout
from jaxsl.scale.stream.moments import Moments, equivalent_rows, without_rounding
from jaxsl.scale.stream.newton import Ending, NewtonPass, Reference
from jaxsl.scale.stream.sample import Sample
from jaxsl.scale.stream.stage import Answer, Stage, blocks_of, rows_that_fit
from jaxsl.solvers.auto import Auto
from jaxsl.solvers.linear.feasible import feasible_start

_PILOT_SOLVER = Auto(max_iter=100, tol=0.01)


class _Start(NamedTuple):
    """What the sample shows before any step.

    Attributes:
        null, null_value: the coefficients of the best constant score, and its objective.
        prior: a penalty worth about one of the rows that have each column.
    """

    origin: Any
    anchor: Anchor | None
    null: Array
    null_value: Array
    ridge: Array
    prior: Array


@dataclass
class PilotPass(Stage):
    moments: Moments
    sample: Sample

    @classmethod
    def begin(cls, model: Linear, layout: Layout) -> Self:
        _require_room(model, layout)
        return cls(Moments.empty(layout.n_columns), Sample.empty(layout))

    def require_room(self, model: Linear, layout: Layout) -> None:
        _require_room(model, layout)

    def add(self, model: Linear, layout: Layout, table: np.ndarray) -> None:
        self.moments.add(table[:, : layout.n_columns], table[:, -1])
        self.sample.add(layout, table)

    def conclude(self, model: Linear, layout: Layout) -> Stage:
        table = self.sample.finish(layout)
        if self.sample.is_whole:
            return Recheck(table)
        # The sample at its full capacity, so that streams of any length compile alike.
        start = jax.device_get(_start(model, _admit(model, layout, self.sample.table).data))
        mean = (self.moments.anchor[0] - start.origin) + self.moments.shift[0]
        reference = Reference(start.origin, start.anchor, mean.astype(layout.dtype))
        x = _pilot_fit(model, layout, table, reference, start)
        basis = _basis(model, self.moments, reference, start.ridge)
        return NewtonPass.towards(x, start.null, reference, basis)


@dataclass
class Recheck(Stage):
    """Every row was kept, so `fit` itself will do.

    They are read again all the same, so that a source that cannot be shows up in a small trial.
    """

    table: np.ndarray

    def add(self, model: Linear, layout: Layout, table: np.ndarray) -> None:
        pass

    def conclude(self, model: Linear, layout: Layout) -> Answer:
        result = fit_admitted(_admit(model, layout, self.table), None, None)
        return Answer(Solution(result.params, result.info, result._state), result._origin)


def _pilot_fit(
    model: Linear, layout: Layout, table: np.ndarray, reference: Reference, start: _Start
) -> np.ndarray:
    # The sample has a basis of its own, as it may lack the few rows that tell two columns apart.
    moments = Moments.empty(layout.n_columns)
    for block in blocks_of(table, rows_that_fit(layout.width)):
        moments.add(block[:, : layout.n_columns], block[:, -1])
    layout = replace(layout, total_weight=moments.total[0])
    basis = _basis(model, moments, reference, start.ridge)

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


def _admit(model: Linear, layout: Layout, table: np.ndarray) -> Admitted:
    X, y, offset, weight = layout.split(table)
    X = X.astype(layout.source, copy=False)
    classes = None
    if layout.n_classes is not None:
        y, classes = layout.positions(y), np.arange(layout.n_classes)
    given = None if (weight == 1).all() else weight
    return admit(model, X, y, given, offset, classes, allow_one_class=True)


@compiled
def _start(model: Linear, sample: Dataset) -> _Start:
    problem, anchor = model.problem(sample), None
    design = problem.design
    null = problem.rows.without_shifts(problem.informed_start(feasible_start(problem, None)))
    if problem.centring is not None and design.centre is not None:
        level = problem.centring.response.reshape(problem.rows.score_shape)
        anchor = Anchor(Columns(design.centre, sample.X.origin), level, jnp.zeros_like(level))
    point, sizes = problem.evaluate(null)
    prior = sizes.curvature / problem.shape[1] * _one_row_of_variance(design, problem.shares)
    return _Start(sample.X.origin, anchor, null, point.value, problem.ridge, prior)


def _one_row_of_variance(design: Design, shares: Array) -> Array:
    """Each feature's mean square, over the number of rows that in effect have it."""

    def moments(block: Design, shares: Array, _: Any) -> list[Array]:
        live = jnp.sign(shares)
        powers = (shares, 2), (live, 1), (live, 2)
        return [block.absolute_moment(weight[:, None], power) for weight, power in powers]

    variance, first, second = design.total(moments, shares)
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
    shares = np.full(len(rows), 1 / len(rows), rows.dtype)
    return jax.device_get(find(Design(rows, intercept=model.fit_intercept), shares, ridge))  # type: ignore[arg-type]


_whitening = compiled(find_basis)


@compiled
def _scaling(design: Design, shares: Array, ridge: Array) -> Basis:
    """A basis that keeps zeros zero, as an L1 penalty needs."""
    scale = column_scales(design, shares, ridge)
    scale = jnp.where(scale > 0, scale, 1)
    matrix = jnp.diag(scale)
    return Basis(matrix, jnp.diag(1 / scale), matrix, scale > 0, jnp.array(False))


def _require_room(model: Linear, layout: Layout) -> None:
    n_outputs = layout.n_classes if model.task is Task.MULTICLASS else layout.n_responses
    size = (layout.n_columns + model.fit_intercept) * (n_outputs or 1)
    work = "fit_stream would factorise a {} Hessian"
    require_matrix_room(work, size, float, "use fewer columns or classes, LDA, or fit on a sample")
