"""Scores, out-of-fold predictions, searches and conformal sets, against scikit-learn."""

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model, metrics, model_selection
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import jaxsl as sl
from jaxsl import selection
from tests.support import assert_close, read_csv

OLS, LOGIT = sl.LinearRegression(), sl.LogisticRegression()
PEER = linear_model.LogisticRegression(C=np.inf, tol=1e-10, solver="newton-cholesky")


@pytest.fixture
def labelled(rng):
    X = rng.normal(size=(101, 2))
    return X, np.where(X[:, 0] + rng.logistic(size=101) < 0.5, "spam", "ham")


def test_several_metrics_and_a_chosen_positive_class(labelled):
    X, y = labelled
    peer, result = PEER.fit(X[:60], y[:60]), sl.fit(LOGIT, X[:60], y[:60])
    guess, chosen = peer.predict(X[60:]), sl.metrics.f1.using(positive="ham")
    expected = {
        "log_loss": metrics.log_loss(y[60:], peer.predict_proba(X[60:])),
        "f1(positive='ham')": metrics.f1_score(y[60:], guess, pos_label="ham"),
    }
    found = sl.score(result, X[60:], y[60:], metric=[sl.metrics.log_loss, chosen])
    assert_close([found[name] for name in expected], list(expected.values()))
    assert_close(sl.score(result, X[60:], y[60:]), peer.score(X[60:], y[60:]))
    recall = sl.metrics.recall(y[60:], guess, positive="ham")
    assert_close(recall, metrics.recall_score(y[60:], guess, pos_label="ham"))
    with pytest.raises(ValueError, match="positive must be one of the classes"):
        sl.metrics.precision(y[60:], guess, positive="eggs")


@pytest.mark.parametrize("splits", [4, model_selection.ShuffleSplit(3, random_state=0)])
def test_cross_validation_takes_scikit_learns_splits(splits, labelled):
    X, y = labelled
    options = {"scoring": ["accuracy", "neg_log_loss"], "return_train_score": True}
    expected = model_selection.cross_validate(PEER, X, y, cv=splits, **options)
    found = selection.cross_validate(
        LOGIT, X, y, splits, metric=[sl.metrics.accuracy, sl.metrics.log_loss]
    )
    assert_close(found.scores["accuracy"], expected["test_accuracy"])
    assert_close(found.train_scores["log_loss"], -expected["train_neg_log_loss"])
    assert_close(found.to_frame()["train_accuracy"], expected["train_accuracy"])


@pytest.mark.slow
def test_folds_by_number_can_be_traced(labelled):
    X, y = labelled[0], np.int32(labelled[1] == "ham")

    @jax.jit
    def both(X, y):
        found = selection.cross_validate(LOGIT, X, y, 3)
        return found.scores, found.train_scores, selection.cross_predict(LOGIT, X, y, 3).prediction

    expected = model_selection.cross_validate(PEER, X, y, cv=3, return_train_score=True)
    tested, trained, predicted = both(X, y)
    assert_close([tested, trained], [expected["test_score"], expected["train_score"]])
    assert np.array_equal(predicted, model_selection.cross_val_predict(PEER, X, y, cv=3))


def test_out_of_fold_predictions(labelled):
    X, y = labelled
    found = selection.cross_predict(LOGIT, X, y, 5)
    assert_close(
        found.probabilities, model_selection.cross_val_predict(PEER, X, y, method="predict_proba")
    )
    assert (
        found.to_frame()["prediction"].tolist()
        == model_selection.cross_val_predict(PEER, X, y).tolist()
    )
    assert "probability[spam]" in str(found)
    later = selection.cross_predict(LOGIT, X, y, selection.forward(101, 5))
    assert np.flatnonzero(pd.isna(later.prediction)).tolist() == list(range(21))
    with pytest.raises(ValueError, match="no one prediction"):
        selection.cross_predict(LOGIT, X, y, selection.bootstrap(101, 5, key=jax.random.key(0)))


@pytest.mark.slow
def test_a_list_of_candidates_on_a_formula(rng):
    frame = pd.DataFrame(rng.normal(size=(60, 4)), columns=list("abcy"))
    frame["y"] += frame["a"] / 2
    alphas = [0.5, 0.1, 0.01]
    grid = [{"l1": 0.7 * alpha, "l2": 0.3 * alpha} for alpha in alphas]
    measures = [sl.metrics.r_squared, sl.metrics.mean_absolute_error]
    found = selection.grid_search(OLS, frame, "y ~ a + b + c", 3, grid=grid, metric=measures)
    net = linear_model.ElasticNet(l1_ratio=0.7, tol=1e-12)
    peer = model_selection.GridSearchCV(net, {"alpha": alphas}, cv=3).fit(
        frame[list("abc")], frame["y"]
    )
    assert_close(found.mean, peer.cv_results_["mean_test_score"])
    assert_close(found.fit.params.coef, peer.best_estimator_.coef_)
    assert "mean_absolute_error" in str(found)
    path = selection.path(OLS, frame, "y ~ a + b + c", grid=grid)
    assert_close(sl.score(path, frame)[found.best], sl.score(found.fit, frame))


@pytest.mark.slow
def test_tuning_names_the_users_own_model_beside_a_formula(rng):
    frame = pd.DataFrame(rng.normal(size=(60, 4)), columns=list("abcy"))
    frame["y"] += frame["a"] / 2
    ridge = sl.LinearRegression(l2=1.0)
    found = selection.tune(ridge, frame, "y ~ .", 3, over="l2")
    assert_close(found.model.l2, selection.tune(ridge, frame, "y", 3, over="l2").model.l2, 1e-2)


def test_the_threshold_is_the_order_statistic(rng, dtype):
    X, y = rng.normal(size=(60, 1)), rng.normal(size=(60, 2))
    result = sl.fit(OLS, X[:21], y[:21])
    residuals = np.sort(np.abs(y[21:] - np.asarray(sl.predict(result, X[21:]))), axis=0)
    for level, rank in [(0.9, 36), (0.8, 32), (0.81, 33)]:
        assert_close(
            selection.conformal(result, X[21:], y[21:], level=level).threshold, residuals[rank - 1]
        )
    sure = selection.conformal(result, X[21:], y[21:], level=0.99)
    assert np.isinf(sure.predict(X).upper).all()
    assert len(sure.to_frame()) == 2
    with pytest.raises(ValueError, match="rows that were fitted"):
        selection.conformal(result, X[:21], y[:21])


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [OLS, sl.SoftmaxRegression(), sl.Linear(sl.losses.MulticlassHinge(), l2=0.1)]
)
def test_conformal_sets_cover_under_a_wrong_model(model, rng):
    """With 19 rows to calibrate on, the rate is exactly 0.9. Its error here is 0.0016."""
    X = rng.normal(size=(2001, 119, 1)).astype(np.float32)
    y = np.float32(X[..., 0] ** 2 + X[..., 0] * rng.standard_t(2, X.shape[:2]))
    y = y if model is OLS else np.digitize(y, [0.1, 1]).astype(np.int32)
    result = sl.fit(model, X[0], y[0])

    def rate(X, y):
        found = selection.conformal(result, X[:19], y[:19]).predict(X[19:])
        if model is OLS:
            return ((found.lower <= y[19:]) & (y[19:] <= found.upper)).mean()
        return found.contains[np.arange(100), y[19:]].mean()

    assert abs(jax.jit(jax.vmap(rate))(X[1:], y[1:]).mean() - 0.9) < 0.006


@pytest.mark.slow
def test_adult_as_shipped(tmp_path):
    train, test = (read_csv(f"adult/{part}.csv") for part in ("train", "test"))
    model = sl.Pipeline(
        [sl.features.Impute(), sl.features.Standardize()], sl.LogisticRegression(l2=1e-4)
    )
    folds = selection.cross_validate(model, train, "income", 5, metric=sl.metrics.roc_auc)
    sl.save(tmp_path / "adult.npz", sl.fit(model, train, "income ~ ."))
    result = sl.load(tmp_path / "adult.npz")
    sets = selection.conformal(result, test[:8000]).predict(test[8000:])
    truth = np.searchsorted(sets.classes, test["income"][8000:])
    X = train.drop(columns="income")
    text = X.select_dtypes(exclude="number").columns
    coding = make_pipeline(
        SimpleImputer(strategy="most_frequent"),
        OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    peer = make_pipeline(
        make_column_transformer((coding, text), remainder="passthrough"),
        StandardScaler(),
        clone(PEER).set_params(C=1 / (1e-4 * 0.8 * len(X))),
    )
    assert_close(
        folds.scores, model_selection.cross_val_score(peer, X, train["income"], scoring="roc_auc")
    )
    assert abs(sets.contains[np.arange(len(truth)), truth].mean() - 0.9) < 0.015
    assert "{<=50K, >50K}" in sets.to_frame()["set"].tolist()
