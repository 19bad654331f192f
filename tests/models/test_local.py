import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import PolynomialFeatures

import jaxsl as sl
from tests.support import assert_close, column, expected, read_csv


def smooth(X, y, queries, sample_weight=None, **options):
    result = sl.fit(sl.LocalRegression(**options), X, y, sample_weight=sample_weight)
    return sl.predict(result, queries)


def surface(seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(60, 2))
    return X, np.sin(X[:, 0]) * X[:, 1] + rng.normal(size=60) / 5, rng.normal(size=(7, 2))


def weighted_polynomial(X, y, query, weight, degree):
    terms = PolynomialFeatures(degree).fit_transform(X - query) * np.sqrt(weight)[:, None]
    return np.linalg.lstsq(terms, y * np.sqrt(weight))[0][0]


@pytest.mark.parametrize("case", range(8))
def test_cars_equals_the_exact_loess_of_r(case, dtype):
    cars, known = read_csv("cars/cars.csv"), expected("cars")["R"]
    loess, X = known["loess"][case], cars[["speed"]].to_numpy(float)
    found = smooth(
        X,
        cars["dist"],
        np.vstack([X, column(*known["at"])]),
        span=loess["span"],
        degree=loess["degree"],
        robust_iterations=3 * (loess["family"] == "symmetric"),
    )
    assert_close(found, loess["fitted"] + loess["predicted"], 1e-5, 1e-11)


@pytest.mark.parametrize("degree", [0, 1, 2])
def test_a_gaussian_kernel_is_weighted_least_squares(degree):
    X, y, queries = surface()
    bandwidth = np.array([0.5, 0.8])
    kernels = np.exp(-np.sum(((X - queries[:, None]) / bandwidth) ** 2, axis=2) / 2)
    answers = [weighted_polynomial(X, y, *at, degree) for at in zip(queries, kernels, strict=True)]
    assert_close(smooth(X, y, queries, bandwidth=bandwidth, degree=degree), answers, 1e-5)


@pytest.mark.parametrize("normalize", [True, False])
def test_a_span_measures_inputs_in_their_trimmed_deviations(normalize):
    X, y, queries = surface()
    X[:, 1] *= 3
    scale = np.sort(X, axis=0)[6:-6].std(axis=0, ddof=1) if normalize else 1
    distances = np.linalg.norm((X - queries[:, None]) / scale, axis=2)
    kernels = np.maximum(1 - (distances / np.sort(distances)[:, [32]]) ** 3, 0) ** 3
    answers = [weighted_polynomial(X, y, *at, 2) for at in zip(queries, kernels, strict=True)]
    assert_close(
        smooth(X, y, queries, span=0.55, degree=2, normalize=normalize), answers, 1e-5, 1e-11
    )


@given(
    seed=st.integers(0, 99),
    powers=st.lists(st.integers(-25, 25), min_size=2, max_size=2),
    origin=st.sampled_from([0, 1e3, 1e5]),
)
def test_units_origins_and_row_order_change_no_span(seed, powers, origin):
    X, y, queries = surface(seed)
    moved, moved_queries = ((rows + origin) * 10.0 ** np.array(powers) for rows in (X, queries))
    found = smooth(moved[::-1], y[::-1], moved_queries, span=0.55, degree=2)
    assert_close(found, smooth(X, y, queries, span=0.55, degree=2), 1e-4)


@pytest.mark.slow
def test_weights_are_repeated_rows_in_robust_iterations_too(rng):
    X, y, queries = surface()
    counts = rng.multinomial(60, np.full(60, 1 / 60))
    rows, options = np.repeat(np.arange(60), counts), {"span": 0.7, "robust_iterations": 2}
    repeated = smooth(X[rows], y[rows], queries, np.ones(60), **options)
    X[counts == 0], y[counts == 0] = np.nan, np.nan
    assert_close(smooth(X, y, queries, counts, **options), repeated, 1e-4)


@pytest.mark.slow
def test_robust_iterations_ignore_an_outlier_among_exact_values():
    X = np.arange(30.0)[:, None]
    y = np.where(X[:, 0] == 11, 500, 0.3 * X[:, 0])
    assert_close(smooth(X, y, X, span=0.8, robust_iterations=3), 0.3 * X[:, 0], 1e-4)


@pytest.mark.parametrize(("degree", "answer"), [(0, 5), (1, 21)])
def test_weights_that_all_underflow_still_give_the_limit(degree, answer, dtype):
    queries = np.r_[10, np.geomspace(11, 1e5, 20)]
    found = smooth(column(0, 1, 2), [1, 3, 5], queries[:, None], bandwidth=0.2, degree=degree)
    assert_close(found, answer + 2 * degree * (queries - 10), 1e-5, 1e-12)


@pytest.mark.slow
def test_too_little_support_lowers_the_degree():
    X, y = column(0, 0, 0, 0, 2, 2, 9, 20), [1, 2, 3, 6, 7, 9, 50, 80]
    # A radius of zero; rows in one place; every row at the radius; and a query with NaN.
    found = smooth(X, y, column(0, 1.9, 1, np.nan), span=0.4, degree=2)
    assert_close(found[:3], [3, 8, 5.5], 1e-6)
    assert np.isnan(found[3])
    # Rows in two places give the line through their means.
    assert_close(smooth(X, y, column(0.5, 1, 1, 3), span=0.9, degree=2), [4.25, 5.5, 5.5, 10.5])


def test_dependent_columns_do_not_lower_the_degree(rng):
    x, flag = rng.normal(size=67), rng.integers(2, size=67)
    X, y = np.column_stack([x, flag, 1 - flag, np.full(67, 0.1)]), x**2 + 3 * x * flag
    both = np.column_stack([y, -y])
    assert_close(smooth(X[:60], both[:60], X[60:], bandwidth=1.0, degree=2), both[60:])


def test_many_queries_in_tiles_equal_a_few(rng):
    X, y, _ = surface()
    queries = rng.normal(size=(3001, 2))
    few = smooth(X, y, queries[-7:], span=0.55, degree=2)
    assert_close(smooth(X, y, queries, span=0.55, degree=2)[-7:], few, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("span", [0.001, 0.03, 0.2, 0.9, 1.5])
def test_one_sorted_input_equals_the_general_search(span, rng):
    x, queries = rng.integers(400, size=1200) / 4, np.r_[rng.integers(800, size=40) / 8, -50, 300]
    y, counts = np.sin(x / 5) + rng.normal(size=len(x)) / 5, rng.integers(3, size=len(x))
    found = smooth(x[:, None], y, queries[:, None], counts, span=span)
    # A constant second column changes nothing but the path.
    flat, flat_queries = (np.column_stack([a, np.zeros(len(a))]) for a in (x, queries))
    assert_close(found, smooth(flat, y, flat_queries, counts, span=span, normalize=False), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["bandwidth", "span"])
def test_derivatives_equal_finite_differences(kernel, float64):
    X, y, queries = surface()
    X[0] = np.nan

    def total(point):
        weight = jnp.ones(60).at[0].set(0)
        size = point[0] if kernel == "bandwidth" else 0.55
        moved = jnp.asarray(X).at[1].add(point[1])
        return smooth(
            moved, y, jnp.vstack([queries + point[2], X[2]]), weight, **{kernel: size}
        ).sum()

    point, both = np.array([0.6, 0.0, 0.0]), jax.jit(jax.value_and_grad(total))
    differences = [(both(point + h)[0] - both(point - h)[0]) / 2e-6 for h in 1e-6 * np.eye(3)]
    assert_close(both(point)[1], differences, double=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either bandwidth="),
        ({"span": 0.5, "bandwidth": 1.0}, "not both"),
        ({"span": 0.5, "degree": 3}, "degree must be 0, 1 or 2"),
        ({"bandwidth": 0.0}, "bandwidth must be positive"),
        ({"bandwidth": [1.0, 2.0]}, "one for each of X's 1 columns"),
        ({"span": 0.1}, "span=0.1 takes in less than one row"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        smooth(column(0, 1, 2), [1, 3, 5], [[1.0]], **options)


@pytest.mark.parametrize(("unit", "origin"), [(0.1, 0), (1, 0), (0.1, 2000), (1e-7, 0)])
def test_rows_that_tie_at_the_radius_do_so_in_any_units(dtype, unit, origin):
    x = origin + unit * np.repeat([1, 2, 3, 4], 3)
    result = sl.fit(sl.LocalRegression(span=0.5), x[:, None], np.repeat([0, 10, 30, 20], 3))
    assert_close(sl.predict(result, origin + unit * np.c_[[1.5, 2.5, 3.5]]), [5, 20, 25])
