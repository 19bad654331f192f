"""Running a general first-order solver on a linear problem."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.core.status import Info, Status, translated
from jaxsl.linalg.basis import column_scales, find_basis
from jaxsl.runtime.batching import only_if
from jaxsl.runtime.precision import epsilon, safe_divide
from jaxsl.solvers.function import MAX_DENSE_HESSIAN
from jaxsl.solvers.line_search import Backtracking
from jaxsl.solvers.linear.newton import exact_newton
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.linear.separation import can_separate, with_separation
from jaxsl.solvers.loop import Run, first_status
from jaxsl.solvers.point import Evaluate, Point

Map = Callable[[Array], Array]
_DIAGNOSIS_STEPS = 100
_NEARBY = 1 / 16


def descend_in_coordinates(
    descend: Callable[[Evaluate, Array], Run],
    problem: LinearProblem,
    init: Array | None,
    *,
    whiten: bool,
) -> tuple[Array, Info]:
    """Step in the user's coordinates or in whitened ones.

    Either way, optimality is the correlation of the rows' slopes with the whitened columns, so
    that small units cannot pass for convergence.
    """
    from_white, to_white, rank = _whitening(problem)
    to_problem, from_problem = (
        (from_white, to_white) if whiten else (problem.from_user, problem.to_user)
    )

    def evaluate(coordinates: Array) -> Point:
        x, pull_back = jax.vjp(to_problem, coordinates)
        point, sizes = problem.evaluate(x)
        whitened = jnp.linalg.norm(*jax.linear_transpose(from_white, x)(point.gradient))
        optimality = safe_divide(whitened, sizes.typical_slope)
        (gradient,) = pull_back(point.gradient)
        return point._replace(x=coordinates, gradient=gradient, optimality=optimality)

    run = descend(evaluate, from_problem(problem.textbook_start(init)))
    history = translated(run.history, to_problem)
    run = _diagnosed(problem, run.replace(x=to_problem(run.x), history=history))
    return run.x, run.report(rank)


def _whitening(problem: LinearProblem) -> tuple[Map, Map, Array | None]:
    """Maps from and to orthonormal columns (only scaled ones, if there are too many); the rank."""
    design, shares, ridge = problem.design, problem.shares, problem.ridge
    if design.n_columns > MAX_DENSE_HESSIAN:
        scale = column_scales(design, shares, ridge)[:, None]
        return lambda u: scale * u, lambda x: safe_divide(x, scale), None
    basis = find_basis(design, shares, ridge)
    return lambda u: basis.whitener @ u, basis.to_white, basis.rank


def _diagnosed(problem: LinearProblem, run: Run) -> Run:
    """Let Newton's method look, as a small gradient can mean separation or a far-off row too."""
    if not can_separate(problem) or problem.n_parameters > MAX_DENSE_HESSIAN:
        return with_separation(problem, run)

    def probe() -> Array:
        x = problem.informed_start(None)
        start = Run.start(x, problem.value(x), _DIAGNOSIS_STEPS, keep_history=False)
        end, _ = exact_newton(problem, start, Backtracking(), epsilon(x) ** 0.5, _DIAGNOSIS_STEPS)
        # Only a little way toward Newton's answer, since that may be another local minimum.
        gain = run.value - problem.value(run.x + _NEARBY * (end.x - run.x))
        allowed = _NEARBY * (10 * run.optimality + epsilon(x) ** 0.5) * jnp.abs(run.value)
        return first_status(
            (end.status == Status.SEPARATED.value, Status.SEPARATED),
            ((run.status == Status.CONVERGED.value) & (gain > allowed), Status.STALLED),
            otherwise=run.status,
        )

    # After the descent, so that devices never exchange totals for two loops at once.
    return run.replace(status=only_if(jnp.isfinite(run.value), probe, run.status))
