"""The direct solver for squared error: the normal equations, and iterative refinement.

    T T' = (X' W X + diag(ridge))^-1        x <- x - T T' gradient(x)

The quick method takes T from Cholesky's factor in X's precision. Collinear columns get the careful
one, in float64, and if X is float64 already then its gradients are taken in doubled precision.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.status import Info, Status, first_status
from jaxsl.linalg.basis import RANK_ROUNDINGS, Basis, cholesky_basis, row_space, whitened
from jaxsl.linalg.cholesky import IN_LONG_WORK, IN_SMALL_WORK
from jaxsl.linalg.design import Design
from jaxsl.linalg.doubled import Doubled
from jaxsl.linalg.refinement import Refined, refine
from jaxsl.linalg.sparse_design import SparseDesign, in_dense_blocks
from jaxsl.penalties.separable import Ridge
from jaxsl.runtime.fallback import fallback_for_entries
from jaxsl.runtime.float64 import in_float64
from jaxsl.runtime.limits import check_matrix_memory
from jaxsl.runtime.precision import epsilon, inner, safe_divide, where
from jaxsl.solvers.base import WIDE_COLUMNS, Report, Solver
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.linear.rows import weighted

# Most gain several digits.
MAX_REFINEMENTS = 30


class LeastSquares(Solver):
    r"""The direct solver for a linear model with the `Squared` loss, and the default for it.

    It solves the normal equations, and refines the answer against the data. For weights `W` that
    sum to one, and with no penalty on the intercept, they are

    $$
    (X^\top W X + \lambda_2 I) \, \beta = X^\top W y
    $$

    Collinear columns are whitened first, and solved in twice the precision of X. Where they
    are dependent, `info.rank` says so and `coef` is the solution of least norm.

    Examples:
        Two copies of a column share its slope of 2.

        >>> import jaxsl as sl, numpy as np
        >>> model = sl.LinearRegression(solver=sl.solvers.LeastSquares())
        >>> result = sl.fit(model, [[0, 0], [1, 1], [2, 2], [3, 3]], [1, 3, 5, 7])
        >>> print(np.array(result.params.coef).round(2), result.info.rank)
        [1. 1.] 2
    """

    def solve_linear(self, problem: LinearProblem, start: Array | None) -> tuple[Array, Info]:
        if not problem.rows.loss.is_quadratic:
            name = type(problem.rows.loss).__name__
            raise TypeError(f"LeastSquares serves the Squared loss alone, not {name}; use Auto.")
        work = "LeastSquares would factorise a {} matrix"
        remedy = "use solver=LBFGS()"
        check_matrix_memory(work, factorised_side(problem.design), problem.design.dtype, remedy)
        problem = problem.replace(design=problem.design.replace(row_scratch=1))  # No curvatures.
        return _solve_wide(problem) if _is_wide(problem.design) else _solve(problem)


def _solve(problem: LinearProblem) -> tuple[Array, Report]:
    gram, moments = problem.normal_equations()
    most_alone = IN_SMALL_WORK if problem.design.is_one_block else IN_LONG_WORK
    basis, is_regular = cholesky_basis(gram, problem.penalty.quadratic(), most_alone)
    # Residuals in X's precision have given all that they can after one correction.
    end = _corrected(_evaluation, problem, basis, basis.whitener @ (basis.whitener.T @ moments))
    n_steps = jnp.int32(2)
    answer = end.x, Report.of(end.x, _report(end, n_steps, basis))
    return fallback_for_entries(problem.valid & ~is_regular, _solve_carefully, (problem,), answer)


def _solve_carefully(problem: LinearProblem) -> tuple[Array, Report]:
    dtype = problem.design.dtype
    eps = epsilon(problem.design)

    def solve(problem: LinearProblem) -> tuple[Array, Report]:
        rows = problem.design.for_gram(), problem.weights, problem.penalty.quadratic()
        basis = whitened(row_space(*rows, eps, problem.design.intercept).basis, *rows)
        x: Any = jnp.zeros(problem.shape)
        if dtype == x.dtype:
            # x is doubled too, or its rounding would leak into the weak directions at every step.
            step = functools.partial(_corrected, _doubled_evaluation, problem, basis)
            end, n_steps = refine(step, Doubled.of(x), MAX_REFINEMENTS, eps)
            end = end._replace(x=end.x.high)
        else:
            end, n_steps = refine(functools.partial(_corrected, _evaluation, problem, basis), x, 3)
        return Report.rounded(end.x, _report(end, n_steps, basis), dtype)

    return in_float64(solve, problem, dtype=dtype)


def _corrected(
    evaluate: Callable[..., Any], problem: LinearProblem, basis: Basis, x: Any
) -> Refined:
    value, gradient = evaluate(problem, x)
    step = -basis.whitener @ (basis.whitener.T @ gradient)
    x += Doubled.of(step) if isinstance(x, Doubled) else step
    sizes = [jnp.abs(basis.inverse) @ jnp.abs(getattr(part, "high", part)) for part in (step, x)]
    change = safe_divide(*(size.sum(axis=0) for size in sizes)).max()
    return Refined(x, jnp.maximum(value + inner(gradient, step) / 2, 0), change)


def _report(end: Refined, n_steps: Array, basis: Basis) -> Info:
    status = first_status((jnp.isfinite(end.x).all(), Status.CONVERGED), otherwise=Status.NONFINITE)
    return Info(status, n_steps, end.value, end.change, rank=basis.rank)


def _evaluation(problem: LinearProblem, x: Array) -> tuple[Array, Array]:
    point = problem.read_alone(LinearProblem.gradient_at, Design.for_one_vector, x)
    return point.value, point.gradient


def _doubled_evaluation(problem: LinearProblem, x: Doubled) -> tuple[Array, Array]:
    """The value and gradient, free of the cancellation that collinearity brings."""

    def visit(block: Design, weights: Array, rows: Any) -> tuple[tuple[Doubled, Doubled], Any]:
        y, offset = rows
        entries = block.exact()[:, :, None]
        target = Doubled.of(y.reshape(len(y), -1))
        target = target if offset is None else target - Doubled.of(offset)
        residual = (entries * x[None]).sum(axis=1) - target
        live = weights[:, None] > 0
        residual = Doubled(where(live, residual.high, 0), where(live, residual.low, 0))
        share = residual * Doubled.of(weights[:, None])
        loss = Doubled.of(inner(share.high, residual.high) / 2)
        return (loss, (entries * share[:, None]).sum(axis=0)), ()

    def add(a: Any, b: Any) -> Any:
        return a[0] + b[0], a[1] + b[1]

    (loss, gradient), _ = in_dense_blocks(problem.design).scan(
        visit, problem.weights, (problem.y, problem.offset), add
    )
    gradient += Doubled.of(problem.penalty.quadratic()[:, None]) * x
    return loss.high + problem.penalty.value(x.high), gradient.high


def _solve_wide(problem: LinearProblem) -> tuple[Array, Info]:
    """The coefficients are combinations of the rows, so solve for those combinations.

    Penalised and free columns each get their own, since their norms are weighed differently.
    """
    design = problem.design
    first = int(problem.design.intercept)
    columns = weighted(jnp.sign(problem.weights), design.dense()[:, first:]).T
    ridge = problem.penalty.quadratic()[first:]
    scales = jnp.stack([safe_divide(1, jnp.sqrt(ridge)), (ridge == 0).astype(ridge.dtype)])
    directions, coordinates = lax.map(_row_space, scales[:, :, None] * columns[None])
    penalised = jnp.repeat(jnp.array([1, 0], ridge.dtype), design.n_rows)
    reduced = problem.replace(
        design=Design(jnp.hstack(list(coordinates)), intercept=design.intercept),
        penalty=Ridge(jnp.pad(penalised, (first, 0))),
    )
    x, info = _solve(reduced)
    coef = jnp.einsum("sd,sdn,snk->dk", scales, directions, x[first:].reshape(2, design.n_rows, -1))
    assert info.rank is not None
    rank = info.rank - design.n_rows + jnp.sum(ridge > 0, dtype=jnp.int32)
    return jnp.vstack([x[:first], coef]), info.plain().replace(rank=rank)


def _row_space(columns: Array) -> tuple[Array, Array]:
    """For X', an orthonormal basis of X's rows and their coordinates, with zeros past the rank."""
    sizes = jnp.abs(columns).max(axis=1)
    _, strengths, mixes = jnp.linalg.svd(safe_divide(columns, sizes[:, None]), full_matrices=False)
    mixes = where(strengths[:, None] > RANK_ROUNDINGS * epsilon(columns) * strengths[0], mixes, 0)
    # Householder QR copes with rows of very different sizes when the largest come first.
    order = jnp.argsort(-sizes)
    basis, triangle = jnp.linalg.qr(columns[order] @ mixes.T)
    return basis[jnp.argsort(order)], (triangle @ mixes).T


def _is_wide(design: Design) -> bool:
    """Whether to work in the space of the rows, which takes a dense copy of them."""
    is_dense = not isinstance(design, SparseDesign)
    return is_dense and design.n_columns > max(WIDE_COLUMNS, 2 * design.n_rows + 1)


def factorised_side(design: Design) -> int:
    return 2 * design.n_rows + 1 if _is_wide(design) else design.n_columns
