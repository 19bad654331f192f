"""Laplace's Gaussian approximation to the posterior."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.fit import Fit
from jaxsl.core.model import Task
from jaxsl.core.padding import padded
from jaxsl.core.pytree import BY_ROW, Pytree, require_count, static
from jaxsl.core.status import Status
from jaxsl.inference.goodness import log_likelihood
from jaxsl.inference.information import information_of
from jaxsl.inference.inputs import (
    Method,
    needs_fallback,
    prepare_training_rows,
    require_own_rows,
)
from jaxsl.inference.sandwich import sandwich_of
from jaxsl.inference.view import query_rows, require_fixed_effects, view_of
from jaxsl.inputs.queries import prepare_queries, require_fit
from jaxsl.models.linear import LinearParams
from jaxsl.runtime.batching import over_batch
from jaxsl.runtime.compiling import compiled, compiled_with
from jaxsl.runtime.fallback import fallbacks_on_demand
from jaxsl.runtime.limits import check_memory
from jaxsl.runtime.precision import nan_unless

# The trapezoid rule on a normal density, which suits a sigmoid better than Gauss-Hermite does.
_NODES = np.linspace(-8, 8, 513)
_MASSES = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()


class Posterior(Pytree):
    """A Gaussian over the coefficients, as `laplace` returns it.

    Attributes:
        mean: The fitted coefficients with the intercept first, `(terms,)`, or `(terms, K)` for K
            classes.
        log_evidence: The log marginal likelihood, with a flat prior of density 1 on each
            coefficient that is not penalised.

    Examples:
        >>> import jax, jaxsl as sl
        >>> X, y = [[0], [0], [0], [0], [1], [1], [1], [1]], [0, 0, 0, 1, 0, 1, 1, 1]
        >>> result = sl.fit(sl.LogisticRegression(), X, y)
        >>> posterior = sl.inference.laplace(result, X, y)
        >>> draws = posterior.sample(jax.random.key(0), 1000)
        >>> draws.coef.shape
        (1000, 1)
        >>> print(f"{(draws.coef > 0).mean():.1f}")  # The chance that the slope is positive.
        0.9
    """

    mean: Array
    log_evidence: Array
    _fit: Fit
    _centre: Columns | None
    # Square roots of the covariance, (terms, K, parameters), in the user's and the view's columns.
    _root: Array
    _view_root: Array
    _has_intercept: bool = static()

    @property
    def covariance(self) -> Array:
        """The covariance of the coefficients: `(terms, terms)`, or `(terms, K, terms, K)`."""
        matrix = jnp.einsum("...ikp,...jlp->...ikjl", self._root, self._root, precision="highest")
        return matrix if self._fit.model.task is Task.MULTICLASS else matrix[..., 0, :, 0]

    def sample(self, key: Array, n_draws: int) -> LinearParams:
        """Draw parameters from the posterior.

        Args:
            key: A random key.
            n_draws: How many draws.

        Returns:
            `LinearParams` whose `coef` and `intercept` have an axis for the draws, after any batch
                axes.
        """
        require_count("n_draws", n_draws, least=1)
        return _sample(self, key, n_draws)

    def predict_proba(
        self,
        X: Any,
        *,
        offset: Any = None,
        unseen: str | None = None,
        key: Array | None = None,
        n_draws: int = 1000,
    ) -> Array:
        """Class probabilities averaged over the posterior.

        Two classes are integrated by quadrature, and more by draws.

        Args:
            X: The `n` rows to predict.
            offset: What is added to each row's score.
            unseen: As for `predict`.
            key: A random key, which a model of K classes needs.
            n_draws: How many draws such a model is averaged over.

        Returns:
            The `(n, K)` probabilities.
        """
        task = self._fit.model.task
        if task is Task.REGRESSION:
            raise TypeError("predict_proba is for classifiers; use sample, or confidence_interval.")
        if task is Task.MULTICLASS and key is None:
            raise ValueError("K classes are averaged over draws, so pass key=jax.random.key(0).")
        require_count("n_draws", n_draws, least=1)
        if unseen == "average" and self._batch_ndim:  # Each entry has its own average.
            options: Any = {"offset": offset, "unseen": unseen, "key": key, "n_draws": n_draws}
            return jax.vmap(lambda entry: entry.predict_proba(X, **options))(self)
        result, columns, offset = prepare_queries(self._fit, X, offset, unseen)
        return _predict_proba(self.replace(_fit=result), columns, offset, key, n_draws)

    @property
    def _batch_ndim(self) -> int:
        return self.log_evidence.ndim

    def _map(self, function: Any) -> Any:
        self._fit._require_precision()
        return over_batch(function, self._batch_ndim)(self)


def laplace(
    result: Fit,
    X: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    offset: Any = None,
    classes: Any = None,
    weights: str | None = None,
    dispersion: Any = None,
) -> Posterior:
    r"""Laplace's approximation to the posterior: a Gaussian centred on the fit.

    Its precision is the observed Hessian of the negative log posterior. For the Hessian `H` of the
    fit's objective, and the dispersion `phi`:

    $$
    \Sigma = \frac{\phi}{\sum_i w_i} H^{-1}
    $$

    So `l2` is a Gaussian prior of precision `l2 * sum(w) / dispersion`, and the fit is the MAP
    estimate. It serves linear models whose loss is a likelihood with no parameters of its own to
    fit.

    Args:
        result: A `Fit`, or a batch of them.
        X: The inputs that were fitted.
        y: The responses or labels that were fitted, unless the fit keeps their name.
        sample_weight: The weights that were fitted, which count as repeats of a row.
        offset: The offset that was fitted, if there was one.
        classes: All the labels. By default they are the fit's.
        weights: What `sample_weight` means, as for `summary`. A survey's have no likelihood.
        dispersion: A known value. By default a family's dispersion, such as the noise variance of
            least squares, is Pearson's estimate.

    Returns:
        A `Posterior`. Its covariance, evidence, draws and probabilities are NaN if the fit failed
            or some coefficient is not identified.

    Examples:
        The fit's probability at `x = 1` is 3/4. With so few rows, the posterior's is nearer 1/2.

        >>> import jaxsl as sl
        >>> X, y = [[0], [0], [0], [0], [1], [1], [1], [1]], [0, 0, 0, 1, 0, 1, 1, 1]
        >>> result = sl.fit(sl.LogisticRegression(), X, y)
        >>> posterior = sl.inference.laplace(result, X, y)
        >>> print(f"{posterior.mean[1]:.2f} +- {posterior.covariance[1, 1] ** 0.5:.2f}")
        2.20 +- 1.63
        >>> print(f"{posterior.predict_proba([[1]])[0, 1]:.2f}")
        0.71

    References:
        Bishop (2006), *Pattern Recognition and Machine Learning*, Springer.
    """
    rows = {"sample_weight": sample_weight, "offset": offset, "classes": classes}

    def for_one(result: Fit) -> Posterior:
        arguments = prepare_training_rows(
            result, X, y, **rows, dispersion=dispersion, weights=weights
        )
        posterior, status = fallbacks_on_demand(_laplace, *arguments)
        require_own_rows(result, status)
        return posterior.replace(_fit=result)

    require_fit(result)
    return result.map(for_one)


@padded()  # Rows alone, since more columns would change the evidence and the draws.
@compiled
def _laplace(result: Fit, data: Dataset, method: Method) -> tuple[tuple[Posterior, Array], Array]:
    require_fixed_effects("Draws from laplace", result)
    view = view_of(result, data)
    problem = view.problem
    is_multiclass = view.loss.task is Task.MULTICLASS
    if method.weights == "sampling":
        raise ValueError("laplace needs a likelihood, and sampling weights give none; use summary.")
    if not view.loss.is_likelihood:
        raise TypeError(
            f"laplace needs a likelihood, and {type(view.loss).__name__} is not a known one."
        )
    if (
        view.own
        or view.nonlinearity is not None
        or view.loss.score_names
        or result.model.orders_classes
    ):
        raise TypeError("laplace serves linear models whose loss has nothing of its own to fit.")
    if problem.rows.score_shape and not is_multiclass:
        raise ValueError("laplace takes one response; vmap it over the columns of y.")
    dispersion = sandwich_of(view, method).dispersion
    information = information_of(view, "observed")
    strength = view.weight.sum() / dispersion
    lower = jnp.linalg.cholesky(information.inverse / strength)
    n_free = information.coordinates.free.shape[1]

    precisions = strength * problem.penalty.quadratic()
    is_flat = precisions == 0
    normalisers = jnp.log(jnp.where(is_flat, 2 * math.pi, precisions)) / 2
    log_volume = n_free * (information.basis.log_volume + jnp.linalg.slogdet(view.to_user)[1])
    log_prior = n_free * normalisers.sum() - strength * problem.penalty.value(view.x)
    log_width = log_volume + jnp.log(jnp.diagonal(lower)).sum()
    evidence = log_likelihood(view, information, method, dispersion) + log_prior + log_width

    identity = jnp.eye(len(view.x), dtype=lower.dtype)
    roots = [information.coordinates.functionals(rows) @ lower for rows in (view.to_user, identity)]
    is_valid = (view.status == Status.CONVERGED.value) & information.basis.kept.all()
    evidence, (root, view_root) = nan_unless(is_valid, (evidence, roots))
    mean = view.coef if is_multiclass else view.coef[:, 0]
    posterior = Posterior(mean, evidence, result, view.centre, root, view_root, view.has_intercept)
    return (posterior, view.status), needs_fallback(view, evidence)


@compiled_with("n_draws")
def _sample(posterior: Posterior, key: Array, n_draws: int) -> LinearParams:
    def for_one(posterior: Posterior) -> LinearParams:
        root = posterior._root
        mean = posterior.mean
        noise = _noise(key, n_draws, root)
        draws = mean[None] + jnp.einsum("ikp,np->nik", root, noise).reshape(n_draws, *mean.shape)
        if posterior._has_intercept:
            return LinearParams(draws[:, 1:], draws[:, 0])
        return LinearParams(draws, jnp.zeros_like(draws[:, 0]))

    return posterior._map(for_one)


@padded(queries=("X", "offset"), gives=BY_ROW)
@compiled_with("n_draws")
def _predict_proba(
    posterior: Posterior, X: Columns, offset: Array | None, key: Array, n_draws: int
) -> Array:
    def for_one(posterior: Posterior) -> Array:
        result = posterior._fit
        root = posterior._view_root
        scores = result._scores(X, offset)
        rows = query_rows(result, posterior._centre, X)
        if result.model.task is Task.BINARY:
            spread = jnp.linalg.norm(rows @ root[:, 0], axis=1)
            points = jnp.asarray(_NODES, X.dtype)
            masses = jnp.asarray(_MASSES, X.dtype)
        else:
            points = _noise(key, n_draws, root)
            masses = jnp.full(n_draws, 1 / n_draws, X.dtype)

        def add(total: Array, node: tuple[Array, Array]) -> tuple[Array, None]:
            shift = rows @ (root @ node[0]) if node[0].ndim else node[0] * spread
            return total + node[1] * result.model.probabilities(scores + shift), None

        return lax.scan(add, 0 * result.model.probabilities(scores), (points, masses))[0]

    return posterior._map(for_one)


def _noise(key: Array, n_draws: int, root: Array) -> Array:
    work = "The posterior would draw {} numbers"
    shape = (n_draws, root.shape[-1])
    check_memory(work, shape, root.dtype, "ask for fewer at a time", copies=2, varies_with=root)
    return jax.random.normal(key, shape, root.dtype)
