"""The likelihood with some coefficients held and the rest refitted, for intervals and tests.

    rise(b) = (max log L - max of log L where coef = b) / dispersion

The profile interval is where `sqrt(2 rise)` is below the critical value (Venzon and Moolgavkar,
Applied Statistics 37, 1988). Coordinates are in standard errors, where L-BFGS needs few steps.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.inference.linearised import Reported
from jaxsl.inference.student import critical_value
from jaxsl.losses.unknowns import Likelihood, filled, values_at
from jaxsl.models.view import View
from jaxsl.runtime.batching import repeat_while, select
from jaxsl.runtime.precision import epsilon, inner, nan_unless, safe_divide, where
from jaxsl.runtime.tiles import map_rows
from jaxsl.solvers.function import Point
from jaxsl.solvers.lbfgs import LBFGS

_MAX_ROUNDS = 40
# The numbers that the searches of one chunk may hold between them.
_CHUNK_NUMBERS = 2**24


class Surface(NamedTuple):
    """The likelihood about the fit. Firth's `log_prior` is added to it, if the model has one."""

    view: View
    reported: Reported
    dispersion: Array
    log_prior: Callable[[Any, Array], Array] | None

    @property
    def root(self) -> Array:
        """Of the covariance. It only sets coordinates, which the answers do not depend on."""
        values, vectors = jnp.linalg.eigh(lax.stop_gradient(self.reported.distribution.matrix))
        return vectors * jnp.sqrt(values.clip(0))[None]

    def frozen(self) -> "Surface":
        return Surface(*lax.stop_gradient(self[:3]), self.log_prior)

    def rise(self, white: Array) -> Array:
        """Row by row, since the totals may agree in all of float32's digits."""
        view, problem = self.view, self.view.problem
        coordinates = self.reported.distribution.coordinates
        moves, du = jnp.split(white, [len(white) - coordinates.n_own])
        dx = coordinates.basis.whitener @ moves.reshape(len(view.x), -1) @ coordinates.free.T
        scores, y = view.usable_rows()

        def losses(scores: Array, du: Array) -> Array:
            rows = problem.rows
            if view.own is not None:
                own = values_at(view.own.loss, view.own.coordinates + du)
                rows = rows.replace(loss=Likelihood(filled(view.own.loss, own)))
            return jax.vmap(rows)(scores, y)

        moved = scores + where(view.weight[:, None] > 0, problem.moves(dx), 0)
        _, slope, curvature = problem.rise(view.x, dx)
        rise = inner(view.weight, losses(moved, du) - losses(scores, 0 * du))
        rise += view.weight.sum() * (slope + curvature / 2)
        if self.log_prior:
            rise -= self.log_prior(problem, view.x + dx) - self.log_prior(problem, view.x)
        return rise / self.dispersion

    def in_chunks(self, function: Callable[[Any], Any], entries: Any) -> Any:
        width = len(self.view.x) if self.log_prior else self.view.x.shape[1]
        return map_rows(
            function, entries, max(1, _CHUNK_NUMBERS // (8 * width * len(self.view.weight)))
        )


class _Search(NamedTuple):
    """`distance` is to be tried next, and `nuisance` is the best move at the last `reached`."""

    distance: Array
    reached: Array
    nuisance: Array
    is_near: Array
    n_rounds: Array


def profile_intervals(surface: Surface, level: Array) -> Array:
    """(terms, K, 2), with NaN for an end that is not found."""
    reported, root, frozen = surface.reported, surface.root, surface.frozen()
    critical = critical_value(level, reported.distribution.df)
    goal = lax.stop_gradient(critical)

    def at(surface: Surface, z: Array, axis: Array) -> tuple[Array, Array]:
        """The root of twice the rise, and its slope along the axis."""
        rise, slope = jax.jvp(lambda z: surface.rise(root @ z), (z,), (axis,))
        return jnp.sqrt(2 * rise), slope / jnp.sqrt(2 * rise)

    def reach(loading: Array) -> Array:
        size = jnp.linalg.norm(loading)
        axis = loading / size

        def across(z: Array) -> Array:
            return z - axis * inner(axis, z)

        def improve(last: _Search) -> _Search:
            start = last.distance * axis
            nuisance, is_found = _least(frozen, root, start, across, last.nuisance)
            height, slope = at(frozen, start + nuisance, axis)
            onward = (last.distance + (goal - height) / slope).clip(
                last.distance / 4, 4 * last.distance
            )
            is_near = jnp.abs(goal - height) < epsilon(root) ** 0.25
            moved = _Search(onward, last.distance, nuisance, is_near, last.n_rounds + 1)
            # Past the edge of the loss's domain, it comes half way back.
            back = last._replace(
                distance=(last.distance + last.reached) / 2, n_rounds=moved.n_rounds
            )
            return select(is_found & jnp.isfinite(onward), moved, back)

        def is_going(last: _Search) -> Array:
            return ~last.is_near & (last.n_rounds < _MAX_ROUNDS) & (size > 0)

        first = _Search(goal, 0 * goal, jnp.zeros_like(axis), jnp.array(False), jnp.int32(0))
        end = repeat_while(is_going, improve, first)
        # The last step of Newton's method is taken on the live surface, and gives the derivative.
        height, slope = at(surface, end.reached * axis + end.nuisance, axis)
        return nan_unless(
            end.is_near, size * (end.reached + (critical - height) / lax.stop_gradient(slope))
        )

    loadings = jax.vmap(nan_unless)(~reported.is_penalised, lax.stop_gradient(reported.loadings))
    loadings = loadings.reshape(reported.coef.size, -1) @ root
    below, above = surface.in_chunks(reach, jnp.vstack([-loadings, loadings])).reshape(
        2, *reported.coef.shape
    )
    if surface.view.loss.has_cutpoints:  # They are not linear in the coordinates, and keep Wald's.
        is_cutpoint = (jnp.arange(len(below)) >= len(surface.view.x) - 1)[:, None]
        wald = critical * reported.distribution.standard_errors(reported.loadings)
        below, above = where(is_cutpoint, wald, below), where(is_cutpoint, wald, above)
    return jnp.stack([reported.coef - below, reported.coef + above], axis=-1)


def rises_at_zero(surface: Surface, held: Array) -> Array:
    """For a model of one score: the rise with the coefficients in each row of `held` at zero."""
    reported, root, frozen = surface.reported, surface.root, surface.frozen()
    loadings = lax.stop_gradient(reported.loadings[:, 0]) @ root
    sizes = jnp.linalg.norm(loadings, axis=1)

    def rise(is_held: Array) -> Array:
        rows = where(is_held[:, None], loadings / sizes[:, None], 0)
        inverse = jnp.linalg.pinv(jnp.nan_to_num(rows))
        start = inverse @ where(is_held, -reported.coef[:, 0] / sizes, 0)

        def across(z: Array) -> Array:
            return z - inverse @ (rows @ z)

        nuisance, is_found = _least(frozen, root, lax.stop_gradient(start), across, 0 * root[0])
        is_sound = is_found & ~jnp.any(is_held & reported.is_penalised)
        return nan_unless(is_sound, surface.rise(root @ (start + nuisance)).clip(0))

    return surface.in_chunks(rise, held)


def signed_roots(surface: Surface) -> Array:
    """Of each coefficient's likelihood ratio, against holding it at zero."""
    coef = surface.reported.coef[:, 0]
    twice = 2 * rises_at_zero(surface, jnp.eye(len(coef), dtype=bool))
    return jnp.sign(coef) * safe_divide(twice, jnp.sqrt(where(twice == 0, 1, twice)))


def _least(
    surface: Surface, root: Array, start: Array, across: Callable[[Array], Array], guess: Array
) -> tuple[Array, Array]:
    """The move from `start`, within the projection `across`, that has the least rise."""

    def objective(z: Array) -> Array:
        return surface.rise(root @ (start + across(z))) + jnp.sum((z - across(z)) ** 2) / 2

    def evaluate(z: Array) -> Point:
        value, gradient = jax.value_and_grad(objective)(z)
        size = 1 + jnp.abs(value)
        return Point(z, value, gradient, 10 * size, jnp.linalg.norm(gradient) / jnp.sqrt(size))

    tol = epsilon(root) ** 0.35
    run = LBFGS(tol=tol, max_iter=200).descend(jax.jit(evaluate), guess)
    return across(run.x), run.optimality <= 10 * tol
