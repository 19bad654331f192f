"""Exported predictions, in a process that has no jaxsl. The contract exports every model."""

import subprocess
import sys

import jax
import numpy as np
from jax import export

import jaxsl as sl
from jaxsl import features
from tests.support import assert_close

SERVER = """
import sys
from pathlib import Path

import numpy as np
from jax import export

sys.modules["jaxsl"] = None
for path in Path(sys.argv[1]).glob("*.program"):
    program = export.deserialize(bytearray(path.read_bytes()))
    X = np.load(path.with_name("rows.npy"))
    answers = [program.call(rows, rows[:, 0]) for rows in (X[:1], X[1:])]
    np.save(path.with_suffix(".npy"), np.concatenate(answers))
"""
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


def test_probabilities_are_served_without_jaxsl(rng, tmp_path):
    X = rng.normal(size=(90, 10)).astype(np.float32)
    np.save(tmp_path / "rows.npy", X)
    n, d = export.symbolic_shape("n, 10")
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((n, d), (n,))]
    expected = {}
    for name, model in MODELS.items():
        result = sl.fit(model, X, np.arange(90) % 3, key=jax.random.key(0))

        def probabilities(X, offset, result=result):
            return sl.predict_proba(result, X, offset=offset)

        program = export.export(jax.jit(probabilities))(*shapes)
        (tmp_path / f"{name}.program").write_bytes(program.serialize())
        expected[name] = probabilities(X, X[:, 0])
    subprocess.run([sys.executable, "-c", SERVER, tmp_path], check=True, cwd=tmp_path)
    for name, answers in expected.items():
        assert_close(np.load(tmp_path / f"{name}.npy"), answers, 1e-5)
