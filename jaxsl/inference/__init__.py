"""Standard errors, tests, effects, diagnostics and posteriors. Each takes a Fit and its rows."""

from jaxsl.inference.delta_method import delta
from jaxsl.inference.hypotheses import anova, test
from jaxsl.inference.influence import diagnostics
from jaxsl.inference.intervals import Interval, confidence_interval, prediction_interval
from jaxsl.inference.marginal_effects import effects
from jaxsl.inference.nested import compare
from jaxsl.inference.posterior import Posterior, laplace
from jaxsl.inference.summary import covariance, summary
from jaxsl.inference.table import Summary

__all__ = [
    "Interval",
    "Posterior",
    "Summary",
    "anova",
    "compare",
    "confidence_interval",
    "covariance",
    "delta",
    "diagnostics",
    "effects",
    "laplace",
    "prediction_interval",
    "summary",
    "test",
]
