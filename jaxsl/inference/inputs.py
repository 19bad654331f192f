"""Checking what an inference verb is given."""

from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsl.api.outcome import warn_caller
from jaxsl.api.padding import padded_fit
from jaxsl.core.dataset import Dataset
from jaxsl.core.fit import Fit
from jaxsl.core.model import Model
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
from jaxsl.losses.families import Binomial, NegativeBinomial, Poisson
from jaxsl.runtime.shards import count_shards
from jaxsl.runtime.tracing import is_traced

# With up to this many numbers in X, it costs little to allow a cluster for each row.
_FEW_NUMBERS = 2**18
_CHOICES = {
    "cov": ("classical", "HC0", "HC1", "HC2", "HC3", "cluster", "survey"),
    "weights": ("frequency", "precision", "trials", "sampling"),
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
    weights: str | None = None,
    **choices: Any,
) -> tuple[Fit, Dataset, Method]:
    model = served_model(result.model)
    if result._used_weights and sample_weight is None:
        raise ValueError(
            "This model was fitted with weights, so it needs the same sample_weight= here."
        )
    require_dense("Inference", X)
    require_aligned(X=X, y=y, sample_weight=sample_weight, offset=offset, groups=groups)
    X = read_table(X, result._schema, sample_weight, result.model)[0]
    require_fitted_columns(result, arranged(result.model, X))
    require_fitted_offset(result, offset)
    classes = result.classes if classes is None else classes
    data = prepare_inputs(result.model, X, y, sample_weight, offset, classes).data
    choices["weights"] = weights or _reading_of_weights(model, data)
    if choices["weights"] == "sampling":
        data = data.replace(weight=None if data.weight is None else _of_mean_one(data.weight))
        if choices.get("cov", "classical") == "classical":
            choices["cov"] = "survey"
    if isinstance(dispersion, str):
        if dispersion != "pearson":
            raise ValueError(f'dispersion must be a number or "pearson", not {dispersion!r}.')
        dispersion = None
        choices["pearson"] = True
    groups = None if groups is None else _group_numbers(on_host(groups), len(X))
    is_large = count_shards(data.X) > 1 or data.X.shape[0] * data.X.shape[1] > _FEW_NUMBERS
    if isinstance(groups, np.ndarray) and is_large:
        # There is a total for each group. Powers of two keep the programs few.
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


def _reading_of_weights(model: Model, data: Dataset) -> str:
    """What weights mean when the caller has not said. It warns if they are plainly not repeats."""
    if data.weight is None:
        return "frequency"
    loss = getattr(model, "loss", None)
    if is_traced((data.y, data.weight)) or count_shards(data.X) > 1:
        return "trials" if isinstance(loss, Binomial) and _may_be_shares(data.y) else "frequency"
    weight = np.asarray(data.weight)
    y = np.asarray(data.y)[weight > 0]
    reading = "trials" if isinstance(loss, Binomial) and _may_be_shares(y) else "frequency"
    doubt = ""
    if not _are_whole(weight):
        doubt = "sample_weight holds fractions"
    elif isinstance(loss, Poisson | NegativeBinomial) and not _are_whole(y):
        doubt = "y holds rates and not counts"
    if doubt:
        meaning = "numbers of trials" if reading == "trials" else "repeats of each row"
        warn_caller(
            f"{doubt}, but the weights are being read as {meaning}, so the errors may be far off. "
            'Pass weights="precision" for exposures or inverse variances, "sampling" for survey '
            f'weights, or "{reading}" to keep this reading.'
        )
    return reading


def _may_be_shares(y: Any) -> bool:
    """A row that is all successes or all failures may as well be a repeated trial."""
    return is_traced(y) or not _are_whole(np.asarray(on_host(y)))


def _are_whole(numbers: np.ndarray) -> bool:
    return np.allclose(numbers, np.round(numbers), rtol=1e-6, atol=0, equal_nan=True)


def _of_mean_one(weight: Any) -> Any:
    relative = weight / weight.max()
    return relative * ((weight > 0).sum().astype(weight.dtype) / relative.sum())
