"""The one Newton driver: a method proposes each step, and `verdict` says what it shows.

Dense, conjugate-gradient, proximal and sampled steps all run in `drive`. A streamed fit has its
own loop over passes, and calls the same `verdict`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.status import Status, first_status
from jaxsl.runtime.batching import only_if
from jaxsl.runtime.precision import epsilon, inner
from jaxsl.solvers.base import Run, iterate
from jaxsl.solvers.function import Point
from jaxsl.solvers.glm.certificates import can_separate, follows_its_model, recedes, separates
from jaxsl.solvers.glm.problem import LinearProblem
from jaxsl.solvers.line_search import Line, Trial

# A step that moves some score by this much of a typical row's own step is far from converged.
LONG_STEP = 0.02
# Too little to slow a step on rows that have their own curvature.
FIRST_DAMPING = 1e-4
# A step cut below this raises the damping, by this gain over its length.
_CUT = 0.9
_DAMPING_GAIN = 4
# A decrement that keeps this share of the last has stopped falling. On the way to infinity it keeps
# 1/e, and near a minimum far less than the second share.
_NO_FALL = 0.8
_SLOW_FALL = 0.05
# Separation is looked for once the decrement is this small a share of the first objective.
_NEARLY_FLAT = 1e-4
# Steps in a row that gain only rounding, after which a run has stalled.
_PATIENCE = 8
# A rejected step is tried again at this share of its length.
SHRINK = 0.25


class Evidence(NamedTuple):
    """What a step shows about how near the minimum is.

    Attributes:
        decrement: twice the gain that the quadratic model promised.
        rounding: the decrement that is lost in the rounding of the objective.
        change: the most that the whole step moves a score, relative to a change that matters.
        optimality: what is compared with `tol`.
        length: the share of the step that was taken, or zero if none improves.
        is_exact: whether the step was found well enough for a short one to mean convergence.
        gives_up: whether the method asks for another to take over.
    """

    value: Array
    decrement: Array
    rounding: Array
    change: Array
    optimality: Array
    length: Array
    is_exact: Any = True
    gives_up: Any = False


class Progress(NamedTuple):
    """What the verdict remembers. `idle` counts the latest steps that gained only rounding."""

    first_value: Array
    decrement: Array
    idle: Array
    damping: Array

    @classmethod
    def start(cls, value: Array) -> Self:
        decrement = jnp.full_like(value, jnp.inf)
        return cls(jnp.abs(value), decrement, jnp.int32(0), jnp.full_like(value, FIRST_DAMPING))


def verdict(
    step: Evidence,
    last: Progress,
    tol: ArrayLike,
    is_separated: Callable[[Array, Array], Array] | None = None,
    is_certified: Callable[[Array], Array] | None = None,
) -> tuple[Array, Progress]:
    """The status after a step, and what to remember. It owns every rule for stopping.

    Args:
        is_separated: looks for a proof. It is told whether one is suspected, and whether the
            coefficients that stay finite have settled.
        is_certified: makes any last check, and is told whether all the others have passed.
    """
    is_long = step.change > jnp.maximum(LONG_STEP, tol)
    is_tiny = step.decrement <= step.rounding
    is_at_floor = is_tiny & (step.decrement >= _NO_FALL * last.decrement)
    idle = jnp.where(is_at_floor, last.idle + 1, 0)
    is_stuck = (step.length == 0) | (idle >= _PATIENCE)

    # A long step that cannot gain, at a point that meets the tolerance, moves among tied minima.
    meets_tolerance = (step.optimality <= tol) & (~is_long | is_stuck)
    meets_rounding = (is_at_floor | (is_stuck & is_tiny)) & ~is_long
    has_converged = step.is_exact & (meets_tolerance | meets_rounding)
    if is_certified is not None:
        has_converged &= is_certified(has_converged)

    has_no_minimum = jnp.array(False)
    if is_separated is not None:
        is_flat = step.decrement <= _NEARLY_FLAT * last.first_value
        is_slow = step.decrement >= _SLOW_FALL * last.decrement
        has_settled = step.decrement <= epsilon(step.value) ** 0.5 * last.first_value
        has_no_minimum = is_separated(is_long & is_flat & is_slow, has_settled)

    status = first_status(
        (~jnp.isfinite(step.decrement + step.value), Status.NONFINITE),
        (has_no_minimum, Status.SEPARATED),
        (step.gives_up, Status.STALLED),
        (has_converged, Status.CONVERGED),
        (is_stuck, Status.STALLED),
    )
    damping = next_damping(last.damping, step.length)
    return status, Progress(last.first_value, step.decrement, idle, damping)


def next_damping(damping: Array, length: Array) -> Array:
    """Levenberg's rule: more after a step that had to be cut, and less after any other."""
    raised = jnp.minimum(1, _DAMPING_GAIN * damping / length).clip(FIRST_DAMPING)
    return jnp.where(length < _CUT, raised, jnp.maximum(damping / 10, epsilon(damping)))


def negligible_change(unit: Array) -> Array:
    """A change in score, along a long step, that may be only the error in finding that step."""
    return epsilon(unit) ** 0.25 * LONG_STEP * unit


class Step(NamedTuple):
    """A method's step from `origin` along `direction`, after which it stands at `x`.

    Attributes:
        unit: a change in score that matters.
        state: the method's own.
    """

    origin: Array
    direction: Array
    x: Array
    unit: Array
    evidence: Evidence
    state: Any


# It takes the run, with the method's own state, the damping, and whether this entry is active.
Method = Callable[[Run, Array, Array], Step]


class _State(NamedTuple):
    own: Any
    progress: Progress


def drive(
    problem: LinearProblem,
    method: Method,
    run: Run,
    tol: ArrayLike,
    max_iter: ArrayLike,
    *,
    proves_separation: bool = True,
    looks_ahead: bool = False,
    progress: Progress | None = None,
) -> tuple[Run, Progress]:
    """Step until there is a verdict. `run.state` is the method's own, before and after.

    Args:
        looks_ahead: whether the method leaves each step to be tried by the next call. The last is
            then taken unseen, being too short to be worth another read of the design.
    """

    def advance(run: Run, active: Array) -> Run:
        last: _State = run.state
        step = method(run.replace(state=last.own), last.progress.damping, active)

        def is_separated(is_suspected: Array, has_settled: Array) -> Array:
            def proof() -> Array:
                is_endless = recedes(problem, step.direction, negligible_change(step.unit))
                return separates(problem, step.x) | (has_settled & is_endless)

            return only_if(active & is_suspected, proof, jnp.array(False))

        def is_certified(has_passed: Array) -> Array:
            def check() -> Array:
                return follows_its_model(problem, step.origin, step.direction)

            return only_if(active & has_passed, check, jnp.array(False))

        status, progress = verdict(
            step.evidence,
            last.progress,
            tol,
            is_separated if proves_separation and can_separate(problem) else None,
            # A likelihood's curvature changes little over a short step.
            None if problem.rows.loss.is_likelihood else is_certified,
        )
        x = step.x
        value = step.evidence.value
        if looks_ahead:
            has_converged = status == Status.CONVERGED.value
            x = jnp.where(has_converged, x + step.direction, x)
            value = jnp.where(has_converged, value - step.evidence.decrement / 2, value)
        return run.replace(
            x=x,
            value=value,
            optimality=step.evidence.optimality,
            status=status,
            state=_State(step.state, progress),
        )

    state = _State(run.state, progress or Progress.start(run.value))
    end = iterate(advance, run.replace(state=state), max_iter)
    return end.replace(state=end.state.own), end.state.progress


class Ray(NamedTuple):
    """For a method that looks ahead: a step from `origin`, and the share of it to try next.

    Each trial is a read of the design that also gives the next step, in case it is accepted.
    """

    origin: Point
    direction: Array
    length: Array

    @classmethod
    def first(cls, x: Array, value: Array, guess: Array) -> Self:
        """From a start whose gradient is not known, to a guess that need only be no worse."""
        origin = Point(x, value, jnp.zeros_like(x), jnp.abs(value), jnp.zeros_like(value))
        return cls(origin, guess - x, jnp.ones_like(value))

    @property
    def x(self) -> Array:
        return self.origin.x + self.length * self.direction

    @property
    def decrement(self) -> Array:
        return -inner(self.origin.gradient, self.direction)

    def accepts(self, point: Point) -> Array:
        start = Trial(jnp.zeros_like(self.length), self.origin.value, -self.decrement)
        trial = Trial(self.length, point.value, inner(point.gradient, self.direction))
        line = Line(lambda _: trial, start, self.origin.magnitude)
        is_no_worse = point.value <= start.value + epsilon(point.x) ** 0.5 * line.magnitude
        return point.finite & jnp.where(start.slope == 0, is_no_worse, line.improves(trial))

    def shortened(self) -> "Ray":
        """After a guess has failed, the start itself is tried."""
        return self._replace(length=jnp.where(self.decrement == 0, 0, SHRINK * self.length))
