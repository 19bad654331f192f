from .formula import Formula
from .function import Function
from .gram import PolynomialKernel
from .impute import Impute
from .kernels import RBF, Nystroem, RandomFourier
from .polynomial import Polynomial
from .spline import Spline
from .standardize import Standardize

__all__ = [
    "RBF",
    "Formula",
    "Function",
    "Impute",
    "Nystroem",
    "Polynomial",
    "PolynomialKernel",
    "RandomFourier",
    "Spline",
    "Standardize",
]
