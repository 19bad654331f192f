"""The tuned path: L-BFGS with curvature from a sample of rows and gradients from all of them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.status import Status
from jaxsl.runtime.batching import only_if, repeat_while
from jaxsl.solvers.line_search import Backtracking
from jaxsl.solvers.linear.metric import Metric, blank_survey, sample_size, survey
from jaxsl.solvers.linear.pilot import pilot_fit
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.loop import Run, first_status, iterate
from jaxsl.solvers.point import Point, line_through
from jaxsl.solvers.secant import Secants

_SECANTS = 10
# Once scores have moved this far, a metric no longer vouches for convergence.
_MAX_DRIFT = 0.5
# Where Newton's method can take over, it is the cheaper way after this many metrics.
_MAX_SURVEYS = 5


class _Memory(NamedTuple):
    point: Point
    metric: Metric
    secants: Secants
    usable: Array
    age: Array
    n_surveys: Array
    last_length: Array


def sampled_descent(
    problem: LinearProblem,
    x: Array,
    begin: Callable[[Array, Array], Run],
    tol: ArrayLike,
    max_iter: int,
    *,
    cold: bool,
    wary: bool,
) -> Run:
    """Minimise from `x`, after a pilot fit on a sample if the start is `cold`.

    A `wary` run stalls as soon as its metric is in doubt, for an exact method to take over.
    """

    def fresh(point: Point, metric: Metric, usable: Array, n_surveys: Array) -> _Memory:
        secants, no_length = Secants.empty(_SECANTS, x), jnp.zeros_like(point.value)
        return _Memory(point, metric, secants, usable, jnp.int32(0), n_surveys, no_length)

    def advance(run: Run, active: Array) -> Run:
        old: _Memory = run.memory
        drifted = old.metric.length(run.x - old.metric.x) > _MAX_DRIFT
        is_stale = ~old.usable | _is_due(old.age, drifted, run.optimality, wary)
        memory = only_if(
            active & is_stale,
            lambda: fresh(*survey(problem, run.x), jnp.array(True), old.n_surveys + 1),
            old,
        )
        point, metric = memory.point, memory.metric
        direction = problem.rows.without_shifts(-memory.secants.solve(point.gradient, metric.solve))
        length = jnp.maximum(metric.length(direction), metric.length(metric.solve(point.gradient)))
        # The last step leaves an error that depends on how fast the steps have been shrinking.
        optimality = length * jnp.where(
            length < memory.last_length, 8 * length / memory.last_length, 8
        ).clip(1)
        converged = (optimality <= tol) & (is_stale | ~drifted)
        in_doubt = wary & (~metric.trusted | (memory.n_surveys > _MAX_SURVEYS))

        line = line_through(problem.point, point, direction)
        searching = active & ~converged & ~in_doubt & point.finite
        trial = Backtracking(shrink=0.25).search(line, jnp.ones_like(run.value), searching)
        status = first_status(
            (~point.finite, Status.NONFINITE),
            (in_doubt, Status.STALLED),
            (converged, Status.CONVERGED),
            (trial.step == 0, Status.STALLED),
        )
        # The last step is too short to be worth another read of the design.
        finished = status == Status.CONVERGED.value
        return run.replace(
            x=jnp.where(finished, point.x + direction, trial.point.x),
            value=trial.value + jnp.where(finished, line.start.slope / 2, 0),
            optimality=optimality,
            status=status,
            memory=memory._replace(
                point=trial.point,
                secants=memory.secants.add(point, trial.point),
                age=memory.age + 1,
                last_length=length,
            ),
        )

    if cold and problem.design.n_rows >= 4 * sample_size(problem):
        piloted, metric, usable = pilot_fit(problem, x)
        point = _first_finite(problem, piloted, x)
        run, usable = begin(point.x, point.value), usable & jnp.all(point.x == piloted)
    else:
        (point, metric), usable = blank_survey(problem, x), jnp.array(False)
        run = begin(x, problem.value(x))
    run = run.replace(memory=fresh(point, metric, usable, jnp.int32(0)))
    return iterate(advance, run, max_iter).replace(memory=None)


def _first_finite(problem: LinearProblem, preferred: Array, fallback: Array) -> Point:
    """A row that the pilot's sample missed can be so far out that it overflows."""

    def attempt(state: tuple[Point, Array]) -> tuple[Point, Array]:
        return problem.point(jnp.where(state[1] == 0, preferred, fallback)), state[1] + 1

    unknown = jax.tree.map(
        lambda a: jnp.full_like(a, jnp.nan), jax.eval_shape(problem.point, fallback)
    )
    start = unknown, jnp.int32(0)
    return repeat_while(
        lambda state: ~state[0].finite & (state[1] < jnp.where(problem.valid, 2, 1)), attempt, start
    )[0]


def _is_due(age: Array, drifted: Array, optimality: Array, wary: bool) -> Array:
    """Whether to rebuild the metric. A run with too many parameters to be wary pays more for it."""
    if wary:
        return (drifted & ((age >= 3) | (optimality < 0.1))) | (age >= 20)
    return drifted & ((age >= 40) | (optimality < 0.1))
