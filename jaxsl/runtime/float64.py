"""Working in float64 inside a program whose x64 is off.

`jax.enable_x64` alone will not do, since JAX batches and lowers a program after that block has
closed. So the work is one primitive, whose rules open it again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import ad, batching, mlir

from jaxsl.runtime.precision import full_precision

T = TypeVar("T")


def in_float64(
    function: Callable[..., T], *args: Any, dtype: Any, differentiable: bool = False
) -> T:
    """`function` of `args` in float64, with its results rounded to `dtype`.

    `function` must close over nothing traced. If `differentiable`, a derivative runs it again.
    """

    def rounded(leaf: Array) -> Array:
        if _is_float(leaf):
            return leaf.astype(dtype)
        return leaf.astype(jnp.int32) if leaf.dtype == jnp.int64 else leaf

    def run(*args: Any) -> T:
        return jax.tree.map(rounded, function(*widened(args)))

    args = jax.tree.map(jnp.asarray, args)
    args = args if differentiable else lax.stop_gradient(args)
    if jax.enable_x64.value:
        return run(*args)
    with jax.enable_x64(True):
        traced, outline = jax.make_jaxpr(run, return_shape=True)(*args)
    results = _PRIMITIVE.bind(*jax.tree.leaves(args), jaxpr=traced.jaxpr, held=_Held(traced.consts))
    return jax.tree.unflatten(jax.tree.structure(outline), results)


def widened(tree: T) -> T:
    """In float64. A node with a `widened` method converts itself, as X does a block at a time."""

    def convert(node: Any) -> Any:
        if hasattr(node, "widened"):
            return node.widened()
        return jnp.asarray(node, jnp.float64) if _is_float(node) else node

    return jax.tree.map(convert, tree, is_leaf=lambda node: hasattr(node, "widened"))


def _is_float(leaf: Array) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)


class _Held:
    """A program's constants, which as operands would be rounded. It is hashed by identity."""

    def __init__(self, constants: Sequence[Any]) -> None:
        self.constants = constants


def _evaluate(*args: Any, jaxpr: Jaxpr, held: _Held) -> Any:
    return jax.core.eval_jaxpr(jaxpr, held.constants, *args)


def _run(*args: Any, **program: Any) -> Any:
    with jax.enable_x64(True):
        return jax.jit(functools.partial(_evaluate, **program))(*args)


def _lower(context: Any, *args: Any, **program: Any) -> Any:
    from jax.extend.mlir import ir
    from jax.extend.mlir.dialects import stablehlo  # Slow to import.

    # In an export, symbolic sizes are int32 outside and int64 inside.
    wide = ir.RankedTensorType.get((), ir.IntegerType.get_signless(64))
    sizes = [stablehlo.convert(wide, size) for size in context.dim_var_values]
    with jax.enable_x64(True):
        return mlir.lower_fun(_evaluate)(context.replace(dim_var_values=sizes), *args, **program)


def _batch(args: Any, axes: Any, **program: Any) -> tuple[Any, list[int]]:
    results = _PRIMITIVE.bind(
        *args, **_mapped(tuple(map(jax.typeof, args)), tuple(axes), **program)
    )
    return results, [0] * len(results)


@functools.lru_cache(16)  # A loop's body is batched several times over.
def _mapped(types: Any, axes: Any, **program: Any) -> dict[str, Any]:
    return _program_of(jax.vmap(functools.partial(_evaluate, **program), axes), *types)


def _jvp(args: Any, tangents: Any, **program: Any) -> tuple[Any, Any]:
    results = _PRIMITIVE.bind(*args, **program)
    moving = {place: t for place, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def changes(args: Any, moving: Any) -> Any:
        at = {place: args[place] for place in moving}
        return jax.jvp(functools.partial(_floats, args, program), (at,), (moving,))[1]

    found = iter(_bound(changes, args, moving))
    zeros = (ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results)
    return results, [
        next(found) if _is_float(r) else z for r, z in zip(results, zeros, strict=True)
    ]


def _transpose(cotangents: Any, *args: Any, **program: Any) -> list[Any]:
    """Of a program from `_jvp`, which is linear in the arguments that are undefined."""
    linear = {place: arg.aval for place, arg in enumerate(args) if ad.is_undefined_primal(arg)}
    known = [None if place in linear else arg for place, arg in enumerate(args)]

    # A result that is not used may have NaN for a derivative.
    used = {place: c for place, c in enumerate(cotangents) if not isinstance(c, ad.Zero)}

    def pulled_back(known: Any, used: Any) -> Any:
        def results(at: Any) -> Any:
            every = _floats(known, program, at)
            return {place: every[place] for place in used}

        zeros = {place: jnp.zeros(kind.shape, kind.dtype) for place, kind in linear.items()}
        return jax.vjp(results, zeros)[1](used)

    found = iter(_bound(pulled_back, known, used))
    return [next(found) if place in linear else None for place in range(len(args))]


def _floats(args: Any, program: Any, replaced: dict[int, Any]) -> list[Array]:
    results = _evaluate(*(replaced.get(*item) for item in enumerate(args)), **program)
    return list(filter(_is_float, results))


def _bound(function: Callable[..., Any], *args: Any) -> Any:
    return _PRIMITIVE.bind(*jax.tree.leaves(args), **_program_of(function, *args))


@full_precision
def _program_of(function: Callable[..., Any], *args: Any) -> dict[str, Any]:
    with jax.enable_x64(True):
        traced = jax.make_jaxpr(function)(*args)
    return {"jaxpr": traced.jaxpr, "held": _Held(traced.consts)}


_PRIMITIVE = Primitive("in_float64")
_PRIMITIVE.multiple_results = True
# Its jaxpr is expanded by its own rules alone, which have x64 on.
_PRIMITIVE.is_high = lambda *_, **__: False  # type: ignore[method-assign]
_PRIMITIVE.def_impl(_run)
_PRIMITIVE.def_abstract_eval(lambda *_, jaxpr, held: [result.aval for result in jaxpr.outvars])
mlir.register_lowering(_PRIMITIVE, _lower)
batching.primitive_batchers[_PRIMITIVE] = _batch
ad.primitive_jvps[_PRIMITIVE] = _jvp
ad.primitive_transposes[_PRIMITIVE] = _transpose
