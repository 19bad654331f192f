"""The lasso's method in float64, alone against scikit-learn, and as a fallback."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import linear_model

import jaxsl as sl
from jaxsl.inputs.training import prepare_inputs
from jaxsl.solvers.base import Run
from jaxsl.solvers.newton.careful_proximal import careful_proximal_newton
from tests.support import assert_close


@jax.jit
def from_zero(model, X, y):
    classes = np.arange(3) if isinstance(model, sl.SoftmaxRegression) else None
    problem = model.problem(prepare_inputs(model, X, y, classes=classes).data)
    x = problem.informed_start(None)
    x, info = careful_proximal_newton(problem, Run.start(x, x[0, 0], 50, False), 1e-6, 50)
    return x[1:].squeeze(), info.converged


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(200, 6), (40, 300)], ids=["tall", "wide"])
def test_squared_error(shape, rng):
    X = rng.standard_normal(shape, np.float32)
    y = X[:, :3] @ np.float32([2, -1, 0.5]) + rng.standard_normal(len(X), np.float32)
    coef, converged = from_zero(sl.LinearRegression(l1=0.1, l2=0.02), X, y)
    peer = linear_model.ElasticNet(0.12, l1_ratio=0.1 / 0.12, tol=1e-12, max_iter=10**5)
    expected = peer.fit(X.astype(float), y).coef_
    assert converged
    assert_close(coef, expected, 1e-5)
    assert np.array_equal(coef == 0, expected == 0)


@pytest.mark.slow
def test_softmax(rng):
    X = rng.standard_normal((150, 4), np.float32)
    y = (X[:, :3] + rng.gumbel(size=(150, 3))).argmax(axis=1)
    coef, converged = from_zero(sl.SoftmaxRegression(l1=0.02), X, y)
    peer = linear_model.LogisticRegression(C=1 / 3, l1_ratio=1, solver="saga", tol=1e-10)
    assert converged
    assert_close(coef, peer.set_params(max_iter=10**5).fit(X.astype(float), y).coef_.T, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["array", "factor", "path"])
def test_a_code_in_two_columns_leaves_their_difference_to_the_other_rows(kind, rng):
    """The coded rows hold the two coefficients' sum at zero, and are then fitted by it alone."""
    X = rng.standard_normal((300, 3), np.float32)
    y = X @ np.float32([1, -1, 0.5]) + rng.standard_normal(300, np.float32)
    X[-1, :2] = 99999999
    reduced = np.column_stack([(X[:, 0] - X[:, 1]) / 2, X[:, 2]])[:-1].astype(float)
    half, last = linear_model.Lasso(0.05 * 300 / 299, tol=1e-12).fit(reduced, y[:-1]).coef_
    if kind == "path":
        fit = jax.vmap(lambda l1: sl.fit(sl.LinearRegression(l1=l1), X, y))
        result = fit(np.float32([0.5, 0.05]))[1]
    else:
        table = X if kind == "array" else pd.DataFrame(X).assign(g=list("abcdefghijkl") * 25)
        result = sl.fit(sl.LinearRegression(l1=0.05), table, y)
    assert result.info.converged
    assert_close(result.params.coef[:3], [half / 2, -half / 2, last], 1e-4)


@pytest.mark.slow
def test_a_sparse_lasso_that_goes_by_products_has_the_fallback_too(rng):
    X = (rng.random((4000, 250)) < 0.03) * rng.standard_normal((4000, 250), np.float32)
    X[:, :2] = rng.standard_normal((4000, 2))
    y = X[:, 0] - X[:, 1] + X[:, 5] + rng.standard_normal(4000, np.float32)
    X[-1, :2] = 99999999
    reduced = np.column_stack([(X[:, 0] - X[:, 1]) / 2, X[:, 2:]])[:-1].astype(float)
    half, *rest = linear_model.Lasso(0.01 * 4000 / 3999, tol=1e-12).fit(reduced, y[:-1]).coef_
    result = sl.fit(sl.LinearRegression(l1=0.01), sparse.csr_array(X), y)
    assert result.info.converged
    assert_close(result.params.coef, [half / 2, -half / 2, *rest], 1e-4)
