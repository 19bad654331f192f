"""Features of the Gaussian kernel `k(a, b) = exp(-|a - b|^2 / (2 * bandwidth^2))`."""

import math
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.core.dataset import Columns
from jaxsl.core.pytree import FINITE, POSITIVE, Pytree, number, require_count, static
from jaxsl.features.base import Transform, mean_row, plain
from jaxsl.features.gram import kernel_matrix, kernel_roundings, median_distance, require_widths
from jaxsl.features.landmarks import Landmarks, every_row, sampled_rows
from jaxsl.linalg.sampling import typical_row
from jaxsl.runtime.limits import check_matrix_memory, check_memory
from jaxsl.runtime.precision import epsilon
from jaxsl.runtime.shards import map_shards


class RBF(Transform):
    r"""Radial basis features: the Gaussian kernel between a row and each of some centres.

    $$
    z_j(x) = \exp\left( -\frac{\|x - c_j\|^2}{2 h^2} \right)
    $$

    Args:
        bandwidth: The kernel's width `h`, as one number or one for each column. None is the median
            distance between the training rows.
        centers: An `(m, d)` array; an int, to draw that many training rows with the fit's `key=`;
            or None for every training row, which is the kernel model. A training row that is
            deleted, or repeats another, gives a feature of zero.

    Examples:
        >>> import jaxsl as sl, numpy as np
        >>> bumps = sl.features.RBF(1.0, centers=np.array([[0.0], [2.0]]))
        >>> model = sl.Pipeline([bumps], sl.LinearRegression())
        >>> result = sl.fit(model, [[0], [1], [2], [3]], [1, 0, 3, 2])
        >>> print(np.array(sl.transform(result, [[0], [1]])).round(2))
        [[1.   0.14]
         [0.61 0.61]]
    """

    bandwidth: ArrayLike | None = number(POSITIVE, default=None, max_ndim=1)
    centers: ArrayLike | None = number(FINITE, default=None, max_ndim=2)
    n_centers: int | None = static(default=None)

    def __init__(self, bandwidth: ArrayLike | None = None, *, centers: Any = None) -> None:
        vars(self).update(bandwidth=bandwidth, centers=centers, n_centers=None)
        self.__post_init__()

    def __post_init__(self) -> None:
        if isinstance(self.centers, int | np.integer):
            require_count("centers", self.centers, least=1)
            vars(self).update(n_centers=int(self.centers), centers=None)

    def replace(self, **fields: Any) -> "RBF":
        return super().replace(**({"n_centers": None} if "centers" in fields else {}) | fields)

    def learn(self, X: Columns, weights: Array, key: Array | None) -> Landmarks:
        return self._centers(X, weights, key).replace(bandwidth=_chosen(self.bandwidth, X, weights))

    def _centers(self, X: Columns, weights: Array, key: Array | None) -> Landmarks:
        if self.n_centers is not None:
            return sampled_rows(X, weights, self.n_centers, self.require_key(key))
        if self.centers is None:
            self.check_memory(X, X.shape[0], "pass centers=, or use Nystroem")
            return every_row(X, weights)
        centers = jnp.asarray(self.centers)
        if centers.shape[1:] != X.shape[1:]:
            raise ValueError(
                f"centers must be (m, {X.shape[1]}), but its shape is {centers.shape}."
            )
        return Landmarks(plain(centers), jnp.ones(len(centers), bool))

    def padded_width(self, n_rows: int, n_columns: int) -> int | None:
        if self.n_centers is not None:
            return self.n_centers if self.n_centers <= n_rows else None
        return None if self.centers is None else np.shape(self.centers)[0]

    def apply(self, learned: Landmarks, X: Columns) -> Columns:
        self.check_memory(X, len(learned.active), "use fewer centers or rows", learned)
        return plain(_kernel(X, learned, self.bandwidth))


class NystroemBasis(Pytree):
    landmarks: Landmarks
    whitener: Array


class Nystroem(Transform):
    r"""Features whose inner products approximate the Gaussian kernel, from some training rows.

    The kernel is `k(a, b) = exp(-|a - b|^2 / (2 * h^2))`. The landmarks `C` are distinct training
    rows, drawn in proportion to their weights with the fit's `key=`. The features `z` have

    $$
    z(a) \cdot z(b) = k(a, C) \, k(C, C)^{-1} \, k(C, b)
    $$

    which is `k(a, b)` itself where either row is a landmark.

    Args:
        n_components: The number of landmarks, and of features. It is at most the number of rows.
        bandwidth: The kernel's width `h`, as one number or one for each column. None is the median
            distance between the training rows.

    Examples:
        With every row a landmark, the products are `exp(-distance**2 / 2)`.

        >>> import jax, jaxsl as sl, numpy as np
        >>> X, y = [[0], [1], [2]], [1, 0, 3]
        >>> model = sl.Pipeline([sl.features.Nystroem(3)], sl.LinearRegression(l2=0.1))
        >>> Z = np.array(sl.transform(sl.fit(model, X, y, key=jax.random.key(0)), X))
        >>> print((Z @ Z[0]).round(2))
        [1.   0.61 0.14]

    References:
        Williams and Seeger (2001), "Using the Nyström method to speed up kernel machines",
        *Advances in Neural Information Processing Systems*.
    """

    n_components: int = static(default=100)
    _: KW_ONLY
    bandwidth: ArrayLike | None = number(POSITIVE, default=None, max_ndim=1)

    def __post_init__(self) -> None:
        require_count("n_components", self.n_components, least=1)

    def learn(self, X: Columns, weights: Array, key: Array | None) -> NystroemBasis:
        self.check_memory(X, self.n_components, "use fewer components")
        work = "Nystroem would factorise a {} kernel matrix"
        remedy = "use fewer components"
        check_matrix_memory(work, self.n_components, X.dtype, remedy)
        landmarks = sampled_rows(X, weights, self.n_components, self.require_key(key))
        landmarks = landmarks.replace(bandwidth=_chosen(self.bandwidth, X, weights))
        active = landmarks.active
        gram = jnp.where(active[:, None], _kernel(landmarks.rows, landmarks, self.bandwidth), 0)
        return NystroemBasis(landmarks, whitener_of(gram, landmarks))

    def padded_width(self, n_rows: int, n_columns: int) -> int | None:
        return self.n_components if self.n_components <= n_rows else None

    def apply(self, learned: NystroemBasis, X: Columns) -> Columns:
        self.check_memory(X, self.n_components, "use fewer components or rows", learned)
        return plain(_kernel(X, learned.landmarks, self.bandwidth, learned.whitener))


class Waves(Pytree):
    centre: Columns
    frequencies: Array
    phases: Array
    bandwidth: Array | None = None


class RandomFourier(Transform):
    r"""Random cosine features, whose inner products are the Gaussian kernel on average.

    The kernel is `k(a, b) = exp(-|a - b|^2 / (2 * h^2))`, and the features are

    $$
    z_j(x) = \sqrt{2 / m} \, \cos(\omega_j \cdot (x - \bar{x}) / h + \phi_j)
    $$

    The frequencies are standard normal and the phases uniform, both drawn with the fit's `key=`.
    Rows are measured from their training mean. The error falls as `1 / sqrt(m)`.

    Args:
        n_components: `m`, the number of features.
        bandwidth: The kernel's width `h`, as one number or one for each column. None is the median
            distance between the training rows.

    Examples:
        >>> import jax, jaxsl as sl, numpy as np
        >>> X, y = [[0], [1], [2]], [1, 0, 3]
        >>> model = sl.Pipeline([sl.features.RandomFourier(200)], sl.LinearRegression(l2=0.1))
        >>> Z = np.array(sl.transform(sl.fit(model, X, y, key=jax.random.key(0)), X))
        >>> np.allclose(Z @ Z[0], np.exp([0, -0.5, -2]), atol=0.2)
        True

    References:
        Rahimi and Recht (2007), "Random features for large-scale kernel machines", *Advances in
        Neural Information Processing Systems*.
    """

    n_components: int = static(default=100)
    _: KW_ONLY
    bandwidth: ArrayLike | None = number(POSITIVE, default=None, max_ndim=1)

    def __post_init__(self) -> None:
        require_count("n_components", self.n_components, least=1)

    def learn(self, X: Columns, weights: Array, key: Array | None) -> Waves:
        self.check_memory(X, self.n_components, "use fewer components")
        work = "RandomFourier would draw {} frequencies"
        shape = (X.shape[1], self.n_components)
        check_memory(work, shape, X.dtype, "use fewer components", varies_with=key)
        for_frequencies, for_phases = jax.random.split(self.require_key(key))
        return Waves(
            mean_row(X, weights),
            jax.random.normal(for_frequencies, (X.shape[1], self.n_components), X.dtype),
            jax.random.uniform(for_phases, (self.n_components,), X.dtype, maxval=2 * math.pi),
            _chosen(self.bandwidth, X, weights),
        )

    def padded_width(self, n_rows: int, n_columns: int) -> int:
        return self.n_components

    def apply(self, learned: Waves, X: Columns) -> Columns:
        self.check_memory(X, self.n_components, "use fewer components or rows", learned)
        scaled = (
            X.relative_to(learned.centre)
            / _widths(learned.bandwidth if self.bandwidth is None else self.bandwidth, X)[None]
        )
        waves = jnp.cos(scaled @ learned.frequencies + learned.phases[None])
        return plain(math.sqrt(2 / self.n_components) * waves)


def whitener_of(gram: Array, landmarks: Landmarks) -> Array:
    """The upper triangle W for which `k(X, landmarks) @ W` has the kernel's inner products."""
    # Cholesky, because an eigendecomposition has no derivative where eigenvalues meet.
    size = jnp.abs(gram).sum(axis=1).max() + kernel_roundings(landmarks.rows) * gram.max()
    jitter = 4 * epsilon(gram) * lax.stop_gradient(size)
    lower = lax.linalg.cholesky(
        gram + jnp.diag(jnp.where(landmarks.active, jitter, 1)), symmetrize_input=False
    )
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    return jax.scipy.linalg.solve_triangular(lower, identity, lower=True).T


def _chosen(given: ArrayLike | None, X: Columns, weights: Array) -> Array | None:
    return median_distance(X, weights) if given is None else None


def _kernel(
    X: Columns, landmarks: Landmarks, bandwidth: Any, whitener: Array | None = None
) -> Array:
    bandwidth = landmarks.bandwidth if bandwidth is None else bandwidth
    centers = landmarks.rows
    centre = typical_row(lax.stop_gradient(centers.values), landmarks.active.astype(X.dtype))

    def finish(tile: Array) -> Array:
        tile = jnp.where(landmarks.active[None], tile, 0)
        return tile if whitener is None else tile @ whitener

    def on_shard(values: Array) -> Array:
        return kernel_matrix(X.replace(values=values), centers, bandwidth, None, centre, finish)

    return map_shards(on_shard, X.values)


def _widths(bandwidth: Any, X: Columns) -> Array:
    require_widths(bandwidth, X)
    return jnp.full(X.shape[1], bandwidth, X.dtype)
