"""Maximising the evidence by Newton's method on its profile, with F's minimum found at each step.

Constraints come last: the scales are those of the free fit, as when mgcv's gam is followed by pcls.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.pytree import Pytree, static
from jaxsl.core.status import Info, Status
from jaxsl.linalg.cholesky import solve_symmetric
from jaxsl.losses.unknowns import can_be_zero
from jaxsl.runtime.chunks import entries_at_once, in_chunks
from jaxsl.runtime.float64 import in_float64
from jaxsl.runtime.limits import check_matrix_memory, check_memory
from jaxsl.runtime.precision import epsilon, nan_unless, where
from jaxsl.solvers.base import Run
from jaxsl.solvers.evidence.criterion import Conditional, Estimate, Hierarchy, MarginalLikelihood
from jaxsl.solvers.function import Point
from jaxsl.solvers.implicit import differentiable_at
from jaxsl.solvers.newton.general import general_newton
from jaxsl.solvers.newton.profile import Profile, profile_newton

# Beside the data's curvature. Each starts from the last, which leaves a hundred-millionth broken.
_STIFFNESSES = np.array([0, 1e-4, 1e-2, 1, 1e2, 1e4, 1e6, 1e8])
# Past this many numbers in a derivative, the Hessian's columns are taken one at a time.
_MOST_AT_ONCE = 2**20
_TALL = 200


def maximise_evidence(given: Hierarchy) -> tuple[Estimate, Info]:
    """`info.objective` is minus the log evidence, over the total weight."""
    check_hierarchy_memory(given)
    dtype = given.total.dtype
    solve = functools.partial(_maximise, epsilon(given.total))
    return in_float64(solve, given, dtype=dtype, differentiable=True)


def check_hierarchy_memory(given: Hierarchy) -> None:
    problem = given.problem
    wide = np.dtype(np.float64)
    remedy = "use fewer columns, or make a large factor a random effect"
    shape = problem.design.n_rows, problem.n_parameters
    work = "Estimating variances would hold {} numbers"
    check_memory(work, shape, wide, remedy, copies=4, varies_with=problem.weights)
    side = _side(given)
    remedy = "use fewer columns, or fewer levels in every grouping but the largest"
    check_matrix_memory("Estimating variances would factorise a {} matrix", side, wide, remedy)
    for last in given.groupings[-1:]:
        check_memory(work, (last.size, side), wide, remedy, copies=4, varies_with=problem.weights)


class Outer(Pytree):
    """The evidence as `profile_newton` takes a problem. `tol` is in standard errors."""

    evidence: MarginalLikelihood
    tol: float = static()

    def given(self, u: Array) -> Conditional:
        return self.evidence.given_u(u)

    @property
    def is_scale(self) -> np.ndarray:
        """The evidence may be level in these, at zero or for ever, with no harm to the fit."""
        start = self.evidence.start
        return np.arange(sum(part.size for part in start)) < start.scales.size + start.roots.size

    def profile(self, x: Array, u: Array) -> Profile:
        """With many rows to a coefficient, their curvatures hardly move with u.

        The Hessian is then that of the parabola at x, which reads no rows. The gradient is exact.
        """
        evidence = self.evidence
        is_tall = len(evidence.given.counts) > _TALL * len(x)
        if not is_tall or evidence.parabola or evidence.start.own.size or evidence.n_outer:
            return self.exact_profile(x, u)
        (value, _), slope = jax.value_and_grad(evidence.criterion, has_aux=True)(u, x)
        near = self.replace(evidence=evidence.expanded(self.given(u), x)).exact_profile(x, u)
        return near._replace(point=near.point._replace(value=value, gradient=slope))

    def exact_profile(self, x: Array, u: Array) -> Profile:
        def gradient(u: Array) -> tuple[tuple[Array, Array], Array]:
            (value, (mode, _)), slope = jax.value_and_grad(self.evidence.criterion, has_aux=True)(
                u, x
            )
            return (slope, mode), value

        (slope, _), change, value = jax.linearize(gradient, u, has_aux=True)
        each = jax.vmap(change)
        if len(u) * _numbers(self.evidence) > _MOST_AT_ONCE:
            each = functools.partial(lax.map, change)
        hessian, drift = each(jnp.eye(len(u)))
        magnitude = jnp.abs(value) + self.evidence.given.counts.sum()
        return Profile(Point(u, value, slope, magnitude, jnp.abs(slope).max()), hessian, drift)


class _AtMaximum(Pytree):
    """For the implicit derivative of u. x is F's minimum there."""

    outer: Outer
    x: Array

    def objective(self, u: Array) -> Array:
        return self.outer.evidence.criterion(u, self.x)[0]

    def solve_hessian(self, u: Array, vector: Array) -> Array:
        return solve_symmetric(self.outer.exact_profile(self.x, u).hessian, vector)


def _maximise(eps: float, given: Hierarchy) -> tuple[Estimate, Info]:
    # The last step is taken too, and squares the error.
    outer = Outer(MarginalLikelihood.of(given, eps), tol=2e-3 if eps > 1e-10 else 1e-5)
    evidence = outer.evidence
    most = entries_at_once(16 * _numbers(evidence), given.total.dtype, has_own_data=False)
    search = in_chunks(_search, lambda *_: min(most, max(1, 2**24 // _numbers(evidence))))
    u, free, x, info = search(lax.stop_gradient(outer))
    u, info = differentiable_at(_AtMaximum(outer, free), u, info)
    value, (free, dispersion) = evidence.criterion(u, free)
    here = evidence.given_u(u)
    if given.constraints is None:
        x = free
    else:
        x = evidence.given_u(u, _stiffnesses(evidence)[-1]).stationary(x)
    scales, roots = evidence.scales_and_roots(here.at)
    estimate = Estimate(*here.coefficients(x), scales, roots, here.at.own, dispersion)
    info = info.replace(objective=value / given.total)
    rank = evidence.basis.rank + given.problem.shape[0] - evidence.n_fixed
    return nan_unless(given.problem.valid, estimate), info.replace(rank=rank)


def _search(outer: Outer) -> tuple[Array, Array, Array, Info]:
    """u, F's minimum there without the constraints and with them, and the report."""
    evidence = outer.evidence

    def mode(_: Any, here: Conditional, x: Array) -> tuple[Array, Info]:
        if evidence.parabola is None or here.stiffness is not None:
            # A short step may still cross a constraint.
            return general_newton(
                here.objective, x, outer.tol / 10 if here.stiffness is None else 1e-11
            )
        # The criterion solves a quadratic itself.
        run = Run.start(jnp.zeros_like(x), jnp.zeros(()), 0, keep_history=False)
        return run.x, run.replace(status=jnp.int32(Status.CONVERGED)).report()

    start = nan_unless(evidence.problem.valid, evidence.start.joined())
    _, (x, u), info = profile_newton(
        mode, None, outer, evidence.first_x(), start, outer.tol, outer.is_scale
    )
    is_even = outer.is_scale.copy()
    first = sum(part.size for part in evidence.start[:3])
    is_even[first : first + evidence.start.own.size] = can_be_zero(evidence.loss)
    u = where(is_even & (jnp.abs(u) < outer.tol / 2), 0, u)

    def stiffen(x: Array, stiffness: Any) -> tuple[Array, Any]:
        x, own = mode(None, evidence.given_u(u, stiffness), x)
        return x, (x, own.status)

    if evidence.given.constraints is None:
        free = x = stiffen(x, None)[0]
        return u, free, x, info
    x, (each, statuses) = lax.scan(stiffen, x, _stiffnesses(evidence))
    return u, each[0], x, info.replace(status=where(info.converged, statuses[-1], info.status))


def _stiffnesses(evidence: MarginalLikelihood) -> Array:
    """A smooth's columns have sizes near one, so a scale's unit gives the data's curvature."""
    return _STIFFNESSES / lax.stop_gradient(evidence.units.min()) ** 2


def _side(given: Hierarchy) -> int:
    n_dense = given.problem.n_parameters
    return n_dense + sum(each.size for each in given.groupings[:-1])


def _numbers(evidence: MarginalLikelihood) -> int:
    """About how many one evaluation works on."""
    side, given = _side(evidence.given), evidence.given
    by_row = 0 if evidence.parabola else evidence.problem.n_parameters
    return len(given.counts) * by_row + side * (side + sum(g.size for g in given.groupings[-1:]))
