"""Coordinates in which a design is well conditioned, and the rank that they reveal.

With `G = X' W X + diag(ridge)`, a whitener T has `T' G T = I`. Most designs get it from Cholesky's
factor of G. The others get `T = V / sqrt(values)` from G's eigenvectors, in float64, where a Gram
matrix still holds every digit of float32 columns.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.pytree import Pytree
from jaxsl.linalg.cholesky import bare_inverse_root, equilibrate, inverse_root, plus_diagonal
from jaxsl.linalg.design import Design
from jaxsl.runtime.fallback import fallback
from jaxsl.runtime.float64 import in_float64
from jaxsl.runtime.precision import epsilon, safe_divide, tiny, where

# Up to this variance inflation, scaling the columns is enough: a Gram matrix costs two digits.
_BENIGN_INFLATION = 100.0
# A combination of unit columns that cancels to this many roundings counts as zero. Float64 columns
# have no spare digits in which to see that, and R's glm draws the line at 1e-11.
RANK_ROUNDINGS = 16
_LEAST_SINGULAR_VALUE = 1e-12
# It makes a singular Gram matrix definite in float64.
SHIFT = 1e-14


class Basis(Pytree):
    """Coefficients are `matrix @ u` for coordinates `u = inverse @ coefficients`.

    Attributes:
        matrix: its columns are directions; those that nothing determines are zero.
        whitener: like `matrix`, but always to orthonormal columns, so that
            `whitener @ whitener.T` inverts the penalised Gram matrix.
        kept: which directions are determined.
    """

    matrix: Array
    inverse: Array
    whitener: Array
    kept: Array

    @property
    def rank(self) -> Array:
        return self.kept.sum(dtype=jnp.int32)

    @property
    def log_volume(self) -> Array:
        """log |det whitener|, or zero where that is singular."""
        return where(self.kept.all(), jnp.linalg.slogdet(self.whitener)[1], 0)

    def to_white(self, x: Array) -> Array:
        """The `u` for which `whitener @ u` fits the data as `x` does."""
        return jnp.linalg.solve(self.inverse @ self.whitener + self._dropped(), self.inverse @ x)

    def white_penalty(self, ridge: Array) -> Array:
        """`diag(ridge)` in whitened coordinates, and 1 on each dropped one to keep sums regular."""
        return self.whitener.T @ (ridge[:, None] * self.whitener) + self._dropped()

    def _dropped(self) -> Array:
        return jnp.diag(~self.kept).astype(self.matrix.dtype)


def column_scales(design: Design, weight: Array, ridge: Array) -> Array:
    """Reciprocal column sizes, from magnitudes: squares would overflow in extreme units."""
    size = design.total(lambda block, w, _: block.absolute_moment(w[:, None], 1), weight)
    return safe_divide(1.0, size[:, 0] + jnp.sqrt(ridge))


def find_basis(design: Design, weight: Array, ridge: Array) -> Basis:
    """Find a basis for `X' diag(weight) X + diag(ridge)`.

    Where that is singular, the basis spans the solutions whose coefficients, the intercept
    apart, have the least norm.
    """
    ones = jnp.ones_like(ridge)
    gram = design.for_gram().total(lambda block, w, _: block.scaled_gram(ones, w), weight)
    scaled, is_regular = cholesky_basis(gram, ridge)
    eps = epsilon(design.values)

    def in_full(design: Design, weight: Array, ridge: Array) -> Basis:
        return _eigenbasis(
            design, weight, ridge, _usual_scale(design, weight), eps, design.intercept
        )

    arguments = design.for_gram(), weight, ridge
    return fallback(
        ~is_regular, lambda: in_float64(in_full, *arguments, dtype=design.dtype), scaled
    )


def cholesky_basis(gram: Array, ridge: Array, most_alone: int = 0) -> tuple[Basis, Array]:
    """A basis that only scales the columns, and whether they are regular enough for that."""
    factor = bare_inverse_root(plus_diagonal(gram, ridge), most_alone)
    has_digits = factor.diagonal.min() > tiny(gram) / epsilon(gram)
    is_regular = has_digits & (factor.inflation <= _BENIGN_INFLATION)
    sizes = jnp.sqrt(factor.diagonal)
    kept = jnp.ones(len(gram), bool)
    basis = Basis(jnp.diag(1 / sizes), jnp.diag(sizes), factor.root.T, kept)
    return basis, is_regular


class RowSpace(NamedTuple):
    """The directions that the rows and the ridge determine, however far out some rows lie.

    Attributes:
        basis: it whitens the rows once those of high leverage have been cut to a usual length.
        scale: what makes each column's usual entry one.
        lengths: of each row, on columns so scaled.
    """

    basis: Basis
    scale: Array
    lengths: Array


def row_space(
    design: Design, weight: Array, ridge: Array, eps: float, n_free: int | None
) -> RowSpace:
    """For a design that is read in float64, and whose entries were rounded to `eps`.

    The directions are those of least norm in all but the first `n_free` coefficients. If that is
    None they are any that serve, and the basis has no inverse.
    """
    scale = _usual_scale(design, weight)

    def measure(block: Design) -> tuple[Array, Array]:
        entries = block.large_entries(scale)
        return entries.sum(axis=1), entries.max(axis=1)

    lengths, largest = design.per_row(measure)
    # A row that is far out in two columns makes them look alike. One column is simply rescaled.
    excess = jnp.maximum((lengths - largest) / design.n_columns, 1)
    basis = _eigenbasis(design, weight / excess**2, ridge, scale, eps, n_free)
    return RowSpace(basis, scale, lengths)


def whitened(basis: Basis, design: Design, weight: Array, ridge: Array) -> Basis:
    """The same directions, made orthonormal under `weight` by two rounds of Cholesky QR."""

    def improve(_: int, last: Basis) -> Basis:
        root = inverse_root(_gram_in(last.matrix, design, weight, ridge), SHIFT).root
        turn = plus_diagonal(root, ~basis.kept).T
        inverse = lax.linalg.triangular_solve(turn, last.inverse, left_side=True)
        return Basis(last.matrix @ turn, inverse, last.matrix @ turn, basis.kept)

    return lax.fori_loop(0, 2, improve, basis)


def _usual_scale(design: Design, weight: Array) -> Array:
    sizes = design.geometric_means(weight)
    return 1 / where(jnp.isnan(sizes), 1, sizes)


def _gram_in(matrix: Array, design: Design, weight: Array, ridge: Array) -> Array:
    gram = design.total(lambda block, w, _: block.rotated(matrix).gram(w), weight)
    return gram + matrix.T @ (ridge[:, None] * matrix)


def _eigenbasis(
    design: Design, weight: Array, ridge: Array, scale: Array, eps: float, n_free: int | None
) -> Basis:
    floor = RANK_ROUNDINGS * eps
    gram = design.total(lambda block, w, _: block.scaled_gram(scale, w), weight)
    unit, rescale = equilibrate(plus_diagonal(gram, ridge * scale * scale))
    scale *= rescale
    directions, values = lax.linalg.eigh(unit, symmetrize_input=False)
    inverse = directions.T
    norms: Any = 1.0
    if eps == epsilon(unit):  # With no digits to spare, it takes a second round.
        norms = lax.rsqrt(jnp.maximum(values, floor * jnp.maximum(values[-1], 1)))
        rough = directions * norms[None]
        values, turn = jnp.linalg.eigh(_gram_in(scale[:, None] * rough, design, weight, ridge))
        directions = rough @ turn
        inverse = turn.T @ (inverse / norms[:, None])
        norms = jnp.linalg.norm(directions, axis=0)
    kept = values > (max(floor, _LEAST_SINGULAR_VALUE) * norms) ** 2
    normalise = where(kept, lax.rsqrt(values), 0)
    if n_free is None:
        matrix = scale[:, None] * directions * normalise[None]
        return Basis(matrix, None, matrix, kept)  # type: ignore[arg-type]

    # Noise in a null vector is magnified in the user's units, by as much as those differ.
    null = directions * (~kept / norms)[None]
    noise = floor * jnp.minimum(jnp.max(norms * normalise), eps**-0.5)
    null *= jnp.sum(null * null, axis=1, keepdims=True) > noise * noise
    units = scale * (np.arange(len(scale)) >= n_free) * null.any(axis=1)
    matrix = scale[:, None] * _least_norm(directions * normalise[None], null, units)
    inverse = (normalise * values)[:, None] * inverse * safe_divide(1, scale)[None]
    return Basis(matrix, inverse, matrix, kept)


def _least_norm(directions: Array, null: Array, units: Array) -> Array:
    """Slide each direction along the null space, to the least norm of `units` times it."""
    measured = safe_divide(units, units.max())[:, None] ** 2 * null
    root = inverse_root(null.T @ measured, SHIFT).root
    slide = null @ root.T @ root @ measured.T
    for _ in range(2):  # The second takes out what the shift left.
        directions -= slide @ directions
    return directions
