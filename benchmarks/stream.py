"""fit_stream on a 4.3 GB file of float32, 8,388,608 x 128, sorted by label.

The file is written to a temporary folder and deleted. Each fit has a process of its own, so that
its memory is the whole process's, Python and JAX included, and its time includes compiling.
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from scipy.special import expit

import jaxsl as sl
from benchmarks._harness import peak_memory, timed
from benchmarks._synthetic import correlated_columns

N_BATCHES, BATCH_ROWS, N_COLUMNS = 256, 2**15, 128
N_NEGATIVE_BATCHES = 160


def write(path):
    """Two Gaussian classes with one covariance, for which the logistic model is the true one."""
    rng = np.random.default_rng(0)
    gap = correlated_columns(rng, N_COLUMNS) / 6
    with path.open("wb") as file:
        for number in range(N_BATCHES):
            is_positive = number >= N_NEGATIVE_BATCHES
            (correlated_columns(rng, BATCH_ROWS, N_COLUMNS) + is_positive * gap).tofile(file)


def read(path):
    with path.open("rb") as file:
        for number in range(N_BATCHES):
            X = np.fromfile(file, np.float32, BATCH_ROWS * N_COLUMNS).reshape(BATCH_ROWS, -1)
            yield X, np.full(BATCH_ROWS, int(number >= N_NEGATIVE_BATCHES))


def measure(model, path):
    """Passes, seconds, peak resident bytes and parameters."""
    passes = []

    def batches():
        passes.append(None)
        return read(path)

    def run():
        return sl.check(sl.scale.fit_stream(model, batches, progress=False))

    before = psutil.Process().memory_info().rss
    rise, (seconds, result) = peak_memory(lambda: timed(run))
    return len(passes), seconds, before + rise, result.params


def newton_step(path, params, mean, variance):
    """How far NumPy's next step in float64 would move any coefficient."""
    x = np.append(params.coef, params.intercept).astype(float)
    gradient = hessian = 0
    for X, y in read(path):
        design = np.column_stack([X, np.ones(len(X))])
        fitted = mean(design @ x)
        gradient += (fitted - y) @ design
        design *= np.sqrt(variance(fitted))[:, None]
        hessian += design.T @ design
    return np.abs(np.linalg.solve(hessian, gradient)).max()


FITS = [
    (sl.LogisticRegression(), (expit, lambda p: p * (1 - p))),
    (sl.LinearRegression(), (lambda score: score, np.ones_like)),
    (sl.LDA(), None),
    (sl.QDA(), None),
]


def file_of_4_gb():
    """Passes, time and peak resident memory."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.f32"
        write(path)
        yield f"reading alone: {timed(lambda: sum(1 for _ in read(path)))[0]:.1f} s a pass"
        for model, family in FITS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                passes, seconds, peak, params = process.submit(measure, model, path).result()
            error = f", error {newton_step(path, params, *family):.1e}" if family else ""
            name = type(model).__name__
            yield f"{name}: {passes} passes, {seconds:.0f} s, peak {peak / 1e6:.0f} MB{error}"


CASES = [file_of_4_gb]
