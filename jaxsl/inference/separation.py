"""Inference for the coefficients that stay finite when some rows are separated from the rest.

In the limit those rows are fitted exactly and carry no information, so the others are a fit of
their own, in which the coefficients that grow are not identified.
"""

import jax.numpy as jnp
from jax import Array

from jaxsl.core.status import Status
from jaxsl.inference.information import information_of
from jaxsl.models.view import View
from jaxsl.runtime.fallback import fallback
from jaxsl.solvers.newton.checks import can_separate
from jaxsl.solvers.newton.driver import LONG_STEP


def informative_rows(view: View) -> tuple[Array | None, Array]:
    """1 for a row that is not separated and 0 for one that is, and whether errors can be given."""
    has_converged = view.status == Status.CONVERGED.value
    if not (view.has_one_score and view.nonlinearity is None and can_separate(view.problem)):
        return None, has_converged
    view = view.replace(own=None)
    everything = jnp.ones_like(view.weight), jnp.zeros_like(view.weight[0])
    is_separated = view.status == Status.SEPARATED.value
    kept, has_settled = fallback(is_separated, lambda: _by_newton_step(view), everything)
    return kept, has_converged | (has_settled > 0)


def _by_newton_step(view: View) -> tuple[Array, Array]:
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
    is_live = problem.weights > 0
    has_settled = jnp.all(is_leaving | is_staying | ~is_live) & jnp.any(is_staying & is_live)
    return (~is_leaving).astype(moves.dtype), has_settled.astype(moves.dtype)
