"""Checking rows to be scored. In an array NaN passes, and gives NaN for its row alone."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxsl.core.dataset import Columns
from jaxsl.core.fit import Fit
from jaxsl.core.schema import Roles
from jaxsl.core.status import Info
from jaxsl.core.table import Table
from jaxsl.inputs.arrays import AnyArray, arranged, rounded
from jaxsl.inputs.columns import as_columns
from jaxsl.inputs.frames import read_new_rows
from jaxsl.inputs.gaps import UNSEEN_CHOICES
from jaxsl.inputs.headers import as_frame, column_named
from jaxsl.inputs.tables import Allowed
from jaxsl.inputs.training import read_offset
from jaxsl.inputs.vectors import read_numbers, require_aligned
from jaxsl.runtime.tracing import is_traced


def require_fit(result: Any) -> None:
    if not isinstance(result, Fit):
        raise TypeError(
            f"result must be the Fit that fit(model, X, y) returns, not {type(result).__name__}."
        )


def prepare_queries(
    result: Fit, X: Any, offset: Any, unseen: str | None = None, sample_weight: Any = None
) -> tuple[Fit, Columns, AnyArray | None]:
    """Encode X as the training rows were, whatever else is in the batch of queries.

    The fit comes back with only what scores rows, so that fits that differ in names share programs.
    """
    require_fit(result)
    result._require_precision()
    if unseen not in UNSEEN_CHOICES:
        raise ValueError(f"unseen must be one of {UNSEEN_CHOICES}, not {unseen!r}.")
    roles = result._roles or Roles()
    offset = _looked_up(X, roles.offset if offset is None else offset, is_needed=offset is not None)
    require_aligned(X=X, offset=offset)
    formula = result.model.formula
    if formula and result._schema and isinstance(X, AnyArray | list):
        X = Table.of_encoded(read_numbers("X", X), result._schema, can_mix=not formula.absorbs)
    allowed = Allowed(roles.drops, unseen, result._shares if unseen == "average" else None)
    X = arranged(
        result.model, read_new_rows(X, result._schema, result.model, sample_weight, allowed)
    )
    require_fitted_columns(result, X)
    if not is_traced(X):
        is_unweighted = sample_weight is None or is_traced(sample_weight)
        live = (
            np.full(len(X), sample_weight is None)
            if is_unweighted
            else np.asarray(sample_weight) > 0
        )
        result.model.check_rows(X, live)
    require_fitted_offset(result, offset)
    batch_ndim = result.info.status.ndim
    dtype = np.dtype(result._origin.dtype)
    is_known = result._has_seen_X and not is_traced(result._origin)
    origin = np.asarray(result._origin)[(0,) * batch_ndim] if is_known else None
    if offset is not None:
        offset = result.model.arrange_offset(rounded(read_offset(offset, X.shape[0]), dtype))
    return for_scoring(result), as_columns(X, dtype, origin=origin), offset


def _looked_up(X: Any, offset: Any, is_needed: bool) -> Any:
    """The column that an offset names. One that the fit kept may be absent, and is then None."""
    if not isinstance(offset, str):
        return offset
    if isinstance(X, Mapping) and offset in X:
        return X[offset]
    frame = as_frame("X", X)
    if frame is not None and (is_needed or offset in map(str, frame.columns)):
        return column_named(frame, "offset", offset)
    return offset if is_needed else None


def require_fitted_columns(result: Fit, X: Any) -> None:
    expected = result._origin.shape[result.info.status.ndim :]
    if result._has_seen_X and X.shape[1:] != expected:
        given, fitted = (" x ".join(map(str, shape)) or "1" for shape in (X.shape[1:], expected))
        raise ValueError(f"X has {given} columns, but the model was fitted on {fitted}.")


def require_fitted_offset(result: Fit, offset: Any) -> None:
    if offset is None and result._used_offset:
        name = result._roles and result._roles.offset
        wanted = f"the column {name!r} or offset=" if name else "offset="
        raise ValueError(
            f"This model was fitted with an offset, so it needs {wanted} here too; pass offset=0 "
            "for rates."
        )


def for_scoring(result: Fit) -> Fit:
    info = Info(result.info.status, None, result.info.objective, None)  # type: ignore[arg-type]
    labels = result._labels and result._labels.anonymous()
    state = result._state
    origin = result._origin
    return Fit(
        result.model, result._wrapped_params, info, None, labels, state, origin, False, False
    )
