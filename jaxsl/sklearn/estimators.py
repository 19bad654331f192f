"""The two estimators."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from jaxsl.api.prediction import decision_function, predict, predict_proba
from jaxsl.core.model import Task
from jaxsl.sklearn import abilities
from jaxsl.sklearn.base import Estimator


class Classifier(ClassifierMixin, Estimator):
    """A jaxsl classifier as a scikit-learn estimator, for pipelines, searches and scores.

    It fits in float64, unless X is a float32 array, and its answers are NumPy arrays. It has
    `predict_proba` only where the model has probabilities.

    Args:
        model: any jaxsl classifier. Its hyperparameters are nested parameters, such as `model__l2`.
        random_state: the seed of the `key` that a random model is fitted with: an int, or a NumPy
            `RandomState` or None to draw one.

    Attributes:
        result_: the `Fit`, with NumPy arrays as its leaves.
        classes_: every label in y, sorted. One that had no weight has a probability of zero.

    Examples:
        >>> import jaxsl as sl
        >>> from jaxsl.sklearn import Classifier
        >>> X, y = [[0], [1], [2], [4], [6], [8]], ["a", "a", "a", "b", "b", "b"]
        >>> classifier = Classifier(sl.LDA()).fit(X, y)
        >>> classifier.predict([[3], [4]]).tolist(), classifier.score(X, y)
        (['a', 'b'], 1.0)
        >>> classifier.set_params(model__shrinkage=0.1).model.shrinkage
        0.1
    """

    def predict(self, X: Any) -> np.ndarray:
        """Predict the likeliest of `classes_` for each row of X: (n,)."""
        return self._read(predict, X).astype(self._y_dtype)

    @available_if(lambda self: abilities.has_probabilities(self.model))
    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict the probability of each of `classes_` for each row of X: (n, K)."""
        return self._for_every_class(self._read(predict_proba, X), 0)

    def decision_function(self, X: Any) -> np.ndarray:
        """Score the rows of X: (n, K), or for two classes (n,), positive for the later."""
        scores = self._read(_for_each_class, X)
        if len(self.classes_) == 2:
            return scores if scores.ndim == 1 else np.diff(self._for_every_class(scores, 0))[:, 0]
        return self._for_every_class(scores, np.finfo(scores.dtype).min)

    @property
    def coef_(self) -> np.ndarray:
        """The coefficients of a model that is linear in X: (K, d), or (1, d) for two classes."""
        rows = np.atleast_2d(self._linear("coef"))
        if len(self.classes_) == 2:
            return _one_row_for_two_classes(rows)
        return self._for_every_class(rows.T, 0).T

    @property
    def intercept_(self) -> np.ndarray:
        """The intercepts of a model that is linear in X: (K,), or (1,) for two classes."""
        row = np.atleast_1d(self._linear("intercept"))
        if len(self.classes_) == 2:
            return _one_row_for_two_classes(row)
        return self._for_every_class(row[None], np.finfo(row.dtype).min)[0]

    def _note_target(self, y: np.ndarray) -> None:
        self.classes_ = np.unique(y)

    def _for_every_class(self, table: np.ndarray, fill: Any) -> np.ndarray:
        """With a column for any class that had no weight, and so is not in the fit."""
        fitted = np.array(self.result_.classes).astype(self._y_dtype)
        if table.shape[1:] == fitted.shape:
            table = table[:, np.argsort(fitted)]  # An ordinal fit has an order of its own.
        is_fitted = np.isin(self.classes_, fitted)
        if is_fitted.all():
            return table
        table = table.reshape(len(table), -1)
        whole = np.full((len(table), len(is_fitted)), fill, table.dtype)
        # One score stands for the second of two classes against the first.
        whole[:, is_fitted] = table if table.shape[1] > 1 else np.hstack([0 * table, table])
        return whole

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = not abilities.is_binary(self.model)
        return tags

    def _read_y(self, y: Any) -> np.ndarray:
        name = type(self.model).__name__
        if self.model.task is Task.REGRESSION:
            raise TypeError(f"This {name} is a regression; wrap it in Regressor.")
        y = validate_data(self, y=y)
        check_classification_targets(y)
        if abilities.is_binary(self.model) and (count := len(np.unique(y))) > 2:
            raise ValueError(
                f"Only binary classification is supported. This {name} separates two classes, and "
                f"y has {count}: use SoftmaxRegression, or OneVsRest(model)."
            )
        return y


class Regressor(RegressorMixin, Estimator):
    """A jaxsl regression as a scikit-learn estimator, for pipelines, searches and scores.

    It fits in float64, unless X is a float32 array, and its answers are NumPy arrays.

    Args:
        model: any jaxsl regression. Its hyperparameters are nested parameters, such as `model__l2`.
        random_state: the seed of the `key` that a random model is fitted with: an int, or a NumPy
            `RandomState` or None to draw one.

    Attributes:
        result_: the `Fit`, with NumPy arrays as its leaves.

    Examples:
        >>> import jaxsl as sl
        >>> from jaxsl.sklearn import Regressor
        >>> X, y = [[0], [1], [2]], [1, 3, 5]
        >>> regressor = Regressor(sl.LinearRegression())
        >>> regressor.fit(X, y).coef_.round(2).tolist()
        [2.0]
        >>> regressor.set_params(model__l2=2.0).fit(X, y).coef_.round(2).tolist()
        [0.5]
    """

    def predict(self, X: Any) -> np.ndarray:
        """Predict the mean response for each row of X: (n,), or (n, K) for K outputs."""
        return self._read(predict, X)

    @property
    def coef_(self) -> np.ndarray:
        """The coefficients of a linear model: (d,), or (K, d) for K outputs."""
        return self._linear("coef")

    @property
    def intercept_(self) -> Any:
        """The intercept of a linear model: a number, or (K,) for K outputs."""
        return self._linear("intercept")[()]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = abilities.takes_many_outputs(self.model)
        tags.target_tags.positive_only = abilities.refuses_negative_y(self.model)
        return tags

    def _read_y(self, y: Any) -> np.ndarray:
        if self.model.task is not Task.REGRESSION:
            name = type(self.model).__name__
            raise TypeError(f"This {name} is a classifier; wrap it in Classifier.")
        many = abilities.takes_many_outputs(self.model)
        return validate_data(self, y=y, multi_output=many, y_numeric=True)


def _for_each_class(result: Any, X: Any) -> Any:
    """An ordinal model's own scores are one for each cutpoint."""
    scores = decision_function(result, X)
    return result.model.log_probabilities(scores) if result.model.orders_classes else scores


def _one_row_for_two_classes(rows: np.ndarray) -> np.ndarray:
    return np.diff(rows, axis=0) if len(rows) == 2 else rows
