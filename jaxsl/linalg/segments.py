"""Sums by group that keep their digits.

`jax.ops.segment_sum` adds one term after another, so in float32 a long sum drifts, and at 2^24
terms it sticks.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.runtime.shards import sum_shards

# A sum of this many equal terms is right to about two roundings in a million.
_RUN = 128
# A table of partial sums has a cell for about this many rows, and at most this many for a level.
_ROWS_PER_CELL = 128
_MAX_LANES = 1024
# 2**32 over the golden ratio. Its multiples spread evenly, and echo no period in the rows.
_GOLDEN_STEP = np.uint32(0x9E3779B9)


def segment_totals(values: Array, segments: Array, count: int) -> Array:
    """`segment_sum`, in rounds. Each deals a segment's terms into short runs, and sums those."""

    def on_shard(rows: tuple[Array, Array]) -> Array:
        values, segments = rows
        longest = len(segments)
        while longest > _RUN:
            values, segments = _summed_in_runs(values, segments, count)
            longest = -(-longest // _RUN)
        return jax.ops.segment_sum(values, segments, count)

    return sum_shards(on_shard, (values, segments))


def level_totals(values: Array, codes: Array, count: int) -> Array:
    """`segment_sum` in one round, for the inside of a solver. A code of `count` is left out.

    The rows are dealt in turn into lanes, so that each partial sum is short unless one of very many
    levels holds most of the rows.
    """
    wanted = int(np.clip(len(codes) // (_ROWS_PER_CELL * count), 1, _MAX_LANES))
    n_lanes = 1 << (wanted.bit_length() - 1)
    cells = codes * n_lanes + (jnp.arange(len(codes), dtype=codes.dtype) & (n_lanes - 1))
    partial = jax.ops.segment_sum(values, cells, count * n_lanes)
    return partial.reshape(count, n_lanes, *values.shape[1:]).sum(axis=1)


def _summed_in_runs(values: Array, segments: Array, count: int) -> tuple[Array, Array]:
    """Each run's sum and segment. Spare runs add zero to the first segment."""
    n_runs = -(-jax.ops.segment_sum(jnp.ones_like(segments), segments, count) // _RUN)
    starts = jnp.cumsum(n_runs) - n_runs
    scattered = (jnp.arange(len(segments), dtype=jnp.uint32) * _GOLDEN_STEP) >> 1
    runs = starts[segments] + scattered.astype(segments.dtype) % n_runs[segments]
    size = len(segments) // _RUN + min(count, len(segments))
    owners = jnp.zeros(size, segments.dtype).at[runs].set(segments)
    return jax.ops.segment_sum(values, runs, size), owners
