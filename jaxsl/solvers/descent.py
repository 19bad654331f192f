"""What the solvers that use only gradients have in common."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.status import Info, Status
from jaxsl.runtime.precision import epsilon
from jaxsl.solvers.base import Iterative, gradient_tolerance
from jaxsl.solvers.function import FunctionProblem
from jaxsl.solvers.linear.coordinates import descend_in_coordinates
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.loop import Run, first_status, iterate
from jaxsl.solvers.point import Evaluate, Point

# Steps in a row with no new low in value or gradient, after which a line search has stalled.
_PATIENCE = 50


class _Progress(NamedTuple):
    point: Point
    memory: Any
    lowest: Array
    idle: Array


class FirstOrder(Iterative):
    """A solver that stops when the gradient is small."""

    # Whether a linear model is solved on orthonormal columns, in place of the user's.
    whitens: ClassVar[bool] = False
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

    def solve_linear(self, problem: LinearProblem, start: Array | None) -> tuple[Array, Info]:
        return descend_in_coordinates(self.descend, problem, start, whiten=self.whitens)

    def descend(self, evaluate: Evaluate, start: Array) -> Run:
        tol = self.tolerance(gradient_tolerance(start))

        def stand_at(run: Run, progress: _Progress) -> Run:
            point = progress.point
            status = first_status(
                (~point.finite, Status.NONFINITE),
                (point.optimality <= tol, Status.CONVERGED),
                (self.descends & (progress.idle >= _PATIENCE), Status.STALLED),
            )
            return run.replace(
                x=point.x,
                value=point.value,
                optimality=point.optimality,
                status=status,
                memory=progress,
            )

        def advance(run: Run, active: Array) -> Run:
            last = run.memory
            point, memory = self.step(evaluate, last.point, last.memory, active)
            level = jnp.stack([point.value, point.optimality])
            idle = jnp.where((level < last.lowest).any(), 0, last.idle + 1)
            return stand_at(run, _Progress(point, memory, jnp.minimum(level, last.lowest), idle))

        point = evaluate(start)
        level = jnp.stack([point.value, point.optimality])
        progress = _Progress(point, self.first_memory(point), level, jnp.int32(0))
        run = iterate(advance, stand_at(self.begin(start, point.value), progress), self.max_iter)
        unfinished = run.running | (run.status == Status.STALLED.value)
        settled = unfinished & _within_rounding(evaluate, run.memory.point)
        return run.replace(status=first_status((settled, Status.CONVERGED), otherwise=run.status))


def _within_rounding(evaluate: Evaluate, point: Point) -> Array:
    """Whether a change in the last bits of x moves the gradient by as much as its size."""
    signs = np.resize(np.array([1, -1, -1, 1, -1], point.x.dtype), point.x.shape)
    nudged = evaluate(point.x * (1 + 4 * epsilon(point.x) * signs))
    change = jnp.abs(nudged.gradient - point.gradient).max()
    is_small = point.optimality <= 100 * gradient_tolerance(point.x)
    return is_small & (jnp.abs(point.gradient).max() <= change)
