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
def mean_squared_error(scored: Scored) -> Array:
    """The mean of `(y - prediction)^2`."""
    return scored.average(scored.residuals**2).mean()


@built_in("mean", greater_is_better=False)
def mean_absolute_error(scored: Scored) -> Array:
    """The mean of `|y - prediction|`."""
    return scored.average(jnp.abs(scored.residuals)).mean()


@built_in("mean", greater_is_better=True)
def r_squared(scored: Scored) -> Array:
    """One less the squared error over the variance of y; NaN if y is constant."""
    y = lax.optimization_barrier(scored.y - scored.y[jnp.argmax(scored.weight)][None])
    y += or_zero(scored.y_remainder)
    variance = scored.average((y - scored.average(y)[None]) ** 2)
    error = scored.average(scored.residuals**2)
    return jnp.mean(1 - error / jnp.where(variance > 0, variance, jnp.nan))


@built_in("mean", greater_is_better=False)
def deviance(scored: Scored, loss: Loss | None = None) -> Array:
    """The mean unit deviance of the family `loss`, such as `losses.Poisson()`.

    By default that is the model's own loss in `jaxsl.selection`, and `Squared()` elsewhere.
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
    return scored.average(jnp.where(is_exact, 0, units)).mean()


def _link(family: Loss, mean: Array) -> Array:
    # The best constant score for one response is the link of that response.
    score = family.constant_score(mean[None], jnp.ones(1, mean.dtype))
    return mean if score is None else score.reshape(())
