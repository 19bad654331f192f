"""Data on which a small gradient, a short step or a small gap can pass for the minimum."""

import jax
import numpy as np
import optax
import pytest
from scipy import optimize
from sklearn.linear_model import LassoLars

import jaxsl as sl
from tests.support import assert_close, coefficients


def with_a_code(rng, code):
    """Forty rows have `code` in two columns. They count as zero in y."""
    X = rng.normal(size=(2000, 4)).astype(np.float32)
    X[:40, 1:3] = 0
    scores = X @ [0.5, 0.3, -0.3, 0]
    X[:40, 1:3] = code
    return X, scores


def test_least_squares_names_the_rows_that_hide_a_difference(rng):
    X, scores = with_a_code(rng, 9999999)
    with pytest.warns(sl.ConvergenceWarning, match=r"Rows \[0, 1, .*32 more\].*columns \[1, 2\]"):
        result = sl.fit(sl.LinearRegression(), X, scores + rng.normal(size=2000))
    assert result.info.status == sl.Status.STALLED


def test_newton_sees_past_a_code_in_two_columns_and_says_which_scores_are_noise(rng):
    X, scores = with_a_code(rng, 99999999)
    y = rng.poisson(np.exp(scores))
    model = sl.Linear(sl.losses.Poisson())
    with pytest.warns(UserWarning, match=r"predictions are noise. Rows \[0, 1, "):
        result = sl.fit(model, X, y)
    # The same model, on columns where the code is gone from one.
    plain = sl.fit(model, np.c_[X[:, :2], X[:, 2] - X[:, 1], X[:, 3]], y)
    assert result.info.converged
    assert_close(np.delete(coefficients(result), 2), np.delete(coefficients(plain), 2), 1e-4)


@pytest.mark.filterwarnings("ignore::jaxsl.ConvergenceWarning")
@pytest.mark.parametrize("far", [1e4, 1e6])
def test_lbfgs_beside_far_rows_is_right_or_says_so(rng, far):
    X = rng.normal(size=(500, 3))
    y = X @ [1, -1, 0.5] + rng.logistic(size=500) > 0
    X[:3, 0] = far
    y[:3] = True
    result = sl.fit(sl.LogisticRegression(solver=sl.solvers.LBFGS()), X, y)
    desired = coefficients(sl.fit(sl.LogisticRegression(), X[3:], y[3:]))
    assert not result.info.converged or np.allclose(coefficients(result), desired, atol=2e-3)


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
