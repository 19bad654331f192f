import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.linear_model import Ridge
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import jaxsl as sl
from jaxsl.features import RBF, Nystroem, Polynomial, RandomFourier, Standardize
from jaxsl.inputs.columns import as_columns
from tests.support import assert_close

RNG = np.random.default_rng(0)
X, QUERIES, Y = RNG.normal(size=(30, 3)), RNG.normal(size=(5, 3)), RNG.normal(size=30)
WEIGHT = RNG.integers(0, 3, 30)
RIDGE = sl.LinearRegression(l2=0.1)


def kernel(a, b, bandwidth):
    return np.exp(-cdist(a / bandwidth, b / bandwidth, "sqeuclidean") / 2)


def features(step, X, queries, weight=None, seed=0):
    """One transform alone, so that no model is compiled."""
    dtype, weight = np.dtype(jnp.zeros(0).dtype), np.ones(len(X)) if weight is None else weight
    shares, columns = jnp.asarray(weight / weight.sum(), dtype), as_columns(X, dtype, weight > 0)
    new = as_columns(queries, dtype, origin=np.asarray(columns.origin))

    def run(step, columns, new):
        return step.apply(step.learn(columns, shares, jax.random.key(seed)), new).dense()

    return np.asarray(jax.jit(run)(step, columns, new))


def test_standardize_matches_scikit_learn_in_any_units(dtype):
    def moved(rows):
        return np.c_[rows * [1e-25, 1e25, 1] + [0, 0, 1e6], np.full(len(rows), 0.1)]

    desired = StandardScaler().fit(X, sample_weight=WEIGHT).transform(QUERIES)
    assert_close(
        features(Standardize(), moved(X), moved(QUERIES), WEIGHT),
        np.c_[desired, np.zeros(5)],
        1e-5,
        1e-9,
    )


def test_polynomial_matches_scikit_learn(dtype):
    peer = PolynomialFeatures(3, include_bias=False).fit(X)
    assert_close(
        features(Polynomial(3), X + 5, QUERIES + 5), peer.transform(QUERIES + 5), 1e-6, 1e-14
    )
    assert Polynomial(3).names(("x0", "x1", "x2")) == tuple(peer.get_feature_names_out())
    assert_close(
        features(Polynomial(2, interactions=False), X, QUERIES),
        np.c_[QUERIES, QUERIES**2],
        1e-6,
        1e-14,
    )


def test_rbf_is_exact_far_from_the_origin(dtype):
    widths = np.array([0.5, 1, 2])
    assert_close(
        features(RBF(widths), X + 1e6, QUERIES + 1e6), kernel(QUERIES, X, widths), 1e-5, 1e-9
    )
    assert_close(
        features(RBF(2.0, centers=X[:4]), X, QUERIES), kernel(QUERIES, X[:4], 2), 1e-6, 1e-14
    )


def test_sampled_centres_are_distinct_live_rows_in_any_order(dtype):
    order = RNG.permutation(np.repeat(np.arange(30), WEIGHT))
    drawn = features(RBF(centers=8), X, X, WEIGHT)
    centers = drawn.argmax(axis=0)
    assert len(set(centers)) == 8
    assert (WEIGHT[centers] > 0).all()
    assert_close(features(RBF(centers=8), X[order], X), drawn, 1e-6, 1e-14)
    assert set(features(RBF(centers=8), X, X, WEIGHT, seed=1).argmax(axis=0)) != set(centers)


def test_inner_products_approximate_the_kernel(dtype):
    exact = features(Nystroem(30, bandwidth=1.5), X, X, WEIGHT)[WEIGHT > 0]
    live = X[WEIGHT > 0]
    assert_close(exact @ exact.T, kernel(live, live, 1.5), 1e-4, 1e-12)
    waves = features(RandomFourier(20_000, bandwidth=1.5), X + 1e6, X + 1e6)
    assert np.abs(waves @ waves.T - kernel(X, X, 1.5)).max() < 5 / np.sqrt(20_000)


@pytest.mark.slow
def test_the_kernel_model_and_its_derivative_in_the_bandwidth(dtype):
    def peer(bandwidth):
        return (
            Ridge(0.1 * 30)
            .fit(kernel(X, X, bandwidth), Y)
            .predict(kernel(QUERIES, X, bandwidth))[0]
        )

    def ours(bandwidth):
        return sl.predict(sl.fit(sl.Pipeline([RBF(bandwidth)], RIDGE), X, Y), QUERIES)[0]

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(ours)))(jnp.array([1.0, 2.0]))
    assert_close(values, [peer(1), peer(2)], 1e-5, 1e-12)
    assert_close(slopes, [(peer(b + 1e-5) - peer(b - 1e-5)) / 2e-5 for b in (1, 2)], 1e-5, 1e-8)


@pytest.mark.slow
def test_a_pipeline_chains_its_steps_and_names_its_terms(dtype):
    years = np.arange(2001.0, 2013)[:, None]
    y, model = (
        (years[:, 0] - 2006) ** 3,
        sl.Pipeline([Standardize(), Polynomial(3)], sl.LinearRegression()),
    )
    result = sl.fit(model, years, y)
    assert_close(sl.predict(result, years), y, 1e-6, 1e-14, floor=200)
    assert_close(sl.apply(model, result.params, years), y, 1e-6, 1e-14, floor=200)
    assert_close(
        sl.transform(result, years)[:, 0], (years[:, 0] - 2006.5) / years.std(), 1e-6, 1e-14
    )
    assert sl.inference.summary(result, years, y).names == ("intercept", "x0", "x0^2", "x0^3")


@pytest.mark.slow
def test_features_that_overflow_fail_the_fit():
    with pytest.warns(sl.ConvergenceWarning, match="NONFINITE"):
        result = sl.fit(sl.Pipeline([Polynomial(2)], RIDGE), X * 1e25, Y)
    assert np.isnan(result.params.coef).all()


@pytest.mark.parametrize(
    ("step", "shape", "message"),
    [
        (Polynomial(10), (10, 100), "would make 10 x 46,897,636,623,980 features"),
        (RBF(), (40_000, 1), "pass centers="),
        (Nystroem(5), (10, 2), "pass key="),
        (RBF(np.ones(3)), (10, 2), "bandwidth has 3 entries"),
    ],
)
def test_mistakes_and_limits_are_named(step, shape, message):
    with pytest.raises(ValueError, match=message):
        sl.fit(sl.Pipeline([step], RIDGE), np.zeros(shape), np.zeros(shape[0]))
