"""Columns by name, whole formulas, dropped rows and unseen levels."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import jaxsl as sl
from jaxsl import plot
from jaxsl.inference import summary
from tests.support import assert_close, coefficients

OLS, LOGIT, POISSON = sl.LinearRegression(), sl.LogisticRegression(), sl.Linear(sl.losses.Poisson())


@pytest.fixture
def frame(rng):
    table = pd.DataFrame({"x": rng.normal(size=120), "g": rng.choice(list("aabc"), 120)})
    table["t"] = rng.uniform(0.5, 2, 120)
    table["y"] = rng.poisson(table["t"] * np.exp(table["x"] / 2 + (table["g"] == "b"))).astype(
        float
    )
    return table.assign(
        w=rng.integers(1, 4, 120), log_t=np.log(table["t"]), firm=np.arange(120) % 12
    )


@pytest.fixture
def gappy(frame):
    frame.loc[[3, 4], "x"] = np.nan
    frame.loc[[4, 5], "g"] = None
    frame.loc[6, "y"] = np.nan
    frame.loc[7, "t"] = np.nan  # No model below uses it.
    return frame


@pytest.mark.parametrize("library", [pd.DataFrame, lambda f: pl.DataFrame(f.to_dict("list"))])
def test_a_saved_fit_finds_its_own_columns(library, frame, tmp_path):
    table = library(frame[["x", "g", "y", "w", "log_t"]])
    named = {"sample_weight": "w", "offset": "log_t", "weights": "frequency"}
    sl.save(tmp_path / "fit.npz", sl.fit(POISSON, table, "y", **named))
    result = sl.load(tmp_path / "fit.npz")
    options = {"offset": frame["log_t"], "freq_weights": frame["w"]}
    peer = smf.glm("y ~ g + x", frame, family=sm.families.Poisson(), **options).fit()
    assert result.feature_names == ("x", "g[b]", "g[c]")
    assert_close(summary(result, table).se, peer.bse.iloc[[0, 3, 1, 2]])
    assert_close(sl.predict(result, table), peer.fittedvalues)
    with pytest.raises(ValueError, match="needs the column 'log_t' or offset="):
        sl.predict(result, frame[["x", "g"]])


@pytest.mark.slow
def test_a_formula_has_a_response_an_offset_and_clusters_by_name(frame):
    result = sl.fit(POISSON, frame, "y ~ g + x + offset(log(t))")
    model = smf.glm("y ~ g + x", frame, family=sm.families.Poisson(), offset=frame["log_t"])
    peer = model.fit()
    assert_close(coefficients(result), peer.params)
    assert_close(summary(result, frame).null_deviance, peer.null_deviance)
    clustered = summary(result, frame, cov="cluster", groups="firm").se
    assert_close(clustered, model.fit(cov_type="cluster", cov_kwds={"groups": frame["firm"]}).bse)
    new = frame.drop(columns="y").assign(t=1.0)
    expected = peer.get_prediction(new, offset=np.zeros(120)).summary_frame()
    assert_close(
        sl.inference.confidence_interval(result, frame, new).lower, expected["mean_ci_lower"]
    )
    assert_close(
        jax.jit(sl.predict)(result, np.float32([[0, 0, 0, 2]])), [2 * np.exp(peer.params.iloc[0])]
    )


def test_a_dot_leaves_out_what_is_named_and_a_response_may_be_computed(frame):
    result = sl.fit(OLS, frame[["x", "t", "w"]], "log(t) ~ .", sample_weight="w")
    assert result.feature_names == ("x",)
    assert_close(coefficients(result), smf.wls("log_t ~ x", frame, weights=frame["w"]).fit().params)


@pytest.mark.parametrize(
    ("X", "y", "error", "words"),
    [
        (None, "yy", ValueError, "y is the column 'yy', which X lacks"),
        (None, "y ~ x + y", ValueError, "is y itself"),
        (None, "y ~ I(y > 1)", ValueError, "is y itself"),
        (None, "~ x", ValueError, "needs a response"),
        (None, "y + t ~ x", ValueError, r"such as I\(y \+ t\)"),
        (None, "sqrt(x) ~ t", ValueError, "y must be finite"),
        (pd.DataFrame({"x": [], "y": []}), "y ~ x", ValueError, "X has no rows"),
        (np.eye(3), "y ~ x", TypeError, "X must be a data frame"),
    ],
)
def test_a_name_that_cannot_serve_is_refused(X, y, error, words, frame):
    with pytest.raises(error, match=words):
        sl.fit(OLS, frame if X is None else X, y, missing="drop")


def test_one_message_lists_every_column_and_the_options(gappy):
    with pytest.raises(ValueError, match=r"'x'.*gaps in \['g', 't'\].*missing=\"drop\".*Impute"):
        sl.fit(OLS, gappy, "firm ~ x + g + t")
    result = sl.fit(OLS, gappy.dropna(), "y ~ x + g + C(w)")
    with pytest.raises(
        ValueError, match=r"'z'.*levels in \['w'\].*unseen=\"average\".*gaps in \['x'\]"
    ):
        sl.predict(result, gappy.assign(g="z", w=9))


def test_rows_with_gaps_are_deleted_and_counted_as_in_statsmodels(gappy):
    result = sl.fit(OLS, gappy, "y ~ g + x", missing="drop")
    peer = smf.ols("y ~ g + x", gappy).fit()
    assert (result.n_dropped, peer.nobs) == (4, 116)
    assert "less 4 rows with gaps" in str(result)
    assert_close(summary(result, gappy).se, peer.bse)
    assert np.flatnonzero(np.isnan(sl.predict(result, gappy))).tolist() == [3, 4, 5]
    assert_close(sl.score(result, gappy), peer.rsquared)


@pytest.mark.slow
def test_every_verb_follows_the_dropped_rows(gappy):
    gappy.loc[3, "firm"] = np.nan
    result, whole = (
        sl.fit(OLS, gappy, "y ~ g + x", missing="drop"),
        gappy.dropna(subset=["x", "g", "y"]),
    )
    same = sl.fit(OLS, whole, "y ~ g + x")
    options = {"cov": "cluster", "groups": "firm"}
    assert_close(summary(result, gappy, **options).se, summary(same, whole, **options).se)
    folded = sl.selection.cross_validate(OLS, gappy, "y ~ g + x", 3, missing="drop")
    assert_close(folded.scores, sl.selection.cross_validate(OLS, whole, "y ~ g + x", 3).scores)
    for draw in (plot.terms, plot.residuals, plot.calibration, plot.diagnostics):
        axes = np.ravel(draw(result, gappy))
        assert axes[0].has_data()
        axes[0].figure.clear()
    with pytest.raises(ValueError, match="different rows"):
        sl.inference.compare(sl.fit(OLS, gappy, "y ~ g", missing="drop"), result, gappy)


@pytest.mark.parametrize("labels", [["no", "yes"], [3, 7]])
def test_a_dropped_row_has_nan_for_its_label(labels, rng):
    X, y = rng.normal(size=(30, 2)), np.array(labels)[np.arange(30) % 2]
    X[2, 1] = np.nan
    result = sl.fit(LOGIT, X, y, missing="drop")
    predicted = sl.predict(result, X)
    assert np.flatnonzero(pd.isna(predicted)).tolist() == [2]
    assert predicted[3:].tolist() == sl.predict(result, X[3:]).tolist()


IMPUTING = sl.Pipeline([sl.features.Impute()], OLS)
SLOW = {"marks": pytest.mark.slow}


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (OLS, "y"),
        (OLS, "y ~ x * g"),
        pytest.param(sl.LinearRegression(l2=0.1), "y ~ x + g", **SLOW),
        pytest.param(OLS, "y ~ x | g", **SLOW),
        pytest.param(IMPUTING, "y", **SLOW),
        pytest.param(IMPUTING, "y ~ x + g", **SLOW),
    ],
)
def test_an_unseen_level_is_nan_or_the_training_rows_average(model, y, frame):
    result = sl.fit(model, frame[["x", "g", "y", "w"]], y, sample_weight="w")
    new = pd.DataFrame({"x": 0.5, "g": list("abcz")})
    known = np.asarray(sl.predict(result, new[:3]))
    shares = frame.groupby("g")["w"].sum() / frame["w"].sum()
    assert_close(sl.predict(result, new, unseen="average"), [*known, known @ shares])
    assert_close(np.nan_to_num(sl.predict(result, new, unseen="nan"), nan=-1), [*known, -1])
    as_dict = {"x": new["x"].to_numpy(), "g": list("abcz")}
    assert_close(sl.predict(result, as_dict, unseen="average")[3], known @ shares)


@pytest.mark.slow
def test_each_fit_of_a_batch_has_its_own_average_level(frame):
    weights = np.float32([frame["g"] != "c", frame["g"] != "a"]) + 0.25
    batch = jax.vmap(lambda w: sl.fit(OLS, frame, "y ~ g", sample_weight=w))(weights)
    averages = sl.predict(batch, pd.DataFrame({"g": ["z"]}), unseen="average")
    assert_close(averages[:, 0], weights @ frame["y"].to_numpy() / weights.sum(axis=1))


def test_an_empty_cell_has_no_average(frame):
    table = frame[(frame["g"] != "c") | (frame["w"] != 1)]
    result = sl.fit(OLS, table, "y ~ g * C(w)")
    new = pd.DataFrame({"g": ["a", "c", "z"], "w": [1, 1, 2]})
    assert np.isnan(sl.predict(result, new, unseen="average")).tolist() == [False, True, True]


def test_a_threshold_moves_the_boundary(frame):
    result = sl.fit(LOGIT, frame.assign(y=np.where(frame["y"] > 1, "many", "few")), "y ~ x")
    chances = np.asarray(sl.predict_proba(result, frame))[:, 1]
    assert np.array_equal(sl.predict(result, frame, threshold=0.3) == "many", chances >= 0.3)
    with pytest.raises(ValueError, match="one probability"):
        sl.predict(result, frame, threshold=30)


def test_a_failed_entry_does_not_stop_the_others(frame):
    X, y = frame[["x"]].to_numpy(), np.where(frame["y"] > 1, "many", "few")
    batch = jax.vmap(lambda l2: sl.fit(sl.LogisticRegression(l2=l2), X, y))(np.float32([0.1, -1]))
    predicted = sl.predict(batch, X)
    assert len(batch) == 2
    assert predicted[0].tolist() == sl.predict(batch[0], X).tolist()
    assert pd.isna(predicted[1]).all()
    scores = sl.score(batch, X, y)
    assert_close(scores[0], np.mean(predicted[0] == y))
    assert np.isnan(scores[1])
    assert sl.selection.best(batch, [0.1, 0.9], metric=sl.metrics.accuracy).info.converged
    with pytest.raises(sl.FitError, match="No entry"):
        sl.selection.best(batch, [np.nan, 0.9], metric=sl.metrics.accuracy)
    choose = jax.jit(
        lambda batch, s: sl.selection.best(batch, s, metric=sl.metrics.log_loss).params.coef
    )
    assert_close(choose(batch, np.float32([2, 1])), batch[0].params.coef)
