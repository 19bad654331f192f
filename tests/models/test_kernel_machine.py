import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist, pdist
from sklearn.datasets import load_digits
from sklearn.kernel_ridge import KernelRidge
from sklearn.svm import SVC

import jaxsl as sl
from jaxsl.features import RBF, Nystroem, PolynomialKernel, RandomFourier
from jaxsl.losses import Hinge, Logistic, MulticlassHinge, Quantile, Softmax
from jaxsl.solvers.auto import Plan
from jaxsl.solvers.kernel import methods, smo, system, whitened
from tests.support import assert_close, largest_array

KEY = jax.random.key(0)
N = 60
RIDGE = sl.LinearRegression(l2=0.01, fit_intercept=False)
SVM = sl.Linear(Hinge(), l2=1 / (3 * N))


def wavy(rng, n_rows=N, n_columns=2):
    X = rng.normal(size=(n_rows, n_columns))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] ** 2 - 1 + 0.3 * rng.normal(size=n_rows)


def gaussian(A, B, bandwidth):
    return np.exp(-cdist(A, B, "sqeuclidean") / (2 * bandwidth**2))


def laplacian(a, b):
    return jnp.exp(-jnp.abs(a - b).sum())


@pytest.fixture
def route(monkeypatch):
    """Call it with one method, to leave a fit nothing else."""

    def force(method):
        monkeypatch.setattr(methods, "choose_method", lambda problem: Plan(method))
        sl.runtime.compiling.forget_programs()
        jax.clear_caches()

    yield force
    sl.runtime.compiling.forget_programs()
    jax.clear_caches()


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (None, {"kernel": "rbf", "gamma": 1 / 8}),
        (PolynomialKernel(3, offset=0.5), {"kernel": "poly", "gamma": 1 / 4, "coef0": 0.5}),
        (laplacian, {"kernel": "laplacian", "gamma": 1 / 2}),
    ],
    ids=["gaussian", "polynomial", "own"],
)
def test_ridge_is_kernel_ridge(rng, dtype, kernel, options):
    X, y = wavy(rng, n_columns=12)
    weights = rng.uniform(0, 2, N) * (np.arange(N) % 7 > 0)
    queries = rng.normal(size=(9, 12))
    model = sl.KernelMachine(RIDGE, bandwidth=2.0, kernel=kernel)
    result = sl.fit(model, X, y, sample_weight=weights)
    peer = KernelRidge(alpha=0.01 * weights.sum(), **options).fit(X, y, weights)
    assert_close(sl.predict(result, queries), peer.predict(queries))
    assert_close(result.params.coef, peer.dual_coef_)


@settings(max_examples=15)
@given(st.integers(0, 2**16), st.integers(3, 64), st.floats(-3, 3), st.floats(-4, 0))
def test_ridge_with_an_intercept_has_its_closed_form_in_any_units(seed, n_rows, size, log_l2):
    X, y = wavy(np.random.default_rng(seed), n_rows)
    gram = gaussian(X, X, np.median(pdist(X)))
    ones = np.ones((n_rows, 1))
    bordered = np.block([[gram + n_rows * 10**log_l2 * np.eye(n_rows), ones], [ones.T, 0]])
    solution = np.linalg.solve(bordered, np.append(y, 0))
    moved = 10**size * (X + 1e4)
    result = sl.fit(sl.KernelMachine(sl.LinearRegression(l2=10**log_l2)), moved, y)
    assert_close(result.params.bandwidth, 10**size * np.median(pdist(X)), floor=0)
    assert_close(sl.predict(result, moved), gram @ solution[:-1] + solution[-1], 1e-3)


@pytest.mark.parametrize(
    ("method", "n_rows"),
    [
        (methods.kernel_smo, N),
        pytest.param(methods.kernel_smo, 2 * smo.LEAST_WORKING_ROWS, marks=pytest.mark.slow),
        (methods.kernel_augmented_lagrangian, N),
    ],
    ids=["smo", "smo in working sets", "augmented Lagrangian"],
)
def test_each_method_for_the_hinge_gives_svc(rng, dtype, route, method, n_rows):
    route(method)
    X, y = wavy(rng, n_rows)
    result = sl.fit(sl.KernelMachine(SVM, bandwidth=0.8), X, y > 0)
    peer = SVC(C=3 * N / n_rows, gamma=1 / (2 * 0.8**2), tol=1e-9).fit(X, y > 0)
    assert result.info.converged
    assert_close(sl.decision_function(result, X), peer.decision_function(X), 2e-3, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        sl.Linear(Logistic(), l2=0.01),
        sl.Linear(Softmax(), l2=0.01),
        sl.Linear(Quantile(0.3), l2=0.01),
        sl.Linear(Hinge(), l2=0.01, fit_intercept=False),
        pytest.param(sl.Linear(MulticlassHinge(), l2=0.01), marks=pytest.mark.slow),
        pytest.param(sl.OneVsOne(sl.Linear(Hinge(), l2=0.01)), marks=pytest.mark.slow),
        pytest.param(sl.OrdinalRegression(l2=0.01), marks=pytest.mark.slow),
    ],
    ids=lambda model: type(getattr(model, "loss", model)).__name__,
)
def test_it_is_the_linear_model_on_a_root_of_the_kernel_matrix(rng, dtype, model):
    X, y = wavy(rng, N + 1)
    cuts = {"REGRESSION": None, "BINARY": [0]}.get(model.task.name, [-0.7, 0.5])
    y = y if cuts is None else np.digitize(y, cuts)
    values, vectors = np.linalg.eigh(gaussian(X, X, 0.8))
    root = vectors * np.sqrt(values.clip(0))
    with jax.enable_x64(True):
        linear = sl.fit(model, root, y)
        expected = np.asarray(sl.decision_function(linear, root))
    machine = sl.KernelMachine(model, bandwidth=0.8)
    result = sl.fit(machine, X, y)
    assert_close(sl.decision_function(result, X), expected, 2e-3, 1e-4)
    assert_close(result.info.objective, linear.info.objective)
    assert_close(sl.objective(machine, result.params, X, y), linear.info.objective)


@pytest.mark.slow
def test_conjugate_gradients_reach_the_minimum_of_a_large_softmax(rng):
    X, y = wavy(rng, system.MAX_FACTORISED // 2)
    labels = np.digitize(y, [-0.7, 0.5])
    result = sl.fit(sl.KernelMachine(sl.SoftmaxRegression(l2=1e-3), bandwidth=0.8), X, labels)
    residuals = np.eye(3)[labels] - np.asarray(sl.predict_proba(result, X))
    assert_close(1e-3 * len(X) * result.params.coef, residuals, 1e-3)
    assert_close(residuals.mean(axis=0), 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "cut"),
    [
        (sl.LinearRegression(l2=0.01), lambda y: y),
        pytest.param(sl.LogisticRegression(l2=0.01), lambda y: y > 0, marks=pytest.mark.slow),
        (SVM, lambda y: y > 0),
        pytest.param(sl.Linear(Quantile(0.3), l2=0.01), lambda y: y, marks=pytest.mark.slow),
        pytest.param(
            sl.Linear(MulticlassHinge(), l2=0.01),
            lambda y: np.digitize(y, [-0.7, 0.5]),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["ridge", "logistic", "hinge", "quantile", "multiclass hinge"],
)
def test_derivatives_match_finite_differences(rng, model, cut):
    X, y = wavy(rng, 31)
    move = rng.normal(size=X.shape)

    def scores(t, solver=None):
        inner = model.replace(l2=model.l2 * (1 + t), solver=solver)
        result = sl.fit(sl.KernelMachine(inner, bandwidth=0.8 + t), X + t * move, cut(y))
        return jnp.sin(sl.decision_function(result, move[:4])).sum()

    single = jax.grad(scores)(0.0)
    with jax.enable_x64(True):
        ends = [float(scores(t, sl.solvers.Auto(tol=1e-12))) for t in (1e-4, -1e-4)]
    assert_close(single, (ends[0] - ends[1]) / 2e-4, 2e-3)


@pytest.mark.slow
def test_bandwidths_are_mapped_and_tuned(rng):
    X, y = wavy(rng)
    widths = np.geomspace(0.2, 5, 15)
    splits = sl.selection.kfold(N, 3)

    def peer_error(width):
        errors = []
        for train, test in zip(
            np.asarray(splits.train) > 0, np.asarray(splits.test) > 0, strict=True
        ):
            peer = KernelRidge(alpha=0.01 * train.sum(), kernel="rbf", gamma=0.5 / width**2)
            errors.append(np.mean((peer.fit(X[train], y[train]).predict(X[test]) - y[test]) ** 2))
        return np.mean(errors)

    def error(width):
        model = sl.KernelMachine(RIDGE, bandwidth=width)
        metric = sl.metrics.mean_squared_error
        return sl.selection.cross_validate(model, X, y, splits, metric=metric).scores.mean()

    expected = list(map(peer_error, widths))
    assert_close(jax.vmap(error)(widths), expected)
    start = sl.KernelMachine(RIDGE, bandwidth=4.0)
    tuned = sl.selection.tune(start, X, y, splits, over="bandwidth")
    assert peer_error(float(tuned.model.bandwidth)) <= min(expected) + 1e-4


@pytest.mark.slow
def test_classes_folds_and_penalties_share_one_matrix():
    n_rows = 10_000

    def fit(l2, weight, X, y):
        model = sl.KernelMachine(sl.OneVsRest(sl.LogisticRegression(l2=l2)), bandwidth=1.0)
        return sl.fit(model, X, y, sample_weight=weight, classes=np.arange(3)).params.model

    grid = jax.vmap(jax.vmap(fit, (None, 0, None, None)), (0, None, None, None))
    arguments = np.ones(2), np.ones((2, n_rows)), np.ones((n_rows, 2)), np.ones(n_rows, int)
    assert n_rows**2 <= largest_array(grid, *arguments) < 2 * n_rows**2


@pytest.mark.slow
@pytest.mark.parametrize(("count", "n_columns"), [(10, 2), (whitened.LEAST_FEATURES, 5)])
def test_landmarks_give_the_fit_within_their_span(rng, dtype, count, n_columns):
    X, y = wavy(rng, count + N, n_columns)
    result = sl.fit(sl.KernelMachine(RIDGE, bandwidth=0.8, n_components=count), X, y, key=KEY)
    assert (result.info.rank is None) == (count == whitened.LEAST_FEATURES)
    landmarks = np.asarray(result.params.rows.dense())
    assert cdist(landmarks, X).min(axis=1).max() < 1e-6
    features = gaussian(X, landmarks, 0.8)
    matrix = features.T @ features + 0.01 * len(X) * gaussian(landmarks, landmarks, 0.8)
    assert_close(sl.predict(result, X), features @ np.linalg.solve(matrix, features.T @ y), 1e-3)
    with pytest.raises(ValueError, match="pass key="):
        sl.fit(result.model, X, y)


@pytest.mark.slow
def test_landmarks_must_be_asked_for_where_the_matrix_would_pass_the_limit(rng):
    X, y = wavy(rng, 600)
    model = sl.KernelMachine(RIDGE)
    exact = sl.fit(model, X, y)
    with sl.scale.memory_limit(1e6):
        with pytest.raises(ValueError, match="pass n_components="):
            sl.fit(model, X, y)
        approximate = sl.fit(model.replace(n_components=100), X, y, key=KEY)
    assert exact.params.rows.shape[0] == 600 > approximate.params.rows.shape[0]
    assert 1 < approximate.info.objective / exact.info.objective < 1.01


@pytest.mark.slow
def test_a_ten_class_svm_on_landmarks_reads_digits_in_raw_units():
    X, y = load_digits(return_X_y=True)
    model = sl.KernelMachine(sl.OneVsRest(sl.Linear(Hinge(), l2=1e-4)), n_components=300)
    result = sl.fit(model, X[::2], y[::2], key=KEY)
    peer = SVC(C=10).fit(X[::2], y[::2]).score(X[1::2], y[1::2])
    assert np.mean(sl.predict(result, X[1::2]) == y[1::2]) > peer - 0.015


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sl.KernelMachine(sl.KNNRegressor()), "takes a linear model"),
        (lambda: sl.KernelMachine(sl.LinearRegression(l1=0.1)), "no l1"),
        (lambda: sl.KernelMachine(RIDGE, kernel="rbf"), "kernel must be None"),
        (lambda: sl.KernelMachine(RIDGE, bandwidth=[1.0, 2.0, 3.0]), "3 entries"),
        (lambda: sl.KernelMachine(RIDGE, kernel=jnp.multiply), "one number for two rows"),
        (lambda: sl.KernelMachine(sl.LinearRegression()), "needs l2 > 0"),
        (lambda: sl.KernelMachine(RIDGE, kernel=lambda a, b: jnp.log(a @ b)), "NaN on some pair"),
    ],
)
def test_bad_settings_are_named(rng, build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sl.fit(build(), *wavy(rng))


def test_a_penalty_that_is_lost_in_rounding_is_not_called_converged(rng):
    with pytest.warns(sl.ConvergenceWarning, match="lost in rounding"):
        sl.fit(sl.KernelMachine(sl.LinearRegression(l2=1e-19)), *wavy(rng))


@pytest.mark.slow
@pytest.mark.parametrize("step", [RBF(), Nystroem(20), RandomFourier(20)], ids=type)
def test_a_default_bandwidth_follows_the_units(rng, step):
    X, y = wavy(rng)
    model = sl.Pipeline([step], RIDGE)
    plain = sl.predict(sl.fit(model, X, y, key=KEY), X)
    for unit in (256, 1 / 1024):
        assert_close(sl.predict(sl.fit(model, unit * X, y, key=KEY), unit * X), plain)
