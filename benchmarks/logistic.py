"""Logistic regression in float32, with every coefficient within 1e-3 of a float64 reference."""

import glum
import jax
import jax.numpy as jnp
import numpy as np
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import KFold

import jaxsl as sl
from benchmarks._harness import largest_difference, ours, peer
from benchmarks._synthetic import logistic_data

TOLERANCE = 1e-3
PEER_TOLS = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7)
SOLVERS = ("newton-cholesky", "lbfgs", "newton-cg")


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
    for solver in SOLVERS:
        yield peer(
            f"scikit-learn {solver}",
            lambda tol, solver=solver: sklearn_coef(X, y, solver, tol),
            error,
            TOLERANCE,
            PEER_TOLS[1:],
        )

    def glum_coef(tol):
        model = glum.GeneralizedLinearRegressor(family="binomial", alpha=0, gradient_tol=tol)
        return model.fit(X, y).coef_

    yield peer("glum", glum_coef, error, TOLERANCE, PEER_TOLS)
    scratch = jax.jit(our_coef).lower(*on_device).compile().memory_analysis().temp_size_in_bytes
    yield f"scratch memory of the compiled fit: {scratch / X.nbytes:.2f} of X"
    product, vector = jax.jit(jnp.matmul), jnp.ones(128)
    read = ours("", lambda: product(on_device[0], vector), lambda _: 0, 0)
    yield f"the fit takes as long as {timing.seconds / read.seconds:.1f} products X @ w"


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
    for solver in SOLVERS:
        yield peer(
            f"scikit-learn {solver} loop",
            lambda tol, solver=solver: [sklearn_coef(*pair, solver, tol) for pair in pairs],
            error,
            TOLERANCE,
            PEER_TOLS[1:],
            scale=20,
        )


def sweep():
    """20 penalties x 5 folds, 65,536 x 64."""
    X, y = logistic_data(65_536, 64)
    folds = list(KFold(5).split(X))
    weights = jnp.array([np.isin(np.arange(len(X)), train) for train, _ in folds], jnp.float32)
    Cs = 1 / (np.geomspace(1, 1e-5, 20) * len(folds[0][0]))

    def cross_validated(X, solver, tol):
        model = LogisticRegressionCV(
            Cs=Cs,
            cv=folds,
            solver=solver,
            tol=tol,
            max_iter=1000,
            refit=False,
            l1_ratios=(0,),
            scoring="accuracy",
            use_legacy_attributes=False,
        )
        return model.fit(X, y).coefs_paths_.reshape(5, 20, -1)[..., :-1]

    @jax.jit
    def swept(X, y, weights):
        def coef(C, weight):
            model = sl.LogisticRegression(l2=1 / (C * weight.sum()))
            return sl.fit(model, X, y, sample_weight=weight).params.coef

        return jax.vmap(lambda w: jax.vmap(lambda C: coef(C, w))(jnp.asarray(Cs)))(weights)

    error = largest_difference(cross_validated(X.astype(float), "newton-cholesky", 1e-10))
    data = jnp.asarray(X), jnp.asarray(y), weights
    yield ours("jaxsl, vmap", lambda: swept(*data), error, TOLERANCE)
    for solver in SOLVERS:
        yield peer(
            f"LogisticRegressionCV {solver}",
            lambda tol, solver=solver: cross_validated(X, solver, tol),
            error,
            TOLERANCE,
            PEER_TOLS[2:],
        )


CASES = [large, growth, many_small, sweep]
