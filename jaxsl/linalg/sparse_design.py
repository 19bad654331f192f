"""The design of a sparse X. Products stay sparse; a Gram matrix writes out a few rows at a time."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jaxsl.core.pytree import static
from jaxsl.linalg.design import Design
from jaxsl.linalg.padded_rows import Entrywise
from jaxsl.linalg.sparse import NEEDS_DENSE, PartlyFilled

_BLOCK_ELEMENTS = 2**18
_LEAST_BLOCK_ROWS = 256


class SparseDesign(Design):
    """A `Design` whose `centre` is zero except on the filled columns.

    `scan` visits the whole matrix at once. With a basis, or `for_gram`, it visits dense blocks.
    """

    values: PartlyFilled  # type: ignore[assignment]
    in_blocks: bool = static(default=False)

    @property
    def is_one_block(self) -> bool:
        return False

    @property
    def is_read_whole(self) -> bool:
        return self.basis is None and not self.in_blocks

    def dense(self) -> Array:
        raise TypeError(NEEDS_DENSE)

    def matvec(self, x: Array) -> Array:
        return self.times(x if self.basis is None else self.basis @ x, jnp.positive)

    def rmatvec(self, rows: Array) -> Array:
        product = self._against(rows, jnp.positive)
        return product if self.basis is None else self.basis.T @ product

    def times(self, x: Array, entrywise: Entrywise) -> Array:
        """`entrywise(X) @ x`, without the basis."""
        product = self._entries().times(x[int(self.intercept) :], entrywise)
        return x[:1] + product if self.intercept else product

    def absolute_moment(self, weight: Array, power: float) -> Array:
        largest = jnp.finfo(self.values.dtype).max  # So that a row of zero weight adds zero.
        return self._against(weight, lambda entry: jnp.minimum(jnp.abs(entry) ** power, largest))

    def largest_entries(self, weight: Array) -> Array:
        largest = self._entries().largest((weight > 0).astype(self.dtype))
        return jnp.pad(largest, (int(self.intercept), 0), constant_values=1)

    def geometric_means(self, weight: Array) -> Array:
        rows = (weight > 0).astype(self.dtype)[:, None]
        logs = self._against(rows, lambda entry: jnp.log(jnp.where(entry == 0, 1, jnp.abs(entry))))
        counts = self._against(rows, lambda entry: jnp.abs(jnp.sign(entry)))
        means = jnp.exp(logs / counts)[:, 0]
        return means.at[: int(self.intercept)].set(1)

    def large_entries(self, scale: Array) -> Array:
        return self._entries().large_entries(scale[int(self.intercept) :])

    def gram(self, weight: Array) -> Array:
        return self.for_gram().total(lambda block, weight, _: block.gram(weight), weight)

    def rotated(self, basis: Array) -> Self:
        return self.replace(basis=basis)

    def for_gram(self) -> Self:
        return self.replace(in_blocks=True)

    def take(self, rows: Array) -> Design:
        return Design(self.values.take(rows), self.centre, self.basis, self.intercept)

    def scan(
        self,
        visit: Callable[[Any, Array, Any], Any],
        weight: Array,
        rows: Any = (),
        *more: Any,
        **named: Any,
    ) -> Any:
        if self.is_read_whole:
            return visit(self, weight, rows)
        size = max(_LEAST_BLOCK_ROWS, _BLOCK_ELEMENTS // max(1, self.n_columns))
        numbers = _RowNumbers(jnp.arange(self.n_rows, dtype=jnp.int32)[:, None], size=size)

        def visit_rows(block: Design, weight: Array, rows: Any) -> Any:
            return visit(self.take(block.values[:, 0]), weight, rows)

        return numbers.scan(visit_rows, weight, rows, *more, **named)

    def _entries(self) -> PartlyFilled:
        matrix = self.values
        if self.centre is None:
            return matrix
        centre = self.centre[matrix.filled_columns]
        return matrix.replace(filled=matrix.filled - centre[None]).finite()

    def _against(self, rows: Array, entrywise: Entrywise) -> Array:
        product = self._entries().contract(rows, entrywise)
        return jnp.concatenate([rows.sum(axis=0)[None], product]) if self.intercept else product


def in_dense_blocks(design: Design) -> Design:
    """The same matrix, for a `scan` whose visitor needs each block's entries written out."""
    return design.replace(in_blocks=True) if isinstance(design, SparseDesign) else design


def curvature_gram(design: Design, curvature: Array, basis: Array | None = None) -> Array:
    """The whole design's `block_gram`, after it is `rotated` by any `basis`."""

    def visit(block: Design, is_new: Array, curvature: Array) -> Array:
        block = block if basis is None else block.rotated(basis)
        return block.block_gram(is_new[:, None, None] * curvature)

    design = design.for_gram() if isinstance(design, SparseDesign) else design
    return design.total(visit, jnp.ones(design.n_rows, design.dtype), curvature)


def absolute_matvec(design: Design, x: Array) -> Array:
    """`|design| @ x`."""
    if isinstance(design, SparseDesign):
        return design.times(x, jnp.abs)
    return jnp.abs(design.dense()) @ x


class _RowNumbers(Design):
    """A column of row numbers, through which a sparse matrix borrows the dense one's `scan`."""

    size: int = static(default=1)

    def _block_rows(self) -> int:
        return self.size
