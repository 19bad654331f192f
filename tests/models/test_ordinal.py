import jax
import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from statsmodels.miscmodels.ordinal_model import OrderedModel

import jaxsl as sl
from jaxsl.inference import summary
from tests import tables
from tests.support import assert_close, coefficients

MODEL = sl.OrdinalRegression()
RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 2))
Y = np.digitize(X @ [1.5, -0.5] + RNG.logistic(size=300), [-2, -0.5, 0, 2])


def test_wvs_matches_polr(dtype):
    X, y, recorded = tables.wvs()
    result = sl.fit(MODEL, X, y)
    assert result.classes.tolist() == ["Too Little", "About Right", "Too Much"]
    table = summary(result, X, y)
    assert table.names[-2:] == ("Too Little|About Right", "About Right|Too Much")
    np.testing.assert_allclose(table.coef, recorded["coef"], atol=2e-5)
    np.testing.assert_allclose(table.se, recorded["se"], 2e-3)
    assert_close(
        [table.log_likelihood, table.aic], [recorded["loglik"], recorded["aic"]], 1e-6, 1e-9
    )
    np.testing.assert_allclose(sl.predict_proba(result, X[:5]), recorded["proba_first5"], atol=1e-5)
    assert "rank is only" not in str(table)


@pytest.mark.slow
@pytest.mark.parametrize("link", ["logit", "probit"])
def test_it_is_at_the_maximum_of_statsmodels(dtype, link):
    offset = np.linspace(-1, 1, len(Y))
    result = sl.fit(sl.OrdinalRegression(link), X, Y, offset=offset)
    peer = OrderedModel(Y, X, offset=offset, distr=link)

    def unconstrained(values):
        return np.r_[values[:3], np.log(np.diff(values[2:]))]

    def log_likelihood(values):
        return peer.loglike(unconstrained(values))

    found = np.r_[result.params.coef, result.params.cutpoints].astype(float)
    hessian = sm.tools.numdiff.approx_hess3(found, log_likelihood)
    gradient = sm.tools.numdiff.approx_fprime(found, log_likelihood, centered=True)
    assert_close(np.linalg.solve(hessian, gradient), 0, 1e-5, 1e-7)
    se = summary(result, X, Y, offset=offset).se
    np.testing.assert_allclose(se, np.sqrt(np.diag(np.linalg.inv(-hessian))), 1e-4)
    chances = sl.predict_proba(result, X, offset=offset)
    assert_close(chances, peer.predict(unconstrained(found)), 1e-5, 1e-10)


@pytest.mark.slow
def test_two_classes_are_a_logistic_regression(dtype):
    y = Y > 2
    ordinal, plain = (sl.fit(model, X, y) for model in (MODEL, sl.LogisticRegression()))
    assert_close([-ordinal.params.cutpoints[0], *ordinal.params.coef], coefficients(plain), 1e-5)
    assert_close(np.roll(summary(ordinal, X, y).se, 1), summary(plain, X, y).se, 1e-5, floor=0)


@pytest.mark.slow
def test_the_order_comes_from_classes_or_a_categorical():
    names = np.array(["none", "mild", "fair", "bad", "awful"])
    desired = sl.fit(MODEL, X, Y)
    enum = pl.Series(names[Y], dtype=pl.Enum(["unused", *names]))
    for y, classes in [(names[Y], names), (enum, None), (4 - Y, [4, 3, 2, 1, 0])]:
        result = sl.fit(MODEL, X, y, classes=classes)
        np.testing.assert_array_equal(result.params.cutpoints, desired.params.cutpoints)
        np.testing.assert_array_equal(sl.predict(result, X), result.classes[sl.predict(desired, X)])
    with pytest.raises(ValueError, match="text with no order"):
        sl.fit(MODEL, X, names[Y])


def test_off_centre_columns_and_far_rows_keep_their_probabilities():
    plain, moved = sl.fit(MODEL, X, Y), sl.fit(MODEL, X + 1e6, Y)
    np.testing.assert_allclose(sl.predict_proba(moved, X + 1e6), sl.predict_proba(plain, X), 1e-4)
    far = np.array([[40.0, 0]])
    coef, cutpoints = (np.asarray(a, float) for a in (plain.params.coef, plain.params.cutpoints))
    tails = np.diff(np.r_[0, np.exp(cutpoints - far @ coef)])
    np.testing.assert_allclose(sl.predict_proba(plain, far)[0, :4], tails, 1e-4)


@pytest.mark.slow
def test_derivatives_match_finite_differences(float64):
    def outcome(l2):
        return sl.fit(sl.OrdinalRegression(l2=l2), X, Y).params.cutpoints

    differences = (outcome(0.1 + 1e-5) - outcome(0.1 - 1e-5)) / 2e-5
    np.testing.assert_allclose(jax.jacrev(outcome)(0.1), differences, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["sorted", "empty middle", "empty end", "indicator"])
def test_no_minimum_is_reported(case):
    columns, y, classes = X, Y, None
    if case == "sorted":
        y = np.digitize(X[:, 0], [-1, 0, 0.5, 1])
    elif case == "indicator":
        columns = np.column_stack([X[:, 0], (Y == 4) & (np.arange(300) < 50)])
    else:
        y, classes = np.where((2 if case == "empty middle" else 4) == Y, 3, Y), np.arange(5)
    with pytest.warns(sl.SeparationWarning):
        result = sl.fit(MODEL, columns, y, classes=classes)
    is_blank = np.isnan(summary(result, columns, y).se)
    assert is_blank.tolist() == [case != "indicator" or term == 1 for term in range(6)]


@pytest.mark.slow
def test_scikit_learn_sees_a_score_for_each_class():
    from jaxsl.sklearn import Classifier

    estimator = Classifier(MODEL).fit(X, Y)
    np.testing.assert_array_equal(estimator.decision_function(X).argmax(1), estimator.predict(X))
