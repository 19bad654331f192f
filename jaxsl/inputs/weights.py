"""What weights mean. That decides errors and resampling, and so it is never guessed."""

from typing import Any

import numpy as np

from jaxsl.core.dataset import Dataset
from jaxsl.core.model import Model
from jaxsl.inputs.sharded import on_host
from jaxsl.runtime.tracing import is_traced

KINDS = ("frequency", "precision", "trials", "sampling")


def require_kind(kind: Any, loss: Any = None) -> None:
    if kind is not None and not (isinstance(kind, str) and kind in KINDS):
        given = repr(kind) if isinstance(kind, str) else "numbers, which go in sample_weight="
        raise ValueError(f"weights must be one of {KINDS}, not {given}.")
    if kind in ("precision", "trials") and getattr(loss, "has_one_dispersion", False):
        raise ValueError(
            f"A power is estimated from rows of one dispersion, which {kind} weights deny. Fit "
            "totals with an offset of log(exposure), or give the power a number."
        )


def kind_of_weights(given: str | None, loss: Any, data: Dataset) -> str:
    """The kind that was given, or the only one that these weights can be."""
    require_kind(given, loss)
    if given or data.weight is None:
        return given or "frequency"
    takes_shares = getattr(loss, "takes_shares", False)
    if is_traced(data.weight):
        if takes_shares:
            return "trials"
    elif np.isin(weight := np.asarray(on_host(data.weight)), (0, 1)).all():
        return "frequency"
    elif takes_shares and _are_whole(weight):
        # A row that is all successes or all failures may as well be a repeated trial.
        is_binary = not is_traced(data.y) and _are_whole(np.asarray(on_host(data.y))[weight > 0])
        return "frequency" if is_binary else "trials"
    raise ValueError(
        'Say what sample_weight means, since the errors depend on it: weights="frequency" for '
        'repeats of a row, "precision" for exposures, populations or inverse variances, "sampling" '
        'for survey weights, or "trials" for a Binomial\'s. Inference also takes it from the fit.'
    )


def counted(model: Model, loss: Any, data: Dataset, given: str | None) -> Dataset:
    """For a model that estimates variances: knowing whether a weight is a count of observations."""
    if data.weight is None or not model.estimates_variances:
        return data
    if given == "sampling":
        raise ValueError(
            "Variances are estimated from a likelihood, and sampling weights give none. Use "
            "spline() and clustered errors."
        )
    if getattr(loss, "has_dispersion", False) and not is_traced(data.weight):
        given = kind_of_weights(given, loss, data)
    are_trials = given is None and getattr(loss, "takes_shares", False)
    return data.replace(has_precisions=are_trials or given in ("precision", "trials"))


def _are_whole(numbers: np.ndarray) -> bool:
    return np.allclose(numbers, np.round(numbers), rtol=1e-6, atol=0)
