"""The backtracking line search."""

from dataclasses import KW_ONLY
from typing import NamedTuple

from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.pytree import FRACTION, number
from jaxsl.runtime.batching import repeat_while, select
from jaxsl.solvers.line_search import MAX_TRIALS, SUFFICIENT_DECREASE, Line, LineSearch, Trial


class _Search(NamedTuple):
    accepted: Trial
    step: Array


class Backtracking(LineSearch):
    """Multiply the step by `shrink` until it gains `decrease` of what the slope promises.

        while f(t) > f(0) + decrease * t * f'(0):
            t = shrink * t

    Boyd and Vandenberghe, Convex Optimization, algorithm 9.2.

    Args:
        shrink: what the step is multiplied by after each failure.
        decrease: the share of the promised gain that a step must achieve.

    >>> import jaxsl as sl
    >>> solver = sl.solvers.GradientDescent(line_search=Backtracking(shrink=0.1))
    >>> round(float(sl.minimize(lambda x: 5 * (x - 2) ** 2, 0.0, solver=solver)[0]), 3)
    2.0
    """

    _: KW_ONLY
    shrink: ArrayLike = number(FRACTION, default=0.5)
    decrease: ArrayLike = number(FRACTION, default=SUFFICIENT_DECREASE)

    def search(self, line: Line, first: Array, active: Array) -> Trial:
        def is_going(search: _Search) -> Array:
            return active & (search.accepted.step == 0) & (search.step > first * 0.5**MAX_TRIALS)

        def attempt(search: _Search) -> _Search:
            trial = line.at(search.step)
            accepted = select(line.improves(trial, self.decrease), trial, line.start)
            return _Search(accepted, search.step * self.shrink)

        return repeat_while(is_going, attempt, _Search(line.start, first)).accepted
