"""`jax.jit` for the verbs: at full precision, and quick to compile."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxsl.core.lines import Lines
from jaxsl.core.precision import full_precision
from jaxsl.core.tracing import is_eager

T = TypeVar("T")

# XLA's older CPU code generator, which later releases lack, takes half the time. Its code is as
# fast, except for the gathers of a sparse product.
_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ <= (0, 10, 2) else {}


def compiled(function: Callable[..., T], static: tuple[str, ...] = ()) -> Callable[..., T]:
    """Compile `function`, with the arguments named in `static` as structure."""
    precise = full_precision(function)
    # Only the outermost jit may have options.
    inner = jax.jit(precise, static_argnames=static)
    outermost = jax.jit(precise, static_argnames=static, compiler_options=_OPTIONS)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> T:
        has_options = is_eager() and not _holds_sparse(args)
        return (outermost if has_options else inner)(*args, **kwargs)

    return call


def compiled_with(*static: str) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """`compiled`, as a decorator that names the static arguments."""
    return functools.partial(compiled, static=static)


def compiled_for_each(function: Callable[[Any, Any], T]) -> Callable[[Any, Any], T]:
    """`function(shared, entry)`, compiled for a batch of entries and traced once for any size."""
    return compiled(jax.vmap(jax.jit(function), (None, 0)))


def _holds_sparse(tree: Any) -> bool:
    def is_lines(node: Any) -> bool:
        return isinstance(node, Lines)

    return any(map(is_lines, jax.tree.leaves(tree, is_lines)))
