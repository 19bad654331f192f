"""Sums by group that keep their digits.

`jax.ops.segment_sum` adds one term after another, so in float32 a long sum drifts, and at 2^24
terms it sticks.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.runtime.float64 import in_float64

# A table of partial sums has a cell for about this many rows, and at most this many for a level.
_ROWS_PER_CELL = 128
_MAX_LANES = 1024
# JAX 0.10 adds rows that are a multiple of this three times as fast as any others.
_VECTOR = 8


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def segment_totals(values: Array, segments: Array, count: int) -> Array:
    """`segment_sum`, added up in float64."""
    total = functools.partial(jax.ops.segment_sum, num_segments=count)
    return in_float64(total, values, segments, dtype=values.dtype)


@segment_totals.defjvp
def _segment_totals_jvp(count: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    values, segments = primals
    return segment_totals(values, segments, count), level_totals(tangents[0], segments, count)


def level_totals(values: Array, codes: Array, count: int) -> Array:
    """`segment_sum` in X's precision, for the inside of a solver. A code of `count` is left out.

    The rows are dealt in turn into lanes, so that each partial sum is short unless one of very many
    levels holds most of the rows.
    """
    width = values.shape[-1]
    if values.ndim == 2 and width > 2 and width % _VECTOR:
        whole = jnp.pad(values, ((0, 0), (0, -width % _VECTOR)))
        return level_totals(whole, codes, count)[:, :width]
    wanted = int(np.clip(len(codes) // (_ROWS_PER_CELL * count), 1, _MAX_LANES))
    n_lanes = 1 << (wanted.bit_length() - 1)
    cells = codes * n_lanes + (jnp.arange(len(codes), dtype=codes.dtype) & (n_lanes - 1))
    partial = jax.ops.segment_sum(values, cells, count * n_lanes)
    return partial.reshape(count, n_lanes, *values.shape[1:]).sum(axis=1)
