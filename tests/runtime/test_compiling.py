"""What is compiled, and when. Programs and traces are counted, and nothing is timed."""

import gc
import subprocess
import sys
import tracemalloc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxsl as sl
from jaxsl.runtime import compiling
from jaxsl.runtime.sizes import padded_size
from jaxsl.runtime.tracing import is_traced
from jaxsl.solvers.auto import Auto
from tests.support import assert_close, count_compilations


@pytest.fixture(autouse=True)
def _afresh(monkeypatch):
    monkeypatch.setenv("JAXSL_CACHE", "off")
    compiling.forget_programs()
    chex.clear_trace_counter()


def rows(n_rows, n_columns, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_columns))
    response = X[:, 0] + rng.logistic(size=n_rows)
    return X, response, response > 0


def test_twenty_groups_are_fitted_and_scored_by_two_programs():
    with count_compilations() as compiled:
        for group in range(20):
            X, _, y = rows(300 + 37 * group, 6, group)
            sl.predict_proba(sl.fit(sl.LogisticRegression(l2=1e-3), X, y), X)
    assert len(compiled) == 2


def test_models_of_growing_width_and_their_printed_summaries_take_two_programs():
    X, y, _ = rows(500, 10)
    with count_compilations() as compiled:
        for width in range(1, 11):
            result = sl.fit(sl.LinearRegression(), X[:, :width], y)
            summary = sl.inference.summary(result, X[:, :width], y)
            assert "intercept" in str(result)
            assert "intercept" in str(summary)
            assert int(result.info.rank) == width + 1
    assert len(compiled) == 2


@pytest.mark.parametrize("name", ["accuracy", "log_loss", "roc_auc", "mean_squared_error"])
def test_a_metric_has_one_program_for_many_lengths(name, rng):
    y = np.arange(200) % 2
    prediction = y[::-1] if name == "accuracy" else rng.random(200)
    with count_compilations() as compiled:
        for length in range(100, 200, 10):
            getattr(sl.metrics, name)(y[:length], prediction[:length])
    assert len(compiled) == 1


@pytest.mark.parametrize("verb", ["fit", "cross_validate"])
def test_no_later_call_compiles_or_changes_a_bit(verb):
    X, y, _ = rows(100, 3)
    model, splits = sl.LinearRegression(), sl.selection.kfold(100, 2)

    def call():
        if verb == "fit":
            return sl.predict(sl.fit(model, X, y), X)
        return sl.selection.cross_validate(
            model, X, y, splits, metric=sl.metrics.mean_squared_error
        ).scores

    first = call()
    with count_compilations() as compiled:
        for _ in range(140):
            np.testing.assert_array_equal(call(), first)
    assert not compiled


def test_a_large_numpy_array_shares_a_program_and_is_copied_once(rng):
    X = rng.standard_normal((2**20 + 900, 16), np.float32)
    y = X @ np.arange(16, dtype=np.float32)
    sl.fit(sl.LinearRegression(), X[:-500], y[:-500])
    tracemalloc.start()
    with count_compilations() as compiled:
        result = sl.fit(sl.LinearRegression(), X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert not compiled
    assert peak < 2 * X.nbytes
    assert_close(result.params.coef, np.arange(16))


@pytest.mark.slow
def test_searches_and_paths_share_programs_between_sizes_and_names():
    def search(n_rows, names):
        X, _, y = rows(n_rows, 2)
        X, y = pd.DataFrame(X, columns=names), np.where(y, *names)
        model, grid = sl.LogisticRegression(), {"l2": np.geomspace(1, 1e-3, 12)}
        splits = sl.selection.kfold(n_rows, 3)
        sl.selection.grid_search(model, X, y, splits, grid=grid, metric=sl.metrics.log_loss)
        return sl.selection.path(model, X, y, grid=grid)

    search(200, ["a", "b"])
    with count_compilations() as compiled:
        path = search(230, ["c", "d"])
    assert not compiled
    assert (path.feature_names, path.classes.tolist()) == (("c", "d"), ["c", "d"])


def test_a_penalty_as_long_as_the_padded_columns_is_still_refused():
    X, y, _ = rows(50, 3)
    with pytest.raises(ValueError, match="l2 has 15 entries, but X has 3 columns"):
        sl.fit(sl.LinearRegression(l2=np.ones(15)), X, y)


@settings(max_examples=200)
@given(st.integers(1, 10**8), st.integers(1, 10**4))
def test_a_padded_size_holds_its_rows_and_wastes_little_on_large_work(count, cost):
    size = padded_size(count, cost)
    assert size >= count
    assert size * cost <= 2**18 or size < 2 * count or count * cost <= 2**18
    assert count * cost < 2**24 or 8 * size <= 9 * count


@pytest.mark.parametrize("in_axes", [(0, None), (None, 1), (0, 1)])
def test_plain_vmaps_give_what_jit_does_and_leave_shared_results_concrete(in_axes):
    def function(a, b):
        return {"a": 2 * a, "b": b + 1, "both": a * b}

    def nested(function):
        def checked(a, b):
            results = function(a, b)
            return results, {name: is_traced(result) for name, result in results.items()}

        a, b = np.arange(6.0).reshape(2, 3), np.arange(9.0).reshape(3, 3)
        return jax.vmap(lambda a: jax.vmap(checked, in_axes)(a, b))(a)

    chex.assert_trees_all_equal(nested(compiling.compiled(function)), nested(jax.jit(function)))
    assert not jax.vmap(lambda a: is_traced(compiling.compiled(function)(a, 1.0)["b"]))(np.ones(2))[
        0
    ]


@pytest.mark.parametrize("transform", [jax.vmap, jax.jacrev, jax.jit])
def test_a_users_function_may_close_over_a_traced_value(transform):
    def nearest(goal):
        return compiling.compiled(lambda x: x * goal)(2.0)

    goals = jnp.arange(3.0)
    assert_close(transform(nearest)(goals), transform(lambda goal: 2 * goal)(goals))


@pytest.mark.parametrize("n_vmaps", [0, 1, 2])
def test_a_solver_is_traced_once_under_any_number_of_vmaps(n_vmaps, monkeypatch):
    X, _, y = rows(50, 2)
    monkeypatch.setattr(Auto, "solve_linear", chex.assert_max_traces(Auto.solve_linear, n=1))

    def fit(l2):
        return sl.fit(sl.LogisticRegression(l2=l2), X, y).params.coef

    for _ in range(n_vmaps):
        fit = jax.vmap(fit)
    assert jax.eval_shape(fit, jnp.ones((3,) * n_vmaps)).shape == (3,) * n_vmaps + (2,)


@pytest.mark.slow
@pytest.mark.parametrize("transform", [jax.vmap, jax.jacfwd])
def test_a_plain_transform_compiles_a_fallback_only_for_data_that_needs_it(transform, monkeypatch):
    X, _, y = rows(50, 2)
    jax.clear_caches()
    traced = []
    careful = sl.solvers.auto.careful_newton
    monkeypatch.setattr(
        sl.solvers.auto, "careful_newton", lambda *args: traced.append(1) or careful(*args)
    )

    def fit(X):
        model = sl.LogisticRegression()
        return transform(lambda h: sl.fit(model, X, y, offset=h.sum()).params.coef)(jnp.ones(2))

    assert np.isfinite(fit(X)).all()
    assert not traced
    assert np.isfinite(fit(X[:, [0, 0]])).all()
    assert traced


@pytest.mark.slow
def test_programs_are_released_once_there_are_too_many():
    def n_alive():
        gc.collect()
        return len(jax.extend.backend.get_backend().live_executables())

    before = n_alive()
    for shift in range(compiling.MAX_PROGRAMS + 40):
        assert int(compiling.compiled(lambda x, shift=shift: x + shift)(1)) == 1 + shift
    assert n_alive() - before <= compiling.MAX_PROGRAMS


FIRST_IMPORT_IN_A_TRACE = """
import jax, numpy as np
X = np.arange(12.0).reshape(-1, 1)
def error(l2):
    import jaxsl as sl
    splits, metric = sl.selection.kfold(12, 2), sl.metrics.mean_absolute_error
    model = sl.LinearRegression(l2=l2)
    return sl.selection.cross_validate(model, X, X[:, 0], splits, metric=metric).scores.mean()
print(*jax.jit(jax.vmap(error))(np.array([0, 1e9])).round(2).tolist())
"""


@pytest.mark.slow
def test_the_first_import_may_be_inside_a_trace():
    output = subprocess.check_output([sys.executable, "-c", FIRST_IMPORT_IN_A_TRACE])
    assert output.split() == [b"0.0", b"6.0"]
