"""The names of a summary's coefficients, and the terms that they make up."""

import jax

from jaxsl.core.fit import Fit
from jaxsl.core.modules import trained
from jaxsl.core.schema import Term
from jaxsl.inference.view import served_model
from jaxsl.models.pipeline import PipelineParams
from jaxsl.reports.fits import class_names
from jaxsl.reports.terms import (
    column_terms,
    cutpoint_names,
    entry_names,
    feature_names,
    path_name,
)


def coefficient_names(result: Fit, count: int) -> tuple[str, ...]:
    if _is_nonlinear(result):
        return entry_names(_own_params(result), 0)
    before, after = _beside_slopes(result)
    n_slopes = count - len(before) - len(after)
    return (*before, *feature_names(result.model, result._inputs(), n_slopes), *after)


def coefficient_terms(result: Fit, count: int) -> tuple[int, tuple[Term, ...]]:
    """Where the first term starts, and the terms. The user's own function has one for each leaf."""
    if _is_nonlinear(result):
        leaves = jax.tree.leaves_with_path(_own_params(result))
        return 0, tuple(Term(path_name(path) or "params", leaf.size, ()) for path, leaf in leaves)
    before, after = _beside_slopes(result)
    n_slopes = count - len(before) - len(after)
    return len(before), column_terms(result.model, result._schema, result._inputs(), n_slopes)


def _beside_slopes(result: Fit) -> tuple[tuple[str, ...], tuple[str, ...]]:
    model = served_model(result.model)
    if model.orders_classes:
        return (), cutpoint_names(class_names(result._labels) or ())
    is_absorbed = getattr(result.model, "absorbs", False)
    return ("intercept",) if getattr(model, "fit_intercept", True) and not is_absorbed else (), ()


def _own_params(result: Fit) -> object:
    params = result.params
    while isinstance(params, PipelineParams):
        params = params.model
    return trained(params)


def _is_nonlinear(result: Fit) -> bool:
    return hasattr(served_model(result.model), "function")
