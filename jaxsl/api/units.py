"""Stating a standardised fit in the units of its columns."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsl.core.fit import Fit
from jaxsl.features.standardize import Moments, Standardize
from jaxsl.inputs.queries import require_fit
from jaxsl.models.linear import Anchor, Linear
from jaxsl.models.ordinal import OrdinalRegression
from jaxsl.models.pipeline import Pipeline
from jaxsl.runtime.compiling import compiled


def unstandardize(result: Fit) -> Fit:
    """Restate a fit to standardised columns in the units that they had before.

    It removes the pipeline's last step, a `Standardize`, and gives `coef / sd`, with the means
    taken into the intercept or the cutpoints. The penalties become one for each column,
    `l2 * sd**2` and `l1 * sd`, so that the result is the fit of its own model, and every function
    of a fit takes it.

    Args:
        result: a fit, or a batch, of a `Pipeline` whose last transform is `Standardize`, and whose
            model is ordinal, or linear with an intercept.

    Returns:
        A `Fit` with the same predictions, and no history. Its model is no longer a `Pipeline`,
            unless there were other transforms.

    Examples:
        >>> import jaxsl as sl
        >>> model = sl.Pipeline([sl.features.Standardize()], sl.LinearRegression())
        >>> plain = sl.unstandardize(sl.fit(model, [[10], [20], [30]], [3, 5, 7]))
        >>> print(f"{plain.params.intercept:.3f} + {plain.params.coef[0]:.3f} x")
        1.000 + 0.200 x
    """
    require_fit(result)
    model = result.model
    if not (
        isinstance(model, Pipeline)
        and model.transforms
        and isinstance(model.transforms[-1], Standardize)
    ):
        raise TypeError("unstandardize needs the fit of a Pipeline whose last step is Standardize.")
    is_linear = isinstance(model.model, Linear | OrdinalRegression)
    if not (is_linear and getattr(model.model, "fit_intercept", True)):
        raise TypeError("unstandardize needs a linear model with an intercept to take the means.")
    if model.reads_terms:
        raise TypeError(
            "unstandardize needs numbers or arrays for l2 and l1, and no other penalty."
        )
    return _unstandardized(result)


@compiled
def _unstandardized(result: Fit) -> Fit:
    return result.map(_of_one)


def _of_one(result: Fit) -> Fit:
    pipeline: Any = result.model
    *learned, moments = result.params.transforms
    model = pipeline.model
    params = result.params.model
    state = result._state
    if isinstance(model, OrdinalRegression):
        linear = model.as_linear(params, state), state and state.anchor
        params, state = model.from_linear(*_rescaled(moments, *linear))
    else:
        params, state = _rescaled(moments, params, state)
    l1 = None if model.l1 is None else model.l1 * moments.scale
    model = model.replace(l2=model.l2 * moments.scale**2, l1=l1)
    if learned:
        model = Pipeline(pipeline.transforms[:-1], model)
        params = result.params.replace(transforms=tuple(learned), model=params)
    return result.replace(
        model=model, params=params, _state=state, info=result.info.replace(history=None)
    )


def _rescaled(moments: Moments, params: Any, anchor: Anchor | None) -> tuple[Any, Anchor | None]:
    mean = moments.mean
    coef = params.coef / jnp.expand_dims(moments.scale, range(1, params.coef.ndim))
    intercept = params.intercept - (mean.values + mean.origin) @ coef
    if anchor is not None:
        centre = anchor.row.values + anchor.row.origin
        above_level = anchor.above_level - centre @ params.coef
        # Dividing has rounded the coefficients afresh.
        remainder = jax.tree.map(jnp.zeros_like, anchor.remainder)
        anchor = anchor.replace(row=mean, above_level=above_level, remainder=remainder)
    return params.replace(coef=coef, intercept=intercept), anchor
