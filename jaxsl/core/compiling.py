"""`jax.jit` for the verbs: at full precision, and quick to compile."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
from jax.extend.core import get_opaque_trace_state

from jaxsl.core.precision import full_precision

P = ParamSpec("P")
T = TypeVar("T")

# XLA's older CPU code generator takes half the time, for code as fast. Later releases lack it.
_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ <= (0, 10, 2) else {}

with jax.ensure_compile_time_eval():
    _NO_TRANSFORM = get_opaque_trace_state()


def is_eager() -> bool:
    """Whether the caller is outside every `jit`, `vmap` and `grad`."""
    return bool(get_opaque_trace_state() == _NO_TRANSFORM)


def compiled(function: Callable[P, T], static: tuple[str, ...] = ()) -> Callable[P, T]:
    """Compile `function`, with the arguments named in `static` as structure."""
    precise = full_precision(function)
    # Only the outermost jit may have options.
    inner = jax.jit(precise, static_argnames=static)
    outermost = jax.jit(precise, static_argnames=static, compiler_options=_OPTIONS)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return (outermost if is_eager() else inner)(*args, **kwargs)

    return call


def compiled_with(*static: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`compiled`, as a decorator that names the static arguments."""
    return functools.partial(compiled, static=static)
