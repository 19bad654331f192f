import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.svm import LinearSVC

import jaxsl as sl
from jaxsl.losses import Absolute, Hinge, MulticlassHinge, Quantile, SquaredHinge
from tests.support import assert_close, coefficients, column

X, Y = column(0, 1, 2, 3), np.array([0, 1, 0, 1])


@pytest.mark.parametrize(
    ("loss", "score", "y", "value"),
    [
        (Absolute(), 1.0, -2.0, 3.0),
        (Quantile(0.25), 1.0, 3.0, 0.5),
        (Quantile(0.25), 3.0, 1.0, 1.5),
        (Hinge(), 2.0, 1.0, 0.0),
        (Hinge(margin=2.0), 0.5, -1.0, 2.5),
        (SquaredHinge(), 0.5, -1.0, 2.25),
        (MulticlassHinge(), [3.0, 1.0, 0.5, -2.0], 1, 3.5),
        (MulticlassHinge(worst_rival=True), [3.0, 1.0, 0.5, -2.0], 1, 3.0),
        (MulticlassHinge(worst_rival=True), [3.0, 1.0, 0.5, -2.0], 0, 0.0),
    ],
)
def test_values(loss, score, y, value):
    assert loss(jnp.asarray(score), y) == value


@pytest.mark.parametrize("hinge", [Hinge, SquaredHinge, MulticlassHinge])
def test_fit_refuses_a_margin_of_zero(hinge):
    for model in (sl.Linear(hinge(margin=0)), sl.OneVsOne(sl.Linear(hinge(margin=0)))):
        with pytest.raises(ValueError, match=r"margin must be positive.*Perceptron"):
            sl.fit(model, X, Y)


@pytest.mark.slow
def test_a_traced_margin_of_zero_is_invalid_alone():
    results = jax.vmap(lambda m: sl.fit(sl.Linear(Hinge(margin=m)), X, Y))(jnp.array([0.0, 1, 2]))
    assert results.info.status.tolist() == [sl.Status.INVALID_INPUT] + [sl.Status.CONVERGED] * 2
    assert np.isnan(results.params.coef[0])
    assert_close(results.info.objective[1:], [2 / 3, 4 / 3])


def test_objective_accepts_a_margin_of_zero():
    params = sl.LinearParams(np.array([1.0]), np.array(-1.5))
    assert sl.objective(sl.Linear(Hinge(margin=0)), params, X, Y) == 0.25


def test_a_quantile_must_be_a_fraction():
    with pytest.raises(ValueError, match="q must be between 0 and 1"):
        sl.fit(sl.Linear(Quantile(1.0)), X, Y)


def test_squared_hinge_matches_liblinear_and_has_a_minimum_when_separable(dtype, rng):
    X = rng.normal(size=(80, 3))
    y = X[:, 0] + rng.normal(size=80) > 0
    model = sl.Linear(SquaredHinge(), l2=1 / 80, fit_intercept=False)
    peer = LinearSVC(dual=False, fit_intercept=False, tol=1e-12).fit(X, y)
    assert_close(coefficients(sl.fit(model, X, y))[1:], peer.coef_[0], double=1e-6)
    separable = sl.fit(model.replace(l2=0), X, X[:, 0] > 0)
    assert separable.info.converged
    assert separable.info.objective < 1e-8
