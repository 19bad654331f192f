"""The derivative of a linear model whose minimum lies on the kinks of its loss.

Near the minimum the same pieces stay tied, so it solves a smooth problem with those ties A as
constraints, and the implicit rule applies to that problem's Lagrangian (Amos and Kolter, OptNet,
2017). The end of the central path shows the ties, and gives each a stiffness S that is all but
infinite, with which its multiplier m is eliminated:

    [ridge  A'] [dx]   [g]
    [A      0 ] [dm] = [c]        (ridge + A' S A) dx = g + A' S c        dm = S (A dx - c)
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.pytree import Pytree
from jaxsl.core.status import Info, Status, first_status
from jaxsl.linalg.cholesky import inverse_root
from jaxsl.linalg.refinement import Refined, refine
from jaxsl.runtime.chunks import in_chunks
from jaxsl.runtime.fallback import with_fallbacks
from jaxsl.runtime.float64 import in_float64
from jaxsl.runtime.precision import epsilon, full_precision, nan_unless, safe_divide
from jaxsl.solvers.auto import Auto, interior_point
from jaxsl.solvers.base import Report
from jaxsl.solvers.implicit import differentiable_at
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.piecewise.duality import Goal, gap_tolerance
from jaxsl.solvers.piecewise.interior_point import InteriorPoint, central_path, require_program
from jaxsl.solvers.piecewise.pieces import Program, pieces_at

# At this gap a tie is some 1e20 times as stiff as any other piece, and the Hessian keeps 6 digits.
_GAP = 1e-10


class Lagrangian(Pytree):
    """A function of the coefficients and of a multiplier for each piece, as one vector.

    Attributes:
        leading: (pieces, terms, rows), each term's piece to which its others may be tied.
        stiffness: of each tie, times `unit`, and zero on every other piece.
        basis: what whitens the design.
    """

    problem: LinearProblem
    leading: Array
    stiffness: Array
    unit: Array
    basis: Array

    def objective(self, vector: Array) -> Array:
        x, multipliers = self.parts(vector)
        pieces = pieces_at(self.problem, *self.problem.usable(self.problem.scores(x)))
        losses = jnp.where(self.leading, pieces, 0).sum(axis=(0, 1))
        # A multiplier that has no tie is held at zero.
        ties = multipliers * jnp.where(self.stiffness > 0, self.apart(pieces), -multipliers / 2)
        return self.problem.weights @ losses + self.problem.penalty.value(x) + ties.sum()

    def solve_hessian(self, x: Array, vector: Array) -> Array:
        def solve(_: Any, vector: Array) -> Array:
            return in_float64(Lagrangian._eliminated, self, vector, dtype=x.dtype)

        product = jax.linearize(jax.grad(self.objective), x)[1]
        return lax.custom_linear_solve(product, vector, solve, symmetric=True)

    def parts(self, vector: Array) -> tuple[Array, Array]:
        x, multipliers = jnp.split(vector, [self.problem.n_parameters])
        return x.reshape(self.problem.shape), multipliers.reshape(self.leading.shape)

    def apart(self, pieces: Array) -> Array:
        return pieces - jnp.where(self.leading, pieces, 0).sum(axis=0, keepdims=True)

    def hessian(self, program: Program, stiffness: Array) -> Array:
        return program.hessian(jnp.sqrt(stiffness)[None] * jax.vmap(self.apart)(program.slopes()))

    def _eliminated(self, vector: Array) -> Array:
        program = Program.of(self.problem, self.basis)
        gradient, gaps = self.parts(vector)
        stiffness = self.stiffness / self.unit
        inverse = inverse_root(self.hessian(program, stiffness), 4 * epsilon(vector))

        def corrected(last: tuple[Array, Array]) -> Refined:
            u, duals = last
            duals += stiffness * (self.apart(program.change(u)) - gaps)
            balanced = duals - self.leading * duals.sum(axis=0, keepdims=True)
            missed = self.basis.T @ gradient - program.gradient(u, balanced)
            step = inverse.solve(program.problem.rows.without_shifts(missed).ravel())
            step = step.reshape(u.shape)
            return Refined((u + step, duals + stiffness * self.apart(program.change(step))))

        u, duals = refine(corrected, (0 * gradient, 0 * gaps), 4)[0].x
        multipliers = jnp.where(stiffness > 0, self.problem.weights[None, None] * duals, -gaps)
        return jnp.append(self.basis @ u, multipliers)


def solve_through_kinks(
    solve: Callable[..., Any], most: Callable[..., int], solver: Any, problem: Any, start: Any
) -> tuple[Array, Info]:
    """Run `solve` in chunks, with its minimiser's derivatives. They are NaN unless it is unique."""

    def with_ties(solver: Any, problem: LinearProblem, start: Any) -> Any:
        require_program(problem)
        x = problem.informed_start(start)
        method = InteriorPoint(max_iter=solver.max_iter)
        ties = functools.partial(_ties, x.dtype)
        answer, *found = in_float64(ties, method, problem, x, dtype=x.dtype)
        is_same = not isinstance(solver, Auto) or solver.plan(problem).first is interior_point
        is_same = is_same and solver.tol is None and not solver.history
        return answer if is_same else solve(solver, problem, start), *found

    @jax.custom_jvp
    def minimum(problem: LinearProblem, solver: Any, start: Any) -> tuple[Array, Info]:
        return in_chunks(solve, most)(solver, problem, start)

    @minimum.defjvp
    @full_precision
    def _(primals: Any, tangents: Any) -> Any:
        problem, solver, start = lax.stop_gradient(primals)
        with with_fallbacks():
            (x, info), ties, vector, is_unique = in_chunks(with_ties, most)(solver, problem, start)
        status = first_status((~is_unique, Status.STALLED), otherwise=info.status)

        def moved(problem: LinearProblem) -> tuple[Array, Info]:
            lagrangian = Lagrangian(problem, *ties)
            found, report = differentiable_at(lagrangian, vector, info.replace(status=status))
            change = lagrangian.parts(found - lax.stop_gradient(found))[0]
            return x + change, info.replace(objective=report.objective)

        answer, (d_x, d_info) = jax.jvp(moved, primals[:1], tangents[:1])
        return answer, (d_x + _nan_if(status != Status.CONVERGED.value, tangents[0]), d_info)

    return minimum(problem, *lax.stop_gradient((solver, start)))


def _ties(dtype: Any, solver: InteriorPoint, problem: LinearProblem, x: Array) -> Any:
    """The answer, its `Lagrangian`'s other fields and vector, and whether it is the only one."""
    goal = Goal(gap_tolerance(x), _GAP / 100, solver.max_iter)
    run, program, rank = central_path(dtype, solver, problem, x, goal)
    u, slacks, duals = run.state
    pieces = pieces_at(problem, *problem.usable(problem.scores(run.x)))
    typical = program.typical_spread()
    move = jnp.maximum(program.usual_spread(pieces, typical), 1e-6 * typical)
    # Where a weak penalty is all the objective, the multipliers are as small as it is.
    unit = move * jnp.where(program.penalty(u) > 0, jnp.maximum(move / run.value, 1), 1)
    stiffness = unit * duals / slacks
    # A deleted row would come back on its largest piece.
    first = jnp.where(program.live, stiffness, pieces).argmax(axis=0)
    leading = jax.nn.one_hot(first, len(pieces), dtype=bool, axis=0)
    is_tie = program.live & ~leading & (stiffness > 1)
    stiffness = is_tie * jnp.minimum(stiffness, 1 / _GAP)
    ties = leading, stiffness, unit, program.basis

    # There is one minimiser if the ties hold every direction that the ridge does not.
    held = safe_divide(program.root, jnp.linalg.norm(program.root, axis=1, keepdims=True))
    hessian = Lagrangian(problem, *ties).hessian(program.replace(root=held), is_tie * 1.0)
    is_unique = run.report().converged & (jnp.linalg.eigvalsh(hessian)[0] > 1e-13)
    vector = jnp.append(run.x, is_tie * duals * problem.weights[None, None])
    is_close = run.optimality <= gap_tolerance(jnp.zeros((), dtype))
    run = run.replace(status=first_status((is_close, Status.CONVERGED), otherwise=run.status))
    return Report.rounded(run.x, run.report(rank), dtype), ties, vector, is_unique


def _nan_if(has_failed: Array, tangents: Any) -> Array:
    """Zero, or a NaN that reverse mode carries to every input, even to those that no tie reads."""
    leaves = [leaf for leaf in jax.tree.leaves(tangents) if leaf.dtype != jax.dtypes.float0]
    return jnp.where(has_failed, nan_unless(~has_failed, sum(map(jnp.sum, leaves))), 0)
