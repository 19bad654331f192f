"""The only types and functions that a file can name.

The names on the left are in users' files for good. Classes may move or be renamed freely.
"""

import sys
from typing import Any

from jaxsl import distances, features, losses, penalties, solvers
from jaxsl.core.dataset import Columns
from jaxsl.core.fit import Fit
from jaxsl.core.labels import Labels
from jaxsl.core.modules import Fixed
from jaxsl.core.schema import Roles, Source
from jaxsl.core.status import History, Info
from jaxsl.distances.base import FunctionDistance
from jaxsl.distances.vector import _Whitened
from jaxsl.features.impute import Fill
from jaxsl.features.kernels import NystroemBasis, Waves
from jaxsl.features.landmarks import Landmarks
from jaxsl.features.orthogonal import Recurrence
from jaxsl.features.smooth import SmoothBasis
from jaxsl.features.spline import Knots
from jaxsl.features.standardize import Moments
from jaxsl.linalg.doubled import Doubled
from jaxsl.linalg.newton_form import NewtonBasis
from jaxsl.linalg.whitening import Whitener
from jaxsl.losses.base import FunctionLoss
from jaxsl.losses.families import CompoundPoisson
from jaxsl.models import gaussian, linear
from jaxsl.models.balanced import Balanced
from jaxsl.models.differentiable import Differentiable
from jaxsl.models.firth import FirthRegression
from jaxsl.models.kernel_machine import KernelMachine, KernelParams, Remainder
from jaxsl.models.lda import LDA, LDAParams
from jaxsl.models.local import LocalParams, LocalRegression
from jaxsl.models.memory import Memory
from jaxsl.models.neighbours import KNNClassifier, KNNParams, KNNRegressor
from jaxsl.models.one_vs_one import OneVsOne
from jaxsl.models.one_vs_rest import OneVsRest
from jaxsl.models.ordinal import OrdinalParams, OrdinalRegression, OrdinalState
from jaxsl.models.output_code import OutputCode
from jaxsl.models.perceptron import Perceptron
from jaxsl.models.pipeline import Pipeline, PipelineParams
from jaxsl.models.polynomial import NewtonForm, PolynomialRegression
from jaxsl.models.qda import QDA, QDAParams
from jaxsl.models.reduction import ReductionParams
from jaxsl.models.variances import RandomEffects, Variances
from jaxsl.penalties.base import FunctionPenalty

TYPES: dict[str, type] = {
    "Fit": Fit,
    "Info": Info,
    "History": History,
    "Labels": Labels,
    "Source": Source,
    "Roles": Roles,
    "Balanced": Balanced,
    "Differentiable": Differentiable,
    "FirthRegression": FirthRegression,
    "KNNClassifier": KNNClassifier,
    "KNNRegressor": KNNRegressor,
    "KernelMachine": KernelMachine,
    "LDA": LDA,
    "Linear": linear.Linear,
    "LinearRegression": linear.LinearRegression,
    "LocalRegression": LocalRegression,
    "LogisticRegression": linear.LogisticRegression,
    "OneVsOne": OneVsOne,
    "OneVsRest": OneVsRest,
    "OrdinalRegression": OrdinalRegression,
    "OutputCode": OutputCode,
    "Perceptron": Perceptron,
    "Pipeline": Pipeline,
    "PolynomialRegression": PolynomialRegression,
    "ProbitRegression": linear.ProbitRegression,
    "QDA": QDA,
    "SoftmaxRegression": linear.SoftmaxRegression,
    "losses.Absolute": losses.Absolute,
    "losses.Binomial": losses.Binomial,
    "losses.CompoundPoisson": CompoundPoisson,
    "losses.Function": FunctionLoss,
    "losses.Gamma": losses.Gamma,
    "losses.Hinge": losses.Hinge,
    "losses.Huber": losses.Huber,
    "losses.Logistic": losses.Logistic,
    "losses.MulticlassHinge": losses.MulticlassHinge,
    "losses.NegativeBinomial": losses.NegativeBinomial,
    "losses.Poisson": losses.Poisson,
    "losses.Probit": losses.Probit,
    "losses.Quantile": losses.Quantile,
    "losses.Softmax": losses.Softmax,
    "losses.Squared": losses.Squared,
    "losses.SquaredHinge": losses.SquaredHinge,
    "losses.Tweedie": losses.Tweedie,
    "losses.ZeroInflated": losses.ZeroInflated,
    "solvers.Auto": solvers.Auto,
    "solvers.Backtracking": solvers.Backtracking,
    "solvers.Exact": solvers.Exact,
    "solvers.GradientDescent": solvers.GradientDescent,
    "solvers.InteriorPoint": solvers.InteriorPoint,
    "solvers.LBFGS": solvers.LBFGS,
    "solvers.LeastSquares": solvers.LeastSquares,
    "solvers.Newton": solvers.Newton,
    "solvers.Optax": solvers.Optax,
    "solvers.Wolfe": solvers.Wolfe,
    "penalties.Bounds": penalties.Bounds,
    "penalties.Evidence": penalties.Evidence,
    "penalties.Function": FunctionPenalty,
    "penalties.GroupL1": penalties.GroupL1,
    "penalties.Quadratic": penalties.Quadratic,
    "features.Formula": features.Formula,
    "features.Function": features.Function,
    "features.Impute": features.Impute,
    "features.Spline": features.Spline,
    "features.Nystroem": features.Nystroem,
    "features.Polynomial": features.Polynomial,
    "features.PolynomialKernel": features.PolynomialKernel,
    "features.RBF": features.RBF,
    "features.RandomFourier": features.RandomFourier,
    "features.Standardize": features.Standardize,
    "distances.Cosine": distances.Cosine,
    "distances.Euclidean": distances.Euclidean,
    "distances.Function": FunctionDistance,
    "distances.Mahalanobis": distances.Mahalanobis,
    "distances.Minkowski": distances.Minkowski,
    "distances.ShapeContext": distances.ShapeContext,
    "distances.Whitened": _Whitened,
    "params.Joint": linear.JointParams,
    "params.KNN": KNNParams,
    "params.Kernel": KernelParams,
    "params.LDA": LDAParams,
    "params.Linear": linear.LinearParams,
    "params.Local": LocalParams,
    "params.Ordinal": OrdinalParams,
    "params.Pipeline": PipelineParams,
    "params.QDA": QDAParams,
    "params.RandomEffects": RandomEffects,
    "params.Reduction": ReductionParams,
    "state.Anchor": linear.Anchor,
    "state.Columns": Columns,
    "state.Doubled": Doubled,
    "state.Faults": gaussian.Faults,
    "state.Fill": Fill,
    "state.Fixed": Fixed,
    "state.Gaussian": gaussian.GaussianState,
    "state.Gaussians": gaussian.Gaussians,
    "state.Knots": Knots,
    "state.Recurrence": Recurrence,
    "state.Landmarks": Landmarks,
    "state.Memory": Memory,
    "state.Moments": Moments,
    "state.NewtonBasis": NewtonBasis,
    "state.NewtonForm": NewtonForm,
    "state.NystroemBasis": NystroemBasis,
    "state.Ordinal": OrdinalState,
    "state.Remainder": Remainder,
    "state.SmoothBasis": SmoothBasis,
    "state.Variances": Variances,
    "state.Waves": Waves,
    "state.Whitener": Whitener,
}
NAMES = {kind: name for name, kind in TYPES.items()}

OPTIMISERS = (
    *("adabelief", "adadelta", "adafactor", "adagrad", "adam", "adamax", "adamaxw", "adamw"),
    *("adan", "amsgrad", "fromage", "lamb", "lars", "lbfgs", "lion", "nadam", "nadamw"),
    *("noisy_sgd", "novograd"),
    *("optimistic_adam", "optimistic_adam_v2", "optimistic_gradient_descent", "polyak_sgd"),
    *("radam", "rmsprop", "rprop", "sgd", "sign_sgd", "signum", "sm3", "yogi"),
)


def optimiser_name(function: Any) -> str | None:
    # Whoever holds one of optax's functions has imported it.
    known = vars(sys.modules["optax"]) if "optax" in sys.modules else {}
    return next((name for name in OPTIMISERS if known.get(name) is function), None)


def optimiser(name: str) -> Any:
    """None if the name is not listed, or the installed optax lacks it."""
    import optax  # Slow to import, and few files need it.

    return getattr(optax, name, None) if name in OPTIMISERS else None
