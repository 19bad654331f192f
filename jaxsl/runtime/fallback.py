"""Fallbacks: careful methods that few data need, and that take most of the time to compile.

Wherever a result can be read, a verb first runs a program without them, in which whatever needed
one is NaN. Only then is the whole program compiled. Under `jit` there is only the whole program.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
from jax import Array

from jaxsl.runtime.batching import only_if
from jaxsl.runtime.chunks import where_needed
from jaxsl.runtime.concrete import is_staged
from jaxsl.runtime.contexts import fallbacks_left_out
from jaxsl.runtime.precision import nan_unless

T = TypeVar("T")


def fallbacks_are_left_out() -> bool:
    return fallbacks_left_out.value


def without_fallbacks() -> AbstractContextManager[None]:
    return fallbacks_left_out(True)


def with_fallbacks() -> AbstractContextManager[None]:
    """For code that would hide a NaN, or that runs after the result has been checked for one."""
    return fallbacks_left_out(False)


def fallback(is_needed: Array, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` where it `is_needed`, or NaN there if fallbacks are left out."""
    if fallbacks_are_left_out():
        return nan_unless(~is_needed, otherwise)
    return only_if(is_needed, compute, otherwise)


def fallback_for_entries(
    is_needed: Array, function: Callable[..., T], args: Any, otherwise: T
) -> T:
    """`fallback` for work that is costly to run too: a batch does it only for those in need."""
    if fallbacks_are_left_out():
        return nan_unless(~is_needed, otherwise)
    return where_needed(is_needed, function, args, otherwise)


def can_try_without_fallbacks() -> bool:
    # With jax_debug_nans, the NaN that asks for a fallback would raise.
    return not is_staged() and not jax.debug_nans.value


def fallbacks_on_demand(program: Callable[..., tuple[T, Array]], *args: Any) -> T:
    """Run a program that gives a result, and whether any entry of it `wants_fallback`.

    A caller that has left fallbacks out sees to them itself.
    """
    if can_try_without_fallbacks() and not fallbacks_are_left_out():
        with without_fallbacks():
            result, is_wanted = program(*args)
        if not is_wanted:
            return result
    return program(*args)[0]
