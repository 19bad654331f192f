"""Polynomials of one column that are orthonormal on the training rows, as R's `poly` gives."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.dataset import Columns
from jaxsl.core.pytree import Pytree, static
from jaxsl.features.base import Transform, plain, row_counts
from jaxsl.features.standardize import Moments, Standardize
from jaxsl.runtime.precision import epsilon, safe_divide


class Recurrence(Pytree):
    """`norms[k] * p[k + 1] = (x - centres[k]) * p[k] - norms[k - 1] * p[k - 1]`."""

    moments: Moments
    constant: Array
    centres: Array
    norms: Array


class OrthogonalPolynomial(Transform):
    """Degrees 1 to `degree`. Those that too few distinct values leave undefined are zero."""

    degree: int = static()

    def learn(self, X: Columns, weights: Array, key: Array | None) -> Recurrence:
        """By Stieltjes' procedure."""
        moments = Standardize().learn(X, weights, None)
        x = jnp.where(weights > 0, Standardize().apply(moments, X).values[:, 0], 0)
        counts = row_counts(weights)
        constant = lax.rsqrt(counts.sum())

        def advance(last: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
            current, behind = last
            centre = counts @ (x * current**2)
            square = counts @ ((x - centre) * current - behind) ** 2
            is_defined = square > epsilon(x)
            norm = jnp.where(is_defined, jnp.sqrt(jnp.where(is_defined, square, 1)), 0)
            return _next(x, last, centre, norm), jnp.stack([centre, norm])

        centres, norms = lax.scan(advance, _first(x, constant), length=self.degree)[1].T
        return Recurrence(moments, constant, centres, norms)

    def apply(self, learned: Recurrence, X: Columns) -> Columns:
        x = Standardize().apply(learned.moments, X).values[:, 0]

        def advance(last: tuple[Array, Array], step: tuple[Array, Array]) -> tuple[object, Array]:
            following = _next(x, last, *step)
            return following, following[0]

        steps = learned.centres, learned.norms
        return plain(lax.scan(advance, _first(x, learned.constant), steps)[1].T)  # type: ignore[arg-type]


def _first(x: Array, constant: Array) -> tuple[Array, Array]:
    """A polynomial's values, and those of the one before it times the norm between them."""
    return jnp.full_like(x, constant), jnp.zeros_like(x)


def _next(x: Array, last: tuple[Array, Array], centre: Array, norm: Array) -> tuple[Array, Array]:
    current, behind = last
    return safe_divide((x - centre) * current - behind, norm), norm * current
