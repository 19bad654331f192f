"""Standard errors, tests, intervals and posteriors. Each takes a Fit and its training data."""

from jaxsl.inference.intervals import Interval, confidence_interval, prediction_interval
from jaxsl.inference.posterior import Posterior, laplace
from jaxsl.inference.summary import covariance, summary
from jaxsl.inference.table import Summary

__all__ = [
    "Interval",
    "Posterior",
    "Summary",
    "confidence_interval",
    "covariance",
    "laplace",
    "prediction_interval",
    "summary",
]
