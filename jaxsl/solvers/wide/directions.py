"""Conjugate gradients on a quadratic model, stopped early, with or without an L1 penalty."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.losses.regression import Squared
from jaxsl.runtime.batching import only_if, repeat_while
from jaxsl.runtime.precision import epsilon, safe_divide
from jaxsl.solvers.wide.hessian import Hessian

_MAX_PRODUCTS = 1000
# Scaling by the whole diagonal would scatter the many eigenvalues that equal the ridge penalty.
_DIAGONAL_SHARE = 0.3
# Columns within this factor of the usual curvature are scaled alike, for the sake of a least norm.
_ALIKE = 1e3


class Direction(NamedTuple):
    """A step, what it does to the scores, and whether it is as exact as was asked."""

    step: Array
    change: Array
    solved: Array


class _Search(NamedTuple):
    """A step `u`, the model's gradient after it, and that gradient's preconditioned `size`."""

    u: Array
    change: Array
    gradient: Array
    direction: Array
    size: Array
    n_steps: Array


def newton_direction(
    hessian: Hessian, gradient: Array, forcing: ArrayLike, active: Array
) -> Direction:
    """Go on until the model's gradient is `forcing` times what it was, or only rounding."""
    rows, scale = hessian.problem.rows, _preconditioner(hessian)
    inverse_scale = safe_divide(1, scale)

    def turn(last: _Search, u: Array, change: Array, gradient: Array) -> _Search:
        downhill = -rows.without_shifts(inverse_scale * gradient)
        size = -jnp.vdot(gradient, downhill)
        direction = downhill + safe_divide(size, last.size) * last.direction
        return _Search(u, change, gradient, direction, size, last.n_steps + 1)

    def advance(last: _Search) -> _Search:
        product, change = hessian.times(last.direction)
        product = rows.without_shifts(product) + epsilon(scale) * scale * last.direction
        length = safe_divide(last.size, jnp.maximum(jnp.vdot(last.direction, product), 0))
        moved = last.u + length * last.direction, last.change + length * change
        return turn(last, *moved, last.gradient + length * product)

    zero, no_change = jnp.zeros_like(gradient), jnp.zeros_like(hessian.rows.slope)
    blank = _Search(zero, no_change, zero, zero, zero[0, 0], jnp.int32(-1))
    start = turn(blank, zero, no_change, rows.without_shifts(hessian.centred(gradient)))
    goal = jnp.maximum(forcing**2 * start.size, _rounding(hessian, scale))
    end = repeat_while(
        lambda s: active & (s.size > goal) & (s.n_steps < _MAX_PRODUCTS), advance, start
    )
    # In extreme units a square underflows, and a slope goes unseen.
    unseen = jnp.any((inverse_scale == 0) & (gradient != 0)) | (
        (start.size == 0) & start.gradient.any()
    )
    return Direction(hessian.step_of(end.u), end.change, (end.size <= goal) & ~unseen)


class _Orthant(NamedTuple):
    """Coefficients `w`, the smooth model's gradient there, and `pull`, the least subgradient."""

    w: Array
    gradient: Array
    direction: Array
    pull: Array
    n_steps: Array


def lasso_target(
    hessian: Hessian, x: Array, gradient: Array, l1: Array, forcing: ArrayLike, active: Array
) -> Array:
    """Nearly minimise the model plus `sum(l1 * |x|)`. A coefficient that reaches zero stops there.

    Once the signs have settled, this is conjugate gradients on the support.
    """
    l1, diagonal = l1[:, None], hessian.diagonal
    # A coefficient with no curvature has only its penalty to go by.
    start = jnp.where((diagonal == 0) & (l1 > 0), 0, x)
    inverse = safe_divide(1, diagonal)

    def times(u: Array) -> Array:
        return hessian.times(u)[0] + 16 * epsilon(x) * diagonal * u

    def least_slope(w: Array, gradient: Array) -> Array:
        return gradient + jnp.where(w == 0, -gradient.clip(-l1, l1), l1 * jnp.sign(w))

    def missed(state: _Orthant) -> Array:
        return jnp.vdot(state.pull, inverse * state.pull)

    def advance(last: _Orthant) -> _Orthant:
        product = times(last.direction)
        length = _best_length(last.pull, last.direction, product)
        move, product = length * last.direction, length * product
        crosses = (l1 > 0) & (last.w * (last.w + move) < 0)

        def stopped_at_zero() -> tuple[Array, Array]:
            clipped = jnp.where(crosses, -last.w, move)
            product = times(clipped)
            best = _best_length(last.pull, clipped, product)
            length = jnp.where(best > 0.5, 1, best)  # If the whole move gains, take its zeros.
            return length * clipped, length * product

        move, product = only_if(crosses.any(), stopped_at_zero, (move, product))
        w, gradient = last.w + move, last.gradient + product
        pull = least_slope(w, gradient)
        kept = safe_divide(jnp.vdot(pull - last.pull, inverse * pull), missed(last)).clip(0)
        is_free = (w != 0) | (l1 == 0)
        direction = jnp.where(is_free, kept * last.direction, 0) - inverse * pull
        return _Orthant(w, gradient, direction, pull, last.n_steps + 1)

    pull = least_slope(start, hessian.centred(gradient))
    first = _Orthant(start, hessian.centred(gradient), -inverse * pull, pull, jnp.int32(0))
    goal = forcing**2 * missed(first)
    end = repeat_while(
        lambda s: active & (missed(s) > goal) & (s.n_steps < _MAX_PRODUCTS), advance, first
    )
    return end.w.at[0].add((hessian.step_of(end.w - x) - (end.w - x))[0])


def _best_length(gradient: Array, direction: Array, product: Array) -> Array:
    return safe_divide(-jnp.vdot(gradient, direction), jnp.vdot(direction, product).clip(0)).clip(0)


def _preconditioner(hessian: Hessian) -> Array:
    problem, diagonal = hessian.problem, hessian.loss_diagonal
    n_columns, _ = problem.shape
    if type(problem.rows.loss) is Squared and n_columns > problem.design.n_rows:
        # Steps that are combinations of the rows lead to the exact fit of least norm.
        usual = jnp.exp(jnp.mean(jnp.log(diagonal), where=diagonal > 0))
        alike = jnp.where(diagonal > 0, usual.clip(diagonal / _ALIKE, diagonal * _ALIKE), 0)
        is_free = (problem.ridge <= usual / _ALIKE).at[: int(problem.design.intercept)].set(False)
        diagonal = jnp.where(is_free[:, None], alike, diagonal)
    return _DIAGONAL_SHARE * diagonal + problem.ridge[:, None]


def _rounding(hessian: Hessian, scale: Array) -> Array:
    """What summing the slopes leaves in a gradient. Chasing it would run along any null space."""
    rows, informed = hessian.rows, safe_divide(hessian.loss_diagonal, scale).sum()
    typical = safe_divide(jnp.sum(rows.slope**2), rows.diagonal.sum())
    return (2 * epsilon(scale)) ** 2 * informed * typical
