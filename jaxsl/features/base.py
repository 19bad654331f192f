"""What a transform is."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.dataset import Columns, normalised
from jaxsl.core.pytree import Pytree
from jaxsl.core.schema import Term
from jaxsl.runtime.limits import check_row_memory
from jaxsl.runtime.shards import row_at


class Transform(Pytree):
    """A map from rows to rows, which may learn something from the training data first."""

    # Whether spare rows among the queries are sure to do no harm.
    pads_queries: ClassVar[bool] = True

    def learn(self, X: Columns, weights: Array, key: Array | None) -> Any:
        """What `apply` needs. X is finite, and the `weights` are the user's own, or ones."""
        return None

    def apply(self, learned: Any, X: Columns) -> Columns:
        raise NotImplementedError

    def padded_width(self, n_rows: int, n_columns: int) -> int | None:
        """How many columns it makes of padded rows; None if padding would change what it learns."""
        return None

    def names(self, inputs: tuple[str, ...]) -> tuple[str, ...] | None:
        """The names of the new columns, if they have natural ones."""
        return None

    def terms(self, inputs: tuple[Term, ...]) -> tuple[Term, ...] | None:
        """What becomes of each run of columns, if they stay apart."""
        return None

    def check_memory(self, X: Columns, n_columns: int, remedy: str, learned: Any = None) -> None:
        work = f"{type(self).__name__} would make {{}} features"
        shape = (X.shape[0], n_columns)
        check_row_memory(work, shape, X, remedy, varies_with=(self, learned))

    def require_key(self, key: Array | None) -> Array:
        if key is None:
            raise ValueError(f"{type(self).__name__} is random, so pass key=jax.random.key(0).")
        return key


def plain(values: Array) -> Columns:
    return Columns(values, jnp.zeros(values.shape[1:], values.dtype))


def mean_row(X: Columns, weights: Array) -> Columns:
    """The weighted mean, summed about a live row so that a constant column stays exact."""
    anchor = row_at(X.values, jnp.argmax(weights))
    return Columns(anchor + normalised(weights) @ (X.values - anchor[None]), X.origin)


def row_counts(weights: Array) -> Array:
    """The weights as repeats. Fractions are scaled up until the lightest row counts once."""
    lightest = lax.stop_gradient(weights).min(where=weights > 0, initial=1)
    return weights / jnp.maximum(lightest, jnp.finfo(weights.dtype).eps ** 2)
