"""A ridge penalty for each output."""

import jax
import numpy as np
import pytest
from sklearn.linear_model import PoissonRegressor, Ridge
from sklearn.model_selection import cross_val_score

import jaxsl as sl
from tests.support import assert_close

L2 = np.array([[0.01, 0.3, 5.0]])


@pytest.fixture
def rows(rng):
    X = rng.normal(size=(40, 6)) + 100
    return X, (X - 100) @ rng.normal(size=(6, 3)) * [1, 0.2, 0] + rng.normal(size=(40, 3)) + 7


@pytest.mark.parametrize("units", [1, pytest.param(1e7, marks=pytest.mark.slow)])
def test_it_is_scikit_learns_ridge_with_an_alpha_for_each(units, rows, rng, dtype):
    (X, y), weight = rows, rng.integers(0, 3, 40)
    X[:, 0] *= units
    result = sl.fit(sl.LinearRegression(l2=L2), X, y, sample_weight=weight)
    peer = Ridge(L2[0] * weight.sum(), solver="svd").fit(X, y, weight)
    assert_close(sl.predict(result, X), peer.predict(X), double=1e-7)
    objective = sl.objective(result.model, result.params, X, y, sample_weight=weight)
    assert_close(result.info.objective, objective, 1e-3)


@pytest.mark.slow
def test_other_losses_and_derivatives(rows, float64):
    X, y = rows[0] - 100, np.round(np.abs(rows[1]))
    result = sl.fit(sl.Linear(sl.losses.Poisson(), l2=L2), X, y)
    peer = PoissonRegressor(alpha=L2[0, 1], tol=1e-12, solver="newton-cholesky").fit(X, y[:, 1])
    assert_close(result.params.coef[:, 1], peer.coef_)

    def size(l2):
        return (sl.fit(sl.LinearRegression(l2=l2), X, y).params.coef ** 2).sum()

    expected = [(size(L2 + step) - size(L2 - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    assert_close(jax.grad(size)(L2)[0], expected, double=1e-6)


@pytest.mark.parametrize("solver", [None, pytest.param(sl.solvers.Auto(), marks=pytest.mark.slow)])
def test_a_search_chooses_for_each_output(solver, rows):
    X, y = rows
    model, grid = sl.LinearRegression(solver=solver), {"l2": L2[0]}
    found = sl.selection.grid_search(model, X, y, 4, grid=grid, per_output=True)
    expected = np.array(
        [[cross_val_score(Ridge(30 * l2), X, own, cv=4) for own in y.T] for l2 in L2[0]]
    )
    best = expected.mean(axis=2).argmax(axis=0)
    assert_close(found.scores, expected.transpose(0, 2, 1))
    assert found.best.tolist() == best.tolist()
    assert len(set(best)) > 1
    assert_close(found.fit.params.coef, Ridge(40 * L2[0, best]).fit(X, y).coef_.T)
    assert found.to_frame()["chosen"].sum() == 3
    assert "chosen" in str(found)


def test_more_outputs_than_columns_which_are_nearly_collinear(rng, dtype):
    X = (rng.normal(size=(60, 1)) + 1e-3 * rng.normal(size=(60, 3)) + 5).astype(dtype).astype(float)
    y = 1e3 * (X - X[:, ::-1]) @ rng.normal(size=(3, 9)) + rng.normal(size=(60, 9)) + 50
    grid, error = {"l2": [1e-7, 1e-6]}, sl.metrics.mean_squared_error
    found = sl.selection.grid_search(
        sl.LinearRegression(), X, y, 3, grid=grid, metric=error, per_output=True
    )
    options = {"cv": 3, "scoring": "neg_mean_squared_error"}
    expected = [
        [-cross_val_score(Ridge(40 * l2, solver="svd"), X, own, **options) for own in y.T]
        for l2 in grid["l2"]
    ]
    assert_close(found.scores, np.transpose(expected, (0, 2, 1)), 1e-3, 1e-7)


def test_what_cannot_have_one_is_refused(rows):
    X, y = rows
    with pytest.raises(ValueError, match=r"must be \(1, 2\) or \(6, 2\)"):
        sl.fit(sl.LinearRegression(l2=L2), X, y[:, :2])
    with pytest.raises(ValueError, match="needs an \\(n, K\\) y"):
        sl.fit(sl.SoftmaxRegression(l2=L2), X, np.arange(40) % 3)
    with pytest.raises(ValueError, match="Only l2 can differ"):
        sl.selection.grid_search(sl.LinearRegression(), X, y, grid={"l1": [1, 2]}, per_output=True)
