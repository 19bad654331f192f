"""Probabilities as y, label smoothing, and many labels a row."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn import metrics as peer
from sklearn.linear_model import LogisticRegression
from sklearn.utils.class_weight import compute_sample_weight

import jaxsl as sl
from jaxsl import metrics
from tests.support import assert_close

N = 90
SOFTMAX = sl.SoftmaxRegression(l2=0.01)
MANY = sl.OneVsRest(sl.LogisticRegression(l2=0.01))


@pytest.fixture
def X(rng):
    return rng.normal(size=(N, 4))


@pytest.fixture
def P(X, rng):
    return softmax(X[:, :3] + rng.normal(size=(N, 3)), axis=1)


@pytest.fixture
def Y(X, rng):
    return (X[:, :3] + rng.normal(size=(N, 3)) > 0.5).astype(int)


def peer_on(X, y, weight=None):
    model = LogisticRegression(C=1 / (0.01 * N), tol=1e-13, solver="newton-cg", max_iter=1000)
    return model.fit(X, y, weight)


def as_weighted_rows(X, P):
    return np.repeat(X, 3, axis=0), np.tile(np.arange(3), len(X)), P.ravel()


def test_a_row_of_probabilities_is_a_weighted_row_for_each_class(X, P, dtype):
    result = sl.fit(SOFTMAX, X, P)
    assert_close(sl.predict_proba(result, X), peer_on(*as_weighted_rows(X, P)).predict_proba(X))
    loss = optax.softmax_cross_entropy(sl.decision_function(result, X), P).mean()
    assert_close(result.info.objective, loss + 0.01 / 2 * np.sum(result.params.coef**2))


def test_smoothing_is_a_mixture_with_even_probabilities(X, P, dtype):
    y = P.argmax(axis=1)

    def probabilities(smoothing):
        model = sl.Linear(sl.losses.Softmax(smoothing=smoothing), l2=0.01)
        return sl.predict_proba(sl.fit(model, X, y), X)

    for share, found in zip((0, 0.2), jax.vmap(probabilities)(jnp.array([0, 0.2])), strict=True):
        smoothed = (1 - share) * np.eye(3)[y] + share / 3
        assert_close(found, peer_on(*as_weighted_rows(X, smoothed)).predict_proba(X))


@pytest.mark.slow
def test_separation_needs_rows_that_are_sure():
    X = [[-2.0], [-1.0], [1.0], [2.0]]
    sure = np.eye(2)[[0, 0, 1, 1]]
    with pytest.warns(sl.SeparationWarning):
        sl.fit(sl.SoftmaxRegression(), X, sure)
    assert sl.fit(sl.SoftmaxRegression(), X, 0.98 * sure + 0.01).info.converged
    assert sl.fit(sl.Linear(sl.losses.Softmax(smoothing=0.02)), X, [0, 0, 1, 1]).info.converged


@pytest.mark.slow
def test_a_teachers_probabilities_give_back_its_parameters_and_pass_derivatives(X, rng, float64):
    coef = rng.normal(size=(4, 3))
    coef -= coef.mean(axis=1, keepdims=True)

    def learned(scale):
        return sl.fit(sl.SoftmaxRegression(), X, jax.nn.softmax(scale * X @ coef)).params.coef

    value, slope = jax.jvp(learned, (2.0,), (1.0,))
    assert_close(value, 2 * coef)
    assert_close(slope, coef)
    model = sl.Differentiable(lambda w, X: X @ w, np.zeros((4, 3)), sl.losses.Softmax(), l2=0.01)
    P = softmax(X @ coef, axis=1)
    expected = sl.fit(SOFTMAX.replace(fit_intercept=False), X, P).params.coef
    assert_close(sl.fit(model, X, P).params, expected, double=1e-7)


def test_a_frames_header_names_the_classes_in_its_own_order(X, P):
    table = pd.DataFrame(P, columns=["low", "mid", "high"])
    result = sl.fit(SOFTMAX, X, table)
    assert result.classes.tolist() == ["low", "mid", "high"]
    plain = sl.predict(sl.fit(SOFTMAX, X, pd.DataFrame(P)), X)
    assert sl.predict(result, X).tolist() == result.classes[np.asarray(plain)].tolist()
    with pytest.raises(ValueError, match="in the order"):
        sl.objective(result, result.params, X, table[["high", "low", "mid"]])


@pytest.mark.slow
def test_a_bad_table_is_refused_unless_its_row_is_deleted(X, P, Y):
    spoiled = P.copy()
    spoiled[7] = np.nan, 0.2, 0.3
    with pytest.raises(ValueError, match=r"probabilities that sum to 1, but row 7 is \[nan"):
        sl.fit(SOFTMAX, X, spoiled)
    kept = np.arange(N) != 7
    deleted = sl.fit(SOFTMAX, X, spoiled, sample_weight=kept)
    assert_close(deleted.params.coef, sl.fit(SOFTMAX, X[kept], P[kept]).params.coef)
    batch = sl.selection.fit_many
    with pytest.warns(sl.ConvergenceWarning, match="INVALID_INPUT"):
        results = batch(SOFTMAX, X, np.stack([P, 2 * P]), in_axes={"y": 0})
    assert results.info.converged.tolist() == [True, False]
    with pytest.raises(ValueError, match="0 or 1, but row 0"):
        sl.fit(MANY, X, P)
    with pytest.raises(ValueError, match="for OneVsRest"):
        sl.fit(sl.LDA(), X, Y)
    with pytest.raises(ValueError, match="one label for each row"):
        sl.inference.summary(sl.fit(SOFTMAX, X, P), X, P)


@pytest.mark.slow
def test_many_labels_are_fitted_one_by_one(X, Y, dtype):
    result = sl.fit(MANY, X, Y)
    expected = np.stack([peer_on(X, y).predict_proba(X)[:, 1] for y in Y.T], axis=1)
    assert_close(sl.predict_proba(result, X), expected)
    assert_close(sl.predict_log_proba(result, X), np.log(expected))
    np.testing.assert_array_equal(sl.predict(result, X), expected > 0.5)
    assert sl.predict(sl.fit(result.model, X, Y[:, 0] + Y[:, 1]), X).shape == (N,)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "n_classes"),
    [
        (sl.LogisticRegression(l2=0.01), 2),
        (sl.ProbitRegression(l2=0.01), 2),
        (SOFTMAX, 3),
        (MANY, 3),
        (sl.LDA(), 3),
        (sl.QDA(), 3),
        (sl.OrdinalRegression(), 3),
    ],
    ids=["logistic", "probit", "softmax", "one vs rest", "lda", "qda", "ordinal"],
)
def test_log_probabilities_stay_finite_where_probabilities_vanish(X, P, dtype, model, n_classes):
    result = sl.fit(model, X, P[:, :n_classes].argmax(axis=1))
    assert_close(np.exp(sl.predict_log_proba(result, X)), sl.predict_proba(result, X))
    assert np.any(sl.predict_proba(result, 1e4 * X) == 0)
    far = sl.predict_log_proba(result, 1e4 * X)
    assert np.isfinite(far).all()
    assert_close(np.exp(far).sum(axis=1), np.ones(N))


@pytest.mark.slow
def test_a_label_that_never_varies_is_predicted_so(X, Y):
    Y = pd.DataFrame({"never": 0, "some": Y[:, 0], "always": 1})
    with pytest.warns(sl.SeparationWarning):
        result = sl.fit(sl.Pipeline([sl.features.Standardize()], MANY), X, Y)
    for verb in (sl.predict, sl.predict_proba):
        np.testing.assert_array_equal(verb(result, X)[:, ::2], Y.to_numpy()[:, ::2])
    assert 0.7 < np.mean(sl.predict(result, X)[:, 1] == Y["some"].to_numpy()) < 1


def mean_log_loss(Y, chances):
    return peer.log_loss(Y.ravel(), chances.ravel())


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        (metrics.accuracy, lambda Y, p: peer.accuracy_score(Y, p > 0.5)),
        (metrics.f1, lambda Y, p: peer.f1_score(Y, p > 0.5, average="macro")),
        (
            metrics.f1.using(average="micro"),
            lambda Y, p: peer.f1_score(Y, p > 0.5, average="micro"),
        ),
        (metrics.average_precision, peer.average_precision_score),
        (metrics.roc_auc, peer.roc_auc_score),
        (metrics.log_loss, mean_log_loss),
        (metrics.brier_score, lambda Y, p: np.mean((Y - p) ** 2)),
    ],
)
def test_many_labels_are_scored_as_scikit_learn_does(X, Y, metric, expected):
    chances = np.asarray(sl.predict_proba(sl.fit(MANY, X[45:], Y[45:]), X[:45]), float)
    found = sl.selection.cross_validate(MANY, X, Y, sl.selection.kfold(N, 2), metric=metric)
    assert_close(found.scores[0], expected(Y[:45], chances))
    if metric.needs != "probabilities":
        prediction = chances > 0.5 if metric.needs == "labels" else chances
        assert_close(metric(Y[:45], prediction), expected(Y[:45], chances))


@pytest.mark.parametrize("metric", [metrics.log_loss, metrics.balanced_accuracy, metrics.roc_auc])
def test_probabilities_are_scored_as_weighted_rows(X, P, metric):
    result = sl.fit(SOFTMAX, X[45:], P[45:])
    rows, y, weight = as_weighted_rows(X[:45], P[:45])
    prediction = (sl.predict if metric.needs == "labels" else sl.predict_proba)(result, rows)
    found = sl.selection.cross_validate(SOFTMAX, X, P, sl.selection.kfold(N, 2), metric=metric)
    assert_close(found.scores[0], metric(y, prediction, sample_weight=weight))


def test_the_new_metrics_match_scikit_learn_with_ties_and_weights(rng, dtype):
    y, guess = rng.integers(3, size=200), rng.integers(3, size=200)
    weight = rng.integers(4, size=200).astype(float)
    scores = np.round(rng.normal(size=(200, 3)) + np.eye(3)[y], 1)
    for ours, theirs, arguments in [
        (metrics.balanced_accuracy, peer.balanced_accuracy_score, (y, guess)),
        (metrics.average_precision, peer.average_precision_score, (y, scores)),
        (metrics.average_precision, peer.average_precision_score, (y == 2, scores[:, 2])),
    ]:
        expected = theirs(*arguments, sample_weight=weight)
        assert_close(ours(*arguments, sample_weight=weight), expected, 1e-6)


def test_balanced_weights_match_scikit_learn(rng, dtype):
    y = rng.choice([3, 7, 8], size=50, p=[0.7, 0.2, 0.1])
    for found in (sl.selection.balanced(y.astype(str)), jax.jit(sl.selection.balanced)(y)):
        assert_close(found, compute_sample_weight("balanced", y), 1e-6)


def test_two_shares_as_labels_point_to_binomial(X):
    y = np.where(X[:, 0] > 0, 0.9, 0.1)
    model = sl.LogisticRegression(l2=0.1)
    with pytest.warns(UserWarning, match="Binomial"):
        sl.fit(model, X, y)
    assert sl.fit(model, X, y, classes=[0.1, 0.9]).info.converged
    assert sl.fit(model, X, y.round()).info.converged
    with pytest.raises(ValueError, match="Binomial"):
        sl.fit(model, X, np.where(X[:, 1] > 0, y, 0.5))
