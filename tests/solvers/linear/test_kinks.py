"""Derivatives through fits whose minimum lies on kinks, against differences of peers' fits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import QuantileRegressor
from sklearn.svm import SVC

import jaxsl as sl
from jaxsl.losses import Absolute, Hinge, MulticlassHinge, Quantile
from tests.support import assert_close, column

STEP = 1e-5


@pytest.fixture
def rows(rng):
    X = rng.normal(size=(41, 3))
    return X, X @ [1.0, -0.5, 0.2] + rng.normal(size=41), rng.normal(size=X.shape)


def difference(function, step=STEP):
    return (function(step) - function(-step)) / (2 * step)


def slope(function):
    return jax.jvp(function, (0.0,), (1.0,))[1]


def flat(params):
    return jnp.append(params.intercept, params.coef)


@pytest.mark.slow
def test_a_hinge_moves_as_libsvm_does(rows, dtype):
    X, y, move = rows
    weights = np.linspace(0.5, 1.5, len(y))

    def inputs(t):
        return X + t * move, weights + t * move[:, 0], 0.05 + 0.1 * t

    def peer(t):
        moved, w, l2 = inputs(t)
        svc = SVC(kernel="linear", C=1 / (l2 * w.sum()), tol=1e-12).fit(moved, y > 0, w)
        return np.append(svc.intercept_, svc.coef_)

    def ours(t):
        moved, w, l2 = inputs(t)
        return flat(sl.fit(sl.Linear(Hinge(), l2=l2), moved, y > 0, sample_weight=w).params)

    # LIBSVM keeps its kernel matrix in float32, which a shorter step would magnify.
    assert_close(jax.jacrev(ours)(0.0), difference(peer, 1e-3), 2e-3, 2e-3)


@pytest.mark.slow
def test_a_quantile_moves_as_the_simplex_method_does(rows, dtype):
    X, y, move = rows

    def peer(t):
        simplex = QuantileRegressor(quantile=0.3, alpha=0, solver="highs-ds")
        simplex.fit(X + t * move, y + t * move[:, 1])
        return np.append(simplex.intercept_, simplex.coef_)

    def ours(t):
        return flat(sl.fit(sl.Linear(Quantile(0.3)), X + t * move, y + t * move[:, 1]).params)

    assert_close(jax.jacrev(ours)(0.0), difference(peer), 1e-4, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    "worst_rival", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["sum", "worst"]
)
def test_a_multiclass_hinge_matches_finite_differences(rows, worst_rival):
    X, y, move = rows
    labels = np.digitize(y, [-0.7, 0.7])

    def ours(t, solver=None):
        loss = MulticlassHinge(margin=1 + t, worst_rival=worst_rival)
        model = sl.Linear(loss, l2=0.05 + 0.1 * t, solver=solver)
        return sl.decision_function(sl.fit(model, X + t * move, labels), X[:5])

    single = slope(ours)
    with jax.enable_x64(True):
        expected = difference(lambda t: ours(t, sl.solvers.InteriorPoint(tol=1e-11)), 1e-4)
        assert_close(slope(ours), expected, double=1e-5)
    assert_close(single, expected, 1e-3)


@pytest.mark.slow
def test_second_derivatives_have_their_closed_form(dtype):
    """Two rows at -a and a lie on the margin, so the slope is 1 / a."""

    def coefficient(a):
        X = jnp.stack([-3.0, -a, a, 4.0])[:, None]
        return sl.fit(sl.Linear(Hinge(), l2=0.01), X, np.array([0, 0, 1, 1])).params.coef[0]

    assert_close(jax.hessian(coefficient)(0.5), 2 / 0.5**3)


@pytest.mark.slow
def test_a_median_follows_its_middle_row_and_is_nan_between_two(dtype):
    y = np.array([3.0, -1.0, 7.0, 0.5, 10.0, 4.0])

    def median(y, weight):
        model = sl.Linear(Absolute(), fit_intercept=False)
        return sl.fit(model, np.ones((6, 1)), y, sample_weight=weight).params.coef[0]

    weights = np.array([[1, 1, 1, 1, 1, 0], [1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 2.0]])
    odd, even, doubled = jax.vmap(jax.grad(median), (None, 0))(y, weights)
    assert_close(odd, np.eye(6)[0])
    assert np.isnan(even).all()
    assert_close(doubled, np.eye(6)[5])


@pytest.mark.parametrize(
    ("l2", "why"), [(0.0, "any wide enough slope"), (100.0, "any intercept near zero")]
)
def test_a_hinge_with_many_minimisers_has_nan_derivatives(l2, why):
    def total(X):
        return flat(sl.fit(sl.Linear(Hinge(), l2=l2), X, np.array([0, 0, 1, 1])).params).sum()

    value, gradient = jax.value_and_grad(total)(column(-2, -1, 1, 3))
    assert np.isfinite(value)
    assert np.isnan(gradient).all(), why


@pytest.mark.slow
def test_repeated_rows_move_the_fit_as_one_row_of_their_weight(rows):
    X, y, move = rows
    repeats = np.arange(len(y)) % 3 + 1
    index = np.repeat(np.arange(len(y)), repeats)
    model = sl.Linear(Hinge(), l2=0.05)
    repeated = slope(lambda t: flat(sl.fit(model, (X + t * move)[index], y[index] > 0).params))
    weighted = slope(
        lambda t: flat(sl.fit(model, X + t * move, y > 0, sample_weight=repeats).params)
    )
    assert_close(repeated, weighted, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "n_classes"),
    [(Hinge(), 2), pytest.param(MulticlassHinge(worst_rival=True), 5, marks=pytest.mark.slow)],
    ids=["two classes", "five"],
)
def test_every_head_of_a_few_shot_batch_converges_and_has_a_gradient(rng, loss, n_classes):
    y = np.tile(np.arange(n_classes), 5)
    X = np.tanh(rng.normal(size=(200, len(y), 16)) + rng.normal(size=(200, n_classes, 16))[:, y])

    def size(X):
        result = sl.fit(sl.Linear(loss, l2=0.1), X, y)
        return jnp.sum(result.params.coef**2), result.info.converged

    gradients, converged = jax.vmap(jax.grad(size, has_aux=True))(X)
    assert converged.all()
    assert np.isfinite(gradients).all()
