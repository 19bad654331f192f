"""Least squares and GLMs in float32, with every coefficient within 1e-3 of a float64 reference."""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.linear_model import GammaRegressor, PoissonRegressor, Ridge

import jaxsl as sl
from benchmarks._harness import largest_difference, ours, peer
from benchmarks._peers import TOLERANCE, TOLS, glum_coef
from benchmarks._synthetic import correlated_columns
from tests import tables


def ridge():
    """Ridge regression, 524,288 x 128."""
    rng, l2 = np.random.default_rng(0), 1e-3
    X = correlated_columns(rng, 524_288, 128)
    y = X @ rng.standard_normal(128, np.float32) + rng.standard_normal(len(X), np.float32)
    error = largest_difference(Ridge(l2 * len(X)).fit(X.astype(float), y).coef_)
    for name, data in [("a JAX array", (jnp.asarray(X), jnp.asarray(y))), ("in NumPy", (X, y))]:
        yield ours(
            f"jaxsl, X {name}",
            lambda data=data: sl.fit(sl.LinearRegression(l2=l2), *data).params.coef,
            error,
            TOLERANCE,
        )
    yield peer("scikit-learn Ridge", lambda _: Ridge(l2 * len(X)).fit(X, y).coef_, error, TOLERANCE)


def claim_frequency():
    """Poisson with an offset on car_claims, 67,856 x 27, from NumPy, against R's coefficients."""
    frame, X, reference = tables.car_claims("frequency")
    y, exposure = (frame[name].to_numpy(np.float32) for name in ("numclaims", "exposure"))
    X, offset = np.ascontiguousarray(X, np.float32), np.log(exposure)
    error, model = largest_difference(reference["coef"][1:]), sl.Linear(sl.losses.Poisson())

    def sklearn_coef(tol):
        peer_model = PoissonRegressor(alpha=0, solver="newton-cholesky", tol=tol)
        return peer_model.fit(X, y / exposure, sample_weight=exposure).coef_

    yield ours("jaxsl", lambda: sl.fit(model, X, y, offset=offset).params.coef, error, TOLERANCE)
    yield peer("glum", lambda tol: glum_coef("poisson", X, y, tol, offset), error, TOLERANCE, TOLS)
    yield peer("scikit-learn newton-cholesky", sklearn_coef, error, TOLERANCE, TOLS)


def claim_severity():
    """Gamma on car_claims, 4,624 x 11, from NumPy, against R's coefficients."""
    frame, X, reference = tables.car_claims("severity")
    X, y = np.ascontiguousarray(X, np.float32), frame["claimcst0"].to_numpy(np.float32)
    error, model = largest_difference(reference["coef"][1:]), sl.Linear(sl.losses.Gamma())

    def sklearn_coef(tol):
        return GammaRegressor(alpha=0, solver="newton-cholesky", tol=tol).fit(X, y).coef_

    yield ours("jaxsl", lambda: sl.fit(model, X, y).params.coef, error, TOLERANCE)
    yield peer("glum", lambda tol: glum_coef("gamma", X, y, tol), error, TOLERANCE, TOLS)
    yield peer("scikit-learn newton-cholesky", sklearn_coef, error, TOLERANCE, TOLS)


def many_responses():
    """5,000 Poisson responses on one 500 x 10 X; the peer's loop is timed on the first 100."""
    rng = np.random.default_rng(0)
    X = correlated_columns(rng, 500, 10)
    Y = rng.poisson(np.exp(1 + rng.standard_normal((5000, 10)) @ X.T / 8)).astype(np.float32)
    reference = np.array([glum_coef("poisson", X.astype(float), y, 1e-10) for y in Y[:100]])

    def error(coef):
        return largest_difference(reference)(coef[:100])

    def our_coef(X, y):
        return sl.fit(sl.Linear(sl.losses.Poisson()), X, y).params.coef

    batched, data = jax.jit(jax.vmap(our_coef, (None, 0))), (jnp.asarray(X), jnp.asarray(Y))
    yield ours("jaxsl, vmap", lambda: batched(*data), error, TOLERANCE)
    yield peer(
        "glum loop",
        lambda tol: [glum_coef("poisson", X, y, tol) for y in Y[:100]],
        error,
        TOLERANCE,
        TOLS,
        scale=50,
    )


CASES = [ridge, claim_frequency, claim_severity, many_responses]
