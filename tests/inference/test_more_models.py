"""The footer, two-way clusters, and errors for quantiles, smoothers and the user's functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy
import statsmodels.api as sm

import jaxsl as sl
from jaxsl.inference import confidence_interval, covariance, prediction_interval, summary
from tests import tables
from tests.support import assert_close, coefficients, read_csv

OLS = sl.LinearRegression()
RNG = np.random.default_rng(0)
X = RNG.normal(size=(240, 2))
FIRM, YEAR = RNG.integers(0, 20, 240), RNG.integers(0, 12, 240)
Y = X @ [1, 0.2] + np.sin(FIRM) + np.cos(YEAR) * X[:, 0] + RNG.normal(size=240)
WEIGHT = RNG.integers(0, 4, 240)


def test_the_footer_matches_r(dtype):
    X, y, recorded = tables.prestige()
    table = summary(sl.fit(OLS, X, y), X, y)
    figures = (
        table.adjusted_r_squared,
        table.bic,
        table.f_statistic,
        table.df_model,
        table.df_residual,
    )
    assert_close(figures, [recorded["adj_r2"], recorded["bic"], *recorded["F"]], 1e-5, 1e-11)
    assert_close(table.f_p_value, scipy.stats.f.sf(*recorded["F"]), 1e-3, floor=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Poisson", "Binomial", "Gamma"])
@pytest.mark.parametrize("has_offset", [False, True])
def test_the_null_deviance_keeps_the_offset(dtype, name, has_offset):
    y = {"Poisson": np.floor(np.abs(Y)), "Binomial": 1.0 * (Y > 1), "Gamma": np.abs(Y)}[name]
    rows = {"offset": 8 + X[:, 1] if has_offset else None}
    result = sl.fit(sl.Linear(getattr(sl.losses, name)()), X, y, sample_weight=WEIGHT, **rows)
    family = getattr(sm.families, name)(*[sm.families.links.Log()] * (name == "Gamma"))
    peer = sm.GLM(y, np.ones(240), family, freq_weights=WEIGHT, **rows).fit(tol=1e-12)
    table = summary(result, X, y, sample_weight=WEIGHT, weights="frequency", **rows)
    assert_close(table.null_deviance, peer.deviance, 1e-5, 1e-9)


@pytest.mark.slow
def test_two_way_clusters_match_statsmodels(dtype):
    both = np.column_stack([FIRM, YEAR])
    peer = sm.OLS(Y, sm.add_constant(X)).fit(cov_type="cluster", cov_kwds={"groups": both})
    result = sl.fit(OLS, X, Y)
    frame = pd.DataFrame({"firm": FIRM.astype(str), "year": YEAR})
    for groups in (both, (FIRM, YEAR), frame):
        table = summary(result, X, Y, cov="cluster", groups=groups)
        assert_close(table.se, peer.bse, 1e-5, 1e-11, floor=0)
    assert (table.n_clusters.tolist(), table.df) == ([20, 12], 11)
    traced = jax.jit(lambda groups: summary(result, X, Y, cov="cluster", groups=groups).se)(both)
    assert_close(traced, peer.bse, 1e-5, 1e-11, floor=0)
    with pytest.raises(ValueError, match="one column or two, not 3"):
        summary(result, X, Y, cov="cluster", groups=frame.assign(third=0))


@pytest.mark.slow
def test_a_negative_two_way_variance_is_nan():
    rows, columns = np.divmod(np.arange(16), 4)
    y = (-1.0) ** (rows + columns)
    nothing = np.zeros((16, 0))
    table = summary(sl.fit(OLS, nothing, y), nothing, y, cov="cluster", groups=(rows, columns))
    assert np.isnan(table.se).all()


def test_quantile_errors_match_quantreg(dtype):
    X, y, recorded = tables.prestige()
    X = X[["education", "income"]]
    table = summary(sl.fit(sl.Linear(sl.losses.Quantile(0.75)), X, y), X, y, cov="nid")
    assert_close(table.se, recorded["quantile"]["se"], 2e-4, 1e-6, floor=0)
    assert table.method.startswith("nid errors")


@pytest.mark.slow
def test_the_median_has_one_set_of_errors_and_weights_are_repeats(dtype):
    rows = np.repeat(np.arange(240), WEIGHT)
    result = sl.fit(
        sl.Linear(sl.losses.Absolute()), X, Y, sample_weight=WEIGHT, weights="frequency"
    )
    repeated = sl.fit(sl.Linear(sl.losses.Quantile(0.5)), X[rows], Y[rows])
    desired = summary(repeated, X[rows], Y[rows]).se
    assert_close(summary(result, X, Y, sample_weight=WEIGHT).se, desired, 1e-3, 1e-6, floor=0)


def saturating(params, X):
    return params["top"] * X[:, 0] / (params["half"] + X[:, 0])


@pytest.mark.slow
def test_a_nonlinear_curve_matches_curve_fit(dtype):
    dose = np.linspace(0.1, 10, 240)[:, None]
    y = saturating({"top": 20, "half": 2}, dose) + Y / 2
    model = sl.Differentiable(saturating, {"top": 10.0, "half": 1.0}, sl.losses.Squared())
    result = sl.fit(model, dose, y)
    table = summary(result, dose, y)
    assert table.names == ("half", "top")

    def curve(x, half, top):
        return saturating({"top": top, "half": half}, x)

    params, matrix = scipy.optimize.curve_fit(curve, dose, y, xtol=1e-14, ftol=1e-14)
    assert_close(table.coef, params, 1e-4, 1e-7)
    assert_close(covariance(result, dose, y), matrix, 2e-4, 1e-6, floor=0)
    slopes = np.array([-params[1] * 2 / (params[0] + 2) ** 2, 2 / (params[0] + 2)])
    band = confidence_interval(result, dose, y, [[2.0]])
    reach = scipy.stats.t.ppf(0.975, 238) * np.sqrt(slopes @ matrix @ slopes)
    assert_close(band.upper - band.mean, reach, 1e-4, 1e-6, floor=0)

    hessian = sm.tools.numdiff.approx_hess3(
        params, lambda p: np.sum((curve(dose, *p) - y) ** 2) / 2
    )
    observed = covariance(result, dose, y, information="observed")
    assert_close(observed, table.dispersion * np.linalg.inv(hessian), 2e-4, 1e-5, floor=0)


def against_first(params, X):
    return jnp.pad(params[:1] + X @ params[1:], ((0, 0), (1, 0)))


@pytest.mark.slow
def test_a_function_with_several_scores_matches_statsmodels(dtype):
    labels = np.digitize(Y, [-1, 1])
    model = sl.Differentiable(against_first, jnp.zeros((3, 2)), sl.losses.Softmax())
    table = summary(sl.fit(model, X, labels), X, labels, cov="HC0")
    peer = sm.MNLogit(labels, sm.add_constant(X)).fit(disp=0, cov_type="HC0")
    assert_close(table.se, peer.bse.ravel(), 1e-4, 1e-7, floor=0)


def smoother_by_hand(x, queries, span, degree):
    rows = []
    for query in queries:
        distance = np.abs(x - query)
        kernel = (1 - (distance / np.sort(distance)[int(span * len(x)) - 1]).clip(0, 1) ** 3) ** 3
        design = np.vander(x - query, degree + 1, increasing=True)
        rows.append(np.linalg.solve(design.T * kernel @ design, design.T * kernel)[0])
    return np.array(rows)


def test_local_regression_has_clevelands_intervals(dtype):
    cars = read_csv("cars/cars.csv")
    x, y = cars["speed"].to_numpy(float), cars["dist"].to_numpy(float)
    queries = np.array([10, 15.5, 22])
    leftover = np.eye(50) - smoother_by_hand(x, x, 0.75, 2)
    first, second = np.sum(leftover**2), np.sum((leftover @ leftover.T) ** 2)
    variance = np.sum((leftover @ y) ** 2) / first
    spread = variance * np.sum(smoother_by_hand(x, queries, 0.75, 2) ** 2, axis=1)
    critical = scipy.stats.t.ppf(0.975, first**2 / second)

    result = sl.fit(sl.LocalRegression(span=0.75, degree=2), x[:, None], y)
    for verb, total in ((confidence_interval, spread), (prediction_interval, spread + variance)):
        band = verb(result, x[:, None], y, queries[:, None])
        assert_close(band.upper - band.mean, critical * np.sqrt(total), 1e-4, 1e-9)
    with pytest.raises(ValueError, match="not the rows that gave"):
        confidence_interval(result, x[:, None], y[::-1], queries[:, None])


@pytest.mark.slow
def test_a_local_regressions_weights_are_repeats():
    rows = np.repeat(np.arange(240), WEIGHT)
    model = sl.LocalRegression(bandwidth=0.7)
    weighted = sl.fit(model, X, Y, sample_weight=WEIGHT, weights="frequency")
    for cov in ("classical", "HC0"):
        found = confidence_interval(weighted, X, Y, X[:3], sample_weight=WEIGHT, cov=cov)
        desired = confidence_interval(
            sl.fit(model, X[rows], Y[rows]), X[rows], Y[rows], X[:3], cov=cov
        )
        np.testing.assert_allclose(found.upper - found.lower, desired.upper - desired.lower, 1e-4)


@pytest.mark.slow
def test_a_standardised_fit_in_the_original_units(dtype):
    wide = X * [1e-3, 50] + [2, 1e4]
    labels = Y > 0
    result = sl.fit(
        sl.Pipeline([sl.features.Standardize()], sl.LogisticRegression(l2=0.1)), wide, labels
    )
    plain = sl.unstandardize(result)
    desired = sl.fit(sl.LogisticRegression(l2=0.1 * wide.var(axis=0)), wide, labels)
    assert_close(coefficients(plain), coefficients(desired), 1e-4, 1e-7, floor=0)
    assert_close(sl.predict_proba(plain, wide), sl.predict_proba(result, wide), 1e-5, 1e-10)
    errors = (summary(fit, wide, labels).se for fit in (plain, desired))
    assert_close(*errors, 1e-4, 1e-7, floor=0)
    with pytest.raises(TypeError, match="last step is Standardize"):
        sl.unstandardize(plain)


def test_the_printed_p_value_of_f_is_not_lost_to_float32():
    x = np.linspace(-1, 1, 100)
    y = x + 0.1 * np.cos(37 * x)
    printed = str(sl.inference.summary(sl.fit(sl.LinearRegression(), x[:, None], y), x[:, None], y))
    expected = scipy.stats.linregress(x, y).pvalue
    assert expected < 1e-60
    assert_close(float(printed.split("f_p_value ")[1].split()[0]), expected, 1e-2, floor=0)
