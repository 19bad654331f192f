from .coefficients import covariance, summary
from .contrasts import contrast
from .delta_method import delta
from .group_effects import random_effects
from .hypotheses import anova, test
from .influence import diagnostics
from .intervals import Interval, confidence_interval, prediction_interval
from .marginal_effects import effects, means
from .nested import compare
from .posterior import Posterior, laplace
from .side_by_side import SideBySide, table
from .summary_table import Summary

__all__ = [
    "Interval",
    "Posterior",
    "SideBySide",
    "Summary",
    "anova",
    "compare",
    "confidence_interval",
    "contrast",
    "covariance",
    "delta",
    "diagnostics",
    "effects",
    "laplace",
    "means",
    "prediction_interval",
    "random_effects",
    "summary",
    "table",
    "test",
]
