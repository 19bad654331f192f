"""The densities and the samples of a model of how the rows arise."""

from typing import Any

import numpy as np
from jax import Array

from jaxsl.core.dataset import Columns
from jaxsl.core.fit import Fit
from jaxsl.core.padding import padded
from jaxsl.core.pytree import BY_ROW, require_count
from jaxsl.inputs.queries import prepare_queries, require_fit
from jaxsl.models.gaussian import GaussianDiscriminant
from jaxsl.runtime.compiling import compiled, compiled_with
from jaxsl.runtime.tracing import is_traced


def class_log_density(result: Fit, X: Any) -> Array:
    """Compute `log p(x | class)` under each class's Gaussian, without the priors.

    A row whose density is low in every class is unlike the training data, which `predict_proba`
    cannot show.

    Args:
        result: a fit of `LDA` or `QDA`, or a batch of them.
        X: (n, d) rows.

    Returns:
        An (n, K) array, with a column for each of `result.classes`.

    Examples:
        The first class is a standard normal, and the second has mean 6 and variance 4.

        >>> import numpy as np
        >>> import jaxsl as sl
        >>> result = sl.fit(sl.QDA(), [[-1], [0], [1], [4], [6], [8]], [0, 0, 0, 1, 1, 1])
        >>> print(np.array(sl.class_log_density(result, [[0]])).round(2))
        [[-0.92 -6.11]]
    """
    _require_generative("class_log_density", result)
    return _log_densities(*prepare_queries(result, X, None))


def sample(result: Fit, n: int, *, key: Array) -> tuple[Array, Array | np.ndarray]:
    """Draw labelled rows from a fit: each class by its prior, then a row from its density.

    For one class alone, sample `result.replace(params=result.params.replace(priors=...))`.

    Args:
        result: a fit of `LDA` or `QDA`, or a batch of them.
        n: how many rows to draw, as a Python int.
        key: a JAX random key.

    Returns:
        The pair `(X, y)`, of (n, d) rows and their (n,) labels. Labels that JAX cannot hold, such
            as text, come back in NumPy, and then the call cannot be traced.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import jaxsl as sl
        >>> result = sl.fit(sl.QDA(), [[-1], [0], [1], [4], [6], [8]], [0, 0, 0, 1, 1, 1])
        >>> X, y = sl.sample(result, 1000, key=jax.random.key(0))
        >>> X.shape, y.shape
        ((1000, 1), (1000,))
        >>> round(np.array(X)[np.array(y) == 1].mean())
        6
    """
    _require_generative("sample", result)
    require_count("n", n, 0)
    X, y = _sample(result, n, key)
    labels = result._labels
    if labels is None or labels.numbers is not None:
        return X, y
    if is_traced(y):
        raise TypeError(
            "JAX cannot hold these labels, so sample cannot be traced. Number them first, with "
            "result.replace(classes=np.arange(K))."
        )
    return X, labels.values[np.asarray(y)]


@padded(columns=True, queries=("X", "offset"), gives=BY_ROW)
@compiled
def _log_densities(result: Fit, X: Columns, offset: None) -> Array:
    def read(one: Any) -> Array:
        return one.model.log_densities(one.params, one._state, X)

    return result.map(read)


@compiled_with("n")
def _sample(result: Fit, n: int, key: Array) -> tuple[Array, Array]:
    def draw(one: Any) -> tuple[Array, Array]:
        X, index = one.model.sample(one.params, one._state, n, key)
        return X, index if one._labels.numbers is None else one._labels.numbers[index]

    return result.map(draw)


def _require_generative(verb: str, result: Fit) -> None:
    require_fit(result)
    if not isinstance(result.model, GaussianDiscriminant):
        raise TypeError(f"{verb} is for LDA and QDA, not {type(result.model).__name__}.")
