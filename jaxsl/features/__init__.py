"""Transforms of X, for `Pipeline`. Each learns from the weighted training rows alone."""

from jaxsl.features.formula import Formula
from jaxsl.features.function import Function
from jaxsl.features.gram import PolynomialKernel
from jaxsl.features.kernels import RBF, Nystroem, RandomFourier
from jaxsl.features.polynomial import Polynomial
from jaxsl.features.spline import Spline
from jaxsl.features.standardize import Standardize

__all__ = [
    "RBF",
    "Formula",
    "Function",
    "Nystroem",
    "Polynomial",
    "PolynomialKernel",
    "RandomFourier",
    "Spline",
    "Standardize",
]
