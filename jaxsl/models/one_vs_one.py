"""One two-class model for each pair of classes."""

import numpy as np
from jax import Array

from jaxsl.models import codes
from jaxsl.models.reduction import Reduction, agreement


class OneVsOne(Reduction):
    """Classify K classes by a vote of two-class models, one for each pair of classes.

    Each of the K (K - 1) / 2 members sees two classes alone, and votes for one of them. The members
    are the pairs (0, 1), (0, 2), ..., (1, 2), ..., each with its later class positive.

    The (n, K) scores are the votes, moved by at most 0.2 in proportion to the summed margins, which
    so decide a tied vote. There are no probabilities.

    `sl.fit` gives a `ReductionParams` in `params`, whose `members` are the base's parameters with a
    first axis over the pairs.

    Args:
        base: the model for each pair: a classifier, or a regression, which is fitted to -1 and +1.

    Examples:
        >>> import jaxsl as sl
        >>> result = sl.fit(sl.OneVsOne(sl.LinearRegression()), [[0], [1], [2]], ["a", "b", "c"])
        >>> sl.predict(result, [[0.9], [7]]).tolist()
        ['b', 'c']
        >>> sl.decision_function(result, [[7]]).round().astype(int).tolist()
        [[0, 1, 2]]
    """

    def code_for(self, n_classes: int) -> np.ndarray:
        return codes.one_vs_one(n_classes)

    def decode(self, scores: Array, code: Array) -> Array:
        return (len(code) - 1 + agreement(scores, code)) / 2
