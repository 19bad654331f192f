"""Checking what an inference verb is given."""

from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsl.api.padding import padded_fit
from jaxsl.core.dataset import Dataset
from jaxsl.core.fit import Fit
from jaxsl.core.padding import Padding
from jaxsl.core.pytree import FRACTION, POSITIVE, Pytree, number, static
from jaxsl.core.status import Status, any_wants_fallback
from jaxsl.inference.view import View, served_model
from jaxsl.inputs.arrays import arranged, require_dense
from jaxsl.inputs.frames import read_table
from jaxsl.inputs.hyperparameters import checked
from jaxsl.inputs.labels import group_numbers
from jaxsl.inputs.queries import (
    for_scoring,
    require_fitted_columns,
    require_fitted_offset,
)
from jaxsl.inputs.sharded import on_host
from jaxsl.inputs.training import one_for_each_row, prepare_inputs
from jaxsl.inputs.vectors import read_labels, require_aligned
from jaxsl.runtime.shards import count_shards
from jaxsl.runtime.tracing import is_traced

_CHOICES = {
    "cov": ("classical", "HC0", "HC1", "HC2", "HC3", "cluster"),
    "weights": ("frequency", "precision"),
    "information": ("expected", "observed"),
}


class Method(Pytree):
    """How errors are estimated. `groups` holds a number for each row's cluster."""

    _: KW_ONLY
    cov: str = static(default="classical")
    weights: str = static(default="frequency")
    information: str = static(default="expected")
    pearson: bool = static(default=False)
    dispersion: ArrayLike | None = number(POSITIVE, default=None)
    level: ArrayLike = number(FRACTION, default=0.95)
    groups: Array | None = None
    most_groups: int | None = static(default=None)

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (given := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {given!r}.")
        if (self.cov == "cluster") != (self.groups is not None):
            raise ValueError('cov="cluster" and groups= go together: pass both or neither.')


def prepare_training_rows(
    result: Fit,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    offset: Any = None,
    classes: Any = None,
    groups: Any = None,
    dispersion: Any = None,
    **choices: Any,
) -> tuple[Fit, Dataset, Method]:
    served_model(result.model)
    if result._used_weights and sample_weight is None:
        raise ValueError(
            "This model was fitted with weights, so it needs the same sample_weight= here."
        )
    require_dense("Inference", X)
    require_aligned(X=X, y=y, sample_weight=sample_weight, offset=offset, groups=groups)
    X = read_table(X, result._schema, sample_weight)[0]
    require_fitted_columns(result, arranged(result.model, X))
    require_fitted_offset(result, offset)
    classes = result.classes if classes is None else classes
    data = prepare_inputs(result.model, X, y, sample_weight, offset, classes).data
    if isinstance(dispersion, str):
        if dispersion != "pearson":
            raise ValueError(f'dispersion must be a number or "pearson", not {dispersion!r}.')
        dispersion = None
        choices["pearson"] = True
    groups = None if groups is None else _group_numbers(on_host(groups), len(X))
    if isinstance(groups, np.ndarray) and count_shards(data.X) > 1:
        # Devices exchange a total for each group. Powers of two keep the programs few.
        choices["most_groups"] = 1 << int(groups.max()).bit_length()
    method = checked(Method(groups=groups, dispersion=dispersion, **choices), data.X.dtype)
    return for_scoring(result), data, method


def padded_arguments(
    result: Fit, data: Dataset, method: Method, padding: Padding
) -> tuple[Fit, Dataset, Method]:
    result = padded_fit(result, padding).replace(model=result.model.padded(padding))
    return result, padding.of_dataset(data), method.replace(groups=padding.of_rows(method.groups))


def needs_fallback(view: View, numbers: Any) -> Array:
    """Columns that are collinear, or nearly, leave NaN among the `numbers` until it has run."""
    return any_wants_fallback(view.status != Status.INVALID_INPUT.value, view.status, numbers)


def require_own_rows(result: Fit, status: Array) -> None:
    """Raise if the view found, on the host, that the rows are not the fit's."""
    if is_traced(status) or not result.info.converged:
        return
    if np.any(np.asarray(status) == Status.INVALID_INPUT):
        raise ValueError(
            "These rows do not give the fit's objective. Pass the X, y, sample_weight and offset "
            "that it was fitted to."
        )


def _group_numbers(groups: Any, n_rows: int) -> Any:
    array = one_for_each_row("groups", read_labels("groups", groups), n_rows)
    if is_traced(array):
        return jnp.unique(array, return_inverse=True, size=n_rows)[1].astype(jnp.int32)
    return group_numbers("groups", array)
