import jax
import numpy as np
import pytest
from scipy import integrate, special, stats

import jaxsl as sl
from jaxsl.inference import laplace
from tests.support import assert_close

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 2)) + 1
Y = X @ [1, -1] + RNG.normal(size=60)
DESIGN = np.c_[np.ones(60), X]


def test_it_is_exact_for_gaussian_noise(dtype):
    noise, prior = 0.7, np.array([2.0, 5.0])
    result = sl.fit(sl.LinearRegression(l2=prior * noise / 60), X, Y)
    posterior = laplace(result, X, Y, dispersion=noise)
    covariance = np.linalg.inv(DESIGN.T @ DESIGN / noise + np.diag([0, *prior]))
    assert_close(posterior.covariance, covariance, 1e-5, 1e-12, floor=0.01)
    marginal = stats.multivariate_normal(cov=noise * np.eye(60) + (X / prior) @ X.T)
    evidence, _ = integrate.quad(
        lambda level: marginal.pdf(Y - level), -6, 6, epsabs=0, epsrel=1e-12
    )
    assert_close(posterior.log_evidence, np.log(evidence), 1e-5, 1e-10)

    draws = posterior.sample(jax.random.key(0), 40_000)
    white = (np.c_[draws.intercept, draws.coef] - np.asarray(posterior.mean)) @ np.linalg.cholesky(
        np.linalg.inv(covariance)
    )
    assert np.abs(white.T @ white / 40_000 - np.eye(3)).max() < 0.03


@pytest.mark.slow
def test_logistic_probabilities_and_evidence_and_their_softmax_twins(dtype):
    y, query = Y > 0, np.array([[4.0, -1.0]])
    posterior = laplace(sl.fit(sl.LogisticRegression(l2=0.02), X, y), X, y)
    mean, row = np.asarray(posterior.mean, float), np.r_[1, query[0]]
    p, precision = special.expit(DESIGN @ mean), 0.02 * 60
    hessian = DESIGN.T @ (DESIGN * (p * (1 - p))[:, None]) + np.diag([0, precision, precision])
    log_joint = (
        stats.bernoulli.logpmf(y, p).sum() + stats.norm.logpdf(mean[1:], 0, precision**-0.5).sum()
    )
    evidence = log_joint - np.linalg.slogdet(hessian / (2 * np.pi))[1] / 2
    assert_close(posterior.log_evidence, evidence, 1e-5, 1e-10)
    chance = stats.norm(row @ mean, np.sqrt(row @ np.linalg.solve(hessian, row))).expect(
        special.expit
    )
    assert_close(posterior.predict_proba(query), [[1 - chance, chance]], 1e-5, 1e-8)

    # The difference of two classes' coefficients has twice the prior variance of each.
    twin = laplace(sl.fit(sl.SoftmaxRegression(l2=0.04), X, y), X, y)
    assert_close(twin.log_evidence, evidence - np.log(2) / 2, 1e-5, 1e-10)
    averaged = twin.predict_proba(query, key=jax.random.key(0), n_draws=20_000)
    assert abs(averaged[0, 1] - chance) < 0.002
