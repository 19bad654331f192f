"""Cross-validation."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsl.core.compiling import compiled_for_each
from jaxsl.core.model import Model
from jaxsl.core.pytree import Pytree
from jaxsl.core.status import Info
from jaxsl.metrics.base import Metric
from jaxsl.selection.budget import DEFAULT_MEMORY, map_within
from jaxsl.selection.settings import Stack
from jaxsl.selection.splits import Splits, read_splits
from jaxsl.selection.study import Study, require_metric, warn_of_failures


class CrossValidation(Pytree):
    """The metric on each split's test rows, never negated, and how each split's fit ended."""

    scores: Array
    info: Info


def cross_validate(
    model: Model,
    X: Any,
    y: Any,
    splits: Splits,
    *,
    metric: Metric,
    sample_weight: Any = None,
    offset: Any = None,
    classes: Any = None,
    key: Array | None = None,
    memory: float = DEFAULT_MEMORY,
) -> CrossValidation:
    """Fit on each split's training weights and score on its test weights, over one shared X.

    `sample_weight` multiplies both. The fits run in chunks of about `memory` bytes of scratch.

    >>> import jaxsl as sl
    >>> X, y, splits = [[0], [1], [2], [3]], [0, 1, 2, 4], sl.selection.kfold(4, 2)
    >>> error = sl.metrics.mean_absolute_error
    >>> cross_validate(sl.LinearRegression(), X, y, splits, metric=error).scores.round(4).tolist()
    [1.5, 0.5]
    """
    require_metric(metric)
    model, study = Study.admit(model, X, y, sample_weight, offset, classes, key)
    splits = read_splits(splits, study.n_rows, study.data.X.dtype)
    pairs = None, np.arange(len(splits), dtype=np.int32)
    result = _validate(study, splits, metric, [model], pairs, memory)
    warn_of_failures(result.info)
    return result


def validate_models(
    study: Study, splits: Splits, metric: Metric, models: Sequence[Model], memory: float
) -> CrossValidation:
    """For models of one structure: (models, splits)."""
    pairs = tuple(np.indices((len(models), len(splits)), np.int32).reshape(2, -1))
    flat = _validate(study, splits, metric, models, pairs, memory)
    return jax.tree.map(lambda a: a.reshape(len(models), len(splits), *a.shape[1:]), flat)


def _validate(
    study: Study, splits: Splits, metric: Metric, models: Sequence[Model], pairs: Any, memory: float
) -> CrossValidation:
    def run(models: Sequence[Model]) -> tuple[Array, Info]:
        stack = Stack.of(models) if len(models) > 1 else Stack(models[0], {})
        return map_within(memory, _validate_pair, (study, splits, metric, stack), pairs)

    return CrossValidation(*study.hasty_first(models, run))


@compiled_for_each
def _validate_pair(shared: tuple[Study, Splits, Metric, Stack], pair: Any) -> tuple[Array, Info]:
    (study, splits, metric, models), (candidate, split) = shared, pair
    model = models.entry(candidate)
    result = study.fit(model, splits.train[split])
    score = study.measure(metric, model, study.scores(result), splits.test[split])
    return score, result.info
