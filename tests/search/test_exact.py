"""Sizes here are large enough for the screened search, and do not divide into its blocks."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import jaxsl as sl
from jaxsl.distances import Cosine, Euclidean, Mahalanobis, Minkowski
from tests.support import assert_close

N_ROWS, N_QUERIES, K = 5003, 211, 4


def search(X, queries, distance=Euclidean(), weight=None):  # noqa: B008
    weight = np.ones(len(X)) if weight is None else weight
    result = sl.fit(
        sl.KNNRegressor(K, distance=distance), X, np.zeros(len(X)), sample_weight=weight
    )
    return sl.neighbors(result, queries)


def assert_exact(found, distances):
    assert_close(found.distance, np.sort(distances)[:, :K], 1e-5, 1e-10, floor=1e-9)
    measured = np.take_along_axis(distances, np.asarray(found.index), axis=1)
    assert_close(measured, np.sort(distances)[:, :K], 1e-6, 1e-12, floor=0)
    assert (np.diff(np.sort(found.index)) > 0).all()


@pytest.mark.slow
@settings(max_examples=12)
@given(
    seed=st.integers(0, 99),
    origin=st.sampled_from([0, 1e3, 1e5]),
    gap=st.sampled_from([0, 30, 1e4]),
    unit=st.sampled_from([1e-9, 1, 1e9]),
)
def test_float32_search_is_exact_far_from_the_origin_and_in_distant_clusters(
    seed, origin, gap, unit
):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(N_ROWS + N_QUERIES, 5))
    points += origin + gap * rng.integers(3, size=(len(points), 1))
    queries, X = np.split((unit * points).astype(np.float32), [N_QUERIES])
    assert_exact(search(X, queries), cdist(queries, X))


def test_float64_search_is_exact_where_float32_would_have_no_digits(float64, rng):
    points = rng.normal(size=(N_ROWS + N_QUERIES, 5)) + 1e9 * rng.integers(
        2, size=(N_ROWS + N_QUERIES, 1)
    )
    queries, X = np.split(points, [N_QUERIES])
    assert_exact(search(X, queries), cdist(queries, X))


@pytest.mark.parametrize(
    ("distance", "options"),
    [
        (Cosine(), {"metric": "cosine"}),
        (Mahalanobis(), {"metric": "mahalanobis"}),
        (Minkowski(1), {"metric": "cityblock"}),
        (Minkowski(3), {"metric": "minkowski", "p": 3}),
        (Minkowski(np.inf), {"metric": "chebyshev"}),
        (lambda a, b: jnp.sum((a - b) ** 2), {"metric": "sqeuclidean"}),
    ],
)
def test_every_distance_finds_scipys_neighbours_among_the_live_rows(distance, options, rng):
    points = rng.normal(size=(N_ROWS + N_QUERIES, 5)) @ (np.eye(5) + 0.3)
    queries, X = np.split(points.astype(np.float32), [N_QUERIES])
    live = rng.random(N_ROWS) < 0.7
    if options["metric"] == "mahalanobis":
        options = options | {"VI": np.linalg.inv(np.cov(X[live].T))}
    distances = np.where(live, cdist(queries, X, **options), np.inf)
    X[np.flatnonzero(~live)[:3], 0] = np.nan, np.inf, 1e30
    assert_exact(search(X, queries, distance, live), distances)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0, 0.3, 3], ids=["flat", "nearly flat", "round"])
def test_wide_rows_are_searched_exactly_however_much_lies_off_their_main_axes(noise, rng):
    centres = rng.normal(size=(N_ROWS + 800, 6))
    # In a crowd, rows differ only in what a projection leaves out.
    centres[::7] = centres[0]
    points = centres @ rng.normal(size=(6, 200)) + noise * rng.normal(size=(len(centres), 200))
    queries, X = np.split(points.astype(np.float32) + 50, [800])
    live = rng.random(N_ROWS) < 0.9
    distances = np.where(live, cdist(queries, X), np.inf)
    X[np.flatnonzero(~live)[:2], 0] = np.nan, 1e30
    assert_exact(search(X, queries, weight=live), distances)


def test_among_many_ties_the_earliest_rows_are_found(rng):
    X, queries = (rng.integers(3, size=(n, 5)).astype(np.float32) for n in (N_ROWS, N_QUERIES))
    earliest = cdist(queries, X).argsort(axis=1, kind="stable")[:, :K]
    assert search(X, queries).index.tolist() == earliest.tolist()


def test_a_batch_of_weights_equals_a_loop(rng):
    X, queries = (rng.normal(size=(n, 5)).astype(np.float32) for n in (N_ROWS, N_QUERIES))
    weights = np.stack([np.ones(N_ROWS), np.arange(N_ROWS) > N_ROWS - 6])
    batch = jax.vmap(lambda weight: search(X, queries, weight=weight).index)(weights)
    assert batch.tolist() == [search(X, queries, weight=w).index.tolist() for w in weights]


@pytest.mark.parametrize("n_queries", [1, 70_000])
def test_cancellation(n_queries):
    X = np.array([[20003, 20000], [20002, 20000], [20000.5, 20000]], np.float32)
    result = sl.fit(sl.KNNRegressor(3), X, np.zeros(3))
    found = sl.neighbors(result, np.full((n_queries, 2), 20000, np.float32))
    assert (np.asarray(found.index) == [2, 1, 0]).all()
    assert (np.asarray(found.distance) ** 2 == [0.25, 4, 9]).all()


def test_float64_rows_keep_their_digits_with_x64_off():
    result = sl.fit(sl.KNNRegressor(1), 1.7e9 + np.arange(60.0)[:, None], np.arange(60))
    assert sl.predict(result, 1.7e9 + np.array([[7.2], [41.9]])).tolist() == [7, 42]


@pytest.mark.parametrize("distance", [Euclidean(), Minkowski(1)])
def test_memory_does_not_grow_with_rows_times_queries_and_no_distances_are_sorted(distance):
    def predict(X, y, queries):
        return sl.predict(sl.fit(sl.KNNRegressor(K, distance=distance), X, y), queries)

    shapes = [jax.ShapeDtypeStruct(s, np.float32) for s in ((200_000, 8), (200_000,), (200_000, 8))]
    program = jax.jit(predict).lower(*shapes).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2e8
    assert not re.search(r"= \(f32.* sort\(", program.as_text())
