"""Fitting a loss's own parameters u with the coefficients x, by Newton's method on the profile.

The profile is `p(u) = min over x of F(x, u)`, and any solver may find that minimum. There

    p' = F_u        p'' = F_uu - F_ux F_xx^-1 F_xu        dx/du = -F_xx^-1 F_xu

(Richards, Journal of the Royal Statistical Society B 23, 1961).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.core.pytree import Pytree
from jaxsl.core.status import RUNNING, Info, Status, first_status
from jaxsl.linalg.cholesky import bare_inverse_root
from jaxsl.linalg.design import Design
from jaxsl.linalg.indefinite import descent_solve
from jaxsl.losses.base import Loss
from jaxsl.losses.unknowns import can_be_zero, filled, values_at
from jaxsl.runtime.batching import repeat_while, select
from jaxsl.runtime.fallback import fallback, fallbacks_are_left_out
from jaxsl.runtime.precision import epsilon, inner
from jaxsl.solvers.function import MAX_DENSE_HESSIAN, Point
from jaxsl.solvers.glm.lasso import LassoProblem, l1_norm
from jaxsl.solvers.glm.newton import SHRINK, Ray
from jaxsl.solvers.glm.problem import LinearProblem
from jaxsl.solvers.glm.rows import RowLoss, weighted

_MAX_STEPS = 100
_SHORTEST = SHRINK**12
# No step is longer than this, or than u itself: in a logarithm, a factor of about 7.
_LONGEST = 2.0
# A step that gains nothing ends the search only if it is this short, beside 1 or beside u.
_SHORT = 0.01
# After this many long steps in a row that gain nothing, the minimum is at infinity.
_PATIENCE = 3


class Likelihood(Loss):
    """A loss with the terms that depend on its own parameters alone."""

    loss: Loss

    def __call__(self, score: Array, y: Array) -> Array:
        return self.loss.negative_log_likelihood(score, y)


class Profile(NamedTuple):
    """The objective's derivatives in u at one point. `drift` is dx/du: (u, columns, K)."""

    point: Point
    hessian: Array
    drift: Array

    @classmethod
    def of(cls, point: Point, own: Array, cross: Array, drift: Array) -> "Profile":
        return cls(point, own + jnp.einsum("aqk,bqk->ab", cross, drift), drift)


class JointProblem(Pytree):
    """A problem whose loss has unknowns, on the vector that holds x and then u.

    Attributes:
        smooth: its loss has None for each unknown.
        l1: for each column, if there is such a penalty.
    """

    smooth: LinearProblem
    l1: Array | None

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

    def given(self, u: Array) -> Any:
        """The problem in x alone."""
        smooth = self.smooth.replace(rows=self.rows_at(u))
        return smooth if self.l1 is None else LassoProblem(smooth, self.l1)

    def objective(self, vector: Array) -> Array:
        x, u = self.parts(vector)
        return self.smooth.replace(rows=self.likelihood_at(u)).objective(x) + self._l1_norm(x)

    def profile(self, x: Array, u: Array) -> Profile:
        """Safe to differentiate, for any design and penalty."""
        scores, y = self.smooth.replace(rows=self.rows_at(u)).usable_rows(x)
        point, own, cross = self._derivatives(x, u, scores, y)
        return Profile.of(point, own, cross, self._drift(x, u, cross))

    def quick_profile(self, x: Array, u: Array) -> Profile:
        """`profile` in fewer passes, where the Hessian in x is small and well conditioned."""
        smooth = self.smooth.replace(rows=self.rows_at(u))
        is_small = type(smooth.design) is Design and smooth.n_parameters <= MAX_DENSE_HESSIAN
        if self.l1 is not None or not is_small:
            return self.profile(x, u)
        smooth = smooth.replace(design=smooth.design.for_gram())
        _, _, hessian, scores = smooth.evaluate(x, smooth.block_hessian, lambda scores, _: scores)
        point, own, cross = self._derivatives(x, u, scores, smooth.y)
        inverse = bare_inverse_root(hessian + jnp.diag(jnp.repeat(smooth.ridge, x.shape[1])))
        drift = -jax.vmap(inverse.solve)(cross.reshape(len(u), -1)).reshape(cross.shape)
        is_regular = inverse.inflation * epsilon(x) ** 0.5 < 1
        drift = fallback(~is_regular, lambda: self._drift(x, u, cross), drift)
        return Profile.of(point, own, cross, drift)

    def _derivatives(
        self, x: Array, u: Array, scores: Array, y: Array
    ) -> tuple[Point, Array, Array]:
        """F and F_u, F_uu, and F_ux."""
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
        penalty = smooth.penalty(x) + self._l1_norm(x)
        point = Point(u, value + penalty, gradient, size + penalty, jnp.abs(gradient).max())
        return point, own, jnp.moveaxis(by_column.reshape(*x.shape, len(u)), -1, 0)

    def _drift(self, x: Array, u: Array, cross: Array) -> Array:
        return -jax.vmap(self.given(u).solve_hessian, (None, 0))(x, cross)

    def solve_hessian(self, at: Array, vector: Array) -> Array:
        """By block elimination."""
        x, u = self.parts(at)
        for_x, for_u = self.parts(vector)
        _, hessian, drift = self.profile(x, u)
        du = jnp.linalg.solve(hessian, for_u + jnp.einsum("aqk,qk->a", drift, for_x))
        return self.joined(self.given(u).solve_hessian(x, for_x) + jnp.tensordot(du, drift, 1), du)

    def _l1_norm(self, x: Array) -> Any:
        return 0 if self.l1 is None else l1_norm(self.l1, x)


class _Search(NamedTuple):
    """`ray` leads from the best u so far. The other fields are of that point too."""

    ray: Ray
    x: Array
    drift: Array
    info: Info
    n_idle: Array
    is_separated: Array

    @property
    def next_x(self) -> Array:
        return self.x + jnp.tensordot(self.ray.length * self.ray.direction, self.drift, 1)


def profile_newton(
    solve: Callable[[Any, Any, Array], tuple[Array, Info]],
    solver: Any,
    problem: JointProblem,
    start: Array,
) -> tuple[Array, Info]:
    """Minimise from `start`, with `solve(solver, problem, x)` for each minimum over x."""
    x, u = problem.parts(start)
    eps = epsilon(u)
    is_bounded = can_be_zero(problem.loss)

    def advance(last: _Search) -> _Search:
        u = last.ray.x
        x, info = solve(solver, problem.given(u), last.next_x)
        point, hessian, drift = problem.quick_profile(x, u)
        is_separated = info.status == Status.SEPARATED.value
        is_solved = (info.converged | is_separated) & point.finite & jnp.isfinite(hessian).all()

        # direction = -p''^-1 p', and decrement = sqrt(p' p''^-1 p')
        uphill, off_saddle = descent_solve(hessian, point.gradient)
        decrement = jnp.sqrt(jnp.abs(inner(point.gradient, uphill)))
        is_level = decrement <= eps**0.5 / 2
        direction = jnp.where(is_level, off_saddle, 0) - uphill
        direction /= jnp.max(jnp.abs(direction) / jnp.maximum(_LONGEST, jnp.abs(u))).clip(1)
        is_short = jnp.all(jnp.abs(direction) <= _SHORT * jnp.maximum(1, jnp.abs(u)))

        is_first = last.info.n_iter == 0
        is_accepted = is_first | (is_solved & last.ray.accepts(point))
        n_idle = jnp.where(is_level, last.n_idle + 1, 0)
        # A failure may only be the want of a fallback, which a shorter step would hide.
        has_failed = ~is_solved & (is_first | fallbacks_are_left_out())
        has_no_cause = info.converged | is_separated | (info.status == RUNNING.value)
        failure = first_status((has_no_cause, Status.STALLED), otherwise=info.status)
        status = first_status(
            (~is_accepted & (last.ray.length <= _SHORTEST), Status.STALLED),
            (is_accepted & is_level & is_short & ~off_saddle.any(), Status.CONVERGED),
            (is_accepted & (n_idle >= _PATIENCE), Status.SEPARATED),
        )
        status = jnp.where(has_failed, failure, status)

        ray = Ray(point, direction, jnp.ones_like(decrement))
        info = Info(status, last.info.n_iter, point.value, decrement, rank=info.rank)
        here = _Search(ray, x, drift, info, n_idle, last.is_separated | is_separated)
        search = select(is_accepted, here, last._replace(ray=last.ray.shortened()))
        return search._replace(info=search.info.replace(status=status, n_iter=info.n_iter + 1))

    def is_going(search: _Search) -> Array:
        return (search.info.status == RUNNING.value) & (search.info.n_iter < _MAX_STEPS)

    solve = jax.jit(solve)  # Traced once for its shapes and for the loop.
    has_rank = jax.eval_shape(solve, solver, problem.given(u), x)[1].rank is not None
    unknown = jnp.full((), jnp.inf, u.dtype)
    rank = jnp.int32(0) if has_rank else None
    info = Info(jnp.int32(RUNNING), jnp.int32(0), unknown, unknown, rank=rank)
    drift = jnp.zeros((len(u), *x.shape), x.dtype)
    first = _Search(Ray.first(u, unknown, u), x, drift, info, jnp.int32(0), jnp.array(False))
    end = repeat_while(is_going, advance, first)

    # The last step needs no solving, since x follows it to second order. An L1 penalty stops at 0.
    best = end.ray.origin.x
    is_at_edge = is_bounded & (jnp.abs(end.ray.x) <= jnp.abs(best) / 2)
    x = end.next_x
    if problem.l1 is not None:
        x = jnp.where((problem.l1[:, None] > 0) & (x * end.x < 0), 0, x)
    stepped = problem.joined(x, jnp.where(is_at_edge, 0, end.ray.x))
    is_minimum = end.info.converged & ~end.is_separated
    status = first_status((end.is_separated, Status.SEPARATED), otherwise=end.info.status)
    vector = jnp.where(is_minimum, stepped, problem.joined(end.x, best))
    return vector, end.info.replace(status=status)
