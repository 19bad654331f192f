"""A `vmap` over L1 penalties, solved as a path."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxsl.core.status import Info, Status
from jaxsl.runtime.batching import only_if
from jaxsl.runtime.chunks import in_chunks
from jaxsl.runtime.fallback import fallbacks_are_left_out
from jaxsl.runtime.precision import full_precision, nan_unless
from jaxsl.solvers.auto import Auto
from jaxsl.solvers.base import gradient_tolerance
from jaxsl.solvers.glm.lasso import LassoProblem, has_one_hessian
from jaxsl.solvers.glm.path import Penalties, has_path_method, lasso_path

Answer = tuple[Array, Info]
Solve = Callable[[Auto, LassoProblem, Array | None], Answer]


def along_paths(solve: Solve, most: Callable[..., int]) -> Solve:
    """`solve` in chunks, but a batch of L1 penalties on the same rows goes as a path."""
    chunked = in_chunks(solve, most)
    batched = custom_vmap(chunked)

    @batched.def_vmap
    @full_precision
    def _(size: int, is_mapped: list[Any], solver: Auto, problem: LassoProblem, start: Any) -> Any:
        method = _method_for(solver, problem, is_mapped) if start is None else None
        if method is None:
            axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(is_mapped))
            result = jax.vmap(chunked, axes)(solver, problem, start)
        else:
            # A vmap around this one takes its paths in turn.
            one_path = functools.partial(method, solve, tuple(is_mapped[:2]))
            result = in_chunks(one_path, lambda *_: 1)(solver, problem)
        return result, jax.tree.map(lambda _: True, result)

    return batched


def _method_for(solver: Auto, problem: LassoProblem, is_mapped: list[Any]) -> Any:
    rows = is_mapped[1].smooth
    if not is_mapped[1].l1 or any(jax.tree.leaves((rows.design, rows.y, rows.weights))):
        return None
    varies = any(jax.tree.leaves((is_mapped[0], rows.rows, rows.offset)))
    if not varies and solver.max_iter and not solver.history and has_path_method(problem.smooth):
        return _in_blocks
    # Where one Hessian serves every step of every fit, it is quickest to solve them all at once.
    return None if has_one_hessian(problem.smooth) else _in_turn


def _in_blocks(solve: Solve, is_mapped: Any, solver: Auto, problem: LassoProblem) -> Answer:
    l1 = problem.l1
    smooth = problem.smooth
    ridge = smooth.ridge if is_mapped[1].smooth.ridge else lax.broadcast(smooth.ridge, l1.shape[:1])
    valid = jnp.broadcast_to(smooth.valid, l1.shape[:1])
    tol = solver.tolerance(gradient_tolerance(l1))
    found = lasso_path(smooth, Penalties(l1, ridge, valid), tol, solver.max_iter)
    if fallbacks_are_left_out():
        return jax.vmap(nan_unless)(found[1].status != Status.STALLED.value, found)
    return _in_turn(solve, is_mapped, solver, problem, found)


def _in_turn(
    solve: Solve, is_mapped: Any, solver: Auto, problem: LassoProblem, found: Answer | None = None
) -> Answer:
    """Each fit from the one before; of those already `found`, only the ones that stalled."""

    def visit(last: Array, entry: Array) -> tuple[Array, Answer]:
        own = jax.tree.map(lambda a, on: a[entry] if on else a, (solver, problem), is_mapped)
        from_last = functools.partial(solve, own[0], own[1], last)
        if found is None:
            x, info = from_last()
        else:
            x, info = answer = jax.tree.map(lambda part: part[entry], found)
            x, info = only_if(info.status == Status.STALLED.value, from_last, answer)
        return jnp.where(info.converged, x, last), (x, info)

    smooth = problem.smooth
    order = jnp.argsort(-problem.l1.sum(axis=1))
    # A start that is not finite is passed over for the usual one.
    solved = lax.scan(visit, jnp.full(smooth.shape, jnp.nan, smooth.design.dtype), order)[1]
    return jax.tree.map(lambda part: part[jnp.argsort(order)], solved)
