import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsl as sl
from tests import tables
from tests.support import assert_close

XOR = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), np.array(["same", "differ", "differ", "same"])


def network(params, X):
    return jnp.tanh(X @ params["hidden"] + params["bias"][None]) @ params["output"]


def random_network(key, X):
    hidden, bias, output = jax.random.split(key, 3)
    return {
        "hidden": jax.random.normal(hidden, (X.shape[1], 8)),
        "bias": jax.random.normal(bias, (8,)),
        "output": jax.random.normal(output, (8,)),
    }


@pytest.mark.slow
def test_a_small_network_learns_xor_from_any_key(dtype):
    model = sl.Differentiable(network, random_network, sl.losses.Logistic(), l2=1e-3)
    keys = jax.random.split(jax.random.key(0), 20)
    results = sl.check(jax.vmap(lambda key: sl.fit(model, *XOR, key=key))(keys))
    assert (sl.predict(results, XOR[0]) == XOR[1]).all()


def test_a_linear_function_on_unscaled_columns_matches_r(dtype):
    X, y, reference = tables.saheart()
    model = sl.Differentiable(lambda p, X: p[0] + X @ p[1], (0, np.zeros(7)), sl.losses.Logistic())
    assert_close(np.hstack(sl.fit(model, X, y).params), reference["coef"], 1e-4, 1e-9, floor=0.01)


@pytest.mark.slow
def test_a_classifiers_derivative_in_its_penalty_is_the_linear_models(dtype, rng):
    X, y = rng.normal(size=(30, 2)), np.arange(30) % 2
    own = sl.Differentiable(lambda p, X: X @ p, np.zeros(2), sl.losses.Logistic())
    plain = sl.LogisticRegression(fit_intercept=False)

    def slope(model):
        def score(l2):
            result = sl.fit(model.replace(l2=l2), X, y, sample_weight=1 + y)
            return sl.decision_function(result, X)[0]

        return jax.grad(score)(0.1)

    assert_close(slope(own), slope(plain), floor=0)


def test_the_penalty_covers_every_leaf_and_x_may_have_any_shape(dtype):
    def level(params, X):
        return jnp.full(len(X), params["a"] + params["b"])

    model = sl.Differentiable(level, {"a": 0.0, "b": 0.0}, sl.losses.Squared(), l2=1)
    result = sl.fit(model, np.zeros((2, 3, 3)), [2, 4])
    assert_close(list(result.params.values()), [1, 1], 1e-6, 1e-12)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="pass key="):
        sl.fit(sl.Differentiable(network, random_network, sl.losses.Logistic()), *XOR)
    with pytest.raises(ValueError, match=r"shape \(4,\) for this y and loss, not \(4, 2\)"):
        sl.fit(sl.Differentiable(lambda p, X: p * X, 1.0, sl.losses.Logistic()), *XOR)
