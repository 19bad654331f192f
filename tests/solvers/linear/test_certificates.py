"""Data on which a small gradient, a short step or a small gap can pass for the minimum."""

import jax
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from scipy import optimize
from sklearn.linear_model import LassoLars, QuantileRegressor

import jaxsl as sl
from tests.support import assert_close, coefficients


def with_a_code(rng, code):
    """Forty rows have `code` in two columns. They count as zero in y."""
    X = rng.normal(size=(2000, 4)).astype(np.float32)
    X[:40, 1:3] = 0
    scores = X @ [0.5, 0.3, -0.3, 0]
    X[:40, 1:3] = code
    return X, scores


def without_the_code(X):
    """The same model in float64, on columns where the code is gone from one and small in one."""
    X = X.astype(float)
    return np.c_[np.ones(len(X)), X[:, 0], X[:, 1] / X[0, 1], X[:, 2] - X[:, 1], X[:, 3]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "family", "solver"),
    [
        (sl.losses.Squared(), sm.families.Gaussian(), None),
        (sl.losses.Poisson(), sm.families.Poisson(), None),
        (sl.losses.Poisson(), sm.families.Poisson(), sl.solvers.LBFGS()),
    ],
    ids=["squared", "poisson", "lbfgs"],
)
def test_a_code_in_two_columns_hides_nothing_and_its_rows_are_predicted(rng, loss, family, solver):
    X, scores = with_a_code(rng, 99999999)
    y = rng.poisson(np.exp(scores))
    result = sl.check(sl.fit(sl.Linear(loss, solver=solver), X, y))
    peer = sm.GLM(y, without_the_code(X), family).fit(tol=1e-12)
    assert result.info.rank == 5
    assert_close(np.delete(coefficients(result), 2), np.delete(peer.params, 2), 1e-4)
    assert_close(sl.predict(result, X), peer.predict(), 1e-4)


@pytest.mark.slow
def test_a_quantile_sees_past_a_code_in_two_columns(rng):
    X, scores = with_a_code(rng, 99999999)
    y = scores + rng.normal(size=2000)
    result = sl.check(sl.fit(sl.Linear(sl.losses.Absolute()), X, y))
    peer = QuantileRegressor(alpha=0, fit_intercept=False).fit(without_the_code(X), y)
    least = np.abs(peer.predict(without_the_code(X)) - y).mean()
    assert_close(np.abs(sl.predict(result, X) - y).mean(), least, 1e-5)


@pytest.mark.slow
def test_classes_that_share_a_code_keep_their_odds(rng):
    X = rng.normal(size=(2000, 4)).astype(np.float32)
    y = np.argmax(X[:, :3] * [1, 1, -1] + rng.gumbel(size=(2000, 3)), axis=1)
    X[:40, 2], y[:40] = 9999999, np.arange(40) % 4 > 0
    X[:40, [0, 1, 3]] = 0
    result = sl.check(sl.fit(sl.SoftmaxRegression(), X, y))
    assert_close(sl.predict_proba(result, X)[0], [0.25, 0.75, 0])


@pytest.mark.slow
def test_a_fit_that_ends_short_names_the_rows_that_hide_a_difference(rng):
    X, scores = with_a_code(rng, 9999999)
    model = sl.LinearRegression(l1=1e-3, solver=sl.solvers.Auto(max_iter=1))
    with pytest.warns(sl.ConvergenceWarning, match=r"Rows \[0, 1, .*32 more\].*columns \[1, 2\]"):
        sl.fit(model, X, scores + rng.normal(size=2000))


@pytest.mark.slow
@pytest.mark.parametrize("far", [1e4, 1e6])
def test_lbfgs_beside_high_leverage_rows_reaches_the_minimum(rng, far):
    X = rng.normal(size=(500, 3))
    y = X @ [1, -1, 0.5] + rng.logistic(size=500) > 0
    X[:3, 0] = far
    y[:3] = True
    result = sl.check(sl.fit(sl.LogisticRegression(solver=sl.solvers.LBFGS()), X, y))
    assert_close(coefficients(result), sm.Logit(y[3:], sm.add_constant(X[3:])).fit(disp=0).params)


@pytest.mark.slow
def test_a_weak_lasso_on_wide_data():
    rng = np.random.default_rng(3)
    X = rng.normal(size=(50, 120))
    y = 1e5 * (X[:, :6] @ [3, -2, 1, 4, -1, 2] + rng.normal(size=50))
    peer = LassoLars(alpha=0.01, eps=1e-16, max_iter=5000).fit(X, y)
    result = sl.fit(sl.LinearRegression(l1=0.01), X, y)
    assert_close(np.abs(result.params.coef).sum(), np.abs(peer.coef_).sum(), 1e-3)


def test_a_tiny_response_under_a_high_tweedie_power():
    rng = np.random.default_rng(3)
    X = rng.normal(size=(300, 3))
    y = rng.gamma(0.3, np.exp(9 + X @ [0.5, 0.2, 0]) / 0.3)
    found = coefficients(sl.fit(sl.Linear(sl.losses.Tweedie(power=3.0)), X, y)).astype(float)
    A = np.c_[np.ones(300), X]
    root = optimize.root(lambda b: 1e4 * A.T @ ((np.exp(A @ b) - y) * np.exp(-2 * A @ b)), found)
    assert root.success
    np.testing.assert_allclose(found, root.x, atol=1e-3)


@pytest.mark.slow
def test_the_users_own_softmax_on_soft_labels(rng):
    X = np.maximum(rng.normal(size=(1000, 16)) @ rng.normal(size=(16, 64)) / 4, 0)
    shares = np.asarray(jax.nn.softmax(X @ rng.normal(size=(64, 10)) / 2), float)
    result = sl.fit(sl.Linear(optax.softmax_cross_entropy, l2=1e-3), X, shares)
    misses = np.asarray(jax.nn.softmax(sl.decision_function(result, X))) - shares
    assert_close(X.T @ misses / 1000, -1e-3 * result.params.coef, 1e-5)
    assert_close(result.params.intercept.sum(), 0, 1e-3)


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "jit"])
@pytest.mark.parametrize("scaled", [False, True], ids=["plain", "standardised"])
def test_rounding_in_a_constant_column_is_no_feature(dtype, rng, traced, scaled):
    total = rng.dirichlet([1, 1, 1, 1], 200).astype(dtype if traced else float).sum(axis=1)
    x = rng.normal(size=200)
    y = 2 * x + rng.normal(size=200)
    model = sl.LinearRegression()
    model = sl.Pipeline([sl.features.Standardize()], model) if scaled else model
    result = (jax.jit(sl.fit) if traced else sl.fit)(model, np.c_[x, total], y)
    assert np.ptp(total) > 0
    assert_close(sl.predict(result, [[1, 0.999]]), [np.polyval(np.polyfit(x, y, 1), 1)])


def test_whole_numbers_a_rounding_apart_are_still_a_feature():
    X = np.float32([[1e7], [1e7], [1e7 + 1], [1e7 + 1]])
    assert_close(sl.fit(sl.LinearRegression(), X, [0, 0, 3, 3]).params.coef, [3])


@pytest.mark.slow
@pytest.mark.parametrize("flaw", ["a rare reference level", "a heavy tail"])
def test_a_sampled_fit_predicts_its_rows_of_high_leverage(flaw):
    model = sl.Linear(sl.losses.Poisson())
    fit = jax.jit(lambda X, y: sl.fit(model, X, y))
    for seed in range(12):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(40_000, 12)).astype(np.float32)
        if flaw == "a heavy tail":
            X[:, 0] = rng.standard_cauchy(len(X))
        else:
            X[:, :3] = rng.integers(3, size=(len(X), 1)) == np.arange(3)
            X[:10, :3] = 0
        y = rng.poisson(5 * np.exp(X.clip(-4, 4) @ rng.normal(size=12) / 4))
        X, y = X[np.argsort(y)], np.sort(y)
        peer = sm.GLM(y, sm.add_constant(np.float64(X)), sm.families.Poisson()).fit(tol=1e-12)
        assert_close(
            sl.decision_function(sl.check(fit(X, y)), X), peer.predict(which="linear"), 1e-3
        )


@pytest.mark.slow
def test_a_stream_keeps_the_odds_of_classes_that_share_a_code(rng):
    X = rng.normal(size=(80_000, 4)).astype(np.float32)
    y = np.argmax(X[:, :3] * [1, 1, -1] + rng.gumbel(size=(len(X), 3)), axis=1)
    X[:4], y[:4] = [0, 0, 99999999, 0], [0, 1, 1, 1]
    batches = list(zip(np.split(X, 8), np.split(y, 8), strict=True))
    result = sl.check(sl.scale.fit_stream(sl.SoftmaxRegression(), batches.__iter__, progress=False))
    assert_close(sl.predict_proba(result, X[:1])[0], [0.25, 0.75, 0], 1e-3)
