"""Coordinates in which a design is well conditioned, and the rank that they reveal."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.pytree import Pytree
from jaxsl.linalg.cholesky import bare_inverse_root, equilibrate
from jaxsl.linalg.design import Design
from jaxsl.runtime.batching import any_entry, repeat_while, select
from jaxsl.runtime.fallback import fallback, fallbacks_are_left_out
from jaxsl.runtime.precision import epsilon, safe_divide

# Up to this variance inflation, scaling the columns is enough: a Gram matrix costs two digits.
_BENIGN_INFLATION = 100.0
# A combination of unit columns that cancels to this many roundings counts as zero.
RANK_ROUNDINGS = 16


class Basis(Pytree):
    """Coefficients are `matrix @ u` for coordinates `u = inverse @ coefficients`.

    Attributes:
        matrix: its columns are directions; those that nothing determines are zero.
        whitener: like `matrix`, but always to orthonormal columns, so that
            `whitener @ whitener.T` inverts the penalised Gram matrix.
        kept: which directions are determined.
        rotated: whether `matrix` does more than scale each column.
    """

    matrix: Array
    inverse: Array
    whitener: Array
    kept: Array
    rotated: Array

    @classmethod
    def blank(cls, design: Design) -> "Basis":
        """One that determines nothing, for a loop to start from."""
        zero = jnp.zeros((design.n_columns, design.n_columns), design.dtype)
        return cls(zero, zero, zero, jnp.zeros(design.n_columns, bool), jnp.array(False))

    @property
    def rank(self) -> Array:
        return self.kept.sum(dtype=jnp.int32)

    @property
    def log_volume(self) -> Array:
        """log |det whitener|, or zero where that is singular."""
        return jnp.where(self.kept.all(), jnp.linalg.slogdet(self.whitener)[1], 0)

    def to_white(self, x: Array) -> Array:
        """The `u` for which `whitener @ u` fits the data as `x` does."""
        return jnp.linalg.solve(self.inverse @ self.whitener + self._dropped(), self.inverse @ x)

    def white_penalty(self, ridge: Array) -> Array:
        """`diag(ridge)` in whitened coordinates, and 1 on each dropped one to keep sums regular."""
        return self.whitener.T @ (ridge[:, None] * self.whitener) + self._dropped()

    def _dropped(self) -> Array:
        return jnp.diag(~self.kept).astype(self.matrix.dtype)

    def express(self, design: Design) -> Design:
        """The design in these coordinates."""
        rotated = design.replace(basis=self.matrix)
        if not design.is_one_block:
            return rotated

        def scaled() -> Design:
            return design.cached().scaled(jnp.diagonal(self.matrix))

        if fallbacks_are_left_out():  # Only a fallback rotates.
            return scaled()
        return lax.cond(any_entry(self.rotated), rotated.cached, scaled)


def column_scales(design: Design, weight: Array, ridge: Array) -> Array:
    """Reciprocal column sizes, from magnitudes: squares would overflow in extreme units."""
    size = design.total(lambda block, w, _: block.absolute_moment(w[:, None], 1), weight)
    return safe_divide(1, size[:, 0] + jnp.sqrt(ridge))


def find_basis(design: Design, weight: Array, ridge: Array) -> Basis:
    """Find a basis for `X' diag(weight) X + diag(ridge)`.

    Where that is singular, the basis spans the solutions whose coefficients, the intercept
    apart, have the least norm.
    """
    scaled, unit, collinear = _scaled_basis(design, weight, ridge)
    to_unit = jnp.diagonal(scaled.matrix)
    return fallback(
        collinear, lambda: _orthonormal(design.for_gram(), weight, ridge, unit, to_unit), scaled
    )


def _scaled_basis(design: Design, weight: Array, ridge: Array) -> tuple[Basis, Array, Array]:
    """A basis that only scales the columns, the Gram matrix in it, and whether it falls short."""
    gram, scale = _gram_in_range(design.for_gram().cached(), weight, ridge)
    unit, rescale = equilibrate(gram)
    to_unit = scale * jnp.where(rescale > 0, rescale, 1)
    factor = bare_inverse_root(unit)
    scaled = Basis(
        matrix=jnp.diag(to_unit),
        inverse=jnp.diag(1 / to_unit),
        whitener=to_unit[:, None] * factor.root.T,
        kept=jnp.ones(design.n_columns, bool),
        rotated=jnp.array(False),
    )
    return scaled, unit, factor.inflation > _BENIGN_INFLATION


class _Attempt(NamedTuple):
    gram: Array
    scale: Array
    number: Array


def _gram_in_range(design: Design, weight: Array, ridge: Array) -> tuple[Array, Array]:
    """The penalised Gram matrix, taken again on scaled columns if squares overflow or vanish."""
    limits = jnp.finfo(design.dtype)
    leap = 2.0 ** (limits.maxexp // 2 + 6)

    def correction(gram: Array) -> Array:
        squares = jnp.diagonal(gram)
        vanishes = squares < limits.tiny / limits.eps
        overflows = squares > limits.max * limits.eps
        return jnp.where(vanishes, leap, jnp.where(overflows, 1 / leap, jnp.ones_like(squares)))

    def attempt(last: _Attempt) -> _Attempt:
        scale = correction(last.gram)
        gram = design.total(lambda block, w, _: block.scaled_gram(scale, w), weight)
        return _Attempt(gram + jnp.diag((jnp.sqrt(ridge) * scale) ** 2), scale, last.number + 1)

    def going(last: _Attempt) -> Array:
        return (last.number == 0) | ((last.number == 1) & jnp.any(correction(last.gram) != 1))

    identity = jnp.eye(design.n_columns, dtype=design.dtype)
    gram, scale, _ = repeat_while(going, attempt, _Attempt(identity, identity[0], jnp.int32(0)))
    return gram, jnp.where(jnp.diagonal(gram) > 0, scale, 1)


def _orthonormal(design: Design, weight: Array, ridge: Array, unit: Array, to_unit: Array) -> Basis:
    """Whiten twice. Each round resolves half the digits, so two are as good as an SVD of X."""
    floor = RANK_ROUNDINGS * epsilon(unit)

    def whiten(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        gram, directions, inverse = state
        values, vectors = jnp.linalg.eigh(gram)
        lengths = jnp.sqrt(jnp.maximum(values, floor * jnp.maximum(values[-1], 1)))
        directions = directions @ (vectors / lengths[None])
        matrix = to_unit[:, None] * directions
        gram = design.replace(basis=matrix).total(lambda block, w, _: block.gram(w), weight)
        penalised = jnp.sqrt(ridge)[:, None] * matrix
        return gram + penalised.T @ penalised, directions, lengths[:, None] * (vectors.T @ inverse)

    identity = jnp.eye(len(unit), dtype=unit.dtype)
    gram, directions, inverse = lax.fori_loop(0, 2, whiten, (unit, identity, identity))
    # Rounding mixes a little of a column of zeros into the other directions.
    inverse = jnp.where(jnp.diagonal(unit)[None] > 0, inverse, 0)
    lengths = jnp.sqrt(jnp.diagonal(gram))
    norms = jnp.linalg.norm(directions, axis=0)
    kept = lengths > floor * norms
    normalise = jnp.where(kept, safe_divide(1, lengths), 0)

    null = jnp.where(kept[None], 0, directions / norms[None])
    # Noise in a null vector is magnified in the user's units, by as much as those differ.
    noise = floor * jnp.minimum(jnp.max(norms * normalise), epsilon(unit) ** -0.5)
    identified = jnp.linalg.norm(null, axis=1) <= noise
    null = jnp.where(identified[:, None], 0, null)
    directions = _least_norm(directions * normalise[None], null, to_unit, design.intercept)
    matrix = to_unit[:, None] * directions
    inverse = jnp.where(kept, lengths, 0)[:, None] * inverse / to_unit[None]
    return Basis(matrix, inverse, matrix, kept, jnp.array(True))


def _least_norm(directions: Array, null: Array, to_unit: Array, intercept: bool) -> Array:
    """Slide each direction along the null space to its least norm in the user's units."""
    involved = jnp.any(null != 0, axis=1)
    units = jnp.where(involved.at[0].set(False) if intercept else involved, to_unit, 0)
    units = safe_divide(units, units.max())
    # Householder QR copes with rows of very different sizes when the largest come first.
    order = jnp.argsort(-units)
    is_null = jnp.any(null != 0, axis=0)
    columns = jnp.argsort(~is_null)
    null = null[:, columns]
    is_null = is_null[columns]
    q, r = jnp.linalg.qr((units[:, None] * null)[order])
    r = select(is_null[:, None] & is_null[None], r, jnp.eye(len(r), dtype=r.dtype))
    overlap = jnp.where(is_null[:, None], q.T @ (units[:, None] * directions)[order], 0)
    return directions - null @ lax.linalg.triangular_solve(r, overlap, left_side=True)
