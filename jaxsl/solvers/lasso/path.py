"""Turning a `vmap` over penalties into a path, on which each fit starts from the last."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxsl.core.status import Info
from jaxsl.runtime.precision import full_precision
from jaxsl.solvers.lasso.newton import has_one_hessian
from jaxsl.solvers.lasso.problem import LassoProblem

Solve = Callable[[Any, LassoProblem, Array | None], tuple[Array, Info]]


def along_paths(solve: Solve) -> Solve:
    """`solve`, but a batch of L1 penalties on the same rows goes from the largest to the least.

    Where one Hessian serves every step of every fit, solving them all at once is quicker still.
    """
    batched = custom_vmap(solve)

    @batched.def_vmap
    @full_precision
    def _(size: int, is_mapped: list[Any], solver: Any, problem: LassoProblem, start: Any) -> Any:
        flags, rows = tuple(is_mapped), is_mapped[1].smooth
        same_rows = not any(jax.tree.leaves((rows.design, rows.y, rows.shares)))
        if flags[1].l1 and same_rows and start is None and not has_one_hessian(problem.smooth):
            result = _in_turn(solve, (solver, problem), flags[:2])
        else:
            axes = jax.tree.map(lambda mapped: 0 if mapped else None, flags)
            result = jax.vmap(solve, axes)(solver, problem, start)
        return result, jax.tree.map(lambda _: True, result)

    return batched


def _in_turn(solve: Solve, batch: tuple[Any, LassoProblem], is_mapped: Any) -> tuple[Array, Info]:
    def visit(last: Array, entry: Array) -> tuple[Array, tuple[Array, Info]]:
        solver, problem = jax.tree.map(lambda a, on: a[entry] if on else a, batch, is_mapped)
        x, info = solve(solver, problem, last)
        return jnp.where(info.converged, x, last), (x, info)

    smooth, order = batch[1].smooth, jnp.argsort(-batch[1].l1.sum(axis=1))
    # A start that is not finite is passed over for the usual one.
    solved = lax.scan(visit, jnp.full(smooth.shape, jnp.nan, smooth.design.dtype), order)[1]
    return jax.tree.map(lambda part: part[jnp.argsort(order)], solved)
