"""Prepared data: checked, encoded and traceable."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.pytree import Axis, Pytree, along, static
from jaxsl.core.schema import Term
from jaxsl.runtime.limits import check_row_memory
from jaxsl.runtime.shards import row_at
from jaxsl.runtime.tracing import is_open


class Columns(Pytree):
    """The matrix `values + origin`, kept apart so that float32 holds off-centre columns."""

    values: Array = along(Axis.ROWS, Axis.COLUMNS)
    origin: Array = along(Axis.COLUMNS)

    pads_rows: ClassVar[bool] = True
    pads_columns: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> jnp.dtype:
        return self.values.dtype

    def numbers(self) -> "Columns":
        """Without any factors that are held as codes."""
        return self

    def dense(self) -> Array:
        return self.values + self.origin[None]

    def relative_to(self, row: "Columns") -> Array:
        """The rows less one `row`, taken in the order that keeps their digits."""
        return self.values + (self.origin - row.origin)[None] - row.values[None]

    def product_from(self, row: "Columns", coef: Array) -> Array:
        """`relative_to(row) @ coef`."""
        # With `coef` on the left, a batch of them stays the leading axis and needs no transposing.
        return (coef.T @ self.relative_to(row).T).T

    def finite(self) -> "Columns":
        return self.replace(values=zero_unless_finite(self.values))

    def take(self, rows: Array) -> "Columns":
        return self.replace(values=self.values[rows])

    def without_deleted_rows(self, weight: Array) -> "Columns":
        """With a live row in place of each deleted one, for what a fit is to keep."""
        return self.replace(values=replace_rows(weight == 0, self.values, weight))

    def mask_deleted_rows(self, weight: Array) -> "Columns":
        """With a live row in place of each deleted one that could put NaN in a derivative."""
        work = "This model would copy all {} of X"
        check_row_memory(work, self.shape, self.values, "use fewer rows", varies_with=weight)
        is_moderate = jnp.abs(self.values) < overflow_limit(self.dtype)
        overflows = (weight == 0) & ~is_moderate.reshape(len(weight), -1).all(axis=1)
        return self.replace(values=replace_rows(overflows, self.values, weight))


class Dataset(Pytree):
    """Training rows. A row of zero weight may hold anything, NaN included.

    Attributes:
        y: the response; or each row's position in the classes (-1 if it has none); or a table with
            a column for each class.
        y_remainder: what rounding took off a response.
        weight: the user's weights; None is a weight of one on every row.
        valid: False where traced input broke a rule that concrete input raises for.
        n_classes: None for a regression.
        terms: those of X's columns, for a model that `reads_terms`.
        has_precisions: whether a row is one observation whatever its weight. It is set only for a
            model that `estimates_variances`.
    """

    X: Columns = along()
    y: Array = along(Axis.ROWS)
    y_remainder: Array | None = along(Axis.ROWS)
    weight: Array | None = along(Axis.ROWS, fill=0)
    offset: Array | None = along(Axis.ROWS)
    valid: Array
    n_classes: int | None = static(default=None)
    terms: tuple[Term, ...] | None = static(default=None)
    has_precisions: bool = static(default=False)

    @property
    def normalised_weights(self) -> Array:
        """The weights, scaled to sum to one."""
        if self.weight is None:
            return jnp.full(len(self.y), 1 / len(self.y), self.X.dtype)
        return normalised(self.weight)

    @property
    def row_weights(self) -> Array:
        """The user's weights, or ones."""
        return jnp.ones(len(self.y), self.X.dtype) if self.weight is None else self.weight

    @property
    def counts(self) -> Array:
        """How many observations each row is."""
        return jnp.sign(self.row_weights) if self.has_precisions else self.row_weights

    @property
    def total_weight(self) -> Array:
        return jnp.asarray(len(self.y) if self.weight is None else self.weight.sum(), self.X.dtype)

    def take(self, rows: Any) -> "Dataset":
        by_row = self.y, self.y_remainder, self.weight, self.offset
        y, remainder, weight, offset = jax.tree.map(lambda array: array[rows], by_row)
        return self.replace(
            X=self.X.take(rows), y=y, y_remainder=remainder, weight=weight, offset=offset
        )

    def mask_deleted_rows(self) -> Columns:
        """X with nothing in its deleted rows that could put NaN in a derivative."""
        return self.X if self.weight is None else self.X.mask_deleted_rows(self.weight)


def normalised(weights: Array) -> Array:
    relative = weights / lax.stop_gradient(weights.max())
    return relative / relative.sum()


def overflow_limit(dtype: jnp.dtype) -> float:
    return jnp.finfo(dtype).max ** 0.25


def zero_unless_finite(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, 0)


def add_offset(scores: Array, offset: Array | None) -> Array:
    """Add an offset that has one number for each row, or one for each score."""
    if offset is None:
        return scores
    if offset.ndim > 1 and offset.shape != scores.shape:
        raise ValueError(f"offset has shape {offset.shape}, but the scores have {scores.shape}.")
    return scores + jnp.expand_dims(offset, range(offset.ndim, scores.ndim))


def heaviest_row(weights: Array) -> Array:
    """`argmax`, which on a long vector takes a CPU ten times as long as these two reductions."""
    if is_open(weights.size) or weights.size < 2**16:
        return jnp.argmax(weights)
    rows = jnp.arange(len(weights))
    return jnp.where(weights == weights.max(), rows, len(weights) - 1).min()


def replace_rows(unusable: Array, array: Array, weights: Array) -> Array:
    """Put a copy of a live row, which is sure to be harmless, in place of each unusable one."""
    stand_in = lax.stop_gradient(row_at(array, heaviest_row(weights)))
    return jnp.where(jnp.expand_dims(unusable, range(1, array.ndim)), stand_in[None], array)
