"""A network with one hidden layer, by minibatches, against the same steps written by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxsl as sl
from benchmarks._harness import timed
from benchmarks._mnist import MISSING, PATH, load_mnist

BATCH_SIZE = 120
EPOCHS = 6
RATE = 2e-3


def _network(params, X):
    hidden = jax.nn.relu(X @ params["hidden"] + params["hidden_bias"])
    return hidden @ params["output"] + params["output_bias"]


def _init(key, X):
    first, second = jax.random.split(key)
    normal = jax.nn.initializers.he_normal()
    params = {"hidden": normal(first, (X.shape[1], 128)), "output": normal(second, (128, 10))}
    return params | {"hidden_bias": jnp.zeros(128), "output_bias": jnp.zeros(10)}


@jax.jit
def _by_hand(X, y, key):
    optimiser = optax.adam(RATE)

    def loss(params, rows):
        scores = _network(params, X[rows])
        return optax.softmax_cross_entropy_with_integer_labels(scores, y[rows]).mean()

    def step(state, rows):
        update, memory = optimiser.update(jax.grad(loss)(state[0], rows), state[1])
        return (optax.apply_updates(state[0], update), memory), None

    def epoch(state, key):
        return jax.lax.scan(
            step, state, jax.random.permutation(key, len(y)).reshape(-1, BATCH_SIZE)
        )

    params = _init(key, X)
    return jax.lax.scan(epoch, (params, optimiser.init(params)), jax.random.split(key, EPOCHS))[0][
        0
    ]


def minibatches():
    """MNIST, 128 hidden units, Adam; the error is the share of test digits that are wrong"""
    if not PATH.exists():
        yield MISSING
        return
    (X, y), (queries, truth) = load_mnist(flat=True)
    X = jnp.asarray(X) / 255
    queries = queries / 255
    key = jax.random.key(0)

    def error(params):
        return float(np.mean(_network(params, queries).argmax(axis=1) != truth))

    solver = sl.solvers.Optax(optax.adam, learning_rate=RATE, batch_size=BATCH_SIZE, epochs=EPOCHS)
    model = sl.Differentiable(_network, _init, sl.losses.Softmax(), solver=solver)
    runs = {
        "a compiled optax loop": lambda: _by_hand(X, y, key),
        "jaxsl": lambda: sl.fit(model, X, y, key=key).params,
    }
    # In turn, since the two are close and a shared machine's speed drifts.
    rounds = [[timed(run) for run in runs.values()] for _ in range(2)]
    for name, results in zip(runs, zip(*rounds, strict=True), strict=True):
        (first, params), (second, _) = results
        yield f"{name}: {second:.2f} s, {first:.1f} s at first, {error(params):.2%} wrong"


CASES = [minibatches]
