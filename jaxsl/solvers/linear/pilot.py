"""A start for a large problem, from a fit to a sample of its rows."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.core.model import Task
from jaxsl.linalg.sampling import spread_rows
from jaxsl.runtime.batching import pooled, repeat_while
from jaxsl.runtime.precision import safe_divide
from jaxsl.solvers.line_search import Backtracking
from jaxsl.solvers.linear.metric import Metric, blank_survey, sample_size, survey
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.point import line_through

_MAX_STEPS = 8
_TOLERANCE = 0.1
_LEAST_EVIDENCE = 100


def pilot_fit(problem: LinearProblem, x: Array) -> tuple[Array, Metric, Array]:
    """Take a few Newton steps, under a prior of one row that keeps rare columns from running off.

    Returns the fit, its metric, and whether that metric can stand for all the rows.
    """
    chance, count = _chances(problem), sample_size(problem)
    rows = spread_rows(chance, count)
    shares = safe_divide(problem.shares[rows], chance[rows])
    sample = problem.take(rows, shares / shares.sum())

    def improve(state: tuple[Array, Metric, Array]) -> tuple[Array, Metric, Array]:
        point, metric = survey(sample, state[0], prior=1 / count)
        direction = problem.rows.without_shifts(-metric.solve(point.gradient))
        line = line_through(sample.replace(ridge=metric.ridge).point, point, direction)
        trial = Backtracking().search(line, jnp.ones_like(point.value), point.finite)
        return trial.point.x, metric, state[2] + 1

    def going(state: tuple[Array, Metric, Array]) -> Array:
        x, metric, n_steps = state
        return (n_steps == 0) | (
            (metric.length(x - metric.x) > _TOLERANCE) & (n_steps < _MAX_STEPS)
        )

    x, metric, _ = repeat_while(going, improve, (x, blank_survey(sample, x)[1], jnp.int32(0)))
    # The prior hides an inflation above `count`.
    return x, metric, (metric.evidence >= _LEAST_EVIDENCE) & (metric.inflation <= count / 50)


def _chances(problem: LinearProblem) -> Array:
    """Draw equally from each class, so that a rare one is seen."""
    shares = pooled(problem.shares, unless_batched=(problem.design.values, problem.y))
    if problem.rows.loss.task is Task.REGRESSION:
        return shares
    if problem.rows.loss.task is Task.BINARY:
        positive = problem.y > 0
        totals = jnp.sum(shares, where=positive), jnp.sum(shares, where=~positive)
        return safe_divide(shares, jnp.where(positive, *totals))
    member = problem.y.clip(0)
    return safe_divide(shares, jax.ops.segment_sum(shares, member, problem.rows.n_outputs)[member])
