"""`Optax` gives optax's own iterates."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsl as sl
from jaxsl.sklearn import Regressor
from jaxsl.solvers import Optax
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::jaxsl.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(30, 2))
Y = 3 + X @ [1, -2]


def by_hand(optimiser, function, params, n_steps):
    memory = optimiser.init(params)
    for _ in range(n_steps):
        update, memory = optimiser.update(jax.grad(function)(params), memory, params)
        params = optax.apply_updates(params, update)
    return params


@pytest.mark.slow
def test_a_mask_sees_the_parameters_of_a_linear_model():
    def mask(params):
        return params.replace(coef=True, intercept=False)

    arguments = {"learning_rate": 0.1, "weight_decay": 0.5, "mask": mask}
    model = sl.LinearRegression(solver=Optax(optax.adamw, max_iter=10, **arguments))
    start = sl.init_params(model, X, Y)
    desired = by_hand(optax.adamw(**arguments), lambda p: sl.objective(model, p, X, Y), start, 10)
    jax.tree.map(assert_close, sl.fit(model, X, Y).params, desired)


def test_each_leaf_can_have_an_optimiser_of_its_own():
    def function(params):
        return jnp.sum((params["a"] - 1) ** 2) + (params["b"] + 2) ** 2

    transforms = {"quick": optax.sgd(0.1), "still": optax.set_to_zero()}
    arguments = {"transforms": transforms, "param_labels": {"a": "quick", "b": "still"}}
    start = {"a": jnp.zeros(2), "b": jnp.ones(())}
    found, _ = sl.minimize(
        function, start, solver=Optax(optax.multi_transform, max_iter=5, **arguments)
    )
    jax.tree.map(
        assert_close, found, by_hand(optax.multi_transform(**arguments), function, start, 5)
    )


@pytest.mark.slow
def test_lbfgs_on_float32_with_x64_on(float64):
    result = sl.fit(sl.LinearRegression(solver=Optax(optax.lbfgs)), X.astype(np.float32), Y)
    assert result.params.coef.dtype == np.float32
    np.testing.assert_allclose(result.params.coef, [1, -2], 1e-4)


@pytest.mark.slow
def test_its_arguments_have_paths_and_nadam_is_saved(tmp_path):
    model = sl.LinearRegression(solver=Optax(optax.nadam, learning_rate=0.1, max_iter=3))
    estimator = Regressor(model).set_params(model__solver__learning_rate=0.5)
    assert estimator.get_params()["model__solver__learning_rate"] == 0.5
    path = sl.selection.path(model, X, Y, grid={"solver.learning_rate": [0.1, 0.5]})
    assert_close(path[0].params.coef, sl.fit(model, X, Y).params.coef)
    sl.save(tmp_path / "fit", path[1])
    assert sl.load(tmp_path / "fit").model.solver.factory is optax.nadam
