"""Arithmetic in about twice the working precision.

Every product here is exact, so it makes no difference whether the compiler fuses it with a sum.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.pytree import Pytree


class Doubled(Pytree):
    """The number `high + low`, where `high` is that sum rounded."""

    high: Array
    low: Array

    @staticmethod
    def of(high: Array, low: Array | None = None) -> "Doubled":
        """The exact sum of two numbers of any size (Knuth's two-sum)."""
        if low is None:
            return Doubled(high, jnp.zeros_like(high))
        total = high + low
        part = total - high
        return Doubled(total, (high - (total - part)) + (low - part))

    def __getitem__(self, index: object) -> "Doubled":
        return Doubled(self.high[index], self.low[index])

    def __neg__(self) -> "Doubled":
        return Doubled(-self.high, -self.low)

    def __add__(self, other: "Doubled") -> "Doubled":
        total = Doubled.of(self.high, other.high)
        return Doubled.of(total.high, total.low + (self.low + other.low))

    def __sub__(self, other: "Doubled") -> "Doubled":
        return self + -other

    def __mul__(self, other: "Doubled") -> "Doubled":
        a, a_rest = _split(self.high)
        b, b_rest = _split(other.high)
        middle = Doubled.of(a * b_rest, a_rest * b)
        small = a_rest * b_rest + (self.high * other.low + self.low * other.high)
        return Doubled.of(a * b) + Doubled(middle.high, middle.low + small)

    def sum(self, axis: int) -> "Doubled":
        def add(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
            total = Doubled(*a) + Doubled(*b)
            return total.high, total.low

        zero = jnp.zeros((), self.high.dtype)
        return Doubled(*lax.reduce((self.high, self.low), (zero, zero), add, (axis,)))


def _split(number: Array) -> tuple[Array, Array]:
    """Halve the digits by a bit mask: Dekker's arithmetic split does not survive compilation."""
    info = jnp.finfo(number.dtype)
    bits = lax.bitcast_convert_type(lax.stop_gradient(number), jnp.dtype(f"int{info.bits}"))
    leading = lax.bitcast_convert_type(bits & -(2 ** (info.nmant // 2 + 1)), number.dtype)
    return leading, number - leading
