"""Choosing hyperparameters from a grid."""

import collections
import itertools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsl.api.fitting import fit
from jaxsl.api.named import read_call
from jaxsl.core.model import Model, Task
from jaxsl.core.pytree import structure_of
from jaxsl.core.status import ConvergenceWarning, FitError, Status, is_usable
from jaxsl.inputs.hyperparameters import checked
from jaxsl.metrics.base import Metric
from jaxsl.models.on_features import behind_features
from jaxsl.runtime.limits import check_memory
from jaxsl.runtime.tracing import is_traced
from jaxsl.selection.budget import DEFAULT_MEMORY
from jaxsl.selection.choosing import (
    chosen,
    complexity_of,
    with_ridge_for_each_output,
)
from jaxsl.selection.measures import Metrics, read_metrics, require_ranking
from jaxsl.selection.scoreboard import Search, Settings, eligible
from jaxsl.selection.settings import most_penalised, read_candidates, read_grid, with_settings
from jaxsl.selection.shared_data import SharedData, with_loss_of
from jaxsl.selection.splits import Splits, read_splits
from jaxsl.selection.validation import validate_models

# What Python spends on a candidate's settings and its model.
_CANDIDATE_BYTES = 2000


def grid_search(
    model: Model,
    X: Any,
    y: Any,
    splits: Any = 5,
    *,
    grid: Any,
    metric: Any = None,
    per_output: bool = False,
    rule: str = "best",
    complexity: Callable[[Settings], Any] | None = None,
    refit: bool = True,
    sample_weight: Any = None,
    offset: Any = None,
    classes: Any = None,
    missing: str = "raise",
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
        y: The responses or labels, a column's name or a formula, as for `fit`.
        splits: As for `cross_validate`.
        grid: The values for each hyperparameter, by its path in the model, such as
            `{"l2": [0.1, 1], "loss.delta": [1, 2]}`. Or it is a list, with a dict of settings
            for each candidate.
        metric: What ranks the candidates, by its mean over the splits, with the default of
            `cross_validate`. Of a list the first ranks them, and the others are reported.
        per_output: Whether each column of y gets a ridge penalty of its own. The grid is then of
            `l2` alone. For squared error, one eigendecomposition in each split serves them all.
        rule: `"best"`, or `"one_se"` for the simplest within one standard error of the best.
        complexity: For `"one_se"`, a function of a candidate's dict of settings that sorts the
            simplest first. By default larger penalties, `k`, bandwidths, spans and shrinkage are
            simpler, and so are lower degrees and fewer components.
        refit: Whether to fit the chosen candidate to all the rows.
        sample_weight: `(n,)` weights, which multiply both the training and the test weights.
        offset: What is added to each row's score, as for `fit`.
        classes: All the labels, as for `fit`.
        missing: As for `fit`.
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
    if rule not in ("best", "one_se"):
        raise ValueError(f'rule must be "best" or "one_se", not {rule!r}.')
    candidates = read_candidates(model, grid) if isinstance(grid, list | tuple) else _crossed(grid)
    paths = list(candidates[0])
    ranks = list(map(complexity or complexity_of, candidates)) if rule == "one_se" else None
    own = [with_settings(model, settings) for settings in candidates]
    call = read_call(most_penalised(own), X, y, sample_weight, offset, missing)
    models = list(map(call.wrapped, own))
    _, shared = SharedData.prepare(most_penalised(models), *call.rows, classes, key)
    splits = read_splits(splits, shared.data)
    if is_traced((shared, splits, models)):
        raise TypeError("grid_search chooses on the host; under jit or vmap, use cross_validate.")

    metrics = read_metrics(metric, shared.labels)
    each = metrics.each if isinstance(metrics, Metrics) else {_plain_name(metrics): metrics}
    name, ranking = next(iter(each.items()))
    require_ranking(ranking)
    if any("loss" in path.split(".") for path in paths):
        # Each family has a scale of its own, so one of them judges all the candidates.
        each = {n: checked(with_loss_of(model, m), shared.data.X.dtype) for n, m in each.items()}
    if per_output:
        _require_outputs(paths, shared)
        each = {n: m if m.is_own else m.using(per_output=True) for n, m in each.items()}
    found, status = _validate(
        shared.centred_for(*models), splits, Metrics(each), models, memory, per_output
    )
    scores = found.pop(name)
    if scores.shape[2:] != (shared.data.y.shape[1:] if per_output else ()):
        raise TypeError(
            f"{ranking} must give one number{' for each output' * per_output} to rank models by."
        )
    has_budget = np.array([_has_budget(model, paths) for model in models])[:, None]
    status = np.where(has_budget & (status == Status.MAX_ITER), Status.UNCHECKED, status)
    gains = eligible(scores, status) * (1 if ranking.greater_is_better else -1)
    overall = np.fmax.reduce(scores, axis=2) if per_output else scores
    _report_failures(candidates, overall, status, shared.labels is not None)
    best = chosen(gains, ranks)
    model = with_ridge_for_each_output(model, candidates, best) if per_output else own[best]
    rows: Any = {"sample_weight": sample_weight, "offset": offset, "classes": classes, "key": key}
    result = fit(model, X, y, **rows, missing=missing) if refit else None
    return Search(candidates, scores, status, best, model, result, name, rule, found)


def _crossed(grid: Any) -> list[Settings]:
    lists = read_grid(grid)
    work = "The grid would have {} candidates"
    shape = [len(values) for values in lists.values()]
    check_memory(work, shape, np.uint8, "use a coarser grid, or tune", copies=_CANDIDATE_BYTES)
    return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]


def _plain_name(metric: Metric) -> str:
    return getattr(metric.formula, "__name__", "score")


def _require_outputs(paths: list[str], shared: SharedData) -> None:
    if shared.labels is not None or shared.data.y.ndim != 2:
        raise ValueError("per_output is for a regression whose y is (n, K).")
    if [path.rpartition(".")[2] for path in paths] != ["l2"]:
        raise ValueError(f"Only l2 can differ between outputs, and the grid has {paths}.")


def _validate(
    shared: SharedData,
    splits: Splits,
    metrics: Metrics,
    models: list[Model],
    memory: float,
    per_output: bool,
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each metric's scores, and the statuses, as (models, splits)."""
    models = [checked(model, shared.data.X.dtype) for model in models]
    if len({model.task is Task.REGRESSION for model in models}) > 1:
        raise ValueError("The grid mixes regressions and classifiers.")
    if hasattr(models[0], "k"):
        from jaxsl.selection import neighbours  # Slow to import.

        if neighbours.one_search_serves(shared, splits, models):
            return neighbours.validate_every_k(shared, splits, metrics, models)
    if per_output:
        from jaxsl.selection.ridge import validate_ridge

        if scores := validate_ridge(shared, splits, metrics, models):
            return scores, np.full((len(models), len(splits)), Status.CONVERGED.value)
    groups = collections.defaultdict(list)
    for index, model in enumerate(models):
        groups[structure_of(model)].append(index)
    found = [
        validate_models(shared, splits, metrics, [models[i] for i in members], memory)
        for members in groups.values()
    ]
    order = np.argsort(np.concatenate(list(groups.values())))
    outcomes = [(each.scores, each.info.status) for each in found]
    scores, status = jax.tree.map(lambda *parts: np.concatenate(parts)[order], *outcomes)
    return {name: values.astype(float) for name, values in scores.items()}, status.astype(int)


def _has_budget(model: Model, paths: Iterable[str]) -> bool:
    """Whether running out of steps is how its fits are meant to end."""
    inner = behind_features(model)
    solver = getattr(inner, "solver", None)
    has_fixed_steps = hasattr(inner, "step_size") or not getattr(solver, "descends", True)
    return has_fixed_steps or any(path.endswith("max_iter") for path in paths)


def _report_failures(
    candidates: list[Settings],
    scores: np.ndarray,
    status: np.ndarray,
    has_classes: bool,
) -> None:
    failed = np.isnan(eligible(scores, status)).any(axis=1)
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
