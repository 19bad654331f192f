"""Paths of 100 L1 penalties over three decades, each objective within 1e-6 of its minimum."""

import glum
import jax
import jax.numpy as jnp
import numpy as np
from sklearn.linear_model import lasso_path

import jaxsl as sl
from benchmarks._harness import ours, peer
from benchmarks._synthetic import correlated_columns

TOLERANCE = 1e-6
PEER_TOLS = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7)
FAMILIES = {
    "normal": (sl.losses.Squared(), lambda scores, y: (scores - y) ** 2 / 2),
    "binomial": (sl.losses.Logistic(), lambda scores, y: np.logaddexp(0, scores) - y * scores),
}


def compare(family, n_rows, n_columns, smallest=1e-3):
    rng = np.random.default_rng(0)
    X = correlated_columns(rng, n_rows, n_columns).astype(float)
    signal = X[:, :: n_columns // 10] @ rng.standard_normal(10) / 2
    noisy = signal + rng.logistic(size=n_rows)
    y = noisy if family == "normal" else (noisy > 0).astype(float)
    grid = np.abs(X.T @ (y - y.mean())).max() / n_rows * np.geomspace(1, smallest, 100)
    loss, row_loss = FAMILIES[family]

    def objectives(answer):
        intercept, coef = (np.asarray(part, float) for part in answer)
        return row_loss(coef @ X.T + intercept[:, None], y).mean(1) + grid * np.abs(coef).sum(1)

    def glum_path(tol):
        model = glum.GeneralizedLinearRegressor(
            family=family, alpha=list(grid), alpha_search=True, l1_ratio=1, gradient_tol=tol
        ).fit(X, y)
        return model.intercept_path_, model.coef_path_

    def sklearn_path(tol):
        mean = X.mean(axis=0)
        coef = lasso_path(X - mean, y - y.mean(), alphas=grid, tol=tol, max_iter=10**5)[1].T
        return y.mean() - coef @ mean, coef

    @jax.jit
    def path(X, y, grid):
        params = jax.vmap(lambda l1: sl.fit(sl.Linear(loss, l1=l1), X, y).params)(grid)
        return params.intercept, params.coef

    least = objectives(glum_path(1e-6))

    def error(answer):
        return (objectives(answer) / least - 1).max()

    for dtype in ("float64", "float32"):
        with jax.enable_x64(dtype == "float64"):
            data = [jnp.asarray(array, dtype) for array in (X, y, grid)]
            yield ours(f"jaxsl, vmap, {dtype}", lambda d=data: path(*d), error, TOLERANCE)
    yield peer("glum", glum_path, error, TOLERANCE, PEER_TOLS)
    if family == "normal":
        timing = peer("lasso_path", sklearn_path, error, TOLERANCE, PEER_TOLS)
        yield f"scikit-learn's {timing.name}, for squared error alone: {timing.seconds:.4f} s"


def tall():
    """Squared error, 10,000 x 100."""
    return compare("normal", 10_000, 100)


def wide():
    """Squared error, 200 x 1,000, over two decades."""
    return compare("normal", 200, 1000, smallest=1e-2)


def logistic():
    """Logistic loss, 10,000 x 100."""
    return compare("binomial", 10_000, 100)


CASES = [tall, logistic, wide]
