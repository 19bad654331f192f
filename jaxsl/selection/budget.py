"""Mapping over a batch of fits in chunks that stay within a memory budget."""

import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxsl.runtime.batching import any_entry
from jaxsl.runtime.chunks import map_chunks
from jaxsl.runtime.compiling import kept_count
from jaxsl.runtime.contexts import is_for_cpu
from jaxsl.runtime.fallback import can_try_without_fallbacks, fallbacks_on_demand, without_fallbacks
from jaxsl.runtime.limits import TooLargeError, check_batch_memory, current_limit, total_bytes
from jaxsl.runtime.placement import accelerator_budget, on_cpu, on_device, where_data_lies
from jaxsl.runtime.tracing import is_eager, is_traced

T = TypeVar("T")


class _Default(int):
    """A budget that was not given, and so may grow with an accelerator's memory."""


DEFAULT_MEMORY = _Default(2**30)
# A fit holds about this many arrays the size of its largest at once.
_LIVE_ARRAYS = 12
_SHRINKAGE = 8
# Data this small cannot make a chunk short, and is not worth a second trace.
_NEGLIGIBLE_NUMBERS = 2**16
_SECONDS_BEFORE_PROGRESS = 5
# Reading a fit's program takes longer than running a thousand small fits.
_MEASURED: WeakKeyDictionary[Jaxpr, dict[int, int]] = WeakKeyDictionary()


def require_memory(memory: float) -> None:
    if not memory > 0:
        raise ValueError(f"memory must be a positive number of bytes, not {memory!r}.")


def map_fits(
    memory: float, mapped: Callable[..., tuple[T, Array]], shared: Any, batch: Any, work: Any = None
) -> T:
    """`map_within`, for a function that also tells of each entry whether it wants a fallback.

    `mapped` is from `compiled_for_each`, or else is a closure over the arrays in `work`.
    """
    within = functools.partial(map_within, memory, mapped, work=work)
    if not (is_eager() and can_try_without_fallbacks()):

        def run() -> tuple[T, Array]:
            results, is_wanted = within(shared, batch)
            return results, any_entry(is_wanted.any())

        return fallbacks_on_demand(run)
    shared = on_device(shared)  # Once, and not again for every chunk.
    with without_fallbacks():
        results, is_wanted = within(shared, batch)
    failed = np.flatnonzero(is_wanted)
    if not len(failed):
        return results
    # Repeating some of them keeps the sizes few.
    failed = np.resize(failed, min(len(is_wanted), 1 << (len(failed) - 1).bit_length()))
    again = within(shared, _take(batch, failed))[0]

    def merged(first: Array, second: Array) -> np.ndarray:
        whole = np.array(first)
        whole[failed] = second
        return whole

    return on_device(jax.tree.map(merged, results, again))


def map_within(
    memory: float, mapped: Callable[..., T], shared: Any, batch: Any, work: Any = None
) -> T:
    """`mapped(shared, batch)`, some entries at a time, with about `memory` bytes of scratch."""
    require_memory(memory)
    total = len(jax.tree.leaves(batch)[0])
    with where_data_lies((shared, batch)):
        if memory is DEFAULT_MEMORY:
            memory = max(memory, accelerator_budget())
        memory = float(min(memory, current_limit()))
        find = functools.partial(_chunk_size, memory, mapped, shared, batch)
        most = kept_count(find, (work or getattr(mapped, "args", mapped), memory, shared, batch))
    if total <= most:
        return mapped(shared, batch)
    if is_traced((shared, batch)):
        is_mapped = (jax.tree.map(lambda _: True, batch),)
        arguments = (jax.tree.map(jnp.asarray, batch),)
        return map_chunks(functools.partial(mapped, shared), arguments, is_mapped, total, most)
    # The same chunks from Python, which can show progress.
    n_chunks = math.ceil(total / most)
    # The last chunk repeats the last entry, so that one program serves them all.
    chunks = (
        np.arange(n_chunks * math.ceil(total / n_chunks)).clip(max=total - 1).reshape(n_chunks, -1)
    )
    from tqdm import tqdm  # Slow to import.

    results = []
    with tqdm(total=total, unit="fit", delay=_SECONDS_BEFORE_PROGRESS, leave=False) as progress:
        for rows in chunks:
            results.append(jax.block_until_ready(mapped(shared, _take(batch, rows))))
            check_batch_memory(total, total_bytes(results[0]) // len(rows))
            progress.update(len(set(rows)))
    if not is_eager():
        return jax.tree.map(lambda *parts: jnp.concatenate(parts)[:total], *results)
    return on_device(jax.tree.map(lambda *parts: np.concatenate(parts)[:total], *results))


def _chunk_size(memory: float, mapped: Callable[..., Any], shared: Any, batch: Any) -> int:
    """It reads the program of the whole batch, which is traced only once if that fits."""
    size = len(jax.tree.leaves(batch)[0])
    while size > 1:
        try:
            largest = _largest_array(mapped, shared, batch, size)
        except TooLargeError:
            size //= _SHRINKAGE
        else:
            return min(size, max(1, int(min(memory, sys.maxsize) // (_LIVE_ARRAYS * largest))))
    return 1  # If even one is too large, running it will say so.


def _take(batch: Any, rows: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows], batch)


def _largest_array(mapped: Callable[..., Any], shared: Any, batch: Any, size: int) -> int:
    """The bytes that each entry adds to the largest array of the mapped program."""

    # The batch axis is known by its length, so that must not be X's width too, or that plus one.
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(shared)]
    sides = {side for shape in shapes for side in shape[1:]}
    is_large = sum(map(math.prod, shapes)) > _NEGLIGIBLE_NUMBERS
    while is_large and not sides.isdisjoint((size, size - 1)):
        size += 1

    def outline(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((size, *leaf.shape[1:]), jax.typeof(leaf).dtype)

    with is_for_cpu(is_for_cpu.value or (is_eager() and on_cpu())):  # As it will be compiled.
        program = jax.make_jaxpr(lambda batch: mapped(shared, batch))(jax.tree.map(outline, batch))
    return _largest_by_side(program.jaxpr).get(size, 0) // size + 1


def _largest_by_side(jaxpr: Jaxpr) -> dict[int, int]:
    """For each length of an axis, the bytes of the largest array that has one."""
    if jaxpr not in _MEASURED:
        largest: dict[int, int] = {}
        for side, n_bytes in _sides_and_sizes(jaxpr):
            largest[side] = max(n_bytes, largest.get(side, 0))
        _MEASURED[jaxpr] = largest
    return _MEASURED[jaxpr]


def _sides_and_sizes(jaxpr: Jaxpr) -> Iterator[tuple[int, int]]:
    for equation in jaxpr.eqns:
        for array in (variable.aval for variable in equation.outvars):
            if isinstance(array, jax.core.ShapedArray):
                yield from ((side, array.size * array.dtype.itemsize) for side in array.shape)
        for inner in jaxprs_in_params(equation.params):
            yield from _largest_by_side(inner).items()
