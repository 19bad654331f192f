"""A quadratic plus an L1 penalty, for one product with its Hessian at each step.

Once the signs have settled, this is conjugate gradients on the support. Until then, a step is cut
off where it would change a sign. Its length is guessed from the last one's, so that the product of
the cut step can serve both the line search and the next gradient.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.runtime.batching import any_entry
from jaxsl.runtime.precision import safe_divide

# A guess that is a little long finds more zeros at once, and took a fifth fewer steps.
_OVERSHOOT = 1.5
_MAX_STEPS = 1000


class _State(NamedTuple):
    """`pull` is the least subgradient at `w`, and `missed` its square, by the diagonal."""

    w: Array
    gradient: Array
    pull: Array
    missed: Array
    direction: Array
    length: Array
    n_steps: Array


def least_subgradient(w: Array, gradient: Array, l1: Array) -> Array:
    """Of a smooth function with this `gradient`, plus `l1 * |w|`. It is zero at a minimum."""
    return gradient + jnp.where(w == 0, -gradient.clip(-l1, l1), l1 * jnp.sign(w))


def descend_in_orthants(
    times: Callable[[Array], Array],
    diagonal: Array,
    x: Array,
    gradient: Array,
    l1: Array,
    forcing: ArrayLike,
    active: Array,
) -> tuple[Array, Array]:
    """A step that leaves the share `forcing` of the least subgradient, and whether it does."""
    inverse = safe_divide(1, diagonal)

    def reach(w: Array, move: Array) -> Array:
        """The multiple of `move` at which each coefficient would be zero."""
        return jnp.where((l1 > 0) & (w * move < 0), -w / move, jnp.inf)

    def advance(last: _State) -> _State:
        whole = last.length * last.direction
        move = jnp.where(reach(last.w, whole) < 1, -last.w, whole)
        product = times(move)
        best = safe_divide(-(last.pull @ move), (move @ product).clip(0)).clip(0)
        limit = reach(last.w, move).min()
        # If the whole of a cut step gains, take its zeros.
        taken = jnp.where((limit <= 1) & (best > 0.5), 1, jnp.minimum(best, limit))
        taken = jnp.where(last.missed > goal, taken, 0)
        w = jnp.where(reach(last.w, move) <= taken, 0, last.w + taken * move)
        gradient = last.gradient + taken * product
        pull = least_subgradient(w, gradient, l1)
        kept = safe_divide((pull - last.pull) @ (inverse * pull), last.missed).clip(0)
        direction = jnp.where((w != 0) | (l1 == 0), kept * last.direction, 0) - inverse * pull
        length = last.length * jnp.where(last.missed > goal, (_OVERSHOOT * best).clip(0.25, 4), 1)
        return _State(
            w, gradient, pull, pull @ (inverse * pull), direction, length, last.n_steps + 1
        )

    pull = least_subgradient(x, gradient, l1)
    missed = pull @ (inverse * pull)
    goal = jnp.where(active, forcing**2 * missed, jnp.inf)
    first = _State(x, gradient, pull, missed, -inverse * pull, jnp.ones_like(missed), jnp.int32(0))
    end = lax.while_loop(
        lambda last: any_entry(last.missed > goal) & (last.n_steps < _MAX_STEPS), advance, first
    )
    return end.w - x, end.missed <= goal
