"""Predicting from a Fit. Over a batch of fits, every result has the batch axes first."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.compiling import compiled, compiled_with
from jaxsl.core.dataset import Columns
from jaxsl.core.fit import Fit
from jaxsl.core.limits import require_row_room
from jaxsl.core.tracing import is_traced
from jaxsl.inputs.arrays import is_spread
from jaxsl.inputs.queries import admit_queries, require_fit
from jaxsl.inputs.spread import on_host

Reading = Callable[[Fit, Array], Array]


def decision_function(result: Fit, X: Any, *, offset: Any = None) -> Array:
    """The scores: (n,), or (n, K) for K classes or outputs."""
    return _read(_scores, result, *admit_queries(result, X, offset))


def predict(result: Fit, X: Any, *, offset: Any = None) -> Array | np.ndarray:
    """The mean response, or the likeliest of the user's own labels.

    Labels that JAX cannot hold, such as text, come back in NumPy. No label stands for a NaN score,
    so one is an error; where it is traced and cannot raise, see `predict_index`.
    """
    require_fit(result)
    labels, queries = result._labels, admit_queries(result, X, offset)
    if labels is None:
        return _read(_mean, result, *queries)
    index = _read(_index, result, *queries)
    if not is_traced(index) and (not is_spread(index) or index.min() < 0):
        _refuse_undecided(np.asarray(on_host(index)))
    if labels.numbers is not None:
        return _look_up(labels.numbers, index)
    if is_traced(index):
        raise TypeError(
            "JAX cannot hold these labels, so predict cannot be traced. Use predict_index, and "
            "look its answer up in result.classes afterwards."
        )
    return labels.values[np.asarray(on_host(index))]


def predict_index(result: Fit, X: Any, *, offset: Any = None) -> Array:
    """The predicted class's position in `result.classes`, or -1 where a score is NaN."""
    _require_classifier("predict_index", result)
    return _read(_index, result, *admit_queries(result, X, offset))


def predict_proba(result: Fit, X: Any, *, offset: Any = None) -> Array:
    """The probability of each of `result.classes`: (n, K), also for two classes."""
    _require_classifier("predict_proba", result)
    return _read(_probabilities, result, *admit_queries(result, X, offset))


@compiled_with("reading")
def _read(reading: Reading, result: Fit, X: Columns, offset: Array | None) -> Array:
    def read_one(result: Fit) -> Array:
        scores = result._scores(X, offset)
        work, remedy = "The rows would have {} scores", "pass them in batches"
        require_row_room(work, scores.shape, X, remedy, varies_with=scores)
        return reading(result, scores)

    return result.map(read_one)


def _scores(result: Fit, scores: Array) -> Array:
    return scores


def _mean(result: Fit, scores: Array) -> Array:
    return result.model.mean(scores)


def _probabilities(result: Fit, scores: Array) -> Array:
    return result.model.probabilities(scores)


def _index(result: Fit, scores: Array) -> Array:
    return result.model.positions(scores)


@compiled
def _look_up(classes: Array, index: Array) -> Array:
    labels = jnp.take_along_axis(classes, index.clip(0), axis=-1)
    return jnp.where(index < 0, jnp.nan, labels) if classes.dtype.kind == "f" else labels


def _refuse_undecided(index: np.ndarray) -> None:
    if (index < 0).any():
        *entry, row = np.argwhere(index < 0)[0].tolist()
        raise ValueError(
            f"The score of row {row}{f' under fit {entry}' if entry else ''} is NaN, so it has no "
            "label: either that row of X holds NaN or inf, or the fit failed (see check). "
            "predict_index gives -1 for such rows."
        )


def _require_classifier(verb: str, result: Fit) -> None:
    require_fit(result)
    if result._labels is None:
        raise TypeError(f"{verb} is for classifiers, and this fit is a regression; use predict.")
