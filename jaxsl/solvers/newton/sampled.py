"""The method for tall data: L-BFGS, with gradients from all the rows and curvature from a sample.

    x <- x - B g,        B = the L-BFGS update of (the sample's Hessian)^-1

A pilot fit to the sample gives the start and the first preconditioner. A later one takes its
diagonal from all the rows, and only its correlations from a sample.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.core.model import Task
from jaxsl.core.status import Status
from jaxsl.linalg.cholesky import IN_LONG_WORK, InverseRoot, equilibrate, inverse_root
from jaxsl.linalg.design import Design
from jaxsl.linalg.leverage import inflates_variance, largest_entries
from jaxsl.linalg.sampling import spread_rows
from jaxsl.penalties.separable import Ridge
from jaxsl.runtime.batching import is_batched, only_if, pooled, select
from jaxsl.runtime.contexts import for_one_eager_fit
from jaxsl.runtime.limits import check_memory
from jaxsl.runtime.placement import on_cpu
from jaxsl.runtime.precision import epsilon, nan_unless, safe_divide
from jaxsl.runtime.tiles import tile_size
from jaxsl.solvers.base import Iterative, Run, score_tolerance
from jaxsl.solvers.function import MAX_DENSE_HESSIAN, Point
from jaxsl.solvers.lbfgs import Secants
from jaxsl.solvers.linear.problem import LinearProblem, with_offset
from jaxsl.solvers.linear.rows import SCORE_SHARE, Sizes, Terms, relative_change
from jaxsl.solvers.newton.checks import certified, stalled_if
from jaxsl.solvers.newton.driver import SHRINK, Criteria, SearchDirection, drive

# With 100 rows for each column, a sample's Hessian is right to about a fifth in every direction.
_ROWS_PER_COLUMN = 100
_LEAST_ROWS = 4096
# With more parameters than this, the classes get a block each and are not coupled.
_MAX_COUPLED = 1024
# About a tenth of a second's work on two cores.
_MAX_GRAM_PRODUCTS = 2**32
# The diagonal is raised by this many roundings, and may be at most a tenth of any curvature.
_SHIFT_ROUNDINGS = 100
_MOST_SHIFT = 0.1

# The pilot need be no nearer its own minimum than that is to the minimum on all the rows.
_PILOT_STEPS = 10
_PILOT_TOLERANCE = 0.1
# Its Hessian is used again if this many rows inform every parameter, and every direction has about
# half as many.
_LEAST_INFORMING = 100

_SECANTS = 10
# Once scores have moved this far, a preconditioner no longer vouches for convergence.
_MAX_DRIFT = 0.5
# A step of L-BFGS can fall short of the minimum by about this factor.
_SHORTFALL = 8
# The largest entry of a normal column is a few times its usual size, and this is allowed for.
_USUAL_TAIL = 8
# Steps shrink only linearly, so the tolerance allows less than Newton's for the scores' rounding.
_SCORE_SHARE = SCORE_SHARE / 10
# Rows that a sample may miss can hide a direction by no more than this factor.
_MAX_INFLATION = 30


class _Limits(NamedTuple):
    """When to estimate the Hessian again, and when to give up.

    Attributes:
        drifted_age, age: the most steps with one estimate, if the scores have drifted and if not.
    """

    drifted_age: int
    age: float
    n_estimates: float
    shortest: float


# Newton's method is the cheaper way after five estimates, or a step that fails four times over.
_WITH_FALLBACK = _Limits(drifted_age=3, age=20, n_estimates=5, shortest=SHRINK**4)
# A batch shares its sample's correlations, which mislead once its entries' curvatures part ways.
_MOST_SHARED_ESTIMATES = 2
# They mislead an entry if they understate a parameter's variance by more than this factor.
_MOST_UNDERSTATED = 4
# To see so large a factor, each entry needs only a sample this many times smaller.
_CHECK_THINNING = 5
# Each entry weighs a copy of that sample, so many rows at a time.
_OWN_ROWS = 128
# Without a Newton fallback the preconditioner is costly, so it is rebuilt less often.
_ALONE = _Limits(drifted_age=40, age=jnp.inf, n_estimates=jnp.inf, shortest=SHRINK**40)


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


class _Estimate(NamedTuple):
    """A preconditioner, the secants gathered since, and how many steps have used it."""

    preconditioner: Preconditioner
    secants: Secants
    age: Array
    number: Array
    last_size: Array


class _State(NamedTuple):
    search: SearchDirection
    estimate: _Estimate
    is_usable: Array
    optimality: Array


def sampled_lbfgs(solver: Iterative, problem: LinearProblem, start: Any, has_fallback: bool) -> Run:
    """A run that `has_fallback` stalls as soon as its preconditioner is in doubt."""
    x = problem.informed_start(start)
    tol = score_tolerance(solver, x)
    if not _is_coupled(problem):
        problem = problem.replace(design=problem.design.for_gradients())
    limits = _WITH_FALLBACK if has_fallback else _ALONE
    most_estimates: ArrayLike = limits.n_estimates
    if has_fallback:
        is_shared = is_batched(problem.weights[0] + problem.penalty.quadratic()[-1])
        most_estimates = jnp.where(is_shared, _MOST_SHARED_ESTIMATES, most_estimates)
    largest = largest_entries(problem.design, problem.weights)

    def fresh(preconditioner: Preconditioner, number: Array) -> _Estimate:
        secants = Secants.empty(_SECANTS, x)
        return _Estimate(preconditioner, secants, jnp.int32(0), number, jnp.zeros((), x.dtype))

    def method(run: Run, active: Array) -> tuple[Array, Criteria, _State]:
        last: _State = run.state
        point = problem.read_alone(_point, Design.for_one_vector, last.search.x)
        is_accepted = last.search.accepts(point)
        is_first = last.search.decrement == 0
        old = last.estimate
        secants = select(is_first, old.secants, old.secants.add(last.search.origin, point))

        has_drifted = old.preconditioner.size_of(point.x - old.preconditioner.x) > _MAX_DRIFT
        is_late = (old.age >= limits.drifted_age) | (last.optimality < _PILOT_TOLERANCE)
        is_stale = ~last.is_usable | (has_drifted & is_late) | (old.age >= limits.age)
        estimate = only_if(
            active & is_accepted & is_stale,
            lambda: fresh(_estimate_hessian(problem, point.x, 0.0)[1], old.number + 1),
            old._replace(secants=secants),
        )
        preconditioner = estimate.preconditioner
        direction = -estimate.secants.solve(point.gradient, preconditioner.solve)
        direction = problem.rows.without_shifts(direction)

        # A high-leverage row moves further than the rest, and converges at its own pace.
        reach, unit = largest[:, None], preconditioner.unit
        by_term = relative_change(reach * direction, reach * point.x, unit)
        is_usual = reach < _USUAL_TAIL * preconditioner.spread
        by_term = jnp.where(is_usual, by_term / _USUAL_TAIL, by_term * _SHORTFALL / 2)
        size = jnp.maximum(preconditioner.size_of(direction), by_term.max())
        size = jnp.maximum(size, preconditioner.size_of(preconditioner.solve(point.gradient)))
        # The last step leaves an error that depends on how fast the steps have been shrinking.
        rate = jnp.where(size < estimate.last_size, size / estimate.last_size, 1)
        optimality = size * jnp.maximum(_SHORTFALL * rate, 1)

        estimate = estimate._replace(age=estimate.age + 1, last_size=size)
        search = SearchDirection(point, direction, jnp.ones_like(size))
        moved = _State(search, estimate, jnp.array(True), optimality)
        stayed = last._replace(search=last.search.shortened(), is_usable=last.is_usable & ~is_first)
        state = select(is_accepted, moved, stayed)

        # The gradient's rounding moves a score by a few times the inflation times epsilon.
        is_resolved = preconditioner.inflation * epsilon(x) ** 0.5 < 0.2
        is_in_doubt = ~is_resolved | (estimate.number > most_estimates)
        has_failed = ~is_accepted & (last.search.length <= limits.shortest)
        criteria = Criteria(
            state.search.origin.value,
            state.search.decrement,
            state.optimality,
            is_stuck=has_failed,
            is_exact=is_accepted & (is_stale | ~has_drifted),
            gives_up=has_fallback and is_accepted & is_in_doubt,
        )
        criteria = certified(problem, criteria, point.x, direction, active & (optimality <= tol))
        return state.search.origin.x, criteria, state

    if start is None and problem.design.n_rows >= 4 * _sample_size(problem):
        guess, preconditioner, is_usable = _pilot_fit(problem, x)
        # Without an intercept, a cold start is zero.
        level = problem.replace(valid=jnp.array(True)).informed_start(None)[:1]
        scores = with_offset(jnp.broadcast_to(level, (len(problem.y), x.shape[1])), problem.offset)
        # Taken apart from x, it is shared by a batch of penalties, any of which may be invalid.
        value = problem.rows.values(scores, problem.y, problem.weights).sum()
        value = nan_unless(problem.valid, value)
    else:
        guess = x
        preconditioner = _blank_preconditioner(problem, x, 0.0)
        is_usable = jnp.array(False)
        value = problem.value(x)
    run = solver.begin(x, value)
    estimate = fresh(preconditioner, jnp.int32(0))
    state = _State(SearchDirection.first(x, value, guess), estimate, is_usable, run.optimality)
    run = drive(method, run.replace(state=state), tol, solver.max_iter)
    run = run.state.search.finish(run)

    is_hidden = inflates_variance(
        problem.design,
        problem.weights,
        _MAX_INFLATION if has_fallback else _MOST_SHIFT / (_SHIFT_ROUNDINGS * epsilon(x)),
        # With a fallback at hand, rows that have lost their curvature need not be told apart.
        curvatures=None if has_fallback else functools.partial(problem.row_curvatures, run.x),
        largest=largest,
        suspected=run.status == Status.CONVERGED.value,
    )
    if has_fallback and not _is_coupled(problem) and not for_one_eager_fit.value:
        is_hidden |= only_if(
            is_batched(run.value) & (run.status == Status.CONVERGED.value),
            lambda: _is_misled(problem, run.state.estimate.preconditioner),
            jnp.array(False),
        )
    return stalled_if(is_hidden, run)


def _point(problem: LinearProblem, x: Array) -> Point:
    return problem.evaluate(x).point


def _is_misled(problem: LinearProblem, shared: Preconditioner) -> Array:
    """Whether this entry of a batch knows some parameter far less well than `shared` says.

    Rows that only other entries weigh can lend their shared correlations a curvature that it lacks.
    """
    sample = _sample(problem, _sample_size(problem) // _CHECK_THINNING)
    weight = sample.evaluate(shared.x, rows=_curvatures).rows
    ridge = jnp.broadcast_to((problem.penalty.quadratic() + shared.prior)[:, None], shared.x.shape)
    moment = jnp.maximum(shared.diagonal - ridge, 0)
    own = shared._replace(factors=_factors(sample, shared.x, weight, moment, ridge, shares=False))
    return ~jnp.all(own.variances <= _MOST_UNDERSTATED * shared.variances)


def _pilot_fit(problem: LinearProblem, x: Array) -> tuple[Array, Preconditioner, Array]:
    """Take a few Newton steps, under a prior of one row that keeps rare columns from running off.

    Returns the fit, its preconditioner, and whether that can stand for all the rows.
    """
    count = _sample_size(problem)
    sample = _sample(problem, count)
    if (
        on_cpu()
        and sample.design.is_one_block
        and problem.shape[1] == 1
        and count > 2 * _LEAST_ROWS
    ):
        # Fresh memory for whole copies of it would take as long as the fit.
        n_rows = tile_size(count, 1, 3 * _LEAST_ROWS // 2)
        sample = sample.replace(design=sample.design.in_blocks_of(n_rows))

    def with_prior(point: Point, prior: Array) -> Point:
        ridge = Ridge(prior)
        gradient = point.gradient + ridge.smooth_gradient(point.x)
        return point._replace(value=point.value + ridge.value(point.x), gradient=gradient)

    def method(run: Run, active: Array) -> tuple[Array, Criteria, tuple[SearchDirection, Any]]:
        last, earlier = run.state
        point, preconditioner = _estimate_hessian(sample, last.x, 1 / count)
        is_accepted = last.accepts(with_prior(point, earlier.prior))
        point = with_prior(point, preconditioner.prior)
        direction = problem.rows.without_shifts(-preconditioner.solve(point.gradient))
        moved = SearchDirection(point, direction, jnp.ones_like(point.value)), preconditioner
        search, preconditioner = state = select(is_accepted, moved, (last.shortened(), earlier))
        size = preconditioner.size_of(search.direction)
        return search.x, Criteria(search.origin.value, search.decrement, size), state

    run = Run.start(x, jnp.zeros((), x.dtype), 0, keep_history=False)
    state = SearchDirection.first(x, run.optimality, x), _blank_preconditioner(sample, x, 1 / count)
    run = drive(method, run.replace(state=state), _PILOT_TOLERANCE, _PILOT_STEPS)
    preconditioner = run.state[1]
    # The prior hides an inflation above `count`.
    is_regular = preconditioner.inflation <= count / (_LEAST_INFORMING / 2)
    return run.x, preconditioner, is_regular & (preconditioner.n_informing >= _LEAST_INFORMING)


def _sample(problem: LinearProblem, count: int) -> LinearProblem:
    """Rows that a batch shares, under each entry's own weights."""
    chance = _balanced_chances(problem)
    rows = spread_rows(chance, count)
    weights = safe_divide(problem.weights[rows], chance[rows])
    return problem.take(rows, weights / weights.sum())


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


def _sample_size(problem: LinearProblem) -> int:
    return max(_LEAST_ROWS, _ROWS_PER_COLUMN * problem.design.n_columns)


def _unit(sizes: Sizes) -> Array:
    return safe_divide(sizes.gradient, sizes.curvature) + _SCORE_SHARE * sizes.score


def _curvatures(_: Array | None, terms: Terms) -> Array:
    return jnp.maximum(terms.diagonal, 0)


def _is_coupled(problem: LinearProblem) -> bool:
    return problem.rows.n_outputs > 1 and problem.n_parameters <= _MAX_COUPLED


# Traced once for its shapes and for the loop.
@functools.partial(jax.jit, static_argnums=2)
def _estimate_hessian(
    problem: LinearProblem, x: Array, prior: float
) -> tuple[Point, Preconditioner]:
    """The point at `x` and a preconditioner there, in one read of the design.

    `prior` adds that fraction of each column's own curvature to the preconditioner's ridge.
    """

    def moments(block: Design, terms: Terms) -> list[Array]:
        return [block.absolute_moment(_curvatures(None, terms), power) for power in (1, 2)]

    point, sizes, (first_moment, second_moment), weight = problem.evaluate(x, moments, _curvatures)
    extra = prior * second_moment.mean(axis=1).at[: int(problem.design.intercept)].set(0)
    ridge = jnp.broadcast_to((problem.penalty.quadratic() + extra)[:, None], x.shape)
    size = safe_divide(second_moment, first_moment)
    typical_weight = safe_divide(jnp.sum(weight**2, axis=0), weight.sum(axis=0))
    return point, Preconditioner(
        x,
        prior=extra,
        diagonal=second_moment + ridge,
        factors=_factors(problem, x, weight, second_moment, ridge),
        unit=_unit(sizes),
        reach=safe_divide(size, _unit(sizes)),
        spread=jnp.sqrt((second_moment + ridge) * x.shape[1] / sizes.curvature),
        n_informing=safe_divide(first_moment, size * typical_weight[None]).min(),
    )


def _blank_preconditioner(problem: LinearProblem, x: Array, prior: float) -> Preconditioner:
    """Zeros for a loop to start from, so that the estimate inside it is the only one compiled."""
    return jax.tree.map(jnp.zeros_like, _estimate_hessian.eval_shape(problem, x, prior)[1])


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
    if _is_coupled(problem):
        factor = _factor(_coupled_gram(problem, x, weight), moment.ravel(), ridge.ravel())
        return jax.tree.map(lambda leaf: leaf[None], factor)
    work = "The fit would hold {} Hessians"
    shape = n_outputs, n_columns, n_columns
    check_memory(work, shape, problem.design.dtype, "use solver=LBFGS(), or LDA", copies=2)
    affordable = _MAX_GRAM_PRODUCTS // n_columns**2
    count = max(min(_sample_size(problem) // n_outputs, affordable), 8 * n_columns)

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
    if len(weight) > _sample_size(problem):
        chance = _shared(problem, weight.sum(axis=1))
        rows = spread_rows(chance, _sample_size(problem))
        problem = problem.take(rows, safe_divide(problem.weights[rows], chance[rows]))
    return problem.evaluate(x, problem.block_hessian).hessian


def _factor(gram: Array, moment: Array, ridge: Array) -> InverseRoot:
    """Give the sample's correlations the exact diagonal. A column it missed stands alone."""
    correlation = jnp.fill_diagonal(equilibrate(gram)[0], 1, inplace=False)
    size = jnp.sqrt(moment)
    hessian = correlation * size[:, None] * size[None] + jnp.diag(ridge)
    return inverse_root(hessian, _SHIFT_ROUNDINGS * epsilon(gram), IN_LONG_WORK)
