import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

import jaxsl as sl
from jaxsl.inference import confidence_interval, covariance, prediction_interval, summary
from jaxsl.inference.student import critical_value, two_sided_p
from tests import tables
from tests.support import assert_close, column, expected

RNG = np.random.default_rng(0)
X, WEIGHT = RNG.normal(size=(40, 2)) + 3, RNG.integers(0, 4, 40)
Y = X @ [1, 0.2] + X[:, 0] * RNG.normal(size=40) / 3
DESIGN, LIVE, REPEATS = sm.add_constant(X), WEIGHT > 0, np.repeat(np.arange(40), WEIGHT)
GROUPS = np.array(list("abcdefgh"))[np.arange(40) % 8]
OLS = sl.LinearRegression()


def test_prostate_matches_r(dtype):
    X, y, _, _ = tables.prostate()
    result, reference = sl.fit(OLS, X, y), expected("prostate")["R"]["ls"]
    table = summary(result, X, y)
    assert table.names == ("intercept", *X.columns)
    assert_close(table.statistic, reference["t"], 1e-5, 1e-12)
    figures = [table.dispersion**0.5, table.r_squared, table.log_likelihood]
    assert_close(
        figures, [reference[name] for name in ("sigma", "r_squared", "loglik")], 1e-5, 1e-12
    )
    assert_close(table.noise_variance, reference["sigma"] ** 2 * 58 / 67, 1e-5, 1e-12)
    assert_close(summary(result, X, y, cov="HC3").se, reference["se_HC3"], 1e-5, 1e-12, floor=0)


def test_a_summary_names_the_kind_of_weights_only_if_there_are_some():
    plain = summary(sl.fit(OLS, X, Y), X, Y)
    weighted = summary(
        sl.fit(OLS, X, Y, sample_weight=WEIGHT, weights="frequency"), X, Y, sample_weight=WEIGHT
    )
    assert str(plain).endswith("classical errors from the expected information")
    assert str(weighted).endswith("expected information, with frequency weights")
    # Even weights would leave the fit as it is, but they are not what it was fitted to.
    with pytest.raises(ValueError, match="total weight 40, and these are 40 rows of total"):
        summary(sl.fit(OLS, X, Y), X, Y, sample_weight=np.full(len(Y), 3), weights="frequency")


def test_saheart_matches_r_and_prints(dtype):
    X, y, reference = tables.saheart()
    table = summary(sl.fit(sl.LogisticRegression(), X, y), X[X.columns[::-1]], y)
    assert_close(table.se, reference["se"], 2e-5, 1e-7, floor=0)
    assert_close(table.p_value, reference["p"], 1e-3, 1e-6, floor=0)
    assert_close(table.aic, reference["aic"], 1e-5, 1e-10)
    lines = str(table).splitlines()
    lines = lines[lines.index("") + 1 :]
    assert lines[0].split()[:4] == ["coef", "se", "z", "p"]
    assert lines[5].split()[:3] == ["famhistPresent", "0.93919", "0.2249"]
    assert "expected information" in lines[-1]


@pytest.mark.slow
def test_the_small_cases_on_robust_errors_and_weights(dtype):
    X, y = column(0, 1, 2, 3, 4, 10), [1, 0, 3, 2, 6, 9]
    errors = [
        summary(sl.fit(OLS, X, y), X, y, cov=cov).se[1]
        for cov in ("classical", "HC0", "HC1", "HC3")
    ]
    assert_close(errors, [0.1775292, 0.0757110, 0.0927266, 0.3270878], 3e-6, 1e-7)
    X, y, rows = column(*range(6)), [0, 0, 1, 0, 1, 1], {"sample_weight": [3, 1, 1, 4, 0, 1]}
    rows["weights"] = "frequency"
    table = summary(sl.fit(sl.LogisticRegression(), X, y, **rows), X, y, **rows)
    assert_close(table.se, [2.5066502, 0.7720798], 3e-6, 1e-7)


@pytest.mark.parametrize("cov", ["classical", "HC2", "cluster"])
@pytest.mark.parametrize("weights", ["frequency", "precision"])
def test_both_kinds_of_weight_match_statsmodels(dtype, weights, cov):
    rows = REPEATS if weights == "frequency" else LIVE
    model = sm.WLS(Y[rows], DESIGN[rows], 1.0 if weights == "frequency" else WEIGHT[rows])
    clusters = (
        {"groups": np.unique(GROUPS, return_inverse=True)[1][rows]} if cov == "cluster" else None
    )
    peer = model.fit(cov_type=cov.replace("classical", "nonrobust"), cov_kwds=clusters, use_t=True)
    y, groups = np.where(LIVE, Y, np.nan), GROUPS if clusters else None
    result = sl.fit(OLS, X, y, sample_weight=WEIGHT)
    table = summary(
        result, X, y, sample_weight=WEIGHT, weights=weights, cov=cov, groups=groups, level=0.9
    )
    assert_close(table.conf_int, peer.conf_int(0.1), 2e-5, 1e-10)
    assert_close(table.p_value, peer.pvalues, 1e-3, 1e-9, floor=0)
    assert_close([table.aic, table.r_squared], [peer.aic + 2, peer.rsquared], 1e-5, 1e-12)


def test_a_penalty_shrinks_the_errors_and_the_degrees_of_freedom_of_each_output(dtype):
    outputs, gram = np.c_[Y, -2 * Y], DESIGN.T @ DESIGN
    inverse = np.linalg.inv(gram + np.diag([0, 40 * 0.5, 40 * 0.5]))
    variance = np.sum((Y - DESIGN @ inverse @ DESIGN.T @ Y) ** 2) / (40 - np.trace(inverse @ gram))
    matrices = covariance(sl.fit(OLS.replace(l2=0.5), X, outputs), X, outputs)
    assert_close(
        matrices,
        (variance * inverse @ gram @ inverse)[:, :, None] * [1, 4],
        2e-5,
        1e-12,
        floor=0.01,
    )


@pytest.mark.slow
def test_observed_and_expected_information_differ_for_probit(dtype):
    y = Y > 3.5
    result = sl.fit(sl.ProbitRegression(), X, y)
    observed = sm.Probit(y, DESIGN).fit(tol=1e-13, disp=False)
    fisher = sm.GLM(y, DESIGN, sm.families.Binomial(sm.families.links.Probit())).fit(tol=1e-14)
    assert_close(
        summary(result, X, y, information="observed").se, observed.bse, 2e-5, 1e-9, floor=0
    )
    assert_close(summary(result, X, y).se, fisher.bse, 2e-5, 1e-7, floor=0)
    interval = confidence_interval(result, X, y, X[:3])
    desired = fisher.get_prediction(DESIGN[:3]).conf_int()
    assert_close(np.c_[interval.lower, interval.upper], desired, 2e-5, 1e-7)


@pytest.mark.slow
def test_softmax_contrasts_match_a_reference_class_fit(dtype):
    y = np.digitize(Y, [3, 4.2])
    matrix = covariance(sl.fit(sl.SoftmaxRegression(), X, y), X, y)
    contrasts = np.array([[-1, 1, 0], [-1, 0, 1]])
    ours = np.einsum("ak,ikjl,bl->aibj", contrasts, matrix, contrasts).reshape(6, 6)
    assert_close(ours, sm.MNLogit(y, DESIGN).fit(tol=1e-13, disp=False).cov_params(), 1e-4, 1e-9)


@pytest.mark.slow
def test_no_test_for_a_coefficient_that_is_not_identified(dtype):
    g = np.arange(40) % 2
    trap = np.c_[g, 1 - g, X[:, 0]]
    result = sl.fit(OLS, trap, Y)
    table, peer = summary(result, trap, Y), sm.OLS(Y, trap).fit()
    assert table.rank == 3
    assert np.isnan(table.p_value[:3]).all()
    assert str(table).count("not identified") == 3
    assert_close(table.se[3], peer.bse[2], 1e-5, 1e-12)
    interval = prediction_interval(result, trap, Y, [[1, 0, 5], [1, 1, 5]])
    desired = peer.get_prediction([[1, 0, 5]]).conf_int(obs=True)[0]
    assert_close([interval.lower[0], interval.upper[0]], desired, 1e-5, 1e-10)
    assert np.isnan(interval.lower[1])


@pytest.mark.slow
def test_a_failed_fit_gets_no_tests():
    y = X[:, 0] > 3
    with pytest.warns(sl.SeparationWarning):
        result = sl.fit(sl.LogisticRegression(), X, y)
    assert str(summary(result, X, y)).count("no test: the fit is SEPARATED") == 3


@pytest.mark.slow
def test_intervals_cover_95_percent():
    n_fits, truth, new = 4000, np.array([0.3, 0.5, -0.5]), np.array([[4.0, 2.0]])
    rng = np.random.default_rng(1)
    tall = np.tile(X, (5, 1))
    mean, new_mean = truth[0] + tall @ truth[1:], truth[0] + new[0] @ truth[1:]

    def covers(y, new_y, count):
        result = sl.fit(OLS, X[:8], y)
        poisson = sl.fit(sl.Linear(sl.losses.Poisson()), tall, count)
        ends = jnp.vstack(
            [summary(result, X[:8], y).conf_int, summary(poisson, tall, count).conf_int]
        )
        interval = prediction_interval(result, X[:8], y, new)
        ends = jnp.vstack([ends, jnp.r_[interval.lower, interval.upper]])
        goal = jnp.r_[truth, truth, new_y]
        return (ends[:, 0] <= goal) & (goal <= ends[:, 1])

    draws = (
        rng.normal(mean[:8], 2, (n_fits, 8)),
        rng.normal(new_mean, 2, n_fits),
        rng.poisson(np.exp(mean), (n_fits, 200)),
    )
    coverage = jax.jit(jax.vmap(covers))(*draws).mean(axis=0)
    assert np.abs(coverage - 0.95).max() < 3.5 * np.sqrt(0.95 * 0.05 / n_fits)


@pytest.mark.slow
def test_a_batch_of_fits_and_a_derivative_of_an_error():
    def error(l2):
        return summary(sl.fit(OLS.replace(l2=l2), X, Y), X, Y).se[1]

    batch = summary(
        jax.vmap(lambda l2: sl.fit(OLS.replace(l2=l2), X, Y))(jnp.array([0.09, 0.11])), X, Y
    )
    assert batch.conf_int.shape == (2, 3, 2)
    assert_close(
        jax.jit(jax.grad(error))(0.1), (batch.se[1, 1] - batch.se[0, 1]) / 0.02, 1e-2, floor=0
    )


def test_students_t_matches_scipy(dtype):
    df = np.array([1, 2.5, 7, 39, 41, 500, 2999, 3001, 1e7, np.inf])[:, None]
    t, level = np.array([[0, 1e-4, 0.7, 2, 6]]), np.array([[0.1, 0.5, 0.95, 0.999]])
    assert_close(two_sided_p(t, df), 2 * stats.t.sf(t, df), 1e-4, 1e-10, floor=0)
    assert_close(critical_value(level, df), stats.t.ppf((1 + level) / 2, df), 1e-4, 1e-10, floor=0)


def test_mistakes_are_named():
    plain, weighted = sl.fit(OLS, X, Y), sl.fit(OLS, X, Y, sample_weight=WEIGHT)
    with pytest.raises(ValueError, match="fitted with weights"):
        summary(weighted, X, Y)
    with pytest.raises(ValueError, match="not the rows that gave"):
        summary(plain, X, Y[::-1])
    with pytest.raises(ValueError, match="cov must be one of"):
        summary(plain, X, Y, cov="hc3")
    with pytest.raises(ValueError, match="go together"):
        summary(plain, X, Y, cov="cluster")
    with pytest.raises(ValueError, match="level must be between 0 and 1"):
        summary(plain, X, Y, level=95)
