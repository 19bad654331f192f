"""Solvers and their line searches."""

from jaxsl.solvers.auto import Auto
from jaxsl.solvers.gradient import LBFGS, GradientDescent, Optax
from jaxsl.solvers.interior_point import InteriorPoint
from jaxsl.solvers.least_squares import LeastSquares
from jaxsl.solvers.line_search import Backtracking, Exact, Wolfe
from jaxsl.solvers.newton import Newton

__all__ = [
    "LBFGS",
    "Auto",
    "Backtracking",
    "Exact",
    "GradientDescent",
    "InteriorPoint",
    "LeastSquares",
    "Newton",
    "Optax",
    "Wolfe",
]
