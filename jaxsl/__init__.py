"""Classical supervised learning as pure, compiled, differentiable JAX functions."""

from jaxsl import distances, features, inference, losses, metrics, scale, selection, solvers
from jaxsl.api.fitting import fit, minimize
from jaxsl.api.functional import apply, init_params, objective
from jaxsl.api.generative import class_log_density, sample
from jaxsl.api.neighbours import neighbors
from jaxsl.api.outcome import check
from jaxsl.api.prediction import decision_function, predict, predict_index, predict_proba
from jaxsl.api.transforming import transform
from jaxsl.core.fit import Fit
from jaxsl.core.status import ConvergenceWarning, FitError, Info, SeparationWarning, Status
from jaxsl.models.differentiable import Differentiable
from jaxsl.models.firth import FirthRegression
from jaxsl.models.lda import LDA
from jaxsl.models.linear import (
    Linear,
    LinearParams,
    LinearRegression,
    LogisticRegression,
    ProbitRegression,
    SoftmaxRegression,
)
from jaxsl.models.local import LocalRegression
from jaxsl.models.neighbours import KNNClassifier, KNNRegressor
from jaxsl.models.one_vs_one import OneVsOne
from jaxsl.models.one_vs_rest import OneVsRest
from jaxsl.models.output_code import OutputCode
from jaxsl.models.perceptron import Perceptron
from jaxsl.models.pipeline import Pipeline
from jaxsl.models.polynomial import PolynomialRegression
from jaxsl.models.qda import QDA

__all__ = [
    "LDA",
    "QDA",
    "ConvergenceWarning",
    "Differentiable",
    "FirthRegression",
    "Fit",
    "FitError",
    "Info",
    "KNNClassifier",
    "KNNRegressor",
    "Linear",
    "LinearParams",
    "LinearRegression",
    "LocalRegression",
    "LogisticRegression",
    "OneVsOne",
    "OneVsRest",
    "OutputCode",
    "Perceptron",
    "Pipeline",
    "PolynomialRegression",
    "ProbitRegression",
    "SeparationWarning",
    "SoftmaxRegression",
    "Status",
    "apply",
    "check",
    "class_log_density",
    "decision_function",
    "distances",
    "features",
    "fit",
    "inference",
    "init_params",
    "losses",
    "metrics",
    "minimize",
    "neighbors",
    "objective",
    "predict",
    "predict_index",
    "predict_proba",
    "sample",
    "scale",
    "selection",
    "solvers",
    "transform",
]
