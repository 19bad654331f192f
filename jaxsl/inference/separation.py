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
from jaxsl.solvers.newton.checks import can_separate
from jaxsl.solvers.newton.driver import LONG_STEP

# In whitened coordinates, a direction with this share of the usual curvature has run off.
_LEAST_CURVATURE = 1e-3
# A cutpoint, or the log of a gap between two, with a larger error than this has run off.
_LARGEST_ERROR = 10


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
    kept, has_settled, rank = fallback(is_separated, lambda: _by_newton_step(view), everything)
    return kept, has_converged | (has_settled > 0), rank


def without_lost_directions(
    view: View, information: Information
) -> tuple[Information, Array, Array]:
    """For several scores, of which a row may lose one: the directions whose curvature has gone.

    Returns the information without them, their projection, and whether errors can be given.
    """
    problem = view.problem

    def by_eigenvalues() -> tuple[Array, Array, Array]:
        whitener = information.basis.whitener
        ridge = jnp.diag(problem.penalty.quadratic())
        gradient = whitener.T @ problem.evaluate(view.x).point.gradient
        penalty = jnp.kron(
            whitener.T @ ridge @ whitener, jnp.eye(view.x.shape[1], dtype=ridge.dtype)
        )
        values, vectors = jnp.linalg.eigh(information.data + jnp.pad(penalty, (0, view.n_own)))
        is_lost = values < _LEAST_CURVATURE * jnp.median(values)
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
    """The step carries the separated rows further out, and must leave the others where they are."""
    problem = view.problem
    information = information_of(view, "observed")
    whitener = information.basis.whitener
    gradient = whitener.T @ problem.evaluate(view.x).point.gradient
    moves = problem.replace(offset=None).scores(-whitener @ (information.inverse @ gradient))
    margins = problem.rows.margins(moves, problem.y)
    assert margins is not None
    is_leaving = margins.min(axis=1) > LONG_STEP
    is_staying = jnp.abs(moves[:, 0]) < LONG_STEP / 10
    rank = information_of(view, "pooled").n_parameters
    is_live = problem.weights > 0
    has_settled = jnp.all(is_leaving | is_staying | ~is_live) & jnp.any(is_staying & is_live)
    return (~is_leaving).astype(moves.dtype), has_settled.astype(moves.dtype), rank
