"""A fit is right or says that it is not, and owns nothing but what it learned."""

import dataclasses
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import threadpoolctl
from jax import export
from sklearn.datasets import load_iris
from sklearn.kernel_ridge import KernelRidge

import jaxsl as sl
from jaxsl import plot
from jaxsl.runtime.buffers import aligned_empty
from jaxsl.solvers import GradientDescent, Optax
from tests.support import assert_close, with_formula

OLS = sl.LinearRegression()
KEY = jax.random.key(0)


@pytest.fixture
def rows(rng):
    X = rng.normal(size=(100, 2))
    return X, np.sin(2 * X[:, 0]) + rng.normal(size=100) / 4


@pytest.mark.slow
@pytest.mark.parametrize("is_polynomial", [True, False])
def test_a_kernel_system_that_float32_cannot_solve_is_solved_in_float64(
    is_polynomial, rows, tmp_path
):
    X, y = rows
    X = (50 + 10 * X if is_polynomial else X).astype(np.float32)
    alpha = 1 if is_polynomial else 1e-7
    ours = {"kernel": sl.features.PolynomialKernel(2)} if is_polynomial else {"bandwidth": 1.0}
    theirs = (
        {"kernel": "poly", "degree": 2, "gamma": 1}
        if is_polynomial
        else {"kernel": "rbf", "gamma": 0.5}
    )
    model = sl.KernelMachine(sl.LinearRegression(l2=alpha / 100, fit_intercept=False), **ours)
    sl.save(tmp_path / "fit.npz", sl.fit(model, X, y))
    expected = KernelRidge(alpha=alpha, **theirs).fit(X.astype(float), y).predict(X.astype(float))
    assert_close(sl.predict(sl.load(tmp_path / "fit.npz"), X), expected, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("n_rows", [2**20 + 9, 2**21 + 9])
@pytest.mark.parametrize("model", [OLS, sl.Linear(sl.losses.Huber(delta=1.0))])
def test_rounding_is_no_feature_of_a_large_traced_X(model, n_rows, rng):
    X = rng.standard_normal((n_rows, 2), np.float32)
    X[:, 1] = 1 + np.sign(X[:, 1]) * 2**-23
    result = jax.jit(sl.fit)(model, X, X[:, 0] + rng.standard_normal(n_rows, np.float32))
    assert_close(result.params.coef, [1, 0], 0.01)
    assert result.params.coef[1] == 0


@pytest.mark.slow
@pytest.mark.parametrize("bad", [0.0, -1.0])
def test_a_failed_fit_has_a_nan_derivative_unless_it_is_masked(bad, rows):
    X, y = rows[0], rows[0][:, 0] > 0

    def total(scale, penalties, masks):
        results = jax.vmap(lambda l2: sl.fit(sl.LogisticRegression(l2=l2), scale * X, y))(penalties)
        return jnp.where(results.info.converged | (not masks), results.params.coef[:, 0], 0).sum()

    both, good = np.array([bad, 0.1]), np.array([0.1, 0.1])
    assert_close(jax.grad(total)(1.0, both, True), jax.grad(total)(1.0, good, True) / 2)
    assert np.isnan(jax.grad(total)(1.0, both, False))


@pytest.mark.slow
def test_a_step_size_matters_only_to_a_run_that_has_not_converged(rows):
    def slope(step, max_iter):
        solver = GradientDescent(step_size=step, max_iter=max_iter)
        return sl.fit(sl.LinearRegression(solver=solver), *rows).params.coef[0]

    assert np.isnan(jax.jit(jax.grad(slope), static_argnums=1)(0.5, 2))
    assert jax.jit(jax.grad(slope), static_argnums=1)(0.5, 1000) == 0


def test_the_plateau_of_a_bounded_loss_is_no_minimum(rows):
    X, y = rows
    with pytest.warns(sl.ConvergenceWarning, match="STALLED"):
        sl.fit(sl.Linear(lambda score, y: jnp.minimum((score - y) ** 2, 4)), X, y + 50)


def test_minibatches_that_diverge_have_failed(rows):
    solver = Optax(optax.sgd, learning_rate=2.5, epochs=6)
    with pytest.warns(sl.ConvergenceWarning, match="too long"):
        result = sl.fit(sl.LinearRegression(solver=solver), *rows)
    with pytest.raises(sl.FitError):
        sl.check(result)


@pytest.mark.parametrize("l2", [0.5, {"w": 0.5, "b": 0.0, "gain": 9.0}])
def test_l2_spares_a_frozen_array_and_whatever_it_is_told_to(l2, rows):
    X, y = rows

    def apply(params, X):
        return jax.lax.stop_gradient(params["gain"]) * X @ params["w"] + params["b"]

    start = {"w": np.zeros(2), "b": 0.0, "gain": 3.0}
    params = sl.fit(sl.Differentiable(apply, start, sl.losses.Squared(), l2=l2), X, y + 2).params
    A, ridge = np.column_stack([3 * X, np.ones(100)]), [0.5, 0.5, 0.5 * (l2 == 0.5)]
    expected = np.linalg.solve(A.T @ A / 100 + np.diag(ridge), A.T @ (y + 2) / 100)
    assert_close([*params["w"], params["b"], params["gain"]], [*expected, 3])


@pytest.mark.slow
def test_an_output_with_no_events_is_named_and_holds_up_no_other(rows, rng):
    X, counts = rows[0], rng.poisson([2, 0, 3], (100, 3))
    model = sl.Linear(sl.losses.Poisson(), l2=0.01)
    with pytest.warns(sl.SeparationWarning, match=r"outputs \[1\]"):
        result = sl.fit(model, X, counts)
    assert result.info.n_iter < 20
    assert_close(result.params.coef[:, 2], sl.fit(model, X, counts[:, 2]).params.coef)
    assert_close(sl.predict(result, X)[:, 1], 0)


@pytest.mark.slow
def test_a_perceptron_separates_iris_and_a_search_scores_its_budgets():
    X, y = load_iris(return_X_y=True)
    assert sl.fit(sl.Perceptron(), X[:100, :2], y[:100]).info.converged
    splits, options = sl.selection.stratified_kfold(y[50:], 2), {"metric": sl.metrics.accuracy}
    search = sl.selection.grid_search(
        sl.Perceptron(), X[50:], y[50:], splits, grid={"max_iter": [3, 9]}, refit=False, **options
    )
    assert np.isfinite(search.mean).all()


@pytest.mark.parametrize("classes", [np.array([-1, 0]), np.array([0, 1], np.uint8)])
def test_a_row_with_no_score_gets_no_class_under_jit(classes):
    result = sl.from_params(
        sl.LogisticRegression(), sl.LinearParams(np.ones(1), 0.0), classes=classes
    )
    first, second = jax.jit(sl.predict)(result, np.array([[np.nan], [9]])).tolist()
    assert (first in classes, second) == (False, classes[1])


def test_a_label_metric_refuses_probabilities():
    with pytest.raises(ValueError, match="looks like a probability"):
        sl.metrics.accuracy([0, 1], [0.25, 0.75])


@pytest.mark.slow
def test_plots_of_a_run_that_stopped_short_and_of_one_class(rows):
    import matplotlib.pyplot as plt

    X, y = rows
    with pytest.warns(sl.ConvergenceWarning):
        run = sl.fit(
            sl.LinearRegression(solver=GradientDescent(step_size=0.1, max_iter=5, history=True)),
            X,
            y,
        )
    assert_close(plot.convergence(run).lines[0].get_ydata(), run.info.history.objective)
    always = sl.from_params(sl.LogisticRegression(), sl.LinearParams(np.zeros(2), 1.0))
    assert plot.decision_regions(always, X, (y > 0).astype(int)).collections
    plt.close("all")


@pytest.mark.parametrize(
    "model",
    [
        sl.KNNRegressor(2),
        pytest.param(sl.LocalRegression(span=0.5), marks=pytest.mark.slow),
        pytest.param(sl.KernelMachine(sl.LinearRegression(l2=0.1)), marks=pytest.mark.slow),
        pytest.param(
            sl.Pipeline([sl.features.RBF()], sl.LinearRegression(l2=0.1)), marks=pytest.mark.slow
        ),
    ],
)
def test_a_fit_keeps_nothing_of_a_deleted_row(model, rows):
    X, y = (array.astype(np.float32) for array in rows)
    X[0], y[0] = 4321, 4321
    weights = 1 - np.eye(2, 100, dtype=np.float32)
    batch = jax.vmap(lambda w: sl.fit(model, X, y, sample_weight=w))(weights)
    for result in (sl.fit(model, X, y, sample_weight=weights[0]), batch[0]):
        assert not any(np.any(leaf == 4321) for leaf in jax.tree.leaves(result))


def test_a_fit_owns_its_arrays(rows):
    given = aligned_empty((2,), np.float32)
    given[:] = 0.5
    X, y = (array.astype(np.float32) for array in rows)
    fitted = sl.fit(sl.LinearRegression(l2=given), X, y)
    built = sl.from_params(OLS, sl.LinearParams(given, np.float32(0)))
    given[:] = 7
    assert_close([fitted.model.l2, built.params.coef], 0.5)


def test_a_static_field_is_compared_by_its_present_value_and_type(rows):
    class Describe(sl.Model):
        option: object = dataclasses.field(metadata={"static": True})

        def learn(self, X, y, weight, key):
            return float(len(repr(self.option)))

        def scores(self, params, X):
            return jnp.full(len(X), params)

    growing = [1]
    lengths = [float(sl.fit(Describe(option), *rows).params) for option in (1, True, 1.0, growing)]
    growing.append(2)
    assert [*lengths, sl.fit(Describe(growing), *rows).params] == [1, 4, 3, 3, 6]


@pytest.mark.slow
def test_streams_in_threads_leave_blas_as_it_was(rows):
    def stream(_):
        return sl.scale.fit_stream(OLS, lambda: [rows] * 2000, progress=False)

    stream(0)
    before = threadpoolctl.threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(stream, range(8)))
    assert threadpoolctl.threadpool_info() == before


def test_an_endless_batch_is_refused_before_it_is_allocated(rows):
    tracemalloc.start()
    with pytest.raises(ValueError, match="memory"):
        sl.selection.bootstrap_interval(OLS, *rows, key=KEY, n_resamples=10**9)
    with pytest.raises(ValueError, match="memory"):
        sl.selection.penalties(OLS, *rows, n=10**11)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e8


@pytest.mark.slow
def test_many_responses_are_left_out_on_one_factorisation(rng):
    X, Y = rng.normal(size=(80, 40)), rng.normal(size=(80, 500))
    with sl.scale.memory_limit(1e7):
        found = sl.selection.leave_one_out(OLS, X, Y, metric=sl.metrics.mean_squared_error)
    A = np.column_stack([np.ones(80), X])
    hat = A @ np.linalg.pinv(A)
    assert_close(found.decision_function, Y - (Y - hat @ Y) / (1 - np.diag(hat))[:, None], 1e-3)


def test_a_formula_is_exported_for_any_number_of_rows_and_its_file_is_checked(rows, tmp_path):
    X, y = rows
    result = sl.fit(
        with_formula("exp(a) + a:b + poly(b, 2)", OLS), pd.DataFrame(X, columns=["a", "b"]), y
    )
    some = jax.ShapeDtypeStruct(export.symbolic_shape("n, 2"), np.float32)
    served = export.export(jax.jit(lambda X: sl.predict(result, X)))(some)
    assert_close(served.call(X[:7].astype(np.float32)), sl.predict(result, X[:7]))
    edited = result.replace(model=with_formula("exp(a) + poly(b, 2)", OLS))
    sl.save(tmp_path / "fit.npz", edited)
    with pytest.raises(ValueError, match="damaged"):
        sl.load(tmp_path / "fit.npz")


def test_advice_fits_the_case(rows):
    X, y = rows
    with pytest.raises(TypeError, match=r"sl\.fit\(model, X, y\)"):
        sl.LogisticRegression().fit(X, y)
    with pytest.warns(sl.SeparationWarning, match=r"columns \[1\] separates"):
        sl.fit(sl.LogisticRegression(), X, X[:, 1] > 0)
    with pytest.warns(sl.ConvergenceWarning) as caught:
        sl.fit(sl.LogisticRegression(solver=sl.solvers.Auto(max_iter=1)), X, y > 0)
    assert "default solver" not in str(caught[0].message)


def test_a_long_lasso_prints_its_nonzero_terms():
    coef = np.where(np.arange(100) == 50, 1.25, 0)
    text = str(sl.from_params(sl.LinearRegression(l1=1), sl.LinearParams(coef, 2.0)))
    assert "x50" in text
    assert "99 that are zero" in text
