"""Classical supervised learning as pure, compiled, differentiable JAX functions."""

from jaxsl import features, inference, losses, metrics, selection, solvers
from jaxsl.api.fitting import fit, minimize
from jaxsl.api.functional import apply, init_params, objective
from jaxsl.api.outcome import check
from jaxsl.api.prediction import decision_function, predict, predict_index, predict_proba
from jaxsl.api.transforming import transform
from jaxsl.core.fit import Fit
from jaxsl.core.status import ConvergenceWarning, FitError, Info, SeparationWarning, Status
from jaxsl.models.differentiable import Differentiable
from jaxsl.models.firth import FirthRegression
from jaxsl.models.linear import (
    Linear,
    LinearParams,
    LinearRegression,
    LogisticRegression,
    ProbitRegression,
    SoftmaxRegression,
)
from jaxsl.models.pipeline import Pipeline
from jaxsl.models.polynomial import PolynomialRegression

__all__ = [
    "ConvergenceWarning",
    "Differentiable",
    "FirthRegression",
    "Fit",
    "FitError",
    "Info",
    "Linear",
    "LinearParams",
    "LinearRegression",
    "LogisticRegression",
    "Pipeline",
    "PolynomialRegression",
    "ProbitRegression",
    "SeparationWarning",
    "SoftmaxRegression",
    "Status",
    "apply",
    "check",
    "decision_function",
    "features",
    "fit",
    "inference",
    "init_params",
    "losses",
    "metrics",
    "minimize",
    "objective",
    "predict",
    "predict_index",
    "predict_proba",
    "selection",
    "solvers",
    "transform",
]
