import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.impute import SimpleImputer

import jaxsl as sl
from jaxsl.features import Formula, Impute
from tests.support import assert_close

RIDGE = sl.LinearRegression(l2=0.1)


@pytest.fixture
def rows(rng):
    X = rng.normal(size=(40, 3)) + [0, 1000, -5]  # noqa: RUF005
    X[rng.random((40, 3)) < [0.2, 0.3, 0]] = np.nan
    return X, rng.normal(size=40)


@pytest.mark.parametrize(("strategy", "indicators"), [("median", False), ("mean", True)])
def test_it_is_scikit_learns_with_weights_as_repeats(strategy, indicators, rows, rng, dtype):
    (X, y), weight = rows, rng.integers(0, 3, 40)
    model = sl.Pipeline([Impute(strategy, indicators)], RIDGE)
    peer = SimpleImputer(strategy=strategy, add_indicator=indicators).fit(X.repeat(weight, axis=0))
    assert_close(
        sl.transform(sl.fit(model, X, y, sample_weight=weight), X), peer.transform(X), 1e-6
    )


@pytest.mark.slow
def test_under_jit_gaps_pass_and_infinities_do_not(rows):
    X, y = rows
    model, fit = sl.Pipeline([Impute()], RIDGE), jax.jit(sl.fit)
    assert_close(fit(model, X, y).params.coef, sl.fit(model, X, y).params.coef, 1e-3)
    X[0, 2] = np.inf
    assert fit(model, X, y).info.status == sl.Status.INVALID_INPUT
    with pytest.raises(ValueError, match="row 0, column 2 is inf"):
        sl.fit(model, X, y)


@pytest.mark.slow
def test_a_formula_sees_the_filled_columns_and_a_factor_its_commonest_level(rows):
    X, y = rows
    frame = pd.DataFrame({"x": np.exp(X[:, 0]), "g": ["a", "b", "b", None, "c"] * 8, "y": y})
    filled = frame.fillna({"x": frame["x"].median(), "g": "b"})
    filled = filled.assign(no_x=frame["x"].isna(), no_g=frame["g"].isna())
    expected = sl.fit(sl.LinearRegression(), filled, "y ~ log(x) + g + no_x + no_g")
    imputing = sl.Pipeline([Impute(indicators=True)], sl.LinearRegression())
    result = sl.fit(imputing, frame, "y ~ log(x) + g")
    assert result.feature_names == ("log(x)", "g[b]", "g[c]", "missing(x)", "missing(g)")
    assert_close(sl.inference.summary(result, frame).se, sl.inference.summary(expected, filled).se)
    assert_close(sl.predict(result, frame), sl.predict(expected, filled))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["median", "mean"])
def test_nothing_of_a_held_out_row_reaches_its_folds_fit(strategy, rows):
    """The first fold's other rows are predicted alike, whatever eight of its rows hold."""
    X, y = rows
    frame = pd.DataFrame(X, columns=list("abc")).assign(g=["u", "v", None, "v"] * 10, y=y)
    frame.loc[20:, "g"] = ["u", "v", "v", "u"] * 4 + ["v"] * 4
    other = frame.copy()
    other.loc[:7, ["a", "b", "c", "g", "y"]] = [9.0, 1009.0, np.nan, "u", -7.0]
    model = sl.Pipeline(
        [Impute(strategy), Formula("spline(a, 3) + b + c + g"), sl.features.Standardize()], RIDGE
    )
    first, second = (
        sl.selection.cross_predict(model, table, "y", 2).prediction for table in (frame, other)
    )
    assert_close(first[8:20], second[8:20])
    assert_close(first[:20], sl.predict(sl.fit(model, frame[20:], "y"), frame[:20]))
    assert np.abs(first - second)[20:].mean() > 0.1


def test_it_must_come_first():
    with pytest.raises(TypeError, match="Impute must be the first"):
        sl.Pipeline([sl.features.Standardize(), Impute()], RIDGE)
