"""Standard errors and measures of fit."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsl.api.padding import training_padding
from jaxsl.core.dataset import Dataset
from jaxsl.core.fit import Fit
from jaxsl.core.model import Task
from jaxsl.core.padding import on_device
from jaxsl.core.status import Status
from jaxsl.inference.absorbed import without_factors
from jaxsl.inference.information import Information
from jaxsl.inference.inputs import (
    Method,
    needs_fallback,
    padded_arguments,
    prepare_training_rows,
    require_own_rows,
)
from jaxsl.inference.sandwich import Sandwich, sandwich_of
from jaxsl.inference.table import Summary
from jaxsl.inference.view import View, served_model, view_of
from jaxsl.inputs.queries import require_fit
from jaxsl.losses.regression import Squared
from jaxsl.models.linear import Linear
from jaxsl.reports.terms import feature_names
from jaxsl.runtime.compiling import Padded, compiled_with
from jaxsl.runtime.fallback import fallbacks_on_demand
from jaxsl.runtime.precision import inner, nan_unless


def summary(
    result: Fit,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    offset: Any = None,
    classes: Any = None,
    cov: str = "classical",
    groups: Any = None,
    weights: str | None = None,
    information: str = "expected",
    dispersion: Any = None,
    level: Any = 0.95,
) -> Summary:
    """Test each coefficient of a fit, given the rows that it was fitted to.

    Args:
        cov: "classical", "HC0" to "HC3", or "cluster" with a label for each row in `groups`.
        weights: what `sample_weight` is. "frequency" counts a row that many times. "precision"
            counts it once, with a variance inversely proportional to its weight, as R does, and
            "trials" is the same for a `Binomial`'s proportions. "sampling" is for a survey, and
            gives design-based errors. None is "trials" for proportions and otherwise "frequency",
            with a warning if the weights cannot be counts.
        information: "expected" (Fisher's, as in R) or "observed". They differ only for a link
            that is not canonical.
        dispersion: a known value, or "pearson" to estimate it for a family that fixes it at 1.
        level: the coverage of `conf_int`.

    >>> import jaxsl as sl
    >>> X, y = [[0], [1], [2], [3], [4], [10]], [1, 0, 3, 2, 6, 9]
    >>> table = sl.inference.summary(sl.fit(sl.LinearRegression(), X, y), X, y, cov="HC3")
    >>> f"{table.coef[1]:.4f} +- {table.se[1]:.4f}"
    '0.8842 +- 0.3271'
    """
    rows = {"sample_weight": sample_weight, "offset": offset, "classes": classes, "groups": groups}
    choices = {"cov": cov, "weights": weights, "information": information, "dispersion": dispersion}

    def for_one(result: Fit) -> Summary:
        arguments = prepare_training_rows(result, X, y, **rows, **choices, level=level)
        figures = fallbacks_on_demand(_summary, *arguments)
        require_own_rows(result, figures["status"])
        return _named(result, figures, arguments[2])

    require_fit(result)
    return result.map(for_one)


def covariance(result: Fit, X: Any, y: Any, **options: Any) -> Array:
    """The covariance of `summary(result, X, y, **options).coef`; NaN where that has no `se`.

    It is (terms, terms), (terms, K, terms, K) for K classes, or (terms, terms, K) for K outputs.
    """

    def for_one(result: Fit) -> Array:
        arguments = prepare_training_rows(result, X, y, **options)
        matrix, status = fallbacks_on_demand(_covariance, *arguments)
        require_own_rows(result, status)
        return matrix

    require_fit(result)
    return result.map(for_one)


def log_likelihood(
    view: View, information: Information, method: Method, dispersion: Array
) -> Array:
    loss = view.loss
    weight = view.weight
    if not loss.is_likelihood or method.weights == "sampling":
        return jnp.full_like(dispersion, jnp.nan)
    if isinstance(loss, Squared) and method.weights != "frequency":
        saturated = loss.saturated(
            information.y, jnp.sign(weight), dispersion / jnp.where(weight > 0, weight, 1)
        )
    else:
        saturated = loss.saturated(information.y, weight, dispersion)
    return jnp.sum(saturated, where=weight > 0) - _half_deviance(view, information) / dispersion


def _pad_covariance(result: Fit, data: Dataset, method: Method) -> Padded | None:
    padding = training_padding(result.model, data)
    if padding is None:
        return None

    def unpad(outcome: Any) -> Any:
        (matrix, status), is_wanted = outcome
        for axis in (0, 2 if result.model.task is Task.MULTICLASS else 1):
            matrix = (-padding).of_columns(matrix, axis=axis)
        return (on_device(matrix), status), is_wanted

    return Padded(padded_arguments(result, data, method, padding), unpad)


@compiled_with(pad=_pad_covariance)
def _covariance(result: Fit, data: Dataset, method: Method) -> tuple[tuple[Array, Array], Array]:
    def for_output(view: View) -> Array:
        matrix = sandwich_of(view, method).covariance(view.to_user)
        return matrix if view.loss.task is Task.MULTICLASS else matrix[:, 0, :, 0]

    view = without_factors(view_of(result, data), method)
    matrix = view.per_output(for_output)
    return (matrix, view.status), needs_fallback(view, matrix)


def _pad_summary(result: Fit, data: Dataset, method: Method) -> Padded | None:
    padding = training_padding(result.model, data)
    if padding is None:
        return None

    def unpad(outcome: Any) -> Any:
        figures, is_wanted = outcome
        figures |= (-padding).of_columns({"coef": figures["coef"], "se": figures["se"]})
        figures["rank"] = (-padding).of_rank(figures["rank"])
        return on_device(figures), is_wanted

    return Padded(padded_arguments(result, data, method, padding), unpad)


@compiled_with(pad=_pad_summary)
def _summary(result: Fit, data: Dataset, method: Method) -> tuple[dict[str, Any], Array]:
    view = without_factors(view_of(result, data), method)
    figures = view.per_output(functools.partial(_figures, method=method))
    figures |= {"level": jnp.asarray(method.level), "status": view.status}
    if view.absorption:
        figures["set_aside"] = view.absorption.set_aside
    return figures, needs_fallback(view, figures["se"])


def _named(result: Fit, figures: dict[str, Any], method: Method) -> Summary:
    model = served_model(result.model)
    has_intercept = not isinstance(model, Linear) or model.fit_intercept
    has_intercept &= "set_aside" not in figures
    is_likelihood = not isinstance(model, Linear) or model.loss.is_likelihood
    kind = method.information if is_likelihood else "observed"
    slopes = feature_names(result.model, result._inputs(), len(figures["coef"]) - has_intercept)
    return Summary(
        **figures,
        names=("intercept", *slopes) if has_intercept else slopes,
        method=f"{method.cov} errors from the {kind} information, with {method.weights} weights",
        _labels=result._labels,
        _model=result.model,
    )


def _figures(view: View, method: Method) -> dict[str, Any]:
    sandwich = sandwich_of(view, method)
    coef = view.coef
    se = sandwich.standard_errors(view.to_user)
    if view.loss.task is not Task.MULTICLASS:
        coef = coef[:, 0]
        se = se[:, 0]
    goodness = nan_unless(
        view.status != Status.INVALID_INPUT.value, _goodness(view, sandwich, method)
    )
    return goodness | {
        "coef": coef,
        "se": se,
        "df": sandwich.df,
        "n_obs": sandwich.n_obs,
        "df_residual": sandwich.df_residual,
        "rank": sandwich.information.basis.rank,
    }


def _goodness(view: View, sandwich: Sandwich, method: Method) -> dict[str, Any]:
    information = sandwich.information
    is_gaussian = isinstance(view.loss, Squared)
    deviance = 2 * _half_deviance(view, information)
    # R's likelihoods take the dispersion from the deviance, and not from Pearson's statistic.
    from_deviance = deviance / (sandwich.n_obs if is_gaussian else view.weight.sum())
    is_free = view.loss.has_dispersion and method.dispersion is None
    scale = from_deviance if is_free else sandwich.dispersion
    likelihood = log_likelihood(view, information, method, scale)
    n_parameters = information.n_parameters + (view.absorption.n_effects if view.absorption else 0)
    if not view.loss.has_dispersion:
        # A quasi-likelihood is no likelihood.
        likelihood = nan_unless(sandwich.dispersion == 1, likelihood)
    return {
        "dispersion": sandwich.dispersion,
        "deviance": deviance,
        "log_likelihood": likelihood,
        "aic": 2 * (n_parameters + is_free - likelihood),
        "r_squared": 1 - deviance / _total_squares(view) if is_gaussian else None,
        "noise_variance": from_deviance if is_gaussian else None,
    }


def _half_deviance(view: View, information: Information) -> Array:
    return inner(view.weight, information.losses)


def _total_squares(view: View) -> Array:
    assert view.response is not None
    y = jnp.where(view.weight > 0, view.response[:, 0], 0)
    centred = y - inner(view.problem.weights, y) if view.has_intercept else y
    return inner(view.weight, centred**2)
