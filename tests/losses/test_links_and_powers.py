"""The binomial's log and identity links, and a Tweedie power that is estimated."""

import warnings

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats

import jaxsl as sl
from jaxsl.losses.families import CompoundPoisson
from tests.support import assert_close, coefficients

LINKS = {"log": sm.families.links.Log(), "identity": sm.families.links.Identity()}


@pytest.mark.slow
@pytest.mark.parametrize("has_offset", [False, True])
@pytest.mark.parametrize("link", LINKS)
def test_risk_ratios_and_differences(link, has_offset, rng, dtype):
    X = rng.uniform(size=(400, 2))
    y = 1.0 * (rng.random(400) < 0.2 + 0.3 * X[:, 0])
    offset = 1.5 * X[:, 1] if has_offset else None
    start = [0.3 if link == "identity" else -1.2, 0, -1.5 * has_offset]
    with warnings.catch_warnings(action="ignore"):
        family = sm.families.Binomial(LINKS[link])
        peer = sm.GLM(y, sm.add_constant(X), family, offset).fit(start, tol=1e-14)
    result = sl.fit(sl.Linear(sl.losses.Binomial(link=link)), X, y, offset=offset)
    table = sl.inference.summary(result, X, y, offset=offset)
    assert_close([coefficients(result), table.se], [peer.params, peer.bse], double=1e-6)
    assert_close(table.log_likelihood, peer.llf)


@pytest.mark.slow
@pytest.mark.parametrize("link", LINKS)
def test_a_best_fit_on_the_boundary_is_not_called_converged(link):
    X, y = np.arange(8.0)[:, None], [0, 0, 1, 0, 1, 1, 1, 1]
    with pytest.warns(sl.ConvergenceWarning):
        result = sl.fit(sl.Linear(sl.losses.Binomial(link=link)), X, y)
    assert not result.info.converged


def log_density(y, mean, power, dispersion, most=400):
    """Straight from the definition: a Poisson count of gamma amounts."""
    rate = mean ** (2 - power) / (dispersion * (2 - power))
    shape, scale = (2 - power) / (power - 1), dispersion * (power - 1) * mean ** (power - 1)
    counts = np.arange(1, most)[:, None]
    terms = stats.poisson.logpmf(counts, rate) + stats.gamma.logpdf(y, counts * shape, scale=scale)
    return np.where(y > 0, special.logsumexp(terms, axis=0), -rate)


@pytest.mark.parametrize(("power", "dispersion"), [(1.1, 1), (1.5, 30), (1.5, 0.01), (1.95, 0.2)])
def test_the_density(power, dispersion, dtype):
    y, mean = np.array([0, 0.01, 1, 2.5, 300]), np.array([1, 0.1, 1.2, 2, 280])
    loss = CompoundPoisson(power=dtype(power), dispersion=dtype(dispersion))
    found = -loss.negative_log_likelihood(np.log(mean).astype(dtype), y.astype(dtype))
    assert_close(found, log_density(y, mean, power, dispersion, 10_000), double=1e-7)


@pytest.mark.slow
def test_the_power_is_that_of_the_greatest_likelihood(rng):
    x = rng.normal(size=300)
    mean = np.exp(1 + x / 2)
    y = rng.gamma(1.5 * rng.poisson(mean**0.6 / 1.2), 0.8 * mean**0.4)

    def loss(theta):
        return -log_density(y, np.exp(theta[0] + theta[1] * x), *theta[2:], most=60).sum()

    peer = optimize.minimize(loss, [1, 0.5, 1.4, 2], method="Nelder-Mead", tol=1e-7)
    model = sl.Linear(sl.losses.Tweedie(power=None))
    result = sl.fit(model, x[:, None], y)
    assert_close(
        [*coefficients(result), result.params.power, result.params.dispersion], peer.x, 1e-3
    )
    table = sl.inference.summary(result, x[:, None], y)
    assert_close([table.log_likelihood, table.aic], [-peer.fun, 2 * peer.fun + 8])
    assert 0 < table.own.se["power"] < 0.05
    with pytest.raises(ValueError, match="rows of one dispersion"):
        sl.fit(model, x[:, None], y, sample_weight=mean, weights="precision")
