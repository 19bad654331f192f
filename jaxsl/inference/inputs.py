"""Checking what an inference verb is given."""

from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsl.api.named import looked_up, on_live_rows, rows_for
from jaxsl.core.dataset import Dataset
from jaxsl.core.fingerprint import TOLERANCE, counted_rows, has_fingerprint, is_quick_on_host
from jaxsl.core.fit import Fit
from jaxsl.core.pytree import (
    FRACTION,
    POSITIVE,
    Axis,
    Pytree,
    along,
    number,
    static,
)
from jaxsl.core.status import Status, any_wants_fallback
from jaxsl.inference.view import served_model
from jaxsl.inputs.arrays import arranged, require_dense
from jaxsl.inputs.frames import read_table
from jaxsl.inputs.headers import as_frame
from jaxsl.inputs.hyperparameters import checked
from jaxsl.inputs.labels import group_numbers
from jaxsl.inputs.levels import listed
from jaxsl.inputs.queries import (
    for_scoring,
    require_fitted_columns,
    require_fitted_offset,
)
from jaxsl.inputs.sharded import on_host
from jaxsl.inputs.training import one_for_each_row, prepare_inputs
from jaxsl.inputs.vectors import read_groups, read_labels, require_aligned
from jaxsl.inputs.weights import KINDS, counted, kind_of_weights
from jaxsl.losses.classification import Softmax
from jaxsl.losses.regression import Squared
from jaxsl.losses.unknowns import unknowns
from jaxsl.models.local import LocalRegression
from jaxsl.models.on_features import innermost
from jaxsl.models.view import View
from jaxsl.reports.fits import class_names
from jaxsl.runtime.shards import count_shards
from jaxsl.runtime.tracing import is_traced

# With up to this many numbers in X, it costs little to allow a cluster for each row.
_FEW_NUMBERS = 2**18
_OWN_ROWS = "Pass the X, y, sample_weight and offset that it was fitted to."
_CHOICES = {
    "cov": ("classical", "HC0", "HC1", "HC2", "HC3", "cluster", "survey"),
    "weights": KINDS,
    "information": ("expected", "observed"),
}


class Method(Pytree):
    """How errors are estimated.

    Attributes:
        groups: each row's cluster, (n, 1); or (n, 3) for two ways and their intersection.
        contrast: (K - 1, K) differences of a softmax's classes from a reference.
    """

    _: KW_ONLY
    cov: str = static(default="classical")
    weights: str = static(default="frequency")
    information: str = static(default="expected")
    pearson: bool = static(default=False)
    dispersion: ArrayLike | None = number(POSITIVE, default=None)
    level: ArrayLike = number(FRACTION, default=0.95)
    groups: Array | None = along(Axis.ROWS, default=None)
    contrast: Array | None = None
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
    reference: Any = None,
    serves_local: bool = False,
    **choices: Any,
) -> tuple[Fit, Dataset, Method]:
    if unknown := sorted(choices.keys() - {"cov", "information", "level"}):
        raise TypeError(f"There is no option {unknown[0]}=; the options are those of summary.")
    model = innermost(result.model)
    if not (serves_local and isinstance(model, LocalRegression)):
        served_model(model)
    if choices.get("cov") == "nid" and not getattr(model, "loss", Squared()).smooth:
        choices["cov"] = "classical"
    is_unweighted = sample_weight is None and not (result._roles and result._roles.weight)
    X, y, sample_weight, offset = rows_for(result, X, y, sample_weight, offset)
    if result._used_weights and (is_unweighted or sample_weight is None):
        raise ValueError(
            "This model was fitted with weights, so it needs the same sample_weight= here."
        )
    require_dense("Inference", X)
    ways = _ways_of(looked_up(X, "groups", groups))
    require_aligned(X=X, y=y, sample_weight=sample_weight, offset=offset, **ways)
    ways = {name: on_live_rows(name, way, sample_weight) for name, way in ways.items()}
    X = read_table(X, result._schema, sample_weight, result.model)[0]
    require_fitted_columns(result, arranged(result.model, X))
    require_fitted_offset(result, offset)
    classes = result.classes if classes is None else classes
    data = prepare_inputs(
        result.model, X, y, sample_weight, offset, classes, schema=result._schema
    ).data
    if data.n_classes is not None and data.y.ndim > 1:
        raise ValueError(
            "Inference needs one label for each row. Give each class a row of its own, with its "
            "count as sample_weight, or use a bootstrap."
        )
    data = _with_totals_checked(result, data)
    loss = getattr(model, "loss", Squared())
    choices["weights"] = kind_of_weights(weights or result._weights, loss, data)
    if result.model.is_mixed:
        data = _as_counted(result, data, loss, choices)
    if choices["weights"] == "sampling":
        data = data.replace(weight=None if data.weight is None else _of_mean_one(data.weight))
        if choices.get("cov", "classical") == "classical":
            choices["cov"] = "survey"
    if isinstance(dispersion, str):
        if dispersion != "pearson":
            raise ValueError(f'dispersion must be a number or "pearson", not {dispersion!r}.')
        dispersion = None
        choices["pearson"] = True
    groups = _clusters(ways, len(X))
    if reference is not None:
        choices["contrast"] = _against(reference, result, data.X.dtype)
    is_large = count_shards(data.X) > 1 or data.X.shape[0] * data.X.shape[1] > _FEW_NUMBERS
    if isinstance(groups, np.ndarray) and is_large:
        # There is a total for each group. Powers of two keep the programs few.
        choices["most_groups"] = 1 << int(groups.max()).bit_length()
    method = checked(Method(groups=groups, dispersion=dispersion, **choices), data.X.dtype)
    return for_scoring(result).replace(_fingerprint=_unconfirmed(result, data)), data, method


def _unconfirmed(result: Fit, data: Dataset) -> Array | None:
    """The fingerprint that is left for the program to compare, if the host cannot vouch for it."""
    expected = result._fingerprint
    if expected is None or is_traced(expected) or expected.ndim > 1 or not is_quick_on_host(data):
        return expected
    return None if has_fingerprint(data, jax.device_get(expected)) else expected


def _as_counted(result: Fit, data: Dataset, loss: Any, choices: dict[str, Any]) -> Dataset:
    """For smooths and random effects, whose variances took the weights to be of some kind."""
    if choices.get("cov", "classical") != "classical":
        raise ValueError(
            "Smooths and random effects have errors from their posterior, and no other cov. To "
            "allow for clusters, give them a random effect."
        )
    fitted = result._weights or "frequency"
    if loss.has_dispersion and (choices["weights"] == "frequency") != (fitted == "frequency"):
        raise ValueError(
            f"The variances were estimated for {fitted} weights; pass weights= to fit."
        )
    return counted(result.model, loss, data, choices["weights"])


def describe_method(result: Fit, data: Dataset, method: Method) -> str:
    model = served_model(result.model)
    loss = getattr(model, "loss", Squared())
    has_weights = data.weight is not None or method.weights != "frequency"
    weights = f", with {method.weights} weights" if has_weights else ""
    if result.model.is_mixed:
        has_smooths = bool(result.model.formula.smooth_names(result._schema))
        kind = "Laplace's approximation" + " to REML" * has_smooths
        kind = "REML" if loss.is_quadratic and not model.orders_classes else kind
        return f"errors from the posterior, given variances by {kind}{weights}"
    if not loss.smooth:
        kind = "nid" if method.cov == "classical" else method.cov
        return f"{kind} errors from the density at the quantile{weights}"
    is_observed = not loss.is_likelihood or loss.score_names or model.orders_classes
    is_observed = is_observed or (unknowns(loss) and not loss.has_orthogonal_estimates)
    kind = "observed" if is_observed else method.information
    return f"{method.cov} errors from the {kind} information{weights}"


def require_one_response(verb: str, data: Dataset) -> None:
    if data.y.ndim > 1:
        raise ValueError(f"{verb} takes one response; fit each column of y, or vmap over them.")


def needs_fallback(view: View, numbers: Any) -> Array:
    """Columns that are collinear, or nearly, leave NaN among the `numbers` until it has run."""
    return any_wants_fallback(view.status != Status.INVALID_INPUT.value, view.status, numbers)


def require_own_rows(result: Fit, status: Array) -> None:
    """Raise if the view found, on the host, that the rows are not the fit's."""
    if is_traced((status, result.info)) or int(result.info.status) == Status.INVALID_INPUT:
        return
    if np.any(np.asarray(status) == Status.INVALID_INPUT):
        raise ValueError(f"These are not the rows that gave the fit's objective. {_OWN_ROWS}")


def _ways_of(groups: Any) -> dict[str, Any]:
    """One set of labels, or two: as a pair, or the columns of an array or a data frame."""
    if groups is None:
        return {}
    groups = on_host(groups)
    ways = [groups]
    if isinstance(groups, tuple | list) and len(groups) and np.ndim(groups[0]) and len(groups) <= 2:
        ways = list(groups)
    elif (frame := as_frame("groups", groups)) is not None:
        ways = [frame.get_column(name).to_native() for name in frame.columns]
    elif np.ndim(groups) == 2:
        ways = list(read_labels("groups", groups).T)
    if len(ways) > 2:
        raise ValueError(f"groups must have one column or two, not {len(ways)}.")
    return {"groups" if len(ways) == 1 else f"groups[{j}]": way for j, way in enumerate(ways)}


def _clusters(ways: dict[str, Any], n_rows: int) -> Any:
    numbers = [_group_numbers(name, on_host(way), n_rows) for name, way in ways.items()]
    if not numbers:
        return None
    backend: Any = jnp if is_traced(numbers) else np
    clusters = backend.stack(numbers, axis=1)
    if len(numbers) == 1:
        return clusters
    if backend is np:
        cells = np.unique(numbers[0] * np.int64(n_rows) + numbers[1], return_inverse=True)[1]
    else:
        cells = jnp.unique(clusters, axis=0, return_inverse=True, size=n_rows)[1]
    return backend.column_stack([clusters, cells.ravel().astype(np.int32)])


def _against(reference: Any, result: Fit, dtype: Any) -> Any:
    """`reference` is a position among the classes."""
    if not isinstance(getattr(innermost(result.model), "loss", None), Softmax):
        raise TypeError("reference= is for a softmax, whose K classes each have coefficients.")
    identity = np.eye(result._labels.count, dtype=dtype)  # type: ignore[union-attr]
    return np.delete(identity - identity[reference], reference, axis=0)


def with_reference_placed(result: Fit, options: dict[str, Any]) -> dict[str, Any]:
    """The options, with a `reference` class as its position. A batch's labels are traced later."""
    if (reference := options.get("reference")) is None:
        return options
    if is_traced(result._labels):
        raise TypeError("reference= needs to read the classes, so pass it outside jit and vmap.")
    classes = class_names(result._labels) or ()
    if reference not in classes:
        raise ValueError(
            f"reference must be one of the classes {listed(classes)}, not {reference!r}."
        )
    return options | {"reference": classes.index(reference)}


def _group_numbers(name: str, groups: Any, n_rows: int) -> Any:
    if not is_traced(groups):
        return one_for_each_row(name, group_numbers(name, groups), n_rows)
    array = one_for_each_row(name, read_groups(name, groups), n_rows)
    return jnp.unique(array, return_inverse=True, size=n_rows)[1].astype(jnp.int32)


def _with_totals_checked(result: Fit, data: Dataset) -> Dataset:
    """The rest of the fingerprint is compared in `view_of`."""
    if result._fingerprint is None:
        return data
    if is_traced((result._fingerprint, data.weight)) or count_shards(data.X) > 1:
        is_near = jnp.isclose(data.total_weight, result._fingerprint[1], TOLERANCE, 0)
        return data.replace(valid=data.valid & is_near)
    weight = np.ones(len(data.y)) if data.weight is None else np.asarray(data.weight)
    totals = counted_rows(weight).sum(), weight.sum(dtype=float)
    fitted = np.asarray(result._fingerprint)[:2]
    if np.isfinite(fitted).all() and not np.allclose(totals, fitted, TOLERANCE, 0):
        said = ["{:,.0f} rows of total weight {:g}".format(*each) for each in (fitted, totals)]
        raise ValueError(f"The model was fitted to {said[0]}, and these are {said[1]}. {_OWN_ROWS}")
    return data


def _of_mean_one(weight: Any) -> Any:
    relative = weight / weight.max()
    return relative * ((weight > 0).sum().astype(weight.dtype) / relative.sum())
