"""Losses with parameters of their own: the negative binomial, zero inflation, and the user's."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy
import statsmodels.api as sm

import jaxsl as sl
from jaxsl.inference import compare, delta, summary
from jaxsl.losses import NegativeBinomial, Poisson, ZeroInflated
from tests import tables
from tests.support import assert_close, coefficients, with_formula

OPEN = NegativeBinomial(alpha=None)
NB = sl.Linear(OPEN)
ZIP = sl.Linear(ZeroInflated(Poisson()))


def counts(alpha, n=400, level=1.0, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 2))
    mean = np.exp(level + X @ [0.5, -0.3])
    return X, rng.poisson(mean * rng.gamma(1 / alpha, alpha, n)).astype(float)


def negative_binomial_by_scipy(X, y):
    """On the profile, with SciPy's own density."""
    design = sm.add_constant(X)
    start = sm.GLM(y, design, sm.families.Poisson()).fit().params

    def fitted(log_alpha):
        family = sm.families.NegativeBinomial(alpha=np.exp(log_alpha))
        return sm.GLM(y, design, family).fit(start, tol=1e-13, maxiter=1000)

    def slope(log_alpha):
        size, mean = np.exp(-log_alpha), fitted(log_alpha).mu
        digammas = scipy.special.digamma(y + size) - scipy.special.digamma(size)
        return np.sum(digammas - np.log1p(mean / size) + (mean - y) / (mean + size))

    log_alpha = scipy.optimize.brentq(slope, -13, 3.5, xtol=1e-12)
    return fitted(log_alpha).params, np.exp(log_alpha)


def test_the_negative_binomial_matches_glm_nb(dtype):
    X, y, recorded = tables.biochemists()
    recorded = recorded["glm.nb"]
    result = sl.fit(NB, X, y)
    assert_close(coefficients(result), recorded["coef"], 1e-5, 1e-7)
    assert_close(1 / result.params.alpha, recorded["theta"], 2e-5, 1e-7)
    table = summary(result, X, y)
    assert_close(table.se, recorded["se"], 2e-5, 1e-6, floor=0)
    assert_close(table.own.se["alpha"] * recorded["theta"] ** 2, recorded["se_theta"], 1e-4, 1e-4)
    figures = table.deviance, table.null_deviance, table.aic, table.log_likelihood
    assert_close(figures, [recorded[name] for name in ("dev", "null", "aic", "loglik")], 1e-5, 1e-7)
    assert_close(sl.objective(NB, result.params, X, y), -recorded["loglik"] / len(y), 1e-5, 1e-9)
    assert result.to_frame().iloc[-1].tolist() == ["alpha", result.params.alpha]
    assert "alpha 0.4416" in str(table)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("alpha", "level"), [(0.05, 2.0), (1.0, -1.0), (20.0, 1.0), (1e-3, 7.0), (0.5, 12.0)]
)
def test_dispersions_and_counts_of_any_size(dtype, alpha, level):
    X, y = counts(alpha, level=level)
    result = sl.fit(NB, X, y)
    coef, estimate = negative_binomial_by_scipy(X, y)
    assert_close(coefficients(result), coef, 2e-5, 1e-7)
    assert_close(result.params.alpha, estimate, 2e-4, 1e-6, floor=0)


@pytest.mark.slow
@pytest.mark.parametrize("cov", ["nonrobust", "HC0"])
def test_observed_errors_match_statsmodels(dtype, cov):
    X, y = counts(0.7)
    exposure = np.linspace(0.5, 2, len(y))
    peer = sm.NegativeBinomial(y, sm.add_constant(X), exposure=exposure)
    peer = peer.fit(peer.fit(disp=0).params, method="newton", disp=0, cov_type=cov)
    rows = {"offset": np.log(exposure)}
    kind = cov.replace("nonrobust", "classical")
    table = summary(sl.fit(NB, X, y, **rows), X, y, information="observed", cov=kind, **rows)
    assert_close([*table.se, table.own.se["alpha"]], peer.bse, 1e-4, 1e-6, floor=0)


@pytest.mark.slow
def test_counts_without_extra_spread_end_at_poisson(dtype):
    X = counts(1.0)[0]
    y = np.random.default_rng(1).binomial(6, scipy.special.expit(X[:, 0])).astype(float)
    result, limit = sl.fit(NB, X, y), sl.fit(sl.Linear(Poisson()), X, y)
    assert result.params.alpha == 0
    assert_close(coefficients(result), coefficients(limit), 1e-5, 1e-9)
    table, plain = summary(result, X, y), summary(limit, X, y)
    assert_close(
        [*table.se, table.log_likelihood], [*plain.se, plain.log_likelihood], 2e-5, 1e-8, floor=0
    )
    assert np.isnan(table.own.se["alpha"])
    assert "the edge of its range" in str(table)
    errors = delta(result, X, y, of=lambda fit: [fit.params.alpha, fit.params.coef[0]]).se
    assert np.isnan(errors[0])
    assert_close(errors[1], plain.se[1], 2e-5, 1e-8, floor=0)
    assert compare(limit, result, X, y).p_value > 0.45
    assert sl.fit(NB, *counts(1.0), init=result).params.alpha > 0.5


@pytest.mark.slow
def test_derivatives_match_finite_differences(float64):
    X, y = counts(0.5, n=60)

    def outcome(t):
        weight = 1 + t * np.cos(np.arange(60))
        params = sl.fit(sl.Linear(OPEN, l2=0.1 + t), X, y, sample_weight=weight).params
        return jnp.array([params.alpha, params.coef[0]])

    differences = (outcome(0.1 + 1e-5) - outcome(0.1 - 1e-5)) / 2e-5
    np.testing.assert_allclose(jax.jacrev(outcome)(0.1), differences, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("model", [NB, ZIP, sl.OrdinalRegression()])
def test_float32_derivatives_match_differences_in_float64(model):
    X, y = counts(0.5, n=60)
    y[::3] = 0
    y = y.clip(max=2) if model.orders_classes else y

    def outcome(l2):
        return sl.fit(model.replace(l2=l2), X, y).params.coef

    with jax.enable_x64(True):
        differences = np.asarray(outcome(0.1 + 1e-5) - outcome(0.1 - 1e-5)) / 2e-5
    np.testing.assert_allclose(jax.jacfwd(outcome)(0.1), differences, 1e-3, 1e-5)


@pytest.mark.slow
def test_a_lasso_is_stationary_in_alpha_too(dtype):
    X, y = counts(0.5)
    X = np.column_stack([X, np.cos(np.arange(len(y)))])
    params = sl.fit(sl.Linear(OPEN, l1=0.1), X, y).params
    assert (params.coef == 0).tolist() == [False, False, True]
    slopes = jax.grad(lambda p: sl.objective(NB, p, X, y))(params)
    assert_close([slopes.alpha, slopes.intercept, *slopes.coef[:2]], [0, 0, -0.1, 0.1], 2e-5, 1e-8)


@pytest.mark.slow
def test_a_level_without_events_leaves_the_rest_estimated():
    X, y = counts(0.5)
    is_empty = np.arange(len(y)) < 20
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "empty": is_empty})
    y[is_empty] = 0
    with pytest.warns(sl.SeparationWarning):
        result = sl.fit(with_formula("a + b + empty", NB), frame, y)
    coef, alpha = negative_binomial_by_scipy(X[20:], y[20:])
    np.testing.assert_allclose(
        [*coefficients(result)[:3], result.params.alpha], [*coef, alpha], 2e-3
    )
    assert np.isnan(summary(result, frame, y).se).tolist() == [False, False, False, True]


def two_parts(params, X):
    return jnp.stack([params[0] + X @ params[1:6], params[6] + params[7] * X[:, 4]], axis=1)


@pytest.mark.parametrize("name", ["zip", "zinb"])
def test_zero_inflation_matches_zeroinfl(dtype, name):
    X, y, recorded = tables.biochemists()
    recorded = recorded[name]
    count = Poisson() if name == "zip" else NegativeBinomial(alpha=1 / recorded["theta"])
    result = sl.fit(sl.Differentiable(two_parts, jnp.zeros(8), ZeroInflated(count)), X, y)
    assert_close(result.params, recorded["coef"], 2e-4, 2e-4)
    table = summary(result, X, y)
    assert_close(table.log_likelihood, recorded["loglik"], 1e-6, 1e-8)
    if name == "zip":  # R's other errors allow for theta.
        np.testing.assert_allclose(table.se, recorded["se"], 3e-3)


@pytest.mark.slow
@pytest.mark.parametrize("count", [Poisson(), pytest.param(OPEN, marks=pytest.mark.slow)])
def test_zero_inflation_matches_statsmodels(dtype, count):
    X, y = counts(0.3, n=800, level=1.5)
    y *= np.random.default_rng(2).random(len(y)) > scipy.special.expit(X[:, 1] - 1)
    rows = {"offset": np.linspace(-0.3, 0.3, len(y))}
    result = sl.fit(sl.Linear(ZeroInflated(count)), X, y, **rows)
    table = summary(result, X, y, **rows)
    own = [] if table.own is None else [(table.own.estimate["alpha"], table.own.se["alpha"])]
    found, se = np.array(
        [*zip(table.coef.T[::-1].ravel(), table.se.T[::-1].ravel(), strict=True), *own], float
    ).T

    kind = sm.ZeroInflatedNegativeBinomialP if own else sm.ZeroInflatedPoisson
    peer = kind(y, sm.add_constant(X), sm.add_constant(X), **rows)
    hessian = sm.tools.numdiff.approx_hess3(found, peer.loglike, 1e-3)
    assert_close(np.linalg.solve(hessian, peer.score(found)), 0, 2e-5, 1e-6)
    np.testing.assert_allclose(se, np.sqrt(np.diag(np.linalg.inv(-hessian))), 1e-3)
    assert_close(table.log_likelihood, peer.loglike(found), 1e-6, 1e-10)
    assert_close(sl.predict(result, X, **rows), peer.predict(found), 1e-5, 1e-10)
    assert "[zero]" in str(table)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_an_inflation_that_is_not_there_has_no_errors_and_the_count_has_its_own(dtype, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(300, seed % 2))
    y = rng.binomial(4, 0.4, 300).astype(float)
    with pytest.warns(sl.SeparationWarning, match="fit the count alone"):
        result = sl.fit(ZIP, X, y)
    se = summary(result, X, y).se
    assert np.isnan(se[:, 1]).all()
    assert_close(
        se[:, 0], sm.Poisson(y, np.c_[np.ones(300), X]).fit(disp=False).bse, 1e-3, 1e-3, floor=0
    )


class Student(sl.losses.Loss):
    scale: float | None = sl.losses.estimated("positive")
    shape: float | None = sl.losses.estimated("positive", start=5.0)

    is_likelihood = True

    def __call__(self, score, y):
        return -jax.scipy.stats.t.logpdf(y, self.shape, score, self.scale)


@pytest.mark.slow
def test_the_users_own_parameters_match_scipy(dtype):
    y = 50 + 30 * np.random.default_rng(0).standard_t(4, 500)
    nothing = np.zeros((500, 0))
    result = sl.fit(sl.Linear(Student()), nothing, y)
    found = np.array([result.params.shape, result.params.intercept, result.params.scale], float)

    def minus_log_likelihood(values):
        return -scipy.stats.t.logpdf(y, *values).sum()

    options = {"xatol": 1e-9, "fatol": 1e-13}
    best = scipy.optimize.minimize(
        minus_log_likelihood, [4, 50, 30], method="Nelder-Mead", options=options
    )
    assert_close(found, best.x, 1e-3, 1e-6)
    hessian = sm.tools.numdiff.approx_hess3(best.x, minus_log_likelihood)
    table = summary(result, nothing, y)
    se = table.own.se["shape"], table.se[0], table.own.se["scale"]
    np.testing.assert_allclose(se, np.sqrt(np.diag(np.linalg.inv(hessian))), 3e-3)
    assert list(sl.fit(sl.Linear(Student(shape=4.0)), nothing, y).params.own) == ["scale"]


class Endless(sl.losses.Loss):
    size: float | None = sl.losses.estimated("positive")

    def __call__(self, score, y):
        return (score - y) ** 2 * (1 + 1 / self.size)


def test_a_parameter_with_no_finite_estimate_is_reported(dtype):
    with pytest.warns(sl.SeparationWarning):
        sl.fit(sl.Linear(Endless()), np.zeros((200, 0)), np.linspace(-1, 1, 200))


def test_selection_serves_them():
    X, y = counts(0.5, n=90)
    splits = sl.selection.kfold(90, 3)
    poisson = sl.metrics.deviance.using(loss=Poisson())
    scores = sl.selection.cross_validate(NB, X, y, splits=splits, metric=poisson).scores
    first = sl.fit(NB, X, y, sample_weight=splits.train[0])
    desired = poisson(y, sl.predict(first, X), sample_weight=splits.test[0])
    np.testing.assert_allclose(scores[0], desired, 1e-4)
    with pytest.raises(TypeError, match="different estimates of alpha"):
        sl.selection.cross_validate(NB, X, y, splits=splits, metric=sl.metrics.deviance)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X, y: sl.fit(NB, X, np.column_stack([y, y])), "takes one response"),
        (lambda X, y: sl.fit(ZIP, X, np.column_stack([y, y])), "takes one response"),
        (lambda X, y: sl.scale.fit_stream(NB, lambda: [(X, y)]), "cannot estimate alpha"),
        (lambda X, y: sl.Differentiable(two_parts, jnp.zeros(8), OPEN), "cannot estimate alpha"),
        (lambda X, y: with_formula("a | b", NB), "cannot estimate alpha"),
        (lambda X, y: ZeroInflated(sl.losses.Gamma()), "count must be Poisson"),
        (lambda X, y: sl.objective(NB, sl.LinearParams(X[0], y[0]), X, y), "do not hold it"),
        (lambda X, y: sl.losses.estimated("small"), "range must be one of"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(*counts(0.5, n=20))
