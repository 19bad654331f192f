"""A formula's comparisons and cuts, which are made of the columns as they came.

Once a column has been rounded, a value that lay on a boundary could fall on either side of it.
"""

import itertools
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np

from jaxsl.features.arithmetic import Number, evaluate
from jaxsl.features.syntax import Node
from jaxsl.runtime.tracing import is_traced


class Reader(Protocol):
    def numbers(self, name: str) -> Any:
        """With NaN for a gap."""

    def equals(self, name: str, level: str) -> np.ndarray:
        """1 where a factor has this level and 0 where it has another, with NaN for a gap."""


class Intervals(NamedTuple):
    """Each row's position among the `levels`, or -1 if it is in none."""

    codes: np.ndarray
    levels: list[str]


def derive(node: Node, reader: Reader) -> Any:
    """The numbers that an expression stands for, or a cut's `Intervals`."""
    while node.kind == "(" or (node.kind, node.value) == ("call", "I"):
        node = node.operands[0]
    if node.kind == "compare" and any(side.kind == "text" for side in node.operands):
        column, level = sorted(node.operands, key=lambda side: side.kind == "text")
        same = reader.equals(column.value, level.value[1:-1])
        return same if node.value == "==" else 1 - same
    if (node.kind, node.value) == ("call", "cut"):
        return _cut(node, derive(node.operands[0], reader))
    columns = {name: Number(reader.numbers(name), 0.0) for name in node.names()}
    with np.errstate(all="ignore"):
        return evaluate(node, columns, jnp if is_traced(columns) else np).whole


def _cut(node: Node, values: Any) -> Intervals:
    if is_traced(values):
        raise TypeError(f"{node} makes levels, so its column cannot be traced.")
    _, breaks, *is_closed_left = node.operands
    ends = np.array(breaks.numbers(), values.dtype)
    codes = np.searchsorted(ends, values, "right" if is_closed_left else "left") - 1
    pattern = "[{},{})" if is_closed_left else "({},{}]"
    levels = [pattern.format(*pair) for pair in itertools.pairwise(breaks.operands)]
    return Intervals(np.where(codes < len(levels), codes, -1), levels)
