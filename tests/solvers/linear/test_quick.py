"""The quick first attempt gives the careful method's answer, or gives way to it."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

import jaxsl as sl
from jaxsl.linalg.cholesky import bare_inverse_root
from jaxsl.runtime.compiling import forget_programs
from jaxsl.solvers import auto
from tests.routes import chosen_for
from tests.support import assert_close, count_compilations


def rows(seed, correlation=0.0, unit=1.0, steepness=1.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(300, 3))
    X[:, 1] = correlation * X[:, 0] + np.sqrt(1 - correlation**2) * X[:, 1]
    y = rng.random(300) < expit(steepness * X.sum(axis=1))
    return X * [1, 1, unit], y


@pytest.mark.slow
@given(
    seed=st.integers(0, 999),
    correlation=st.sampled_from([0, 0.99, 0.9998, 0.99999, 1]),
    unit=st.sampled_from([1e-24, 1e-19, 1, 1e21]),
    steepness=st.sampled_from([0.1, 1, 6]),
)
def test_the_default_agrees_with_careful_newton(dtype, seed, correlation, unit, steepness):
    X, y = rows(seed, correlation, unit, steepness)
    assert chosen_for(sl.LogisticRegression(), X, y).first is auto.quick_newton
    default, careful = (
        sl.fit(sl.LogisticRegression(solver=solver), X.astype(dtype), y)
        for solver in (None, sl.solvers.Newton())
    )
    assert default.info.rank == careful.info.rank == (3 if correlation == 1 else 4)
    assert_close(sl.decision_function(default, X), sl.decision_function(careful, X), 3e-4, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("model", [sl.LogisticRegression(), sl.LinearRegression()], ids=repr)
def test_fallbacks_are_compiled_only_for_data_that_needs_them(model, monkeypatch):
    monkeypatch.setenv("JAXSL_CACHE", "off")
    (X, y), (twins, _) = rows(0), rows(0, correlation=1)
    forget_programs()
    with count_compilations() as compiled:
        sl.fit(model, X[1:], y[1:])
        usual = sum("_fit" in event["fun_name"] for event in compiled)
        result = sl.fit(model, twins[1:], y[1:])
    assert (usual, sum("_fit" in event["fun_name"] for event in compiled)) == (1, 2)
    assert result.model.solver is None
    assert_close(result.params.coef[0], result.params.coef[1])


def test_a_verb_on_concrete_data_works_inside_the_users_jit():
    X, y = rows(0, correlation=1)
    rank = jax.jit(lambda: sl.fit(sl.LinearRegression(), X, y).info.rank)()
    assert rank == 3


@pytest.mark.parametrize("size", [1, 5, 20])
def test_both_ways_of_inverting_agree_with_numpy_and_flag_an_indefinite_matrix(size, dtype, rng):
    columns = rng.normal(size=(100, size)) * np.geomspace(1e-3, 1e3, size)
    matrix, invert = columns.T @ columns, jax.jit(bare_inverse_root)
    factor = invert(matrix.astype(dtype))
    assert_close(np.asarray(factor.root) @ matrix @ np.asarray(factor.root).T, np.eye(size))
    assert_close(factor.inflation, (np.diag(np.linalg.inv(matrix)) * np.diag(matrix)).max())
    matrix[0, 0] *= -1
    assert invert(matrix.astype(dtype)).inflation == np.inf
