"""Choosing among candidates by their scores on the splits, for the model or for each output."""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsl.core.model import Model
from jaxsl.selection.scoreboard import Settings, standard_error
from jaxsl.selection.settings import with_settings

# Which way each hyperparameter makes a model more flexible.
_FLEXIBILITY = dict.fromkeys(("l1", "l2", "k", "bandwidth", "span", "shrinkage"), -1)
_FLEXIBILITY |= dict.fromkeys(("degree", "n_components"), 1)


def chosen(gains: np.ndarray, ranks: Sequence[Any] | None) -> Any:
    """The best candidate, or with `ranks` the least within a standard error of it.

    `gains` are (candidates, splits), or have one more axis for a choice for each output. An output
    that no candidate has a score for, as a constant has no R^2, takes the first sound one.
    """
    by_output = gains.reshape(*gains.shape[:2], -1)
    means = by_output.mean(axis=1)
    is_sound = ~np.isnan(means)
    best = np.where(is_sound, means, -np.inf).argmax(axis=0)
    outputs = np.arange(len(best))
    if ranks is not None:
        errors = np.nan_to_num(standard_error(by_output[best, :, outputs]))
        is_near = means >= means[best, outputs] - errors
        in_order = sorted(ranks)
        places = np.array([bisect.bisect_left(in_order, rank) for rank in ranks])[:, None]
        is_least = places == np.where(is_near, places, len(ranks)).min(axis=0)
        best = np.where(is_near & is_least, means, -np.inf).argmax(axis=0)
    best = np.where(is_sound[best, outputs], best, is_sound.any(axis=1).argmax())
    return best if gains.ndim > 2 else int(best[0])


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
