"""The Hessian of dense columns beside random effects, with the largest grouping eliminated.

Each row has one level of a grouping, so that grouping's own block D is block diagonal:

    H = [[C, B'], [B, D]]        log det H = log det D + log det (C - B' D^-1 B)

Only the Schur complement is dense, so work and memory are linear in that grouping's levels.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.pytree import Pytree, static
from jaxsl.linalg.basis import SHIFT
from jaxsl.linalg.cholesky import bare_inverse_root, diagonal, inverse_root, plus_diagonal
from jaxsl.linalg.design import Design

# A search inverts often enough to keep OpenBLAS's idle threads spinning throughout.
_MOST_ELIMINATED = 64


class Grouping(Pytree):
    """Each row's level, and the r `values` that multiply the level's r effects.

    Attributes:
        codes: `n_levels` for a row that has no level.
        terms: the widths of the runs of effects that may be correlated.
    """

    codes: Array
    values: Array
    n_levels: int = static()
    terms: tuple[int, ...] = static()

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_levels, sum(self.terms)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def times(self, effects: Array) -> Array:
        rows = effects.at[self.codes].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return jnp.sum(rows * self.values, axis=1)

    def totals(self, rows: Array) -> Array:
        """The transpose's product with (n, m) rows: (levels, r, m)."""
        products = self.values[:, :, None] * rows[:, None]
        return jax.ops.segment_sum(products, self.codes, self.n_levels)

    def cross(self, other: "Grouping", weight: Array) -> Array:
        """The weighted cross-table: (levels, r, other.size)."""
        products = (weight[:, None] * self.values)[:, :, None] * other.values[:, None]
        table = jnp.zeros((*self.shape, *other.shape), weight.dtype)
        return table.at[self.codes, :, other.codes].add(products).reshape(*self.shape, other.size)


class Gram(NamedTuple):
    """C, B as (levels, r, len(C)), and D as (levels, r, r). With no grouping there is only C."""

    corner: Array
    border: Array | None
    blocks: Array | None

    def form(self, vector: Array) -> Array:
        """`vector' H vector`."""
        first = vector[: len(self.corner)]
        value = first @ self.corner @ first
        if self.border is None or self.blocks is None:
            return value
        last = vector[len(first) :].reshape(self.blocks.shape[:2])
        return value + jnp.sum(last * (2 * self.border @ first + _each_times(self.blocks, last)))


def gram_of(dense: Array, groupings: Sequence[Grouping], curvature: Array) -> Gram:
    """For (n, K, K) curvatures. Effects add to the first score, and the last are eliminated."""
    corner = Design(dense).block_gram(curvature)
    if not groupings:
        return Gram(corner, None, None)
    weight = curvature[:, 0, 0]
    weighted = (dense[:, :, None] * curvature[:, None, 0]).reshape(len(dense), len(corner))

    def beside(own: Grouping) -> Array:
        crosses = (own.cross(other, weight) for other in groupings[:-1])
        return jnp.concatenate([own.totals(weighted), *crosses], axis=2)

    *others, last = groupings
    if others:
        below = jnp.concatenate([beside(own).reshape(own.size, -1) for own in others])
        corner = jnp.concatenate([jnp.concatenate([corner, below[:, : len(corner)].T], 1), below])
    return Gram(corner, beside(last), last.totals(weight[:, None] * last.values))


class Scaling(Pytree):
    """Coefficients from coordinates: a factor for each dense one, and a matrix for each level's."""

    dense: Array
    roots: tuple[Array, ...]
    n_levels: tuple[int, ...] = static()

    def split(self, x: Array) -> list[Array]:
        """The dense part of x's first axis, and a (levels, r, ...) part for each grouping in it."""
        parts, start = [x[: len(self.dense)]], len(self.dense)
        for root, count in zip(self.roots, self.n_levels, strict=True):
            if start < len(x):
                parts.append(x[start : (start := start + count * len(root))])
                parts[-1] = parts[-1].reshape(count, len(root), *x.shape[1:])
        return parts

    def times(self, x: Array) -> Array:
        dense, *levels = self.split(x)
        parts = [jnp.expand_dims(self.dense, range(1, x.ndim)) * dense]
        for root, own in zip(self.roots, levels, strict=False):
            parts.append(_each_times(root[None], own).reshape(-1, *x.shape[1:]))
        return jnp.concatenate(parts)

    @property
    def T(self) -> "Scaling":
        return self.replace(roots=tuple(root.T for root in self.roots))


class Inverse(NamedTuple):
    """Of H. `gain` is `D^-1 L'` for the last grouping's root L, and `border` is not scaled."""

    scaling: Scaling
    complement: Array
    log_determinant: Array
    border: Array | None = None
    blocks: Any = None
    gain: Any = None

    def solve(self, vector: Array) -> Array:
        if self.border is None:
            return self.complement @ vector
        size = len(self.complement)
        last = vector[size:].reshape(self.blocks.shape[:2])
        if not size:
            return _each_times(self.blocks, last).ravel()
        passed = jnp.tensordot(_each_times(self.gain.mT, last), self.border, 2)
        first = self.complement @ (vector[:size] - self.scaling.T.times(passed))
        returned = _each_times(self.gain, self.border @ self.scaling.times(first))
        return jnp.concatenate([first, (_each_times(self.blocks, last) - returned).ravel()])

    def variance(self, dense: Array, groupings: Sequence[Grouping]) -> Array:
        """`a' H^-1 a`, for the row a of the scaled design that these one-row parts make."""
        parts = [dense]
        for own in groupings[:-1]:
            is_level = jnp.arange(own.n_levels) == own.codes
            parts.append(jnp.outer(is_level, own.values).ravel())
        row, within = jnp.concatenate(parts), 0.0
        if self.border is not None:
            last = groupings[-1]
            values = last.values * (last.codes < last.n_levels)
            root = self.scaling.roots[-1]
            share = root @ self.blocks[last.codes] @ root.T @ values
            row, within = row - share @ self.border[last.codes], share @ values
        row = self.scaling.T.times(row)
        return within + row @ self.complement @ row


def inverse_of(
    gram: Gram, scaling: Scaling, prior: Array | None, *, for_step: bool = False
) -> Inverse:
    """Of the scaled Gram matrix, plus `prior` on the dense part and the identity on the rest.

    One that is `for_step` is made definite if it is not, and has no derivative.
    """
    corner, border, blocks = gram
    log_determinant = jnp.zeros(())
    eliminated: tuple[Array, ...] = ()
    if border is not None and blocks is not None:
        root = scaling.roots[-1]
        scaled = _each_times(root.T[None], _each_times(root.T[None], blocks).mT)
        inverses, logs = jax.vmap(_inverted)(scaled + np.eye(len(root))[None])
        if not len(corner):
            return Inverse(scaling, corner, logs.sum(), border, inverses)
        gain = _each_times(root[None], inverses).mT
        passed = _each_times(_each_times(root[None], gain), border)
        corner = corner - jnp.tensordot(border, passed, ((0, 1), (0, 1)))
        log_determinant, eliminated = logs.sum(), (border, inverses, gain)
    matrix = scaling.T.times(scaling.T.times(corner).T)
    n_dense = len(scaling.dense)
    matrix = plus_diagonal(matrix, (np.arange(len(matrix)) >= n_dense) * 1.0)
    if prior is not None:
        matrix += lax.pad(prior, 0.0, 2 * [(0, len(matrix) - n_dense, 0)])
    if for_step:
        root = inverse_root(matrix, SHIFT, _MOST_ELIMINATED).root
        complement, log = root.T @ root, jnp.zeros(())
    else:
        complement, log = _inverted(matrix)
    return Inverse(scaling, complement, log_determinant + log, *eliminated)


def _each_times(matrices: Array, x: Array) -> Array:
    """(levels, r, r) times (levels, r, ...). A sum of products fuses, and tiny matrices do not."""
    matrices = jnp.expand_dims(matrices, range(3, x.ndim + 1))
    return sum(matrices[:, :, k] * x[:, None, k] for k in range(x.shape[1]))  # type: ignore[return-value]


@jax.custom_jvp
def _inverted(matrix: Array) -> tuple[Array, Array]:
    """The inverse and the log determinant, whose derivatives need no second factorisation."""
    if len(matrix) == 1:
        return 1 / matrix, jnp.log(matrix[0, 0])
    root = bare_inverse_root(matrix, _MOST_ELIMINATED).root
    return root.T @ root, -2 * jnp.log(diagonal(root)).sum()


@_inverted.defjvp
def _inverted_jvp(primals: Any, tangents: Any) -> Any:
    inverse, log = _inverted(*primals)
    return (inverse, log), (-inverse @ tangents[0] @ inverse, jnp.sum(inverse * tangents[0]))
