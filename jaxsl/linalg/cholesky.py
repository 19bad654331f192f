"""Inverting a curvature matrix that may be singular or badly scaled."""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxsl.core.batching import repeat_while
from jaxsl.core.precision import epsilon, safe_divide
from jaxsl.core.pytree import Pytree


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
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    root = lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)
    inflation = jnp.where(scale > 0, jnp.sum(root**2, axis=0), jnp.inf).max()
    return InverseRoot(root * scale[None], inflation)


def solve_definite(matrix: Array, vector: Array) -> Array:
    """Solve with the nearest shift of `matrix` that is definite; a zero column gets zero."""
    lower, scale = _factorise(matrix, epsilon(matrix))
    return scale * cho_solve((lower, True), scale * vector)


def _factorise(matrix: Array, shift: float) -> tuple[Array, Array]:
    unit, scale = equilibrate(matrix)

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        shifted = unit + jnp.diag(jnp.where(scale > 0, state[1], 1))
        return lax.linalg.cholesky(shifted, symmetrize_input=False), state[1] * 16

    def failed(state: tuple[Array, Array]) -> Array:
        return jnp.isnan(state[0][-1, -1]) & (state[1] < 1e6) & finite

    finite = jnp.isfinite(unit).all()
    start = jnp.full_like(unit, jnp.nan), jnp.asarray(shift, matrix.dtype)
    return repeat_while(failed, attempt, start)[0], scale
