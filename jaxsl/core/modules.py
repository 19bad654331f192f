"""Parameters that are an equinox or flax module, or hold other things that are not trained.

A module has leaves, such as its activations and flags, that cannot cross `jit`. Inside the library
each is wrapped in a `Fixed`. The user's own code sees the module as it was.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxsl.core.pytree import Pytree, static

T = TypeVar("T")


class Fixed(Pytree):
    """What is not trained: arrays, which are traced, or else any `value`, which is structure."""

    arrays: Any
    value: Any = static(default=None)


def wrapped(tree: T) -> T:
    """With a `Fixed` around whatever is not trained. Outside a module, every number is."""

    def wrap(node: Any) -> Any:
        if is_module(node):
            return _wrapped_module(node)
        is_other = callable(node) or _has_dtype(node, jax.dtypes.prng_key)
        return _fixed(node) if is_other else node

    nodes, structure = jax.tree.flatten(tree, lambda node: is_fixed(node) or is_module(node))
    changed = list(map(wrap, nodes))
    # To rebuild a plain tree would sort its dicts.
    return (
        tree if all(map(operator.is_, changed, nodes)) else jax.tree.unflatten(structure, changed)
    )


def unwrapped(tree: T) -> T:
    def unwrap(node: Any) -> Any:
        if not is_fixed(node):
            return node
        return node.value if node.arrays is None else node.arrays

    return jax.tree.map(unwrap, tree, is_leaf=is_fixed) if holds_fixed(tree) else tree


def trained(tree: T) -> T:
    """With None for whatever is not trained."""
    return jax.tree.map(lambda n: None if is_fixed(n) else n, wrapped(tree), is_leaf=is_fixed)


def with_trained(tree: T, numbers: T) -> T:
    """`wrapped(tree)`, with `numbers` in place of `trained(tree)`."""
    whole = wrapped(tree)
    return jax.tree.map(lambda n, new: n if is_fixed(n) else new, whole, numbers, is_leaf=is_fixed)


def ravel_trained(tree: T) -> tuple[Array, Callable[[Array], T]]:
    flat, unravel = ravel_pytree(trained(tree))
    return flat, lambda flat: with_trained(tree, unravel(flat))


def is_fixed(node: Any) -> bool:
    return type(node) is Fixed


def holds_fixed(tree: Any) -> bool:
    return any(map(is_fixed, jax.tree.leaves(tree, is_leaf=is_fixed)))


def is_module(node: Any) -> bool:
    return _is_instance(node, "equinox", "Module") or _is_instance(node, "flax.nnx", "Module")


def _wrapped_module(module: T) -> T:
    def is_whole(node: Any) -> bool:
        # Flax says itself which floats are trained: running statistics are not.
        is_variable = _is_instance(node, "flax.nnx", "Variable")
        return is_fixed(node) or (is_variable and not _is_instance(node, "flax.nnx", "Param"))

    nodes = jax.tree.leaves(module, is_leaf=is_whole)
    # A module that is written with plain numbers alone has those to train.
    has_arrays = any(_has_dtype(node, np.floating) for node in nodes)

    def wrap(node: Any) -> Any:
        is_trained = _has_dtype(node, np.floating) if has_arrays else type(node) in (int, float)
        return node if is_trained or is_fixed(node) else _fixed(node)

    return jax.tree.map(wrap, module, is_leaf=is_whole)


def _fixed(node: Any) -> Fixed:
    is_traceable = isinstance(node, Array | np.ndarray) or not jax.tree_util.all_leaves([node])
    return Fixed(node) if is_traceable else Fixed(None, node)


def _has_dtype(node: Any, kind: Any) -> bool:
    return isinstance(node, Array | np.ndarray) and jax.dtypes.issubdtype(node.dtype, kind)


def _is_instance(node: Any, package: str, name: str) -> bool:
    # Whoever holds one has imported its package.
    return isinstance(node, getattr(sys.modules.get(package), name, ()))
