"""Pickling that keeps 64-bit arrays. JAX's own rounds them wherever x64 is off, as in a worker."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsl.runtime.tracing import is_traced


class _Wide:
    def __init__(self, array: Array) -> None:
        self.array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (np.asarray(self.array),)


def keeping_width(leaf: Any) -> Any:
    """What to pickle in place of `leaf`."""
    is_concrete = isinstance(leaf, Array) and not is_traced(leaf)
    return _Wide(leaf) if is_concrete and leaf.dtype.name.endswith("64") else leaf


def _restore(array: np.ndarray) -> Array:
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        return jax.device_put(array)
