"""How far a verb's arguments are padded, which each model decides."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.fit import Fit
from jaxsl.core.model import Model, Task
from jaxsl.core.padding import Padding, can_copy, can_pad, on_device, padded_size
from jaxsl.models.memory import count_kept_rows
from jaxsl.runtime.compiling import Padded

# Parameters are copied on every call to be padded, so only small ones are.
_MAX_PADDED_PARAMETERS = 2**18


def training_padding(model: Model, data: Dataset) -> Padding | None:
    if not can_pad(data.X):
        return None
    n_scores = math.prod(data.y.shape[1:])
    if model.task is Task.MULTICLASS:
        n_scores = data.n_classes or 1
    n_rows = data.X.shape[0]
    n_columns = math.prod(data.X.shape[1:])
    if not data.X.pads_columns:
        shape = model.padded_shape(n_rows, _held_columns(data.X), n_scores**2)
        return shape and Padding(shape[0] - n_rows)
    shape = model.padded_shape(n_rows, n_columns, n_scores**2)
    return shape and Padding(shape[0] - n_rows, shape[1] - n_columns, n_columns)


def padded_fit(result: Fit, padding: Padding) -> Fit:
    """The fit as it would be from padded data, but for its model and its report."""
    batched = padding.batched(result.info.status.ndim)
    params, state = result.model.padded_solution(result.params, result._state, batched)
    return result.replace(params=params, _state=state, _origin=batched.of_columns(result._origin))


def pad_queries(result: Fit, X: Columns, offset: Array | None, *others: Any) -> Padded | None:
    """For a function of a fit and its queries, whose results have a row for each query."""
    n_rows = X.shape[0]
    if not (n_rows and result.model.pads_queries and can_pad(X)):
        return None
    own = _fit_padding(result, X)
    result = padded_fit(result, own)
    padding = query_padding(result.params, X)._replace(columns=own.columns)
    args = result, padding.of_matrix(X), padding.of_rows(offset), *others
    return Padded(args, without_rows(padding.batched(result.info.status.ndim)))


def query_padding(params: Any, X: Columns) -> Padding:
    cost = max(_count_numbers(params), _held_columns(X)) if X.pads_columns else _held_columns(X)
    return Padding(padded_size(X.shape[0], cost) - X.shape[0])


def without_rows(padding: Padding) -> Callable[[Any], Any]:
    return lambda tree: on_device((-padding).of_rows(tree))


def _fit_padding(result: Fit, X: Columns) -> Padding:
    """Of the columns, and of any training rows that the fit keeps."""
    size = _count_numbers(result.params)
    if size > _MAX_PADDED_PARAMETERS or not can_copy(result.params):
        return Padding()
    n_kept = count_kept_rows(result.params)
    n_columns = math.prod(X.shape[1:])
    cost = X.shape[0] if n_kept else max(1, size // max(1, n_columns))
    shape = result.model.padded_shape(n_kept or max(X.shape[0], n_columns), n_columns, cost)
    if shape is None:
        return Padding()
    return Padding(
        shape[0] - n_kept if n_kept else 0, shape[1] - n_columns if X.pads_columns else 0
    )


def _held_columns(X: Columns) -> int:
    """The numbers that are held for each row."""
    return _count_numbers(X.values) // X.shape[0]


def _count_numbers(tree: Any) -> int:
    return sum(map(np.size, jax.tree.leaves(tree)))
