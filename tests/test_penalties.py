"""Each method of a penalty, against its `value`."""

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxsl.penalties.separable import ElasticNet, Lasso, Ridge
from tests.support import assert_close

seeds = given(st.integers(0, 2**16))


def example(seed):
    rng = np.random.default_rng(seed)
    l2, l1 = np.float32(rng.random((2, 6)) * (rng.random((2, 6)) < 0.7))
    x, step = np.float32(rng.normal(size=(2, 6, 2)))
    return ElasticNet(Ridge(l2), Lasso(l1)), x * (rng.random(x.shape) < 0.7), step


@seeds
def test_the_value_is_the_formula_in_any_units(seed):
    penalty, x, step = example(seed)
    desired = penalty.smooth.strength @ x**2 / 2 + penalty.lasso.strength @ np.abs(x)
    assert_close(penalty.value(x), desired.sum())
    units = np.exp(step[:, 0])
    assert_close(penalty.in_units(units).value(x / units[:, None]), desired.sum())
    assert_close(penalty.smooth_gradient(x), jax.grad(penalty.smooth_value)(x))


@seeds
def test_the_prox_is_where_the_least_subgradient_vanishes(seed):
    penalty, x, step = example(seed)
    lasso = penalty.nonsmooth
    z = lasso.prox(x, 0.5)
    assert_close(lasso.least_subgradient(z, (z - x) / 0.5), 0)
    for other in (z + step / 10, x):
        rise = (lasso.value(other) - lasso.value(z)) / 2
        assert rise + np.sum((other - x) ** 2 - (z - x) ** 2) / 2 >= -1e-6
    assert_close(lasso.rise(x, step), lasso.value(x + step) - lasso.value(x))
