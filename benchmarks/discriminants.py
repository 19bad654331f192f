"""LDA and QDA in float32: fit on MNIST's 60,000 x 784 NumPy rows, then label the 10,000 test rows.

The error is the share of labels that differ from those of scikit-learn in float64.
"""

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis

import jaxsl as sl
from benchmarks._harness import ours, peer
from benchmarks._mnist import MISSING, PATH, load_mnist

TOLERANCE = 1e-3


def compare(model, peers):
    if not PATH.exists():
        yield MISSING
        return
    (X, y), (X_test, y_test) = load_mnist(flat=True)
    reference = peers[0].fit(X.astype(float), y).predict(X_test.astype(float))

    def error(labels):
        return float(np.mean(labels != reference))

    yield ours("jaxsl", lambda: sl.predict(sl.fit(model, X, y), X_test), error, TOLERANCE)
    for other in peers:
        name = f"scikit-learn {other.solver}"
        yield peer(name, lambda _, o=other: o.fit(X, y).predict(X_test), error, TOLERANCE)
    yield f"{np.sum(sl.predict(sl.fit(model, X, y), X_test) != y_test)} test errors"


def lda():
    """LDA, with constant and dependent columns."""
    yield from compare(sl.LDA(), [LinearDiscriminantAnalysis(solver=s) for s in ("svd", "lsqr")])


def qda():
    """QDA with shrinkage 0.5, and the divisor n that scikit-learn has."""
    other = QuadraticDiscriminantAnalysis(solver="eigen", shrinkage=0.5)
    yield from compare(sl.QDA(shrinkage=0.5, unbiased=False), [other])


CASES = [lda, qda]
