"""The summary of a fit, and the covariance of its coefficients."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxsl.api.padding import training_padding
from jaxsl.core.dataset import Dataset
from jaxsl.core.fit import Fit
from jaxsl.core.padding import Padding, on_device
from jaxsl.core.status import Status
from jaxsl.inference.absorbed import without_factors
from jaxsl.inference.distribution import Distribution
from jaxsl.inference.estimates import Estimates
from jaxsl.inference.goodness import goodness
from jaxsl.inference.inputs import (
    Method,
    describe_method,
    needs_fallback,
    padded_arguments,
    prepare_training_rows,
    require_own_rows,
    with_reference_placed,
)
from jaxsl.inference.linearised import Chart, moved_values, reported
from jaxsl.inference.names import coefficient_names
from jaxsl.inference.sandwich import sandwich_of
from jaxsl.inference.table import Summary
from jaxsl.inference.view import View, view_of
from jaxsl.inputs.queries import require_fit
from jaxsl.losses.cumulative import Cumulative
from jaxsl.runtime.compiling import Padded, compiled_with
from jaxsl.runtime.fallback import fallbacks_on_demand
from jaxsl.runtime.precision import nan_unless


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
    reference: Any = None,
) -> Summary:
    """Test each coefficient of a fit, given the rows that it was fitted to.

    Args:
        cov: "classical", "HC0" to "HC3", or "cluster" with one or two labels for each row in
            `groups`. For a quantile regression, "classical" is quantreg's "nid".
        weights: what `sample_weight` is. "frequency" counts a row that many times. "precision"
            counts it once, with a variance inversely proportional to its weight, as R does, and
            "trials" is the same for a `Binomial`'s proportions. "sampling" is for a survey, and
            gives design-based errors. None is "trials" for proportions and otherwise "frequency",
            with a warning if the weights cannot be counts.
        information: "expected" (Fisher's, as in R) or "observed". They differ only for a link
            that is not canonical.
        dispersion: a known value, or "pearson" to estimate it for a family that fixes it at 1.
        level: the coverage of `conf_int`.
        reference: for a softmax, the class to measure the others against.

    Returns:
        A `Summary`.

    >>> import jaxsl as sl
    >>> X, y = [[0], [1], [2], [3], [4], [10]], [1, 0, 3, 2, 6, 9]
    >>> table = sl.inference.summary(sl.fit(sl.LinearRegression(), X, y), X, y, cov="HC3")
    >>> f"{table.coef[1]:.4f} +- {table.se[1]:.4f}"
    '0.8842 +- 0.3271'
    """
    rows = {"sample_weight": sample_weight, "offset": offset, "classes": classes, "groups": groups}
    choices = {"cov": cov, "weights": weights, "information": information, "dispersion": dispersion}

    def for_one(result: Fit) -> Summary:
        arguments = prepare_training_rows(result, X, y, **rows, **choices, **placed, level=level)
        figures = fallbacks_on_demand(_summary, *arguments)
        require_own_rows(result, figures["status"])
        return _named(result, figures, arguments[2], placed["reference"])

    require_fit(result)
    placed = with_reference_placed(result, {"reference": reference})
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
    options = with_reference_placed(result, options)
    return result.map(for_one)


def _padding(result: Fit, data: Dataset) -> Padding | None:
    padding = training_padding(result.model, data)
    # Cutpoints are reported after the last column.
    return padding and (Padding(padding.rows) if result.model.orders_classes else padding)


def _pad_covariance(result: Fit, data: Dataset, method: Method) -> Padded | None:
    padding = _padding(result, data)
    if padding is None:
        return None

    def unpad(outcome: Any) -> Any:
        (matrix, status), is_wanted = outcome
        for axis in (0, 2 if matrix.ndim == 4 else 1):
            matrix = (-padding).of_columns(matrix, axis=axis)
        return (on_device(matrix), status), is_wanted

    return Padded(padded_arguments(result, data, method, padding), unpad)


@compiled_with(pad=_pad_covariance)
def _covariance(result: Fit, data: Dataset, method: Method) -> tuple[tuple[Array, Array], Array]:
    def for_output(view: View) -> Array:
        _, loadings, distribution = reported(
            view, sandwich_of(view, method).distribution, method.contrast
        )
        matrix = distribution.covariance(loadings)
        return (
            matrix if view.problem.rows.n_outputs > 1 and view.bend is None else matrix[:, 0, :, 0]
        )

    view = without_factors(view_of(result, data), method)
    matrix = view.per_output(for_output)
    return (matrix, view.status), needs_fallback(view, matrix)


def _pad_summary(result: Fit, data: Dataset, method: Method) -> Padded | None:
    padding = _padding(result, data)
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


def _named(result: Fit, figures: dict[str, Any], method: Method, reference: int | None) -> Summary:
    if (own := figures.pop("own", None)) is not None:
        estimate, se, df = own
        figures["own"] = Estimates(estimate, se, df, figures["level"], figures["status"])
    return Summary(
        **figures,
        names=coefficient_names(result, len(figures["coef"])),
        method=describe_method(result, method),
        _labels=result._labels,
        _model=result.model,
        _reference=reference,
    )


def _figures(view: View, method: Method) -> dict[str, Any]:
    sandwich = sandwich_of(view, method)
    coef, loadings, distribution = reported(view, sandwich.distribution, method.contrast)
    se = distribution.standard_errors(loadings)
    if view.problem.rows.n_outputs == 1 or view.bend is not None:
        coef = coef[:, 0]
        se = se[:, 0]
    figures = nan_unless(
        view.status != Status.INVALID_INPUT.value, goodness(view, sandwich, method)
    )
    if view.own is not None and not isinstance(view.loss, Cumulative):
        figures["own"] = *_own_estimates(view, distribution), distribution.df
    return figures | {
        "coef": coef,
        "se": se,
        "df": distribution.df,
        "n_obs": sandwich.n_obs,
        "df_residual": sandwich.df_residual,
        "rank": sandwich.information.basis.rank,
        "n_clusters": sandwich.n_clusters,
    }


def _own_estimates(view: View, distribution: Distribution) -> tuple[Any, Any]:
    """The loss's own parameters by name, and their errors."""
    own: Any = view.own
    chart = Chart.of(view)
    values = moved_values(own, chart.origin[1])
    by_own = jax.jacfwd(lambda du: ravel_pytree(moved_values(own, du))[0])(chart.origin[1])
    by_x = jnp.zeros((len(by_own), *view.x.shape), by_own.dtype)
    se = distribution.standard_errors(chart.loadings(distribution, by_x, by_own))
    return values, ravel_pytree(values)[1](se)
