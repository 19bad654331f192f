"""Logistic regression in float32, with every coefficient within 1e-3 of a float64 reference."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold

import jaxsl as sl
from benchmarks._harness import in_reads, largest_difference, ours, peer
from benchmarks._mnist import load_mnist
from benchmarks._peers import LOGISTIC_SOLVERS, TOLERANCE, TOLS, glum_coef, logistic_cv
from benchmarks._synthetic import logistic_data
from tests import tables
from tests.support import expected


def sklearn_coef(X, y, solver="newton-cholesky", tol=1e-10):
    model = LogisticRegression(C=np.inf, solver=solver, tol=tol, max_iter=1000)
    return model.fit(X, y).coef_[0]


def our_coef(X, y):
    return sl.fit(sl.LogisticRegression(), X, y).params.coef


def large():
    """One fit, 524,288 x 128."""
    X, y = logistic_data(524_288, 128)
    error = largest_difference(sklearn_coef(X.astype(float), y))
    on_device = jnp.asarray(X), jnp.asarray(y)
    timing = ours("jaxsl, X a JAX array", lambda: our_coef(*on_device), error, TOLERANCE)
    yield timing
    yield ours("jaxsl, X in NumPy", lambda: our_coef(X, y), error, TOLERANCE)
    for solver in LOGISTIC_SOLVERS:
        yield peer(
            f"scikit-learn {solver}",
            lambda tol, solver=solver: sklearn_coef(X, y, solver, tol),
            error,
            TOLERANCE,
            TOLS[1:],
        )
    yield peer("glum", lambda tol: glum_coef("binomial", X, y, tol), error, TOLERANCE, TOLS)
    scratch = jax.jit(our_coef).lower(*on_device).compile().memory_analysis().temp_size_in_bytes
    yield f"scratch memory of the compiled fit: {scratch / X.nbytes:.2f} of X"
    yield in_reads(timing, on_device[0])


def growth():
    """One fit on 128 columns, as the rows grow tenfold."""
    timings = []
    for n_rows in (131_072, 1_310_720):
        X, y = logistic_data(n_rows, 128)
        error = largest_difference(sklearn_coef(X.astype(float), y))
        data = jnp.asarray(X), jnp.asarray(y)
        timings.append(
            ours(f"jaxsl, {n_rows:,} rows", lambda d=data: our_coef(*d), error, TOLERANCE)
        )
    yield from timings
    yield f"ten times the rows takes {timings[1].seconds / timings[0].seconds:.1f} times as long"


def many_small():
    """10,000 fits of 200 x 10; the peers' loops are timed on the first 500."""
    X, y = logistic_data(10_000, 200, 10)
    pairs = list(zip(X[:500], y[:500], strict=True))
    reference = np.array([sklearn_coef(X.astype(float), y) for X, y in pairs])

    def error(coef):
        return largest_difference(reference)(coef[:500])

    batched, data = jax.jit(jax.vmap(our_coef)), (jnp.asarray(X), jnp.asarray(y))
    yield ours("jaxsl, vmap", lambda: batched(*data), error, TOLERANCE)
    for solver in LOGISTIC_SOLVERS:
        yield peer(
            f"scikit-learn {solver} loop",
            lambda tol, solver=solver: [sklearn_coef(*pair, solver, tol) for pair in pairs],
            error,
            TOLERANCE,
            TOLS[1:],
            scale=20,
        )


def sweep():
    """20 penalties x 5 folds, 65,536 x 64."""
    X, y = logistic_data(65_536, 64)
    folds = list(KFold(5).split(X))
    weights = jnp.array([np.isin(np.arange(len(X)), train) for train, _ in folds], jnp.float32)
    Cs = 1 / (np.geomspace(1, 1e-5, 20) * len(folds[0][0]))

    def cross_validated(X, solver, tol):
        model = logistic_cv(X, y, Cs, folds, solver, tol, "accuracy")
        return model.coefs_paths_.reshape(5, 20, -1)[..., :-1]

    @jax.jit
    def swept(X, y, weights):
        def coef(C, weight):
            model = sl.LogisticRegression(l2=1 / (C * weight.sum()))
            return sl.fit(model, X, y, sample_weight=weight).params.coef

        return jax.vmap(lambda w: jax.vmap(lambda C: coef(C, w))(jnp.asarray(Cs)))(weights)

    error = largest_difference(cross_validated(X.astype(float), "newton-cholesky", 1e-10))
    data = jnp.asarray(X), jnp.asarray(y), weights
    yield ours("jaxsl, vmap", lambda: swept(*data), error, TOLERANCE)
    for solver in LOGISTIC_SOLVERS:
        yield peer(
            f"LogisticRegressionCV {solver}",
            lambda tol, solver=solver: cross_validated(X, solver, tol),
            error,
            TOLERANCE,
            TOLS[2:],
        )


def adult():
    """The census table, 30,162 x 34, from NumPy, against R's coefficients."""
    reference = expected("adult")["R"]["logit"]
    X, y = tables.adult("train", reference["terms"])
    X, y = np.ascontiguousarray(X), (y == y.max()).to_numpy(np.int32)
    error, single = largest_difference(reference["coef"][1:]), X.astype(np.float32)
    yield ours("jaxsl", lambda: our_coef(single, y), error, TOLERANCE)
    yield peer("glum", lambda tol: glum_coef("binomial", single, y, tol), error, TOLERANCE, TOLS)
    # In float32 it finds the Hessian ill-conditioned, and falls back on a method that fails.
    yield peer(
        "scikit-learn newton-cholesky, float64",
        lambda tol: sklearn_coef(X, y, tol=tol),
        error,
        TOLERANCE,
        TOLS,
    )


def softmax():
    """MNIST, 60,000 x 784, l2 = 1e-4, to the peer's objective."""
    (X, y), _ = load_mnist(flat=True)
    X, l2, reached = X / 255, 1e-4, []

    def objective(coef, intercept):
        coef = np.asarray(coef, float)
        scores = X @ coef + np.asarray(intercept)
        losses = logsumexp(scores, axis=1) - scores[np.arange(len(y)), y]
        return losses.mean() + l2 / 2 * np.sum(coef**2)

    def record(model):
        reached.append(objective(model.coef_.T, model.intercept_))
        return 0

    model = LogisticRegression(C=1 / (l2 * len(X)), solver="newton-cg")
    yield peer("scikit-learn newton-cg", lambda _: model.fit(X, y), record, 0)
    for tol in (None, 0.01, 0.1):
        softmax = sl.SoftmaxRegression(l2=l2, solver=sl.solvers.Auto(tol=tol))
        yield ours(
            f"jaxsl, {tol or 'to convergence'}",
            lambda softmax=softmax: sl.fit(softmax, X, y).params,
            lambda params: objective(params.coef, params.intercept) - reached[0],
            0,
        )


CASES = [large, growth, many_small, sweep, adult, softmax]
