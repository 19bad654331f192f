"""Checking parameters that the user supplies."""

from typing import Any

import jax
import numpy as np

from jaxsl.core.modules import is_fixed
from jaxsl.inputs.arrays import as_numbers, rounded
from jaxsl.runtime.tracing import is_traced


def read_params(name: str, params: Any, dtype: np.dtype, *, allow_nan: bool = False) -> Any:
    """Cast every leaf that is trained to the working precision."""

    def read(path: Any, leaf: Any) -> Any:
        if is_fixed(leaf):
            return leaf
        place = name + jax.tree_util.keystr(path)
        held = rounded(as_numbers(place, leaf), dtype)
        if not allow_nan and not is_traced(held) and not np.isfinite(held).all():
            raise ValueError(f"{place} must be finite, but it holds NaN or inf.")
        return held

    return jax.tree.map_with_path(read, params, is_leaf=is_fixed)
