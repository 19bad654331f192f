"""The within transformation: what is left of some columns once factors have explained all they can.

The largest factor is removed exactly, by subtracting its levels' means. Conjugate gradients fit the
others to what that leaves, which is to solve with the largest one's Schur complement.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.linalg.coded import CodedMatrix, Factor
from jaxsl.linalg.conjugate import minimise
from jaxsl.runtime.float64 import in_float64
from jaxsl.runtime.precision import epsilon, safe_divide
from jaxsl.runtime.tiles import Block, map_blocks, sum_blocks, tile_size

# Enough for factors that meet only in a chain of this many levels.
_MAX_STEPS = 10_000
# The gradient is only rounding once it is this many roundings of the column.
_ROUNDINGS = 16
# Variation below this share of a column's size is float32's rounding, and is R's tolerance too.
_RESOLUTION = 2.0**-23
# The most that a long sum in float64 loses, which is far less than float32 can show.
_MEAN_ROUNDING = 1e-12
_MOST_CELLS_A_ROW = 2
_BLOCK_NUMBERS = 2**17


class Within(NamedTuple):
    """`columns = residuals + sum(factor.times(effect))`, with the least weighted residuals.

    What is left of a column, or of a combination of them, is exactly zero if it is only rounding.
    """

    residuals: Array
    effects: tuple[Array, ...]
    has_converged: Array
    rank: Array


def within(
    columns: Array,
    weights: Array,
    factors: Sequence[Factor],
    n_regressors: int | None = None,
    origins: Array | None = None,
) -> Within:
    """For finite (rows, m) columns, in float64. Only the first `n_regressors` may be set to zero.

    `origins` were taken off the regressors after they were rounded.
    """
    count = columns.shape[1] if n_regressors is None else n_regressors
    origins = jnp.zeros(count, columns.dtype) if origins is None else origins
    # The factors are fitted to well within the rounding of the columns as they came.
    goal = max(epsilon(columns) / _ROUNDINGS, _ROUNDINGS * float(np.finfo(float).eps))
    solve = functools.partial(_within, goal)
    arguments = _Narrow(columns), weights, tuple(factors), origins
    return in_float64(solve, *arguments, dtype=columns.dtype)


class _Narrow(NamedTuple):
    """Columns that `in_float64` leaves to be converted a part at a time."""

    values: Array

    def widened(self) -> "_Narrow":
        return self


def _within(
    tolerance: float, narrow: _Narrow, weights: Array, factors: Sequence[Factor], origins: Array
) -> Within:
    columns = narrow.values
    fit = _fitter(factors, weights, tolerance, has_spare_digits=columns.dtype != weights.dtype)
    # A column at a time keeps the scratch memory small, and is quicker for it.
    found = lax.map(fit, columns.T[:, :, None])
    effects, unit, has_converged, (mean, square) = jax.tree.map(lambda a: a[..., 0].T, found)
    count = len(origins)
    shift = safe_divide(origins, unit[:count])
    sizes = jnp.sqrt(square[:count] + shift * (2 * mean[:count] + shift * weights.sum()))

    def residuals(block: Block) -> Array:
        values, weight, own = block.of((columns, weights, tuple(factors)))
        rest = values * safe_divide(1, unit)[None]
        for factor, effect in zip(own, effects, strict=True):
            rest -= factor.times(effect)
        return jnp.where(weight[:, None] == 0, 0, rest)

    def gram(block: Block) -> Array:
        regressors = residuals(block)[:, :count]
        return regressors.T @ (regressors * (block.of(weights) * block.is_new)[:, None])

    blocks = len(weights), tile_size(len(weights), columns.shape[1], _BLOCK_NUMBERS)
    kept, rank = _resolved(sum_blocks(gram, *blocks), _RESOLUTION * sizes)

    def resolved(block: Block) -> Array:
        rest = residuals(block)
        whole = unit[None] * jnp.hstack([rest[:, :count] @ kept, rest[:, count:]])
        return whole.astype(columns.dtype)

    scaled_back = tuple(unit[None] * effect for effect in effects)
    return Within(map_blocks(resolved, *blocks), scaled_back, has_converged.all(), rank)


def _resolved(gram: Array, noise: Array) -> tuple[Array, Array]:
    """What takes off the combinations of columns that are below their `noise`, and the rank."""
    if not len(gram):
        return gram, jnp.int32(0)
    scale = jnp.where(jnp.diagonal(gram) > noise**2, safe_divide(1, noise), 0)
    values, vectors = jnp.linalg.eigh(gram * jnp.outer(scale, scale))
    is_noise = values <= 1 + 4 * epsilon(values) * values[-1]
    removed = scale[:, None] * ((vectors * is_noise[None]) @ vectors.T) * noise[None]
    return jnp.where(scale[None] > 0, jnp.eye(len(scale)) - removed, 0), jnp.sum(~is_noise)


def _fitter(
    factors: Sequence[Factor], weights: Array, tolerance: float, has_spare_digits: bool
) -> Callable[[Array], Any]:
    """From a (rows, 1) column to its effects, its unit, whether it converged, and two moments."""
    place = max(range(len(factors)), key=lambda place: factors[place].width)
    largest, rest = factors[place], (*factors[:place], *factors[place + 1 :])
    starts = [sum(factor.width for factor in rest[:end]) for end in range(len(rest))]
    others = CodedMatrix(weights[:, None][:, :0], rest, tuple(starts))
    weight = weights[:, None]
    counts, diagonal = largest.totals(weight)[1:], others.contract(weight)
    shares, inverse = safe_divide(1, counts), safe_divide(1, diagonal)
    # A cross-table is quicker to read than the rows, but its curvatures have half the digits.
    is_tabled = has_spare_digits and len(rest) == 1
    is_tabled = is_tabled and largest.width * others.n_columns <= _MOST_CELLS_A_ROW * len(weights)
    table = rest[0].cross(largest, weights)[1:, 1:] if is_tabled else None

    def means(values: Array) -> Array:
        return shares * largest.totals(weight * values)[1:]

    def squares(values: Array) -> Array:
        return jnp.sum(weight * values * values, axis=0)

    def times(effects: Array) -> tuple[Array, Array]:
        """The Schur complement's product, and the means that it takes off."""
        # Along a direction that the largest factor spans too, the change is only rounding.
        own = jnp.sum(diagonal * effects**2)
        if table is not None:
            level = shares * (effects.T @ table).T
            product = diagonal * effects - table @ level
            return (jnp.sum(effects * product) > _MEAN_ROUNDING * own) * product, level
        level = means(others.times(effects))
        change = others.times(effects) - largest.times(level)
        is_curved = squares(change)[0] > epsilon(weights) ** 1.5 * own
        return is_curved * others.contract(weight * change), level

    def fit(column: Array) -> Any:
        # In units where no square overflows. A deleted row is zero, and then stays finite.
        column = column.astype(weights.dtype)
        unit = jnp.ones(1) if has_spare_digits else weights @ jnp.abs(column)
        scaled = jnp.where(weight > 0, column * safe_divide(1, unit)[None], 0)
        level = means(scaled)
        residuals = scaled - largest.times(level)
        # What rounding left of large means would have no solution.
        if not has_spare_digits:
            correction = means(residuals)
            level, residuals = level + correction, residuals - largest.times(correction)
        inside, between = squares(residuals), jnp.sum(counts * level**2, axis=0)
        moments = jnp.sum(counts * level, axis=0), inside + between
        if not rest:
            return [level], unit, jnp.ones(1, bool), moments
        goal = tolerance**2 * inside + has_spare_digits * _MEAN_ROUNDING**2 * between
        gradient = -others.contract(weight * residuals)
        end = minimise(times, gradient, inverse.__mul__, goal[0], _MAX_STEPS, 0 * level)
        effects = [end.u[span] for span in others.spans]
        effects.insert(place, level - end.image)
        return effects, unit, (end.size == 0)[None], moments

    return fit
