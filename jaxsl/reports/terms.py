"""How parameters and columns are named, in tables, data frames and plots."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsl.core.model import Model
from jaxsl.core.schema import Schema, Source, Term
from jaxsl.models.on_features import innermost
from jaxsl.models.pipeline import Pipeline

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
        n_others: how many at the end are no coefficients, as cutpoints are not.
    """

    names: Names
    values: np.ndarray
    scores: tuple[Any, ...] = ()
    across: str = ""
    quantity: str = "coef"
    note: str = ""
    n_others: int = 0


def entries_of(params: Any, batch: tuple[int, ...], root: str = "params") -> Terms:
    """Each number in a pytree, by its path."""
    values = [np.empty((*batch, 0), np.float32)]
    for leaf in jax.tree.leaves(params):
        values.append(np.asarray(leaf).reshape(*batch, math.prod(np.shape(leaf)[len(batch) :])))
    names = entry_names(params, len(batch), root)
    return Terms(names, np.concatenate(values, axis=-1)[..., None], quantity="value")


def entry_names(params: Any, batch_ndim: int, root: str = "params") -> Names:
    """`root` names an array that is the whole tree."""
    return tuple(
        (path_name(path) or root) + str(list(at) or "")
        for path, leaf in jax.tree.leaves_with_path(params)
        for at in np.ndindex(np.shape(leaf)[batch_ndim:])
    )


def path_name(path: Any) -> str:
    """As a grid spells it: "transforms.0.bandwidth"."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def cutpoint_names(classes: tuple[Any, ...]) -> Names:
    return tuple(f"{lower}|{upper}" for lower, upper in itertools.pairwise(classes))


def scores_of(
    count: int, classes: tuple[Any, ...] | None, model: Any = None
) -> tuple[tuple[Any, ...], str]:
    """The names of several scores, and what they are."""
    if names := getattr(getattr(innermost(model), "loss", None), "score_names", ()):
        return names, "part"
    return (tuple(range(count)), "output") if classes is None else (classes, "class")


def feature_names(model: Model, inputs: Names | None, count: int) -> Names:
    """The names of the `count` columns that the model itself works on."""
    if isinstance(model, Pipeline):
        return feature_names(model.model, transformed(model, inputs), count)
    if inputs and model.takes_powers:
        return (inputs[0], *(f"{inputs[0]}^{power}" for power in range(2, count + 1)))[:count]
    return inputs or tuple(f"feature{j}" for j in range(count))


def column_terms(
    model: Model, schema: Schema | None, inputs: Names, count: int
) -> tuple[Term, ...]:
    """The `count` columns that the model works on, with those of a factor or a spline together."""
    schema = schema or tuple(map(Source, inputs))
    terms: Any = tuple(Term(source.name, source.width, (source.name,)) for source in schema)
    terms = model.formula.feature_terms(schema) if model.formula else terms
    inner = model
    while isinstance(inner, Pipeline):
        for step in inner.transforms:
            terms = terms and step.terms(terms)
        inner = inner.model
    if terms and inner.takes_powers:
        return (terms[0]._replace(width=count),)
    if terms is None:
        return tuple(Term(name, 1, ()) for name in feature_names(model, inputs, count))
    return tuple(term for term in terms if term.width)


def transformed(model: Pipeline, names: Names | None) -> Names | None:
    for step in model.transforms:
        names = names and step.names(names)
    return names
