"""Reaching the values beneath plain `vmap`s, by a primitive that can be batched and run alone."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
from jax.custom_batching import custom_vmap
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxsl.runtime.tracing import is_eager

# For each vmap, innermost first, the axis that it maps in each array.
Axes = tuple[tuple[int | None, ...], ...]
Run = Callable[[Sequence[Any], Axes], tuple[Sequence[Any], Axes]]


class NotConcreteError(Exception):
    """The call is being staged, as by `jit`, or differentiated."""


@dataclasses.dataclass(eq=False)
class _Call:
    run: Run
    in_axes: Axes = ()
    out_axes: Axes = ()


def on_values(run: Run, arrays: Sequence[Any]) -> Sequence[Any]:
    """`run(values, in_axes)`, which gives the results for the whole batch, and their axes."""
    return run(arrays, ())[0] if is_eager() else _PRIMITIVE.bind(*arrays, call=_Call(run))


def is_staged() -> bool:
    """Whether a transform such as `jit` or `scan` is building a program, and hides every value."""
    try:
        on_values(lambda *_: ([], ()), [])
    except NotConcreteError:
        return True
    return False


def vmapped(function: Callable[..., Any], arrays: Sequence[Any], in_axes: Axes) -> tuple[Any, Axes]:
    """The list `function(*arrays)` under each `vmap`. What one does not reach stays unbatched."""
    if not in_axes:
        return function(*arrays), ()
    out_axes = []
    mark = custom_vmap(lambda arrays, results: ())

    @mark.def_vmap
    def _(size: int, is_mapped: list[Any], *_: Any) -> tuple[Any, Any]:
        out_axes.append(tuple(0 if flag else None for flag in is_mapped[1]))
        return (), ()

    def for_entry(*arrays: Any) -> list[dict[int, Any]]:
        results, inner_axes = vmapped(function, arrays, in_axes[:-1])
        out_axes.extend(inner_axes)
        mark(arrays, results)
        placed = list(enumerate(zip(results, out_axes[-1], strict=True)))
        return [{i: result for i, (result, axis) in placed if axis == own} for own in (0, None)]

    mapped, shared = jax.vmap(for_entry, in_axes[-1], [0, None])(*arrays)
    return [result for _, result in sorted((mapped | shared).items())], tuple(out_axes)


def _run(*values: Any, call: _Call) -> Sequence[Any]:
    results, call.out_axes = call.run(values, call.in_axes)
    return results


def _batch(arrays: Any, axes: Any, call: _Call) -> tuple[Any, Any]:
    level = len(call.in_axes)
    call.in_axes += (tuple(axes),)
    return _PRIMITIVE.bind(*arrays, call=call), call.out_axes[level]


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise NotConcreteError


_PRIMITIVE = Primitive("on_values")
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_impl(_run)
_PRIMITIVE.def_abstract_eval(_refuse)
ad.primitive_jvps[_PRIMITIVE] = _refuse
batching.primitive_batchers[_PRIMITIVE] = _batch
