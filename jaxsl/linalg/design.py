"""The design matrix, which is never copied: it is centred a block of rows at a time."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.pytree import static
from jaxsl.linalg.blocked import BlockedMatrix
from jaxsl.linalg.doubled import Doubled
from jaxsl.linalg.segments import segment_totals
from jaxsl.runtime.placement import on_cpu
from jaxsl.runtime.precision import dot, where
from jaxsl.runtime.shards import count_shards
from jaxsl.runtime.tiles import Block, sum_blocks

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

_MAX_CENTRED_ELEMENTS = 2**24
# One core reads a block this small from its own cache. Two that share a longer one gain a tenth,
# or take three times as long if they have no cache in common.
_CPU_VECTOR_BLOCK_ELEMENTS = 7 * 2**13
# The Gram matrix of a few long columns takes half the time in runs of rows that stay in cache.
_THIN_COLUMNS = 48
_RUN_ROWS = 1024
_SYMMETRIC_COLUMNS = 96


class Design(BlockedMatrix):
    """The matrix `[1, values - centre] @ basis`, each part but `values` optional.

    With a centre, entries that are not finite read as zero. Only deleted rows hold them, and
    one NaN would spread through any product, whatever its weight. Each block takes the precision
    of the centre, which may be more than the values have. A column that `is_blank` reads as zero.
    """

    centre: Float[Array, "features"] | None = None
    basis: Float[Array, "columns columns"] | None = None
    intercept: bool = static(default=False)
    is_blank: Bool[Array, "features"] | None = None
    # Whether blocks are cleared by their weights: quicker, but a batch of weights would copy them.
    clears_deleted: bool = static(default=False)

    @property
    def n_columns(self) -> int:
        return self.values.shape[1] + self.intercept

    @property
    def dtype(self) -> jnp.dtype:
        return self.values.dtype if self.centre is None else self.centre.dtype

    def widened(self) -> Self:
        """The same matrix, read in float64."""
        centre = jnp.zeros(self.values.shape[1]) if self.centre is None else self.centre
        centre, basis = jax.tree.map(lambda part: part.astype(jnp.float64), (centre, self.basis))
        return self.replace(centre=centre, basis=basis)

    def dense(self) -> Float[Array, "rows columns"]:
        matrix = self._centred()
        if self.intercept:
            matrix = lax.pad(matrix, matrix.dtype.type(1), ((0, 0, 0), (1, 0, 0)))
        return matrix if self.basis is None else matrix @ self.basis

    def exact(self) -> Doubled:
        """`dense()` with what centring rounded off, for a design that has no basis."""
        high = self.dense()
        if self.centre is None:
            return Doubled.of(high)
        low = Doubled.of(self.values, -self.centre[None]).low
        low = where(jnp.isfinite(low) & (high[:, int(self.intercept) :] != 0), low, 0)
        return Doubled(high, jnp.pad(low, ((0, 0), (int(self.intercept), 0))))

    def matvec(self, x: Float[Array, "columns K"]) -> Float[Array, "rows K"]:
        if self.basis is not None:
            return Design(self.dense()).matvec(x)
        # With x on the left, a batch of them stays the leading axis and needs no transposing.
        own = x[int(self.intercept) :]
        product = dot(self._blanked(own), self._centred(blanks=False), (0, 1)).T
        return x[:1] + product if self.intercept else product

    def rmatvec(self, rows: Float[Array, "rows K"]) -> Float[Array, "columns K"]:
        if self.basis is not None:
            return (rows.T @ self.dense()).T
        return self._contract(rows, self._centred(blanks=False))

    def absolute_moment(
        self, weight: Float[Array, "rows K"], power: float
    ) -> Float[Array, "columns K"]:
        """The sum of `weight * |entry|**power` down each column."""
        return self._contract(weight, _capped(jnp.abs(self._centred(blanks=False)) ** power))

    def largest_entries(self, weight: Float[Array, "rows"]) -> Float[Array, "columns"]:
        """Each column's largest magnitude on the rows of positive weight."""
        if not self.is_one_block and self.basis is None and on_cpu():
            design = self.for_gram().for_gradients()
            maxima, _ = design.scan(
                lambda block, _, live: (block.partial_maxima(live), ()),
                weight,
                jnp.sign(weight),
                merged_maxima,
            )
            return self.largest_of(maxima)

        def of_block(block: Design, weight: Array, _: Any) -> tuple[Array, Any]:
            entries = block._centred() if self.basis is None else block.dense()
            return where(weight[:, None] > 0, jnp.abs(entries), 0).max(axis=0), ()

        return self._with_ones(self.for_gram().scan(of_block, weight, combine=jnp.maximum)[0])

    def partial_maxima(self, live: Float[Array, "rows"]) -> Float[Array, "eighth features"]:
        """Elementwise, over eighths of a block: a CPU is slow to reduce down each column."""

        def sizes(rows: slice) -> Array:
            values = self.values[rows]
            entries = values if self.centre is None else values - self.centre[None]
            return jnp.abs(entries) * live[rows, None]

        size = -(-len(live) // 8)
        starts = (min(part * size, len(live) - size) for part in range(8))
        parts = (sizes(slice(start, start + size)) for start in starts)
        return functools.reduce(_larger, parts, jnp.zeros((), self.dtype))

    def largest_of(self, maxima: Float[Array, "eighth features"]) -> Float[Array, "columns"]:
        """`largest_entries`, from the `merged_maxima` of all the blocks."""
        return self._with_ones(self._blanked(maxima.max(axis=0)[:, None])[:, 0])

    def geometric_means(self, weight: Float[Array, "rows"]) -> Float[Array, "columns"]:
        """Of each column's magnitudes on the rows of positive weight, zeros aside, or else NaN."""

        def visit(block: Design, weight: Array, _: Any) -> tuple[Array, Array]:
            entries = jnp.abs(block.dense()) * jnp.sign(weight)[:, None]
            counts = jnp.sign(entries)
            return jnp.log(entries + (1 - counts)).sum(axis=0), counts.sum(axis=0)

        return jnp.exp(jnp.divide(*self.total(visit, weight)))

    def large_entries(self, scale: Array) -> Array:
        """For each row of a block, some of `|entry| * scale`, with its largest two among them."""
        return jnp.abs(self.dense()) * scale[None]

    def gram(self, weight: Float[Array, "rows"]) -> Float[Array, "columns columns"]:
        """`X' diag(weight) X`."""
        matrix = self._centred() if self.basis is None else self.dense()
        gram = (matrix * weight[:, None]).T @ matrix
        if self.basis is not None or not self.intercept:
            return gram
        return _bordered(gram, weight @ matrix, weight.sum())

    def scaled_gram(self, scale: Array, weight: Array) -> Array:
        """`gram` on columns times `scale`, with no basis and no derivative in `weight`."""
        root = jnp.sqrt(weight)
        first = int(self.intercept)
        matrix = _capped(self._centred() * scale[None, first:]) * root[:, None]
        gram = matrix.T @ matrix
        ones = scale[0] * root
        return _bordered(gram, ones @ matrix, ones @ ones) if self.intercept else gram

    def normal_equations(self, weight: Array, y: Array) -> tuple[Array, Array]:
        """`X' W X` and `X' W y`, with no basis. y must be finite on every row."""
        root = jnp.sqrt(weight)[:, None]
        # Two cores that each take a half share no operand, which saves up to a fifth of the time.
        is_halved = on_cpu() and len(y) % 2 == 0 and len(y) >= 8 * max(128, self.n_columns)
        parts = (2, len(y) // 2) if is_halved else (1, len(y))
        matrix = (self._centred() * root).reshape(*parts, self.values.shape[1])
        gram = _gram_of_parts(matrix)
        if y.shape[1] >= self.n_columns:  # It is then X that is cheaper to copy.
            weighted = self.dense() * weight[:, None]
            sums, moments = weighted.sum(axis=0), weighted.T @ y
        else:
            # Two rows or more, on the left, make the quickest product.
            beside = jnp.concatenate([root.T, (y * root).T])
            both = _summed(jnp.einsum("khn,hnj->hkj", beside.reshape(-1, *parts), matrix))
            both = jnp.hstack([beside @ root, both]) if self.intercept else both
            sums, moments = both[0], both[1:].T
        return _bordered(gram, sums[1:], sums[0]) if self.intercept else gram, moments

    def block_gram(self, weight: Float[Array, "rows K K"]) -> Float[Array, "columns*K columns*K"]:
        """The sum of `kron(outer(x, x), weight)` over rows, for a (K, K) weight on each."""
        n_outputs = weight.shape[1]
        if n_outputs == 1:
            return self.gram(weight[:, 0, 0])
        by_output = lax.map(jax.vmap(self.gram), jnp.moveaxis(weight, 0, -1))
        return by_output.transpose(2, 0, 3, 1).reshape(2 * (self.n_columns * n_outputs,))

    def group_totals(self, rows: Array, groups: Array, count: int) -> Array:
        """`rmatvec(rows)` for each group of rows: (count, columns, K)."""
        return segment_totals(self.dense()[:, :, None] * rows[:, None], groups, count)

    def rotated(self, basis: Array) -> Design:
        """A block times `basis`, multiplied out once for all the products that follow."""
        return Design(self.dense() @ basis)

    def for_one_vector(self) -> Self:
        """The same matrix, read in the blocks that suit a CPU's products with a single vector."""
        n_rows = 8 * max(1, _CPU_VECTOR_BLOCK_ELEMENTS // (8 * self.n_columns))
        return self.in_blocks_of(n_rows).replace(clears_deleted=True)

    def take(self, rows: Array) -> Design:
        return self.replace(values=self.values[rows])

    def at(self, block: Block, weight: Array) -> tuple[Self, Array]:
        rows, weight = super().at(block, weight)
        if not self.clears_deleted or self.centre is None or self.basis is not None:
            return rows, weight
        # With one `where`, JAX 0.10 centres again within each product, at a third of the speed.
        is_live = weight[:, None] > 0
        centred = where(is_live, rows.values, 0) - where(is_live, self.centre[None], 0)
        return self.replace(values=centred, centre=None), weight

    def cached(self) -> Design:
        """The same matrix, written out if it is a single block and so costs little memory."""
        if not self.is_one_block:
            return self
        if self.basis is not None or not self.intercept:
            return ByColumn(self.dense().T)
        # To pad and then transpose takes twice as long.
        ones = jnp.ones((1, self.n_rows), self.dtype)
        return ByColumn(jnp.concatenate([ones, self._centred().T]))

    def for_many_products(self) -> Design:
        """The same matrix, centred once and read whole, if a copy costs little memory."""
        if type(self) is not Design or self.basis is not None:
            return self
        if self.values.size > _MAX_CENTRED_ELEMENTS or count_shards(self.values) > 1:
            return self
        return ByColumn(self._centred().T, intercept=self.intercept, by_row=self)

    def _with_ones(self, largest: Array) -> Array:
        return jnp.pad(largest, (self.n_columns - len(largest), 0), constant_values=1)

    def _centred(self, blanks: bool = True) -> Array:
        is_blank = self.is_blank if blanks else None
        if self.centre is None:
            return self.values if is_blank is None else where(is_blank[None], 0, self.values)
        return _centred(self.values, self.centre, is_blank)

    def _blanked(self, x: Array) -> Array:
        """A product with a vector is quicker if the vector has the blanks."""
        return x if self.is_blank is None else where(self.is_blank[:, None], 0, x)

    def _contract(self, rows: Array, matrix: Array) -> Array:
        product = self._blanked(dot(rows, matrix, (0, 0)).T)
        return jnp.concatenate([rows.sum(axis=0)[None], product]) if self.intercept else product


class ByColumn(Design):
    """One block, written out with `values` transposed: products on a few columns run faster so.

    Attributes:
        by_row: the same matrix as it was, since to take rows from this one would copy it all.
    """

    by_row: Design | None = None

    @property
    def n_rows(self) -> int:
        return self.values.shape[1]

    @property
    def n_columns(self) -> int:
        return self.values.shape[0] + self.intercept

    @property
    def is_one_block(self) -> bool:
        return True

    def matvec(self, x: Array) -> Array:
        product = dot(x[int(self.intercept) :], self.values, (0, 0)).T
        return x[:1] + product if self.intercept else product

    def rmatvec(self, rows: Array) -> Array:
        return self._contract(rows, self.values)

    def absolute_moment(self, weight: Array, power: float) -> Array:
        return self._contract(weight, _capped(jnp.abs(self.values) ** power))

    def take(self, rows: Array) -> Design:
        return (self.by_row or Design(self.values.T)).take(rows)

    def gram(self, weight: Array) -> Array:
        if self.intercept:
            return super().gram(weight)

        def of_run(values: Array, weight: Array) -> Array:
            return jnp.einsum("in,jn->ij", values * weight[None], values)

        is_thin = self.n_columns <= _THIN_COLUMNS and self.n_rows >= 16 * _RUN_ROWS
        if not is_thin or not on_cpu() or count_shards(self.values.T) > 1:
            return of_run(self.values, weight)

        def of_block(block: Block) -> Array:
            values, own = block.of((self.values, weight), axis=-1)
            return of_run(values, where(block.is_new, own, 0))

        return sum_blocks(of_block, self.n_rows, _RUN_ROWS)

    def rotated(self, basis: Array) -> ByColumn:
        return ByColumn(basis.T @ (self.dense().T if self.intercept else self.values))

    def _contract(self, rows: Array, matrix: Array) -> Array:
        product = dot(matrix, rows, (1, 0))
        return jnp.concatenate([rows.sum(axis=0)[None], product]) if self.intercept else product

    def _centred(self, blanks: bool = True) -> Array:
        return self.values.T


def merged_maxima(old: Array, new: Array) -> Array:
    # Reversed, it cannot be updated in place, which JAX 0.10 does a number at a time.
    return _larger(old[::-1], new)


def _larger(old: Array, new: Array) -> Array:
    return where(new > old, new, old)  # A deleted row's NaN is never the larger.


@jax.jit
def _centred(values: Array, centre: Array, is_blank: Array | None) -> Array:
    is_read = jnp.isfinite(values)
    is_read = is_read if is_blank is None else is_read & ~is_blank[None]
    return where(is_read, values - centre[None], 0)


def _gram_of_parts(matrix: Float[Array, "parts rows columns"]) -> Array:
    def product(left: Array, right: Array) -> Array:
        return _summed(jnp.einsum("hni,hnj->hij", left, right))

    n_parts, _, width = matrix.shape
    if n_parts == 1 or width < _SYMMETRIC_COLUMNS:
        return product(matrix, matrix)
    # The lower left quarter is the upper right one, transposed.
    half = width // 2
    top, right = product(matrix[..., :half], matrix), matrix[..., half:]
    return jnp.block([[top], [top[:, half:].T, product(right, right)]])


def _summed(parts: Array) -> Array:
    """Fused with a product, this sum makes JAX 0.12 share out the work badly."""
    return lax.optimization_barrier(parts).sum(axis=0)


def _bordered(gram: Array, border: Array, corner: Array) -> Array:
    """With the intercept's row and column. To write out its ones would copy the block again."""
    top = jnp.concatenate([corner[None], border])
    return jnp.concatenate([top[None], jnp.concatenate([border[:, None], gram], axis=1)])


def _capped(matrix: Array) -> Array:
    """Finite, so that a row of zero weight adds zero."""
    return lax.clamp(jnp.finfo(matrix.dtype).min, matrix, jnp.finfo(matrix.dtype).max)
