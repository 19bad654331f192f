"""Predicting each row from all the others."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.model import Model, Task
from jaxsl.core.pytree import Pytree, static
from jaxsl.core.status import any_wants_fallback, is_usable
from jaxsl.inference.information import information_of
from jaxsl.inference.leverage import deletions, is_near_one
from jaxsl.inference.view import view_of
from jaxsl.linalg.design import Design
from jaxsl.linalg.sparse_design import in_dense_blocks
from jaxsl.losses.regression import Squared
from jaxsl.losses.unknowns import unknowns
from jaxsl.metrics.base import Metric
from jaxsl.models.firth import FirthRegression
from jaxsl.models.linear import Linear
from jaxsl.models.polynomial import PolynomialRegression
from jaxsl.models.view import View
from jaxsl.runtime.compiling import compiled, compiled_for_each
from jaxsl.runtime.fallback import fallback, fallbacks_on_demand
from jaxsl.runtime.precision import epsilon, nan_unless
from jaxsl.runtime.tiles import map_rows
from jaxsl.selection.budget import DEFAULT_MEMORY, map_fits
from jaxsl.selection.neighbours import can_skip_itself, left_out_scores
from jaxsl.selection.shared_data import SharedData, needs_fallback, require_metric

# Each row has a few vectors as long as the parameters.
_ROWS_AT_ONCE = 4096


class LeaveOneOut(Pytree):
    """Each row's prediction from the others, and their score, as `leave_one_out` returns them.

    With `every_k`, `score` and `decision_function` have a first axis for k = 1, 2, ...

    Attributes:
        score: The metric over all the rows' left-out predictions.
        decision_function: `(n,)` or `(n, K)`, each row's scores from a fit without it.
        status: The fit's `Status` code. Where each row was refitted, there is one for each row.
        exact: False where one Newton step stood in for each refit.

    Examples:
        >>> import jaxsl as sl
        >>> X, y = [[0], [0], [1], [1]], [1, 3, 5, 7]
        >>> error = sl.metrics.mean_squared_error
        >>> found = sl.selection.leave_one_out(sl.LinearRegression(), X, y, metric=error)
        >>> found.decision_function.shape, found.exact
        ((4,), True)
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
    r"""Score each row by a fit that gives it no weight.

    Least squares and ridge have a closed form, other smooth linear models take one Newton step from
    the full fit, and k-NN takes one search. Any other model, such as a lasso or a pipeline, is
    refitted for each row. For unpenalised least squares, a row with residual `e` and leverage `h`
    has the left-out residual

    $$
    \frac{e}{1 - h}
    $$

    Args:
        model: The model to assess.
        X: The inputs, with `n` rows, as for `fit`.
        y: The responses or labels, as for `fit`.
        metric: What scores the left-out predictions, all together.
        refit: Refit for each row even where there is a shortcut.
        every_k: For k-NN with a fixed distance and no shortlist, score every k from 1 to the
            model's.
        sample_weight: `(n,)` weights. A row is left out with all of its weight.
        offset: What is added to each row's score, as for `fit`.
        classes: All the labels, as for `fit`.
        key: A random key, for a model that needs one.
        memory: About how many bytes of scratch a chunk of refits may take.

    Returns:
        A `LeaveOneOut`, with the `score` and each row's `decision_function`.

    Examples:
        Each row is predicted by the other one at the same x.

        >>> import jaxsl as sl, numpy as np
        >>> X, y = [[0], [0], [1], [1]], [1, 3, 5, 7]
        >>> error = sl.metrics.mean_squared_error
        >>> found = sl.selection.leave_one_out(sl.LinearRegression(), X, y, metric=error)
        >>> print(np.array(found.decision_function).round(2), f"{found.score:.2f}", found.exact)
        [3. 1. 7. 5.] 4.00 True
    """
    require_metric(metric)
    model, shared = SharedData.prepare(model, X, y, sample_weight, offset, classes, key)
    shared = shared.centred_for(model)
    is_searched = can_skip_itself(model) and not refit
    exact = True
    if every_k and not is_searched:
        raise TypeError("every_k is for k-NN with a fixed distance, no shortlist and no refit.")
    if is_searched:
        scores, status = left_out_scores(shared, model, every_k)
    elif _has_newton_step(model) and not refit:
        scores, status = fallbacks_on_demand(_by_newton_step, shared, model)
        exact = type(getattr(model, "loss", Squared())) is Squared
    else:
        scores, status = map_fits(memory, _by_refit, (shared, model), np.arange(shared.n_rows))
    measure = jax.vmap(_measure, (None, None, None, 0)) if every_k else _measure
    return LeaveOneOut(*measure(shared, metric, model, scores), status, exact)


def _has_newton_step(model: Model) -> bool:
    if isinstance(model, Linear) and not isinstance(model, FirthRegression):
        is_plain = not (unknowns(model.loss) or model.loss.score_names)
        return is_plain and model.loss.smooth and model.l1 is None
    return isinstance(model, PolynomialRegression)


@compiled
def _measure(
    shared: SharedData, metric: Metric, model: Model, scores: Array
) -> tuple[Array, Array]:
    return shared.measure(metric, model, scores), shared.uncentred(scores)


@compiled_for_each
def _by_refit(common: tuple[SharedData, Model], row: Array) -> tuple[tuple[Array, Array], Array]:
    shared, model = common
    result = shared.fit(model, jnp.ones(shared.n_rows, shared.data.X.dtype).at[row].set(0))
    scores = shared.replace(data=shared.data.take(row[None])).scores(result)[0]
    outcome = nan_unless(is_usable(result.info.status), scores), result.info.status
    return outcome, needs_fallback(result)


@compiled
def _by_newton_step(shared: SharedData, model: Model) -> tuple[tuple[Array, Array], Array]:
    result = shared.fit(model)
    scores = shared.scores(result) + view_of(result, shared.data).per_output(_score_changes)
    status = result.info.status
    is_wanted = any_wants_fallback(shared.data.valid, status, scores)
    return (nan_unless(is_usable(result.info.status), scores), status), is_wanted


def _score_changes(view: View) -> Array:
    """Newton's step on each row's own scores, when that row is deleted.

    The penalty is on the mean loss, so deleting a row takes its share of the penalty too. In
    coordinates where the Hessian is the identity and the penalty diagonal, that costs nothing.
    """
    problem = view.problem
    information = information_of(view, "observed")
    whitener = information.basis.whitener
    free = information.coordinates.free
    identity = jnp.eye(free.shape[1], dtype=free.dtype)
    root = jnp.linalg.cholesky(information.inverse)
    penalty = jnp.kron(whitener.T @ (problem.penalty.quadratic()[:, None] * whitener), identity)
    fractions, axes = jnp.linalg.eigh(root.T @ penalty @ root)
    directions = (root @ axes).reshape(len(whitener), len(identity), -1)
    held = (
        (whitener.T @ (problem.penalty.quadratic()[:, None] * view.x) @ free).ravel() @ root @ axes
    )

    def change(row: tuple[Array, Array, Array, Array]) -> tuple[Array, Array]:
        columns, share, slope, curvature = row
        loadings = jnp.einsum("q,qcp->cp", columns, directions)
        solved = loadings / (1 - share * fractions)[None]
        spread = solved @ loadings.T
        complement = identity - share * spread @ curvature
        volume = jnp.linalg.det(complement)
        complement = jnp.where(volume > 0, complement, identity)
        step = share * jnp.linalg.solve(complement, spread @ slope + solved @ held)
        return free @ step, volume

    def visit(block: Design, weights: Array, rows: Any) -> tuple[Any, Any]:
        return (), map_rows(change, (block.dense(), weights, *rows), _ROWS_AT_ONCE)

    by_row = information.slopes, information.curvatures
    changes, volumes = in_dense_blocks(information.design).scan(visit, problem.weights, by_row)[1]
    if view.loss.task is Task.MULTICLASS:
        # A row that alone determines some coefficient cannot be predicted from the others.
        return jax.vmap(nan_unless)(volumes > 64 * epsilon(volumes) ** len(identity), changes)
    changes = changes[:, 0]

    def by_line_search() -> Array:
        found = deletions(view, information, volumes, jnp.ones_like(volumes), 1 - problem.weights)
        careful = jax.vmap(nan_unless)(found.complements > 0, found.changes)
        is_needed = is_near_one(volumes[found.rows])
        return changes.at[found.rows].set(jnp.where(is_needed, careful, changes[found.rows]))

    return fallback(is_near_one(volumes).any(), by_line_search, changes)
