"""Time and memory at a usual size and at ten times it, for each family of models.

Each work is one compiled program on float32 JAX arrays. Its memory is what XLA reserves beyond the
arguments, which is exact, and its time is that of the second call.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxsl as sl
from benchmarks._harness import timed
from benchmarks._synthetic import correlated_columns

N_QUERIES = 1000


def make_data(rows, columns, classes):
    """A response, or with `classes` labels, that depends on a noisy linear score."""
    rng = np.random.default_rng(0)
    X = correlated_columns(rng, rows, columns)
    scores = X @ rng.standard_normal((columns, classes or 1), np.float32) / np.sqrt(columns)
    scores += rng.gumbel(size=scores.shape)
    return jnp.asarray(X), jnp.asarray(scores.argmax(axis=1) if classes else scores[:, 0])


def measure(model, rows, columns=32, classes=None, batch=None, predicts=False):
    def work(model, X, y):
        labels = None if classes is None else np.arange(classes)
        result = sl.fit(model, X, y, classes=labels, key=jax.random.key(0))
        return result.info, sl.predict(result, X[:N_QUERIES]) if predicts else result.params

    def sweep(model, X, y):
        return jax.vmap(lambda l2: work(model.replace(l2=l2), X, y))(jnp.geomspace(1e-4, 1, batch))

    arguments = model, *make_data(rows, columns, classes)
    program = jax.jit(sweep if batch else work).lower(*arguments).compile()
    seconds, (info, _) = [timed(lambda: program(*arguments)) for _ in range(2)][1]
    if not isinstance(model, sl.Perceptron):
        sl.check(info)
    memory = program.memory_analysis()
    return seconds, (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 1e6


def tenfold(name, model, grows="rows", **usual):
    small, large = measure(model, **usual), measure(model, **usual | {grows: 10 * usual[grows]})
    return {
        "Model": name,
        "Rows": f"{usual['rows']:,}",
        "What grows tenfold": grows if grows == "rows" else f"{grows}, from {usual[grows]}",
        "Seconds": f"{small[0]:.3f}",
        "Time grows": f"{large[0] / small[0]:.1f}x",
        "MB": f"{small[1]:.1f}",
        "Memory grows": f"{large[1] / small[1]:.1f}x",
    }


def linear():
    """Logistic and softmax regression on 100,000 x 32, as one size at a time grows tenfold."""
    logistic, usual = sl.LogisticRegression(l2=1e-4), {"rows": 100_000, "columns": 32}
    yield tenfold("logistic", logistic, "rows", classes=2, **usual)
    yield tenfold("logistic", logistic, "columns", classes=2, **usual)
    yield tenfold("softmax", sl.SoftmaxRegression(l2=1e-4), "classes", classes=3, **usual)
    yield tenfold("logistic", logistic, "batch", classes=2, batch=10, **usual)


def classes():
    """Softmax regression on 50,000 x 32, from 10 classes to 100."""
    yield tenfold("softmax", sl.SoftmaxRegression(l2=1e-4), "classes", rows=50_000, classes=10)


def solved():
    """The other models that run a solver, on 32 columns, as the rows grow tenfold."""
    squared, hinge = sl.losses.Squared(), sl.losses.Hinge()
    tanh = sl.Differentiable(lambda coef, X: 3 * jnp.tanh(X @ coef), np.zeros(32), squared)
    yield tenfold("least squares", sl.LinearRegression(), rows=100_000)
    yield tenfold("lasso", sl.LinearRegression(l1=0.01), rows=100_000)
    yield tenfold("hinge", sl.Linear(hinge, l2=1e-3), rows=20_000, classes=2)
    yield tenfold("perceptron, 20 passes", sl.Perceptron(max_iter=20), rows=100_000, classes=2)
    yield tenfold("Differentiable", tanh, rows=20_000)
    yield tenfold("one-vs-one", sl.OneVsOne(sl.LogisticRegression(l2=1e-4)), rows=50_000, classes=4)


def direct():
    """Models in closed form, and those that keep their rows and predict 1,000."""
    nystroem = sl.Pipeline([sl.features.Nystroem(100, bandwidth=5.0)], sl.LinearRegression(l2=1e-4))
    yield tenfold("LDA", sl.LDA(), rows=100_000, classes=10)
    yield tenfold("QDA", sl.QDA(), rows=100_000, classes=10)
    yield tenfold("degree 10", sl.PolynomialRegression(10), rows=100_000, columns=1)
    yield tenfold("Nystroem", nystroem, rows=20_000)
    yield tenfold("5-NN", sl.KNNClassifier(5), rows=100_000, classes=10, predicts=True)
    yield tenfold("loess", sl.LocalRegression(span=0.3), rows=2000, columns=2, predicts=True)


CASES = [linear, classes, solved, direct]
