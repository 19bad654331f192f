"""The design of a table with factors, whose Gram matrix is made of cross-tables."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.linalg.coded import CodedMatrix, Factor
from jaxsl.linalg.sparse_design import SparseDesign, in_dense_blocks
from jaxsl.runtime.batching import any_entry
from jaxsl.runtime.precision import epsilon, safe_divide

# A Gram matrix rotated afterwards may lose this share of its digits: under 3 in float32.
_LOST_DIGITS = 0.4


class CodedDesign(SparseDesign):
    """`scan` visits the whole matrix at once, with a basis too, unless it is `in_blocks`."""

    values: CodedMatrix

    @property
    def is_read_whole(self) -> bool:
        return not self.in_blocks

    def for_gram(self) -> Self:
        return self

    def gram(self, weight: Array) -> Array:
        whole = self._gram_with_references(weight)
        places, levels = self._places()
        if self.basis is None:
            return whole[np.ix_(places, places)]
        sizes = jnp.abs(lax.stop_gradient(jnp.diagonal(whole)))
        basis = jnp.zeros((len(whole), self.basis.shape[1]), self.dtype).at[places].set(self.basis)
        for factor, own in zip(self.values.factors, levels, strict=True):
            if self.intercept and factor.values is None:
                # The levels sum to the intercept. Measured from their mean, and not from a rare
                # reference, they give the same scores with nothing to cancel.
                mean = safe_divide(sizes[own], sizes[own].sum()) @ basis[own]
                basis = basis.at[own].add(-mean[None]).at[0].add(mean)
        rotated = basis.T @ whole @ basis
        cancelled = (sizes @ basis**2).max() * epsilon(whole) ** _LOST_DIGITS

        def row_by_row() -> Array:
            return in_dense_blocks(self).total(lambda block, w, _: block.gram(w), weight)

        is_lost = any_entry(lax.stop_gradient(cancelled > jnp.abs(jnp.diagonal(rotated)).max()))
        return lax.cond(is_lost, row_by_row, lambda: rotated)

    def scaled_gram(self, scale: Array, weight: Array) -> Array:
        matrix = self._entries()
        own = scale[int(self.intercept) :]
        limits = jnp.finfo(self.dtype)
        filled = (matrix.filled * own[None, matrix.filled_columns]).clip(limits.min, limits.max)
        others = scale.at[int(self.intercept) + matrix.filled_columns].set(1)
        scaled = self.replace(values=matrix.replace(filled=filled), centre=None)
        return others[:, None] * scaled.gram(weight) * others[None]

    def normal_equations(self, weight: Array, y: Array) -> tuple[Array, Array]:
        return self.gram(weight), self.rmatvec(weight[:, None] * y)

    def group_totals(self, rows: Array, groups: Array, count: int) -> Array:
        matrix = self._entries()
        group = Factor(groups, None, count - 1)

        def for_output(weight: Array) -> Array:
            dense = group.totals(self._leading(matrix) * weight[:, None])
            first = int(self.intercept)
            by_factor = [group.cross(factor, weight)[:, 1:] for factor in matrix.factors]
            totals = jnp.hstack([dense[:, :first], matrix.merged(dense[:, first:], by_factor, 1)])
            return totals if self.basis is None else totals @ self.basis

        return jnp.moveaxis(lax.map(for_output, rows.T), 0, -1)

    def _entries(self) -> CodedMatrix:
        return super()._entries()  # type: ignore[return-value]

    def _leading(self, matrix: CodedMatrix) -> Array:
        return jnp.pad(matrix.filled, ((0, 0), (int(self.intercept), 0)), constant_values=1)

    def _gram_with_references(self, weight: Array) -> Array:
        """Of any intercept, the filled columns, and then every level of each factor."""
        matrix = self._entries()
        factors = matrix.factors
        dense = self._leading(matrix)
        weighted = dense * weight[:, None]
        beside = [factor.totals(weighted) for factor in factors]
        blocks = [[weighted.T @ dense, *(part.T for part in beside)]]
        for place, factor in enumerate(factors):
            if self.intercept and factor.values is None:
                squares = beside[place][:, 0]
            else:
                squares = factor.totals(weight[:, None], jnp.square)[:, 0]
            earlier = [row[1 + place].T for row in blocks]
            later = [factor.cross(other, weight) for other in factors[place + 1 :]]
            blocks.append([*earlier, jnp.diag(squares), *later])
        return jnp.block(blocks)

    def _places(self) -> tuple[np.ndarray, list[slice]]:
        """Where in that matrix each column of the design lies, and each factor's levels."""
        matrix = self.values
        first = int(self.intercept)
        start = first + matrix.filled.shape[1]
        places = np.zeros(self.n_columns, np.int32)
        places[first + matrix.filled_columns] = np.arange(first, start)
        levels = []
        for factor, span in zip(matrix.factors, matrix.spans, strict=True):
            levels.append(slice(start, start + 1 + factor.width))
            places[first:][span] = start + 1 + np.arange(factor.width)
            start += 1 + factor.width
        return places, levels
