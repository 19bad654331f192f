"""One two-class model for each class."""

from dataclasses import field
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.dataset import Dataset, add_offset
from jaxsl.core.model import require_model
from jaxsl.core.pytree import INDICATORS, Domain
from jaxsl.losses.special import log_softmax
from jaxsl.models import codes
from jaxsl.models.members import map_members, positive_log_probability
from jaxsl.models.reduction import Reduction


class OneVsRest(Reduction):
    """Classify K classes with K two-class models, each for one class against the rest.

    Member k tells class k from the rest, and the largest of the (n, K) scores decides. The
    probabilities, if the base has any, are the members', divided by their sum.

    y may also be (n, K) of 0 and 1, with many labels a row. Member k then decides label k alone:
    `predict` gives (n, K) of 0 and 1, and the probabilities are the members' own.

    `sl.fit` gives a `ReductionParams` in `params`, whose `members` are the base's parameters with a
    first axis over the classes, or for a list of bases a tuple.

    Args:
        base: one model, or a list with one for each of the sorted classes. A regression is fitted
            to -1 and +1.

    Examples:
        >>> import jaxsl as sl
        >>> X, y = [[0, 0], [4, 0], [0, 4]], ["a", "b", "c"]
        >>> result = sl.fit(sl.OneVsRest(sl.LinearRegression()), X, y)
        >>> sl.predict(result, X).tolist(), result.params.members.coef.shape
        (['a', 'b', 'c'], (3, 2))

        One member claims the first of these rows, none the second, and two the third:

        >>> scores = sl.decision_function(result, [[4, 0], [1.5, 1.5], [5, 5]])
        >>> result.model.claims(scores).tolist()
        [1, 0, 2]

    References:
        Rifkin and Klautau (2004), "In defense of one-vs-all classification", *Journal of Machine
        Learning Research*.
    """

    _many_labels: bool = field(default=False, init=False, metadata={"static": True})

    def __post_init__(self) -> None:
        if isinstance(self.base, list | tuple):
            vars(self)["base"] = tuple(self.base)
        for base in self.bases:
            require_model(base, "base")

    @property
    def table_support(self) -> Domain:
        return INDICATORS

    @property
    def has_many_labels(self) -> bool:
        return self._many_labels

    def for_y(self, y: Array) -> Self:
        return self if self._many_labels == (y.ndim > 1) else self.replace(_many_labels=y.ndim > 1)

    @staticmethod
    def claims(scores: Array) -> Array:
        """Count the members that give each row a positive score. Any count but 1 is ambiguous.

        Args:
            scores: (n, K), from `decision_function`.

        Returns:
            An (n,) array of counts.
        """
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
        return jnp.exp(self.log_probabilities(scores))

    def log_probabilities(self, scores: Array) -> Array:
        is_certain = jnp.isinf(scores) if self._many_labels else scores == -jnp.inf
        finite = jnp.where(is_certain, 0, scores).T
        claims = self._gathered(map_members(positive_log_probability, self.base, finite)).T
        claims = jnp.where(is_certain, jnp.minimum(scores, 0), claims)
        if self._many_labels:
            return claims
        # No member may claim a row at all, as when each one's neighbours all vote against.
        is_unclaimed = (claims == -jnp.inf).all(axis=1, keepdims=True)
        return log_softmax(jnp.where(is_unclaimed, scores, claims))
