"""Scoring every k of k-NN from one search."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.model import Model
from jaxsl.core.pytree import structure_of
from jaxsl.distances.base import Distance
from jaxsl.models.neighbours import KNN
from jaxsl.runtime.compiling import compiled, compiled_with
from jaxsl.runtime.limits import check_row_memory
from jaxsl.selection.settings import Stack
from jaxsl.selection.shared_data import SharedData
from jaxsl.selection.splits import Splits, held_out_rows


def has_nested_neighbours(model: Model) -> TypeGuard[KNN]:
    """Whether the votes for a smaller k are the first of those for a larger one."""
    if not isinstance(model, KNN) or callable(model.weights):
        return False
    return not (model.shortlist or model.distance.shortlist)


def can_skip_itself(model: Model) -> TypeGuard[KNN]:
    """Whether skipping a row in a search equals leaving it out: a distance may have learned it."""
    return has_nested_neighbours(model) and type(model.distance).prepared is Distance.prepared


def one_search_serves(shared: SharedData, splits: Splits, models: Sequence[Model]) -> bool:
    nested = list(filter(has_nested_neighbours, models))
    if len(nested) < len(models):
        return False
    rest = [model.replace(k=1) for model in nested]
    live = slice(None) if shared.data.weight is None else np.asarray(shared.data.weight) > 0
    fewest = np.count_nonzero(np.asarray(splits.train)[:, live], axis=1).min()
    is_alike = len(set(map(structure_of, rest))) == 1 and not Stack.of(rest).varying
    return is_alike and max(model.k for model in nested) <= fewest


def validate_every_k(
    shared: SharedData, splits: Splits, metric: Any, models: Sequence[Any]
) -> tuple[Any, np.ndarray]:
    """Scores and statuses, (models, splits). Only the held-out rows are searched for."""
    ks = np.array([model.k for model in models], np.int32)
    test = np.asarray(splits.test)
    widest = models[int(ks.argmax())]
    outcomes = [
        _validate_split(
            shared, metric, widest, ks, splits.train[split], test[split, held_out], held_out
        )
        for split, held_out in enumerate(held_out_rows(splits))
    ]
    return jax.tree.map(lambda *parts: np.stack(parts, axis=1), *outcomes)


@compiled
def _validate_split(
    shared: SharedData,
    metric: Any,
    model: KNN,
    ks: Array,
    train: Array,
    test: Array,
    rows: Array,
) -> tuple[Array, Array]:
    result = shared.fit(model, train)
    held_out = shared.replace(data=shared.data.take(rows))
    found = model.neighbors(result.params, held_out.data.mask_deleted_rows(), model.k)

    def score(k: Array) -> Array:
        return held_out.measure(metric, model, model.scores_from(result.params, found, k), test)

    return lax.map(score, ks), jnp.full(len(ks), result.info.status)


@compiled_with("every_k")
def left_out_scores(shared: SharedData, model: KNN, every_k: bool) -> tuple[Array, Array]:
    """Each row's scores from the other rows, for the model's k or each k up to it; the status."""
    result = shared.fit(model)
    found = model.neighbors(result.params, None, model.k)
    ks = jnp.arange(1 if every_k else model.k, model.k + 1, dtype=jnp.int32)
    scores = lax.map(lambda k: model.scores_from(result.params, found, k), ks)
    work = "leave_one_out would keep {} scores"
    check_row_memory(work, scores.shape, shared.data.X, "lower k, or leave every_k out")
    return scores if every_k else scores[0], result.info.status
