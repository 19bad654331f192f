"""The training rows, as the models that predict from them keep them."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.pytree import Pytree


class Memory(Pytree):
    """Rows, their responses or positions in the classes, and their weights. All are finite."""

    X: Columns
    y: Array
    weight: Array

    @classmethod
    def of(cls, data: Dataset) -> Self:
        y = jnp.where(jnp.isfinite(data.y), data.y, 0)
        return cls(data.tamed(), y, data.row_weights)

    def relative(self, queries: Columns) -> Array:
        """Queries measured from the same origin as `X.values`."""
        if queries.shape[1:] != self.X.shape[1:]:
            raise ValueError(
                f"X has rows of shape {queries.shape[1:]}, but the stored rows have "
                f"{self.X.shape[1:]}."
            )
        return queries.values + (queries.origin - self.X.origin)[None]
