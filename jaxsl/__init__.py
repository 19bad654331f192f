"""Classical supervised learning as pure, compiled, differentiable JAX functions."""

from jaxsl import losses, solvers
from jaxsl.api.fitting import fit, minimize
from jaxsl.api.functional import apply, init_params, objective
from jaxsl.api.outcome import check
from jaxsl.api.prediction import decision_function, predict, predict_index, predict_proba
from jaxsl.core.fit import Fit
from jaxsl.core.status import ConvergenceWarning, FitError, Info, SeparationWarning, Status
from jaxsl.models.differentiable import Differentiable
from jaxsl.models.linear import (
    Linear,
    LinearParams,
    LinearRegression,
    LogisticRegression,
    ProbitRegression,
    SoftmaxRegression,
)

__all__ = [
    "ConvergenceWarning",
    "Differentiable",
    "Fit",
    "FitError",
    "Info",
    "Linear",
    "LinearParams",
    "LinearRegression",
    "LogisticRegression",
    "ProbitRegression",
    "SeparationWarning",
    "SoftmaxRegression",
    "Status",
    "apply",
    "check",
    "decision_function",
    "fit",
    "init_params",
    "losses",
    "minimize",
    "objective",
    "predict",
    "predict_index",
    "predict_proba",
    "solvers",
]
