"""Fitting a loss's own parameters u with the coefficients x, by Newton's method on the profile.

The profile is `p(u) = min over x of F(x, u)`, and any solver may find that minimum. There

    p' = F_u        p'' = F_uu - F_ux F_xx^-1 F_xu        dx/du = -F_xx^-1 F_xu

(Richards, Journal of the Royal Statistical Society B 23, 1961).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.pytree import Pytree
from jaxsl.core.status import RUNNING, Info, Status
from jaxsl.linalg.indefinite import descent_solve
from jaxsl.losses.base import Loss
from jaxsl.losses.unknowns import Likelihood, can_be_zero, filled, values_at
from jaxsl.runtime.batching import select
from jaxsl.runtime.fallback import fallbacks_are_left_out
from jaxsl.runtime.precision import epsilon, inner
from jaxsl.solvers.base import Run
from jaxsl.solvers.function import Point
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.linear.rows import RowLoss, weighted
from jaxsl.solvers.newton.driver import SHRINK, Criteria, SearchDirection, drive

_MAX_STEPS = 100
_SHORTEST = SHRINK**12
# No step is longer than this, or than u itself: in a logarithm, a factor of about 7.
_LONGEST = 2.0
# In a scale, this Newton step stands for one of 1.15, and 0.5 for one without end.
_MOST_OUTWARD = 0.45
# A step that gains nothing ends the search only if it is this short, beside 1 or beside u.
_SHORT = 0.01
# After this many long steps in a row that gain nothing, the minimum is at infinity.
_PATIENCE = 3


class Profile(NamedTuple):
    """The objective's derivatives in u at one point. `drift` is dx/du: (u, columns, K)."""

    point: Point
    hessian: Array
    drift: Array


class JointProblem(Pytree):
    """A problem whose loss has unknowns, on the vector that holds x and then u.

    The loss of `smooth` has None for each unknown.
    """

    smooth: LinearProblem

    @property
    def loss(self) -> Loss:
        return self.smooth.rows.loss

    def joined(self, x: Array, u: Array) -> Array:
        return jnp.concatenate([x.ravel(), u])

    def parts(self, vector: Array) -> tuple[Array, Array]:
        size = self.smooth.n_parameters
        return vector[:size].reshape(self.smooth.shape), vector[size:]

    def rows_at(self, u: Array) -> RowLoss:
        return self.smooth.rows.replace(loss=filled(self.loss, values_at(self.loss, u)))

    def likelihood_at(self, u: Array) -> RowLoss:
        rows = self.rows_at(u)
        return rows.replace(loss=Likelihood(rows.loss))

    def given(self, u: Array) -> LinearProblem:
        """The problem in x alone."""
        return self.smooth.replace(rows=self.rows_at(u))

    def objective(self, vector: Array) -> Array:
        x, u = self.parts(vector)
        return self.smooth.replace(rows=self.likelihood_at(u)).objective(x)

    def profile(self, x: Array, u: Array) -> Profile:
        """Safe to differentiate, for any design and penalty."""
        scores, y = self.given(u).usable(self.smooth.scores(x))
        smooth = self.smooth

        def of_row(u: Array, score: Array, y: Array) -> Array:
            return self.likelihood_at(u)(score, y)

        def slopes(u: Array, score: Array, y: Array) -> tuple[Any, Any]:
            value, both = jax.value_and_grad(of_row, (0, 1))(u, score, y)
            return both, (value, both[0])

        by_row = jax.vmap(jax.jacfwd(slopes, has_aux=True), (None, 0, 0))(u, scores, y)
        (own, mixed), (values, gradients) = by_row
        by_column = smooth.design.total(
            lambda block, w, rows: block.rmatvec(weighted(w, rows)),
            smooth.weights,
            mixed.reshape(len(y), -1),
        )
        parts = values, jnp.abs(values), gradients, own
        value, size, gradient, own = (weighted(smooth.weights, part).sum(axis=0) for part in parts)
        penalty = smooth.penalty.value(x)
        point = Point(u, value + penalty, gradient, size + penalty, jnp.abs(gradient).max())
        cross = jnp.moveaxis(by_column.reshape(*x.shape, len(u)), -1, 0)
        drift = -jax.vmap(self.given(u).solve_hessian, (None, 0))(x, cross)
        return Profile(point, own + jnp.einsum("aqk,bqk->ab", cross, drift), drift)

    def solve_hessian(self, at: Array, vector: Array) -> Array:
        """By block elimination."""
        x, u = self.parts(at)
        for_x, for_u = self.parts(vector)
        _, hessian, drift = self.profile(x, u)
        du = jnp.linalg.solve(hessian, for_u + jnp.einsum("aqk,qk->a", drift, for_x))
        return self.joined(self.given(u).solve_hessian(x, for_x) + jnp.tensordot(du, drift, 1), du)


class _State(NamedTuple):
    """`search` leads from the best u so far. The next three fields are of that point too."""

    search: SearchDirection
    x: Array
    drift: Array
    rank: Array | None
    n_level: Array
    # That of an inner fit which failed, or which was separated.
    inner_status: Array

    @property
    def next_x(self) -> Array:
        return self.x + jnp.tensordot(self.search.length * self.search.direction, self.drift, 1)


Solve = Callable[[Any, Any, Array], tuple[Array, Info]]


def solve_jointly(
    solve: Solve, solver: Any, problem: JointProblem, start: Array
) -> tuple[Array, Info]:
    tol = epsilon(start) ** 0.5 / 2
    (last_x, last_u), (x, u), info = profile_newton(
        solve, solver, problem, *problem.parts(start), tol
    )
    is_at_edge = can_be_zero(problem.loss) & (jnp.abs(u) <= jnp.abs(last_u) / 2)
    if (kinked := problem.smooth.penalty.nonsmooth) is not None:  # The last step stops at any kink.
        x = jnp.where(kinked.steps_to_kink(last_x, x - last_x) < 1, 0, x)
    return problem.joined(x, jnp.where(is_at_edge, 0, u)), info


def profile_newton(
    solve: Solve,
    solver: Any,
    problem: Any,
    x: Array,
    u: Array,
    tol: float,
    is_scale: Any = False,
) -> tuple[tuple[Array, Array], tuple[Array, Array], Info]:
    """Minimise from x and u, with `solve(solver, problem.given(u), x)` for each minimum over x.

    It gives x and u before the last step and after it. That step needs no solving, since x follows
    it to second order. A coordinate that `is_scale` may be level for ever, with no harm to the fit.
    """

    def method(run: Run, active: Array) -> tuple[Array, Criteria, _State]:
        last: _State = run.state
        u = last.search.x
        x, info = solve(solver, problem.given(u), last.next_x)
        point, hessian, drift = problem.profile(x, u)
        is_separated = info.status == Status.SEPARATED.value
        is_solved = (info.converged | is_separated) & point.finite & jnp.isfinite(hessian).all()

        # direction = -p''^-1 p', and decrement = sqrt(p' p''^-1 p')
        uphill, off_saddle = descent_solve(hessian, point.gradient)
        decrement = jnp.sqrt(jnp.abs(inner(point.gradient, uphill)))
        is_level = decrement <= tol
        direction = jnp.where(is_level, off_saddle, 0) - uphill
        if np.any(is_scale):
            bent = jnp.where(is_scale, _scale_step(u, direction), direction)
            direction = jnp.where(inner(point.gradient, bent) < 0, bent, direction)
        longest = jnp.maximum(_LONGEST, jnp.abs(u) * np.logical_not(is_scale))
        direction /= jnp.max(jnp.abs(direction) / longest).clip(1)
        is_short = jnp.all(is_scale | (jnp.abs(direction) <= _SHORT * jnp.abs(u).clip(1)))

        is_accepted = (run.n_iter == 0) | (is_solved & last.search.accepts(point))
        # A failure may only be the want of a fallback, which a shorter step would hide.
        has_failed = ~is_solved & ((run.n_iter == 0) | fallbacks_are_left_out())
        is_cause = (has_failed | (is_accepted & is_separated)) & ~info.converged
        onward = SearchDirection(point, direction, jnp.ones_like(decrement))
        n_level = is_level * (last.n_level + 1)
        here = _State(onward, x, drift, info.rank, n_level, last.inner_status)
        state = select(is_accepted, here, last._replace(search=last.search.shortened()))
        criteria = Criteria(
            state.search.origin.value,
            jnp.zeros_like(decrement),
            jnp.where(is_accepted, decrement, run.optimality),
            is_stuck=~is_accepted & (last.search.length <= _SHORTEST),
            is_exact=is_accepted & is_short & ~off_saddle.any(),
            is_separated=is_accepted & ~is_short & (n_level >= _PATIENCE),
            gives_up=has_failed,
        )
        inner_status = jnp.where(is_cause, info.status, last.inner_status)
        return state.search.origin.x, criteria, state._replace(inner_status=inner_status)

    solve = jax.jit(solve)  # Traced once for its shapes and for the loop.
    has_rank = jax.eval_shape(solve, solver, problem.given(u), x)[1].rank is not None
    run = Run.start(u, jnp.zeros((), u.dtype), 0, keep_history=False)
    search = SearchDirection.first(u, run.optimality, u)
    drift = jnp.zeros((len(u), *x.shape), x.dtype)
    first = _State(search, x, drift, run.n_iter if has_rank else None, run.n_iter, run.status)
    run = drive(method, run.replace(state=first), tol, _MAX_STEPS)
    end: _State = run.state
    status = jnp.where(end.inner_status == RUNNING.value, run.status, end.inner_status)
    last = end.x, run.x
    stepped = select(status == Status.CONVERGED.value, (end.next_x, end.search.x), last)
    return last, stepped, run.replace(status=status).report(end.rank)


def _scale_step(u: Array, step: Array) -> Array:
    """To the minimum of `a t + b exp(-2 t)` that has this Newton step, for `t = |u|`.

    That is a variance's likelihood in the log of its root, which a parabola would overshoot.
    """
    outward = jnp.where(u < 0, -1, 1)
    return -outward * jnp.log1p(-2 * jnp.minimum(outward * step, _MOST_OUTWARD)) / 2
