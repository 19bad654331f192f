"""A model as pure functions of its parameters, for use with any optimiser."""

from typing import Any

import jax
from jax import Array

from jaxsl.core.dataset import Columns, Dataset, add_offset
from jaxsl.core.model import Model
from jaxsl.core.precision import full_precision, poison_unless
from jaxsl.inputs.arrays import arranged, rounded, working_dtype
from jaxsl.inputs.columns import as_columns
from jaxsl.inputs.frames import read_table
from jaxsl.inputs.hyperparameters import checked
from jaxsl.inputs.parameters import read_params
from jaxsl.inputs.training import admit, read_offset, require_model


def init_params(
    model: Model,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    offset: Any = None,
    classes: Any = None,
    key: Array | None = None,
) -> Any:
    """Parameters of the right shapes to start from: zeros, for a linear model."""
    model, data, _, _ = admit(model, X, y, sample_weight, offset, classes)
    return _init_params(model, data, key)


def apply(model: Model, params: Any, X: Any, *, offset: Any = None) -> Array:
    """The scores that `params` give to the rows of X: (n,) or (n, K)."""
    require_model(model)
    X = arranged(model, read_table(X)[0])
    dtype = working_dtype(X)
    params = read_params("params", params, dtype, allow_nan=True)
    offset = None if offset is None else rounded(read_offset(offset, len(X)), dtype)
    return _apply(checked(model, dtype), params, as_columns(X, dtype), offset)


def objective(
    model: Model,
    params: Any,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    offset: Any = None,
    classes: Any = None,
) -> Array:
    """What `fit` minimises, as a scalar for `jax.grad` and `jax.hessian`.

    With `classes=`, the rows may all be of one class, as a minibatch's can.
    """
    model, data, _, _ = admit(
        model, X, y, sample_weight, offset, classes, allow_one_class=classes is not None
    )
    return _objective(model, read_params("params", params, data.X.dtype, allow_nan=True), data)


@jax.jit
@full_precision
def _init_params(model: Model, data: Dataset, key: Array | None) -> Any:
    return model.init_params(data, key)


@jax.jit
@full_precision
def _apply(model: Model, params: Any, X: Columns, offset: Array | None) -> Array:
    return add_offset(model.apply(params, X), offset)


@jax.jit
@full_precision
def _objective(model: Model, params: Any, data: Dataset) -> Array:
    return poison_unless(data.valid, model.objective(params, data))
