"""A first-order solver on a linear problem, and the check of its answer by Newton's method.

A gradient is small on the way to infinity too, and beside a high-leverage row. So Newton's step
must be short as well, and where it is not, Newton's method finishes the fit.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.core.status import RUNNING, Info, Status, first_status, translated
from jaxsl.linalg.basis import column_scales, find_basis
from jaxsl.runtime.batching import select
from jaxsl.runtime.precision import inner, nan_unless, safe_divide, tiny, where
from jaxsl.solvers.base import Report, Run, gradient_tolerance
from jaxsl.solvers.first_order import FirstOrder
from jaxsl.solvers.function import MAX_DENSE_HESSIAN, Point
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.newton.careful import careful_newton
from jaxsl.solvers.newton.checks import can_separate
from jaxsl.solvers.newton.truncated import truncated_newton

# Newton's step may move a score by this many times the solver's tolerance.
_SLACK = 100
_MAX_NEWTON_STEPS = 200


def descend(solver: FirstOrder, problem: LinearProblem, init: Array | None) -> tuple[Array, Info]:
    """Step in the user's coordinates, or in whitened ones if the solver `whitens`.

    Optimality is the gradient on scaled columns, so that small units cannot pass for convergence.
    """
    design = problem.design
    columns = design, problem.weights, problem.penalty.quadratic()
    if not solver.whitens:
        scale = column_scales(*columns)[:, None]
        first = jnp.zeros(problem.shape, design.dtype) if init is None else problem.to_user(init)
        maps: Any = problem.from_user, problem.gradient_to_user, nan_unless(problem.valid, first)
    elif design.n_columns <= MAX_DENSE_HESSIAN:
        basis = find_basis(*columns)
        first = basis.to_white(problem.textbook_start(init))
        maps = basis.whitener.__matmul__, basis.whitener.T.__matmul__, first
    else:
        scale = column_scales(*columns)[:, None]
        maps = scale.__mul__, scale.__mul__, safe_divide(problem.textbook_start(init), scale)
    to_problem, transposed, start = maps

    @jax.jit  # Traced once for the start and for the loop.
    def with_size(coordinates: Array) -> tuple[Point, Array]:
        point = problem.gradient_at(to_problem(coordinates))
        gradient = transposed(point.gradient)
        scaled = gradient if solver.whitens else scale * point.gradient
        norm = jnp.sqrt(inner(scaled, scaled))
        return point._replace(x=coordinates, gradient=gradient, optimality=norm), point.optimality

    # In an exact fit the rows' gradients vanish, so they count as at least a share of their first.
    least = with_size(start)[1] / _SLACK + tiny(start)

    def evaluate(coordinates: Array) -> Point:
        point, typical = with_size(coordinates)
        return point._replace(optimality=point.optimality / (typical + least))

    run = solver.descend(evaluate, start)
    run = run.replace(x=to_problem(run.x), history=translated(run.history, to_problem))
    return _checked(solver, problem, run) if problem.rows.loss.smooth else (run.x, run.report())


def _checked(solver: FirstOrder, problem: LinearProblem, run: Run) -> tuple[Array, Info]:
    """A run that was cut short keeps its iterate, and learns only whether there is a minimum."""
    has_ended = (run.status == Status.CONVERGED.value) | (run.status == Status.STALLED.value)
    tol = _SLACK * (gradient_tolerance(run.x) + solver.tolerance(0))
    max_iter = _MAX_NEWTON_STEPS if can_separate(problem) else 1 + has_ended * _MAX_NEWTON_STEPS
    begun = Run(run.x, run.value, run.optimality, jnp.int32(RUNNING), jnp.int32(0), None)
    if problem.n_parameters <= MAX_DENSE_HESSIAN:
        x, newton = careful_newton(problem, begun, tol, max_iter, least_norm=solver.whitens)
    else:
        end = truncated_newton(problem, begun, tol, max_iter)
        x, newton = end.x, Report.of(end.x, end.report())

    is_confirmed = newton.converged & (newton.n_iter == 1)
    status = first_status(
        (newton.status == Status.SEPARATED.value, Status.SEPARATED),
        # A fixed step has no stall of its own, though rounding may keep it from the tolerance.
        (is_confirmed & run.state.is_idle, Status.CONVERGED),
        otherwise=where(has_ended, newton.status, run.status),
    )
    own = run.x, run.value, jnp.zeros_like(x)
    x, value, rest = select(has_ended & ~is_confirmed, (x, newton.objective, newton.remainder), own)
    info = run.replace(x=x, value=value, status=status).report(newton.rank)
    return x, Report(**vars(info), remainder=rest)
