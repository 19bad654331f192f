"""Solving the linearised conditions for a kernel machine's minimum.

    ridge * da + curvature @ (gram @ da + db) = g,    sum(da) = e

That is not symmetric, and `gram` may be singular. With `curvature = R R'`, the substitution
`da = d + R u` leaves the definite matrix `ridge + R' gram R` (Rasmussen and Williams, Gaussian
Processes for Machine Learning, section 3.4.3), which is factorised or left to conjugate gradients.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.linalg.conjugate import conjugate_gradients, solve_roughly
from jaxsl.linalg.panels import cholesky_solver
from jaxsl.runtime.precision import epsilon, safe_divide
from jaxsl.solvers.kernel.problem import KernelProblem

if TYPE_CHECKING:
    from jaxtyping import Float

# It takes `[e, g]` and gives `[db, da]`.
Solve = Callable[[Array], Array]

# Past this side, a factorisation costs more than the products of a Newton step.
MAX_FACTORISED = 2048
# The kernel matrix, the matrix that is factorised, and its factor.
MATRICES_HELD = 3


class Curvature(NamedTuple):
    """Each row's curvature along its own `axes`, and the ridge along each: l2, or 0 on a kink."""

    values: Float[Array, "rows K"]
    axes: Float[Array, "rows K K"] | None
    l2: Array

    @classmethod
    def of(cls, matrices: Float[Array, "rows K K"], l2: Array) -> Curvature:
        """Where a loss is concave, it counts as straight."""
        if matrices.shape[1] == 1:
            return cls(matrices[:, 0].clip(0), None, l2)
        values, axes = jnp.linalg.eigh(matrices, symmetrize_input=False)
        return cls(values.clip(0), axes, l2)

    def to_axes(self, rows: Array) -> Array:
        return rows if self.axes is None else jnp.sum(self.axes * rows[:, :, None], axis=1)

    def from_axes(self, rows: Array) -> Array:
        return rows if self.axes is None else jnp.sum(self.axes * rows[:, None], axis=2)

    def root_times(self, u: Array) -> Array:
        return self.from_axes(jnp.sqrt(self.values) * u)

    def root_transposed_times(self, rows: Array) -> Array:
        return jnp.sqrt(self.values) * self.to_axes(rows)

    def roots(self) -> Float[Array, "rows K K"]:
        root = jnp.sqrt(self.values)[:, None]
        return root if self.axes is None else self.axes * root


def is_factorised(problem: KernelProblem) -> bool:
    return math.prod(problem.shape) <= MAX_FACTORISED


def solver_for(problem: KernelProblem, curvature: Curvature, forcing: Array | None) -> Solve:
    """Conjugate gradients leave the share `forcing` of the residual; None leaves only rounding."""
    if is_factorised(problem):
        return _substituted(problem, curvature, _by_cholesky(problem, curvature))
    return _substituted(problem, curvature, _by_products(problem, curvature, forcing))


def least_squares_solver(problem: KernelProblem) -> Solve:
    """The curvature is the weights, so one factor serves every output and every step."""
    curvature = Curvature(problem.constant.weights[:, None], None, problem.l2)
    solve = _substituted(problem, curvature, _by_cholesky(problem, curvature))
    return jax.vmap(lambda column: solve(column[:, None])[:, 0], 1, 1)


def gram_error(problem: KernelProblem) -> Array:
    """How far rounding can move an eigenvalue of the kernel matrix, as a share of its diagonal."""
    return 2 * epsilon(problem.gram) * jnp.sqrt(problem.live.sum(dtype=problem.gram.dtype))


Reduced = Callable[[Array, Array], tuple[Array, Array]]


def _substituted(problem: KernelProblem, curvature: Curvature, reduced: Reduced) -> Solve:
    # A stiff row leaves its part of g to u. Dividing that by the ridge instead would lose digits.
    size = problem.diagonal.sum()
    stiffness = curvature.l2 + size * curvature.values

    def solve(residual: Array) -> Array:
        d = curvature.from_axes(curvature.to_axes(residual[1:]) / stiffness)
        rest = jnp.where(problem.live, size * d - problem.times(d), 0)
        u, db = reduced(curvature.root_transposed_times(rest), residual[0] - d.sum(axis=0))
        db = db if problem.has_intercept else residual[0]
        return jnp.vstack([db, d + curvature.root_times(u)])

    return solve


def _shifted_ridge(problem: KernelProblem, curvature: Curvature) -> Array:
    """Definite even where the ridge is zero, or is lost in the rounding of the kernel matrix."""
    least = gram_error(problem) * problem.diagonal * curvature.values
    return jnp.maximum(curvature.l2, least + epsilon(least) * least.max())


def _by_cholesky(problem: KernelProblem, curvature: Curvature) -> Reduced:
    shape = curvature.values.shape
    size = math.prod(shape)
    roots = curvature.roots()
    if shape[1] == 1:
        matrix = roots[:, 0] * problem.gram * roots[:, 0].T
    else:
        couplings = jnp.einsum("ika,jkb->iajb", roots, roots)
        matrix = (couplings * problem.gram[:, None, :, None]).reshape(size, size)
    positions = jnp.arange(size, dtype=jnp.int32)
    ridge = _shifted_ridge(problem, curvature).reshape(size, 1)
    matrix += jnp.where(positions[:, None] == positions[None], ridge, 0)
    solve = cholesky_solver(matrix)
    if not problem.has_intercept:
        return lambda rhs, e: (solve(rhs.ravel()).reshape(shape), e)

    # The intercept by its Schur complement.
    border = roots.swapaxes(1, 2).reshape(size, -1)
    solved = solve(border)
    complement = _pseudo_inverse(border.T @ solved)

    def reduced(rhs: Array, e: Array) -> tuple[Array, Array]:
        db = complement @ (rhs.ravel() @ solved - e)
        return solve(rhs.ravel() - border @ db).reshape(shape), db

    return reduced


def _by_products(problem: KernelProblem, curvature: Curvature, forcing: Array | None) -> Reduced:
    """The intercept is projected out, and with it the kernel's largest eigenvalue."""
    ridge = _shifted_ridge(problem, curvature)
    typical = jnp.mean(ridge + problem.diagonal * curvature.values)
    roots = curvature.roots()
    inverse = problem.has_intercept * _pseudo_inverse(jnp.einsum("nka,nla->kl", roots, roots))

    def matrix_times(u: Array) -> Array:
        scores = jnp.where(problem.live, problem.times(curvature.root_times(u)), 0)
        return ridge * u + curvature.root_transposed_times(scores)

    def with_total(e: Array) -> Array:
        """The least u whose `R u` sums to e."""
        return curvature.root_transposed_times((inverse @ e)[None])

    def projected(u: Array) -> Array:
        return u - with_total(curvature.root_times(u).sum(axis=0))

    def product(u: Array) -> Array:
        free = projected(u)
        return projected(matrix_times(free)) + typical * (u - free)

    def reduced(rhs: Array, e: Array) -> tuple[Array, Array]:
        u = with_total(e)
        rest = projected(rhs - matrix_times(u))
        if forcing is None:
            u += conjugate_gradients(product, rest, jnp.ones_like(rest))
        else:
            u += solve_roughly(product, rest, forcing, max_steps=1000)
        return u, inverse @ curvature.root_times(rhs - matrix_times(u)).sum(axis=0)

    return reduced


def _pseudo_inverse(matrix: Array) -> Array:
    if len(matrix) == 1:
        return safe_divide(1, matrix)
    return jnp.linalg.pinv(matrix, hermitian=True)
