"""A sparse X, once it has been checked and laid out."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from jaxsl.core.dataset import Columns, overflow_limit, replace_rows, zero_unless_finite
from jaxsl.core.pytree import Pytree, static
from jaxsl.linalg.padded_rows import Entrywise, PaddedRows

NEEDS_DENSE = "This needs dense input, and X is sparse; pass X.toarray()."


class SparseMatrix(Pytree):
    """The columns that are mostly filled, written out, and the entries of the others.

    Only a filled column can be far from zero, so only those ever need centring.

    Attributes:
        filled: (n, m) values of the columns numbered `filled_columns`.
        by_column: None for rows that are only to be scored.
        faults: by row, any entries that are not finite, which the other two layouts hold as zero.
    """

    filled: Array
    filled_columns: Array
    by_row: PaddedRows
    by_column: PaddedRows | None
    faults: PaddedRows | None
    n_columns: int = static()

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.filled.shape[:-1], self.n_columns

    @property
    def dtype(self) -> jnp.dtype:
        return self.filled.dtype

    def __matmul__(self, x: Array) -> Array:
        return self.times(x[:, None])[:, 0] if x.ndim == 1 else self.times(x)

    def times(self, x: Array, entrywise: Entrywise = jnp.positive) -> Array:
        """(d, K) to (n, K)."""
        product = self.by_row.times(x, entrywise) + entrywise(self.filled) @ x[self.filled_columns]
        return product if self.faults is None else product + self.faults.times(x, entrywise)

    def contract(self, rows: Array, entrywise: Entrywise = jnp.positive) -> Array:
        """The transpose's product, for a matrix that is `finite`: (n, K) to (d, K)."""
        product = self.columns.times(rows, entrywise)
        filled = rows.T @ entrywise(self.filled)
        return product.at[self.filled_columns].set(filled.T)

    @property
    def columns(self) -> PaddedRows:
        assert self.by_column is not None, "These rows were laid out to be scored, not fitted."
        return self.by_column

    def finite(self) -> Self:
        """With zero for each entry that is not finite."""
        return self.replace(filled=zero_unless_finite(self.filled), faults=None)

    def take(self, rows: Array) -> Array:
        """A few rows, as a dense matrix."""
        entries = self.by_row.written_out(rows, self.n_columns)
        if self.faults is not None:
            entries += self.faults.written_out(rows, self.n_columns)
        return entries.at[:, self.filled_columns].set(self.filled[rows])

    def spread(self, by_filled_column: Array) -> Array:
        """One number for each column, zero on those that are not filled."""
        return jnp.zeros(self.n_columns, self.dtype).at[self.filled_columns].set(by_filled_column)


class SparseColumns(Columns):
    """The matrix `values + origin`, where only filled columns have an origin."""

    values: SparseMatrix  # type: ignore[assignment]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"SparseColumns(shape={self.shape}, dtype={self.dtype})"

    def dense(self) -> Array:
        raise TypeError(NEEDS_DENSE)

    def relative_to(self, row: Columns) -> Array:
        raise TypeError(NEEDS_DENSE)

    def product_from(self, row: Columns, coef: Array) -> Array:
        matrix = self.values
        chosen = self.values.filled_columns
        filled = Columns(matrix.filled, self.origin[chosen])
        centred = filled.relative_to(Columns(row.values[chosen], row.origin[chosen]))
        elsewhere = (row.values + row.origin).at[chosen].set(0)
        return matrix.replace(filled=centred) @ coef - (elsewhere @ coef)[None]

    def finite(self) -> Self:
        return self.replace(values=self.values.finite())

    def take(self, rows: Array) -> Columns:
        return Columns(self.values.take(rows), self.origin)

    def mask_deleted_rows(self, weight: Array) -> Self:
        """For scoring alone."""
        matrix = self.values
        sizes = matrix.times(jnp.ones((matrix.n_columns, 1), self.dtype), jnp.abs)[:, 0]
        overflows = (weight == 0) & ~(sizes < overflow_limit(self.dtype))
        mask = matrix.replace(
            filled=replace_rows(overflows, matrix.filled, weight),
            by_row=matrix.by_row.without(overflows),
            by_column=None,
            faults=None if matrix.faults is None else matrix.faults.without(overflows),
        )
        return self.replace(values=mask)
