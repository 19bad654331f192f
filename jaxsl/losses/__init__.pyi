from .base import Binary, Loss, Multiclass
from .classification import Logistic, Probit, Softmax
from .families import Binomial, Gamma, NegativeBinomial, Poisson, Tweedie
from .hinge import Hinge, MulticlassHinge, SquaredHinge
from .inflated import ZeroInflated
from .piecewise import Absolute, Quantile
from .regression import Huber, Squared
from .unknowns import estimated

__all__ = [
    "Absolute",
    "Binary",
    "Binomial",
    "Gamma",
    "Hinge",
    "Huber",
    "Logistic",
    "Loss",
    "Multiclass",
    "MulticlassHinge",
    "NegativeBinomial",
    "Poisson",
    "Probit",
    "Quantile",
    "Softmax",
    "Squared",
    "SquaredHinge",
    "Tweedie",
    "ZeroInflated",
    "estimated",
]
