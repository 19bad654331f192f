"""Newton's method."""

from dataclasses import KW_ONLY
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsl.core.pytree import static
from jaxsl.core.status import Info, Status
from jaxsl.runtime.limits import require_matrix_room
from jaxsl.runtime.precision import epsilon, safe_divide
from jaxsl.solvers.base import Iterative, gradient_tolerance
from jaxsl.solvers.function import FunctionProblem
from jaxsl.solvers.line_search import Backtracking, LineSearch, require_line_search
from jaxsl.solvers.linear.newton import exact_newton
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.loop import Run, first_status, iterate
from jaxsl.solvers.point import Point, line_through


class _Memory(NamedTuple):
    point: Point
    decrement: Array
    unit: Array


class Newton(Iterative):
    """Newton's step, shortened by `line_search` (`Backtracking()` by default).

    Where the Hessian is indefinite or singular, the step is modified so that it descends.
    """

    _: KW_ONLY
    line_search: LineSearch | None = None
    max_iter: int = static(default=200)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_line_search(self.line_search)

    def solve_linear(self, problem: LinearProblem, start: Array | None) -> tuple[Array, Info]:
        _require_room(problem.n_parameters, problem.shares)
        x = problem.textbook_start(start)
        run, rank = exact_newton(
            problem,
            self.begin(x, problem.value(x)),
            self.line_search or Backtracking(),
            self.tolerance(epsilon(x) ** 0.5),
            self.max_iter,
        )
        return run.x, run.report(rank)

    def solve(self, problem: FunctionProblem, start: Array) -> tuple[Array, Info]:
        _require_room(start.size, start, (start, problem))
        evaluate, eps = problem.evaluator(start), epsilon(start)
        tol = self.tolerance(gradient_tolerance(start))

        def advance(run: Run, active: Array) -> Run:
            point, last_decrement, unit = run.memory
            hessian = problem.hessian(point.x)
            direction, escape = _directions(hessian, point.gradient)
            decrement = jnp.sqrt(jnp.abs(jnp.vdot(point.gradient, direction)))
            unit = jnp.where(run.n_iter == 0, jnp.minimum(1, decrement), unit)
            optimality = safe_divide(decrement, unit)
            rounding_x = 4 * eps * jnp.sqrt(jnp.abs(jnp.diagonal(hessian)) @ point.x**2)
            rounding_value = jnp.sqrt(eps * point.magnitude)
            at_floor = (decrement <= rounding_value) & (decrement >= last_decrement)
            stationary = (optimality <= tol) | (decrement <= rounding_x) | at_floor

            line = line_through(evaluate, point, jnp.where(stationary, escape, 0) + direction)
            trial = (self.line_search or Backtracking()).search(line, jnp.ones_like(unit), active)
            escaped = escape.any() & (trial.value < point.value - 4 * eps * point.magnitude)
            status = first_status(
                (~jnp.isfinite(decrement), Status.NONFINITE),
                (stationary & ~escaped, Status.CONVERGED),
                ((trial.step == 0) & (decrement <= rounding_value), Status.CONVERGED),
                (trial.step == 0, Status.STALLED),
            )
            unit = jnp.where(unit > 0, unit, 1)
            return run.replace(
                x=trial.point.x,
                value=trial.value,
                optimality=optimality,
                status=status,
                memory=_Memory(trial.point, jnp.where(escaped, jnp.inf, decrement), unit),
            )

        point = evaluate(start)
        run = self.begin(start, point.value)
        memory = _Memory(point, run.optimality, jnp.ones_like(point.value))
        run = iterate(advance, run.replace(memory=memory), self.max_iter)
        return run.x, run.report()


def _directions(hessian: Array, gradient: Array) -> tuple[Array, Array]:
    """Newton's step with every curvature made positive, and a way off a saddle if this is one."""
    eps = epsilon(gradient)
    lengths = jnp.sqrt(jnp.abs(jnp.diagonal(hessian)))
    scale = 1 / jnp.where(lengths > 0, lengths, 1)
    # A diagonal entry that is small by chance must not blow up the rest of its row.
    scale /= jnp.sqrt(jnp.abs(hessian * scale[:, None] * scale[None]).max(axis=1).clip(1))
    curvatures, axes = jnp.linalg.eigh(hessian * scale[:, None] * scale[None])
    slopes = (scale * gradient) @ axes
    largest = jnp.abs(curvatures).max().clip(1)
    # Along a flat axis, a slope that is only rounding is no reason to move.
    flat = jnp.abs(curvatures) <= 8 * eps * largest
    slopes = jnp.where(flat & (jnp.abs(slopes) <= 64 * eps * jnp.abs(slopes).max()), 0, slopes)
    step = axes @ (slopes / jnp.where(flat, eps**0.5 * largest, jnp.abs(curvatures)))
    downhill = jnp.where(slopes[0] > 0, -axes[:, 0], axes[:, 0])
    return -scale * step, jnp.where(curvatures[0] < -(eps**0.5) * largest, scale * downhill, 0)


def _require_room(side: int, like: Array, varies_with: Any = ()) -> None:
    work, remedy = "Newton would factorise a {} Hessian", "use Auto or LBFGS"
    require_matrix_room(work, side, like.dtype, remedy, varies_with=varies_with)
