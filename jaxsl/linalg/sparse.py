"""A sparse X, once it has been checked and laid out."""

from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from jaxsl.core.dataset import Columns, overflow_limit, replace_rows, zero_unless_finite
from jaxsl.core.pytree import Pytree, static
from jaxsl.linalg.padded_rows import Entrywise, PaddedRows

NEEDS_DENSE = "This needs dense input, and X is sparse; pass X.toarray()."


class PartlyFilled(Pytree):
    """The columns that are mostly filled, written out, and the others in some shorter form.

    Only a filled column can be far from zero, so only those ever need centring.
    """

    if TYPE_CHECKING:  # Subclasses declare them.

        @property
        def filled(self) -> Array:
            """(n, m) values of the columns numbered `filled_columns`."""

        @property
        def filled_columns(self) -> Any: ...

        @property
        def n_columns(self) -> int: ...

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.filled.shape[:-1], self.n_columns

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> jnp.dtype:
        return self.filled.dtype

    def __matmul__(self, x: Array) -> Array:
        return self.times(x[:, None])[:, 0] if x.ndim == 1 else self.times(x)

    def spread(self, by_filled_column: Array) -> Array:
        """One number for each column, zero on those that are not filled."""
        return jnp.zeros(self.n_columns, self.dtype).at[self.filled_columns].set(by_filled_column)

    def times(self, x: Array, entrywise: Entrywise = jnp.positive) -> Array:
        """(d, K) to (n, K)."""
        raise NotImplementedError

    def contract(self, rows: Array, entrywise: Entrywise = jnp.positive) -> Array:
        """The transpose's product, for a matrix that is `finite`: (n, K) to (d, K)."""
        raise NotImplementedError

    def largest(self, is_live: Array) -> Array:
        """Each column's largest magnitude, on the rows that are 1 and not 0 in `is_live`."""
        raise NotImplementedError

    def large_entries(self, scale: Array) -> Array:
        """For each row, some of `|entry| * scale`, with its largest two among them."""
        raise NotImplementedError

    def finite(self) -> Self:
        """With zero for each entry that is not finite."""
        raise NotImplementedError

    def take(self, rows: Array) -> Array:
        """A few rows, as a dense matrix."""
        raise NotImplementedError


class SparseMatrix(PartlyFilled):
    """The entries of the columns that are not filled are listed, by row and by column.

    Attributes:
        by_column: None for rows that are only to be scored.
        faults: by row, any entries that are not finite, which the other two layouts hold as zero.
    """

    filled: Array
    filled_columns: Array
    by_row: PaddedRows
    by_column: PaddedRows | None
    faults: PaddedRows | None
    n_columns: int = static()

    def times(self, x: Array, entrywise: Entrywise = jnp.positive) -> Array:
        product = self.by_row.times(x, entrywise) + entrywise(self.filled) @ x[self.filled_columns]
        return product if self.faults is None else product + self.faults.times(x, entrywise)

    def contract(self, rows: Array, entrywise: Entrywise = jnp.positive) -> Array:
        product = self.columns.times(rows, entrywise)
        filled = rows.T @ entrywise(self.filled)
        return product.at[self.filled_columns].set(filled.T)

    @property
    def columns(self) -> PaddedRows:
        assert self.by_column is not None, "These rows were laid out to be scored, not fitted."
        return self.by_column

    def finite(self) -> Self:
        return self.replace(filled=zero_unless_finite(self.filled), faults=None)

    def take(self, rows: Array) -> Array:
        entries = self.by_row.written_out(rows, self.n_columns)
        if self.faults is not None:
            entries += self.faults.written_out(rows, self.n_columns)
        return entries.at[:, self.filled_columns].set(self.filled[rows])

    def largest(self, is_live: Array) -> Array:
        filled = self.spread((jnp.abs(self.filled) * is_live[:, None]).max(axis=0))
        return jnp.maximum(self.columns.largest(is_live), filled)

    def large_entries(self, scale: Array) -> Array:
        filled = jnp.abs(self.filled) * scale[None, self.filled_columns]
        return jnp.hstack([filled, self.by_row.two_largest(scale)])


class SparseColumns(Columns):
    """The matrix `values + origin`, where only filled columns have an origin."""

    values: SparseMatrix  # type: ignore[assignment]

    pads_rows: ClassVar[bool] = False
    pads_columns: ClassVar[bool] = False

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
