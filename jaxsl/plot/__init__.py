"""Pictures of results. Each draws on `ax=`, or on a new figure, and returns the axes."""

from jaxsl.core.extras import needing

with needing("jaxsl.plot", "matplotlib", '"jaxsl[plot]"'):
    import matplotlib as _  # noqa: F401

from jaxsl.plot.checks import calibration, diagnostics
from jaxsl.plot.classifiers import confusion_matrix, roc
from jaxsl.plot.curves import fitted_curve, residuals
from jaxsl.plot.descent import convergence, solver_steps
from jaxsl.plot.effects import terms
from jaxsl.plot.estimates import coefficients, penalty_path
from jaxsl.plot.regions import decision_regions
from jaxsl.plot.searches import cv_curve

__all__ = [
    "calibration",
    "coefficients",
    "confusion_matrix",
    "convergence",
    "cv_curve",
    "decision_regions",
    "diagnostics",
    "fitted_curve",
    "penalty_path",
    "residuals",
    "roc",
    "solver_steps",
    "terms",
]
