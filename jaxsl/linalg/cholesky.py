"""Inverting a curvature matrix that may be singular or badly scaled."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.core.pytree import Pytree
from jaxsl.runtime.batching import by_batching
from jaxsl.runtime.precision import epsilon, safe_divide, where

# Up to this size a loop is as quick as LAPACK, which takes a fifth of a second to load.
_MAX_ELIMINATED = 16
# Up to this size it takes a millisecond or two. After a call to LAPACK, OpenBLAS's threads spin for
# a tenth of a second, and slow whatever else is running by up to a fifth.
_MAX_ELIMINATED_IN_LONG_WORK = 160
# Far past what any finite matrix with a unit diagonal has needed.
_MOST_SHIFT = 1e6


class InverseRoot(Pytree):
    """A matrix whose `root.T @ root` is the inverse of one that has this `diagonal`."""

    root: Array
    diagonal: Array

    @property
    def inflations(self) -> Array:
        """The variance inflation factors, which measure collinearity whatever the units."""
        return jnp.sum(self.root * self.root, axis=-2) * self.diagonal

    @property
    def inflation(self) -> Array:
        """The largest, which is infinite if a column is zero."""
        inflations = self.inflations
        return where(inflations > 0, inflations, jnp.inf).max()

    def solve(self, vector: Array) -> Array:
        return (self.root @ vector) @ self.root


def diagonal(matrix: Array) -> Array:
    """`jnp.diagonal` in two operations, where that takes forty."""
    return lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def plus_diagonal(matrix: Array, entries: ArrayLike) -> Array:
    """`matrix + diag(entries)`."""
    return matrix + _on_diagonal(entries, matrix)


@jax.jit
def equilibrate(matrix: Array) -> tuple[Array, Array]:
    """Scale a symmetric matrix to a unit diagonal; a zero column gets a scale of zero."""
    scale = safe_divide(1.0, jnp.sqrt(jnp.abs(diagonal(matrix))))
    return matrix * scale[:, None] * scale[None], scale


@functools.partial(jax.jit, static_argnames="in_long_work")
def inverse_root(matrix: Array, shift: float, in_long_work: bool = False) -> InverseRoot:
    """Invert `matrix + shift * diag(matrix)`, raising the shift until that is definite."""
    if in_long_work:
        root, scale = _factorise(matrix, shift, _root_in_long_work)
        return InverseRoot(root * scale[None], diagonal(matrix))
    return InverseRoot(_inverted(*_factorise(matrix, shift)), diagonal(matrix))


def bare_inverse_root(matrix: Array, in_long_work: bool = False) -> InverseRoot:
    """Invert `matrix` as it is. Unless it is definite, the inflation is infinite."""
    unit, scale = equilibrate(matrix)
    root = _root_in_long_work(unit) if in_long_work else _root(unit)
    return InverseRoot(root * scale[None], diagonal(matrix))


def solve_definite(matrix: Array, vector: Array) -> Array:
    """Solve with the nearest shift of `matrix` that is definite; a zero column gets zero."""
    lower, scale = _factorise(matrix, epsilon(matrix))
    return scale * jax.scipy.linalg.cho_solve((lower, True), scale * vector)


def solve_symmetric(matrix: Array, vector: Array) -> Array:
    """By the pseudo-inverse, on scaled columns. It is differentiable, and need not be definite."""
    scale = equilibrate(lax.stop_gradient(matrix))[1]
    unit = matrix * scale[:, None] * scale[None]
    inverse = jnp.linalg.pinv(unit, rtol=8 * epsilon(unit), hermitian=True)
    return scale * (inverse @ (scale * vector))


def _root(unit: Array) -> Array:
    """The inverse of the Cholesky factor."""
    return (
        _eliminated(unit)
        if len(unit) <= _MAX_ELIMINATED
        else _inverted(_cholesky(unit), np.ones((), unit.dtype))
    )


def _root_in_long_work(unit: Array) -> Array:
    is_between = _MAX_ELIMINATED < len(unit) <= _MAX_ELIMINATED_IN_LONG_WORK
    return by_batching(_eliminated, _root, unit) if is_between else _root(unit)


def _cholesky(matrix: Array) -> Array:
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


def _inverted(lower: Array, scale: ArrayLike) -> Array:
    columns = _on_diagonal(scale, lower)
    return lax.linalg.triangular_solve(lower, columns, left_side=True, lower=True)


def _on_diagonal(entries: ArrayLike, like: Array) -> Array:
    rows, columns = (lax.broadcasted_iota(jnp.int32, like.shape, axis) for axis in (0, 1))
    return where(rows == columns, entries, 0)


def _eliminated(matrix: Array) -> Array:
    """The inverse of the Cholesky factor, by elimination on `[matrix, identity]`."""
    size = len(matrix)
    rows = jnp.arange(size, dtype=jnp.int32)[:, None]

    def eliminate(k: Array, both: Array) -> Array:
        column = lax.dynamic_slice_in_dim(both, k, 1, axis=1, allow_negative_indices=False)
        row = lax.dynamic_slice_in_dim(both, k, 1, allow_negative_indices=False)
        pivot = lax.dynamic_slice_in_dim(row, k, 1, axis=1, allow_negative_indices=False)
        return both - where(rows > k, column / pivot, 0) * row

    start = jnp.concatenate([matrix, np.eye(size, dtype=matrix.dtype)], axis=1)
    both = lax.fori_loop(jnp.int32(0), jnp.int32(size - 1), eliminate, start)
    return both[:, size:] / jnp.sqrt(diagonal(both[:, :size]))[:, None]


def _factorise(
    matrix: Array, shift: float, factor: Callable[[Array], Array] = _cholesky
) -> tuple[Array, Array]:
    unit, scale = equilibrate(matrix)

    def attempt(last: tuple[Array, Array]) -> tuple[Array, Array]:
        return factor(plus_diagonal(unit, last[1])), 16 * last[1]

    def has_failed(last: tuple[Array, Array]) -> Array:
        return ~jnp.isfinite(last[0].sum()) & (last[1] < _MOST_SHIFT)

    first = jnp.full_like(unit, jnp.nan), jnp.asarray(shift, matrix.dtype)
    return lax.while_loop(has_failed, attempt, first)[0], scale
