import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import ElasticNet

import jaxsl as sl
from tests import tables
from tests.support import assert_close, by_precision, coefficients, expected

SEEDS = st.integers(0, 2**32 - 1)


def sparse_signal(seed, n_rows=60, n_columns=6):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_columns)) + rng.normal(size=(n_rows, 1))
    return X, X[:, 0] - X[:, 1] + rng.normal(size=n_rows)


def assert_optimal(model, result, X, y):
    """The optimality conditions, on the gradient of the public objective."""
    smooth = model.replace(l1=None)
    gradient = jax.jit(jax.grad(lambda p: sl.objective(smooth, p, X, y)))(result.params)
    coef, slope = np.asarray(result.params.coef), np.asarray(gradient.coef)
    assert 0 < np.count_nonzero(coef) < coef.size
    assert_close(slope[coef != 0], -model.l1 * np.sign(coef[coef != 0]), 3e-5)
    assert np.abs(slope[coef == 0]).max() <= model.l1 + by_precision(3e-5, 1e-8)
    assert_close(gradient.intercept, 0, 3e-5)


@pytest.mark.parametrize("name", ["prostate", "saheart"])
def test_one_vmap_gives_glmnets_path(dtype, name):
    if name == "prostate":
        X, y, *_ = tables.prostate()
        model, path = sl.LinearRegression, expected(name)["R"]["lasso"]["path"]
    else:
        X, y, _ = tables.saheart()
        X = (X - X.mean()) / X.std()
        model, path = sl.LogisticRegression, expected(name)["R"]["l1_logistic"]["path"]
    grid = jnp.array([point["lambda"] for point in path])
    results = sl.check(jax.vmap(lambda l1: sl.fit(model(l1=l1), X, y))(grid))
    found = np.column_stack([results.params.intercept, results.params.coef])
    reference = np.array([point["coef"] for point in path])
    assert_close(found, reference, 2e-5, 2e-6)
    np.testing.assert_array_equal(found == 0, reference == 0)


@pytest.mark.parametrize("shape", [(60, 6), (30, 400)], ids=["tall", "wide"])
@pytest.mark.parametrize(("l1", "l2"), [(0.3, 0.0), (0.01, 0.0), (0.05, 0.5)])
def test_the_elastic_net_matches_scikit_learn(dtype, shape, l1, l2):
    X, y = sparse_signal(0, *shape)
    peer = ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2), tol=1e-13, max_iter=10**6).fit(X, y)
    model = sl.LinearRegression(l1=np.full(shape[1], l1), l2=l2)
    result = sl.fit(model, X, y)
    assert_close(coefficients(result), np.r_[peer.intercept_, peer.coef_], 3e-4, 1e-7)
    np.testing.assert_array_equal(result.params.coef == 0, peer.coef_ == 0)
    assert_close(result.info.objective, sl.objective(model, result.params, X, y))


@given(SEEDS, st.integers(-10, 10))
def test_a_columns_units_go_with_its_penalty(dtype, seed, power):
    X, y = sparse_signal(seed)
    units = np.array([10.0**power, 1, -2, 1, 1, 1])
    plain = sl.fit(sl.LinearRegression(l1=np.full(6, 0.1)), X, y)
    moved = sl.fit(sl.LinearRegression(l1=0.1 * np.abs(units)), (X + 1e4) * units, y + 1e5)
    assert_close(moved.params.coef * units, plain.params.coef)


@pytest.mark.slow
def test_a_path_in_any_order_equals_single_fits_and_a_bad_penalty_fails_alone():
    X, y = sparse_signal(0, 30, 400)
    grid = np.outer([0.01, -1, 0.3, np.nan, 0.05], np.ones(400))
    results = jax.vmap(lambda l1: sl.fit(sl.LinearRegression(l1=l1), X, y))(grid)
    assert results.info.converged.tolist() == [True, False, True, False, True]
    for entry in (0, 2, 4):
        alone = sl.fit(sl.LinearRegression(l1=grid[entry]), X, y)
        assert_close(results.params.coef[entry], alone.params.coef, 3e-4)


def cauchy(score, y):
    return jnp.log1p((score - y) ** 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "response", "dtype"),
    [
        (sl.losses.Huber(delta=0.2), lambda y: y, np.float32),
        (cauchy, lambda y: y, np.float64),
        (sl.losses.Gamma(link="inverse"), lambda y: np.exp(y / 2), np.float64),
        (sl.losses.SquaredHinge(), lambda y: y > 0, np.float32),
        (sl.losses.Softmax(), lambda y: np.digitize(y, [-1, 0, 1]), np.float32),
    ],
    ids=["huber", "concave", "gamma", "squared hinge", "softmax"],
    indirect=["dtype"],
)
def test_any_smooth_loss_meets_the_conditions(loss, response, dtype):
    X, y = sparse_signal(1)
    model = sl.Linear(loss, l1=0.05)
    assert_optimal(model, sl.fit(model, X, response(y)), X, response(y))


def test_separation_needs_an_unpenalised_column():
    X, _ = sparse_signal(2)
    y, free_first = X[:, 0] > 0, np.array([0, 1, 1, 1, 1, 1]) / 100
    assert sl.fit(sl.LogisticRegression(l1=free_first[::-1]), X, y).info.converged
    with pytest.warns(sl.SeparationWarning):
        sl.fit(sl.LogisticRegression(l1=free_first), X, y)


@pytest.mark.slow
def test_derivatives_on_the_support_have_their_closed_form(dtype):
    X, y = sparse_signal(3)

    def coef(l1):
        return sl.fit(sl.LinearRegression(l1=l1), X, y).params.coef

    value, slope = jax.jvp(coef, (dtype(0.1),), (dtype(1),))
    support, closed_form = np.asarray(value) != 0, np.zeros(6)
    assert 1 < support.sum() < 6
    closed_form[support] = -np.linalg.solve(
        np.cov(X[:, support].T, bias=True), np.sign(value[support])
    )
    assert_close(slope, closed_form)


@pytest.mark.slow
def test_a_softmax_gradient_matches_finite_differences(float64):
    X, y = sparse_signal(4)

    @jax.jit
    @jax.value_and_grad
    def held_out(h):
        model = sl.SoftmaxRegression(l1=h[0], l2=h[1])
        result = sl.fit(
            model, X, np.digitize(y, [-1, 1]), sample_weight=jnp.ones(60).at[7].set(h[2])
        )
        return jnp.sum(sl.decision_function(result, -X[:3]) ** 2)

    h = np.array([0.03, 0.01, 1.0])
    differences = [(held_out(h + d)[0] - held_out(h - d)[0]) / 2e-6 for d in 1e-6 * np.eye(3)]
    assert_close(held_out(h)[1], differences, double=1e-5)


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (sl.LinearRegression(l1=-1), ValueError, "l1 must be finite and not negative"),
        (sl.LinearRegression(l1=[1, 2]), ValueError, "l1 has 2 entries"),
        (sl.LinearRegression(l1=1, solver=sl.solvers.LBFGS()), TypeError, "use Auto"),
        (sl.Linear(sl.losses.Absolute(), l1=1), TypeError, "l1 needs a smooth loss"),
    ],
)
def test_refusals(model, error, message):
    with pytest.raises(error, match=message):
        sl.fit(model, *sparse_signal(0))
