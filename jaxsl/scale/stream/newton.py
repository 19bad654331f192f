"""Newton's method with one pass over the stream for each step.

A pass is too dear to spend on a line search. So the one that gathers the Hessian at the end of a
step also tries shorter steps, and looks for proof of separation. The verdict is that of the fit in
memory. Checkpoints hold the names of `NewtonPass` and its fields.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxsl.core.status import RUNNING, Status
from jaxsl.linalg.basis import RANK_ROUNDINGS, Basis
from jaxsl.models.linear import Linear
from jaxsl.runtime.compiling import compiled
from jaxsl.scale.stream.batches import Answer, Layout, Stage, rows_that_fit
from jaxsl.scale.stream.totals import (
    FRACTIONS,
    Assessment,
    Peaks,
    Probe,
    Reference,
    Sums,
    assess,
    block_totals,
    safe_to_round,
    solution_at,
)
from jaxsl.solvers.auto import Auto
from jaxsl.solvers.base import Iterative, Report
from jaxsl.solvers.newton.checks import has_settled, is_small_miss
from jaxsl.solvers.newton.driver import (
    FIRST_DAMPING,
    LONG_STEP,
    Criteria,
    Progress,
    next_damping,
    verdict,
)

# After the shortest of them has failed too, the step is cut by this much more.
_DEEPER_CUT = 16
# The pilot's answer may be this much worse than a constant score, relatively, and still be used.
_PILOT_SLACK = 1e-3
# Each new basis regains half the digits, and a run that needs more than this many is lost.
_MAX_BASES = 8

_verdict = compiled(verdict)
_next_damping = compiled(next_damping)


class Ending(NamedTuple):
    """Where the steps stopped."""

    x: np.ndarray
    status: Status
    n_iter: int
    value: Any
    optimality: float


class _Judged(NamedTuple):
    """A pass's findings on a step, which whole would `change` the scores, and the run's limits."""

    report: Assessment
    peaks: Peaks
    change: float
    tol: float
    max_iter: int
    eps: float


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
        has_high_leverage: whether the sample has rows so far out that they could hide a direction.
        has_receded: whether the step before this one seemed endless too. One that is found
            roughly can seem so on collinear columns.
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
    has_high_leverage: bool = False
    has_receded: bool = False

    def __post_init__(self) -> None:
        # A checkpoint may hold them in float32.
        self.basis, self.probe = _in_float64((self.basis, self.probe))

    @classmethod
    def towards(
        cls,
        start: Any,
        null: Any,
        reference: Reference,
        basis: Basis,
        has_high_leverage: bool = False,
    ) -> Self:
        basis = _in_float64(basis)
        base = np.asarray(basis.inverse) @ null
        end = np.asarray(basis.inverse) @ start
        damping, one = (np.array(number, base.dtype) for number in (FIRST_DAMPING, 1))
        probe = Probe._make((base, end - base, damping, one, one, 0 * base))
        return cls(reference, basis, probe, has_high_leverage=has_high_leverage)

    def block_rows(self, model: Linear, layout: Layout) -> int:
        return rows_that_fit(max(layout.width, self.probe.base.shape[1] ** 2))

    def add(self, model: Linear, layout: Layout, table: np.ndarray) -> None:
        block = self.reference.block(model, layout, table, self.block_rows(model, layout))
        arguments = _plain(model, layout), block, self.reference.anchor, self.basis, self.probe
        sums, peaks = _with_x64(block_totals, *arguments)
        if self.totals is None:
            self.totals = sums, peaks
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
        problem = self._problem(model, layout)
        exact = end.x
        if model.loss.is_shift_invariant and self.totals is not None:
            exact = _with_x64(safe_to_round, *problem[:3], exact, self.totals[1].entries)
        x = exact.astype(layout.dtype)
        info = Report(*counts, *figures).replace(remainder=(exact - x).astype(x.dtype))
        info, origin = jax.device_put((info, self.reference.origin))
        return Answer(solution_at(*problem, x, info), origin)

    def advance(self, model: Linear, layout: Layout, limits: Iterative) -> Self | Ending:
        """Judge the step by the totals."""
        assert self.totals is not None
        peaks = self.totals[1]
        report = _with_x64(assess, *self._problem(model, layout), self.probe, self.totals)
        eps = float(np.finfo(layout.dtype if model.loss.is_likelihood else float).eps)
        step = _Judged(
            report,
            peaks,
            np.inf,
            float(np.asarray(limits.tolerance(eps**0.5))),
            limits.max_iter,
            eps,
        )
        if self.n_iter < 0:
            return self._after_pilot(model, step)
        step = step._replace(change=float(peaks.change) / self.fraction)
        is_short = step.change <= step.tol and np.isfinite(report.values[0])
        if is_short or report.improves[0]:
            return self._onward(model, step)
        return self._back(model, step)

    def _after_pilot(self, model: Linear, step: _Judged) -> Self | Ending:
        """A row that the sample missed can make the pilot's answer worse than a constant."""
        values = np.asarray(step.report.values)
        usable = np.isfinite(values) & ~(values > values[-1] + _PILOT_SLACK * abs(values[-1]))
        if not usable.any():
            return self._at_end(step.report, Status.NONFINITE, np.inf)
        if not usable[0]:
            return self._shortened(FRACTIONS[usable.argmax()])
        started = replace(self, first_value=float(np.abs(values[usable][-1])), fraction=1.0)
        return started._onward(model, step)

    def _back(self, model: Linear, step: _Judged) -> Self | Ending:
        """The step was no improvement: try a shorter one, unless only rounding is left."""
        report = step.report
        figures = report.values[-1], self.decrement, self.rounding, step.change, step.change
        unproved = step.peaks._replace(overlaps=np.True_, rises=np.False_)  # type: ignore[arg-type]
        status, _ = self._verdict(step._replace(peaks=unproved), figures, length=0)
        if status == Status.CONVERGED and self.is_rough:
            return self._onward(model, step)
        if status != Status.CONVERGED:
            if report.improves[:-1].any():
                return self._shortened(FRACTIONS[report.improves.argmax()])
            shortest = step.change * self.fraction * FRACTIONS[-2]
            if np.finfo(report.values.dtype).eps < shortest < np.inf:
                return self._shortened(FRACTIONS[-2] / _DEEPER_CUT)
            status = Status.STALLED
        status = self._unless_hidden(status, report)
        return self._ending(self.probe.base, status, self.n_iter, report.values[-1], step.change)

    def _onward(self, model: Linear, step: _Judged) -> Self | Ending:
        """Stand at the end of the step. Either it or the next, if short, shows convergence."""
        report = step.report
        probe = report.following
        is_outgrown = not report.resolved and self.n_bases < _MAX_BASES
        last_change = np.inf if self.is_rough else step.change
        # Where the curvature can jump, a step must be seen to be believed.
        can_look_ahead = model.loss.is_likelihood and not is_outgrown
        change = min(last_change, float(report.bound) if can_look_ahead else np.inf)
        rounding = -1 if is_outgrown or self.is_rough else report.rounding
        figures = report.values[0], report.decrement, rounding, min(change, step.change), change
        peaks = step.peaks._replace(rises=step.peaks.rises & self.has_receded)
        status, progress = self._verdict(step._replace(peaks=peaks), figures, length=1)
        status = self._unless_hidden(status, report)

        n_iter = self.n_iter + 1
        if status != RUNNING or n_iter >= step.max_iter:
            if status != Status.CONVERGED or not change <= step.tol < last_change:
                return self._at_end(report, status, step.change)
            if n_iter >= step.max_iter:
                return self._at_end(report, Status.MAX_ITER, step.change)
            # The last step is too short to be worth another pass.
            value = report.values[0] - report.decrement / 2
            return self._ending(np.add(probe.base, probe.step), status, n_iter + 1, value, change)
        damping = _with_x64(_next_damping, self.probe.damping, np.float64(1))
        moved = replace(
            self,
            # A step that had to be cut has raised the damping already.
            probe=probe._replace(damping=damping) if self.fraction == 1 else probe,
            totals=None,
            fraction=1.0,
            decrement=float(report.decrement),
            rounding=float(report.rounding),
            n_iter=n_iter,
            idle=int(progress.idle),
            is_rough=False,
            has_receded=bool(step.peaks.rises & ~step.peaks.falls),
        )
        return moved._rebased(np.asarray(report.hessian)) if is_outgrown else moved

    def _verdict(self, step: _Judged, figures: Any, length: float) -> tuple[Status, Progress]:
        """`figures` are the value, decrement, rounding, change and optimality."""
        assert self.totals is not None
        number: Any = np.float64
        value, decrement, rounding, change, optimality = map(number, figures)
        peaks = step.peaks
        is_flat = has_settled(decrement, self.first_value, step.eps)  # type: ignore[arg-type]
        recedes = is_flat & (change > max(LONG_STEP, step.tol)) & peaks.rises & ~peaks.falls
        is_exact = is_small_miss(peaks.miss, self.totals[0].sizes.gradient)
        flags = np.array([length == 0, is_exact, ~peaks.overlaps | recedes, False])
        criteria = Criteria(value, decrement, optimality, flags[0], rounding, change, *flags[1:])
        last = Progress(number(self.decrement), np.int32(self.idle))  # type: ignore[arg-type]
        status, progress = _with_x64(_verdict, criteria, last, number(step.tol))
        return Status(int(status)), progress

    def _unless_hidden(self, status: Status, report: Assessment) -> Status:
        """A short rank may be the work of high-leverage rows, and not of dependent columns."""
        is_whole = report.resolved and np.all(np.asarray(self.basis.kept))
        is_hidden = status == Status.CONVERGED and self.has_high_leverage and not is_whole
        return Status.STALLED if is_hidden else status

    def _pooled(self, hessian: np.ndarray) -> np.ndarray:
        """The Hessian's blocks for each output, summed."""
        return np.einsum("ikjk->ij", hessian.reshape(2 * self.probe.base.shape)).astype(float)

    def _rebased(self, hessian: np.ndarray) -> Self:
        """In a basis that whitens `hessian`, as far as its rounding allows."""
        size = len(self.probe.base)
        kept = np.ix_(self.basis.kept, self.basis.kept)
        values, vectors = np.linalg.eigh(self._pooled(hessian)[kept])
        lengths = np.sqrt(np.maximum(values / values[-1], RANK_ROUNDINGS * np.finfo(float).eps))
        forth = np.eye(size)
        back = np.eye(size)
        forth[kept] = vectors / lengths
        back[kept] = (vectors * lengths).T
        matrix = np.asarray(self.basis.matrix) @ forth
        coordinates = self.basis.inverse, self.probe.base, self.probe.step
        inverse, base, step = (back @ np.asarray(part) for part in coordinates)
        basis = self.basis.replace(matrix=matrix, inverse=inverse)
        probe = self.probe._replace(base=base, step=step)
        return replace(self, basis=basis, probe=probe, n_bases=self.n_bases + 1, is_rough=True)

    def _shortened(self, by: float) -> Self:
        damping = _with_x64(_next_damping, self.probe.damping, np.float64(by))
        probe = self.probe._replace(step=by * self.probe.step, damping=damping)
        return replace(self, probe=probe, totals=None, fraction=float(by * self.fraction))

    def _at_end(self, report: Assessment, status: Status, optimality: float) -> Ending:
        at = report.following.base
        return self._ending(at, status, self.n_iter + 1, report.values[0], optimality)

    def _ending(self, coordinates: Any, *outcome: Any) -> Ending:
        return Ending(np.asarray(self.basis.matrix) @ coordinates, *outcome)

    def _problem(self, model: Linear, layout: Layout) -> tuple[Any, ...]:
        row = self.reference.mean_row(model, layout)
        return _plain(model, layout), row, self.reference.anchor, self.basis


def _with_x64(function: Callable[..., Any], *args: Any) -> Any:
    with jax.enable_x64(True):
        return jax.device_get(function(*args))


def _in_float64(tree: Any) -> Any:
    return jax.tree.map(
        lambda a: np.asarray(a, float) if np.result_type(a).kind == "f" else a, tree
    )


def _plain(model: Linear, layout: Layout) -> Linear:
    """In one form whatever its limits and its kind of `l2`, so that it is compiled once."""
    return model.replace(solver=None, l2=np.full(layout.n_columns, model.l2, layout.dtype))
