"""`jax.jit` for the verbs: it compiles little at first, and more for shapes that stay in use.

A new shape runs padded, in a program that other shapes share, and unoptimised if its work is small.
Once it has lost about the time that compiling takes, it gets an optimised program of its own. Calls
are counted and not timed, so a script gives the same bits in every run.
"""

import contextlib
import contextvars
import functools
import inspect
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxsl.runtime.effort import share_of_optimising
from jaxsl.runtime.fallback import fallbacks_are_left_out
from jaxsl.runtime.host_loops import has_heavy_loops, host_driven
from jaxsl.runtime.placement import on_cpu, where_data_lies
from jaxsl.runtime.precision import full_precision
from jaxsl.runtime.tracing import NO_TRANSFORMS, enclosing_transforms

T = TypeVar("T")

# Each program holds memory maps, of which Linux allows a process 65,530, and up to 10 MB.
MAX_PROGRAMS = 128
_MAX_COUNTED_SHAPES = 1024
# However small its work, a shape has its own optimised program after this many calls.
CALLS_UNTIL_OPTIMISED = 128
# Work that loses this share of optimising's time in one run has its loops driven from the host, for
# this many calls. That is slower than one program by a few milliseconds a step.
_LEAST_DRIVEN_LOSS = 0.25
CALLS_DRIVEN_FROM_HOST = 16
# A small part takes about twice as long to optimise as its count of equations suggests.
_PART_COST = 2
# With more numbers than this, padding costs more than it may ever save. So the first shape of
# about its size runs as it is, and only later ones are padded.
_ALWAYS_PADDED = 2**18

# Code is generated in this many parts at once, and each part has its own memory maps.
_PARTS = {"xla_cpu_parallel_codegen_split_count": min(8, os.cpu_count() or 1)}
# XLA's older CPU code generator, which later releases lack, takes half the time. Its code is as
# fast, except for the gathers of a sparse product and the powers in an optimiser's update.
_GENERATOR = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ <= (0, 10, 2) else {}
_UNOPTIMISED = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}

_IS_STEADY = contextvars.ContextVar("is_steady", default=False)


class Padded(NamedTuple):
    """A function's arguments in a shared size, and what turns its result into the true one."""

    args: tuple[Any, ...]
    unpad: Callable[[Any], Any] = lambda result: result


Pad = Callable[..., Padded | None]


class Compiled(Generic[T]):
    """A function of positional arguments, compiled at full precision.

    Args:
        static: the names of the arguments that are structure.
        pad: takes the function's arguments outside any transform, and pads them if it can.
    """

    def __init__(
        self, function: Callable[..., T], static: tuple[str, ...] = (), pad: Pad | None = None
    ) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._static = tuple(map(list(inspect.signature(function).parameters).index, static))
        self._pad = pad

    def __call__(self, *args: Any) -> T:
        with where_data_lies(args):
            return self._call(args)

    def _call(self, args: tuple[Any, ...]) -> T:
        transforms = enclosing_transforms()
        signature, leaves = self._flatten(args, transforms.batch_shape)
        if transforms.is_staged or transforms.is_differentiated:
            # JAX allows compiler options only on a program that no other one will hold.
            return _program(signature).nested(*leaves)
        usage = _Usage() if _IS_STEADY.get() else _usage(signature)
        if usage.lost >= 1:
            return _program(signature).optimised(*leaves)
        if transforms == NO_TRANSFORMS and self._pad and _is_worth_padding(signature):
            # An error is raised again below, where its message has the true shapes.
            with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
                if padded := self._pad(*args):
                    shared, padded_leaves = self._flatten(padded.args)
                    return padded.unpad(_program(shared).run(padded_leaves, usage))
        return _program(signature).run(leaves, usage)

    def can_wait(self, loss: float, *args: Any) -> bool:
        """Whether to do without this program once more, at a `loss` that is a share of its cost."""
        usage = _usage(self._flatten(args)[0])
        usage.lost_by_waiting += loss
        return usage.lost_by_waiting < 1

    def _flatten(
        self, args: tuple[Any, ...], batch_shape: tuple[int, ...] = ()
    ) -> tuple["_Signature", list[Any]]:
        static = tuple((place, args[place]) for place in self._static)
        traced = [None if place in self._static else arg for place, arg in enumerate(args)]
        leaves, structure = jax.tree.flatten(traced)
        shapes = tuple([getattr(leaf, "shape", ()) for leaf in leaves])
        setting = fallbacks_are_left_out(), on_cpu()
        return _Signature(self._function, static, structure, shapes, batch_shape, *setting), leaves


def compiled(function: Callable[..., T]) -> Compiled[T]:
    return Compiled(function)


def compiled_with(
    *static: str, pad: Pad | None = None
) -> Callable[[Callable[..., T]], Compiled[T]]:
    """`Compiled`, as a decorator."""
    return functools.partial(Compiled, static=static, pad=pad)


def compiled_for_each(function: Callable[[Any, Any], T]) -> Compiled[T]:
    """`function(shared, entry)`, compiled for a batch of entries."""
    return Compiled(functools.wraps(function)(jax.vmap(function, (None, 0))))


@contextlib.contextmanager
def steadily() -> Iterator[None]:
    """Choose each program by its shapes alone, so that earlier calls cannot change a bit."""
    token = _IS_STEADY.set(True)
    try:
        yield
    finally:
        _IS_STEADY.reset(token)


def forget_programs() -> None:
    """Release every program, and count every shape as new."""
    for cache in (_program, _usage, _first_shapes):
        cache.cache_clear()


class _Signature(NamedTuple):
    function: Callable[..., Any]
    static: tuple[tuple[int, Any], ...]
    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    batch_shape: tuple[int, ...]
    fallbacks_are_left_out: bool
    on_cpu: bool


class _Usage:
    """The time lost by running unoptimised, or by doing without, as shares of compiling's."""

    lost = 0.0
    lost_by_waiting = 0.0


class _Program:
    """One signature's trace and executables, which JAX releases when this goes."""

    def __init__(self, signature: _Signature) -> None:
        @full_precision
        def flat(*leaves: Any) -> Any:
            args = jax.tree.unflatten(signature.structure, leaves)
            for place, value in signature.static:
                args[place] = value
            return signature.function(*args)

        flat.__name__ = signature.function.__name__
        self._flat = flat
        self._signature = signature
        self._usage = _Usage()
        self._loss_per_run: float | None = None
        self._generator = {} if _needs_newer_generator(signature.structure) else _GENERATOR
        self._in_parts: dict[ClosedJaxpr, Callable[..., Any] | None] = {}  # One for each dtype.
        self.nested = jax.jit(flat)

    @functools.cached_property
    def optimised(self) -> Callable[..., Any]:
        return jax.jit(self._flat, compiler_options=_PARTS | self._generator)

    @functools.cached_property
    def unoptimised(self) -> Callable[..., Any]:
        return jax.jit(self._flat, compiler_options=_UNOPTIMISED | _GENERATOR)

    def run(self, leaves: list[Any], caller: _Usage) -> Any:
        """Unoptimised, until that has cost as much as optimising. The `caller` is charged too."""
        if self._loss_per_run is None:
            self._loss_per_run = self._estimate_loss(leaves)
        if _IS_STEADY.get():
            is_small = self._loss_per_run * CALLS_UNTIL_OPTIMISED < 1
            return (self.unoptimised if is_small else self.optimised)(*leaves)
        if self._loss_per_run >= _LEAST_DRIVEN_LOSS and (driven := self._driven(leaves)):
            caller.lost += 1 / CALLS_DRIVEN_FROM_HOST
            return driven(*leaves)
        self._usage.lost += self._loss_per_run
        if self._usage.lost >= 1:
            caller.lost += 1 / CALLS_UNTIL_OPTIMISED
            return self.optimised(*leaves)
        result = self.unoptimised(*leaves)
        caller.lost += max(self._loss_per_run, 1 / CALLS_UNTIL_OPTIMISED)
        return result

    def _driven(self, leaves: list[Any]) -> Callable[..., Any] | None:
        """The program with its outer loops on the host, if it has heavy ones on one CPU device."""
        if self._signature.batch_shape or not all(map(_is_on_default_cpu, leaves)):
            return None
        traced = self.nested.trace(*leaves)
        if traced.jaxpr not in self._in_parts:
            compile = functools.partial(_Part, generator=self._generator)
            is_heavy = has_heavy_loops(traced.jaxpr)
            self._in_parts[traced.jaxpr] = host_driven(traced.jaxpr, compile) if is_heavy else None
        if (run := self._in_parts[traced.jaxpr]) is None:
            return None
        structure = jax.tree.structure(traced.out_info)
        # On the device once, and not again for every part.
        return lambda *args: jax.tree.unflatten(
            structure, jax.device_put(run(*jax.device_put(args)))
        )

    def _estimate_loss(self, leaves: list[Any]) -> float:
        if not on_cpu():
            return math.inf  # The estimate and the options are a CPU's.
        jaxpr = self.nested.trace(*leaves).jaxpr.jaxpr
        n_entries = math.prod(self._signature.batch_shape)
        return n_entries * share_of_optimising(jaxpr, self._signature.structure)


class _Part:
    """A straight part of a program that the host drives, optimised once its own work repays it."""

    def __init__(self, jaxpr: ClosedJaxpr, n_runs: int, generator: dict[str, Any]) -> None:
        function = jaxpr_as_fun(jaxpr)
        self._optimised = jax.jit(function, compiler_options=_PARTS | generator)
        self._unoptimised = jax.jit(function, compiler_options=_UNOPTIMISED | _GENERATOR)
        self._loss_per_run = share_of_optimising(jaxpr.jaxpr) / _PART_COST
        self._lost = 1.0 if n_runs * self._loss_per_run >= 1 else 0.0

    def __call__(self, *args: Any) -> Any:
        self._lost += self._loss_per_run
        return (self._optimised if self._lost >= 1 else self._unoptimised)(*args)


_program = functools.lru_cache(MAX_PROGRAMS)(_Program)


@functools.lru_cache(_MAX_COUNTED_SHAPES)
def _usage(signature: _Signature) -> _Usage:
    return _Usage()


@functools.lru_cache(_MAX_COUNTED_SHAPES)
def _first_shapes(rounded: _Signature) -> list[Any]:
    """Holds the first shapes that were seen of about this size."""
    return []


def _is_worth_padding(signature: _Signature) -> bool:
    shapes = signature.shapes
    if sum(map(math.prod, shapes)) <= _ALWAYS_PADDED:
        return True
    if _IS_STEADY.get():
        return False
    digits = tuple(tuple(side.bit_length() for side in shape) for shape in shapes)
    first = _first_shapes(signature._replace(shapes=digits))
    if not first:
        first.append(shapes)
    return shapes not in first


def _needs_newer_generator(structure: Any) -> bool:
    """Whether some argument's class says so."""
    node = structure.node_data()
    if not node:
        return False
    inner = map(_needs_newer_generator, structure.children())
    return getattr(node[0], "needs_newer_generator", False) or any(inner)


def _is_on_default_cpu(leaf: Any) -> bool:
    return jax.default_backend() == "cpu" and not getattr(leaf, "committed", False)
