"""An order or a label that the user gave is honoured, and a level's name changes nothing."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss, precision_score

import jaxsl as sl
from jaxsl.inputs.frames import as_table
from jaxsl.sklearn import Classifier
from tests.support import assert_close, with_formula

OLS = sl.LinearRegression()
SIZES = ["small", "medium", "large"]
EXPOSED = np.repeat([0.0, 1.0], 10)[:, None]
# 2 of 10 unexposed and 6 of 10 exposed fell ill: an odds ratio of 6.
HEALTH = np.where(np.arange(20) % 10 < np.repeat([2, 6], 10), "ill", "well")


@pytest.fixture
def shops(rng):
    frame = pd.DataFrame({"x": rng.normal(size=90), "town": np.tile(["Ayr", "Bath", "Cork"], 30)})
    frame["kind"] = rng.choice(["old", "new"], 90)
    return frame, frame["x"] + 5 * (frame["town"] == "Ayr") + rng.normal(size=90)


@pytest.fixture
def graded(rng):
    X = rng.normal(size=(150, 1))
    return X, np.array(SIZES)[np.digitize(2 * X[:, 0] + rng.logistic(size=150), [-1, 1])]


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (HEALTH, ["well", "ill"]),
        (pd.Series(pd.Categorical(HEALTH, ["well", "unused", "ill"])), None),
        (pl.Series(HEALTH, dtype=pl.Enum(["well", "ill"])), None),
        (np.where(HEALTH == "ill", 3, 8), [8, 3]),
    ],
)
def test_the_last_class_is_positive_in_fits_streams_and_metrics(y, classes):
    model = sl.LogisticRegression()
    result = sl.fit(model, EXPOSED, y, classes=classes)
    streamed = sl.scale.fit_stream(model, lambda: [(EXPOSED, y)], classes=classes, progress=False)
    assert_close(np.exp([result.params.coef[0], streamed.params.coef[0]]), 6, 1e-3)
    chances, guesses = sl.predict_proba(result, EXPOSED), sl.predict(result, EXPOSED)
    is_ill = HEALTH == "ill"
    assert_close(sl.metrics.log_loss(y, chances, classes=classes), log_loss(is_ill, chances[:, 1]))
    expected = precision_score(is_ill, EXPOSED[:, 0])
    assert_close(sl.metrics.precision(y, guesses, classes=classes), expected)


@pytest.mark.parametrize(
    ("priors", "classes"),
    [([0.9, 0.1], ["well", "ill"]), (pd.Series({"well": 0.9, "ill": 0.1}), None)],
)
def test_priors_belong_to_their_classes(priors, classes):
    result = sl.fit(sl.LDA(priors=priors), EXPOSED, HEALTH, classes=classes)
    assert_close(result.params.priors[result.classes.tolist().index("well")], 0.9)


@pytest.mark.parametrize("wrap", [np.array, lambda y: pd.Series(y, dtype="category")])
def test_the_alphabet_does_not_order_an_ordinal_response(wrap, graded):
    X, y = graded
    for fit in (
        lambda *rows: sl.fit(sl.OrdinalRegression(), *rows),
        Classifier(sl.OrdinalRegression()).fit,
    ):
        with pytest.raises(ValueError, match="text with no order"):
            fit(X, wrap(y))


@pytest.mark.slow
def test_the_wrapper_keeps_a_declared_order_and_sorts_its_columns(graded):
    X, y = graded
    wrapper = Classifier(sl.OrdinalRegression()).fit(X, pd.Series(pd.Categorical(y, SIZES, True)))
    own = sl.predict_proba(sl.fit(sl.OrdinalRegression(), X, y, classes=SIZES), X)
    assert_close(wrapper.predict_proba(X), own[:, ::-1])
    assert wrapper.classes_.tolist() == SIZES[::-1]


def test_pandas_labels_are_matched_and_never_ignored(shops):
    frame, y = shops
    X = frame[["x", "town"]]
    labelled = sl.fit(sl.LinearRegression(l2=pd.Series({"town": 0.5, "x": 0.0})), X, y)
    in_order = sl.fit(sl.LinearRegression(l2=np.array([0, 0.5, 0.5, 0.5])), X, y)
    assert_close(labelled.params.coef, in_order.params.coef)
    with pytest.raises(ValueError, match="no entry for 'town"):
        sl.fit(sl.LinearRegression(l2=pd.Series({"x": 1.0})), X, y)
    with pytest.raises(ValueError, match="has no names here"):
        sl.fit(sl.LinearRegression(l2=pd.Series({"x": 1.0})), X[["x"]].to_numpy(), y)

    result = sl.fit(OLS, X, y)
    assert_close(sl.predict(result, {"x": X["x"], "town": X["town"][::-1]}), sl.predict(result, X))
    assert_close(sl.predict(result, X.iloc[4]), sl.predict(result, X)[4])
    contrast = pd.DataFrame({"town[Cork]": [1], "town[Bath]": [-1]})
    expected = smf.ols("y ~ x + town", X.assign(y=y)).fit().f_test("town[T.Cork] = town[T.Bath]")
    assert_close(sl.inference.test(result, X, y, terms=contrast).statistic, expected.fvalue, 1e-3)


@pytest.mark.parametrize("formula", [None, "x + town"])
def test_a_penalty_treats_every_level_alike(formula, shops):
    frame, y = shops
    X, model = frame[["x", "town"]], sl.LinearRegression(l2=0.3)
    result = sl.fit(with_formula(formula, model) if formula else model, X, y)
    every = pd.get_dummies(X, dtype=float)
    assert_close(sl.predict(result, X), Ridge(0.3 * len(y)).fit(every, y).predict(every))
    assert result.feature_names == ("x", "town[Ayr]", "town[Bath]", "town[Cork]")


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        sl.LinearRegression(l1=0.1),
        sl.KNNRegressor(7),
        sl.KernelMachine(sl.LinearRegression(l2=0.1)),
    ],
)
def test_renaming_a_level_changes_no_prediction(model, shops):
    frame, y = shops
    X = frame[["x", "town"]]
    first, renamed = (sl.predict(sl.fit(model, T, y), T) for T in (X, X.replace("Ayr", "Zug")))
    assert_close(first, renamed, 1e-3)


@pytest.mark.slow
def test_a_factors_effects_are_against_its_first_level_though_each_has_a_column(shops):
    frame, y = shops
    X = frame[["x", "town"]]
    result = sl.fit(sl.LinearRegression(l2=0.3), X, y)
    effects, coef = sl.inference.effects(result, X, y), np.asarray(result.params.coef)
    assert effects.names == ("x", "town[Bath]", "town[Cork]")
    assert_close(effects.estimate, [coef[0], *(coef[2:] - coef[1])])


def test_without_an_intercept_each_group_has_its_own_mean(shops):
    frame, y = shops
    result = sl.fit(sl.LinearRegression(fit_intercept=False), frame[["town"]], y)
    assert_close(result.params.coef, y.groupby(frame["town"]).mean())


def test_a_named_reference_is_dropped_from_every_term(shops):
    frame, y = shops
    result = sl.fit(with_formula("C(town, ref='Bath'):x", sl.LinearRegression(l2=0.1)), frame, y)
    assert result.feature_names == ("C(town)[Ayr]:x", "C(town)[Cork]:x")
    flagged = frame.assign(big=frame["x"] > 0)
    assert sl.fit(with_formula("C(big, ref=True)", OLS), flagged, y).feature_names == (
        "C(big)[False]",
    )


@pytest.mark.parametrize("formula", ["C(town)", "x | town", "x"])
@pytest.mark.parametrize(("cell", "message"), [("AYR", "letter case"), ("?", "missing value")])
def test_text_is_checked_wherever_it_is_a_factor(formula, cell, message, shops):
    frame, y = shops
    frame.loc[7, "town"] = cell

    def analyse():
        result = sl.fit(with_formula(formula, OLS), frame, y)
        sl.inference.summary(result, frame, y, cov="cluster", groups=frame["town"])

    with pytest.raises(ValueError, match=message):
        analyse()


@pytest.mark.parametrize("formula", ["x + town", "x * town", "0 + town + town:x"])
def test_a_formula_does_not_round_an_indicator(shops, formula):
    frame, y = shops
    result = sl.fit(with_formula(formula, OLS), frame, y)
    by_level = sl.predict(result, np.c_[np.full(3, 2.0), np.eye(3)[:, 1:]])
    for predict in (sl.predict, jax.jit(sl.predict)):
        mixed = predict(result, np.array([[2.0, 0.3, 0.2], [2.0, np.nan, 0]]))
        assert_close(mixed[0], by_level @ np.array([0.5, 0.3, 0.2]))
        assert np.isnan(mixed[1])


@pytest.mark.slow
@pytest.mark.parametrize("formula", ["a * b * x", "a:b", "a + a:b:x"])
@pytest.mark.parametrize("l2", [None, 0.1])
def test_traced_indicators_give_what_their_levels_give(rng, formula, l2):
    frame = pd.DataFrame({"a": rng.choice(list("pqr"), 90), "b": rng.choice(list("uv"), 90)})
    frame["x"] = rng.normal(size=90)
    model = sl.LinearRegression() if l2 is None else sl.LinearRegression(l2=l2)
    result = sl.fit(with_formula(formula, model), frame, rng.normal(size=90))
    encoded = as_table(frame, result._schema, None, result.model).written_out()
    assert_close(jax.jit(sl.predict)(result, encoded), sl.predict(result, frame))


def test_a_long_search_shows_its_best_row(rng):
    X = rng.normal(size=(30, 5))
    search = sl.selection.grid_search(
        OLS,
        X,
        X[:, 0] + rng.normal(size=30),
        sl.selection.kfold(30, 3),
        grid={"l2": np.geomspace(1e-6, 1e4, 60)},
        metric=sl.metrics.mean_squared_error,
        rule="one_se",
    )
    assert 10 < search.mean.argmin() < search.best < 55
    assert f"\n{search.mean.argmin()} " in str(search)
    assert f"\n{search.best} * " in str(search)


@pytest.mark.slow
def test_dates_are_levels_and_clusters_in_any_library(shops):
    frame, y = shops
    frame = frame.assign(day=np.repeat(pd.date_range("2020-01-01", periods=9), 10))
    expected = smf.ols("y ~ x + C(day)", frame.assign(y=y)).fit()
    result = sl.fit(with_formula("x + C(day)", OLS), frame, y)
    for rows in (frame, pl.from_pandas(frame), dict(frame), frame.assign(day=frame["day"].dt.date)):
        assert_close(sl.predict(result, rows), expected.fittedvalues)
    clustered = sl.inference.summary(result, frame, y, cov="cluster", groups=frame["day"])
    assert clustered.n_clusters.tolist() == [9]


def test_ordinary_formulas_and_columns_are_read(shops):
    frame, y = shops
    assert_close(sl.predict(sl.fit(with_formula("1", OLS), frame, y), frame), y.mean())
    sl.features.Formula("(. + exp(x))^2")
    sl.features.Formula(f"({' + '.join('abcdefghijklmnopqrst')})^4")
    flags = pa.ExtensionArray.from_storage(pa.bool8(), pa.array(EXPOSED[:, 0], pa.int8()))
    assert_close(sl.fit(OLS, pa.table({"flag": flags}), 3 * EXPOSED[:, 0]).params.coef, 3)


def test_a_cell_that_was_never_seen_has_no_prediction(shops):
    frame, y = shops
    is_new = (frame["town"] == "Cork") & (frame["kind"] == "new")
    for formula in ("town * kind", "x | town:kind"):
        result = sl.fit(with_formula(formula, OLS), frame[~is_new], y[~is_new])
        with pytest.raises(ValueError, match=r"interaction 'town:kind'.*unseen"):
            sl.predict(result, frame)
        assert np.isfinite(sl.predict(result, frame[~is_new])).all()
