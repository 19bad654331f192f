"""Distances between vectors. A row of any other shape is flattened."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.core.pytree import AT_LEAST_ONE, number
from jaxsl.distances.base import Distance, safe_sqrt
from jaxsl.linalg.moments import Classes
from jaxsl.linalg.whitening import Whitener, cholesky_whitener, find_whitener
from jaxsl.runtime.limits import check_matrix_memory
from jaxsl.runtime.precision import safe_divide
from jaxsl.runtime.tracing import is_traced


class Euclidean(Distance):
    r"""The straight-line distance between two rows.

    $$
    d(a, b) = \sqrt{\sum_j (a_j - b_j)^2}
    $$

    Examples:
        >>> import jaxsl as sl
        >>> float(sl.distances.Euclidean()([0, 0], [3, 4]))
        5.0
    """

    ignores_origin: ClassVar[bool] = True
    embeds: ClassVar[bool] = True

    def between(self, a: Array, b: Array) -> Array:
        return safe_sqrt(self.key(a, b))

    def squared(self, a: Array, b: Array) -> Array:
        return self.key(a, b)

    def key(self, a: Array, b: Array) -> Array:
        return jnp.sum((a - b) ** 2)


class Cosine(Distance):
    r"""One less the cosine of the angle between two rows, from 0 to 2.

    $$
    d(a, b) = 1 - \frac{a \cdot b}{\|a\| \|b\|}
    $$

    It is accurate at small angles too. A row of zeros is at 1 from every row but another such.

    Examples:
        >>> import jaxsl as sl
        >>> distance = sl.distances.Cosine()
        >>> [round(float(distance([1, 0], b)), 3) for b in ([5, 0], [0, 1], [-1, 0])]
        [0.0, 1.0, 2.0]
    """

    embeds: ClassVar[bool] = True

    def between(self, a: Array, b: Array) -> Array:
        return self.key(a, b) / 2

    def key(self, a: Array, b: Array) -> Array:
        return jnp.sum((_direction(a) - _direction(b)) ** 2)

    def embed(self, rows: Array, centre: Array) -> Array:
        return jax.vmap(_direction)(rows)

    def similarity(self, distance: Array) -> Array:
        return jnp.maximum(1 - distance, 0)


class Minkowski(Distance):
    r"""The p-norm of the difference between two rows.

    $$
    d(a, b) = \left( \sum_j |a_j - b_j|^p \right)^{1/p}
    $$

    Args:
        p: The power, at least 1. 1 is the city-block distance, 2 the Euclidean, and `inf` the
            largest difference.

    Examples:
        >>> import jaxsl as sl, numpy as np
        >>> [round(float(sl.distances.Minkowski(p)([0, 0], [3, 4])), 3) for p in (1, 2, np.inf)]
        [7.0, 5.0, 4.0]
    """

    p: ArrayLike = number(AT_LEAST_ONE, default=2.0)

    ignores_origin: ClassVar[bool] = True

    def between(self, a: Array, b: Array) -> Array:
        sizes = jnp.abs(a - b)
        # In units of the largest difference, no power overflows.
        unit = lax.stop_gradient(sizes.max())
        p = jnp.where(jnp.isinf(self.p), 1, self.p)
        powers = jnp.where(sizes == 0, 0, jnp.where(sizes == 0, 1, safe_divide(sizes, unit)) ** p)
        norm = unit * jnp.where(unit == 0, 1, powers.sum()) ** (1 / p)
        return jnp.where(jnp.isinf(self.p), sizes.max(), norm)

    def squared(self, a: Array, b: Array) -> Array:
        coincide = (self.p == 2) & (a == b).all()
        return jnp.where(coincide, Euclidean().key(a, b), self.between(a, b) ** 2)

    def key(self, a: Array, b: Array) -> Array:
        # A traced power is slow, and rounds away the ties that whole numbers have.
        usual = [
            lambda a, b: jnp.abs(a - b).sum(),
            Euclidean().key,
            lambda a, b: jnp.abs(a - b).max(),
        ]
        which = jnp.stack([self.p == 1, self.p == 2, jnp.isinf(self.p), True]).argmax()
        return lax.switch(which, [*usual, self.between], a, b)


class Mahalanobis(Distance):
    r"""The Euclidean distance after the columns are whitened by a covariance.

    $$
    d(a, b) = \sqrt{(a - b)^\top \Sigma^{-1} (a - b)}
    $$

    Args:
        covariance: A positive definite `(d, d)` matrix. With None, k-NN takes the unbiased
            covariance of its training rows, and ignores any direction in which they do not vary. A
            direct call needs the matrix.

    Examples:
        The columns have standard deviations of 10 and 1.

        >>> import jaxsl as sl
        >>> distance = sl.distances.Mahalanobis([[100, 0], [0, 1]])
        >>> print(f"{distance([0, 0], [30, 4]):.2f}")
        5.00
    """

    covariance: Any = None

    ignores_origin: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.covariance is not None and not is_traced(self.covariance):
            matrix = np.asarray(self.covariance, float)
            _require_definite(matrix)
            vars(self)["covariance"] = matrix

    def prepared(self, rows: Array | None, weight: Array | None) -> Distance:
        if self.covariance is not None:
            return _Whitened(cholesky_whitener(jnp.asarray(self.covariance)))
        if rows is None or weight is None:
            raise ValueError("Outside k-NN there are no rows to learn from: pass a covariance.")
        rows = rows.reshape(len(rows), -1)
        divisor = weight.sum() - 1
        # Weights that sum to one or less cannot be counts, and the divisor changes no ranking.
        divisor = jnp.where(divisor > 1e-3, divisor, weight.sum())
        work = "Mahalanobis would factorise a {} covariance"
        remedy = "use Standardize and Euclidean"
        check_matrix_memory(work, rows.shape[1], rows.dtype, remedy)
        group = Classes.of(rows, jnp.zeros(len(rows), jnp.int32), weight / divisor, 1)
        covariance = group.pooled_scatter(diagonal=False)
        return _Whitened(find_whitener(covariance, group.scatter_times, jnp.abs(group.anchor[0])))

    def check_shape(self, shape: tuple[int, ...]) -> None:
        expected = (int(np.prod(shape)),) * 2
        if self.covariance is not None and np.shape(self.covariance) != expected:
            raise ValueError(
                f"covariance must have shape {expected} for these rows, but its shape is "
                f"{np.shape(self.covariance)}."
            )


class _Whitened(Euclidean):
    """A Mahalanobis distance whose covariance has been factorised."""

    whitener: Whitener

    def is_sound(self) -> Array:
        return jnp.isfinite(self.whitener.log_determinant)

    def key(self, a: Array, b: Array) -> Array:
        return jnp.sum(self.whitener.whiten((a - b).ravel()) ** 2)

    def embed(self, rows: Array, centre: Array) -> Array:
        return self.whitener.whiten(super().embed(rows - centre[None], centre))


def _direction(row: Array) -> Array:
    """The unit vector, with one more axis for rows of zeros to point along."""
    largest = lax.stop_gradient(jnp.abs(row).max())
    scaled = safe_divide(row.ravel(), largest)
    return jnp.append(
        safe_divide(scaled, safe_sqrt(jnp.sum(scaled**2))), (largest == 0).astype(row.dtype)
    )


def _require_definite(matrix: np.ndarray) -> None:
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"covariance must be a square matrix, but its shape is {matrix.shape}.")
    if np.isfinite(matrix).all() and (np.diagonal(matrix) > 0).all():
        deviations = np.sqrt(np.diagonal(matrix))
        unit = matrix / np.outer(deviations, deviations)
        if np.allclose(unit, unit.T, atol=1e-5) and np.linalg.eigvalsh(unit)[0] > 1e-14:
            return
    raise ValueError("covariance must be finite, symmetric and positive definite.")
