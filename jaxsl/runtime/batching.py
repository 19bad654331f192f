"""Control flow that stays cheap under `vmap`.

A batched predicate makes `lax.cond` run both branches. Reduced over the batch first, it
stays a scalar, so a costly branch is skipped unless some entry needs it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxsl.runtime.precision import full_precision

T = TypeVar("T")


@custom_vmap
def any_entry(flag: Array) -> Array:
    """Whether `flag` holds in any entry of the enclosing `vmap`s."""
    return flag


@any_entry.def_vmap
def _any_entry_batched(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return any_entry(flag.any() if batched[0] else flag), False


@custom_vmap
def is_batched(witness: Array) -> Array:
    """Whether some enclosing `vmap` maps `witness`."""
    return jnp.array(False)


@is_batched.def_vmap
def _is_batched_batched(size: int, batched: list[bool], witness: Array) -> tuple[Array, bool]:
    return jnp.array(True) if batched[0] else is_batched(witness), False


def axes_of(is_mapped: Any) -> tuple[Any, ...]:
    """From the flags that a batching rule is given to `vmap`'s axes."""
    return tuple(jax.tree.map(lambda has_axis: 0 if has_axis else None, is_mapped))


def by_batching(alone: Callable[..., T], together: Callable[..., T], *args: Any) -> T:
    """One of two ways to the same result, by whether a `vmap` maps `args`. It has no derivative."""
    chosen = custom_vmap(alone)

    @chosen.def_vmap
    @full_precision
    def _(size: int, is_mapped: list[Any], *args: Any) -> Any:
        result = jax.vmap(together, axes_of(is_mapped))(*args)
        return result, jax.tree.map(lambda _: True, result)

    return chosen(*args)


@custom_vmap
def _pool(weights: Array, witnesses: Any) -> Array:
    return weights


@_pool.def_vmap
def _pool_batched(size: int, batched: list[Any], weights: Array, witnesses: Any) -> Any:
    if any(jax.tree.leaves(batched[1])) or not batched[0]:
        return weights, batched[0]
    return _pool(jnp.where(weights > 0, weights, 0).mean(axis=0), witnesses), False


def pooled(weights: Array, *, unless_batched: Any) -> Array:
    """Average non-negative `weights` over each enclosing `vmap`, counting NaN as zero.

    Work that depends on the average is done once for the batch. A `vmap` that also maps one of
    the arrays in `unless_batched` has nothing to share, and is left alone.
    """
    witnesses = jax.tree.map(lambda array: array[(slice(1),) * array.ndim], unless_batched)
    return _pool(*lax.stop_gradient((weights, witnesses)))


def after(earlier: Array, array: Array) -> Array:
    """`array`, made to wait for `earlier`, so that two factorisations cannot run at once.

    jaxlib 0.10 can deadlock on two batches of them. It is NaN if every entry of `earlier` is.
    """
    return array * jnp.where(
        any_entry(~jnp.isnan(earlier).all()), jnp.ones((), array.dtype), jnp.nan
    )


def over_batch(function: Callable[[Any], T], ndim: int) -> Callable[[Any], T]:
    """`function`, mapped over the first `ndim` axes."""
    for _ in range(ndim):
        function = jax.vmap(function)
    return function


def select(flag: Array, if_true: T, if_false: T) -> T:
    """One of two pytrees whose leaves have the same shapes and dtypes."""
    return jax.tree.map(lambda a, b: a if a is b else lax.select(flag, a, b), if_true, if_false)


def only_if(flag: Array, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` where `flag` holds; it runs only if some entry of the batch needs it."""
    return lax.cond(any_entry(flag), lambda: select(flag, compute(), otherwise), lambda: otherwise)


def repeat_while(going: Callable[[T], Array], body: Callable[[T], T], state: T) -> T:
    """`lax.while_loop` with one predicate for the batch, so loops inside stay unbatched too."""
    return lax.while_loop(
        lambda state: any_entry(going(state)),
        lambda state: select(going(state), body(state), state),
        state,
    )
