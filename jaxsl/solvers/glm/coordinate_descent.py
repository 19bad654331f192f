"""Minimising a quadratic plus an L1 penalty: the inner problem of each step of the lasso.

With the Hessian written out, coordinate descent finds which coefficients are zero (Friedman, Hastie
and Tibshirani, Journal of Statistical Software 33, 2010), and Newton's method finds the rest. With
only its product, conjugate gradients run within an orthant.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.linalg.cholesky import solve_definite
from jaxsl.runtime.batching import only_if, repeat_while
from jaxsl.runtime.placement import on_cpu
from jaxsl.runtime.precision import epsilon, safe_divide
from jaxsl.solvers.glm.matrix_free import MAX_PRODUCTS, Hessian
from jaxsl.solvers.glm.orthants import descend_in_orthants, least_subgradient

# A round changes the support, and the next step carries on from wherever these leave off.
_MAX_ROUNDS = 200
# About as costly as one factorisation.
_SWEEPS = 4
# Or the share of the gradient that joint steps leave to it.
_FORCING = 0.1
# The lengths that are tried of a step on which some coefficient crosses zero.
_N_LENGTHS = 8
# How many coefficients may join a support that is already at its capacity.
_LEAST_JOINING = 8


class Quadratic(NamedTuple):
    """`gradient @ step + step @ hessian @ step / 2 + l1 @ |centre + step|`.

    It is solved for the step, which can be exact where it is lost in the rounding of `centre`.

    Attributes:
        capacity: the most coefficients that the minimiser can need.
        noise: the rounding error of the gradient.
    """

    hessian: Array
    gradient: Array
    l1: Array
    centre: Array
    capacity: Array
    noise: Array

    def slope(self, step: Array) -> Array:
        return self.gradient + step @ self.hessian

    def is_free(self, step: Array) -> Array:
        return (self.centre + step != 0) | (self.l1 == 0)


class _Round(NamedTuple):
    step: Array
    is_blocked: Array
    is_going: Array
    number: Array


def minimise_quadratic(model: Quadratic, active: Array) -> Array:
    """The best step, or after `_MAX_ROUNDS` one that at least descends."""

    sweep = _sweeps if on_cpu() else _joint_steps

    def improve(last: _Round) -> _Round:
        # Sweeping before the support's own minimum is reached would undo each removal from it.
        may_sweep = last.is_going & ~last.is_blocked
        step = only_if(may_sweep, lambda: sweep(model, last.step), last.step)
        step, is_blocked = _newton_on_support(model, step)
        is_going = (is_blocked | _wants_more(model, step)) & (last.number < _MAX_ROUNDS)
        return _Round(step, is_blocked, is_going, last.number + 1)

    start = _Round(jnp.zeros_like(model.centre), jnp.array(False), active, jnp.int32(1))
    return repeat_while(lambda last: last.is_going, improve, start).step


def _wants_more(model: Quadratic, step: Array) -> Array:
    """Whether some zero misses its optimality condition by more than rounding."""
    terms = model.l1 + jnp.abs(step) @ jnp.abs(model.hessian)
    rounding = 4 * epsilon(step) * terms + model.noise
    return jnp.any(~model.is_free(step) & (jnp.abs(model.slope(step)) - model.l1 > rounding))


class _Sweep(NamedTuple):
    step: Array
    slope: Array


def _sweeps(model: Quadratic, step: Array) -> Array:
    """Minimise in each coordinate in turn, by soft thresholding, a few times over."""
    reciprocal = jnp.where(_may_move(model, step), safe_divide(1, jnp.diagonal(model.hessian)), 0)

    def update(count: Array, last: _Sweep) -> _Sweep:
        j = count % len(reciprocal)
        unpenalised = last.step[j] - last.slope[j] * reciprocal[j]
        target = model.centre[j] + unpenalised
        threshold = model.l1[j] * reciprocal[j]
        # A column with no curvature has only its penalty to go by.
        is_zero = (jnp.abs(target) <= threshold) | (reciprocal[j] <= 0)
        new = jnp.where(is_zero, -model.centre[j], unpenalised - jnp.sign(target) * threshold)
        return _Sweep(
            last.step.at[j].set(new), last.slope + (new - last.step[j]) * model.hessian[j]
        )

    return lax.fori_loop(0, _SWEEPS * len(step), update, _Sweep(step, model.slope(step))).step


def _joint_steps(model: Quadratic, step: Array) -> Array:
    """Move all the coordinates at once, since an accelerator would launch a kernel for each."""
    diagonal = jnp.diagonal(model.hessian)
    # A column with no curvature has only its penalty to go by.
    step = jnp.where((diagonal <= 0) & (model.l1 > 0), -model.centre, step)
    x = model.centre + step
    may_move = _may_move(model, step)
    slope = jnp.where(may_move, model.slope(step), 0)

    def times(u: Array) -> Array:
        return jnp.where(may_move, u @ model.hessian, 0)

    move, _ = descend_in_orthants(times, diagonal, x, slope, model.l1, _FORCING, jnp.array(True))
    return jnp.where(x + move == 0, -model.centre, step + move)


def _may_move(model: Quadratic, step: Array) -> Array:
    """A support past its capacity can only shed one coefficient at a time, so few may join it."""
    is_free = model.is_free(step)
    n_joining = jnp.maximum((model.capacity - is_free.sum(dtype=jnp.int32)) // 2, _LEAST_JOINING)

    def most_wanted() -> Array:
        wish = jnp.where(is_free, -jnp.inf, jnp.abs(model.slope(step)) - model.l1)
        return is_free | (jnp.sum(wish[None] > wish[:, None], axis=1, dtype=jnp.int32) < n_joining)

    return only_if(n_joining < len(step), most_wanted, jnp.ones_like(is_free))


def _newton_on_support(model: Quadratic, step: Array) -> tuple[Array, Array]:
    """Newton's step with the signs held, and whether a coefficient had to stop at zero."""
    x = model.centre + step
    is_free = model.is_free(step)
    hessian = jnp.where(is_free[:, None] & is_free[None], model.hessian, 0)
    pull = model.slope(step) + model.l1 * jnp.sign(x)
    direction = -solve_definite(hessian, pull)
    crossing = jnp.where((model.l1 > 0) & (jnp.sign(x) * direction < 0), -x / direction, jnp.inf)
    # The first crossing is sure to improve, and a longer step may clear out many at once.
    powers = np.linspace(0, 1, _N_LENGTHS, dtype=x.dtype)[:, None]
    first = jnp.minimum(crossing.min(), 1)
    lengths = jnp.maximum(first**powers, first).at[-1].set(first)
    moves = jnp.where(lengths >= crossing[None], -x[None], lengths * direction[None])
    changes = jnp.sum(moves * (pull[None] + moves @ model.hessian / 2), axis=1)
    best = jnp.argmin(changes)
    improves = changes[best] < 0
    moved = jnp.where(lengths[best] >= crossing, -model.centre, step + moves[best])
    return jnp.where(improves, moved, step), improves & (first < 1)


class _Orthant(NamedTuple):
    """Coefficients `w`, the smooth model's gradient there, and `pull`, the least subgradient."""

    w: Array
    gradient: Array
    direction: Array
    pull: Array
    n_steps: Array


def minimise_in_orthants(
    hessian: Hessian, x: Array, gradient: Array, l1: Array, forcing: ArrayLike, active: Array
) -> Array:
    """A step that nearly minimises the model. A coefficient that reaches zero stops there.

    Once the signs have settled, this is conjugate gradients on the support.
    """
    l1 = l1[:, None]
    diagonal = hessian.diagonal
    # A coefficient with no curvature has only its penalty to go by.
    start = jnp.where((diagonal == 0) & (l1 > 0), 0, x)
    inverse = safe_divide(1, diagonal)

    def times(u: Array) -> Array:
        return hessian.times(u)[0] + 16 * epsilon(x) * diagonal * u

    def missed(state: _Orthant) -> Array:
        return jnp.vdot(state.pull, inverse * state.pull)

    def advance(last: _Orthant) -> _Orthant:
        product = times(last.direction)
        length = _best_length(last.pull, last.direction, product)
        move = length * last.direction
        product = length * product
        crosses = (l1 > 0) & (last.w * (last.w + move) < 0)

        def stopped_at_zero() -> tuple[Array, Array]:
            clipped = jnp.where(crosses, -last.w, move)
            product = times(clipped)
            best = _best_length(last.pull, clipped, product)
            length = jnp.where(best > 0.5, 1, best)  # If the whole move gains, take its zeros.
            return length * clipped, length * product

        move, product = only_if(crosses.any(), stopped_at_zero, (move, product))
        w = last.w + move
        gradient = last.gradient + product
        pull = least_subgradient(w, gradient, l1)
        kept = safe_divide(jnp.vdot(pull - last.pull, inverse * pull), missed(last)).clip(0)
        is_free = (w != 0) | (l1 == 0)
        direction = jnp.where(is_free, kept * last.direction, 0) - inverse * pull
        return _Orthant(w, gradient, direction, pull, last.n_steps + 1)

    pull = least_subgradient(start, hessian.centred(gradient), l1)
    first = _Orthant(start, hessian.centred(gradient), -inverse * pull, pull, jnp.int32(0))
    goal = forcing**2 * missed(first)
    end = repeat_while(
        lambda s: active & (missed(s) > goal) & (s.n_steps < MAX_PRODUCTS), advance, first
    )
    return hessian.step_of(end.w - x)


def _best_length(gradient: Array, direction: Array, product: Array) -> Array:
    return safe_divide(-jnp.vdot(gradient, direction), jnp.vdot(direction, product).clip(0)).clip(0)
