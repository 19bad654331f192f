"""Quadratic discriminant analysis."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.model import Solution
from jaxsl.core.pytree import Pytree
from jaxsl.linalg.moments import Classes
from jaxsl.linalg.whitening import Whitener, find_whitener
from jaxsl.models.direct import solved
from jaxsl.models.gaussian import (
    Faults,
    GaussianDiscriminant,
    Gaussians,
    GaussianState,
    colour,
    log_of,
    out_of_range,
    require_columns,
)
from jaxsl.runtime.precision import safe_divide


class QDAParams(Pytree):
    """The Gaussians of a `QDA` fit.

    Attributes:
        priors: (K,) probabilities of the classes.
        means: (K, d), a row for each class.
        covariances: (K, d, d) after any shrinkage, or (K, d) if diagonal.

    Examples:
        >>> import jaxsl as sl
        >>> params = sl.fit(sl.QDA(), [[0], [2], [4], [8]], ["a", "a", "b", "b"]).params
        >>> print(*(f"{variance:.1f}" for variance in params.covariances.ravel()))
        2.0 8.0
    """

    priors: Array
    means: Array
    covariances: Array


class QDA(GaussianDiscriminant):
    r"""Quadratic discriminant analysis: Gaussian classes, each with a covariance of its own.

    The boundaries between the classes are quadrics. With priors π, means μ and covariances S, the
    score of class k is

    $$
    \log \pi_k + \log N(x; \mu_k, S_k)
    $$

    and the probabilities are the softmax of the scores. Two classes have one score, the later's
    less the earlier's. The fit is in closed form. A class whose covariance is singular is an
    error, which `shrinkage` avoids.

    `sl.fit` gives a `QDAParams` in `params`: the `priors`, `means` and `covariances`.

    Args:
        priors: (K,) probabilities of the sorted classes; None takes their shares of the rows.
        shrinkage: s, from 0 to 1, in `(1 - s) * S + s * mean(diag(S)) * I` for each class's S.
        diagonal: take the columns to be independent within a class: Gaussian naive Bayes.
        unbiased: divide a class's scatter by `n - 1`, as R does; False divides by n, which
            maximises the likelihood. n is the sum of the class's weights.

    Examples:
        Two classes with the same mean:

        >>> import jaxsl as sl
        >>> X, y = [[-1], [0], [1], [-9], [0], [9]], 3 * ["narrow"] + 3 * ["wide"]
        >>> sl.predict(sl.fit(sl.QDA(), X, y), [[-5], [0], [5]]).tolist()
        ['wide', 'narrow', 'wide']

    References:
        Hastie, Tibshirani and Friedman (2009), *The Elements of Statistical Learning*, 2nd ed.,
        Springer.
    """

    def learn_from(self, data: Dataset, classes: Classes, unit: Array) -> Solution:
        present = classes.total > 0
        priors = self.priors_of(classes)
        divisors = jnp.where(present, classes.total - int(self.unbiased) * unit, 1)
        scatters = classes.scatters(self.diagonal)
        pooled = self.variances(scatters).sum(axis=0) / divisors.sum(where=present)

        def fit_class(index: Array) -> tuple[Array, Whitener]:
            share = safe_divide(1, divisors[index])
            own = share * scatters[index]
            # A class with no spread has no scale of its own to shrink towards.
            target = self.variances(own).mean()
            target = jnp.where(target > 0, target, pooled.mean())
            covariance = self.shrunk(own, target)

            def product(directions: Array) -> Array:
                spread = share * classes.scatter_times(directions, only=index)
                return (1 - self.shrinkage) * spread + self.shrinkage * target * directions

            # A constant column settles the matter, and spares the search for dependent ones.
            varies = (self.variances(covariance) != 0).all()
            magnitude = jnp.abs(classes.anchor[index])
            return covariance, find_whitener(jnp.where(varies, covariance, 0), product, magnitude)

        covariances, whitener = lax.map(fit_class, jnp.arange(len(priors), dtype=data.y.dtype))
        centre = Columns(classes.anchor[present.argmax()], data.X.origin)
        gaussians = Gaussians(centre, classes.means_from(centre.values), whitener, present)
        faults = Faults(
            no_prior=jnp.isnan(priors).any(),
            out_of_range=out_of_range(pooled, classes),
            too_light=divisors <= 0,
            singular=present & (whitener.rank < data.X.shape[1]),
        )
        params = QDAParams(
            priors, centre.replace(values=classes.anchor + classes.shift).dense(), covariances
        )
        return solved(data, params, GaussianState(gaussians, faults), faults.none)

    def apply_fitted(self, params: QDAParams, state: GaussianState | None, X: Columns) -> Array:
        self.require_params(params, QDAParams)
        require_columns(params, X)
        scores = self.log_densities(params, state, X) + log_of(params.priors)[None]
        return scores[:, 1] - scores[:, 0] if len(params.priors) == 2 else scores

    def count_covariances(self, n_classes: int) -> int:
        return n_classes

    def whitener(self, params: QDAParams) -> Whitener:
        whitener = lax.map(find_whitener, params.covariances)
        has_density = (whitener.rank == params.means.shape[1]) | (params.priors == 0)
        log_determinant = whitener.log_determinant * jnp.where(has_density, 1, jnp.nan)
        return whitener.replace(log_determinant=log_determinant)

    def squared_distances(self, gaussians: Gaussians, centred: Array) -> Array:
        def from_class(gaussian: tuple[Array, Whitener]) -> Array:
            mean, whitener = gaussian
            return jnp.sum(whitener.whiten(centred - mean[None]) ** 2, axis=1)

        return lax.map(from_class, (gaussians.means, gaussians.whitener)).T

    def coloured(self, params: QDAParams, whitener: Whitener, noise: Array, index: Array) -> Array:
        def fill(rows: Array, gaussian: tuple[Array, Array, Whitener]) -> tuple[Array, None]:
            which, covariance, whitener = gaussian
            return jnp.where(
                index[:, None] == which, colour(covariance, whitener, noise), rows
            ), None

        every_class = jnp.arange(len(params.priors), dtype=index.dtype)
        return lax.scan(fill, noise, (every_class, params.covariances, whitener))[0]
