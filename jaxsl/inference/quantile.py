"""The density of y at a fitted quantile, which stands in for the curvature that the loss lacks.

Hendricks and Koenker, Journal of the American Statistical Association 87, 1992: quantreg's "nid".
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl import solvers
from jaxsl.losses.piecewise import Quantile
from jaxsl.models.view import View
from jaxsl.runtime.batching import repeat_while
from jaxsl.runtime.precision import epsilon, inner, nan_unless, safe_divide

# The bandwidth is the best one for a 95% interval.
_CRITICAL = 1.959963984540054


def level_and_scale(view: View) -> tuple[Array, int]:
    """The loss is this multiple of the pinball loss at this level."""
    if isinstance(view.loss, Quantile):
        return jnp.asarray(view.loss.q), 1
    return jnp.asarray(0.5, view.x.dtype), 2


def density_at_quantile(view: View, n_obs: Array) -> Array:
    """`2 h / (Q(q + h) - Q(q - h))` for each row, from a fit on either side; 0 where they cross."""
    q, scale = level_and_scale(view)
    problem, q, n_obs = lax.stop_gradient((view.problem, q, n_obs))
    h = repeat_while(
        lambda h: h >= jnp.minimum(q, 1 - q), lambda h: h / 2, _hall_sheather(q, n_obs)
    )

    def fitted(level: Array) -> Array:
        rows = problem.rows.replace(loss=Quantile(level))
        penalty = problem.penalty.map(lambda part: part / scale)
        x, info = solvers.Auto().solve_linear(problem.replace(rows=rows, penalty=penalty), None)
        return nan_unless(info.converged, x)

    lower, upper = lax.map(fitted, jnp.stack([q - h, q + h]))
    spread = problem.replace(offset=None).scores(upper - lower)[:, 0]
    # Both fits may pass through one row, and then only rounding parts them there.
    rounding = epsilon(spread) ** 0.5 * inner(problem.weights, jnp.abs(spread))
    return scale * safe_divide(2 * h, jnp.where(spread <= rounding, 0, spread))


def _hall_sheather(q: Array, n_obs: Array) -> Array:
    """Journal of the Royal Statistical Society B 50, 1988."""
    z = jax.scipy.special.ndtri(q)
    squared_density = jnp.exp(-(z**2)) / (2 * math.pi)
    return jnp.cbrt(_CRITICAL**2 * 1.5 * squared_density / (2 * z**2 + 1) / n_obs)
