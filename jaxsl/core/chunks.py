"""Running a large `vmap` a few entries at a time."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxsl.core.limits import require_batch_room, total_bytes
from jaxsl.core.precision import full_precision

T = TypeVar("T")


def in_chunks(
    function: Callable[..., T], most: Callable[..., int], taken: int = 1
) -> Callable[..., T]:
    """`function`, but under `vmap` it takes at most `most(*is_mapped)` entries at once.

    `is_mapped` is like the arguments, with a flag for each leaf. `taken` counts inner `vmap`s.
    A chunk stays in cache, bounds the scratch memory, and stops with its own slowest entry.
    The result cannot be differentiated in reverse, and `function` must close over nothing traced.
    """
    chunked = custom_vmap(function)

    @chunked.def_vmap
    @full_precision
    def _(n_entries: int, is_mapped: list[Any], *args: Any) -> tuple[T, Any]:
        axes = tuple(jax.tree.map(lambda mapped: 0 if mapped else None, is_mapped))
        mapped = jax.vmap(function, axes)
        size = max(1, most(*is_mapped) // taken)
        mapped = in_chunks(mapped, most, taken * min(size, n_entries))
        if n_entries <= size:
            result = mapped(*args)
        else:
            result = _map_chunks(mapped, args, tuple(is_mapped), n_entries, size)
        return result, jax.tree.map(lambda _: True, result)

    return chunked


def _map_chunks(mapped: Callable[..., T], args: Any, is_mapped: Any, total: int, most: int) -> T:
    n_chunks = -(-total // most)
    size = -(-total // n_chunks)

    def run(first: Array) -> T:
        # The last chunk repeats the last entry, so that all chunks have one shape.
        entries = jnp.minimum(first + jnp.arange(size, dtype=first.dtype), total - 1)
        return mapped(*jax.tree.map(lambda arg, on: arg[entries] if on else arg, args, is_mapped))

    chunks = lax.map(run, jnp.arange(n_chunks, dtype=jnp.int32) * size)
    require_batch_room(total, total_bytes(chunks) // (n_chunks * size))
    return jax.tree.map(lambda part: part.reshape(n_chunks * size, *part.shape[2:])[:total], chunks)
