"""The loop of the solvers that use only gradients: step until the gradient is small."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.status import Info, Status, first_status
from jaxsl.runtime.batching import repeat_while, select
from jaxsl.runtime.precision import epsilon
from jaxsl.solvers.base import Iterative, Run, gradient_tolerance, iterate
from jaxsl.solvers.function import Evaluate, FunctionProblem, Point

# Steps in a row with no new low in value or gradient, after which a line search has stalled.
_PATIENCE = 50
# A gradient within this many default tolerances may be only the rounding of x.
_NEAR_TOLERANCE = 100
# After a check has failed, the tolerance is multiplied by this. Two such steps reach rounding.
_TIGHTENING = 0.03
_ATTEMPTS = 3

# It gives the run with the status that it deserves.
Check = Callable[[Run], Run]


class Milestones(NamedTuple):
    """Where the gradient last halved, its size there, and where it did so the time before."""

    earlier: Array
    latest: Array
    optimality: Array

    def after(self, point: Point) -> "Milestones":
        passed = Milestones(self.latest, point.x, point.optimality)
        return select(point.optimality < self.optimality / 2, passed, self)


class Descent(NamedTuple):
    """The loop's state.

    Attributes:
        memory: the solver's own.
        lowest: the least value and the least optimality so far.
        idle: the steps since either fell.
    """

    point: Point
    memory: Any
    milestones: Milestones
    lowest: Array
    idle: Array


class _Attempt(NamedTuple):
    run: Run
    tol: Array
    left: Array


class FirstOrder(Iterative):
    """A solver that stops when the gradient is small."""

    # Whether a linear model is solved on orthonormal columns, in place of the user's.
    whitens: ClassVar[bool] = False
    # It takes about this many times as many steps as Newton's method.
    relative_work: ClassVar[int] = 100

    @property
    def descends(self) -> bool:
        """Whether every step is meant to improve, so that a lack of progress is a stall."""
        return True

    def first_memory(self, point: Point) -> Any:
        raise NotImplementedError

    def step(
        self, evaluate: Evaluate, point: Point, memory: Any, active: Array
    ) -> tuple[Point, Any]:
        raise NotImplementedError

    def solve(self, problem: FunctionProblem, start: Array) -> tuple[Array, Info]:
        run = self.descend(problem.evaluator(start), start)
        return run.x, run.report()

    def descend(self, evaluate: Evaluate, start: Array, check: Check | None = None) -> Run:
        """Where `check` withdraws a claim of convergence, it goes on to a smaller gradient."""
        point = evaluate(start)
        level = jnp.stack([point.value, point.optimality])
        milestones = Milestones(start, start, point.optimality)
        state = Descent(point, self.first_memory(point), milestones, level, jnp.int32(0))
        run = self.begin(start, point.value).replace(state=state)
        tol = jnp.full_like(point.value, self.tolerance(gradient_tolerance(start)))
        if check is None:
            return self._until(tol, evaluate, run)

        def attempt(last: _Attempt) -> _Attempt:
            claimed = self._until(last.tol, evaluate, last.run)
            run = check(claimed)
            is_withdrawn = claimed.status == Status.CONVERGED.value
            is_withdrawn &= run.status == Status.STALLED.value
            return _Attempt(run, _TIGHTENING * last.tol, jnp.where(is_withdrawn, last.left - 1, 0))

        first = _Attempt(run, tol, jnp.int32(_ATTEMPTS))
        return repeat_while(lambda last: last.left > 0, attempt, first).run

    def _until(self, tol: Array, evaluate: Evaluate, run: Run) -> Run:
        def stand_at(run: Run, state: Descent) -> Run:
            point = state.point
            status = first_status(
                (~point.finite, Status.NONFINITE),
                (point.optimality <= tol, Status.CONVERGED),
                (self.descends & (state.idle >= _PATIENCE), Status.STALLED),
            )
            return run.replace(
                x=point.x,
                value=point.value,
                optimality=point.optimality,
                status=status,
                state=state,
            )

        def advance(run: Run, active: Array) -> Run:
            last: Descent = run.state
            point, memory = self.step(evaluate, last.point, last.memory, active)
            level = jnp.stack([point.value, point.optimality])
            idle = jnp.where((level < last.lowest).any(), 0, last.idle + 1)
            lowest = jnp.minimum(level, last.lowest)
            return stand_at(run, Descent(point, memory, last.milestones.after(point), lowest, idle))

        run = iterate(advance, stand_at(run, run.state), self.max_iter)
        is_unfinished = run.running | (run.status == Status.STALLED.value)
        is_settled = is_unfinished & _is_within_rounding(evaluate, run.state.point)
        status = first_status((is_settled, Status.CONVERGED), otherwise=run.status)
        return run.replace(status=status)


def _is_within_rounding(evaluate: Evaluate, point: Point) -> Array:
    """Whether a change in the last bits of x moves the gradient by as much as its size."""
    signs = np.resize(np.array([1, -1, -1, 1, -1], point.x.dtype), point.x.shape)
    nudged = evaluate(point.x * (1 + 4 * epsilon(point.x) * signs))
    change = jnp.abs(nudged.gradient - point.gradient).max()
    is_small = point.optimality <= _NEAR_TOLERANCE * gradient_tolerance(point.x)
    return is_small & (jnp.abs(point.gradient).max() <= change)
