"""The first pass for a smooth loss: the ordinary fit to a sample, and a basis from all the rows."""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.api.fitting import fit_admitted
from jaxsl.core.dataset import Dataset
from jaxsl.core.fit import Fit
from jaxsl.core.model import Solution, Task
from jaxsl.core.precision import full_precision, safe_divide
from jaxsl.core.status import Status
from jaxsl.inputs.training import Admitted, admit
from jaxsl.linalg.basis import Basis, column_scales, find_basis
from jaxsl.linalg.design import Design
from jaxsl.models.linear import Linear
from jaxsl.scale.stream.layout import Layout
from jaxsl.scale.stream.least_squares import gathered_rounding, without_rounding
from jaxsl.scale.stream.moments import Moments, equivalent_rows
from jaxsl.scale.stream.newton import NewtonPass
from jaxsl.scale.stream.sample import Sample
from jaxsl.scale.stream.stage import Answer, Stage
from jaxsl.scale.stream.survey import Reference, centred_problem

# A Hessian of this side takes 134 MB in float64, and 34 million operations for each row.
MAX_PARAMETERS = 4096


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
        if self.sample.is_whole:
            return Recheck(self.sample.rows(layout))
        l2 = np.full(layout.n_columns, model.l2, layout.dtype)
        admitted = _admit(model.replace(l2=l2, solver=None), layout, self.sample.rows(layout))
        pilot = fit_admitted(admitted, None, None)
        if int(pilot.info.status) == Status.SEPARATED:
            # The rows left out may not be, and a start far out on the way to infinity is no help.
            held = pilot.model.replace(l2=l2 + np.asarray(_prior(admitted.model, admitted.data)))
            pilot = fit_admitted(admitted._replace(model=held), None, None)
        reference, columns = self._reference(layout, pilot)
        basis, null, start = jax.device_get(_start(pilot, l2, admitted.data, columns))
        return NewtonPass.towards(start, null, reference, basis)

    def _reference(self, layout: Layout, pilot: Fit) -> tuple[Reference, np.ndarray]:
        """What the later passes measure from, and rows with the moments of all of X."""
        moments, origin = self.moments, np.asarray(pilot._origin)
        mean = (moments.anchor[0] - origin) + moments.shift[0]
        root = moments.roots[0] / np.sqrt(moments.total[0])
        rows = equivalent_rows(without_rounding(root, len(root), gathered_rounding(layout)))
        anchor = jax.device_get(pilot._state)
        centre = -origin if anchor is None else anchor.row.values
        # Centred before they are rounded, and with the mean among them in case there are no others.
        rows = np.vstack([rows, np.zeros_like(mean)]) + (mean - centre)
        return Reference(origin, anchor, mean.astype(layout.dtype)), rows.astype(layout.dtype)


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


def _admit(model: Linear, layout: Layout, table: np.ndarray) -> Admitted:
    X, y, offset, weight = layout.split(table)
    X = X.astype(np.float32) if np.dtype(layout.source) in (np.float16, np.float32) else X
    classes = None
    if layout.n_classes is not None:
        y, classes = layout.positions(y), np.arange(layout.n_classes)
    weight = None if (weight == 1).all() else weight
    return admit(model, X, y, weight, offset, classes, allow_one_class=True)


@jax.jit
@full_precision
def _prior(model: Linear, data: Dataset) -> Array:
    """A penalty worth about one of the sample's rows that have each column."""
    problem = model.problem(data)
    design, shares = problem.design, problem.shares[:, None]
    curvature = problem.evaluate(problem.informed_start(None))[1].curvature / problem.shape[1]
    first, second = (design.absolute_moment(jnp.sign(shares), power) for power in (1, 2))
    prior = curvature * design.absolute_moment(shares, 2) * safe_divide(second, first**2)
    return jnp.nan_to_num(prior[int(design.intercept) :, 0], posinf=0)


@jax.jit
@full_precision
def _start(pilot: Fit, l2: Array, sample: Dataset, columns: Array) -> tuple[Basis, Array, Array]:
    """The basis, and in it the best constant score and the pilot's answer."""
    model, anchor = pilot.model.replace(l2=l2), pilot._state
    assert isinstance(model, Linear)
    if anchor is not None and model.loss.depends_on_residual:
        sample = sample.replace(y=sample.y - anchor.level[None])
    problem = centred_problem(model, sample.replace(weight=sample.shares), anchor)
    params = pilot.params if anchor is None else pilot.params.replace(intercept=anchor.above_level)
    null, start = problem.informed_start(None), model.stack(params)
    design = problem.design.replace(values=columns, centre=None)
    shares = jnp.full(len(columns), 1 / len(columns), columns.dtype)
    basis = (find_basis if model.l1 is None else _scaling)(design, shares, problem.ridge)
    start = jnp.where(jnp.isfinite(start).all(), start, null)
    return basis, basis.inverse @ problem.rows.without_shifts(null), basis.inverse @ start


def _scaling(design: Design, shares: Array, ridge: Array) -> Basis:
    """A basis that keeps zeros zero, as an L1 penalty needs."""
    scale = column_scales(design, shares, ridge)
    scale = jnp.where(scale > 0, scale, 1)
    matrix = jnp.diag(scale)
    return Basis(matrix, jnp.diag(1 / scale), matrix, scale > 0, jnp.array(False))


def _require_room(model: Linear, layout: Layout) -> None:
    n_outputs = layout.n_classes if model.task is Task.MULTICLASS else layout.n_responses
    size = (layout.n_columns + model.fit_intercept) * (n_outputs or 1)
    if size > MAX_PARAMETERS:
        raise ValueError(
            f"fit_stream would gather a Hessian of side {size:,}, {8 * size**2 / 1e9:.1f} GB, and "
            f"its limit is a side of {MAX_PARAMETERS:,}. Use fewer columns or classes, LDA, or "
            "fit on rows that fit in memory."
        )
