"""Intervals for new rows."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsl.api.padding import query_padding, training_padding, without_rows
from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.fit import Fit
from jaxsl.core.model import Task
from jaxsl.core.padding import can_pad
from jaxsl.core.pytree import Pytree
from jaxsl.inference.inputs import (
    Method,
    needs_fallback,
    padded_arguments,
    prepare_training_rows,
    require_own_rows,
)
from jaxsl.inference.sandwich import sandwich_of
from jaxsl.inference.smoother import half_widths
from jaxsl.inference.student import critical_value
from jaxsl.inference.view import View, query_rows, view_of
from jaxsl.inputs.queries import prepare_queries, require_fit
from jaxsl.losses.regression import Squared
from jaxsl.models.local import LocalRegression
from jaxsl.models.pipeline import innermost
from jaxsl.runtime.compiling import Padded, compiled_with
from jaxsl.runtime.fallback import fallbacks_on_demand


class Interval(Pytree):
    """A prediction and its ends. The ends are NaN for a row that the data do not identify."""

    mean: Array
    lower: Array
    upper: Array


def confidence_interval(
    result: Fit, X: Any, y: Any, X_new: Any, *, new_offset: Any = None, **options: Any
) -> Interval:
    """For the mean response of each row of `X_new`, or its probability of the later of two classes.

    It is symmetric on the scale of the link. `options` are `summary`'s, `level` among them.
    """
    return _for_each_fit(result, X, y, X_new, new_offset, options, with_noise=False)


def prediction_interval(
    result: Fit, X: Any, y: Any, X_new: Any, *, new_offset: Any = None, **options: Any
) -> Interval:
    """For one new observation, of weight 1, at each row of `X_new`, for Gaussian noise.

    `options` are `summary`'s, `level` among them.
    """
    return _for_each_fit(result, X, y, X_new, new_offset, options, with_noise=True)


def _for_each_fit(
    result: Fit, X: Any, y: Any, X_new: Any, offset: Any, options: Any, with_noise: bool
) -> Interval:
    def for_one(result: Fit) -> Interval:
        if result._used_offset and offset is None:
            raise ValueError(
                "This model has an offset, so pass new_offset= for X_new; 0 gives rates."
            )
        training = prepare_training_rows(result, X, y, serves_local=True, **options)
        queries = prepare_queries(result, X_new, offset)[1:]
        interval, status = fallbacks_on_demand(_interval, *training, *queries, with_noise)
        require_own_rows(result, status)
        return interval

    require_fit(result)
    return result.map(for_one)


def _pad_interval(
    result: Fit, data: Dataset, method: Method, X: Columns, offset: Array | None, with_noise: bool
) -> Padded | None:
    padding = training_padding(result.model, data)
    if padding is None or not (X.shape[0] and can_pad(X)):
        return None
    arguments = padded_arguments(result, data, method, padding)
    queries = query_padding(arguments[0].params, X)._replace(columns=padding.columns)

    def unpad(outcome: Any) -> Any:
        (interval, status), is_wanted = outcome
        return (without_rows(queries)(interval), status), is_wanted

    return Padded((*arguments, queries.of_matrix(X), queries.of_rows(offset), with_noise), unpad)


@compiled_with("with_noise", pad=_pad_interval)
def _interval(
    result: Fit, data: Dataset, method: Method, X: Columns, offset: Array | None, with_noise: bool
) -> tuple[tuple[Interval, Array], Array]:
    scores = result._scores(X, offset)
    if isinstance(innermost(result.model), LocalRegression):
        half_width, status = half_widths(result, data, method, X, with_noise)
        return (Interval(scores, scores - half_width, scores + half_width), status), jnp.array(
            False
        )
    view = view_of(result, data)
    loss = view.loss
    if result.model.task is Task.MULTICLASS or loss.score_names:
        raise TypeError(
            "Intervals need one score a row; use delta, or for K classes draw from laplace."
        )
    rows = query_rows(result, view.centre, X)
    if with_noise and not isinstance(loss, Squared):
        raise TypeError(
            f"A prediction interval needs Gaussian noise, which {type(loss).__name__} does not "
            "have; use confidence_interval for the mean."
        )

    def reach(view: View) -> Array:
        sandwich = sandwich_of(view, method)
        distribution = sandwich.distribution
        se = distribution.standard_errors(distribution.of_rows(rows))[:, 0]
        se = jnp.hypot(se, jnp.sqrt(sandwich.dispersion)) if with_noise else se
        return se * critical_value(method.level, distribution.df)

    def respond(scores: Array) -> Array:
        return (
            result.model.probabilities(scores)[:, 1]
            if loss.task is Task.BINARY
            else loss.mean(scores)
        )

    half_width = view.per_output(reach)
    below = scores - half_width
    ends = (
        respond(below.clip(0) if loss.needs_positive_scores else below),
        respond(scores + half_width),
    )
    interval = Interval(respond(scores), jnp.minimum(*ends), jnp.maximum(*ends))
    return (interval, view.status), needs_fallback(view, half_width)
