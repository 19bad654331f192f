"""Large factors stay codes, and give what their indicators give."""

import numpy as np
import pandas as pd
import pytest

import jaxsl as sl
from jaxsl.core.table import Table
from jaxsl.inputs.frames import read_table
from jaxsl.inputs.training import prepare_inputs
from jaxsl.linalg import coded
from jaxsl.scale.stream.batches import BatchReader
from jaxsl.solvers import auto
from tests.support import assert_close

N = 700
rng = np.random.default_rng(0)
FRAME = pd.DataFrame({"a": pd.Categorical(rng.integers(30, size=N)), "t": 1.7e9 + np.arange(N)})
FRAME = FRAME.assign(b=rng.choice(list("pqrstu"), N), x=rng.normal(size=N))
DENSE = read_table(FRAME)[0]
EVERY_LEVEL = pd.get_dummies(FRAME, dtype=float)[
    [*(f"a_{k}" for k in range(30)), "t", *(f"b_{k}" for k in "pqrstu"), "x"]
].to_numpy()
SCORE = FRAME["x"].to_numpy() + np.sin(FRAME["a"].to_numpy(int)) / 2 + rng.logistic(size=N)
COUNTS = rng.poisson(np.exp(SCORE / 4))
THREE = np.digitize(SCORE, [-1, 1])


@pytest.fixture
def _small_tables_are_coded(monkeypatch):
    monkeypatch.setattr(coded, "_FEW_ENTRIES", 0)
    X = prepare_inputs(sl.LinearRegression(), FRAME, SCORE).data.X
    assert isinstance(X, coded.CodedColumns)


CASES = {
    "least squares": (sl.LinearRegression(), SCORE),
    "poisson": (sl.Linear(sl.losses.Poisson(), l2=np.linspace(0, 0.1, 36)), COUNTS),
    "lasso": (sl.LogisticRegression(l1=0.002), SCORE > 0),
    "hinge": (sl.Linear(sl.losses.Hinge(), l2=0.01), SCORE > 0),
    "softmax": (sl.SoftmaxRegression(l2=0.01), THREE),
    "one vs one": (sl.OneVsOne(sl.LogisticRegression(l2=0.01)), THREE),
    "no intercept": (sl.Linear(sl.losses.Huber(), fit_intercept=False, l2=0.01), SCORE),
    "lbfgs": (sl.LogisticRegression(l2=0.01, solver=sl.solvers.LBFGS()), SCORE > 0),
}


@pytest.mark.slow
@pytest.mark.usefixtures("_small_tables_are_coded")
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (i > 2)) for i, n in enumerate(CASES)]
)
def test_codes_give_the_fit_of_indicators(name):
    model, y = CASES[name]
    weight = np.arange(N) % 4
    gappy = FRAME.assign(b=FRAME["b"].where(weight > 0))
    dense = DENSE if name in ("least squares", "poisson") else EVERY_LEVEL
    ours, theirs = (sl.fit(model, X, y, sample_weight=weight) for X in (gappy, dense))
    assert_close(sl.decision_function(ours, FRAME), sl.decision_function(theirs, dense), 1e-3)
    assert_close(sl.decision_function(ours, dense), sl.decision_function(ours, FRAME), 1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("_small_tables_are_coded")
@pytest.mark.parametrize("cov", ["HC3", "cluster"])
def test_errors_are_those_of_indicators(cov):
    options = {"cov": cov, "groups": np.arange(N) % 50 if cov == "cluster" else None}
    ours, theirs = (
        sl.inference.summary(sl.fit(sl.LinearRegression(), X, SCORE), X, SCORE, **options)
        for X in (FRAME, DENSE)
    )
    assert ours.names[29:32] == ("a[29]", "t", "b[q]")
    assert_close(ours.se, theirs.se, 1e-4, floor=0)


@pytest.mark.slow
@pytest.mark.usefixtures("_small_tables_are_coded")
def test_selection_and_nested_factors():
    options = {"metric": sl.metrics.mean_squared_error}
    ridge = sl.LinearRegression(l2=0.01)
    splits = sl.selection.kfold(N, 3)
    for score in (
        lambda X: sl.selection.cross_validate(ridge, X, SCORE, splits, **options).scores,
        lambda X: sl.selection.leave_one_out(ridge, X, SCORE, **options).score,
    ):
        assert_close(score(FRAME), score(EVERY_LEVEL))
    nested = FRAME.assign(c=pd.Categorical(FRAME["a"].to_numpy(int) // 10))
    ours, theirs = (
        sl.fit(sl.LinearRegression(), X, SCORE) for X in (nested, read_table(nested)[0])
    )
    assert ours.info.rank == theirs.info.rank == 37
    assert_close(ours.params.coef, theirs.params.coef)


@pytest.mark.usefixtures("_small_tables_are_coded")
def test_factors_take_newtons_method_on_cross_tables():
    model, data, _, _ = prepare_inputs(sl.Linear(sl.losses.Poisson()), FRAME, COUNTS)
    assert auto.choose_method(model.problem(data)).first is auto.quick_newton


def test_a_hundred_thousand_levels_have_their_shrunken_means():
    codes = np.arange(200_000) // 2
    y = np.sin(np.arange(200_000.0))
    frame = pd.DataFrame({"id": pd.Categorical(codes)})
    result = sl.fit(sl.LinearRegression(l2=1 / len(y), fit_intercept=False), frame, y)
    assert_close(result.params.coef, np.bincount(codes, y) / 3)
    with pytest.raises(ValueError, match="indicators would be 200,000 x 100,000"):
        sl.fit(sl.KNNRegressor(1), frame, y)


@pytest.mark.parametrize("pattern", ["district {}", "{:05d}", "9{:04d}"])
def test_text_that_repeats_is_a_factor(pattern):
    text = [pattern.format(code) for code in np.arange(1500) % 300]
    assert len(read_table(pd.DataFrame({"place": text}))[1][0].levels) == 300


def test_round_amounts_as_text_are_still_refused():
    with pytest.raises(TypeError, match="text where numbers belong"):
        read_table(pd.DataFrame({"pay": ["25000", "31000"] * 9}))


def test_a_stream_writes_out_a_block_at_a_time_with_the_same_checksum(monkeypatch):
    model = sl.LinearRegression()
    written_out = BatchReader(model, None).read((FRAME, SCORE))
    monkeypatch.setattr(coded, "_FEW_ENTRIES", 0)
    batch = BatchReader(model, None).read((FRAME, SCORE))
    assert isinstance(batch.X, Table)
    assert batch.checksum == written_out.checksum
    batches = [(FRAME[rows], SCORE[rows]) for rows in (slice(300), slice(300, N))]
    streamed = sl.scale.fit_stream(model, lambda: iter(batches), progress=False)
    assert_close(sl.predict(streamed, FRAME), sl.predict(sl.fit(model, DENSE, SCORE), DENSE))
