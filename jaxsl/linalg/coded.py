"""A matrix whose factors are held as one code for each row, and not as indicators."""

import functools
import itertools
from collections.abc import Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.dataset import Columns, overflow_limit, replace_rows, zero_unless_finite
from jaxsl.core.pytree import Axis, Pytree, along, static
from jaxsl.core.schema import Outline
from jaxsl.linalg.padded_rows import Entrywise
from jaxsl.linalg.segments import level_totals
from jaxsl.linalg.sparse import PartlyFilled, SparseColumns
from jaxsl.runtime.limits import check_row_memory

# Below these counts of indicators and of their entries, dense rows are as quick, and share their
# compiled programs with every other small table.
_FEW_INDICATORS = 32
_FEW_ENTRIES = 2**21
# With this many, a Gram matrix is costly however few the rows.
_MANY_INDICATORS = 2048


def is_worth_coding(n_rows: int, n_indicators: int) -> bool:
    is_large = n_indicators > _FEW_INDICATORS and n_rows * n_indicators > _FEW_ENTRIES
    return is_large or n_indicators > _MANY_INDICATORS


class Factor(Pytree):
    """`width` columns, of which a row has at most one: the first for a code of 1, and so on.

    A code of 0 has none, and one past the last is a gap, which reads as NaN. So does the code
    after that, except where it is written out as an average level.

    Attributes:
        values: each row's entry, or None for 1.
    """

    codes: Array
    values: Array | None
    width: int = static()

    needs_newer_generator: ClassVar[bool] = True

    @property
    def is_gap(self) -> Array:
        return self.codes > self.width

    @property
    def is_average(self) -> Array:
        return self.codes == self.width + 2

    def times(self, x: Array, entrywise: Entrywise = jnp.positive) -> Array:
        """(width, K) to (rows, K)."""
        table = jnp.pad(x, ((1, 0), (0, 0)))
        rows = table.at[self.codes].get(mode="fill", wrap_negative_indices=False)
        return rows * self._entries(entrywise, x.dtype)

    def totals(self, rows: Array, entrywise: Entrywise = jnp.positive) -> Array:
        """The transpose's product, with the rows that have no column first: (1 + width, K)."""
        return level_totals(rows * self._entries(entrywise, rows.dtype), self.codes, 1 + self.width)

    def cross(self, other: "Factor", weight: Array) -> Array:
        """The weighted cross-table, likewise: (1 + width, 1 + other.width)."""
        shape = 1 + self.width, 1 + other.width
        for factor in (self, other):
            weight = weight if factor.values is None else weight * factor.values
        cells = self.codes * shape[1] + other.codes
        return level_totals(weight, cells, shape[0] * shape[1]).reshape(shape)

    def largest(self, is_live: Array) -> Array:
        if self.values is None:
            return jnp.sign(self.totals(is_live[:, None])[1:, 0])
        sizes = jnp.abs(self.values) * is_live
        return jnp.zeros(1 + self.width, sizes.dtype).at[self.codes].max(sizes)[1:]

    def written_out(self, dtype: jnp.dtype, average: Array | None = None) -> Array:
        is_on = self.codes[:, None] == jnp.arange(1, 1 + self.width, dtype=self.codes.dtype)[None]
        entries = is_on * self._entries(jnp.positive, dtype)
        entries = jnp.where(self.is_gap[:, None], jnp.nan, entries)
        return (
            entries
            if average is None
            else jnp.where(self.is_average[:, None], average[None], entries)
        )

    def finite(self) -> Self:
        values = None if self.values is None else zero_unless_finite(self.values)
        return self.replace(codes=jnp.where(self.is_gap, 0, self.codes), values=values)

    def _entries(self, entrywise: Entrywise, dtype: jnp.dtype) -> Array:
        return entrywise(jnp.ones((1, 1), dtype) if self.values is None else self.values[:, None])


class CodedMatrix(PartlyFilled):
    """The `filled` columns in order, with each factor's set among them from its `start`.

    Attributes:
        is_redundant: whether the factors are known to be dependent, as absorbed ones are.
    """

    filled: Array
    factors: tuple[Factor, ...]
    starts: tuple[int, ...] = static()
    is_redundant: bool = static(default=False)

    @property
    def n_columns(self) -> int:
        return self.filled.shape[-1] + sum(factor.width for factor in self.factors)

    @property
    def size(self) -> int:
        """The numbers that it holds."""
        return sum(leaf.size for leaf in jax.tree.leaves(self))

    @property
    def spans(self) -> list[slice]:
        pairs = zip(self.starts, self.factors, strict=True)
        return [slice(start, start + factor.width) for start, factor in pairs]

    @property
    def filled_columns(self) -> np.ndarray:
        is_filled = np.ones(self.n_columns, bool)
        for span in self.spans:
            is_filled[span] = False
        return np.flatnonzero(is_filled).astype(np.int32)

    def times(self, x: Array, entrywise: Entrywise = jnp.positive) -> Array:
        pairs = zip(self.factors, self.spans, strict=True)
        parts = (factor.times(x[span], entrywise) for factor, span in pairs)
        return sum(parts, entrywise(self.filled) @ x[self.filled_columns])

    def contract(self, rows: Array, entrywise: Entrywise = jnp.positive) -> Array:
        by_factor = [factor.totals(rows, entrywise)[1:] for factor in self.factors]
        return self.merged((rows.T @ entrywise(self.filled)).T, by_factor)

    def largest(self, is_live: Array) -> Array:
        filled = (jnp.abs(self.filled) * is_live[:, None]).max(axis=0)
        return self.merged(filled, [factor.largest(is_live) for factor in self.factors])

    def large_entries(self, scale: Array) -> Array:
        pairs = zip(self.factors, self.spans, strict=True)
        others = [factor.times(scale[span, None], jnp.abs) for factor, span in pairs]
        return jnp.hstack([jnp.abs(self.filled) * scale[None, self.filled_columns], *others])

    def finite(self) -> Self:
        factors = tuple(factor.finite() for factor in self.factors)
        return self.replace(filled=zero_unless_finite(self.filled), factors=factors)

    def take(self, rows: Array) -> Array:
        return jax.tree.map(lambda column: jnp.asarray(column)[rows], self).written_out()

    def written_out(self, averages: Sequence[Array | None] | None = None) -> Array:
        pairs = itertools.zip_longest(self.factors, averages or ())
        by_factor = [factor.written_out(self.dtype, average) for factor, average in pairs]
        return self.merged(self.filled, by_factor, axis=1)

    def merged(self, filled: Array, by_factor: Sequence[Array], axis: int = 0) -> Array:
        """Parts for the filled columns and for each factor, in the order of the columns."""
        before = itertools.accumulate((factor.width for factor in self.factors), initial=0)
        cuts = [start - count for start, count in zip(self.starts, before, strict=False)]
        first, *runs = jnp.split(filled, cuts, axis)
        pairs = zip(by_factor, runs, strict=True)
        return jnp.concatenate([first, *itertools.chain.from_iterable(pairs)], axis)


class CodedColumns(SparseColumns):
    """`sources` names a frame's columns for a formula, and the others are as in `Table`."""

    values: CodedMatrix = along(Axis.ROWS)  # type: ignore[assignment]
    sources: Outline | None = static(default=None)
    shares: tuple[Array, ...] | None = along(Axis.ROWS, default=None)
    averages: tuple[Array | None, ...] | None = None

    pads_rows: ClassVar[bool] = True

    @classmethod
    def beside(cls, blocks: Sequence[Columns | Factor], n_rows: int, dtype: jnp.dtype) -> Self:
        """Dense blocks and factors, side by side."""
        widths = [b.width if isinstance(b, Factor) else b.shape[1] for b in blocks]
        placed = zip(blocks, itertools.accumulate(widths, initial=0), strict=False)
        starts = tuple(start for block, start in placed if isinstance(block, Factor))
        factors = tuple(block for block in blocks if isinstance(block, Factor))
        dense = [Columns(jnp.zeros((n_rows, 0), dtype), jnp.zeros(0, dtype))]
        dense += [block for block in blocks if isinstance(block, Columns)]
        filled = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=-1), *dense)
        matrix = CodedMatrix(filled.values, factors, starts)
        return cls(matrix, matrix.spread(filled.origin))

    def numbers(self) -> Columns:
        """The columns that are no factor's."""
        return Columns(self.values.filled, self.origin[self.values.filled_columns])

    def written_out(self) -> Columns:
        remedy = "merge rare levels, or fit a linear model straight after the formula"
        check_row_memory("X and its indicators would be {} numbers", self.shape, self, remedy)
        return Columns(self.values.written_out(self.averages), self.origin)

    def dense(self) -> Array:
        return self.written_out().dense()

    def take(self, rows: Array) -> Self:
        values, shares = jax.tree.map(lambda column: column[rows], (self.values, self.shares))
        return self.replace(values=values, shares=shares)

    def mask_deleted_rows(self, weight: Array) -> Self:
        matrix = self.values
        sizes = matrix.times(jnp.ones((matrix.n_columns, 1), self.dtype), jnp.abs)[:, 0]
        return self.replacing((weight == 0) & ~(sizes < overflow_limit(self.dtype)), weight)

    def replacing(self, rows: Array, weight: Array) -> Self:
        """With a live row in place of each of the flagged `rows`."""
        replace = functools.partial(replace_rows, rows, weights=weight)
        return self.replace(values=jax.tree.map(replace, self.values))
