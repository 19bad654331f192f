"""Uses of the derivative through a fit."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxsl.api.fitting import fit
from jaxsl.api.outcome import warn_unless_converged
from jaxsl.core.fit import Fit
from jaxsl.core.model import Model
from jaxsl.core.pytree import Pytree
from jaxsl.core.status import Info, is_usable
from jaxsl.inputs.hyperparameters import checked
from jaxsl.losses.base import mean_loss
from jaxsl.losses.unknowns import fitted_loss, unknowns
from jaxsl.metrics.base import Metric
from jaxsl.metrics.probabilities import average_precision, roc_auc
from jaxsl.models.loss_based import LossBased
from jaxsl.models.on_features import behind_features
from jaxsl.runtime.compiling import compiled, compiled_with
from jaxsl.runtime.precision import nan_unless
from jaxsl.runtime.tracing import is_traced
from jaxsl.selection.settings import setting, with_settings
from jaxsl.selection.shared_data import SharedData, require_metric, with_loss_of
from jaxsl.selection.splits import Splits, read_splits
from jaxsl.solvers.base import Solver, require_solver
from jaxsl.solvers.dispatch import minimize_tree
from jaxsl.solvers.lbfgs import LBFGS
from jaxsl.solvers.profile import Likelihood

# A penalty that is best at zero or infinity stops within e^12 of its start, where fits still work.
_LOG_RANGE = 12


class Tuned(Pytree):
    """The tuned model, its fit to all the rows, its mean held-out score and the search's report."""

    model: Model
    fit: Fit
    score: Array
    info: Info


def tune(
    model: Model,
    X: Any,
    y: Any,
    splits: Splits,
    *,
    over: str | Sequence[str],
    metric: Metric | None = None,
    solver: Solver | None = None,
    sample_weight: Any = None,
    offset: Any = None,
    classes: Any = None,
    key: Array | None = None,
) -> Tuned:
    """Improve the mean held-out score by gradient steps on the logarithms of hyperparameters.

    Args:
        over: paths of positive numbers or arrays, such as "l2". They start from the model's.
        metric: a smooth one. By default it is the model's own loss, without the penalty.
        solver: by default `LBFGS(max_iter=100, tol=1e-2)`.
    """
    require_solver(solver)
    model, shared = SharedData.prepare(model, X, y, sample_weight, offset, classes, key)
    paths = (over,) if isinstance(over, str) else tuple(over)
    _require_tunable(model, paths, metric)
    dtype = shared.data.X.dtype
    solver = checked(solver or LBFGS(max_iter=100, tol=1e-2), dtype)
    # The starting loss judges every step, since a family that is tuned changes its own scale.
    metric = metric and with_loss_of(model, metric)
    splits = read_splits(splits, shared.n_rows, dtype)
    tuned, score, info = _tune(shared.centred_for(model), splits, model, metric, solver, paths)
    warn_unless_converged(info)
    rows = {"sample_weight": sample_weight, "offset": offset, "classes": classes, "key": key}
    return Tuned(tuned, fit(tuned, X, y, **rows), score, info)


def influence(
    model: Model,
    X: Any,
    y: Any,
    *,
    on: Callable[[Fit], Any],
    sample_weight: Any = None,
    offset: Any = None,
    classes: Any = None,
    key: Array | None = None,
) -> Any:
    """The change in `on(fit)` if each training row were deleted, to first order, on a last axis.

    `on` is any differentiable function of the fit, such as a prediction or a held-out loss.
    """
    model, shared = SharedData.prepare(model, X, y, sample_weight, offset, classes, key)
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
