"""What a solver is."""

from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.pytree import NON_NEGATIVE, Pytree, number, require_count, require_instance, static
from jaxsl.core.status import Info
from jaxsl.solvers.function import FunctionProblem
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.loop import Run


class Solver(Pytree):
    """A way to minimise a function of a vector, or a loss on linear scores."""

    def solve(self, problem: FunctionProblem, start: Array) -> tuple[Array, Info]:
        raise TypeError(f"{type(self).__name__} serves linear models alone; use Auto or LBFGS.")

    def solve_linear(self, problem: LinearProblem, start: Array | None) -> tuple[Array, Info]:
        raise NotImplementedError


class Iterative(Solver):
    """A solver that steps until its measure of optimality is at most `tol`.

    A `tol` of None suits the precision of the data.
    """

    _: KW_ONLY
    max_iter: int = static(default=1000)
    tol: ArrayLike | None = number(NON_NEGATIVE, default=None)
    history: bool = static(default=False)

    def __post_init__(self) -> None:
        require_count("max_iter", self.max_iter, least=0)

    def tolerance(self, default: float) -> ArrayLike:
        return default if self.tol is None else self.tol

    def begin(self, x: Array, value: Array) -> Run:
        return Run.start(x, value, self.max_iter, self.history)


def gradient_tolerance(like: Array) -> float:
    return 1e-9 if like.dtype == jnp.float64 else 1e-5


def require_solver(solver: Any) -> None:
    if solver is not None:
        examples = "such as LBFGS() or Optax(optax.adam, learning_rate=0.1)"
        require_instance("solver", solver, Solver, f"None or one of jaxsl.solvers, {examples}")
