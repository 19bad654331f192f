"""Proximal Newton: each step minimises the loss's quadratic model plus the L1 penalty."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.core.status import Status
from jaxsl.linalg.basis import column_scales
from jaxsl.linalg.design import Design
from jaxsl.linalg.sparse_design import SparseDesign, in_dense_blocks
from jaxsl.losses.regression import Squared
from jaxsl.runtime.batching import only_if
from jaxsl.runtime.precision import epsilon, inner, safe_divide
from jaxsl.solvers.function import MAX_DENSE_HESSIAN
from jaxsl.solvers.lasso.problem import LassoProblem, l1_norm
from jaxsl.solvers.lasso.quadratic import Quadratic, minimise_quadratic
from jaxsl.solvers.line_search import Backtracking, Line, Trial
from jaxsl.solvers.linear.damping import FIRST_DAMPING, convex, damped_curvature, next_damping
from jaxsl.solvers.linear.problem import LinearProblem, with_offset
from jaxsl.solvers.linear.rows import LONG_STEP, Sizes
from jaxsl.solvers.linear.separation import proves_separation
from jaxsl.solvers.loop import Run, first_status, iterate
from jaxsl.solvers.point import Point
from jaxsl.solvers.wide.directions import lasso_target
from jaxsl.solvers.wide.hessian import Hessian, Rows, smooth_model

_PATIENCE = 10
_LEAST_WORKING_COLUMNS = 128
# A support that fills this share of the working set leaves it no room to grow.
_CROWDED = 0.9
_FORCING = 0.03


class _Memory(NamedTuple):
    point: Point
    sizes: Sizes
    damping: Array
    lowest: Array
    idle: Array


def proximal_newton(
    problem: LassoProblem,
    x: Array,
    begin: Callable[[Array, Array], Run],
    tol: ArrayLike,
    max_iter: int,
) -> Run:
    """Step until no coefficient misses its optimality condition by `tol` of a typical slope."""
    smooth, eps = problem.smooth, epsilon(x)
    scale = column_scales(smooth.design, smooth.shares, smooth.ridge)
    reach = smooth.design.largest_entries(smooth.shares)[:, None]
    target_of = _stepper(problem, scale)
    evaluate = jax.jit(smooth.evaluate)

    def advance(run: Run, active: Array) -> Run:
        last: _Memory = run.memory
        direction = problem.without_shifts(target_of(last, active)) - run.x
        line = _line(problem, evaluate, last, direction, scale)
        trial = Backtracking().search(line, jnp.ones_like(run.value), active)
        point, sizes = trial.point
        value = point.value + l1_norm(problem.l1, point.x)
        missed = jnp.max(scale[:, None] * problem.violations(point.x, point.gradient))
        optimality = safe_divide(missed, sizes.typical_slope)

        unit = sizes.score_unit
        is_long = jnp.max(reach * jnp.abs(direction)) > LONG_STEP * unit
        gains = (value < run.value - 16 * eps * point.magnitude) | (optimality < last.lowest / 2)
        idle = jnp.where(gains, 0, last.idle + 1)
        stuck = (trial.step == 0) | (idle >= _PATIENCE)
        suspect = active & is_long & (-line.start.slope <= eps**0.5 * jnp.abs(first.value))
        status = first_status(
            (~jnp.isfinite(line.start.slope), Status.NONFINITE),
            (_separated(problem, suspect, point.x, direction, unit), Status.SEPARATED),
            ((optimality <= tol) & (stuck | ~is_long | (optimality == 0)), Status.CONVERGED),
            (stuck, Status.STALLED),
        )
        damping = next_damping(last.damping, trial.step)
        memory = _Memory(point, sizes, damping, jnp.minimum(last.lowest, optimality), idle)
        return run.replace(
            x=point.x, value=value, optimality=optimality, status=status, memory=memory
        )

    first, sizes = evaluate(x)
    run = begin(x, first.value + l1_norm(problem.l1, x))
    damping = jnp.full_like(run.value, FIRST_DAMPING)
    memory = _Memory(first, sizes, damping, run.optimality, jnp.int32(0))
    return iterate(advance, run.replace(memory=memory), max_iter).replace(memory=None)


def has_one_hessian(smooth: LinearProblem) -> bool:
    is_whole = _working_size(smooth) == smooth.shape[0] and not _goes_by_products(smooth)
    return type(smooth.rows.loss) is Squared and is_whole


def _goes_by_products(smooth: LinearProblem) -> bool:
    return isinstance(smooth.design, SparseDesign) and not smooth.has_cheap_hessian()


def _stepper(problem: LassoProblem, scale: Array) -> Callable[[_Memory, Array], Array]:
    """A function that gives the minimiser of the quadratic model at a point."""
    smooth = problem.smooth

    def by_products(last: _Memory, active: Array) -> Array:
        x, gradient = last.point.x, last.point.gradient
        rows = Rows.at(smooth_model(smooth), smooth.scores(x), smooth.shares).damped(last.damping)
        return lasso_target(Hessian.of(smooth, rows), x, gradient, problem.l1, _FORCING, active)

    if _goes_by_products(smooth):
        return by_products
    on_working_set = _working_set_stepper(problem, scale)
    if smooth.n_parameters <= MAX_DENSE_HESSIAN:
        return on_working_set

    def whichever_fits(last: _Memory, active: Array) -> Array:
        x = last.point.x
        crowded = (x != 0).any(axis=1).sum() >= _CROWDED * _working_size(smooth)
        x = only_if(active & crowded, lambda: by_products(last, active & crowded), x)
        return only_if(active & ~crowded, lambda: on_working_set(last, active & ~crowded), x)

    return whichever_fits


def _working_set_stepper(problem: LassoProblem, scale: Array) -> Callable[[_Memory, Array], Array]:
    smooth = problem.smooth
    n_columns, n_outputs = smooth.shape
    size = _working_size(smooth)
    # A power of two rescales without rounding, so that coefficients that stay put do so exactly.
    scale = jnp.where(scale > 0, jnp.ldexp(jnp.ones_like(scale), jnp.frexp(scale)[1]), 1)
    n_live = jnp.sum(smooth.shares > 0, dtype=jnp.int32)
    capacity = n_outputs * (n_live + jnp.sum(smooth.ridge > 0, dtype=jnp.int32))
    constant = None
    if has_one_hessian(smooth):
        # Computed apart from the iterates, one Gram matrix serves a whole path of penalties.
        gram = in_dense_blocks(smooth.design).total(
            lambda block, w, _: block.scaled_gram(scale, w), smooth.shares
        )
        constant = jnp.kron(gram, jnp.eye(n_outputs, dtype=gram.dtype))

    def target_of(last: _Memory, active: Array) -> Array:
        x, gradient = last.point.x, last.point.gradient
        columns = slice(None) if size == n_columns else _working_set(problem, last.point, scale)
        hessian = _hessian(smooth, last, scale, columns) if constant is None else constant
        units = scale[columns, None]
        ridge, l1 = (
            jnp.repeat(part[columns], n_outputs)
            for part in (smooth.ridge * scale * scale, problem.l1 * scale)
        )
        flat = (units * gradient[columns]).ravel(), l1, (x[columns] / units).ravel()
        target = minimise_quadratic(Quadratic(hessian + jnp.diag(ridge), *flat, capacity), active)
        return x.at[columns].set(units * target.reshape(size, n_outputs))

    return target_of


def _working_size(smooth: LinearProblem) -> int:
    """How many columns a step may move. A lasso never needs more of them than there are rows."""
    n_columns, n_outputs = smooth.shape
    enough = max(_LEAST_WORKING_COLUMNS, 5 * smooth.design.n_rows // 4)
    return max(1, min(n_columns, enough, MAX_DENSE_HESSIAN // n_outputs))


def _working_set(problem: LassoProblem, point: Point, scale: Array) -> Array:
    """The support, if it leaves room, and the columns that miss their conditions by most."""
    size = _working_size(problem.smooth)
    in_use = (point.x != 0).any(axis=1)
    missed = problem.violations(point.x, point.gradient).max(axis=1)
    spare = jnp.maximum(problem.l1 - jnp.abs(point.gradient).max(axis=1), 0)
    urgency = scale * jnp.where(missed > 0, missed, -spare)
    is_kept = in_use & (in_use.sum() < _CROWDED * size)
    return lax.top_k(jnp.where(is_kept, jnp.inf, urgency), size)[1]


def _hessian(smooth: LinearProblem, last: _Memory, scale: Array, columns: Any) -> Array:
    """On the chosen scaled columns."""

    def visit(block: Design, shares: Array, rows: Any) -> Array:
        y, offset = rows
        terms = smooth.rows.terms(with_offset(block.matvec(last.point.x), offset), y, shares)
        curvature = damped_curvature(convex(terms), last.damping)
        return Design(block.dense()[:, columns]).scaled(scale[columns]).block_gram(curvature)

    return in_dense_blocks(smooth.design).total(visit, smooth.shares, (smooth.y, smooth.offset))


def _line(
    problem: LassoProblem, evaluate: Callable[..., Any], last: _Memory, step: Array, scale: Array
) -> Line:
    """The smooth objective along the step, plus the chord of the penalty, which lies above it."""
    here = last.point
    rise = inner(problem.l1[:, None], jnp.abs(here.x + step) - jnp.abs(here.x))

    def at(length: Array) -> Trial:
        there, sizes = evaluate(here.x + length * step)
        slope = inner(there.gradient, step) + rise
        return Trial(length, there.value + length * rise, slope, (there, sizes))

    # A slope that is lost in rounding must not veto the last, tiny step.
    moved = safe_divide(jnp.abs(step), scale[:, None]).sum()
    rounding = 16 * epsilon(step) * last.sizes.typical_slope * moved
    slope = jnp.minimum(inner(here.gradient, step) + rise, -rounding)
    start = Trial(jnp.zeros_like(slope), here.value, slope, (here, last.sizes))
    return Line(at, start, last.sizes.magnitude + here.magnitude + l1_norm(problem.l1, here.x))


def _separated(problem: LassoProblem, suspect: Array, x: Array, step: Array, unit: Array) -> Array:
    """Whether the columns that have neither penalty let the objective fall for ever."""
    either = problem.smooth.replace(ridge=problem.smooth.ridge + problem.l1)
    return proves_separation(either, suspect, x, step, LONG_STEP * unit)
