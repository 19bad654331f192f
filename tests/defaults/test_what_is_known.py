"""Inference says what the data can tell, and loses only what they cannot."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.miscmodels.ordinal_model import OrderedModel

import jaxsl as sl
from jaxsl.linalg.coded import Factor
from jaxsl.linalg.factor_rank import ranks
from tests.support import assert_close, read_csv, with_formula

# The peer warns of the empty cells that these tests are about.
pytestmark = pytest.mark.filterwarnings(
    "ignore::statsmodels.tools.sm_exceptions.SingularMatrixWarning"
)
OLS, LOGIT = sl.LinearRegression(), sl.LogisticRegression()
summary = sl.inference.summary
SQUARES_ARE_ALIASED = pytest.mark.xfail(
    reason="In float32, region:year^2 is within rounding of the other columns.",
    raises=AssertionError,
    strict=True,
)


@pytest.fixture
def panel(rng):
    frame = pd.DataFrame({"unit": np.arange(144) // 6, "year": 2015 + np.arange(144) % 6})
    frame = frame.assign(x=rng.normal(size=144), region=frame["unit"] // 4)
    return frame.assign(y=frame["x"] + rng.normal(size=144))


def fitted(formula, frame, model=OLS):
    return sl.fit(with_formula(formula, model), frame, frame["y"])


@pytest.mark.parametrize(
    "model", [LOGIT, pytest.param(sl.FirthRegression(), marks=pytest.mark.slow)]
)
def test_only_the_fitted_rows_are_taken_in_any_order(model, rng):
    X, y = rng.normal(size=(600, 2)), np.arange(600) % 2
    result = sl.fit(model, X[:300], y[:300])
    own = summary(result, X[:300], y[:300]).se
    assert_close(summary(result, X[299::-1], y[299::-1]).se, own)
    with pytest.raises(ValueError, match="fitted to 300 rows"):
        summary(result, X, y)
    with pytest.raises(ValueError, match="total weight 1500"):
        summary(result, X[:300], y[:300], sample_weight=np.full(300, 5), weights="frequency")
    with pytest.raises(ValueError, match="not the rows"):
        summary(result, X[300:], y[300:])


@pytest.mark.slow
@pytest.mark.parametrize("bar", [pytest.param("+ C(unit)", marks=SQUARES_ARE_ALIASED), "| unit"])
def test_trends_in_calendar_years_are_no_other_rows(bar, panel):
    panel["t"] = panel["year"] - 2017.5
    panel["y"] += panel["t"] ** 2 / 5
    result = fitted(f"x + C(region):year + C(region):I(year^2) {bar}", panel)
    expected = smf.ols("y ~ x + C(region):(t + I(t**2)) + C(unit)", panel).fit().bse["x"]
    table = summary(result, panel, panel["y"])
    assert_close(table.se[table.names.index("x")], expected, 0.02, floor=0)


@pytest.mark.slow
def test_whatever_a_penalty_biases_has_an_error_and_no_test(panel):
    X, y = panel[["x", "year"]], panel["y"]
    result = sl.fit(sl.LinearRegression(l2=np.array([0.5, 0])), X, y)
    table, effects = summary(result, X, y), sl.inference.effects(result, X, y)
    assert np.isfinite(table.se).all()
    assert "laplace" in str(table)
    for figure in (
        table.p_value[1:],
        table.conf_int[1:, 0],
        effects.p_value,
        sl.inference.anova(result, X, y).p_value,
    ):
        assert np.isnan(figure).tolist() == [True, False]
    assert np.isnan(sl.inference.confidence_interval(result, X, y, X[:1]).lower).all()


def test_labels_have_no_error_by_the_delta_method(panel):
    X, y = panel[["x"]].to_numpy(), panel["y"].to_numpy() > 0
    with pytest.raises(ValueError, match="probabilities"):
        sl.inference.delta(sl.fit(LOGIT, X, y), X, y, of=lambda fit: sl.predict(fit, X).mean())


@pytest.mark.slow
@pytest.mark.parametrize(
    "factors", ["unit + region", "unit + year + region:year", "age + year + cohort"]
)
def test_absorbed_factors_count_by_their_rank(factors, panel):
    panel["cohort"] = panel["unit"] % 8
    panel["age"] = panel["year"] - panel["cohort"]
    panel = panel[panel.groupby("age")["x"].transform("size") > 1]
    dummies = " + ".join(
        ":".join(f"C({n})" for n in term.split(":")) for term in factors.split(" + ")
    )
    expected = smf.ols(f"y ~ x + {dummies}", panel).fit()
    table = summary(fitted(f"x | {factors}", panel), panel, panel["y"])
    assert_close([table.df_residual, table.se[0]], [expected.df_resid, expected.bse["x"]], floor=0)
    assert_close(
        table.within_r_squared, 1 - expected.ssr / smf.ols(f"y ~ {dummies}", panel).fit().ssr
    )


RANKS = jax.jit(
    lambda codes, kept: ranks(
        [Factor(c, None, 9) for c in codes], kept, jax.numpy.ones(3, bool), np.float32
    )
)


@pytest.mark.slow
@given(st.integers(0, 10**6))
def test_the_rank_of_random_factors_is_that_of_their_indicators(seed):
    rng = np.random.default_rng(seed)
    codes, is_kept = rng.integers(1, 10, (3, 30), np.int32), rng.random(30) < rng.uniform(0.3, 1)
    is_kept[0] = True
    indicators = np.hstack(np.eye(10)[codes])[is_kept]
    assert RANKS(codes, is_kept)[0] == np.linalg.matrix_rank(indicators)


@pytest.mark.slow
def test_what_absorbing_leaves_is_told_from_rounding(panel, rng):
    level = rng.uniform(0, 1, 24)[panel["unit"]]
    panel["twin"] = panel["x"] + 5000 * level
    result = fitted("x + twin | unit", panel)
    slope = smf.ols("y ~ x + C(unit)", panel).fit().params["x"]
    assert_close(result.params.coef, slope / 2, 1e-3)
    panel["small"] = panel["x"] + 5e4 * level
    assert_close(fitted("small | unit", panel).params.coef, slope, 2e-3)


@pytest.mark.slow
def test_an_absorbed_interaction_has_only_the_cells_that_occur(rng):
    pairs = pd.DataFrame({"a": np.arange(10_000) // 2, "x": rng.normal(size=10_000)})
    pairs = pairs.assign(b=-pairs["a"], y=3 * pairs["x"] + pairs["a"] % 7)
    result = fitted("x | a:b", pairs)
    assert result.params.effects["a:b"].shape == (5000,)
    assert_close(result.params.coef, 3)


@pytest.mark.slow
def test_an_absorbed_logit_refuses_small_groups_alone(panel):
    panel["y"] = panel["y"] > 0
    with pytest.raises(ValueError, match="incidental parameters"):
        fitted("x | unit", panel, LOGIT)
    assert fitted("x | region", panel, LOGIT).info.converged


@pytest.mark.slow
def test_a_bootstrap_lists_the_coefficients_alone(panel):
    model, key = with_formula("spline(x, 2) | unit", OLS), jax.random.key(0)
    found = sl.selection.bootstrap_interval(model, panel, panel["y"], key=key, n_resamples=8)
    assert found.names == ("spline(x, 2)[1]", "spline(x, 2)[2]")


@pytest.mark.slow
def test_separation_leaves_the_count_and_the_likelihood_ratio_and_firth_has_one():
    """The values are from R's glm and logistf."""
    frame = read_csv("endometrial/endometrial.csv").rename(columns={"HG": "y"})
    with pytest.warns(sl.SeparationWarning, match="FirthRegression"):
        full = fitted("NV + PI + EH", frame, LOGIT)
    compared = sl.inference.compare(fitted("PI + EH", frame, LOGIT), full, frame, frame["y"])
    assert_close([summary(full, frame, frame["y"]).aic, compared.statistic], [63.393, 9.3576], 1e-3)
    firth = summary(fitted("NV + PI + EH", frame, sl.FirthRegression()), frame, frame["y"])
    assert_close(firth.p_value[1], 0.0091, 0.01, floor=0)


@pytest.mark.slow
def test_an_empty_cell_costs_one_degree_of_freedom_and_no_test(panel):
    frame = panel.assign(a=panel["region"] % 3, b=panel["year"] % 3).query("a + b > 0")
    found = sl.inference.anova(fitted("C(a) * C(b)", frame), frame, frame["y"])
    a, b, both, full = (
        smf.ols(f"y ~ {t}", frame).fit() for t in ("C(a)", "C(b)", "C(a) + C(b)", "C(a) * C(b)")
    )
    falls = np.array([b.ssr - both.ssr, a.ssr - both.ssr, both.ssr - full.ssr])
    assert found.df.tolist() == [2, 2, 3]
    assert_close(found.statistic, falls / [2, 2, 3] / full.scale, 1e-3)


def test_two_factors_crossed_alone_have_full_rank(panel):
    table = summary(fitted("C(region):C(year)", panel), panel, panel["y"])
    assert np.isfinite(table.se).all()
    assert_close(table.f_statistic, smf.ols("y ~ C(region):C(year)", panel).fit().fvalue)


@pytest.mark.slow
@pytest.mark.parametrize("root", ["sqrt(region)", "I(region^0.5)"])
def test_a_root_at_zero_spoils_no_other_effect(root, panel):
    result = fitted(f"x + {root}", panel)
    effects = sl.inference.effects(result, panel, panel["y"])
    assert_close(effects.estimate[effects.names.index("x")], result.params.coef[0])


@pytest.mark.slow
def test_a_separated_level_blanks_only_itself_in_an_ordinal_or_inflated_fit(rng):
    X = np.column_stack([rng.normal(size=300), np.arange(300) < 40])
    grades = np.where(X[:, 1], 0, np.digitize(X[:, 0] + rng.logistic(size=300), [-1, 1]))
    counts = rng.poisson(12, 300) * ((rng.random(300) < 0.6) | (X[:, 1] == 1))
    with pytest.warns(sl.SeparationWarning):
        ordinal = sl.fit(sl.OrdinalRegression(), X, grades)
    with pytest.warns(sl.SeparationWarning):
        inflated = sl.fit(sl.Linear(sl.losses.ZeroInflated(sl.losses.Poisson())), X, counts)
    others = OrderedModel(grades[40:], X[40:, :1], distr="logit").fit(method="newton", disp=0)
    se = summary(ordinal, X, grades).se
    assert_close(se[0], others.bse[0], 0.01, floor=0)
    assert np.isnan(se[1])
    # At a mean of 12 a zero is all but surely an extra one, so the counts are a fit of their own.
    positive = sm.GLM(
        counts[counts > 0], sm.add_constant(X[counts > 0]), sm.families.Poisson()
    ).fit()
    se = summary(inflated, X, counts).se
    assert_close(se[:, 0], positive.bse, 0.01, floor=0)
    assert np.isnan(se[:, 1]).tolist() == [False, False, True]


def test_tables_print_what_was_asked_for(panel):
    X, y = panel[["x"]], panel["y"] + panel["x"]
    result = sl.fit(OLS, X, y)
    table = summary(result, X, y)
    p_value = 2 * stats.t.sf(float(table.statistic[1]), 142)
    assert p_value < np.finfo(np.float32).tiny
    assert_close(table.to_frame()["p_value"][1] / p_value, 1, 1e-3)
    assert "exp(coef)" in table.exp().to_frame()
    band = sl.inference.confidence_interval(result, X, y, X[:2])
    assert str(band).split()[:4] == ["row", "mean", "lower", "upper"]
    with pytest.raises(TypeError, match="no option cluster="):
        sl.inference.covariance(result, X, y, cluster=1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("lacks", [[2], [0, 2]])
def test_a_level_that_lacks_a_class_blanks_only_itself(lacks, rng):
    frame = pd.DataFrame({"x": rng.normal(size=300), "g": rng.choice(list("abc"), 300)})
    y = (np.outer(frame["x"], [0, 1, -1]) + rng.gumbel(size=(300, 3))).argmax(axis=1)
    y[(frame["g"] == "c") & np.isin(y, lacks)] = 1
    result = sl.fit(sl.SoftmaxRegression(), frame, y)
    table = summary(result, frame, y)
    assert np.isnan(table.se).all(axis=1).tolist() == [False, False, False, True]
    assert_close(table.aic, -2 * table.log_likelihood + 2 * 8)

    def against_first(fit):
        return fit.params.coef[:2, 1:] - fit.params.coef[:2, :1]

    peer = smf.mnlogit("y ~ x + g", frame.assign(y=y)).fit(maxiter=15, disp=False)
    found = sl.inference.delta(result, frame, y, of=against_first)
    assert_close(found.se, peer.bse.loc[["x", "g[T.b]"]].to_numpy(), 1e-3)
