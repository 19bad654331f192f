"""The lasso at many penalties, a block of them at a time.

A block's gradients on all the rows are one matrix product, and its quadratic models share one Gram
matrix, on the columns that any of them may need. So the work is that of matrix products, which run
many times as fast as one coordinate at a time. Each block starts from the end of the one before, as
in glmnet (Friedman, Hastie and Tibshirani, Journal of Statistical Software 33, 2010).

It has none of proximal Newton's safeguards, and a fit that may need one ends STALLED.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.core.pytree import Pytree, static
from jaxsl.core.status import RUNNING, Info, Status, first_status
from jaxsl.linalg.design import Design
from jaxsl.linalg.far_rows import far_rows_rule, usual_sizes
from jaxsl.losses.regression import Squared
from jaxsl.runtime.batching import any_entry, select
from jaxsl.runtime.limits import current_limit
from jaxsl.runtime.precision import epsilon, power_of_two, safe_divide
from jaxsl.runtime.shards import count_shards
from jaxsl.solvers.backtracking import Backtracking
from jaxsl.solvers.function import MAX_DENSE_HESSIAN
from jaxsl.solvers.glm.certificates import can_separate, stalled_if
from jaxsl.solvers.glm.lasso import l1_rise
from jaxsl.solvers.glm.orthants import descend_in_orthants, least_subgradient
from jaxsl.solvers.glm.problem import LinearProblem, with_offset
from jaxsl.solvers.glm.rows import Sizes
from jaxsl.solvers.line_search import Line, Trial

# The fits in a block: where one Gram matrix serves them all, where it follows the curvature, and
# where it is on a working set. These were the quickest on a CPU.
_EXACT_BLOCK = 128
_WHOLE_BLOCK = 25
_WORKING_BLOCK = 10
_MOST_SCORES = 2**24
# The written-out matrix and its scratch.
_COPIES = 4
_LEAST_WORKING_COLUMNS = 128
# A fit goes on to this share of the tolerance, if that comes quickly.
_AIM = 0.2
# The share of the gradient that a step may leave, where its model is not exact.
_FORCING = 0.05
_MAX_ROUNDS = 30
_ROUNDS_PER_GRAM = 8
# A column's mean size sets its tolerance, so it may be only this many times its usual size.
_MOST_MEAN = 10
# Over epsilon, how far the far-off rows may inflate a variance.
_MOST_INFLATION = 1e-4


class Penalties(NamedTuple):
    """For each fit: (fits, columns), and whether its input is valid."""

    l1: Array
    ridge: Array
    valid: Array


class _Model(NamedTuple):
    """The loss's Hessian on some `columns`, at a total `curvature`, and those columns' entries."""

    columns: Array
    entries: Array | None
    gram: Array
    curvature: Array


class _Point(NamedTuple):
    """The loss alone, without any penalty."""

    x: Array
    scores: Array
    value: Array
    gradient: Array
    sizes: Sizes


class _Fit(NamedTuple):
    point: _Point
    optimality: Array
    status: Array
    n_iter: Array

    @property
    def running(self) -> Array:
        return self.status == RUNNING.value


class _Block(NamedTuple):
    fits: _Fit
    model: _Model
    n_rounds: Array


def has_path_method(smooth: LinearProblem) -> bool:
    """It takes one score a row, and a copy of a dense X."""
    design = smooth.design
    if type(design) is not Design or count_shards(design.values) > 1:
        return False
    fits = _COPIES * design.values.size * design.dtype.itemsize <= current_limit()
    return fits and smooth.rows.n_outputs == 1 and not smooth.rows.loss.needs_positive_scores


def lasso_path(
    smooth: LinearProblem, penalties: Penalties, tol: ArrayLike, max_iter: int
) -> tuple[Array, Info]:
    """The fits, in the order of `penalties`, whose `ridge` and `valid` replace the problem's."""
    matrix = jnp.where(smooth.weights[:, None] > 0, smooth.design.dense(), 0)
    sizes = jnp.sum(smooth.weights[:, None] * jnp.abs(matrix), axis=0)
    # A power of two rescales without rounding, so that a step to zero lands on it exactly.
    units = power_of_two(-jnp.frexp(sizes)[1], sizes.dtype)
    path = _Path(smooth, matrix, units, sizes * units, jnp.asarray(tol, sizes.dtype), max_iter)
    l1, ridge, valid = penalties
    scaled = Penalties(l1 * units[None], ridge * units[None] * units[None], valid)

    x = smooth.replace(valid=jnp.array(True)).informed_start(None)[:, 0]
    first = path.at(x / units, jnp.full_like(smooth.weights, x[0]))
    columns = jnp.arange(path.working_size, dtype=jnp.int32)
    model = path.model_at(first.scores, columns)
    if not path.has_one_model:
        model = jax.tree.map(jnp.zeros_like, model)  # So only the loop's own is compiled.

    n_blocks = -(-len(valid) // path.block_size)
    n_spare = -len(valid) % n_blocks
    order = jnp.argsort(jnp.where(valid, -scaled.l1.sum(axis=1), -jnp.inf))
    places = jnp.pad(order, (n_spare, 0), mode="edge").reshape(n_blocks, -1)
    blocks = jax.tree.map(lambda part: part[places], scaled)
    solved = lax.scan(lambda *step: path.solve_block(*step), (first, model), blocks)[1]
    back = jnp.argsort(order) + n_spare
    x, info = jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:])[back], solved)
    return (x * units[None])[:, :, None], stalled_if(_has_far_rows(smooth, matrix, sizes), info)


class _Path(Pytree):
    """The design written out. Coefficients are for its columns times `units`, of mean `sizes`."""

    smooth: LinearProblem
    matrix: Array
    units: Array
    sizes: Array
    tol: Array
    max_iter: int = static()

    @property
    def working_size(self) -> int:
        """A lasso never needs more columns than there are rows, and a block few more."""
        n_rows, n_columns = self.matrix.shape
        return min(n_columns, max(_LEAST_WORKING_COLUMNS, 5 * n_rows // 4), MAX_DENSE_HESSIAN)

    @property
    def is_whole(self) -> bool:
        return self.working_size == self.matrix.shape[1]

    @property
    def is_squared(self) -> bool:
        return type(self.smooth.rows.loss) is Squared

    @property
    def has_one_model(self) -> bool:
        return self.is_whole and self.is_squared

    @property
    def block_size(self) -> int:
        most = _WHOLE_BLOCK if self.is_whole else _WORKING_BLOCK
        most = _EXACT_BLOCK if self.has_one_model else most
        return max(1, min(most, _MOST_SCORES // max(self.matrix.shape)))

    def solve_block(self, last: tuple[_Point, _Model], block: Penalties) -> tuple[Any, Any]:
        def start(own: Penalties) -> _Fit:
            status = first_status((~own.valid, Status.NONFINITE))
            return _Fit(last[0], self.optimality(last[0], own), status, jnp.int32(0))

        def improve(state: _Block) -> _Block:
            fits, model, n_rounds = state
            counts = jnp.cumsum(fits.running, dtype=jnp.int32)
            scores = fits.point.scores[jnp.argmax(2 * counts > counts[-1])]
            if not self.is_whole:
                model = self.model_at(scores, self.working_set(fits, block))
            elif not self.is_squared:
                # After one step with the last block's model, the middle fit is near its end.
                is_stale = any_entry((n_rounds % _ROUNDS_PER_GRAM == 1) | (model.curvature == 0))
                model = lax.cond(
                    is_stale, lambda: self.model_at(scores, state.model.columns), lambda: model
                )
            fits = jax.vmap(lambda fit, own: self.advance(fit, own, model))(fits, block)
            return _Block(fits, model, n_rounds + 1)

        first = _Block(jax.vmap(start)(block), last[1], jnp.int32(0))
        fits, model, _ = lax.while_loop(lambda s: any_entry(s.fits.running.any()), improve, first)
        x = fits.point.x
        value = fits.point.value + jnp.sum(block.l1 * jnp.abs(x) + block.ridge * x * x / 2, axis=1)
        info = Info(fits.status, fits.n_iter, value, fits.optimality)
        is_weak = jax.vmap(lambda *fit: self.is_weak(*fit))(fits.point.sizes, block)
        end = jax.tree.map(lambda part: part[-1], fits.point)
        return (end, model), (x, stalled_if(is_weak, info))

    def advance(self, last: _Fit, own: Penalties, model: _Model) -> _Fit:
        """One proximal Newton step, with the block's Hessian scaled to this fit's curvature."""
        here = last.point
        chosen: Any = slice(None) if self.is_whole else model.columns
        x = here.x[chosen]
        near = Penalties(own.l1[chosen], own.ridge[chosen], own.valid)
        gradient = here.gradient[chosen] + near.ridge * x
        factor = safe_divide(here.sizes.curvature, model.curvature)
        wanted = safe_divide(_AIM * self.tol / 5, last.optimality)
        step, is_solved = descend_in_orthants(
            lambda u: factor * (u @ model.gram) + near.ridge * u,
            factor * jnp.diagonal(model.gram) + near.ridge,
            x,
            gradient,
            near.l1,
            wanted.clip(0 if self.is_squared else _FORCING, 0.5),
            last.running,
        )
        entries = self.matrix if model.entries is None else model.entries
        change = (step * self.units[chosen]) @ entries.T
        length: Any = 1
        if not self.is_squared:
            line = self.line(here, change, x, step, gradient, near)
            length = Backtracking().search(line, jnp.ones_like(factor), last.running).step
        point = self.at(here.x.at[chosen].add(length * step), here.scores + length * change)
        is_crowded = jnp.count_nonzero(here.x) > jnp.count_nonzero(x)

        optimality = self.optimality(point, own)
        has_slowed = ~(optimality < last.optimality / 2)
        n_iter = last.n_iter + 1
        is_stuck = (has_slowed & ~is_solved) | (length == 0) | (n_iter >= _MAX_ROUNDS)
        status = first_status(
            (is_crowded | ~jnp.isfinite(optimality + point.value), Status.STALLED),
            (optimality <= jnp.where(has_slowed, 1, _AIM) * self.tol, Status.CONVERGED),
            (n_iter >= self.max_iter, Status.MAX_ITER),
            (is_stuck, Status.STALLED),
        )
        return select(last.running, _Fit(point, optimality, status, n_iter), last)

    def line(
        self, here: _Point, change: Array, x: Array, step: Array, gradient: Array, own: Penalties
    ) -> Line:
        """The smooth objective along a step that makes this `change` in the scores, and a chord."""
        weights = self.smooth.weights
        rise = l1_rise(own.l1, x[:, None], step[:, None])
        pull = own.ridge * step

        def at(length: Array) -> Trial:
            value, slope, _ = self.terms(here.scores + length * change)
            penalty = length * (rise + pull @ (x + length * step / 2))
            steepness = (slope * change) @ weights + rise + pull @ (x + length * step)
            return Trial(length, value @ weights + penalty, steepness)

        # A slope that is lost in rounding must not veto the last, tiny step.
        least = 16 * epsilon(x) * here.sizes.typical_slope * jnp.abs(step).sum()
        start = Trial(
            jnp.zeros_like(rise), here.value, -jnp.maximum(-gradient @ step - rise, least)
        )
        return Line(at, start, here.sizes.magnitude + own.l1 @ jnp.abs(x))

    def terms(self, scores: Array) -> list[Array]:
        """Each row's loss, slope and curvature, unweighted."""
        smooth = self.smooth
        parts = smooth.rows.derivatives(with_offset(scores[:, None], smooth.offset), smooth.y)
        return [jnp.where(smooth.weights > 0, part.ravel(), 0) for part in parts]

    def at(self, x: Array, scores: Array) -> _Point:
        weights = self.smooth.weights
        value, slope, curvature = self.terms(scores)
        parts = value, slope, curvature, scores, curvature * scores
        sizes = Sizes(*(jnp.abs(part) @ weights for part in parts))
        gradient = (weights * slope) @ self.matrix * self.units
        return _Point(x, scores, value @ weights, gradient, sizes)

    def model_at(self, scores: Array, columns: Array) -> _Model:
        chosen: Any = slice(None) if self.is_whole else columns
        entries = self.matrix[:, chosen]
        curvature = self.smooth.weights * self.terms(scores)[2].clip(0)
        rooted = entries * self.units[None, chosen] * jnp.sqrt(curvature)[:, None]
        kept = None if self.is_whole else entries
        return _Model(columns, kept, rooted.T @ rooted, curvature.sum())

    def optimality(self, point: _Point, own: Penalties) -> Array:
        """The most that a coefficient misses its condition by, as a share of a typical slope."""
        least = least_subgradient(point.x, point.gradient + own.ridge * point.x, own.l1)
        misses = safe_divide(jnp.abs(least), self.sizes + jnp.sqrt(own.ridge))
        return safe_divide(misses.max(), point.sizes.typical_slope)

    def working_set(self, fits: _Fit, block: Penalties) -> Array:
        """The running fits' supports, and the columns that are nearest to joining one."""
        excess = (jnp.abs(fits.point.gradient) - block.l1) / self.sizes[None]
        is_used = (fits.point.x != 0) | (block.l1 == 0)
        urgency = jnp.where(is_used, jnp.inf, excess)
        counts = fits.running[:, None] & (self.sizes[None] > 0)
        return lax.top_k(jnp.where(counts, urgency, -jnp.inf).max(axis=0), self.working_size)[1]

    def is_weak(self, sizes: Sizes, own: Penalties) -> Array:
        """Whether a penalty that the tolerance hides may be all that settles the minimum."""
        n_rows = jnp.count_nonzero(self.smooth.weights)
        is_wide = jnp.count_nonzero(self.sizes) >= n_rows
        margin = jnp.where(is_wide, 100, 2 * can_separate(self.smooth))
        is_hidden = own.l1 < margin * self.tol * sizes.typical_slope * self.sizes
        return jnp.any((is_hidden & (own.ridge == 0))[int(self.smooth.design.intercept) :])


def _has_far_rows(smooth: LinearProblem, matrix: Array, sizes: Array) -> Array:
    design = smooth.design
    limit = _MOST_INFLATION / epsilon(sizes)
    is_hidden = far_rows_rule(design, smooth.weights, limit, largest=jnp.abs(matrix).max(axis=0))
    return is_hidden | jnp.any(sizes > _MOST_MEAN * usual_sizes(design, smooth.weights))
