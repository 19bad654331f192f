"""Working out a formula's expressions, such as `log(x)` and `I(year - 2000)`."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxsl.features.syntax import FUNCTIONS, Node
from jaxsl.runtime.tracing import is_traced
from jaxsl.runtime.zeros import keeping_zeros

_ELEMENTWISE = {
    "pmin": "minimum",
    "pmax": "maximum",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
    "==": "equal",
    "!=": "not_equal",
}


class Number(NamedTuple):
    """`values + origin`, kept apart through sums and products so that they keep their digits.

    A constant has no `values`.
    """

    values: Any
    origin: Any

    @property
    def whole(self) -> Any:
        return self.origin if self.values is None else self.values + self.origin


def evaluate(node: Node, columns: Mapping[str, Number], backend: Any) -> Number:
    """`backend` is NumPy or `jax.numpy`."""
    if node.kind == "name":
        return columns[node.value]
    if node.kind == "number":
        return Number(None, float(node.value))
    operands = [evaluate(operand, columns, backend) for operand in node.operands]
    first = operands[0]
    if node.kind == "+":
        varying = [operand.values for operand in operands if operand.values is not None]
        return Number(sum(varying) if varying else None, sum(each.origin for each in operands))
    if node.kind == "-":
        return _product(first, Number(None, -1.0))
    if node.kind == "/":
        operands[1:] = [_mapped(backend.reciprocal, divisor) for divisor in operands[1:]]
    if node.kind in ("*", "/"):
        return functools.reduce(_product, operands)
    if node.kind == "^":
        return _power(first, operands[1], backend)
    if node.kind == "compare":
        a, b = (operand.whole for operand in operands)
        holds = getattr(backend, _ELEMENTWISE[node.value])(a, b)
        return Number(backend.where(backend.isnan(a) | backend.isnan(b), backend.nan, holds), 0.0)
    if node.value in _ELEMENTWISE:
        return _extreme(getattr(backend, _ELEMENTWISE[node.value]), operands)
    return _mapped(getattr(backend, node.value), first) if node.value in FUNCTIONS else first


def _extreme(function: Any, operands: list[Number]) -> Number:
    """Measured from the origin of a column among them, whose digits it keeps."""
    origin = next((each.origin for each in operands if each.values is not None), None)
    if origin is None:
        return Number(None, functools.reduce(function, (each.origin for each in operands)))
    moved = (Number(each.values, each.origin - origin).whole for each in operands)
    return Number(functools.reduce(function, moved), origin)


def _product(a: Number, b: Number) -> Number:
    if a.values is None:
        return Number(None if b.values is None else a.origin * b.values, a.origin * b.origin)
    values = a.values * b.whole + (0 if b.values is None else a.origin * b.values)
    return Number(values, a.origin * b.origin)


def _power(base: Number, exponent: Number, backend: Any) -> Number:
    if exponent.values is not None:
        return Number(backend.power(base.whole, exponent.whole), 0.0)
    if isinstance(exponent.origin, float) and exponent.origin in (2, 3, 4):
        return functools.reduce(_product, [base] * int(exponent.origin))
    return _mapped(lambda whole: backend.power(whole, exponent.origin), base)


def _mapped(function: Any, number: Number) -> Number:
    # The root of a column at zero must not spoil the derivatives in other columns.
    result = (
        keeping_zeros(function, number.whole)
        if is_traced(number.values)
        else function(number.whole)
    )
    return Number(None, result) if number.values is None else Number(result, 0.0)
