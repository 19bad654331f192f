"""Telling whether values, and the caller, are inside `jit`, `vmap` or `grad`."""

from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state


def is_eager() -> bool:
    """Whether the caller is outside every transform."""
    state = get_opaque_trace_state()
    with jax.core.eval_context():
        return state == get_opaque_trace_state()


def tracers_in(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)]


def is_traced(tree: Any) -> bool:
    return bool(tracers_in(tree))


def is_open(*sizes: Any) -> bool:
    """Whether some size is left open, as `jax.export` can leave the number of rows."""
    return not all(isinstance(size, int | np.integer) for size in sizes)
