"""What a loss is: a function of one row's score and response."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jaxsl.core.dataset import replace_rows
from jaxsl.core.model import Task
from jaxsl.core.pytree import FINITE, Domain, Pytree

_CLAIMS = "is_quadratic", "is_shift_invariant", "has_canonical_link", "curvature_diagonal"


class Loss(Pytree):
    """The base class of losses, and of your own regression loss.

    A loss is a function `loss(score, y)` of one row, and a fit minimises its weighted mean.
    Subclass this and write `__call__` with `jax.numpy`; JAX takes the derivatives. Each annotated
    field becomes an argument of the constructor and a traceable hyperparameter. Define `mean` if
    the prediction is not the score itself. For a classifier, subclass `Binary` or `Multiclass`.

    Examples:
        >>> import jax.numpy as jnp, jaxsl as sl
        >>> class Cauchy(sl.losses.Loss):
        ...     scale: float = 1.0
        ...     def __call__(self, score, y):
        ...         return jnp.log1p(((score - y) / self.scale) ** 2)
        >>> print(f"{Cauchy(scale=2.0)(3.0, 1.0):.3f}")  # log(2)
        0.693
    """

    task: ClassVar[Task] = Task.REGRESSION
    # A loss of `score - y` alone lets the solver centre y, which float32 needs.
    depends_on_residual: ClassVar[bool] = False
    # Whether curvature describes the loss near a minimum, as it does not at a kink.
    smooth: ClassVar[bool] = True
    # What separation means, where the usual account would mislead.
    separation: ClassVar[str | None] = None
    # Whether it is a negative log-likelihood, less its least value and times any dispersion.
    is_likelihood: ClassVar[bool] = False
    has_dispersion: ClassVar[bool] = False
    # For a regression that has several scores for its one response, what each is.
    score_names: ClassVar[tuple[str, ...]] = ()
    # Whether it is half the squared error, so that the normal equations give its minimum.
    is_quadratic: ClassVar[bool] = False
    # Whether adding one number to all of a row's scores changes nothing. With None, it is tried.
    is_shift_invariant: ClassVar[bool | None] = None
    # Whether its curvature does not depend on y, so that the observed information is the expected.
    has_canonical_link: ClassVar[bool] = False
    # Whether its own parameters' estimates are uncorrelated with those of the scores.
    has_orthogonal_estimates: ClassVar[bool] = False
    # Whether its own parameters are cutpoints, which take the place of the intercept.
    has_cutpoints: ClassVar[bool] = False
    # Whether its one estimated field comes from the residuals' size, and not from a likelihood.
    has_robust_scale: ClassVar[bool] = False
    # Whether it is a multiple of the pinball loss.
    is_quantile: ClassVar[bool] = False
    # Whether y is a count, or a share of trials. Either bears on what weights mean.
    takes_counts: ClassVar[bool] = False
    takes_shares: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "__call__" in vars(cls):  # A new formula inherits no claim about the old one.
            for trait in _CLAIMS:
                if trait not in vars(cls):
                    setattr(cls, trait, vars(Loss)[trait])

    def __call__(self, score: Array, y: Array) -> Array:
        """The loss of one row, from its score and its response."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, score, y).")

    @property
    def support(self) -> Domain:
        """The responses that the loss is defined for."""
        return FINITE

    @property
    def score_range(self) -> tuple[float, float] | None:
        """The ends outside which the loss is NaN, so that a solver cannot start from zero."""
        return None

    def for_fitting(self) -> "Loss":
        """The loss that a model holds for this one."""
        return self

    def mean(self, score: Array) -> Array:
        """The prediction that a score stands for, elementwise."""
        return score

    def probabilities(self, score: Array) -> Array:
        """One row's class probabilities."""
        raise TypeError(f"{type(self).__name__} gives no probabilities; use decision_function.")

    def log_probabilities(self, score: Array) -> Array:
        """Their logarithms, which a subclass can keep from rounding to zero or infinity."""
        return jnp.log(self.probabilities(score))

    def constant_score(self, y: Array, weights: Array) -> Array | None:
        """A score for every row at once that is a good start, if the loss knows one."""
        return None

    def margins(self, score: Array, y: Array) -> Array | None:
        """Linear functions of a row's score such that raising some and lowering none always helps.

        A loss that can fall for ever defines them, so that separation is detected. A row whose
        loss has a minimum gives `(score, -score)`: its score may not move at all.
        """
        return None

    def curvature_diagonal(self, score: Array) -> Array | None:
        """The second derivative in each of K scores, where that is quicker than all K squared."""
        return None

    def saturated(self, y: Array, weight: Array, dispersion: Array) -> Array:
        """For a likelihood, each row's weighted log-likelihood where its loss is zero."""
        return jnp.zeros_like(weight)

    def saturated_for_dispersion(self, y: Array, weight: Array, dispersion: Array) -> Array:
        """`saturated` for one row, or what stands for it where the dispersion is estimated."""
        return self.saturated(y, weight, dispersion)

    def negative_log_likelihood(self, score: Array, y: Array) -> Array:
        """The loss with every term that depends on a field that is `estimated`."""
        one = jnp.ones((), score.dtype)
        return self(score, y) - self.saturated(y, one, one)

    def first_guess(self, y: Array, weights: Array) -> dict[str, Array]:
        """For the fields that are `estimated`, any start that is better than the declared one."""
        return {}

    @property
    def estimate_shape(self) -> tuple[int, ...]:
        """The shape of each field that is `estimated`."""
        return ()

    def target(self, y: Array, dtype: jnp.dtype) -> Array:
        """Turn the prepared y (for a classifier, positions in the classes) into `__call__`'s."""
        return y


class Binary(Loss):
    """The base class of two-class losses: a row has one score, and y is -1 or +1.

    The later of the two sorted labels is +1, and a positive score predicts it. Write
    `__call__(score, y)`. Define `probabilities(score)`, giving the negative class first, to allow
    `predict_proba`.

    Examples:
        >>> import jax.numpy as jnp, jaxsl as sl
        >>> class Exponential(sl.losses.Binary):
        ...     def __call__(self, score, y):
        ...         return jnp.exp(-y * score)
        >>> print(f"{Exponential()(1.0, 1.0):.2f} {Exponential()(1.0, -1.0):.2f}")
        0.37 2.72
    """

    task: ClassVar[Task] = Task.BINARY

    def target(self, y: Array, dtype: jnp.dtype) -> Array:
        return (2 * y - 1).astype(dtype)

    def margins(self, score: Array, y: Array) -> Array | None:
        return (y * score)[None]


class Multiclass(Loss):
    """The base class of losses on K scores, where y is the index of the true class.

    Write `__call__(score, y)` for a `score` of shape `(K,)`. The largest score is the predicted
    class. Define `probabilities(score)` to allow `predict_proba`.

    Examples:
        >>> import jax.numpy as jnp, jaxsl as sl
        >>> class SquaredIndicators(sl.losses.Multiclass):
        ...     def __call__(self, score, y):
        ...         return jnp.sum((score - (jnp.arange(len(score)) == y)) ** 2)
        >>> float(SquaredIndicators()(jnp.array([0.5, 0.5, 0.0]), 0))
        0.5
    """

    task: ClassVar[Task] = Task.MULTICLASS
    # Whether y may also be a row of K probabilities.
    takes_probabilities: ClassVar[bool] = False

    def margins(self, score: Array, y: Array) -> Array | None:
        rivals = (y + jnp.arange(1, len(score), dtype=y.dtype)) % len(score)
        return score[y] - score[rivals]


class FunctionLoss(Loss):
    """The user's plain `loss(score, y)`."""

    function: Partial

    def __call__(self, score: Array, y: Array) -> Array:
        return self.function(score, y)


def as_loss(loss: Any) -> Loss:
    if isinstance(loss, type):
        raise TypeError(f"loss must be an instance: write {loss.__name__}(), with brackets.")
    if not callable(loss):
        raise TypeError(f"loss must be one of jaxsl.losses or a loss(score, y), not {loss!r}.")
    return loss.for_fitting() if isinstance(loss, Loss) else FunctionLoss(Partial(loss))


def row_loss(loss: Loss, score: Array, y: Array) -> Array:
    """One row's loss, summed over the outputs of a regression that has several."""
    value = jnp.asarray(loss(score, y))
    if value.shape not in ((), jnp.shape(y)):
        raise ValueError(f"loss must return one number for a row, not shape {value.shape}.")
    return (value.sum() if value.ndim else value).astype(score.dtype)


def unusable_rows(loss: Loss, scores: Array, y: Array, weights: Array) -> Array:
    """Which deleted rows overflow or hold NaN.

    The other deleted rows stay in an objective, so that its derivative in their weights is right.
    """
    frozen, scores, y = lax.stop_gradient((loss, scores, y))
    values, slopes = jax.vmap(jax.value_and_grad(row_loss, 1), (None, 0, 0))(frozen, scores, y)
    return (weights == 0) & ~jnp.isfinite(values + slopes.reshape(len(y), -1).sum(axis=1))


def mean_loss(loss: Loss, scores: Array, y: Array, weights: Array) -> Array:
    """The weighted mean loss, safe to differentiate in every argument."""
    unusable = unusable_rows(loss, scores, y, weights)
    scores, y = (replace_rows(unusable, array, weights) for array in (scores, y))
    return jnp.sum(weights * jax.vmap(row_loss, (None, 0, 0))(loss, scores, y))
