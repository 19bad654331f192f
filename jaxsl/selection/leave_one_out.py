"""Predicting each row from all the others."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.api.named import read_call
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
from jaxsl.runtime.batching import only_if
from jaxsl.runtime.compiling import compiled, compiled_for_each
from jaxsl.runtime.fallback import fallback, fallbacks_on_demand
from jaxsl.runtime.precision import epsilon, nan_unless
from jaxsl.runtime.tiles import map_rows
from jaxsl.runtime.tracing import is_traced
from jaxsl.selection.budget import DEFAULT_MEMORY, map_fits
from jaxsl.selection.measures import read_metrics
from jaxsl.selection.neighbours import can_skip_itself, left_out_scores
from jaxsl.selection.shared_data import SharedData, needs_fallback

# Each row has a few vectors as long as the parameters.
_ROWS_AT_ONCE = 4096
# Past this leverage, or this change in a log mean or log odds, a row is refitted.
_MOST_LEVERAGE = 0.2
_LONGEST_STEP = 0.5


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
    metric: Any = None,
    refit: bool = False,
    every_k: bool = False,
    sample_weight: Any = None,
    weights: str | None = None,
    offset: Any = None,
    classes: Any = None,
    missing: str = "raise",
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
        y: The responses or labels, a column's name or a formula, as for `fit`.
        metric: What scores the left-out predictions, all together, as for `cross_validate`.
        refit: Refit for each row even where there is a shortcut.
        every_k: For k-NN with a fixed distance and no shortlist, score every k from 1 to the
            model's.
        sample_weight: `(n,)` weights. A row is left out with all of its weight.
        weights: What `sample_weight` means, as for `inference.summary`. With `"frequency"`,
            one repeat of a row is left out, and otherwise all of it.
        offset: What is added to each row's score, as for `fit`.
        classes: All the labels, as for `fit`.
        missing: As for `fit`.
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
    call = read_call(model, X, y, sample_weight, offset, missing)
    model, shared = SharedData.prepare(call.wrapped(model), *call.rows, classes, key)
    metric = read_metrics(metric, shared.labels)
    shared = shared.for_resampling(model, weights).centred_for(model).anonymous()
    is_searched = can_skip_itself(model) and not (refit or shared.has_repeats)
    exact = True
    if every_k and not is_searched:
        raise TypeError("every_k is for k-NN with a fixed distance, no shortlist and no refit.")
    if is_searched:
        scores, status = left_out_scores(shared, model, every_k)
    elif _has_newton_step(model) and not refit:
        scores, status, is_doubtful = fallbacks_on_demand(_by_newton_step, shared, model)
        exact = type(getattr(model, "loss", Squared())) is Squared
        scores = scores if exact else _with_refits(shared, model, scores, is_doubtful, memory)
    else:
        scores, status = map_fits(memory, _by_refit, (shared, model), np.arange(shared.n_rows))
    measure = jax.vmap(_measure, (None, None, None, 0)) if every_k else _measure
    return LeaveOneOut(*measure(shared, metric, model, scores), status, exact)


def _with_refits(
    shared: SharedData, model: Model, scores: Array, is_doubtful: Array, memory: float
) -> Array:
    """For the rows that one Newton step cannot stand in for. Traced, that is all rows or none."""

    def refitted(rows: np.ndarray) -> Array:
        return map_fits(memory, _by_refit, (shared, model), rows)[0]

    if is_traced((scores, is_doubtful)):
        return only_if(is_doubtful.any(), lambda: refitted(np.arange(shared.n_rows)), scores)
    if not len(rows := np.flatnonzero(is_doubtful)):
        return scores
    rows = np.resize(rows, 1 << (len(rows) - 1).bit_length())  # Repeats keep the sizes few.
    mended = np.array(scores)
    mended[rows] = refitted(rows)
    return jax.device_put(mended)


def _removed(shared: SharedData) -> Array:
    """The share of each row's weight that is left out."""
    weight = shared.data.row_weights
    return 1 / jnp.maximum(weight, 1) if shared.has_repeats else jnp.ones_like(weight)


def _has_newton_step(model: Model) -> bool:
    if isinstance(model, Linear) and not isinstance(model, FirthRegression):
        is_plain = not (unknowns(model.loss) or model.loss.score_names)
        return is_plain and model.loss.smooth and model.l1 is None and not model.reads_terms
    return isinstance(model, PolynomialRegression)


@compiled
def _measure(
    shared: SharedData, metric: Metric, model: Model, scores: Array
) -> tuple[Array, Array]:
    return shared.measure(metric, model, scores), shared.uncentred(scores)


@compiled_for_each
def _by_refit(common: tuple[SharedData, Model], row: Array) -> tuple[tuple[Array, Array], Array]:
    shared, model = common
    result = shared.fit(
        model, jnp.ones(shared.n_rows, shared.data.X.dtype).at[row].add(-_removed(shared)[row])
    )
    scores = shared.replace(data=shared.data.take(row[None])).scores(result)[0]
    outcome = nan_unless(is_usable(result.info.status), scores), result.info.status
    return outcome, needs_fallback(result)


@compiled
def _by_newton_step(shared: SharedData, model: Model) -> tuple[tuple[Array, Array, Array], Array]:
    result = shared.fit(model)
    view = view_of(result, shared.data)
    changes, volumes = view.per_output(functools.partial(_score_changes, _removed(shared)))
    scores = shared.scores(result) + changes
    status = result.info.status
    is_wanted = any_wants_fallback(shared.data.valid, status, scores)
    is_doubtful = volumes.reshape(shared.n_rows, -1).min(axis=1) < 1 - _MOST_LEVERAGE
    if not view.loss.depends_on_residual:
        is_doubtful |= jnp.abs(changes).reshape(shared.n_rows, -1).max(axis=1) > _LONGEST_STEP
    is_doubtful &= is_usable(status) & jnp.isfinite(changes).reshape(shared.n_rows, -1).all(axis=1)
    return (nan_unless(is_usable(status), scores), status, is_doubtful), is_wanted


def _score_changes(removed: Array, view: View) -> tuple[Array, Array]:
    """Newton's step on each row's own scores, when that row is deleted; and 1 - leverage.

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

    shares = removed * problem.weights
    by_row = information.slopes, information.curvatures
    changes, volumes = in_dense_blocks(information.design).scan(visit, shares, by_row)[1]
    if view.loss.task is Task.MULTICLASS:
        # A row that alone determines some coefficient cannot be predicted from the others.
        return jax.vmap(nan_unless)(
            volumes > 64 * epsilon(volumes) ** len(identity), changes
        ), volumes
    changes = changes[:, 0]

    def by_line_search() -> Array:
        found = deletions(view, information, volumes, removed, 1 - shares)
        careful = jax.vmap(nan_unless)(found.complements > 0, found.changes)
        is_needed = is_near_one(volumes[found.rows])
        return changes.at[found.rows].set(jnp.where(is_needed, careful, changes[found.rows]))

    return fallback(is_near_one(volumes).any(), by_line_search, changes), volumes
