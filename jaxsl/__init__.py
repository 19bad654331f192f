"""Classical supervised learning as pure, compiled, differentiable JAX functions."""

import importlib as _importlib
import typing as _typing

from jaxsl import distances, features, losses, solvers
from jaxsl.api.fitting import fit, minimize
from jaxsl.api.functional import apply, init_params, objective
from jaxsl.api.generative import class_log_density, sample
from jaxsl.api.neighbours import neighbors
from jaxsl.api.outcome import check
from jaxsl.api.prediction import decision_function, predict, predict_index, predict_proba
from jaxsl.api.transforming import transform
from jaxsl.core.fit import Fit
from jaxsl.core.status import ConvergenceWarning, FitError, Info, SeparationWarning, Status
from jaxsl.models import terms as _terms  # noqa: F401  # It registers the names that fits print.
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
from jaxsl.storage.files import load, save

if _typing.TYPE_CHECKING:
    from jaxsl import inference, metrics, scale, selection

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
    "load",
    "losses",
    "metrics",
    "minimize",
    "neighbors",
    "objective",
    "predict",
    "predict_index",
    "predict_proba",
    "sample",
    "save",
    "scale",
    "selection",
    "solvers",
    "transform",
]


def __getattr__(name: str) -> _typing.Any:
    """The namespaces that a first fit does not need are imported when they are first used."""
    if name not in __all__:
        raise AttributeError(f"module 'jaxsl' has no attribute {name!r}")
    return _importlib.import_module(f"jaxsl.{name}")


def __dir__() -> list[str]:
    return __all__
