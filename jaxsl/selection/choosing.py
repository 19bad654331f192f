"""Choosing among candidates by their scores on the splits, for the model or for each output."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsl.core.model import Model
from jaxsl.selection.scoreboard import Settings, standard_error
from jaxsl.selection.settings import with_settings

# Which way each hyperparameter makes a model more flexible.
_FLEXIBILITY = dict.fromkeys(("l1", "l2", "k", "bandwidth", "span", "shrinkage"), -1)
_FLEXIBILITY |= dict.fromkeys(("degree", "n_components"), 1)


def chosen(gains: np.ndarray, ranks: Sequence[Any] | None) -> int:
    """From (candidates, splits): the best, or with `ranks` the least within a standard error."""
    means = gains.mean(axis=1)
    best = int(np.nanargmax(means))
    if ranks is None:
        return best
    near = means >= means[best] - np.nan_to_num(standard_error(gains)[best])
    return min(np.flatnonzero(near).tolist(), key=lambda i: (ranks[i], -means[i]))


def chosen_for_each_output(gains: np.ndarray, ranks: Sequence[Any] | None) -> np.ndarray:
    """An output that no candidate has a score for, as a constant has no R^2, takes the first."""
    is_sound = ~np.isnan(gains).any(axis=1)
    first = is_sound.any(axis=1).argmax()
    outputs = zip(np.moveaxis(gains, 2, 0), is_sound.T, strict=True)
    return np.array([chosen(own, ranks) if sound.any() else first for own, sound in outputs])


def with_ridge_for_each_output(model: Model, candidates: list[Settings], best: np.ndarray) -> Model:
    [path] = candidates[0]
    penalties = np.array(np.broadcast_arrays(*(np.ravel(each[path]) for each in candidates)), float)
    return with_settings(model, {path: penalties[best].T})


def complexity_of(settings: Settings) -> tuple[float, ...]:
    signs = {path: _FLEXIBILITY.get(path.rpartition(".")[2]) for path in settings}
    if not any(signs.values()):
        raise ValueError(
            f"Which values of {list(settings)} are simpler is not known; pass complexity=."
        )
    return tuple(
        sign * float(np.sum(0 if settings[path] is None else settings[path]))
        for path, sign in signs.items()
        if sign
    )
