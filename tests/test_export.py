"""Exported probabilities, with an offset. The contract exports every model's predictions."""

import jax
import numpy as np
import pytest
from jax import export

import jaxsl as sl
from jaxsl import features
from tests.support import assert_close

SOFTMAX = sl.SoftmaxRegression(l2=0.1)
MODELS = {
    "softmax": SOFTMAX,
    "qda": sl.QDA(shrinkage=0.1),
    "kernel": sl.KernelMachine(SOFTMAX),
    "one_vs_rest": sl.OneVsRest(sl.LogisticRegression(l2=0.1)),
    "spline": sl.Pipeline([features.Spline(2), features.Function(jax.nn.relu)], SOFTMAX),
    "products": sl.Pipeline(
        [features.Polynomial(2), features.RandomFourier(8, bandwidth=9.0)], SOFTMAX
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_probabilities_are_served_without_jaxsl(name, rng, serve):
    X = rng.normal(size=(90, 10)).astype(np.float32)
    result = sl.fit(MODELS[name], X, np.arange(90) % 3, key=jax.random.key(0))

    def probabilities(X, offset):
        return sl.predict_proba(result, X, offset=offset)

    n, d = export.symbolic_shape("n, 10")
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((n, d), (n,))]
    program = export.export(jax.jit(probabilities))(*shapes)
    served = [serve(program, rows, rows[:, 0]) for rows in (X[:1], X[1:])]
    assert_close(np.concatenate(served), probabilities(X, X[:, 0]), 1e-5)
