"""Linear discriminant analysis."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.model import Solution
from jaxsl.core.pytree import Pytree
from jaxsl.core.status import Status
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
    nan_unless_finite,
    out_of_range,
    require_columns,
)
from jaxsl.runtime.precision import safe_divide


class LDAParams(Pytree):
    """The Gaussians of an `LDA` fit, and the linear score `X @ coef + intercept` that they imply.

    The probabilities are `softmax(score)`, or for two classes `P(later class) = sigmoid(score)`.

    Attributes:
        priors: (K,) probabilities of the classes.
        means: (K, d), a row for each class.
        covariance: (d, d) after any shrinkage, or (d,) if diagonal.
        coef: (d, K), or (d,) for two classes.
        intercept: (K,), or () for two classes.
        x0: for two classes, the (d,) point on the line through the means at which the score is
            zero, so that the score is `coef @ (x - x0)`; otherwise None.

    Examples:
        >>> import jaxsl as sl
        >>> params = sl.fit(sl.LDA(), [[0], [2], [4], [6]], ["a", "a", "b", "b"]).params
        >>> params.priors.tolist(), params.means.tolist()
        ([0.5, 0.5], [[1.0], [5.0]])
    """

    priors: Array
    means: Array
    covariance: Array
    coef: Array
    intercept: Array
    x0: Array | None


class LDA(GaussianDiscriminant):
    r"""Linear discriminant analysis: Gaussian classes that share one covariance.

    The boundaries between the classes are planes. With priors π, means μ and the pooled covariance
    S, Bayes' rule gives

    $$
    P(k \mid x) \propto \pi_k \exp(-\frac{1}{2} (x - \mu_k)^T S^{-1} (x - \mu_k))
    $$

    The fit is in closed form. Constant and dependent columns are set aside, and `info.rank` counts
    the rest. A column that varies between the classes but not within them gives the status
    `SEPARATED`.

    `sl.fit` gives an `LDAParams` in `params`: the `priors`, `means` and `covariance`, and the
    `coef` and `intercept` of the linear score that they imply.

    Args:
        priors: (K,) probabilities of the sorted classes; None takes their shares of the rows.
        shrinkage: s, from 0 to 1, in `(1 - s) * S + s * mean(diag(S)) * I`.
        diagonal: take the columns to be independent within a class.
        unbiased: divide the scatter by `n - K`, as R does; False divides by n, which maximises
            the likelihood. n is the sum of the weights.

    Examples:
        The means are 1 and 6, so the boundary is at 3.5.

        >>> import jaxsl as sl
        >>> result = sl.fit(sl.LDA(), [[0], [1], [2], [4], [6], [8]], [0, 0, 0, 1, 1, 1])
        >>> print(f"sigmoid({result.params.coef[0]:.2f} * (x - {result.params.x0[0]:.2f}))")
        sigmoid(2.00 * (x - 3.50))

    References:
        Fisher (1936), "The use of multiple measurements in taxonomic problems", *Annals of
        Eugenics*.
    """

    def learn_from(self, data: Dataset, classes: Classes, unit: Array) -> Solution:
        present = classes.total > 0
        priors = self.priors_of(classes)
        divisor = classes.total.sum() - int(self.unbiased) * unit * present.sum(dtype=unit.dtype)
        pooled = classes.pooled_scatter(self.diagonal) / divisor
        target = self.variances(pooled).mean()
        covariance = self.shrunk(pooled, target)

        def product(directions: Array) -> Array:
            spread = classes.scatter_times(directions) / divisor
            return (1 - self.shrinkage) * spread + self.shrinkage * target * directions

        whitener = find_whitener(covariance, product, jnp.abs(classes.anchor).max(axis=0))
        centre = classes.anchor[present.argmax()]
        means = classes.means_from(centre)
        gaussians = Gaussians(Columns(centre, data.X.origin), means, whitener, present)
        faults = Faults(
            no_prior=jnp.isnan(priors).any(),
            out_of_range=out_of_range(self.variances(pooled), classes),
            too_light=divisor <= 0,
            singular=jnp.zeros_like(present),
        )
        params = _as_params(priors, covariance, gaussians)
        params, info, state = solved(data, params, GaussianState(gaussians, faults), faults.none)
        # A column that varies between the classes but not within them would get infinite weight.
        separates = (self.variances(covariance) == 0) & (means != 0).any(axis=0)
        status = jnp.where(info.converged & separates.any(), Status.SEPARATED.value, info.status)
        return Solution(params, info.replace(status=status, rank=whitener.rank), state)

    def apply_fitted(self, params: LDAParams, state: GaussianState | None, X: Columns) -> Array:
        self.require_params(params, LDAParams)
        require_columns(params, X)
        if state is None:
            rows = X.values
            level = params.intercept + X.origin @ params.coef
        else:
            rows = X.relative_to(state.gaussians.centre)
            level = _level(params.priors, params.coef, state.gaussians)
        return nan_unless_finite(X, rows @ params.coef + level[None])

    def whitener(self, params: LDAParams) -> Whitener:
        return find_whitener(params.covariance)

    def squared_distances(self, gaussians: Gaussians, centred: Array) -> Array:
        rows = gaussians.whitener.whiten(centred)
        means = gaussians.whitener.whiten(gaussians.means)
        return lax.map(lambda mean: jnp.sum((rows - mean[None]) ** 2, axis=1), means).T

    def coloured(self, params: LDAParams, whitener: Whitener, noise: Array, index: Array) -> Array:
        return colour(params.covariance, whitener, noise)


def _as_params(priors: Array, covariance: Array, gaussians: Gaussians) -> LDAParams:
    centre = gaussians.centre.values + gaussians.centre.origin
    whitener = gaussians.whitener
    middle = _middle(gaussians)
    coef = whitener.transposed().whiten(whitener.whiten(gaussians.means - middle[None])).T
    coef = jnp.where(gaussians.present[None], coef, 0)
    x0 = None
    if len(priors) == 2:
        coef = coef[:, 1] - coef[:, 0]
        gap = gaussians.means[1] - gaussians.means[0]
        x0 = centre + (middle - gap * safe_divide(jnp.diff(log_of(priors))[0], coef @ gap))
    intercept = _level(priors, coef, gaussians) - centre @ coef
    return LDAParams(priors, centre[None] + gaussians.means, covariance, coef, intercept, x0)


def _middle(gaussians: Gaussians) -> Array:
    """The mean of the means. Measured from it, the weights sum to zero over the classes."""
    return gaussians.means.mean(axis=0, where=gaussians.present[:, None])


def _level(priors: Array, coef: Array, gaussians: Gaussians) -> Array:
    """The score of the central row."""
    middle = _middle(gaussians)
    if coef.ndim == 1:
        return jnp.diff(log_of(priors))[0] - middle @ coef
    return log_of(priors) - jnp.sum((gaussians.means + middle[None]) * coef.T, axis=1) / 2
