"""Looking inside a fitted Pipeline."""

from typing import Any

from jax import Array

from jaxsl.core.dataset import Columns
from jaxsl.core.fit import Fit
from jaxsl.core.padding import padded
from jaxsl.core.pytree import BY_ROW
from jaxsl.inputs.queries import prepare_queries
from jaxsl.models.pipeline import Pipeline
from jaxsl.runtime.compiling import compiled


def transform(result: Fit, X: Any) -> Array:
    """Compute the features that a fitted `Pipeline` makes of X and hands to its model.

    Args:
        result: the fit of a `Pipeline`, or a batch of them.
        X: (n, d) rows. The transforms use what they learned from the training rows.

    Returns:
        A dense (n, features) array, after any batch axes.

    Examples:
        >>> import jaxsl as sl
        >>> model = sl.Pipeline([sl.features.Polynomial(2)], sl.LinearRegression())
        >>> result = sl.fit(model, [[0], [1], [2], [3]], [1, 6, 17, 34])
        >>> sl.transform(result, [[3], [10]]).round().tolist()
        [[3.0, 9.0], [10.0, 100.0]]
    """
    result, columns, _ = prepare_queries(result, X, offset=0)
    if not isinstance(result.model, Pipeline):
        raise TypeError(
            f"transform takes the fit of a Pipeline, not of {type(result.model).__name__}."
        )
    return _transform(result, columns, None)


@padded(columns=True, queries=("X", "offset"), gives=BY_ROW)
@compiled
def _transform(result: Fit, X: Columns, offset: None) -> Array:
    return result.map(lambda entry: entry.model.transform(entry.params.transforms, X).dense())  # type: ignore[attr-defined]
