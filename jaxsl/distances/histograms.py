"""Shape contexts: where the rest of a shape lies, as seen from each of its points."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.distances.outline import mean_distance
from jaxsl.distances.spline import offsets
from jaxsl.runtime.precision import safe_divide, tiny

# The outer edges of the innermost and outermost rings, in mean distances between points.
_INNER = 0.125
_OUTER = 2.0
# Points this close have no direction from each other but what rounding gives them.
_COINCIDENT = 1e-4
# Sectors are turned a little, so that rounding cannot move level or upright pairs across an edge.
_TURN = 0.0123


def log_polar_histograms(points: Array, n_radii: int, n_angles: int) -> Array:
    """The share of the other points in each ring and sector: (n, 2) to (n, n_radii * n_angles)."""
    x, y = offsets(points, points)
    squares = (x**2 + y**2) / mean_distance(points) ** 2
    edges = np.geomspace(_OUTER, _INNER, n_radii) ** 2
    ring = sum((squares >= float(edge)).astype(jnp.int32) for edge in edges)
    n = len(points)
    n_bins = n_radii * n_angles
    bins = (
        jnp.arange(n, dtype=jnp.int32)[:, None] * n_bins + ring * n_angles + _sector(x, y, n_angles)
    )
    counted = ((squares > _COINCIDENT**2) & (ring < n_radii)).astype(points.dtype)
    counts = (
        jnp.zeros(n * n_bins, points.dtype).at[bins.ravel()].add(counted.ravel()).reshape(n, -1)
    )
    return safe_divide(counts, counts.sum(axis=1, keepdims=True))


def chi_squared(g: Array, h: Array) -> Array:
    """`sum((g[i] - h[j])^2 / (g[i] + h[j])) / 2` for every pair of histograms, in [0, 1]."""
    left, right = lax.optimization_barrier((g.T[:, :, None], h.T[:, None]))
    # Written out, the sum is one kernel, and no (n, m, bins) array is stored.
    terms = ((a - b) ** 2 / (a + b + tiny(g)) for a, b in zip(left, right, strict=True))
    return functools.reduce(jnp.add, terms) / 2


def _sector(x: Array, y: Array, n_angles: int) -> Array:
    """Count the sector edges that lie before each direction, which is far quicker than arctan."""

    def is_past(angle: float) -> Array:
        return float(np.cos(angle + _TURN)) * y >= float(np.sin(angle + _TURN)) * x

    first_half = is_past(0)
    sector = jnp.zeros(x.shape, jnp.int32)
    for angle in 2 * np.pi * np.arange(1, n_angles) / n_angles:
        passed = is_past(angle) | ~first_half if angle < np.pi else is_past(angle) & ~first_half
        sector += passed.astype(jnp.int32)
    return sector
