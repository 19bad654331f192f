"""Telling whether values, and the caller, are inside `jit`, `vmap` or `grad`."""

from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

with jax.ensure_compile_time_eval():
    _NO_TRANSFORM = get_opaque_trace_state()


def is_eager() -> bool:
    """Whether the caller is outside every transform."""
    return bool(get_opaque_trace_state() == _NO_TRANSFORM)


def tracers_in(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)]


def is_traced(tree: Any) -> bool:
    return bool(tracers_in(tree))
