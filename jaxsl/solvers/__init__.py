"""Solvers and their line searches."""

from jaxsl.solvers.auto import Auto
from jaxsl.solvers.backtracking import Backtracking
from jaxsl.solvers.exact_line_search import Exact, Wolfe
from jaxsl.solvers.glm.interior_point import InteriorPoint
from jaxsl.solvers.glm.least_squares import LeastSquares
from jaxsl.solvers.gradient_descent import GradientDescent
from jaxsl.solvers.lbfgs import LBFGS
from jaxsl.solvers.newton import Newton
from jaxsl.solvers.optax import Optax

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
