"""The neighbours behind a k-NN prediction."""

from typing import Any

from jaxsl.core.compiling import compiled_with
from jaxsl.core.dataset import Columns
from jaxsl.core.fit import Fit
from jaxsl.core.pytree import require_count
from jaxsl.inputs.queries import admit_queries, require_fit
from jaxsl.models.neighbours import KNN
from jaxsl.search.nearest import Neighbors


def neighbors(result: Fit, X: Any = None, *, k: int | None = None) -> Neighbors:
    """The nearest training rows to each row of X: `.index` and `.distance`, (n, k), nearest first.

    Without X, they are those of the training rows, and no row is its own neighbour. `k` is the
    model's unless it is given.

    >>> import jaxsl as sl
    >>> result = sl.fit(sl.KNNRegressor(1), [[2], [2], [2], [7]], [0, 0, 0, 0])
    >>> sl.neighbors(result).index.tolist(), sl.neighbors(result, [[6]]).distance.tolist()
    ([[1], [0], [0], [0]], [[1.0]])
    """
    require_fit(result)
    if not isinstance(result.model, KNN):
        raise TypeError(
            f"neighbors is for KNNClassifier and KNNRegressor, not {type(result.model).__name__}."
        )
    k = result.model.k if k is None else k
    require_count("k", k, 1)
    return _neighbors(result, None if X is None else admit_queries(result, X, None)[0], k)


@compiled_with("k")
def _neighbors(result: Fit, X: Columns | None, k: int) -> Neighbors:
    return result.map(lambda one: one.model.neighbors(one.params, X, k))  # type: ignore[attr-defined]
