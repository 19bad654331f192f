"""The conditions that hold at a kernel machine's minimum, for the implicit rule."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.pytree import Pytree
from jaxsl.linalg.refinement import Refined, refine
from jaxsl.runtime.batching import after
from jaxsl.runtime.precision import epsilon, nan_unless
from jaxsl.solvers.kernel.problem import KernelProblem
from jaxsl.solvers.kernel.system import Curvature, Solve, least_squares_solver, solver_for
from jaxsl.solvers.linear.problem import with_offset
from jaxsl.solvers.piecewise.pieces import Pieces, pieces_at


class SmoothConditions(Pytree):
    """`l2 * a + weights * gradients = 0`."""

    problem: KernelProblem

    def objective(self, x: Array) -> Array:
        return self.problem.constant.mean_loss(_scores(self.problem, x)) + _penalty(self.problem, x)

    def conditions(self, x: Array) -> Array:
        return self.problem.residual(x, self._derivatives(x)[0])

    def solve_hessian(self, x: Array, vector: Array) -> Array:
        frozen, at = lax.stop_gradient((self, x))
        problem = frozen.problem
        if problem.constant.rows.loss.is_quadratic:
            problem = problem.replace(l2=after(at, problem.l2))
            return _refined(self.conditions, x, vector, least_squares_solver(problem))
        matrices = frozen._derivatives(at)[1]
        own = jnp.diagonal(matrices, axis1=1, axis2=2)
        is_convex = own.min() >= -epsilon(x) * own.max()
        solve = solver_for(problem, Curvature.of(matrices, problem.l2), None)
        return nan_unless(is_convex, _refined(self.conditions, x, vector, solve))

    def _derivatives(self, x: Array) -> tuple[Array, Array]:
        constant = self.problem.constant
        rows = constant.usable(_scores(self.problem, x))
        _, gradients, curvature = constant.rows.derivatives(*rows)
        weights = constant.weights[:, None]
        return weights * gradients, weights[:, None] * curvature


class KinkConditions(Pytree):
    """The pieces that share a term's multiplier stay equal.

    A row's a is free along the directions in which such pieces part. Along the others,
    `l2 * a + weights * gradients = 0` as for a smooth loss.
    """

    problem: KernelProblem
    duals: Array

    def objective(self, x: Array) -> Array:
        constant = self.problem.constant
        pieces = pieces_at(constant, *constant.usable(_scores(self.problem, x)))
        losses = jnp.sum(self._duals(pieces) * pieces, axis=(0, 1))
        return constant.weights @ losses + _penalty(self.problem, x)

    def conditions(self, x: Array) -> Array:
        problem = self.problem
        scores, y = problem.constant.usable(_scores(problem, x))
        pieces, transposed = jax.vjp(lambda scores: pieces_at(problem.constant, scores, y), scores)
        gradients = transposed(self._duals(pieces))[0]
        residual = problem.residual(x, problem.constant.weights[:, None] * gradients)
        partings = self._partings()
        kinks = self._kinks()
        free = kinks.from_axes(jnp.where(kinks.values > 0, 0, kinks.to_axes(residual[1:])))
        gaps = jnp.einsum("kptn,ptn->nk", partings, pieces)
        return jnp.vstack([residual[0], free + gaps])

    def solve_hessian(self, x: Array, vector: Array) -> Array:
        problem = lax.stop_gradient(self.problem)
        kinks = self._kinks()
        solution = _refined(self.conditions, x, vector, solver_for(problem, kinks, None))
        if not problem.has_intercept:
            return solution
        # Unless rows on their kinks hold it, the intercept can move and cost nothing.
        roots = kinks.roots()
        holds = problem.constant.rows.pin_shifts(jnp.einsum("nka,nla->kl", roots, roots)[None])
        values = jnp.linalg.eigvalsh(holds[0])
        return nan_unless(values[0] > 64 * epsilon(x) * values[-1], solution)

    def _duals(self, pieces: Array) -> Array:
        """A deleted row would come back on its largest piece."""
        top = jax.nn.one_hot(pieces.argmax(axis=0), len(pieces), dtype=pieces.dtype, axis=0)
        return jnp.where(self.problem.live.T[None], self.duals, top)

    def _partings(self) -> Array:
        """The slope of each piece that is tied, less the mean of those that it is tied with."""
        problem = lax.stop_gradient(self.problem)
        is_used = ((self.duals > 0) & problem.live.T[None])[None]
        slopes = jnp.where(is_used, Pieces.of_problem(problem.constant).slopes(), 0)
        counts = is_used.sum(axis=1, keepdims=True, dtype=slopes.dtype).clip(1)
        return jnp.where(is_used, slopes - slopes.sum(axis=1, keepdims=True) / counts, 0)

    def _kinks(self) -> Curvature:
        partings = self._partings()
        l2 = lax.stop_gradient(self.problem.l2)
        values, axes, _ = Curvature.of(jnp.einsum("kptn,lptn->nkl", partings, partings), l2)
        is_tied = values > epsilon(values) ** 0.5
        return Curvature(jnp.where(is_tied, values, 0), axes, jnp.where(is_tied, 0, l2))


def _scores(problem: KernelProblem, x: Array) -> Array:
    return with_offset(problem.times(x[1:]) + x[:1], problem.constant.offset)


def _penalty(problem: KernelProblem, x: Array) -> Array:
    return problem.penalty(x, problem.times(x[1:]) + x[:1])


def _refined(conditions: Callable[[Array], Array], x: Array, vector: Array, solve: Solve) -> Array:
    """Solve with the Jacobian of `conditions`, differentiably, given a rough way to `solve`."""

    def accurate(rough: Solve, product: Solve, vector: Array) -> Array:
        # The solvers shift their matrix by its rounding, and this takes that out again.
        return refine(lambda x: Refined(x + rough(vector - product(x))), 0 * vector, 3)[0].x

    def transposed(vector: Array) -> Array:
        return jax.vjp(solve, vector)[1](vector)[0]

    product = jax.linearize(conditions, x)[1]
    return lax.custom_linear_solve(
        product, vector, partial(accurate, solve), partial(accurate, transposed)
    )
