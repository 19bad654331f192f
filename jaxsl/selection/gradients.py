"""Uses of the derivative through a fit."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxsl.api.fitting import fit
from jaxsl.api.named import read_call
from jaxsl.api.outcome import warn_unless_converged
from jaxsl.core.fit import Fit
from jaxsl.core.model import Model
from jaxsl.core.pytree import Pytree
from jaxsl.core.status import Info, is_usable
from jaxsl.inputs.hyperparameters import checked
from jaxsl.losses.base import mean_loss
from jaxsl.losses.unknowns import Likelihood, fitted_loss, unknowns
from jaxsl.metrics.base import Metric
from jaxsl.metrics.probabilities import average_precision, roc_auc
from jaxsl.models.loss_based import LossBased
from jaxsl.models.on_features import behind_features
from jaxsl.reports.text import describe
from jaxsl.runtime.compiling import compiled, compiled_with
from jaxsl.runtime.precision import nan_unless
from jaxsl.runtime.tracing import is_traced
from jaxsl.selection.measures import require_metric
from jaxsl.selection.settings import path_within, setting, with_settings
from jaxsl.selection.shared_data import SharedData, with_loss_of
from jaxsl.selection.splits import Splits, read_splits
from jaxsl.solvers.base import Solver, require_solver
from jaxsl.solvers.dispatch import minimize_tree
from jaxsl.solvers.lbfgs import LBFGS

# A penalty that is best at zero or infinity stops within e^12 of its start, where fits still work.
_LOG_RANGE = 12


class Tuned(Pytree):
    """The outcome of `tune`.

    Attributes:
        model: The model, with its tuned hyperparameters.
        fit: That model fitted to all the rows.
        score: Its mean held-out score, never negated.
        info: How the search over the hyperparameters ended.

    Examples:
        >>> import jaxsl as sl
        >>> X, y = [[-1], [1], [-1], [1]], [-1, 1, -3, 3]
        >>> splits = sl.selection.kfold(4, 2)
        >>> tuned = sl.selection.tune(sl.LinearRegression(l2=0.1), X, y, splits, over="l2")
        >>> print(f"{sl.predict(tuned.fit, [[1]])[0]:.1f}", bool(tuned.info.converged))
        1.2 True
        >>> print(tuned)  # doctest: +ELLIPSIS
        Tuned to a mean held-out score of ...LinearRegression(l2=...
    """

    model: Model
    fit: Fit
    score: Array
    info: Info

    def __str__(self) -> str:
        return f"Tuned to a mean held-out score of {describe(self.score)}.\n\n{self.fit}"


def tune(
    model: Model,
    X: Any,
    y: Any,
    splits: Any = 5,
    *,
    over: str | Sequence[str],
    metric: Metric | None = None,
    solver: Solver | None = None,
    sample_weight: Any = None,
    offset: Any = None,
    classes: Any = None,
    missing: str = "raise",
    key: Array | None = None,
) -> Tuned:
    """Improve the mean held-out score by gradient steps on the logarithms of hyperparameters.

    The gradient passes through each split's fit, so many numbers, such as a penalty for each
    column, can be tuned at once. It finds a local optimum, within a factor of `e^12` of the start.
    With many hyperparameters it overfits the splits, so judge the result on other rows.

    Args:
        model: The model, whose hyperparameters are the start.
        X: The inputs, with `n` rows, as for `fit`.
        y: The responses or labels, a column's name or a formula, as for `fit`.
        splits: The training and test weights, such as `kfold(n, 5)`.
        over: The path of a positive number or array in the model, such as `"l2"`, or a list of
            paths.
        metric: A smooth one. By default it is the model's own loss, without the penalty.
        solver: What takes the steps. By default `LBFGS(max_iter=100, tol=1e-2)`.
        sample_weight: `(n,)` weights, which multiply both the training and the test weights.
        offset: What is added to each row's score, as for `fit`.
        classes: All the labels, as for `fit`.
        missing: As for `fit`.
        key: A random key, for a model that needs one.

    Returns:
        A `Tuned`, with the `model`, its `fit` to all the rows and its held-out `score`.

    Raises:
        TypeError: If the metric is flat between jumps, as those of labels and ranks are.

    Examples:
        The two folds have slopes of 1 and 3, which predict each other best at `l2 = 2 / 3`.

        >>> import jaxsl as sl
        >>> X, y = [[-1], [1], [-1], [1]], [-1, 1, -3, 3]
        >>> splits = sl.selection.kfold(4, 2)
        >>> tuned = sl.selection.tune(sl.LinearRegression(l2=0.1), X, y, splits, over="l2")
        >>> print(f"l2 {tuned.model.l2:.1f}, loss {tuned.score:.2f}")
        l2 0.7, loss 1.60
    """
    require_solver(solver)
    call = read_call(model, X, y, sample_weight, offset, missing)
    given = model
    model, shared = SharedData.prepare(call.wrapped(model), *call.rows, classes, key)
    named = (over,) if isinstance(over, str) else tuple(over)
    paths = tuple(path_within(model, given, path) for path in named)
    _require_tunable(model, paths, metric)
    dtype = shared.data.X.dtype
    solver = checked(solver or LBFGS(max_iter=100, tol=1e-2), dtype)
    # The starting loss judges every step, since a family that is tuned changes its own scale.
    metric = metric and with_loss_of(model, metric)
    splits = read_splits(splits, shared.data)
    tuned, score, info = _tune(shared.centred_for(model), splits, model, metric, solver, paths)
    warn_unless_converged(info)
    if call.formula:
        tuned = with_settings(
            given, {n: setting(tuned, p) for n, p in zip(named, paths, strict=True)}
        )
    rows: Any = {"sample_weight": sample_weight, "offset": offset, "classes": classes, "key": key}
    return Tuned(tuned, fit(tuned, X, y, **rows, missing=missing), score, info)


def influence(
    model: Model,
    X: Any,
    y: Any,
    *,
    on: Callable[[Fit], Any],
    sample_weight: Any = None,
    offset: Any = None,
    classes: Any = None,
    missing: str = "raise",
    key: Array | None = None,
) -> Any:
    r"""The change in `on(fit)` if each training row were deleted, to first order.

    It is the derivative in the row's weight, taken through one fit:

    $$
    \Delta_i = -w_i \frac{\partial f}{\partial w_i}
    $$

    Args:
        model: The model to fit.
        X: The inputs, with `n` rows, as for `fit`.
        y: The responses or labels, a column's name or a formula, as for `fit`.
        on: `f`, any differentiable function of the `Fit`, such as a prediction or a held-out loss.
            It may return an array or a pytree.
        sample_weight: `(n,)` weights, which count as repeats of a row.
        offset: What is added to each row's score, as for `fit`.
        classes: All the labels, as for `fit`.
        missing: As for `fit`.
        key: A random key, for a model that needs one.

    Returns:
        What `on` returns, with a last axis of length `n` on each array.

    Examples:
        The first and last rows flatten the line, so its slope rises without either.

        >>> import jaxsl as sl, numpy as np
        >>> X, y = [[0], [1], [2], [3]], [1, 0, 3, 2]
        >>> model = sl.LinearRegression()
        >>> changes = sl.selection.influence(model, X, y, on=lambda fit: fit.params.coef[0])
        >>> print(np.array(changes).round(2))
        [ 0.12 -0.12 -0.12  0.12]

    References:
        Koh and Liang (2017), "Understanding black-box predictions via influence functions",
        *International Conference on Machine Learning*.
    """
    call = read_call(model, X, y, sample_weight, offset, missing)
    model, shared = SharedData.prepare(call.wrapped(model), *call.rows, classes, key)
    return _influence(shared, model, Partial(on))


def _require_tunable(model: Model, paths: tuple[str, ...], metric: Metric | None) -> None:
    for path in paths:
        start = setting(model, path)
        if not isinstance(start, np.ndarray | Array) or not (is_traced(start) or np.all(start > 0)):
            raise ValueError(
                f"{path} must be a traceable number with a positive start, not {start!r}."
            )
    if metric is not None:
        require_metric(metric)
        if metric.needs == "labels" or metric.formula in (
            roc_auc.formula,
            average_precision.formula,
        ):
            raise TypeError(
                f"{metric} is flat between its jumps; use a smooth one, or grid_search."
            )
    elif not isinstance(behind_features(model), LossBased):
        raise TypeError(f"{type(model).__name__} has no loss to hold out; pass metric=.")
    elif any("loss" in path.split(".") for path in paths):
        raise ValueError("A loss cannot judge its own hyperparameters; pass metric=.")


@compiled_with("paths")
def _tune(
    shared: SharedData,
    splits: Splits,
    model: Model,
    metric: Metric | None,
    solver: Solver,
    paths: tuple[str, ...],
) -> tuple[Model, Array, Info]:
    sign = -1 if metric is not None and metric.greater_is_better else 1

    def moved(steps: dict[str, Array]) -> Model:
        factors = {path: jnp.exp(_LOG_RANGE * jnp.tanh(steps[path] / _LOG_RANGE)) for path in paths}
        return with_settings(model, {path: setting(model, path) * factors[path] for path in paths})

    def held_out(model: Model, split: Splits) -> Array:
        result = shared.fit(model, split.train)
        scores = shared.scores(result)
        inner = behind_features(model)
        if metric is not None:
            value = shared.measure(metric, model, scores, split.test)
        else:
            assert isinstance(inner, LossBased)
            weights = shared.weighted(split.test).normalised_weights
            loss = inner.loss
            loss = Likelihood(fitted_loss(loss, result.params)) if unknowns(loss) else loss
            value = mean_loss(loss, scores, inner.target(shared.data), weights)
        return nan_unless(is_usable(result.info.status), value)

    def objective(steps: dict[str, Array]) -> Array:
        return sign * jax.vmap(held_out, (None, 0))(moved(steps), splits).mean()

    start = {path: jnp.zeros_like(setting(model, path)) for path in paths}
    steps, info = minimize_tree(objective, start, solver, shared.data.valid)
    return moved(steps), sign * info.objective, info


@compiled
def _influence(shared: SharedData, model: Model, on: Partial) -> Any:
    def after_deleting(fraction: Array) -> Any:
        return on(shared.fit(model, 1 - fraction))

    return jax.jacrev(after_deleting)(jnp.zeros(shared.n_rows, shared.data.X.dtype))
