"""The Newton driver: a method proposes each step, and `verdict` says what it shows.

    direction = -H^-1 g        decrement = g' H^-1 g        x <- x + length * direction

Methods differ in how they find the direction. A run has converged once a step changes no score by
more than `tol`, or once a short step's decrement is only rounding and has stopped falling.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.status import Status, first_status
from jaxsl.runtime.precision import epsilon, inner, where
from jaxsl.solvers.base import Run, iterate
from jaxsl.solvers.function import Point
from jaxsl.solvers.line_search import Line, Trial

# A step that moves some score by this much of a typical row's own step is far from converged.
LONG_STEP = 0.02
# Too little to slow a step on rows that have their own curvature.
FIRST_DAMPING = 1e-4
# A decrement that keeps this share of the last has stopped falling. Toward infinity it keeps 1/e.
_NO_FALL = 0.8
# Steps in a row that gain only rounding, after which a run has stalled.
_PATIENCE = 8
# A rejected step is tried again at this share of its length.
SHRINK = 0.25


class Criteria(NamedTuple):
    """The convergence criteria of one step.

    Attributes:
        decrement: twice the gain that the quadratic model promised.
        optimality: what is compared with `tol`.
        is_stuck: whether no length of the step improves.
        rounding: the decrement that is lost in the rounding of the objective, if that is known.
        change: with `rounding`, the most that the step moves a score, if not `optimality`.
        is_exact: whether the step was found well enough for a short one to mean convergence.
        gives_up: whether the method asks for another to take over.
    """

    value: Array
    decrement: Array
    optimality: Array
    is_stuck: Any = False
    rounding: Any = None
    change: Any = None
    is_exact: Any = True
    is_separated: Any = False
    gives_up: Any = False


class Progress(NamedTuple):
    """The last decrement, and how many steps in a row have gained only rounding."""

    decrement: Array
    idle: Array


def verdict(step: Criteria, last: Any, tol: ArrayLike) -> tuple[Array, Progress]:
    """The status after a step, and the `Progress` to remember where there is a `rounding`."""
    has_converged = step.optimality <= tol
    is_stuck = step.is_stuck
    if step.rounding is not None:
        change = step.optimality if step.change is None else step.change
        is_short = change <= jnp.maximum(LONG_STEP, tol)
        is_tiny = step.decrement <= step.rounding
        is_idle = is_tiny & (step.decrement >= _NO_FALL * last.decrement)
        last = Progress(step.decrement, is_idle * (last.idle + 1))
        is_stuck |= last.idle >= _PATIENCE
        # A long step that cannot gain, at a point that meets the tolerance, is among tied minima.
        has_converged &= is_short | is_stuck
        has_converged |= is_short & (is_idle | (is_stuck & is_tiny))
    status = first_status(
        (~jnp.isfinite(step.decrement + step.value), Status.NONFINITE),
        (step.is_separated, Status.SEPARATED),
        (step.gives_up, Status.STALLED),
        (step.is_exact & has_converged, Status.CONVERGED),
        (is_stuck, Status.STALLED),
    )
    return status, last


# From the run, and whether this entry of a batch is active, to the new x, the criteria, and the
# method's own state.
Method = Callable[[Run, Array], tuple[Array, Criteria, Any]]


def drive(method: Method, run: Run, tol: ArrayLike, max_iter: ArrayLike) -> Run:
    """Step until there is a verdict. `run.state` is the method's own, before and after."""

    def advance(run: Run, active: Array) -> Run:
        own, progress = run.state
        x, step, own = method(run.replace(state=own), active)
        status, progress = verdict(step, progress, tol)
        figures = {"value": step.value, "optimality": step.optimality}
        return run.replace(x=x, status=status, state=(own, progress), **figures)

    progress = Progress(jnp.full_like(run.value, jnp.inf), jnp.int32(0))
    end = iterate(advance, run.replace(state=(run.state, progress)), max_iter)
    return end.replace(state=end.state[0])


def next_damping(damping: Array, length: Array) -> Array:
    """Levenberg's rule: more after a step that had to be cut, and less after any other."""
    raised = jnp.minimum(1, 4 * damping / length).clip(FIRST_DAMPING)
    return where(length < 0.9, raised, jnp.maximum(damping / 10, epsilon(damping)))


class SearchDirection(NamedTuple):
    """A step from `origin`, and the share of it to try next, for a method with no line search.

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
        return point.finite & where(start.slope == 0, is_no_worse, line.improves(trial))

    def shortened(self) -> "SearchDirection":
        """After a guess has failed, the start itself is tried."""
        return self._replace(length=SHRINK * self.length * (self.decrement != 0))

    def finish(self, run: Run) -> Run:
        """A run that has converged takes its last step unseen, as too short to be worth a read."""
        has_converged = run.status == Status.CONVERGED.value
        x = where(has_converged, self.x, run.x)
        return run.replace(x=x, value=run.value - where(has_converged, self.decrement / 2, 0))
