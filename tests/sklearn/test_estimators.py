import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn import discriminant_analysis, linear_model
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks, estimator_html_repr, get_tags
from sklearn.utils.validation import has_fit_parameter

import jaxsl as sl
from jaxsl.sklearn import Classifier, Regressor

LOGISTIC, RIDGE = sl.LogisticRegression(l2=0.01), sl.LinearRegression(l2=0.01)

# A shape that scikit-learn's checks compile too.
rng = np.random.default_rng(0)
X = rng.normal(size=(20, 3))
y = X @ [1, -2, 0] + rng.normal(size=20)
labels = np.where(y > 0, "yes", "no").astype(object)


@pytest.mark.parametrize(
    "estimator", [Classifier(LOGISTIC), Classifier(sl.KNNClassifier(3)), Regressor(RIDGE)], ids=str
)
@pytest.mark.slow
def test_every_check_of_scikit_learn_passes(estimator):
    outcomes = estimator_checks.check_estimator(estimator, on_skip=None)
    skipped = {outcome["check_name"] for outcome in outcomes if outcome["status"] != "passed"}
    # scikit-learn itself skips this one, unless SciPy was imported with SCIPY_ARRAY_API=1.
    assert skipped <= {"check_array_api_input"}


def test_float64_is_kept_also_by_pickle_and_no_setting_changes():
    fitted = pickle.loads(pickle.dumps(Regressor(RIDGE).fit(X, y)))
    peer = linear_model.Ridge(alpha=0.01 * len(X)).fit(X, y)
    np.testing.assert_allclose(fitted.predict(X), peer.predict(X), 1e-13)
    np.testing.assert_allclose(fitted.coef_, peer.coef_, 1e-13, strict=True)
    np.testing.assert_allclose(fitted.intercept_, peer.intercept_, 1e-13, strict=True)
    assert not jax.config.jax_enable_x64


def test_float32_stays_float32_and_keeps_wide_labels():
    single, wide = X.astype(np.float32), np.where(y > 0, 3_000_000_001, 7)
    fitted = Classifier(sl.LDA()).fit(single, wide)
    assert fitted.predict_proba(single).dtype == np.float32
    assert set(fitted.predict(single)) == set(fitted.classes_) == {7, 3_000_000_001}


def test_a_search_over_a_pipeline_agrees_with_scikit_learns_own_model():
    X_all, y_all = np.vstack([X, X + 0.5]), np.r_[labels, labels[::-1]]
    penalties, options = np.array([0.01, 0.1, 1]), {"cv": KFold(2), "scoring": "neg_log_loss"}
    pipeline = make_pipeline(StandardScaler(), Classifier(LOGISTIC))
    grid = {"classifier__model__l2": penalties}
    search = GridSearchCV(pipeline, grid, refit=False, **options).fit(X_all, y_all)
    peers = [linear_model.LogisticRegression(C=1 / (20 * l2), tol=1e-12) for l2 in penalties]
    desired = [
        cross_val_score(make_pipeline(StandardScaler(), peer), X_all, y_all, **options).mean()
        for peer in peers
    ]
    np.testing.assert_allclose(search.cv_results_["mean_test_score"], desired, 1e-6)
    assert cross_val_score(pipeline, X_all, y_all, **options).mean() == pytest.approx(desired[0])


@pytest.mark.parametrize("n_classes", [2, 3])
def test_coefficients_have_scikit_learns_layout(n_classes):
    classes = np.arange(20) % n_classes
    fitted = Classifier(sl.LDA(unbiased=False)).fit(X, classes)
    peer = discriminant_analysis.LinearDiscriminantAnalysis(solver="lsqr").fit(X, classes)
    assert (fitted.coef_.shape, fitted.intercept_.shape) == (
        peer.coef_.shape,
        peer.intercept_.shape,
    )
    scores = X @ fitted.coef_.T + fitted.intercept_
    np.testing.assert_allclose(scores.squeeze(), fitted.decision_function(X), atol=1e-12)
    np.testing.assert_allclose(fitted.predict_proba(X), peer.predict_proba(X), atol=1e-12)


def test_two_members_give_one_row_of_coefficients():
    fitted = Classifier(sl.OneVsRest(sl.LDA())).fit(X, labels)
    scores = X @ fitted.coef_.T + fitted.intercept_
    np.testing.assert_allclose(scores, fitted.decision_function(X)[:, None], atol=1e-12)
    assert not hasattr(Classifier(sl.KNNClassifier(3)).fit(X, labels), "coef_")
    with pytest.raises(NotFittedError):
        _ = Classifier(LOGISTIC).coef_


def test_a_frames_names_reach_the_estimator_and_the_fit():
    frame = pd.DataFrame(X, columns=["a", "<b>", "c"])
    fitted = Classifier(LOGISTIC).fit(frame, pd.Series(labels))
    assert tuple(fitted.feature_names_in_) == fitted.result_.feature_names == ("a", "<b>", "c")
    assert fitted.predict(frame).tolist() == Classifier(LOGISTIC).fit(X, labels).predict(X).tolist()
    assert "LogisticRegression" in estimator_html_repr(fitted)
    with pytest.raises(ValueError, match="same order"):
        fitted.predict(frame[["c", "<b>", "a"]])


def test_a_frame_may_hold_text():
    frame = pd.DataFrame(X[:, :2], columns=["a", "b"]).assign(c=np.where(X[:, 2] > 0, "up", "down"))
    fitted, coded = Regressor(RIDGE).fit(frame, y), np.c_[X[:, :2], X[:, 2] <= 0, X[:, 2] > 0]
    peer = linear_model.Ridge(alpha=0.01 * len(X)).fit(coded, y)
    np.testing.assert_allclose(fitted.predict(frame), peer.predict(coded), 1e-12)
    assert fitted.feature_names_in_.tolist() == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("model", "name", "value"),
    [
        (LOGISTIC, "model__l2", 3.0),
        (sl.Linear(sl.losses.Quantile(0.5)), "model__loss__q", 0.9),
        (sl.OneVsRest(LOGISTIC), "model__base__l2", 3.0),
        (sl.OneVsRest([LOGISTIC, sl.LDA()]), "model__base__1__shrinkage", 0.5),
        (sl.Pipeline([sl.features.Polynomial(2)], RIDGE), "model__transforms__0__degree", 3),
        (RIDGE.replace(solver=sl.solvers.LBFGS()), "model__solver__max_iter", 7),
    ],
)
def test_nested_parameters_are_set_on_a_copy(model, name, value):
    estimator = Classifier(model)
    before = estimator.get_params()[name]
    assert clone(estimator.set_params(**{name: value})).get_params()[name] == value != before
    assert Classifier(model).get_params()[name] == before
    assert repr(estimator.set_params(**Classifier(model).get_params()).model) == repr(model)


def test_parameters_that_go_together_are_set_together():
    estimator = Regressor(RIDGE).set_params(
        model__weights="kernel", model__bandwidth=2.0, model=sl.KNNRegressor(3)
    )
    assert (estimator.model.weights, estimator.model.bandwidth) == ("kernel", 2.0)
    with pytest.raises(ValueError, match="no hyperparameter 'alpha'"):
        estimator.set_params(model__alpha=1)


@pytest.mark.parametrize(
    ("model", "has_probabilities", "has_weights", "is_multiclass"),
    [
        (LOGISTIC, True, True, False),
        (sl.Linear(sl.losses.Hinge()), False, True, False),
        (sl.Pipeline([], sl.SoftmaxRegression()), True, True, True),
        (sl.Perceptron(), False, True, True),
        (sl.QDA(), True, True, True),
        (sl.OneVsOne(LOGISTIC), False, True, True),
        (sl.OneVsRest([LOGISTIC, RIDGE]), False, True, True),
        (sl.OneVsRest(sl.Pipeline([], sl.KNNClassifier())), True, False, True),
    ],
)
def test_a_classifier_offers_what_its_model_has(
    model, has_probabilities, has_weights, is_multiclass
):
    estimator = Classifier(model)
    assert hasattr(estimator, "predict_proba") == has_probabilities
    assert has_fit_parameter(estimator, "sample_weight") == has_weights
    assert get_tags(estimator).classifier_tags.multi_class == is_multiclass


def test_a_regressor_says_which_responses_it_takes():
    counts, reals = (
        get_tags(Regressor(m)).target_tags for m in (sl.Linear(sl.losses.Poisson()), RIDGE)
    )
    assert (counts.positive_only, counts.multi_output) == (True, False)
    assert (reals.positive_only, reals.multi_output) == (False, True)


def test_random_state_is_the_seed_of_the_key():
    model = sl.Pipeline([sl.features.RandomFourier(4)], sl.KNNRegressor(2))
    first, second = (Regressor(model, random_state=seed).fit(X, y).result_ for seed in (0, 1))
    with jax.enable_x64(True):
        desired = sl.transform(sl.fit(model, X, y, key=jax.random.key(1)), X)
        np.testing.assert_array_equal(sl.transform(second, X), desired)
        assert not np.allclose(sl.transform(first, X), desired)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (Classifier(RIDGE), "wrap it in Regressor"),
        (Regressor(LOGISTIC), "wrap it in Classifier"),
        (Regressor(sl.LinearRegression), "with brackets"),
        (Regressor(linear_model.Ridge()), "must be a jaxsl model"),
    ],
)
def test_the_wrong_kind_of_model_is_named(estimator, message):
    with pytest.raises(TypeError, match=message):
        estimator.fit(X, y > 0)
