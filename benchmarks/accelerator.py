"""Work sized for a GPU, against peers that run there. A CPU takes 1/32 of the rows, as a check.

The peers on CUDA tensors need PyTorch, and scikit-learn's needs SCIPY_ARRAY_API=1.
"""

import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import optax
import sklearn
from sklearn.linear_model import LogisticRegression

import jaxsl as sl
from benchmarks._harness import in_reads, largest_difference, ours, peer
from benchmarks._peers import TOLERANCE, TOLS, wrong_neighbours
from benchmarks._synthetic import logistic_data

ON_CPU = jax.default_backend() == "cpu"
SHRINK = 32 if ON_CPU else 1
NO_TORCH = None if importlib.util.find_spec("torch") else "skipped a peer: PyTorch is not installed"


def on_rows(count):
    """Give a case the count of rows that it will really have, and say so in its description."""

    def sized(case):
        run = functools.wraps(case)(functools.partial(case, count // SHRINK))
        run.__doc__ = case.__doc__.format(f"{count // SHRINK:,}") + " There is no GPU." * ON_CPU
        return run

    return sized


def as_tensors(*arrays):
    import torch

    return [torch.as_tensor(array, device="cpu" if ON_CPU else "cuda") for array in arrays]


def mean_loss(x, X, y, shares, l2):
    scores = jnp.matmul(X, x[1:], precision="highest") + x[0]
    losses = optax.sigmoid_binary_cross_entropy(scores, y)
    return jnp.sum(shares * losses) + l2 / 2 * jnp.sum(x[1:] ** 2)


@jax.jit
def lbfgs_coef(X, y, tol):
    loss, solver = functools.partial(mean_loss, X=X, y=y, shares=1 / len(y), l2=0), optax.lbfgs()

    def step(carry):
        x, state = carry
        value, gradient = optax.value_and_grad_from_state(loss)(x, state=state)
        update, state = solver.update(gradient, state, x, value=value, grad=gradient, value_fn=loss)
        return x + update, state

    def going(carry):
        count, gradient = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((jnp.abs(gradient).max() > tol) & (count < 500))

    start = jnp.zeros(X.shape[1] + 1)
    return jax.lax.while_loop(going, step, (start, solver.init(start)))[0][1:]


@jax.jit
def newton_coef(X, y, weight, l2, tol):
    shares, Z = weight / weight.sum(), jnp.pad(X, ((0, 0), (1, 0)), constant_values=1)
    ridge = jnp.diag(jnp.full(Z.shape[1], l2).at[0].set(0))

    def step(carry):
        p = jax.nn.sigmoid(Z @ carry[0])
        hessian = (Z.T * (shares * p * (1 - p))) @ Z + ridge
        change = jnp.linalg.solve(hessian, jax.grad(mean_loss)(carry[0], X, y, shares, l2))
        return carry[0] - change, jnp.abs(change).max(), carry[2] + 1

    start = jnp.zeros(Z.shape[1]), jnp.inf, 0
    return jax.lax.while_loop(lambda c: (c[1] > tol) & (c[2] < 50), step, start)[0][1:]


@on_rows(4_194_304)
def logistic(n_rows):
    """One logistic fit, {} x 256."""
    X, y = logistic_data(n_rows, 256)
    with jax.enable_x64(True):
        exact = newton_coef(X.astype(float), y, np.ones(len(y)), 0.0, 1e-9)
        error = largest_difference(np.asarray(exact))
    data, model = (jnp.asarray(X), jnp.asarray(y)), sl.LogisticRegression()
    timing = ours("jaxsl", lambda: sl.fit(model, *data).params.coef, error, TOLERANCE)
    yield from (timing, in_reads(timing, data[0]))
    yield peer("optax.lbfgs", lambda tol: lbfgs_coef(*data, tol), error, TOLERANCE, TOLS[1:])
    if NO_TORCH:
        yield NO_TORCH
        return
    tensors = as_tensors(X, y)

    def sklearn_coef(tol):
        with sklearn.config_context(array_api_dispatch=True):
            return LogisticRegression(C=np.inf, tol=tol, max_iter=500).fit(*tensors).coef_[0].cpu()

    yield peer("scikit-learn lbfgs on tensors", sklearn_coef, error, TOLERANCE, TOLS[1:])


@on_rows(262_144)
def sweep(n_rows):
    """100 penalties x 5 folds, {} x 128."""
    X, y = map(jnp.asarray, logistic_data(n_rows, 128))
    weights, penalties = sl.selection.kfold(len(y), 5).train, jnp.geomspace(1, 1e-5, 100)

    @jax.jit
    def swept(X, y, weights):
        def coef(l2, weight):
            return sl.fit(sl.LogisticRegression(l2=l2), X, y, sample_weight=weight).params.coef

        return jax.vmap(lambda weight: jax.vmap(coef, (0, None))(penalties, weight))(weights)

    def looped(tol):
        grid = penalties.tolist()
        return [[newton_coef(X, y, weight, l2, tol) for l2 in grid] for weight in weights]

    error = largest_difference(np.array(looped(1e-4)))
    yield ours("jaxsl, vmap", lambda: swept(X, y, weights), error, TOLERANCE)
    yield peer("a loop of compiled Newton fits", looped, error, TOLERANCE, (1e-1, 1e-2, 1e-3))


@on_rows(1_048_576)
def neighbours(n_rows):
    """The 10 nearest of {} x 128 normal rows, for 8,192 queries."""
    points = np.random.default_rng(0).standard_normal((8192 + n_rows, 128), np.float32)
    queries, X = points[:8192], points[8192:]
    error, rows, asked = wrong_neighbours(X, queries, 10), jnp.asarray(X), jnp.asarray(queries)

    def with_jaxsl():
        return sl.neighbors(sl.fit(sl.KNNRegressor(10), rows, X[:, 0]), asked).index

    yield ours("jaxsl", with_jaxsl, error, 0)
    if NO_TORCH:
        yield NO_TORCH
        return
    stored, wanted = as_tensors(X, queries)

    def with_torch(_):
        halves = (stored**2).sum(1) / 2
        tiles = [(tile @ stored.T - halves).topk(10).indices for tile in wanted.split(1024)]
        return np.concatenate([tile.cpu() for tile in tiles])

    yield peer("PyTorch matmul and topk", with_torch, error, 0)


CASES = [logistic, sweep, neighbours]
