"""Inverting a curvature matrix that may be singular or badly scaled."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxsl.core.pytree import Pytree
from jaxsl.runtime.batching import repeat_while
from jaxsl.runtime.precision import epsilon, inner, safe_divide

# Up to this size a loop is as quick as LAPACK, which takes a fifth of a second to load.
_MAX_ELIMINATED = 16
# Far past what any finite matrix with a unit diagonal has needed.
_MOST_SHIFT = 1e6


class InverseRoot(Pytree):
    """A matrix whose `root.T @ root` is the inverse.

    Attributes:
        inflation: the largest variance inflation factor, which measures collinearity whatever
            the columns' units. It is infinite where a column is zero.
    """

    root: Array
    inflation: Array

    def solve(self, vector: Array) -> Array:
        return (self.root @ vector) @ self.root


def equilibrate(matrix: Array) -> tuple[Array, Array]:
    """Scale a symmetric matrix to a unit diagonal; a zero column gets a scale of zero."""
    scale = safe_divide(1, jnp.sqrt(jnp.abs(jnp.diagonal(matrix))))
    return matrix * scale[:, None] * scale[None], scale


def inverse_root(matrix: Array, shift: float) -> InverseRoot:
    """Invert `matrix + shift * diag(matrix)`, raising the shift until that is definite."""
    lower, scale = _factorise(matrix, shift)
    return _rescaled(_inverted(lower), scale)


def bare_inverse_root(matrix: Array) -> InverseRoot:
    """Invert `matrix` as it is. Unless it is definite, the inflation is infinite."""
    unit, scale = equilibrate(matrix)
    if len(matrix) <= _MAX_ELIMINATED:
        return _rescaled(_eliminated(unit), scale)
    return _rescaled(_inverted(lax.linalg.cholesky(unit, symmetrize_input=False)), scale)


def solve_definite(matrix: Array, vector: Array) -> Array:
    """Solve with the nearest shift of `matrix` that is definite; a zero column gets zero."""
    return solve_with_pivot(matrix, vector)[0]


def solve_with_pivot(matrix: Array, vector: Array) -> tuple[Array, Array]:
    """`solve_definite`, and the least pivot that the matrix has shown with its columns scaled.

    Cholesky's own can hide a weak direction. The solution leans that way, so it counts as one too.
    """
    lower, scale = _factorise(matrix, epsilon(matrix))
    solution = cho_solve((lower, True), scale * vector)
    along = inner(solution, scale * vector) / inner(solution, solution)
    return scale * solution, jnp.fmin(jnp.diagonal(lower).min() ** 2, along)


def is_faint(pivot: Array) -> Array:
    """Whether a solve with this least pivot keeps only a third of the digits."""
    return pivot < epsilon(pivot) ** (2 / 3)


def solve_symmetric(matrix: Array, vector: Array) -> Array:
    """By the pseudo-inverse, on scaled columns. It is differentiable, and need not be definite."""
    scale = equilibrate(lax.stop_gradient(matrix))[1]
    unit = matrix * scale[:, None] * scale[None]
    inverse = jnp.linalg.pinv(unit, rtol=8 * epsilon(unit), hermitian=True)
    return scale * (inverse @ (scale * vector))


def _rescaled(root: Array, scale: Array) -> InverseRoot:
    inflation = jnp.sum(root**2, axis=0)
    inflation = jnp.where((scale > 0) & ~jnp.isnan(inflation), inflation, jnp.inf).max()
    return InverseRoot(root * scale[None], inflation)


def _inverted(lower: Array) -> Array:
    identity = jnp.eye(len(lower), dtype=lower.dtype)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)


def _eliminated(matrix: Array) -> Array:
    """The inverse of the Cholesky factor, by elimination on `[matrix, identity]`."""
    size = len(matrix)
    rows = jnp.arange(size, dtype=jnp.int32)[:, None]

    def eliminate(k: Array, both: Array) -> Array:
        column = lax.dynamic_slice_in_dim(both, k, 1, axis=1, allow_negative_indices=False)
        row = lax.dynamic_slice_in_dim(both, k, 1, allow_negative_indices=False)
        pivot = lax.dynamic_slice_in_dim(row, k, 1, axis=1, allow_negative_indices=False)
        return both - jnp.where(rows > k, column / pivot, 0) * row

    start = jnp.hstack([matrix, jnp.eye(size, dtype=matrix.dtype)])
    both = lax.fori_loop(jnp.int32(0), jnp.int32(size - 1), eliminate, start)
    return both[:, size:] / jnp.sqrt(jnp.diagonal(both))[:, None]


class _Attempt(NamedTuple):
    lower: Array
    next_shift: Array


def _factorise(matrix: Array, shift: float) -> tuple[Array, Array]:
    unit, scale = equilibrate(matrix)

    def attempt(last: _Attempt) -> _Attempt:
        shifted = unit + jnp.diag(jnp.where(scale > 0, last.next_shift, 1))
        return _Attempt(lax.linalg.cholesky(shifted, symmetrize_input=False), last.next_shift * 16)

    def failed(last: _Attempt) -> Array:
        return jnp.isnan(last.lower[-1, -1]) & (last.next_shift < _MOST_SHIFT) & finite

    finite = jnp.isfinite(unit).all()
    start = _Attempt(jnp.full_like(unit, jnp.nan), jnp.asarray(shift, matrix.dtype))
    return repeat_while(failed, attempt, start).lower, scale
