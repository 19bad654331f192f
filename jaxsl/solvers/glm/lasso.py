"""Proximal Newton: each step minimises the loss's quadratic model plus the L1 penalty.

Lee, Sun and Saunders, SIAM Journal on Optimization 24, 2014.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.core.pytree import Pytree
from jaxsl.core.status import Status, first_status
from jaxsl.linalg.basis import column_scales
from jaxsl.linalg.cholesky import solve_symmetric
from jaxsl.linalg.design import Design
from jaxsl.linalg.far_rows import far_rows_rule
from jaxsl.linalg.sparse_design import SparseDesign, curvature_gram, in_dense_blocks
from jaxsl.losses.regression import Squared
from jaxsl.runtime.batching import only_if
from jaxsl.runtime.precision import epsilon, inner, power_of_two, safe_divide
from jaxsl.solvers.backtracking import Backtracking
from jaxsl.solvers.base import Run
from jaxsl.solvers.function import MAX_DENSE_HESSIAN
from jaxsl.solvers.glm.coordinate_descent import (
    Quadratic,
    minimise_in_orthants,
    minimise_quadratic,
)
from jaxsl.solvers.glm.matrix_free import Hessian, Rows, smooth_model
from jaxsl.solvers.glm.newton import Evidence, Step, drive
from jaxsl.solvers.glm.problem import Evaluation, LinearProblem
from jaxsl.solvers.glm.rows import Terms
from jaxsl.solvers.line_search import Line, Trial

# A working set has a quarter more columns than a lasso can need, and at least this many.
_LEAST_WORKING_COLUMNS = 128
# A support that fills this share of the working set leaves it no space to grow.
_CROWDED = 0.9
# The share of the gradient that a matrix-free step may leave.
_FORCING = 0.03
# A step's penalty is at least this share of the gradient. A weaker one is approached in stages,
# since on wide data it would be lost in the rounding of a long step.
_CONTINUATION = 1e-3
# A step that promises more than this share of the objective is not the last.
_LAST_GAIN = 1e-4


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

    def with_either_penalty(self) -> LinearProblem:
        """For the proofs of separation, which ask only whether a column has a penalty."""
        return self.smooth.replace(ridge=self.smooth.ridge + self.l1)

    def without_shift(self, start: Array, step: Array) -> Array:
        """The equivalent step of least penalty, for a loss that ignores a shift of all the scores.

        Under L1 alone, that ends at a median of zero. The lower median leaves an exact zero.
        """
        ignores = self.smooth.rows.ignores_shifts(step.dtype)
        if ignores is None:
            return step
        x = start + step
        median = jnp.sort(x, axis=1)[:, (x.shape[1] - 1) // 2]
        shift = jnp.where(self.l1 == 0, x.mean(axis=1), median * (self.smooth.ridge == 0))
        shift = jnp.where(ignores, shift, 0)[:, None]
        return jnp.where(x == shift, -start, step - shift)

    def levelled(self, x: Array) -> Array:
        """Spend a shift that the loss ignores on making the mean scores sum to zero.

        Left as solved, the shift would depend on the row that the design was centred on.
        """
        design = self.smooth.design
        ignores = self.smooth.rows.ignores_shifts(x.dtype)
        if ignores is None or not design.intercept:
            return x
        mean = design.total(lambda block, w, _: block.rmatvec(w[:, None]), self.smooth.weights)
        return x.at[0].add(-jnp.where(ignores, inner(mean, x) / x.shape[1], 0))

    def solve_hessian(self, x: Array, vector: Array) -> Array:
        """Solve on the support: a small change in the problem leaves the zeros at zero."""
        smooth = self.smooth
        unpenalised = self.l1[:, None] == 0
        curvature = smooth.curvature(x)
        is_free = unpenalised | (x != 0)
        if smooth.n_parameters <= MAX_DENSE_HESSIAN:
            solution = _solve_dense(smooth, curvature, is_free, vector)
        else:
            level = jnp.where(unpenalised, smooth.rows.without_shifts(vector), vector)
            solution = smooth.solve_by_products(curvature, level, is_free)
        return jnp.where(unpenalised, smooth.rows.without_shifts(solution), solution)


def l1_rise(l1: Array, x: Array, step: Array) -> Array:
    """`l1_norm(x + step) - l1_norm(x)`, exact even for a step that is lost in the rounding of x."""
    keeps_sign = jnp.sign(x + step) == jnp.sign(x)
    rise = jnp.where(keeps_sign, jnp.sign(x) * step, jnp.abs(x + step) - jnp.abs(x))
    return inner(l1[:, None], rise)


def l1_norm(l1: Array, x: Array) -> Array:
    """`sum(l1 * |x|)` for (columns, K) coefficients, with a slope of zero at zero."""
    return inner(l1[:, None] * jnp.sign(x), x)


def _solve_dense(smooth: LinearProblem, curvature: Array, is_free: Array, vector: Array) -> Array:
    scale = column_scales(*lax.stop_gradient((smooth.design, smooth.weights, smooth.ridge)))
    free = jnp.where(is_free, scale[:, None], 0)
    hessian = curvature_gram(smooth.design, curvature, scale)
    hessian += jnp.diag((smooth.ridge[:, None] * free * free).ravel())
    kept = jnp.sign(free).ravel()
    solution = solve_symmetric(hessian * kept[:, None] * kept[None], (free * vector).ravel())
    return free * solution.reshape(vector.shape)


def proximal_newton(
    problem: LassoProblem,
    x: Array,
    begin: Callable[[Array, Array], Run],
    tol: ArrayLike,
    max_iter: int,
) -> Run:
    """Step until no coefficient misses its optimality condition by `tol` of a typical slope."""
    smooth = problem.smooth
    scale = column_scales(smooth.design, smooth.weights, smooth.ridge)
    largest = smooth.design.largest_entries(smooth.weights)
    find_step = _step_finder(problem, scale)
    evaluate = jax.jit(smooth.evaluate)  # Traced once for the start and for the loop.

    def method(run: Run, damping: Array, active: Array) -> Step:
        here: Evaluation = run.state
        steepest = jnp.max(scale[:, None] * jnp.abs(here.point.gradient))
        boost = safe_divide(_CONTINUATION * steepest, jnp.max(scale * problem.l1))
        l1 = jnp.where(problem.l1 > 0, problem.l1 * jnp.maximum(boost, 1), 0)
        direction = find_step(l1, here, damping, active)
        direction = problem.without_shift(run.x, direction)
        line, decrement = _line(l1, evaluate, here, direction, scale)
        trial = Backtracking().search(line, jnp.ones_like(run.value), active)

        point, sizes, _, _ = trial.point
        value = point.value + l1_norm(problem.l1, point.x)
        missed = jnp.max(scale[:, None] * problem.violations(point.x, point.gradient))
        rounding = sizes.rounding(line.magnitude)
        evidence = Evidence(
            value,
            decrement,
            rounding,
            change=safe_divide(jnp.max(largest[:, None] * jnp.abs(direction)), sizes.score_unit),
            optimality=safe_divide(missed, sizes.typical_slope),
            length=trial.step,
            is_exact=decrement <= jnp.maximum(_LAST_GAIN, tol) * jnp.abs(value) + rounding,
        )
        return Step(run.x, direction, point.x, sizes.score_unit, evidence, trial.point)

    first = evaluate(x)
    run = begin(x, first.point.value + l1_norm(problem.l1, x)).replace(state=first)
    run, _ = drive(problem.with_either_penalty(), method, run, tol, max_iter)
    is_hidden = far_rows_rule(
        smooth.design,
        smooth.weights,
        0.01 / epsilon(x),  # Past this, the Hessian keeps under two digits.
        curvatures=None
        if type(smooth.rows.loss) is Squared
        else lambda: smooth.row_curvatures(run.x),
        largest=largest,
        negligible=safe_divide(problem.l1, run.state.sizes.typical_slope),
        suspected=run.status == Status.CONVERGED.value,
    )
    return run.replace(status=first_status((is_hidden, Status.STALLED), otherwise=run.status))


def has_one_hessian(smooth: LinearProblem) -> bool:
    is_whole = _working_size(smooth) == smooth.shape[0] and not _goes_by_products(smooth)
    return type(smooth.rows.loss) is Squared and is_whole


def _goes_by_products(smooth: LinearProblem) -> bool:
    return isinstance(smooth.design, SparseDesign) and not smooth.has_cheap_hessian()


# It takes the penalty, the point, the damping, and whether this entry is active.
_FindStep = Callable[[Array, Evaluation, Array, Array], Array]


def _step_finder(problem: LassoProblem, scale: Array) -> _FindStep:
    """A function that gives the step to the minimum of the quadratic model."""
    smooth = problem.smooth

    def by_products(l1: Array, here: Evaluation, damping: Array, active: Array) -> Array:
        x = here.point.x
        rows = Rows.at(smooth_model(smooth), smooth.scores(x), smooth.weights).damped(damping)
        hessian = Hessian.of(smooth, rows)
        return minimise_in_orthants(hessian, x, here.point.gradient, l1, _FORCING, active)

    if _goes_by_products(smooth):
        return by_products
    on_working_set = _working_set_finder(problem, scale)
    if smooth.n_parameters <= MAX_DENSE_HESSIAN:
        return on_working_set

    def whichever_fits(l1: Array, here: Evaluation, damping: Array, active: Array) -> Array:
        is_crowded = (here.point.x != 0).any(axis=1).sum() >= _CROWDED * _working_size(smooth)
        outgrows = active & is_crowded
        fits = active & ~is_crowded
        step = jnp.zeros_like(here.point.x)
        step = only_if(outgrows, lambda: by_products(l1, here, damping, outgrows), step)
        return only_if(fits, lambda: on_working_set(l1, here, damping, fits), step)

    return whichever_fits


def _working_set_finder(problem: LassoProblem, scale: Array) -> _FindStep:
    smooth = problem.smooth
    n_columns, n_outputs = smooth.shape
    size = _working_size(smooth)
    in_blocks = smooth.replace(design=in_dense_blocks(smooth.design))
    # A power of two rescales without rounding, so that a step to zero lands on it exactly.
    scale = jnp.where(scale > 0, power_of_two(jnp.frexp(scale)[1], scale.dtype), 1)
    n_live = jnp.sum(smooth.weights > 0, dtype=jnp.int32)
    capacity = n_outputs * (n_live + jnp.sum(smooth.ridge > 0, dtype=jnp.int32))
    constant = None
    if has_one_hessian(smooth):
        # Computed apart from the iterates, one Gram matrix serves a whole path of penalties.
        gram = in_blocks.design.total(
            lambda block, w, _: block.scaled_gram(scale, w), smooth.weights
        )
        constant = jnp.kron(gram, jnp.eye(n_outputs, dtype=gram.dtype))

    def find_step(l1: Array, here: Evaluation, damping: Array, active: Array) -> Array:
        x = here.point.x
        columns = slice(None) if size == n_columns else _working_set(problem, here, scale)

        def on_columns(block: Design, terms: Terms) -> Array:
            chosen = Design(block.dense()[:, columns]).scaled(scale[columns])
            return chosen.block_gram(terms.convex().damped(damping).curvature)

        hessian = in_blocks.evaluate(x, on_columns).hessian if constant is None else constant
        units = scale[columns, None]
        model = Quadratic(
            hessian + jnp.diag(jnp.repeat((smooth.ridge * scale * scale)[columns], n_outputs)),
            gradient=(units * here.point.gradient[columns]).ravel(),
            l1=jnp.repeat((l1 * scale)[columns], n_outputs),
            centre=(x[columns] / units).ravel(),
            capacity=capacity,
            noise=epsilon(x) * here.sizes.slope,
        )
        step = units * minimise_quadratic(model, active).reshape(size, n_outputs)
        return jnp.zeros_like(x).at[columns].set(step)

    return find_step


def _working_size(smooth: LinearProblem) -> int:
    """How many columns a step may move. A lasso never needs more of them than there are rows."""
    n_columns, n_outputs = smooth.shape
    enough = max(_LEAST_WORKING_COLUMNS, 5 * smooth.design.n_rows // 4)
    return max(1, min(n_columns, enough, MAX_DENSE_HESSIAN // n_outputs))


def _working_set(problem: LassoProblem, here: Evaluation, scale: Array) -> Array:
    """The support, unless it is crowded, and the columns that miss their conditions by most."""
    point = here.point
    size = _working_size(problem.smooth)
    in_use = (point.x != 0).any(axis=1)
    missed = problem.violations(point.x, point.gradient).max(axis=1)
    spare = jnp.maximum(problem.l1 - jnp.abs(point.gradient).max(axis=1), 0)
    urgency = scale * jnp.where(missed > 0, missed, -spare)
    is_kept = in_use & (in_use.sum() < _CROWDED * size)
    return lax.top_k(jnp.where(is_kept, jnp.inf, urgency), size)[1]


def _line(
    l1: Array, evaluate: Callable[[Array], Evaluation], here: Evaluation, step: Array, scale: Array
) -> tuple[Line, Array]:
    """The smooth objective along the step plus the penalty's chord, and the step's decrement."""
    point = here.point
    rise = l1_rise(l1, point.x, step)

    def at(length: Array) -> Trial:
        there = evaluate(point.x + length * step)
        slope = inner(there.point.gradient, step) + rise
        return Trial(length, there.point.value + length * rise, slope, there)

    decrement = -inner(point.gradient, step) - rise
    # A slope that is lost in rounding must not veto the last, tiny step.
    moved = safe_divide(jnp.abs(step), scale[:, None]).sum()
    slope = -jnp.maximum(decrement, 16 * epsilon(step) * here.sizes.typical_slope * moved)
    start = Trial(jnp.zeros_like(slope), point.value, slope, here)
    magnitude = here.sizes.magnitude + point.magnitude + l1_norm(l1, point.x)
    return Line(at, start, magnitude), jnp.abs(decrement)
