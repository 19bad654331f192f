"""The augmented Lagrangian method, for the losses that are made of straight pieces.

Each kink is rounded off over some width, about the row's dual variables d:

    envelope(score) = max over p in the simplex of  p' pieces(score) - width |p - d|^2 / 2

Newton's method minimises that, and the best p are the next d. They converge while the width stays
finite, so the Hessian stays fit for conjugate gradients, as an interior-point method's does not
(Yan and Li, Optimization Methods and Software 35, 2020).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.pytree import Pytree
from jaxsl.runtime.batching import select
from jaxsl.runtime.precision import epsilon, safe_divide
from jaxsl.solvers.base import Run
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.newton.driver import next_damping
from jaxsl.solvers.newton.truncated import Rows, gradient_of, truncated_step
from jaxsl.solvers.piecewise.duality import Goal, Round, close_gap
from jaxsl.solvers.piecewise.pieces import Pieces, nearest_duals, over_pieces, spread

# The kinks narrow by a factor if the duals settled in few Newton steps. They never wait past many.
_NARROWING = 0.3
MANY_STEPS = 30
# The share of the gradient that a step may leave.
_FORCING = 0.1
# The duals move once Newton's method has only this share of the gap left to close.
_SETTLED = 0.05
# What a row keeps of its curvature on leaving a kink, lest the next step throw it back across.
_LINGERING = 0.5
_MOST_DAMPING = 0.01


class Envelope(Pytree):
    """The rounded losses, as a `RowModel`."""

    program: Pieces
    duals: Array
    width: Array

    def __call__(self, scores: Array) -> tuple[Array, Array]:
        pieces = self.program.pieces(scores)
        duals = nearest_duals(self.duals, pieces, self.width)
        losses = over_pieces(duals * pieces - self.width / 2 * (duals - self.duals) ** 2)
        return losses.sum(axis=0), self.program.subgradients(scores, duals)


class Minimised(NamedTuple):
    """What some Newton steps on an envelope lead to. Below `narrowest`, rounding would rule."""

    round: Round
    n_steps: ArrayLike
    is_settled: Any
    narrowest: Array


def augmented_lagrangian(
    minimise: Callable[[Any, Envelope, Array], Minimised],
    first: Envelope,
    run: Run,
    goal: Goal,
    few_steps: int,
    patience: tuple[int, int],
) -> Run:
    """`run.state` is the state of `minimise`. It ends as the dual variables."""

    def advance(last: tuple[Any, Array, Array, Array], active: Array) -> Round:
        own, duals, width, age = last
        found = minimise(own, Envelope(first.program, duals, width), active)
        age += found.n_steps
        narrower = jnp.maximum(jnp.where(age <= few_steps, _NARROWING, 1) * width, found.narrowest)
        moved = found.round.duals, narrower, jnp.int32(0)
        onward = select(found.is_settled | (age >= MANY_STEPS), moved, (duals, width, age))
        return found.round._replace(state=(found.round.state, *onward))

    state = run.state, first.duals, first.width, jnp.int32(0)
    return close_gap(advance, run.replace(state=(state, first.duals)), goal, patience)


class _Descent(NamedTuple):
    """Where Newton's method stands. `stiffness` is the rows' recent curvature, times the width."""

    x: Array
    scores: Array
    damping: Array
    stiffness: Array
    is_slow: Array


def by_conjugate_gradients(problem: LinearProblem, run: Run, goal: Goal) -> Run:
    """For a linear model. A round is one truncated Newton step."""
    program = Pieces.of_problem(problem.replace(design=problem.design.for_many_products()))
    problem = program.problem
    run = run.replace(x=problem.rows.without_shifts(run.x))
    ridge = problem.penalty.quadratic()[:, None]
    typical = program.typical_spread()
    typical = jnp.where(typical > 0, typical, 1)
    reach = problem.design.largest_entries(problem.weights)[:, None]

    def usual_size(gradients: Array) -> Array:
        return safe_divide(program.mean(gradients.T**2), program.mean(jnp.abs(gradients.T)))

    def minimise(last: _Descent, envelope: Envelope, active: Array) -> Minimised:
        width = envelope.width
        rows = Rows.at(envelope, last.scores, problem.weights)
        stiffness = jnp.maximum(rows.diagonal * width, _LINGERING * last.stiffness)
        # A row away from its kinks has no curvature, so it borrows that of a parabola through them.
        distance = spread(program.pieces(last.scores))[0].min(axis=0) + width
        borrowed = _MOST_DAMPING * last.damping * usual_size(envelope(last.scores)[1]) / distance
        lingering = (stiffness / width - rows.diagonal).clip(0)
        rows = rows.stiffened((problem.weights * borrowed)[:, None] + lingering)
        step = truncated_step(problem, rows, last.x, last.scores, _FORCING, active, last.is_slow)

        x = step.x
        scores = program.scores(x)
        pieces = program.pieces(scores)
        duals = nearest_duals(envelope.duals, pieces, width)
        gradients = program.subgradients(scores, duals)
        slack = program.slack(pieces, duals, 4 * epsilon(x) * jnp.abs(scores).max(axis=1))
        # What the Lagrangian can still gain: exactly under a ridge, or else over a typical move. A
        # weak ridge may have far to move the coefficients of a fit that is all but exact.
        usual = program.usual_spread(pieces, typical)
        move = safe_divide(jnp.where(ridge > 0, jnp.maximum(usual, typical), usual), reach)
        gradient = gradient_of(problem, problem.weights[:, None] * gradients, x)
        exact = jnp.where(ridge > 0, gradient * safe_divide(gradient, 2 * ridge), jnp.inf)
        unsolved = jnp.minimum(exact, jnp.abs(gradient) * move).sum()
        penalty = problem.penalty.value(x)
        value, gap = program.value_and_gap(slack + unsolved, scores, pieces, penalty, typical)
        # While the kinks are wide, the slack can dwarf all that a weak penalty has to gain.
        lagrangian = jnp.where(penalty > 0, penalty + abs(program.mean(duals * pieces)), jnp.inf)
        is_settled = unsolved <= _SETTLED * jnp.minimum(slack, lagrangian)
        narrowest = safe_divide(usual.clip(epsilon(x) * typical, typical), usual_size(gradients))
        damping = next_damping(last.damping, step.length)
        state = _Descent(x, scores, damping, stiffness, step.direction.is_slow)
        found = Round(state, x, duals, value, gap)
        return Minimised(found, 1, is_settled, epsilon(x) ** (1 / 3) * narrowest)

    # Wide enough that a weak ridge is not lost: one row is ten times as stiff as it.
    ratios = safe_divide(problem.design.absolute_moment(problem.weights[:, None] ** 2, 2), ridge)
    stiff_width = jnp.exp(jnp.mean(jnp.log(ratios), where=ratios > 0)) * jnp.sign(ratios).sum()
    scores = program.scores(run.x)
    first = Envelope(program, program.resting(scores), jnp.fmax(typical, stiff_width / 10))
    state = _Descent(run.x, scores, jnp.ones_like(typical), 0 * scores, jnp.array(False))
    return augmented_lagrangian(minimise, first, run.replace(state=state), goal, 4, (15, 150))
