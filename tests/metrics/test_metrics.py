import doctest

import jax
import numpy as np
import pytest
from sklearn import metrics as peers

import jaxsl as sl
from jaxsl import metrics
from tests.support import assert_close

RNG = np.random.default_rng(0)
WEIGHT = RNG.integers(0, 4, 50) / 2
NAMES = np.array(["ant", "bee", "cat"])
Y, GUESS, CHANCES = RNG.integers(0, 3, 50), RNG.integers(0, 3, 50), RNG.dirichlet(np.ones(3), 50)
AMOUNT, MEAN = RNG.gamma(2, 1, (2, 50))

CASES = {
    "accuracy": (metrics.accuracy, peers.accuracy_score, NAMES[Y], NAMES[GUESS], {}),
    "error rate": (metrics.error_rate, peers.zero_one_loss, Y, GUESS, {}),
    "confusion": (metrics.confusion_matrix, peers.confusion_matrix, NAMES[Y], NAMES[GUESS], {}),
    "precision": (metrics.precision, peers.precision_score, Y > 0, GUESS > 1, {}),
    "recall": (metrics.recall, peers.recall_score, Y, GUESS, {"average": "weighted"}),
    "f1": (metrics.f1, peers.f1_score, Y, GUESS, {"average": "macro"}),
    "f1 by class": (metrics.f1, peers.f1_score, Y, GUESS, {"average": None}),
    "log loss": (metrics.log_loss, peers.log_loss, NAMES[Y], CHANCES, {}),
    "brier": (metrics.brier_score, peers.brier_score_loss, Y > 0, CHANCES[:, 0], {}),
    "brier of three": (metrics.brier_score, peers.brier_score_loss, Y, CHANCES, {}),
    "auc with ties": (metrics.roc_auc, peers.roc_auc_score, Y > 0, GUESS * 1.0, {}),
    "squared": (metrics.mean_squared_error, peers.mean_squared_error, AMOUNT, MEAN, {}),
    "absolute": (metrics.mean_absolute_error, peers.mean_absolute_error, AMOUNT, MEAN, {}),
    "r squared": (metrics.r_squared, peers.r2_score, CHANCES, CHANCES**2, {}),
    "deviance": (
        metrics.deviance.using(loss=sl.losses.Poisson()),
        peers.mean_poisson_deviance,
        Y,
        MEAN,
        {},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_matches_scikit_learn(dtype, name):
    ours, peer, y, prediction, options = CASES[name]
    desired = peer(y, prediction, sample_weight=WEIGHT, **options)
    assert_close(ours(y, prediction, sample_weight=WEIGHT, **options), desired, 1e-5, 1e-12)


def test_auc_of_three_classes_and_traced_labels():
    desired = peers.roc_auc_score(Y, CHANCES, multi_class="ovr")
    assert_close(jax.jit(metrics.roc_auc)(Y, CHANCES, classes=np.arange(3)), desired, 1e-6)
    assert_close(jax.jit(metrics.accuracy)(Y, GUESS), np.mean(Y == GUESS), 1e-6)
    with pytest.raises(ValueError, match="pass classes="):
        jax.jit(metrics.f1)(Y, GUESS)


def test_nan_counts_only_in_a_row_with_weight():
    spoiled = np.where(WEIGHT == 0, np.nan, MEAN)
    error = metrics.mean_squared_error
    assert error(AMOUNT, spoiled, sample_weight=WEIGHT) == error(AMOUNT, MEAN, sample_weight=WEIGHT)
    assert np.isnan(error(AMOUNT, spoiled))
    assert np.isnan(metrics.roc_auc(Y > 0, spoiled))
    assert metrics.log_loss([0, 1], [0.5, 0.0]) == np.inf


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"shape \(50,\), and prediction \(50, 1\)"):
        metrics.mean_squared_error(AMOUNT, MEAN[:, None])
    with pytest.raises(ValueError, match="for 3 classes, but the labels are of 2"):
        metrics.log_loss(Y > 0, CHANCES)


def test_a_missing_prediction_is_not_blamed_on_y():
    with pytest.raises(ValueError, match=r"prediction is missing.* row 1"):
        metrics.accuracy([0.0, 1.0], [0, np.nan])
    assert metrics.accuracy([0.0, 1.0], [0, np.nan], sample_weight=[1, 0]) == 1


@pytest.mark.parametrize(
    "name", [name for name in metrics.__all__ if isinstance(getattr(metrics, name), metrics.Metric)]
)
def test_the_example_in_each_docstring(name):
    """A metric is an instance, which pytest's own search for doctests passes over."""
    text = getattr(metrics, name).__doc__
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed
