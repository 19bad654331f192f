"""The solvers that only multiply, on more columns than a Hessian is written out for."""

import jax
import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import ElasticNet, LogisticRegression
from sklearn.svm import SVC, LinearSVC

import jaxsl as sl
from tests.sparse_data import documents, sms_spam
from tests.support import assert_close, coefficients, expected

N_ROWS, N_COLUMNS = 150, 2200
_rng = np.random.default_rng(0)
X = documents(_rng, N_ROWS, N_COLUMNS, 12).astype(float)
X.data *= _rng.uniform(0.5, 1.5, X.nnz)
DENSE = X.toarray()
RESPONSE = X @ _rng.normal(size=N_COLUMNS) + _rng.normal(size=N_ROWS)
LABELS = np.median(RESPONSE) < RESPONSE
CLASSES = np.argmax(X @ _rng.normal(size=(N_COLUMNS, 3)), axis=1)


def ridge_regression(dense, y, l2):
    """The intercept and the slopes, of least norm if `l2` is zero."""
    centred = dense - dense.mean(axis=0)
    kernel = centred @ centred.T + len(y) * l2 * np.eye(len(y))
    coef = centred.T @ np.linalg.pinv(kernel, 1e-12) @ (y - y.mean())
    return np.r_[y.mean() - dense.mean(axis=0) @ coef, coef]


@pytest.mark.parametrize("l2", [1.0, 1e-4, 0.0])
def test_least_squares_has_its_closed_form(dtype, l2):
    result = sl.fit(sl.LinearRegression(l2=l2), X, RESPONSE)
    assert_close(coefficients(result), ridge_regression(DENSE, RESPONSE, l2))


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e-25, 1), (1, 1e-25)])
def test_units_whose_squares_underflow_are_no_success(x_unit, y_unit):
    with pytest.warns(sl.ConvergenceWarning, match="STALLED"):
        sl.fit(sl.LinearRegression(), X * x_unit, RESPONSE * y_unit)


@pytest.mark.slow
def test_logistic_regression_with_an_off_centre_column_and_wild_deleted_rows(dtype):
    days, weight = np.arange(N_ROWS) % 7, np.arange(N_ROWS) % 3
    live = np.repeat(np.arange(N_ROWS), weight)
    peer = LogisticRegression(C=1e3 / weight.sum(), solver="newton-cg", tol=1e-13)
    peer.fit(np.column_stack([days, DENSE])[live], LABELS[live])
    dated = np.column_stack([1.7e9 + days, DENSE])
    dated[0, [0, 5]], dated[3, 6] = np.nan, 1e30
    dated, model = sparse.csr_array(dated), sl.LogisticRegression(l2=1e-3)
    result = sl.fit(model, dated, LABELS, sample_weight=weight)
    assert_close(result.params.coef, peer.coef_[0])
    scores = peer.decision_function(np.column_stack([days, DENSE]))
    assert_close(sl.decision_function(result, dated)[weight > 0], scores[weight > 0])

    with pytest.warns(sl.SeparationWarning):
        sl.fit(model.replace(l2=0.0), dated, LABELS, sample_weight=weight)


@pytest.mark.slow
def test_one_unpenalised_word_of_one_class_is_separation():
    only_positive = np.flatnonzero((DENSE[~LABELS].sum(axis=0) == 0) & DENSE.any(axis=0))[0]
    mixed = np.flatnonzero(DENSE[LABELS].any(axis=0) & DENSE[~LABELS].any(axis=0))[0]
    penalties = 0.01 * (np.arange(N_COLUMNS)[None] != np.array([[only_positive], [mixed], [-1]]))
    penalties[2, 0] = np.nan
    sweep = jax.vmap(lambda l2: sl.fit(sl.LogisticRegression(l2=l2), X, LABELS))(penalties)
    statuses = [sl.Status.SEPARATED, sl.Status.CONVERGED, sl.Status.INVALID_INPUT]
    assert sweep.info.status.tolist() == statuses


@pytest.mark.slow
def test_softmax_matches_scikit_learn():
    peer = LogisticRegression(C=1e3 / N_ROWS, solver="newton-cg", tol=1e-12).fit(X, CLASSES)
    result = sl.fit(sl.SoftmaxRegression(l2=1e-3), X, CLASSES)
    assert_close(coefficients(result), np.vstack([peer.intercept_, peer.coef_.T]))


@pytest.mark.parametrize(("l1", "l2"), [(0.03, 0.0), (1e-3, 0.0), (1e-4, 0.1)])
def test_the_elastic_net_matches_scikit_learn(dtype, l1, l2):
    peer = ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2), tol=1e-14, max_iter=10**6).fit(X, RESPONSE)
    result = sl.fit(sl.LinearRegression(l1=l1, l2=l2), X, RESPONSE)
    assert_close(coefficients(result), np.r_[peer.intercept_, peer.coef_], 5e-4, 1e-7)
    np.testing.assert_array_equal(result.params.coef != 0, peer.coef_ != 0)


@pytest.mark.slow
def test_a_dense_support_may_outgrow_the_working_set():
    peer = ElasticNet(0.1001, l1_ratio=1 / 1001, tol=1e-12).fit(DENSE, RESPONSE)
    assert np.count_nonzero(peer.coef_) > 3 * N_ROWS
    result = sl.fit(sl.LinearRegression(l1=1e-4, l2=0.1), DENSE, RESPONSE)
    assert_close(result.params.coef, peer.coef_)


@pytest.mark.parametrize("l2", [0.1, 1e-3, 1e-6, 1e-9])
def test_the_hinge_matches_libsvm_and_its_gap_bounds_its_error(dtype, l2):
    signs = 2 * LABELS - 1

    def objective(intercept, coef):
        return np.maximum(0, 1 - signs * (X @ coef + intercept)).mean() + l2 * coef @ coef / 2

    peer = SVC(kernel="linear", C=1 / (l2 * N_ROWS), tol=1e-9).fit(DENSE, LABELS)
    result = sl.fit(sl.Linear(sl.losses.Hinge(), l2=l2), X, LABELS)
    fitted = coefficients(result).astype(float)
    excess = objective(fitted[0], fitted[1:]) - objective(peer.intercept_[0], peer.coef_[0])
    rounded_margins = 4 * np.finfo(dtype).eps
    assert excess <= result.info.optimality * result.info.objective + rounded_margins
    assert_close(fitted[1:], peer.coef_[0], 2e-3, 1e-5)


@pytest.mark.slow
def test_a_weak_ridge_picks_the_exact_quantile_fit_of_least_norm(float64):
    # The error in the coefficients goes as the square root of the gap.
    result = sl.fit(
        sl.Linear(sl.losses.Quantile(0.8), l2=1e-8, solver=sl.solvers.Auto(tol=2e-11)), X, RESPONSE
    )
    assert_close(coefficients(result), ridge_regression(DENSE, RESPONSE, 0), double=1e-6)


def test_the_multiclass_hinge_on_dense_columns_matches_liblinear():
    options = {"multi_class": "crammer_singer", "tol": 1e-8, "max_iter": 10**6, "random_state": 0}
    peer = LinearSVC(C=10 / N_ROWS, fit_intercept=False, **options).fit(X, CLASSES)
    model = sl.Linear(sl.losses.MulticlassHinge(worst_rival=True), l2=0.1, fit_intercept=False)
    assert_close(sl.fit(model, DENSE, CLASSES).params.coef, peer.coef_.T, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("l1", "dtype"), [(None, np.float32), (0.03, np.float64)], indirect=["dtype"]
)
def test_derivatives_have_their_closed_form(dtype, l1):
    def coef(l2):
        result = sl.fit(sl.LinearRegression(l2=l2, l1=l1), X, RESPONSE)
        return result.params.coef @ probe, result.params.coef

    probe = np.cos(np.arange(N_COLUMNS, dtype=dtype))
    slope, fitted = jax.jit(jax.grad(coef, has_aux=True))(0.01)
    support = np.flatnonzero(fitted)
    centred = (DENSE - DENSE.mean(axis=0))[:, support]
    hessian = centred.T @ centred / N_ROWS + 0.01 * np.eye(len(support))
    assert_close(slope, -probe[support] @ np.linalg.solve(hessian, fitted[support]), 2e-4)


@pytest.mark.parametrize(
    ("name", "loss"), [("logistic_l2", sl.losses.Logistic()), ("svm_hinge", sl.losses.Hinge())]
)
def test_the_optima_of_sms_spam(name, loss):
    (X, y), (X_test, y_test) = sms_spam()
    answer = expected("sms_spam")["sklearn"][name]
    result = sl.fit(sl.Linear(loss, l2=1 / len(y), fit_intercept=False), X, y)
    assert_close(len(y) * result.info.objective, answer["objective"], 1e-5)
    # One message has four words and an exact score of zero, which counts as not spam.
    is_spam = sl.decision_function(result, X_test) > 1e-6
    assert np.sum(is_spam != (y_test > 0)) == answer["test_errors"]
