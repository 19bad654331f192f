"""Paths of 100 L1 penalties down to a fiftieth of the largest, by `selection.path` from NumPy.

Every objective is within 1e-6 of its minimum, relatively. adelie is timed if it is installed.
"""

import importlib.util

import jax
import numpy as np
from sklearn.linear_model import lasso_path

import jaxsl as sl
from benchmarks._harness import ours, peer

TOLERANCE = 1e-6


def compare(n_rows, n_columns, is_binary=False):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_columns))
    X[:, 1:] += X[:, :-1].copy()
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    y = X[:, :: n_columns // 20].sum(axis=1) / 2 + rng.normal(size=n_rows)
    y = 1.0 * (y > 0) if is_binary else y
    grid = np.abs(X.T @ (y - y.mean())).max() / n_rows * np.geomspace(1, 0.02, 100)
    model = (sl.LogisticRegression if is_binary else sl.LinearRegression)(l1=1.0)
    by_column = np.asfortranarray(X)

    def objectives(answer):
        intercept, coef = (np.asarray(part, float) for part in answer)
        scores = coef @ X.T + intercept[:, None]
        losses = np.logaddexp(0, scores) - y * scores if is_binary else (scores - y) ** 2 / 2
        return losses.mean(axis=1) + grid * np.abs(coef).sum(axis=1)

    def path(X):
        params = sl.selection.path(model, X, y, grid={"l1": grid}).params
        return params.intercept, params.coef

    def by_sklearn(tol):
        coef = lasso_path(by_column, y - y.mean(), alphas=grid, tol=tol, max_iter=10**5)[1].T
        return np.full(len(grid), y.mean()), coef

    def by_adelie(tol):
        import adelie

        family = (adelie.glm.binomial if is_binary else adelie.glm.gaussian)(y)
        options = {"early_exit": False, "progress_bar": False, "tol": tol, "irls_tol": tol}
        state = adelie.grpnet(by_column, family, lmda_path=grid, **options)
        return state.intercepts, state.betas.toarray()

    with jax.enable_x64(True):
        least = objectives(path(X))

    def error(answer):
        return np.abs(objectives(answer) / least - 1).max()

    single = X.astype(np.float32)
    yield ours("jaxsl", lambda: path(single), error, TOLERANCE)
    if importlib.util.find_spec("adelie"):
        yield peer("adelie", by_adelie, error, TOLERANCE, (1e-6, 1e-7, 1e-8, 1e-9, 1e-10, 1e-11))
    if not is_binary:
        yield peer("lasso_path", by_sklearn, error, TOLERANCE, (1e-2, 1e-3, 1e-4, 1e-5, 1e-6))


def tall():
    """Squared error, 10,000 x 100."""
    return compare(10_000, 100)


def wide():
    """Squared error, 500 x 10,000."""
    return compare(500, 10_000)


def logistic():
    """Logistic loss, 5,000 x 1,000."""
    return compare(5000, 1000, is_binary=True)


CASES = [tall, wide, logistic]
