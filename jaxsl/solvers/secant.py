"""The limited-memory BFGS estimate of an inverse Hessian."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.runtime.batching import select
from jaxsl.runtime.limits import require_room
from jaxsl.runtime.precision import inner, safe_divide, tiny
from jaxsl.solvers.point import Point


class Secants(NamedTuple):
    """The latest steps and the changes in gradient over them, newest first; the rest are zero."""

    steps: Array
    changes: Array

    @classmethod
    def empty(cls, size: int, like: Array) -> Self:
        work, remedy = "L-BFGS would remember {} parameters", "use LBFGS with a shorter memory"
        require_room(work, (size, like.size), like.dtype, remedy, copies=4)
        return cls(*2 * [jnp.zeros((size, *like.shape), like.dtype)])

    @property
    def is_empty(self) -> Array:
        return ~self.steps[0].any()

    def add(self, before: Point, after: Point) -> "Secants":
        """Remember a step if it met positive curvature, scaled so that the curvature is 1."""
        step, change = after.x - before.x, after.gradient - before.gradient
        curvature = inner(step, change)
        scale = lax.rsqrt(curvature)
        pair = Secants(step * scale, change * scale)
        longer = jax.tree.map(lambda new, old: jnp.concatenate([new[None], old[:-1]]), pair, self)
        return select(curvature > tiny(step), longer, self)

    def solve(self, gradient: Array, precondition: Callable[[Array], Array]) -> Array:
        """The two-loop recursion, about a multiple of the inverse Hessian `precondition`."""

        def remove(vector: Array, pair: Secants) -> tuple[Array, Array]:
            amount = inner(pair.steps, vector)
            return vector - amount * pair.changes, amount

        def restore(vector: Array, entry: tuple[Secants, Array]) -> tuple[Array, None]:
            pair, amount = entry
            return vector + (amount - inner(pair.changes, vector)) * pair.steps, None

        rest, amounts = lax.scan(remove, gradient, self)
        scale = safe_divide(1, inner(self.changes[0], precondition(self.changes[0])))
        middle = jnp.where(scale > 0, scale, 1) * precondition(rest)
        return lax.scan(restore, middle, (self, amounts), reverse=True)[0]
