import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

import jaxsl as sl
from tests.support import assert_close

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(40, 2)) + 3, RNG.integers(0, 2, 40)
MODEL = sl.LogisticRegression(l2=0.1)


@pytest.fixture(scope="module")
def grid():
    def fit(l2, scale):
        return sl.fit(MODEL.replace(l2=scale * l2), X, Y)

    return jax.vmap(jax.vmap(fit, (0, None)), (None, 0))(
        jnp.array([0.1, 1, 2]), jnp.array([1, -1.0])
    )


@pytest.mark.slow
def test_verbs_map_over_a_batch_and_indexing_selects(grid):
    single = sl.fit(MODEL, X, Y)
    assert sl.predict_proba(grid, X).shape == (2, 3, 40, 2)
    assert_close(sl.predict_proba(grid, X)[0, 0], sl.predict_proba(single, X), 1e-6)
    np.testing.assert_array_equal(sl.predict(grid[0], X)[0], sl.predict(single, X))
    assert_close(grid[0, -1].model.l2, 2)
    assert [entry.info.status.shape for entry in grid] == [(3,), (3,)]
    with pytest.raises(IndexError):
        grid[2]
    with pytest.raises(TypeError, match="single fit"):
        single[0]


def test_check_names_the_failed_entries(grid):
    good = grid[0]
    assert sl.check(good) is good
    with pytest.raises(
        sl.FitError, match=r"3 of 6 .*\n.*\(1, 0\), \(1, 1\), \(1, 2\): INVALID_INPUT"
    ):
        sl.check(grid)
    statuses = np.array([sl.Status.UNCHECKED, sl.Status.CONVERGED, sl.Status.STALLED])
    with pytest.raises(sl.FitError, match="1 of 3 fits failed"):
        sl.check(sl.Info(statuses, 0, 0, 0))


def test_a_nan_score_never_becomes_a_label(grid):
    assert (sl.predict_index(grid, X)[1] == -1).all()
    with pytest.raises(ValueError, match="row 1 is NaN"):
        sl.predict(grid[0, 0], [[1, 2], [np.nan, 2]])


@pytest.mark.slow
def test_objective_is_the_stated_formula_and_stationary_at_the_fit(dtype):
    weight, offset = np.arange(40) % 3, np.linspace(-1, 1, 40)
    rows = {"sample_weight": weight, "offset": offset}
    params = sl.init_params(MODEL, X, Y).replace(coef=jnp.array([0.5, -1]))
    scores = X @ [0.5, -1] + offset
    losses = -np.log(expit(scores * (2 * Y - 1)))
    assert_close(sl.apply(MODEL, params, X, offset=offset), scores, 1e-6, 1e-14)
    desired = np.average(losses, weights=weight) + 0.1 / 2 * 1.25
    assert_close(sl.objective(MODEL, params, X, Y, **rows), desired, 1e-6, 1e-14)

    result = sl.fit(MODEL, X, Y, **rows)
    value, gradient = jax.value_and_grad(sl.objective, 1)(MODEL, result.params, X, Y, **rows)
    assert_close(value, result.info.objective, 1e-6, 1e-14)
    assert_close(np.hstack(jax.tree.leaves(gradient)), 0, 1e-6, 1e-13)
    with pytest.raises(ValueError, match="pass offset=0"):
        sl.predict(result, X)


def test_replaced_params_are_the_ones_that_predict():
    result = sl.fit(MODEL, X, Y).replace(
        params=sl.LinearParams(jnp.array([1.0, 0]), jnp.array(2.0))
    )
    assert_close(sl.decision_function(result, X), X[:, 0] + 2, 1e-6)


def test_a_row_is_predicted_the_same_in_any_batch():
    result = sl.fit(MODEL, X + 1e9, Y)
    alone = sl.decision_function(result, X[:1] + 1e9)
    assert_close(sl.decision_function(result, np.r_[X[:1] + 1e9, [[0, 0]]])[:1], alone, 1e-6)


def test_a_fit_survives_pickling():
    result = sl.fit(MODEL, X, np.array(["a", "b"])[Y])
    np.testing.assert_array_equal(
        sl.predict_proba(pickle.loads(pickle.dumps(result)), X), sl.predict_proba(result, X)
    )


def test_misuse_is_named():
    regression = sl.fit(sl.LinearRegression(), X, Y)
    with pytest.raises(TypeError, match="for classifiers"):
        sl.predict_proba(regression, X)
    with pytest.raises(ValueError, match="X has 1 columns, but the model was fitted on 2"):
        sl.predict(regression, X[:, :1])
    with pytest.raises(TypeError, match="the Fit that fit"):
        sl.predict(MODEL, X)
    with pytest.raises(TypeError, match="solver must be None or one of"):
        sl.LogisticRegression(solver="lbfgs")
    with pytest.raises(TypeError, match="has no field 'C'"):
        MODEL.replace(C=1)


@pytest.mark.slow
def test_importing_changes_no_setting_and_loads_no_extra():
    program = (
        "import sys, jax; before = dict(jax.config.values); import jaxsl;"
        "assert before.items() <= jax.config.values.items();"
        "assert not {'pandas', 'sklearn', 'matplotlib'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_batch_predicts_without_a_copy_of_x_for_each_entry(grid):
    queries = jax.ShapeDtypeStruct((1000, 2), np.float32)
    program = str(jax.make_jaxpr(sl.decision_function)(grid, queries))
    assert "f32[2,3,1000]" in program
    assert "3,1000,2]" not in program


def test_a_float64_fit_is_never_rounded_by_use_without_x64():
    X, y = 1.7e9 + np.arange(4.0)[:, None], np.arange(4.0)
    with jax.enable_x64(True):
        result = sl.fit(sl.LinearRegression(), X, y)
        batch = jax.tree.map(lambda leaf: leaf[None], result)
    for use in (
        lambda: sl.predict(result, X),
        lambda: sl.predict(jax.device_get(result), X),
        lambda: sl.inference.summary(result, X, y),
        lambda: batch[0],
    ):
        with pytest.raises(ValueError, match="This fit is float64, and JAX's x64 is off"):
            use()
    assert "CONVERGED" in str(batch)
