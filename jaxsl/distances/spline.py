"""The regularised thin-plate spline, a smooth map of the plane."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.core.pytree import Pytree

# Knots on one line leave the affine part undetermined. This keeps that part near the identity.
_AFFINE_RIDGE = 1e-3


class Spline(Pytree):
    """`x + [1, x] @ affine + sum(bends[i] * U(|x - knots[i]|))`, with `U(r) = r^2 log(r^2)`."""

    knots: Array
    bends: Array
    affine: Array

    def __call__(self, points: Array) -> Array:
        bent = _kernel(points, self.knots) @ self.bends
        return points + self.affine[:1] + points @ self.affine[1:] + bent

    def jacobians(self, points: Array) -> Array:
        """Where each unit vector goes, at each point: (n, 2) to (n, axis moved along, 2)."""
        units = jnp.broadcast_to(jnp.eye(2, dtype=points.dtype)[None], (len(points), 2, 2))
        return jax.vmap(lambda unit: jax.jvp(self, (points,), (unit,))[1], 1, 1)(units)

    @property
    def bending_energy(self) -> Array:
        """`bends' U bends`, averaged over the two coordinates; zero for an affine map."""
        energy = jnp.sum(self.bends * (_kernel(self.knots, self.knots) @ self.bends)) / 2
        return jnp.maximum(energy, 0)


def fit_spline(knots: Array, targets: Array, weight: Array, stiffness: Array) -> Spline:
    """Minimise `sum(weight * |f(knots) - targets|^2) + stiffness * sum(bends' U bends)`."""
    n = len(knots)
    dtype = knots.dtype
    plane = jnp.pad(knots, ((0, 0), (1, 0)), constant_values=1)
    fitting = weight[:, None] * jnp.hstack([_kernel(knots, knots), plane])
    balance = jnp.hstack([stiffness * plane.T, -_AFFINE_RIDGE * jnp.eye(3, dtype=dtype)])
    system = jnp.vstack([fitting + stiffness * jnp.eye(n, n + 3, dtype=dtype), balance])
    moves = jnp.pad(weight[:, None] * (targets - knots), ((0, 3), (0, 0)))
    solution = jnp.linalg.solve(system, moves)
    return Spline(knots, solution[:n], solution[n:])


def offsets(a: Array, b: Array) -> tuple[Array, Array]:
    """Both coordinates of `b[j] - a[i]`, as separate (n, m) arrays, which vectorise well."""
    return b[None, :, 0] - a[:, None, 0], b[None, :, 1] - a[:, None, 1]


def squared_distances(a: Array, b: Array) -> Array:
    across, down = offsets(a, b)
    return across**2 + down**2


def _kernel(points: Array, knots: Array) -> Array:
    squares = squared_distances(points, knots)
    return squares * jnp.log(jnp.where(squares > 0, squares, 1))
