"""What LDA and QDA share: a Gaussian for each class, and Bayes' rule."""

import math
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.model import Solution, Task
from jaxsl.core.pytree import PROBABILITIES, UNIT_INTERVAL, Pytree, number, static
from jaxsl.core.status import Info
from jaxsl.linalg.moments import Classes
from jaxsl.linalg.whitening import Whitener
from jaxsl.losses.special import log_softmax, softplus
from jaxsl.models.direct import Direct
from jaxsl.runtime.limits import check_matrix_memory, check_memory, check_row_memory


class Gaussians(Pytree):
    """The fitted classes, measured from a central row so that off-centre columns keep their digits.

    Attributes:
        means: (K, d), less the centre.
        whitener: one for all the classes, or one for each.
        present: (K,) which classes had any rows.
    """

    centre: Columns
    means: Array
    whitener: Whitener
    present: Array


class Faults(Pytree):
    """Why a fit is invalid, in flags, which outlast the NaN that replaces its numbers.

    Attributes:
        out_of_range: (d,) columns whose squares overflow or underflow.
        too_light: whether the divisor is not positive, for all the classes or for each.
        singular: (K,) classes that have no density.
    """

    no_prior: Array
    out_of_range: Array
    too_light: Array
    singular: Array

    @property
    def none(self) -> Array:
        return ~jnp.stack([flags.any() for flags in jax.tree.leaves(self)]).any()


class GaussianState(Pytree):
    gaussians: Gaussians
    faults: Faults


class GaussianDiscriminant(Direct):
    """Classify by `log prior[k] + log N(x; mean[k], covariance[k])`."""

    _: KW_ONLY
    priors: ArrayLike | None = number(PROBABILITIES, default=None, max_ndim=1)
    shrinkage: ArrayLike = number(UNIT_INTERVAL, default=0.0)
    diagonal: bool = static(default=False)
    unbiased: bool = static(default=True)

    @property
    def task(self) -> Task:
        return Task.MULTICLASS

    def learn(self, data: Dataset) -> Solution:
        return self.learn_from(data, *self.classes_of(data))

    def learn_from(self, data: Dataset, classes: Classes, unit: Array) -> Solution:
        """Fit the `classes`. Of `data`, only the origin, the width and the types are used."""
        raise NotImplementedError

    def apply(self, params: Any, X: Columns) -> Array:
        return self.apply_fitted(params, None, X)

    def probabilities(self, scores: Array) -> Array:
        if scores.ndim == 1:
            return jax.nn.sigmoid(jnp.stack([-scores, scores], axis=1))
        return jax.nn.softmax(scores, axis=1)

    def log_probabilities(self, scores: Array) -> Array:
        if scores.ndim == 1:
            return -softplus(jnp.stack([scores, -scores], axis=1))
        return log_softmax(scores)

    def log_densities(self, params: Any, state: GaussianState | None, X: Columns) -> Array:
        """`log N(x; mean[k], covariance[k])`: (n, K)."""
        work = "The classes would have {} densities"
        shape = (X.shape[0], len(params.means))
        check_row_memory(work, shape, X, "pass the rows in batches", varies_with=params)
        gaussians = self.gaussians(params, state)
        squares = self.squared_distances(gaussians, X.relative_to(gaussians.centre))
        whitener = gaussians.whitener
        volume = whitener.log_determinant + whitener.rank.astype(X.dtype) * math.log(2 * math.pi)
        densities = -(squares + volume.reshape(1, -1)) / 2
        return nan_unless_finite(X, jnp.where(gaussians.present[None], densities, -jnp.inf))

    def sample(
        self, params: Any, state: GaussianState | None, count: int, key: Array
    ) -> tuple[Array, Array]:
        """Draw rows, and their positions in the classes."""
        # A class is drawn as the best of K random numbers.
        work = "sample would draw {} numbers"
        shape = (count, sum(params.means.shape))
        remedy = "ask for fewer at a time"
        dtype = params.means.dtype
        check_memory(work, shape, dtype, remedy, copies=2, varies_with=(params, key))
        class_key, row_key = jax.random.split(key)
        index = jax.random.categorical(class_key, log_of(params.priors)[None], shape=(count,))
        noise = jax.random.normal(row_key, (count, params.means.shape[1]), params.means.dtype)
        spread = self.coloured(params, self.gaussians(params, state).whitener, noise, index)
        return params.means[index] + spread, index.astype(jnp.int32)

    def gaussians(self, params: Any, state: GaussianState | None) -> Gaussians:
        if state is not None:
            return state.gaussians
        centre = lax.stop_gradient(params.means[0])
        present = jnp.ones(len(params.means), bool)
        origin = Columns(centre, jnp.zeros_like(centre))
        return Gaussians(origin, params.means - centre[None], self.whitener(params), present)

    def whitener(self, params: Any) -> Whitener:
        raise NotImplementedError

    def squared_distances(self, gaussians: Gaussians, centred: Array) -> Array:
        """Squared Mahalanobis distances from each mean: (n, K)."""
        raise NotImplementedError

    def coloured(self, params: Any, whitener: Whitener, noise: Array, index: Array) -> Array:
        """Give each row of white noise the covariance of its class."""
        raise NotImplementedError

    def explain_invalid(
        self, state: GaussianState, info: Info, classes: list[Any] | None
    ) -> str | None:
        faults = jax.tree.map(np.asarray, state.faults)
        labels = classes or []
        if faults.no_prior:
            return "priors give no probability to any class that has rows."
        if faults.too_light.any():
            whose = (
                f" of class {labels[faults.too_light.argmax()]!r}" if faults.too_light.ndim else ""
            )
            return (
                f"The unbiased covariance{whose} needs more than one row for each mean, and "
                "sample_weight counts rows. Add rows, scale the weights up, or use unbiased=False "
                "with shrinkage."
            )
        if faults.out_of_range.any():
            return (
                f"The variance of X's column {faults.out_of_range.argmax()} is too large or too "
                "small for this precision; rescale the column."
            )
        if faults.singular.any():
            names = ", ".join(f"class {labels[k]!r}" for k in np.flatnonzero(faults.singular)[:10])
            return (
                f"The covariance is singular in {names}: a column is constant there or depends on "
                "the others, or the rows are too few. Use shrinkage, such as shrinkage=0.1, or LDA."
            )
        return None

    def classes_of(self, data: Dataset) -> tuple[Classes, Array]:
        """The rows in their classes, with weights of at most one, and the weight of one row."""
        assert data.n_classes is not None
        if not self.diagonal:
            self.check_memory(data.X.shape[1], data.n_classes, data.X.dtype, (self, data))
        weight = data.row_weights
        unit = 1 / lax.stop_gradient(weight.max())
        return Classes.of(data.X.values, data.y, weight * unit, data.n_classes), unit

    def count_covariances(self, n_classes: int) -> int:
        return 1

    def check_memory(self, width: int, n_classes: int, dtype: Any, varies_with: Any = ()) -> None:
        name = type(self).__name__
        count = self.count_covariances(n_classes)
        work = f"{name} would factorise a {{}} covariance"
        check_matrix_memory(work, width, dtype, "use diagonal=True")
        work = f"{name} would hold {{}} covariances"
        shape = (count, width, width)
        remedy = "use diagonal=True, or LDA"
        check_memory(work, shape, dtype, remedy, copies=4, varies_with=varies_with)

    def priors_of(self, classes: Classes) -> Array:
        """The given priors or the classes' shares, over the classes that have rows."""
        if self.priors is None:
            return classes.total / classes.total.sum()
        if jnp.shape(self.priors) != classes.total.shape:
            raise ValueError(
                f"priors must give one number for each of the {len(classes.total)} classes, but "
                f"its shape is {jnp.shape(self.priors)}."
            )
        priors = jnp.where(classes.total > 0, self.priors, 0)
        return priors / priors.sum()

    def variances(self, covariance: Array) -> Array:
        return covariance if self.diagonal else jnp.diagonal(covariance, axis1=-2, axis2=-1)

    def shrunk(self, covariance: Array, target: Array) -> Array:
        identity = 1 if self.diagonal else jnp.eye(len(covariance), dtype=covariance.dtype)
        return (1 - self.shrinkage) * covariance + self.shrinkage * target * identity


def colour(covariance: Array, whitener: Whitener, noise: Array) -> Array:
    """`covariance @ whitener.matrix` is a square root of the covariance, singular or not."""
    spread = whitener.transposed().whiten(noise)
    return spread * covariance[None] if covariance.ndim == 1 else spread @ covariance


def out_of_range(variances: Array, classes: Classes) -> Array:
    smallest = jnp.finfo(variances.dtype).tiny / jnp.finfo(variances.dtype).eps
    return ~jnp.isfinite(variances) | ((variances < smallest) & (classes.deviation > 0).any(axis=0))


def log_of(priors: Array) -> Array:
    """The logarithm, with no NaN in the gradient where a prior is zero."""
    return jnp.where(priors == 0, -jnp.inf, jnp.log(jnp.where(priors == 0, 1, priors)))


def nan_unless_finite(X: Columns, scores: Array) -> Array:
    finite = jnp.isfinite(X.values).all(axis=1)
    return jnp.where(jnp.expand_dims(finite, range(1, scores.ndim)), scores, jnp.nan)


def require_columns(params: Any, X: Columns) -> None:
    if params.means.shape[1:] != X.shape[1:]:
        raise ValueError(f"X has {X.shape[1]} columns, but the means have {params.means.shape[1]}.")
