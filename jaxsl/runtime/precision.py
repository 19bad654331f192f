"""Floating-point helpers."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsl.runtime.contexts import is_for_cpu

P = ParamSpec("P")
T = TypeVar("T")


def epsilon(like: Any) -> float:
    return float(jnp.finfo(like.dtype).eps)


def tiny(like: Any) -> float:
    return float(jnp.finfo(like.dtype).tiny)


def full_precision(function: Callable[P, T]) -> Callable[P, T]:
    """Keep the products that `function` traces out of a GPU's ten-bit TF32.

    A batching or derivative rule needs this too, as it is traced after its verb has returned.
    """

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.default_matmul_precision("default" if is_for_cpu.value else "highest"):
            return function(*args, **kwargs)

    return wrapped


def dot(a: Array, b: Array, axes: tuple[int, int]) -> Array:
    """A product along one axis of each, for long loops in a program that may run on any device.

    A CPU keeps every digit unasked. If asked, JAX 0.12 multiplies by a vector five times slower.
    """
    product = functools.partial(
        lax.dot_general, dimension_numbers=(([axes[0]], [axes[1]]), ([], []))
    )
    # A small product takes less time to run than a choice by platform takes to compile.
    if is_for_cpu.value or max(a.size, b.size) < 2**14:
        return product(a, b)
    return lax.platform_dependent(
        a, b, cpu=functools.partial(product, precision="default"), default=product
    )


def where(condition: Any, if_true: Any, if_false: Any) -> Array:
    """`jnp.where`, which would add a function to the program for each shape that it meets."""
    dtype = jnp.result_type(if_true, if_false)
    shape = jnp.broadcast_shapes(*map(jnp.shape, (condition, if_true, if_false)))
    choices = (jnp.broadcast_to(jnp.asarray(part, dtype), shape) for part in (if_true, if_false))
    condition = jnp.broadcast_to(condition, shape) if jnp.ndim(condition) else condition
    return lax.select(condition, *choices)


def nan_unless(is_valid: Array, tree: T) -> T:
    """Make every float in `tree` NaN unless `is_valid`.

    It multiplies, because `where` would leave a believable gradient of zero.
    """

    factor = functools.cache(lambda dtype: where(is_valid, dtype.type(1), jnp.nan))

    def with_nan(leaf: Array) -> Array:
        return leaf * factor(leaf.dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(with_nan, tree)


@jax.jit
def safe_divide(numerator: Any, denominator: Array) -> Array:
    """The quotient, and zero where the denominator is zero."""
    nonzero = denominator != 0
    return where(nonzero, numerator / where(nonzero, denominator, 1), 0)


def inner(a: Array, b: Array) -> Array:
    """`vdot`, in a form that fuses: a batch of tiny matrix products is slow."""
    return jnp.sum(a * b)


def magnitudes(x: Array) -> Array:
    """`abs`, for a long sum: fused into a reduction, XLA's own takes a CPU eight times as long."""
    return where(x < 0, -x, x)


def power_of_two(exponent: Array, dtype: Any) -> Array:
    """`2**exponent` within the normal range, from its bits: a GPU's `pow` may not be exact."""
    info = jnp.finfo(dtype)
    biased = jnp.clip(exponent, info.minexp, info.maxexp - 1) + (info.maxexp - 1)
    return lax.bitcast_convert_type(biased.astype(f"int{info.bits}") << info.nmant, dtype)
