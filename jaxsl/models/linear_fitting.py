"""A linear model's objective as a problem for the solvers, and the choice among them."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.dataset import Columns, Dataset, add_offset
from jaxsl.core.model import Solution, Task
from jaxsl.core.modules import Fixed, unwrapped, with_trained
from jaxsl.core.status import Info, Status, first_status, translated
from jaxsl.linalg.coded import CodedColumns
from jaxsl.linalg.coded_design import CodedDesign
from jaxsl.linalg.design import Design
from jaxsl.linalg.noise import MAX_COPIED, noise_columns
from jaxsl.linalg.sampling import typical_row
from jaxsl.linalg.sparse import SparseColumns
from jaxsl.linalg.sparse_design import SparseDesign
from jaxsl.losses.base import FunctionLoss
from jaxsl.losses.inflated import ZeroInflated
from jaxsl.losses.piecewise import PiecewiseLinear
from jaxsl.losses.unknowns import filled, require_known, unknowns, values_at
from jaxsl.models.each_output import solve_each_output
from jaxsl.models.epochs import fit_in_epochs
from jaxsl.models.linear import JointParams, Linear
from jaxsl.models.robust_scale import with_robust_scale
from jaxsl.runtime.batching import pooled
from jaxsl.runtime.chunks import in_chunks
from jaxsl.runtime.closures import hoisted_for_float64_too
from jaxsl.runtime.shards import count_shards
from jaxsl.solvers.auto import Auto
from jaxsl.solvers.base import Layout, Solver
from jaxsl.solvers.dispatch import (
    guard_kinks,
    require_served,
    solve_linear,
)
from jaxsl.solvers.implicit import solve_differentiably
from jaxsl.solvers.linear.problem import Centring, LinearProblem
from jaxsl.solvers.linear.rows import RowLoss
from jaxsl.solvers.newton.checks import can_separate, saturates
from jaxsl.solvers.newton.path import along_paths
from jaxsl.solvers.newton.profile import JointProblem, solve_jointly
from jaxsl.solvers.newton.proximal import with_centred_scores
from jaxsl.solvers.piecewise.derivative import solve_through_kinks
from jaxsl.solvers.piecewise.interior_point import InteriorPoint

# A score that has no finite estimate is this large: exp(-40) is lost beside 1 even in float64.
ENDLESS = 40.0
_DESIGNS: dict[type, Any] = {
    Columns: Design,
    SparseColumns: SparseDesign,
    CodedColumns: CodedDesign,
}


def fit(model: Linear, data: Dataset, init: Any, key: Array | None) -> Solution:
    if model.solver and model.solver.runs_epochs:
        return _in_epochs(model, data, init, key)
    has_own_ridges = np.ndim(model.l2) == 2
    problem = (model.replace(l2=0.0) if has_own_ridges else model).problem(data)
    start = model.start(problem, data, init)
    if has_own_ridges:
        x, info = solve_each_output(_solve_outputs, model, problem, start)
        return model.solution(problem, data, x, info)
    if not unknowns(model.loss):
        x, info = _solve_outputs(model, problem, start)
        return model.solution(problem, data, x, _with_flatness_checked(problem, x, info))
    if model.loss.has_robust_scale:
        x, delta, info = with_robust_scale(solve, model, problem, start)
        own = {"delta": delta}
    else:
        x, u, info = _solve_jointly(model, problem, start, model._first_guess(data, init))
        own = values_at(model.loss, u)
        rows = problem.rows.replace(loss=filled(problem.rows.loss, own))
        info = _with_flatness_checked(problem.replace(rows=rows), x, info)
    params, info, anchor = model.solution(problem, data, x, info)
    return Solution(JointParams(params.coef, params.intercept, own), info, anchor)


def _solve_outputs(model: Linear, problem: LinearProblem, start: Any) -> tuple[Array, Info]:
    """An output with no events has no finite intercept, and must not hold up the others."""
    if not (
        model.task is Task.REGRESSION
        and problem.y.ndim > 1
        and model.fit_intercept
        and can_separate(problem)
    ):
        return solve(model, problem, start)
    is_live = problem.weights[:, None] > 0
    is_empty = jnp.all(problem.y == 0, axis=0, where=is_live)
    is_full = jnp.all(problem.y == 1, axis=0, where=is_live) & model.loss.takes_shares
    is_endless = is_empty | is_full
    x, info = solve(model, problem.replace(y=jnp.where(is_endless[None], 0.5, problem.y)), start)
    limits = jnp.zeros_like(x).at[0].set(jnp.where(is_full, ENDLESS, -ENDLESS))
    status = first_status(
        (info.converged & is_endless.any(), Status.SEPARATED), otherwise=info.status
    )
    return jnp.where(is_endless[None], limits, x), info.replace(status=status)


def _in_epochs(model: Linear, data: Dataset, init: Any, key: Array | None) -> Solution:
    require_known(model.loss, "A fit by epochs")
    require_served(model.loss, model.solver or Auto(), has_l1=model.l1 is not None)
    start = model.init_params(data, key) if init is None else model.checked(init, data)
    if not model.fit_intercept:
        start = start.replace(intercept=Fixed(jnp.zeros_like(start.intercept)))
    params, info, _ = fit_in_epochs(model, start, data, key)
    history = translated(info.history, lambda own: unwrapped(with_trained(start, own)))
    return Solution(unwrapped(params), info.replace(history=history))


def solve(model: Linear, problem: LinearProblem, start: Array | None) -> tuple[Array, Info]:
    """Minimise `problem` by this model's solver, differentiably."""
    solver = _solver_for(model, problem)
    most = problem.chunk_size
    if isinstance(model.loss, PiecewiseLinear) and isinstance(solver, Auto | InteriorPoint):
        return solve_through_kinks(solve_linear, most, solver, problem, start)
    in_batches = in_chunks if problem.penalty.nonsmooth is None else along_paths
    guarded = guard_kinks(model.loss, problem)
    x, info = solve_differentiably(in_batches(solve_linear, most), solver, guarded, start)
    return with_centred_scores(problem, x), info


def _solver_for(model: Linear, problem: LinearProblem) -> Solver:
    solver = model.solver or Auto()
    require_served(model.loss, solver, has_l1=model.l1 is not None)
    shape = problem.rows.score_shape
    return solver.seeing(Layout(lambda x: model.unstack(x, shape), model.stack))


def _solve_jointly(
    model: Linear, problem: LinearProblem, start: Array | None, guess: Array
) -> tuple[Array, Array, Info]:
    """The coefficients, and the coordinates of the loss's own parameters."""
    if not model.loss.smooth or getattr(model.solver, "history", False):
        raise TypeError("A loss with parameters to estimate must be smooth, and has no history.")
    joint = JointProblem(problem)
    x = lax.stop_gradient(problem.replace(rows=joint.rows_at(guess))).informed_start(start)
    solve = functools.partial(solve_jointly, solve_linear)
    solver = _solver_for(model, problem)
    vector, info = solve_differentiably(solve, solver, joint, joint.joined(x, guess))
    return *joint.parts(vector), info


def _with_flatness_checked(problem: LinearProblem, x: Array, info: Info) -> Info:
    """A loss that is not convex can be flat where it has no minimum."""
    loss = problem.rows.loss
    problem, x = lax.stop_gradient((problem, x))
    if isinstance(loss, ZeroInflated):
        cause = saturates(problem, loss.doubt(problem.scores(x))), Status.SEPARATED
    elif isinstance(loss, FunctionLoss) or not type(loss).__module__.startswith("jaxsl."):
        values, slopes, curvatures = problem.rows.derivatives(*problem.usable(problem.scores(x)))
        is_flat = ~(slopes.any(axis=1) | curvatures.any(axis=(1, 2)))
        is_live = problem.weights > 0
        is_plateau = is_flat.all(where=is_live) & jnp.any(values != 0, where=is_live)
        cause = info.converged & is_plateau, Status.STALLED
    else:
        return info
    return info.replace(status=first_status(cause, otherwise=info.status))


def problem_of(model: Linear, data: Dataset) -> LinearProblem:
    X = data.X
    shape = model.score_shape(data)
    if not X.shape[1] + model.fit_intercept:
        raise ValueError("X has no columns and fit_intercept is False: there is nothing to fit.")
    loss = model.loss
    y = model.target(data)
    weights = data.normalised_weights
    if isinstance(loss, FunctionLoss):
        loss = FunctionLoss(hoisted_for_float64_too(loss.function, y[0], y[0]))
    kind = _DESIGNS[type(X)]
    design = kind(X.values, -X.origin)
    centring = None
    if model.fit_intercept:
        # One centre for a whole batch of weights, so that the design stays shared.
        common = None if data.weight is None else pooled(weights, unless_batched=X.values)
        centre = _centre(X, common)
        design = kind(X.values, centre, intercept=True)
        if kind is Design and (X.values.size > MAX_COPIED or count_shards(X.values) > 1):
            design = design.replace(is_blank=noise_columns(X.values, centre, common))
        level = jnp.zeros(shape, X.dtype)
        if loss.depends_on_residual:
            level = typical_row(y.reshape(len(y), -1), common).reshape(shape)
            y = lax.optimization_barrier(y - level[None])
            y = y if data.y_remainder is None else y + data.y_remainder
        centring = Centring(X.origin + centre, level.ravel())
    offset = data.offset
    if offset is not None:
        offset = add_offset(jnp.zeros((len(y), *shape), X.dtype), offset).reshape(len(y), -1)
    spare = [(int(model.fit_intercept), 0, 0)]
    penalty = model.separable(data).map(lambda part: lax.pad(part, X.dtype.type(0), spare))
    rows = RowLoss(loss, shape)
    problem = LinearProblem(design, rows, y, weights, offset, penalty, centring, data.valid)
    return problem.with_block_size()


def _centre(X: Columns, weights: Array | None) -> Array:
    if isinstance(X, SparseColumns):
        return X.values.spread(typical_row(X.values.filled, weights))
    return typical_row(X.values, weights)
