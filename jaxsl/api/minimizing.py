"""Minimising a function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxsl.api.causes import has_fixed_steps
from jaxsl.api.outcome import (
    mark_invalid,
    warn_of_divergence,
    warn_unless_converged,
)
from jaxsl.core.status import Info, Status
from jaxsl.inputs.arrays import as_numbers, working_dtype
from jaxsl.inputs.hyperparameters import checked, in_domain
from jaxsl.inputs.parameters import read_params
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.tracing import is_traced
from jaxsl.solvers.base import Solver, require_solver
from jaxsl.solvers.dispatch import minimize_tree


def minimize(
    fun: Callable[..., Any], init: Any, *, args: tuple[Any, ...] = (), solver: Solver | None = None
) -> tuple[Any, Info]:
    """Find a local minimum of `fun(params, *args)` over a pytree like `init`.

    `fun` is compiled once for each shape of `init` and `args`, which are traced. Derivatives pass
    through the answer by the implicit rule, not through the solver's steps, and are NaN unless it
    converged.

    Args:
        fun: a smooth, traceable function that returns one number. JAX supplies its derivatives.
        init: where to start: any pytree of numbers.
        args: a tuple of further arguments to `fun`, such as the data.
        solver: one of `jaxsl.solvers`; None is `Auto()`.

    Returns:
        The pair `(params, info)`, of the minimiser, shaped like `init`, and the solver's `Info`.

    Examples:
        >>> import jaxsl as sl
        >>> def miss(params, goal):
        ...     return (params["x"] - goal) ** 2
        >>> best, info = sl.minimize(miss, {"x": 0.0}, args=(3.0,))
        >>> print(f"{best['x']:.3f}", info.converged)
        3.000 True
    """
    require_solver(solver)
    if not callable(fun):
        raise TypeError(f"fun must be a function fun(params, *args), not {fun!r}.")
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple, such as (X, y), not {type(args).__name__}.")
    dtypes = [working_dtype(as_numbers("init", leaf)) for leaf in jax.tree.leaves(init)]
    dtype = np.result_type(np.float32, *dtypes)
    init = read_params("init", init, dtype)
    params, info = _minimize(Partial(fun), init, args, checked(solver, dtype))
    ran_out = not is_traced(info) and int(info.status) == Status.MAX_ITER
    if ran_out and has_fixed_steps(solver) and info.objective > fun(init, *args):
        warn_of_divergence()
    else:
        warn_unless_converged(info)
    return params, info


@compiled
def _minimize(fun: Partial, init: Any, args: Any, solver: Solver | None) -> tuple[Any, Info]:
    finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(init)]
    valid = jnp.stack([in_domain(solver), *finite]).all()
    return mark_invalid(valid, *minimize_tree(lambda p: fun(p, *args), init, solver, valid))
