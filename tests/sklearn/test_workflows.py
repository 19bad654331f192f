"""The adapter in scikit-learn's own tools, where it must behave as its estimators do."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import permutation_test_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxsl as sl
from jaxsl.sklearn import Classifier, Regressor

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(60, 2)), columns=["dtype", "b"], index=np.arange(60) + 100)
Y = pd.Series(X["b"].to_numpy() + RNG.logistic(size=60) > 0)


def test_rows_pair_by_position():
    ours = Classifier(sl.LogisticRegression(l2=1 / 40))
    peer = LogisticRegression(tol=1e-10)
    found, desired = (permutation_test_score(e, X, Y, cv=3, n_permutations=2) for e in (ours, peer))
    np.testing.assert_allclose(found[1], desired[1])
    pipeline = make_pipeline(StandardScaler(), ours).set_output(transform="pandas")
    assert pipeline.fit(X.to_numpy(), Y.set_axis(X.index)).score(X.to_numpy(), Y) > 0.5


@pytest.mark.parametrize("n_classes", [3, 4])
def test_a_class_of_no_weight_keeps_its_column(n_classes):
    y = np.arange(60) % n_classes
    estimator = Classifier(sl.LDA()).fit(X, y, sample_weight=y != 1)
    chances = estimator.predict_proba(X)
    assert estimator.classes_.tolist() == list(range(n_classes))
    desired = Classifier(sl.LDA()).fit(X[y != 1], y[y != 1]).predict_proba(X)
    np.testing.assert_allclose(chances, np.insert(desired, 1, 0, axis=1), atol=1e-12)
    assert (estimator.decision_function(X).argmax(axis=1) == estimator.predict(X)).all()
    assert estimator.coef_.shape == (n_classes, 2)


@pytest.mark.slow
def test_weights_that_sum_to_one_or_are_one_number():
    firth = Classifier(sl.FirthRegression())
    desired = firth.fit(X, Y).coef_
    for weight in (np.full(60, 1 / 60), 1):
        np.testing.assert_allclose(firth.fit(X, Y, sample_weight=weight).coef_, desired, 1e-6)


def test_metadata_routing_with_neighbours():
    weight = np.where(Y, 1, 1e-9)
    with sklearn.config_context(enable_metadata_routing=True):
        scaler = StandardScaler().set_fit_request(sample_weight=True)
        neighbours = Regressor(sl.KNNRegressor(30))
        ignored = make_pipeline(scaler, neighbours).fit(X, Y * 1.0, sample_weight=weight)
        assert ignored.predict(X).max() < 0.9
        neighbours.set_fit_request(sample_weight=True)
        used = make_pipeline(scaler, neighbours).fit(X, Y * 1.0, sample_weight=weight)
        np.testing.assert_allclose(used.predict(X), 1, 1e-6)
