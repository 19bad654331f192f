"""Newton's method with one pass for each step, on the stopping rules of the one in memory."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.model import Task
from jaxsl.core.status import Info, Status
from jaxsl.inputs.columns import as_columns
from jaxsl.linalg.basis import RANK_ROUNDINGS, Basis
from jaxsl.models.linear import Anchor, Linear
from jaxsl.scale.stream.layout import Layout
from jaxsl.scale.stream.stage import Answer, Stage, rows_that_fit
from jaxsl.scale.stream.survey import (
    FRACTIONS,
    Peaks,
    Probe,
    Report,
    Sums,
    assess,
    solution_at,
    survey,
)
from jaxsl.solvers.auto import Auto
from jaxsl.solvers.base import Iterative
from jaxsl.solvers.linear.damping import FIRST_DAMPING
from jaxsl.solvers.linear.newton import MAX_BASES
from jaxsl.solvers.linear.rows import LONG_STEP

_PATIENCE = 8


class Reference(NamedTuple):
    """What every block is measured from, and the `mean` of all the rows less the `origin`."""

    origin: np.ndarray
    anchor: Anchor | None
    mean: np.ndarray

    def block(self, model: Linear, layout: Layout, table: np.ndarray, size: int) -> Dataset:
        """Padded with copies of no weight, so that all blocks have one shape."""
        count, dtype = len(table), layout.dtype
        if count < size:
            table = np.concatenate([table, np.tile(table[:1], (size - count, 1))])
            table[count:, -1] = 0
        X, y, offset, weight = layout.split(table)
        if model.task is not Task.REGRESSION:
            y = layout.positions(y)
        else:
            y = (y if self.anchor is None else y - np.asarray(self.anchor.level)).astype(dtype)
        shares = (weight / layout.total_weight).astype(dtype)
        rows = y, None, shares, None if offset is None else offset.astype(dtype), True
        columns = as_columns(X, dtype, origin=self.origin)
        return Dataset(columns, *jax.device_put(rows)).replace(n_classes=layout.n_classes)

    def mean_row(self, model: Linear, layout: Layout) -> Dataset:
        """One row, for the work that needs only the problem's form and the columns' means."""
        kind = layout.dtype if model.task is Task.REGRESSION else np.dtype(np.int32)
        rows = np.ones((1, *layout.y_shape), kind), None, np.ones(1, layout.dtype), None, True
        X = Columns(*jax.device_put((self.mean[None], self.origin)))
        return Dataset(X, *jax.device_put(rows)).replace(n_classes=layout.n_classes)


class Ending(NamedTuple):
    """Where the steps stopped."""

    x: np.ndarray
    status: Status
    n_iter: int
    value: Any
    optimality: float


@dataclass
class NewtonPass(Stage):
    """Try the step in `probe`, and gather what the next one needs.

    Attributes:
        fraction: of Newton's step that `probe` holds, after any shortening.
        decrement, rounding: as reported at the probe's base.
        first_value: the objective at the best constant score.
        n_iter: the steps before this one. Step -1 goes from that constant to the pilot's answer.
        n_bases, is_rough: how often the basis has been renewed, and whether the step predates that.
        idle: how many steps in a row have gained nothing but rounding.
    """

    reference: Reference
    basis: Basis
    probe: Probe
    totals: tuple[Sums, Peaks] | None = None
    fraction: float = 1.0
    decrement: float = np.inf
    rounding: float = 0.0
    first_value: float = 0.0
    n_iter: int = -1
    idle: int = 0
    n_bases: int = 0
    is_rough: bool = False

    @classmethod
    def towards(cls, start: Any, null: Any, reference: Reference, basis: Basis) -> Self:
        base, end = np.asarray(basis.inverse) @ null, np.asarray(basis.inverse) @ start
        damping, one = (np.array(number, base.dtype) for number in (FIRST_DAMPING, 1))
        probe = Probe._make((base, end - base, damping, one, one, 0 * base))
        return cls(reference, basis, probe)

    def block_rows(self, model: Linear, layout: Layout) -> int:
        return rows_that_fit(max(layout.width, self.probe.base.shape[1] ** 2))

    def add(self, model: Linear, layout: Layout, table: np.ndarray) -> None:
        block = self.reference.block(model, layout, table, self.block_rows(model, layout))
        found = survey(_plain(model, layout), block, self.reference.anchor, self.basis, self.probe)
        sums, peaks = jax.device_get(found)
        if self.totals is None:
            self.totals = jax.tree.map(lambda part: part.astype(float), sums), peaks
        else:
            sums = jax.tree.map(np.add, self.totals[0], sums)
            self.totals = sums, jax.tree.map(np.maximum, self.totals[1], peaks)

    def conclude(self, model: Linear, layout: Layout) -> Stage | Answer:
        solver = model.solver if isinstance(model.solver, Iterative) else Auto()
        end = self.advance(model, layout, solver)
        if isinstance(end, Stage):
            return end
        counts = np.array([end.status, end.n_iter], np.int32)
        figures = np.array([end.value, end.optimality], layout.dtype)
        info, origin = jax.device_put((Info(*counts, *figures), self.reference.origin))
        return Answer(solution_at(*self._problem(model, layout), end.x, info), origin)

    def advance(self, model: Linear, layout: Layout, limits: Iterative) -> Self | Ending:
        """Judge the step by the totals."""
        assert self.totals is not None
        sums, peaks = self.totals
        sums = jax.tree.map(lambda part: part.astype(layout.dtype), sums)
        report = jax.device_get(assess(*self._problem(model, layout), self.probe, (sums, peaks)))
        tol = float(np.asarray(limits.tolerance(np.finfo(layout.dtype).eps ** 0.5)))
        if self.n_iter < 0:
            return self._after_pilot(report, peaks, limits.max_iter, tol)
        change = float(peaks.change) / self.fraction
        is_short = change <= tol and np.isfinite(report.values[0])
        if is_short and not self.is_rough:
            return self._at_end(report, Status.CONVERGED, change)
        if report.improves[0] or (self.is_rough and (is_short or self._is_settled(change))):
            return self._onward(report, peaks, change, limits.max_iter, tol)
        return self._back(report, change)

    def _after_pilot(
        self, report: Report, peaks: Peaks, max_iter: int, tol: float
    ) -> Self | Ending:
        """A row that the sample missed can make the pilot's answer worse than a constant."""
        values = np.asarray(report.values)
        usable = np.isfinite(values) & ~(values > values[-1] + 1e-3 * abs(values[-1]))
        if not usable.any():
            return self._at_end(report, Status.NONFINITE, np.inf)
        if not usable[0]:
            return self._shortened(FRACTIONS[usable.argmax()])
        started = replace(self, first_value=float(np.abs(values[usable][-1])), fraction=1.0)
        return started._onward(report, peaks, np.inf, max_iter, tol)

    def _back(self, report: Report, change: float) -> Self | Ending:
        """The step was no improvement: try a shorter one, unless only rounding is left."""
        is_settled = self._is_settled(change)
        shortest = change * self.fraction * FRACTIONS[-2]
        if not is_settled and report.improves[:-1].any():
            return self._shortened(FRACTIONS[report.improves.argmax()])
        if not is_settled and np.finfo(report.values.dtype).eps < shortest < np.inf:
            return self._shortened(FRACTIONS[-2] / 16)
        status = Status.CONVERGED if is_settled else Status.STALLED
        return self._ending(self.probe.base, status, self.n_iter, report.values[-1], change)

    def _onward(
        self, report: Report, peaks: Peaks, change: float, max_iter: int, tol: float
    ) -> Self | Ending:
        """Stand at the end of the step, which moved the scores by `change`."""
        decrement, rounding = float(report.decrement), float(report.rounding)
        outgrown = not report.resolved and self.n_bases < MAX_BASES
        is_idle = 0.8 * self.decrement <= decrement <= rounding and not (outgrown or self.is_rough)
        idle = self.idle + 1 if is_idle else 0
        # The coefficients that stay finite should reach their limits first.
        has_settled = decrement <= np.finfo(report.values.dtype).eps ** 0.5 * self.first_value
        recedes = peaks.rises and not peaks.falls and change > LONG_STEP
        for holds, status in (
            (not peaks.overlaps or (recedes and has_settled), Status.SEPARATED),
            (not np.isfinite(decrement), Status.NONFINITE),
            (idle and change <= LONG_STEP, Status.CONVERGED),
            (idle >= _PATIENCE, Status.STALLED),
            (self.n_iter + 1 >= max_iter, Status.MAX_ITER),
        ):
            if holds:
                return self._at_end(report, status, change)
        probe, n_iter = report.following, self.n_iter + 1
        if report.bound <= tol and not outgrown:
            # The last step is too short to be worth another pass.
            at, value = np.add(probe.base, probe.step), report.values[0] - decrement / 2
            return self._ending(at, Status.CONVERGED, n_iter + 1, value, float(report.bound))
        probe = probe if self.fraction == 1 else probe._replace(damping=self.probe.damping)
        moved = replace(self, probe=probe, totals=None, fraction=1.0, n_iter=n_iter, idle=idle)
        moved = replace(moved, decrement=decrement, rounding=rounding, is_rough=False)
        return moved._rebased(np.asarray(report.hessian)) if outgrown else moved

    def _is_settled(self, change: float) -> bool:
        return self.decrement <= self.rounding and change <= LONG_STEP

    def _rebased(self, hessian: np.ndarray) -> Self:
        """In a basis that whitens `hessian`, as far as its rounding allows."""
        (size, n_outputs), dtype = self.probe.base.shape, self.probe.base.dtype
        kept = np.ix_(self.basis.kept, self.basis.kept)
        gram = np.einsum("ikjk->ij", hessian.reshape(2 * (size, n_outputs)))[kept]
        values, vectors = np.linalg.eigh(gram.astype(float))
        lengths = np.sqrt(np.maximum(values / values[-1], RANK_ROUNDINGS * np.finfo(dtype).eps))
        forth, back = np.eye(size), np.eye(size)
        forth[kept], back[kept] = vectors / lengths, (vectors * lengths).T
        matrix = (np.asarray(self.basis.matrix) @ forth).astype(dtype)
        coordinates = self.basis.inverse, self.probe.base, self.probe.step
        inverse, base, step = ((back @ np.asarray(part)).astype(dtype) for part in coordinates)
        basis = self.basis.replace(matrix=matrix, inverse=inverse, rotated=np.array(True))
        probe = self.probe._replace(base=base, step=step)
        return replace(self, basis=basis, probe=probe, n_bases=self.n_bases + 1, is_rough=True)

    def _shortened(self, by: float) -> Self:
        raised = (4 * self.probe.damping / max(by, FIRST_DAMPING)).clip(FIRST_DAMPING, 1)
        dtype = self.probe.step.dtype
        step, damping = (by * self.probe.step).astype(dtype), raised.astype(dtype)
        probe = self.probe._replace(step=step, damping=damping)
        return replace(self, probe=probe, totals=None, fraction=float(by * self.fraction))

    def _at_end(self, report: Report, status: Status, optimality: float) -> Ending:
        at = report.following.base
        return self._ending(at, status, self.n_iter + 1, report.values[0], optimality)

    def _ending(self, coordinates: Any, *outcome: Any) -> Ending:
        return Ending(np.asarray(self.basis.matrix) @ coordinates, *outcome)

    def _problem(self, model: Linear, layout: Layout) -> tuple[Any, ...]:
        row = self.reference.mean_row(model, layout)
        return _plain(model, layout), row, self.reference.anchor, self.basis


def _plain(model: Linear, layout: Layout) -> Linear:
    """In one form whatever its limits and its kind of `l2`, so that it is compiled once."""
    return model.replace(solver=None, l2=np.full(layout.n_columns, model.l2, layout.dtype))
