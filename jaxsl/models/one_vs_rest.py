"""One two-class model for each class."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.dataset import Dataset, add_offset
from jaxsl.core.model import require_model
from jaxsl.models import codes
from jaxsl.models.members import map_members, positive_probability
from jaxsl.models.reduction import Reduction
from jaxsl.runtime.precision import tiny


class OneVsRest(Reduction):
    """Member k tells class k from the rest, and the largest of the (n, K) scores decides.

    `base` is one model, or a list with one for each of the sorted classes. A regression is fitted
    to -1 and +1. The probabilities are the members', divided by their sum.

    >>> import jaxsl as sl
    >>> X, y = [[0, 0], [4, 0], [0, 4]], ["a", "b", "c"]
    >>> result = sl.fit(sl.OneVsRest(sl.LinearRegression()), X, y)
    >>> scores = sl.decision_function(result, [[4, 0], [1.5, 1.5], [5, 5]])
    >>> result.model.claims(scores).tolist()
    [1, 0, 2]
    """

    def __post_init__(self) -> None:
        if isinstance(self.base, list | tuple):
            vars(self)["base"] = tuple(self.base)
        for base in self.bases:
            require_model(base, "base")

    @staticmethod
    def claims(scores: Array) -> Array:
        """How many members claim each row of `decision_function`; any number but 1 is doubt."""
        return jnp.sum(scores > 0, axis=-1, dtype=jnp.int32)

    def code_for(self, n_classes: int) -> np.ndarray:
        if isinstance(self.base, tuple) and len(self.base) != n_classes:
            raise ValueError(
                f"base lists {len(self.base)} models, but there are {n_classes} classes; give one "
                "model, or one for each class."
            )
        return codes.one_vs_rest(n_classes)

    def decode(self, scores: Array, code: Array) -> Array:
        return scores

    def member_offsets(self, data: Dataset) -> Array | None:
        if data.offset is None:
            return None
        return add_offset(jnp.zeros((len(data.y), data.n_classes), data.X.dtype), data.offset).T

    def probabilities(self, scores: Array) -> Array:
        is_absent = scores == -jnp.inf
        finite = jnp.where(is_absent, 0, scores).T
        claims = self._gathered(map_members(positive_probability, self.base, finite)).T
        claims = jnp.where(is_absent, 0, claims)
        total = claims.sum(axis=1, keepdims=True)
        # Far from every class, each member's probability underflows.
        underflows = total < tiny(total) ** 0.5
        weights = claims / jnp.where(underflows, 1, total)
        return jnp.where(underflows, jax.nn.softmax(scores, axis=1), weights)
