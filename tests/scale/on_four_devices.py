"""Checks that need several devices. `test_sharding.py` runs them all in one process.

XLA writes out each program that it compiles, so that a check fails if any of them, the input
checks' included, exchanges an array as long as a device's rows.
"""

import json
import re
import sys
import traceback
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from scipy.special import expit, softmax
from scipy.stats import multivariate_normal

import jaxsl as sl
from jaxsl.linalg import blocked
from tests.support import assert_close, coefficients

DEVICES, FEW, MANY = 4, 1001, 40_001
COLLECTIVE = re.compile(r"= (.*?) (?:all-\w+|all-to-all|collective-\w+|reduce-scatter)[-\w]*\(")
CHECKS = {}


def check(n_rows):
    def register(function):
        CHECKS[function.__name__] = function, n_rows
        return function

    return register


def longest_exchange(programs):
    shapes = [found for path in programs for found in COLLECTIVE.findall(path.read_text())]
    sides = re.findall(r"\d+", " ".join(re.findall(r"\[([\d,]*)\]", " ".join(shapes))))
    return max(map(int, sides), default=0)


def rows(n):
    """X, X with ones, and a noisy score. They are sorted by it, so that devices lack classes."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 5))
    score = X @ [1, -1, 0.5, 0, 0] + rng.logistic(size=n)
    order = np.argsort(score)
    return X[order], np.column_stack([np.ones(n), X[order]]), score[order]


def logistic(Z, positive, offset=0):
    """The minimiser, its residuals and its inverse Hessian, by Newton's method in NumPy."""
    coef = np.zeros(Z.shape[1])
    for _ in range(12):
        p = expit(Z @ coef + offset)
        inverse = np.linalg.inv(Z.T * (p * (1 - p)) @ Z)
        coef += inverse @ Z.T @ (positive - p)
    return coef, positive - p, inverse


def errors(inverse, pulls):
    return np.sqrt(np.diagonal(inverse @ pulls.T @ pulls @ inverse))


@check(MANY)
def the_sampled_fit_its_errors_and_predictions(n):
    X, Z, score = rows(n)
    coef, residuals, inverse = logistic(Z, score > 0)
    X, y, weight = sl.scale.shard(X, 1 + (score > 0))
    result = sl.fit(sl.LogisticRegression(), X, y, sample_weight=weight)
    assert result.classes.tolist() == [1, 2]
    assert_close(coefficients(result), coef)

    table = sl.inference.summary(result, X, y, sample_weight=weight, cov="HC3")
    leverage = np.abs(residuals) * (1 - np.abs(residuals)) * np.sum(Z @ inverse * Z, axis=1)
    assert_close(table.se, errors(inverse, Z * (residuals / (1 - leverage))[:, None]), floor=0)

    labels = sl.predict(result, X)
    assert labels.sharding.is_equivalent_to(y.sharding, 1)
    assert np.sum(np.asarray(labels)[:n] != 1 + (Z @ coef > 0)) <= 2


@check(FEW)
def newton_with_an_offset_and_clusters_under_jit(n):
    X, Z, score = rows(n)
    offset, groups = np.cos(np.arange(n)), np.arange(n) % 20
    coef, residuals, inverse = logistic(Z, score > 0, offset)
    arrays = sl.scale.shard(X, np.sign(score), offset)
    padded_groups = np.pad(groups, (0, len(arrays[0]) - n))

    @jax.jit
    def analyse(X, y, weight, offset):
        given = {"sample_weight": weight, "weights": "frequency", "offset": offset}
        result = sl.fit(sl.LogisticRegression(), X, y, **given)
        table = sl.inference.summary(result, X, y, **given, cov="cluster", groups=padded_groups)
        return result, table.se, sl.predict_proba(result, X, offset=offset)

    result, se, probabilities = analyse(*arrays)
    assert result.classes.tolist() == [-1, 1]
    assert_close(coefficients(result), coef)
    assert_close(np.asarray(probabilities)[:n, 1], expit(Z @ coef + offset))
    pulls = np.eye(20)[groups].T @ (Z * residuals[:, None])
    assert_close(se, errors(inverse, pulls) * np.sqrt(20 / 19 * (n - 1) / (n - 6)), floor=0)


@check(MANY)
def collinear_least_squares_with_precision_weights_in_float64(n):
    X, _, y = rows(n)
    X[:, 1] = X[:, 0] + 1e-3 * X[:, 1]
    Z, weight = np.column_stack([np.ones(n), X]), 1.0 + np.arange(n) % 3
    coef = np.linalg.lstsq(Z * weight[:, None] ** 0.5, y * weight**0.5)[0]
    pulls = Z * (weight * (y - Z @ coef))[:, None]
    se = errors(np.linalg.inv(Z.T * weight @ Z), pulls) * np.sqrt(n / (n - 6))
    with jax.enable_x64(True):
        X, y, weight = sl.scale.shard(X, y, sample_weight=weight)
        result = sl.fit(sl.LinearRegression(), X, y, sample_weight=weight)
        table = sl.inference.summary(
            result, X, y, sample_weight=weight, cov="HC1", weights="precision"
        )
        assert_close(table.coef, coef)
        assert_close(table.se, se, double=1e-6, floor=0)
        assert_close([table.n_obs, table.df_residual], [n, n - 6], double=1e-12)


@check(MANY)
def softmax_with_l1_meets_its_optimality_conditions(n):
    X, Z, score = rows(n)
    y, l1 = np.digitize(score, [-1, 1]), 0.01
    X, labels, weight = sl.scale.shard(X, y)
    coef = coefficients(sl.fit(sl.SoftmaxRegression(l1=l1), X, labels, sample_weight=weight))
    gradient = Z.T @ (softmax(Z @ coef, axis=1) - np.eye(3)[y]) / n
    penalty = np.array([0, *5 * [l1]])[:, None]
    missed = np.where(coef == 0, abs(gradient) - penalty, abs(gradient + penalty * np.sign(coef)))
    assert missed.max() < 1e-5
    assert not coef[4:].any()


@check(MANY)
def the_hinge_reaches_its_minimum(n):
    X, Z, score = rows(n)
    y, model = np.sign(score), sl.Linear(sl.losses.Hinge(), l2=0.1)
    X, labels, weight = sl.scale.shard(X, y)
    result = sl.fit(model, X, labels, sample_weight=weight)

    def objective(coef):
        return np.maximum(1 - y * (Z @ coef), 0).mean() + 0.05 * coef[1:] @ coef[1:]

    best = coefficients(result).astype(float)
    assert_close(result.info.objective, objective(best), single=1e-5)
    steps = 0.01 * np.vstack([np.eye(6), -np.eye(6)])
    assert min(objective(best + step) for step in steps) > objective(best)


@check(MANY)
def discriminants_have_the_moments_of_all_the_rows(n):
    X, _, score = rows(n)
    y = np.digitize(score, [-1, 1])
    counts, own = np.bincount(y), np.array([np.cov(X[y == k].T) for k in range(3)])
    spread, labels, weight = sl.scale.shard(X, y)
    lda, qda = (sl.fit(m, spread, labels, sample_weight=weight) for m in (sl.LDA(), sl.QDA()))
    assert_close(lda.params.covariance, np.tensordot(counts - 1, own, 1) / (n - 3))
    assert_close(qda.params.covariances, own)
    densities = [multivariate_normal(X[y == k].mean(axis=0), own[k]).logpdf(X) for k in range(3)]
    expected = softmax(np.transpose(densities) + np.log(counts), axis=1)
    assert_close(np.asarray(sl.predict_proba(qda, spread))[:n], expected)


@check(FEW)
def fewer_rows_than_devices_are_padded_with_a_real_row(n):
    X, y, weight, extra = sl.scale.shard(
        [[0], [1], [5]], [7, 7, 9], np.eye(3), sample_weight=[1, 2, 3]
    )
    assert [len(piece.data) for piece in X.addressable_shards] == DEVICES * [1]
    assert (y.tolist(), weight.tolist(), extra.shape) == ([7, 7, 9, 9], [1, 2, 3, 0], (4, 3))
    result = sl.fit(sl.LDA(diagonal=True), X, y, sample_weight=weight)
    assert_close(result.params.means, [[2 / 3], [5]])
    with pytest.raises(ValueError, match="shard has padded"):
        sl.fit(sl.LDA(diagonal=True), X, y)


@check(FEW)
def bad_rows_and_explicit_axes_are_named(n):
    X, _, y = rows(n)
    X[900, 2] = np.nan
    X, y, weight = sl.scale.shard(X, y)
    with pytest.raises(ValueError, match="row 900, column 2 is nan"):
        sl.fit(sl.LinearRegression(), X, y, sample_weight=weight)
    mesh = jax.make_mesh((DEVICES,), ("data",), (jax.sharding.AxisType.Explicit,))
    X = jax.device_put(np.zeros((8, 1)), jax.NamedSharding(mesh, PartitionSpec("data")))
    with pytest.raises(TypeError, match="needs Auto"):
        sl.fit(sl.LinearRegression(), X, np.zeros(8))


@check(FEW)
def the_limit_is_for_each_device(n):
    X, y, weight = sl.scale.shard(*rows(n)[::2])
    model = sl.Pipeline([sl.features.Polynomial(3)], sl.LinearRegression())
    with sl.scale.memory_limit(100_000):
        jax.eval_shape(jax.jit(sl.init_params), model, X, y)
        with pytest.raises(ValueError, match="1,004 x 55 features"):
            sl.init_params(model, np.asarray(X), np.asarray(y), sample_weight=np.asarray(weight))


@check(DEVICES)
def a_sweep_by_candidate_exchanges_nothing(_):
    X, _, y = rows(FEW)
    penalties = np.geomspace(1e-3, 10, 2 * DEVICES)
    spec, mesh = PartitionSpec("candidates"), jax.sharding.Mesh(jax.devices(), "candidates")
    sweep = jax.vmap(lambda l2: sl.fit(sl.LinearRegression(l2=l2), X, y))
    sweep = jax.shard_map(sweep, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    results = sl.check(jax.jit(sweep)(jax.device_put(penalties, jax.NamedSharding(mesh, spec))))
    assert [len(piece.data) for piece in results.params.coef.addressable_shards] == DEVICES * [2]
    centred = X - X.mean(axis=0)
    gram, pull = centred.T @ centred / FEW, centred.T @ y / FEW
    assert_close(
        results.params.coef, [np.linalg.solve(gram + a * np.eye(5), pull) for a in penalties]
    )


@check(FEW)
def control_that_gathers(n):
    jnp.sort(sl.scale.shard(*rows(n)[::2])[1])


def outcome(function, n_rows, folder):
    earlier = set(folder.iterdir())
    try:
        function(n_rows)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    longest = longest_exchange(set(folder.glob("*after_optimizations.txt")) - earlier)
    return f"exchanges {longest} rows" if longest >= n_rows // DEVICES else "ok"


if __name__ == "__main__":
    warnings.simplefilter("error")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    # So that MANY rows are read in several blocks on each device, and FEW in one.
    blocked._CPU_WHOLE_ELEMENTS = 2**15
    print(json.dumps({name: outcome(*CHECKS[name], Path(sys.argv[1])) for name in sys.argv[2:]}))
