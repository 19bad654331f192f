import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import softmax

import jaxsl as sl
from tests.streams import Source, fit_stream, logistic_rows
from tests.support import assert_close, coefficients, count_compilations

LOGISTIC = sl.LogisticRegression()


@pytest.mark.slow
def test_logistic_sorted_by_text_labels_with_an_off_centre_column(dtype, rng):
    X, y = logistic_rows(rng)
    shift = np.array([1.7e9, 0, 0])
    X = X + shift
    peer = sm.Logit(~y, sm.add_constant(X - shift)).fit(disp=False, tol=1e-14)
    source = Source(X, np.where(y, "bought", "left"))
    result = fit_stream(LOGISTIC, source)
    assert 3 <= source.n_passes <= 8
    assert (result.classes.tolist(), result.info.rank) == (["bought", "left"], 4)
    assert_close(result.params.coef, peer.params[1:], 1e-5, 1e-10)
    assert_close(sl.predict_proba(result, X)[:, 1], peer.predict(), 1e-5, 1e-10)
    assert_close(result.info.objective, -peer.llf / len(y), 1e-6, 1e-12)
    in_memory = jax.eval_shape(lambda: sl.fit(LOGISTIC, X, np.where(y, "bought", "left")))
    in_memory = in_memory.replace(_fingerprint=None)
    assert jax.tree.structure(result) == jax.tree.structure(in_memory)
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: a.shape == b.shape, result, in_memory)))


@pytest.mark.slow
def test_other_batches_and_other_rows_compile_nothing_more(rng):
    X, y = logistic_rows(rng)
    first = fit_stream(LOGISTIC, Source(X, y))
    with count_compilations() as compiled:
        again = fit_stream(LOGISTIC, Source(X, y, cuts=np.sort(rng.random(60))))
        fit_stream(LOGISTIC.replace(l2=0.1), Source(*logistic_rows(rng, 45_678)))
    assert not compiled
    np.testing.assert_array_equal(coefficients(again), coefficients(first))


def test_far_rows_on_their_own_side_leave_the_fit_of_the_others(dtype, rng):
    X, y = logistic_rows(rng)
    peer = sm.Logit(y[2:], sm.add_constant(X[2:])).fit(disp=False, tol=1e-14)
    X[:2], y[:2] = 1e6 * np.array([[2, -1, 1], [1, 3, -1]]), [True, False]
    assert_close(coefficients(fit_stream(LOGISTIC, Source(X, y))), peer.params, 1e-5, 1e-9)


@pytest.mark.slow
def test_separation_is_judged_on_all_the_rows(dtype, rng):
    X, y = logistic_rows(rng)
    with pytest.warns(sl.SeparationWarning):
        assert fit_stream(LOGISTIC, Source(X, X[:, 0] > 1)).info.status == sl.Status.SEPARATED
    X[:, 2] = y & (rng.random(len(y)) < 0.5)
    with pytest.warns(sl.SeparationWarning):
        result = fit_stream(LOGISTIC, Source(X, y))
    others = X[:, 2] == 0
    limit = sm.Logit(y[others], sm.add_constant(X[others, :2])).fit(disp=False).params
    assert_close(coefficients(result)[:3], limit, 2e-3, 1e-6)
    # One row of almost no weight, which the sample misses, is enough for a minimum.
    X[5, 2], weight = 1, np.where(np.arange(len(y)) == 5, 0.01, 1)
    result = fit_stream(LOGISTIC, Source(X, y, sample_weight=weight))
    peer = sm.GLM(y, sm.add_constant(X), sm.families.Binomial(), freq_weights=weight).fit(tol=1e-13)
    assert_close(coefficients(result), peer.params, 1e-4, 1e-8)


@pytest.mark.slow
def test_dependent_columns_share_their_coefficient_unless_a_few_rows_tell_them_apart(dtype, rng):
    X, y = logistic_rows(rng)
    X[:, 2] = X[:, 1]
    result = fit_stream(LOGISTIC, Source(X, y))
    peer = sm.Logit(y, sm.add_constant(X[:, :2])).fit(disp=False, tol=1e-14).params
    assert result.info.rank == 3
    assert_close(coefficients(result), [*peer[:2], peer[2] / 2, peer[2] / 2], 1e-5, 1e-10)
    X[[3, 4, -1], 2] += 1
    result = fit_stream(LOGISTIC, Source(X, y))
    assert_close(coefficients(result), sm.Logit(y, sm.add_constant(X)).fit(disp=False).params, 1e-3)


def test_running_out_of_steps_is_reported(rng):
    source = Source(*logistic_rows(rng))
    with pytest.warns(sl.ConvergenceWarning, match="MAX_ITER"):
        result = fit_stream(LOGISTIC.replace(solver=sl.solvers.Auto(max_iter=1)), source)
    assert (result.info.n_iter, source.n_passes) == (1, 3)


def test_poisson_with_weights_and_an_offset(rng):
    X, _ = logistic_rows(rng)
    offset, weight = rng.normal(size=len(X)), rng.integers(0, 3, len(X))
    y = rng.poisson(np.exp(X @ [0.3, -0.2, 1] - 2 + offset))
    peer = sm.GLM(y, sm.add_constant(X), sm.families.Poisson(), offset, freq_weights=weight).fit()
    X[weight == 0] = 1e30
    source = Source(X, y, offset=offset, sample_weight=weight)
    result = fit_stream(sl.Linear(sl.losses.Poisson()), source)
    assert_close(coefficients(result), peer.params, 1e-5)


@pytest.mark.slow
def test_a_plain_function_with_no_intercept_is_stationary(rng):
    X, _ = logistic_rows(rng)
    y = X @ [1, 2, 3] + rng.standard_cauchy(len(X))
    model = sl.Linear(lambda score, y: jnp.hypot(1, score - y), l2=0.01, fit_intercept=False)
    coef = np.asarray(fit_stream(model, Source(X, y)).params.coef, float)
    residual = X @ coef - y
    assert_close(X.T @ (residual / np.hypot(1, residual)) / len(X), -0.01 * coef, 1e-6)


@pytest.mark.slow
def test_softmax_with_l1_meets_its_optimality_conditions(rng):
    X, _ = logistic_rows(rng)
    y = np.argmax(X[:, :2] @ [[1, 0, -1], [0, 2, 0]] + rng.gumbel(size=(len(X), 3)), axis=1)
    X, y = X[np.argsort(-y)], np.sort(y)[::-1]
    result = fit_stream(sl.SoftmaxRegression(l1=0.01), Source(X, y))
    scores, coef = (
        np.asarray(sl.decision_function(result, X), float),
        np.asarray(result.params.coef),
    )
    gradient = sm.add_constant(X).T @ (softmax(scores, axis=1) - np.eye(3)[y]) / len(X)
    assert np.count_nonzero(coef) == 3
    assert_close(gradient[0], 0, 1e-6)
    assert_close(gradient[1:][coef != 0], -0.01 * np.sign(coef[coef != 0]), 1e-6)
    assert (np.abs(gradient[1:][coef == 0]) <= 0.01).all()
    assert_close(scores.mean(), 0, 1e-5)


def test_a_few_rows_get_the_ordinary_fit():
    batches = [
        ([[0], [0], [0], [1]], ["no", "no", "no", "no"]),
        ([[0], [1], [1], [1]], ["yes"] * 4),
    ]
    result = fit_stream(LOGISTIC, batches)
    assert_close(sl.predict_proba(result, [[0], [1]])[:, 1], [0.25, 0.75])


@pytest.mark.slow
def test_memory_does_not_grow_with_the_rows(rng):
    X, y = logistic_rows(rng)

    def peak(n_batches):
        tracemalloc.start()
        fit_stream(LOGISTIC, lambda: ((X.copy(), y.copy()) for _ in range(n_batches)))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    fit_stream(LOGISTIC, [(X, y)])
    # Keeping one float32 for each row would take 2.9 MB more.
    assert peak(20) < peak(2) + 1e6
