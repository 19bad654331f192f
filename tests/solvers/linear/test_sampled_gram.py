"""Conjugate gradients on a tall design of collinear indicators."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC

import jaxsl as sl
from jaxsl.inputs.training import prepare_inputs
from jaxsl.solvers import auto
from jaxsl.solvers.newton import truncated
from jaxsl.solvers.newton.sampled_gram import break_even
from tests.routes import forced
from tests.support import assert_close, coefficients

N_ROWS, N_FACTORS, N_LEVELS, L2 = 15_000, 10, 10, 1e-4
_rng = np.random.default_rng(0)
# Each factor is a noisy reading of one quantity, and has rare levels at its ends.
_readings = _rng.normal(size=(N_ROWS, 1)) + 0.15 * _rng.normal(size=(N_ROWS, N_FACTORS))
_levels = np.digitize(_readings, np.linspace(-3, 3, N_LEVELS - 1)) + N_LEVELS * np.arange(N_FACTORS)
X = sparse.csr_array(np.eye(N_FACTORS * N_LEVELS)[_levels].sum(axis=1))
Y = X @ _rng.normal(size=X.shape[1]) / 2 + _rng.logistic(size=N_ROWS) > 0


def problem_of(model, X=X):
    prepared = prepare_inputs(model, X, Y)
    return prepared.model.problem(prepared.data)


def test_a_slow_step_brings_on_a_sample_that_makes_the_next_quick(monkeypatch):
    problem = problem_of(sl.LogisticRegression(l2=L2))
    monkeypatch.setattr(truncated, "MAX_PRODUCTS", break_even(problem) + 1)

    @jax.jit
    def direction(problem, is_slow):
        x = jnp.zeros(problem.shape)
        model = problem.smooth_model
        rows = truncated.Rows.at(model, problem.scores(x), problem.weights)
        hessian = truncated.Hessian.of(problem, rows)
        gradient = truncated.gradient_of(problem, rows.gradient, x)
        return truncated.newton_direction(hessian, gradient, 1e-4, jnp.array(True), is_slow)

    by_diagonal = direction(problem, False)
    assert by_diagonal.is_slow
    assert not by_diagonal.solved
    assert direction(problem, True).solved


@pytest.mark.slow
def test_logistic_regression_matches_newton_on_the_dense_matrix(dtype):
    weight = np.arange(N_ROWS) % 3
    model = sl.LogisticRegression(l2=L2)
    assert auto.choose_method(problem_of(model)).first is auto.matrix_free_newton_if_unique
    alone = model.replace(solver=forced(auto.matrix_free_newton_if_unique))
    result = sl.fit(alone, X, Y, sample_weight=weight)
    peer = LogisticRegression(C=1 / (L2 * weight.sum()), solver="newton-cholesky", tol=1e-13)
    peer.fit(X.toarray(), Y, sample_weight=weight)
    assert_close(coefficients(result), np.r_[peer.intercept_, peer.coef_[0]])


@pytest.mark.slow
@pytest.mark.parametrize("rows", [X, X.toarray()], ids=["sparse", "dense"])
def test_a_hinge_takes_the_augmented_lagrangian_and_matches_liblinear(rows, dtype):
    model = sl.Linear(sl.losses.Hinge(), l2=L2, fit_intercept=False)
    assert auto.choose_method(problem_of(model, rows)).first is auto.augmented_lagrangian_if_unique
    result = sl.fit(model.replace(solver=forced(auto.augmented_lagrangian_if_unique)), rows, Y)
    options = {"fit_intercept": False, "tol": 1e-6, "max_iter": 10**6, "random_state": 0}
    peer = LinearSVC(C=1 / (L2 * N_ROWS), loss="hinge", **options).fit(X, Y)

    def objective(coef):
        return np.maximum(0, 1 - (2 * Y - 1) * (X @ coef)).mean() + L2 / 2 * coef @ coef

    assert objective(np.float64(result.params.coef)) <= objective(peer.coef_[0]) * (1 + 1e-5)


@pytest.mark.slow
def test_a_dense_hinge_on_columns_far_from_zero_ignores_its_deleted_rows():
    weight = np.arange(N_ROWS) % 3
    live = weight > 0
    rows = np.where(live[:, None], X.toarray() + 1000, np.nan)
    model = sl.Linear(sl.losses.Hinge(), l2=L2)
    alone = model.replace(solver=forced(auto.augmented_lagrangian_if_unique))
    result = sl.fit(alone, rows, Y, sample_weight=weight)
    exact = model.replace(solver=sl.solvers.InteriorPoint())
    least = sl.fit(exact, X.toarray()[live], Y[live], sample_weight=weight[live]).info.objective
    margins = (2 * Y[live] - 1) * np.float64(sl.decision_function(result, rows[live]))
    loss = np.average(np.maximum(0, 1 - margins), weights=weight[live])
    assert result.info.converged
    assert_close(loss + L2 / 2 * np.sum(result.params.coef**2), least, 1e-4, floor=0)
