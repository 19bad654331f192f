"""Measures of a predicted mean. Several outputs are averaged."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.inputs.scoring import Scored
from jaxsl.losses.base import Loss
from jaxsl.losses.regression import Squared
from jaxsl.metrics.base import built_in


@built_in("mean", greater_is_better=False)
def mean_squared_error(scored: Scored) -> Array:
    """The mean of `(y - prediction)^2`."""
    return scored.average((scored.y - scored.prediction) ** 2).mean()


@built_in("mean", greater_is_better=False)
def mean_absolute_error(scored: Scored) -> Array:
    """The mean of `|y - prediction|`."""
    return scored.average(jnp.abs(scored.y - scored.prediction)).mean()


@built_in("mean", greater_is_better=True)
def r_squared(scored: Scored) -> Array:
    """One less the squared error over the variance of y; NaN if y is constant."""
    y = scored.y - scored.y[jnp.argmax(scored.weight)][None]
    variance = scored.average((y - scored.average(y)[None]) ** 2)
    error = scored.average((scored.y - scored.prediction) ** 2)
    return jnp.mean(1 - error / jnp.where(variance > 0, variance, jnp.nan))


@built_in("mean", greater_is_better=False)
def deviance(scored: Scored, loss: Loss | None = None) -> Array:
    """The mean unit deviance of the family `loss`, such as `losses.Poisson()`.

    By default that is the model's own loss in `jaxsl.selection`, and `Squared()` elsewhere.
    """
    family = loss or Squared()

    def of_one(y: Array, mean: Array) -> Array:
        # The best constant score for one response is the link of that response.
        score = family.constant_score(mean[None], jnp.ones(1, mean.dtype))
        return 2 * family(mean if score is None else score.reshape(()), y)

    units = jax.vmap(of_one)(scored.y.ravel(), scored.prediction.ravel())
    return scored.average(units.reshape(scored.y.shape)).mean()
