import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxsl as sl
from tests.support import assert_close

X = np.array([[0.0, 1], [1, 0], [2, 2], [3, 1], [4, 0], [5, 3]])
Y = np.array([0, 1, 0, 1, 0, 1])
MODEL = sl.LogisticRegression(l2=0.1)


def spoiled(array, index, value):
    array = np.array(array, type(value))
    array[index] = value
    return array


REFUSED = [
    ({"X": X[:, 0]}, ValueError, r"X\[:, None\]"),
    ({"X": X[:0], "y": Y[:0]}, ValueError, "no rows"),
    ({"X": [[1, 2], [3]]}, ValueError, "rectangular"),
    ({"X": spoiled(X, (4, 1), np.nan)}, ValueError, "row 4, column 1 is nan"),
    ({"offset": spoiled(np.zeros(len(X)), 4, np.nan)}, ValueError, 'row 4 is nan.*missing="drop"'),
    ({"X": jnp.asarray(spoiled(X, (2, 0), np.inf))}, ValueError, "row 2, column 0 is inf"),
    ({"X": spoiled(X, (3, 0), 1e300)}, ValueError, "too large for float32"),
    ({"X": np.ma.masked_equal(X, 4)}, ValueError, "row 4, column 0"),
    ({"X": X.astype(str)}, TypeError, "real numbers"),
    ({"X": X + 1j}, TypeError, "real numbers"),
    ({"y": sparse.csr_array(X)}, TypeError, "y is sparse"),
    ({"X": pd.DataFrame({"age": spoiled(Y, 1, np.nan)})}, ValueError, "row 1, column 'age'"),
    ({"y": Y[:5]}, ValueError, "X has 6 rows, but y has 5"),
    ({"y": Y[:, None]}, ValueError, r"y must have shape \(6,\)"),
    ({"y": spoiled(Y, 2, np.nan)}, ValueError, "y is missing.* row 2"),
    ({"y": pd.Series(["a", "b", "a", None, "a", "b"])}, ValueError, "y is missing.* row 3"),
    ({"y": np.array(["a", 1] * 3, object)}, TypeError, "mixes text and numbers"),
    ({"y": 0 * Y}, ValueError, "only one class"),
    ({"y": np.arange(6) % 3}, ValueError, "SoftmaxRegression"),
    ({"classes": [0, 2]}, ValueError, "y is 1 in row 1"),
    ({"classes": [0, 0]}, ValueError, "distinct"),
    ({"sample_weight": spoiled(Y, 4, -1)}, ValueError, "sample_weight .* row 4 is -1"),
    ({"sample_weight": 0 * Y}, ValueError, "zero in every row"),
    ({"sample_weight": Y}, ValueError, "only one class"),
    ({"offset": spoiled(Y, 5, np.inf)}, ValueError, "offset .* row 5"),
    ({"offset": X}, ValueError, "offset has shape"),
    ({"init": sl.LinearParams(np.zeros(3), 0.0)}, ValueError, r"shapes \(2,\) and \(\)"),
    ({"init": sl.LinearParams(np.zeros(2), np.nan)}, ValueError, "init.intercept must be finite"),
    ({"model": sl.LogisticRegression}, TypeError, "with brackets"),
    ({"model": MODEL.replace(l2=-1)}, ValueError, "l2 must be finite and not negative"),
    ({"model": MODEL.replace(l2=[1, 2, 3])}, ValueError, "use jax.vmap"),
    ({"model": sl.Linear(sl.losses.Huber(delta=0))}, ValueError, "delta must be positive"),
    ({"model": sl.LinearRegression(), "classes": [0, 1]}, TypeError, "for classifiers"),
    ({"model": sl.LinearRegression(), "y": spoiled(Y, 3, np.nan)}, ValueError, "y .* row 3"),
]


@pytest.mark.parametrize(("change", "error", "message"), REFUSED, ids=[case[2] for case in REFUSED])
def test_concrete_bad_input_is_named_even_inside_a_transform(change, error, message):
    def run():
        return sl.fit(**({"model": MODEL, "X": X, "y": Y} | change))

    for attempt in (run, jax.jit(run)):
        with pytest.raises(error, match=message):
            attempt()


def test_a_concrete_fault_is_named_beside_a_traced_penalty():
    with pytest.raises(ValueError, match="row 4, column 1"):
        jax.vmap(lambda l2: sl.fit(MODEL.replace(l2=l2), spoiled(X, (4, 1), np.nan), Y))(
            jnp.ones(2)
        )


def test_traced_labels_need_classes_and_must_be_among_them():
    y = jnp.array([[0, 1, 2, 0, 1, 2], [0, 1, 3, 0, 1, 2], [-1, 1, 2, 0, 1, 2], [1] * 6])
    model = sl.SoftmaxRegression(l2=0.1)
    with pytest.raises(ValueError, match="pass classes="):
        jax.vmap(lambda y: sl.fit(model, X, y))(y)
    results = jax.vmap(lambda y: sl.fit(model, X, y, classes=jnp.arange(3)))(y)
    assert results.info.status.tolist() == [sl.Status.CONVERGED] + [sl.Status.INVALID_INPUT] * 3
    assert np.isnan(results.params.coef[1:]).all()


@pytest.mark.slow
def test_two_traced_classes_are_found_and_a_third_is_invalid():
    fit = jax.jit(sl.fit)
    result = fit(MODEL, X, 10 * Y - 3)
    assert result.classes.tolist() == [-3, 7]
    assert_close(result.params.coef, sl.fit(MODEL, X, Y).params.coef, 1e-6)
    assert fit(MODEL, X, np.arange(6) % 3).info.status == sl.Status.INVALID_INPUT


@pytest.mark.parametrize(
    "labels",
    [(False, True), (-1, 1), ("no", "yes"), (1.1, 1.2), (3_000_000_001, 3_000_000_002)],
    ids=str,
)
def test_labels_come_back_as_they_were_given(labels):
    result = sl.fit(MODEL, X, np.array(labels)[Y])
    index = jax.jit(sl.predict_index)(result, X)
    np.testing.assert_array_equal(index, sl.predict(sl.fit(MODEL, X, Y), X))
    assert sl.predict(result, X).tolist() == [labels[i] for i in index]
    assert type(result.classes.tolist()[0]) is type(labels[0])


def test_consecutive_timestamps_keep_their_digits():
    seconds = np.arange(3600)
    for stamps in (1_700_000_000 + seconds, 1.7e12 + seconds, -(2**40) + seconds):
        result = sl.fit(sl.LinearRegression(), stamps[:, None], seconds / 3600)
        assert_close(sl.predict(result, stamps[:, None]), seconds / 3600, 1e-6)


def test_precision_follows_x(float64):
    for given, held in [(np.float32, np.float32), (np.float16, np.float32), (int, np.float64)]:
        result = sl.fit(sl.LinearRegression(l2=np.float64(1)), X.astype(given), Y * 1.0)
        assert result.params.coef.dtype == sl.predict(result, X).dtype == held


def test_a_data_frames_columns_are_matched_by_name():
    frame = pd.DataFrame(X, columns=["a", "b"])
    result = sl.fit(sl.LinearRegression(), frame, frame.a + 10 * frame.b)
    assert result.feature_names == ("a", "b")
    assert_close(sl.predict(result, frame[["b", "a"]]), X @ [1, 10], 1e-5)
    with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
        sl.predict(result, frame[["a"]])


def test_the_users_array_is_not_shared():
    given = X.astype(np.float32)
    result = sl.fit(MODEL, given, Y)
    before = np.array(sl.predict_proba(result, X))
    given[:] = 0
    np.testing.assert_array_equal(sl.predict_proba(result, X), before)
