"""Solving a positive definite system that is too large to write out."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.runtime.precision import epsilon, nan_unless, safe_divide

_MAX_PRODUCTS = 20_000


def conjugate_gradients(product: Callable[[Array], Array], vector: Array, diagonal: Array) -> Array:
    """Solve `product(x) = vector`, differentiably. The answer is NaN if it was not reached.

    An entry whose `diagonal` is zero is left out of the system, and stays zero.
    """
    eps = epsilon(vector)
    scale = safe_divide(1, jnp.sqrt(diagonal))

    def solve(product: Callable[[Array], Array], vector: Array) -> Array:
        size = jnp.abs(vector).max()  # Or its squares could vanish.
        unit = safe_divide(vector, size)
        x, _ = jax.scipy.sparse.linalg.cg(product, unit, tol=16 * eps, maxiter=_MAX_PRODUCTS)
        missed = jnp.linalg.norm(product(x) - unit)
        return nan_unless(missed <= eps**0.5 * jnp.linalg.norm(unit), size * x)

    def scaled(x: Array) -> Array:
        return scale * product(scale * x)

    return scale * lax.custom_linear_solve(scaled, scale * vector, solve, symmetric=True)
