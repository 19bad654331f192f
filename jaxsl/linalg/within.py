"""The within transformation: what is left of some columns once factors have explained all they can.

The largest factor is removed exactly, by subtracting its levels' means. Conjugate gradients fit the
others to what that leaves, which is to solve with the largest one's Schur complement.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsl.linalg.coded import CodedMatrix, Factor
from jaxsl.runtime.batching import repeat_while
from jaxsl.runtime.precision import epsilon, safe_divide

# Enough for factors that meet only in a chain of this many levels.
_MAX_STEPS = 10_000
# The gradient is only rounding once it is this many roundings of the column.
_ROUNDINGS = 4


class Within(NamedTuple):
    """`columns = residuals + sum(factor.times(effect))`, with the least weighted residuals.

    A column that the factors explain wholly has residuals of exactly zero.
    """

    residuals: Array
    effects: tuple[Array, ...]
    has_converged: Array


class _Search(NamedTuple):
    residuals: Array
    effects: Array
    direction: Array
    size: Array
    n_steps: Array


def within(
    columns: Array, weights: Array, factors: Sequence[Factor], n_regressors: int | None = None
) -> Within:
    """For finite (rows, m) columns. Only the first `n_regressors` may be set to zero."""
    place = max(range(len(factors)), key=lambda place: factors[place].width)
    largest = factors[place]
    others = (*factors[:place], *factors[place + 1 :])
    weights = weights[:, None]
    shares = safe_divide(1, largest.totals(weights)[1:])

    def means(values: Array) -> Array:
        return shares * largest.totals(weights * values)[1:]

    def demeaned(values: Array) -> Array:
        return values - largest.times(means(values))

    # In units where no square overflows.
    unit = jnp.sum(weights * jnp.abs(columns), axis=0, keepdims=True)
    scaled = jnp.where(weights > 0, safe_divide(columns, unit), 0)
    effects = []
    has_converged = jnp.array(True)
    if others:
        starts = [sum(factor.width for factor in others[:end]) for end in range(len(others))]
        matrix = CodedMatrix(columns[:, :0], others, tuple(starts))
        fitted, has_converged = _fit(matrix, demeaned(scaled), weights, demeaned)
        effects = [fitted[span] for span in matrix.spans]
        rest = scaled - matrix.times(fitted)
    else:
        rest = scaled

    # Twice, since the first means are rounded to the size of the columns and not the residuals.
    level = means(rest)
    rest -= largest.times(level)
    correction = means(rest)
    residuals = jnp.where(weights > 0, rest - largest.times(correction), 0)
    effects.insert(place, level + correction)

    is_explained = _squares(weights, residuals) < epsilon(columns) / 16 * _squares(weights, scaled)
    if n_regressors is not None:
        is_explained = is_explained.at[:, n_regressors:].set(False)
    residuals = jnp.where(is_explained, 0, unit * residuals)
    return Within(residuals, tuple(unit * effect for effect in effects), has_converged)


def _fit(
    matrix: CodedMatrix, start: Array, weights: Array, demeaned: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """Conjugate gradients for least squares, on each column."""
    inverse = safe_divide(1, matrix.contract(weights))
    goal = (_ROUNDINGS * epsilon(start)) ** 2 * _squares(weights, start)

    def turn(last: _Search, residuals: Array, effects: Array) -> _Search:
        gradient = matrix.contract(weights * residuals)
        size = jnp.sum(inverse * gradient**2, axis=0, keepdims=True)
        # A column that has finished stays so, or it would chase rounding along the null space.
        size = jnp.where((size > goal) & (last.size > 0), size, 0)
        direction = inverse * gradient + safe_divide(size, last.size) * last.direction
        return _Search(residuals, effects, direction, size, last.n_steps + 1)

    def advance(last: _Search) -> _Search:
        change = demeaned(matrix.times(last.direction))
        curvature = _squares(weights, change)
        # Along a direction that the largest factor spans too, the change is only rounding.
        own = jnp.sum(safe_divide(last.direction**2, inverse), axis=0, keepdims=True)
        size = jnp.where(curvature > epsilon(start) ** 1.5 * own, last.size, 0)
        length = safe_divide(size, curvature)
        moved = last.residuals - length * change, last.effects + length * last.direction
        return turn(last._replace(size=size), *moved)

    zero = jnp.zeros((matrix.n_columns, start.shape[1]), start.dtype)
    first = turn(_Search(start, zero, zero, jnp.ones_like(goal), jnp.int32(-1)), start, zero)
    end = repeat_while(lambda last: last.size.any() & (last.n_steps < _MAX_STEPS), advance, first)
    return end.effects, ~end.size.any()


def _squares(weights: Array, columns: Array) -> Array:
    return jnp.sum(weights * columns * columns, axis=0, keepdims=True)
