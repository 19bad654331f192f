"""Sparse X, with C = 1, no intercept, and the objective within 1e-6 of its minimum, relatively."""

import jax
import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC

import jaxsl as sl
from benchmarks._harness import ours, peer
from tests import sparse_data
from tests.support import DATA

TOLERANCE = 1e-6
SIDE, PER_ROW = 1_000_000, 20
LADDER = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8)


def excess(model, X, y, loss):
    """The error of any coefficients against our float64 minimum."""

    def objective(coef):
        coef = np.ravel(coef).astype(float)
        return loss(y * (X @ coef)).sum() + coef @ coef / 2

    with jax.enable_x64(True):
        least = objective(sl.fit(model, X.astype(float), y).params.coef)
    return lambda coef: objective(coef) / least - 1


def logistic(X, y, is_large=False):
    """On a large problem, peers skip hopeless settings and give up after some 20 seconds."""
    model = sl.LogisticRegression(l2=1 / len(y), fit_intercept=False)
    error = excess(model, X, y, lambda margin: np.logaddexp(0, -margin))
    yield ours("jaxsl", lambda: sl.fit(model, X, y).params.coef, error, TOLERANCE)
    if is_large:
        loose = model.replace(solver=sl.solvers.Auto(tol=0.3))
        for name, rows in (("jaxsl, 0.3", X), ("jaxsl, 0.3, laid out already", sl.scale.sparse(X))):
            yield ours(name, lambda r=rows: sl.fit(loose, r, y).params.coef, error, TOLERANCE)

    def scikit_learn(most, **options):
        options |= {
            "fit_intercept": False,
            "max_iter": most if is_large else 10**4,
            "random_state": 0,
        }
        return lambda tol: LogisticRegression(tol=tol, **options).fit(X, y).coef_

    primal, lbfgs = (LADDER[2:3], LADDER[6:7]) if is_large else (LADDER, LADDER[3:])
    yield peer("liblinear", scikit_learn(10, solver="liblinear"), error, TOLERANCE, primal)
    dual = scikit_learn(60, solver="liblinear", dual=True)
    yield peer("liblinear, dual", dual, error, TOLERANCE, (100, 10, 1, *LADDER))
    yield peer("lbfgs", scikit_learn(60), error, TOLERANCE, lbfgs)


def hinge(X, y):
    model = sl.Linear(sl.losses.Hinge(), l2=1 / len(y), fit_intercept=False)
    error = excess(model, X, y, lambda margin: np.maximum(0, 1 - margin))
    yield ours("jaxsl", lambda: sl.fit(model, X, y).params.coef, error, TOLERANCE)
    quick, wide = model.replace(solver=sl.solvers.Auto(tol=TOLERANCE)), X.astype(float)
    with jax.enable_x64(True):
        name = f"jaxsl, float64, {TOLERANCE}"
        double = ours(name, lambda: sl.fit(quick, wide, y).params.coef, error, TOLERANCE)
    yield double

    def svc(tol):
        options = {"fit_intercept": False, "max_iter": 10**6, "random_state": 0}
        return LinearSVC(loss="hinge", tol=tol, **options).fit(X, y).coef_

    yield peer("liblinear", svc, error, TOLERANCE, LADDER)


def on_large(X, rng):
    scores = X @ rng.standard_normal(SIDE) / 2
    y = np.where(scores - np.median(scores) + rng.logistic(size=SIDE) > 0, 1, -1)
    return logistic(X, y, is_large=True)


def on_real(name, compare):
    if not (DATA / name).exists():
        return [f"skipped: there is no {DATA / name}; set JAXSL_DATA to the folder of real data"]
    X, y = getattr(sparse_data, name)()[0]
    indices = (part.astype(np.int32) for part in (X.indices, X.indptr))
    return compare(sparse.csr_array((X.data.astype(np.float32), *indices), X.shape), y)


def large_even():
    """Logistic regression, 1,000,000 x 1,000,000, with 20 normal entries a row in any columns."""
    rng, size = np.random.default_rng(0), SIDE * PER_ROW
    entries = rng.standard_normal(size, np.float32), rng.integers(0, SIDE, size, np.int32)
    X = sparse.csr_array((*entries, np.arange(0, size + 1, PER_ROW, dtype=np.int32)), (SIDE, SIDE))
    X.sum_duplicates()
    return on_large(X, rng)


def large_words():
    """Logistic regression, 1,000,000 x 1,000,000, with 20 words a row drawn by Zipf's law."""
    rng = np.random.default_rng(0)
    return on_large(sparse_data.documents(rng, SIDE, SIDE, PER_ROW), rng)


def a9a_logistic():
    """Logistic regression on a9a, 32,561 x 123."""
    return on_real("a9a", logistic)


def a9a_hinge():
    """A support vector machine on a9a."""
    return on_real("a9a", hinge)


def sms_logistic():
    """Logistic regression on sms_spam, 4,000 x 7,331."""
    return on_real("sms_spam", logistic)


def sms_hinge():
    """A support vector machine on sms_spam."""
    return on_real("sms_spam", hinge)


CASES = [large_even, large_words, a9a_logistic, a9a_hinge, sms_logistic, sms_hinge]
