"""What is compiled, and when. Programs and traces are counted, and nothing is timed."""

import gc
import os
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsl as sl
from jaxsl.runtime import compiling
from jaxsl.solvers.auto import Auto
from tests.support import assert_close, count_compilations


@pytest.fixture(autouse=True)
def _afresh():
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


def test_a_shape_that_stays_in_use_gets_one_program_of_its_own():
    X, y, _ = rows(100, 3)
    result = sl.fit(sl.LinearRegression(), X, y)
    first = sl.predict(result, X)
    with count_compilations() as compiled:
        for _ in range(2 * compiling.CALLS_UNTIL_OPTIMISED):
            last = sl.predict(result, X)
    assert len(compiled) == 1
    assert_close(last, first, 1e-6)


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


CACHED = """
import sys, jax, jaxsl as sl
jax.numpy.ones(1) + 1  # JAX has decided by now that there is no cache.
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
sl.enable_cache(*sys.argv[1:])
result = sl.fit(sl.LinearRegression(), [[0], [1]], [1, 3])
print(round(sl.predict(result, [[2]]).item(), 3), events.count("cache_hits"))
"""


@pytest.mark.slow
def test_a_second_process_reads_every_program_from_the_cache(tmp_path):
    def run(*args):
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-c", CACHED, *args], env=environment)

    assert run(tmp_path / "jaxsl").split() == [b"5.0", b"0"]
    by_default = () if sys.platform == "linux" else (tmp_path / "jaxsl",)
    assert run(*by_default).split() == [b"5.0", b"2"]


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
