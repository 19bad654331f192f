"""Newton's steps from the Hessian of all the rows, written out and factorised.

`undamped_newton` serves the usual problem, whose columns are far from dependent and whose minimum
is finite. It is quick to compile and to run, and quick to give up. `safeguarded_newton` serves any.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.status import RUNNING, Status, first_status, translated
from jaxsl.linalg.basis import Basis, find_basis
from jaxsl.linalg.cholesky import bare_inverse_root, is_faint, solve_with_pivot
from jaxsl.linalg.design import Shear
from jaxsl.linalg.far_rows import far_rows_rule, shear_for, without_far_rows
from jaxsl.linalg.sparse_design import SparseDesign
from jaxsl.runtime.batching import repeat_while, select
from jaxsl.runtime.fallback import with_fallbacks
from jaxsl.runtime.precision import epsilon, inner, safe_divide, tiny
from jaxsl.solvers.base import Run
from jaxsl.solvers.glm.certificates import is_lost_in_rounding, is_unbalanced, with_separation
from jaxsl.solvers.glm.newton import SHRINK, Evidence, Method, Progress, Ray, Step, drive
from jaxsl.solvers.glm.problem import LinearProblem
from jaxsl.solvers.glm.rows import RowLoss, weighted
from jaxsl.solvers.line_search import Line, LineSearch, Trial

# Steps toward infinity never shorten, so an undamped run that takes this many is likely separated.
_MAX_UNDAMPED_STEPS = 20
# A step that fails three times over needs damping.
_SHORTEST = SHRINK**3
# Each new basis regains half the digits, so this many cross the range of float32.
MAX_BASES = 8
# Where the loss is mostly straight, a step with more damping than this is short for that reason.
_SLIGHT_DAMPING = 0.01
# The rows' roundings mostly cancel, so their changes sum to this much less than one of the whole.
_FINER_ROUNDING = 8


def undamped_newton(problem: LinearProblem, x: Array, tol: ArrayLike, max_iter: int) -> Run:
    """Minimise from `x`. Any status but CONVERGED asks for a more careful method."""
    cached = problem.replace(design=problem.design.for_gram().cached())
    eps = epsilon(x)

    def method(run: Run, damping: Array, active: Array) -> Step:
        last: Ray = run.state
        point, sizes, hessian, scores = cached.evaluate(
            last.x, hessian=cached.block_hessian, rows=lambda scores, _: scores
        )
        point = point._replace(magnitude=sizes.magnitude + problem.penalty(point.x))
        hessian += jnp.diag(jnp.repeat(problem.ridge, x.shape[1]))
        inverse = bare_inverse_root(hessian)
        direction = -inverse.solve(point.gradient.ravel()).reshape(x.shape)
        direction = problem.rows.without_shifts(direction)

        moves = cached.design.per_row(lambda block: block.matvec(direction))
        change = sizes.largest_change(scores, moves, problem.weights)
        # Its squares have not vanished, and its inverse keeps about half the digits.
        is_regular = jnp.diagonal(hessian).min() > tiny(x) / eps
        is_regular &= inverse.inflation * eps**0.5 < 2

        is_accepted = last.accepts(point)
        ray = select(is_accepted, Ray(point, direction, jnp.ones_like(change)), last.shortened())
        evidence = Evidence(
            ray.origin.value,
            ray.decrement,
            # Where rounding keeps it from its tolerance, the careful method should judge.
            rounding=-jnp.ones_like(change),
            change=change,
            optimality=change,
            length=last.length,
            is_exact=is_accepted,
            gives_up=jnp.where(is_accepted, ~is_regular, last.length <= _SHORTEST),
        )
        return Step(ray.origin.x, ray.direction, ray.origin.x, sizes.score_unit, evidence, ray)

    x = problem.rows.without_shifts(x)
    run = Run.start(x, jnp.zeros((), x.dtype), max_iter, keep_history=False)
    run = run.replace(state=Ray.first(x, jnp.full_like(run.value, jnp.inf), x))
    max_iter = min(max_iter, _MAX_UNDAMPED_STEPS)
    return drive(cached, method, run, tol, max_iter, proves_separation=False, looks_ahead=True)[0]


class _Position(NamedTuple):
    """A point in a basis, and whether the Hessian there is nearly singular in that basis."""

    coordinates: Array
    is_faint: Array


class _Stage(NamedTuple):
    """A run in one basis. `weight` is the rows' for the next, if it `wants_basis`."""

    run: Run
    progress: Progress
    basis: Basis
    weight: Array
    n_bases: Array
    wants_basis: Array


def safeguarded_newton(
    problem: LinearProblem, run: Run, line_search: LineSearch, tol: ArrayLike, max_iter: int
) -> tuple[Run, Array]:
    """Continue `run` until a step changes no score by more than `tol`; also give the rank.

    It steps in a basis where the design is well conditioned. The first counts the rows by their
    weights, except that none may hide a direction by lying far out. A Hessian that is nearly
    singular calls for another, which weighs the rows by their curvature.
    """
    design = problem.design
    if isinstance(design, SparseDesign) or design.values.shape[1] < 2:
        return _in_bases(problem, run, line_search, tol, max_iter)

    def sheared(run: Run, shear: Shear) -> Run:
        history = translated(run.history, shear.of_coefficients)
        return run.replace(x=shear.of_coefficients(run.x), history=history)

    shear = shear_for(design, problem.weights, problem.ridge)
    problem = problem.replace(design=design.replace(shear=shear))
    end, rank = _in_bases(problem, sheared(run, shear), line_search, tol, max_iter)
    return sheared(end, shear.inverse()), rank


def _in_bases(
    problem: LinearProblem, run: Run, line_search: LineSearch, tol: ArrayLike, max_iter: int
) -> tuple[Run, Array]:
    eps = epsilon(run.x)

    def in_next_basis(last: _Stage) -> _Stage:
        basis = find_basis(problem.design, last.weight, problem.ridge)
        # Rows that have lost their curvature still determine the directions that they did.
        is_whole = (basis.rank >= last.basis.rank) & jnp.isfinite(basis.matrix).all()
        is_usable = (last.n_bases == 0) | is_whole
        basis = select(is_usable, basis, last.basis)
        n_bases = jnp.where(is_usable, last.n_bases + 1, MAX_BASES)
        can_renew = n_bases < MAX_BASES

        coordinates = basis.inverse @ problem.rows.without_shifts(last.run.x)
        status = first_status((last.n_bases > 0, RUNNING), otherwise=last.run.status)
        run = last.run.replace(status=status, state=_Position(coordinates, jnp.array(False)))
        method = _method_in(basis, problem, line_search, can_renew)
        run, progress = drive(problem, method, run, tol, max_iter, progress=last.progress)

        wants_basis = can_renew & run.state.is_faint & (run.status == Status.STALLED.value)
        # Where the loss is straight, the damping gives all the curvature. A basis made without it
        # would stretch such rows further each time, until their scores were lost in rounding.
        is_curved = problem.rows.loss.is_likelihood
        damping = None if is_curved else jnp.where(wants_basis, progress.damping, 0)
        curvatures = problem.row_curvatures(run.x, damping)
        # No row loses more than half the digits of its last share, or the rank could fall.
        floor = eps**0.5 * curvatures.sum() * (last.weight / last.weight.sum())
        weight = jnp.where(wants_basis, jnp.maximum(curvatures, floor), curvatures)
        return _Stage(run, progress, basis, weight, n_bases, wants_basis)

    start = _Stage(
        run.replace(state=_Position(run.x, jnp.array(False))),
        Progress.start(run.value),
        Basis.blank(problem.design),
        without_far_rows(problem.design, problem.weights),
        n_bases=jnp.int32(0),
        wants_basis=jnp.array(True),
    )
    with with_fallbacks():
        end = repeat_while(lambda stage: stage.wants_basis, in_next_basis, start)
    is_suspect = end.run.state.is_faint & (end.run.status == Status.CONVERGED.value)
    is_hidden = far_rows_rule(
        problem.design,
        problem.weights,
        1 / eps,
        curvatures=lambda: end.weight,
        suspected=is_suspect,
    )
    is_short_of_minimum = is_unbalanced if problem.rows.loss.is_likelihood else is_lost_in_rounding
    has_converged = end.run.status == Status.CONVERGED.value
    is_hidden |= has_converged & is_short_of_minimum(problem, end.run.x)
    status = first_status((is_hidden, Status.STALLED), otherwise=end.run.status)
    return with_separation(problem, end.run.replace(status=status)), end.basis.rank


def _method_in(
    basis: Basis, problem: LinearProblem, line_search: LineSearch, can_renew: Array
) -> Method:
    loss = problem.in_coordinates(basis.express(problem.design))
    root = jnp.sqrt(problem.ridge)[:, None] * basis.matrix

    def method(run: Run, damping: Array, active: Array) -> Step:
        u = run.state.coordinates
        point, sizes, hessian, (scores, values) = loss.evaluate(
            u,
            hessian=lambda block, terms: loss.block_hessian(block, terms.damped(damping)),
            rows=lambda scores, terms: (scores, terms.value),
        )
        gradient, hessian = with_ridge(root, u, point.gradient, hessian)
        step, pivot = newton_step(problem.rows, gradient, hessian, basis.kept)
        moves = loss.design.per_row(lambda block: block.matvec(step))
        origin = basis.matrix @ u
        direction = basis.matrix @ step
        penalty = problem.penalty(origin)

        def along(length: Array) -> Trial:
            """The change in value, taken row by row. It needs the scores, and not the design."""
            there = jax.vmap(jax.value_and_grad(problem.rows))(scores + length * moves, problem.y)
            losses, slopes = (weighted(problem.weights, part) for part in there)
            pull = problem.ridge[:, None] * (length * direction)
            rise = (losses - values).sum() + inner(pull, origin + length * direction / 2)
            slope = jnp.where(problem.weights[:, None] > 0, slopes * moves, 0).sum()
            slope += inner(problem.ridge[:, None] * origin + pull, direction)
            return Trial(length, rise, slope)

        magnitude = sizes.magnitude + penalty
        # Past a jump in the curvature, a gentle slope does not show that the value has fallen.
        doubt = 1 if problem.rows.loss.is_likelihood else epsilon(u) ** 0.5 / _FINER_ROUNDING
        start = Trial(jnp.zeros_like(penalty), jnp.zeros_like(penalty), inner(gradient, step))
        line = Line(along, start, doubt * magnitude)
        trial = line_search.search(line, jnp.ones_like(penalty), active)
        u += jnp.where(trial.step > 0, trial.step * step, 0)

        change = sizes.largest_change(scores, moves, problem.weights)
        evidence = Evidence(
            point.value + penalty + trial.value,
            -start.slope,
            sizes.rounding(magnitude),
            change=change,
            optimality=change,
            length=trial.step,
            is_exact=problem.rows.loss.is_likelihood or damping <= _SLIGHT_DAMPING,
            gives_up=can_renew & is_faint(pivot),
        )
        position = _Position(u, is_faint(pivot))
        return Step(origin, direction, basis.matrix @ u, sizes.score_unit, evidence, position)

    return method


def with_ridge(root: Array, u: Array, gradient: Array, hessian: Array) -> tuple[Array, Array]:
    """The loss's derivatives at `u`, plus those of the penalty `|root @ u|^2 / 2`."""
    identity = jnp.eye(u.shape[1], dtype=u.dtype)
    return gradient + root.T @ (root @ u), hessian + jnp.kron(root.T @ root, identity)


def newton_step(rows: RowLoss, gradient: Array, hessian: Array, kept: Array) -> tuple[Array, Array]:
    """`-hessian^-1 @ gradient` in a basis, and the Hessian's least pivot there."""
    uphill, pivot = solve_with_pivot(hessian, gradient.ravel())
    # A direction that has faded may have been hiding those that the basis dropped.
    own = jnp.diagonal(hessian).reshape(gradient.shape).sum(axis=1)
    faded = safe_divide(own.min(where=kept, initial=jnp.inf), own.max())
    pivot = jnp.where(kept.all(), pivot, jnp.minimum(pivot, faded))
    return rows.without_shifts(-uphill.reshape(gradient.shape)), pivot
