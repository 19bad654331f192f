"""Comparisons, cuts, knots and nesting, against pandas and patsy."""

import numpy as np
import pandas as pd
import patsy
import pytest

import jaxsl as sl
from jaxsl.features import Formula
from jaxsl.features.grammar import expand
from tests.support import assert_close

OLS = sl.LinearRegression()


@pytest.fixture
def frame(rng):
    tenths = np.arange(1, 61) % 10 / 10 + 0.1
    return pd.DataFrame(
        {
            "x": tenths.round(1),
            "z": rng.normal(size=60),
            "g": list("abc") * 20,
            "y": rng.normal(size=60),
        }
    )


def test_functions_and_comparisons(frame):
    x, z, g = frame["x"], frame["z"], frame["g"]
    expected = {
        "log1p(x)": np.log1p(x),
        "abs(z)": abs(z),
        "pmin(x, 0.5)": np.minimum(x, 0.5),
        "pmax(x, z, 0.3)": np.maximum(x, z).clip(0.3),
        "I(x >= 0.3)": x >= 0.3,
        "I(x == 0.7)": x == 0.7,
        "I((x < z) * z)": (x < z) * z,
        "I(g != 'b')": g != "b",
    }
    result = sl.fit(OLS, frame, "y ~ " + " + ".join(expected))
    assert result.feature_names == tuple(expected)
    columns = {name: frame[name].to_numpy() for name in "xzg"}
    for rows in (frame, columns):
        assert_close(sl.transform(result, rows), np.column_stack(list(expected.values())), 1e-6)


@pytest.mark.parametrize(("option", "right"), [("", True), (", right=FALSE", False)])
def test_a_value_on_a_break_falls_as_in_pandas(option, right, frame):
    result = sl.fit(OLS, frame[["x", "y"]], f"y ~ . + cut(x, c(-Inf, 0.3, 0.7, Inf){option})")
    expected = pd.get_dummies(pd.cut(frame["x"], [-np.inf, 0.3, 0.7, np.inf], right=right))
    assert np.array_equal(sl.transform(result, frame), expected.to_numpy()[:, 1:])
    assert result.feature_names[0].endswith("[(0.3,0.7]]" if right else "[[0.3,0.7)]")


def test_given_knots_span_patsys_natural_splines(frame):
    basis = patsy.dmatrix("cr(z, knots=[-0.5, 0.2, 1]) - 1", frame)
    expected = basis @ np.linalg.lstsq(basis, frame["y"])[0]
    assert_close(
        sl.predict(sl.fit(OLS, frame, "y ~ spline(z, knots=c(-0.5, 0.2, 1))"), frame), expected
    )


@pytest.mark.parametrize(
    "text", ["a / b", "a / b / c", "(a + b) / c", "a * b / c", "a / b * c", "a / (b + c)"]
)
def test_nesting_is_patsys(text):
    theirs = patsy.ModelDesc.from_formula(text).rhs_termlist[1:]
    ours = {frozenset(variable.label for variable in term) for term in expand(text, ()).products}
    assert ours == {frozenset(factor.code for factor in term.factors) for term in theirs}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("factor(g)", r"write C\(x\)"),
        ("ns(x, 3)", r"write spline\(x, df\)"),
        ("x > 1", r"goes in I\(\)"),
        ("I(g < 'b')", "text can only be == or !="),
        ("cut(x, 4)", "must list 2 to"),
        ("cut(x, c(2, 1))", "rising order"),
        ("cut(x, c(0, __import__))", "written as numbers"),
        ("spline(x, knots=c(exec('1')))", "no function 'exec'"),
        ("x:offset(z)", "must be added"),
        ("x - offset(z)", "must be added"),
        ("I(x > open('f'))", "no function 'open'"),
    ],
)
def test_what_cannot_be_read_is_refused_and_nothing_is_run(text, words):
    with pytest.raises(ValueError, match=words):
        Formula(text)


@pytest.mark.parametrize(
    ("text", "words"),
    [("I(g == 'B')", "has no level 'B'"), ("cut(x, c(0, 0.5))", "outside the breaks")],
)
def test_what_the_rows_contradict_is_refused(text, words, frame):
    with pytest.raises(ValueError, match=words):
        sl.fit(OLS, frame, f"y ~ {text}")
