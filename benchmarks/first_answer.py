"""Everyday jobs, each timed as a whole process: from starting Python to the printed answer."""

import os
import statistics
import subprocess
import sys
import tempfile
from typing import NamedTuple

from benchmarks._harness import timed

_REPEATS = 3
_PRELUDE = """
import warnings
import numpy as np, pandas as pd
warnings.simplefilter("ignore")
rng = np.random.default_rng(0)

def table(n_rows, n_columns):
    noise = rng.standard_normal((n_rows, n_columns), np.float32)
    noise[:, 1:] += noise[:, :-1].copy()
    score = noise @ rng.standard_normal(n_columns, np.float32) / n_columns**0.5
    return noise, score + rng.normal(size=n_rows), score > rng.logistic(size=n_rows)
"""
_OURS = "import jax, jaxsl as sl\n"
_LINEAR = (
    "from sklearn.linear_model import LassoCV, LogisticRegression, LogisticRegressionCV\n"
    "from sklearn.model_selection import KFold, cross_val_score\n"
)
_STATSMODELS = "from statsmodels.api import OLS, Logit, add_constant\n"


class Job(NamedTuple):
    data: str
    ours: str
    peer: str


JOBS = {
    "one small fit": Job(
        "X, _, y = table(1000, 10)",
        "print(sl.predict(sl.fit(sl.LogisticRegression(l2=1e-3), X, y), X))",
        _LINEAR + "print(LogisticRegression().fit(X, y).predict(X))",
    ),
    "a fit and its summary": Job(
        "X, _, y = table(462, 9); X = pd.DataFrame(X.astype(float)).add_prefix('x')",
        "print(sl.inference.summary(sl.fit(sl.LogisticRegression(), X, y), X, y))",
        _STATSMODELS + "print(Logit(y, add_constant(X)).fit().summary())",
    ),
    "20 groups of different sizes": Job(
        "groups = [table(n, 6) for n in range(300, 1040, 37)]",
        "for X, _, y in groups:\n"
        "    print(sl.predict_proba(sl.fit(sl.LogisticRegression(l2=1e-3), X, y), X))",
        _LINEAR + "for X, _, y in groups: print(LogisticRegression().fit(X, y).predict_proba(X))",
    ),
    "10 models of growing width": Job(
        "whole, y, _ = table(500, 10); tables = [whole[:, : d + 1] for d in range(10)]",
        "for X in tables:\n"
        "    print(sl.inference.summary(sl.fit(sl.LinearRegression(), X, y), X, y).aic)",
        _STATSMODELS + "for X in tables: print(OLS(y, add_constant(X)).fit().aic)",
    ),
    "predictions for 1 to 100 rows": Job(
        "X, _, y = table(1000, 10); queries = [X[: n + 1] for n in range(100)]",
        "result = sl.fit(sl.LogisticRegression(l2=1e-3), X, y)\n"
        "print(sum(np.asarray(sl.predict_proba(result, rows))[-1] for rows in queries))",
        _LINEAR + "result = LogisticRegression().fit(X, y)\n"
        "print(sum(result.predict_proba(rows)[-1] for rows in queries))",
    ),
    "a vmap over 20 penalties": Job(
        "X, _, y = table(500, 4); grid = np.geomspace(1e-3, 1, 20)",
        "print(jax.vmap(lambda l2: sl.fit(sl.LogisticRegression(l2=l2), X, y))(grid).params.coef)",
        _LINEAR + "print([LogisticRegression(C=C).fit(X, y).coef_ for C in 1 / grid / len(y)])",
    ),
    "a lasso search": Job(
        "X, y, _ = table(10_000, 100); grid = np.geomspace(1, 1e-3, 50)",
        "splits = sl.selection.kfold(len(y), 5)\n"
        "print(sl.selection.grid_search(sl.LinearRegression(l1=1.0), X, y, splits,\n"
        "    grid={'l1': grid}, metric=sl.metrics.mean_squared_error).best)",
        _LINEAR + "print(LassoCV(alphas=grid, cv=5).fit(X, y).alpha_)",
    ),
    "six classifiers cross-validated": Job(
        "X, _, y = table(2000, 20)",
        "splits = sl.selection.kfold(len(y), 5)\n"
        "for model in (sl.LogisticRegression(l2=1e-3), sl.LogisticRegression(l1=1e-3), sl.LDA(),\n"
        "        sl.QDA(), sl.KNNClassifier(5), sl.Linear(sl.losses.Hinge(), l2=1e-3)):\n"
        "    print(sl.selection.cross_validate(model, X, y, splits, metric=sl.metrics.accuracy))",
        _LINEAR + "from sklearn import discriminant_analysis as gaussian, neighbors, svm\n"
        "for model in (LogisticRegression(), LogisticRegression(l1_ratio=1, solver='liblinear'),\n"
        "        gaussian.LinearDiscriminantAnalysis(), gaussian.QuadraticDiscriminantAnalysis(),\n"
        "        neighbors.KNeighborsClassifier(5), svm.LinearSVC(loss='hinge', C=0.625)):\n"
        "    print(cross_val_score(model, X, y, cv=KFold(5)))",
    ),
    "20 penalties x 5 folds, 65,536 x 64": Job(
        "X, _, y = table(65_536, 64); grid = np.geomspace(1, 1e-5, 20)",
        "splits = sl.selection.kfold(len(y), 5)\n"
        "print(sl.selection.grid_search(sl.LogisticRegression(l2=1.0), X, y, splits,\n"
        "    grid={'l2': grid}, metric=sl.metrics.log_loss).best)",
        _LINEAR + "print(LogisticRegressionCV(Cs=1.25 / grid / len(y), cv=KFold(5),\n"
        "    solver='newton-cholesky', scoring='neg_log_loss').fit(X, y).C_)",
    ),
    "one fit of 524,288 x 128": Job(
        "X, _, y = table(524_288, 128)",
        "print(sl.fit(sl.LogisticRegression(l2=1 / len(y)), X, y).params.coef)",
        _LINEAR + "print(LogisticRegression(solver='newton-cholesky').fit(X, y).coef_)",
    ),
}


def _seconds(*pieces, cache="off"):
    command = [sys.executable, "-c", "\n".join([_PRELUDE, *pieces])]
    # Without bytecode on disk, both sides would be timed on compiling Python.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "JAXSL_CACHE": cache}
    options = {"env": environment, "check": True, "stdout": subprocess.DEVNULL}
    return timed(lambda: subprocess.run(command, **options))[0]


def _in_turn(job):
    with tempfile.TemporaryDirectory() as cache:
        first, second = (_seconds(job.data, _OURS, job.ours, cache=cache) for _ in range(2))
    return _seconds(job.data, job.peer), second, first


def jobs():
    """Seconds for the peer, for jaxsl's second run, and for its first, with an empty cache."""
    ratios = []
    for name, job in JOBS.items():
        rounds = [_in_turn(job) for _ in range(_REPEATS)]
        peer, *times = map(statistics.median, zip(*rounds, strict=True))
        ratios.append([peer / seconds for seconds in times])
        yield _row(name, f"{peer:.2f}", [f"{seconds:.2f}" for seconds in times], ratios[-1])
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    yield _row("geometric mean", "", ("", ""), list(means))


def _row(job, peer, times, ratios):
    return {
        "Job": job,
        "Peer, seconds": peer,
        "Second run": times[0],
        "Ratio": f"{ratios[0]:.2f}x",
        "Empty cache": times[1],
        "Its ratio": f"{ratios[1]:.2f}x",
    }


def importing():
    """What any job pays before its first call, with NumPy and pandas loaded."""
    for statement in ("pass", "import jax", "import jaxsl; jaxsl.fit"):
        seconds = statistics.median(_seconds(statement) for _ in range(_REPEATS))
        yield f"a process that only runs `{statement}` takes {seconds:.2f} s"


CASES = [jobs, importing]
