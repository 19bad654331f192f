"""The within transformation: what is left of some columns once factors have explained all they can.

The largest factor is removed exactly, by subtracting its levels' means. Conjugate gradients fit the
others to what that leaves, which is to solve with the largest one's Schur complement.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.linalg.coded import CodedMatrix, Factor
from jaxsl.linalg.conjugate import Search, minimise
from jaxsl.runtime.float64 import in_float64
from jaxsl.runtime.precision import epsilon, safe_divide

# Enough for factors that meet only in a chain of this many levels.
_MAX_STEPS = 10_000
# The gradient is only rounding once it is this many roundings of the column.
_ROUNDINGS = 16
# Variation below this share of a column's size is float32's rounding, and is R's tolerance too.
_RESOLUTION = 2.0**-23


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
    return in_float64(solve, columns, weights, tuple(factors), origins, dtype=columns.dtype)


def _within(
    tolerance: float, columns: Array, weights: Array, factors: Sequence[Factor], origins: Array
) -> Within:
    place = max(range(len(factors)), key=lambda place: factors[place].width)
    largest = factors[place]
    others = (*factors[:place], *factors[place + 1 :])
    shares = safe_divide(1, largest.totals(weights[:, None])[1:])

    def means(values: Array) -> Array:
        return shares * largest.totals(weights[:, None] * values)[1:]

    starts = [sum(factor.width for factor in others[:end]) for end in range(len(others))]
    matrix = CodedMatrix(columns[:, :0], others, tuple(starts))
    inverse = safe_divide(1, matrix.contract(weights[:, None]))

    def of_column(column: Array) -> tuple[Any, ...]:
        # In units where no square overflows. A deleted row is zero, and then stays finite.
        column = column[:, None]
        unit = weights[None] @ jnp.abs(column)
        scaled = jnp.where(weights[:, None] > 0, column * safe_divide(1, unit), 0)
        level = means(scaled)
        residuals = scaled - largest.times(level)
        effects = []
        has_converged = jnp.array(True)
        if others:
            end = _fit(matrix, inverse, largest, shares, weights, residuals, tolerance)
            residuals -= matrix.times(end.u)
            effects = [end.u[span] for span in matrix.spans]
            has_converged = ~end.size.any()
        # This also takes off what rounding left of the first means, which may be far larger.
        correction = means(residuals)
        residuals = jnp.where(weights[:, None] == 0, 0, residuals - largest.times(correction))
        effects.insert(place, level + correction)
        moments = weights @ scaled, _squares(weights, scaled)
        return jax.tree.map(jnp.ravel, (residuals, effects, unit, has_converged, moments))

    # A column at a time keeps the scratch memory small, and is quicker for it.
    found = jax.tree.map(jnp.transpose, lax.map(of_column, columns.T))
    residuals, effects, unit, has_converged, (mean, square) = found
    count = len(origins)
    shift = safe_divide(origins, unit[0, :count])
    sizes = jnp.sqrt(square[0, :count] + shift * (2 * mean[0, :count] + shift * weights.sum()))
    resolved, rank = _resolved(residuals[:, :count], weights, _RESOLUTION * sizes)
    residuals = unit * jnp.hstack([resolved, residuals[:, count:]])
    return Within(residuals, tuple(unit * effect for effect in effects), has_converged.all(), rank)


def _resolved(columns: Array, weights: Array, noise: Array) -> tuple[Array, Array]:
    """Without the combinations of the columns that are smaller than their `noise`, and the rank."""
    if not columns.shape[1]:
        return columns, jnp.int32(0)
    scale = jnp.where(_squares(weights, columns)[0] > noise**2, safe_divide(1, noise), 0)
    gram = columns.T @ (weights[:, None] * columns) * jnp.outer(scale, scale)
    values, vectors = jnp.linalg.eigh(gram)
    is_noise = values <= 1 + 4 * epsilon(values) * values[-1]
    removed = scale[:, None] * ((vectors * is_noise[None]) @ vectors.T) * noise[None]
    kept = jnp.where(scale[None] > 0, jnp.eye(len(scale)) - removed, 0)
    return columns @ kept, jnp.sum(~is_noise)


def _fit(
    others: CodedMatrix,
    inverse: Array,
    largest: Factor,
    shares: Array,
    weights: Array,
    columns: Array,
    tolerance: float,
) -> Search:
    """Conjugate gradients on the normal equations, for columns that `largest` has no part in."""
    goal = tolerance**2 * _squares(weights, columns)

    def demeaned(values: Array) -> Array:
        return values - largest.times(shares * largest.totals(weights[:, None] * values)[1:])

    def times(effects: Array) -> tuple[Array, int]:
        change = demeaned(others.times(effects))
        # Along a direction that the largest factor spans too, the change is only rounding.
        own = jnp.sum(safe_divide(effects**2, inverse), axis=0, keepdims=True)
        is_curved = _squares(weights, change) > epsilon(columns) ** 1.5 * own
        return is_curved * others.contract(weights[:, None] * change), 0

    # Demeaned again, or what rounding left of large means would have no solution.
    gradient = -others.contract(weights[:, None] * demeaned(columns))
    return minimise(times, gradient, inverse.__mul__, goal, _MAX_STEPS, axis=0)


def _squares(weights: Array, columns: Array) -> Array:
    return weights[None] @ (columns * columns)
