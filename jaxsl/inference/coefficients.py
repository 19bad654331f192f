"""The summary of a fit, and the covariance of its coefficients."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxsl.core.dataset import Dataset
from jaxsl.core.fit import Fit
from jaxsl.core.padding import padded
from jaxsl.core.pytree import BY_COLUMN, Along, Axis
from jaxsl.core.schema import first_features
from jaxsl.core.status import Status
from jaxsl.inference.absorbed import without_factors
from jaxsl.inference.distribution import Distribution
from jaxsl.inference.estimates import Estimates
from jaxsl.inference.goodness import goodness
from jaxsl.inference.inputs import (
    Method,
    describe_method,
    needs_fallback,
    prepare_training_rows,
    require_own_rows,
    with_reference_placed,
)
from jaxsl.inference.likelihood_ratio import is_least_squares, require_likelihood
from jaxsl.inference.linearised import Chart, reported
from jaxsl.inference.names import coefficient_names, coefficient_terms
from jaxsl.inference.sandwich import sandwich_of
from jaxsl.inference.smooth_tests import named_smooths, smooth_figures
from jaxsl.inference.summary_table import Summary
from jaxsl.inference.view import served_model, view_of
from jaxsl.inputs.queries import require_fit
from jaxsl.models.view import View
from jaxsl.runtime.compiling import compiled, compiled_with
from jaxsl.runtime.fallback import fallbacks_on_demand
from jaxsl.runtime.precision import nan_unless

_BY_TERM = ("coef", "se", "_test_se", "_statistic", "_conf_int")
_RANK = Along(counts=Axis.COLUMNS)


def summary(
    result: Fit,
    X: Any,
    y: Any = None,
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
    interval: str | None = None,
    reference: Any = None,
) -> Summary:
    """Test each coefficient of a fit, given the rows that it was fitted to.

    A `Fit` does not hold its rows, so pass them again, with the same weights and offset. Columns
    that `fit` was given by name are found again, and then X is all that it needs. It serves
    linear, polynomial, ordinal and `Differentiable` models with a smooth loss, linear quantile
    regressions, and pipelines that end in one. The covariance of the coefficients is

    $$
    V = H^{-1} M H^{-1}
    $$

    `H` is the information matrix, plus any penalty. For the classical errors of a likelihood, `M`
    is the information times the dispersion. For robust ones, it sums the outer products of the
    rows' or the clusters' gradients. The tests use t where a scale is estimated or the weights are
    a survey's, and otherwise z.

    With smooths or random effects, `V` is the posterior covariance given their variances. A linear
    mixed model's t has Satterthwaite's degrees of freedom.

    Args:
        result: A `Fit`, or a batch of them.
        X: The inputs that were fitted.
        y: The responses or labels that were fitted, unless the fit keeps their name.
        sample_weight: The weights that were fitted, if there were any.
        offset: The offset that was fitted, if there was one.
        classes: All the labels. By default they are the fit's.
        cov: `"classical"`, `"HC0"` to `"HC3"`, or `"cluster"` with `groups`. For a quantile
            regression, `"classical"` is quantreg's `"nid"`. With sampling weights it becomes
            `"survey"`, which is HC0 times n / (n - 1).
        groups: Each row's cluster, as one label or as two for two-way clustering, or the names of
            such columns.
        weights: What `sample_weight` is. `"frequency"` counts a row that many times. `"precision"`
            counts it once, with a variance inversely proportional to its weight, as R does, and
            `"trials"` is the same for a `Binomial`'s proportions. `"sampling"` is for a survey, and
            gives design-based errors. None takes what `fit` was told. Failing that, weights must be
            0 and 1, or a `Binomial`'s trials.
        information: `"expected"` (Fisher's, as in R) or `"observed"`. They differ only for a link
            that is not canonical.
        dispersion: A known value, or `"pearson"` to estimate it for a family that fixes it at 1.
        level: The coverage of `conf_int`.
        interval: `"wald"` for `coef` plus and minus a multiple of `se`, or `"profile"` for the
            values that a likelihood-ratio test would accept, which needs classical errors. None is
            `"profile"` for Firth's regression, and otherwise `"wald"`.
        reference: For a softmax, the class to measure the others against.

    Returns:
        A `Summary`, whose `coef`, `se` and `p_value` are `(terms,)`, or `(terms, K)` for K scores,
            with the intercept first.

    Raises:
        ValueError: If the rows, weights or offset are not those that were fitted.
        TypeError: If the model is not served, as one with `l1` or a hinge loss is not. Use
            `selection.bootstrap_interval` for those.

    Examples:
        >>> import jaxsl as sl
        >>> X, y = [[0], [1], [2], [3]], [1, 0, 3, 2]
        >>> result = sl.fit(sl.LinearRegression(), X, y)
        >>> table = sl.inference.summary(result, X, y)
        >>> table.names
        ('intercept', 'x0')
        >>> print(f"{table.coef[1]:.2f} +- {table.se[1]:.2f}, p = {table.p_value[1]:.2f}")
        0.60 +- 0.57, p = 0.40

    References:
        MacKinnon and White (1985), "Some heteroskedasticity-consistent covariance matrix estimators
        with improved finite sample properties", *Journal of Econometrics*.

        Cameron, Gelbach and Miller (2011), "Robust inference with multiway clustering", *Journal of
        Business and Economic Statistics*.
    """
    rows = {"sample_weight": sample_weight, "offset": offset, "classes": classes, "groups": groups}
    choices = {"cov": cov, "weights": weights, "information": information, "dispersion": dispersion}

    def for_one(result: Fit) -> Summary:
        fitted, data, method = prepare_training_rows(
            result, X, y, **rows, **choices, **placed, level=level
        )
        is_firth = hasattr(served_model(result.model), "log_prior") and _is_plain(method)
        if profiles := interval == "profile" or (interval is None and is_firth):
            require_likelihood("Profile intervals", result, method)
        profiles = profiles and not is_least_squares(result)
        figures = fallbacks_on_demand(_summary, fitted, data, method, profiles)
        require_own_rows(result, figures["status"])
        return _named(result, data, figures, method, placed["reference"])

    require_fit(result)
    if interval not in (None, "wald", "profile"):
        raise ValueError(f'interval must be "wald" or "profile", not {interval!r}.')
    placed = with_reference_placed(result, {"reference": reference})
    return result.map(for_one)


def covariance(result: Fit, X: Any, y: Any = None, **options: Any) -> Array:
    """The covariance matrix of `summary(result, X, y, **options).coef`.

    Args:
        result: A `Fit`, or a batch of them.
        X: The inputs that were fitted.
        y: The responses or labels that were fitted, unless the fit keeps their name.
        **options: Those of `summary`, such as `sample_weight=` and `cov=`.

    Returns:
        An array of shape `(terms, terms)`, `(terms, K, terms, K)` for K classes, or
            `(terms, terms, K)` for K outputs. It is NaN where the summary has no `se`.

    Examples:
        >>> import jaxsl as sl, numpy as np
        >>> X, y = [[0], [1], [2], [3]], [1, 0, 3, 2]
        >>> result = sl.fit(sl.LinearRegression(), X, y)
        >>> print(np.array(sl.inference.covariance(result, X, y)).round(2))
        [[ 1.12 -0.48]
         [-0.48  0.32]]
    """

    def for_one(result: Fit) -> Array:
        arguments = prepare_training_rows(result, X, y, **options)
        matrix, status = fallbacks_on_demand(_covariance, *arguments)
        require_own_rows(result, status)
        return matrix

    require_fit(result)
    options = with_reference_placed(result, options)
    return result.map(for_one)


@padded()
@compiled
def _covariance(result: Fit, data: Dataset, method: Method) -> tuple[tuple[Array, Array], Array]:
    def for_output(view: View) -> Array:
        _, loadings, distribution, *_ = reported(
            view, sandwich_of(view, method).distribution, method.contrast
        )
        matrix = distribution.covariance(loadings)
        return (
            matrix
            if view.problem.rows.n_outputs > 1 and view.nonlinearity is None
            else matrix[:, 0, :, 0]
        )

    view = without_factors(view_of(result, data), method)
    matrix = view.per_output(for_output)
    return (matrix, view.status), needs_fallback(view, matrix)


@padded(columns=True, gives=(dict.fromkeys(_BY_TERM, BY_COLUMN) | {"rank": _RANK},))
@compiled_with("profiles")
def _summary(
    result: Fit, data: Dataset, method: Method, profiles: bool
) -> tuple[dict[str, Any], Array]:
    view = without_factors(view_of(result, data), method)
    log_prior = getattr(served_model(result.model), "log_prior", None)
    figures = view.per_output(
        functools.partial(_figures, method=method, profiles=profiles, log_prior=log_prior)
    )
    is_wanted = needs_fallback(view, figures["se"])
    figures |= {"level": jnp.asarray(method.level), "status": view.status}
    if view.is_held is not None:
        figures["_is_held"] = view.is_held
        figures["se"] = jnp.where(view.is_held, jnp.nan, figures["se"])
    if view.prior is not None and view.prior.groupings:
        random = result.params.random
        figures["random"] = (
            {n: e.sd for n, e in random.items()},
            {n: e.correlation for n, e in random.items()},
        )
    if view.absorption:
        figures["set_aside"] = view.absorption.set_aside
    return figures, is_wanted


def _named(
    result: Fit, data: Dataset, figures: dict[str, Any], method: Method, reference: int | None
) -> Summary:
    if (own := figures.pop("own", None)) is not None:
        estimate, se, df = own
        figures["own"] = Estimates(estimate, se, df, figures["level"], figures["status"])
    names = coefficient_names(result, len(figures["coef"]))
    if "random" in figures:
        from jaxsl.inference.group_effects import spread_of

        figures["random"] = spread_of(result, *figures["random"])
    if "smooths" in figures:
        figures["smooths"] = named_smooths(result, figures["smooths"])
        first, terms = coefficient_terms(result, len(names))
        placed = zip(terms, first_features(terms), strict=True)
        figures["_hidden"] = tuple(
            first + start + j for term, start in placed if term.is_smooth for j in range(term.width)
        )
    return Summary(
        **figures,
        names=names,
        method=describe_method(result, data, method),
        _labels=result._labels,
        _model=result.model,
        _reference=reference,
    )


def _is_plain(method: Method) -> bool:
    return method.cov == "classical" and not method.pearson and method.dispersion is None


def _figures(view: View, method: Method, profiles: bool, log_prior: Any) -> dict[str, Any]:
    sandwich = sandwich_of(view, method)
    whole = reported(view, sandwich.distribution, method.contrast)
    coef, loadings, distribution, is_penalised, *_ = whole
    se = distribution.standard_errors(loadings)
    if view.problem.rows.n_outputs == 1 or view.nonlinearity is not None:
        coef = coef[:, 0]
        se = se[:, 0]
    figures = nan_unless(
        view.status != Status.INVALID_INPUT.value, goodness(view, sandwich, method)
    )
    if profiles or log_prior:
        from jaxsl.inference import profile  # It imports the solvers.

        # A reference class changes what is reported, and not the coordinates of the fit.
        surface = profile.Surface(
            view, whole._replace(distribution=sandwich.distribution), sandwich.dispersion, log_prior
        )
        if profiles:
            ends = profile.profile_intervals(surface, jnp.asarray(method.level))
            figures["_conf_int"] = ends.reshape(*coef.shape, 2)
        if log_prior and _is_plain(method):
            figures["_statistic"] = profile.signed_roots(surface)
    if view.own is not None and not view.loss.has_cutpoints:
        figures["own"] = *_own_estimates(view, distribution), distribution.df
    df = distribution.df
    if (posterior := sandwich.posterior) is not None:
        df = df if posterior.df is None or method.dispersion is not None else posterior.df
        if posterior.smooths is not None:
            figures["smooths"] = smooth_figures(sandwich)
    return figures | {
        "coef": coef,
        "se": se,
        "_test_se": jax.vmap(nan_unless)(~is_penalised, se),
        "df": df,
        "n_obs": sandwich.n_obs,
        "df_residual": sandwich.df_residual,
        "rank": sandwich.information.basis.rank,
        "n_clusters": sandwich.n_clusters,
    }


def _own_estimates(view: View, distribution: Distribution) -> tuple[Any, Any]:
    """The loss's own parameters by name, and their errors."""
    own: Any = view.own
    chart = Chart.of(view)
    values = own.moved(chart.origin[1])
    by_own = jax.jacfwd(lambda du: ravel_pytree(own.moved(du))[0])(chart.origin[1])
    by_x = jnp.zeros((len(by_own), *view.x.shape), by_own.dtype)
    se = distribution.standard_errors(chart.loadings(distribution, by_x, by_own))
    return values, ravel_pytree(values)[1](se)
