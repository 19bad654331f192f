"""Line searches that bracket the minimum along the line, and close in on a zero of the slope.

Nocedal and Wright, Numerical Optimization, 2nd ed., algorithms 3.5 and 3.6.
"""

from dataclasses import KW_ONLY
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.pytree import FRACTION, number
from jaxsl.runtime.batching import repeat_while, select
from jaxsl.runtime.precision import epsilon
from jaxsl.solvers.line_search import MAX_TRIALS, Line, LineSearch, Trial

# Until there is a bracket, a short step grows by the first, and a long one shrinks by the second.
_GROWTH = 4
_FIRST_CUT = 0.1
# The secant can creep in from one end, so it keeps this far from both. Every third step bisects.
_MARGIN = 1e-3
_BISECTION_PERIOD = 3


class Exact(LineSearch):
    """A line search that goes to the minimum along the line, as nearly as rounding allows.

    It brackets the minimum, and closes in on a zero of the slope. If there are several minima along
    the line, it finds a local one.

    Examples:
        In one dimension, one step is enough.

        >>> import jaxsl as sl
        >>> solver = sl.solvers.GradientDescent(line_search=sl.solvers.Exact())
        >>> x, info = sl.minimize(lambda x: 5 * (x - 2) ** 2, 0.0, solver=solver)
        >>> round(float(x), 3), int(info.n_iter)
        (2.0, 1)
    """

    def search(self, line: Line, first: Array, active: Array) -> Trial:
        return _bracket_minimum(line, first, active, flatness=epsilon(first) ** 0.5)


class Wolfe(LineSearch):
    r"""A line search for a step that meets the strong Wolfe conditions: the default of `LBFGS`.

    With `f(t)` as the objective at a step of `t` along the line, the step passes Armijo's test and
    leaves only a share of the slope:

    $$
    f(t) \le f(0) + 10^{-4} \, t \, f'(0), \quad |f'(t)| \le c \, |f'(0)|
    $$

    Unlike `Backtracking`, it also lengthens a step that is too short.

    Args:
        flatness: `c`, the share of the slope that may be left, between 0 and 1.

    Examples:
        >>> import jaxsl as sl
        >>> solver = sl.solvers.GradientDescent(line_search=sl.solvers.Wolfe(flatness=0.1))
        >>> x, info = sl.minimize(lambda x: (x - 2) ** 2 / 100, 0.0, solver=solver)
        >>> print(f"{x:.2f}")
        2.00

    References:
        Nocedal and Wright (2006), *Numerical Optimization*, 2nd ed., Springer, algorithms 3.5 and
        3.6.
    """

    _: KW_ONLY
    flatness: ArrayLike = number(FRACTION, default=0.9)

    def search(self, line: Line, first: Array, active: Array) -> Trial:
        return _bracket_minimum(line, first, active, self.flatness)


class _Bracket(NamedTuple):
    """The minimum lies between the `short` step and the `long` one. `step` is tried next."""

    short: Trial
    long: Trial
    accepted: Trial
    step: Array
    n_trials: Array
    is_done: Array


def _bracket_minimum(line: Line, first: Array, active: Array, flatness: ArrayLike) -> Trial:
    def narrow(bracket: _Bracket) -> _Bracket:
        trial = line.at(bracket.step)
        improves = line.improves(trial)
        is_short = improves & (trial.slope < 0)
        end = trial._replace(point=None)
        short = select(is_short, end, bracket.short)
        long = select(is_short, bracket.long, end)
        is_flat = improves & (jnp.abs(trial.slope) <= flatness * -line.start.slope)
        is_closed = long.step - short.step <= epsilon(first) ** 0.5 * short.step
        n_trials = bracket.n_trials + 1
        return _Bracket(
            short,
            long,
            accepted=select(improves, trial, bracket.accepted),
            step=_next_step(short, long, bisect=n_trials % _BISECTION_PERIOD == 0),
            n_trials=n_trials,
            is_done=is_flat | is_closed | (n_trials >= MAX_TRIALS),
        )

    origin = line.start._replace(point=None)
    unbounded = origin._replace(step=jnp.full_like(first, jnp.inf))
    bracket = _Bracket(origin, unbounded, line.start, first, jnp.int32(0), ~active)
    return repeat_while(lambda bracket: ~bracket.is_done, narrow, bracket).accepted


def _next_step(short: Trial, long: Trial, bisect: Array) -> Array:
    """Where the slope's secant crosses zero."""
    secant = jnp.clip(short.slope / (short.slope - long.slope), _MARGIN, 1 - _MARGIN)
    is_usable = (long.slope > 0) & jnp.isfinite(long.slope) & ~bisect
    fraction = jnp.where(is_usable, secant, jnp.where(short.step > 0, 0.5, _FIRST_CUT))
    inside = short.step + fraction * (long.step - short.step)
    return jnp.where(jnp.isfinite(long.step), inside, _GROWTH * short.step)
