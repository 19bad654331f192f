"""Newton's method with one pass for each step, on the stopping rules of the one in memory."""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.model import Task
from jaxsl.core.status import Info, Status
from jaxsl.inputs.columns import as_columns
from jaxsl.linalg.basis import Basis
from jaxsl.models.linear import Linear
from jaxsl.scale.stream.layout import Layout
from jaxsl.scale.stream.stage import Answer, Stage, rows_that_fit
from jaxsl.scale.stream.survey import (
    FRACTIONS,
    LONG_STEP,
    Peaks,
    Probe,
    Reference,
    Report,
    Sums,
    assess,
    solution_at,
    survey,
)
from jaxsl.solvers.auto import Auto
from jaxsl.solvers.base import Iterative

_FIRST_DAMPING = 1e-4
_PATIENCE = 8


@dataclass
class NewtonPass(Stage):
    """Try the step in `probe`, and gather what the next one needs.

    Attributes:
        fraction: of Newton's step that `probe` holds, after any shortening.
        decrement, rounding: as reported at the probe's base. The first step is not Newton's, but
            goes from a constant score to the pilot's answer, and its decrement is infinite.
        first_value: the objective at that constant score.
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
    n_iter: int = 0
    idle: int = 0

    @classmethod
    def towards(
        cls, start: np.ndarray, null: np.ndarray, reference: Reference, basis: Basis
    ) -> Self:
        damping, one = (np.array(number, start.dtype) for number in (_FIRST_DAMPING, 1))
        return cls(reference, basis, Probe(null, start - null, damping, one, one, 0 * start))

    def block_rows(self, model: Linear, layout: Layout) -> int:
        return rows_that_fit(max(layout.width, self.probe.base.shape[1] ** 2))

    def add(self, model: Linear, layout: Layout, table: np.ndarray) -> None:
        block = self._block(model, layout, table)
        sums, peaks = jax.device_get(
            survey(model, block, self.reference.anchor, self.basis, self.probe)
        )
        if self.totals is None:
            self.totals = jax.tree.map(lambda part: part.astype(float), sums), peaks
        else:
            sums = jax.tree.map(np.add, self.totals[0], sums)
            self.totals = sums, jax.tree.map(np.maximum, self.totals[1], peaks)

    def conclude(self, model: Linear, layout: Layout) -> Stage | Answer:
        assert self.totals is not None
        sums, peaks = self.totals
        sums = jax.tree.map(lambda part: part.astype(layout.dtype), sums)
        fixed = model, self._mean_row(model, layout), self.reference.anchor, self.basis
        report = jax.device_get(assess(*fixed, self.probe, (sums, peaks)))
        solver = model.solver if isinstance(model.solver, Iterative) else Auto()
        outcome = self._judge(report, peaks, solver)
        if isinstance(outcome, Stage):
            return outcome
        return Answer(solution_at(*fixed, *outcome), jax.device_put(self.reference.origin))

    def _judge(self, report: Report, peaks: Peaks, solver: Iterative) -> Any:
        """The next stage, or the last coordinates and their `Info`."""
        eps = float(np.finfo(report.values.dtype).eps)
        tol = float(np.asarray(solver.tolerance(eps**0.5)))
        if self.decrement == np.inf:
            return self._after_pilot(report, peaks, solver.max_iter, tol)
        change = float(peaks.change) / self.fraction
        if change <= tol and np.isfinite(report.values[0]):
            return self._end(report, Status.CONVERGED, change, self.n_iter + 1)
        if report.improves[0]:
            return self._onward(report, peaks, change, solver.max_iter, tol)
        if self.decrement <= self.rounding and change <= LONG_STEP:
            return self._end(report, Status.CONVERGED, change, self.n_iter, which=-1)
        if report.improves[:-1].any():
            return self._shortened(FRACTIONS[report.improves.argmax()])
        if eps < peaks.change * FRACTIONS[-2] < np.inf:
            return self._shortened(FRACTIONS[-2] / 16)
        return self._end(report, Status.STALLED, change, self.n_iter, which=-1)

    def _after_pilot(self, report: Report, peaks: Peaks, max_iter: int, tol: float) -> Any:
        """A row that the sample missed can make the pilot's answer worse than a constant."""
        values = np.asarray(report.values)
        usable = np.isfinite(values) & ~(values > values[-1] + 1e-3 * abs(values[-1]))
        if not usable.any():
            return self._end(report, Status.NONFINITE, np.inf, 0)
        if not usable[0]:
            return self._shortened(FRACTIONS[usable.argmax()])
        first_value = float(np.abs(values[usable][-1]))
        started = replace(self, first_value=first_value, fraction=1.0, n_iter=-1)
        return started._onward(report, peaks, np.inf, max_iter, tol)

    def _onward(
        self, report: Report, peaks: Peaks, change: float, max_iter: int, tol: float
    ) -> Any:
        """Stand at the end of the step, which moved the scores by `change`."""
        decrement, rounding = float(report.decrement), float(report.rounding)
        at_floor = 0.8 * self.decrement <= decrement <= rounding
        idle, n_iter = (self.idle + 1) * at_floor, self.n_iter + 1
        # The coefficients that stay finite should reach their limits first.
        has_settled = decrement <= np.finfo(report.values.dtype).eps ** 0.5 * self.first_value
        recedes = peaks.rises and not peaks.falls and change > LONG_STEP
        if not peaks.overlaps or (recedes and has_settled):
            return self._end(report, Status.SEPARATED, change, n_iter)
        if not np.isfinite(decrement):
            return self._end(report, Status.NONFINITE, change, n_iter)
        if at_floor and change <= LONG_STEP:
            return self._end(report, Status.CONVERGED, change, n_iter)
        if n_iter >= max_iter or idle >= _PATIENCE:
            status = Status.STALLED if idle >= _PATIENCE else Status.MAX_ITER
            return self._end(report, status, change, n_iter)
        probe = report.following
        if report.bound <= tol:
            # The last step is too short to be worth another pass.
            value = report.values[0] - report.decrement / 2
            return probe.base + probe.step, _info(Status.CONVERGED, n_iter + 1, value, report.bound)
        if self.fraction < 1:
            probe = probe._replace(damping=self.probe.damping)
        return NewtonPass(
            self.reference,
            self.basis,
            probe,
            decrement=decrement,
            rounding=rounding,
            first_value=self.first_value,
            n_iter=n_iter,
            idle=idle,
        )

    def _shortened(self, by: float) -> Self:
        step, damping = self.probe.step, self.probe.damping
        damping = np.clip(4 * damping / max(by, FRACTIONS[-2]), _FIRST_DAMPING, 1)
        step, damping = (np.asarray(part, step.dtype) for part in (by * step, damping))
        probe = self.probe._replace(step=step, damping=damping)
        return replace(self, probe=probe, totals=None, fraction=float(by * self.fraction))

    def _end(
        self, report: Report, status: Status, optimality: float, n_iter: int, which: int = 0
    ) -> tuple[Any, Info]:
        """Stop at the step's end, or with `which=-1` at its start."""
        at = self.probe.base if which else report.following.base
        return at, _info(status, n_iter, report.values[which], optimality)

    def _block(self, model: Linear, layout: Layout, table: np.ndarray) -> Dataset:
        """Padded with rows of no weight, so that all blocks have one shape."""
        count, dtype, anchor = len(table), layout.dtype, self.reference.anchor
        if missing := self.block_rows(model, layout) - count:
            table = np.concatenate([table, np.tile(table[:1], (missing, 1))])
            table[count:, -1] = 0
        X, y, offset, weight = layout.split(table)
        if model.task is not Task.REGRESSION:
            y = layout.positions(y)
        else:
            y = (y if anchor is None else y - np.asarray(anchor.level)).astype(dtype)
        offset = None if offset is None else offset.astype(dtype)
        shares = (weight / layout.total_weight).astype(dtype)
        columns = as_columns(X, dtype, origin=self.reference.origin)
        return Dataset(columns, y, None, shares, offset, np.array(True), layout.n_classes)  # type: ignore[arg-type]

    def _mean_row(self, model: Linear, layout: Layout) -> Dataset:
        """One row, for the work that needs only the problem's form and the columns' means."""
        origin, _, mean = self.reference
        is_label = model.task is not Task.REGRESSION
        y = np.ones((1, *layout.y_shape), np.int32 if is_label else layout.dtype)
        X, y, weight, valid = jax.device_put(
            ((mean[None], origin), y, np.ones(1, layout.dtype), True)
        )
        return Dataset(Columns(*X), y, None, weight, None, valid, layout.n_classes)


def _info(status: Status, n_iter: int, value: Any, optimality: Any) -> Info:
    numbers = np.int32(status), np.int32(n_iter), value, np.asarray(optimality, value.dtype)
    return Info(*jax.device_put(numbers))
