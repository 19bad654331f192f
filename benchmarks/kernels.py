"""Kernel machines on MNIST, against scikit-learn's SVC. A time is a fit and its predictions."""

import jax
import numpy as np
from sklearn.svm import SVC

import jaxsl as sl
from benchmarks._harness import ours, peak_memory, peer, timed
from benchmarks._mnist import MISSING, PATH, load_mnist

C = 10
ALPHA = 0.01
# For pixels from 0 to 255.
GAMMA = 0.02 / 255**2
BANDWIDTH = (2 * GAMMA) ** -0.5


def exact():
    """10,000 digits."""
    if not PATH.exists():
        yield MISSING
        return
    (X, y), (queries, truth) = load_mnist(flat=True)
    X = X[:10_000]
    y = y[:10_000]

    def error(labels):
        return float(np.mean(np.asarray(labels) != truth))

    def run(model):
        machine = sl.KernelMachine(model, bandwidth=BANDWIDTH)
        return lambda: sl.predict(sl.fit(machine, X, y), queries)

    svc = peer("SVC", lambda _: SVC(C=C, gamma=GAMMA).fit(X, y).predict(queries), error, 1)
    yield svc
    hinge = sl.Linear(sl.losses.Hinge(), l2=1 / (C * len(y)))
    # A pair of classes has a fifth of the rows, and so this penalty is SVC's own.
    pairs = sl.OneVsOne(hinge.replace(l2=5 * hinge.l2))
    ridge = sl.OneVsRest(sl.LinearRegression(l2=ALPHA / len(y)))
    # Two solvers of one problem may differ by a few digits that lie on a boundary.
    tolerance = svc.error + 5e-4
    yield ours("jaxsl, one-vs-one SVM", run(pairs), error, tolerance)
    yield ours("jaxsl, one-vs-rest SVM", run(sl.OneVsRest(hinge)), error, tolerance)
    yield ours("jaxsl, kernel ridge", run(ridge), error, tolerance)


def landmarks():
    """all 60,000 digits, on 8,844 landmarks, which fill the default memory limit"""
    if not PATH.exists():
        yield MISSING
        return
    (X, y), (queries, truth) = load_mnist(flat=True)
    ridge = sl.OneVsRest(sl.LinearRegression(l2=0.003 / len(y)))
    # Landmarks hold more of a wider kernel. This is the width that SVC takes by default.
    model = sl.KernelMachine(ridge, bandwidth=np.sqrt(X.shape[1] * X.var() / 2), n_components=8844)
    peak, (seconds, result) = peak_memory(
        lambda: timed(lambda: sl.fit(model, X, y, key=jax.random.key(0)))
    )
    error = np.mean(sl.predict(result, queries) != truth)
    yield (
        f"kernel ridge on {result.params.rows.shape[0]:,} landmarks: {seconds:.0f} s with "
        f"compiling, {peak / 1e9:.1f} GB, {error:.2%} wrong"
    )


CASES = [exact, landmarks]
