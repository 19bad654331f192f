"""Lending curvature to the rows that have none, so that Newton's step stays near."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.runtime.precision import epsilon, safe_divide
from jaxsl.solvers.linear.rows import Terms

FIRST_DAMPING = 1e-4


def damped_curvature(terms: Terms, damping: Array) -> Array:
    """Move each row's curvature up toward that of the parabola that touches zero.

    A row where the loss is straight, as in Huber's tails, or concave has none of its own. At full
    damping this is iteratively reweighted least squares.
    """
    depth = terms.value - 2 * jnp.minimum(terms.value.min(), 0)
    parabola = terms.slope * safe_divide(terms.slope, 2 * depth[:, None])
    extra = damping * jnp.maximum(parabola - terms.diagonal, 0)
    return terms.curvature + jax.vmap(jnp.diag)(extra)


def convex(terms: Terms) -> Terms:
    """With a row where the loss is concave counted as straight."""
    lift = jax.vmap(jnp.diag)(jnp.maximum(-terms.diagonal, 0))
    return terms._replace(curvature=terms.curvature + lift)


def next_damping(damping: Array, length: Array, short: float = 0.9, gain: float = 4) -> Array:
    """More after a step whose `length` had to be cut below `short`, and less after any other."""
    raised = jnp.minimum(1, gain * damping / length).clip(FIRST_DAMPING)
    return jnp.where(length < short, raised, jnp.maximum(damping / 10, epsilon(damping)))
