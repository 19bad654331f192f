"""Running a large `vmap` a few entries at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxsl.runtime.batching import any_entry, axes_of, repeat_while
from jaxsl.runtime.limits import check_batch_memory, current_limit, total_bytes
from jaxsl.runtime.placement import on_cpu
from jaxsl.runtime.precision import full_precision
from jaxsl.runtime.tiles import map_blocks

T = TypeVar("T")

# One entry that needs more work costs this fraction of the batch, and all of them this many turns.
_GROUPS = 8
# The numbers in a chunk, and its fewest entries, by whether each entry has data of its own. These
# were the quickest on a CPU.
_IN_CACHE = {False: (2**20, 64), True: (2**15, 8), None: (2**26, 1)}


def entries_at_once(numbers: int, dtype: Any, *, has_own_data: bool | None = None) -> int:
    """How many fits of so many `numbers` make a chunk. It is within half the memory limit.

    `has_own_data` is None where the data is read in blocks, and so cannot stay in cache.
    """
    most = max(1, int(min(current_limit(), 2**62) / 2) // (numbers * dtype.itemsize))
    if not on_cpu():
        return most
    cached, fewest = _IN_CACHE[has_own_data]
    return max(1, min(most, max(fewest, cached // numbers), _IN_CACHE[None][0] // numbers))


def in_chunks(
    function: Callable[..., T], most: Callable[..., int], taken: int = 1
) -> Callable[..., T]:
    """`function`, but under `vmap` it takes at most `most(*is_mapped)` entries at once.

    `is_mapped` is like the arguments, with a flag for each leaf. `taken` counts inner `vmap`s.
    A chunk stays in cache, bounds the scratch memory, and stops with its own slowest entry.
    The result cannot be differentiated in reverse, and `function` must close over nothing traced.
    """
    # So that each vmap batches its jaxpr, and does not run it anew.
    traced_once = jax.jit(function)
    chunked = custom_vmap(traced_once)

    @chunked.def_vmap
    @full_precision
    def _(n_entries: int, is_mapped: list[Any], *args: Any) -> tuple[T, Any]:
        size = max(1, most(*is_mapped) // taken)
        mapped = in_chunks(
            jax.vmap(traced_once, axes_of(is_mapped)), most, taken * min(size, n_entries)
        )
        if n_entries <= size:
            result = mapped(*args)
        else:
            result = map_chunks(mapped, args, tuple(is_mapped), n_entries, size)
        return result, jax.tree.map(lambda _: True, result)

    return chunked


class _Queue(NamedTuple):
    waiting: Array
    results: Any


def where_needed(is_needed: Array, function: Callable[..., T], args: Any, otherwise: T) -> T:
    """`function(*args)` if it `is_needed`. Under `vmap` only those entries run, in groups.

    As with `in_chunks`, there is no reverse derivative, and `function` closes over nothing traced.
    """
    function = jax.jit(function)

    @custom_vmap
    def run(is_needed: Array, args: Any, otherwise: T) -> T:
        return lax.cond(is_needed, lambda: function(*args), lambda: otherwise)

    @run.def_vmap
    @full_precision
    def _(n_entries: int, is_mapped: list[Any], *given: Any) -> tuple[T, Any]:
        def for_each_entry(array: Array, has_axis: bool) -> Array:
            return array if has_axis else lax.broadcast(array, (n_entries,))

        is_needed = for_each_entry(given[0], is_mapped[0])
        size = -(-n_entries // _GROUPS)
        mapped = jax.vmap(function, axes_of(is_mapped[1]), axis_size=size)

        def run_group(state: _Queue) -> _Queue:
            waiting, results = state
            # With too few entries waiting, the group repeats the first.
            is_real, entries = lax.top_k(waiting.astype(jnp.float32), size)
            entries = jnp.where(is_real > 0, entries, entries[0])
            found = mapped(*_take(given[1], is_mapped[1], entries))
            updated = jax.tree.map(lambda old, new: old.at[entries].set(new), results, found)
            return _Queue(waiting.at[entries].set(False), updated)

        def run_all(start: _Queue) -> Any:
            return repeat_while(lambda state: state.waiting.any(), run_group, start).results

        start = _Queue(is_needed, jax.tree.map(for_each_entry, given[2], is_mapped[2]))
        # Without the branch, XLA would lift work that the groups share out of an empty loop.
        results = lax.cond(any_entry(is_needed.any()), run_all, lambda start: start.results, start)
        return results, jax.tree.map(lambda _: True, results)

    return run(is_needed, args, otherwise)


def _take(args: Any, is_mapped: Any, entries: Array) -> Any:
    return jax.tree.map(lambda arg, has_axis: arg[entries] if has_axis else arg, args, is_mapped)


def map_chunks(mapped: Callable[..., T], args: Any, is_mapped: Any, total: int, most: int) -> T:
    """`mapped(*args)` on a batch of `total` entries, in even chunks of at most `most`."""
    n_chunks = -(-total // most)
    size = -(-total // n_chunks)
    results = map_blocks(
        lambda block: mapped(*_take(args, is_mapped, block.positions)), total, size
    )
    check_batch_memory(total, total_bytes(results) // total)
    return results
