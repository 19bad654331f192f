"""Inference for the coefficients that stay finite when some rows are separated from the rest.

In the limit those rows are fitted exactly and carry no information, so the others are a fit of
their own, in which the coefficients that grow are not identified.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsl.core.status import Status
from jaxsl.inference.information import Information, information_of
from jaxsl.models.view import View
from jaxsl.runtime.fallback import fallback
from jaxsl.runtime.precision import epsilon
from jaxsl.solvers.linear.problem import with_offset
from jaxsl.solvers.newton.checks import can_separate
from jaxsl.solvers.newton.driver import LONG_STEP

# In whitened coordinates, a direction with this share of the usual curvature has run off.
_LEAST_CURVATURE = 1e-3
# A cutpoint, or the log of a gap between two, with a larger error than this has run off.
_LARGEST_ERROR = 10
# A row with this share of the usual curvature has too.
_LOST_ROW = 1e-5
# Its exponential is exactly zero.
_NO_CHANCE = -1e4


def informative_rows(view: View) -> tuple[Array | None, Array, Any]:
    """0 for a row that is separated; whether errors can be given; and if any is, the full rank."""
    has_converged = view.status == Status.CONVERGED.value
    has_one_score = view.has_one_score or view.loss.has_cutpoints
    if not (has_one_score and view.nonlinearity is None and can_separate(view.problem)):
        return None, has_converged, 0
    view = view.replace(own=None)
    zero = jnp.zeros_like(view.weight[0])
    everything = jnp.ones_like(view.weight), zero, zero
    is_separated = view.status == Status.SEPARATED.value
    find = _by_newton_step if view.prior is None else _by_curvature
    kept, has_settled, rank = fallback(is_separated, lambda: find(view), everything)
    return kept, has_converged | (has_settled > 0), rank


def without_lost_classes(view: View) -> tuple[View, Array, Array]:
    """A softmax in the limit, where a row has no chance of a class that it is separated from.

    Returns that view, whether errors can be given, and if any class is lost, the full rank.
    """
    problem = view.problem

    def by_newton_step() -> tuple[Array, Array, Array]:
        moves, rank = _newton_moves(view)
        moves = problem.rows.from_top(problem.scores(view.x), moves)
        is_leaving = moves < -LONG_STEP
        has_settled = _has_settled(view, is_leaving, jnp.abs(moves) < LONG_STEP / 10)
        return is_leaving.astype(moves.dtype), has_settled, rank

    zero = jnp.zeros_like(view.weight[0])
    nothing = jnp.zeros((len(view.weight), problem.rows.n_outputs), zero.dtype), zero, zero
    is_separated = view.status == Status.SEPARATED.value
    lost, has_settled, rank = fallback(is_separated, by_newton_step, nothing)
    offset = with_offset(_NO_CHANCE * lost, problem.offset)
    has_errors = (view.status == Status.CONVERGED.value) | (has_settled > 0)
    return view.replace(problem=problem.replace(offset=offset)), has_errors, rank


def without_lost_directions(
    view: View, information: Information
) -> tuple[Information, Array, Array]:
    """For several scores, of which a row may lose one: the directions whose curvature has gone.

    Returns the information without them, their projection, and whether errors can be given.
    """
    problem = view.problem

    def by_eigenvalues() -> tuple[Array, Array, Array]:
        whitener = information.basis.whitener
        free = information.coordinates.free
        gradient = whitener.T @ problem.evaluate(view.x).point.gradient @ free
        penalty = information.basis.white_penalty(problem.penalty.quadratic())
        penalty = jnp.kron(penalty, jnp.eye(free.shape[1], dtype=free.dtype))
        values, vectors = jnp.linalg.eigh(information.data + jnp.pad(penalty, (0, view.n_own)))
        # A lost class has been given no curvature at all.
        is_exact = view.loss.is_shift_invariant
        is_lost = values < (
            epsilon(values) ** 0.5 if is_exact else _LEAST_CURVATURE * jnp.median(values)
        )
        inverse = (vectors * jnp.where(is_lost, 0, 1 / values)[None]) @ vectors.T
        gradient = jnp.pad(gradient.ravel(), (0, view.n_own))
        # The others must be within a tenth of a standard error of their minimum.
        has_settled = view.weight.sum() * (gradient @ inverse @ gradient) < 0.01
        return inverse, (vectors * is_lost[None]) @ vectors.T, has_settled.astype(values.dtype)

    whole = information.inverse, jnp.zeros_like(information.inverse), jnp.zeros_like(view.weight[0])
    inverse, lost, has_settled = fallback(
        view.status == Status.SEPARATED.value, by_eigenvalues, whole
    )
    has_errors = (view.status == Status.CONVERGED.value) | (has_settled > 0)
    return information.replace(inverse=inverse), lost, has_errors


def has_finite_cutpoints(view: View, information: Information) -> Array:
    """`informative_rows` holds them still, so it cannot see them run off."""
    variances = jnp.diag(information.inverse)[-view.n_own :] / view.weight.sum()
    return (view.status == Status.CONVERGED.value) | (variances.max() < _LARGEST_ERROR**2)


def _by_newton_step(view: View) -> tuple[Array, Array, Array]:
    moves, rank = _newton_moves(view)
    margins = view.problem.rows.margins(moves, view.problem.y)
    assert margins is not None
    is_leaving = margins.min(axis=1, keepdims=True) > LONG_STEP
    has_settled = _has_settled(view, is_leaving, jnp.abs(moves) < LONG_STEP / 10)
    return (~is_leaving[:, 0]).astype(moves.dtype), has_settled, rank


def _by_curvature(view: View) -> tuple[Array, Array, Array]:
    """A marginal likelihood's maximum is not the view's, but its separated rows are far out."""
    curvatures = view.problem.row_curvatures(view.x)
    kept = (curvatures >= _LOST_ROW * view.problem.weights * curvatures.sum()).astype(view.x.dtype)
    ranks = [information_of(view, "pooled", own).basis.rank for own in (None, kept)]
    return kept, (ranks[1] < ranks[0]).astype(kept.dtype), ranks[0].astype(kept.dtype)


def _newton_moves(view: View) -> tuple[Array, Array]:
    """What one more step does to the scores, and the rank when no row is separated."""
    problem = view.problem
    information = information_of(view, "observed")
    whitener, free = information.basis.whitener, information.coordinates.free
    gradient = whitener.T @ problem.evaluate(view.x).point.gradient @ free
    step = -(information.inverse @ gradient.ravel()).reshape(gradient.shape)
    return problem.moves(whitener @ step @ free.T), information_of(view, "pooled").n_parameters


def _has_settled(view: View, is_leaving: Array, is_staying: Array) -> Array:
    """The step carries the separated scores further out, and must leave some others in place."""
    is_live = view.problem.weights[:, None] > 0
    is_clear = jnp.all(is_leaving | is_staying | ~is_live)
    # A softmax's top score stays by definition.
    n_staying = jnp.sum(is_staying & is_live, axis=1) - bool(view.loss.is_shift_invariant)
    return (is_clear & jnp.any(n_staying > 0)).astype(view.x.dtype)
