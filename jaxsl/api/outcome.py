"""Telling the user how a fit ended."""

from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from jaxsl.core.fit import Fit
from jaxsl.core.model import Model
from jaxsl.core.status import (
    ConvergenceWarning,
    FitError,
    Info,
    SeparationWarning,
    Status,
    first_status,
    is_usable,
)
from jaxsl.models.on_features import behind_features
from jaxsl.runtime.tracing import is_traced
from jaxsl.runtime.warning import warn_caller
from jaxsl.runtime.zeros import maskable_nan_unless

Checked = TypeVar("Checked", Fit, Info)

_MAX_LISTED = 10
_EXPLANATIONS = {
    Status.MAX_ITER: ("the solver ran out of steps. Raise its max_iter."),
    Status.STALLED: (
        "the solver can go no further, but it has not reached the minimum. Check that the "
        "objective is smooth, rescale the columns, or use float64."
    ),
    Status.NONFINITE: (
        "the objective or its derivatives are NaN or infinite. Use a smaller step or a line "
        "search, or start from other parameters."
    ),
    Status.INVALID_INPUT: (
        "a traced argument holds NaN or inf, an unknown label, only one class, a singular class, "
        "too few rows, or a weight or hyperparameter out of range. Fit it outside jit and vmap, "
        "which names it."
    ),
    Status.SEPARATED: (
        "the data are separated, so the objective has no minimum and some parameters grow without "
        "limit."
    ),
}


def check(result: Checked) -> Checked:
    """Return `result` if every fit in it converged, and raise `FitError` if not.

    A fit under `jit` or `vmap` cannot warn, so check its result afterwards. This runs on the host:
    call it outside those transforms. A fit that was asked for no test of convergence, and so is
    `UNCHECKED`, passes too.

    Args:
        result: a `Fit` or an `Info`, single or a batch.

    Returns:
        The same `result`.

    Raises:
        FitError: with the cause and the remedy, and for a batch the entries that failed.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import jaxsl as sl
        >>> def ridge(l2):
        ...     return sl.fit(sl.LinearRegression(l2=l2), [[0], [1], [2]], [1, 3, 5])
        >>> path = jax.vmap(ridge)(np.array([0.0, 1.0, -1.0]))
        >>> sl.check(path)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        jaxsl.core.status.FitError: 1 of 3 fits failed.
        entries 2: INVALID_INPUT: ...
    """
    if not isinstance(result, Fit | Info):
        raise TypeError(f"check takes a Fit or an Info, not {type(result).__name__}.")
    info, model = (result.info, result.model) if isinstance(result, Fit) else (result, None)
    status = info.status
    if is_traced(status):
        raise TypeError("check runs on the host; call it on the result, outside jit and vmap.")
    statuses = np.asarray(status)
    failures = [
        (Status(code), statuses == code) for code in np.unique(statuses[~is_usable(statuses)])
    ]
    if not failures:
        return result
    if not statuses.ndim:
        raise FitError(_explain(failures[0][0], model))
    lines: list[str] = [
        f"entries {_list(entries)}: {_explain(code, model)}" for code, entries in failures
    ]
    count = f"{np.count_nonzero(~is_usable(statuses))} of {statuses.size} fits failed."
    raise FitError("\n".join([count, *lines]))


def raise_if_invalid(result: Fit) -> None:
    """Raise for a fault in concrete data that only fitting could find, such as a singular class."""
    info = result.info
    state = result._state
    is_known = not is_traced((info.status, state, result.classes))
    if is_known and int(info.status) == Status.INVALID_INPUT:
        classes = None if result.classes is None else np.asarray(result.classes).tolist()
        if reason := result.model.explain_invalid(state, info, classes):
            raise ValueError(reason)


def warn_unless_converged(info: Info, model: Model | None = None, cause: str = "") -> None:
    """Warn the caller of a verb, if the status is known."""
    if not is_traced(info.status) and not is_usable(status := Status(int(info.status))):
        category = SeparationWarning if status == Status.SEPARATED else ConvergenceWarning
        warn_caller(f"{_explain(status, model)} {cause}".rstrip(), category)


def warn_of_divergence() -> None:
    warn_caller(
        "MAX_ITER: the steps are too long, and the objective ended above where it began. Use a "
        "smaller step or a line search.",
        ConvergenceWarning,
    )


def mark_invalid(valid: Array, learned: Any, info: Info) -> tuple[Any, Info]:
    """Replace what was learned from invalid input with NaN, and say so in the status."""
    status = first_status((~valid, Status.INVALID_INPUT), otherwise=info.status)
    return maskable_nan_unless(valid, (learned, info.replace(status=status)))


def _explain(status: Status, model: Model | None) -> str:
    own = model and model.explain_stop(status)
    return f"{status.name}: {own or _EXPLANATIONS[status] + _advice(status, model)}"


def _advice(status: Status, model: Model | None) -> str:
    inner = model and behind_features(model)
    solver = getattr(inner, "solver", None)
    if status == Status.MAX_ITER and solver and not solver.is_automatic:
        return " A fixed step may be too long to settle; or use the default solver."
    if status != Status.SEPARATED:
        return ""
    penalties = jax.tree.leaves([getattr(inner, name, None) for name in ("l2", "l1")])
    if (
        penalties
        and all(np.ndim(each) < 2 for each in penalties)
        and any(np.all(np.asarray(each) > 1e-12) for each in penalties)
    ):
        return " The penalty does not hold the intercept: check that each outcome occurs."
    is_logit = type(getattr(inner, "loss", None)).__name__ in ("Logistic", "Binomial")
    return (
        " Add a penalty on every column, such as l2=1e-4 (for LDA, shrinkage), "
        f"{'use FirthRegression, ' * is_logit}or remove the columns or classes responsible."
    )


def _list(entries: np.ndarray) -> str:
    places = [str(at[0] if len(at) == 1 else tuple(at)) for at in np.argwhere(entries).tolist()]
    if len(places) > _MAX_LISTED:
        places[_MAX_LISTED:] = [f"and {len(places) - _MAX_LISTED} more"]
    return ", ".join(places)
