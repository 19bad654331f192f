"""The tuned path: L-BFGS with curvature from a sample of rows and gradients from all of them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.batching import only_if, pooled, repeat_while
from jaxsl.core.model import Task
from jaxsl.core.precision import safe_divide
from jaxsl.core.status import Status
from jaxsl.linalg.sampling import spread_rows
from jaxsl.solvers.line_search import Backtracking
from jaxsl.solvers.linear.metric import Metric, sample_size, survey
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.linear.rows import Sizes
from jaxsl.solvers.loop import Run, first_status, iterate
from jaxsl.solvers.point import Point, line_through
from jaxsl.solvers.secant import Secants

_PILOT_STEPS = 8
_PILOT_TOLERANCE = 0.05
_SECANTS = 10
# The metric is rebuilt when it is this old, or when scores have moved this far since.
_MAX_AGE = 12
_MAX_DRIFT = 0.5
# After this many metrics Newton's method, where it can take over, is the cheaper way.
_MAX_SURVEYS = 5


class _Memory(NamedTuple):
    point: Point
    metric: Metric
    secants: Secants
    age: Array
    n_surveys: Array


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
    if cold and problem.design.n_rows >= 4 * sample_size(problem):
        x = _pilot(problem, x)

    @jax.jit
    def refresh(x: Array, n_surveys: Array) -> _Memory:
        *evaluation, metric = survey(problem, x)
        point = _point(problem, x, *evaluation)
        return _Memory(point, metric, Secants.empty(_SECANTS, x), jnp.int32(0), n_surveys + 1)

    def proposal(memory: _Memory) -> tuple[Array, Array]:
        point, metric = memory.point, memory.metric
        direction = problem.rows.without_shifts(-memory.secants.solve(point.gradient, metric.solve))
        # A quarter of Newton's tolerance, because the last step gains one digit and not four.
        length = jnp.maximum(metric.length(direction), metric.length(metric.solve(point.gradient)))
        return direction, 4 * length

    def advance(run: Run, active: Array) -> Run:
        memory: _Memory = run.memory
        drift = memory.metric.length(run.x - memory.metric.x)
        is_late = (memory.age >= (_MAX_AGE if wary else 4 * _MAX_AGE)) | (run.optimality < 0.1)
        is_stale = (drift > _MAX_DRIFT) & (is_late | (wary & (memory.age >= 3)))
        is_stale |= (memory.n_surveys == 0) | (wary & (memory.age >= 2 * _MAX_AGE))
        memory = only_if(active & is_stale, lambda: refresh(run.x, memory.n_surveys), memory)
        point, metric = memory.point, memory.metric

        direction, optimality = proposal(memory)
        converged = (optimality <= tol) & (is_stale | (drift <= _MAX_DRIFT))
        in_doubt = wary & (~metric.trusted | (memory.n_surveys > _MAX_SURVEYS))
        line = line_through(lambda x: _point(problem, x, *problem.evaluate(x)), point, direction)
        searching = active & ~converged & ~in_doubt & point.finite
        trial = Backtracking(shrink=0.25).search(line, jnp.ones_like(run.value), searching)
        status = first_status(
            (in_doubt & problem.valid, Status.STALLED),
            (~point.finite, Status.STALLED if wary else Status.NONFINITE),
            (converged, Status.CONVERGED),
            (trial.step == 0, Status.STALLED),
        )
        # The last step is too short to be worth another read of the design.
        finished = status == Status.CONVERGED.value
        secants = memory.secants.add(point, trial.point)
        return run.replace(
            x=jnp.where(finished, point.x + direction, trial.point.x),
            value=trial.value + jnp.where(finished, line.start.slope / 2, 0),
            optimality=optimality,
            status=status,
            memory=memory._replace(point=trial.point, secants=secants, age=memory.age + 1),
        )

    # The first survey happens inside the loop, so that it is compiled once.
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(refresh, x, jnp.int32(0)))
    run = begin(x, jnp.zeros_like(x[0, 0]) * x.sum())
    if run.history is not None or max_iter == 0:
        run = begin(x, problem.value(x))
    return iterate(advance, run.replace(memory=blank), max_iter).replace(memory=None)


def _point(problem: LinearProblem, x: Array, value: Array, gradient: Array, sizes: Sizes) -> Point:
    return Point(x, value, gradient, sizes.value + problem.penalty(x), jnp.zeros_like(value))


def _pilot(problem: LinearProblem, x: Array) -> Array:
    """A few Newton steps on a sample, with a prior that keeps its rare columns from running off."""
    chance = _pilot_chances(problem)
    rows = spread_rows(chance, sample_size(problem))
    shares = safe_divide(problem.shares[rows], chance[rows])
    sample = problem.take(rows, shares / shares.sum())
    diagonal = survey(sample, x)[-1].diagonal.mean(axis=1)
    prior = diagonal.at[: int(problem.design.intercept)].set(0) / len(rows)
    sample = sample.replace(ridge=sample.ridge + prior)

    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, _, count = state
        *evaluation, metric = survey(sample, x)
        point = _point(sample, x, *evaluation)
        direction = problem.rows.without_shifts(-metric.solve(point.gradient))
        line = line_through(lambda x: _point(sample, x, *sample.evaluate(x)), point, direction)
        trial = Backtracking().search(line, jnp.ones_like(point.value), point.finite)
        return trial.point.x, metric.length(trial.point.x - x), count + 1

    return repeat_while(
        lambda state: (state[1] > _PILOT_TOLERANCE) & (state[2] < _PILOT_STEPS),
        improve,
        (x, jnp.full_like(x[0, 0], jnp.inf), jnp.int32(0)),
    )[0]


def _pilot_chances(problem: LinearProblem) -> Array:
    """Draw equally from each class, so that a rare one is seen."""
    shares = pooled(problem.shares, unless_batched=(problem.design.values, problem.y))
    if problem.rows.loss.task is Task.REGRESSION:
        return shares
    member = problem.y.astype(jnp.int32).clip(0)
    totals = jax.ops.segment_sum(shares, member, max(2, problem.rows.n_outputs))
    return safe_divide(shares, totals[member])
