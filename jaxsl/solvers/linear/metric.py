"""An estimate of a linear problem's Hessian: an exact diagonal, and correlations from a sample."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.linalg.cholesky import InverseRoot, equilibrate, inverse_root
from jaxsl.linalg.design import Design
from jaxsl.linalg.sampling import spread_rows
from jaxsl.runtime.batching import pooled
from jaxsl.runtime.precision import epsilon, safe_divide
from jaxsl.solvers.function import MAX_DENSE_HESSIAN
from jaxsl.solvers.linear.problem import LinearProblem, with_offset
from jaxsl.solvers.linear.room import require_block_room
from jaxsl.solvers.linear.rows import Sizes
from jaxsl.solvers.point import Point

# With more parameters than this, the classes get a block each and are not coupled.
_MAX_COUPLED = 1024
_SHIFT_ROUNDINGS = 100
_MAX_GRAM_PRODUCTS = 2**32


class Metric(NamedTuple):
    """The Hessian as it was at `x`.

    Attributes:
        factors: one for all the parameters, one for each output, or None for the diagonal alone.
        reach: for each parameter, the size of its column on the rows that inform it, relative to
            a change in score that matters.
        evidence: how many rows, in effect, inform the parameter that has the fewest.
    """

    x: Array
    ridge: Array
    diagonal: Array
    factors: InverseRoot | None
    reach: Array
    evidence: Array

    @property
    def inflation(self) -> Array:
        return jnp.array(jnp.inf) if self.factors is None else self.factors.inflation.max()

    @property
    def trusted(self) -> Array:
        """Whether every direction has curvature that the shift does not swamp."""
        return self.inflation * _SHIFT_ROUNDINGS * epsilon(self.x) < 0.1

    def solve(self, gradient: Array) -> Array:
        if self.factors is None:
            return safe_divide(gradient, self.diagonal)
        if len(self.factors.root) == 1:
            return jax.vmap(InverseRoot.solve)(self.factors, gradient.reshape(1, -1)).reshape(
                gradient.shape
            )
        return jax.vmap(InverseRoot.solve, (0, 1), 1)(self.factors, gradient)

    def length(self, step: Array) -> Array:
        return jnp.max(jnp.abs(step) * self.reach)


def sample_size(problem: LinearProblem) -> int:
    return max(4096, 100 * problem.design.n_columns)


def survey(problem: LinearProblem, x: Array, prior: float = 0.0) -> tuple[Point, Metric]:
    """`problem.point(x)` and the metric there, in one read of the design.

    `prior` adds that fraction of each column's own curvature to the ridge penalty.
    """

    def visit(block: Design, shares: Array, rows: Any) -> tuple[Any, Array]:
        y, offset = rows
        scores = with_offset(block.matvec(x), offset)
        terms = problem.rows.terms(scores, y, shares)
        weight = jnp.maximum(terms.diagonal, 0)
        moments = block.absolute_moment(weight, 1), block.absolute_moment(weight, 2)
        sizes = Sizes.of(terms, scores, shares)
        return (terms.value.sum(), block.rmatvec(terms.slope), sizes, moments), weight

    totals, weight = problem.design.scan(visit, problem.shares, (problem.y, problem.offset))
    loss, gradient, sizes, (first_moment, second_moment) = totals
    extra = prior * second_moment.mean(axis=1).at[: int(problem.design.intercept)].set(0)
    problem = problem.replace(ridge=problem.ridge + extra)
    ridge = jnp.broadcast_to(problem.ridge[:, None], x.shape)
    size = safe_divide(second_moment, first_moment)
    typical_weight = safe_divide(jnp.sum(weight**2, axis=0), weight.sum(axis=0))
    metric = Metric(
        x,
        ridge=problem.ridge,
        diagonal=second_moment + ridge,
        factors=_factors(problem, x, weight, second_moment, ridge),
        reach=safe_divide(size, sizes.score_unit),
        evidence=safe_divide(first_moment, size * typical_weight[None]).min(),
    )
    return problem.penalised(x, loss, gradient, sizes), metric


def blank_survey(problem: LinearProblem, x: Array) -> tuple[Point, Metric]:
    """Zeros for a loop to start from, so that the survey inside it is the only one compiled."""
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(survey, problem, x))


def _factors(
    problem: LinearProblem, x: Array, weight: Array, moment: Array, ridge: Array
) -> InverseRoot | None:
    n_columns, n_outputs = problem.shape
    if n_columns > MAX_DENSE_HESSIAN:
        return None
    if n_outputs > 1 and problem.n_parameters <= _MAX_COUPLED:
        factor = _factor(_coupled_gram(problem, x, weight), moment.ravel(), ridge.ravel())
        return jax.tree.map(lambda leaf: leaf[None], factor)
    require_block_room(problem)
    affordable = _MAX_GRAM_PRODUCTS // n_columns**2
    count = max(min(sample_size(problem) // n_outputs, affordable), 8 * n_columns)

    def one_output(columns: tuple[Array, Array, Array]) -> InverseRoot:
        return _factor(_sample_gram(problem, columns[0], count), *columns[1:])

    return lax.map(one_output, (weight.T, moment.T, ridge.T))


def _shared(problem: LinearProblem, weight: Array) -> Array:
    """One set of row weights for a batch of fits to the same data, so one Gram serves them all."""
    return pooled(weight / weight.sum(), unless_batched=(problem.design.values, problem.y))


def _sample_gram(problem: LinearProblem, weight: Array, count: int) -> Array:
    design, weight = problem.design, _shared(problem, weight)
    if design.n_rows > count:
        design, weight = design.take(spread_rows(weight, count)), jnp.ones(count, weight.dtype)
    return design.for_gram().total(lambda block, w, _: block.gram(w), weight)


def _coupled_gram(problem: LinearProblem, x: Array, weight: Array) -> Array:
    if len(weight) > sample_size(problem):
        chance = _shared(problem, weight.sum(axis=1))
        rows = spread_rows(chance, sample_size(problem))
        problem = problem.take(rows, safe_divide(problem.shares[rows], chance[rows]))

    def visit(block: Design, shares: Array, rows: Any) -> Array:
        terms = problem.rows.terms(with_offset(block.matvec(x), rows[1]), rows[0], shares)
        return block.block_gram(problem.rows.pin_shifts(terms.curvature))

    return problem.design.total(visit, problem.shares, (problem.y, problem.offset))


def _factor(gram: Array, moment: Array, ridge: Array) -> InverseRoot:
    """Give the sample's correlations the exact diagonal. A column it missed stands alone."""
    correlation = jnp.fill_diagonal(equilibrate(gram)[0], 1, inplace=False)
    size = jnp.sqrt(moment)
    hessian = correlation * size[:, None] * size[None] + jnp.diag(ridge)
    return inverse_root(hessian, _SHIFT_ROUNDINGS * epsilon(gram))
