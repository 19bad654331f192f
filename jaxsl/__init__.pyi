from . import distances, features, inference, losses, metrics, penalties, scale, selection, solvers
from .api.fitting import fit
from .api.functional import apply, init_params, objective
from .api.generative import class_log_density, sample
from .api.given import from_params
from .api.minimizing import minimize
from .api.neighbours import neighbors
from .api.outcome import check
from .api.prediction import (
    decision_function,
    predict,
    predict_index,
    predict_log_proba,
    predict_proba,
)
from .api.transforming import transform
from .api.units import unstandardize
from .core.fit import Fit
from .core.status import ConvergenceWarning, FitError, Info, SeparationWarning, Status
from .models.balanced import Balanced
from .models.differentiable import Differentiable
from .models.firth import FirthRegression
from .models.kernel_machine import KernelMachine
from .models.lda import LDA
from .models.linear import (
    Linear,
    LinearParams,
    LinearRegression,
    LogisticRegression,
    ProbitRegression,
    SoftmaxRegression,
)
from .models.local import LocalRegression
from .models.neighbours import KNNClassifier, KNNRegressor
from .models.one_vs_one import OneVsOne
from .models.one_vs_rest import OneVsRest
from .models.ordinal import OrdinalRegression
from .models.output_code import OutputCode
from .models.own import Model
from .models.perceptron import Perceptron
from .models.pipeline import Pipeline
from .models.polynomial import PolynomialRegression
from .models.qda import QDA
from .runtime.cache import enable_cache
from .selection.judging import score
from .storage.files import load, save

__version__: str

__all__ = [
    "LDA",
    "QDA",
    "Balanced",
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
    "penalties",
    "predict",
    "predict_index",
    "predict_log_proba",
    "predict_proba",
    "sample",
    "save",
    "scale",
    "score",
    "selection",
    "solvers",
    "transform",
    "unstandardize",
]
