"""Telling whether values, and the caller, are inside `jit`, `vmap` or `grad`."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import find_top_trace

_DERIVATIVES = ("JVPTrace", "LinearizeTrace")


class Transforms(NamedTuple):
    """The transforms around the caller.

    Attributes:
        is_staged: whether one of them, such as `jit` or `scan`, is building a program, so that
            no value can be read. A plain `vmap` or `grad` runs each call as it comes.
        is_differentiated: whether one of them takes a derivative.
        batch_shape: the size of each `vmap`, innermost first, as far as any that is staged.
    """

    is_staged: bool = False
    is_differentiated: bool = False
    batch_shape: tuple[int, ...] = ()


NO_TRANSFORMS = Transforms()


def enclosing_transforms() -> Transforms:
    """Any trace that is not known by name counts as staged, which is always safe."""
    found = NO_TRANSFORMS
    trace: Any = find_top_trace(())
    while (kind := type(trace).__name__) != "EvalTrace":
        if kind == "BatchTrace":
            found = found._replace(batch_shape=(*found.batch_shape, trace.axis_data.size))
        elif kind in _DERIVATIVES:
            found = found._replace(is_differentiated=True)
        else:
            return found._replace(is_staged=True)
        trace = trace.parent_trace
    return found


def is_eager() -> bool:
    """Whether the caller is outside every transform."""
    return enclosing_transforms() == NO_TRANSFORMS


def tracers_in(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)]


def is_traced(tree: Any) -> bool:
    return bool(tracers_in(tree))


def is_open(*sizes: Any) -> bool:
    """Whether some size is left open, as `jax.export` can leave the number of rows."""
    return not all(isinstance(size, int | np.integer) for size in sizes)
