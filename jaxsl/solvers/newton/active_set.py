"""A quadratic plus an L1 penalty, with the Hessian written out: proximal Newton's inner problem.

Steps within orthants find which coefficients are zero, and Newton's method finds the rest:

    step[free] = -H[free, free]^-1 (gradient + strength * sign(x))[free]
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.linalg.cholesky import diagonal, plus_diagonal, solve_definite
from jaxsl.penalties.separable import Lasso
from jaxsl.runtime.batching import repeat_while
from jaxsl.runtime.precision import epsilon
from jaxsl.solvers.newton.orthants import descend_in_orthants

# A round changes the support, and the next step carries on from wherever these leave off.
_MAX_ROUNDS = 200
# The share of the gradient that the steps within orthants leave to a factorisation.
_FORCING = 0.1
# The lengths that are tried of a step on which some coefficient crosses zero.
_N_LENGTHS = 8


class Quadratic(NamedTuple):
    """`gradient @ step + step @ (gram + diag(ridge)) @ step / 2 + penalty(centre + step)`.

    It is solved for the step, which can be exact where it is lost in the rounding of `centre`.

    Attributes:
        noise: the rounding error of the gradient.
    """

    gram: Array
    ridge: Array
    gradient: Array
    penalty: Lasso
    centre: Array
    noise: Array

    def times(self, step: Array) -> Array:
        return step @ self.gram + self.ridge * step

    def subgradient(self, step: Array) -> Array:
        return self.penalty.least_subgradient(self.centre + step, self.gradient_at(step))

    def gradient_at(self, step: Array) -> Array:
        return self.gradient + self.times(step)

    def is_free(self, step: Array) -> Array:
        return self.penalty.free(self.centre + step)


class _Round(NamedTuple):
    step: Array
    is_blocked: Array
    is_going: Array
    number: Array


def minimise_quadratic(model: Quadratic, active: Array) -> Array:
    """The best step, or after `_MAX_ROUNDS` one that at least descends."""

    def improve(last: _Round) -> _Round:
        # To add to the support before its own minimum is reached would undo each removal from it.
        step = _in_orthants(model, last.step, last.is_going & ~last.is_blocked)
        step, is_blocked = _newton_on_support(model, step)
        is_going = (is_blocked | _wants_more(model, step)) & (last.number < _MAX_ROUNDS)
        return _Round(step, is_blocked, is_going, last.number + 1)

    start = _Round(jnp.zeros_like(model.centre), jnp.array(False), active, jnp.int32(1))
    return repeat_while(lambda last: last.is_going, improve, start).step


def _wants_more(model: Quadratic, step: Array) -> Array:
    """Whether some zero misses its optimality condition by more than rounding."""
    terms = model.penalty.threshold() + jnp.abs(step) @ jnp.abs(model.gram)
    rounding = 4 * epsilon(step) * terms + model.noise
    return jnp.any(~model.is_free(step) & (jnp.abs(model.subgradient(step)) > rounding))


def _in_orthants(model: Quadratic, step: Array, active: Array) -> Array:
    x = model.centre + step
    quadratic = model.times, diagonal(model.gram) + model.ridge, x, model.gradient_at(step)
    move = descend_in_orthants(*quadratic, model.penalty, _FORCING, active)
    return jnp.where(x + move == 0, -model.centre, step + move)


def _newton_on_support(model: Quadratic, step: Array) -> tuple[Array, Array]:
    """Newton's step with the signs held, and whether a coefficient had to stop at zero."""
    x = model.centre + step
    is_free = model.is_free(step)
    hessian = jnp.where(is_free[:, None] & is_free[None], plus_diagonal(model.gram, model.ridge), 0)
    gradient = model.subgradient(step)
    direction = -solve_definite(hessian, gradient)
    crossing = model.penalty.steps_to_kink(x, direction)
    # The first crossing is sure to improve, and a longer step may clear out many at once.
    powers = np.linspace(0, 1, _N_LENGTHS, dtype=x.dtype)[:, None]
    first = jnp.minimum(crossing.min(), 1)
    lengths = jnp.maximum(first**powers, first).at[-1].set(first)
    moves = jnp.where(lengths >= crossing[None], -x[None], lengths * direction[None])
    changes = jnp.sum(moves * (gradient[None] + moves @ hessian / 2), axis=1)
    best = jnp.argmin(changes)
    improves = changes[best] < 0
    moved = jnp.where(lengths[best] >= crossing, -model.centre, step + moves[best])
    return jnp.where(improves, moved, step), improves & (first < 1)
