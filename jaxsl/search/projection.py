"""Fewer coordinates in which no distance is longer, and most are nearly as long."""

import jax.numpy as jnp
from jax import Array

from jaxsl.linalg.sampling import spread_rows
from jaxsl.runtime.precision import epsilon

_SAMPLE_ROWS = 4096
# With more of the variance left out than this, a projection proves too few answers to pay.
_MOST_LEFT_OUT = 0.05


def principal_axes(points: Array, live: Array, count: int) -> tuple[Array, Array]:
    """The `count` main directions of a sample of the live points, and whether they hold enough."""
    sample = points[spread_rows(live.astype(points.dtype), _SAMPLE_ROWS)]
    sample -= sample.mean(axis=0, keepdims=True)
    variances, axes = jnp.linalg.eigh(sample.T @ sample)
    return axes[:, -count:], variances[:-count].sum() < _MOST_LEFT_OUT * variances.sum()


def projection_slack(axes: Array) -> float:
    """How far rounding can lengthen a projected `|x - q|^2`, as a share of `|x|^2 + |q|^2`."""
    width, count = axes.shape
    return 2.5 * (width + 16) * count**0.5 * epsilon(axes)
