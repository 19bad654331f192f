"""The conditions that hold at a kernel machine's minimum, for the implicit rule."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.dataset import replace_rows
from jaxsl.core.pytree import Pytree
from jaxsl.losses.base import mean_loss, unusable_rows
from jaxsl.losses.regression import Squared
from jaxsl.runtime.batching import after
from jaxsl.runtime.precision import epsilon, nan_unless
from jaxsl.solvers.glm.kinks import pieces_at
from jaxsl.solvers.glm.piecewise import Pieces
from jaxsl.solvers.glm.problem import with_offset
from jaxsl.solvers.kernel.problem import KernelProblem
from jaxsl.solvers.kernel.system import Curvature, Solve, least_squares_solver, solver_for

# The solvers shift their matrix by its rounding, and these many corrections take that out again.
_REFINEMENTS = 3


class SmoothConditions(Pytree):
    """`l2 * a + weights * slopes = 0`."""

    problem: KernelProblem

    def objective(self, x: Array) -> Array:
        constant = self.problem.constant
        loss = mean_loss(constant.rows.loss, *_usable_rows(self.problem, x), constant.weights)
        return loss + _penalty(self.problem, x)

    def conditions(self, x: Array) -> Array:
        return self.problem.residual(x, self._derivatives(x)[0])

    def solve_hessian(self, x: Array, vector: Array) -> Array:
        frozen, at = lax.stop_gradient((self, x))
        problem = frozen.problem
        if type(problem.constant.rows.loss) is Squared:
            problem = problem.replace(l2=after(at, problem.l2))
            return _refined(self.conditions, x, vector, least_squares_solver(problem))
        matrices = frozen._derivatives(at)[1]
        own = jnp.diagonal(matrices, axis1=1, axis2=2)
        is_convex = own.min() >= -epsilon(x) * own.max()
        solve = solver_for(problem, Curvature.of(matrices, problem.l2), None)
        return nan_unless(is_convex, _refined(self.conditions, x, vector, solve))

    def _derivatives(self, x: Array) -> tuple[Array, Array]:
        constant = self.problem.constant
        scores, y = _usable_rows(self.problem, x)
        _, slopes, curvature = constant.rows.derivatives(scores.reshape(len(y), -1), y)
        weights = constant.weights[:, None]
        return weights * slopes, weights[:, None] * curvature


class KinkConditions(Pytree):
    """The pieces that share a term's multiplier stay equal.

    A row's a is free along the directions in which such pieces part. Along the others,
    `l2 * a + weights * slopes = 0` as for a smooth loss.
    """

    problem: KernelProblem
    mixture: Array

    def objective(self, x: Array) -> Array:
        pieces = pieces_at(self.problem.constant, *_usable_rows(self.problem, x))
        losses = jnp.sum(self._mixture(pieces) * pieces, axis=(0, 1))
        return self.problem.constant.weights @ losses + _penalty(self.problem, x)

    def conditions(self, x: Array) -> Array:
        problem = self.problem
        scores, y = _usable_rows(problem, x)
        pieces, pull_back = jax.vjp(lambda scores: pieces_at(problem.constant, scores, y), scores)
        slopes = pull_back(self._mixture(pieces))[0].reshape(problem.shape)
        residual = problem.residual(x, problem.constant.weights[:, None] * slopes)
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

    def _mixture(self, pieces: Array) -> Array:
        """A deleted row would come back on its largest piece."""
        top = jax.nn.one_hot(pieces.argmax(axis=0), len(pieces), dtype=pieces.dtype, axis=0)
        return jnp.where(self.problem.live.T[None], self.mixture, top)

    def _partings(self) -> Array:
        """The slope of each piece that is tied, less the mean of those that it is tied with."""
        problem = lax.stop_gradient(self.problem)
        is_used = ((self.mixture > 0) & problem.live.T[None])[None]
        slopes = jnp.where(is_used, Pieces.of_problem(problem.constant).slopes(), 0)
        counts = is_used.sum(axis=1, keepdims=True, dtype=slopes.dtype).clip(1)
        return jnp.where(is_used, slopes - slopes.sum(axis=1, keepdims=True) / counts, 0)

    def _kinks(self) -> Curvature:
        partings = self._partings()
        l2 = lax.stop_gradient(self.problem.l2)
        values, axes, _ = Curvature.of(jnp.einsum("kptn,lptn->nkl", partings, partings), l2)
        is_tied = values > epsilon(values) ** 0.5
        return Curvature(jnp.where(is_tied, values, 0), axes, jnp.where(is_tied, 0, l2))


def _usable_rows(problem: KernelProblem, x: Array) -> tuple[Array, Array]:
    """The scores with any offset, and y, with a live row for each deleted one that holds NaN."""
    constant = problem.constant
    scores = with_offset(problem.times(x[1:]) + x[:1], constant.offset)
    scores = scores.reshape(len(scores), *constant.rows.score_shape)
    unusable = unusable_rows(constant.rows.loss, scores, constant.y, constant.weights)
    scores, y = (replace_rows(unusable, part, constant.weights) for part in (scores, constant.y))
    return scores, y


def _penalty(problem: KernelProblem, x: Array) -> Array:
    return problem.penalty(x, problem.times(x[1:]) + x[:1])


def _refined(conditions: Callable[[Array], Array], x: Array, vector: Array, solve: Solve) -> Array:
    """Solve with the Jacobian of `conditions`, differentiably, given a rough way to `solve`."""

    def refine(rough: Solve) -> Callable[[Solve, Array], Array]:
        def accurate(product: Solve, vector: Array) -> Array:
            def correct(_: int, found: Array) -> Array:
                return found + rough(vector - product(found))

            return lax.fori_loop(0, _REFINEMENTS, correct, jnp.zeros_like(vector))

        return accurate

    def transposed(vector: Array) -> Array:
        return jax.vjp(solve, vector)[1](vector)[0]

    product = jax.linearize(conditions, x)[1]
    return lax.custom_linear_solve(product, vector, refine(solve), refine(transposed))
