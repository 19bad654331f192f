"""How far to go along a direction."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.pytree import FRACTION, Pytree, number, require_instance
from jaxsl.runtime.batching import repeat_while, select
from jaxsl.runtime.precision import epsilon

_MAX_TRIALS = 100


class Trial(NamedTuple):
    """The objective and its slope at one step length, with whatever else was computed there."""

    step: Array
    value: Array
    slope: Array
    point: Any = None


class Line(NamedTuple):
    """An objective along a ray. `magnitude` is the size of the terms that its value sums."""

    at: Callable[[Array], Trial]
    start: Trial
    magnitude: Array

    def improves(self, trial: Trial, fraction: ArrayLike) -> Array:
        """Armijo's test. Where rounding hides the change in value, the slope stands in for it."""
        change = trial.value - self.start.value
        hidden = jnp.abs(change) <= epsilon(change) ** 0.5 * self.magnitude
        by_slope = trial.slope <= -jnp.minimum(0.8, 1 - 2 * fraction) * self.start.slope
        by_value = change <= fraction * trial.step * self.start.slope
        return jnp.where(hidden, by_slope, by_value) & jnp.isfinite(change + trial.slope)


class LineSearch(Pytree):
    """A rule for the step length."""

    def search(self, line: Line, first: Array, active: Array) -> Trial:
        """Try steps from `first` on; `line.start` means that none improves."""
        raise NotImplementedError


class Backtracking(LineSearch):
    """Multiply the step by `shrink` until it gains `decrease` of what the slope promises."""

    _: KW_ONLY
    shrink: ArrayLike = number(FRACTION, default=0.5)
    decrease: ArrayLike = number(FRACTION, default=1e-4)

    def search(self, line: Line, first: Array, active: Array) -> Trial:
        def going(state: tuple[Trial, Array]) -> Array:
            accepted, step = state
            return active & (accepted.step == 0) & (step > first * 0.5**_MAX_TRIALS)

        def attempt(state: tuple[Trial, Array]) -> tuple[Trial, Array]:
            trial = line.at(state[1])
            accepted = select(line.improves(trial, self.decrease), trial, line.start)
            return accepted, trial.step * self.shrink

        return repeat_while(going, attempt, (line.start, first))[0]


class Wolfe(LineSearch):
    """Find a step that improves and leaves at most `flatness` of the slope (strong Wolfe)."""

    _: KW_ONLY
    flatness: ArrayLike = number(FRACTION, default=0.9)

    def search(self, line: Line, first: Array, active: Array) -> Trial:
        return _bracket_minimum(line, first, active, self.flatness)


class Exact(LineSearch):
    """Go to the minimum along the line, as nearly as rounding allows."""

    def search(self, line: Line, first: Array, active: Array) -> Trial:
        return _bracket_minimum(line, first, active, epsilon(first) ** 0.5)


class _Bracket(NamedTuple):
    short: Trial
    long: Trial
    accepted: Trial
    step: Array
    n_trials: Array
    done: Array


def _bracket_minimum(line: Line, first: Array, active: Array, flatness: ArrayLike) -> Trial:
    def narrow(bracket: _Bracket) -> _Bracket:
        trial = line.at(bracket.step)
        improves = line.improves(trial, 1e-4)
        too_short = improves & (trial.slope < 0)
        end = trial._replace(point=None)
        short, long = select(too_short, (end, bracket.long), (bracket.short, end))
        flat = improves & (jnp.abs(trial.slope) <= -line.start.slope * flatness)
        closed = long.step - short.step <= epsilon(first) ** 0.5 * short.step
        n_trials = bracket.n_trials + 1
        return _Bracket(
            short,
            long,
            accepted=select(improves, trial, bracket.accepted),
            step=_next_step(short, long, bisect=n_trials % 3 == 0),
            n_trials=n_trials,
            done=flat | closed | (n_trials >= _MAX_TRIALS),
        )

    origin = line.start._replace(point=None)
    unbounded = origin._replace(step=jnp.full_like(first, jnp.inf))
    bracket = _Bracket(origin, unbounded, line.start, first, jnp.int32(0), ~active)
    return repeat_while(lambda bracket: ~bracket.done, narrow, bracket).accepted


def _next_step(short: Trial, long: Trial, bisect: Array) -> Array:
    """Where the slope's secant crosses zero, with enough bisection to be sure of progress."""
    secant = jnp.clip(short.slope / (short.slope - long.slope), 1e-3, 1 - 1e-3)
    usable = (long.slope > 0) & jnp.isfinite(long.slope) & ~bisect
    fraction = jnp.where(usable, secant, jnp.where(short.step > 0, 0.5, 0.1))
    inside = short.step + fraction * (long.step - short.step)
    return jnp.where(jnp.isfinite(long.step), inside, 4 * short.step)


def require_line_search(line_search: Any) -> None:
    if line_search is not None:
        wanted = "None or Backtracking(), Wolfe() or Exact() from jaxsl.solvers"
        require_instance("line_search", line_search, LineSearch, wanted)
