"""A message names the cause, and a remedy that works."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxsl as sl
from tests.support import assert_close

X = np.random.default_rng(0).normal(size=(30, 2))
Y = X @ [1, -2]


def test_a_diverging_descent_is_told_to_shorten_its_step():
    solver = sl.solvers.GradientDescent(step_size=3.0, max_iter=10)
    with pytest.warns(sl.ConvergenceWarning, match="^MAX_ITER: the steps are too long"):
        sl.fit(sl.LinearRegression(solver=solver), X, Y)
    with pytest.warns(sl.ConvergenceWarning, match="^MAX_ITER: the steps are too long"):
        sl.minimize(lambda x: x**2, 1.0, solver=solver)
    with pytest.warns(sl.ConvergenceWarning, match="Raise its max_iter"):
        sl.fit(sl.LinearRegression(solver=solver.replace(step_size=0.01)), X, Y)


def test_a_retry_in_float64_works():
    target = np.array([1.0, 2.0]) / 3

    def function(p):
        return jnp.sum((p - target) ** 2)

    sl.minimize(function, np.zeros(2))
    with jax.enable_x64(True):
        assert_close(sl.minimize(function, np.zeros(2))[0], target, double=1e-12)


def test_a_minibatch_that_lacks_a_class_is_told_of_classes():
    y = np.arange(30) % 3
    network = sl.Differentiable(lambda p, X: X @ p, np.zeros((2, 3)), sl.losses.Softmax())
    for model in (network, sl.SoftmaxRegression()):
        with pytest.raises(ValueError, match="pass classes="):
            sl.objective(model, sl.init_params(model, X, y), X[:2], y[:2])


def test_a_path_into_a_pipeline_is_suggested():
    model = sl.Pipeline([sl.features.Standardize()], sl.LinearRegression())
    with pytest.raises(ValueError, match=r"It has 'model\.l1'"):
        sl.selection.path(model, X, Y, grid={"l1": [0.1]})


def test_every_column_with_a_gap_is_named():
    frame = pd.DataFrame({"a": [np.nan, 1, 2], "b": [1, 2, 3], "c": [1, np.nan, 2]})
    with pytest.raises(ValueError, match=r"'a'.*gaps in \['c'\].*sample_weight of 0"):
        sl.fit(sl.LinearRegression(), frame, [1, 2, 3])


def test_a_weighted_fit_that_replaces_an_unweighted_one_is_told_what_to_do():
    def refit(_, weight):
        return sl.fit(sl.LinearRegression(), X, Y, sample_weight=weight), None

    with pytest.raises(TypeError, match="pass each to both fits"):
        jax.lax.scan(refit, sl.fit(sl.LinearRegression(), X, Y), np.ones((2, 30)))
    assert jax.lax.scan(refit, refit(None, np.ones(30))[0], np.ones((2, 30)))[0].info.converged
