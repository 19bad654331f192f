"""Sparse X through the verbs, the wrappers and the transforms."""

import jax
import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import Ridge

import jaxsl as sl
from tests.sparse_data import a9a, documents
from tests.support import assert_close, expected, largest_array

_rng = np.random.default_rng(0)
GROUPS = np.arange(60) % 4
# Seconds since 1970, a dummy trap, and a column of zeros.
DENSE = np.column_stack([1.7e9 + np.arange(60), np.eye(5)[GROUPS]])
X = sparse.csr_array(DENSE)
Y = GROUPS + np.arange(60) / 30 + _rng.normal(size=60)


@pytest.mark.slow
def test_a_narrow_fit_is_the_dense_one_and_either_scores_both_kinds():
    results = [sl.fit(sl.LinearRegression(), rows, Y) for rows in (DENSE, X)]
    assert jax.tree.structure(results[0]) == jax.tree.structure(results[1])
    assert results[1].info.rank == 5
    centred = DENSE - DENSE.mean(axis=0)
    coef = np.linalg.pinv(centred, 1e-9) @ Y
    for result in results:
        assert_close(result.params.coef, coef)
        for rows in (DENSE, X, sl.scale.sparse(X)):
            assert_close(sl.predict(result, rows), Y.mean() + centred @ coef)
        assert_close(sl.predict(result, X[:1]), Y.mean() + centred[:1] @ coef)

    with pytest.raises(TypeError, match="Inference needs dense input"):
        sl.inference.summary(results[1], X, Y)
    ridge, error = sl.LinearRegression(l2=0.1), sl.metrics.mean_squared_error
    assert_close(*(sl.selection.leave_one_out(ridge, a, Y, metric=error).score for a in (X, DENSE)))


@pytest.mark.slow
def test_a_stack_of_matrices_passes_through_jit_and_vmap():
    units = [sl.scale.sparse(X[:, 1:] * unit) for unit in (1.0, 4.0)]
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), *units)
    results = jax.jit(jax.vmap(sl.fit, (None, 0, None)))(sl.LinearRegression(l2=0.1), stack, Y)
    for result, unit in zip(results, (1, 4), strict=True):
        assert_close(result.params.coef, Ridge(6).fit(unit * DENSE[:, 1:], Y).coef_)


@pytest.mark.slow
def test_a_wrapper_is_cross_validated(rng):
    X, y = documents(rng, 90, 2100, 10), np.arange(90) % 3
    X += sparse.csr_array((rng.random(90) < 0.7, (np.arange(90), y)), shape=X.shape)
    splits, model = sl.selection.kfold(90, 3), sl.OneVsRest(sl.LinearRegression(l2=0.1))
    scores = sl.selection.cross_validate(model, X, y, splits, metric=sl.metrics.accuracy).scores
    for score, train in zip(scores, np.asarray(splits.train) > 0, strict=True):
        peer = Ridge(6).fit(X[train].toarray(), 2 * np.eye(3)[y[train]] - 1)
        assert_close(score, np.mean(peer.predict(X[~train]).argmax(axis=1) == y[~train]))


@pytest.mark.parametrize(
    "model",
    [
        sl.OneVsOne(sl.Linear(sl.losses.Hinge(), l2=0.1)),
        sl.SoftmaxRegression(l1=0.1),
        sl.Linear(sl.losses.Gamma(link="inverse"), fit_intercept=False),
    ],
    ids=["hinge", "l1", "positive scores"],
)
def test_nothing_is_as_large_as_x_or_a_hessian(rng, model):
    X, y = sl.scale.sparse(documents(rng, 3000, 3000, 5)), 1 + np.arange(3000) % 3

    def use(X):
        result = sl.fit(model, X, y)
        return sl.decision_function(result, X), sl.objective(model, result.params, X, y)

    assert largest_array(use, X) < 3000**2 / 50


@pytest.mark.parametrize(
    ("name", "loss"), [("logistic_l2", sl.losses.Logistic()), ("svm_hinge", sl.losses.Hinge())]
)
@pytest.mark.slow
def test_the_optima_of_a9a(name, loss):
    (X, y), (X_test, y_test) = a9a()
    answer = expected("a9a")["sklearn"][name]
    result = sl.fit(sl.Linear(loss, l2=1 / len(y), fit_intercept=False), X, y)
    assert_close(len(y) * result.info.objective, answer["objective"], 1e-6)
    assert np.sum(sl.predict(result, X_test) != y_test) == answer["test_errors"]
    if "coef" in answer:
        assert_close(result.params.coef, answer["coef"], 2e-4)
