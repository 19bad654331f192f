from fractions import Fraction

import jax
import numpy as np

from jaxsl.linalg.doubled import Doubled


def test_a_compiled_dot_product_survives_cancellation(dtype, rng):
    a, b = rng.normal(size=(2, 1000)).astype(dtype)
    a, b = np.r_[a, a, 1].astype(dtype), np.r_[b, -b * (1 + np.finfo(dtype).eps), 0].astype(dtype)
    total = jax.jit(lambda a, b: (Doubled.of(a) * Doubled.of(b)).sum(axis=0))(a, b)
    exact = sum(Fraction(float(x)) * Fraction(float(y)) for x, y in zip(a, b, strict=True))
    assert abs(float(total.high) - exact) < 1000 * np.finfo(dtype).eps ** 2 < abs(exact)
