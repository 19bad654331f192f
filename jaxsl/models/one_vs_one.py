"""One two-class model for each pair of classes."""

import numpy as np
from jax import Array

from jaxsl.models import codes
from jaxsl.models.reduction import Reduction, agreement


class OneVsOne(Reduction):
    """Each of the K (K - 1) / 2 members sees two classes alone, and votes for one of them.

    The (n, K) scores are the votes, moved by at most 0.2 in proportion to the summed margins, which
    so decide a tied vote. The members are the pairs (0, 1), (0, 2), ..., (1, 2), ...

    >>> import jaxsl as sl
    >>> result = sl.fit(sl.OneVsOne(sl.LinearRegression()), [[0], [1], [2]], ["a", "b", "c"])
    >>> sl.predict(result, [[0.9], [7]]).tolist()
    ['b', 'c']
    """

    def code_for(self, n_classes: int) -> np.ndarray:
        return codes.one_vs_one(n_classes)

    def decode(self, scores: Array, code: Array) -> Array:
        return (len(code) - 1 + agreement(scores, code)) / 2
