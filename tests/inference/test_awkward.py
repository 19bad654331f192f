"""Inference where weights have a meaning, a row has all the leverage, or a level no events."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import special

import jaxsl as sl
from jaxsl.inference import summary
from tests.support import assert_close


@pytest.mark.slow
def test_a_constant_column_leaves_the_slopes_their_errors(dtype, rng):
    X = rng.normal(size=(100, 3))
    y = X[:, 0] + rng.normal(size=100)
    desired = sm.OLS(y, sm.add_constant(X)).fit().bse[1:]
    for place in (0, 1, 3):
        wider = np.insert(X, place, 1, axis=1)
        table = summary(sl.fit(sl.LinearRegression(), wider, y), wider, y)
        assert_close(np.delete(table.se[1:], place), desired, floor=0)
        assert np.isnan(table.se[1 + place])
    assert "The rank is only 4 of 5" in str(table)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"dispersion": "pearson"}, {"cov": "HC0"}], ids=str)
def test_a_row_of_many_trials_is_one_observation(dtype, rng, options):
    X = rng.normal(size=(60, 2))
    trials = rng.integers(5, 40, 60)
    y = rng.binomial(trials, special.expit(X[:, 0] + rng.normal(size=60))) / trials
    result = sl.fit(sl.Linear(sl.losses.Binomial()), X, y, sample_weight=trials)
    peer = sm.GLM(y, sm.add_constant(X), sm.families.Binomial(), var_weights=trials)
    desired = peer.fit(tol=1e-13, **({"cov_type": "HC0"} if "cov" in options else {"scale": "X2"}))
    assert_close(summary(result, X, y, sample_weight=trials, **options).se, desired.bse, 1e-4, 1e-6)
    repeats = summary(result, X, y, sample_weight=trials, weights="frequency", **options)
    assert repeats.n_obs == trials.sum()


@pytest.mark.slow
def test_sampling_weights_give_design_based_errors_whatever_their_scale(dtype, rng):
    X = rng.normal(size=(80, 2))
    y = (X[:, 0] + rng.logistic(size=80) > 0) * 1
    weight = rng.uniform(1e3, 4e4, 80)
    result = sl.fit(sl.LogisticRegression(), X, y, sample_weight=weight)
    with pytest.raises(ValueError, match=r'"frequency".*"precision".*"sampling"'):
        summary(result, X, y, sample_weight=weight)

    A = sm.add_constant(X)
    chance = sm.GLM(y, A, sm.families.Binomial(), var_weights=weight).fit(tol=1e-13).predict()
    bread = np.linalg.inv(A.T @ (A * (weight * chance * (1 - chance))[:, None]))
    pulls = A * (weight * (y - chance))[:, None] @ bread
    table = summary(result, X, y, sample_weight=weight, weights="sampling")
    assert_close(table.se, np.sqrt(80 / 79 * (pulls**2).sum(axis=0)), 1e-4, 1e-6)
    assert_close([table.n_obs, table.df], [80, 77])
    assert np.isnan(table.aic)


def test_rates_with_whole_exposures_are_not_taken_for_repeats_in_silence(rng):
    X = rng.normal(size=(50, 1))
    years = rng.integers(1, 9, 50)
    y = rng.poisson(years) / years
    result = sl.fit(sl.Linear(sl.losses.Poisson()), X, y, sample_weight=years)
    with pytest.raises(ValueError, match="Say what sample_weight means"):
        summary(result, X, y, sample_weight=years, cov="HC1")


@pytest.mark.slow
@pytest.mark.parametrize("level", ["a", "c"], ids=["reference", "other"])
def test_a_level_without_events_is_named_and_voids_no_other_test(dtype, rng, level):
    X = pd.DataFrame({"x": rng.normal(size=300), "area": rng.choice(list("abc"), 300)})
    y = rng.poisson(np.exp(X["x"] / 2)) * (X["area"] != level).to_numpy()
    with pytest.warns(sl.SeparationWarning, match=rf"area\[{level}\]'\] have no events"):
        result = sl.fit(sl.Linear(sl.losses.Poisson()), X, y)
    table = summary(result, X, y)
    rest = X["area"] != level
    columns = np.c_[np.ones(rest.sum()), X["x"][rest], X["area"][rest] == "b"]
    peer = sm.GLM(y[rest], columns, sm.families.Poisson()).fit(tol=1e-13)
    finite = [1] if level == "a" else [0, 1, 2]
    assert_close(np.asarray(table.se)[finite], peer.bse[finite], 1e-3, 1e-5, floor=0)
    assert np.isnan(np.delete(table.se, finite)).all()
    assert_close(table.deviance, peer.deviance, 1e-4, 1e-6)
    assert "no test: separated" in str(table)


@pytest.mark.slow
@pytest.mark.parametrize("far", [9999, 1e8])
def test_a_far_row_has_its_part_in_the_jackknife_and_its_own_prediction(dtype, rng, far):
    X = rng.normal(size=(200, 2))
    y = X[:, 0] + rng.normal(size=200)
    X[7, 1] = far
    A = sm.add_constant(X)
    scale = np.linalg.norm(A, axis=0)

    def solved(rows):
        return np.linalg.lstsq(A[rows] / scale, y[rows], rcond=0)[0] / scale

    without = np.array([solved(np.arange(200) != row) for row in range(200)])
    desired = np.linalg.norm(without - solved(slice(None)), axis=0)
    result = sl.fit(sl.LinearRegression(), X, y)
    assert_close(summary(result, X, y, cov="HC3").se, desired, 1e-3, 1e-6, floor=0)
    assert_close(
        np.diagonal(sl.inference.covariance(result, X, y, cov="HC3")), desired**2, 2e-3, 1e-6
    )
    left_out = sl.selection.leave_one_out(result.model, X, y, metric=sl.metrics.mean_squared_error)
    assert_close(left_out.decision_function, (A * without).sum(axis=1), 1e-3, 1e-6)


@pytest.mark.slow
def test_hc2_beside_a_far_row_and_neither_beside_a_row_of_its_own(dtype, rng):
    X = rng.normal(size=(200, 2))
    y = X[:, 0] + rng.normal(size=200)
    X[7, 1] = 9999
    desired = sm.OLS(y, sm.add_constant(X)).fit(cov_type="HC2").bse
    table = summary(sl.fit(sl.LinearRegression(), X, y), X, y, cov="HC2")
    assert_close(table.se, desired, 1e-3, 1e-6, floor=0)
    X[:, 1] = np.arange(200) == 7
    assert np.isnan(summary(sl.fit(sl.LinearRegression(), X, y), X, y, cov="HC2").se).all()


@pytest.mark.slow
@pytest.mark.parametrize("traced", [False, True], ids=["eager", "jit"])
def test_leave_one_out_of_a_wide_ridge_equals_refitting(rng, traced):
    Z = rng.normal(size=(40, 100))
    X = 100 * Z
    y = Z[:, :5].sum(axis=1) + 0.3 * rng.normal(size=40)
    desired = []
    for row in range(40):
        keep = np.arange(40) != row
        centred = X[keep] - X[keep].mean(axis=0)
        level = y[keep].mean()
        dual = np.linalg.solve(centred @ centred.T + 0.025 * 39 * np.eye(39), y[keep] - level)
        desired.append(level + (X[row] - X[keep].mean(axis=0)) @ centred.T @ dual)

    def left_out(X):
        model = sl.LinearRegression(l2=0.025)
        return sl.selection.leave_one_out(model, X, y, metric=sl.metrics.mean_squared_error)

    assert_close((jax.jit(left_out) if traced else left_out)(X).decision_function, desired, 2e-3)


def test_the_deviance_of_ten_million_trials_a_row(rng):
    X = rng.normal(size=(300, 3))
    trials = np.full(300, 10**7)
    hits = rng.binomial(trials, special.expit(X[:, 0] / 2))
    result = sl.fit(sl.Linear(sl.losses.Binomial()), X, hits / trials, sample_weight=trials)
    table = summary(result, X, hits / trials, sample_weight=trials)
    peer = sm.GLM(np.c_[hits, trials - hits], sm.add_constant(X), sm.families.Binomial()).fit()
    np.testing.assert_allclose([table.deviance, table.aic], [peer.deviance, peer.aic], atol=0.1)


@pytest.mark.slow
def test_tables_say_what_changes_their_meaning(rng):
    X = pd.DataFrame(rng.normal(size=(80, 2)), columns=["age", "dose"])
    y = np.where(X["dose"] + rng.logistic(size=80) > 0, "well", "ill")
    model = sl.Pipeline([sl.features.Standardize()], sl.LogisticRegression(l2=0.1))
    result = sl.fit(model, X, y)
    table = summary(result, X, y)
    for text in map(str, (result, table)):
        assert "LogisticRegression(l2=0.1)" in text
        assert "favours 'well' over 'ill'" in text
        assert "standardised" in text
    assert "penalised" in str(table)
    interval = sl.selection.bootstrap_interval(model.model, X, y, key=jax.random.key(0))
    assert len(str(interval).splitlines()) < 10
    frame = interval.to_frame().set_index("term")
    assert frame.loc["dose", "upper"] == interval.upper.coef[1]


@pytest.mark.slow
def test_a_summary_is_traced_with_its_labels(rng):
    X, y = rng.normal(size=(50, 2)), rng.integers(2, size=50)
    result = sl.fit(sl.LogisticRegression(), X, y)
    errors = jax.jit(lambda result: sl.inference.summary(result, X, y).se)(result)
    assert_close(errors, sl.inference.summary(result, X, y).se)
