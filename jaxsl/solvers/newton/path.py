"""A `vmap` over L1 penalties, solved as a path by proximal Newton, a block of them at a time.

    step = argmin  g' s + (curvature / block's curvature) s' Gram s / 2 + penalty(x + s)

A block's gradients are one matrix product, and its quadratic models share one Gram matrix. Each
block starts from the end of the one before, as in glmnet (Friedman, Hastie and Tibshirani, Journal
of Statistical Software 33, 2010). A fit that this leaves in doubt is made again by itself.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxsl.core.status import RUNNING, Info, Status, first_status
from jaxsl.linalg.cholesky import diagonal
from jaxsl.linalg.design import Design
from jaxsl.linalg.leverage import inflates_variance, usual_sizes
from jaxsl.runtime.batching import any_entry, axes_of, only_if
from jaxsl.runtime.chunks import in_chunks
from jaxsl.runtime.fallback import fallbacks_are_left_out
from jaxsl.runtime.precision import epsilon, full_precision, nan_unless, safe_divide, where
from jaxsl.solvers.base import Iterative, Report, Run, gradient_tolerance
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.newton.checks import can_separate
from jaxsl.solvers.newton.driver import drive
from jaxsl.solvers.newton.orthants import descend_in_orthants
from jaxsl.solvers.newton.proximal import Proximal, has_one_hessian, working_size

Answer = tuple[Array, Info]
Solve = Callable[[Any, LinearProblem, Array | None], Answer]

# The most scores that a block may hold.
_MOST_SCORES = 2**24
# A smaller working set would not repay the compiling of a product for each share of it.
_LEAST_DIVIDED = 512
_SHARES = 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1


def along_paths(solve: Solve, most: Callable[..., int]) -> Solve:
    """`solve` in chunks, but a batch of L1 penalties on the same rows goes as a path."""
    chunked = in_chunks(solve, most)
    batched = custom_vmap(chunked)

    @batched.def_vmap
    @full_precision
    def _(size: int, is_mapped: list[Any], solver: Any, problem: LinearProblem, start: Any) -> Any:
        axes = axes_of(is_mapped)
        own = axes[1]
        is_path = start is None and bool(jax.tree.leaves(own.penalty.nonsmooth))
        is_path &= not jax.tree.leaves((own.design, own.y, own.weights))
        in_blocks = _goes_in_blocks(solver, problem, axes)
        # Where one Hessian serves every step of every fit, it is quickest to solve them at once.
        if is_path and (in_blocks or not has_one_hessian(problem)):
            one_path = functools.partial(_path, solve, in_blocks, is_mapped[:2])
            result = in_chunks(one_path, lambda *_: 1)(solver, problem)
        else:
            result = jax.vmap(chunked, axes)(solver, problem, start)
        return result, jax.tree.map(lambda _: True, result)

    return batched


def _goes_in_blocks(solver: Iterative, problem: LinearProblem, axes: Any) -> bool:
    varies = jax.tree.leaves((axes[0], axes[1].rows, axes[1].offset))
    is_plain = type(problem.design) is Design and not problem.rows.loss.score_range
    return is_plain and problem.shape[1] == 1 and not (varies or solver.history)


def _path(solve: Solve, in_blocks: bool, is_mapped: Any, solver: Any, problem: Any) -> Answer:
    """Each fit from the one before; after a pass `in_blocks`, only the ones that it left."""

    def entry(place: Array) -> list[Any]:
        return jax.tree.map(lambda a, on: a[place] if on else a, [solver, problem], is_mapped)

    def visit(last: Array, own: tuple[Array, Any]) -> tuple[Array, Answer]:
        place, found = own
        again = functools.partial(solve, entry(place)[0], entry(place)[1], last)
        x, info = only_if(_has_stalled(found), again, found) if found else again()
        return jnp.where(info.converged, x, last), (x, info)

    order = jnp.argsort(-jax.vmap(lambda own: own.threshold().sum())(problem.penalty.nonsmooth))
    found = lasso_path(solver, lambda place: entry(place)[1], order) if in_blocks else None
    if found and fallbacks_are_left_out():
        found = jax.vmap(nan_unless)(~_has_stalled(found), found)
    else:
        # A start that is not finite is passed over for the usual one.
        first = jnp.full(problem.shape, jnp.nan, problem.design.dtype)
        found = lax.scan(visit, first, (order, found))[1]
    return jax.tree.map(lambda part: part[jnp.argsort(order)], found)


def _has_stalled(answer: Any) -> Array:
    return answer[1].status == Status.STALLED.value


def lasso_path(solver: Iterative, entry: Callable[[Array], LinearProblem], order: Array) -> Answer:
    """The fits of the problems `entry(place)`, which differ only in their penalties, in `order`."""
    loss = entry(order[0])
    design, weights = loss.design, loss.weights
    loss = loss.replace(penalty=loss.penalty.map(jnp.zeros_like), valid=jnp.array(True))
    shared = Proximal.of(loss.replace(design=design.for_gram().cached()))
    tol = solver.tolerance(gradient_tolerance(weights))
    max_iter = min(solver.max_iter, 30)
    is_whole = working_size(loss) == design.n_columns
    # A column's mean size sets its tolerance, so that must be near its usual size.
    is_skewed = jnp.any(safe_divide(1, shared.scale) > 10 * usual_sizes(design, weights))
    is_skewed |= inflates_variance(design, weights, 1e-4 / epsilon(weights), largest=shared.largest)

    def own(place: Array) -> Proximal:
        return shared.replace(problem=shared.problem.replace(penalty=entry(place).penalty))

    def begin(place: Array, x: Array) -> Run:
        here = own(place).problem.evaluate(x)
        return Run.start(x, nan_unless(entry(place).valid, x[0, 0]), 0, False).replace(state=here)

    def is_going(runs: Run) -> Array:
        return runs.running & (runs.n_iter < max_iter)

    def with_new_gram(places: Array, runs: Run) -> Run:
        urgency = jax.vmap(lambda place, here: own(place).urgency(here))(places, runs.state)
        urgency = urgency.max(0, where=is_going(runs)[:, None], initial=-jnp.inf)
        counts = jnp.cumsum(is_going(runs), dtype=jnp.int32)
        middle = jnp.argmax(2 * counts > counts[-1])
        working = _WorkingSet.of(shared, runs.x[middle], urgency)
        model = working, runs.state.sizes.curvature[middle], tol
        # After one step the middle fit is near its end, and its Gram matrix can serve for long.
        n_steps = jnp.where(is_whole & (runs.n_iter.any() | has_one_hessian(loss)), 8, 1)

        def advance(place: Array, run: Run) -> Run:
            step = functools.partial(_step, own(place), *model)
            run = drive(step, run, tol / 5, jnp.minimum(run.n_iter + n_steps, max_iter))
            if len(working.grams) == 1:
                return run
            wants_column = ~working.is_used[-1] & (run.optimality > tol)
            return run.replace(status=jnp.where(wants_column, RUNNING, run.status))

        return jax.vmap(advance)(places, runs)

    def end(place: Array, run: Run) -> Answer:
        is_weak = _is_weak(own(place), run, tol)[int(design.intercept) :].any()
        is_sure = (run.optimality <= tol) & ~is_skewed & ~is_weak
        causes = (~entry(place).valid, Status.NONFINITE), (is_sure, Status.CONVERGED)
        run = run.replace(status=first_status(*causes, otherwise=Status.STALLED))
        return run.x, Report.of(run.x, run.report())

    def solve_block(x: Array, places: Array) -> tuple[Array, Answer]:
        runs = jax.vmap(begin, (0, None))(places, x)
        improve = functools.partial(with_new_gram, places)
        runs = lax.while_loop(lambda runs: any_entry(is_going(runs).any()), improve, runs)
        return jnp.where(jnp.isfinite(runs.value[-1]), runs.x[-1], x), jax.vmap(end)(places, runs)

    size = 128 if has_one_hessian(loss) else 16 if is_whole else 8  # The quickest on a CPU.
    size = max(1, min(size, _MOST_SCORES // max(design.block_rows, design.n_columns)))
    n_blocks = -(-len(order) // size)
    # Blocks are even, but a product takes eight fits in the time of one.
    size = min(size, len(order), 8 * -(-len(order) // (8 * n_blocks)))
    n_spare = n_blocks * size - len(order)
    places = jnp.pad(order, (n_spare, 0), mode="edge").reshape(n_blocks, -1)
    solved = lax.scan(solve_block, loss.informed_start(None), places)[1]
    return jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:])[n_spare:], solved)


class _WorkingSet(NamedTuple):
    """The most urgent columns. Early in a path a few suffice, and cost far less.

    Attributes:
        grams: of more and more of the `columns`. All but the one at `place` are zero.
    """

    columns: Any
    grams: list[Array]
    place: Array

    @classmethod
    def of(cls, shared: Proximal, x: Array, urgency: Array) -> "_WorkingSet":
        largest = working_size(shared.problem)
        if largest < _LEAST_DIVIDED or has_one_hessian(shared.problem):
            columns = shared.working_set(urgency)
            return cls(columns, [shared.gram(x, columns, 0.0)], jnp.int32(0))
        sizes = [int(largest * share) for share in _SHARES]
        columns = lax.top_k(urgency, largest)[1]
        count = jnp.sum(urgency > 0)
        place = jnp.stack([any_entry(count >= size) for size in sizes[:-1]]).sum(dtype=jnp.int32)

        def with_gram_of(size: int) -> list[Array]:
            gram = shared.gram(x, columns[:size], 0.0)
            return [gram if n == size else jnp.zeros((n, n), gram.dtype) for n in sizes]

        grams = lax.switch(place, [functools.partial(with_gram_of, size) for size in sizes])
        return cls(columns, grams, place)

    @property
    def is_used(self) -> Array:
        sizes = jnp.array([len(gram) for gram in self.grams])
        return jnp.arange(len(self.grams[-1])) < sizes[self.place]

    @property
    def curvatures(self) -> Array:
        return functools.reduce(jnp.add, [self._padded(diagonal(gram)) for gram in self.grams])

    def times(self, u: Array) -> Array:
        def by(gram: Array) -> Array:
            # On the right, a batch would have the whole Gram matrix rearranged for each product.
            return self._padded(lax.optimization_barrier(gram @ u[: len(gram)]))

        return lax.switch(self.place, [functools.partial(by, gram) for gram in self.grams])

    def _padded(self, vector: Array) -> Array:
        return jnp.pad(vector, (0, len(self.grams[-1]) - len(vector)))


def _step(
    own: Proximal, working: _WorkingSet, curvature: Array, tol: Any, run: Run, active: Array
) -> Any:
    columns = working.columns
    model = own.model(run.state, columns, working.grams[-1], own.lasso)
    factor = safe_divide(run.state.sizes.curvature, curvature)
    start = [model.centre, model.gradient]
    if len(working.grams) > 1:
        start = [where(working.is_used, part, 0) for part in start]

    def times(u: Array) -> Array:
        return factor * working.times(u) + model.ridge * u

    least = 1e-5 if own.problem.rows.loss.is_quadratic else 0.05  # Else the model is not exact.
    forcing = (tol / 25 / run.optimality).clip(least, 0.5)
    quadratic = times, factor * working.curvatures + model.ridge, start[0], start[1]
    step = own.spread(descend_in_orthants(*quadratic, model.penalty, forcing, active), columns)
    x, criteria, trial = own.take(run.state, step, own.lasso, tol, active)
    return x, criteria._replace(change=0, is_exact=True), trial.point


def _is_weak(own: Proximal, run: Run, tol: Any) -> Array:
    """Each column whose penalty the tolerance hides, and may be all that settles the minimum."""
    is_wide = jnp.count_nonzero(own.scale) >= jnp.count_nonzero(own.problem.weights)
    least = jnp.where(is_wide, 100, 2 * can_separate(own.problem)) * tol
    is_weak = own.lasso.threshold() * own.scale < least * run.state.sizes.typical_gradient
    return is_weak & (own.problem.penalty.quadratic() == 0) & (own.scale > 0)
