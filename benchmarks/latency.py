"""What a newcomer waits for: logistic regression on 1,000 x 10."""

import os
import subprocess
import sys
import tempfile

import numpy as np
from sklearn.linear_model import LogisticRegression

import jaxsl as sl
from benchmarks._harness import largest_difference, ours, peer, timed
from benchmarks._peers import LOGISTIC_SOLVERS, TOLERANCE, TOLS
from benchmarks._synthetic import logistic_data

CALLS, L2 = 200, 1e-3
DATA = """
import numpy as np
rng = np.random.default_rng(0)
X = rng.normal(size=(1000, 10))
y = (X[:, 0] + rng.normal(size=1000) > 0).astype(int)
"""
OURS = f"import jaxsl as sl; sl.predict(sl.fit(sl.LogisticRegression(l2={L2}), X, y), X).tolist()"
THEIRS = "from sklearn.linear_model import LogisticRegression as L; L().fit(X, y).predict(X)"


def process_seconds(program, **variables):
    # Without bytecode on disk, both sides would be timed on compiling Python.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | variables

    def run():
        subprocess.run([sys.executable, "-c", DATA + program], env=environment, check=True)

    return min(timed(run)[0] for _ in range(7))


def new_process():
    """Start Python, import, fit, predict and exit."""
    theirs = process_seconds(THEIRS)
    with tempfile.TemporaryDirectory() as folder:
        cache = {
            "JAX_COMPILATION_CACHE_DIR": folder,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        timings = {
            "jaxsl": process_seconds(OURS),
            "jaxsl, with JAX's persistent cache": process_seconds(OURS, **cache),
            "importing jax alone": process_seconds("import jax"),
        }
    yield f"scikit-learn: {theirs:.2f} s"
    for name, seconds in timings.items():
        yield f"{name}: {seconds:.2f} s, {seconds / theirs:.2f} times scikit-learn's"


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


CASES = [new_process, called_again]
