"""A start for tall data: a fit to a sample, then one pass of averaged stochastic Newton."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.linalg.design import merged_maxima
from jaxsl.linalg.leverage import largest_entries
from jaxsl.linalg.sampling import spread_order
from jaxsl.penalties.separable import Ridge
from jaxsl.runtime.batching import by_batching, select
from jaxsl.runtime.placement import on_cpu
from jaxsl.runtime.precision import nan_unless, where
from jaxsl.runtime.shards import count_shards
from jaxsl.runtime.tiles import Block, tile_size
from jaxsl.solvers.base import Run
from jaxsl.solvers.function import Point
from jaxsl.solvers.linear.problem import LinearProblem, with_offset
from jaxsl.solvers.linear.rows import weighted
from jaxsl.solvers.newton.driver import Criteria, SearchDirection, drive
from jaxsl.solvers.newton.sampled_hessian import (
    LEAST_INFORMING,
    Preconditioner,
    blank_preconditioner,
    estimate_hessian,
    sample_of,
    sample_share,
    sample_size,
)

# The pilot need be no nearer its own minimum than that is to the minimum on all the rows.
_PILOT_STEPS = 10
PILOT_TOLERANCE = 0.1
_PILOT_BLOCK_ROWS = 2200

# A part needs several blocks, from all over the rows, to stand for them if they are sorted.
_PARTS = 64
_LEAST_BLOCKS = 8 * _PARTS
# Steps fall as `_GAIN / k`. Shorter ones are slow to forget the pilot, and longer ones stray to
# where the loss is not quadratic.
_GAIN = 10


class Start(NamedTuple):
    """What is known before the first exact gradient.

    Attributes:
        value: the objective at the plain start, which `guess` must not exceed.
        is_usable: whether the preconditioner can stand for all the rows.
        largest: each column's largest magnitude.
    """

    value: Array
    guess: Array
    preconditioner: Preconditioner
    is_usable: Array
    largest: Array


def find_start(problem: LinearProblem, x: Array, is_cold: bool) -> Start:
    """A warm `x` needs no pilot, and few rows are not worth one."""
    if not is_cold or problem.design.n_rows < 4 * sample_size(problem):
        largest = largest_entries(problem.design, problem.weights)
        blank = blank_preconditioner(problem, x, False)
        return Start(problem.value(x), x, blank, jnp.array(False), largest)

    pilot, preconditioner, is_usable = _pilot_fit(problem, x)
    arguments = problem, pilot, preconditioner
    if _has_many_blocks(problem):
        # A batch reads blocks that are too long to make parts.
        guess, largest = by_batching(_averaged_newton, _as_it_is, *arguments)
        guess = where(is_usable & jnp.isfinite(guess).all(), guess, pilot)
    else:
        guess, largest = _as_it_is(*arguments)
    # Without an intercept, a cold start is zero.
    level = problem.replace(valid=jnp.array(True)).informed_start(None)[:1]
    scores = with_offset(jnp.broadcast_to(level, (len(problem.y), x.shape[1])), problem.offset)
    # Taken apart from x, it is shared by a batch of penalties, any of which may be invalid.
    value = problem.rows.values(scores, problem.y, problem.weights).sum()
    return Start(nan_unless(problem.valid, value), guess, preconditioner, is_usable, largest)


def _pilot_fit(problem: LinearProblem, x: Array) -> tuple[Array, Preconditioner, Array]:
    """Take a few Newton steps, under a prior of one row that keeps rare columns from running off.

    Returns the fit, its preconditioner, and whether that can stand for all the rows.
    """
    count = sample_size(problem)
    sample = sample_of(problem, count)
    if on_cpu() and sample.design.is_one_block and problem.shape[1] == 1:
        # Fresh memory for whole copies of it would take as long as the fit.
        n_rows = tile_size(count, 1, _PILOT_BLOCK_ROWS)
        sample = sample.replace(design=sample.design.in_blocks_of(n_rows))

    def with_prior(point: Point, prior: Array) -> Point:
        ridge = Ridge(prior)
        gradient = point.gradient + ridge.smooth_gradient(point.x)
        return point._replace(value=point.value + ridge.value(point.x), gradient=gradient)

    def method(run: Run, active: Array) -> tuple[Array, Criteria, tuple[SearchDirection, Any]]:
        last, earlier = run.state
        point, preconditioner = estimate_hessian(sample, last.x, True)
        is_accepted = last.accepts(with_prior(point, earlier.prior))
        point = with_prior(point, preconditioner.prior)
        direction = problem.rows.without_shifts(-preconditioner.solve(point.gradient))
        moved = SearchDirection(point, direction, jnp.ones_like(point.value)), preconditioner
        search, preconditioner = state = select(is_accepted, moved, (last.shortened(), earlier))
        size = preconditioner.size_of(search.direction)
        return search.x, Criteria(search.origin.value, search.decrement, size), state

    run = Run.start(x, jnp.zeros((), x.dtype), 0, keep_history=False)
    state = SearchDirection.first(x, run.optimality, x), blank_preconditioner(sample, x, True)
    run = drive(method, run.replace(state=state), PILOT_TOLERANCE, _PILOT_STEPS)
    preconditioner = run.state[1]
    # Every direction needs about half a column's rows. The prior hides an inflation above `count`.
    is_regular = preconditioner.inflation <= count / (LEAST_INFORMING / 2)
    return run.x, preconditioner, is_regular & (preconditioner.n_informing >= LEAST_INFORMING)


def _has_many_blocks(problem: LinearProblem) -> bool:
    design = problem.design
    if not problem.has_blocks_for_one_fit or count_shards(design.values) > 1:
        return False
    return design.n_rows >= _LEAST_BLOCKS * design.for_one_vector().block_rows


def _as_it_is(problem: LinearProblem, pilot: Array, _: Preconditioner) -> tuple[Array, Array]:
    return pilot, largest_entries(problem.design, problem.weights)


def _averaged_newton(
    problem: LinearProblem, pilot: Array, preconditioner: Preconditioner
) -> tuple[Array, Array]:
    """Gain about two Newton steps in one read of the rows, which finds the columns' maxima too.

        x <- x - step * B g    for each part of the rows, and then    mean(x) - B mean(g)

    This is Polyak-Ruppert averaging. The last step misses by B's error times that of `mean(x)`,
    which is far less than the pilot's.
    """
    design = problem.design.for_one_vector()
    size = design.block_rows
    firsts = jnp.asarray(size * spread_order(-(-design.n_rows // size)))
    ends = np.linspace(0, len(firsts), _PARTS + 1).astype(np.int32)
    pilot_share = sample_share(problem)

    @jax.jit  # Traced once for its shapes and for the loop.
    def read_block(x: Array, first: Array) -> tuple[Array, Array, Array]:
        block = Block.at(first, size, design.n_rows)
        rows, weights = design.at(block, problem.weights)
        y, offset = block.of((problem.y, problem.offset))
        slopes = problem.rows.with_gradients(with_offset(rows.matvec(x), offset), y)[1]
        return (
            rows.rmatvec(weighted(weights, slopes)),
            weights,
            rows.partial_maxima(jnp.sign(weights)),
        )

    zero, no_weights, no_maxima = map(jnp.zeros_like, read_block.eval_shape(pilot, firsts[0]))

    def read_part(carry: tuple[Array, ...], span: tuple[Any, Any]) -> tuple[Any, Any]:
        move, seen, maxima = carry
        x = pilot + move

        def add_block(index: Array, old: tuple[Array, ...]) -> tuple[Array, ...]:
            new = read_block(x, firsts[index])
            return old[0] + new[0], old[1] + new[1], merged_maxima(old[2], new[2])

        gradient, weights, maxima = lax.fori_loop(*span, add_block, (zero, no_weights, maxima))
        share = weights.sum()
        gradient += share * problem.penalty.smooth_gradient(x)
        step = preconditioner.solve(gradient)
        moved = move - step / (pilot_share + seen / _GAIN + share)
        return (moved, seen + share, maxima), share * move - step

    empty = zero, no_weights[0], no_maxima
    (*_, maxima), moves = lax.scan(read_part, empty, (ends[:-1], ends[1:]))
    return pilot + moves.sum(axis=0), design.largest_of(maxima)
