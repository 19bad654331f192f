"""The Gaussian posterior of a hierarchy's coefficients, given the scales that were found.

Given u, x has the covariance `dispersion * H^-1`. The loss's own parameters, and any fixed effects
that are among the outer coordinates, add their own error by way of the drift dx/du.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.linalg.arrowhead import Grouping, Inverse, inverse_of
from jaxsl.linalg.cholesky import diagonal, plus_diagonal, solve_symmetric
from jaxsl.linalg.design import Design
from jaxsl.runtime.float64 import in_float64
from jaxsl.runtime.precision import epsilon, inner, safe_divide, where
from jaxsl.runtime.tiles import map_rows
from jaxsl.solvers.evidence.criterion import Conditional, Estimate, Hierarchy, MarginalLikelihood
from jaxsl.solvers.evidence.fitting import Outer, check_hierarchy_memory
from jaxsl.solvers.linear.problem import with_offset

_ROWS_AT_ONCE = 1024


class SmoothFigures(NamedTuple):
    """For each smooth. Wood's statistic is `squares` plus or minus `cross`, over the dispersion."""

    edf: Array
    rank: Array
    squares: Array
    cross: Array


class Posterior(NamedTuple):
    """The covariance is `dispersion * conditional + outer`, in the coordinates that were asked for.

    Attributes:
        edf: the effective count of coefficients, random effects among them.
        df: Satterthwaite's, for each coefficient of a linear mixed model.
    """

    conditional: Array
    outer: Array
    edf: Array
    log_evidence: Array
    smooths: SmoothFigures | None
    df: Array | None


def posterior_of(
    given: Hierarchy, estimate: Estimate, to_white: Array, to_user: Array, smooths: Any
) -> Posterior:
    """In the coordinates `to_white @ x.ravel()`, and then the loss's own."""
    return _widely(functools.partial(_posterior, smooths), given, estimate, to_white, to_user)


def score_variances(
    given: Hierarchy, estimate: Estimate, rows: Array, groupings: tuple[Grouping, ...]
) -> tuple[Array, Array]:
    """The `conditional` and `outer` parts, for new rows of the design with one score."""
    return _widely(_score_variances, given, estimate, rows, groupings)


def comparable_evidence(*fits: tuple[Hierarchy, Estimate]) -> Array:
    """The second's log evidence less the first's, whatever the units of their fixed columns."""
    like = fits[0][0].total

    def rise(*fits: tuple[Hierarchy, Estimate]) -> Array:
        each = [_AtEstimate.of(*fit, epsilon(like)) for fit in fits]
        first, second = (at.evidence.criterion(at.u, at.x)[0] - at.evidence.constant for at in each)
        return first - second

    return in_float64(rise, *fits, dtype=like.dtype, differentiable=True)


class _AtEstimate(NamedTuple):
    evidence: MarginalLikelihood
    estimate: Estimate
    u: Array
    x: Array
    here: Conditional
    curvature: Array
    inverse: Inverse

    @classmethod
    def of(cls, given: Hierarchy, estimate: Estimate, eps: float) -> "_AtEstimate":
        evidence = MarginalLikelihood.of(given, eps)
        u = evidence.coordinates(estimate)
        here = evidence.given_u(u)
        scores = given.problem.scores(estimate.x)
        for grouping, effects in zip(given.groupings, estimate.effects, strict=True):
            scores = scores.at[:, 0].add(grouping.times(effects))
        # A step of reweighted least squares from the fit's scores gives x, with no dividing by a
        # scale that may be zero.
        objective, zero = here.objective, jnp.zeros_like(evidence.first_x())
        problem = objective.problem
        curvature = here.curvature(scores, is_expected=True)
        inverse = here.inverse(zero, curvature)
        slopes = problem.weights[:, None] * problem.rows.derivatives(*problem.usable(scores))[1]
        linear = with_offset(scores, None if problem.offset is None else -problem.offset)
        linear = where(problem.weights[:, None] > 0, linear, 0)
        x = inverse.solve(
            objective.transposed(jnp.einsum("nkl,nl->nk", curvature, linear) - slopes)
        )
        return cls(evidence, estimate, u, x, here, curvature, inverse)

    def outer(self) -> tuple[Array, Array]:
        """The covariance of u, and dx/du."""
        _, hessian, drift = Outer(self.evidence, 0.0).exact_profile(self.x, self.u)
        return jax.vmap(solve_symmetric, (None, 0))(hessian, jnp.eye(len(hessian))), drift

    def outer_part(self, function: Callable[[Conditional, Array], Array]) -> tuple[Array, Array]:
        """The gradients of a function of the fit in the last of u, and their covariance."""
        first = sum(part.size for part in self.evidence.start[:3])
        covariance, drift = self.outer()

        def moved(du: Array) -> Array:
            here = self.evidence.given_u(self.u + jnp.pad(du, (first, 0)))
            return function(here, self.x + du @ drift[first:])

        return jax.jacfwd(moved)(jnp.zeros(len(self.u) - first)), covariance[first:, first:]

    @property
    def has_outer_part(self) -> bool:
        return self.evidence.start.own.size + self.evidence.start.fixed.size > 0


def _widely(function: Callable[..., Any], given: Hierarchy, estimate: Estimate, *args: Any) -> Any:
    check_hierarchy_memory(given)
    eps = epsilon(given.total)

    def run(given: Hierarchy, estimate: Estimate, *args: Any) -> Any:
        return function(_AtEstimate.of(given, estimate, eps), *args)

    return in_float64(run, given, estimate, *args, dtype=given.total.dtype, differentiable=True)


def _dense_covariance(here: Conditional, inverse: Inverse) -> Array:
    """Of the design's coefficients, over the dispersion."""
    size, total = len(here.factors), len(here.evidence.first_x())

    def coefficients(dense: Array) -> Array:
        return here.coefficients(jnp.pad(dense, (0, total - size)))[0].ravel()

    if not size:
        return jnp.zeros(2 * (here.evidence.problem.n_parameters,))
    loadings = jax.jacfwd(coefficients)(jnp.zeros(size))
    return loadings @ inverse.complement[:size, :size] @ loadings.T


def _posterior(smooths: Any, at: _AtEstimate, to_white: Array, to_user: Array) -> Posterior:
    evidence, here = at.evidence, at.here
    n_own = len(here.at.own)
    covariance = _dense_covariance(here, at.inverse)
    conditional = jnp.pad(to_white @ covariance @ to_white.T, (0, n_own))
    outer = jnp.zeros_like(conditional)
    if at.has_outer_part:

        def parameters(here: Conditional, x: Array) -> Array:
            return jnp.concatenate([to_white @ here.coefficients(x)[0].ravel(), here.at.own])

        gradients, own = at.outer_part(parameters)
        outer = gradients @ own @ gradients.T

    # The trace of H^-1 times the Gram matrix is the derivative of log det H along that matrix.
    gram = here.gram(at.curvature)

    def log_determinant(gram: Any) -> Array:
        return inverse_of(gram, here.scaling, here.prior(at.x)).log_determinant

    edf = jax.jvp(log_determinant, (gram,), (gram,))[1]
    edf += evidence.basis.rank * evidence.problem.shape[1] * (evidence.n_outer > 0)
    is_linear_mixed = evidence.loss.is_quadratic and not smooths
    return Posterior(
        conditional,
        outer,
        edf,
        -evidence.criterion(at.u, at.x)[0],
        _smooth_figures(at, covariance, smooths) if smooths else None,
        _satterthwaite(at, to_user) if is_linear_mixed else None,
    )


def _satterthwaite(at: _AtEstimate, to_user: Array) -> Array:
    """Twice a variance's square, over the variance of its estimate."""
    evidence = at.evidence

    def log_variances(u: Array) -> Array:
        here = evidence.given_u(u)
        variances = diagonal(
            to_user @ _dense_covariance(here, here.inverse(at.x, None)) @ to_user.T
        )
        return jnp.log(where(variances > 0, variances, 1) * evidence.criterion(u, at.x)[1][1])

    change = jax.linearize(log_variances, at.u)[1]
    gradients = lax.map(change, jnp.eye(len(at.u)))
    spread = jnp.sum(gradients * (at.outer()[0] @ gradients), axis=0)
    return 1 / (spread.clip(0) / 2 + 1 / (evidence.given.counts.sum() - evidence.n_flat))


def _smooth_figures(at: _AtEstimate, covariance: Array, smooths: Any) -> SmoothFigures:
    """With F = H^-1 Gram, the edf is the trace of F, and the test's rank that of 2 F - F^2."""
    evidence, here = at.evidence, at.here
    n_outputs, size = evidence.problem.shape[1], len(here.factors)
    columns = lax.map(at.inverse.solve, jnp.eye(size, len(at.x)))
    prior = jax.vmap(jax.grad(here.penalty))(columns)
    shrunk = diagonal(columns[:, :size]), jnp.sum(columns * prior, axis=1)
    # A straight line counts as the share of it that is identified.
    fixed = jnp.repeat(diagonal(evidence.basis.whitener @ evidence.basis.inverse), n_outputs)
    order = (np.argsort(evidence.order)[:, None] * n_outputs + np.arange(n_outputs)).ravel()
    shares = [jnp.concatenate([fixed, 1 - part[len(fixed) :]])[order] for part in shrunk]
    if evidence.loss.is_shift_invariant:
        is_fixed = order < len(fixed)
        shares = [part * np.where(is_fixed, 1 - 1 / n_outputs, 1) for part in shares]

    first = int(evidence.given.problem.design.intercept)
    values = evidence.given.problem.design.values
    values = where(evidence.problem.weights[:, None] > 0, values, 0).astype(covariance.dtype)
    width = max(map(len, smooths)) * n_outputs
    parts = []
    for own in map(np.array, smooths):
        places = ((own[:, None] + first) * n_outputs + np.arange(n_outputs)).ravel()
        gram = Design(values[:, own]).block_gram(at.curvature)
        coef = at.estimate.x.ravel()[places]
        spare = 0, width - len(places)
        padded = [jnp.pad(part, spare) for part in (gram, covariance[np.ix_(places, places)], coef)]
        parts.append([*(part[places].sum() for part in shares), *padded])
    edf, rank, *blocks = (jnp.stack(each) for each in zip(*parts, strict=True))
    return SmoothFigures(edf, *lax.map(_wald_of_rank, (rank, *blocks)))


def _wald_of_rank(smooth: tuple[Array, ...]) -> tuple[Array, Array, Array]:
    """The curve's Wald statistic, by a pseudo-inverse whose rank may be a fraction.

    Wood, "On p-values for smooth components of an extended generalized additive model", Biometrika
    100, 2013.
    """
    rank, gram, covariance, coef = smooth
    root = jnp.linalg.cholesky(plus_diagonal(gram, 1e-14 * diagonal(gram) + 1e-100)).T
    variances, axes = jnp.linalg.eigh(-root @ covariance @ root.T)
    is_seen = variances < 1e-14 * variances[0]
    z = jnp.pad((root @ coef) @ axes * where(is_seen, lax.rsqrt(-variances), 0), (0, 1))
    rank = jnp.minimum(rank, is_seen.sum()).clip(1)
    whole, part = jnp.floor(rank).astype(jnp.int32), rank % 1
    squares = inner(jnp.clip(rank - np.arange(len(z)), 0, 1), z * z)
    cross = jnp.sqrt(2 * part * (1 - part)) * jnp.abs(z[whole - 1] * z[whole])
    return rank, squares * safe_divide(1, 1.0 * is_seen[0]), cross


def _score_variances(at: _AtEstimate, rows: Array, groupings: tuple[Grouping, ...]) -> Any:
    evidence = at.evidence
    fixed, varied = jnp.split(rows[:, evidence.order], [evidence.n_fixed], axis=1)
    dense = jnp.concatenate([fixed @ evidence.basis.whitener, varied], axis=1)
    each = dense[:, evidence.n_outer :], groupings
    conditional = map_rows(lambda row: at.inverse.variance(*row), each, _ROWS_AT_ONCE)
    if not at.has_outer_part:
        return conditional, jnp.zeros_like(conditional)

    def scores(here: Conditional, x: Array) -> Array:
        coef, effects = here.coefficients(x)
        return rows @ coef[:, 0] + sum(g.times(e) for g, e in zip(groupings, effects, strict=True))

    gradients, covariance = at.outer_part(scores)
    return conditional, jnp.sum(gradients @ covariance * gradients, axis=1)
