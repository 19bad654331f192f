"""Turning what a function closes over into leaves."""

from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import Partial


def hoisted(function: Callable[..., Any], *example: Any) -> Partial:
    """`function` as a pytree whose leaves are the traced values that it closes over.

    A derivative rule sees only its arguments, and would take a closed-over value for a constant.
    """
    converted, closed_over = jax.closure_convert(lambda *args: function(*args), *example)
    return Partial(lambda values, *args: converted(*args, *values), closed_over)
