"""Absolute error and the hinge, with the objective within 1e-6 of its minimum, relatively."""

import jax
import numpy as np
import statsmodels.api as sm
from sklearn.datasets import load_svmlight_file
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.svm import LinearSVC

import jaxsl as sl
from benchmarks._harness import largest_difference, ours, peer
from benchmarks._synthetic import correlated_columns
from tests.support import DATA

TOLERANCE = 1e-6
A9A = DATA / "a9a" / "train.svm"
NO_A9A = f"skipped: there is no {A9A}; set JAXSL_DATA to the folder of real data"


def in_both_precisions(model, X, y, objective):
    """Our timings, and the error of any `(intercept, coef)` against our float64 minimum."""

    quick = model.replace(solver=sl.solvers.Auto(tol=TOLERANCE))

    def run(model, X):
        params = sl.fit(model, X, y).params
        return params.intercept, params.coef

    with jax.enable_x64(True):
        least = objective(*map(np.asarray, run(model, X)))

        def error(answer):
            return objective(*(np.asarray(part, float) for part in answer)) / least - 1

        double = ours(f"jaxsl, float64, {TOLERANCE}", lambda: run(quick, X), error, TOLERANCE)
    rounded = X.astype(np.float32)
    return [double, ours("jaxsl, float32", lambda: run(model, rounded), error, TOLERANCE)], error


def absolute_error():
    """Least absolute deviations, 100,000 x 20, with noise from Student's t on 2 degrees."""
    rng = np.random.default_rng(0)
    X = correlated_columns(rng, 100_000, 20).astype(float)
    y = X @ rng.standard_normal(20) + rng.standard_t(2, len(X))
    timings, error = in_both_precisions(
        sl.Linear(sl.losses.Absolute()), X, y, lambda b, w: np.abs(y - X @ w - b).mean()
    )
    yield from timings
    design = sm.add_constant(X)

    def quantreg(tol):
        params = sm.QuantReg(y, design).fit(p_tol=tol).params
        return params[0], params[1:]

    yield peer("statsmodels QuantReg", quantreg, error, TOLERANCE, (1e-3, 1e-4, 1e-5, 1e-6))
    default = peer("QuantReg", quantreg, error, TOLERANCE, (1e-6,))
    yield f"QuantReg at its default, 1e-06: {default.seconds:.2f} s, error {default.error:.1e}"


def read_a9a():
    sparse, y = load_svmlight_file(A9A, n_features=123)
    sparse.indices, sparse.indptr = sparse.indices.astype(np.int32), sparse.indptr.astype(np.int32)
    return sparse, y


def hinge():
    """A support vector machine on a9a, 32,561 x 123, with C = 1 and no intercept."""
    if not A9A.exists():
        yield NO_A9A
        return
    sparse, y = read_a9a()
    X = sparse.toarray()
    model = sl.Linear(sl.losses.Hinge(), l2=1 / len(X), fit_intercept=False)
    timings, error = in_both_precisions(
        model, X, y, lambda _, w: np.maximum(0, 1 - y * (X @ w)).sum() + w @ w / 2
    )
    yield from timings

    def svc(tol):
        model = LinearSVC(
            loss="hinge", fit_intercept=False, tol=tol, max_iter=10**6, random_state=0
        )
        return 0.0, model.fit(sparse, y).coef_[0]

    yield peer("LinearSVC, X sparse", svc, error, TOLERANCE, (1e-1, 1e-2, 1e-3, 1e-4, 1e-5))


def hinge_grid():
    """The same with 20 penalties x 5 folds, to mean accuracies within 5e-4."""
    if not A9A.exists():
        yield NO_A9A
        return
    sparse, y = read_a9a()
    X, penalties = sparse.toarray().astype(np.float32), np.geomspace(1e-1, 1e-5, 20)

    def theirs(tol):
        model = LinearSVC(
            loss="hinge", fit_intercept=False, tol=tol, max_iter=10**6, random_state=0
        )
        grid = {"C": 1 / (penalties * len(y) * 4 / 5)}
        search = GridSearchCV(model, grid, cv=KFold(5), refit=False).fit(sparse, y)
        return search.cv_results_["mean_test_score"]

    def accuracies():
        model = sl.Linear(sl.losses.Hinge(), fit_intercept=False)
        options = {"grid": {"l2": penalties}, "refit": False}
        return sl.selection.grid_search(model, X, y, sl.selection.kfold(len(y), 5), **options).mean

    error = largest_difference(theirs(1e-3))
    yield ours("jaxsl", accuracies, error, 5e-4)
    yield peer("GridSearchCV of LinearSVC, X sparse", theirs, error, 5e-4, (1, 1e-1, 1e-2, 1e-3))


CASES = [absolute_error, hinge, hinge_grid]
