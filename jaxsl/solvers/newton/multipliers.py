"""A smooth loss plus any penalties, by the augmented Lagrangian with semismooth Newton steps.

Each penalty that has a `prox` gives way to its Moreau envelope, which has a gradient:

    v = coef + step * multiplier        envelope(v) = min over z of P(z) + |v - z|^2 / (2 step)
    multiplier <- (v - prox(v)) / step

Newton's method minimises the sum between updates, until `coef = prox(v)` for each. It needs only
`value` and `prox`, and no scaling of the columns troubles it. Li, Sun and Toh, SIAM Journal on
Optimization 28, 2018.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.pytree import Pytree, static
from jaxsl.core.status import Info, Status
from jaxsl.linalg.basis import SHIFT
from jaxsl.linalg.cholesky import diagonal, inverse_root, solve_symmetric
from jaxsl.linalg.sparse_design import curvature_gram
from jaxsl.penalties.base import Penalty
from jaxsl.runtime.chunks import in_chunks
from jaxsl.runtime.float64 import in_float64
from jaxsl.runtime.limits import check_matrix_memory
from jaxsl.runtime.precision import epsilon, inner, safe_divide, where
from jaxsl.solvers.base import Iterative, Run
from jaxsl.solvers.implicit import differentiable_at
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.newton.driver import Criteria, drive
from jaxsl.solvers.newton.general import Objective, coercive, general_newton, tail_strength

# The steps shrink by this whenever the residual has not.
_SHRINK = 0.1
# With steps this share of the longest, the envelopes' derivatives are the penalties' own.
_SHORTEST = 1e-6
# So short a step must still be long beside what is left of the residual.
_RESIDUAL = 1e-11
_MAX_UPDATES = 60


def minimise_penalised(
    solver: Iterative, problem: LinearProblem, penalties: tuple[Penalty, ...], start: Array | None
) -> tuple[Array, Info]:
    """`problem` holds any ridge, and the `penalties` are of its coefficients less the intercept."""
    work, remedy = "penalty= would factorise a {} matrix", "use fewer columns, or l1 and l2 alone"
    check_matrix_memory(work, problem.n_parameters, jnp.float64, remedy)
    dtype = problem.design.dtype
    tol = solver.tolerance(max(epsilon(problem.design), _RESIDUAL))
    minimise = functools.partial(_minimise, min(solver.max_iter, _MAX_UPDATES))
    arguments = problem.replace(centring=None), penalties, lax.stop_gradient((start, tol))
    return in_float64(minimise, *arguments, dtype=dtype, differentiable=True)


class Augmented(Pytree):
    """The problem with the envelopes in place of the `kinked` penalties.

    Attributes:
        gram: the loss's Hessian, if that is constant.
    """

    problem: LinearProblem
    smooth: tuple[Penalty, ...]
    kinked: tuple[Penalty, ...]
    multipliers: tuple[Array, ...]
    steps: tuple[Array, ...]
    gram: Array | None
    first: int = static()

    def coef(self, x: Array) -> Array:
        return x[self.first :].reshape(-1, *self.problem.rows.score_shape)

    def shifted(self, x: Array) -> list[tuple[Penalty, Array, Array]]:
        """The arguments of each envelope."""
        parts = zip(self.kinked, self.multipliers, self.steps, strict=True)
        return [(penalty, self.coef(x) + step * own, step) for penalty, own, step in parts]

    def shortened(self, share: Any) -> "Augmented":
        return self.replace(steps=tuple(share * step for step in self.steps))

    def penalty(self, x: Array) -> Array:
        shift = x[: self.first] - self.problem.rows.without_shifts(x[: self.first])
        value = self.problem.penalty.value(x) + inner(shift, shift) / 2
        value += sum(penalty.value(self.coef(x)) for penalty in self.smooth)
        return value + sum(_envelope(*each) for each in self.shifted(x))

    def hessian(self, x: Array, curvature: Array) -> Array:
        gram = curvature_gram(self.problem.design, curvature) if self.gram is None else self.gram
        # A user's norm has no derivative at zero, where its prox is flat.
        return gram + jnp.nan_to_num(jax.hessian(self.penalty)(x).reshape(gram.shape))

    def for_newton(self) -> Objective:
        problem = self.problem

        def transposed(rows: Array) -> Array:
            ones = jnp.ones_like(problem.weights)
            return problem.design.total(lambda b, w, own: b.rmatvec(w[:, None] * own), ones, rows)

        def solver(x: Array, curvature: Array) -> Any:
            inverse = inverse_root(self.hessian(x, curvature), SHIFT)
            return lambda vector: inverse.solve(vector.ravel()).reshape(x.shape)

        return Objective(problem, problem.moves, transposed, self.penalty, solver)

    def objective(self, x: Array) -> Array:
        return self.for_newton().value(x)

    def solve_hessian(self, x: Array, vector: Array) -> Array:
        hessian = self.hessian(x, self.problem.curvature(x))
        return solve_symmetric(hessian, vector.ravel()).reshape(x.shape)

    def pinned(self, x: Array) -> Array:
        """With each coefficient that some `prox` holds still exactly where it holds it."""
        coef = self.coef(x)
        for penalty, v, step in self.shifted(x):
            slopes = jax.jacfwd(penalty.prox)(*lax.stop_gradient((v, step)))
            is_free = jnp.abs(diagonal(slopes.reshape(v.size, v.size))).reshape(v.shape) > 0
            coef = where(is_free, coef, penalty.prox(v, step))
        return jnp.vstack([x[: self.first], coef.reshape(len(coef), -1)])


@jax.custom_jvp
def _envelope(penalty: Penalty, v: Array, step: Array) -> Array:
    """Its derivative is in v alone, and is right to differentiate in everything."""
    z = penalty.prox(v, step)
    value = penalty.value(z)  # A projection may miss its set by a rounding.
    return where(jnp.isinf(value), 0, value) + jnp.sum((v - z) ** 2 / step) / 2


@_envelope.defjvp
def _envelope_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    penalty, v, step = primals
    return _envelope(*primals), inner((v - penalty.prox(v, step)) / step, tangents[1])


def _minimise(
    max_iter: int, problem: LinearProblem, penalties: tuple[Penalty, ...], given: Any
) -> tuple[Array, Info]:
    start, tol = given
    still = lax.stop_gradient(problem)
    x = still.informed_start(start)

    def squares(block: Any, terms: Any) -> Array:
        return block.absolute_moment(jnp.abs(terms.damped(1.0).diagonal), 2)

    _, sizes, curvatures, _ = still.evaluate(still.informed_start(None), squares)
    curvatures += still.penalty.quadratic()[:, None]
    curvatures = where(curvatures > 0, curvatures, where(curvatures.any(), curvatures.max(), 1))
    kinked = tuple(penalty for penalty in penalties if not penalty.is_smooth)
    smooth = tuple(penalty for penalty in penalties if penalty.is_smooth)
    gram = None
    if problem.rows.loss.is_quadratic:
        gram = curvature_gram(problem.design, problem.weights[:, None, None])
        gram = jnp.kron(gram, jnp.eye(problem.shape[1]))
    rows = coercive(problem.rows, tail_strength(still, sizes.curvature))
    first = int(problem.design.intercept)
    augmented = Augmented(problem.replace(rows=rows), smooth, kinked, (), (), gram, first)
    curvatures = augmented.coef(curvatures)
    augmented = augmented.replace(
        multipliers=tuple(jnp.zeros_like(curvatures) for _ in kinked),
        steps=tuple(lax.stop_gradient(penalty).steps(1 / curvatures) for penalty in kinked),
    )
    # What a change in each coefficient is, as a share of a change in the scores that matters.
    units = safe_divide(jnp.sqrt(curvatures), jnp.sqrt(sizes.value + sizes.rounding(sizes.value)))

    def most(_: Any, __: Any, ___: Any, ____: Any) -> int:
        return max(1, 2**22 // problem.n_parameters // max(problem.shape[0], len(problem.y)))

    solve = in_chunks(functools.partial(_update_multipliers, max_iter), most)
    x, multipliers, info = solve(lax.stop_gradient(augmented), x, units, tol)
    augmented = augmented.replace(multipliers=multipliers).shortened(_SHORTEST)
    x = augmented.pinned(differentiable_at(augmented, x, info)[0])
    values = (penalty.value(augmented.coef(x)) for penalty in penalties)
    return x, info.replace(objective=problem.objective(x) + sum(values))


def _update_multipliers(
    max_iter: int, first: Augmented, x: Array, units: Array, tol: Array
) -> tuple[Array, tuple[Array, ...], Info]:
    def method(run: Run, active: Array) -> tuple[Array, Criteria, Any]:
        multipliers, share, _ = run.state
        here = first.replace(multipliers=multipliers).shortened(share)
        x, info = general_newton(here.for_newton(), run.x, tol)
        shifted = here.shifted(x)
        nearest = [penalty.prox(v, step) for penalty, v, step in shifted]
        misses = (jnp.max(units * jnp.abs(here.coef(x) - z), initial=0) for z in nearest)
        residual = functools.reduce(jnp.maximum, misses, jnp.zeros(()))
        multipliers = tuple(
            (v - z) / step for (_, v, step), z in zip(shifted, nearest, strict=True)
        )
        share = where(residual > _SHRINK * run.optimality, _SHRINK * share, share).clip(_SHORTEST)
        is_separated = info.status == Status.SEPARATED.value
        criteria = Criteria(
            info.objective,
            jnp.zeros(()),
            residual,
            is_exact=info.converged,
            is_separated=is_separated & (residual <= tol**0.5),
            is_stuck=(residual <= _RESIDUAL) & (info.status == Status.STALLED.value),
        )
        return x, criteria, (multipliers, share, here.pinned(x))

    run = Run.start(x, 0 * x.sum(), 0, keep_history=False)
    run = drive(
        method,
        run.replace(state=(first.multipliers, jnp.full((), _SHRINK), x)),
        _RESIDUAL,
        max_iter,
    )
    return run.state[2], run.state[0], run.report()
