"""Turning what a function closes over into leaves."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr
from jax.tree_util import Partial


def hoisted(function: Callable[..., Any], *example: Any) -> Partial:
    """`function`, which gives one array, as a pytree whose leaves are all that it closes over.

    A derivative rule sees only its arguments, and runs after the trace that made them has ended.
    `jax.closure_convert` would leave integers, such as labels, behind.
    """
    traced = jax.make_jaxpr(lambda *args: function(*args))(*example)
    # While its float32 view of a NumPy array lives, JAX gives it out again even with x64 on. So the
    # constants are copied, and the program is made anew without them.
    held = traced.jaxpr
    parts = held.constvars, held.invars, held.outvars, held.eqns, held.effects, held.debug_info
    program = Jaxpr(*parts)
    leaves = [leaf if isinstance(leaf, Array) else np.array(leaf) for leaf in traced.consts]
    return Partial(lambda consts, *args: jax.core.eval_jaxpr(program, consts, *args)[0], leaves)
