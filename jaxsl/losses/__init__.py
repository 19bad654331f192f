"""Losses: each is a function of one row, `loss(score, y)`."""

from jaxsl.losses.base import Binary, Loss, Multiclass
from jaxsl.losses.classification import Logistic, Probit, Softmax
from jaxsl.losses.families import Binomial, Gamma, NegativeBinomial, Poisson, Tweedie
from jaxsl.losses.hinge import Hinge, MulticlassHinge, SquaredHinge
from jaxsl.losses.inflated import ZeroInflated
from jaxsl.losses.piecewise import Absolute, Quantile
from jaxsl.losses.regression import Huber, Squared
from jaxsl.losses.unknowns import estimated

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
