"""Derivatives in which zero times anything, NaN and infinity too, is zero."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxsl.runtime.precision import nan_unless, where


def times_unless_zero(tangent: Array, factor: Array) -> Array:
    """JAX takes it as linear in `tangent`, so a cotangent of zero gives zero too."""
    return _PRIMITIVE.bind(tangent, jnp.broadcast_to(factor, tangent.shape).astype(tangent.dtype))


def undefined(is_undefined: Array, tangent: Array) -> Array:
    """To add to a tangent: NaN where it `is_undefined` and `tangent` moves, and otherwise zero."""
    return times_unless_zero(tangent, where(is_undefined, tangent.dtype.type(jnp.nan), 0))


def keeping_zeros(function: Callable[[Array], Array], x: Array) -> Array:
    """Elementwise `function(x)`, whose slope may be infinite where x does not move."""
    guarded = jax.custom_jvp(function)
    slopes = lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]  # noqa: E731
    guarded.defjvps(lambda tangent, _, x: times_unless_zero(tangent, slopes(x)))
    return guarded(x)


@jax.custom_jvp
def maskable_nan_unless(is_valid: Array, tree: Any) -> Any:
    """`nan_unless`, whose NaN does not reach a gradient from behind a `where`."""
    return nan_unless(is_valid, tree)


@maskable_nan_unless.defjvp
def _(primals: Any, tangents: Any) -> Any:
    def guarded(tangent: Array) -> Array:
        is_float = jnp.issubdtype(tangent.dtype, jnp.floating)
        return tangent + undefined(~primals[0], tangent) if is_float else tangent

    return maskable_nan_unless(*primals), jax.tree.map(guarded, tangents[1])


@jax.custom_jvp
def without_slope(is_undefined: Array, value: Array, cause: Array) -> Array:
    """`value`, whose derivative is NaN if it `is_undefined` and its `cause` moves."""
    return value


@without_slope.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return without_slope(*primals), tangents[1] + undefined(primals[0], tangents[2])


def reached(function: Callable[[Any], Array], tree: Any) -> list[bool]:
    """For each leaf, whether the gradient of `function` can be other than zero."""
    leaves, structure = jax.tree.flatten(tree)
    found: list[bool] = []
    mark = jax.custom_vjp(lambda leaves: leaves)

    def backward(_: None, cotangents: list[Any]) -> tuple[list[None]]:
        found.extend(not isinstance(each, SymbolicZero) for each in cotangents)
        return ([None] * len(leaves),)

    mark.defvjp(
        lambda leaves: ([leaf.value for leaf in leaves], None), backward, symbolic_zeros=True
    )
    jax.eval_shape(
        jax.grad(lambda leaves: function(jax.tree.unflatten(structure, mark(leaves)))), leaves
    )
    return found or [False] * len(leaves)


def _product(tangent: Array, factor: Array) -> Array:
    return where(tangent == 0, 0, tangent * factor)


_PRIMITIVE = Primitive("times_unless_zero")
_PRIMITIVE.def_impl(_product)
_PRIMITIVE.def_abstract_eval(lambda tangent, factor: tangent)
mlir.register_lowering(_PRIMITIVE, mlir.lower_fun(_product, multiple_results=False))
ad.defjvp(_PRIMITIVE, lambda d, _, f: times_unless_zero(d, f), lambda d, t, _: t * d)
ad.primitive_transposes[_PRIMITIVE] = lambda cotangent, _, factor: (
    times_unless_zero(ad.instantiate_zeros(cotangent), factor),
    None,
)


def _batch(arrays: Any, axes: Any) -> tuple[Array, int]:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    return _PRIMITIVE.bind(*(batching.bdim_at_front(*pair, size) for pair in pairs)), 0


batching.primitive_batchers[_PRIMITIVE] = _batch
