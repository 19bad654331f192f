"""Hyperparameters that define an objective, but not one worth minimising."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxsl.core.dataset import Dataset
from jaxsl.core.model import Model
from jaxsl.core.pytree import Domain, Pytree, fields_of
from jaxsl.runtime.tracing import is_traced


def fittable(model: Model, data: Dataset) -> Dataset:
    """Refuse a concrete number outside its `to_fit` domain; a traced one makes `data` invalid."""
    for name, value, domain in _restricted(model):
        if is_traced(value):
            data = data.replace(valid=data.valid & domain.contains(value).all())
        elif not np.all(domain.contains(value)):
            raise ValueError(f"{name} must be {domain.description}, but it is {value}.")
    return data


def _restricted(tree: Any) -> Iterator[tuple[str, Any, Domain]]:
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Pytree)):
        for field in fields_of(node) if isinstance(node, Pytree) else ():
            value = getattr(node, field.name)
            if domain := field.metadata.get("to_fit"):
                yield field.name, value, domain
            elif not field.metadata.get("static"):
                yield from _restricted(value)
