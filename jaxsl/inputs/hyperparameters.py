"""Checking the numbers in a model or a solver, and casting them to the working precision."""

import copy
import functools
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.pytree import Pytree, fields_of
from jaxsl.inputs.aligning import aligned, labels_of
from jaxsl.inputs.arrays import as_numbers, describe, rounded
from jaxsl.runtime.tracing import is_traced

T = TypeVar("T")


def checked(tree: T, dtype: np.dtype) -> T:
    """Cast, so that `1` and `1.0` compile once, and refuse concrete numbers out of their domain."""
    return jax.tree.map(lambda node: _checked_node(node, dtype), tree, is_leaf=_is_node)


def in_domain(tree: Any) -> Array:
    """Whether every declared number is in its domain, traced ones too."""
    tests = (holds.all() if jnp.ndim(holds) else holds for holds in _domain_tests(tree))
    return functools.reduce(jnp.logical_and, tests, jnp.array(True))


def vector_lengths(tree: Any) -> Iterator[int]:
    """Of the hyperparameters that have an entry for each position, such as each feature's."""
    for node in filter(_is_node, jax.tree.leaves(tree, is_leaf=_is_node)):
        for field in fields_of(node):
            value = getattr(node, field.name)
            if field.metadata.get("max_ndim") and field.name != "priors" and not labels_of(value):
                yield from np.shape(value)[-1:]
            elif not field.metadata.get("static"):
                yield from vector_lengths(value)


def _is_tree(value: Any) -> bool:
    return not jax.tree_util.all_leaves([value])


def _is_node(node: Any) -> bool:
    return isinstance(node, Pytree)


def _is_number(field: Any, value: Any) -> bool:
    return "domain" in field.metadata and not (
        field.metadata.get("or_function") and callable(value)
    )


def _checked_node(node: Any, dtype: np.dtype) -> Any:
    if not _is_node(node):
        is_array = isinstance(node, Array | np.ndarray | np.generic)
        is_float = is_array and jax.dtypes.issubdtype(node.dtype, np.floating)
        return rounded(node, dtype) if is_float or type(node) in (int, float) else node
    changed = copy.copy(node)
    for field in fields_of(node):
        value = getattr(node, field.name)
        is_optional = field.default is None or "estimated" in field.metadata
        if field.metadata.get("or_tree") and _is_tree(value):
            check = functools.partial(_checked_number, field, dtype=dtype)
            vars(changed)[field.name] = jax.tree.map(check, value)
        elif field.metadata.get("by_term") and (isinstance(value, dict) or _is_node(value)):
            vars(changed)[field.name] = _checked_by_term(field, value, dtype)
        elif _is_number(field, value) and (value is not None or not is_optional):
            vars(changed)[field.name] = _checked_number(field, value, dtype)
        elif isinstance(value, str) and not field.metadata.get("static"):
            raise TypeError(
                f"{type(node).__name__}'s field {field.name!r} holds text, which JAX cannot trace. "
                'Declare it by dataclasses.field(default=..., metadata={"static": True}).'
            )
        elif not field.metadata.get("static"):
            vars(changed)[field.name] = checked(value, dtype)
    return changed


def _checked_by_term(field: Any, value: Any, dtype: np.dtype) -> Any:
    """A node stands for numbers that the fit will choose."""
    if _is_node(value):
        return value
    for term, each in value.items():
        if not isinstance(term, str) or np.ndim(each):
            raise TypeError(f"{field.name} must map a term's name to one number, unlike {term!r}.")
    return {
        term: each if _is_node(each) else _checked_number(field, each, dtype)
        for term, each in value.items()
    }


def _checked_number(field: Any, value: Any, dtype: np.dtype) -> Any:
    given = as_numbers(field.name, aligned(field.name, value, None))
    if given.ndim > field.metadata["max_ndim"]:
        allowed = ("a number", "a number or a vector", "a matrix")[field.metadata["max_ndim"]]
        raise ValueError(
            f"{field.name} must be {allowed}, but its shape is {given.shape}. To try several "
            "values, use jax.vmap."
        )
    held = rounded(given, dtype)
    domain = field.metadata["domain"]
    if not is_traced(held) and not (holds := np.ravel(domain.contains(held))).all():
        place = f"{field.name}[{holds.argmin()}]" if given.ndim else "it"
        bad = describe(np.asarray(given).flat[holds.argmin()], dtype)
        raise ValueError(f"{field.name} must be {domain.description}, but {place} is {bad}.")
    return held


def _domain_tests(tree: Any) -> Iterator[Array]:
    for node in filter(_is_node, jax.tree.leaves(tree, is_leaf=_is_node)):
        for field in fields_of(node):
            value = getattr(node, field.name)
            if _is_number(field, value) and value is not None:
                yield from map(field.metadata["domain"].contains, jax.tree.leaves(value))
            elif not field.metadata.get("static"):
                yield from _domain_tests(value)
