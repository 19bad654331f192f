"""Which solvers, and which derivatives, a kink in the objective rules out."""

from typing import TypeVar

from jaxsl.losses.base import Loss
from jaxsl.losses.piecewise import PiecewiseLinear
from jaxsl.solvers.auto import Auto
from jaxsl.solvers.base import Solver
from jaxsl.solvers.gradient import LBFGS
from jaxsl.solvers.implicit import without_derivatives
from jaxsl.solvers.newton import Newton

T = TypeVar("T")


def require_served(
    loss: Loss, solver: Solver, *, has_l1: bool = False, is_linear: bool = True
) -> None:
    """Refuse a solver that relies on curvature where the objective has kinks."""
    loss_name, solver_name = type(loss).__name__, type(solver).__name__
    if has_l1 and not loss.smooth:
        raise TypeError(
            f"l1 needs a smooth loss, and {loss_name} has kinks; use l2, or a loss such as Huber "
            "or SquaredHinge."
        )
    if has_l1 and not isinstance(solver, Auto):
        raise TypeError(f"{solver_name} cannot serve an l1 penalty; use Auto, the default.")
    is_exact = is_linear and isinstance(loss, PiecewiseLinear)
    needs_curvature = Newton | LBFGS if is_exact else Newton | LBFGS | Auto
    if not loss.smooth and isinstance(solver, needs_curvature):
        remedy = "InteriorPoint, the default," if is_exact else "solver=Optax(...)"
        raise TypeError(
            f"{solver_name} needs a smooth loss, and {loss_name} has kinks; use {remedy} or "
            "GradientDescent."
        )


def guard_kinks(loss: Loss, inputs: T) -> T:
    """`inputs` to a fit, which refuse differentiation if the implicit rule would be wrong."""
    if loss.smooth:
        return inputs
    return without_derivatives(inputs, f"its minimum lies on the kinks of {type(loss).__name__}")
