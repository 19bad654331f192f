"""Reading a dense matrix a block of rows at a time, in the sizes that suit the work."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.pytree import Pytree, static
from jaxsl.runtime.placement import on_cpu
from jaxsl.runtime.precision import where
from jaxsl.runtime.shards import count_shards, scan_shards
from jaxsl.runtime.tiles import Block, scan_blocks, tile_size

if TYPE_CHECKING:
    from jaxtyping import Float

# A CPU block stays in cache between the two products of a gradient; a Gram matrix has the work to
# share a larger one between cores.
_CPU_BLOCK_ELEMENTS = 2**17
_CPU_GRAM_BLOCK_ELEMENTS = 2**18
# Each block of a gradient starts some twenty kernels, so they are long, within what a batch's
# scores can keep in cache.
_CPU_GRADIENT_BLOCK_ELEMENTS = 2**20
_CPU_GRADIENT_ROWS = 2**13
_CPU_BLOCK_ROWS = 256
_CPU_WHOLE_ELEMENTS = 2**21
# On an accelerator a block only bounds the scratch memory. Each fit of a batch may make its own
# copy of one, except where it takes nothing but gradients.
_ACCELERATOR_BLOCK_ELEMENTS = 2**22
_ACCELERATOR_GRADIENT_BLOCK_ELEMENTS = 2**27
_BLOCK_SCRATCH_ELEMENTS = 2**26

_add = functools.partial(jax.tree.map, jnp.add)


class BlockedMatrix(Pytree):
    """Rows, and how many of them to read at once."""

    values: Float[Array, "rows features"]
    _: KW_ONLY
    cpu_block_elements: int = static(default=_CPU_BLOCK_ELEMENTS)
    accelerator_block_elements: int = static(default=_ACCELERATOR_BLOCK_ELEMENTS)
    # How many numbers a visitor makes of each row, which may call for shorter blocks.
    row_scratch: int = static(default=1)

    @property
    def n_rows(self) -> int:
        return self.values.shape[0]

    @property
    def dtype(self) -> jnp.dtype:
        """That of a block, which may be wider than the values'."""
        return self.values.dtype

    @property
    def is_one_block(self) -> bool:
        """Whether each device reads all of its rows at once."""
        return self._device_rows() <= self._block_rows()

    @property
    def block_rows(self) -> int:
        return min(self._device_rows(), self._block_rows())

    def for_gram(self) -> Self:
        """The same matrix, read in the blocks that suit a Gram matrix."""
        return self.replace(
            cpu_block_elements=_CPU_GRAM_BLOCK_ELEMENTS,
            accelerator_block_elements=_ACCELERATOR_BLOCK_ELEMENTS,
            row_scratch=1,
        )

    def in_blocks_of(self, n_rows: int) -> Self:
        """Read as for a Gram matrix, but at most so many rows at a time."""
        return self.for_gram().replace(row_scratch=_BLOCK_SCRATCH_ELEMENTS // n_rows)

    def for_gradients(self) -> Self:
        """The same matrix, read in the blocks that suit products with vectors."""
        longest = min(_CPU_GRADIENT_ROWS * self.values.shape[1], _CPU_GRADIENT_BLOCK_ELEMENTS)
        return self.replace(
            cpu_block_elements=max(_CPU_GRAM_BLOCK_ELEMENTS, longest),
            accelerator_block_elements=_ACCELERATOR_GRADIENT_BLOCK_ELEMENTS,
        )

    def at(self, block: Block, weight: Array) -> tuple[Self, Array]:
        """A block's rows and their weights, which are zero for the rows that it repeats."""
        values, weight = block.of((self.values, weight))
        return self.replace(values=values), where(block.is_new, weight, 0)

    def scan(
        self,
        visit: Callable[[Self, Array, Any], Any],
        weight: Array,
        rows: Any = (),
        combine: Callable[[Any, Any], Any] = _add,
    ) -> Any:
        """Read the matrix once, calling `visit(block, weight, rows)` on each block of rows.

        `visit` returns two pytrees: totals, which are summed and must get nothing from a row of
        zero weight, and arrays with an entry for each row, which are joined. Where the rows
        are spread over devices, each reads its own.
        """
        if self.is_one_block:
            return visit(self, weight, rows)
        size = self._block_rows()

        def on_shard(part: tuple[Array, Array, Any]) -> Any:
            return self.replace(values=part[0])._scan_blocks(visit, *part[1:], combine, size)

        return scan_shards(
            on_shard, (self.values, weight, rows), None if combine is _add else combine
        )

    def total(self, visit: Callable[[Self, Array, Any], Any], weight: Array, rows: Any = ()) -> Any:
        """`scan` for a `visit` that returns totals alone."""
        return self.scan(lambda *block: (visit(*block), ()), weight, rows)[0]

    def per_row(self, visit: Callable[[Self], Any]) -> Any:
        """`scan` for a `visit(block)` that returns an entry for each row."""
        if self.is_one_block:
            return visit(self)
        return self.scan(lambda block, *_: ((), visit(block)), jnp.ones(self.n_rows))[1]

    def _scan_blocks(
        self,
        visit: Callable[[Self, Array, Any], Any],
        weight: Array,
        rows: Any,
        combine: Callable[[Any, Any], Any],
        size: int,
    ) -> Any:
        @jax.jit  # Traced once for its shapes and for the loop.
        def visit_block(block: Block) -> Any:
            return visit(*self.at(block, weight), block.of(rows))

        def accumulate(carry: Any, block: Block) -> tuple[Any, None]:
            totals, per_row = visit_block(block)
            old_totals, old_per_row = carry
            # In place, since under vmap to stack and then join them would transpose them all.
            joined = jax.tree.map(
                lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, block.start, 0),
                old_per_row,
                per_row,
            )
            return (combine(old_totals, totals), joined), None

        totals, per_row = jax.eval_shape(visit_block, Block.at(jnp.int32(0), size, self.n_rows))
        empty = (
            jax.tree.map(lambda part: jnp.zeros(part.shape, part.dtype), totals),
            jax.tree.map(lambda p: jnp.zeros((self.n_rows, *p.shape[1:]), p.dtype), per_row),
        )
        # Memory is quicker forwards, but repeated rows must be last written by their own block.
        reverse = bool(jax.tree.leaves(per_row))
        return scan_blocks(accumulate, empty, self.n_rows, size, reverse)[0]

    def _device_rows(self) -> int:
        return self.n_rows // count_shards(self.values)

    def _block_rows(self) -> int:
        if self.row_scratch == 1:
            return self._quickest_rows()
        return min(self._quickest_rows(), max(1, _BLOCK_SCRATCH_ELEMENTS // self.row_scratch))

    def _quickest_rows(self) -> int:
        width = max(1, self.values.shape[1])
        if not on_cpu():
            return max(width, self.accelerator_block_elements // width)
        if self._device_rows() * width <= _CPU_WHOLE_ELEMENTS and self.dtype == self.values.dtype:
            return self._device_rows()
        most = max(_CPU_BLOCK_ROWS, width, self.cpu_block_elements // width)
        return 2 * tile_size(-(-self._device_rows() // 2), 1, most // 2)  # To be halved.
