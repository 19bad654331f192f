"""The within transformation: what is left of some columns once factors have explained all they can.

The largest factor is removed exactly, by subtracting its levels' means. Conjugate gradients fit the
others to what that leaves, which is to solve with the largest one's Schur complement.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsl.linalg.coded import CodedMatrix, Factor
from jaxsl.linalg.conjugate import Search, minimise
from jaxsl.runtime.precision import epsilon, safe_divide

# Enough for factors that meet only in a chain of this many levels.
_MAX_STEPS = 10_000
# The gradient is only rounding once it is this many roundings of the column.
_ROUNDINGS = 16


class Within(NamedTuple):
    """`columns = residuals + sum(factor.times(effect))`, with the least weighted residuals.

    A column that the factors explain wholly has residuals of exactly zero.
    """

    residuals: Array
    effects: tuple[Array, ...]
    has_converged: Array


def within(
    columns: Array, weights: Array, factors: Sequence[Factor], n_regressors: int | None = None
) -> Within:
    """For finite (rows, m) columns. Only the first `n_regressors` may be set to zero."""
    place = max(range(len(factors)), key=lambda place: factors[place].width)
    largest = factors[place]
    others = (*factors[:place], *factors[place + 1 :])
    shares = safe_divide(1, largest.totals(weights[:, None])[1:])

    def means(values: Array) -> Array:
        return shares * largest.totals(weights[:, None] * values)[1:]

    # In units where no square overflows. A deleted row is zero, and then stays finite.
    unit = weights[None] @ jnp.abs(columns)
    scaled = jnp.where(weights[:, None] > 0, columns * safe_divide(1, unit), 0)
    level = means(scaled)
    residuals = scaled - largest.times(level)
    effects = []
    has_converged = jnp.array(True)
    if others:
        starts = [sum(factor.width for factor in others[:end]) for end in range(len(others))]
        matrix = CodedMatrix(columns[:, :0], others, tuple(starts))
        end = _fit(matrix, largest, shares, weights, residuals)
        residuals -= matrix.times(end.u)
        effects = [end.u[span] for span in matrix.spans]
        has_converged = ~end.size.any()

    # This also takes off what rounding left of the first means, which may be far larger.
    correction = means(residuals)
    residuals -= largest.times(correction)
    effects.insert(place, level + correction)

    # Scaled columns have a mean magnitude of 1.
    is_explained = _squares(weights, residuals) < epsilon(columns) / 16
    if n_regressors is not None:
        is_explained = is_explained.at[:, n_regressors:].set(False)
    residuals = jnp.where(is_explained | (weights[:, None] == 0), 0, unit * residuals)
    return Within(residuals, tuple(unit * effect for effect in effects), has_converged)


def _fit(
    others: CodedMatrix, largest: Factor, shares: Array, weights: Array, columns: Array
) -> Search:
    """Conjugate gradients on the normal equations, for columns that `largest` has no part in."""
    inverse = safe_divide(1, others.contract(weights[:, None]))
    goal = (_ROUNDINGS * epsilon(columns)) ** 2 * _squares(weights, columns)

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
