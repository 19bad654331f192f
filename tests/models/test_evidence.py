"""`l2="evidence"`, against marginal likelihoods written out in NumPy, and scikit-learn."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy
from sklearn.linear_model import BayesianRidge

import jaxsl as sl
from jaxsl.penalties import Evidence
from tests.support import assert_close, coefficients


def rows(n_rows=40, n_columns=6):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_columns))
    scales = np.where(np.arange(n_columns) < n_columns // 2, 1.5, 0.3)
    return X, 3 + X @ rng.normal(0, scales) + rng.normal(size=n_rows), rng


def best(criterion, start):
    options = {"xatol": 1e-8, "fatol": 1e-13}
    found = scipy.optimize.minimize(criterion, start, method="Nelder-Mead", options=options)
    return np.exp(found.x)


@pytest.mark.parametrize("n_columns", [6, pytest.param(30, marks=pytest.mark.slow)])
def test_one_strength_is_that_of_bayesian_ridge(n_columns, dtype):
    X, y, _ = rows(n_columns=n_columns)
    result = sl.fit(sl.LinearRegression(l2="evidence"), X, y)
    # Contrasts take out the intercept, as its flat prior does.
    contrasts = scipy.linalg.helmert(len(y))
    flat = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
    peer = BayesianRidge(fit_intercept=False, tol=1e-13, max_iter=10_000, **flat)
    peer.fit(contrasts @ X, contrasts @ y)
    assert_close(result.model.l2 * len(y), peer.lambda_ / peer.alpha_, 1e-3, floor=0)
    assert_close(result.params.coef, peer.coef_)
    assert_close(coefficients(sl.fit(result.model, X, y)), coefficients(result))


@pytest.mark.slow
def test_a_banded_ridge_maximises_the_restricted_likelihood(dtype):
    X, y, _ = rows()
    bands, contrasts = np.arange(6) // 3, scipy.linalg.helmert(len(y))

    def criterion(logs):
        prior = (X / (len(y) * np.exp(logs))[bands]) @ X.T
        covariance, z = contrasts @ (np.eye(len(y)) + prior) @ contrasts.T, contrasts @ y
        return (
            len(z) * np.log(z @ np.linalg.solve(covariance, z)) + np.linalg.slogdet(covariance)[1]
        )

    result = sl.fit(sl.LinearRegression(l2=Evidence(bands)), X, y)
    assert_close(result.model.l2, best(criterion, [-3.0, -3.0])[bands], 1e-3, 1e-5, floor=0)


@pytest.mark.slow
def test_strengths_are_found_by_name_and_one_may_be_endless():
    X, y, _ = rows()
    frame = pd.DataFrame({"u": X[:, 0], "v": X[:, 1], "y": y + 2 * X[:, 0]})
    frame = (frame - frame.groupby(np.arange(40) % 4).transform("mean")).assign(
        noise=list("abcd") * 10
    )
    result = sl.fit(
        sl.LinearRegression(l2={"noise": "evidence", "u": "evidence", "v": 0.1}), frame, "y"
    )
    assert result.model.l2["v"] == np.float32(0.1)
    assert result.model.l2["u"] < 1 < 1e9 < result.model.l2["noise"]
    assert not result.params.coef[2:].any()
    assert "no test: penalised" in str(sl.inference.summary(result, frame))
    assert set(
        sl.fit(sl.LinearRegression(l2=Evidence("term")), frame, "y ~ u + noise").model.model.l2
    ) == {"u", "noise"}


def laplace_criterion(loss, design, y, ridge, n_scores=1):
    """Minus the log evidence, by brute force, with a flat prior wherever `ridge` is zero."""
    precision = np.repeat(ridge, n_scores)

    def objective(x):
        scores = design @ x.reshape(-1, n_scores)
        return jax.vmap(loss)(scores, y).sum() + jnp.sum(precision * x * x) / 2

    x = np.zeros(len(precision))
    for _ in range(12):
        hessian = np.asarray(jax.hessian(objective)(x))
        x = x - np.linalg.lstsq(hessian, jax.grad(objective)(x), 1e-12)[0]
    values = np.linalg.eigvalsh(hessian)
    logs = np.log(values[values > 1e-9]).sum() - np.log(precision[precision > 0]).sum()
    return float(objective(x)) + logs / 2


def student(score, y):
    return 3 * jnp.log1p((y - score) ** 2 / 20)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["logistic", "softmax", "own"])
def test_any_likelihood_is_at_the_maximum_of_laplaces_approximation(name):
    X, y, rng = rows()
    noisy = y + 2 * rng.normal(size=len(y))
    model, y, loss, n_scores = {
        "logistic": (
            sl.LogisticRegression,
            1 * (noisy > 3),
            lambda s, y: jnp.logaddexp(0, s[0]) - y * s[0],
            1,
        ),
        "softmax": (
            sl.SoftmaxRegression,
            np.digitize(noisy, [2, 4]),
            lambda s, y: jax.nn.logsumexp(s) - s[y],
            3,
        ),
        "own": (
            lambda l2: sl.Linear(student, l2=l2),
            (y - 3) / 2,
            lambda s, y: student(s[0], y),
            1,
        ),
    }[name]
    l2 = float(sl.fit(model(l2="evidence"), X, y).model.l2)
    design = np.c_[np.ones(len(y)), X]
    with jax.enable_x64(True):
        below, at, above = (
            laplace_criterion(
                loss, design, y, np.r_[0, np.full(6, len(y) * l2 * np.exp(step))], n_scores
            )
            for step in (-0.01, 0, 0.01)
        )
    assert abs(0.01 * (above - below) / 2 / (above - 2 * at + below)) < 2e-3


@pytest.mark.slow
def test_more_columns_than_rows_and_sparse_ones():
    X, y, _ = rows(12, 40)
    dense = sl.fit(sl.LinearRegression(l2="evidence"), X, y)
    sparse = sl.fit(sl.LinearRegression(l2="evidence"), scipy.sparse.csr_array(X), y)
    assert_close(sl.predict(sparse, X), sl.predict(dense, X), 1e-3)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (sl.Linear(sl.losses.Huber(), l2="evidence"), "need a likelihood"),
        (sl.LinearRegression(l2="evidence", l1=0.1), "no l1, penalty or solver"),
        (sl.LinearRegression(l2=Evidence([0, 1])), "by has 2 labels"),
    ],
)
def test_what_is_not_served_is_refused(model, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sl.fit(model, *rows()[:2])
