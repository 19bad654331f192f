"""Scoring every k of k-NN from one search."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.dataset import add_offset
from jaxsl.core.model import Model
from jaxsl.core.precision import full_precision
from jaxsl.core.status import Status
from jaxsl.metrics.base import Metric
from jaxsl.models.neighbours import KNN
from jaxsl.selection.settings import Stack, structure_of
from jaxsl.selection.splits import Splits
from jaxsl.selection.study import Study


def searches_exactly(model: Model) -> bool:
    """Whether the neighbours for a smaller k are the first of those for a larger one."""
    return isinstance(model, KNN) and not (model.shortlist or model.distance.shortlist)


def differ_in_k_alone(models: Sequence[Model]) -> bool:
    if not all(map(searches_exactly, models)):
        return False
    rest = [model.replace(k=1) for model in models]
    return len(set(map(structure_of, rest))) == 1 and not Stack.of(rest).varying


def validate_every_k(
    study: Study, splits: Splits, metric: Metric, models: Sequence[Any]
) -> tuple[np.ndarray, np.ndarray]:
    """Scores and statuses, (models, splits). Only the held-out rows are searched for."""
    ks, test = np.array([model.k for model in models], np.int32), np.asarray(splits.test)
    rows = np.argsort(test == 0, axis=1, kind="stable")[
        :, : max(1, np.count_nonzero(test, axis=1).max())
    ]
    widest = models[int(ks.argmax())]
    outcomes = [
        _validate_split(
            study, metric, widest, ks, splits.train[split], test[split, held_out], held_out
        )
        for split, held_out in enumerate(rows)
    ]
    scores, status = (np.stack(part, axis=1) for part in zip(*outcomes, strict=True))
    return scores, status


@jax.jit
@full_precision
def _validate_split(
    study: Study, metric: Metric, model: KNN, ks: Array, train: Array, test: Array, rows: Array
) -> tuple[Array, Array]:
    result, held_out = (
        study.fit(model.replace(k=1), train),
        study.replace(data=study.data.take(rows)),
    )
    n_live = jnp.sum(study.weighted(train).weight > 0)  # type: ignore[operator]
    found = model.neighbors(result.params, held_out.data.tamed(), model.k, allow_fewer=True)

    def score(k: Array) -> Array:
        scores = add_offset(model.scores_from(result.params, found, k), held_out.data.offset)
        return held_out.measure(metric, model, scores, test)

    enough = ks <= n_live
    status = jnp.where(enough, result.info.status, jnp.int32(Status.INVALID_INPUT))
    return jnp.where(enough, lax.map(score, ks), jnp.nan), status


@functools.partial(jax.jit, static_argnames="every_k")
@full_precision
def left_out_scores(study: Study, model: KNN, every_k: bool) -> tuple[Array, Array]:
    """Each row's scores from the other rows, for the model's k or each k up to it; the status."""
    result = study.fit(model)
    found = model.neighbors(result.params, None, model.k)
    ks = jnp.arange(1 if every_k else model.k, model.k + 1, dtype=jnp.int32)
    scores = lax.map(
        lambda k: add_offset(model.scores_from(result.params, found, k), study.data.offset), ks
    )
    return scores if every_k else scores[0], result.info.status
