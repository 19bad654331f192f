import json
import subprocess

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import jaxsl as sl
from tests.scale.on_four_devices import CHECKS
from tests.scale.workers import start

COLUMN = np.arange(3.0)[:, None]


@pytest.mark.slow
def test_four_devices_give_the_answers_of_one_and_never_gather_the_rows(tmp_path):
    flags = f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text"
    with start("on_four_devices", tmp_path, *CHECKS, flags=flags, stdout=subprocess.PIPE) as worker:
        outcomes = json.loads(worker.communicate()[0])
    assert outcomes.pop("control_that_gathers").startswith("exchanges")
    failures = [f"{name}: {outcome}" for name, outcome in outcomes.items() if outcome != "ok"]
    assert not failures, "\n".join(failures)


@given(n=st.integers(1, 9), kind=st.sampled_from([bool, np.int8, np.int64, np.float16, float]))
def test_rows_keep_their_values_and_labels_their_kind(dtype, n, kind):
    X, y = np.arange(2 * n).reshape(n, 2), (np.arange(n) % 2).astype(kind)
    spread, labels, weight, ids = sl.scale.shard(X, pd.Series(y), 10**9 + np.arange(n))
    assert (spread.dtype, weight.dtype, labels.dtype.kind) == (dtype, dtype, y.dtype.kind)
    for held, expected in ((spread, X), (labels, y), (weight, 1), (ids, 10**9 + np.arange(n))):
        np.testing.assert_array_equal(np.asarray(held)[:n], expected)
    assert not np.asarray(weight)[n:].any()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((COLUMN, ["a", "b", "a"]), TypeError, "y holds text"),
        ((COLUMN, [0, 1, 0], pd.Series(["a", None, "b"])), TypeError, r"more_rows\[0\] holds text"),
        ((pd.DataFrame(COLUMN), [0, 1, 0]), TypeError, "cannot keep its column names"),
        ((scipy.sparse.csr_array(COLUMN), [0, 1, 0]), TypeError, "dense"),
        ((COLUMN, [0, 1]), ValueError, r"3 rows, but y has shape \(2,\)"),
        ((COLUMN, [0, 1, 0], 1.0), ValueError, r"more_rows\[0\] has shape \(\)"),
        ((COLUMN, [0, 1, 3_000_000_001]), ValueError, "3000000001, which is too large for int32"),
        ((COLUMN[:0], []), ValueError, "no rows"),
        ((1.0, [0]), ValueError, "single number"),
    ],
)
def test_what_an_array_cannot_hold_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        sl.scale.shard(*arguments)


def test_a_negative_weight_and_a_trace_are_refused():
    with pytest.raises(ValueError, match="row 1 is -1"):
        sl.scale.shard(COLUMN, [0, 1, 0], sample_weight=[1, -1, 1])
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(sl.scale.shard)(COLUMN, COLUMN)


@pytest.mark.parametrize("kind", [float, np.int64])
def test_digits_are_not_lost_in_silence(rng, kind):
    seconds = (1.7e9 + np.arange(3600)).astype(kind)
    X = np.column_stack([np.arange(3600), seconds]).astype(kind)
    with pytest.warns(UserWarning, match="X's column 1 lies near 1.7e") as caught:
        sl.scale.shard(X, np.zeros(3600))
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="y lies near"):
        sl.scale.shard(X[:, :1], seconds.astype(float))
    with jax.enable_x64(True):
        np.testing.assert_array_equal(np.asarray(sl.scale.shard(X, seconds)[0])[:3600], X)


def test_columns_that_keep_their_digits_raise_no_warning(rng):
    years, constant = 2000.0 + np.arange(100), np.full(100, 1e9 + 0.1)
    X = np.column_stack([years, constant, 20 + rng.normal(size=100), np.full(100, np.nan)])
    np.testing.assert_allclose(np.asarray(sl.scale.shard(X, years)[0])[:100], X, rtol=1e-7)
