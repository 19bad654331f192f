"""A linear problem with an L1 penalty, and its Hessian on the support."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.pytree import Pytree
from jaxsl.linalg.basis import column_scales
from jaxsl.linalg.cholesky import solve_symmetric
from jaxsl.linalg.sparse_design import curvature_gram
from jaxsl.runtime.precision import inner
from jaxsl.solvers.function import MAX_DENSE_HESSIAN
from jaxsl.solvers.linear.problem import LinearProblem


class LassoProblem(Pytree):
    """Minimise the `smooth` objective plus `sum(l1 * |x|)`, with an `l1` for each column."""

    smooth: LinearProblem
    l1: Array

    def objective(self, x: Array) -> Array:
        return self.smooth.objective(x) + l1_norm(self.l1, x)

    def violations(self, x: Array, gradient: Array) -> Array:
        """How far each coefficient is from its optimality condition, given the smooth gradient."""
        l1 = self.l1[:, None]
        at_zero = jnp.maximum(jnp.abs(gradient) - l1, 0)
        return jnp.where(x == 0, at_zero, jnp.abs(gradient + l1 * jnp.sign(x)))

    def without_shifts(self, x: Array) -> Array:
        """The equivalent coefficients of least penalty, for a loss that ignores a shared shift.

        Under L1 alone, those have a median of zero. The lower median leaves an exact zero.
        """
        ignores = self.smooth.rows.ignores_shifts(x.dtype)
        if ignores is None:
            return x
        median = jnp.sort(x, axis=1)[:, (x.shape[1] - 1) // 2]
        shift = jnp.where(self.l1 == 0, x.mean(axis=1), median * (self.smooth.ridge == 0))
        return x - jnp.where(ignores, shift, 0)[:, None]

    def levelled(self, x: Array) -> Array:
        """Spend a shift that the loss ignores on making the mean scores sum to zero.

        Left as solved, the shift would depend on the row that the design was centred on.
        """
        design, ignores = self.smooth.design, self.smooth.rows.ignores_shifts(x.dtype)
        if ignores is None or not design.intercept:
            return x
        mean = design.total(lambda block, w, _: block.rmatvec(w[:, None]), self.smooth.shares)
        return x.at[0].add(-jnp.where(ignores, inner(mean, x) / x.shape[1], 0))

    def solve_hessian(self, x: Array, vector: Array) -> Array:
        """Solve on the support: a small change in the problem leaves the zeros at zero."""
        smooth, unpenalised = self.smooth, self.l1[:, None] == 0
        curvature, is_free = smooth.curvature(x), unpenalised | (x != 0)
        if smooth.n_parameters <= MAX_DENSE_HESSIAN:
            solution = _solve_dense(smooth, curvature, is_free, vector)
        else:
            level = jnp.where(unpenalised, smooth.rows.without_shifts(vector), vector)
            solution = smooth.solve_by_products(curvature, level, is_free)
        return jnp.where(unpenalised, smooth.rows.without_shifts(solution), solution)


def l1_norm(l1: Array, x: Array) -> Array:
    """`sum(l1 * |x|)` for (columns, K) coefficients, with a slope of zero at zero."""
    return inner(l1[:, None] * jnp.sign(x), x)


def _solve_dense(smooth: LinearProblem, curvature: Array, is_free: Array, vector: Array) -> Array:
    scale = column_scales(*lax.stop_gradient((smooth.design, smooth.shares, smooth.ridge)))
    free = jnp.where(is_free, scale[:, None], 0)
    hessian = curvature_gram(smooth.design, curvature, scale)
    hessian += jnp.diag((smooth.ridge[:, None] * free * free).ravel())
    kept = jnp.sign(free).ravel()
    solution = solve_symmetric(hessian * kept[:, None] * kept[None], (free * vector).ravel())
    return free * solution.reshape(vector.shape)
