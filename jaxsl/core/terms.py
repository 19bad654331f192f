"""What a model learned, as numbers with names."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsl.core.model import Model

Names = tuple[str, ...]


class Layout(NamedTuple):
    """A fit's batch shape, its columns' names if they have any, and its labels."""

    batch: tuple[int, ...]
    inputs: Names | None
    classes: tuple[Any, ...] | None


class Terms(NamedTuple):
    """Values on the host, (*batch, terms, scores), with one score where `scores` is empty.

    Attributes:
        across: what the scores are, such as "class".
        quantity: what the values are.
    """

    names: Names
    values: np.ndarray
    scores: tuple[Any, ...] = ()
    across: str = ""
    quantity: str = "coef"
    note: str = ""


@functools.singledispatch
def terms_of(model: Model, params: Any, layout: Layout) -> Terms:
    """`jaxsl.models.terms` registers the models whose numbers have better names than paths."""
    return entries_of(params, layout.batch)


def entries_of(params: Any, batch: tuple[int, ...]) -> Terms:
    """Each number in a pytree, by its path."""
    names, values = [], [np.empty((*batch, 0), np.float32)]
    for path, leaf in jax.tree.leaves_with_path(params):
        indices = list(np.ndindex(np.shape(leaf)[len(batch) :]))
        names += [(path_name(path) or "params") + str(list(at) or "") for at in indices]
        values.append(np.asarray(leaf).reshape(*batch, len(indices)))
    return Terms(tuple(names), np.concatenate(values, axis=-1)[..., None], quantity="value")


def path_name(path: Any) -> str:
    """As a grid spells it: "transforms.0.bandwidth"."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def scores_of(count: int, classes: tuple[Any, ...] | None) -> tuple[tuple[Any, ...], str]:
    """The names of several scores, and what they are."""
    return (tuple(range(count)), "output") if classes is None else (classes, "class")
