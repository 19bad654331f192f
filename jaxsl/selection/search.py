"""Choosing hyperparameters from a grid."""

import collections
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from jax import Array

from jaxsl.api.fitting import fit
from jaxsl.core.model import Model, Task
from jaxsl.core.pytree import structure_of
from jaxsl.core.status import ConvergenceWarning, FitError, Status, is_usable
from jaxsl.inputs.hyperparameters import checked
from jaxsl.metrics.base import Metric
from jaxsl.models.on_features import behind_features
from jaxsl.runtime.contexts import is_incidental
from jaxsl.runtime.limits import check_memory
from jaxsl.runtime.tracing import is_traced
from jaxsl.selection.budget import DEFAULT_MEMORY
from jaxsl.selection.scoreboard import Search, Settings, eligible, standard_error
from jaxsl.selection.settings import most_penalised, read_grid, with_settings
from jaxsl.selection.shared_data import SharedData, require_metric, with_loss_of
from jaxsl.selection.splits import Splits, read_splits
from jaxsl.selection.validation import validate_models

# What Python spends on a candidate's settings and its model.
_CANDIDATE_BYTES = 2000
# Beside this many fits, one more that takes four times as long is hardly seen.
_MANY_FITS = 64
# Which way each hyperparameter makes a model more flexible.
_FLEXIBILITY = dict.fromkeys(("l1", "l2", "k", "bandwidth", "span", "shrinkage"), -1)
_FLEXIBILITY |= dict.fromkeys(("degree", "n_components"), 1)


def grid_search(
    model: Model,
    X: Any,
    y: Any,
    splits: Splits,
    *,
    grid: Mapping[str, Any],
    metric: Metric,
    rule: str = "best",
    complexity: Callable[[Settings], Any] | None = None,
    refit: bool = True,
    sample_weight: Any = None,
    offset: Any = None,
    classes: Any = None,
    key: Array | None = None,
    memory: float = DEFAULT_MEMORY,
) -> Search:
    """Cross-validate every combination in `grid`, choose one, and fit it to all the rows.

    Candidates that differ in numbers alone run as one program. One that fails on any split is
    reported in a warning and never chosen. The choice is made on the host, so this cannot be
    traced.

    Args:
        model: The model whose hyperparameters the grid replaces.
        X: The inputs, with `n` rows, as for `fit`.
        y: The responses or labels, as for `fit`.
        splits: The training and test weights, such as `kfold(n, 5)`.
        grid: The values for each hyperparameter, by its path in the model, such as
            `{"l2": [0.1, 1], "loss.delta": [1, 2]}`.
        metric: What ranks the candidates, by its mean over the splits.
        rule: `"best"`, or `"one_se"` for the simplest within one standard error of the best.
        complexity: For `"one_se"`, a function of a candidate's dict of settings that sorts the
            simplest first. By default larger penalties, `k`, bandwidths, spans and shrinkage are
            simpler, and so are lower degrees and fewer components.
        refit: Whether to fit the chosen candidate to all the rows.
        sample_weight: `(n,)` weights, which multiply both the training and the test weights.
        offset: What is added to each row's score, as for `fit`.
        classes: All the labels, as for `fit`.
        key: A random key, for a model that needs one.
        memory: About how many bytes of scratch a chunk of fits may take.

    Returns:
        A `Search`, with `scores` of shape `(candidates, splits)`, the chosen `model` and its `fit`.

    Raises:
        FitError: If every candidate fails on some split.

    Examples:
        >>> import jaxsl as sl
        >>> X, y = [[-1], [1], [-1], [1]], [-1, 1, -3, 3]
        >>> splits = sl.selection.kfold(4, 2)
        >>> search = sl.selection.grid_search(
        ...     sl.LinearRegression(), X, y, splits,
        ...     grid={"l2": [0.0, 1.0, 9.0]}, metric=sl.metrics.mean_squared_error,
        ... )
        >>> print(search.mean.round(2), search.candidates[search.best])
        [4.   3.25 4.45] {'l2': 1.0}
    """
    require_metric(metric)
    if metric.greater_is_better is None:
        raise TypeError(f"{metric} cannot rank models; use one that gives a number.")
    if rule not in ("best", "one_se"):
        raise ValueError(f'rule must be "best" or "one_se", not {rule!r}.')
    lists = read_grid(grid)
    work = "The grid would have {} candidates"
    shape = [len(values) for values in lists.values()]
    check_memory(work, shape, np.uint8, "use a coarser grid, or tune", copies=_CANDIDATE_BYTES)
    candidates = [
        dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())
    ]
    ranks = (
        [(complexity or _complexity)(settings) for settings in candidates]
        if rule == "one_se"
        else None
    )
    models = [with_settings(model, settings) for settings in candidates]
    _, shared = SharedData.prepare(
        most_penalised(models), X, y, sample_weight, offset, classes, key
    )
    splits = read_splits(splits, shared.n_rows, shared.data.X.dtype)
    if is_traced((shared, splits, models)):
        raise TypeError("grid_search chooses on the host; under jit or vmap, use cross_validate.")

    if any("loss" in path.split(".") for path in lists):
        # Each family has a scale of its own, so one of them judges all the candidates.
        metric = checked(with_loss_of(model, metric), shared.data.X.dtype)
    scores, status = _validate(shared.centred_for(*models), splits, metric, models, memory)
    has_budget = np.array([_has_budget(model, lists) for model in models])[:, None]
    status = np.where(has_budget & (status == Status.MAX_ITER), Status.UNCHECKED, status)
    gains = eligible(scores, status) * (1 if metric.greater_is_better else -1)
    _report_failures(
        candidates, scores, status, np.isnan(gains).any(axis=1), shared.labels is not None
    )
    best = int(np.nanargmax(gains.mean(axis=1)))
    if ranks is not None:
        near = gains.mean(axis=1) >= gains[best].mean() - np.nan_to_num(standard_error(gains)[best])
        best = min(np.flatnonzero(near).tolist(), key=lambda i: (ranks[i], -gains[i].mean()))
    rows = {"sample_weight": sample_weight, "offset": offset, "classes": classes, "key": key}
    with is_incidental(scores.size >= _MANY_FITS):
        result = fit(models[best], X, y, **rows) if refit else None
    name = getattr(metric.formula, "__name__", "score")
    return Search(candidates, scores, status, best, models[best], result, name, rule)


def _validate(
    shared: SharedData, splits: Splits, metric: Metric, models: list[Model], memory: float
) -> tuple[np.ndarray, np.ndarray]:
    models = [checked(model, shared.data.X.dtype) for model in models]
    if len({model.task is Task.REGRESSION for model in models}) > 1:
        raise ValueError("The grid mixes regressions and classifiers.")
    if hasattr(models[0], "k"):
        from jaxsl.selection import neighbours  # Slow to import.

        if neighbours.one_search_serves(shared, splits, models):
            return neighbours.validate_every_k(shared, splits, metric, models)
    groups = collections.defaultdict(list)
    for index, model in enumerate(models):
        groups[structure_of(model)].append(index)
    scores = np.empty((len(models), len(splits)))
    status = np.empty((len(models), len(splits)), int)
    for members in groups.values():
        result = validate_models(shared, splits, metric, [models[i] for i in members], memory)
        if result.scores.ndim != 2:
            raise TypeError(f"{metric} must give one number to rank models by.")
        scores[members] = result.scores
        status[members] = result.info.status
    return scores, status


def _has_budget(model: Model, paths: Iterable[str]) -> bool:
    """Whether running out of steps is how its fits are meant to end."""
    inner = behind_features(model)
    solver = getattr(inner, "solver", None)
    has_fixed_steps = hasattr(inner, "step_size") or not getattr(solver, "descends", True)
    return has_fixed_steps or any(path.endswith("max_iter") for path in paths)


def _complexity(settings: Settings) -> tuple[float, ...]:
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


def _report_failures(
    candidates: list[Settings],
    scores: np.ndarray,
    status: np.ndarray,
    failed: np.ndarray,
    has_classes: bool,
) -> None:
    if not failed.any():
        return
    first = int(failed.argmax())
    split = int(np.isnan(eligible(scores, status)[first]).argmax())
    code = Status(status[first, split])
    cause = f"ended as {code.name}" if code else f"scored {scores[first, split]}"
    message = (
        f"{failed.sum()} of {len(failed)} candidates failed on some split, and cannot be chosen. "
        f"The first, {candidates[first]}, {cause} on split {split}."
    )
    is_undefined = is_usable(code) and np.isnan(scores[first, split])
    if has_classes and (code in (Status.INVALID_INPUT, Status.SEPARATED) or is_undefined):
        message += " If a class is missing from a fold, use stratified_kfold."
    if failed.all():
        raise FitError(message)
    warnings.warn(message, ConvergenceWarning, stacklevel=3)
