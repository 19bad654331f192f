"""Conjugate gradients, for a positive definite H that is too large to write out.

    direction <- -M^-1 g + (g' M^-1 g / its last value) direction        u <- u + length * direction

The preconditioner M is near H, and `length` goes to the minimum of `u' H u / 2 + u' gradient`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsl.runtime.batching import repeat_while
from jaxsl.runtime.precision import epsilon, inner, nan_unless, safe_divide, where

Map = Callable[[Array], Array]


class Search(NamedTuple):
    """`size` is `g' M^-1 g` for the `gradient` g at u, or zero once the search has ended."""

    u: Array
    image: Any
    gradient: Array
    direction: Array
    size: Array
    n_steps: Array


def minimise(
    times: Callable[[Array], tuple[Array, Any]],
    gradient: Array,
    precondition: Map,
    goal: Any,
    max_steps: Any,
    image: Any = 0.0,
) -> Search:
    """Step until `size` is at most `goal`, or there is no curvature to follow.

    Args:
        times: gives `H u`, and any other linear `image` of u that is wanted of the answer.
    """

    def turn(last: Search, u: Array, image: Any, gradient: Array, is_going: Array) -> Search:
        uphill = precondition(gradient)
        size = inner(gradient, uphill)
        # A system that has ended stays so, or it would chase rounding along a null space.
        size = where(is_going & ~(size <= goal), size, 0)
        direction = safe_divide(size, last.size) * last.direction - uphill
        return Search(u, image, gradient, direction, size, last.n_steps + 1)

    def advance(last: Search) -> Search:
        product, image = times(last.direction)
        length = safe_divide(last.size, jnp.maximum(inner(last.direction, product), 0))
        moved = last.u + length * last.direction, last.image + length * image
        return turn(last, *moved, last.gradient + length * product, length > 0)

    zero = jnp.zeros_like(gradient)
    size = inner(zero, zero)
    blank = Search(zero, image + size, zero, zero, size, jnp.int32(-1))
    start = turn(blank, zero, blank.image, gradient, size == 0)
    return repeat_while(lambda s: (s.size > 0) & (s.n_steps < max_steps), advance, start)


def solve_roughly(product: Map, vector: Array, share: Any, max_steps: int) -> Array:
    """Solve `product(x) = vector`, until only this `share` of the vector is left."""
    size = jnp.abs(vector).max()  # Or its squares could vanish.
    unit = safe_divide(vector, size)
    goal = share**2 * jnp.sum(unit * unit)
    return size * minimise(lambda u: (product(u), 0), -unit, jnp.positive, goal, max_steps).u


def conjugate_gradients(product: Map, vector: Array, diagonal: Array) -> Array:
    """Solve `product(x) = vector`, differentiably. The answer is NaN if it was not reached.

    An entry whose `diagonal` is zero is left out of the system, and stays zero.
    """
    eps = epsilon(vector)
    scale = safe_divide(1, jnp.sqrt(diagonal))

    def solve(product: Map, vector: Array) -> Array:
        x = solve_roughly(product, vector, 16 * eps, 20_000)
        return nan_unless(abs(product(x) - vector).max() <= eps**0.5 * abs(vector).max(), x)

    def scaled(x: Array) -> Array:
        return scale * product(scale * x)

    return scale * lax.custom_linear_solve(scaled, scale * vector, solve, symmetric=True)
