"""A quadratic plus an L1 penalty, for one product with its Hessian at each step.

    minimise  gradient' s + s' H s / 2 + penalty(x + s)

Once the signs have settled, this is conjugate gradients on the support. Until then, a step is cut
off where it would change a sign. Its length is guessed from the last one's, so that the product of
the cut step can serve both the line search and the next gradient.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.penalties.separable import Lasso
from jaxsl.runtime.batching import any_entry
from jaxsl.runtime.precision import inner, safe_divide

# A guess that is a little long finds more zeros at once, and took a fifth fewer steps.
_OVERSHOOT = 1.5
_MAX_STEPS = 1000


class _State(NamedTuple):
    """`subgradient` is the least one at `w`, and `missed` its square, by the diagonal."""

    w: Array
    gradient: Array
    subgradient: Array
    missed: Array
    direction: Array
    length: Array
    n_steps: Array


def descend_in_orthants(
    times: Callable[[Array], Array],
    diagonal: Array,
    x: Array,
    gradient: Array,
    penalty: Lasso,
    forcing: ArrayLike,
    active: Array,
) -> Array:
    """A step that leaves the share `forcing` of the least subgradient."""
    inverse = safe_divide(1, diagonal)

    def advance(last: _State) -> _State:
        whole = last.length * last.direction
        move = jnp.where(penalty.steps_to_kink(last.w, whole) < 1, -last.w, whole)
        product = times(move)
        curvature = inner(move, product).clip(0)
        best = safe_divide(-inner(last.subgradient, move), curvature).clip(0)
        reach = penalty.steps_to_kink(last.w, move)
        # If the whole of a cut step gains, take its zeros.
        taken = jnp.where((reach.min() <= 1) & (best > 0.5), 1, jnp.minimum(best, reach.min()))
        taken = jnp.where(last.missed > goal, taken, 0)
        w = jnp.where(reach <= taken, 0, last.w + taken * move)
        gradient = last.gradient + taken * product
        least = penalty.least_subgradient(w, gradient)
        kept = safe_divide(inner(least - last.subgradient, inverse * least), last.missed).clip(0)
        direction = jnp.where(penalty.free(w), kept * last.direction, 0) - inverse * least
        length = last.length * jnp.where(last.missed > goal, (_OVERSHOOT * best).clip(0.25, 4), 1)
        missed = inner(least, inverse * least)
        return _State(w, gradient, least, missed, direction, length, last.n_steps + 1)

    # A coefficient with no curvature has only its penalty to go by.
    w = jnp.where((diagonal <= 0) & ~penalty.free(jnp.zeros_like(x)), 0, x)
    least = penalty.least_subgradient(w, gradient)
    missed = inner(least, inverse * least)
    goal = jnp.where(active, forcing**2 * missed, jnp.inf)
    one = jnp.ones_like(missed)
    first = _State(w, gradient, least, missed, -inverse * least, one, jnp.int32(0))
    end = lax.while_loop(
        lambda last: any_entry(last.missed > goal) & (last.n_steps < _MAX_STEPS), advance, first
    )
    return end.w - x
