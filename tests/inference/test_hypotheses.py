import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats

import jaxsl as sl
from jaxsl import inference
from jaxsl.inference import anova, compare, summary
from jaxsl.inference.student import upper_tail
from tests import tables
from tests.support import assert_close, count_compilations, with_formula

OLS = sl.LinearRegression()
POISSON = sl.Linear(sl.losses.Poisson())
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {"a": RNG.choice(list("pqr"), 200), "b": RNG.choice(list("uv"), 200), "x": RNG.normal(size=200)}
)
Y = FRAME["x"] * (FRAME["a"] == "q") + (FRAME["b"] == "v") + RNG.normal(size=200)
COUNTS = RNG.poisson(np.exp(Y / 2))
X = RNG.normal(size=(200, 3))
GROUPS = np.arange(200) % 25


def test_prestige_matches_car(dtype):
    X, y, recorded = tables.prestige()
    result = sl.fit(OLS, X, y)
    table = anova(result, X, y)
    assert list(table.names) == recorded["anova2"]["terms"]
    assert_close(table.statistic, recorded["anova2"]["F"], 1e-4, 1e-10)
    assert_close(table.p_value, recorded["anova2"]["p"], 1e-3, 1e-9, floor=0)
    robust = inference.test(result, X, y, terms="type", cov="HC3")
    assert_close(
        [robust.statistic, robust.p_value], recorded["wald_type_HC3"], 1e-4, 1e-10, floor=0
    )
    assert str(table).splitlines()[-3].split()[:4] == ["type", "5.7324", "2", "92"]
    assert table.to_frame()["df"].tolist() == [1, 1, 1, 2]

    formulas = (f"spline(education, 3) + log(income) {sign} type" for sign in "+*")
    nested = compare(*(sl.fit(with_formula(f, OLS), X, y) for f in formulas), X, y)
    desired = [recorded["formula"][name] for name in ("interaction_F", "interaction_p")]
    assert_close([nested.statistic, nested.p_value], desired, 1e-4, 1e-9, floor=0)


@pytest.mark.slow
@pytest.mark.parametrize("robust", [None, "hc3"])
def test_type_two_leaves_out_the_terms_that_contain_each(dtype, robust):
    result = sl.fit(with_formula("a * b + a * x", OLS), FRAME, Y)
    table = anova(result, FRAME, Y, cov="HC3" if robust else "classical")
    peer = sm.stats.anova_lm(
        smf.ols("y ~ a * b + a * x", FRAME.assign(y=Y)).fit(), typ=2, robust=robust
    )
    assert_close(table.statistic, peer["F"][list(table.names)], 1e-4, 1e-9)


@pytest.mark.slow
def test_a_contrast_and_names_match_statsmodels(dtype):
    result = sl.fit(POISSON, X, COUNTS)
    peer = sm.Poisson(COUNTS, sm.add_constant(X)).fit(
        disp=0, cov_type="cluster", cov_kwds={"groups": GROUPS}
    )
    contrast = np.array([[0, 1, -1, 0], [1, 0, 0, 2.0]])
    options = {"cov": "cluster", "groups": GROUPS}
    found = inference.test(result, X, COUNTS, terms=contrast, value=[0, 0.5], **options)
    desired = peer.wald_test((contrast, [0, 0.5]), scalar=True)
    assert_close([found.statistic, found.p_value], [desired.statistic, desired.pvalue], 1e-4, 1e-8)
    named = inference.test(result, X, COUNTS, terms=["intercept", "x2"], **options)
    assert_close(named.statistic, peer.wald_test(np.eye(4)[[0, 3]], scalar=True).statistic)


@pytest.mark.slow
def test_a_softmax_term_is_tested_in_all_classes(dtype):
    labels = np.digitize(Y + X[:, 0], [0, 1])
    result = sl.fit(sl.SoftmaxRegression(), X, labels)
    peer = sm.MNLogit(labels, sm.add_constant(X)).fit(disp=0, tol=1e-12)
    own = np.array([1, 5])
    slopes = peer.params.T.ravel()[own]
    desired = slopes @ np.linalg.solve(peer.cov_params()[np.ix_(own, own)], slopes)
    for options in ({}, {"reference": 1}):
        table = anova(result, X, labels, **options)
        assert_close([table.statistic[0], table.df[0]], [desired, 2], 1e-4, 1e-8)
    table = summary(result, X, labels, reference=0)
    assert_close(table.coef, peer.params, 1e-5, 1e-8)
    assert_close(table.se, peer.bse, 1e-5, 1e-8, floor=0)
    assert table.to_frame()["class"].unique().tolist() == [1, 2]
    assert_close(table.null_deviance, -2 * peer.llnull, 1e-5, 1e-7)


@pytest.mark.slow
def test_outputs_and_batches_are_tested_apart():
    both = np.column_stack([Y, COUNTS])
    each = [anova(sl.fit(OLS, X, y), X, y).p_value for y in both.T]
    table = anova(sl.fit(OLS, X, both), X, both)
    np.testing.assert_allclose(table.p_value, np.transpose(each), 1e-4)
    assert table.to_frame()["output"].tolist() == [0, 1] * 3
    batch = jax.vmap(lambda l2: sl.fit(sl.LinearRegression(l2=l2), X, Y))(jnp.array([0.0, 1.0]))
    table = anova(batch, X, Y)
    np.testing.assert_allclose(table.p_value[0], each[0], 1e-4)
    assert str(table).splitlines()[2].split()[0] == "fit"


@pytest.mark.slow
def test_what_cannot_be_tested_is_nan():
    twice = np.column_stack([X, X[:, 0]])
    table = anova(sl.fit(OLS, twice, Y), twice, Y)
    assert np.isnan(table.statistic).tolist() == [True, False, False, True]
    few = {"cov": "cluster", "groups": GROUPS % 3}
    assert np.isnan(
        inference.test(sl.fit(OLS, X, Y), X, Y, terms=["x0", "x1", "x2"], **few).p_value
    )


@pytest.mark.slow
def test_the_likelihood_ratio_keeps_its_digits_on_many_rows():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(500_000, 2)).astype(np.float32)
    y = rng.poisson(np.exp(3 + X[:, 0] / 2)).astype(np.float32)
    found = compare(sl.fit(POISSON, X[:, :1], y), sl.fit(POISSON, X, y), X, y)
    peers = [
        sm.GLM(y, sm.add_constant(X[:, :k].astype(float)), sm.families.Poisson()).fit()
        for k in (1, 2)
    ]
    np.testing.assert_allclose(found.statistic, peers[0].deviance - peers[1].deviance, atol=2e-3)


def test_a_robust_comparison_is_the_wald_test_of_what_is_added(dtype):
    options = {"cov": "cluster", "groups": GROUPS}
    larger = sl.fit(POISSON, X, COUNTS)
    summed = (X[:, 0] + X[:, 1])[:, None]
    found = compare(sl.fit(POISSON, summed, COUNTS), larger, (summed, X), COUNTS, **options)
    desired = inference.test(larger, X, COUNTS, terms=[[0, 1, -1, 0], [0, 0, 0, 1]], **options)
    assert_close([found.statistic, found.df], [desired.statistic, 2], 1e-4, 1e-9)


@pytest.mark.slow
def test_absorbed_factors_can_be_compared(dtype):
    frame = FRAME.assign(g=GROUPS, z=X[:, 0])
    pairs = [("x | g", "x + z + a | g"), ("x + C(g)", "x + z + a + C(g)")]
    fits = [[sl.fit(with_formula(f, OLS), frame, Y) for f in pair] for pair in pairs]
    absorbed, written = (compare(*pair, frame, Y) for pair in fits)
    assert_close([absorbed.statistic, absorbed.df], [written.statistic, 3], 1e-3, 1e-8)
    terms = inference.test(fits[0][1], frame, Y, terms=["z", "a"])
    assert_close(terms.statistic, written.statistic, 1e-3, 1e-8)


@pytest.mark.slow
def test_fits_that_cannot_be_compared_are_refused():
    larger = sl.fit(OLS, X, Y)
    with pytest.raises(ValueError, match="was fitted to 150 rows"):
        compare(sl.fit(OLS, X[:150, :1], Y[:150]), larger, X, Y)
    other = X[:, :1] ** 2
    ridge = sl.fit(sl.LinearRegression(l2=1), X[:, :1], Y)
    for smaller, rows in [(sl.fit(OLS, other, Y), (other, X)), (larger, X), (ridge, X)]:
        with pytest.raises(ValueError, match="special case of the second"):
            compare(smaller, larger, rows, Y)
    with pytest.raises(TypeError, match="compare their aic"):
        compare(sl.fit(POISSON, X[:, :1], COUNTS), sl.fit(OLS, X, COUNTS), X, COUNTS)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("x9", "neither a term nor a coefficient"),
        ([[1, 0, 0]], "a column for each of the summary's 4"),
        ([[0, 1, 0, 0], [0, 2, 0, 0]], "follow from the others"),
    ],
)
def test_bad_terms_are_refused(terms, message):
    with pytest.raises(ValueError, match=message):
        inference.test(sl.fit(OLS, X, Y), X, Y, terms=terms)


def test_the_traced_tail_matches_scipy(dtype):
    grid = np.meshgrid([0.1, 1, 3, 8], [1.0, 4, 12], [3, 90, 999, 1001, 1e5, 2e6])
    statistic, df, denominator = (axis.astype(dtype) for axis in grid)
    found = upper_tail(statistic, df, denominator)
    assert_close(found, stats.f.sf(*grid), 5e-3, 1e-7, floor=0)
    assert_close(upper_tail(statistic, df, denominator * np.inf), stats.chi2.sf(*grid[:2]), floor=0)


@pytest.mark.slow
def test_other_numbers_of_rows_compile_nothing():
    def analyse(n):
        rows = X[:n], COUNTS[:n]
        result = sl.fit(POISSON, *rows)
        smaller = sl.fit(POISSON, X[:n, :1], COUNTS[:n])
        verbs = anova, inference.effects, inference.diagnostics
        return [str(verb(result, *rows)) for verb in verbs], compare(smaller, result, *rows)

    analyse(200)
    with count_compilations() as compilations:
        analyse(170)
    assert not compilations
