import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsl as sl
from jaxsl.linalg.running_moments import Moments
from tests.streams import Source, fit_stream
from tests.support import assert_close, coefficients, expected, read_csv

N_ROWS = 70_000


def least_squares(X, y, weight):
    """NumPy's least-norm slopes and fitted values."""
    X, root = X - X[0], np.sqrt(weight)
    centred, level = X - np.average(X, 0, weight), np.average(y, 0, weight)
    coef = np.linalg.lstsq(root[:, None] * centred, root * (y - level), rcond=1e-11)[0]
    return coef, level + centred @ coef


def test_least_squares_on_drifting_off_centre_columns_with_weights_and_an_offset(dtype, rng):
    X = rng.normal(size=(N_ROWS, 3)) + np.outer(np.arange(N_ROWS), [1e-3, 0, 0]) + [1.7e9, 0, 0]
    offset, weight = rng.normal(size=N_ROWS), rng.integers(0, 3, N_ROWS).astype(float)
    y = (X - X[0]) @ [0.1, -2, 3] + offset + rng.normal(size=N_ROWS)
    weight[35_000:37_000] = 0
    coef, fitted = least_squares(X, y - offset, weight)
    spoiled = np.where(weight[:, None] > 0, X, np.nan)
    source = Source(spoiled, y, sample_weight=weight, offset=offset)
    result = fit_stream(sl.LinearRegression(), source)
    assert source.n_passes == 1
    assert result.params.coef.dtype == dtype
    assert_close(result.params.coef, coef, 1e-6, 1e-12)
    assert_close(sl.predict(result, X, offset=0), fitted, 1e-5, 1e-11)
    assert_close(result.info.objective, np.average((y - offset - fitted) ** 2, 0, weight) / 2)
    with pytest.raises(ValueError, match="fitted with an offset"):
        sl.predict(result, X)


def test_nearly_dependent_columns_keep_their_digits(dtype, rng):
    gap = 1e-4 if dtype is np.float32 else 1e-9
    X = (rng.normal(size=(N_ROWS, 3)) @ [[1, 1, 0], [0, gap, 0], [0, 0, 1]]).astype(dtype)
    result = fit_stream(sl.LinearRegression(), Source(X, X @ np.array([1.0, 2, 3]) + 4))
    assert_close(coefficients(result), [4, 1, 2, 3], 1e-6, 1e-6)


@pytest.mark.parametrize("kind", ["dummy trap", "rounded sum", "constant"])
def test_dependent_columns_give_the_least_norm(dtype, rng, kind):
    a, b, group = *rng.normal(size=(2, N_ROWS)), np.arange(N_ROWS) > 40_000
    columns = {
        "dummy trap": (group, ~group),
        "rounded sum": (b, a + b),
        "constant": (b, 0 * b + 0.1),
    }
    X, y = np.column_stack([a, *columns[kind]]), a - b + group
    result = fit_stream(sl.LinearRegression(), Source(X.astype(dtype), y))
    assert result.info.rank == 3
    assert_close(result.params.coef, least_squares(X, y, np.ones(N_ROWS))[0], 1e-5, 1e-11)


def test_longley_a_row_at_a_time(float64):
    table = read_csv("nist_strd/Longley.csv")
    y = table.pop("y")
    result = fit_stream(
        sl.LinearRegression(), [(table[i : i + 1], y[i : i + 1]) for i in range(16)]
    )
    assert result.feature_names == tuple(table.columns)
    certified = expected("nist_strd")["sets"]["Longley"]["coef"]
    np.testing.assert_allclose(coefficients(result), certified, rtol=1e-12)


def test_ridge_with_two_responses_and_no_intercept(rng):
    X, Y, l2 = rng.normal(size=(50, 3)) + 2, rng.normal(size=(50, 2)), np.array([0.1, 0, 2])
    result = fit_stream(sl.LinearRegression(l2=l2, fit_intercept=False), Source(X, Y))
    coef = np.linalg.solve(X.T @ X / 50 + np.diag(l2), X.T @ Y / 50)
    assert_close(sl.predict(result, X), X @ coef, 1e-6)


def three_classes(rng):
    y = np.repeat(["wren", "ant", "moose"], [45_000, 5_000, 20_000])
    X = rng.normal(size=(N_ROWS, 3)) @ [[1, 0.9, 0], [0, 0.3, 0], [0, 0, 1e-3]] + [0, 1.7e9, 0]
    return X + np.outer(y == "ant", [1, 2, 0]) + (y == "wren")[:, None] * X * [1, 0, 0], y


@pytest.mark.parametrize(
    "model",
    [sl.LDA(), sl.QDA(shrinkage=0.1, priors=[0.2, 0.2, 0.3, 0.3], unbiased=False, diagonal=True)],
    ids=["lda", "qda"],
)
def test_discriminants_are_those_in_memory(rng, model):
    (X, y), weight = three_classes(rng), rng.integers(0, 4, N_ROWS)
    classes, source = ["ant", "bee", "moose", "wren"], Source(X, y, sample_weight=weight)
    result = fit_stream(model, source, classes=classes)
    in_memory = sl.fit(model, X, y, sample_weight=weight, classes=classes)
    assert source.n_passes == 1
    assert jax.tree.structure(result) == jax.tree.structure(in_memory)
    assert_close(sl.predict_proba(result, X), sl.predict_proba(in_memory, X), 2e-5)


def test_qda_has_each_class_s_covariance_and_names_a_singular_one(dtype, rng):
    X, y = three_classes(rng)
    result = fit_stream(sl.QDA(), Source(X, y))
    covariances = [np.cov((X - X[0])[y == label].T) for label in result.classes]
    assert_close(result.params.covariances, covariances, 1e-5, 1e-10, floor=1e-4)
    X[y == "moose", 2] = 0.1
    with pytest.raises(ValueError, match="singular in class 'moose'"):
        fit_stream(sl.QDA(), Source(X, y))
    with pytest.raises(ValueError, match="class 'ant' needs more than one row"):
        fit_stream(sl.QDA(shrinkage=0.5), Source(X[49_999:], np.append(y[49_999:-9], ["wren"] * 9)))


@given(st.integers(0, 99), st.lists(st.integers(1, 40), min_size=1, max_size=8), st.booleans())
def test_moments_are_those_of_the_joined_rows(seed, sizes, diagonal):
    rng = np.random.default_rng(seed)
    X, weight = rng.normal(size=(sum(sizes), 3)), rng.exponential(size=sum(sizes))
    groups, moments = rng.integers(0, 4, len(X)), Moments.empty(3, diagonal=diagonal)
    for rows in np.split(np.arange(len(X)), np.cumsum(sizes)[:-1]):
        moments.add_by_group(X[rows], weight[rows], groups[rows])
    means = np.array([np.average(X[groups == k], 0, weight[groups == k]) for k in groups])
    scatter, root = (X - means).T * weight @ (X - means), moments.roots[0]
    np.testing.assert_allclose((moments.anchor + moments.shift)[groups], means, atol=1e-12)
    found, wanted = (root**2, np.diag(scatter)) if diagonal else (root.T @ root, scatter)
    np.testing.assert_allclose(found, wanted, atol=1e-11)
