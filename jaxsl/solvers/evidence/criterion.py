"""The marginal likelihood of a model whose penalised coefficients are Gaussian, by Laplace.

Each is a scale times a coordinate in x that has a ridge of one, as in lme4, so that a variance of
zero is an ordinary point. With the dispersion phi, and M coefficients that have a flat prior,

    F(x) = sum(w * loss) + |x|^2 / 2        -log evidence = F / phi + log det F'' / 2
                                                            - M log(2 pi phi) / 2 - saturated(phi)

at the x that minimises F. It is REML if x holds the unpenalised coefficients too. Otherwise they
are among the outer coordinates u, with the scales and the loss's own parameters, as in glmer.

Bates, Maechler, Bolker and Walker, Journal of Statistical Software 67, 2015; Wood, Journal of the
Royal Statistical Society B 73, 2011.
"""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.dataset import replace_rows
from jaxsl.core.pytree import Pytree, static
from jaxsl.linalg.arrowhead import Gram, Grouping, Inverse, Scaling, gram_of, inverse_of
from jaxsl.linalg.basis import Basis, row_space
from jaxsl.linalg.cholesky import bare_inverse_root, diagonal, plus_diagonal
from jaxsl.linalg.design import Design
from jaxsl.losses.base import Loss
from jaxsl.losses.unknowns import Likelihood, filled, values_at
from jaxsl.runtime.precision import inner, safe_divide, where
from jaxsl.solvers.linear.problem import LinearProblem, with_offset
from jaxsl.solvers.linear.rows import RowLoss, weighted
from jaxsl.solvers.newton.general import Objective, coercive, stationary, tail_strength

# A scale that the data say nothing of goes to zero under this ridge, which moves no other.
_FAINT_RIDGE = 1e-8


class Hierarchy(Pytree):
    """A linear problem on dense columns, some of them random, with random effects beside it.

    Attributes:
        total: the sum of the user's weights.
        counts: how many observations each row is.
        own: the coordinates of the loss's own parameters, at which `problem` does not hold it.
        blocks: for each column of the design, the scale that it shares, or -1 if it has none.
        groupings: the largest last.
        constraints: a matrix whose product with the coefficients may not be negative.
    """

    problem: LinearProblem
    total: Array
    counts: Array
    own: Array
    blocks: tuple[int, ...] = static()
    is_restricted: bool = static()
    groupings: tuple[Grouping, ...] = ()
    constraints: Array | None = None


class Estimate(NamedTuple):
    """Scales and roots are of the coefficients' prior, over the root of the dispersion."""

    x: Array
    effects: tuple[Array, ...]
    scales: Array
    roots: tuple[Array, ...]
    own: Array
    dispersion: Array


class Coordinates(NamedTuple):
    """The parts of u. A scale is its unit times a `sinh`: even at zero, and a logarithm far off."""

    scales: Array
    roots: Array
    log_dispersion: Array
    own: Array
    fixed: Array

    def joined(self) -> Array:
        return jnp.concatenate([part.ravel() for part in self])


class Parabola(NamedTuple):
    """The rows' total loss to second order, about the coefficients `centre`."""

    centre: Array
    value: Array
    gradient: Array
    gram: Gram

    def at(self, coefficients: Array) -> Array:
        step = coefficients - self.centre
        return self.value + inner(self.gradient, step) + self.gram.form(step) / 2


class MarginalLikelihood(Pytree):
    """A `Hierarchy` in float64. Its dense columns are the whitened fixed ones, then the others.

    Attributes:
        problem: with those columns, and the user's own weights.
        ridge: on the fixed columns: any that was asked for, and one on each that is aliased.
        constant: what the criterion gains on going back to the user's columns.
        units, whiteners: the scales at which prior and data weigh about alike.
        level: the fixed coefficients to start from.
        parabola: if it is to stand for the rows, as it can exactly for a quadratic loss.
    """

    given: Hierarchy
    problem: LinearProblem
    basis: Basis
    ridge: Array
    n_flat: Array
    constant: Array
    units: Array
    whiteners: tuple[Array, ...]
    tail: Array | None
    start: Coordinates
    level: Array
    parabola: Parabola | None = None

    @classmethod
    def of(cls, given: Hierarchy, eps: float) -> Self:
        """`eps` is the rounding of the columns."""
        problem, blocks = given.problem, np.array(given.blocks, int)
        # Weights that are all one would be constant-folded, for minutes.
        shares, counts = lax.optimization_barrier((problem.weights, given.counts))
        problem, given = problem.replace(weights=shares), given.replace(counts=counts)
        weights = given.total * shares
        fixed, varied = np.flatnonzero(blocks < 0), np.flatnonzero(blocks >= 0)
        columns, ridge = problem.design.dense(), problem.penalty.quadratic()[fixed]
        frozen = lax.stop_gradient((Design(columns[:, fixed]), problem.weights, ridge))
        n_free = int(problem.design.intercept)
        basis = row_space(*frozen, eps, n_free).basis if len(fixed) else _NO_BASIS
        dense = jnp.concatenate([columns[:, fixed] @ basis.whitener, columns[:, varied]], axis=1)
        is_missing = ~jnp.isfinite(problem.y.reshape(len(weights), -1)).all(axis=1)
        problem = problem.replace(y=replace_rows(is_missing, problem.y, weights))

        still = lax.stop_gradient(problem.replace(rows=_rows_at(problem.rows, given.own)))
        level = still.informed_start(None)
        terms = still.rows.terms(still.scores(level), still.y, still.weights)
        curvature = lax.stop_gradient(given.total) * jnp.abs(terms.diagonal).mean(axis=1)
        curvature = where(curvature.sum() > 0, curvature, lax.stop_gradient(weights))
        sizes = curvature @ lax.stop_gradient(columns[:, varied]) ** 2
        units, scales = _units_and_start(sizes, blocks[varied])
        groupings = lax.stop_gradient(given.groupings)
        roots = [np.eye(g.shape[1])[_free_entries(g)] * _FIRST_ROOT for g in groupings]
        loss = problem.rows.loss
        spread = jnp.log(2 * terms.value.sum() * given.total / given.counts.sum())
        white = (basis.inverse @ level[fixed]).reshape(len(fixed), problem.shape[1])
        start = Coordinates(
            scales,
            jnp.asarray(np.concatenate([np.zeros(0), *roots])),
            jnp.full(int(loss.has_dispersion and not loss.is_quadratic), spread),
            given.own,
            white[: 0 if given.is_restricted else None],
        )
        is_proper = ridge > 0
        constant = -basis.log_volume - jnp.log(where(is_proper, ridge * given.total, 1)).sum() / 2
        evidence = cls(
            given,
            problem.replace(design=Design(dense), weights=weights, centring=None),
            basis,
            basis.white_penalty(ridge * given.total),
            (basis.rank - is_proper.sum()).clip(0) * _n_free_scores(problem),
            constant * _n_free_scores(problem) * given.is_restricted,
            units,
            tuple(_whitener(each, curvature) for each in groupings),
            tail_strength(still, curvature.sum() / lax.stop_gradient(given.total)),
            lax.stop_gradient(start),
            white,
        )
        if not loss.is_quadratic:
            return evidence
        # About the fit of the fixed columns, so that the residuals' squares keep their digits.
        centre = lax.stop_gradient(dense[:, : len(fixed)].T @ (shares[:, None] * problem.target()))
        evidence = evidence.replace(level=centre)
        return evidence.expanded(evidence.given_u(evidence.start.joined()), evidence.first_x())

    def expanded(self, here: "Conditional", x: Array) -> Self:
        """With the parabola that touches the loss at x."""
        problem = here.objective.problem
        scores = here.objective.scores(x)
        values, slopes, curvatures = problem.rows.derivatives(*problem.usable(scores))
        weights = problem.weights
        gram = gram_of(here.columns, self.given.groupings, weights[:, None, None] * curvatures)
        gradient = here.totals(weights[:, None] * slopes)
        parabola = Parabola(here.scaling.times(x), inner(weights, values), gradient, gram)
        return self.replace(parabola=parabola)

    @property
    def loss(self) -> Loss:
        return self.problem.rows.loss

    @property
    def n_fixed(self) -> int:
        return len(self.ridge)

    @property
    def n_outer(self) -> int:
        """How many columns have their coefficients in u."""
        return 0 if self.given.is_restricted else self.n_fixed

    @property
    def order(self) -> np.ndarray:
        """Where in the user's design each dense column comes from."""
        return np.argsort(np.array(self.given.blocks, int) >= 0, kind="stable")

    def first_x(self) -> Array:
        n_varied = self.problem.shape[0] - self.n_fixed
        dense = jnp.pad(self.level, ((0, n_varied), (0, 0)))[self.n_outer :]
        return jnp.concatenate([dense.ravel(), *(jnp.zeros(g.size) for g in self.given.groupings)])

    def parts(self, u: Array) -> Coordinates:
        ends = np.cumsum([part.size for part in self.start])[:-1]
        parts = zip(jnp.split(u, ends), self.start, strict=True)
        return Coordinates(*(part.reshape(like.shape) for part, like in parts))

    def scales_and_roots(self, at: Coordinates) -> tuple[Array, tuple[Array, ...]]:
        roots, first = [], 0
        for each, whitener in zip(self.given.groupings, self.whiteners, strict=True):
            places = _free_entries(each)
            entries = jnp.sinh(at.roots[first : (first := first + len(places[0]))])
            roots.append(whitener @ jnp.zeros_like(whitener).at[places].set(entries))
        return self.units * jnp.sinh(at.scales), tuple(roots)

    def coordinates(self, estimate: Estimate) -> Array:
        """The u at which this estimate was found."""
        roots = [jnp.zeros(0)]
        parts = zip(self.given.groupings, self.whiteners, estimate.roots, strict=True)
        for each, whitener, root in parts:
            lower = lax.linalg.triangular_solve(whitener, root, left_side=True)
            roots.append(lower[_free_entries(each)])
        fixed = self.basis.inverse @ estimate.x[self.order[: self.n_fixed]]
        return Coordinates(
            jnp.arcsinh(estimate.scales / self.units),
            jnp.arcsinh(jnp.concatenate(roots)),
            jnp.full_like(self.start.log_dispersion, jnp.log(estimate.dispersion)),
            estimate.own,
            fixed[: self.n_outer],
        ).joined()

    def given_u(self, u: Array, stiffness: Any = None) -> "Conditional":
        at = self.parts(u)
        scales, roots = self.scales_and_roots(at)
        blocks = np.array(self.given.blocks, int)[self.order[self.n_outer :]]
        factors = jnp.concatenate([scales, np.ones(1)])[np.repeat(blocks, self.problem.shape[1])]
        return Conditional(self, at, factors, roots, stiffness)

    def criterion(self, u: Array, x: Array) -> tuple[Array, tuple[Array, Array]]:
        """Minus the log evidence; and the minimum x of F, and the dispersion.

        x must be that minimum already, unless there is a parabola.
        """
        here = self.given_u(u)
        if self.parabola is not None:
            inverse = here.inverse(x, None)
            x = stationary(here.value, x, lax.stop_gradient(inverse).solve, steps=True)
        else:
            x = here.stationary(x)
            inverse = here.inverse(x, here.curvature(here.objective.scores(x), self.n_outer > 0))
        fixed = here.at.fixed
        value = here.value(x) + inner(fixed, self.ridge[: len(fixed), : len(fixed)] @ fixed) / 2
        n_flat = self.n_flat * self.given.is_restricted
        dispersion = jnp.exp(here.at.log_dispersion.sum())
        if self.loss.is_quadratic:
            squares = inner(self.problem.weights, self.problem.y**2)
            # A perfect fit has only rounding left, of which there is no logarithm.
            value += lax.stop_gradient(1e-24 * squares + 1e-14 * self.parabola.value) + 1e-90  # type: ignore[union-attr]
            dispersion = 2 * value / (self.given.counts.sum() - n_flat)
        value = value / dispersion + inverse.log_determinant / 2 + self.constant
        value -= self._saturated(dispersion) + n_flat * jnp.log(2 * math.pi * dispersion) / 2
        variances = jnp.concatenate([here.at.scales, here.at.roots])
        return value + _FAINT_RIDGE * inner(variances, variances) / 2, (x, dispersion)

    def _saturated(self, dispersion: Array) -> Any:
        """The part of the log-likelihood that the loss leaves out."""
        weights, counts, y = self.problem.weights, self.given.counts, self.problem.y
        if len(self.start.own):
            return 0.0
        y = replace_rows(weights == 0, y, weights)
        if not self.loss.has_dispersion:
            return self.loss.saturated(y, weights, dispersion).sum(where=weights > 0)
        precision = where(weights > 0, safe_divide(weights, counts), 1)
        if self.loss.is_quadratic:
            normal = jnp.log(2 * math.pi * dispersion) * counts.sum()
            return (inner(counts, jnp.log(precision)) - normal) / 2
        return jax.vmap(self.loss.saturated_for_dispersion)(y, counts, dispersion / precision).sum()


class Conditional(Pytree):
    """F, at one u. With a `stiffness`, breaking a constraint costs that times half its square."""

    evidence: MarginalLikelihood
    at: Coordinates
    factors: Array
    roots: tuple[Array, ...]
    stiffness: Array | None

    @property
    def scaling(self) -> Scaling:
        counts = tuple(each.n_levels for each in self.evidence.given.groupings)
        return Scaling(self.factors, self.roots, counts)

    @property
    def columns(self) -> Array:
        return self.evidence.problem.design.values[:, self.evidence.n_outer :]

    @property
    def objective(self) -> Objective:
        evidence = self.evidence
        problem = evidence.problem
        rows = _rows_at(problem.rows, self.at.own)
        rows = rows.replace(loss=Likelihood(rows.loss)) if len(self.at.own) else rows
        offset = problem.offset
        if evidence.n_outer:
            offset = with_offset(
                problem.design.values[:, : evidence.n_outer] @ self.at.fixed, offset
            )

        def transposed(rows: Array) -> Array:
            return self.scaling.T.times(self.totals(rows))

        def solver(x: Array, curvature: Array) -> Any:
            return self.inverse(x, curvature, for_step=True).solve

        problem = problem.replace(rows=coercive(rows, evidence.tail), offset=offset)
        return Objective(problem, self.moves, transposed, self.penalty, solver)

    def value(self, x: Array) -> Array:
        if (parabola := self.evidence.parabola) is None:
            return self.objective.value(x)
        return parabola.at(self.scaling.times(x)) + self.penalty(x)

    def totals(self, rows: Array) -> Array:
        """The design's transpose, times (n, K) rows."""
        groupings = self.evidence.given.groupings
        parts = (rows.T @ self.columns).T, *(each.totals(rows[:, :1]) for each in groupings)
        return jnp.concatenate([part.ravel() for part in parts])

    def moves(self, x: Array) -> Array:
        dense, *effects = self.scaling.split(self.scaling.times(x))
        n_outputs = self.evidence.problem.shape[1]
        moves = (dense.reshape(-1, n_outputs).T @ self.columns.T).T
        for each, own in zip(self.evidence.given.groupings, effects, strict=True):
            moves += jnp.pad(each.times(own)[:, None], ((0, 0), (0, n_outputs - 1)))
        return moves

    def penalty(self, x: Array) -> Array:
        effects = x[len(self.factors) :]
        dense = self._dense_penalty(x[: len(self.factors)]) if len(self.factors) else 0
        return dense + inner(effects, effects) / 2

    def coefficients(self, x: Array) -> tuple[Array, tuple[Array, ...]]:
        """Those of the user's design, and each grouping's effects."""
        evidence = self.evidence
        dense, *effects = self.scaling.split(self.scaling.times(x))
        dense = jnp.concatenate([self.at.fixed, dense.reshape(-1, evidence.problem.shape[1])])
        fixed, varied = jnp.split(dense, [evidence.n_fixed])
        dense = jnp.concatenate([evidence.basis.whitener @ fixed, varied])
        return dense[np.argsort(evidence.order)], tuple(effects)

    def curvature(self, scores: Array, is_expected: bool = False) -> Array:
        """Each row's, weighted. It is safe to differentiate."""
        problem = self.objective.problem
        scores, y = problem.usable(scores)
        curvature = problem.rows.derivatives(scores, y)[2]
        rows = _rows_at(self.evidence.problem.rows, self.at.own)
        is_plain = not len(self.at.own) or rows.loss.has_orthogonal_estimates
        if is_expected and is_plain and rows.n_outputs == 1 and not rows.loss.has_cutpoints:
            curvature = rows.expected_curvatures(scores, curvature)
        return problem.weights[:, None, None] * curvature

    def gram(self, curvature: Any) -> Gram:
        if self.evidence.parabola is not None:
            return self.evidence.parabola.gram
        return gram_of(self.columns, self.evidence.given.groupings, curvature)

    def prior(self, x: Array) -> Array | None:
        """The penalty's Hessian in the dense part of x."""
        if not len(self.factors):
            return None
        return jax.hessian(self._dense_penalty)(x[: len(self.factors)])

    def inverse(self, x: Array, curvature: Array | None, *, for_step: bool = False) -> Inverse:
        return inverse_of(self.gram(curvature), self.scaling, self.prior(x), for_step=for_step)

    def stationary(self, x: Array) -> Array:
        """F's minimum x, with its derivatives."""
        frozen, at = lax.stop_gradient((self, x))
        inverse = frozen.inverse(at, frozen.curvature(frozen.objective.scores(at)))
        return stationary(self.value, x, inverse.solve)

    def _dense_penalty(self, dense: Array) -> Array:
        evidence = self.evidence
        count = evidence.n_fixed - evidence.n_outer
        fixed, varied = jnp.split(dense.reshape(-1, evidence.problem.shape[1]), [count])
        shift = fixed - evidence.problem.rows.without_shifts(fixed)
        ridge = evidence.ridge[:count, :count]
        squares = inner(fixed, ridge @ fixed) + inner(shift, shift) + inner(varied, varied)
        if self.stiffness is not None:
            assert evidence.given.constraints is not None
            rises = evidence.given.constraints @ self.coefficients(dense)[0][:, 0]
            squares += self.stiffness * jnp.sum(where(rises < 0, rises, 0) ** 2)
        return squares / 2


_FIRST_ROOT = 1.5
_EMPTY: Any = np.zeros((0, 0))
_NO_BASIS = Basis(_EMPTY, _EMPTY, _EMPTY, _EMPTY.any(axis=0))


def _rows_at(rows: RowLoss, own: Array) -> RowLoss:
    return rows.replace(loss=filled(rows.loss, values_at(rows.loss, own)))


def _n_free_scores(problem: LinearProblem) -> int:
    return problem.shape[1] - bool(problem.rows.loss.is_shift_invariant)


def _free_entries(grouping: Grouping) -> tuple[np.ndarray, ...]:
    """Of a lower triangular root, whose terms are independent."""
    return np.nonzero(np.tril(_same_term(grouping)))


def _same_term(grouping: Grouping) -> np.ndarray:
    terms = np.repeat(np.arange(len(grouping.terms)), grouping.terms)
    return terms[:, None] == terms[None]


def _whitener(grouping: Grouping, curvature: Array) -> Array:
    """Upper triangular. It makes the information in an average level the identity."""
    by_level = grouping.totals(weighted(curvature, grouping.values))
    n_seen = jnp.sum(by_level.any(axis=(1, 2))).clip(1)
    usual = by_level.sum(axis=0) / n_seen * _same_term(grouping)
    spare = where(diagonal(usual) > 0, 1e-10 * diagonal(usual), 1)
    return bare_inverse_root(plus_diagonal(usual, spare)).root.T


def _units_and_start(sizes: Array, blocks: np.ndarray) -> tuple[Array, Array]:
    """From each column's information. The start is as rough as mgcv's, to find the same maximum."""
    if not len(blocks):
        return sizes, sizes
    members = np.arange(blocks.max() + 1)[:, None] == blocks[None]
    is_seen = members & (sizes > 0)[None]
    counts = is_seen.sum(axis=1).clip(1)
    mean = where(is_seen.any(axis=1), is_seen @ sizes / counts, 1)
    usual = counts / where(is_seen.any(axis=1), is_seen @ safe_divide(1, sizes), 1)
    return lax.rsqrt(mean), jnp.arcsinh(jnp.sqrt(mean / usual)).clip(max=12)
