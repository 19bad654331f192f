"""`jax.jit` for the verbs: one program for each shape and structure, which is kept on disk.

Outside a transform, and under plain `vmap`s, a call reaches values and runs an executable of its
own. Anywhere else it is an ordinary `jit`, inside the user's program.
"""

import contextlib
import functools
import gc
import importlib
import inspect
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from jaxsl.runtime import keys, store
from jaxsl.runtime.concrete import Axes, NotConcreteError, on_values, vmapped
from jaxsl.runtime.contexts import is_for_cpu
from jaxsl.runtime.effort import compiler_options
from jaxsl.runtime.placement import on_cpu, where_data_lies
from jaxsl.runtime.precision import full_precision

T = TypeVar("T")

# Each program holds memory maps, of which Linux allows a process 65,530, and up to 10 MB.
MAX_PROGRAMS = 128
_LOCATIONS = "jax_traceback_in_locations_limit"


class Compiled(Generic[T]):
    """A function of positional arguments, compiled at full precision.

    Args:
        static: the names of the arguments that are structure.
    """

    def __init__(self, function: Callable[..., T], static: tuple[str, ...] = ()) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._static = tuple(map(list(inspect.signature(function).parameters).index, static))

    def __call__(self, *args: Any) -> T:
        static = tuple((place, args[place]) for place in self._static)
        traced = [None if place in self._static else arg for place, arg in enumerate(args)]
        leaves, structure = jax.tree.flatten(traced)
        shapes = tuple([getattr(leaf, "shape", ()) for leaf in leaves])
        signature = _Signature(self._function, static, structure, shapes)
        program: Any = None

        def run(values: Sequence[Any], in_axes: Axes) -> tuple[Any, Axes]:
            nonlocal program
            program = _program(signature, in_axes, _types(values), keys.settings())
            return program.executable(*values), program.out_axes

        with where_data_lies(leaves):
            # Both of these settings work by running a function again, a step at a time.
            if not (jax.debug_nans.value or jax.config.jax_disable_jit):  # type: ignore[attr-defined]
                with contextlib.suppress(NotConcreteError):
                    results = on_values(run, leaves)
                    return program.structure.unflatten(results)
            return _jitted(signature)(*leaves)


def compiled(function: Callable[..., T]) -> Compiled[T]:
    return Compiled(function)


def compiled_with(*static: str) -> Callable[[Callable[..., T]], Compiled[T]]:
    """`Compiled`, as a decorator."""
    return functools.partial(Compiled, static=static)


def compiled_for_each(function: Callable[[Any, Any], T]) -> Callable[[Any, Any], T]:
    """`function(shared, entry)`, compiled for a batch of entries."""
    return functools.partial(_for_each, function)


@compiled_with("function")
def _for_each(function: Callable[[Any, Any], T], shared: Any, batch: Any) -> T:
    return jax.vmap(function, (None, 0))(shared, batch)


def kept_count(count: Callable[[], int], work: Any) -> int:
    """A number that takes a trace to find, and depends on the shapes and structure of `work`."""
    leaves, structure = jax.tree.flatten(work)
    outline = [(a.shape, str(a.dtype)) if _is_numbers(a) else a for a in leaves]
    key = store.folder() and keys.key_of((structure, outline))
    if key and (content := store.read(key)):
        return int(content)
    found = count()
    if key:
        store.write(key, b"%d" % found)
    return found


def forget_programs() -> None:
    """Release every program that this process holds."""
    _jitted.cache_clear()
    _program.cache_clear()


class _Signature(NamedTuple):
    function: Callable[..., Any]
    static: tuple[tuple[int, Any], ...]
    structure: Any
    shapes: tuple[tuple[int, ...], ...]


class _Program(NamedTuple):
    """An executable of flat arrays, so that it holds no names, and how its results are arranged."""

    executable: jax.stages.Compiled
    structure: Any
    out_axes: Axes


def _is_numbers(leaf: Any) -> bool:
    is_on_host = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biuf"
    return is_on_host or isinstance(leaf, jax.Array)


def _types(values: Sequence[Any]) -> tuple[tuple[Any, Any], ...]:
    return tuple(
        [(jax.typeof(v), v.sharding if getattr(v, "committed", False) else None) for v in values]
    )


@functools.lru_cache(MAX_PROGRAMS)
def _jitted(signature: _Signature) -> Any:
    """JAX releases its traces when this goes."""

    @full_precision
    def flat(*leaves: Any) -> Any:
        args = signature.structure.unflatten(leaves)
        for place, value in signature.static:
            args[place] = value
        return signature.function(*args)

    flat.__name__ = signature.function.__name__
    return jax.jit(flat)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Tracing and importing make many objects and little garbage: collecting would add a tenth."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield


@functools.lru_cache(MAX_PROGRAMS)
@_collector_paused()
def _program(signature: _Signature, in_axes: Axes, types: Any, settings: Any) -> _Program:
    key = store.folder() and keys.key_of((signature, in_axes, repr(types)))
    if key and (content := store.read(key)):
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return _loaded(key, content, types)
    # What comes from JAX's own cache is saved without its code. A new name is never found there.
    program = _compiled(signature, in_axes, types, f"_{os.urandom(8).hex()}" if key else "")
    # Before it has run, as XLA cannot save a sort after that. The trace may have imported an edit.
    if key and key == keys.key_of((signature, in_axes, repr(types))):
        with contextlib.suppress(jax.errors.JaxRuntimeError, NotImplementedError):
            # A formula's terms are among the keys of its results.
            outline = store.masked(key, pickle.dumps(program[1:]))
            store.write(key, pickle.dumps((serialize(program.executable), outline)))
    return program


def _compiled(signature: _Signature, in_axes: Axes, types: Any, suffix: str) -> _Program:
    structure: Any = None
    out_axes: Axes = ()

    def for_entry(*leaves: Any) -> list[Any]:
        nonlocal structure
        results, structure = jax.tree.flatten(_jitted(signature)(*leaves))
        return results

    def whole(*leaves: Any) -> list[Any]:
        nonlocal out_axes
        results, out_axes = vmapped(for_entry, leaves, in_axes)
        return results

    whole.__name__ = signature.function.__name__ + suffix
    arguments = [
        jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)
        for kind, sharding in types
    ]
    with is_for_cpu(on_cpu()):
        traced = jax.jit(whole).trace(*arguments)
    if len(traced.jaxpr.in_avals) > len(arguments):
        raise NotConcreteError  # A user's function has closed over something traced.
    options = compiler_options(traced.jaxpr.jaxpr, signature.structure)
    with _without_locations():
        lowered = traced.lower()
    return _Program(lowered.compile(options), structure, out_axes)


@contextlib.contextmanager
def _without_locations() -> Iterator[None]:
    """They would add a tenth to the time, and put the paths of the user's files in the program."""
    limit = jax.config.values[_LOCATIONS]
    jax.config.update(_LOCATIONS, 0)
    try:
        yield
    finally:
        jax.config.update(_LOCATIONS, limit)


def _loaded(key: bytes, content: bytes, types: Any) -> _Program:
    (code, in_tree, out_tree), outline = pickle.loads(content)
    sharding = next((sharding for _, sharding in types if sharding), None)
    sharding = sharding or jax.device_put(0).sharding
    devices = list(sharding.mesh.devices.flat if hasattr(sharding, "mesh") else sharding.device_set)
    where = {"backend": devices[0].client, "execution_devices": devices}
    # The loading stays in this thread, whose x64 setting decides the precision of constants.
    with _without_false_errors(), ThreadPoolExecutor(1) as pool:
        binding = b"lapack_" in code and pool.submit(_bind_lapack)
        executable = deserialize_and_load(code, in_tree, out_tree, **where)
    if binding:
        binding.result()
    return _Program(executable, *pickle.loads(store.masked(key, outline)))


@contextlib.contextmanager
def _without_false_errors() -> Iterator[None]:
    """With AVX-512, an older jaxlib logs that the host lacks `prefer-no-gather`, a mere preference.

    The key covers the processor's real features.
    """
    with contextlib.ExitStack() as stack:
        is_default = os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "1"
        is_default &= jax.config.values["jax_logging_level"] in (None, "NOTSET")
        if is_default and jax.__version_info__ < (0, 12):
            set_level = importlib.import_module("jaxlib.utils").absl_set_min_log_level
            stack.callback(set_level, 1)
            set_level(3)
        yield


@functools.cache
def _bind_lapack() -> None:
    """JAX looks up LAPACK's routines when it first lowers one, and a call before that crashes."""
    cholesky = jax.jit(functools.partial(jax.lax.linalg.cholesky, symmetrize_input=False))
    cholesky.trace(jax.ShapeDtypeStruct((2, 2), "float32")).lower(lowering_platforms=("cpu",))
