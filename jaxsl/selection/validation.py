"""Cross-validation."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsl.core.fit import Fit
from jaxsl.core.model import Model
from jaxsl.core.padding import padded
from jaxsl.core.status import Info, Status
from jaxsl.core.tabular import Tabular
from jaxsl.inputs.arrays import is_sharded
from jaxsl.inputs.queries import for_scoring
from jaxsl.losses.regression import Squared
from jaxsl.metrics.base import Metric
from jaxsl.models.on_features import innermost
from jaxsl.reports.table import Table, crossed, of_columns, positions
from jaxsl.runtime.compiling import compiled, compiled_for_each
from jaxsl.runtime.placement import can_copy, on_device
from jaxsl.runtime.tracing import is_eager, is_traced
from jaxsl.selection.budget import DEFAULT_MEMORY, map_fits, require_memory
from jaxsl.selection.settings import Stack, is_l1_path
from jaxsl.selection.shared_data import SharedData, needs_fallback, require_metric, warn_of_failures
from jaxsl.selection.splits import Splits, read_splits

# Up to this many fits, and this many numbers in them all, a batch would not repay its compiling.
_MOST_FITS_IN_TURN = 32
_MOST_NUMBERS_IN_TURN = 2**25
# This many models fill a matrix product on their own, so each split is then a batch.
_LEAST_MODELS_BY_SPLIT = 16
# A class with fewer test rows than this, or a smaller share of them, is rare.
_RARE_ROWS = 5
_RARE_SHARE = 0.05


class CrossValidation(Tabular):
    """The score and the outcome of each split, as `cross_validate` returns them.

    Attributes:
        scores: `(splits,)`, the metric on each split's test rows, never negated. A metric that
            gives an array adds its own axes.
        info: How each split's fit ended, as an `Info` with a first axis for the splits.

    Examples:
        >>> import jaxsl as sl
        >>> X, y = [[-1], [1], [-1], [1]], [-1, 1, -3, 3]
        >>> splits = sl.selection.kfold(4, 2)
        >>> model, error = sl.LinearRegression(), sl.metrics.mean_squared_error
        >>> found = sl.selection.cross_validate(model, X, y, splits, metric=error)
        >>> print(f"{found.scores.mean():.2f}", found.info.converged.tolist())
        4.00 [True, True]
    """

    scores: Array
    info: Info

    def _columns(self) -> dict[str, Any]:
        status = np.asarray(self.info.status)
        scores = np.asarray(self.scores).reshape(status.size, -1).T
        names = ["score"] if len(scores) == 1 else [f"score_{j}" for j in range(len(scores))]
        fits = positions(status.shape[:-1]) if status.ndim > 1 else {}
        keys = crossed(fits, {"split": range(status.shape[-1])})
        statuses = {"status": [Status(code).name for code in status.flat]}
        return keys | dict(zip(names, scores, strict=True)) | statuses

    def _table(self) -> Table:
        is_plain = self.scores.ndim == 1
        mean = [f"mean score {np.mean(np.asarray(self.scores)):.5g}"] if is_plain else []
        return of_columns(self._columns(), *mean)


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

    A pipeline's transforms are learned afresh in each split. A fit that fails is named in a
    warning, and shows in `info`. The call can be traced.

    Args:
        model: The model to assess.
        X: The inputs, with `n` rows, as for `fit`.
        y: The responses or labels, as for `fit`.
        splits: The training and test weights, such as `kfold(n, 5)`.
        metric: One of `jaxsl.metrics`, or your own from `metrics.metric`.
        sample_weight: `(n,)` weights, which multiply both the training and the test weights.
        offset: What is added to each row's score, as for `fit`.
        classes: All the labels, as for `fit`.
        key: A random key, for a model that needs one.
        memory: About how many bytes of scratch a chunk of fits may take.

    Returns:
        A `CrossValidation`, with `scores` of shape `(splits,)` and each fit's `info`.

    Examples:
        The folds have slopes of 1 and 3, so each fit misses the other fold's rows by 2.

        >>> import jaxsl as sl, numpy as np
        >>> X, y = [[-1], [1], [-1], [1]], [-1, 1, -3, 3]
        >>> splits = sl.selection.kfold(4, 2)
        >>> model, error = sl.LinearRegression(), sl.metrics.mean_squared_error
        >>> found = sl.selection.cross_validate(model, X, y, splits, metric=error)
        >>> print(np.array(found.scores).round(2))
        [4. 4.]
    """
    require_metric(metric)
    model, shared = SharedData.prepare(model, X, y, sample_weight, offset, classes, key)
    splits = read_splits(splits, shared.n_rows, shared.data.X.dtype)
    result = on_device(_validate(shared.centred_for(model), splits, metric, [model], memory))
    warn_of_failures(result.info)
    return result


def validate_models(
    shared: SharedData, splits: Splits, metric: Metric, models: Sequence[Model], memory: float
) -> CrossValidation:
    """For models of one structure, on the host: (models, splits)."""
    flat = jax.device_get(_validate(shared, splits, metric, models, memory))
    return jax.tree.map(lambda a: a.reshape(len(models), len(splits), *a.shape[1:]), flat)


def _validate(
    shared: SharedData, splits: Splits, metric: Metric, models: Sequence[Model], memory: float
) -> CrossValidation:
    require_memory(memory)
    _require_tested_classes(shared, splits)
    shared = shared.anonymous()
    X = shared.data.X
    n_fits = len(models) * len(splits)
    is_few = is_eager() and n_fits <= _MOST_FITS_IN_TURN and X.pads_rows and can_copy(X)
    if is_few and n_fits * X.values.size <= _MOST_NUMBERS_IN_TURN:
        return _validate_in_turn(shared, splits, metric, models)
    stack = Stack.of(models) if len(models) > 1 else Stack(models[0], {})
    return _validate_at_once(shared, splits, metric, stack, len(models), memory)


def _require_tested_classes(shared: SharedData, splits: Splits) -> None:
    """Refuse a split that never trains on a class that is a real part of its test rows."""
    data = shared.data
    rows = data.y, data.weight, splits, shared.labels
    if shared.labels is None or data.y.ndim > 1 or is_traced(rows) or is_sharded(data.y):
        return
    y = np.asarray(data.y)
    is_live = (y >= 0) & (True if data.weight is None else np.asarray(data.weight) > 0)
    for split, sides in enumerate(zip(*jax.device_get((splits.train, splits.test)), strict=True)):
        trained, tested = (
            np.bincount(y[is_live & (side > 0)], minlength=shared.labels.count) for side in sides
        )
        is_lacking = (trained == 0) & (tested >= max(_RARE_ROWS, _RARE_SHARE * tested.sum()))
        if is_lacking.any():
            label = np.asarray(shared.labels.values).tolist()[is_lacking.argmax()]
            raise ValueError(
                f"Split {split} tests {tested[is_lacking.argmax()]:,} rows of the class {label!r}, "
                "and trains on none. If the rows are sorted by class, use stratified_kfold(y, k), "
                "or shuffle them with key=."
            )


def _counts_rows(_: Any, __: Any, metric: Metric, *others: Any) -> bool:
    return metric.is_own  # The user's own metric is promised every row, and no others.


@padded(unless=_counts_rows, cost=lambda _, splits, *rest: len(splits) * rest[2])
def _validate_at_once(
    shared: SharedData, splits: Splits, metric: Metric, stack: Stack, n_models: int, memory: float
) -> CrossValidation:
    is_squared = isinstance(getattr(innermost(stack.first), "loss", None), Squared)
    shares_work = is_squared and n_models >= _LEAST_MODELS_BY_SPLIT
    if is_eager() and (shares_work or is_l1_path(stack)):
        return _validate_by_split(shared, splits, metric, stack, n_models, memory)
    candidates, folds = np.indices((n_models, len(splits)), np.int32).reshape(2, -1)
    pairs = candidates if n_models > 1 else None, folds
    common = shared, splits, metric, stack
    return CrossValidation(*map_fits(memory, _validate_pair, common, pairs))


def _validate_by_split(
    shared: SharedData, splits: Splits, metric: Metric, models: Stack, n_models: int, memory: float
) -> CrossValidation:
    """Fits to one split have the same weights, so they can share a Gram matrix or a path."""
    shared = on_device(shared)
    splits = jax.device_get(splits)
    candidates = np.arange(n_models, dtype=np.int32)
    outcomes = [
        map_fits(memory, _validate_candidate, (shared, train, test, metric, models), candidates)
        for train, test in zip(splits.train, splits.test, strict=True)
    ]

    def by_model(*parts: Array) -> np.ndarray:
        return np.stack(parts, axis=1).reshape(n_models * len(parts), *parts[0].shape[1:])

    return CrossValidation(*jax.tree.map(by_model, *outcomes))


@compiled_for_each
def _validate_candidate(common: Any, candidate: Array) -> tuple[Any, Array]:
    shared, train, test, metric, models = common
    return _fit_and_score(shared, train, test, metric, models.entry(candidate))


@compiled_for_each
def _validate_pair(
    common: tuple[SharedData, Splits, Metric, Stack], pair: Any
) -> tuple[Any, Array]:
    shared, splits, metric, models = common
    candidate, split = pair
    # What the user's own jit closes over would be constant-folded, for seconds.
    shared, splits = jax.tree.map(jax.lax.optimization_barrier, (shared, splits))
    model = models.entry(candidate)
    return _fit_and_score(shared, splits.train[split], splits.test[split], metric, model)


def _fit_and_score(
    shared: SharedData, train: Array, test: Array, metric: Metric, model: Model
) -> tuple[Any, Array]:
    result = shared.fit(model, train)
    score = shared.measure(metric, model, shared.scores(result), test)
    return (score, result.info), needs_fallback(result)


def _validate_in_turn(
    shared: SharedData, splits: Splits, metric: Metric, models: Sequence[Model]
) -> CrossValidation:
    """A few small fits run one after another, in the program that `fit` itself uses."""
    shared = shared.replace(data=jax.device_get(shared.data))
    splits = jax.device_get(splits)
    outcomes = []
    for model in models:
        for train, test in zip(splits.train, splits.test, strict=True):
            result = shared.fit(model, train)
            held_out = shared.weighted(test)
            if test.any() and not metric.is_own:
                held_out = held_out.take(np.flatnonzero(test))
            score = _score(for_scoring(result), shared.replace(data=held_out, key=None), metric)
            outcomes.append(CrossValidation(score, result.info))
    return jax.tree.map(lambda *parts: np.stack(parts), *outcomes)


@padded(columns=True, queries=("held_out",), unless=_counts_rows)
@compiled
def _score(result: Fit, held_out: SharedData, metric: Metric) -> Array:
    return held_out.measure(metric, result.model, held_out.scores(result))
