"""Metrics agree with float64 where rounding, or a long sum, would spoil them."""

import jax
import numpy as np
import pytest
from scipy import optimize, special
from sklearn import metrics as peers
from sklearn.linear_model import LogisticRegression

import jaxsl as sl
from jaxsl import metrics, selection
from tests.support import assert_close


def test_a_weighted_confusion_matrix_does_not_drift():
    y = (np.arange(4_000_000) % 10 == 0) * 1
    counts = metrics.confusion_matrix(y, y, sample_weight=np.full(len(y), 0.1))
    assert_close(np.diagonal(counts), [360_000, 40_000], 1e-5)


@pytest.mark.slow
def test_twenty_million_weighted_rows_keep_five_digits(rng):
    n = 20_000_000
    weight = rng.choice(np.float32([0.1, 0.3]), n)
    chance = rng.random(n, np.float32).clip(1e-3, 0.999).round(3)
    y = (rng.random(n, np.float32) < chance).astype(np.int8)
    guess = (chance > 0.5).astype(np.int8)
    wide = weight.astype(float)
    cells = np.bincount(2 * y + guess, wide)
    by_chance = [np.bincount((chance * 1000).round().astype(int), wide * (y == k)) for k in (0, 1)]
    beaten = np.cumsum(by_chance[0]) - by_chance[0] / 2
    error = np.average((y - chance.astype(float)) ** 2, weights=wide)
    share = np.average(y, weights=wide)
    cases = [
        (metrics.confusion_matrix, guess, cells.reshape(2, 2)),
        (metrics.accuracy, guess, (cells[0] + cells[3]) / cells.sum()),
        (metrics.f1, guess, 2 * cells[3] / (2 * cells[3] + cells[1] + cells[2])),
        (metrics.roc_auc, chance, by_chance[1] @ beaten / np.prod(np.sum(by_chance, axis=1))),
        (metrics.log_loss, chance, np.average(-np.log(abs(1 - y - chance)), weights=wide)),
        (metrics.brier_score, chance, error),
        (metrics.r_squared, chance, 1 - error / (share * (1 - share))),
    ]
    for metric, prediction, desired in cases:
        assert_close(metric(y, prediction, sample_weight=weight), desired, 1e-5, floor=0)


def test_off_centre_responses_are_subtracted_before_they_are_rounded(rng):
    y = 1.7e9 + 5 * rng.normal(size=100)
    prediction = y + rng.normal(size=100)
    for ours, peer in [
        (metrics.mean_squared_error, peers.mean_squared_error),
        (metrics.deviance, peers.mean_squared_error),
        (metrics.mean_absolute_error, peers.mean_absolute_error),
        (metrics.r_squared, peers.r2_score),
    ]:
        assert_close(ours(y, prediction), peer(y, prediction), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [sl.LinearRegression(), sl.PolynomialRegression(2), sl.KNNRegressor(3)],
    ids=lambda model: type(model).__name__,
)
def test_selection_does_not_depend_on_the_origin_of_y(rng, model):
    X = rng.normal(size=(200, 1))
    y = 20 * X[:, 0] + rng.normal(size=200)
    error = metrics.mean_squared_error
    splits = selection.kfold(200, 5)

    def scores(y):
        folds = selection.cross_validate(model, X, y, splits, metric=error).scores
        return [*folds, selection.leave_one_out(model, X, y, metric=error).score]

    assert_close(scores(1.7e9 + y), scores(y), 1e-4)


def test_probabilities_near_zero_and_one_keep_their_order_and_their_logarithms():
    y = [0, 0, 1, 0, 1, 1]
    small = 10.0 ** np.arange(-13, -7)
    assert_close(metrics.roc_auc(y, np.float32(np.c_[1 - small, small])), 8 / 9, 1e-6)
    assert_close(metrics.roc_auc(y, 1 - small), 1 / 9, 1e-6)
    assert_close(metrics.log_loss([0, 1], [1 - 2.0**-40, 2.0**-200]), 120 * np.log(2), 1e-6)
    assert metrics.deviance([0, 1], [0.0, 1.0], loss=sl.losses.Binomial()) == 0
    assert metrics.deviance([0, 2], [0.0, 2.0], loss=sl.losses.Poisson()) == 0


@pytest.mark.parametrize("kind", [sl.LogisticRegression, sl.SoftmaxRegression])
def test_a_confident_mistake_has_a_finite_log_loss(rng, kind):
    X = rng.normal(size=(200, 2))
    y = (3 * X[:, 0] + rng.logistic(size=200) > 0) * 1
    X[0, 0], y[0] = 50, 0
    peer = LogisticRegression(C=1 / (160 * 1e-3), tol=1e-10).fit(X[40:], y[40:])
    desired = np.logaddexp(0, (1 - 2 * y[:40]) * peer.decision_function(X[:40])).mean()
    model = kind(l2=1e-3 if kind is sl.LogisticRegression else 2e-3)
    found = selection.cross_validate(model, X, y, selection.kfold(200, 5), metric=metrics.log_loss)
    assert_close(found.scores[0], desired, 1e-4)


def test_a_binomial_deviance_is_taken_from_the_scores(rng):
    dose = np.tile(np.arange(-10.0, 10), 10)
    y = rng.binomial(10, special.expit(2.5 * dose)) / 10

    def units(b, rows):
        z = b[0] + b[1] * dose[rows]
        saturated = special.xlogy(y[rows], y[rows]) + special.xlogy(1 - y[rows], 1 - y[rows])
        return 2 * np.mean(np.logaddexp(0, z) - y[rows] * z + saturated)

    best = optimize.minimize(units, [0, 2], args=(slice(40, None),), tol=1e-12).x
    model = sl.Linear(sl.losses.Binomial())
    splits = selection.kfold(200, 5)
    found = selection.cross_validate(model, dose[:, None], y, splits, metric=metrics.deviance)
    assert_close(found.scores[0], units(best, slice(40)), 1e-3, floor=0)


def test_one_family_judges_every_candidate_of_a_search(rng):
    X = rng.normal(size=(200, 2))
    y = rng.poisson(np.exp(X[:, 0]) * rng.gamma(2, 0.5, 200))
    model = sl.Linear(sl.losses.NegativeBinomial(alpha=0.5))
    options = {"grid": {"loss.alpha": [0.1, 0.5, 100.0]}, "refit": False}
    splits = selection.kfold(200, 4)
    found = selection.grid_search(model, X, y, splits, metric=metrics.deviance, **options)
    named = metrics.deviance.using(loss=model.loss)
    desired = selection.grid_search(model, X, y, splits, metric=named, **options)
    assert_close(found.scores, desired.scores, 1e-6)
    assert np.ptp(found.mean) < 0.1 * found.mean.min()


def test_the_gradient_of_log_loss_is_finite_at_a_sure_and_right_prediction():
    slope = jax.grad(lambda p: metrics.log_loss(np.array([0, 1]), p))(np.float32([0, 1]))
    assert_close(slope, [0.5, -0.5])
