"""Newton's method in X's precision, for the usual problem.

    H = X' diag(weights * loss'') X + diag(ridge)        x <- x - H^-1 g

Its certificate is a short step from a Hessian that keeps half its digits. That fails if the columns
are nearly dependent or the minimum is at infinity, and then it is quick to give up.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.linalg.cholesky import IN_SMALL_WORK, bare_inverse_root
from jaxsl.linalg.coded_design import CodedDesign
from jaxsl.runtime.batching import select
from jaxsl.runtime.precision import epsilon, tiny, where
from jaxsl.solvers.base import Run
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.newton.checks import certified
from jaxsl.solvers.newton.driver import SHRINK, Criteria, SearchDirection, drive

# Steps toward infinity never shorten, so a run that takes this many is likely separated.
_MAX_STEPS = 20


def quick_newton(problem: LinearProblem, x: Array, tol: ArrayLike, max_iter: int) -> Run:
    """Minimise from `x`. Any status but CONVERGED asks for the careful method."""
    problem = problem.replace(design=problem.design.for_gram().cached())
    eps = epsilon(x)
    # The inverse keeps half its digits. Penalised factors need only two: every level has a column,
    # so they are dependent but for the ridge, along directions that move no score.
    most_inflation: Any = 2 / eps**0.5
    if isinstance(problem.design, CodedDesign):
        is_held = problem.penalty.is_penalised()[int(problem.design.intercept) :].all()
        most_inflation = where(is_held, x.dtype.type(0.01 / eps), most_inflation)

    def method(run: Run, active: Array) -> tuple[Array, Criteria, SearchDirection]:
        last: SearchDirection = run.state
        point, sizes, hessian, scores = problem.evaluate(
            last.x, hessian=problem.block_hessian, rows=lambda scores, _: scores
        )
        point = point._replace(magnitude=sizes.magnitude + point.magnitude)
        inverse = bare_inverse_root(problem.penalised(hessian), IN_SMALL_WORK)
        direction = -inverse.solve(point.gradient.ravel()).reshape(x.shape)
        direction = problem.rows.without_shifts(direction)
        change = sizes.largest_change(scores, problem.moves(direction), problem.weights)
        # Its squares have not vanished.
        is_regular = inverse.diagonal.min() > tiny(x) / eps
        is_regular &= inverse.inflation < most_inflation

        is_accepted = last.accepts(point)
        onward = SearchDirection(point, direction, jnp.ones_like(change))
        search = select(is_accepted, onward, last.shortened())
        criteria = Criteria(
            search.origin.value,
            search.decrement,
            change,
            is_exact=is_accepted,
            gives_up=where(is_accepted, ~is_regular, last.length <= SHRINK**3),
        )
        criteria = certified(problem, criteria, point.x, direction, active & (change <= tol))
        return search.origin.x, criteria, search

    x = problem.rows.without_shifts(x)
    run = Run.start(x, jnp.zeros((), x.dtype), max_iter, keep_history=False)
    run = run.replace(state=SearchDirection.first(x, jnp.full_like(run.value, jnp.inf), x))
    run = drive(method, run, tol, min(max_iter, _MAX_STEPS))
    return run.state.finish(run)
