"""Minimising a quadratic plus an L1 penalty.

Coordinate descent finds which coefficients are zero, and Newton's method the rest.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.linalg.cholesky import solve_definite
from jaxsl.runtime.batching import only_if, repeat_while
from jaxsl.runtime.precision import epsilon, safe_divide

_MAX_ROUNDS = 200
_SWEEPS = 4
_N_LENGTHS = 8
_LEAST_ADMITTED = 8


class Quadratic(NamedTuple):
    """`gradient @ d + d @ hessian @ d / 2 + l1 @ |x|`, where `d = x - centre`.

    `capacity` is the most coefficients that the minimiser can need.
    """

    hessian: Array
    gradient: Array
    l1: Array
    centre: Array
    capacity: Array

    def slope(self, x: Array) -> Array:
        return self.gradient + (x - self.centre) @ self.hessian


class _Round(NamedTuple):
    x: Array
    blocked: Array
    going: Array
    number: Array


def minimise_quadratic(model: Quadratic, active: Array) -> Array:
    """The minimiser, or after `_MAX_ROUNDS` a point that is at least lower than the centre."""

    def improve(last: _Round) -> _Round:
        # Sweeping before the support's own minimum is reached would undo each removal from it.
        x = only_if(last.going & ~last.blocked, lambda: _sweeps(model, last.x), last.x)
        x, blocked = _newton_on_support(model, x)
        going = (blocked | _wants_more(model, x)) & (last.number < _MAX_ROUNDS)
        return _Round(x, blocked, going, last.number + 1)

    start = _Round(model.centre, jnp.array(False), active, jnp.int32(1))
    return repeat_while(lambda last: last.going, improve, start).x


def _wants_more(model: Quadratic, x: Array) -> Array:
    """Whether some zero misses its optimality condition by more than rounding."""
    terms = model.l1 + (jnp.abs(x) + jnp.abs(model.centre)) @ jnp.abs(model.hessian)
    return jnp.any((x == 0) & (jnp.abs(model.slope(x)) - model.l1 > 2 * epsilon(x) * terms))


def _sweeps(model: Quadratic, x: Array) -> Array:
    """Minimise in each coordinate in turn, a few times over."""
    reciprocal = jnp.where(_admitted(model, x), safe_divide(1, jnp.diagonal(model.hessian)), 0)

    def update(count: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (x, slope), j = state, count % len(reciprocal)
        free, threshold = x[j] - slope[j] * reciprocal[j], model.l1[j] * reciprocal[j]
        new = jnp.where(jnp.abs(free) <= threshold, 0, free - jnp.sign(free) * threshold)
        # A column with no curvature has only its penalty to go by.
        new = jnp.where(reciprocal[j] > 0, new, 0)
        return x.at[j].set(new), slope + (new - x[j]) * model.hessian[j]

    return lax.fori_loop(0, _SWEEPS * len(x), update, (x, model.slope(x)))[0]


def _admitted(model: Quadratic, x: Array) -> Array:
    """Which coefficients may move. A support past its capacity can only shed one at a time."""
    free = (x != 0) | (model.l1 == 0)
    room = jnp.maximum((model.capacity - free.sum(dtype=jnp.int32)) // 2, _LEAST_ADMITTED)

    def most_wanted() -> Array:
        wish = jnp.where(free, -jnp.inf, jnp.abs(model.slope(x)) - model.l1)
        return free | (jnp.sum(wish[None] > wish[:, None], axis=1, dtype=jnp.int32) < room)

    return only_if(room < len(x), most_wanted, jnp.ones_like(free))


def _newton_on_support(model: Quadratic, x: Array) -> tuple[Array, Array]:
    """Newton's step with the signs held, and whether a coefficient had to stop at zero."""
    free, slope = (x != 0) | (model.l1 == 0), model.slope(x)
    hessian = jnp.where(free[:, None] & free[None], model.hessian, 0)
    pull = slope + model.l1 * jnp.sign(x)
    step = -solve_definite(hessian, pull)
    crossing = jnp.where((model.l1 > 0) & (jnp.sign(x) * step < 0), -x / step, jnp.inf)
    # The first crossing is sure to improve, and a longer step may clear out many at once.
    powers = np.linspace(0, 1, _N_LENGTHS, dtype=x.dtype)[:, None]
    first = jnp.minimum(crossing.min(), 1)
    lengths = jnp.maximum(first**powers, first).at[-1].set(first)
    moves = jnp.where(lengths >= crossing[None], -x[None], lengths * step[None])
    changes = jnp.sum(moves * (pull[None] + moves @ model.hessian / 2), axis=1)
    best = jnp.argmin(changes)
    improves = changes[best] < 0
    return jnp.where(improves, x + moves[best], x), improves & (first < 1)
