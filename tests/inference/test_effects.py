import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import jaxsl as sl
from jaxsl.inference import confidence_interval, covariance, delta, effects, summary
from tests import tables
from tests.support import assert_close, with_formula

OLS = sl.LinearRegression()
LOGISTIC = sl.LogisticRegression()
POISSON = sl.Linear(sl.losses.Poisson())
RNG = np.random.default_rng(0)
X = np.column_stack([RNG.normal(size=300), RNG.random(300) < 0.4, RNG.normal(size=300) + 5])
SIGNAL = X @ [1, 1, -0.5] + 2 + RNG.logistic(size=300)
FRAME = pd.DataFrame({"x": X[:, 0], "z": X[:, 2], "a": RNG.choice(list("pqr"), 300)})
WEIGHT = RNG.integers(0, 3, 300)


@pytest.mark.slow
@pytest.mark.parametrize("discrete", [True, False])
@pytest.mark.parametrize("name", ["Logit", "Probit", "Poisson"])
def test_effects_match_statsmodels(dtype, name, discrete):
    model = {"Logit": LOGISTIC, "Probit": sl.ProbitRegression(), "Poisson": POISSON}[name]
    y = np.floor(SIGNAL.clip(0)) if name == "Poisson" else SIGNAL > 0
    table = effects(sl.fit(model, X, y), X, y, discrete=discrete, information="observed")
    peer = getattr(sm, name)(y, sm.add_constant(X)).fit(disp=0).get_margeff(dummy=discrete)
    assert_close(table.estimate, peer.margeff, 2e-5, 1e-7, floor=0)
    assert_close(table.se, peer.margeff_se, 2e-5, 1e-6, floor=0)
    assert_close(table.conf_int, peer.conf_int(), 2e-5, 1e-6)


@pytest.mark.slow
def test_each_class_has_its_effects(dtype):
    y = np.digitize(SIGNAL, [-1, 1])
    table = effects(sl.fit(sl.SoftmaxRegression(), X, y), X, y, discrete=False)
    peer = sm.MNLogit(y, sm.add_constant(X)).fit(disp=0).get_margeff()
    assert_close(table.estimate, peer.margeff, 1e-5, 1e-7)
    assert_close(table.se, peer.margeff_se, 5e-5, 1e-6, floor=0)
    assert table.to_frame()["class"].tolist() == [0, 1, 2] * 3


def by_differences(predict, params, covariance, pairs):
    def average(params):
        return np.array(
            [(predict(params, a) - predict(params, b)).mean(0) / h for a, b, h in pairs]
        )

    slopes = sm.tools.numdiff.approx_fprime(
        params, lambda p: average(p).ravel(), 1e-4, centered=True
    )
    return average(params), np.sqrt(np.diag(slopes @ covariance @ slopes.T))


@pytest.mark.slow
def test_effects_pass_through_a_formula_and_weights_are_repeats(dtype):
    y = (SIGNAL > 0).astype(int)
    frame = FRAME.assign(z=FRAME["z"].where(WEIGHT > 0, -1))
    result = sl.fit(
        with_formula("spline(x, 3) + log(z) * a", LOGISTIC), frame, y, sample_weight=WEIGHT
    )
    table = effects(result, frame, y, sample_weight=WEIGHT, weights="frequency")
    assert table.names == ("x", "z", "a[q]", "a[r]")

    rows = FRAME.assign(y=y).loc[FRAME.index.repeat(WEIGHT)]
    knots = np.quantile(rows["x"], [0, 1 / 3, 2 / 3, 1])
    bounds = f"lower_bound={knots[0]}, upper_bound={knots[3]}"
    spline = f"cr(x, knots={knots[1:3].tolist()}, {bounds}, constraints='center')"
    peer = smf.logit(f"y ~ {spline} + np.log(z) * a", rows).fit(disp=0, tol=1e-12)
    pairs = [
        (rows.assign(**{c: rows[c] + 1e-4}), rows.assign(**{c: rows[c] - 1e-4}), 2e-4) for c in "xz"
    ]
    pairs += [(rows.assign(a=level), rows.assign(a="p"), 1) for level in "qr"]
    pairs = [
        (*(peer._transform_predict_exog(side)[0] for side in pair[:2]), pair[2]) for pair in pairs
    ]
    estimate, se = by_differences(
        peer.model.predict, peer.params.to_numpy(), peer.cov_params(), pairs
    )
    assert_close(table.estimate, estimate, 1e-5, 1e-7)
    assert_close(table.se, se, 1e-4, 1e-5, floor=0)


@pytest.mark.slow
def test_ordinal_effects_allow_for_the_cutpoints(dtype):
    y = np.digitize(SIGNAL, [-1, 1])
    result = sl.fit(sl.OrdinalRegression(), X, y)

    def chances(params, X):
        below = 1 / (1 + np.exp((X @ params[:3])[:, None] - params[3:]))
        return np.diff(below, prepend=0, append=1)

    step = 1e-4 * np.eye(3)
    pairs = [(X + step[j], X - step[j], 2e-4) for j in range(3)]
    pairs[1] = (X * [1, 0, 1] + [0, 1, 0], X * [1, 0, 1], 1)
    params = np.asarray(summary(result, X, y).coef, float)
    estimate, se = by_differences(chances, params, np.asarray(covariance(result, X, y)), pairs)
    table = effects(result, X, y)
    assert_close(table.estimate, estimate, 1e-5, 1e-7)
    assert_close(table.se.ravel(), se, 2e-4, 1e-5, floor=0)


@pytest.mark.slow
def test_levels_held_as_codes_have_the_same_effects(monkeypatch):
    y = np.floor(SIGNAL.clip(0))
    desired = effects(sl.fit(POISSON, FRAME, y), FRAME, y)
    monkeypatch.setattr("jaxsl.inputs.frames.is_worth_coding", lambda *_: True)
    found = effects(sl.fit(POISSON, FRAME, y), FRAME, y)
    np.testing.assert_allclose([found.estimate, found.se], [desired.estimate, desired.se], 1e-4)


@pytest.mark.slow
def test_absorbed_effects_give_errors_only_where_they_cancel():
    y = np.floor(SIGNAL.clip(0))
    result = sl.fit(with_formula("x + z | a", OLS), FRAME, y)
    table = effects(result, FRAME, y)
    assert table.names == ("x", "z")
    np.testing.assert_allclose(table.se, summary(result, FRAME, y).se, 1e-4)
    assert np.isnan(
        effects(sl.fit(with_formula("x + z | a", POISSON), FRAME, y), FRAME, y).se
    ).all()


@pytest.mark.slow
def test_no_array_has_rows_by_columns_by_columns():
    X = jax.ShapeDtypeStruct((200_000, 50), np.float32)
    y = jax.ShapeDtypeStruct((200_000,), np.int32)
    result = jax.eval_shape(sl.fit, LOGISTIC, X, y)
    memory = jax.jit(effects).lower(result, X, y).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2 * X.size * 4


def test_the_errors_of_predictions_match_r(dtype):
    X, y, recorded = tables.prestige()
    recorded = recorded["formula"]
    result = sl.fit(with_formula("spline(education, 3) + log(income) * type", OLS), X, y)
    new = pd.DataFrame(recorded["new"])
    found = delta(result, X, y, of=lambda fit: sl.predict(fit, new))
    assert_close(found.estimate, recorded["predicted"], 2e-5, 1e-10)
    assert_close(found.se, recorded["predicted_se"], 5e-5, 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("model", [OLS, sl.PolynomialRegression(3)])
def test_delta_keeps_its_digits_on_off_centre_columns(model):
    years = X[:, :1] + 1e5
    result = sl.fit(model, years, SIGNAL)
    found = delta(result, years, SIGNAL, of=lambda fit: sl.predict(fit, years[:3]), cov="HC3")
    design = np.vander(X[:, 0], 1 + len(result.params.coef))
    desired = sm.OLS(SIGNAL, design).fit(cov_type="HC3").get_prediction(design[:3]).se_mean
    np.testing.assert_allclose(found.se, desired, 1e-4)
    band = confidence_interval(result, years, SIGNAL, years[:3], cov="HC3")
    np.testing.assert_allclose(found.conf_int[:, 1], band.upper, 1e-5)


def ratios(fit):
    return {"ratio": fit.params.coef[0] / fit.params.coef[1], "odds": jnp.exp(fit.params.coef)}


@pytest.mark.slow
def test_delta_takes_any_pytree_and_a_batch(dtype):
    y = SIGNAL > 0
    batch = jax.vmap(lambda l2: sl.fit(sl.LogisticRegression(l2=l2), X, y))(jnp.array([0.0, 0.1]))
    found = delta(batch, X, y, of=ratios)
    peer = sm.Logit(y, sm.add_constant(X)).fit(disp=0)
    _, a, b, _ = peer.params
    slopes = np.array([0, 1 / b, -a / b**2, 0])
    assert_close(found.se["ratio"][0], np.sqrt(slopes @ peer.cov_params() @ slopes), 2e-5, floor=0)
    assert found.conf_int["odds"].shape == (2, 3, 2)
    assert found.to_frame()["term"].tolist()[:4] == ["odds[0]", "odds[1]", "odds[2]", "ratio"]

    table = summary(batch[0], X, y).exp()
    assert_close(table.se[1:], found.se["odds"][0], 2e-5, floor=0)
    assert_close(table.conf_int, np.exp(peer.conf_int()), 5e-5, floor=0)
    assert_close(table.p_value, peer.pvalues, 1e-3, 1e-6, floor=0)
    assert "exp(coef)" in str(table)


@pytest.mark.slow
def test_a_function_that_is_not_identified_has_no_error():
    twice = np.column_stack([X, X[:, 0]])
    result = sl.fit(OLS, twice, SIGNAL)
    found = delta(
        result, twice, SIGNAL, of=lambda fit: [fit.params.coef[0], fit.params.coef[::3].sum()]
    )
    assert np.isnan(found.se[0])
    np.testing.assert_allclose(found.se[1], summary(sl.fit(OLS, X, SIGNAL), X, SIGNAL).se[1], 1e-4)
