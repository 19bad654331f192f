"""Most of these only trace, on shapes with no data, so a missed refusal costs no memory."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.tree_util import Partial

import jaxsl as sl
from jaxsl.features import RBF, Nystroem, Polynomial, RandomFourier, Standardize
from jaxsl.losses import Hinge, MulticlassHinge
from jaxsl.runtime.limits import check_memory
from jaxsl.solvers import LBFGS, GradientDescent, InteriorPoint, LeastSquares, Newton
from jaxsl.solvers.function import FunctionProblem
from tests.support import assert_close, count_compilations

KEY, NAIVE = jax.random.key(0), sl.LDA(diagonal=True)
ADVICE = r".* about [\d.]+[A-Z]B of memory, and the limit is 4.00GB; \w+ .*memory_limit"


def blank(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def traced_fit(model, n, d, n_classes=None, then=lambda result, X, y: result):
    def run(X, y):
        classes = None if n_classes is None else np.arange(n_classes)
        return then(sl.fit(model, X, y, classes=classes, key=KEY), X, y)

    return jax.eval_shape(run, blank(n, d), blank(n))


def after(step):
    return sl.Pipeline([step], NAIVE)


@pytest.mark.parametrize(
    ("model", "shape", "message"),
    [
        (sl.LinearRegression(solver=Newton()), (9, 20_000), "20,001 x 20,001 Hessian"),
        (sl.LinearRegression(solver=LeastSquares()), (10**5, 20_000), "20,001 x 20,001 matrix"),
        (sl.LinearRegression(solver=LBFGS(memory=10**6)), (9, 3000), "1,000,000 x 3,001"),
        (
            sl.LinearRegression(solver=GradientDescent(history=True)),
            (9, 20_000),
            "history would hold 50,001 x 20,001",
        ),
        (sl.Linear(Hinge(), solver=InteriorPoint()), (9, 20_000), "InteriorPoint would factorise"),
        (sl.Linear(MulticlassHinge()), (10**5, 5, 50), "100,000 x 50 x 50 slopes"),
        (sl.FirthRegression(), (9, 20_000), "Firth"),
        (sl.SoftmaxRegression(), (10**6, 5, 1000), "1,000,000 x 1,000 scores"),
        (sl.SoftmaxRegression(), (9, 5, 30_000), "30,000 x 30,000 curvature"),
        (sl.SoftmaxRegression(), (9, 2000, 500), "500 x 2,001 x 2,001 Hessians"),
        (sl.PolynomialRegression(20_000), (10**5, 1), "20,001 x 20,001"),
        (sl.PolynomialRegression(999), (10**6, 1), "1,000,000 x 1,000 powers"),
        (sl.LDA(), (9, 20_000, 2), "20,000 x 20,000 covariance"),
        (sl.QDA(), (9, 1000, 1000), "1,000 x 1,000 x 1,000 covariances"),
        (sl.KNNRegressor(distance=sl.distances.Mahalanobis()), (9, 20_000), "Mahalanobis"),
        (sl.OneVsOne(NAIVE), (9, 2, 3000), "4,498,500 members"),
        (sl.OneVsOne(NAIVE), (10**6, 2, 50), "1,000,000 x 1,225 numbers"),
        (sl.OneVsOne(sl.KNNClassifier()), (10**5, 100, 20), "X for each of a batch of 190"),
        (sl.OneVsRest(NAIVE), (9, 2, 20_000), "20,000 x 20,000 code"),
        (sl.OutputCode(NAIVE), (9, 2, 20_000), "20,000 x 32,767 code"),
        (after(RBF()), (10**5, 2, 2), "100,000 x 100,000 features"),
        (after(Nystroem(20_000)), (20_000, 2, 2), "20,000 x 20,000 kernel matrix"),
        (after(RandomFourier(10**6)), (9, 10**4, 2), "10,000 x 1,000,000 frequencies"),
        (after(Polynomial(2)), (10**6, 100, 2), "1,000,000 x 5,150 features"),
        (after(Polynomial(10**5)), (9, 1, 2), "100,000 products"),
        (after(Polynomial(500)), (9, 1000, 2), "features"),
    ],
)
def test_a_fit_that_is_too_large_is_refused(model, shape, message):
    with pytest.raises(ValueError, match=message + ADVICE):
        traced_fit(model, *shape)


def predicting(n):
    return lambda result, X, y: sl.decision_function(result, jnp.zeros((n, X.shape[1])))


def summary(**options):
    return lambda result, X, y: sl.inference.summary(result, X, y, **options)


@pytest.mark.parametrize(
    ("model", "shape", "verb", "message"),
    [
        (NAIVE, (9, 2, 2000), predicting(10**6), "1,000,000 x 2,000 scores"),
        (sl.QDA(diagonal=True), (9, 2, 2000), predicting(10**6), "2,000 densities"),
        (sl.OneVsOne(NAIVE), (9, 2, 50), predicting(10**6), "1,000,000 x 1,225 numbers"),
        (sl.KNNRegressor(1000), (2000, 2), predicting(10**6), "1,000,000 x 1,000 neighbours"),
        (sl.LocalRegression(span=1, degree=2), (10**4, 500), predicting(1), "126,252 terms"),
        (NAIVE, (9, 2, 2), lambda r, *_: sl.sample(r, 10**9, key=KEY), "1,000,000,000 x 4"),
        (sl.LinearRegression(), (9, 20_000), summary(), "invert a 20,001 x 20,001"),
    ],
)
def test_so_is_too_large_a_use_of_a_fit(model, shape, verb, message):
    with pytest.raises(ValueError, match=message + ADVICE):
        traced_fit(model, *shape, then=verb)


@pytest.mark.parametrize(
    "call",
    [
        lambda: sl.selection.kfold(10**5, 10**5),
        lambda: sl.selection.forward(10**6, 10**5),
        lambda: sl.selection.bootstrap(10**6, 10**5, key=KEY),
        lambda: sl.selection.grid_search(
            *4 * [None], grid=dict.fromkeys("abcde", range(100)), metric=sl.metrics.accuracy
        ),
        lambda: sl.minimize(jnp.sum, np.zeros(10**5), solver=Newton()),
        lambda: sl.OutputCode(NAIVE, np.arange(2**16)[:, None] >> np.arange(16)[None] & 1),
    ],
)
def test_other_verbs_refuse_before_compiling(call):
    with count_compilations() as compiled, pytest.raises(ValueError, match=ADVICE):
        call()
    assert not compiled


def test_an_array_no_larger_than_x_is_never_refused():
    result = traced_fit(after(Standardize()), 10**8, 100, 2)
    assert result.params.coef.shape == (100,)


def test_the_limit_is_part_of_jits_cache_and_is_restored():
    fit, arguments = jax.jit(sl.fit), (sl.Pipeline([RBF()], sl.KNNRegressor()), blank(10**5, 2))
    with sl.scale.memory_limit(math.inf):
        fit.trace(*arguments, blank(10**5))
    with pytest.raises(ValueError, match=r"about 40\.0GB"):
        fit.trace(*arguments, blank(10**5))


def kernel_model(bandwidth):
    return sl.Pipeline([RBF(bandwidth)], NAIVE)


@pytest.mark.slow
def test_a_vmap_counts_every_entry_and_fit_many_does_not(rng):
    X, y, widths = rng.normal(size=(100, 2)), np.arange(100) % 2, np.linspace(1, 2, 4)
    with sl.scale.memory_limit(100_000):
        with pytest.raises(ValueError, match=r"for each of a batch of 4.*160kB.*fit_many"):
            jax.vmap(lambda width: sl.fit(kernel_model(width), X, y))(widths)
        results = sl.selection.fit_many([kernel_model(w) for w in widths], X, y, in_axes=(0,))
    squares = np.sum((X[:, None] - X[None]) ** 2, axis=2)
    means = [np.exp(-squares[y == 0] / (2 * width**2)).mean(axis=0) for width in widths]
    assert_close(results.params.model.means[:, 0], means)


def test_results_that_chunks_cannot_bound_are_refused():
    def sweep(X, y, weights):
        model, axes = sl.KNNRegressor(), {"sample_weight": 0}
        return sl.selection.fit_many(model, X, y, sample_weight=weights, in_axes=axes)

    with pytest.raises(ValueError, match="results would be 1,000 x" + ADVICE):
        jax.eval_shape(sweep, blank(10**5, 100), blank(10**5), blank(1000, 10**5))


@given(sizes=st.lists(st.integers(2, 40), max_size=3), mapped=st.lists(st.booleans(), min_size=3))
def test_nested_maps_multiply_only_what_they_map(sizes, mapped):
    def work(x):
        check_memory("{}", (250,), np.float32, "stop", varies_with=x)
        return x

    counted = [size for size, is_mapped in zip(sizes, mapped, strict=False) if is_mapped]
    for size, is_mapped in reversed(list(zip(sizes, mapped, strict=False))):
        work = jax.vmap(work, 0 if is_mapped else None, axis_size=size)
    needed = 1000 * math.prod(counted)
    with sl.scale.memory_limit(needed):
        jax.eval_shape(work, blank(*counted))
    with sl.scale.memory_limit(needed - 1), pytest.raises(ValueError, match="; stop"):
        jax.eval_shape(work, blank(*counted))


@pytest.mark.parametrize("value", ["4GB", None, True, 0, -1, math.nan])
def test_a_limit_is_a_positive_number(value):
    with pytest.raises((TypeError, ValueError), match="n_bytes must be"):
        sl.scale.memory_limit(value)


def test_a_hessian_taken_in_tiles_is_the_hessian(dtype, rng):
    A, x = rng.normal(size=(9, 150)).astype(dtype) / 10, rng.normal(size=150).astype(dtype)
    problem = FunctionProblem(Partial(lambda x: jnp.exp(A @ x).sum()))
    assert_close(jax.jit(FunctionProblem.hessian)(problem, x), A.T * np.exp(A @ x) @ A)
