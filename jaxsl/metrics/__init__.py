"""Weighted, traceable measures of predictions: `f(y, prediction, *, sample_weight=None)`."""

from jaxsl.metrics.base import Metric, metric
from jaxsl.metrics.labels import (
    accuracy,
    balanced_accuracy,
    confusion_matrix,
    error_rate,
    f1,
    precision,
    recall,
)
from jaxsl.metrics.probabilities import average_precision, brier_score, log_loss, roc_auc
from jaxsl.metrics.regression import deviance, mean_absolute_error, mean_squared_error, r_squared

__all__ = [
    "Metric",
    "accuracy",
    "average_precision",
    "balanced_accuracy",
    "brier_score",
    "confusion_matrix",
    "deviance",
    "error_rate",
    "f1",
    "log_loss",
    "mean_absolute_error",
    "mean_squared_error",
    "metric",
    "precision",
    "r_squared",
    "recall",
    "roc_auc",
]
