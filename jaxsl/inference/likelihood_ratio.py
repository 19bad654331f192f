"""Each term's likelihood-ratio test, by refitting without it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.fit import Fit
from jaxsl.core.padding import padded
from jaxsl.core.status import Status
from jaxsl.inference.inputs import Method, needs_fallback
from jaxsl.inference.linearised import reported
from jaxsl.inference.sandwich import sandwich_of
from jaxsl.inference.view import require_fixed_effects, served_model, view_of
from jaxsl.linalg.coded import CodedColumns
from jaxsl.losses.unknowns import Likelihood
from jaxsl.models.pipeline import Pipeline
from jaxsl.models.view import View
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.precision import inner, nan_unless, where


def require_likelihood(what: str, result: Fit, method: Method) -> None:
    model = served_model(result.model)
    require_fixed_effects(what, result)
    has_likelihood = model.is_linear and (not hasattr(model, "loss") or model.loss.is_likelihood)
    if not has_likelihood or method.cov != "classical":
        raise ValueError(f"{what} need a linear model with a likelihood, and classical errors.")
    if getattr(result.model, "absorbs", False) and not is_least_squares(result):
        raise ValueError(f"{what} refit every parameter, so put the factors before the bar.")


def is_least_squares(result: Fit) -> bool:
    """Its likelihood is quadratic, so Wald's tests and intervals are the exact ones."""
    model = served_model(result.model)
    return model.takes_powers or (hasattr(model, "loss") and model.loss.is_quadratic)


def rise_in_loss(small: View, large: View) -> Array:
    """Row by row, since the totals may agree in all of float32's digits."""

    def losses(view: View) -> Array:
        rows = view.problem.rows
        rows = rows if large.own is None else rows.replace(loss=Likelihood(rows.loss))
        return jax.vmap(rows)(*view.usable_rows())

    rises = losses(small) - losses(large)
    return inner(large.weight, jnp.where(large.weight > 0, rises, 0))


@padded()
@compiled
def term_tests(
    result: Fit, data: Dataset, method: Method, left_out: Array, pairs: Array
) -> tuple[Any, Array]:
    """Each of the `pairs` names two rows of `left_out`: without a term's relatives, and it too."""
    view = view_of(result, data)
    sandwich = sandwich_of(view, method)
    distribution = sandwich.distribution
    model = served_model(result.model)
    if log_prior := getattr(model, "log_prior", None):
        from jaxsl.inference.profile import Surface, rises_at_zero  # It imports the solvers.

        # Firth's prior stays that of the whole model, as in R's logistf.
        surface = Surface(view, reported(view, distribution), sandwich.dispersion, log_prior)
        held = jnp.pad(left_out, ((0, 0), (int(model.fit_intercept), 0)))
        rises, counts = rises_at_zero(surface, held), -left_out.sum(axis=1)
    else:
        features = _features(result, data)
        rises, counts = lax.map(lambda each: _refitted(model, features, view, each), left_out)
        is_sound = (view.status == Status.CONVERGED.value) | (view.status == Status.SEPARATED.value)
        rises = nan_unless(is_sound & ~distribution.is_penalised.any(), rises / sandwich.dispersion)
    n_scores = distribution.coordinates.free.shape[1]
    df = n_scores * (counts[pairs[:, 0]] - counts[pairs[:, 1]]).astype(rises.dtype)
    chi_squared = where(df > 0, 2 * (rises[pairs[:, 1]] - rises[pairs[:, 0]]).clip(0), jnp.nan)
    figures = distribution.test_statistic(chi_squared, df), df, distribution.df
    return (figures, view.status), needs_fallback(view, rises)


def _features(result: Fit, data: Dataset) -> Dataset:
    model, params = result.model, result.params
    while isinstance(model, Pipeline):
        data = model.features(params.transforms, data)
        model, params = model.model, params.model
    return data.replace(X=data.X.written_out()) if isinstance(data.X, CodedColumns) else data


def _refitted(model: Any, data: Dataset, whole: View, left_out: Array) -> tuple[Array, Array]:
    """The rise in the loss without some columns, and the rank of the others."""
    X = Columns(where(left_out[None], 0, data.X.values), where(left_out, 0, data.X.origin))
    # A ridge on each column of zeros keeps the Hessian definite.
    model, data = model.replace(l2=left_out.astype(X.dtype)), data.replace(X=X)
    params, info, state = model.fit(data, None, None)
    has_limit = info.converged | (info.status == Status.SEPARATED.value)
    rise = nan_unless(has_limit, rise_in_loss(model.view(params, state, data), whole))
    return rise, (len(whole.x) if info.rank is None else info.rank) - left_out.sum(dtype=jnp.int32)
