"""Newton's method, for any smooth function. `careful.py` has its form for a linear model."""

from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsl.core.pytree import static
from jaxsl.core.status import Info
from jaxsl.linalg.indefinite import descent_solve
from jaxsl.runtime.limits import check_matrix_memory
from jaxsl.runtime.precision import epsilon, safe_divide
from jaxsl.solvers.backtracking import Backtracking
from jaxsl.solvers.base import Iterative, Run, gradient_tolerance
from jaxsl.solvers.function import FunctionProblem, Point
from jaxsl.solvers.line_search import LineSearch, line_through, require_line_search
from jaxsl.solvers.newton.driver import Criteria, drive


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

        def method(run: Run, active: Array) -> tuple[Array, Criteria, tuple[Point, Array]]:
            point, unit = run.state
            hessian = problem.hessian(point.x)
            # direction = -H^-1 g, and decrement = g' H^-1 g
            uphill, off_saddle = descent_solve(hessian, point.gradient)
            decrement = jnp.abs(jnp.vdot(point.gradient, uphill))
            # Its root is measured against 1, or against the first if that is smaller.
            unit = jnp.where(unit > 0, unit, jnp.minimum(1, jnp.sqrt(decrement)))
            optimality = safe_divide(jnp.sqrt(decrement), unit)
            rounding = eps * point.magnitude + (4 * eps) ** 2 * abs(hessian.diagonal()) @ point.x**2

            # x <- x + t direction
            direction = jnp.where((optimality <= tol) | (decrement <= rounding), off_saddle, 0)
            line = line_through(evaluate, point, direction - uphill)
            trial = (self.line_search or Backtracking()).search(line, jnp.ones_like(unit), active)
            has_escaped = off_saddle.any() & (trial.value < point.value - 4 * eps * point.magnitude)
            figures = trial.value, decrement, optimality, trial.step == 0, rounding
            criteria = Criteria(*figures, change=0, is_exact=~has_escaped)
            return trial.point.x, criteria, (trial.point, unit)

        point = evaluate(start)
        run = self.begin(start, point.value).replace(state=(point, jnp.zeros_like(point.value)))
        run = drive(method, run, tol, self.max_iter)
        return run.x, run.report()


def check_hessian_memory(side: int, like: Array, varies_with: Any = ()) -> None:
    work = "Newton would factorise a {} Hessian"
    check_matrix_memory(work, side, like.dtype, "use Auto or LBFGS", varies_with=varies_with)
