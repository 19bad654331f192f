"""Tests of several coefficients at once."""

# ruff: noqa: PT028

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.dataset import Dataset
from jaxsl.core.fit import Fit
from jaxsl.core.schema import Term, first_features
from jaxsl.inference.distribution import estimable_wald, wald
from jaxsl.inference.inputs import (
    Method,
    describe_method,
    prepare_training_rows,
    require_one_response,
    require_own_rows,
    with_reference_placed,
)
from jaxsl.inference.joint_table import Tests
from jaxsl.inference.likelihood_ratio import is_least_squares, require_likelihood, term_tests
from jaxsl.inference.linearised import Reported, for_each_output, linearised
from jaxsl.inference.names import coefficient_names, coefficient_terms
from jaxsl.inference.view import served_model
from jaxsl.inputs.aligning import aligned
from jaxsl.inputs.arrays import as_numbers, rounded
from jaxsl.inputs.levels import listed
from jaxsl.inputs.queries import require_fit
from jaxsl.losses.classification import Softmax
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.fallback import fallbacks_on_demand
from jaxsl.runtime.precision import nan_unless
from jaxsl.runtime.tracing import is_traced

# The places of the coefficients that a test takes as given, and of those that it tests.
Places = tuple[Any, Any]


def test(
    result: Fit, X: Any, y: Any = None, *, terms: Any, value: Any = 0.0, **options: Any
) -> Tests:
    r"""Wald's joint test that some coefficients, or combinations of them, have a given value.

    For the coefficients `b` with covariance `V`, the test of `L b = v` is

    $$
    W = (L b - v)^\top (L V L^\top)^{-1} (L b - v)
    $$

    The statistic is `W / df` against F where `summary` uses t, and otherwise `W` against
    chi-squared.

    Args:
        result: A `Fit`, or a batch of them.
        X: The inputs that were fitted.
        y: The responses or labels that were fitted, unless the fit keeps their name.
        terms: A name or a list of them, each a term or one coefficient; or the matrix `L`, with a
            column for each entry of `summary(...).coef`, flattened.
        value: `v`, as one number, or one for each coefficient or row of `L`.
        **options: Those of `summary`, such as `sample_weight=` and `cov=`.

    Returns:
        A `Tests`, with one `statistic`, `df`, `df_denominator` and `p_value`.

    Examples:
        Do three diets differ?

        >>> import jaxsl as sl, pandas as pd
        >>> X, y = pd.DataFrame({"diet": list("aabbcc")}), [1, 2, 4, 5, 2, 4]
        >>> found = sl.inference.test(sl.fit(sl.LinearRegression(), X, y), X, y, terms="diet")
        >>> print(f"F = {found.statistic:.2f} on {found.df:.0f} df, p = {found.p_value:.3f}")
        F = 4.50 on 2 df, p = 0.125
    """

    def of_fit(result: Fit, reported: Reported, method: Method) -> tuple[Any, dict[str, Any]]:
        shape = reported.coef.shape[:2]
        names = [terms] if isinstance(terms, str) else terms
        if isinstance(names, Sequence) and names and all(isinstance(n, str) for n in names):
            places = _places(result, method, shape, _named(result, shape[0], names))
            contrast: Any = np.zeros((len(places), shape[0] * shape[1]), reported.coef.dtype)
            contrast[np.arange(len(places)), places] = 1
            title = f"Wald test of {listed(names)}"
        else:
            columns = coefficient_names(result, shape[0]) if shape[1] == 1 else None
            matrix = aligned("terms", terms, columns, fill=0)
            contrast = _checked_contrast(matrix, shape[0] * shape[1], reported.coef.dtype)
            title = "Wald test of a contrast"
        goal = rounded(as_numbers("value", value), reported.coef.dtype)
        if goal.shape not in ((), contrast.shape[:1]):
            raise ValueError(
                f"value must be one number or {len(contrast)}, not shape {goal.shape}."
            )
        return _of_contrast(reported, contrast, goal), {"_title": title}

    require_fit(result)
    options = with_reference_placed(result, options)
    return result.map(
        lambda one: _by_wald(of_fit, one, *prepare_training_rows(one, X, y, **options))
    )


# Not a test for pytest to collect, wherever it is imported.
test.__test__ = False  # type: ignore[attr-defined]


def anova(result: Fit, X: Any, y: Any = None, *, test: str | None = None, **options: Any) -> Tests:
    """Test each term, given all the others but those that contain it (type II).

    A factor's levels or a spline's columns are one term. For least squares these are the F tests of
    R's `car::Anova`, and with `test="LR"` they are its tests for a GLM. Smooths are left to
    `summary`.

    Args:
        result: A `Fit`, or a batch of them.
        X: The inputs that were fitted.
        y: The responses or labels that were fitted, unless the fit keeps their name.
        test: `"Wald"`, or `"LR"` for the likelihood ratio, which refits without each term and needs
            classical errors. None is `"LR"` for Firth's regression, and otherwise `"Wald"`.
        **options: Those of `summary`, such as `sample_weight=` and `cov=`.

    Returns:
        A `Tests`, with the terms' `names`, and a `statistic`, `df` and `p_value` of shape
            `(terms,)`.

    Examples:
        >>> import jaxsl as sl, numpy as np, pandas as pd
        >>> X = pd.DataFrame({"diet": list("aabbcc"), "age": [1, 2, 1, 3, 2, 3]})
        >>> y = [1, 2, 4, 5, 2, 4]
        >>> table = sl.inference.anova(sl.fit(sl.LinearRegression(), X, y), X, y)
        >>> table.names, table.df.tolist()
        (('diet', 'age'), [2.0, 1.0])
        >>> print(np.array(table.p_value).round(2))
        [0.11 0.17]

    References:
        Fox and Weisberg (2019), *An R Companion to Applied Regression*, 3rd ed., Sage.
    """

    def of_fit(result: Fit, reported: Reported, method: Method) -> tuple[Any, dict[str, Any]]:
        shape = reported.coef.shape[:2]
        spans = _tested_spans(result, shape[0])
        # Tests of one shape are compiled once.
        alike = collections.defaultdict(list)
        for number, (term, own) in enumerate(spans):
            relatives = [j for other, span in spans if _contains(other, term) for j in span]
            pair = [_places(result, method, shape, rows) for rows in (relatives, own)]
            alike[len(pair[0]), len(pair[1])].append((number, *pair))
        groups = [[np.array(part) for part in zip(*group, strict=True)] for group in alike.values()]
        order = np.argsort(np.concatenate([numbers for numbers, _, _ in groups]))
        figures = _of_terms(reported, [(given, own) for _, given, own in groups], order)
        names = tuple(term.name for term, _ in spans)
        return figures, {"names": names, "_title": "Wald tests of type II"}

    def for_one(result: Fit) -> Tests:
        fitted, data, method = prepare_training_rows(result, X, y, **options)
        is_firth = hasattr(served_model(result.model), "log_prior") and method.cov == "classical"
        if test == "LR" or (test is None and is_firth):
            require_likelihood("Likelihood-ratio tests", result, method)
            if not is_least_squares(result):
                return _by_likelihood_ratio(result, fitted, data, method)
        return _by_wald(of_fit, result, fitted, data, method)

    if test not in (None, "Wald", "LR"):
        raise ValueError(f'test must be "Wald" or "LR", not {test!r}.')
    require_fit(result)
    options = with_reference_placed(result, options)
    return result.map(for_one)


def _by_wald(
    of_fit: Callable[..., Any], result: Fit, fitted: Fit, data: Dataset, method: Method
) -> Tests:
    reported, _, status = fallbacks_on_demand(linearised, fitted, data, method)
    require_own_rows(result, status)
    (statistic, df, denominator), words = of_fit(result, reported, method)
    text = describe_method(result, data, method)
    return Tests(statistic, df, denominator, status, method=text, **words)


def _by_likelihood_ratio(result: Fit, fitted: Fit, data: Dataset, method: Method) -> Tests:
    require_one_response("A likelihood-ratio test", data)
    model = served_model(result.model)
    n_slopes = len(result.params.coef)
    n_others = (data.n_classes or 0) - 1 if model.orders_classes else model.fit_intercept
    spans = _tested_spans(result, n_slopes + n_others)
    places = np.arange(n_slopes) + spans[0][1].start
    masks = []
    for term, own in spans:
        relatives = [j for other, span in spans if _contains(other, term) for j in span]
        masks += [np.isin(places, relatives), np.isin(places, [*relatives, *own])]
    left_out, pairs = np.unique(masks, axis=0, return_inverse=True)
    pairs = pairs.reshape(-1, 2).astype(np.int32)
    figures, status = fallbacks_on_demand(term_tests, fitted, data, method, left_out, pairs)
    require_own_rows(result, status)
    names, text = tuple(term.name for term, _ in spans), describe_method(result, data, method)
    return Tests(*figures, status, names, "Likelihood-ratio tests of type II", text)  # type: ignore[call-arg]


def _tested_spans(result: Fit, count: int) -> list[tuple[Term, range]]:
    if not (spans := [each for each in _spans(result, count) if not each[0].is_smooth]):
        raise ValueError(
            "The model has no term but its intercept and any smooths, which summary tests, so "
            "there is nothing to test."
        )
    return spans


def _contains(larger: Term, smaller: Term) -> bool:
    return bool(smaller.parts) and set(smaller.parts) < set(larger.parts)


def _spans(result: Fit, count: int) -> list[tuple[Term, range]]:
    """Each term, and where its coefficients are in a summary."""
    first, terms = coefficient_terms(result, count)
    starts = (first + start for start in first_features(terms))
    return [(t, range(start, start + t.width)) for t, start in zip(terms, starts, strict=True)]


def _named(result: Fit, count: int, names: Sequence[str]) -> list[int]:
    spans: dict[str, Any] = {term.name: span for term, span in _spans(result, count)}
    known = {name: [place] for place, name in enumerate(coefficient_names(result, count))} | spans
    if unknown := [name for name in names if name not in known]:
        raise ValueError(
            f"{unknown[0]!r} is neither a term nor a coefficient. The terms are {listed(spans)}."
        )
    return list(dict.fromkeys(place for name in names for place in known[name]))


def _places(result: Fit, method: Method, shape: tuple[int, ...], rows: Sequence[int]) -> np.ndarray:
    """In the flattened coefficients. A softmax's sum to zero, so the last class's add nothing."""
    is_softmax = isinstance(getattr(served_model(result.model), "loss", None), Softmax)
    n_free = shape[1] - (is_softmax and method.contrast is None and shape[1] > 1)
    return np.add.outer(
        np.array(rows, np.int32) * shape[1], np.arange(n_free, dtype=np.int32)
    ).ravel()


def _checked_contrast(terms: Any, count: int, dtype: np.dtype) -> Any:
    contrast = rounded(as_numbers("terms", terms), dtype)
    contrast = contrast[None] if contrast.ndim == 1 else contrast
    if contrast.shape[1:] != (count,) or not contrast.size:
        raise ValueError(
            f"terms must be names, or a matrix with a column for each of the summary's {count} "
            f"coefficients, the intercept among them; its shape is {contrast.shape}."
        )
    if not is_traced(contrast):
        if not np.isfinite(contrast).all():
            raise ValueError("The contrast matrix must be finite.")
        if np.linalg.matrix_rank(np.asarray(contrast, float)) < len(contrast):
            raise ValueError("Some rows of the contrast matrix follow from the others; drop them.")
    return contrast


def _flat(reported: Reported) -> tuple[Array, Array]:
    return reported.coef.ravel(), reported.loadings.reshape(reported.coef.size, -1)


def _by_score(reported: Reported, by_term: Array) -> Array:
    return jnp.repeat(by_term, reported.coef.shape[1])


def _figures(statistic: Array, df: Array, reported: Reported) -> tuple[Array, Array, Array]:
    distribution = reported.distribution
    return distribution.test_statistic(statistic, df), df, distribution.df


@compiled
def _of_contrast(reported: Reported, contrast: Array, goal: Array) -> Any:
    def for_output(reported: Reported) -> Any:
        coef, loadings = _flat(reported)
        # A coefficient that is not identified spoils only the tests that it is in.
        is_used = jnp.any(contrast != 0, axis=0)
        loadings = contrast @ jnp.where(is_used[:, None], loadings, 0)
        statistic = wald(contrast @ coef - goal, loadings, reported.distribution.whole)
        statistic = nan_unless(
            ~jnp.any(is_used & _by_score(reported, reported.is_penalised)), statistic
        )
        return _figures(statistic, jnp.full_like(statistic, len(contrast)), reported)

    return for_each_output(for_output, reported)


@compiled
def _of_terms(reported: Reported, groups: list[Places], order: Array) -> Any:
    def for_output(reported: Reported) -> Any:
        scale = _by_score(reported, reported.scale)
        coef = reported.coef.ravel() / scale
        loadings = reported.identified.reshape(len(coef), -1) / scale[:, None]
        identity = jnp.eye(reported.coef.shape[1], dtype=coef.dtype)
        missed = jnp.kron(reported.missed, identity) / scale[:, None]
        is_penalised = _by_score(reported, reported.is_penalised)
        covariance = reported.distribution.whole

        def of_term(places: Places) -> tuple[Array, Array]:
            given, own = places
            both = jnp.concatenate([given, own])
            functions = coef[both], loadings[both], missed[both]
            statistic, df = estimable_wald(*functions, covariance, len(given))
            return nan_unless(~is_penalised[own].any(), statistic), df

        parts = [jax.lax.map(of_term, group) for group in groups]
        statistic, df = jax.tree.map(lambda *each: jnp.concatenate(each)[order], *parts)
        return _figures(statistic, df, reported)

    return for_each_output(for_output, reported)
