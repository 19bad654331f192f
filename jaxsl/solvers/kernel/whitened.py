"""Ridge regression on thousands of whitened kernel features.

Whitening has left them well conditioned, and their rank is of no interest. So they need none of the
eigendecompositions that `LeastSquares` spends on correlated columns.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxsl.core.status import Info, Status, first_status
from jaxsl.linalg.design import Design
from jaxsl.linalg.refinement import Refined, refine
from jaxsl.runtime.precision import epsilon, inner, safe_divide
from jaxsl.solvers.base import Solver
from jaxsl.solvers.linear.least_squares import MAX_REFINEMENTS
from jaxsl.solvers.linear.problem import LinearProblem

# With fewer features than this, `LeastSquares` takes no time either.
LEAST_FEATURES = 512
# The square matrices that a fit holds beside its features, with one for all its smaller arrays.
SQUARES_HELD = 6
_BLOCK_ROWS = 1024


class RefinedCholesky(Solver):
    """Solve the normal equations, until a correction hardly moves the scores."""

    def solve_linear(self, problem: LinearProblem, start: Array | None) -> tuple[Array, Info]:
        problem = problem.replace(design=problem.design.in_blocks_of(_BLOCK_ROWS))
        # With its ones written out, or to border each block's product would copy that.
        gram = problem.design.total(
            lambda block, w, _: Design(block.dense()).gram(w), problem.weights
        )
        diagonal = jnp.diagonal(gram)
        # A landmark that is not in use has a column of zeros.
        ridge = problem.penalty.quadratic() + jnp.where(
            diagonal > 0, 16 * epsilon(gram) * diagonal, 1
        )
        lower = lax.linalg.cholesky(gram + jnp.diag(ridge), symmetrize_input=False)

        def corrected(x: Array) -> Refined:
            point, sizes, _, _ = problem.evaluate(x)
            step = -cho_solve((lower, True), point.gradient)
            decrement = jnp.abs(inner(point.gradient, step))
            change = safe_divide(jnp.sqrt(decrement), sizes.score_unit)
            return Refined(x + step, point.value - decrement / 2, change)

        tol = epsilon(gram) ** 0.5
        end, n_steps = refine(corrected, problem.informed_start(None), MAX_REFINEMENTS, tol)
        status = first_status((end.change <= tol, Status.CONVERGED), otherwise=Status.STALLED)
        return end.x, Info(status, n_steps, end.value, end.change)
