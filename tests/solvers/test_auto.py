"""The choice of method."""

import jax
import numpy as np
import pytest

import jaxsl as sl
from jaxsl.solvers import auto
from tests.routes import chosen_for
from tests.support import count_compilations

HINGE = sl.Linear(sl.losses.Hinge(), l2=0.1)


@pytest.mark.parametrize(
    ("model", "shape", "is_eager", "first"),
    [
        (sl.LinearRegression(), (1000, 10), False, auto.least_squares),
        (sl.LogisticRegression(), (1000, 10), False, auto.quick_newton),
        (sl.LogisticRegression(), (40_000, 12), True, auto.quick_newton),
        (sl.LogisticRegression(), (40_000, 12), False, auto.sampled_lbfgs_until_in_doubt),
        (sl.LogisticRegression(), (524_288, 128), True, auto.sampled_lbfgs_until_in_doubt),
        (sl.LogisticRegression(), (200, 3000), False, auto.matrix_free_newton),
        (HINGE, (1000, 10), False, auto.interior_point),
        (HINGE, (200, 5000), False, auto.augmented_lagrangian),
    ],
)
def test_shapes_alone_decide_the_method(model, shape, is_eager, first):
    X = jax.ShapeDtypeStruct(shape, np.float32)
    y = jax.ShapeDtypeStruct(shape[:1], np.float32)
    assert chosen_for(model, X, y, is_eager=is_eager).first is first


def test_auto_is_the_default_to_the_last_bit_and_program(rng):
    X = rng.normal(size=(200, 3))
    y = X[:, 0] + rng.logistic(size=200) > 0
    default = sl.fit(sl.LogisticRegression(), X, y)
    with count_compilations() as compiled:
        named = sl.fit(sl.LogisticRegression(solver=sl.solvers.Auto()), X, y)
    assert len(compiled) <= 1
    np.testing.assert_array_equal(named.params.coef, default.params.coef)
    assert named.info.n_iter == default.info.n_iter
