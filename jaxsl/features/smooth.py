"""Penalised cubic regression splines, as mgcv's `s(x, bs="cr")` has them.

A natural cubic spline has k knots, at quantiles of a column's distinct values. Its k - 1 features
have a mean of zero. The last is the straight line, and the others are Demmler and Reinsch's basis:
they are orthogonal, and the integral of the squared second derivative is a ridge on them.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.dataset import Columns
from jaxsl.core.pytree import Pytree
from jaxsl.features.base import plain
from jaxsl.linalg.cholesky import bare_inverse_root
from jaxsl.runtime.float64 import in_float64
from jaxsl.runtime.precision import safe_divide, where


class SmoothBasis(Pytree):
    """The knots as shares of a column's range, and each feature's values and curvatures there."""

    low: Columns
    extent: Array
    knots: Array
    values: Array
    curvatures: Array

    def features(self, X: Columns) -> Columns:
        shares = X.relative_to(self.low)[:, 0] / self.extent
        return plain(_interpolated(shares, self.knots, self.values, self.curvatures))

    def rises(self) -> Array:
        """(k - 1, k - 1). A curve rises throughout if this times its coefficients is not negative.

        These are the slope's coefficients as a quadratic B-spline, each times its interval.
        """
        widths = jnp.diff(self.knots)[:, None]
        return jnp.diff(self.values, axis=0) - widths**2 * jnp.diff(self.curvatures, axis=0) / 6


def smooth_basis(X: Columns, counts: Array, n_knots: int) -> SmoothBasis:
    """Of one column. `counts` says how many observations each row is."""
    values, origin, counts = lax.stop_gradient((X.values[:, 0], X.origin, counts))
    low = values.min(where=counts > 0, initial=jnp.inf)
    extent = values.max(where=counts > 0, initial=-jnp.inf) - low
    extent = where(extent > 0, extent, 1)
    shares = where(counts > 0, (values - low) / extent, 0)
    basis = functools.partial(_basis, n_knots)
    parts = in_float64(basis, shares, counts, dtype=X.dtype)
    return SmoothBasis(Columns(low[None], origin), extent, *parts)


def _basis(n_knots: int, shares: Array, counts: Array) -> tuple[Array, Array, Array]:
    knots = _knots(shares, n_knots)
    widths = jnp.diff(knots)
    # The penalty on the inner knots' second derivatives, which also gives the jumps in slope.
    beside = jnp.diag(widths[1:-1], 1) / 6
    penalty = jnp.diag(widths[:-1] + widths[1:]) / 3 + beside + beside.T
    inner = bare_inverse_root(penalty).root.T
    slopes = jnp.pad(jnp.cumsum(penalty @ inner, axis=0), ((1, 0), (0, 0)))
    values = jnp.pad(jnp.cumsum(widths[:, None] * slopes, axis=0), ((1, 0), (0, 0)))
    values, curvatures = jnp.column_stack([values, knots]), jnp.pad(inner, ((1, 1), (0, 1)))

    weights = counts / counts.sum()
    features = _interpolated(shares, knots, values, curvatures)
    mean = weights @ features
    features -= mean[None]
    gram = (weights[:, None] * features).T @ features
    on_line = safe_divide(gram[-1, :-1], gram[-1, -1])
    variances, axes = jnp.linalg.eigh(gram[:-1, :-1] - jnp.outer(on_line, gram[-1, :-1]))
    curves = jnp.vstack([axes, -on_line @ axes])[:, ::-1]
    # Two distinct values leave no curve to see.
    curves *= where(variances[-1] > 1e-12 * gram[0, 0], lax.rsqrt(variances[-1]), 0)
    line = np.eye(n_knots - 1)[:, -1] * safe_divide(1, jnp.sqrt(gram[-1, -1]))
    turn = jnp.column_stack([curves, line])
    turn *= where((values[-1] - mean) @ turn < 0, -1, 1)[None]
    return knots, (values - mean[None]) @ turn, curvatures @ turn


def _knots(shares: Array, count: int) -> Array:
    """R's default quantiles of the distinct values."""
    # The bits of floats that are not negative are in order, and sort several times faster.
    ordered = lax.bitcast_convert_type(
        jnp.sort(lax.bitcast_convert_type(shares, jnp.int64)), shares.dtype
    )
    ranks = jnp.cumsum(jnp.diff(ordered, prepend=ordered[:1]) > 0)
    places = np.linspace(0, 1, count) * ranks[-1]
    below, above = (ordered[jnp.searchsorted(ranks, end(places))] for end in (jnp.floor, jnp.ceil))
    return where(ranks[-1] > 0, below + places % 1 * (above - below), np.linspace(0, 1, count))


def _interpolated(x: Array, knots: Array, values: Array, curvatures: Array) -> Array:
    """Natural cubic splines, which go on straight beyond the ends."""
    left = jnp.sum(x[:, None] >= knots[None, 1:-1], axis=1, dtype=jnp.int32)
    width = jnp.diff(knots)[left]
    after = (x - knots[left]) / width
    parts = (
        share[:, None] * values[knot]
        + (width**2 * (share.clip(0, 1) ** 3 - share) / 6)[:, None] * curvatures[knot]
        for share, knot in ((1 - after, left), (after, left + 1))
    )
    return sum(parts)  # type: ignore[return-value]
