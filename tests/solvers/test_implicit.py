import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsl as sl
from tests.support import assert_close, column


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "n_classes"), [(sl.ProbitRegression, 2), (sl.SoftmaxRegression, 3)]
)
def test_derivatives_in_weights_penalty_and_x_equal_finite_differences(
    dtype, rng, model, n_classes
):
    X, y = rng.normal(size=(30, 2)), rng.integers(0, n_classes, 30)
    inputs = [np.r_[0, 0, rng.random(28) + 0.5], np.array(0.05), X]
    X[1] = np.nan

    def slope(weight, l2, X):
        return sl.fit(model(l2=l2), X, y, sample_weight=weight).params.coef.ravel()[0]

    gradients = jax.jit(jax.grad(slope, (0, 1, 2)))(*inputs)
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    for argument, entry in [(0, 0), (0, 7), (1, ()), (2, (4, 1))]:

        def moved(step, argument=argument, entry=entry):
            changed = [array.copy() for array in inputs]
            changed[argument][entry] += step
            return float(slope(*changed))

        with jax.enable_x64(True):
            # One-sided, because a weight of zero cannot fall.
            difference = (4 * moved(1e-5) - moved(2e-5) - 3 * moved(0)) / 2e-5
        assert_close(gradients[argument][entry], difference, 1e-4, 1e-6, floor=0.01)


@pytest.mark.slow
def test_ridge_has_its_closed_form_second_derivative(dtype):
    def slope(l2):
        return sl.fit(sl.LinearRegression(l2=l2), column(-1, 1), [0, 6]).params.coef[0]

    assert_close(jax.jit(jax.hessian(slope))(1.0), 2 * 3 / (1 + 1) ** 3, 1e-5, 1e-12)


def test_a_fit_that_did_not_converge_has_no_believable_derivative():
    def slope(weight):
        return sl.fit(
            sl.LogisticRegression(), column(0, 1), [0, 1], sample_weight=weight
        ).params.coef[0]

    assert np.isnan(jax.jit(jax.grad(slope))(jnp.ones(2))).all()


@pytest.mark.slow
def test_forward_derivatives_in_y_and_a_loss_parameter_whatever_the_solver(dtype):
    # The last row is in the straight part, so the level is (0 + 1 + 2 + delta) / 3.
    def level(delta, y):
        model = sl.Linear(sl.losses.Huber(delta=delta), solver=sl.solvers.GradientDescent())
        return sl.fit(model, np.zeros((4, 1)), y).params.intercept

    slopes = jax.jit(jax.jacfwd(level, (0, 1)))(2.0, jnp.array([0.0, 1, 2, 50]))
    assert_close(np.hstack(slopes), [1 / 3, 1 / 3, 1 / 3, 1 / 3, 0], 1e-5, 1e-12)
