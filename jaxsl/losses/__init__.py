"""Losses: each is a function of one row, `loss(score, y)`."""

from jaxsl.losses.base import Binary, Loss, Multiclass
from jaxsl.losses.classification import Logistic, Probit, Softmax
from jaxsl.losses.families import Binomial, Gamma, NegativeBinomial, Poisson, Tweedie
from jaxsl.losses.regression import Huber, Squared

__all__ = [
    "Binary",
    "Binomial",
    "Gamma",
    "Huber",
    "Logistic",
    "Loss",
    "Multiclass",
    "NegativeBinomial",
    "Poisson",
    "Probit",
    "Softmax",
    "Squared",
    "Tweedie",
]
