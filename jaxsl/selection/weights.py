"""Weights that even out the classes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.inputs.labels import group_numbers
from jaxsl.runtime.tracing import is_traced


def balanced(y: Any) -> Array:
    r"""Weights under which every class weighs the same.

    For `n` rows in K classes, a row whose class has `n_k` rows gets

    $$
    w = \frac{n}{K n_k}
    $$

    Args:
        y: `(n,)` labels, which may be traced.

    Returns:
        `(n,)` weights of mean 1, for `sample_weight`.

    Examples:
        >>> import jaxsl as sl
        >>> sl.selection.balanced(["ham", "ham", "spam", "ham", "ham"]).tolist()
        [0.625, 0.625, 2.5, 0.625, 0.625]
    """
    if not is_traced(y):
        classes = group_numbers("y", y)
        counts = np.bincount(classes)
        return jax.device_put(len(classes) / (len(counts) * counts[classes]))
    y = jnp.asarray(y)
    if y.ndim != 1:
        raise ValueError(f"y must hold one label for each row, not shape {y.shape}.")
    ordered = jnp.sort(y)
    alike = jnp.searchsorted(ordered, y, "right") - jnp.searchsorted(ordered, y, "left")
    weights = 1 / alike.astype(float)
    return weights / weights.mean()
