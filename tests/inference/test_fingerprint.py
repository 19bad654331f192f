"""A fit knows its own rows, whether NumPy or a program measured them."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsl as sl
from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.fingerprint import fingerprint, has_fingerprint, is_quick_on_host

in_program = jax.jit(fingerprint), jax.jit(has_fingerprint)


def rows(seed, scale=1.0, shift=0.0, is_weighted=True):
    rng = np.random.default_rng(seed)
    x, noise = rng.normal(size=(2, 500))
    weight = np.float32(rng.exponential(size=500) * (x > -2))
    X = np.float32(scale * (x + shift))[:, None]
    X[(weight == 0) & is_weighted] = np.nan
    columns, y = Columns(X, np.zeros(1, np.float32)), np.float32(x + noise)
    return Dataset(columns, y, None, weight if is_weighted else None, None, np.array(True))


def test_it_holds_the_weighted_mean_deviations():
    data = rows(0)
    live = data.weight > 0
    weight, y = data.weight[live].astype(float), data.y[live].astype(float)
    deviation = np.average(abs(y - np.average(y, weights=weight)), weights=weight)
    assert is_quick_on_host(data)
    for found in fingerprint(data), in_program[0](data):
        expected = live.sum(), weight.sum(), deviation
        np.testing.assert_allclose(np.asarray(found)[[0, 1, 4]], expected, rtol=1e-5)


@pytest.mark.parametrize("is_weighted", [False, True])
@given(st.integers(0, 2**16), st.integers(-42, 9), st.sampled_from([0, 1e3]))
def test_the_host_and_a_program_accept_each_others(is_weighted, seed, exponent, shift):
    data, other = (rows(seed + step, 10.0**exponent, shift, is_weighted) for step in (0, 1))
    assert has_fingerprint(data, in_program[0](data))
    assert in_program[1](data, fingerprint(data))
    assert exponent < -30 or not has_fingerprint(other, fingerprint(data))


@pytest.mark.parametrize("kind", ["precision", "sampling"])
@pytest.mark.parametrize("fit", [sl.fit, pytest.param(jax.jit(sl.fit), marks=pytest.mark.slow)])
def test_weights_that_underflow_are_the_fits_own(fit, kind, rng):
    X, y = rng.normal(size=(300, 2)), rng.normal(size=300)
    weight = np.geomspace(5e-44, 5, 300, dtype=np.float32)
    result = fit(sl.LinearRegression(), X, y, sample_weight=weight)
    found = sl.inference.summary(result, X, y, sample_weight=weight, weights=kind)
    assert np.isfinite(found.se).all()
