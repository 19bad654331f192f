from .coefficients import covariance, summary
from .delta_method import delta
from .hypotheses import anova, test
from .influence import diagnostics
from .intervals import Interval, confidence_interval, prediction_interval
from .marginal_effects import effects
from .nested import compare
from .posterior import Posterior, laplace
from .table import Summary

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
