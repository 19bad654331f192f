"""Solving a positive definite system that is too large to write out."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.precision import epsilon, poison_unless, safe_divide


def conjugate_gradients(product: Callable[[Array], Array], vector: Array, diagonal: Array) -> Array:
    """Solve `product(x) = vector`, differentiably. The answer is NaN if it was not reached."""
    eps = epsilon(vector)

    def solve(product: Callable[[Array], Array], vector: Array) -> Array:
        x, _ = jax.scipy.sparse.linalg.cg(
            product, vector, tol=16 * eps, M=lambda residual: safe_divide(residual, diagonal)
        )
        missed = jnp.linalg.norm(product(x) - vector)
        return poison_unless(missed <= eps**0.5 * jnp.linalg.norm(vector), x)

    return lax.custom_linear_solve(product, vector, solve, symmetric=True)
