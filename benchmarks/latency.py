"""The time of one small call: logistic regression on 1,000 x 10."""

import numpy as np
from sklearn.linear_model import LogisticRegression

import jaxsl as sl
from benchmarks._harness import largest_difference, ours, peer
from benchmarks._peers import LOGISTIC_SOLVERS, TOLERANCE, TOLS
from benchmarks._synthetic import logistic_data

CALLS, L2 = 200, 1e-3


def called_again():
    """200 eager fits from NumPy, one after another."""
    X, y = logistic_data(1000, 10)

    def sklearn_coef(X, solver, tol):
        model = LogisticRegression(C=1 / (L2 * len(X)), solver=solver, tol=tol, max_iter=1000)
        return model.fit(X, y).coef_[0]

    def our_coef():
        return np.asarray(sl.fit(sl.LogisticRegression(l2=L2), X, y).params.coef)

    error = largest_difference(sklearn_coef(X.astype(float), "newton-cholesky", 1e-10))
    yield ours("jaxsl", lambda: [our_coef() for _ in range(CALLS)], error, TOLERANCE)
    for solver in (*LOGISTIC_SOLVERS, "liblinear"):
        yield peer(
            f"scikit-learn {solver}",
            lambda tol, solver=solver: [sklearn_coef(X, solver, tol) for _ in range(CALLS)],
            error,
            TOLERANCE,
            TOLS,
        )


CASES = [called_again]
