"""Predicting each row from all the others."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.model import Model, Task
from jaxsl.core.pytree import Pytree, static
from jaxsl.core.status import any_wants_fallback
from jaxsl.inference.information import information_of
from jaxsl.inference.view import View, view_of
from jaxsl.losses.regression import Squared
from jaxsl.metrics.base import Metric
from jaxsl.models.firth import FirthRegression
from jaxsl.models.linear import Linear
from jaxsl.models.polynomial import PolynomialRegression
from jaxsl.runtime.compiling import compiled, compiled_for_each
from jaxsl.runtime.fallback import fallbacks_on_demand
from jaxsl.runtime.precision import epsilon, poison_unless
from jaxsl.selection.budget import DEFAULT_MEMORY, map_fits
from jaxsl.selection.neighbours import can_skip_itself, left_out_scores
from jaxsl.selection.study import Study, needs_fallback, require_metric


class LeaveOneOut(Pytree):
    """With `every_k`, `score` and `decision_function` have a first axis for k = 1, 2, ...

    Attributes:
        score: the metric over all the rows' left-out predictions.
        decision_function: each row's scores from a fit without it.
        status: the fit's; where each row was refitted, one for each row.
        exact: False where one Newton step stood in for each refit.
    """

    score: Array
    decision_function: Array
    status: Array
    exact: bool = static()


def leave_one_out(
    model: Model,
    X: Any,
    y: Any,
    *,
    metric: Metric,
    refit: bool = False,
    every_k: bool = False,
    sample_weight: Any = None,
    offset: Any = None,
    classes: Any = None,
    key: Array | None = None,
    memory: float = DEFAULT_MEMORY,
) -> LeaveOneOut:
    """Score each row by a fit that gives it no weight.

    Least squares and ridge have a closed form, other smooth linear models take one Newton step
    from the full fit, and k-NN takes one search. Any other model is refitted for each row.

    Args:
        refit: refit for each row even where there is a shortcut.
        every_k: for k-NN, score every k from 1 to the model's.
    """
    require_metric(metric)
    model, study = Study.admit(model, X, y, sample_weight, offset, classes, key)
    is_searched, exact = can_skip_itself(model) and not refit, True
    if every_k and not is_searched:
        raise TypeError("every_k is for k-NN with a fixed distance, no shortlist and no refit.")
    if is_searched:
        scores, status = left_out_scores(study, model, every_k)
    elif _has_newton_step(model) and not refit:
        scores, status = fallbacks_on_demand(_by_newton_step, study, model)
        exact = type(getattr(model, "loss", Squared())) is Squared
    else:
        scores, status = map_fits(memory, _by_refit, (study, model), np.arange(study.n_rows))
    measure = jax.vmap(_measure, (None, None, None, 0)) if every_k else _measure
    return LeaveOneOut(measure(study, metric, model, scores), scores, status, exact)


def _has_newton_step(model: Model) -> bool:
    if isinstance(model, Linear) and not isinstance(model, FirthRegression):
        return model.loss.smooth and model.l1 is None
    return isinstance(model, PolynomialRegression)


_measure = compiled(Study.measure)


@compiled_for_each
def _by_refit(shared: tuple[Study, Model], row: Array) -> tuple[tuple[Array, Array], Array]:
    study, model = shared
    result = study.fit(model, jnp.ones(study.n_rows, study.data.X.dtype).at[row].set(0))
    scores = study.replace(data=study.data.take(row[None])).scores(result)[0]
    outcome = poison_unless(result.info.converged, scores), result.info.status
    return outcome, needs_fallback(result)


@compiled
def _by_newton_step(study: Study, model: Model) -> tuple[tuple[Array, Array], Array]:
    result = study.fit(model)
    scores = study.scores(result) + view_of(result, study.data).per_output(_score_changes)
    status = result.info.status
    is_wanted = any_wants_fallback(study.data.valid, status, scores)
    return (poison_unless(result.info.converged, scores), status), is_wanted


def _score_changes(view: View) -> Array:
    """Newton's step on each row's own scores, when that row is deleted.

    The penalty is on the mean loss, so deleting a row takes its share of the penalty too. In
    coordinates where the Hessian is the identity and the penalty diagonal, that costs nothing.
    """
    problem, information = view.problem, information_of(view, "observed")
    whitener, free = information.basis.whitener, information.free
    identity = jnp.eye(free.shape[1], dtype=free.dtype)
    root = jnp.linalg.cholesky(information.inverse)
    penalty = jnp.kron(whitener.T @ (problem.ridge[:, None] * whitener), identity)
    fractions, axes = jnp.linalg.eigh(root.T @ penalty @ root)
    directions = (root @ axes).reshape(len(whitener), len(identity), -1)
    pull = (whitener.T @ (problem.ridge[:, None] * view.x) @ free).ravel() @ root @ axes

    def change(row: tuple[Array, Array, Array, Array]) -> Array:
        columns, share, slope, curvature = row
        loadings = jnp.einsum("q,qcp->cp", columns, directions)
        solved = loadings / (1 - share * fractions)[None]
        spread = solved @ loadings.T
        room = identity - share * spread @ curvature
        step = share * jnp.linalg.solve(room, spread @ slope + solved @ pull)
        # A row that alone determines some coefficient cannot be predicted from the others.
        return poison_unless(jnp.linalg.det(room) > 64 * epsilon(room) ** len(room), free @ step)

    rows = information.design.dense(), problem.shares, information.slopes, information.curvatures
    changes = jax.lax.map(change, rows, batch_size=min(problem.design.n_rows, 4096))
    return changes if view.loss.task is Task.MULTICLASS else changes[:, 0]
