"""How each model's parameters are named, in tables, data frames and plots."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsl.core.model import Model
from jaxsl.core.schema import Schema, Source, Term
from jaxsl.models.kernel_machine import KernelMachine, KernelParams
from jaxsl.models.lda import LDA
from jaxsl.models.linear import Linear
from jaxsl.models.local import LocalRegression
from jaxsl.models.neighbours import KNN
from jaxsl.models.on_features import innermost
from jaxsl.models.ordinal import OrdinalRegression
from jaxsl.models.perceptron import Perceptron
from jaxsl.models.pipeline import Pipeline, PipelineParams
from jaxsl.models.polynomial import PolynomialRegression
from jaxsl.models.qda import QDA, QDAParams
from jaxsl.models.reduction import Reduction, ReductionParams
from jaxsl.reports.text import counted, describe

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


@functools.singledispatch
def terms_of(model: Model, params: Any, layout: Layout) -> Terms:
    """By their paths, but for the models that are registered below."""
    return entries_of(params, layout.batch)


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
        return feature_names(model.model, _transformed(model, inputs), count)
    if inputs and isinstance(model, PolynomialRegression):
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
    if terms and isinstance(inner, PolynomialRegression):
        return (terms[0]._replace(width=count),)
    if terms is None:
        return tuple(Term(name, 1, ()) for name in feature_names(model, inputs, count))
    return tuple(term for term in terms if term.width)


@terms_of.register
def _coefficients(
    model: Linear | PolynomialRegression | Perceptron | LDA, params: Any, layout: Layout
) -> Terms:
    axis = len(layout.batch)
    coef = np.asarray(params.coef)
    names = ("intercept", *feature_names(model, layout.inputs, coef.shape[axis]))
    values = np.concatenate([np.expand_dims(np.asarray(params.intercept), axis), coef], axis)
    scores = ((), "") if coef.ndim == axis + 1 else scores_of(coef.shape[-1], layout.classes, model)
    values = values.reshape(*layout.batch, len(names), -1)
    # A loss's own parameters come last, under the first score.
    own = entries_of(getattr(params, "own", {}), layout.batch)
    below = np.full((*own.values.shape[:-1], values.shape[-1]), np.nan, values.dtype)
    below[..., :1] = own.values
    values = np.concatenate([values, below], axis=-2)
    return Terms(names + own.names, values, *scores, n_others=len(own.names))


@terms_of.register
def _with_cutpoints(model: OrdinalRegression, params: Any, layout: Layout) -> Terms:
    values = np.concatenate(jax.device_get([params.coef, params.cutpoints]), axis=-1)
    slopes = feature_names(model, layout.inputs, params.coef.shape[-1])
    cutpoints = cutpoint_names(layout.classes or ())
    return Terms(slopes + cutpoints, values[..., None], n_others=len(cutpoints))


@terms_of.register
def _means(model: QDA, params: QDAParams, layout: Layout) -> Terms:
    priors = np.asarray(params.priors)
    means = np.asarray(params.means)
    names = ("prior", *feature_names(model, layout.inputs, means.shape[-1]))
    values = np.concatenate([priors[..., None], means], axis=-1).swapaxes(-1, -2)
    note = "Each class's prior and means."
    return Terms(names, values, *scores_of(priors.shape[-1], layout.classes), "value", note)


@terms_of.register
def _ranges(model: KNN | LocalRegression, params: Any, layout: Layout) -> Terms:
    X = params.rows.X
    weight = np.asarray(params.rows.weight)
    rows = np.asarray(X.values).reshape(*weight.shape, -1)
    live = weight[..., None] > 0
    ends = rows.min(-2, where=live, initial=np.inf), rows.max(-2, where=live, initial=-np.inf)
    origin = np.asarray(X.origin, np.float64).reshape(*layout.batch, -1, 1)
    names = feature_names(model, layout.inputs, rows.shape[-1])
    note = f"It keeps {counted(weight.shape[-1], 'row')}, whose range this is."
    return Terms(names, origin + np.stack(ends, axis=-1), ("min", "max"), "end", "value", note)


@terms_of.register
def _after_transforms(model: Pipeline, params: PipelineParams, layout: Layout) -> Terms:
    inputs = _transformed(model, layout.inputs)
    terms = terms_of(model.model, params.model, layout._replace(inputs=inputs))
    if params.effects is None:
        return terms
    sizes = (f"{name} ({counted(np.shape(e)[-1], 'level')})" for name, e in params.effects.items())
    note = f"Absorbed, in params.effects: {', '.join(sizes)}."
    if n_set_aside := int(np.asarray(params.n_set_aside).max()):
        note += f" Set aside, with no finite effect: {counted(n_set_aside, 'group')}."
    return terms._replace(note=note)


@terms_of.register
def _on_kernel(model: KernelMachine, params: KernelParams, layout: Layout) -> Terms:
    count = params.rows.values.shape[-2]
    inputs = tuple(f"k(row {j})" for j in range(count)) if params.whitener is None else None
    terms = terms_of(model.model, params.model, layout._replace(inputs=inputs))
    note = f"It keeps {counted(count, 'row')}"
    if not layout.batch:
        note += f", and its bandwidth is {describe(params.bandwidth)}"
    return terms._replace(note=f"{note}.")


@terms_of.register
def _members(model: Reduction, params: ReductionParams, layout: Layout) -> Terms:
    members = jax.device_get(params.members)
    sides = layout._replace(classes=("-", "+"))

    def member(index: int) -> Terms:
        if isinstance(model.base, tuple):
            return terms_of(model.base[index], members[index], sides)
        at = (*[slice(None)] * len(layout.batch), index)
        return terms_of(model.base, jax.tree.map(lambda leaf: leaf[at], members), sides)

    contests = [_contest(column, layout.classes or ()) for column in params.code.T]
    return _side_by_side(contests, [member(index) for index in range(len(contests))])


def _transformed(model: Pipeline, names: Names | None) -> Names | None:
    for step in model.transforms:
        names = names and step.names(names)
    return names


def _contest(sides: np.ndarray, classes: tuple[Any, ...]) -> str:
    """Who is on a member's positive side, and who on the other."""
    pro, con = ([str(classes[k]) for k in np.flatnonzero(sides == side)] for side in (1, -1))
    is_rest = len(pro) == 1 and len(con) == len(classes) - 1 > 1
    return f"{', '.join(pro)} vs {'rest' if is_rest else ', '.join(con)}"


def _side_by_side(contests: list[str], members: list[Terms]) -> Terms:
    names = members[0].names
    if any(member.names != names for member in members):
        names = tuple(dict.fromkeys(name for member in members for name in member.names))
    values = np.concatenate([_spread(member, names) for member in members], axis=-1)
    scores = tuple(
        contest + suffix
        for contest, member in zip(contests, members, strict=True)
        for suffix in [f": {score}" for score in member.scores] or [""]
    )
    are_coefficients = all(member.quantity == "coef" for member in members)
    return Terms(names, values, scores, "member", "coef" if are_coefficients else "value")


def _spread(terms: Terms, names: Names) -> np.ndarray:
    """The values in the order of `names`, and NaN for a name that this member lacks."""
    if terms.names == names:
        return terms.values
    place = {name: index for index, name in enumerate(terms.names)}
    padded = np.insert(terms.values, len(terms.names), np.nan, axis=-2)
    return padded[..., [place.get(name, -1) for name in names], :]
