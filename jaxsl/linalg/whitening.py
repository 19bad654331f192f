"""Whitening a covariance that may be singular or nearly so, whatever the columns' units."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.pytree import Pytree
from jaxsl.runtime.fallback import fallback
from jaxsl.runtime.precision import epsilon, full_precision, safe_divide

Product = Callable[[Array], Array]

# Rounding a covariance costs its inverse this factor in accuracy before we go back to the rows.
_BENIGN_INFLATION = 500.0


class Whitener(Pytree):
    """`whiten(x - mean)` has unit covariance, in the directions that have any variance.

    Attributes:
        matrix: (d, d), with a zero column for each direction that has none; (d,) if diagonal.
        log_determinant: of the covariance, over the other directions.
    """

    matrix: Array
    log_determinant: Array
    rank: Array

    def whiten(self, rows: Array) -> Array:
        return rows * self.matrix[None] if self.matrix.ndim == 1 else rows @ self.matrix

    def transposed(self) -> "Whitener":
        return self.replace(matrix=self.matrix.T)


def find_whitener(
    covariance: Array, product: Product | None = None, magnitude: Array | None = None
) -> Whitener:
    """Whiten a (d, d) covariance, or (d,) variances.

    Args:
        product: `covariance @ directions` worked out from the rows, which keeps the half of the
            digits that squaring them loses.
        magnitude: each column's size, which sets how much of its spread is only rounding.
    """
    if covariance.ndim == 1:
        varies = covariance != 0
        variance = jnp.where(varies, covariance, 1)
        matrix = jnp.where(varies, lax.rsqrt(variance), 0)
        return Whitener(matrix, jnp.log(variance).sum(), varies.sum(dtype=jnp.int32))
    found = _factorise(lax.stop_gradient(covariance), product, magnitude)
    matrix, log_determinant = _tied_to(covariance, found.matrix, found.log_determinant)
    return Whitener(matrix, log_determinant, found.rank)


@jax.custom_jvp
def _tied_to(covariance: Array, matrix: Array, log_determinant: Array) -> tuple[Array, Array]:
    """Give a whitener its derivative, which that of `eigh` is not at equal eigenvalues."""
    return matrix, log_determinant


@_tied_to.defjvp
@full_precision
def _tied_to_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[tuple, tuple]:
    matrix, log_determinant = _tied_to(*primals)
    change = matrix.T @ tangents[0] @ matrix
    return (matrix, log_determinant), (-matrix @ change / 2, jnp.trace(change))


def _factorise(covariance: Array, product: Product | None, magnitude: Array | None) -> Whitener:
    columns = find_whitener(jnp.diagonal(covariance))
    scale = columns.matrix
    eps = epsilon(covariance)
    # A constant column stands apart with a variance of one, and its scale of zero removes it.
    apart = (scale == 0).astype(scale.dtype)
    unit = covariance * scale[:, None] * scale[None] + jnp.diag(apart)

    def unit_product(directions: Array) -> Array:
        if product is None:
            return unit @ directions
        moved = lax.stop_gradient(product(scale[:, None] * directions))
        return scale[:, None] * moved + apart[:, None] * directions

    if product is None or magnitude is None:
        resolution = jnp.full_like(scale, 4 * eps**0.5)
    else:
        resolution = jnp.clip(eps * lax.stop_gradient(magnitude) * scale, eps ** (2 / 3), 1e-2)
    found = cholesky_whitener(unit)
    is_benign = jnp.sum(found.matrix**2, axis=1).max() < _BENIGN_INFLATION
    found = fallback(~is_benign, lambda: _by_directions(unit, unit_product, resolution), found)
    return Whitener(
        matrix=scale[:, None] * found.matrix,
        log_determinant=found.log_determinant + columns.log_determinant,
        rank=found.rank - (len(unit) - columns.rank),
    )


def cholesky_whitener(covariance: Array) -> Whitener:
    """Whiten a covariance that is positive definite. One that is not gives NaN."""
    lower = lax.linalg.cholesky(covariance)
    identity = jnp.eye(len(lower), dtype=lower.dtype)
    root = lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)
    return Whitener(root.T, 2 * jnp.log(jnp.diagonal(lower)).sum(), jnp.int32(len(lower)))


def _by_directions(unit: Array, product: Product, resolution: Array) -> Whitener:
    """Whiten roughly, measure those directions again, and drop those that are only rounding."""
    values, vectors = jnp.linalg.eigh(unit)
    values = jnp.maximum(values, 16 * epsilon(unit) * values[-1])
    rough = vectors * lax.rsqrt(values)[None]
    variances, turn = jnp.linalg.eigh(rough.T @ product(rough))
    directions = rough @ turn
    noise = jnp.sum((resolution[:, None] * directions) ** 2, axis=0)
    kept = variances > jnp.maximum(noise, 16 * epsilon(unit))
    squared_lengths = jnp.sum(directions**2, axis=0)
    # A dropped direction gives back the variance that the rough whitening assumed for it.
    logs = jnp.log(jnp.where(kept, variances, squared_lengths))
    # Rounding tilts the others towards the dropped ones, where the pseudo-inverse has nothing.
    dropped = jnp.where(kept[None], 0, directions * lax.rsqrt(squared_lengths)[None])
    directions -= dropped @ (dropped.T @ directions)
    matrix = directions * safe_divide(1, jnp.sqrt(jnp.where(kept, variances, 0)))[None]
    return Whitener(matrix, jnp.sum(jnp.log(values) + logs), kept.sum(dtype=jnp.int32))
