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
from jaxsl.runtime.precision import epsilon, full_precision, safe_divide, where

# Up to this size a loop is as quick as LAPACK, even for a batch of matrices.
_MAX_ELIMINATED = 16
# For one matrix, it adds a tenth to a small fit, where LAPACK takes a tenth of a second to load.
IN_SMALL_WORK = 32
# It takes a millisecond or two. After a call to LAPACK, OpenBLAS's threads spin for a tenth of a
# second, and slow whatever else is running by up to a fifth.
IN_LONG_WORK = 160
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


@functools.partial(jax.jit, static_argnums=2)
def inverse_root(matrix: Array, shift: float, most_alone: int = 0) -> InverseRoot:
    """Invert `matrix + shift * diag(matrix)`, raising the shift until that is definite."""
    root_of = functools.partial(_root, most_alone=most_alone) if most_alone else _root_by_lapack
    root, scale = _factorise(matrix, shift, root_of)
    return InverseRoot(root * scale[None], diagonal(matrix))


def bare_inverse_root(matrix: Array, most_alone: int = 0) -> InverseRoot:
    """Invert `matrix` as it is. Unless it is definite, the inflation is infinite.

    Args:
        most_alone: the largest size that avoids LAPACK outside a `vmap`, and has no derivative.
    """
    unit, scale = equilibrate(matrix)
    return InverseRoot(_root(unit, most_alone) * scale[None], diagonal(matrix))


def solve_definite(matrix: Array, vector: Array) -> Array:
    """Solve with the nearest shift of `matrix` that is definite; a zero column gets zero."""
    lower, scale = _factorise(matrix, epsilon(matrix), _cholesky)
    return scale * jax.scipy.linalg.cho_solve((lower, True), scale * vector)


def solve_symmetric(matrix: Array, vector: Array) -> Array:
    """By the pseudo-inverse, on scaled columns. It is differentiable, and need not be definite."""
    scale = equilibrate(lax.stop_gradient(matrix))[1]
    unit = matrix * scale[:, None] * scale[None]
    inverse = jnp.linalg.pinv(unit, rtol=8 * epsilon(unit), hermitian=True)
    return scale * (inverse @ (scale * vector))


@jax.custom_jvp
def inverted(matrix: Array) -> Array:
    """`jnp.linalg.inv`. A small matrix is spared LAPACK, by Gauss-Jordan with partial pivoting."""
    size = len(matrix)
    if not 0 < size <= IN_SMALL_WORK:
        return jnp.linalg.inv(matrix)

    def eliminate(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        both, is_used = state
        column = lax.dynamic_slice_in_dim(both, k, 1, axis=1, allow_negative_indices=False)
        place = lax.argmax(where(is_used, -1, jnp.abs(column)).ravel(), 0, jnp.int32)
        row, pivot = (lax.dynamic_slice_in_dim(part, place, 1) for part in (both, column))
        is_pivot = jnp.arange(size, dtype=jnp.int32)[:, None] == place
        return where(is_pivot, row / pivot, both - column * (row / pivot)), is_used | is_pivot

    start = jnp.concatenate([matrix, np.eye(size, dtype=matrix.dtype)], axis=1)
    state = start, jnp.zeros((size, 1), bool)
    both = lax.fori_loop(jnp.int32(0), jnp.int32(size), eliminate, state)[0]
    # The left half is now the permutation of the pivots.
    return jnp.round(both[:, :size]).T @ both[:, size:]


inverted.defjvps(full_precision(lambda change, inverse, _: -inverse @ change @ inverse))


def _root(unit: Array, most_alone: int = 0) -> Array:
    """The inverse of the Cholesky factor."""
    if len(unit) <= _MAX_ELIMINATED:
        return _eliminated(unit)
    if len(unit) <= most_alone:
        return by_batching(_eliminated, _root_by_lapack, unit)
    return _root_by_lapack(unit)


def _root_by_lapack(unit: Array) -> Array:
    identity = _on_diagonal(unit.dtype.type(1), unit)
    return lax.linalg.triangular_solve(_cholesky(unit), identity, left_side=True, lower=True)


def _cholesky(matrix: Array) -> Array:
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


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
    matrix: Array, shift: float, factor: Callable[[Array], Array]
) -> tuple[Array, Array]:
    unit, scale = equilibrate(matrix)

    def attempt(last: tuple[Array, Array]) -> tuple[Array, Array]:
        return factor(plus_diagonal(unit, last[1])), 16 * last[1]

    def has_failed(last: tuple[Array, Array]) -> Array:
        return ~jnp.isfinite(last[0].sum()) & (last[1] < _MOST_SHIFT)

    first = jnp.full_like(unit, jnp.nan), jnp.asarray(shift, matrix.dtype)
    return lax.while_loop(has_failed, attempt, first)[0], scale
