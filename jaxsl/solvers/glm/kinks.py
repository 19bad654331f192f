"""The derivative of a linear model whose minimum lies on the kinks of its loss.

Near the minimum the same pieces stay tied, so it solves a smooth problem with those ties as
constraints, and the implicit rule applies to that problem's Lagrangian (Amos and Kolter, OptNet,
2017). An interior point only suggests which pieces are tied. An active-set method settles it
(Nocedal and Wright, Numerical Optimization, 2nd ed., algorithm 16.3).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxsl.core.model import Task
from jaxsl.core.pytree import Pytree
from jaxsl.core.status import Info, Status, first_status
from jaxsl.linalg.basis import RANK_ROUNDINGS, column_scales
from jaxsl.runtime.batching import repeat_while
from jaxsl.runtime.chunks import in_chunks
from jaxsl.runtime.fallback import with_fallbacks
from jaxsl.runtime.precision import epsilon, full_precision, nan_unless, safe_divide
from jaxsl.solvers.auto import Auto, interior_point
from jaxsl.solvers.base import Solver
from jaxsl.solvers.glm.interior_point import InteriorPoint
from jaxsl.solvers.glm.piecewise import Pieces, largest
from jaxsl.solvers.glm.problem import LinearProblem
from jaxsl.solvers.implicit import differentiable_at

Solve = Callable[[Solver, LinearProblem, Array | None], tuple[Array, Info]]

# There is room for this many ties for each parameter, or as many as make this many numbers. Only
# repeated rows and discrete data have more ties than parameters.
_TIES_PER_PARAMETER = 4
_TIE_NUMBERS = 2**20
# Each pivot makes or breaks one tie. Most fits need none.
_MAX_PIVOTS = 200
_ROUNDINGS = 16


class Lagrangian(Pytree):
    """A function of the coefficients and of one multiplier for each tie, as one vector.

    Attributes:
        used: (pieces, terms, rows), the pieces at which each term is largest.
        scale: for each column, what makes its entries about one.
    """

    problem: LinearProblem
    used: Array
    scale: Array

    def objective(self, vector: Array) -> Array:
        x, multipliers = self.parts(vector)
        pieces = self.pieces(x)
        leading = jnp.where(self.leading, pieces, 0).sum(axis=0)
        where, is_tie = self.ties()
        gaps = jnp.append((pieces - leading[None])[where], x[0].sum())
        # A multiplier that has no tie is held at zero.
        terms = multipliers * jnp.where(is_tie, gaps, -multipliers / 2)
        return self.problem.weights @ leading.sum(axis=0) + self.problem.penalty(x) + terms.sum()

    def solve_hessian(self, x: Array, vector: Array) -> Array:
        product = jax.linearize(jax.grad(self.objective), x)[1]
        factors = lax.stop_gradient(self).factorised()

        def solve(product: Callable[[Array], Array], other: Array) -> Array:
            first = factors.solve(other)
            return first + factors.solve(other - product(first))

        return lax.custom_linear_solve(product, vector, solve, symmetric=True)

    @property
    def leading(self) -> Array:
        """Each term's first piece that is used, to which its others are tied."""
        return self.used & (jnp.cumsum(self.used, axis=0, dtype=jnp.int32) == 1)

    @property
    def capacity(self) -> int:
        size = self.problem.n_parameters
        most = max(_TIES_PER_PARAMETER * size, _TIE_NUMBERS // size)
        return min(self.used[1:].size, most)

    def ties(self) -> tuple[tuple[Array, ...], Array]:
        """Where they are, and which are real. One more holds K intercepts to a sum of zero."""
        tied = self.used & ~self.leading
        is_real = jnp.arange(self.capacity, dtype=jnp.int32) < tied.sum(dtype=jnp.int32)
        can_shift = self.problem.design.intercept and self.problem.rows.loss.task is Task.MULTICLASS
        return jnp.nonzero(tied, size=self.capacity), jnp.append(is_real, can_shift)

    def parts(self, vector: Array) -> tuple[Array, Array]:
        size = self.problem.n_parameters
        return vector[:size].reshape(self.problem.shape), vector[size:]

    def joined(self, x: Array, mixture: Array) -> Array:
        where, is_tie = self.ties()
        multipliers = jnp.pad(mixture[where] * self.problem.weights[where[2]], (0, 1))
        return jnp.append(x, jnp.where(is_tie, multipliers, 0))

    def mixture(self, multipliers: Array) -> Array:
        """Each piece's share of its term."""
        where, is_tie = self.ties()
        shares = safe_divide(multipliers[:-1], self.problem.weights[where[2]])
        tied = jnp.zeros(self.used.shape, shares.dtype).at[where].add(is_tie[:-1] * shares)
        return jnp.where(self.leading, 1 - tied.sum(axis=0, keepdims=True), tied)

    def pieces(self, x: Array) -> Array:
        return pieces_at(self.problem, *self.problem.usable_rows(x))

    def factorised(self) -> "_Factors":
        problem = self.problem
        where, is_tie = self.ties()
        slopes = Pieces.of_problem(problem).slopes()
        slopes -= jnp.where(self.leading[None], slopes, 0).sum(axis=1, keepdims=True)
        rows = problem.design.take(where[2]).dense()
        normals = rows[:, :, None] * slopes[(slice(None), *where)].T[:, None]
        shift = jnp.zeros((1, *problem.shape), rows.dtype).at[0, 0].set(1)
        normals = jnp.concatenate([normals, shift]).reshape(len(is_tie), -1)
        scale, ridge = (jnp.repeat(part, problem.shape[1]) for part in (self.scale, problem.ridge))
        normals = jnp.where(is_tie[:, None], normals * scale[None], 0)
        return _Factors.of(normals, ridge * scale**2, scale, is_tie)


class _Factors(NamedTuple):
    """The null-space method for `[[diag(ridge), A'], [A, 0]]`, where A may lack full rank."""

    left: Array
    reciprocals: Array
    right: Array
    reduced: Array
    ridge: Array
    scale: Array
    is_tie: Array
    # How many more ties there are than it takes to hold what the ridge does not; or -1.
    n_spare: Array

    @classmethod
    def of(cls, normals: Array, ridge: Array, scale: Array, is_tie: Array) -> "_Factors":
        left, values, right = jnp.linalg.svd(normals, full_matrices=False)
        is_kept = values > RANK_ROUNDINGS * epsilon(values) * values[0]
        right = is_kept[:, None] * right
        held = right.T @ right
        size = jnp.where(ridge.any(), ridge.max(), epsilon(ridge))
        curved = right * ridge[None]
        matrix = right.T @ (curved @ right.T) @ right - right.T @ curved - curved.T @ right
        # The shift gives a direction that nothing holds a long step, which some piece then blocks.
        matrix += size * held + jnp.diag(ridge + _ROUNDINGS * epsilon(ridge) * size)
        reciprocals = is_kept * safe_divide(1, values)
        # There is one solution if the ties hold every direction that the ridge does not.
        is_free = ridge == 0
        on_free = jnp.where(is_free[:, None] & is_free[None], held, jnp.diag(~is_free))
        # In one call, since jaxlib 0.10 can deadlock on two batched factorisations at once.
        reduced, lower = jnp.linalg.cholesky(jnp.stack([matrix, on_free]))
        is_held = jnp.all(jnp.diagonal(lower) ** 2 > _ROUNDINGS * epsilon(held))
        n_spare = jnp.where(is_held, is_kept.sum() - is_free.sum(), -1)
        return cls(left, reciprocals, right, reduced, ridge, scale, is_tie, n_spare)

    def solve(self, vector: Array) -> Array:
        gradient = self.scale * vector[: len(self.scale)]
        gaps = vector[len(self.scale) :]
        u = (self.reciprocals * (gaps @ self.left)) @ self.right
        u += self._free(cho_solve((self.reduced, True), self._free(gradient - self.ridge * u)))
        multipliers = self.left @ (self.reciprocals * (self.right @ (gradient - self.ridge * u)))
        return jnp.append(self.scale * u, jnp.where(self.is_tie, multipliers, -gaps))

    def _free(self, u: Array) -> Array:
        # Twice, as the rounding of the first would pass for a direction that nothing holds.
        for _ in range(2):
            u -= (self.right @ u) @ self.right
        return u


def solve_through_kinks(
    solve: Solve,
    most: Callable[..., int],
    solver: Solver,
    problem: LinearProblem,
    start: Array | None,
) -> tuple[Array, Info]:
    """Run `solve` in chunks, with its minimiser's derivatives. They are NaN unless it is unique."""

    def with_ties(solver: Solver, problem: LinearProblem, start: Any) -> Any:
        x, info, mixture = _with_multipliers(solve, solver, problem, start)
        lagrangian, vector, is_unique = _settled(problem, x, mixture)
        return x, info, lagrangian.used, lagrangian.scale, vector, is_unique

    @jax.custom_jvp
    def minimum(problem: LinearProblem, solver: Solver, start: Any) -> tuple[Array, Info]:
        return in_chunks(solve, most)(solver, problem, start)

    @minimum.defjvp
    @full_precision
    def _(primals: Any, tangents: Any) -> Any:
        problem, solver, start = lax.stop_gradient(primals)
        with with_fallbacks():
            x, info, *ties, vector, is_unique = in_chunks(with_ties, most)(solver, problem, start)
        lagrangian = Lagrangian(problem, *ties)
        status = first_status((~is_unique, Status.STALLED), otherwise=info.status)

        def moved(problem: LinearProblem) -> tuple[Array, Info]:
            moving = lagrangian.replace(problem=problem)
            found, report = differentiable_at(moving, vector, info.replace(status=status))
            change = lagrangian.parts(found - lax.stop_gradient(found))[0]
            return x + change, info.replace(objective=report.objective)

        answer, (d_x, d_info) = jax.jvp(moved, primals[:1], tangents[:1])
        return answer, (d_x + _nan_if(status != Status.CONVERGED.value, tangents[0]), d_info)

    return minimum(problem, *lax.stop_gradient((solver, start)))


def _nan_if(has_failed: Array, tangents: Any) -> Array:
    """Zero, or a NaN that reverse mode carries to every input, even to those that no tie reads."""
    leaves = [leaf for leaf in jax.tree.leaves(tangents) if leaf.dtype != jax.dtypes.float0]
    return jnp.where(has_failed, nan_unless(~has_failed, sum(map(jnp.sum, leaves))), 0)


def pieces_at(problem: LinearProblem, scores: Array, y: Array) -> Array:
    """At scores that include any offset. A deleted row has its own, as its weight may rise."""
    return Pieces(problem.replace(y=y, offset=None), problem.design).pieces(scores)


def _with_multipliers(
    solve: Solve, solver: Any, problem: LinearProblem, start: Array | None
) -> tuple[Array, Info, Array]:
    """Only the interior-point method gives them, so it runs too if another found the answer."""
    method = InteriorPoint(max_iter=solver.max_iter, tol=solver.tol, history=solver.history)
    x, info, mixture = method.solve_with_multipliers(problem, start)
    if isinstance(solver, Auto) and solver.plan(problem).first is not interior_point:
        x, info = solve(solver, problem, start)
    return x, info, mixture


class _Pivot(NamedTuple):
    x: Array
    mixture: Array
    used: Array
    is_optimal: Array
    is_unique: Array
    n_pivots: Array


def _settled(problem: LinearProblem, x: Array, mixture: Array) -> tuple[Lagrangian, Array, Array]:
    """The ties at the minimum near x, the point that they give, and whether it is the only one."""
    eps = epsilon(x)
    program = Pieces.of_problem(problem)
    scale = column_scales(problem.design, problem.weights, problem.ridge)
    lagrangian = Lagrangian(problem, mixture > 0, jnp.where(scale > 0, scale, 1))
    pieces = lagrangian.pieces(x)
    slacks = largest(pieces) - pieces
    typical = program.usual_spread(pieces, program.typical_spread())
    rounding = _ROUNDINGS * eps * (typical + jnp.abs(program.scores(x)).max(axis=1))[None, None]
    # A multiplier balances a sum over all the rows, and has that sum's rounding.
    noise = _ROUNDINGS * eps * safe_divide(jnp.linalg.norm(problem.weights), problem.weights)
    noise = noise[None, None]

    def pivot(last: _Pivot) -> _Pivot:
        now = lagrangian.replace(used=last.used)
        vector = now.joined(last.x, last.mixture)
        factors = now.factorised()
        goal, multipliers = now.parts(vector - factors.solve(jax.grad(now.objective)(vector)))
        before, after = (
            own - jnp.where(now.leading, own, 0).sum(axis=0, keepdims=True)
            for own in (now.pieces(last.x), now.pieces(goal))
        )
        overtakes = program.live & ~last.used & (after > rounding)
        reach = jnp.where(overtakes, (before / (before - after)).clip(0, 1), jnp.inf)
        is_blocked = overtakes.any()
        mixture = jnp.where(is_blocked, last.mixture, now.mixture(multipliers))
        shares = jnp.where(last.used & program.live, mixture + noise, jnp.inf)
        is_optimal = ~is_blocked & (shares.min() >= 0)
        changed = jnp.where(is_blocked, reach.argmin(), shares.argmin())
        used = last.used.ravel().at[changed].set(is_blocked | is_optimal).reshape(shares.shape)
        used = jnp.where(is_optimal, last.used, used)
        # A tie that bears no weight, and that the solver stood clear of, holds nothing.
        is_idle = last.used & program.live & (mixture <= noise) & (slacks > eps**0.5 * typical)
        is_unique = factors.n_spare >= is_idle.sum()
        moved = last.x + jnp.minimum(reach.min(), 1) * (goal - last.x)
        return _Pivot(moved, mixture.clip(0), used, is_optimal, is_unique, last.n_pivots + 1)

    def is_going(last: _Pivot) -> Array:
        return ~last.is_optimal & (last.n_pivots < _MAX_PIVOTS) & jnp.isfinite(last.x).all()

    is_top = jnp.arange(len(pieces), dtype=jnp.int32)[:, None, None] == pieces.argmax(axis=0)[None]
    is_sure = program.live & (eps ** (1 / 3) * typical * mixture > slacks)
    no = jnp.array(False)
    end = repeat_while(is_going, pivot, _Pivot(x, mixture, is_top | is_sure, no, no, jnp.int32(0)))
    lagrangian = lagrangian.replace(used=end.used)
    has_room = jnp.sum(end.used & ~lagrangian.leading) <= lagrangian.capacity
    is_unique = end.is_optimal & end.is_unique & has_room
    return lagrangian, jnp.nan_to_num(lagrangian.joined(end.x, end.mixture)), is_unique
