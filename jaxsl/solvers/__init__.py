"""Solvers and their line searches."""

from jaxsl.solvers.auto import Auto
from jaxsl.solvers.backtracking import Backtracking
from jaxsl.solvers.exact_line_search import Exact, Wolfe
from jaxsl.solvers.gradient_descent import GradientDescent
from jaxsl.solvers.lbfgs import LBFGS
from jaxsl.solvers.linear.least_squares import LeastSquares
from jaxsl.solvers.newton.solver import Newton
from jaxsl.solvers.optax import Optax
from jaxsl.solvers.piecewise.interior_point import InteriorPoint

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
