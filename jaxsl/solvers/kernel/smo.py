"""Sequential minimal optimisation, for a loss with one kink: the hinge, or a quantile's.

The dual is to minimise `a @ gram @ a / 2 - kinks @ a` within a box, where with an intercept
`sum(a) = 0`. Pairs are chosen as in LIBSVM (Fan, Chen and Lin, JMLR 6, 2005), but within a working
set, so that a whole batch of fits shares each product with the kernel matrix (Wen et al., JMLR 19,
2018).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsl.runtime.batching import repeat_while
from jaxsl.runtime.precision import epsilon, safe_divide
from jaxsl.solvers.base import Run
from jaxsl.solvers.kernel.problem import KernelProblem
from jaxsl.solvers.piecewise.duality import Goal, Round, close_gap
from jaxsl.solvers.piecewise.pieces import Pieces

# A working set holds a quarter of the rows, and at least this many. One that cannot hold all the
# rows on their kinks zigzags: on MNIST, 512 took 20 times as many rounds.
LEAST_WORKING_ROWS = 2048
# A working set is left once its worst violation has fallen to this share, or after this many steps
# for each of its rows.
_REDUCTION = 0.1
_STEPS_PER_ROW = 10


class _Box(NamedTuple):
    """Each row's bounds on a, and its `errors`: the score at its kink, less `gram @ a`."""

    low: Array
    high: Array
    a: Array
    errors: Array

    @property
    def rising(self) -> Array:
        """The errors of the rows whose a may rise."""
        return jnp.where(self.a < self.high, self.errors, -jnp.inf)

    @property
    def falling(self) -> Array:
        return jnp.where(self.a > self.low, self.errors, jnp.inf)

    def moved(self, row: Array, change: Array) -> Array:
        """The row's a after `change`: exactly on a bound, if that reaches one."""
        a = self.a[row]
        low = self.low[row]
        high = self.high[row]
        return jnp.where(change >= high - a, high, jnp.where(change <= low - a, low, a + change))


class _Sweep(NamedTuple):
    box: _Box
    violation: Array
    n_steps: Array


def smo(problem: KernelProblem, goal: Goal) -> Run:
    program = Pieces.of_problem(problem.constant)
    typical = program.typical_spread()
    zero = jnp.zeros(problem.shape, problem.gram.dtype)
    slopes = program.slopes()[0, :, 0]
    heights = program.pieces(zero)[:, 0]
    kinks = (heights[0] - heights[1]) / (slopes[1] - slopes[0])
    # Where one piece has all of a row's multiplier.
    ends = -slopes * (problem.constant.weights / problem.l2)[None]
    # The gap need not halve before every row has been visited twice.
    patience = 3 + 2 * ((len(kinks) - 1) // _working_rows(kinks))

    def advance(last: _Box, active: Array) -> Round:
        a = _improved(problem, last, active)
        box = last._replace(a=a, errors=kinks - problem.times(a[:, None])[:, 0])
        x = jnp.append(_intercept(problem, box), a)[:, None]
        scores = jnp.where(problem.live, (kinks - box.errors)[:, None] + x[:1], 0)
        second = safe_divide(a - ends[0], ends[1] - ends[0])[None]
        duals = jnp.stack([1 - second, second])
        value, gap = problem.duality_gap(program, x, scores, duals, typical, 0)
        return Round(box, x, duals, value, gap)

    box = _Box(ends.min(axis=0), ends.max(axis=0), zero[:, 0], kinks)
    x = problem.start()
    run = Run.start(x, x[0, 0], 0, keep_history=False).replace(state=(box, program.resting(zero)))
    return close_gap(advance, run, goal, (3, patience))


def _working_rows(a: Array) -> int:
    return max(LEAST_WORKING_ROWS, len(a) // 4)


def _intercept(problem: KernelProblem, box: _Box) -> Array:
    """The mean error of the rows on their kinks; with none, the middle of what the others allow."""
    if not problem.has_intercept:
        return jnp.zeros_like(box.a[0])
    is_free = (box.a > box.low) & (box.a < box.high)
    middle = (box.rising.max() + box.falling.min()) / 2
    return jnp.where(is_free.any(), jnp.mean(box.errors, where=is_free), middle)


def _improved(problem: KernelProblem, box: _Box, active: Array) -> Array:
    """The a after solving for the rows that most want to rise, and those that most want to fall."""
    half = _working_rows(box.a) // 2
    if len(box.a) <= 2 * half:
        return _swept(problem, box, slice(None), active)
    rising = lax.top_k(box.rising, half)[1]
    # A row that cannot fall is still better than one that is taken twice.
    wishes = jnp.nan_to_num(-box.falling).at[rising].set(-jnp.inf)
    rows = jnp.sort(jnp.concatenate([rising, lax.top_k(wishes, half)[1]]))
    return box.a.at[rows].set(_swept(problem, _Box(*(part[rows] for part in box)), rows, active))


def _swept(problem: KernelProblem, box: _Box, rows: Array | slice, active: Array) -> Array:
    in_pairs = problem.has_intercept
    diagonal = jnp.diagonal(problem.gram)[rows]

    def gram(i: Array) -> Array:
        if isinstance(rows, slice):
            return problem.gram[i]
        return problem.gram.at[rows[i], rows].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )

    def violation(box: _Box) -> Array:
        if in_pairs:
            return box.rising.max() - box.falling.min()
        return jnp.maximum(box.rising, -box.falling).max()

    def step_pair(box: _Box) -> _Box:
        i = _argmax(box.rising)
        gaps = (box.errors[i] - box.falling).clip(0)
        first = gram(i)
        curvatures = jnp.maximum(diagonal[i] + diagonal - 2 * first, epsilon(first) * diagonal[i])
        j = _argmax(jnp.where(gaps > 0, gaps**2 / curvatures, 0))
        room = jnp.minimum(box.high[i] - box.a[i], box.a[j] - box.low[j])
        change = jnp.fmin(gaps[j] / curvatures[j], room)
        a = box.a.at[i].set(box.moved(i, change)).at[j].set(box.moved(j, -change))
        return box._replace(a=a, errors=box.errors - change * (first - gram(j)))

    def step_one(box: _Box) -> _Box:
        i = _argmax(jnp.maximum(box.rising, -box.falling))
        new = box.moved(i, box.errors[i] / diagonal[i])
        errors = box.errors - (new - box.a[i]) * gram(i)
        return box._replace(a=box.a.at[i].set(new), errors=errors)

    def step(last: _Sweep) -> _Sweep:
        box = (step_pair if in_pairs else step_one)(last.box)
        return _Sweep(box, violation(box), last.n_steps + 1)

    first = violation(box)
    goal = _REDUCTION * first.clip(0)

    def is_going(last: _Sweep) -> Array:
        return active & (last.violation > goal) & (last.n_steps < _STEPS_PER_ROW * len(box.a))

    return repeat_while(is_going, step, _Sweep(box, first, jnp.int32(0))).box.a


def _argmax(values: Array) -> Array:
    """In two plain reductions, which a CPU takes several times as fast as `jnp.argmax`'s one."""
    places = jnp.arange(len(values), dtype=jnp.float32)
    return jnp.where(values == values.max(), places, 0).max().astype(jnp.int32)
