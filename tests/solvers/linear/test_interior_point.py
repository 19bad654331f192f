import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import LinearConstraint, linprog, minimize
from sklearn.datasets import load_svmlight_file
from sklearn.svm import LinearSVC

import jaxsl as sl
from jaxsl.losses import Absolute, Hinge, MulticlassHinge, Quantile
from jaxsl.solvers import LBFGS, GradientDescent, InteriorPoint, LeastSquares, Newton
from tests.support import assert_close, by_precision, coefficients, data_path, expected, read_csv

SEEDS = st.integers(0, 2**32 - 1)
N_ROWS = 21


def regression(seed):
    """The shape of stackloss, so that one program serves both."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(N_ROWS, 3))
    return X, X @ rng.normal(size=3) + rng.standard_t(2, N_ROWS), rng.uniform(0.2, 3, N_ROWS)


def quantile_fit(X, y, weight=None, q=0.5):
    weight = np.ones(len(y)) if weight is None else weight
    return sl.fit(sl.Linear(Quantile(q)), X, y, sample_weight=weight)


def with_ones(X):
    return np.column_stack([np.ones(len(X)), X])


def least_slacks(A, b, costs, owner=None):
    """The least `costs @ t` with `t >= 0` and `t[owner] >= b - A @ x`, by the simplex method."""
    slack = np.eye(len(costs))[np.arange(len(b)) if owner is None else owner]
    bounds = [(None, None)] * A.shape[1] + [(0, None)] * len(costs)
    costs = np.r_[np.zeros(A.shape[1]), costs]
    return linprog(costs, -np.hstack([A, slack]), -b, bounds=bounds, method="highs-ds").fun


def assert_minimum(result, least):
    """The gap is within its tolerance, and it is honest about the objective."""
    assert result.info.optimality <= by_precision(1e-4, 1e-8)
    excess = abs(float(result.info.objective) - least)
    assert excess <= float(result.info.optimality) * least + by_precision(3e-6, 1e-11)


@pytest.mark.parametrize(("name", "q"), [("lad", 0.5), ("q75", 0.75)])
def test_stackloss_matches_quantreg(dtype, name, q):
    table, reference = read_csv("stackloss/stackloss.csv").to_numpy(float), expected("stackloss")
    result = quantile_fit(table[:, :3], table[:, 3], q=q)
    assert_close(coefficients(result), reference["R"][name]["coef"])
    assert_minimum(result, reference["R"][name]["pinball_sum"] / N_ROWS)


@pytest.mark.slow
@given(SEEDS, st.floats(0.02, 0.98))
def test_quantiles_match_a_linear_program(dtype, seed, q):
    X, y, weight = regression(seed)
    costs = np.r_[q * weight, (1 - q) * weight] / weight.sum()
    least = least_slacks(np.vstack([with_ones(X), -with_ones(X)]), np.r_[y, -y], costs)
    assert_minimum(quantile_fit(X, y, weight, q), least)


@given(SEEDS, st.integers(-12, 12), st.integers(-12, 12))
def test_units_and_origins_change_nothing(dtype, seed, x_power, y_power):
    X, y, weight = regression(seed)
    moved, unit = (X + np.array([1e4, 0, -50])) * [10.0**x_power, 1, -3], 10.0**y_power
    plain, result = quantile_fit(X, y, weight), quantile_fit(moved, (y + 1e3) * unit, weight)
    slopes = result.params.coef * np.array([10.0**x_power, 1, -3]) / unit
    assert_close(slopes, plain.params.coef, 2e-3, 1e-6)


@pytest.mark.parametrize("size", [1e6, 1e12, 1e20])
def test_the_size_of_an_outlier_changes_nothing(dtype, size):
    X, y, _ = regression(0)
    near, far = (quantile_fit(X, y + s * (np.arange(N_ROWS) < 2)) for s in (1e3, size))
    assert_close(coefficients(far), coefficients(near), 1e-3, 1e-7)


def test_exact_fits_and_dependent_columns(dtype):
    X = regression(0)[0]
    assert_close(coefficients(quantile_fit(X, 1 + X @ [2, 0, -1])), [1, 2, 0, -1])
    assert_close(coefficients(quantile_fit(X, np.full(N_ROWS, 7.0))), [7, 0, 0, 0])
    twins = quantile_fit(X[:, [0, 0, 1]], 4 * X[:, 0])
    assert_close(coefficients(twins), [0, 2, 2, 0])
    assert twins.info.rank == 3


@pytest.mark.slow
def test_absolute_error_with_offsets_outputs_and_history(float64):
    X, y, offset = regression(1)
    model = sl.Linear(Absolute(), solver=InteriorPoint(max_iter=30, history=True))
    both = sl.fit(model, X, np.column_stack([y + offset, offset - 2 * y]), offset=offset)
    median = quantile_fit(X, y)
    assert_close(coefficients(both), np.outer(coefficients(median), [1, -2]), double=1e-6)
    assert_close(both.info.objective, 6 * median.info.objective)
    assert both.info.history.objective.shape == (31,)
    assert both.info.history.objective[0] > both.info.history.objective[-1] == both.info.objective


@pytest.mark.slow
@given(SEEDS)
def test_hinge_matches_a_linear_program(dtype, seed):
    X, y, weight = regression(seed)
    signs = np.where(y > np.median(y), 1, -1)
    least = least_slacks(signs[:, None] * with_ones(X), np.ones(N_ROWS), weight / weight.sum())
    assert_minimum(sl.fit(sl.Linear(Hinge()), X, signs, sample_weight=weight), least)


@pytest.mark.parametrize("seed", range(4))
def test_penalised_hinge_matches_a_quadratic_program(dtype, seed):
    X, y, weight = regression(seed)
    signs, l2 = np.where(y > np.median(y), 1, -1), 10.0**-seed
    margins = np.hstack([signs[:, None] * with_ones(X), np.eye(N_ROWS)])
    peer = minimize(
        lambda v: weight @ v[4:] / weight.sum() + l2 * v[1:4] @ v[1:4] / 2,
        np.ones(4 + N_ROWS),
        jac=lambda v: np.r_[0, l2 * v[1:4], weight / weight.sum()],
        method="SLSQP",
        bounds=[(None, None)] * 4 + [(0, None)] * N_ROWS,
        constraints=LinearConstraint(margins, lb=1),
        options={"ftol": 1e-15, "maxiter": 1000},
    )
    result = sl.fit(sl.Linear(Hinge(), l2=l2), X, signs, sample_weight=weight)
    assert_minimum(result, peer.fun)
    assert_close(result.params.coef, peer.x[1:4], 2e-3, 1e-6)


@pytest.mark.slow
@given(SEEDS)
def test_multiclass_hinge_matches_a_linear_program(dtype, seed):
    X, y, _ = regression(seed)
    labels, unit = np.argsort(np.argsort(y)) % 3, np.eye(3)
    rows, rivals = np.nonzero(labels[:, None] != np.arange(3))
    A = np.einsum("ni,nk->nik", with_ones(X)[rows], unit[labels[rows]] - unit[rivals])
    least = least_slacks(A.reshape(len(rows), -1), np.ones(len(rows)), np.ones(len(rows)) / N_ROWS)
    result = sl.fit(sl.Linear(MulticlassHinge()), X, labels)
    assert_minimum(result, least)
    assert_close(coefficients(result).sum(axis=1), 0)


def test_worst_rival_on_vowel_matches_liblinear(dtype):
    table = read_csv("vowel/train.csv").to_numpy()
    X, y = table[:, 1:], table[:, 0].astype(int)
    model = sl.Linear(MulticlassHinge(worst_rival=True), l2=10 / len(y), fit_intercept=False)
    peer = LinearSVC(C=0.1, multi_class="crammer_singer", fit_intercept=False, tol=1e-9)
    peer.set_params(max_iter=10**6, random_state=0)

    def objective(coef):
        scores, is_true = X @ coef, y[:, None] == np.arange(1, 12)
        return np.mean((scores + ~is_true).max(axis=1) - scores[is_true]) + model.l2 / 2 * np.sum(
            coef**2
        )

    ours = objective(np.asarray(sl.fit(model, X, y).params.coef, float))
    # Liblinear stops short of the minimum, so it bounds the objective from above.
    assert -1e-5 < ours / objective(peer.fit(X, y).coef_.T) - 1 < by_precision(1e-5, 0)


@pytest.mark.slow
def test_a9a_reaches_the_hinge_optimum(dtype):
    (X, y), (X_test, y_test) = (
        load_svmlight_file(data_path(f"a9a/{part}.svm"), n_features=123)
        for part in ("train", "test")
    )
    reference = expected("a9a")["sklearn"]["svm_hinge"]
    result = sl.fit(sl.Linear(Hinge(), l2=1 / len(y), fit_intercept=False), X.toarray(), y)
    coef = np.asarray(result.params.coef, float)
    total = np.maximum(0, 1 - y * (X @ coef)).sum() + coef @ coef / 2
    assert total == pytest.approx(reference["objective"], rel=1e-6)
    errors = np.sum(sl.predict(result, X_test.toarray()) != y_test)
    assert abs(errors - reference["test_errors"]) <= 2


def test_running_out_of_steps_is_reported():
    X, y, _ = regression(0)
    with pytest.warns(sl.ConvergenceWarning, match="MAX_ITER"):
        result = sl.fit(sl.Linear(Absolute(), solver=InteriorPoint(max_iter=2)), X, y)
    assert result.info.optimality > 1e-4


def test_gradient_descent_comes_near():
    X, y, _ = regression(0)
    model = sl.Linear(Absolute(), solver=GradientDescent(step_size=0.01, max_iter=3000))
    with pytest.warns(sl.ConvergenceWarning):
        result = sl.fit(model, X, y)
    assert 1 <= result.info.objective / (2 * quantile_fit(X, y).info.objective) < 1.01


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (sl.Linear(Hinge(), solver=Newton()), "Newton needs a smooth loss.*InteriorPoint"),
        (sl.Linear(Absolute(), solver=LBFGS()), "LBFGS needs a smooth loss.*InteriorPoint"),
        (sl.Linear(Absolute(), solver=LeastSquares()), "use Auto"),
        (sl.LogisticRegression(solver=InteriorPoint()), "not Logistic; use Auto"),
        (sl.Differentiable(lambda p, X: X @ p, np.zeros(3), Hinge()), "GradientDescent"),
    ],
)
def test_a_solver_that_cannot_serve_names_one_that_can(model, message):
    X, y, _ = regression(0)
    with pytest.raises(TypeError, match=message):
        sl.fit(model, X, y > 0)


def test_too_many_parameters_are_refused():
    with pytest.raises(ValueError, match="50,001 x 50,001 matrix"):
        sl.fit(sl.Linear(Hinge(), solver=InteriorPoint()), np.eye(2, 50_000), [0, 1])


@pytest.mark.parametrize(
    "model",
    [
        lambda h: sl.Linear(Hinge(), l2=h, solver=GradientDescent()),
        lambda h: sl.Perceptron(step_size=h),
        lambda h: sl.Differentiable(
            lambda p, X: X @ p, np.zeros(3), Hinge(), l2=h, solver=GradientDescent()
        ),
    ],
)
def test_derivatives_through_kinks_are_refused(model):
    X, y, _ = regression(0)
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.eval_shape(
            jax.grad(lambda h: jnp.sum(sl.decision_function(sl.fit(model(h), X, y > 0), X))), 0.1
        )
