from .auto import Auto
from .backtracking import Backtracking
from .exact_line_search import Exact, Wolfe
from .gradient_descent import GradientDescent
from .lbfgs import LBFGS
from .linear.least_squares import LeastSquares
from .newton.solver import Newton
from .optax import Optax
from .piecewise.interior_point import InteriorPoint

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
