import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import jaxsl as sl
from tests.real_data import mnist, vowel
from tests.support import assert_close, column, expected


def predicted(model, X, y, queries, **options):
    return sl.predict(sl.fit(model, X, y, **options), queries)


def test_vowel_has_the_errors_of_r(dtype):
    (X, y), (X_test, y_test) = vowel()
    errors = np.sum(predicted(sl.KNNClassifier(1), X, y, X_test) != y_test)
    assert errors == expected("vowel")["R"]["nn1"]["test_errors"]


@pytest.mark.slow
def test_mnist_has_the_errors_of_an_exact_search():
    (X, y), (X_test, y_test) = mnist()
    known = expected("mnist")["test_errors"]
    result = sl.fit(sl.KNNClassifier(3), X, y)
    nearest = y[np.asarray(sl.neighbors(result, X_test).index)]
    labels, split = nearest[:, 0], nearest[:, 0] != nearest[:, 1]
    assert np.sum(labels != y_test) == known["nn1"]
    labels[split] = sl.predict(result, X_test[split])
    assert np.sum(labels != y_test) == known["nn3_tie_to_nearest"]


@pytest.mark.parametrize(
    ("options", "peer_options"),
    [
        ({}, {}),
        ({"weights": "distance"}, {"weights": "distance"}),
        ({"weights": "kernel", "bandwidth": 0.5}, {"weights": lambda d: np.exp(-2 * d**2)}),
        ({"weights": "similarity"}, {"weights": lambda d: 1 / (1 + d)}),
        ({"weights": lambda d: d**-2}, {"weights": lambda d: d**-2}),
        (
            {"weights": "similarity", "distance": sl.distances.Cosine()},
            {"weights": lambda d: 1 - d, "metric": "cosine"},
        ),
    ],
)
def test_weighted_votes_equal_scikit_learn(options, peer_options, rng):
    X, y, queries = 1 + rng.random((50, 3)), rng.integers(3, size=50), 1 + rng.random((9, 3))
    found = sl.predict_proba(sl.fit(sl.KNNClassifier(5, **options), X, y), queries)
    peer = KNeighborsClassifier(5, **peer_options).fit(X, y)
    assert_close(found, peer.predict_proba(queries), 1e-5)


def test_several_responses_equal_scikit_learn(float64, rng):
    X, y, queries = rng.random((50, 3)), rng.normal(size=(50, 2)), rng.random((9, 3))
    peer = KNeighborsRegressor(4, weights="distance").fit(X, y)
    found = predicted(sl.KNNRegressor(4, weights="distance"), X, y, queries)
    assert_close(found, peer.predict(queries), double=1e-12)


@pytest.mark.parametrize("far", ["far", "zfar"])
def test_a_tied_vote_goes_to_the_nearest(far):
    result = sl.fit(sl.KNNClassifier(2), column(1, 5), ["near", far])
    assert sl.predict(result, [[0.0]]).tolist() == ["near"]
    shares = sl.predict_proba(result, [[0.0]])
    assert_close(shares, [[0.5, 0.5]], 1e-6)
    assert result.classes[shares.argmax()] == "near"


def test_a_tie_passes_over_a_nearer_class_that_lost():
    assert predicted(sl.KNNClassifier(5), column(1, 2, 3, 4, 5), [0, 2, 1, 1, 2], [[0.0]]) == 2


def test_of_equidistant_rows_the_earliest_is_nearest():
    X = column(-1, 1, 1, -1)
    assert predicted(sl.KNNClassifier(1), X, [0, 1, 1, 1], [[0.0]]) == 0
    assert predicted(sl.KNNClassifier(1), X, [1, 1, 1, 0], [[0.0]]) == 1


def test_duplicates():
    model = sl.KNNRegressor(3, weights="distance")
    assert predicted(model, column(2, 2, 7), [1, 3, 50], [[2.0]]) == 2
    found = sl.neighbors(sl.fit(sl.KNNRegressor(1), column(2, 2, 2, 7), np.zeros(4)))
    assert found.index.ravel().tolist() == [1, 0, 0, 0]
    assert found.distance.ravel().tolist() == [0, 0, 0, 5]


def test_a_sample_weight_scales_the_vote():
    X, y = column(0, 1, 2, 9), [10, 20, 40, 80]
    assert predicted(sl.KNNRegressor(2), X, y, [[0.0]], sample_weight=[1, 0, 3, 9]) == 32.5


def test_a_kernel_that_underflows_everywhere_leaves_the_nearest_row():
    model = sl.KNNRegressor(3, weights="kernel", bandwidth=0.2)
    assert predicted(model, column(0, 1, 2), [1, 3, 5], [[100.0]]) == 5


def test_a_query_with_nan_spoils_only_itself():
    result = sl.fit(sl.KNNClassifier(2), column(1, 5), [0, 1])
    assert sl.predict_index(result, column(np.nan, 6, np.inf)).tolist() == [-1, 1, -1]
    assert sl.neighbors(result, column(np.nan, 6, np.inf)).index[:, 0].tolist() == [-1, 1, -1]


def test_a_shortlist_is_drawn_by_euclidean_distance_and_ranked_by_the_given_one(rng):
    X, y, queries = rng.normal(size=(50, 3)), rng.integers(2, size=50), rng.normal(size=(9, 3))
    y[X[:, 0] > 0] = 1
    model = sl.KNNClassifier(3, distance=lambda a, b: jnp.abs(a - b)[0], shortlist=6)
    result = sl.fit(model, X, y)
    moves = X[None] - queries[:, None]
    shortlists = np.linalg.norm(moves, axis=2).argsort(axis=1)[:, :6]
    order = np.take_along_axis(np.abs(moves[..., 0]), shortlists, 1).argsort(axis=1)
    best = np.take_along_axis(shortlists, order[:, :3], 1)
    assert sl.neighbors(result, queries).index.tolist() == best.tolist()
    assert 0 < np.sum(np.ptp(y[shortlists], axis=1) == 0) < 9
    assert_close(sl.predict_proba(result, queries)[:, 1], y[best].mean(axis=1), 1e-6)


def test_derivatives_pass_through_the_distances(float64, rng):
    X, y, queries = rng.normal(size=(50, 3)), rng.normal(size=50), rng.normal(size=(9, 3))
    queries[0] = X[0]

    def total(point):
        distance = sl.distances.Minkowski(point[0])
        model = sl.KNNRegressor(4, distance=distance, weights="kernel", bandwidth=point[1])
        return predicted(model, X * point[2], y, queries * point[2]).sum()

    point, both = np.array([2.0, 0.7, 1.0]), jax.jit(jax.value_and_grad(total))
    differences = [(both(point + h)[0] - both(point - h)[0]) / 2e-6 for h in 1e-6 * np.eye(3)]
    assert_close(both(point)[1], differences, double=1e-6)


def test_k_above_the_number_of_rows_is_refused():
    X, y = column(0, 1, 2), [1, 3, 5]
    with pytest.raises(ValueError, match="takes 4 training rows, and there are 3"):
        sl.fit(sl.KNNRegressor(4), X, y)
    with pytest.raises(ValueError, match="k is 3, but only 2 rows"):
        sl.fit(sl.KNNRegressor(3), X, y, sample_weight=[1, 0, 1])
    traced = jax.jit(lambda w: sl.fit(sl.KNNRegressor(3), X, y, sample_weight=w))(jnp.arange(3.0))
    assert traced.info.status == sl.Status.INVALID_INPUT
    with pytest.raises(ValueError, match="takes 4 training rows"):
        sl.neighbors(sl.fit(sl.KNNRegressor(3), X, y))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k must be at least 1"),
        ({"weights": "inverse"}, "weights must be one of"),
        ({"weights": "kernel"}, "go together"),
        ({"distance": "cosine"}, "distance must be an instance"),
        ({"shortlist": 4}, "shortlist must be at least 5"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sl.KNNClassifier(**options)


@pytest.mark.parametrize(
    "distance", [sl.distances.Euclidean(), sl.distances.Minkowski(2.0)], ids=str
)
def test_a_kernel_has_its_curvature_at_zero_distance(dtype, distance):
    model = sl.KNNRegressor(2, distance=distance, weights="kernel", bandwidth=1.0)
    result = sl.fit(model, [[0.0], [1.0]], [0.0, 1.0])
    found = jax.grad(jax.grad(lambda q: sl.predict(result, q.reshape(1, 1))[0]))(0.0)
    p = 1 / (1 + np.exp(0.5))  # The prediction is sigmoid(q - 1/2).
    assert_close(found, p * (1 - p) * (1 - 2 * p), floor=0)
