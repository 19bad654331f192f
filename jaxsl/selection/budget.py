"""Mapping over a batch of fits in chunks that stay within a memory budget."""

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params
from tqdm import tqdm

from jaxsl.core.limits import TooLargeError, current_limit, require_batch_room, total_bytes
from jaxsl.core.tracing import is_traced

T = TypeVar("T")

DEFAULT_MEMORY = 2**30
# A fit holds about this many arrays the size of its largest at once.
_LIVE_ARRAYS = 12
# A batch size that is unlikely to be any other dimension, and too small to be chunked inside.
_PROBE = 7
_SECONDS_BEFORE_PROGRESS = 5
# Reading a fit's program takes longer than running a thousand small fits.
_MEASURED: WeakKeyDictionary[Jaxpr, int] = WeakKeyDictionary()


def map_within(memory: float, mapped: Callable[..., T], shared: Any, batch: Any) -> T:
    """`mapped(shared, batch)`, some entries at a time, with about `memory` bytes of scratch."""
    if not memory > 0:
        raise ValueError(f"memory must be a positive number of bytes, not {memory!r}.")
    total = len(jax.tree.leaves(batch)[0])
    most = _chunk_size(min(memory, current_limit()), mapped, shared, batch)
    if total <= most:
        return mapped(shared, batch)
    n_chunks = math.ceil(total / most)
    # The last chunk repeats the last entry, so that one program serves them all.
    chunks = (
        np.arange(n_chunks * math.ceil(total / n_chunks)).clip(max=total - 1).reshape(n_chunks, -1)
    )
    outline = jax.eval_shape(lambda chunk: mapped(shared, chunk), _take(batch, chunks[0]))
    require_batch_room(total, total_bytes(outline) // chunks.shape[1])
    if is_traced((shared, batch)):
        stacked = jax.lax.map(
            lambda rows: mapped(shared, _take(jax.tree.map(jnp.asarray, batch), rows)), chunks
        )
        return jax.tree.map(
            lambda part: part.reshape(chunks.size, *part.shape[2:])[:total], stacked
        )
    results = []
    with tqdm(total=total, unit="fit", delay=_SECONDS_BEFORE_PROGRESS, leave=False) as progress:
        for rows in chunks:
            results.append(jax.block_until_ready(mapped(shared, _take(batch, rows))))
            progress.update(len(set(rows)))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts)[:total], *results)


def _chunk_size(memory: float, mapped: Callable[..., Any], shared: Any, batch: Any) -> int:
    try:
        largest = _largest_array(mapped, shared, batch)
    except TooLargeError:
        # The probe is a batch of several. If even one is too large, running it will say so.
        return 1
    return max(1, int(min(memory, sys.maxsize) // (_LIVE_ARRAYS * largest)))


def _take(batch: Any, rows: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows], batch)


def _largest_array(mapped: Callable[..., Any], shared: Any, batch: Any) -> int:
    """The bytes that each entry adds to the largest array of the mapped program."""
    probe = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((_PROBE, *leaf.shape[1:]), jax.typeof(leaf[:0]).dtype),
        batch,
    )
    program = jax.make_jaxpr(lambda batch: mapped(shared, batch))(probe)
    return _largest_batched(program.jaxpr) // _PROBE + 1


def _largest_batched(jaxpr: Jaxpr) -> int:
    if jaxpr not in _MEASURED:
        _MEASURED[jaxpr] = max(_batched_sizes(jaxpr), default=0)
    return _MEASURED[jaxpr]


def _batched_sizes(jaxpr: Jaxpr) -> Iterator[int]:
    for equation in jaxpr.eqns:
        for array in (variable.aval for variable in equation.outvars):
            if isinstance(array, jax.core.ShapedArray) and _PROBE in array.shape:
                yield array.size * array.dtype.itemsize
        yield from map(_largest_batched, jaxprs_in_params(equation.params))
