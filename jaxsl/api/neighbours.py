"""The neighbours behind a k-NN prediction."""

from typing import Any

from jaxsl.core.dataset import Columns
from jaxsl.core.fit import Fit
from jaxsl.core.padding import padded
from jaxsl.core.pytree import BY_ROW, require_count
from jaxsl.inputs.queries import for_scoring, prepare_queries, require_fit
from jaxsl.models.neighbours import KNN
from jaxsl.runtime.compiling import compiled_with
from jaxsl.search.nearest import Neighbors


def neighbors(result: Fit, X: Any = None, *, k: int | None = None) -> Neighbors:
    """Find the nearest training rows to each row of X, by the model's distance.

    Args:
        result: a fit of `KNNClassifier` or `KNNRegressor`, or a batch of them.
        X: (n, d) queries. None takes the training rows, and then no row is its own neighbour.
        k: how many to find for each query, as a Python int. None is the model's.

    Returns:
        A `Neighbors`, whose `index` and `distance` are (n, k), nearest first.

    Examples:
        >>> import jaxsl as sl
        >>> result = sl.fit(sl.KNNRegressor(2), [[0], [1], [9]], [1, 3, 50])
        >>> found = sl.neighbors(result, [[7]])
        >>> found.index.tolist(), found.distance.round().tolist()
        ([[2, 1]], [[2.0, 6.0]])
        >>> sl.neighbors(result, k=1).index.tolist()
        [[1], [0], [1]]
    """
    require_fit(result)
    if not isinstance(result.model, KNN):
        raise TypeError(
            f"neighbors is for KNNClassifier and KNNRegressor, not {type(result.model).__name__}."
        )
    k = result.model.k if k is None else k
    require_count("k", k, 1)
    if X is None:
        return _neighbors(for_scoring(result), None, None, k)
    return _neighbors(*prepare_queries(result, X, None), k)


def _lacks_rows(result: Fit, X: Columns | None, offset: None, k: int) -> bool:
    return k >= result._n_kept  # Padding rows would hide that there are too few real ones.


@padded(queries=("X", "offset"), gives=BY_ROW, unless=_lacks_rows)
@compiled_with("k")
def _neighbors(result: Fit, X: Columns | None, offset: None, k: int) -> Neighbors:
    return result.map(lambda one: one.model.neighbors(one.params, X, k)).replace(_at_zero=None)  # type: ignore[attr-defined]
