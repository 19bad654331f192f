"""Iterative refinement, which makes an exact solver of a rough one.

    x <- x + solve(b - A x)

Each step multiplies the error by that of `solve`, until only the residual's rounding is left.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.runtime.batching import repeat_while


class Refined(NamedTuple):
    """`change` is the relative size of the last step, and `value` whatever else it found."""

    x: Any
    value: Any = None
    change: Any = None


def refine(
    step: Callable[[Any], Refined], x: Any, max_steps: int, tol: ArrayLike | None = None
) -> tuple[Refined, Array]:
    """Step until a change is within `tol` or is no smaller than the last, and count the steps.

    With no `tol` it takes `max_steps`, and can be differentiated.
    """
    step = jax.jit(step, inline=True)  # Traced once for its shapes and for the loop.
    first = jax.tree.map(jnp.zeros_like, step.eval_shape(x)._replace(x=None))._replace(x=x)
    if tol is None:
        end = lax.fori_loop(0, max_steps, lambda _, last: step(last.x), first)
        return end, jnp.int32(max_steps)

    def advance(state: tuple[Refined, Array, Array]) -> tuple[Refined, Array, Array]:
        last, n_steps, _ = state
        new = step(last.x)
        gains = (new.change > tol) & ((new.change < last.change) | (n_steps == 0))
        return new, n_steps + 1, gains & (n_steps + 1 < max_steps)

    return repeat_while(lambda state: state[2], advance, (first, jnp.int32(0), jnp.array(True)))[:2]
