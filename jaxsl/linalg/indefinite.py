"""Solving with a Hessian that may be indefinite, by making every eigenvalue positive.

Nocedal and Wright, Numerical Optimization, 2nd ed., section 3.4.
"""

import jax.numpy as jnp
from jax import Array

from jaxsl.runtime.precision import epsilon

# An eigenvalue, or a slope, within this many roundings of zero is taken for zero.
_FLAT_ROUNDINGS = 8
_LEVEL_ROUNDINGS = 64


def descent_solve(hessian: Array, gradient: Array) -> tuple[Array, Array]:
    """`|hessian|^-1 @ gradient`, and a way down from a saddle, which is zero if this is none."""
    eps = epsilon(gradient)
    lengths = jnp.sqrt(jnp.abs(jnp.diagonal(hessian)))
    scale = 1 / jnp.where(lengths > 0, lengths, 1)
    # A diagonal entry that is small by chance must not blow up the rest of its row.
    scale /= jnp.sqrt(jnp.abs(hessian * scale[:, None] * scale[None]).max(axis=1).clip(1))
    curvatures, axes = jnp.linalg.eigh(hessian * scale[:, None] * scale[None])
    slopes = (scale * gradient) @ axes
    largest = jnp.abs(curvatures).max().clip(1)
    # Along a flat axis, a slope that is only rounding is no reason to move.
    flat = jnp.abs(curvatures) <= _FLAT_ROUNDINGS * eps * largest
    level = jnp.abs(slopes) <= _LEVEL_ROUNDINGS * eps * jnp.abs(slopes).max()
    slopes = jnp.where(flat & level, 0, slopes)
    step = axes @ (slopes / jnp.where(flat, eps**0.5 * largest, jnp.abs(curvatures)))
    downhill = jnp.where(slopes[0] > 0, -axes[:, 0], axes[:, 0])
    return scale * step, jnp.where(curvatures[0] < -(eps**0.5) * largest, scale * downhill, 0)
