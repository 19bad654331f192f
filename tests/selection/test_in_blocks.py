"""Cross-validation on so many rows that they are scored a block at a time."""

import jax
import numpy as np
import pytest
from sklearn import linear_model, metrics

import jaxsl as sl
from tests.support import assert_close

N = 33_333


@pytest.fixture
def rows(rng):
    """The deleted rows hold NaN, and fill whole blocks."""
    X = rng.normal(size=(N, 2))
    weight = rng.integers(3, size=N) * (np.arange(N) > 9000)
    y = X[:, 0] + rng.logistic(size=N)
    return np.where(weight[:, None] > 0, X, np.nan), np.where(weight > 0, y, np.nan), weight


def test_scores_are_scikit_learns(rows, dtype):
    X, y, weight = rows
    labels, splits = 1 * (y > 0), sl.selection.kfold(N, 2)
    ours = [sl.metrics.log_loss, sl.metrics.accuracy, sl.metrics.brier_score]
    found = jax.jit(
        lambda X: sl.selection.cross_validate(
            sl.LogisticRegression(), X, labels, splits, metric=ours, sample_weight=weight
        )
    )(X)
    for split, sides in enumerate(zip(splits.train, splits.test, strict=True)):
        train, test = (np.asarray(side) * weight > 0 for side in sides)
        peer = linear_model.LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12)
        peer.fit(X[train], labels[train], weight[train])
        for side, scores in (train, found.train_scores), (test, found.scores):
            chances, given = peer.predict_proba(X[side])[:, 1], {"sample_weight": weight[side]}
            theirs = {
                "log_loss": metrics.log_loss(labels[side], chances, **given),
                "accuracy": metrics.accuracy_score(labels[side], chances > 0.5, **given),
                "brier_score": metrics.brier_score_loss(labels[side], chances, **given),
            }
            for name, value in theirs.items():
                assert_close(scores[name][split], value, 1e-5)


def test_the_gradient_in_a_penalty_is_the_finite_difference(rows, float64):
    X, y, weight = rows
    options = {"metric": sl.metrics.mean_squared_error, "sample_weight": weight}

    def error(l2):
        model = sl.LinearRegression(l2=l2)
        return sl.selection.cross_validate(model, X, y, 2, **options).scores.sum()

    # Outside a transform, so few fits are scored whole.
    assert_close(jax.jit(error)(0.5), error(0.5))
    assert_close(jax.grad(error)(0.5), (error(0.5001) - error(0.4999)) / 2e-4, double=1e-6)
