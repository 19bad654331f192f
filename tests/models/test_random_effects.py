"""Random effects, against lme4's answers, closed forms and statsmodels."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.formula.api import mixedlm

import jaxsl as sl
from jaxsl import inference
from tests.support import assert_close, expected, largest_array, read_csv

LINEAR = sl.LinearRegression()
SLOPES = "y ~ x + (1 + x | g)"


def table(seed=0, n_groups=12, size=6):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(n_groups), size)
    x = rng.normal(size=len(g))
    effects = rng.normal(size=(n_groups, 2)) @ [[2, 0.5], [0, 1]]
    y = 1 + x + effects[g, 0] + x * effects[g, 1] + rng.normal(size=len(g))
    return pd.DataFrame({"g": [f"g{k}" for k in g], "h": g // 3, "x": x, "y": y})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("sleepstudy_intercepts", "Reaction ~ Days + (1 | Subject)"),
        ("sleepstudy_slopes", "Reaction ~ Days + (1 + Days | Subject)"),
        ("penicillin", "diameter ~ 1 + (1 | plate) + (1 | sample)"),
        ("cbpp", "I(incidence / size) ~ C(period) + (1 | herd)"),
        ("insteval", "y ~ service + (1 | s) + (1 | d) + (1 | dept)"),
    ],
)
def test_it_agrees_with_lme4(name, formula):
    frame, theirs = read_csv(f"mixed/{name.partition('_')[0]}.csv"), expected("mixed")[name]
    if name == "cbpp":
        result = sl.fit(sl.Linear(sl.losses.Binomial()), frame, formula, sample_weight="size")
    else:
        result = sl.fit(LINEAR, frame, formula)
    found = inference.summary(result, frame)
    # glmer stops its inner iteration early, which shows in its errors.
    tolerance = 0.015 if name == "cbpp" else 1e-3
    assert np.abs((found.coef - np.array([*theirs["fixed"].values()])) / found.se).max() < 0.005
    np.testing.assert_allclose(found.se, np.ravel(theirs["fixed_se"]), tolerance)
    np.testing.assert_allclose(sl.predict(result, frame[:5]), theirs["first_fitted"], 1e-3)
    np.testing.assert_allclose(found.log_likelihood, theirs["log_likelihood"], 1e-5)
    for each in theirs["spread"]:
        if each["grp"] == "Residual":
            ours = np.sqrt(found.dispersion)
        elif "var2" in each:
            ours = found.random.correlation[each["grp"]][0, 1]
        else:
            ours = found.random.sd[each["grp"]][int(each["var1"] != "(Intercept)")]
        np.testing.assert_allclose(ours, each["sdcor"], 1e-3)


@given(st.integers(0, 2**16), st.sampled_from([0.0, 0.3, 1.0, 1000.0]))
def test_a_balanced_design_has_the_analysis_of_variances_answer(seed, sd):
    rng = np.random.default_rng(seed)
    y = sd * rng.normal(size=(8, 1)) + rng.normal(size=(8, 5))
    frame = pd.DataFrame({"g": np.repeat(np.arange(8), 5), "y": y.ravel()})
    farms = sl.fit(LINEAR, frame, "y ~ (1 | g)").params.random["g"]
    within, between = y.var(axis=1, ddof=1).mean(), 5 * y.mean(axis=1).var(ddof=1)
    variance = max(0, between - within) / 5
    assert_close(farms.sd[0] ** 2, variance, 2e-3)
    shrunk = 5 * variance / between * (y.mean(axis=1) - y.mean())
    assert_close(farms.effects[:, 0], shrunk, 2e-3)
    assert farms.sd[0] == 0 or between > 0.9 * within


@pytest.mark.slow
def test_a_balanced_design_has_the_exact_t_test_and_posterior(dtype):
    frame = table().assign(arm=lambda f: f["h"] % 2)
    result = sl.fit(LINEAR, frame, "y ~ arm + (1 | g)")
    means = frame.groupby("g")[["arm", "y"]].mean()
    peer = scipy.stats.ttest_ind(*(means["y"][means["arm"] == arm] for arm in (1, 0)))
    found = inference.summary(result, frame)
    assert_close(
        [found.statistic[1], found.df[1], found.p_value[1]],
        [peer.statistic, 10, peer.pvalue],
        1e-3,
        1e-5,
    )

    design = np.c_[np.ones(len(frame)), frame["arm"], pd.get_dummies(frame["g"])].astype(float)
    variance = float(found.random.sd["g"][0]) ** 2
    prior = np.diag(np.r_[0, 0, np.full(12, 1 / variance)])
    covariance = np.linalg.inv(design.T @ design / float(found.dispersion) + prior)
    effects = inference.random_effects(result, frame)
    assert effects.names[:3] == ("g[g0]", "g[g1]", "g[g10]")
    assert_close(effects.se, np.sqrt(np.diag(covariance))[2:], double=1e-6)

    new = pd.DataFrame({"g": ["g0", "new"], "arm": [0, 1]})
    rows, reach = np.array([design[0], np.r_[1, 1, np.zeros(12)]]), scipy.stats.t.ppf(0.975, 10)
    of_mean = np.diag(rows @ covariance @ rows.T)
    band = inference.confidence_interval(result, frame, new)
    assert_close(band.upper - band.mean, reach * np.sqrt(of_mean), 1e-3, 1e-5)
    band = inference.prediction_interval(result, frame, new)
    total = of_mean + float(found.dispersion) + np.array([0, variance])
    assert_close(band.upper - band.mean, reach * np.sqrt(total), 1e-3, 1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.ConvergenceWarning")
def test_nested_factors_agree_with_statsmodels():
    frame = table(n_groups=30).assign(class_=lambda f: np.arange(len(f)) // 6 % 3)
    frame["y"] += 3 * np.sin(frame["h"])
    peer = mixedlm("y ~ x", frame, "1", {"c": "0 + C(class_)"}, groups="h").fit(
        method="bfgs", gtol=1e-9
    )
    result = sl.fit(LINEAR, frame, "y ~ x + (1 | h/class_)")
    random = result.params.random
    assert_close(
        [random["h"].sd[0] ** 2, random["h:class_"].sd[0] ** 2],
        [peer.cov_re.iloc[0, 0], peer.vcomp[0]],
        1e-3,
    )
    assert_close(-result.info.objective * len(frame), peer.llf)
    new = pd.DataFrame({"x": 0.0, "h": [0, 99], "class_": [7, 0]})
    assert_close(sl.predict(result, new) - result.params.intercept, [random["h"].effects[0, 0], 0])


@pytest.mark.slow
def test_answers_do_not_depend_on_units_origins_order_or_deleted_rows():
    frame = table()
    desired = sl.predict(sl.fit(LINEAR, frame, SLOPES), frame)
    moved = frame.assign(x=1.7e9 + 3600 * frame["x"], y=1e6 + 1e3 * frame["y"], w=1.0)
    junk = pd.DataFrame({"g": ["other", None], "x": [np.nan, 1e30], "y": [1e30, np.nan], "w": 0.0})
    shuffled = pd.concat([junk, moved.sample(frac=1, random_state=0)], ignore_index=True)
    result = sl.fit(LINEAR, shuffled, SLOPES, sample_weight="w")
    assert_close((np.float64(sl.predict(result, moved)) - 1e6) / 1e3, desired, 1e-3)
    assert np.isfinite(inference.summary(result, shuffled).se).all()


@pytest.mark.slow
def test_the_kind_of_weights_is_asked_for_and_used():
    frame = table().assign(w=np.arange(72) % 3 + 1)
    with pytest.raises(ValueError, match="Say what sample_weight means"):
        sl.fit(LINEAR, frame, SLOPES, sample_weight="w")

    def sd(frame, **options):
        return sl.fit(LINEAR, frame, SLOPES, **options).params.random["g"].sd

    repeated = frame.loc[frame.index.repeat(frame["w"])].reset_index()
    assert_close(sd(frame, sample_weight="w", weights="frequency"), sd(repeated), 1e-3)
    scaled = (sd(frame, sample_weight=k * frame["w"], weights="precision") for k in (1, 1000))
    assert_close(*scaled, 1e-3)


@pytest.mark.slow
def test_an_unseen_group_is_at_the_mean_and_no_fold_learns_from_its_own():
    frame = table()
    result = sl.fit(LINEAR, frame, SLOPES)
    new = pd.DataFrame({"g": ["g3", "elsewhere"], "x": 2.0, "y": 0.0})
    fixed = result.params.intercept + 2 * result.params.coef[0]
    own = result.params.random["g"].effects[5] @ np.array([1.0, 2.0])
    assert_close(sl.predict(result, new), [fixed + own, fixed])
    assert_close(sl.predict(result, new, unseen="average"), [fixed + own, fixed])
    assert np.isnan(sl.predict(result, new, unseen="nan")).tolist() == [False, True]
    assert np.isfinite(sl.score(result, new, metric=sl.metrics.mean_squared_error))
    with pytest.raises(ValueError, match="Spell it 'g3'"):
        sl.predict(result, new.assign(g="G3"))

    splits = sl.selection.group_kfold(frame["g"], 3)
    held_out = np.asarray(splits.test[0]) > 0
    apart = sl.predict(sl.fit(LINEAR, frame[~held_out], SLOPES), frame[held_out])
    assert_close(
        sl.selection.cross_predict(LINEAR, frame, SLOPES, splits).prediction[held_out], apart, 1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss", [sl.losses.Squared(), sl.losses.Poisson()], ids=["reml", "laplace"]
)
def test_a_batch_is_a_loop_and_gradients_match_finite_differences(loss):
    frame = table()
    y = np.float32(np.round(np.exp(frame["y"].to_numpy() / 4)))
    direction = np.float32(np.cos(np.arange(len(y))) ** 2)

    model = sl.Pipeline([sl.features.Formula("x + (1 | g)")], sl.Linear(loss))

    def outcome(step):
        params = sl.fit(model, frame, y + step * direction).params
        return params.random["g"].sd[0] + params.coef[0] + params.random["g"].effects[0, 0]

    around = jax.vmap(outcome)(np.float32([0.48, 0.5, 0.52, np.nan]))
    value, slope = jax.value_and_grad(outcome)(0.5)
    assert np.isnan(around[3])
    assert_close(around[1], value)
    np.testing.assert_allclose(slope, (around[2] - around[0]) / 0.04, 5e-3)


@pytest.mark.slow
def test_compare_tests_a_variance_and_refuses_reml_fits_of_other_fixed_effects():
    frame = read_csv("mixed/sleepstudy.csv")
    formulas = (
        "I(1000 * Days)",
        "Days + (1 | Subject)",
        "Days + (1 + Days | Subject)",
        "(1 | Subject)",
    )
    plain, intercepts, slopes, level = (sl.fit(LINEAR, frame, f"Reaction ~ {f}") for f in formulas)
    theirs = [
        expected("mixed")[f"sleepstudy_{n}"]["log_likelihood"] for n in ("intercepts", "slopes")
    ]
    found, statistic = inference.compare(intercepts, slopes, frame), 2 * np.diff(theirs)[0]
    assert_close([found.statistic, found.df], [statistic, 2])
    assert_close(found.p_value, scipy.stats.chi2.sf(statistic, [1, 2]).mean(), 1e-2, floor=0)
    # R's logLik(lm(Reaction ~ Days), REML = TRUE) is -946.8318.
    assert_close(inference.compare(plain, intercepts, frame).statistic, 2 * (theirs[0] + 946.8318))
    with pytest.raises(ValueError, match="REML fits whose fixed effects differ"):
        inference.compare(level, slopes, frame)
    with pytest.raises(ValueError, match="special case"):
        inference.compare(slopes, intercepts, frame)


@pytest.mark.slow
def test_two_ordered_classes_are_a_logistic_fit_and_more_recover_the_spread():
    rng = np.random.default_rng(0)
    g, x = np.repeat(np.arange(60), 20), rng.normal(size=1200)
    latent = x + rng.normal(size=60)[g] + rng.logistic(size=1200)
    frame = pd.DataFrame({"g": g, "x": x, "y": 1 * (latent > 0)})
    fits = [
        sl.fit(m, frame, "y ~ x + (1 | g)")
        for m in (sl.OrdinalRegression(), sl.LogisticRegression())
    ]
    assert_close(*(sl.predict_proba(each, frame) for each in fits), 1e-3)
    frame["y"] = np.digitize(latent, [-1, 0, 2])
    found = inference.summary(sl.fit(sl.OrdinalRegression(), frame, "y ~ x + (1 | g)"), frame)
    assert np.abs((found.coef - np.array([1, -1, 0, 2])) / found.se).max() < 2.5
    assert 0.8 < found.random.sd["g"][0] < 1.25


@pytest.mark.slow
def test_a_users_likelihood_with_its_own_parameter_gives_lmers_maximum_likelihood():
    class Normal(sl.losses.Loss):
        sd: float | None = sl.losses.estimated("positive")

        def __call__(self, score, y):
            return ((y - score) / self.sd) ** 2 / 2 + jnp.log(self.sd * np.sqrt(2 * np.pi))

    frame = table()
    peer = mixedlm("y ~ x", frame, groups="g").fit(reml=False, method="bfgs", gtol=1e-8)
    found = inference.summary(sl.fit(sl.Linear(Normal()), frame, "y ~ x + (1 | g)"), frame)
    ours = found.log_likelihood, found.own.estimate["sd"] ** 2, found.random.sd["g"][0] ** 2
    assert_close(ours, [peer.llf, peer.scale, peer.cov_re.iloc[0, 0]])
    assert_close(found.se, peer.bse_fe, 1e-3)


@pytest.mark.slow
def test_zero_inflated_counts_recover_their_parameters():
    rng = np.random.default_rng(0)
    g, x = np.repeat(np.arange(60), 15), rng.normal(size=900)
    y = rng.poisson(np.exp(1 + 0.3 * x + rng.normal(0, 0.6, 60)[g])) * (rng.random(900) > 0.3)
    frame, loss = (
        pd.DataFrame({"g": g, "x": x, "y": y}),
        sl.losses.ZeroInflated(sl.losses.Poisson()),
    )
    found = inference.summary(sl.fit(sl.Linear(loss), frame, "y ~ x + (1 | g)"), frame)
    assert np.abs((found.coef - np.array([[1, np.log(3 / 7)], [0.3, 0]])) / found.se).max() < 2.5
    assert 0.45 < found.random.sd["g"][0] < 0.75


def test_the_largest_factor_is_never_squared():
    def numbers(n_groups):
        frame = table(n_groups=n_groups, size=3).assign(h=lambda f: f["h"] % 5)
        model = sl.Pipeline([sl.features.Formula("x + (1 | h) + (1 + x | g)")], LINEAR)
        return largest_array(lambda y: sl.fit(model, frame, y).params, jnp.zeros(len(frame)))

    assert numbers(20_000) < 20_000 * 200


@pytest.mark.parametrize(
    ("model", "formula", "message"),
    [
        (LINEAR, "x * (1 | g)", "must be added to the other terms"),
        (LINEAR, "log((1 | g))", "cannot stand inside a function"),
        (LINEAR, "(1 | log(x))", "Only factors can group"),
        (LINEAR, "(0 | g)", "needs plain terms"),
        (LINEAR, "(1 | g) | h", "Absorbed factors do not go with"),
        (LINEAR, "(1 + poly(x, 20) | g)", "the limit is 16"),
        (sl.KNNRegressor(3), "(1 | g)", "need a Linear or an ordinal model"),
        (sl.LinearRegression(l1=0.1), "(1 | g)", "no l1"),
        (sl.Linear(sl.losses.Absolute()), "(1 | g)", "need a likelihood"),
        pytest.param(LINEAR, "(1 | x)", "more rows than it has effects", marks=pytest.mark.slow),
    ],
)
def test_what_is_not_served_is_refused(model, formula, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sl.fit(model, table(), f"y ~ {formula}")
