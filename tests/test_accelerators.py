"""What can be checked of a GPU's programs without one."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import jaxsl as sl
from tests.contract_entries import ENTRIES
from tests.support import assert_close, coefficients
from tests.test_contract import Trial

SMOOTH = ("logistic", "lasso", "differentiable", "qda", "local")


def rounded_products(function, *arguments):
    """The products that a GPU would be free to take in TF32."""
    program = jax.jit(function).lower(*arguments).as_text()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", program)
    return [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    yield
    jax.clear_caches()


def test_a_plain_product_is_found():
    assert rounded_products(jnp.matmul, np.eye(2), np.eye(2))


@pytest.mark.parametrize("name", ENTRIES)
def test_no_product_of_a_batch_of_fits_is_rounded(name):
    """Batching and derivative rules are traced late, outside the verb that called them."""
    trial = Trial(ENTRIES[name], np.float32)

    def run(h):
        return trial.run(h, trial.X, trial.y, trial.ones + h)[0].sum()

    function = jax.value_and_grad(run) if name in SMOOTH else run
    assert not rounded_products(jax.vmap(function), np.array([0.1, 0.2]))


@pytest.mark.slow
def test_no_product_of_inference_selection_or_sparse_fits_is_rounded(rng):
    X, y = rng.normal(size=(40, 3)), np.arange(40) % 2
    wide = sparse.random_array((40, 3000), density=0.01, rng=rng)

    def analyse(l2):
        model, score = sl.LogisticRegression(l2=l2), {"metric": sl.metrics.log_loss}
        result = sl.fit(model, X, y)
        posterior = sl.inference.laplace(result, X, y)
        return (
            sl.inference.summary(result, X, y, cov="HC3").conf_int,
            sl.inference.confidence_interval(result, X, y, X),
            posterior.covariance,
            posterior.predict_proba(X),
            sl.selection.leave_one_out(model, X, y, **score).score,
            sl.selection.cross_validate(model, X, y, sl.selection.kfold(40, 2), **score).scores,
            sl.predict_proba(sl.fit(model, wide, y), wide),
        )

    assert not rounded_products(jax.vmap(analyse), np.array([0.1, 0.2]))


@pytest.mark.slow
def test_an_accelerators_blocks_and_tiles_give_the_same_answers(rng, request):
    X = rng.normal(size=(70_000, 32)).astype(np.float32)
    y = X[:, 0] + rng.logistic(size=len(X)) > 0

    def answers():
        found = sl.neighbors(sl.fit(sl.KNNClassifier(3), X, y), X[:300] + 0.1)
        return coefficients(sl.fit(sl.LogisticRegression(), X, y)), found.index

    coef, index = answers()
    request.getfixturevalue("as_on_a_gpu")
    whole_coef, whole_index = answers()
    assert_close(whole_coef, coef)
    np.testing.assert_array_equal(whole_index, index)
