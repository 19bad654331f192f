"""The means of classes of rows, and their scatter about those means."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.pytree import Pytree
from jaxsl.runtime.placement import on_cpu
from jaxsl.runtime.precision import safe_divide
from jaxsl.runtime.shards import sum_shards
from jaxsl.runtime.tiles import Block, sum_blocks, tile_size

_BLOCK_ELEMENTS = 2**21
_CLASS_BLOCK_ROWS = 512
_ACCELERATOR_CLASS_BLOCK = 2**24
# Panels this wide still multiply at full speed, and those below the diagonal need not be made.
_PANEL_COLUMNS = 192


class Classes(Pytree):
    """Weighted rows in classes. A row of zero weight may hold anything.

    A class's mean is `anchor + shift`, where the anchor is one of its rows. So a column that is
    constant in the class has residuals of exactly zero, and one far from zero keeps its digits.

    Attributes:
        total: (K,) each class's weight.
        deviation: (K, d) mean absolute distances from the anchors.
    """

    values: Array
    index: Array
    weight: Array
    total: Array
    anchor: Array
    shift: Array
    deviation: Array

    @classmethod
    def of(cls, values: Array, index: Array, weight: Array, count: int) -> Self:
        index = index.clip(0)
        positions = jnp.arange(len(index), dtype=jnp.int32)
        first = jax.ops.segment_min(jnp.where(weight > 0, positions, len(index)), index, count)
        # A class with no rows borrows one, so that everything about it stays finite.
        anchor = lax.stop_gradient(values[jnp.where(first < len(index), first, first.min())])
        zero = jnp.zeros_like(anchor)
        rows = cls(values, index, weight, zero[:, 0], anchor, zero, zero)

        def sums(residuals: Array, index: Array, weight: Array) -> tuple[Array, Array, Array]:
            members = jax.nn.one_hot(index, count, dtype=weight.dtype, axis=0) * weight[None]
            return members.sum(axis=1), members @ residuals, members @ jnp.abs(residuals)

        total, shift, deviation = rows._total(sums)
        share = safe_divide(1, total)[:, None]
        return cls(values, index, weight, total, anchor, share * shift, share * deviation)

    def means_from(self, centre: Array) -> Array:
        return (self.anchor - centre[None]) + self.shift

    def pooled_scatter(self, diagonal: bool) -> Array:
        """The sum of `weight * outer(residual, residual)`: (d, d), or its diagonal."""
        scatter = self._total(
            lambda residuals, _, weight: _upper_scatter(residuals, weight, diagonal)
        )
        return scatter if diagonal else _mirrored(scatter)

    def scatters(self, diagonal: bool) -> Array:
        """The same sum for each class: (K, d, d) or (K, d). Each row is multiplied only once."""
        scatters = self._over_devices(lambda own: own._upper_scatters(diagonal))
        return scatters if diagonal else jax.vmap(_mirrored)(scatters)

    def scatter_times(self, directions: Array, only: Array | None = None) -> Array:
        """The pooled scatter, or that of one class, times (d, m) directions, without forming it."""

        def product(residuals: Array, index: Array, weight: Array) -> Array:
            weight = weight if only is None else jnp.where(index == only, weight, 0)
            counted = jnp.where(weight[:, None] > 0, weight[:, None] * (residuals @ directions), 0)
            return (counted.T @ residuals).T

        return self._total(product)

    def _upper_scatters(self, diagonal: bool) -> Array:
        count, width = self.anchor.shape
        n_rows = len(self.index)
        most = _CLASS_BLOCK_ROWS if on_cpu() else max(1, _ACCELERATOR_CLASS_BLOCK // width)
        size = min(most, -(-n_rows // count))
        order = jnp.argsort(self.index)
        sizes = jnp.bincount(self.index, length=count)
        row_ends = jnp.cumsum(sizes)
        block_ends = jnp.cumsum(-(-sizes // size))

        def add_block(scatters: Array, block: Array) -> tuple[Array, None]:
            # Each class is cut into blocks from its last row back. Spare blocks are empty.
            which = jnp.minimum(jnp.sum(block_ends <= block), count - 1)
            start = row_ends[which] - (block_ends[which] - block) * size
            places = start + jnp.arange(size, dtype=start.dtype)
            belongs = (places >= row_ends[which] - sizes[which]) & (places < row_ends[which])
            rows = order[places.clip(0, n_rows - 1)]
            residuals = self._residuals(self.values[rows], which[None])
            scatter = _upper_scatter(residuals, jnp.where(belongs, self.weight[rows], 0), diagonal)
            return scatters.at[which].add(scatter), None

        zero = jnp.zeros((count, width) if diagonal else (count, width, width), self.values.dtype)
        blocks = jnp.arange(n_rows // size + count, dtype=block_ends.dtype)
        return lax.scan(add_block, zero, blocks)[0]

    def _residuals(self, values: Array, index: Array) -> Array:
        # Masking first also keeps XLA from fusing a product that made the rows into the difference,
        # which would leave a constant column with its rounding error for a spread.
        return (jnp.where(jnp.isfinite(values), values, 0) - self.anchor[index]) - self.shift[index]

    def _over_devices(self, total: Callable[[Self], Any]) -> Any:
        """Sum `total` over the rows that each device holds."""
        rows = self.values, self.index, self.weight
        return sum_shards(lambda p: total(self.replace(values=p[0], index=p[1], weight=p[2])), rows)

    def _total(self, visit: Callable[[Array, Array, Array], Any]) -> Any:
        """Sum `visit(residuals, index, weight)` over blocks of rows."""
        return self._over_devices(lambda own: own._total_blocks(visit))

    def _total_blocks(self, visit: Callable[[Array, Array, Array], Any]) -> Any:
        n_rows = len(self.index)
        size = tile_size(n_rows, max(256, *self.anchor.shape), _BLOCK_ELEMENTS)

        def on_block(block: Block) -> Any:
            values, index, weight = block.of((self.values, self.index, self.weight))
            return visit(self._residuals(values, index), index, jnp.where(block.is_new, weight, 0))

        if n_rows == size:
            return visit(self._residuals(self.values, self.index), self.index, self.weight)
        return sum_blocks(on_block, n_rows, size)


def _upper_scatter(residuals: Array, weight: Array, diagonal: bool) -> Array:
    """The scatter's diagonal, or a matrix that is right on and above it."""
    weighted = residuals * weight[:, None]
    if diagonal:
        return jnp.sum(weighted * residuals, axis=0)
    width = residuals.shape[1]
    step = -(-width // min(4, max(1, width // _PANEL_COLUMNS)))
    panels = [
        jnp.pad(weighted[:, start : start + step].T @ residuals[:, start:], ((0, 0), (start, 0)))
        for start in range(0, width, step)
    ]
    return jnp.concatenate(panels)


def _mirrored(upper: Array) -> Array:
    return jnp.triu(upper) + jnp.triu(upper, 1).T
