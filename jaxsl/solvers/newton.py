"""Newton's method, for any smooth function. `glm/newton.py` has its form for a linear model."""

from dataclasses import KW_ONLY
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsl.core.pytree import static
from jaxsl.core.status import Info, Status, first_status
from jaxsl.linalg.indefinite import descent_solve
from jaxsl.runtime.limits import check_matrix_memory
from jaxsl.runtime.precision import epsilon, safe_divide
from jaxsl.solvers.backtracking import Backtracking
from jaxsl.solvers.base import Iterative, Run, gradient_tolerance, iterate
from jaxsl.solvers.function import FunctionProblem, Point
from jaxsl.solvers.line_search import LineSearch, line_through, require_line_search


class _State(NamedTuple):
    """`unit` is what decrements are measured against: 1, or the first if that is smaller."""

    point: Point
    decrement: Array
    unit: Array


class Newton(Iterative):
    """Newton's method with a line search, for a smooth objective.

    With the gradient `g` and the Hessian `H`:

    $$
    x_{k+1} = x_k - t_k H_k^{-1} g_k
    $$

    Where the Hessian is indefinite or singular, the step is modified so that it descends. It stops
    when the Newton decrement, `sqrt(g' H^-1 g)`, is small. On a linear model it stops when a step
    hardly changes any row's score.

    Args:
        max_iter: The most steps to take.
        tol: The value of `info.optimality` to stop at. None is 1e-5 in float32 and 1e-9 in float64,
            or on a linear model, the square root of the machine epsilon.
        history: Whether to keep every iterate and its objective, in `info.history`.
        line_search: What shortens the step from `t = 1`. None is `Backtracking()`.

    Examples:
        One step minimises a quadratic.

        >>> import jaxsl as sl
        >>> solver = sl.solvers.Newton(history=True)
        >>> x, info = sl.minimize(lambda x: 2 * (x - 3) ** 2, 0.0, solver=solver)
        >>> [round(float(x), 3) for x in info.history.params[:2]]
        [0.0, 3.0]

    References:
        Boyd and Vandenberghe (2004), *Convex Optimization*, Cambridge University Press, algorithm
        9.5.
    """

    _: KW_ONLY
    line_search: LineSearch | None = None
    max_iter: int = static(default=200)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_line_search(self.line_search)

    def solve(self, problem: FunctionProblem, start: Array) -> tuple[Array, Info]:
        check_hessian_memory(start.size, start, (start, problem))
        evaluate = problem.evaluator(start)
        eps = epsilon(start)
        tol = self.tolerance(gradient_tolerance(start))

        def advance(run: Run, active: Array) -> Run:
            last: _State = run.state
            point = last.point
            hessian = problem.hessian(point.x)
            # direction = -H^-1 g, and decrement = sqrt(g' H^-1 g)
            uphill, off_saddle = descent_solve(hessian, point.gradient)
            direction = -uphill
            decrement = jnp.sqrt(jnp.abs(jnp.vdot(point.gradient, direction)))

            unit = jnp.where(run.n_iter == 0, jnp.minimum(1, decrement), last.unit)
            optimality = safe_divide(decrement, unit)
            is_lost_in_x = decrement <= 4 * eps * jnp.sqrt(jnp.abs(hessian.diagonal()) @ point.x**2)
            is_lost_in_value = decrement <= jnp.sqrt(eps * point.magnitude)
            is_at_floor = is_lost_in_value & (decrement >= last.decrement)
            is_stationary = (optimality <= tol) | is_lost_in_x | is_at_floor

            # x <- x + t direction
            direction += jnp.where(is_stationary, off_saddle, 0)
            line = line_through(evaluate, point, direction)
            trial = (self.line_search or Backtracking()).search(line, jnp.ones_like(unit), active)

            has_escaped = off_saddle.any() & (trial.value < point.value - 4 * eps * point.magnitude)
            status = first_status(
                (~jnp.isfinite(decrement), Status.NONFINITE),
                (is_stationary & ~has_escaped, Status.CONVERGED),
                ((trial.step == 0) & is_lost_in_value, Status.CONVERGED),
                (trial.step == 0, Status.STALLED),
            )
            decrement = jnp.where(has_escaped, jnp.inf, decrement)
            state = _State(trial.point, decrement, jnp.where(unit > 0, unit, 1))
            return run.replace(
                x=trial.point.x,
                value=trial.value,
                optimality=optimality,
                status=status,
                state=state,
            )

        point = evaluate(start)
        run = self.begin(start, point.value)
        state = _State(point, run.optimality, jnp.ones_like(point.value))
        run = iterate(advance, run.replace(state=state), self.max_iter)
        return run.x, run.report()


def check_hessian_memory(side: int, like: Array, varies_with: Any = ()) -> None:
    work = "Newton would factorise a {} Hessian"
    check_matrix_memory(work, side, like.dtype, "use Auto or LBFGS", varies_with=varies_with)
