"""The direct solver for squared error."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.status import Info, Status, first_status
from jaxsl.linalg.basis import RANK_ROUNDINGS, find_basis
from jaxsl.linalg.design import Design
from jaxsl.linalg.doubled import Doubled
from jaxsl.linalg.sparse_design import SparseDesign, in_dense_blocks
from jaxsl.losses.regression import Squared
from jaxsl.runtime.batching import any_entry, repeat_while
from jaxsl.runtime.fallback import fallbacks_are_left_out
from jaxsl.runtime.limits import check_matrix_memory
from jaxsl.runtime.precision import epsilon, inner, safe_divide
from jaxsl.solvers.base import Solver
from jaxsl.solvers.glm.certificates import hides_a_direction, stalled_if
from jaxsl.solvers.glm.problem import LinearProblem
from jaxsl.solvers.glm.rows import weighted

# Each at least halves the error, and most gain several digits.
_MAX_REFINEMENTS = 30
# Below this many columns, reducing a wide problem saves less than it costs to compile.
WIDE_COLUMNS = 256


class LeastSquares(Solver):
    r"""The direct solver for a linear model with the `Squared` loss, and the default for it.

    It solves the normal equations, and refines the answer against the data. For weights `W` that
    sum to one, and with no penalty on the intercept, they are

    $$
    (X^\top W X + \lambda_2 I) \, \beta = X^\top W y
    $$

    Collinear columns are whitened first, and their residuals taken in doubled precision. Where they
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
        if type(problem.rows.loss) is not Squared:
            name = type(problem.rows.loss).__name__
            raise TypeError(f"LeastSquares serves the Squared loss alone, not {name}; use Auto.")
        work = "LeastSquares would factorise a {} matrix"
        remedy = "use solver=LBFGS()"
        check_matrix_memory(work, factorised_side(problem.design), problem.design.dtype, remedy)
        problem = problem.replace(design=problem.design.replace(row_scratch=1))  # No curvatures.
        return _solve_wide(problem) if _is_wide(problem.design) else _solve(problem)


class _Refinement(NamedTuple):
    x: Doubled
    value: Array
    change: Array
    n_steps: Array
    going: Array


def _solve(problem: LinearProblem) -> tuple[Array, Info]:
    basis = find_basis(problem.design, problem.weights, problem.ridge)

    def evaluate(x: Doubled) -> tuple[Array, Array]:
        def plainly() -> tuple[Array, Array]:
            point = problem.evaluate(x.high).point
            return point.value, point.gradient

        if fallbacks_are_left_out():  # Only a fallback rotates.
            return plainly()
        return lax.cond(any_entry(basis.rotated), lambda: _doubled_evaluation(problem, x), plainly)

    units = jnp.abs(basis.inverse).max(axis=0)[:, None]

    def refine(last: _Refinement) -> _Refinement:
        value, gradient = evaluate(last.x)
        step = -basis.whitener @ (basis.whitener.T @ gradient)
        # Doubled, or its rounding would leak into the weak directions at every step.
        x = last.x + Doubled.of(step)
        change = safe_divide(
            jnp.abs(units * step).max(axis=0), jnp.abs(units * x.high).max(axis=0)
        ).max()
        # Plain residuals have given all that they can after one correction.
        gains = basis.rotated & (change > epsilon(step)) & (change < last.change / 2)
        going = (last.n_steps == 0) | (gains & (last.n_steps < _MAX_REFINEMENTS))
        value = jnp.maximum(value + inner(gradient, step) / 2, 0)
        return _Refinement(
            x, value, jnp.where(last.n_steps == 0, jnp.inf, change), last.n_steps + 1, going
        )

    zero = jnp.zeros((), problem.design.dtype)
    start = _Refinement(
        Doubled.of(jnp.full(problem.shape, zero)), zero, zero, jnp.int32(0), jnp.array(True)
    )
    end = repeat_while(lambda state: state.going, refine, start)
    finite = jnp.isfinite(end.x.high).all()
    status = first_status((finite, Status.CONVERGED), otherwise=Status.NONFINITE)
    info = Info(status, end.n_steps, end.value, end.change, rank=basis.rank)
    return end.x.high, stalled_if(hides_a_direction(problem, basis.rank), info)


def _doubled_evaluation(problem: LinearProblem, x: Doubled) -> tuple[Array, Array]:
    """The value and gradient, free of the cancellation that collinearity brings."""

    def visit(block: Design, weights: Array, rows: Any) -> tuple[tuple[Doubled, Doubled], Any]:
        y, offset = rows
        entries = block.exact()[:, :, None]
        target = Doubled.of(y.reshape(len(y), -1))
        target = target if offset is None else target - Doubled.of(offset)
        residual = (entries * x[None]).sum(axis=1) - target
        live = weights[:, None] > 0
        residual = Doubled(jnp.where(live, residual.high, 0), jnp.where(live, residual.low, 0))
        slope = residual * Doubled.of(weights[:, None])
        return (
            Doubled.of(inner(slope.high, residual.high) / 2),
            (entries * slope[:, None]).sum(axis=0),
        ), ()

    def add(a: Any, b: Any) -> Any:
        return a[0] + b[0], a[1] + b[1]

    (loss, gradient), _ = in_dense_blocks(problem.design).scan(
        visit, problem.weights, (problem.y, problem.offset), add
    )
    gradient += Doubled.of(problem.ridge[:, None]) * x
    return loss.high + problem.penalty(x.high), gradient.high


def _solve_wide(problem: LinearProblem) -> tuple[Array, Info]:
    """The coefficients are combinations of the rows, so solve for those combinations.

    Penalised and free columns each get their own, since their norms are weighed differently.
    """
    design = problem.design
    first = int(problem.design.intercept)
    columns = weighted(jnp.sign(problem.weights), design.dense()[:, first:]).T
    ridge = problem.ridge[first:]
    scales = jnp.stack([safe_divide(1, jnp.sqrt(ridge)), (ridge == 0).astype(ridge.dtype)])
    directions, coordinates = lax.map(_row_space, scales[:, :, None] * columns[None])
    penalised = jnp.repeat(jnp.array([1, 0], ridge.dtype), design.n_rows)
    reduced = problem.replace(
        design=Design(jnp.hstack(list(coordinates)), intercept=design.intercept),
        ridge=jnp.pad(penalised, (first, 0)),
    )
    x, info = _solve(reduced)
    coef = jnp.einsum("sd,sdn,snk->dk", scales, directions, x[first:].reshape(2, design.n_rows, -1))
    assert info.rank is not None
    rank = info.rank - design.n_rows + jnp.sum(ridge > 0, dtype=jnp.int32)
    return jnp.vstack([x[:first], coef]), info.replace(rank=rank)


def _row_space(columns: Array) -> tuple[Array, Array]:
    """For X', an orthonormal basis of X's rows and their coordinates, with zeros past the rank."""
    sizes = jnp.abs(columns).max(axis=1)
    _, strengths, mixes = jnp.linalg.svd(safe_divide(columns, sizes[:, None]), full_matrices=False)
    mixes = jnp.where(
        strengths[:, None] > RANK_ROUNDINGS * epsilon(columns) * strengths[0], mixes, 0
    )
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
