"""The backtracking line search."""

from dataclasses import KW_ONLY
from typing import NamedTuple

from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.core.pytree import FRACTION, number
from jaxsl.runtime.batching import select
from jaxsl.solvers.line_search import MAX_TRIALS, SUFFICIENT_DECREASE, Line, LineSearch, Trial


class _Search(NamedTuple):
    accepted: Trial
    step: Array


class Backtracking(LineSearch):
    r"""A line search that shortens the step until it gains a share of what the slope promises.

    With `f(t)` as the objective at a step of `t` along the line, it multiplies `t` by `shrink`
    until Armijo's test holds:

    $$
    f(t) \le f(0) + c \, t \, f'(0)
    $$

    Where rounding hides the change in the objective, a step is judged by its slope.

    Args:
        shrink: What the step is multiplied by after each failure, between 0 and 1.
        decrease: `c`, the share of the promised gain that a step must achieve, between 0 and 1.

    Examples:
        A step of 1 overshoots, and a step of 0.1 lands on the minimum.

        >>> import jaxsl as sl
        >>> solver = sl.solvers.GradientDescent(line_search=sl.solvers.Backtracking(shrink=0.1))
        >>> x, info = sl.minimize(lambda x: 5 * (x - 2) ** 2, 0.0, solver=solver)
        >>> round(float(x), 3), int(info.n_iter)
        (2.0, 1)

    References:
        Boyd and Vandenberghe (2004), *Convex Optimization*, Cambridge University Press, algorithm
        9.2.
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

        return lax.while_loop(is_going, attempt, _Search(line.start, first)).accepted
