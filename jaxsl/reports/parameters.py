"""Each model's parameters, as named terms."""

import functools
from typing import Any

import jax
import numpy as np

from jaxsl.core.model import Model
from jaxsl.models.balanced import Balanced
from jaxsl.models.kernel_machine import KernelMachine, KernelParams
from jaxsl.models.lda import LDA
from jaxsl.models.linear import Linear
from jaxsl.models.local import LocalRegression
from jaxsl.models.neighbours import KNN
from jaxsl.models.ordinal import OrdinalRegression
from jaxsl.models.perceptron import Perceptron
from jaxsl.models.pipeline import Pipeline, PipelineParams
from jaxsl.models.polynomial import PolynomialRegression
from jaxsl.models.qda import QDA, QDAParams
from jaxsl.models.reduction import Reduction, ReductionParams
from jaxsl.reports.terms import (
    Layout,
    Names,
    Terms,
    cutpoint_names,
    entries_of,
    feature_names,
    scores_of,
    transformed,
)
from jaxsl.reports.text import counted, describe


@functools.singledispatch
def terms_of(model: Model, params: Any, layout: Layout) -> Terms:
    """By their paths, but for the models that are registered below."""
    return entries_of(params, layout.batch)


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
    inputs = transformed(model, layout.inputs)
    terms = terms_of(model.model, params.model, layout._replace(inputs=inputs))
    if params.random:
        spreads = (
            f"{name} ({counted(own.effects.shape[-2], 'level')})"
            for name, own in params.random.items()
        )
        return terms._replace(note=f"Random effects, in params.random: {', '.join(spreads)}.")
    if params.effects is None:
        return terms
    sizes = (f"{name} ({counted(np.shape(e)[-1], 'level')})" for name, e in params.effects.items())
    note = f"Absorbed, in params.effects: {', '.join(sizes)}."
    if n_set_aside := int(np.asarray(params.n_set_aside).max()):
        note += f" Set aside, with no finite effect: {counted(n_set_aside, 'group')}."
    return terms._replace(note=note)


@terms_of.register
def _of_balanced(model: Balanced, params: Any, layout: Layout) -> Terms:
    return terms_of(model.model, params, layout)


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
