"""Minimising a function of any pytree."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxsl.core.status import Info, translated
from jaxsl.runtime.closures import hoisted
from jaxsl.runtime.precision import poison_unless
from jaxsl.solvers.auto import Auto
from jaxsl.solvers.base import Solver
from jaxsl.solvers.function import FunctionProblem
from jaxsl.solvers.implicit import solve_differentiably


def minimize_tree(
    function: Callable[[Any], Array], init: Any, solver: Solver | None, valid: Array
) -> tuple[Any, Info]:
    """Unless `valid`, the start is NaN and the solver stops at once."""
    start, unravel = ravel_pytree(init)
    if not start.size:
        raise ValueError("init holds no numbers, so there is nothing to minimise over.")

    def objective(x: Array) -> Array:
        value = jnp.asarray(function(unravel(x)))
        if value.shape:
            raise ValueError(f"The function must return one number, not shape {value.shape}.")
        return value.astype(x.dtype)

    solver = solver or Auto()
    problem = FunctionProblem(hoisted(objective, start))
    x, info = solve_differentiably(type(solver).solve, solver, problem, poison_unless(valid, start))
    return unravel(x), info.replace(history=translated(info.history, unravel))
