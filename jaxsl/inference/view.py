"""The view of a fit, through any pipeline, and the check that it is of the rows given."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.fingerprint import has_fingerprint
from jaxsl.core.fit import Fit
from jaxsl.core.model import Model
from jaxsl.core.status import Status, first_status
from jaxsl.linalg.coded import Factor
from jaxsl.losses.regression import Squared
from jaxsl.models.on_features import innermost
from jaxsl.models.pipeline import Pipeline
from jaxsl.models.view import View, Viewable
from jaxsl.penalties.base import parts_of
from jaxsl.runtime.precision import epsilon


def served_model(model: Model) -> Any:
    """The model whose coefficients are reported, if inference can serve it."""
    model = innermost(model)
    if not isinstance(model, Viewable):
        raise TypeError(
            f"Inference serves linear models, not {type(model).__name__}; use a bootstrap."
        )
    loss = getattr(model, "loss", Squared())
    is_quantile = loss.is_quantile and model.is_linear
    if not (loss.smooth or is_quantile) or getattr(model, "l1", None) is not None:
        raise TypeError(
            "Inference needs curvature, which a kinked loss or l1 hides; use a bootstrap."
        )
    if not all(hasattr(each, "holds") for each in parts_of(getattr(model, "penalty", None))):
        raise TypeError("Of the penalties, inference serves l2 and Bounds; use a bootstrap.")
    if getattr(loss, "smoothing", None) is not None:
        raise TypeError(
            "Inference needs a likelihood, which smoothed labels lack; fit with smoothing=None, or "
            "use a bootstrap."
        )
    return model


def view_of(result: Fit, data: Dataset) -> View:
    model = result.model
    params = result.params
    state = result._state
    factors: list[Factor] = []
    given = data
    explained = None
    latent = model.latent(params.transforms, data) if model.is_mixed else None  # type: ignore[attr-defined]
    while isinstance(model, Pipeline):
        factors += [factor.finite() for factor in model.absorbed(data.X).values()]
        explained = model.effects_on(params, data.X.finite()) if model.absorbs else explained
        data = model.features_and_effects(params, data)
        model = model.model
        params = params.model
    model = served_model(model)
    model = model.replace(fit_intercept=True) if factors else model
    if latent is None:
        view = model.view(params, state, data).replace(factors=tuple(factors))
    else:
        from jaxsl.models.mixed import mixed_view  # It imports the solvers.

        view = mixed_view(model, params, state, data, latent, result.params._variances)
    if explained is not None and view.response is not None:
        view = view.replace(response=view.response + explained[:, None])
    matches = data.valid & (not view.has_same_objective or _has_objective(view, result))
    is_other_data = ~given.valid | (result.info.converged & ~matches)
    if result._fingerprint is not None:
        is_other_data |= ~has_fingerprint(given, result._fingerprint)
    return view.replace(
        status=first_status((is_other_data, Status.INVALID_INPUT), otherwise=result.info.status)
    )


def require_fixed_effects(what: str, result: Fit) -> None:
    """For what holds a penalty still, or refits without it."""
    if result.model.is_mixed or getattr(innermost(result.model), "penalty", None):
        raise TypeError(
            f"{what} do not allow for smooths, random effects or bounds. Use summary, test or "
            "compare, or a bootstrap."
        )


def query_rows(result: Fit, centre: Columns | None, X: Columns) -> Array:
    """New rows in the columns of the view whose centre this is."""
    model = result.model
    params = result.params
    while isinstance(model, Pipeline):
        X = model.transform(params.transforms, X)
        model = model.model
        params = params.model
    return served_model(model).view_rows(params, result._state, centre, X)


def _has_objective(view: View, result: Fit) -> Array:
    """Whether these rows give the objective that the fit reported, as its own rows would."""
    view, reported = jax.lax.stop_gradient((view, result.info.objective))
    problem = view.problem
    x = view.x
    if view.own is not None:
        saturated = view.loss.saturated(problem.y, problem.weights, jnp.ones_like(reported))
        reported += jnp.sum(saturated, where=problem.weights > 0)
    if view.nonlinearity is not None:
        reported -= problem.penalty.value(view.coef)
    point, sizes, _, _ = problem.evaluate(x)
    spread = (
        0
        if view.response is None
        else jnp.abs(view.response).max(where=view.weight[:, None] > 0, initial=0)
    )
    rounding = epsilon(x) * sizes.curvature * (sizes.score + spread) ** 2
    # Large terms may cancel in a score, as those of a year and its square do.
    terms = jnp.sum(problem.design.largest_entries(problem.weights)[:, None] * jnp.abs(x))
    error = epsilon(x) * terms
    rounding += sizes.curvature * error**2 + error * jnp.sqrt(sizes.curvature * point.magnitude)
    return jnp.abs(point.value - reported) <= 4 * epsilon(x) ** 0.5 * point.magnitude + rounding
