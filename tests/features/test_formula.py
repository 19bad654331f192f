"""Formulas, against R's answers and patsy's matrices."""

import jax
import numpy as np
import pandas as pd
import patsy
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsl as sl
from jaxsl.features import Formula
from jaxsl.features.grammar import expand
from tests.support import assert_close, count_compilations, expected, read_csv

OLS = sl.LinearRegression()
rng = np.random.default_rng(0)
FRAME = pd.DataFrame({name: rng.uniform(1, 3, 90) for name in ("x", "z", "net income")})
FRAME = FRAME.assign(a=rng.choice(list("pqr"), 90), b=rng.choice(list("uv"), 90))
FRAME = FRAME.assign(year=rng.choice([1999, 2000, 10_000], 90))
Y = FRAME["x"] * (FRAME["a"] == "q") + rng.normal(size=90)


def fitted(formula, frame=FRAME, y=Y, model=OLS, **options):
    return sl.fit(sl.Pipeline([Formula(formula)], model), frame, y, **options)


def test_prestige_has_rs_fit_and_predictions(dtype):
    frame = read_csv("prestige/prestige.csv").dropna()
    reference = expected("prestige")["R"]["formula"]
    y = frame["prestige"]
    result = fitted("spline(education, 3) + log(income) * type", frame, y)
    new = pd.DataFrame(reference["new"])
    assert_close(sl.predict(result, new), reference["predicted"], 1e-5, 1e-10)
    table = sl.inference.summary(result, frame, y)
    assert_close(table.deviance, reference["rss"], 1e-5, 1e-10)
    assert table.names[3:6] == ("spline(education, 3)[3]", "log(income)", "type[prof]")
    band = sl.inference.confidence_interval(result, frame, y, new)
    assert_close((band.upper - band.mean) / 1.9869786995, reference["predicted_se"], 1e-4, 1e-8)


def test_car_claims_has_rs_coefficients_and_errors():
    frame = read_csv("car_claims/car_claims.csv")
    reference = expected("car_claims")["R"]["frequency"]
    right = reference["formula"].partition("~")[2].replace("factor(", "C(")
    offset = np.log(frame["exposure"])
    y = frame["numclaims"]
    right = right.replace("+ offset(log(exposure))", "")
    result = fitted(right, frame, y, sl.Linear(sl.losses.Poisson()), offset=offset)
    table = sl.inference.summary(result, frame, y, offset=offset)
    assert_close(table.coef, reference["coef"], 1e-4)
    assert_close(table.se, reference["se"], 1e-3, floor=0)


@pytest.mark.parametrize(
    "formula",
    ["a * b", "a + a:x", "x + a:x - 1", "0 + a:b", "(x + z + b)^2 - x:z", "b * x * a", "C(year):z"],
)
def test_factors_are_coded_as_r_codes_them(formula):
    """Patsy follows R on these. It spells a level without its reference as [T.level]."""
    matrix = patsy.dmatrix(formula.replace("^", "**"), FRAME, return_type="dataframe")
    desired = {frozenset(n.replace("[T.", "[").split(":")): matrix[n] for n in matrix}
    result = fitted(formula, model=sl.LinearRegression())
    assert result.model.model.fit_intercept == ("Intercept" in matrix)
    assert len(result.feature_names) == len(desired) - ("Intercept" in matrix)
    for name, column in zip(result.feature_names, sl.transform(result, FRAME).T, strict=True):
        assert_close(column, desired[frozenset(name.split(":"))], 1e-6)


def test_functions_arithmetic_and_quoted_names():
    x, z, income = (FRAME[name] for name in ("x", "z", "net income"))
    result = fitted(
        "log(x + 1) + sqrt(`net income`) + exp(-z / 2) + I(-x^2 * 3 / z + 2^z - x**0.5)"
    )
    desired = np.log(x + 1), income**0.5, np.exp(-z / 2), -(x**2) * 3 / z + 2**z - x**0.5
    assert_close(sl.transform(result, FRAME).T, desired, 1e-5)
    assert result.feature_names[:3] == ("log(x + 1)", "sqrt(net income)", "exp(-z / 2)")


def test_arithmetic_keeps_the_digits_of_a_timestamp():
    frame = pd.DataFrame({"t": 1.7e9 + np.arange(90.0)})
    result = fitted("I((t - 1700000000)^2)", frame)
    assert_close(sl.transform(result, frame)[:, 0], np.arange(90) ** 2, 1e-6)


def test_a_reference_level_and_the_dot():
    frame = FRAME.assign(note=[None] * 90)
    result = fitted('C(a, ref="q") + C(year, 2000) + log(x) + . - note - b', frame)
    levels = ("C(a)[p]", "C(a)[r]", "C(year)[1999]", "C(year)[10000]")
    assert result.feature_names == (*levels, "log(x)", "z", "net income")
    assert_close(sl.predict(result, pl.from_pandas(FRAME[::-1])), sl.predict(result, frame)[::-1])


def test_poly_has_rs_columns():
    frame = pd.DataFrame({"x": 2000.0 + np.arange(5)})
    result = fitted("poly(x, degree=3)", frame, [1, 0, 2, 5, 3])
    whole = np.array([[-2, -1, 0, 1, 2], [2, -1, -2, -1, 2], [-1, 2, 0, -2, 1]])
    desired = whole / np.linalg.norm(whole, axis=1, keepdims=True)
    assert_close(sl.transform(result, frame).T, desired, 1e-5)


def test_weights_are_repeats_and_a_deleted_row_may_hold_anything():
    counts = np.arange(90) % 3
    spoiled = FRAME.copy()
    spoiled.loc[0, "x"] = -5
    spoiled.loc[3, ["z", "a"]] = None
    formula = "spline(log(x), 3) + poly(z, 2) * a"
    rows = np.repeat(np.arange(90), counts)
    weighted = fitted(formula, spoiled, sample_weight=counts)
    assert_close(weighted.params.coef, fitted(formula, FRAME.iloc[rows], Y.iloc[rows]).params.coef)


@pytest.mark.slow
def test_predictions_are_differentiable_in_the_columns(float64):
    result = fitted("spline(x, 4) * b + log(z)")

    def predicted(x):
        return sl.predict(result, {"x": x, "z": [2.0] * 3, "b": ["u", "v", "v"]})

    x = np.array([0.5, 1.7, 2.4])
    desired = (predicted(x + 1e-6) - predicted(x - 1e-6)) / 2e-6
    assert_close(jax.grad(lambda x: predicted(x).sum())(x), desired, double=1e-6)
    assert_close(sl.predict(result, np.c_[x, [2] * 3, [0, 1, 1]]), predicted(x))


@pytest.mark.slow
def test_folds_learn_their_own_knots_and_batches_work():
    model = sl.Pipeline([Formula("spline(x, 3) + a")], OLS)
    error = sl.metrics.mean_squared_error
    scores = sl.selection.cross_validate(model, FRAME, Y, sl.selection.kfold(90, 3), metric=error)
    later = sl.fit(model, FRAME[30:], Y[30:])
    assert_close(scores.scores[0], error(Y[:30], sl.predict(later, FRAME[:30])))
    halves = [FRAME[:60], FRAME[30:]], np.stack([Y[:60], Y[30:]])
    batch = sl.selection.fit_many(model, *halves, in_axes=(None, 0, 0))
    assert_close(sl.predict(batch, FRAME)[1], sl.predict(later, FRAME))


@pytest.mark.slow
def test_a_wrapper_may_stand_outside_or_inside():
    step = Formula("log(x) + b")
    base = sl.LogisticRegression(l2=0.1)
    outside = sl.fit(sl.OneVsRest(sl.Pipeline([step], base)), FRAME, FRAME["a"])
    inside = sl.fit(sl.Pipeline([step], sl.OneVsRest(base)), FRAME, FRAME["a"])
    assert_close(sl.decision_function(outside, FRAME), sl.decision_function(inside, FRAME))
    assert "log(x)" in str(outside)


@pytest.mark.slow
def test_other_sizes_share_the_programs():
    def analyse(n_rows):
        frame = FRAME[:n_rows]
        result = fitted("spline(x, 2) + a", frame, Y[:n_rows])
        sl.predict(result, frame)
        return str(sl.inference.summary(result, frame, Y[:n_rows]))

    analyse(90)
    with count_compilations() as compilations:
        assert "n_obs 71" in analyse(71)
    assert not compilations


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("x + yaer", "names 'yaer'.* nearest is 'year'"),
        ("log(x - 2)", r"log\(x - 2\) is not finite in row 1, where x is 1.5"),
        ("y ~ x", "leave out 'y ~'"),
        ("x + __import__('os')", "no function '__import__'"),
        ("x +", "needs a column's name at its end"),
        ("net income", "back quotes"),
        ("x^2", r"write I\(x\^2\)"),
        ("spline(x)", "needs its df"),
        ("poly(x, 2.5)", "whole number"),
        ("log(a)", "'a' holds text where numbers belong"),
        ("C(a, ref='s')", "no level 's'"),
        ("x | log(z)", "Only factors can be absorbed"),
        ("(" * 99 + "x" + ")" * 99, "nest 50 deep"),
        ("*".join(f"v{j}" for j in range(40)), "limit of 10,000 terms"),
        ("poly(x, 200):poly(z, 200):spline(x, 200):spline(z, 200)", "Formula would make 90 x"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_formula_is_told_why(formula, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fitted(formula)


def test_a_formula_in_the_wrong_place_is_shown_the_call():
    for arguments in [(OLS, "x + z", Y), (Formula("x"), FRAME, Y)]:
        with pytest.raises(TypeError, match=r'fit\(model, frame, "y ~ a \+ b"\)'):
            sl.fit(*arguments)
    with pytest.raises(TypeError, match="must be the first step"):
        sl.Pipeline([sl.features.Standardize(), Formula("x")], OLS)
    with pytest.raises(TypeError, match="X is not one"):
        fitted("x", np.ones((90, 1)))
    with pytest.raises(ValueError, match="'x' is y itself"):
        fitted(".", y=FRAME["x"])


NAMES = st.sampled_from("abcd")
FORMULAS = st.recursive(
    NAMES,
    lambda side: st.tuples(side, st.sampled_from("+-:*"), side).map(
        "({0[0]} {0[1]} {0[2]})".format
    ),
)


@given(FORMULAS)
def test_any_formula_has_patsys_terms(formula):
    theirs = patsy.ModelDesc.from_formula(formula).rhs_termlist
    desired = {frozenset(factor.code for factor in term.factors) for term in theirs} - {frozenset()}
    ours = expand(formula, ()).products
    assert {frozenset(variable.label for variable in term) for term in ours} == desired


@pytest.mark.slow
def test_a_level_without_events_is_named():
    counts = (FRAME["a"] != "r") * (1 + np.arange(90) % 3)
    with pytest.warns(sl.SeparationWarning, match=r"rows of \['a\[r\]'\] have no events"):
        fitted("x + a", y=counts, model=sl.Linear(sl.losses.Poisson()))
