"""Data as it stands behind the door: checked, encoded and traceable."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.pytree import Pytree, static


class Columns(Pytree):
    """The matrix `values + origin`, kept apart so that float32 holds off-centre columns."""

    values: Array
    origin: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> jnp.dtype:
        return self.values.dtype

    def dense(self) -> Array:
        return self.values + self.origin[None]


class Dataset(Pytree):
    """Training rows. A row of zero weight may hold anything, NaN included.

    Attributes:
        y: the response, or each row's position in the classes (-1 if it has none).
        y_remainder: what rounding took off a response.
        weight: the user's weights; None is a weight of one on every row.
        valid: False where traced input broke a rule that concrete input raises for.
        n_classes: None for a regression.
    """

    X: Columns
    y: Array
    y_remainder: Array | None
    weight: Array | None
    offset: Array | None
    valid: Array
    n_classes: int | None = static(default=None)

    @property
    def shares(self) -> Array:
        """The weights, scaled to sum to one."""
        if self.weight is None:
            return jnp.full(len(self.y), 1 / len(self.y), self.X.dtype)
        relative = self.weight / lax.stop_gradient(self.weight.max())
        return relative / relative.sum()


def add_offset(scores: Array, offset: Array | None) -> Array:
    """Add an offset that has one number for each row, or one for each score."""
    if offset is None:
        return scores
    if offset.ndim > 1 and offset.shape != scores.shape:
        raise ValueError(f"offset has shape {offset.shape}, but the scores have {scores.shape}.")
    return scores + jnp.expand_dims(offset, range(offset.ndim, scores.ndim))
