"""Absorbed factors, against dummies in statsmodels and against pyfixest."""

import warnings

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import jaxsl as sl
from jaxsl.features import Formula
from tests.support import assert_close

N = 600
OLS = sl.LinearRegression()
POISSON = sl.Linear(sl.losses.Poisson())
rng = np.random.default_rng(0)
# The last firms have one row each.
FIRM = np.append(rng.integers(60, size=N - 4), 60 + np.arange(4))
YEAR = rng.integers(5, size=N)
PANEL = pd.DataFrame({"firm": FIRM, "year": YEAR, "state": FIRM // 4, "size": np.sin(FIRM)})
PANEL = PANEL.assign(x=rng.normal(size=N) + 3 * PANEL["size"], z=1e4 * rng.normal(size=N) + YEAR)
SCORE = (PANEL["x"] / 3 - np.cos(FIRM) + YEAR / 4 - 1.5).to_numpy()
RESPONSES = {
    "feols": (OLS, 100 * np.cos(FIRM) + SCORE + rng.normal(size=N)),
    "fepois": (POISSON, rng.poisson(np.exp(SCORE))),
    "feglm": (sl.LogisticRegression(), 1 * (SCORE + rng.logistic(size=N) > -1)),
}


def fitted(model, y, formula="x + z | firm + year", **options):
    return sl.fit(sl.Pipeline([Formula(formula)], model), PANEL, y, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "cov"),
    [
        ("feols", "iid"),
        ("feols", "firm"),
        ("feols", "state"),
        ("fepois", "iid"),
        ("fepois", "firm"),
    ],
)
def test_slopes_errors_and_counts_are_pyfixests(dtype, estimator, cov):
    model, y = RESPONSES[estimator]
    with warnings.catch_warnings(action="ignore"):
        import pyfixest

        tight = {"iwls_tol": 1e-13} if estimator == "fepois" else {}
        vcov = cov if cov == "iid" else {"CRV1": cov}
        theirs = getattr(pyfixest, estimator)(
            "y ~ x + z | firm + year", PANEL.assign(y=y), vcov=vcov, **tight
        )
    options = {} if cov == "iid" else {"cov": "cluster", "groups": PANEL[cov]}
    table = sl.inference.summary(fitted(model, y), PANEL, y, **options)
    assert table.names == ("x", "z")
    assert table.n_obs == theirs._N == N - table.set_aside[1]
    assert_close(table.coef / table.se, theirs.tstat(), 2e-4, 1e-5)
    assert_close(table.se, theirs.se(), 1e-4, 1e-5, floor=0)
    assert_close(table.p_value, theirs.pvalue(), 1e-3, 1e-5)
    assert "Set aside" in str(table)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "family"),
    [("feols", "Gaussian"), ("fepois", "Poisson"), ("feglm", "Binomial")],
)
def test_predictions_are_those_of_dummies_and_empty_groups_are_counted(dtype, estimator, family):
    model, y = RESPONSES[estimator]
    weight = 1 + np.arange(N) % 3
    offset = np.arange(N) % 2 / 4
    result = fitted(model, y, sample_weight=weight, offset=offset)
    means = pd.Series(y).groupby(FIRM).mean()
    is_endless = means.isin({"Gaussian": [], "Poisson": [0], "Binomial": [0, 1]}[family])
    assert result.params.n_set_aside == is_endless.sum()
    kept = ~is_endless[FIRM].to_numpy()
    dummies = pd.get_dummies(PANEL[kept][["x", "z", "firm", "year"]], columns=["firm", "year"])
    dummies = dummies.drop(columns="year_0").astype(float)
    options = {"offset": offset[kept], "freq_weights": weight[kept]}
    theirs = sm.GLM(y[kept], dummies, getattr(sm.families, family)(), **options).fit(tol=1e-13)
    desired = y.astype(float)
    desired[kept] = theirs.mu
    if result.classes is None:
        predicted = sl.predict(result, PANEL, offset=offset)
    else:
        predicted = sl.predict_proba(result, PANEL, offset=offset)[:, 1]
    assert_close(predicted, desired, 1e-4, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["feols", "fepois"])
def test_a_column_that_the_factors_explain_has_no_test_and_changes_nothing(estimator):
    model, y = RESPONSES[estimator]
    result = fitted(model, y, "x + I(size + year) | firm + year + state")
    assert_close(result.params.coef, [fitted(model, y, "x | firm + year").params.coef[0], 0])
    assert np.isnan(sl.inference.summary(result, PANEL, y).se).tolist() == [False, True]


@pytest.mark.slow
def test_penalties_spare_the_effects_and_have_a_derivative(float64):
    y = RESPONSES["fepois"][1] + 1

    def slopes(l2):
        return fitted(POISSON.replace(l2=l2, l1=0.01), y, "x + size | year").params.coef

    free = np.r_[1, 1, np.zeros(4)]
    dummies = fitted(POISSON.replace(l2=0.1 * free, l1=0.01 * free), y, "x + size + C(year)")
    assert_close(slopes(0.1), dummies.params.coef[:2], double=1e-7)
    desired = (slopes(0.1 + 1e-5) - slopes(0.1 - 1e-5)) / 2e-5
    assert_close(jax.jacrev(slopes)(0.1), desired, double=1e-5)


def test_factors_that_meet_only_in_a_long_chain():
    first = np.repeat(np.arange(300), 4)
    second = first + np.tile([0, 0, 1, 1], 300)
    frame = pd.DataFrame({"a": first, "b": second, "x": np.sin(np.arange(1200.0) ** 2) + first / 9})
    y = 2 * frame["x"] + np.sqrt(first) - second / 7
    result = sl.fit(sl.Pipeline([Formula("x | a + b")], OLS), frame, y)
    assert_close(result.params.coef, [2])
    assert_close(sl.predict(result, frame), y, 2e-4)


def test_what_cannot_be_absorbed_is_refused():
    for model in (sl.SoftmaxRegression(), sl.LDA(), sl.Linear(sl.losses.Huber())):
        with pytest.raises(TypeError, match="put them before the bar"):
            sl.Pipeline([Formula("x | firm")], model)
    y = RESPONSES["feols"][1]
    with pytest.raises(ValueError, match="no leverages"):
        sl.inference.summary(fitted(OLS, y), PANEL, y, cov="HC3")
    with pytest.raises(TypeError, match="no errors of their own"):
        sl.inference.confidence_interval(fitted(OLS, y), PANEL, y, PANEL)


@pytest.mark.slow
def test_two_way_clusters_are_pyfixests(dtype):
    """With one absorbed factor: with two, pyfixest's count can depend on Python's hash seed."""
    y = RESPONSES["feols"][1]
    panel = PANEL.assign(week=np.arange(N) % 23)
    with warnings.catch_warnings(action="ignore"):
        import pyfixest

        theirs = pyfixest.feols("y ~ x + z | firm", panel.assign(y=y), vcov={"CRV1": "firm+week"})
    result = sl.fit(sl.Pipeline([Formula("x + z | firm")], OLS), panel, y)
    table = sl.inference.summary(result, panel, y, cov="cluster", groups=panel[["firm", "week"]])
    assert_close(table.se, theirs.se(), 1e-4, 1e-5, floor=0)
