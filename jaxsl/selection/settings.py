"""Naming the hyperparameters of a model by paths, such as "l2" or "transforms.0.bandwidth"."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsl.core.pytree import Pytree, fields_of, structure_of
from jaxsl.losses.unknowns import unknowns
from jaxsl.models.linear import Linear
from jaxsl.models.on_features import innermost
from jaxsl.runtime.tracing import is_traced

T = TypeVar("T")


def setting(node: Any, path: str) -> Any:
    for name in path.split("."):
        node = _child(node, name, path)
    return node


def with_settings(node: T, settings: Mapping[str, Any]) -> T:
    return _replaced(node, settings, depth=0)


def path_within(wrapped: Any, model: Any, path: str) -> str:
    """Where a hyperparameter of `model` lies, once any formula has been put before it."""
    setting(model, path)
    if type(wrapped) is not type(model):
        return f"model.{path}"
    head, _, rest = path.partition(".")
    if head != "transforms" or len(wrapped.transforms) == len(model.transforms):
        return path
    place, _, rest = rest.partition(".")
    return f"transforms.{int(place) + 1}.{rest}"


def read_candidates(model: Any, grid: list[Any] | tuple[Any, ...]) -> list[dict[str, Any]]:
    """A name that some candidates leave out has the model's own value there."""
    if not grid or not all(isinstance(each, Mapping) and each for each in grid):
        raise TypeError(
            'A list as grid must hold candidates, such as [{"l1": 0.1, "l2": 0.2}, ...].'
        )
    own = {path: setting(model, path) for each in grid for path in each}
    return [own | dict(each) for each in grid]


def read_grid(grid: Any) -> dict[str, list[Any]]:
    if not isinstance(grid, Mapping) or not grid:
        raise TypeError(f'grid must map names to values, such as {{"l2": [0.1, 1]}}, not {grid!r}.')
    lists = {}
    for name, values in grid.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise ValueError(f"grid[{name!r}] must list one or more values, not {values!r}.")
        is_host_array = hasattr(values, "tolist") and not is_traced(values)
        lists[name] = values.tolist() if is_host_array else list(values)
    return lists


class Stack(NamedTuple):
    """Pytrees of one structure. Only leaves that differ are stacked, so the rest stay shared."""

    first: Any
    varying: dict[int, Any]

    @classmethod
    def of(cls, trees: Sequence[Any]) -> "Stack":
        if len({structure_of(tree) for tree in trees}) > 1:
            raise ValueError(
                "These models differ in structure (a flag, size or type) and not in numbers alone, "
                "so they cannot share a program; use grid_search, or a loop."
            )
        columns = enumerate(zip(*map(jax.tree.leaves, trees), strict=True))
        stacked = {
            i: (jnp if is_traced(leaves) else np).stack(leaves)
            for i, leaves in columns
            if any(leaf is not leaves[0] for leaf in leaves)
        }
        return cls(
            trees[0], {i: a for i, a in stacked.items() if is_traced(a) or (a != a[:1]).any()}
        )

    def entry(self, index: Any) -> Any:
        leaves, structure = jax.tree.flatten(self.first)
        chosen = {place: jnp.asarray(values)[index] for place, values in self.varying.items()}
        return jax.tree.unflatten(structure, [chosen.get(*item) for item in enumerate(leaves)])


def most_penalised(models: Sequence[Any]) -> Any:
    """The one that reads X for all. Its coding of factors suits the others too."""
    if len({model.imputer and model.imputer.indicators for model in models}) > 1:
        raise ValueError(
            "The models share one reading of X, so all must impute with indicators, or none."
        )
    return max(models, key=lambda model: (model.penalises_levels, model.reads_terms))


def is_l1_path(models: Stack) -> bool:
    """Whether they are one linear model at several values of `l1`, and perhaps of `l2`."""
    inner = innermost(models.first)
    if not isinstance(inner, Linear) or unknowns(inner.loss) or inner.penalty is not None:
        return False
    paths = [path for path, _ in jax.tree.leaves_with_path(models.first)]
    names = {getattr(paths[place][-1], "name", None) for place in models.varying}
    return names - {"l2"} == {"l1"}


def _child(node: Any, name: str, path: str) -> Any:
    if isinstance(node, Sequence) and name.isdigit() and int(name) < len(node):
        return node[int(name)]
    if isinstance(node, dict) and name in node:
        return node[name]
    if not isinstance(node, Pytree) or not hasattr(node, name):
        inside = next(_paths_to(node, name), None)
        hint = "" if inside is None else f" It has {inside!r}."
        raise ValueError(
            f"The model has no hyperparameter {path!r}: {node!r} has no {name!r}.{hint}"
        )
    return getattr(node, name)


def _paths_to(node: Any, name: str) -> Iterator[str]:
    children: dict[Any, Any] = dict(enumerate(node)) if isinstance(node, tuple) else {}
    if isinstance(node, Pytree):
        children = {field.name: getattr(node, field.name) for field in fields_of(node)}
        if hasattr(node, name):
            yield name
    for step, child in children.items():
        yield from (f"{step}.{rest}" for rest in _paths_to(child, name))


def _replaced(node: Any, settings: Mapping[str, Any], depth: int) -> Any:
    """A node's fields change together, since some, like `span` and `bandwidth`, go in pairs."""
    children: dict[str, Any] = {}
    below: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for path, value in settings.items():
        name, *rest = path.split(".")[depth:]
        children.setdefault(name, _child(node, name, path))
        if rest:
            below[name][path] = value
        else:
            children[name] = value
    children |= {name: _replaced(children[name], below[name], depth + 1) for name in below}
    if not children:
        return node
    if isinstance(node, Pytree):
        return node.replace(**children)
    if isinstance(node, dict):
        return node | children
    return tuple(children.get(str(index), item) for index, item in enumerate(node))
