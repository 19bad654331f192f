"""GLM fits and their summaries, against R and statsmodels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm

import jaxsl as sl
from jaxsl.inference import summary
from jaxsl.losses import Binomial, Gamma, NegativeBinomial, Poisson, Tweedie
from tests import tables
from tests.support import assert_close, coefficients, column, expected, read_csv


def assert_matches_r(table, reference):
    assert_close((np.asarray(table.coef) - reference["coef"]) / reference["se"], 0, 2e-3, 1e-6)
    # R takes its errors from the weights of its last step but one.
    assert_close(table.se, reference["se"], 1e-4, 1e-6, floor=0)
    assert_close(table.p_value, reference["p"], 5e-3, 1e-4, floor=1e-25)
    for ours, theirs in [
        ("deviance",) * 2,
        ("dispersion",) * 2,
        ("df_residual",) * 2,
        ("log_likelihood", "loglik"),
        ("aic",) * 2,
    ]:
        if reference[theirs] is None:
            assert np.isnan(getattr(table, ours))
        else:
            assert_close(getattr(table, ours), reference[theirs], 3e-5, 1e-7, floor=0)


def test_insurance_poisson_and_quasi_poisson(dtype):
    X, y, offset, reference = tables.insurance()
    result = sl.fit(sl.Linear(Poisson()), X, y, offset=offset)
    assert_close(sl.predict(result, X, offset=offset), reference["poisson"]["fitted"], 1e-5, 1e-9)
    assert_matches_r(summary(result, X, y, offset=offset), reference["poisson"])
    quasi = summary(result, X, y, offset=offset, dispersion="pearson")
    assert_matches_r(quasi, reference["quasipoisson"])


@pytest.mark.parametrize("link", ["inverse", "log"])
def test_clotting_gamma(dtype, link):
    frame = read_csv("clotting/clotting.csv")
    for lot in ("lot1", "lot2"):
        X, y, reference = (
            np.log(frame[["u"]]),
            frame[lot],
            expected("clotting")["R"][f"{lot}_{link}"],
        )
        result = sl.fit(sl.Linear(Gamma(link=link)), X, y)
        assert_matches_r(summary(result, X, y), reference)
        assert_close(summary(result, X, y, cov="HC0").se, reference["se_HC0"], 1e-4, 1e-6, floor=0)


def test_car_claims_frequency_and_severity(dtype):
    frame, X, reference = tables.car_claims("frequency")
    y, offset = frame["numclaims"], np.log(frame["exposure"])
    result = sl.fit(sl.Linear(Poisson()), X, y, offset=offset)
    assert_matches_r(summary(result, X, y, offset=offset), reference)
    frame, X, reference = tables.car_claims("severity")
    result = sl.fit(sl.Linear(Gamma()), X, frame["claimcst0"])
    assert_matches_r(summary(result, X, frame["claimcst0"]), reference)


def simulated(kind):
    rng = np.random.default_rng(0)
    X, weight = rng.normal(size=(80, 2)), rng.integers(1, 9, 80)
    mean = np.exp(X @ [0.5, -0.3])
    y = {
        "proportion": rng.binomial(weight, mean / (1 + mean)) / weight,
        "count": rng.poisson(mean * rng.gamma(2, 1, 80)),
        "amount": mean * rng.gamma(2, 1, 80),
    }[kind]
    return X, y, weight


LINKS = sm.families.links


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "family", "kind"),
    [
        (Binomial(), sm.families.Binomial(), "proportion"),
        (Binomial(link="probit"), sm.families.Binomial(LINKS.Probit()), "proportion"),
        (Binomial(link="cloglog"), sm.families.Binomial(LINKS.CLogLog()), "proportion"),
        (NegativeBinomial(alpha=0.4), sm.families.NegativeBinomial(alpha=0.4), "count"),
        (Tweedie(power=1.4), sm.families.Tweedie(var_power=1.4), "count"),
        (Tweedie(power=3), sm.families.Tweedie(var_power=3), "amount"),
    ],
    ids=["logit", "probit", "cloglog", "negative binomial", "tweedie", "inverse gaussian"],
)
def test_families_match_statsmodels(dtype, loss, family, kind):
    X, y, weight = simulated(kind)
    response = np.c_[y * weight, (1 - y) * weight] if kind == "proportion" else y
    weights = {} if kind == "proportion" else {"freq_weights": weight}
    peer = sm.GLM(response, sm.add_constant(X), family, **weights).fit(
        tol=1e-14, tol_criterion="params"
    )
    result = sl.fit(sl.Linear(loss), X, y, sample_weight=weight)
    meaning = None if kind == "proportion" else "frequency"
    table = summary(result, X, y, sample_weight=weight, weights=meaning)
    assert_close(table.coef, peer.params, 1e-5, 1e-9)
    assert_close(table.se, peer.bse, 2e-5, 1e-8, floor=0)
    assert_close(table.deviance, peer.deviance, 1e-5, 1e-9)
    if not isinstance(loss, Tweedie):
        assert_close(table.log_likelihood, peer.llf, 1e-5, 1e-9)


@pytest.mark.slow
def test_a_tweedie_power_can_be_vmapped_through_its_limits():
    X, y, weight = simulated("amount")

    def fit(loss):
        return sl.fit(sl.Linear(loss), X, y, sample_weight=weight)

    results = jax.vmap(lambda power: fit(Tweedie(power=power)))(jnp.array([1, 2, 0.5]))
    assert results.info.status[2] == sl.Status.INVALID_INPUT
    for result, loss in zip(results[:2], (Poisson(), Gamma()), strict=True):
        assert_close(coefficients(result), coefficients(fit(loss)), 1e-5)


@pytest.mark.parametrize("scale", [1e-8, 1e9])
@pytest.mark.parametrize("loss", [Poisson(), Gamma()], ids=["poisson", "gamma"])
def test_the_scale_of_y_moves_the_intercept_alone(dtype, loss, scale):
    X, y, weight = simulated("amount")
    plain, scaled = (sl.fit(sl.Linear(loss), X, s * y, sample_weight=weight) for s in (1, scale))
    assert_close(
        coefficients(scaled), coefficients(plain) + np.array([np.log(scale), 0, 0]), 1e-5, 1e-10
    )


@pytest.mark.slow
def test_the_inverse_link_finds_its_domain_without_an_intercept(dtype):
    X, y, _ = simulated("amount")
    X, offset = np.c_[np.abs(X[:, 0]) + 0.1, X[:, 1]], -np.linspace(0, 3, 80)
    model = sl.Linear(Gamma(link="inverse"), fit_intercept=False)
    coef = np.asarray(sl.fit(model, X, y, offset=offset).params.coef, float)
    mean = 1 / (X @ coef + offset)
    assert (mean > 0).all()
    newton_step = np.linalg.solve(X.T @ (X * mean[:, None] ** 2), X.T @ (y - mean))
    assert_close(coef - newton_step, coef, 1e-6, 1e-12)


@pytest.mark.slow
def test_a_count_model_with_no_optimum_stops_early_and_alone(dtype):
    X = np.c_[np.arange(8.0), [1, 1, 0, 0, 0, 0, 0, 0]]
    y = jnp.array([[1, 2, 0, 3, 1, 0, 4, 2], [0] * 8, [0, 0, 0, 3, 1, 0, 4, 2]], float)
    info = jax.vmap(lambda y: sl.fit(sl.Linear(Poisson()), X, y))(y).info
    assert info.status.tolist() == [sl.Status.CONVERGED, sl.Status.SEPARATED, sl.Status.SEPARATED]
    assert info.n_iter.max() < 25


@pytest.mark.slow
def test_overflow_in_a_deleted_row_reaches_neither_fit_nor_gradient(dtype):
    X, y, weight = column(0, 1, 2, 3, 1e6), [1, 0, 4, 7, 2], np.array([1, 1, 1, 1, 0.0])
    model = sl.Linear(Poisson())

    def slope(weight, X):
        return sl.fit(model, X, y, sample_weight=weight).params.coef[0]

    value, gradients = jax.jit(jax.value_and_grad(slope, (0, 1)))(weight, X)
    assert_close(
        value,
        sm.Poisson(y[:4], sm.add_constant(X[:4])).fit(disp=False, tol=1e-13).params[1],
        1e-5,
        1e-10,
    )
    params = sl.LinearParams(jnp.ones(1), jnp.zeros(()))
    gradients += (jax.grad(sl.objective, 1)(model, params, X, y, sample_weight=weight),)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


@pytest.mark.parametrize(
    ("loss", "bad"),
    [
        (Poisson(), -1),
        (NegativeBinomial(), -1),
        (Gamma(), 0),
        (Binomial(), 1.5),
        (Tweedie(), -1),
        (Tweedie(power=2), 0),
    ],
    ids=str,
)
def test_a_response_outside_the_support_is_named(loss, bad):
    with pytest.raises(ValueError, match=f"y must be .*, but row 2 is {bad}"):
        sl.fit(sl.Linear(loss), column(0, 1, 2), [0.5, 1, bad])


@pytest.mark.slow
def test_firth_on_the_quasi_separated_case(dtype):
    X, y = column(0, 0, 0, 0, 1, 1, 1), [0, 1, 0, 1, 1, 1, 1]
    result = sl.fit(sl.FirthRegression(), X, y)
    assert_close(coefficients(result), [0, np.log(7)], 1e-5, 1e-10)
    grouped = sl.fit(sl.FirthRegression(Binomial()), column(0, 1), [0.5, 1], sample_weight=[4, 3])
    assert_close(coefficients(grouped), [0, np.log(7)], 1e-5, 1e-10)
    # Each cell gains half a success and half a failure.
    losses = 4 * np.log(2) - 3 * np.log(7 / 8) - np.log((4 / 7 / 4) * (3 / 7 * 7 / 64)) / 2
    assert_close(
        [sl.objective(result.model, result.params, X, y), result.info.objective],
        losses / 7,
        1e-5,
        1e-12,
    )


def test_a_negative_binomial_with_no_dispersion_is_poisson(dtype):
    X, y = column(0, 0, 0, 0, 1, 1, 1), [0, 1, 2, 5, 3, 4, 8]
    result = sl.fit(sl.Linear(NegativeBinomial(alpha=0.0)), X, y)
    assert_close(coefficients(result), np.log([2, 5 / 2]), 1e-5, 1e-10)


def test_firth_on_endometrial(dtype):
    X, reference = (
        read_csv("endometrial/endometrial.csv"),
        expected("endometrial")["R"]["firth_logit"],
    )
    y = X.pop("HG")
    table = summary(sl.fit(sl.FirthRegression(), X, y), X, y)
    assert_close(table.coef, reference["coef"], 2e-5, 1e-7)
    assert_close(table.se, reference["se"], 2e-5, 1e-7, floor=0)
