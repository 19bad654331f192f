"""A preconditioner for tall data: the Hessian's exact diagonal, and a sample's correlations."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.model import Task
from jaxsl.linalg.cholesky import IN_LONG_WORK, InverseRoot, equilibrate, inverse_root
from jaxsl.linalg.design import Design
from jaxsl.linalg.sampling import spread_rows
from jaxsl.runtime.batching import pooled
from jaxsl.runtime.limits import check_memory
from jaxsl.runtime.precision import epsilon, safe_divide
from jaxsl.solvers.function import MAX_DENSE_HESSIAN, Point
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.linear.rows import SCORE_SHARE, Sizes, Terms

# With 100 rows for each column, a sample's Hessian is right to about a fifth in every direction.
_ROWS_PER_COLUMN = 100
LEAST_ROWS = 4096
# A sample stands for a column if it has this many rows that inform it.
LEAST_INFORMING = 100
# With more parameters than this, the classes get a block each and are not coupled.
_MAX_COUPLED = 1024
# About a tenth of a second's work on two cores.
_MAX_GRAM_PRODUCTS = 2**32
# The diagonal is raised by this many roundings, and may be at most a tenth of any curvature.
SHIFT_ROUNDINGS = 100
MOST_SHIFT = 0.1
# Steps shrink only linearly, so the tolerance allows less than Newton's for the scores' rounding.
_SCORE_SHARE = SCORE_SHARE / 10
# A batch's shared correlations mislead an entry if they understate a variance by more than this.
_MOST_UNDERSTATED = 4
# To see so large a factor, each entry needs only a sample this many times smaller.
_CHECK_THINNING = 5
# Each entry weighs a copy of that sample, so many rows at a time.
_OWN_ROWS = 128


class Preconditioner(NamedTuple):
    """An estimate of the Hessian, as it was at `x`.

    Attributes:
        prior: what was added to each column's ridge.
        factors: one for all the parameters, one for each output, or None for the diagonal alone.
        unit: a change in score that matters.
        reach: for each parameter, the size of its column on the rows that inform it, relative to
            `unit`.
        spread: likewise, its root mean square.
        n_informing: how many rows, in effect, inform the parameter that has the fewest.
    """

    x: Array
    prior: Array
    diagonal: Array
    factors: InverseRoot | None
    unit: Array
    reach: Array
    spread: Array
    n_informing: Array

    @property
    def inflation(self) -> Array:
        return jnp.array(jnp.inf) if self.factors is None else self.factors.inflation

    @property
    def variances(self) -> Array:
        """The diagonal of the inverse."""
        if self.factors is None:
            return safe_divide(jnp.ones_like(self.diagonal), self.diagonal)
        return jnp.sum(self.factors.root**2, axis=1)

    def solve(self, gradient: Array) -> Array:
        if self.factors is None:
            return safe_divide(gradient, self.diagonal)
        if len(self.factors.root) == 1:
            flat = jax.vmap(InverseRoot.solve)(self.factors, gradient.reshape(1, -1))
            return flat.reshape(gradient.shape)
        return jax.vmap(InverseRoot.solve, (0, 1), 1)(self.factors, gradient)

    def size_of(self, step: Array) -> Array:
        return jnp.max(jnp.abs(step) * self.reach)


def sample_of(problem: LinearProblem, count: int) -> LinearProblem:
    """Rows that a batch shares, under each entry's own weights."""
    chance = _balanced_chances(problem)
    rows = spread_rows(chance, count)
    weights = safe_divide(problem.weights[rows], chance[rows])
    return problem.take(rows, weights / weights.sum())


def sample_share(problem: LinearProblem) -> Array:
    """How much of the data the sample is worth: its size over Kish's effective number of rows."""
    chance = _balanced_chances(problem)
    return sample_size(problem) * jnp.sum(chance * chance) / chance.sum() ** 2


def _balanced_chances(problem: LinearProblem) -> Array:
    """Draw equally from each class, so that a rare one is seen."""
    weights = pooled(problem.weights, unless_batched=(problem.design.values, problem.y))
    if problem.rows.loss.task is Task.REGRESSION:
        return weights
    if problem.rows.loss.task is Task.BINARY:
        positive = problem.y > 0
        totals = jnp.sum(weights, where=positive), jnp.sum(weights, where=~positive)
        return safe_divide(weights, jnp.where(positive, *totals))
    member = problem.y.clip(0)
    return safe_divide(weights, jax.ops.segment_sum(weights, member, problem.shape[1])[member])


def sample_size(problem: LinearProblem) -> int:
    return max(LEAST_ROWS, _ROWS_PER_COLUMN * problem.design.n_columns)


def _unit(sizes: Sizes) -> Array:
    return safe_divide(sizes.gradient, sizes.curvature) + _SCORE_SHARE * sizes.score


def _curvatures(_: Array | None, terms: Terms) -> Array:
    return jnp.maximum(terms.diagonal, 0)


def is_coupled(problem: LinearProblem) -> bool:
    return problem.rows.n_outputs > 1 and problem.n_parameters <= _MAX_COUPLED


# Traced once for its shapes and for the loop.
@functools.partial(jax.jit, static_argnums=2)
def estimate_hessian(
    problem: LinearProblem, x: Array, has_prior: bool
) -> tuple[Point, Preconditioner]:
    """The point at `x` and a preconditioner there, in one read of the design.

    The prior adds one row's curvature to each column's ridge in the preconditioner.
    """

    def moments(block: Design, terms: Terms) -> list[Array]:
        return [block.absolute_moment(_curvatures(None, terms), power) for power in (1, 2)]

    point, sizes, (first_moment, second_moment), weight = problem.evaluate(x, moments, _curvatures)
    size = safe_divide(second_moment, first_moment)
    typical_weight = safe_divide(jnp.sum(weight**2, axis=0), weight.sum(axis=0))[None]
    n_informing = safe_divide(first_moment, size * typical_weight)
    extra = jnp.zeros_like(x[:, 0])
    if has_prior:
        # A share of a rare column's own curvature would be too little to hold it.
        is_rare = n_informing < LEAST_INFORMING
        one_row = jnp.where(is_rare, size * size * typical_weight, second_moment / len(weight))
        extra = one_row.mean(axis=1).at[: int(problem.design.intercept)].set(0)
    ridge = jnp.broadcast_to((problem.penalty.quadratic() + extra)[:, None], x.shape)
    return point, Preconditioner(
        x,
        prior=extra,
        diagonal=second_moment + ridge,
        factors=_factors(problem, x, weight, second_moment, ridge),
        unit=_unit(sizes),
        reach=safe_divide(size, _unit(sizes)),
        spread=jnp.sqrt((second_moment + ridge) * x.shape[1] / sizes.curvature),
        n_informing=n_informing.min(),
    )


def blank_preconditioner(problem: LinearProblem, x: Array, has_prior: bool) -> Preconditioner:
    """Zeros for a loop to start from, so that the estimate inside it is the only one compiled."""
    return jax.tree.map(jnp.zeros_like, estimate_hessian.eval_shape(problem, x, has_prior)[1])


def _factors(
    problem: LinearProblem,
    x: Array,
    weight: Array,
    moment: Array,
    ridge: Array,
    shares: bool = True,
) -> InverseRoot | None:
    n_columns, n_outputs = problem.shape
    if n_columns > MAX_DENSE_HESSIAN:
        return None
    if is_coupled(problem):
        factor = _factor(_coupled_gram(problem, x, weight), moment.ravel(), ridge.ravel())
        return jax.tree.map(lambda leaf: leaf[None], factor)
    work = "The fit would hold {} Hessians"
    shape = n_outputs, n_columns, n_columns
    check_memory(work, shape, problem.design.dtype, "use solver=LBFGS(), or LDA", copies=2)
    affordable = _MAX_GRAM_PRODUCTS // n_columns**2
    count = max(min(sample_size(problem) // n_outputs, affordable), 8 * n_columns)

    def gram_of(own: Array) -> Array:
        design = problem.design.for_gram() if shares else problem.design.in_blocks_of(_OWN_ROWS)
        return _sample_gram(design, _shared(problem, own) if shares else own, count)

    # In one loop, OpenBLAS's idle threads would spin while XLA's formed the next Gram matrix.
    grams = lax.map(gram_of, weight.T)
    return lax.map(lambda own: _factor(*own), (grams, moment.T, ridge.T))


def _shared(problem: LinearProblem, weight: Array) -> Array:
    """One set of row weights for a batch of fits to the same data, so one Gram serves them all."""
    return pooled(weight / weight.sum(), unless_batched=(problem.design.values, problem.y))


def _sample_gram(design: Design, weight: Array, count: int) -> Array:
    if design.n_rows > count:
        design = design.take(spread_rows(weight, count))
        weight = jnp.ones(count, weight.dtype)
    return design.total(lambda block, w, _: block.gram(w), weight)


def _coupled_gram(problem: LinearProblem, x: Array, weight: Array) -> Array:
    if len(weight) > sample_size(problem):
        chance = _shared(problem, weight.sum(axis=1))
        rows = spread_rows(chance, sample_size(problem))
        problem = problem.take(rows, safe_divide(problem.weights[rows], chance[rows]))
    return problem.evaluate(x, problem.block_hessian).hessian


def _factor(gram: Array, moment: Array, ridge: Array) -> InverseRoot:
    """Give the sample's correlations the exact diagonal. A column it missed stands alone."""
    correlation = jnp.fill_diagonal(equilibrate(gram)[0], 1, inplace=False)
    size = jnp.sqrt(moment)
    hessian = correlation * size[:, None] * size[None] + jnp.diag(ridge)
    return inverse_root(hessian, SHIFT_ROUNDINGS * epsilon(gram), IN_LONG_WORK)


def is_misled(problem: LinearProblem, shared: Preconditioner) -> Array:
    """Whether this entry of a batch knows some parameter far less well than `shared` says.

    Rows that only other entries weigh can lend their shared correlations a curvature that it lacks.
    """
    sample = sample_of(problem, sample_size(problem) // _CHECK_THINNING)
    weight = sample.evaluate(shared.x, rows=_curvatures).rows
    ridge = jnp.broadcast_to((problem.penalty.quadratic() + shared.prior)[:, None], shared.x.shape)
    moment = jnp.maximum(shared.diagonal - ridge, 0)
    own = shared._replace(factors=_factors(sample, shared.x, weight, moment, ridge, shares=False))
    return ~jnp.all(own.variances <= _MOST_UNDERSTATED * shared.variances)
