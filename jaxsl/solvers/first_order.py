"""The loop of the solvers that use only gradients: step until the gradient is small."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.status import Info, Status, first_status
from jaxsl.runtime.precision import epsilon, where
from jaxsl.solvers.base import Iterative, Run, first_history, gradient_tolerance, iterate
from jaxsl.solvers.function import Evaluate, FunctionProblem, Point

# Steps in a row with no new low in value or gradient, after which a line search has stalled.
_PATIENCE = 50
# A gradient within this many default tolerances may be only the rounding of x.
_NEAR_TOLERANCE = 100


class Descent(NamedTuple):
    """The loop's state.

    Attributes:
        memory: the solver's own.
        lowest: the least value and the least optimality so far.
        idle: the steps since either fell.
    """

    point: Point
    memory: Any
    lowest: tuple[Array, Array]
    idle: Array

    @property
    def is_idle(self) -> Array:
        return self.idle >= _PATIENCE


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
        evaluate = problem.evaluator(start)
        run = self.descend(evaluate, start)
        is_unfinished = run.running | (run.status == Status.STALLED.value)
        is_settled = is_unfinished & _is_within_rounding(evaluate, run.state.point)
        status = first_status((is_settled, Status.CONVERGED), otherwise=run.status)
        return run.x, run.replace(status=status).report()

    def descend(self, evaluate: Evaluate, start: Array) -> Run:
        tol = self.tolerance(gradient_tolerance(start))

        def stand_at(state: Descent, n_iter: Array, history: Any) -> Run:
            point = state.point
            status = first_status(
                (~jnp.isfinite(point.value + point.optimality), Status.NONFINITE),
                (point.optimality <= tol, Status.CONVERGED),
                (self.descends and state.is_idle, Status.STALLED),
            )
            return Run(point.x, point.value, point.optimality, status, n_iter, history, state)

        def advance(run: Run, active: Array) -> Run:
            last: Descent = run.state
            point, memory = self.step(evaluate, last.point, last.memory, active)
            value, optimality = last.lowest
            gains = (point.value < value) | (point.optimality < optimality)
            idle = where(gains, 0, last.idle + 1)
            lowest = jnp.minimum(point.value, value), jnp.minimum(point.optimality, optimality)
            return stand_at(Descent(point, memory, lowest, idle), run.n_iter, run.history)

        point = evaluate(start)
        lowest = point.value, point.optimality
        state = Descent(point, self.first_memory(point), lowest, jnp.int32(0))
        history = first_history(start, point.value, self.max_iter) if self.history else None
        return iterate(advance, stand_at(state, state.idle, history), self.max_iter)


def _is_within_rounding(evaluate: Evaluate, point: Point) -> Array:
    """Whether a change in the last bits of x moves the gradient by as much as its size."""
    signs = np.resize(np.array([1, -1, -1, 1, -1], point.x.dtype), point.x.shape)
    nudged = evaluate(point.x * (1 + 4 * epsilon(point.x) * signs))
    change = jnp.abs(nudged.gradient - point.gradient).max()
    is_small = point.optimality <= _NEAR_TOLERANCE * gradient_tolerance(point.x)
    return is_small & (jnp.abs(point.gradient).max() <= change)
