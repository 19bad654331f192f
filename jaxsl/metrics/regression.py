"""Measures of a predicted mean. Several outputs are averaged."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.inputs.scoring import Scored, or_zero
from jaxsl.losses.base import Loss
from jaxsl.losses.families import Binomial
from jaxsl.losses.regression import Squared
from jaxsl.losses.unknowns import unknowns
from jaxsl.metrics.base import built_in


@built_in("mean", greater_is_better=False)
def mean_squared_error(scored: Scored, per_output: bool = False) -> Array:
    r"""The weighted mean of the squared errors.

    $$
    \frac{\sum_i w_i (y_i - \hat{y}_i)^2}{\sum_i w_i}
    $$

    Args:
        y: The responses, `(n,)` or `(n, outputs)`.
        prediction: The predicted means, in the shape of `y`.
        sample_weight: `(n,)` weights, which count as repeats of a row. None is all ones.
        classes: Ignored, since a regression has none.
        per_output: Whether to give `(outputs,)` values, and not their mean.

    Returns:
        A scalar, averaged over any outputs. Lower is better.

    Examples:
        >>> import jaxsl as sl
        >>> float(sl.metrics.mean_squared_error([1, 2, 3, 4], [1, 2, 4, 7]))
        2.5
    """
    return _of_outputs(scored.average(scored.residuals**2), per_output)


@built_in("mean", greater_is_better=False)
def mean_absolute_error(scored: Scored, per_output: bool = False) -> Array:
    r"""The weighted mean of the absolute errors.

    $$
    \frac{\sum_i w_i |y_i - \hat{y}_i|}{\sum_i w_i}
    $$

    Args:
        y: The responses, `(n,)` or `(n, outputs)`.
        prediction: The predicted means, in the shape of `y`.
        sample_weight: `(n,)` weights, which count as repeats of a row. None is all ones.
        classes: Ignored, since a regression has none.
        per_output: Whether to give `(outputs,)` values, and not their mean.

    Returns:
        A scalar, averaged over any outputs. Lower is better.

    Examples:
        >>> import jaxsl as sl
        >>> float(sl.metrics.mean_absolute_error([1, 2, 3, 4], [1, 2, 4, 7]))
        1.0
    """
    return _of_outputs(scored.average(jnp.abs(scored.residuals)), per_output)


@built_in("mean", greater_is_better=True)
def r_squared(scored: Scored, per_output: bool = False) -> Array:
    r"""The share of the variance of y that the predictions explain.

    $$
    R^2 = 1 - \frac{\sum_i w_i (y_i - \hat{y}_i)^2}{\sum_i w_i (y_i - \bar{y})^2}
    $$

    The mean of y is weighted, and is that of the rows being scored.

    Args:
        y: The responses, `(n,)` or `(n, outputs)`.
        prediction: The predicted means, in the shape of `y`.
        sample_weight: `(n,)` weights, which count as repeats of a row. None is all ones.
        classes: Ignored, since a regression has none.
        per_output: Whether to give `(outputs,)` values, and not their mean.

    Returns:
        A scalar of at most 1, averaged over any outputs. It is negative for predictions that do
            worse than the mean, and NaN if y is constant.

    Examples:
        >>> import jaxsl as sl
        >>> print(f"{sl.metrics.r_squared([1, 2, 3, 4], [1, 2, 3, 5]):.2f}")
        0.80
    """
    y = lax.optimization_barrier(scored.y - scored.y[jnp.argmax(scored.weight)][None])
    y += or_zero(scored.y_remainder)
    variance = scored.average((y - scored.average(y)[None]) ** 2)
    error = scored.average(scored.residuals**2)
    return _of_outputs(1 - error / jnp.where(variance > 0, variance, jnp.nan), per_output)


@built_in("mean", greater_is_better=False)
def deviance(scored: Scored, loss: Loss | None = None, per_output: bool = False) -> Array:
    r"""The mean unit deviance of a family, which is twice its mean loss.

    $$
    \frac{2 \sum_i w_i \ell_i}{\sum_i w_i}
    $$

    For `Squared()` that is the mean squared error.

    Args:
        y: The responses, `(n,)` or `(n, outputs)`.
        prediction: The predicted means, in the shape of `y`.
        sample_weight: `(n,)` weights, which count as repeats of a row. None is all ones.
        classes: Ignored, since a regression has none.
        loss: The family, such as `losses.Poisson()`. By default it is the model's own loss in
            `jaxsl.selection`, and `Squared()` elsewhere.
        per_output: Whether to give `(outputs,)` values, and not their mean.

    Returns:
        A scalar, averaged over any outputs. Lower is better.

    Raises:
        TypeError: If the loss leaves a parameter to be estimated, or is `ZeroInflated` outside
            `jaxsl.selection`, since a mean does not give its two scores.

    Examples:
        >>> import jaxsl as sl
        >>> poisson = sl.losses.Poisson()
        >>> print(f"{sl.metrics.deviance([0, 2], [1.0, 1.0], loss=poisson):.3f}")  # 2 log(2)
        1.386
    """
    family = loss or Squared()
    y = scored.y
    mean = scored.prediction
    if found := unknowns(family):
        raise TypeError(
            f"Deviances at different estimates of {found[0].name} cannot be compared; give it a "
            "number, or use deviance.using(loss=losses.Poisson())."
        )
    if family.score_names:
        if scored.linked is None:
            raise TypeError(
                f"{type(family).__name__}'s deviance needs scores, which only selection has."
            )
        return scored.average(2 * jax.vmap(family)(scored.linked, y))
    if family.depends_on_residual:
        scores = -scored.residuals
        y = jnp.zeros_like(y)
    elif scored.linked is not None:
        scores = scored.linked
    elif isinstance(family, Binomial):
        # The deviance is the same under every link, and this one keeps a mean near one.
        family = Binomial()
        scores = jnp.log(mean) - jnp.log((1 - mean) - or_zero(scored.remainder))
    else:
        scores = jax.vmap(functools.partial(_link, family))(mean.ravel())
    units = 2 * jax.vmap(family)(scores.ravel(), y.ravel()).reshape(y.shape)
    # A mean at the edge of its range has an infinite score, and may still be exactly right.
    is_exact = jnp.isinf(scores).reshape(y.shape) & (scored.residuals == 0)
    return _of_outputs(scored.average(jnp.where(is_exact, 0, units)), per_output)


def _of_outputs(values: Array, per_output: bool) -> Array:
    return values if per_output else values.mean()


def _link(family: Loss, mean: Array) -> Array:
    # The best constant score for one response is the link of that response.
    score = family.constant_score(mean[None], jnp.ones(1, mean.dtype))
    return mean if score is None else score.reshape(())
