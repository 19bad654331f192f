"""Classical supervised learning as pure, compiled, differentiable JAX functions."""

import importlib as _importlib
import typing as _typing

from jaxsl.runtime import contexts as _contexts  # noqa: F401  # Before anything is traced.

if _typing.TYPE_CHECKING:
    from jaxsl import distances, features, inference, losses, metrics, scale, selection, solvers
    from jaxsl.api.fitting import fit, minimize
    from jaxsl.api.functional import apply, init_params, objective
    from jaxsl.api.generative import class_log_density, sample
    from jaxsl.api.given import from_params
    from jaxsl.api.neighbours import neighbors
    from jaxsl.api.outcome import check
    from jaxsl.api.prediction import (
        decision_function,
        predict,
        predict_index,
        predict_log_proba,
        predict_proba,
    )
    from jaxsl.api.transforming import transform
    from jaxsl.api.units import unstandardize
    from jaxsl.core.fit import Fit
    from jaxsl.core.status import ConvergenceWarning, FitError, Info, SeparationWarning, Status
    from jaxsl.models.differentiable import Differentiable
    from jaxsl.models.firth import FirthRegression
    from jaxsl.models.kernel_machine import KernelMachine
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
    from jaxsl.models.ordinal import OrdinalRegression
    from jaxsl.models.output_code import OutputCode
    from jaxsl.models.own import Model
    from jaxsl.models.perceptron import Perceptron
    from jaxsl.models.pipeline import Pipeline
    from jaxsl.models.polynomial import PolynomialRegression
    from jaxsl.models.qda import QDA
    from jaxsl.runtime.cache import enable_cache
    from jaxsl.storage.files import load, save

__version__ = "0.2.0"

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
    "KernelMachine",
    "Linear",
    "LinearParams",
    "LinearRegression",
    "LocalRegression",
    "LogisticRegression",
    "Model",
    "OneVsOne",
    "OneVsRest",
    "OrdinalRegression",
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
    "enable_cache",
    "features",
    "fit",
    "from_params",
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
    "predict_log_proba",
    "predict_proba",
    "sample",
    "save",
    "scale",
    "selection",
    "solvers",
    "transform",
    "unstandardize",
]

# Each name is imported when it is first used, so that a job waits only for what it needs.
_HOMES = {
    "api.fitting": ("fit", "minimize"),
    "api.given": ("from_params",),
    "api.functional": ("apply", "init_params", "objective"),
    "api.generative": ("class_log_density", "sample"),
    "api.neighbours": ("neighbors",),
    "api.outcome": ("check",),
    "api.prediction": (
        "decision_function",
        "predict",
        "predict_index",
        "predict_log_proba",
        "predict_proba",
    ),
    "api.transforming": ("transform",),
    "api.units": ("unstandardize",),
    "core.fit": ("Fit",),
    "core.status": ("ConvergenceWarning", "FitError", "Info", "SeparationWarning", "Status"),
    "models.differentiable": ("Differentiable",),
    "models.firth": ("FirthRegression",),
    "models.kernel_machine": ("KernelMachine",),
    "models.lda": ("LDA",),
    "models.linear": (
        "Linear",
        "LinearParams",
        "LinearRegression",
        "LogisticRegression",
        "ProbitRegression",
        "SoftmaxRegression",
    ),
    "models.local": ("LocalRegression",),
    "models.neighbours": ("KNNClassifier", "KNNRegressor"),
    "models.one_vs_one": ("OneVsOne",),
    "models.one_vs_rest": ("OneVsRest",),
    "models.ordinal": ("OrdinalRegression",),
    "models.output_code": ("OutputCode",),
    "models.own": ("Model",),
    "models.perceptron": ("Perceptron",),
    "models.pipeline": ("Pipeline",),
    "models.polynomial": ("PolynomialRegression",),
    "models.qda": ("QDA",),
    "storage.files": ("load", "save"),
    "runtime.cache": ("enable_cache",),
}


def __getattr__(name: str) -> _typing.Any:
    if name not in __all__:
        raise AttributeError(f"module 'jaxsl' has no attribute {name!r}")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(_importlib.import_module(f"jaxsl.{home}"), name)
            return globals()[name]
    return _importlib.import_module(f"jaxsl.{name}")


def __dir__() -> list[str]:
    return __all__
