"""Proximal Newton: each step minimises the loss's quadratic model plus the L1 penalty.

    step = argmin  g' s + s' H s / 2 + penalty(x + s)

Lee, Sun and Saunders, SIAM Journal on Optimization 24, 2014.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.core.pytree import Pytree
from jaxsl.core.status import Status
from jaxsl.linalg.basis import column_scales
from jaxsl.linalg.design import Design
from jaxsl.linalg.leverage import inflates_variance
from jaxsl.linalg.sparse_design import SparseDesign, in_dense_blocks
from jaxsl.penalties.separable import Lasso
from jaxsl.runtime.batching import only_if
from jaxsl.runtime.precision import epsilon, inner, power_of_two, safe_divide, where
from jaxsl.solvers.backtracking import Backtracking
from jaxsl.solvers.base import Run
from jaxsl.solvers.function import MAX_DENSE_HESSIAN
from jaxsl.solvers.line_search import Line, Trial
from jaxsl.solvers.linear.problem import Evaluation, LinearProblem
from jaxsl.solvers.linear.rows import Terms
from jaxsl.solvers.newton.active_set import Quadratic, minimise_quadratic
from jaxsl.solvers.newton.checks import checked, stalled_if
from jaxsl.solvers.newton.driver import FIRST_DAMPING, Criteria, drive, next_damping
from jaxsl.solvers.newton.orthants import descend_in_orthants
from jaxsl.solvers.newton.truncated import Hessian, Rows

# A support that fills this share of the working set leaves it no space to grow.
_CROWDED = 0.9
# A step's penalty is at least this share of the gradient. A weaker one is approached in stages,
# since on wide data it would be lost in the rounding of a long step.
_CONTINUATION = 1e-3

_evaluate = jax.jit(LinearProblem.evaluate)  # Traced once for the start and for the loop.


def proximal_newton(problem: LinearProblem, run: Run, tol: ArrayLike, max_iter: int) -> Run:
    """Step until no coefficient misses its optimality condition by `tol` of a typical gradient."""
    own = Proximal.of(problem)
    first_value = jnp.abs(run.value)
    # Computed apart from the iterates, one Gram matrix serves a whole batch.
    gram = own.gram(run.x, slice(None), 0.0) if has_one_hessian(problem) else None

    def method(run: Run, active: Array) -> tuple[Array, Criteria, tuple[Evaluation, Array]]:
        here, damping = run.state
        steepest = jnp.max(own.scale[:, None] * jnp.abs(here.point.gradient))
        boost = safe_divide(_CONTINUATION * steepest, jnp.max(own.scale * own.lasso.threshold()))
        staged = own.lasso.map(lambda part: where(part > 0, part * jnp.maximum(boost, 1), 0))
        step = without_shift(problem, run.x, own.find_step(staged, here, gram, damping, active))
        x, criteria, trial = own.take(here, step, staged, tol, active)
        unit = trial.point.sizes.score_unit
        criteria = checked(problem, criteria, first_value, (run.x, step, x), unit, active)
        return x, criteria, (trial.point, next_damping(damping, trial.step))

    state = _evaluate(problem, run.x), jnp.full_like(run.value, FIRST_DAMPING)
    run = drive(method, run.replace(state=state), tol, max_iter)
    curvatures = None if problem.rows.loss.is_quadratic else lambda: problem.row_curvatures(run.x)
    is_hidden = inflates_variance(
        problem.design,
        problem.weights,
        0.01 / epsilon(run.x),  # Past this, the Hessian keeps under two digits.
        curvatures=curvatures,
        largest=own.largest,
        negligible=safe_divide(own.lasso.threshold(), run.state[0].sizes.typical_gradient),
        suspected=run.status == Status.CONVERGED.value,
    )
    return stalled_if(is_hidden, run)


class Proximal(Pytree):
    """The parts of a step. Its quadratic model is on a working set of columns, times their `units`.

    Attributes:
        units: `scale` as powers of two, which round nothing, so that a step can land on zero.
    """

    problem: LinearProblem
    scale: Array
    units: Array
    largest: Array

    @classmethod
    def of(cls, problem: LinearProblem) -> "Proximal":
        scale = column_scales(problem.design, problem.weights, problem.penalty.quadratic())
        units = power_of_two(jnp.frexp(scale)[1], scale.dtype)
        return cls(problem, scale, units, problem.design.largest_entries(problem.weights))

    @property
    def lasso(self) -> Any:
        return self.problem.penalty.nonsmooth

    def urgency(self, here: Evaluation) -> Array:
        """The support comes first, unless it is crowded, then what most misses its condition."""
        x, _, gradient, *_ = here.point
        missed = jnp.abs(self.lasso.least_subgradient(x, gradient)).max(axis=1)
        spare = jnp.maximum(self.lasso.threshold() - jnp.abs(gradient).max(axis=1), 0)
        urgency = self.scale * where(missed > 0, missed, -spare)
        return where((x != 0).any(axis=1) & ~self.is_crowded(x), jnp.inf, urgency)

    def working_set(self, urgency: Array, size: int | None = None) -> Any:
        size = size or working_size(self.problem)
        return slice(None) if size == len(urgency) else lax.top_k(urgency, size)[1]

    def gram(self, x: Array, columns: Any, damping: Any) -> Array:
        problem = self.problem.replace(design=in_dense_blocks(self.problem.design))
        if has_one_hessian(problem):
            gram = problem.design.total(
                lambda b, w, _: b.scaled_gram(self.units, w), problem.weights
            )
            return gram if x.shape[1] == 1 else jnp.kron(gram, jnp.eye(x.shape[1], dtype=x.dtype))

        def on_columns(block: Design, terms: Terms) -> Array:
            chosen = Design(jnp.nan_to_num(block.dense()[:, columns] * self.units[None, columns]))
            return chosen.block_gram(terms.damped(damping, convex=True).curvature)

        return problem.evaluate(x, on_columns).hessian

    def model(self, here: Evaluation, columns: Any, gram: Array, lasso: Lasso) -> Quadratic:
        def on_set(part: Array) -> Array:
            return jnp.repeat(part[columns], self.problem.shape[1])

        units = self.units[columns, None]
        ridge = on_set(self.problem.penalty.in_units(self.units).quadratic())
        return Quadratic(
            gram,
            ridge,
            gradient=(units * here.point.gradient[columns]).ravel(),
            penalty=lasso.in_units(self.units).map(on_set),
            centre=(here.point.x[columns] / units).ravel(),
            noise=epsilon(gram) * here.sizes.gradient,
        )

    def spread(self, step: Array, columns: Any) -> Array:
        """A step of the model, as one of all the coefficients."""
        step = self.units[columns, None] * step.reshape(-1, self.problem.shape[1])
        return jnp.zeros(self.problem.shape, step.dtype).at[columns].set(step)

    def find_step(
        self, lasso: Lasso, here: Evaluation, gram: Array | None, damping: Array, active: Array
    ) -> Array:
        problem = self.problem
        x = here.point.x

        def on_working_set(active: Array) -> Array:
            is_whole = working_size(problem) == len(x)
            columns = slice(None) if is_whole else self.working_set(self.urgency(here))
            hessian = self.gram(x, columns, damping) if gram is None else gram
            model = self.model(here, columns, hessian, lasso)
            return self.spread(minimise_quadratic(model, active), columns)

        def by_products(active: Array) -> Array:
            rows = Rows.at(problem.smooth_model, problem.scores(x), problem.weights)
            hessian = Hessian.of(problem, rows.damped(damping))

            def times(u: Array) -> Array:
                return hessian.times(u)[0] + 16 * epsilon(x) * hessian.diagonal * u

            model = times, hessian.diagonal, x, hessian.centred(here.point.gradient), lasso
            return hessian.step_of(descend_in_orthants(*model, forcing=0.03, active=active))

        if goes_by_products(problem):
            return by_products(active)
        if problem.n_parameters <= MAX_DENSE_HESSIAN:
            return on_working_set(active)
        outgrows, fits = active & self.is_crowded(x), active & ~self.is_crowded(x)
        step = only_if(outgrows, lambda: by_products(outgrows), jnp.zeros_like(x))
        return only_if(fits, lambda: on_working_set(fits), step)

    def take(
        self, here: Evaluation, step: Array, lasso: Lasso, tol: ArrayLike, active: Array
    ) -> tuple[Array, Criteria, Trial]:
        """Search along the smooth objective plus the chord of the step's own `lasso`."""
        point = here.point
        rise = lasso.rise(point.x, step)

        def at(length: Array) -> Trial:
            there = _evaluate(self.problem, point.x + length * step)
            slope = inner(there.point.gradient, step) + rise
            return Trial(length, there.point.value + length * rise, slope, there)

        decrement = -inner(point.gradient, step) - rise
        # A slope that is lost in rounding must not veto the last, tiny step.
        moved = safe_divide(jnp.abs(step), self.scale[:, None]).sum()
        slope = -jnp.maximum(decrement, 16 * epsilon(step) * here.sizes.typical_gradient * moved)
        start = Trial(jnp.zeros_like(slope), point.value, slope, here)
        line = Line(at, start, here.sizes.magnitude + point.magnitude + lasso.value(point.x))
        trial = Backtracking().search(line, jnp.ones_like(slope), active)

        (x, value, gradient, *_), sizes, _, _ = trial.point
        value += self.lasso.value(x)
        missed = jnp.max(self.scale[:, None] * jnp.abs(self.lasso.least_subgradient(x, gradient)))
        rounding = sizes.rounding(line.magnitude)
        criteria = Criteria(
            value,
            jnp.abs(decrement),
            safe_divide(missed, sizes.typical_gradient),
            trial.step == 0,
            rounding,
            change=safe_divide(jnp.max(self.largest[:, None] * jnp.abs(step)), sizes.score_unit),
            # A step that promises a fair share of the objective is not the last.
            is_exact=jnp.abs(decrement) <= jnp.maximum(1e-4, tol) * jnp.abs(value) + rounding,
        )
        return x, criteria, trial

    def is_crowded(self, x: Array) -> Array:
        return (x != 0).any(axis=1).sum() >= _CROWDED * working_size(self.problem)


def without_shift(problem: LinearProblem, start: Array, step: Array) -> Array:
    """The equivalent step of least penalty, for a shift-invariant loss.

    Under L1 alone, that ends at a median of zero. The lower median leaves an exact zero.
    """
    ignores = problem.rows.ignores_shifts(step.dtype)
    if ignores is None:
        return step
    x = start + step
    median = jnp.sort(x, axis=1)[:, (x.shape[1] - 1) // 2] * (problem.penalty.quadratic() == 0)
    lasso: Any = problem.penalty.nonsmooth
    shift = jnp.where(lasso.threshold() == 0, x.mean(axis=1), median)
    shift = jnp.where(ignores, shift, 0)[:, None]
    return jnp.where(x == shift, -start, step - shift)


def with_centred_scores(problem: LinearProblem, x: Array) -> Array:
    """Softmax is shift-invariant: centre the mean scores, or they would depend on X's centre."""
    ignores = problem.rows.ignores_shifts(x.dtype)
    if ignores is None or not problem.design.intercept or problem.penalty.nonsmooth is None:
        return x
    mean = problem.design.total(lambda block, w, _: block.rmatvec(w[:, None]), problem.weights)
    return x.at[0].add(-jnp.where(ignores, inner(mean, x) / x.shape[1], 0))


def has_one_hessian(problem: LinearProblem) -> bool:
    is_whole = working_size(problem) == problem.shape[0] and not goes_by_products(problem)
    return problem.rows.loss.is_quadratic and is_whole


def working_size(problem: LinearProblem) -> int:
    """How many columns a step may move: a quarter more than the rows, which are all it can need."""
    n_columns, n_outputs = problem.shape
    enough = max(128, 5 * problem.design.n_rows // 4)
    return max(1, min(n_columns, enough, MAX_DENSE_HESSIAN // n_outputs))


def goes_by_products(problem: LinearProblem) -> bool:
    return isinstance(problem.design, SparseDesign) and not problem.has_cheap_hessian()
