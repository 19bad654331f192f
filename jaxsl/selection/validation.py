"""Cross-validation."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsl.api.named import read_call
from jaxsl.core.fit import Fit
from jaxsl.core.model import Model
from jaxsl.core.padding import padded
from jaxsl.core.pytree import Pytree, static
from jaxsl.core.status import Info, Status
from jaxsl.core.tabular import Tabular
from jaxsl.inputs.queries import for_scoring
from jaxsl.losses.regression import Squared
from jaxsl.metrics.base import Metric
from jaxsl.models.on_features import innermost
from jaxsl.reports.table import Table, crossed, of_columns, positions
from jaxsl.runtime.compiling import compiled, compiled_for_each
from jaxsl.runtime.placement import can_copy, on_device
from jaxsl.runtime.tracing import is_eager
from jaxsl.selection.budget import DEFAULT_MEMORY, map_fits, require_memory
from jaxsl.selection.in_blocks import measure_sides
from jaxsl.selection.measures import Metrics, read_metrics
from jaxsl.selection.settings import Stack, is_l1_path
from jaxsl.selection.shared_data import SharedData, needs_fallback, warn_of_failures
from jaxsl.selection.splits import Splits, read_splits, require_tested_classes

# Up to this many fits, and this many numbers in them all, a batch would not repay its compiling.
_MOST_FITS_IN_TURN = 32
_MOST_NUMBERS_IN_TURN = 2**25
# This many models fill a matrix product on their own, so each split is then a batch.
_LEAST_MODELS_BY_SPLIT = 16


class CrossValidation(Tabular):
    """The score and the outcome of each split, as `cross_validate` returns them.

    Attributes:
        scores: `(splits,)`, the metric on each split's test rows, never negated. A metric that
            gives an array adds its own axes, and several metrics give a dict.
        train_scores: The same on each split's training rows.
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

    scores: Any
    info: Info
    train_scores: Any = None

    def _columns(self) -> dict[str, Any]:
        status = np.asarray(self.info.status)
        figures: dict[str, Any] = {}
        for prefix, side in (("", self.scores), ("train_", self.train_scores)):
            for name, values in ({} if side is None else _by_name(side)).items():
                parts = np.asarray(values).reshape(status.size, -1).T
                names = [name] if len(parts) == 1 else [f"{name}_{j}" for j in range(len(parts))]
                figures |= {prefix + own: part for own, part in zip(names, parts, strict=True)}
        fits = positions(status.shape[:-1]) if status.ndim > 1 else {}
        keys = crossed(fits, {"split": range(status.shape[-1])})
        statuses = {"status": [Status(code).name for code in status.flat]}
        return keys | figures | statuses

    def _table(self) -> Table:
        plain = {n: np.asarray(s) for n, s in _by_name(self.scores).items() if s.ndim == 1}
        return of_columns(self._columns(), *(f"mean {n} {s.mean():.5g}" for n, s in plain.items()))


class Judge(Pytree):
    """What is measured of each fit, and whether on its training rows too."""

    metric: Metric | Metrics
    trains: bool = static(default=False)

    @property
    def is_own(self) -> bool:
        return self.metric.is_own


def _by_name(scores: Any) -> dict[str, Any]:
    return scores if isinstance(scores, dict) else {"score": scores}


def cross_validate(
    model: Model,
    X: Any,
    y: Any,
    splits: Any = 5,
    *,
    metric: Any = None,
    sample_weight: Any = None,
    offset: Any = None,
    classes: Any = None,
    missing: str = "raise",
    key: Array | None = None,
    memory: float = DEFAULT_MEMORY,
) -> CrossValidation:
    """Fit on each split's training weights and score on its test weights, over one shared X.

    A pipeline's transforms are learned afresh in each split. A fit that fails is named in a
    warning, and shows in `info`. The call can be traced.

    Args:
        model: The model to assess.
        X: The inputs, with `n` rows, as for `fit`.
        y: The responses or labels, a column's name or a formula, as for `fit`.
        splits: A number of folds, which are stratified for classes and not shuffled; a `Splits`,
            such as `kfold(n, 5, key=key)`; or a scikit-learn splitter, or what its `split` gives.
        metric: One of `jaxsl.metrics`, or your own from `metrics.metric`, or a list or a dict of
            them. By default it is `accuracy` for a classifier and `r_squared` for a regression.
        sample_weight: `(n,)` weights, which multiply both the training and the test weights.
        offset: What is added to each row's score, as for `fit`.
        classes: All the labels, as for `fit`.
        missing: As for `fit`.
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
    call = read_call(model, X, y, sample_weight, offset, missing)
    model, shared = SharedData.prepare(call.wrapped(model), *call.rows, classes, key)
    splits = read_splits(splits, shared.data)
    judge = Judge(read_metrics(metric, shared.labels), trains=True)
    result = on_device(_validate(shared.centred_for(model), splits, judge, [model], memory))
    warn_of_failures(result.info)
    return result


def validate_models(
    shared: SharedData,
    splits: Splits,
    metric: Metric | Metrics,
    models: Sequence[Model],
    memory: float,
) -> CrossValidation:
    """For models of one structure, on the host: (models, splits)."""
    flat = jax.device_get(_validate(shared, splits, Judge(metric), models, memory))
    return jax.tree.map(lambda a: a.reshape(len(models), len(splits), *a.shape[1:]), flat)


def _validate(
    shared: SharedData, splits: Splits, judge: Judge, models: Sequence[Model], memory: float
) -> CrossValidation:
    require_memory(memory)
    require_tested_classes(splits, shared.data, shared.labels)
    shared = shared.anonymous()
    X = shared.data.X
    n_fits = len(models) * len(splits)
    is_few = is_eager() and n_fits <= _MOST_FITS_IN_TURN and X.pads_rows and can_copy(X)
    if is_few and n_fits * X.values.size <= _MOST_NUMBERS_IN_TURN:
        return _validate_in_turn(shared, splits, judge, models)
    stack = Stack.of(models) if len(models) > 1 else Stack(models[0], {})
    return _validate_at_once(shared, splits, judge, stack, len(models), memory)


def _counts_rows(_: Any, __: Any, judge: Judge, *others: Any) -> bool:
    return judge.is_own  # The user's own metric is promised every row, and no others.


@padded(unless=_counts_rows, cost=lambda _, splits, *rest: len(splits) * rest[2])
def _validate_at_once(
    shared: SharedData, splits: Splits, judge: Judge, stack: Stack, n_models: int, memory: float
) -> CrossValidation:
    is_squared = isinstance(getattr(innermost(stack.first), "loss", None), Squared)
    shares_work = is_squared and n_models >= _LEAST_MODELS_BY_SPLIT
    if is_eager() and (shares_work or is_l1_path(stack)):
        return _validate_by_split(shared, splits, judge, stack, n_models, memory)
    candidates, folds = np.indices((n_models, len(splits)), np.int32).reshape(2, -1)
    pairs = candidates if n_models > 1 else None, folds
    common = shared, splits, judge, stack
    return CrossValidation(*map_fits(memory, _validate_pair, common, pairs))


def _validate_by_split(
    shared: SharedData, splits: Splits, judge: Judge, models: Stack, n_models: int, memory: float
) -> CrossValidation:
    """Fits to one split have the same weights, so they can share a Gram matrix or a path."""
    shared = on_device(shared)
    splits = jax.device_get(splits)
    candidates = np.arange(n_models, dtype=np.int32)
    outcomes = [
        map_fits(memory, _validate_candidate, (shared, train, test, judge, models), candidates)
        for train, test in zip(splits.train, splits.test, strict=True)
    ]

    def by_model(*parts: Array) -> np.ndarray:
        return np.stack(parts, axis=1).reshape(n_models * len(parts), *parts[0].shape[1:])

    return CrossValidation(*jax.tree.map(by_model, *outcomes))


@compiled_for_each
def _validate_candidate(common: Any, candidate: Array) -> tuple[Any, Array]:
    shared, train, test, judge, models = common
    return _fit_and_score(shared, train, test, judge, models.entry(candidate))


@compiled_for_each
def _validate_pair(common: tuple[SharedData, Splits, Judge, Stack], pair: Any) -> tuple[Any, Array]:
    shared, splits, judge, models = common
    candidate, split = pair
    # What the user's own jit closes over would be constant-folded, for seconds.
    shared, splits = jax.tree.map(jax.lax.optimization_barrier, (shared, splits))
    model = models.entry(candidate)
    return _fit_and_score(shared, splits.train[split], splits.test[split], judge, model)


def _fit_and_score(
    shared: SharedData, train: Array, test: Array, judge: Judge, model: Model
) -> tuple[Any, Array]:
    result = shared.fit(model, train)
    sides = [test, train] if judge.trains else [test]
    tested, *trained = measure_sides(shared, judge.metric, model, result, sides)
    return (tested, result.info, *trained), needs_fallback(result)


def _validate_in_turn(
    shared: SharedData, splits: Splits, judge: Judge, models: Sequence[Model]
) -> CrossValidation:
    """A few small fits run one after another, in the program that `fit` itself uses."""
    shared = shared.replace(data=jax.device_get(shared.data))
    splits = jax.device_get(splits)
    outcomes = []
    for model in models:
        for train, test in zip(splits.train, splits.test, strict=True):
            result = shared.fit(model, train)
            sides = np.stack([test, train] if judge.trains else [test], axis=1)
            # One program scores both sides, on the rows that either has.
            is_read = sides.any(axis=1) | judge.is_own | (not sides.any())
            rows = shared.replace(data=shared.data.take(np.flatnonzero(is_read)), key=None)
            tested, *trained = _score(for_scoring(result), rows, judge.metric, sides[is_read])
            outcomes.append(CrossValidation(tested, result.info, *trained))
    return jax.tree.map(lambda *parts: np.stack(parts), *outcomes)


@padded(columns=True, queries=("held_out", "sides"), unless=_counts_rows)
@compiled
def _score(result: Fit, held_out: SharedData, metric: Metric | Metrics, sides: Array) -> Any:
    """The metric under each column of weights."""
    scores = held_out.scores(result)
    return [held_out.measure(metric, result.model, scores, weight) for weight in sides.T]
