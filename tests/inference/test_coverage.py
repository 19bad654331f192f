"""On many simulated data sets at once, tests hold their level and intervals cover."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

import jaxsl as sl
from jaxsl import inference

pytestmark = pytest.mark.slow

N_SETS, N_ROWS = 1000, 400
X = np.random.default_rng(0).normal(size=(N_ROWS, 3)).astype(np.float32)
SCORE = 0.5 + 0.6 * X[:, 0]


def assert_rate(events, chance=0.05):
    """Within 3.3 standard errors, which chance alone passes 999 times in 1,000."""
    rates = np.mean(events, axis=0)
    assert np.all(np.abs(rates - chance) < 3.3 * np.sqrt(chance * (1 - chance) / len(events))), (
        rates
    )


def misses(ends, truth):
    return ~((ends[..., 0] < truth) & (truth < ends[..., 1]))


def for_each(analyse, responses):
    return jax.device_get(jax.vmap(analyse)(responses.astype(np.float32)))


def test_a_logistic_regression():
    def analyse(y):
        smaller, larger = (sl.fit(sl.LogisticRegression(), X[:, :k], y) for k in (1, 3))
        tests = (
            inference.compare(smaller, larger, X, y),
            inference.test(larger, X, y, terms=["x1", "x2"]),
        )
        p_values = [*(test.p_value for test in tests), inference.anova(larger, X, y).p_value[2]]
        ratio = inference.delta(larger, X, y, of=lambda fit: sl.predict_proba(fit, X[:1])[0, 1])
        return jnp.array(p_values), inference.effects(larger, X, y).conf_int, ratio.conf_int

    p_values, effects, chance = for_each(
        analyse, np.random.default_rng(1).random((N_SETS, N_ROWS)) < expit(SCORE)
    )
    assert_rate(p_values < 0.05)
    assert_rate(misses(effects, [0.6 * np.mean(expit(SCORE) * expit(-SCORE)), 0, 0]))
    assert_rate(misses(chance, expit(SCORE[0])))


def test_a_negative_binomial_and_the_test_of_its_dispersion():
    rng = np.random.default_rng(2)

    def analyse(y):
        losses = sl.losses.Poisson(), sl.losses.NegativeBinomial(alpha=None)
        fits = [sl.fit(sl.Linear(loss), X, y) for loss in losses]
        table = inference.summary(fits[1], X, y)
        return table.conf_int, table.own.conf_int["alpha"], inference.compare(*fits, X, y).p_value

    means = np.exp(SCORE + 1) * np.ones((N_SETS, 1))
    coef, alpha, _ = for_each(analyse, rng.poisson(means * rng.gamma(2, 0.5, means.shape)))
    assert_rate(misses(coef, [1.5, 0.6, 0, 0]))
    assert_rate(misses(alpha, 0.5))
    # The estimate of alpha is biased low, so on 400 rows this test is conservative.
    assert 0.01 < np.mean(for_each(analyse, rng.poisson(means))[2] < 0.05) < 0.05


def test_an_ordinal_regression():
    def analyse(y):
        result = sl.fit(sl.OrdinalRegression(), X, y, classes=np.arange(3.0))
        return inference.summary(result, X, y).conf_int

    latent = 0.6 * X[:, 0] + np.random.default_rng(3).logistic(size=(N_SETS, N_ROWS))
    assert_rate(misses(for_each(analyse, np.digitize(latent, [-1, 0.5])), [0.6, 0, 0, -1, 0.5]))


def test_zero_inflation():
    def analyse(y):
        result = sl.fit(sl.Linear(sl.losses.ZeroInflated(sl.losses.Poisson())), X[:, :1], y)
        return inference.summary(result, X[:, :1], y).conf_int

    rng = np.random.default_rng(4)
    y = rng.poisson(np.exp(SCORE + 1), (N_SETS, N_ROWS)) * (
        rng.random((N_SETS, N_ROWS)) > expit(-1)
    )
    assert_rate(misses(for_each(analyse, y), [[1.5, -1], [0.6, 0]]))


def test_quantiles_smoothers_and_two_way_clusters():
    rng = np.random.default_rng(5)
    groups = np.divmod(np.arange(N_ROWS), 20)
    x = X[:, :1]

    def analyse(y):
        median = inference.summary(sl.fit(sl.Linear(sl.losses.Absolute()), x, y), x, y)
        smooth = sl.fit(sl.LocalRegression(span=0.5), x, y)
        band = inference.confidence_interval(smooth, x, y, np.zeros((1, 1)))
        return median.conf_int, jnp.stack([band.lower, band.upper], axis=-1)

    median, band = for_each(analyse, SCORE + rng.normal(size=(N_SETS // 2, N_ROWS)))
    assert_rate(misses(median, [0.5, 0.6]))
    assert_rate(misses(band, 0.5))

    def clustered(y):
        result = sl.fit(sl.LinearRegression(), x, y)
        return inference.summary(result, x, y, cov="cluster", groups=groups).conf_int[0]

    shocks = sum(rng.normal(size=(N_SETS, 20))[:, way] for way in groups)
    assert_rate(misses(for_each(clustered, SCORE + shocks + rng.normal(size=shocks.shape)), 0.5))
