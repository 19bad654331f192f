"""Turning what a function closes over into leaves."""

from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import Partial


def hoisted(function: Callable[..., Any], *example: Any) -> Partial:
    """`function`, which gives one array, as a pytree whose leaves are all that it closes over.

    A derivative rule sees only its arguments, and runs after the trace that made them has ended.
    `jax.closure_convert` would leave integers, such as labels, behind.
    """
    traced = jax.make_jaxpr(lambda *args: function(*args))(*example)
    program = traced.jaxpr
    return Partial(lambda held, *args: jax.core.eval_jaxpr(program, held, *args)[0], traced.consts)
