"""Names, numbers and models as short text that fits on one line."""

import dataclasses
import numbers
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxsl.core.modules import is_module
from jaxsl.core.pytree import Pytree, fields_of
from jaxsl.penalties.evidence import Evidence

_MAX_ITEMS = 4


def printable(value: Any) -> str:
    """With newlines, tabs and other control characters spelled out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def shortened(text: str, limit: int) -> str:
    """Cut in the middle, since long names tend to differ at their ends."""
    half = (limit - 3) // 2
    return text if len(text) <= limit else f"{text[:half]}...{text[-half:]}"


def listed(items: Iterable[str], limit: int = _MAX_ITEMS) -> str:
    every = list(items)
    return ", ".join([*every[:limit], "..."] if len(every) > limit else every)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def describe(value: Any) -> str:
    """A model or a hyperparameter as one would write it, less whatever is at its default."""
    if isinstance(value, Evidence) and value.by is None:
        return repr("evidence")
    if isinstance(value, Pytree):
        return f"{type(value).__name__}({', '.join(_arguments(value))})"
    if is_module(value):
        return type(value).__name__
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        is_small = value.size <= _MAX_ITEMS
        return describe(np.asarray(value).tolist()) if is_small else f"<array {value.shape}>"
    if isinstance(value, list | tuple):
        return f"[{listed(map(describe, value))}]"
    if isinstance(value, dict):
        return f"{{{listed(f'{name!r}: {describe(item)}' for name, item in value.items())}}}"
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        return f"{value:.5g}"
    function = getattr(value, "func", value)
    return "..." if value is ... else getattr(function, "__name__", None) or repr(value)


def _arguments(node: Pytree) -> Iterable[str]:
    for field in fields_of(node):
        if field.repr and not field.name.startswith("_"):
            text = describe(getattr(node, field.name))
            if field.default is dataclasses.MISSING or text != describe(field.default):
                yield f"{field.name}={text}"
