"""Every verb gives for a frame what it gives for the matrix coded by hand.

One small least-squares problem serves throughout. Where a verb would compile a program of its own
only to repeat that, it is traced and not compiled, or is shown to refuse a bad frame.
"""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm

import jaxsl as sl
from jaxsl import inference, metrics, selection
from tests.support import assert_close

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"site": list("cab") * 8, "dose": RNG.normal(size=24)}, index=range(100, 124))
MATRIX = np.c_[FRAME.site == "b", FRAME.site == "c", FRAME.dose]
Y = pd.Series(MATRIX @ [1, -2, 0.5] + RNG.normal(size=24), FRAME.index, name="y")
NAMES = ("site[b]", "site[c]", "dose")
MODEL, SPLITS, MSE = sl.LinearRegression(), selection.kfold(24, 3), metrics.mean_squared_error
RIDGE, KEY = sl.LinearRegression(l2=0.1), jax.random.key(0)


@pytest.fixture(scope="module")
def result():
    return sl.fit(MODEL, FRAME, Y)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_fit_and_predict(convert):
    table = convert(FRAME.assign(y=Y).reset_index(drop=True))
    result = sl.fit(MODEL, convert(FRAME.reset_index(drop=True)), table["y"])
    coef = np.linalg.lstsq(np.c_[MATRIX, np.ones(24)], Y)[0]
    assert result.feature_names == NAMES
    assert_close(result.params.coef, coef[:3], 1e-5)
    for X in (table, FRAME[["dose", "site"]], MATRIX):
        assert_close(sl.predict(result, X), MATRIX @ coef[:3] + coef[3], 1e-5)


def test_apply_and_objective_take_a_fit_for_its_levels(result):
    params, no_reference = result.params, (FRAME.site != "a").to_numpy()
    assert sl.init_params(MODEL, FRAME, Y).coef.shape == (3,)
    assert_close(sl.apply(MODEL, params, FRAME), sl.predict(result, FRAME), 1e-5)
    assert_close(sl.objective(MODEL, params, FRAME, Y), result.info.objective, 1e-5)
    scores = sl.apply(result, params, FRAME[no_reference])
    assert_close(scores, np.asarray(sl.predict(result, FRAME))[no_reference], 1e-5)
    value = sl.objective(result, params, FRAME[no_reference], Y[no_reference])
    assert_close(value, np.mean((scores - Y[no_reference].to_numpy()) ** 2) / 2, 1e-5)


def test_clustered_errors_carry_the_names(result):
    groups = pd.Series(list("uuvvwwxx") * 3, FRAME.index, "category")
    table = inference.summary(result, FRAME[["dose", "site"]], Y, cov="cluster", groups=groups)
    design = np.c_[np.ones(24), MATRIX]
    peer = sm.OLS(Y, design)
    assert table.names == ("intercept", *NAMES)
    assert_close(table.se, peer.fit("pinv", "cluster", {"groups": groups.cat.codes}).bse, 1e-5)
    with pytest.raises(ValueError, match="groups's index disagrees with X's"):
        inference.summary(result, FRAME, Y, cov="cluster", groups=groups[::-1])


def test_cross_validation_encodes_the_table_once():
    design, scores = np.c_[MATRIX, np.ones(24)], []
    for test in np.asarray(SPLITS.test, bool):
        coef = np.linalg.lstsq(design[~test], Y[~test])[0]
        scores.append(np.mean((design[test] @ coef - Y[test]) ** 2))
    found = selection.cross_validate(MODEL, FRAME, Y, SPLITS, metric=MSE)
    assert_close(found.scores, scores, 1e-5)


FITTERS = {
    "fit": lambda X, y, **rows: sl.fit(MODEL, X, y, **rows),
    "path": lambda X, y, **rows: selection.path(MODEL, X, y, grid={"l2": [1, 0]}, **rows),
    "columns of y": lambda X, y, **rows: selection.fit_many(
        MODEL, X, pd.DataFrame({"u": y, "v": -y}), in_axes={"y": 1}, **rows
    ),
    "list of frames": lambda X, y, **rows: selection.fit_many(
        MODEL, [X, X[X.columns[::-1]]], [y, y], in_axes={"X": 0, "y": 0}, **rows
    ),
}
VERBS = FITTERS | {
    "cross_validate": lambda X, y, **rows: selection.cross_validate(
        MODEL, X, y, SPLITS, metric=MSE, **rows
    ),
    "grid_search": lambda X, y, **rows: selection.grid_search(
        MODEL, X, y, SPLITS, grid={"l2": [1]}, metric=MSE, **rows
    ),
    "tune": lambda X, y, **rows: selection.tune(RIDGE, X, y, SPLITS, over="l2", **rows),
    "leave_one_out": lambda X, y, **rows: selection.leave_one_out(MODEL, X, y, metric=MSE, **rows),
    "bootstrap": lambda X, y, **rows: selection.bootstrap_interval(MODEL, X, y, key=KEY, **rows),
    "influence": lambda X, y, **rows: selection.influence(MODEL, X, y, on=id, **rows),
    "init_params": lambda X, y, **rows: sl.init_params(MODEL, X, y, **rows),
    "laplace": lambda X, y, **rows: inference.laplace(sl.fit(MODEL, FRAME, Y), X, y, **rows),
}


@pytest.mark.parametrize("verb", FITTERS)
def test_every_fit_is_named_even_under_a_transform(verb):
    names = ("site[a]", *NAMES) if verb == "path" else NAMES  # A penalty keeps every level.
    assert jax.eval_shape(lambda: FITTERS[verb](FRAME, Y)).feature_names == names


@pytest.mark.parametrize("verb", VERBS)
def test_every_verb_refuses_rows_that_are_out_of_line(verb):
    with pytest.raises(ValueError, match="y's index disagrees with X's"):
        VERBS[verb](FRAME, Y.sort_values())
    for name in ("sample_weight", "offset"):
        with pytest.raises(ValueError, match=f"{name}'s index disagrees with X's"):
            VERBS[verb](FRAME, Y, **{name: pd.Series(np.ones(24))})


def test_y_may_not_stay_among_the_columns():
    for table in (FRAME.assign(y=Y), pl.from_pandas(FRAME.assign(y=Y))):
        with pytest.raises(ValueError, match="column 'y' is y itself"):
            sl.fit(MODEL, table, table["y"])
    # Arithmetic keeps a series' name.
    assert_close(sl.fit(MODEL, FRAME, 2 * FRAME.dose).params.coef, [0, 0, 2], 1e-5)


def test_a_gap_under_traced_weights_fails_only_the_entries_that_keep_its_row():
    X = FRAME.assign(site=FRAME.site.mask(FRAME.index == 105))
    weights = np.array([X.site.notna(), np.ones(24)], float)
    results = jax.vmap(lambda w: sl.fit(MODEL, X, Y, sample_weight=w))(weights)
    assert results.info.status.tolist() == [sl.Status.CONVERGED, sl.Status.INVALID_INPUT]
    kept = weights[0] > 0
    coef = np.linalg.lstsq(np.c_[MATRIX, np.ones(24)][kept], Y[kept])[0]
    assert_close(results.params.coef[0], coef[:3], 1e-5)


def test_metrics_and_splits_take_series():
    y, guess = pd.Series(list("abab"), dtype="category"), pl.Series(list("abbb"))
    assert metrics.accuracy(y.to_frame(), guess, sample_weight=pd.Series([1, 1, 2, 4])) == 0.75
    with pytest.raises(ValueError, match="prediction's index disagrees with y's"):
        metrics.accuracy(y, y[::-1])
    assert selection.stratified_kfold(y, 2).test.tolist() == [[1, 1, 0, 0], [0, 0, 1, 1]]
    assert selection.group_kfold(guess, 2).test.tolist() == [[0, 1, 1, 1], [1, 0, 0, 0]]
