"""Each loss, with its first two derivatives, against 60-digit arithmetic."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import jaxsl as sl
from tests.support import assert_close

MARGINS = [-100, -20, -6.5, -3.1, -2.9, -1, 0, 0.5, 5, 8]


def derivatives(function, points):
    slope = jax.grad(function)
    return jax.jit(jax.vmap(lambda z: (function(z), slope(z), jax.grad(slope)(z))))(
        jnp.array(points, float)
    )


def exact(function, points):
    with mpmath.workdps(60):
        return np.array([list(mpmath.diffs(function, z, 2)) for z in points], float).T


@pytest.mark.parametrize(
    ("loss", "formula", "points"),
    [
        (sl.losses.Logistic(), lambda z: mpmath.log1p(mpmath.exp(-z)), [*MARGINS[1:], 15, 60]),
        (sl.losses.Probit(), lambda z: -mpmath.log(mpmath.ncdf(z)), MARGINS),
    ],
    ids=["logistic", "probit"],
)
def test_binary_losses_keep_their_digits_in_the_tails(dtype, loss, formula, points):
    actual = derivatives(lambda z: loss(z, 1.0), points)
    assert_close(actual, exact(formula, points), 2e-5, 1e-11, floor=0)


def tweedie(z, y, p=1.5):
    return (
        y ** (2 - p) / ((1 - p) * (2 - p))
        - y * mpmath.exp((1 - p) * z) / (1 - p)
        + mpmath.exp((2 - p) * z) / (2 - p)
    )


@pytest.mark.parametrize(
    ("loss", "y", "formula", "points"),
    [
        (
            sl.losses.Binomial(link="cloglog"),
            1,
            lambda z: -mpmath.log(-mpmath.expm1(-mpmath.exp(z))),
            [-60, -9, -2.4, -2.2, 0, 2],
        ),
        (
            sl.losses.Poisson(),
            2**20,
            lambda z: mpmath.exp(z) - 2**20 * (1 + z - 20 * mpmath.log(2)),
            [12, 13, 15],
        ),
        (sl.losses.Tweedie(), 0, lambda z: tweedie(z, 0), [-50, 0, 20]),
        (sl.losses.Tweedie(), 1, lambda z: tweedie(z, 1), [-3, 2**-7, 5]),
    ],
    ids=["cloglog", "poisson", "tweedie at zero", "tweedie"],
)
def test_families_keep_their_digits(dtype, loss, y, formula, points):
    actual = derivatives(lambda z: loss(z, jnp.array(y, float)), points)
    assert_close(actual, exact(formula, points), 5e-5, 1e-11, floor=0)


def test_softmax_keeps_the_gradient_of_a_confident_row(dtype):
    points = [-5, 0, 3, 30]
    actual = derivatives(lambda z: sl.losses.Softmax()(jnp.array([z, 0, 1]), 0), points)
    desired = exact(lambda z: mpmath.log1p((1 + mpmath.e) * mpmath.exp(-z)), points)
    assert_close(actual, desired, 1e-5, 1e-13, floor=0)


def test_huber_is_quadratic_and_then_straight(dtype):
    actual = derivatives(lambda z: sl.losses.Huber(delta=2.0)(z, 1.0), [0, 6, -1e30])
    assert_close(actual, [[0.5, 8, 2e30], [-1, 2, -2], [1, 0, 0]], 1e-6, 1e-15)
