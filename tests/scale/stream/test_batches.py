import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse

import jaxsl as sl
from jaxsl.scale.stream.batches import Batch, Layout
from jaxsl.scale.stream.sample import Sample
from tests.streams import fit_stream
from tests.support import assert_close, coefficients

X, Y = np.arange(12.0).reshape(4, 3) ** 2, np.array([0, 1, 0, 1])
LOGISTIC = sl.LogisticRegression()


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        ((np.where(X == 25, np.nan, X), Y), ValueError, "row 1, column 2 is nan"),
        ((X * 1e300, Y), ValueError, "too large for float32"),
        ((X[:, :2], Y), ValueError, "2 columns, but earlier batches have 3"),
        ((X, Y[:3]), ValueError, "4 rows, but y has 3"),
        ((X[:0], Y), ValueError, "0 rows, but y has 4"),
        ((X, Y + 1), ValueError, "two classes, but there are 3"),
        ((X, list("abab")), TypeError, "mixes text and numbers"),
        ((X, [0, 1, None, 1]), ValueError, "missing.* row 2"),
        ((X, Y, Y), TypeError, "a pair"),
        ((scipy.sparse.csr_array(X), Y), TypeError, "dense batches"),
        ({"X": X, "y": Y, "weights": Y}, TypeError, "its keys are"),
        ({"X": X, "y": Y, "sample_weight": -Y}, ValueError, "sample_weight must be.* row 1"),
        ({"X": X, "y": Y, "offset": 1.0}, ValueError, "some batches have an offset"),
    ],
)
def test_a_bad_batch_is_named(batch, error, message):
    with pytest.raises(error, match=f"In batch 2: .*{message}"):
        fit_stream(LOGISTIC, [(X, Y), ([], []), batch])


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ([], "now has 0, as when batches.. returns an exhausted iterator"),
        ([(X, Y)], "had 2 batches, and now has 1"),
        ([(X, Y), (-X, Y), (X, Y)], "now has more"),
        ([(X, Y), (-X - 1e-9, Y)], "batch 1 holds other rows"),
        ([(X, Y), (-X, 1 - Y)], "batch 1 holds other rows"),
        ([(-X, Y), (X, Y)], "batch 0 holds other rows.* shuffling"),
    ],
)
def test_a_source_that_changes_is_an_error(later, message):
    passes = iter([[(X, Y), (-X, Y)], later])
    with pytest.raises(ValueError, match=f"changed between passes: .*{message}"):
        fit_stream(LOGISTIC, lambda: next(passes))


@pytest.mark.parametrize(
    ("model", "batches", "error", "message"),
    [
        (LOGISTIC, [], ValueError, "no rows"),
        (LOGISTIC, [{"X": X, "y": Y, "sample_weight": 0 * Y}], ValueError, "no rows"),
        (sl.LDA(), [(X, ["a"] * 4)] * 2, ValueError, "only one class, 'a'"),
        (sl.LDA(), [{"X": X, "y": Y, "offset": Y}], TypeError, "no score to offset"),
        (sl.Linear(sl.losses.Gamma()), [(X, Y)], ValueError, "y must be positive"),
        (sl.LinearRegression(l1=[1, 2]), [(X, Y)], ValueError, "l1 has 2 entries"),
        (sl.LinearRegression(), [(np.ones((1, 9000)), [1])], ValueError, "9,001 x 9,001.*7.78GB"),
        (sl.QDA(), [(np.ones((130, 1000)), np.arange(130))], ValueError, "diagonal=True"),
        (sl.SoftmaxRegression(), [(np.ones((1, 999)), [k]) for k in range(9)], ValueError, "7,000"),
        (sl.Linear(sl.losses.Hinge()), [], TypeError, "not Hinge"),
        (sl.FirthRegression(), [], TypeError, "not FirthRegression"),
        (sl.KNNClassifier(1), [], TypeError, "not KNNClassifier"),
        (LOGISTIC.replace(solver=sl.solvers.Auto(history=True)), [], TypeError, "no history"),
    ],
)
def test_what_cannot_be_fitted_is_refused(model, batches, error, message):
    with pytest.raises(error, match=message):
        fit_stream(model, batches)


def test_it_needs_a_function_and_the_host():
    with pytest.raises(TypeError, match="must be a function"):
        sl.scale.fit_stream(LOGISTIC, iter([(X, Y)]))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda model: fit_stream(model, [(X, Y)]))(LOGISTIC)


def test_a_level_that_the_first_batch_lacks_must_be_declared():
    table, y = pd.DataFrame({"town": list("bbacca")}), np.array([3, 5, 0, 7, 9, 2])

    def fit(X):
        parts = [(X[:2], y[:2]), (X[2:], y[2:])]
        return sl.scale.fit_stream(sl.LinearRegression(), lambda: iter(parts), progress=False)

    with pytest.raises(ValueError, match=r"batch 1.*'town' has 'a'.*categorical dtype lists"):
        fit(table)
    result = fit(table.astype("category"))
    assert result.feature_names == ("town[b]", "town[c]")
    assert_close(coefficients(result), [1, 3, 7])


def test_frames_are_matched_by_name(rng):
    table = pd.DataFrame(rng.normal(size=(8, 3)), columns=["a", "b", "c"])
    y = table @ [1, 10, 100]
    batches = [
        (table[:4], y[:4]),
        (table[:0], y[:0]),
        (pl.from_pandas(table.iloc[4:, ::-1]), y[4:]),
    ]
    assert_close(coefficients(fit_stream(sl.LinearRegression(), batches)), [0, 1, 10, 100])
    for changed, message in ((table[["a", "b"]], "lacks"), (table.assign(d=1), "has 4 columns")):
        with pytest.raises(ValueError, match=f"batch 1: X {message}"):
            fit_stream(sl.LinearRegression(), [(table, y), (changed, y)])


def test_a_source_may_use_its_buffer_again_and_a_bar_counts_its_rows(rng, capsys):
    def batches():
        buffer = np.empty((10, 3))
        for _ in range(3):
            yield rng.standard_normal(out=buffer), buffer @ [1, 2, 3]

    assert_close(coefficients(fit_stream(sl.LinearRegression(), batches)), [0, 1, 2, 3])
    assert not capsys.readouterr().err
    sl.scale.fit_stream(sl.LinearRegression(), batches)
    assert "pass 1: 30.0 rows" in capsys.readouterr().err


def test_the_sample_stands_for_sorted_rows_and_keeps_the_rare_ones(rng):
    n_rows, classes = 600_000, np.arange(2)
    columns = np.sort(rng.normal(size=n_rows)), rng.random(n_rows) < 1e-4
    table = np.column_stack([*columns, np.arange(n_rows) >= n_rows - 90, np.ones(n_rows)])
    layout = Layout.like(Batch(table[:, :2], table[:, 2], classes=classes))
    sample = Sample.empty(layout)
    for block in np.split(table, 20):
        sample.add(layout, block)
    rows = sample.finish(layout)
    assert len(rows) < 2**15
    np.testing.assert_array_equal(rows[:, 1:3].sum(axis=0), table[:, 1:3].sum(axis=0))
    squares = np.average(rows[:, :3] ** 2, 0, rows[:, -1])
    np.testing.assert_allclose(squares, np.mean(table[:, :3] ** 2, axis=0), rtol=0.02)
