"""Turning what a function closes over into leaves."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial


def hoisted(function: Callable[..., Any], *example: Any) -> Partial:
    """`function`, which gives one array, as a pytree whose leaves are all that it closes over.

    A derivative rule sees only its arguments, and runs after the trace that made them has ended.
    `jax.closure_convert` would leave integers, such as labels, behind.
    """
    traced = jax.make_jaxpr(lambda *args: function(*args))(*example)
    # While its float32 view of a NumPy array lives, JAX gives it out again even with x64 on. So the
    # constants are copied, and the program is traced anew with them as arguments.
    leaves = [leaf if isinstance(leaf, Array) else np.array(leaf) for leaf in traced.consts]
    evaluate = functools.partial(jax.core.eval_jaxpr, traced.jaxpr)
    program = jax.make_jaxpr(evaluate)(leaves, *example).jaxpr
    dtypes = [jax.typeof(leaf).dtype for leaf in leaves]

    def call(leaves: list[Any], *args: Any) -> Any:
        # On their way here, leaves may have been widened or rounded with the rest of a problem.
        constants = [jnp.asarray(leaf, dtype) for leaf, dtype in zip(leaves, dtypes, strict=True)]
        return jax.core.eval_jaxpr(program, (), *constants, *jax.tree.leaves(args))[0]

    return Partial(call, leaves)


def hoisted_for_float64_too(function: Callable[..., Any], *example: Array) -> Partial:
    """`hoisted`, for a function of floats that is called in their precision and in float64."""
    own = hoisted(function, *example)
    if example[0].dtype == jnp.float64:
        return own
    with jax.enable_x64(True):
        wide = hoisted(function, *(jax.ShapeDtypeStruct(a.shape, jnp.float64) for a in example))
    return Partial(_in_precision_of_first, own, wide)


def _in_precision_of_first(own: Partial, wide: Partial, *args: Array) -> Any:
    return (wide if args[0].dtype == jnp.float64 else own)(*args)
