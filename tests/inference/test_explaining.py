"""Contrasts, adjusted means, profile intervals and likelihood ratios, against statsmodels and R."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import optimize, stats

import jaxsl as sl
from jaxsl import inference
from tests.support import assert_close, read_csv

LOGIT, OLS = sl.LogisticRegression(), sl.LinearRegression()


@pytest.fixture
def frame(rng):
    table = pd.DataFrame({"g": rng.choice(["a", "b-1", "c"], 90), "x": rng.normal(size=90)})
    table["y"] = np.int32(table["x"] + (table["g"] == "c") + rng.logistic(size=90) > 0.5)
    return table.assign(
        z=rng.normal(size=90), count=rng.negative_binomial(2, 2 / (2 + np.exp(1 + table["x"] / 2)))
    )


def glm(formula, frame, family=None):
    return smf.glm(formula, frame, family=family or sm.families.Binomial()).fit(tol=1e-12)


def test_contrasts_by_name(frame, dtype):
    result, peer = sl.fit(LOGIT, frame, "y ~ g + x"), glm("y ~ g + x", frame)
    texts = ["g[b-1] - g[c]", "(g[b-1] + g[c]) / 2 - g[a]", "intercept + 1e1 * x"]
    found = inference.contrast(result, frame, of=texts)
    expected = peer.t_test([[0, 1, -1, 0], [0, 0.5, 0.5, 0], [1, 0, 0, 10]])
    assert_close(
        [found.estimate, found.se, found.p_value],
        [expected.effect, expected.sd, expected.pvalue],
        double=1e-6,
    )
    ratios = found.exp()
    assert_close(np.log(ratios.conf_int), expected.conf_int(), double=1e-6)
    assert "exp(estimate)" in str(ratios)
    with pytest.raises(ValueError, match=r"'g\[d\]' names no coefficient"):
        inference.contrast(result, frame, of="g[c] - g[d]")


@pytest.mark.slow
def test_a_contrast_can_be_known_where_its_coefficients_are_not(frame):
    result = sl.fit(OLS, frame.assign(twin=frame["x"]), "z ~ x + twin")
    found = inference.contrast(
        result, frame.assign(twin=frame["x"]), of={"sum": "x + twin", "one": "x"}
    )
    assert_close(found.se[0], smf.ols("z ~ x", frame).fit().bse["x"])
    assert np.isnan(found.se[1])


@pytest.mark.slow
def test_means_and_effects_by_group_and_at_chosen_values(frame):
    result, peer = sl.fit(LOGIT, frame, "y ~ g + x"), glm("y ~ g + x", frame)

    def figures(function, rows, **settings):
        rows = rows.assign(**settings)
        design = np.column_stack(
            [np.ones(len(rows)), rows["g"] == "b-1", rows["g"] == "c", rows["x"]]
        )

        def value(coef):
            return function(stats.logistic.cdf(design @ coef), coef).mean()

        gradient = optimize.approx_fprime(peer.params.to_numpy(), value)
        return value(peer.params.to_numpy()), np.sqrt(gradient @ peer.cov_params() @ gradient)

    found = inference.means(result, frame, by="g", at={"x": [0, 1]})
    expected = [figures(lambda p, _: p, frame, g=g, x=x) for g in ("a", "b-1", "c") for x in (0, 1)]
    assert found.names[:3] == ("g=a, x=0", "g=a, x=1", "g=b-1, x=0")
    assert_close([found.estimate, found.se], np.transpose(expected))
    assert_close(inference.means(result, frame).estimate, [frame["y"].mean()])
    for options, rows in [
        ({"by": "g"}, frame[frame["g"] == "c"]),
        ({"at": {"x": 2}}, frame.assign(x=2)),
    ]:
        effects = inference.effects(result, frame, **options)
        assert effects.names[-1] in ("x | g=c", "x | x=2")
        assert_close(
            [effects.estimate[-1], effects.se[-1]], figures(lambda p, b: p * (1 - p) * b[3], rows)
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "family", "y"),
    [
        (LOGIT, sm.families.Binomial(), "y"),
        (sl.Linear(sl.losses.Poisson()), sm.families.Poisson(), "count"),
    ],
)
def test_profile_intervals_are_where_a_refit_with_an_offset_loses_the_critical_deviance(
    model, family, y, frame, dtype
):
    peer = glm(f"{y} ~ g + x", frame, family)
    design, rows = peer.model.exog, frame[y]

    def excess(value, j):
        held = sm.GLM(rows, np.delete(design, j, 1), family, offset=value * design[:, j])
        return held.fit(tol=1e-12).deviance - peer.deviance - stats.chi2.ppf(0.9, 1)

    expected = [
        [optimize.brentq(excess, coef, coef + side * se, args=(j,)) for side in (-4, 4)]
        for j, (coef, se) in enumerate(zip(peer.params, peer.bse, strict=True))
    ]
    table = inference.summary(
        sl.fit(model, frame, f"{y} ~ g + x"), frame, interval="profile", level=0.9
    )
    assert_close(table.conf_int, expected, 2e-4, 1e-6)
    assert_close(np.log(table.exp().conf_int), expected, 2e-4, 1e-6)
    assert "profile likelihood" in str(table)


@pytest.mark.slow
def test_profile_intervals_cover_and_have_derivatives(rng):
    X = rng.normal(size=(40, 1)).astype(np.float32)
    counts = rng.poisson(np.exp(X[:, 0] - 1), (2000, 40)).astype(np.float32)

    def ends(y):
        result = sl.fit(sl.Linear(sl.losses.Poisson()), X, y)
        return inference.summary(result, X, y, interval="profile").conf_int[1]

    batch = jax.jit(jax.vmap(ends))
    found = batch(counts)
    assert abs(np.mean((found[:, 0] < 1) & (found[:, 1] > 1)) - 0.95) < 0.015
    y, step = counts[0] + 1, 0.1 * np.float32(X[:, 0] > 0)
    above, below = batch(np.resize([y + step, y - step], counts.shape))[:2]
    assert_close(jax.jvp(ends, (y,), (step,))[1], (above - below) / 2, 0.02, floor=0)


@pytest.mark.slow
def test_firths_intervals_and_tests_are_logistfs():
    """Heinze and Schemper (2002), and the output of R's logistf for these data."""
    cancer = read_csv("endometrial/endometrial.csv")
    result = sl.fit(sl.FirthRegression(), cancer, "HG ~ NV + PI + EH")
    table = inference.summary(result, cancer)
    assert_close(table.conf_int[1:], [[0.61, 7.85], [-0.12, 0.04], [-4.37, -1.23]], 0.005)
    tests = inference.anova(result, cancer)
    assert_close(tests.p_value, [9.1e-3, 0.387, 2.5e-5], 0.01, floor=0)
    assert_close(table.p_value[1:], tests.p_value, 1e-3, floor=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "peer", "y"),
    [
        (LOGIT, smf.logit, "y"),
        (sl.Linear(sl.losses.NegativeBinomial()), smf.negativebinomial, "count"),
        (sl.SoftmaxRegression(), smf.mnlogit, "three"),
    ],
)
def test_likelihood_ratios_of_type_two(model, peer, y, frame):
    frame["three"] = frame["count"] % 3

    def likelihood(terms):
        return (
            peer(f"{y} ~ {terms}", frame).fit(disp=False, method="bfgs", gtol=1e-7, maxiter=999).llf
        )

    pairs = [("g + x", "x"), ("g + x", "g"), ("g * x", "g + x")]
    found = inference.anova(sl.fit(model, frame, f"{y} ~ g * x"), frame, test="LR")
    assert_close(found.statistic, [2 * (likelihood(a) - likelihood(b)) for a, b in pairs], 1e-3)
    assert_close(found.df, np.multiply([2, 1, 2], 1 + (y == "three")))


@pytest.mark.slow
def test_a_separated_level_has_a_likelihood_ratio(frame):
    frame.loc[frame["g"] == "c", "y"] = 1
    with pytest.warns(sl.SeparationWarning):
        result = sl.fit(LOGIT, frame, "y ~ g + x")
    expected = glm("y ~ x", frame).deviance - glm("y ~ g + x", frame[frame["g"] != "c"]).deviance
    found = inference.anova(result, frame, test="LR")
    assert_close([found.statistic[0], found.df[0]], [expected, 2], 1e-3)


def test_what_has_no_likelihood_is_refused(frame):
    result = sl.fit(LOGIT, frame, "y ~ g + x")
    with pytest.raises(ValueError, match="classical errors"):
        inference.summary(result, frame, interval="profile", cov="HC1")
    with pytest.raises(ValueError, match="classical errors"):
        inference.anova(result, frame, test="LR", cov="HC1")


def test_models_stand_side_by_side(frame):
    frame = frame.rename(columns={"x": "<i>"})
    fits = [sl.fit(OLS, frame, f"count ~ {terms}") for terms in ("`<i>`", "`<i>` + z")]
    both = inference.table([inference.summary(each, frame) for each in fits])
    peer = smf.ols("count ~ Q('<i>') + z", frame).fit()
    lines = [line.split() for line in str(both).splitlines()]
    assert ["z", f"{peer.params['z']:.4g}" + "*" * int(peer.pvalues["z"] < 0.05)] in lines
    assert ["n_obs", "90", "90"] in lines
    assert_close(both.to_frame().query("model == '(2)'")["se"], peer.bse)
    assert "&lt;i&gt;" in both.to_html()
    assert "<i>" not in both.to_html()
