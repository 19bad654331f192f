"""The sampling distribution of a fit, and of linear functions of its parameters.

A function's loadings are its gradient in whitened coordinates, where the covariance is well
conditioned. Errors and tests are computed from loadings, and so keep their digits.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.pytree import Pytree, static
from jaxsl.linalg.basis import Basis
from jaxsl.runtime.precision import epsilon, nan_unless, safe_divide


class Coordinates(Pytree):
    """Whitened columns times C free directions of the K scores, and then the loss's own.

    Attributes:
        free: (K, C) orthonormal directions. Softmax's leave out the shift that changes nothing.
    """

    basis: Basis
    free: Array
    n_own: int = static()

    def functionals(self, rows: Array) -> Array:
        """The loadings of each score of each row, (m, K, parameters); NaN if not identified."""
        return jax.vmap(nan_unless)(self.identifies(rows), self.of_identified_part(rows))

    def of_identified_part(self, rows: Array) -> Array:
        white = jnp.einsum("mq,kc->mkqc", rows @ self.basis.whitener, self.free)
        loadings = white.reshape(len(rows), len(self.free), -1)
        return jnp.pad(loadings, ((0, 0), (0, 0), (0, self.n_own)))

    def identifies(self, rows: Array) -> Array:
        """Whether each function is the same at every minimiser: it ignores the null space."""
        missed, scale = self.unidentified_part(rows)
        return jnp.all(jnp.abs(missed) <= epsilon(rows) ** 0.5 * scale[:, None], axis=1)

    def unidentified_part(self, rows: Array) -> tuple[Array, Array]:
        """What each function has in the null space, on scaled columns, and its own size there."""
        basis, rows = lax.stop_gradient((self.basis, rows))
        missed = rows @ basis.matrix @ basis.inverse - rows
        units = safe_divide(1, jnp.abs(basis.inverse).max(axis=0))[None]
        scale = jnp.max(jnp.abs(rows) * units, axis=1)
        scale = jnp.where(scale > 0, scale, 1)
        # A column of zeros has no unit.
        missed = jnp.where(units > 0, missed * units, jnp.sign(rows) * scale[:, None])
        return jnp.where(basis.kept.all(), 0, missed), scale


class Distribution(Pytree):
    """A Gaussian, or Student's t where `df` is finite.

    Attributes:
        matrix: the covariance in the `coordinates`.
        apart: a root of what the rows of leverage near one add, in the problem's coordinates.
        is_penalised: for each of the problem's columns, whether a penalty biases its coefficient.
        lost: the projection on any directions along which the fit has run off.
        is_posterior: whether the covariance allows for that bias, so that functions have intervals.
    """

    coordinates: Coordinates
    matrix: Array
    apart: Array | None
    df: Array
    is_penalised: Array
    lost: Array | None = None
    is_posterior: bool = static(default=False)

    @property
    def whole(self) -> Array:
        """The covariance that loadings refer to."""
        if self.apart is None:
            return self.matrix
        identity = jnp.eye(self.apart.shape[1], dtype=self.matrix.dtype)
        return jax.scipy.linalg.block_diag(self.matrix, identity)

    def of_rows(self, rows: Array) -> Array:
        """The loadings of `rows @ x`: (m, K, parameters)."""
        return jax.vmap(nan_unless)(
            self.coordinates.identifies(rows), self.of_identified_part(rows)
        )

    def of_identified_part(self, rows: Array) -> Array:
        loadings = self._finite(self.coordinates.of_identified_part(rows))
        if self.apart is None:
            return loadings
        return jnp.concatenate([loadings, (rows @ self.apart)[:, None]], axis=2)

    def is_biased(self, by_x: Array) -> Array:
        """Whether each function, by its (m, columns, K) gradient, uses a penalised term."""
        used = by_x[:, -len(self.is_penalised) :] != 0
        return jnp.any(used & self.is_penalised[None, :, None], axis=(1, 2)) & (
            not self.is_posterior
        )

    def _finite(self, loadings: Array) -> Array:
        if self.lost is None:
            return loadings
        sizes = (
            jnp.abs(part).max(axis=-1, keepdims=True) for part in (loadings @ self.lost, loadings)
        )
        return loadings * jnp.where(next(sizes) > 0.01 * next(sizes), jnp.nan, 1).astype(
            loadings.dtype
        )

    def of_gradients(self, by_x: Array, by_own: Array) -> Array:
        """The loadings of m functions, from their (m, columns, K) and (m, own) gradients."""
        coordinates = self.coordinates
        white = jnp.einsum("mjk,jq,kc->mqc", by_x, coordinates.basis.whitener, coordinates.free)
        parts = [self._finite(jnp.hstack([white.reshape(len(by_x), -1), by_own]))]
        parts += [] if self.apart is None else [by_x[:, :, 0] @ self.apart]
        is_identified = jax.vmap(coordinates.identifies, 2)(by_x).all(axis=0)
        return jax.vmap(nan_unless)(is_identified, jnp.hstack(parts))

    def test_statistic(self, chi_squared: Array, df: Array) -> Array:
        """As it is for a Gaussian, and otherwise F."""
        return jnp.where(jnp.isinf(self.df), chi_squared, chi_squared / df)

    def covariance(self, loadings: Array) -> Array:
        """(m, K, m, K)."""
        return jnp.einsum("mkp,pr,nlr->mknl", loadings, self.whole, loadings)

    def standard_errors(self, loadings: Array) -> Array:
        """Each function is scaled first, since its variance may not fit in a float."""
        size = lax.stop_gradient(jnp.abs(loadings).max(axis=-1))
        units = loadings / jnp.where(size > 0, size, 1)[..., None]
        variances = jnp.einsum("...p,pr,...r->...", units, self.whole, units)
        # Two-way clusters can give a variance that is truly negative.
        rounding = epsilon(size) ** 0.5 * jnp.abs(self.matrix).max()
        return size * jnp.sqrt(jnp.where(variances < -rounding, jnp.nan, variances.clip(0)))


def estimable_wald(
    values: Array, loadings: Array, missed: Array, covariance: Array, n_given: int
) -> tuple[Array, Array]:
    """`wald` and its df, for those combinations of the functions that have no `missed` part."""
    count = len(values)
    identity = jnp.eye(count, dtype=values.dtype)

    def null_space(gram: Array) -> tuple[Array, Array]:
        sizes, vectors = jnp.linalg.eigh(gram)
        is_null = sizes < 4 * epsilon(gram) ** 0.75 * (1 + sizes[-1])
        return vectors.T * is_null[:, None], is_null

    gram = missed @ missed.T
    is_own = jnp.arange(count, dtype=jnp.int32) >= n_given
    given, is_given = null_space(jnp.where(is_own[:, None] | is_own[None], identity, gram))
    own, is_tested = null_space(gram + given.T @ given)
    combinations = jnp.vstack([given, own])
    # Each combination that is left out gives way to a zero with a variance of its own.
    spare = jnp.diag(~jnp.concatenate([is_given, is_tested])).astype(values.dtype)
    whole = jax.scipy.linalg.block_diag(covariance, jnp.eye(2 * count, dtype=values.dtype))
    statistic = wald(
        combinations @ values, jnp.hstack([combinations @ loadings, spare]), whole, count
    )
    df = is_tested.sum(dtype=values.dtype)
    return nan_unless(df > 0, statistic), df


def wald(values: Array, loadings: Array, covariance: Array, n_given: int = 0) -> Array:
    """`values' V^-1 values`, less that of the first `n_given`; NaN if V is singular."""
    if len(values) > len(covariance):
        return jnp.full((), jnp.nan, values.dtype)
    size = lax.stop_gradient(jnp.abs(loadings).max(axis=1))
    directions, upper = jnp.linalg.qr((loadings / size[:, None]).T)
    projected = directions.T @ covariance @ directions
    lower = jnp.linalg.cholesky(projected)
    solve = jax.scipy.linalg.solve_triangular
    white = solve(lower, solve(upper.T, values / size, lower=True), lower=True)
    least = epsilon(values) ** 0.75
    is_regular = jnp.abs(jnp.diagonal(upper)).min() > least
    is_regular &= jnp.all(jnp.diagonal(lower) ** 2 > least * jnp.diagonal(projected))
    return nan_unless(is_regular, jnp.sum(white[n_given:] ** 2))
