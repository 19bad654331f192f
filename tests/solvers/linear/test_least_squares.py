import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsl as sl
from tests.support import assert_close, coefficients, column, expected, read_csv

MODEL = sl.LinearRegression()


def test_units_are_not_taken_for_collinearity(dtype):
    X = np.c_[1e7 * np.array([1, 2, 3, 1, 2, 3]), [0, 0, 0, 1, 1, 1]]
    result = sl.fit(MODEL, X, X @ [1e-7, 5])
    assert_close(result.params.coef, [1e-7, 5], 1e-6, 1e-14, floor=0)


def test_the_dummy_trap(dtype):
    g = np.array([1, 1, 1, 0, 0, 0])
    result = sl.fit(MODEL, np.c_[g, 1 - g], [9, 10, 11, 9, 10, 11])
    assert result.info.rank == 2
    assert_close(coefficients(result), [10, 0, 0], 1e-6, 1e-14)


def test_calendar_years(dtype):
    years = np.arange(2001, 2013)[:, None]
    assert_close(
        coefficients(sl.fit(MODEL, years, 3 * (years[:, 0] - 2000))), [-6000, 3], 1e-6, 1e-14
    )


def test_timestamps_as_the_response_keep_their_digits(dtype):
    X = np.arange(12.0)[:, None]
    assert_close(sl.fit(MODEL, X, 1.7e9 + X[:, 0] / 4).params.coef, [0.25], 1e-6, 1e-14)


def test_vowel_indicator_regression_has_many_outputs(dtype):
    X = read_csv("vowel/train.csv")
    y = X.pop("y").to_numpy() - 1
    guesses = np.argmax(sl.predict(sl.fit(MODEL, X, np.eye(11)[y]), X), axis=1)
    assert np.sum(guesses != y) == expected("vowel")["R"]["indicator_regression"]["train_errors"]


def pseudo_inverse_fit(X, y, weight, l2):
    shares = weight / weight.sum()
    root = np.sqrt(shares)[:, None]
    stacked = np.vstack([root * (X - shares @ X), np.diag(np.sqrt(l2))])
    coef = np.linalg.pinv(stacked, 1e-11)[:, : len(X)] @ (root * (y - shares @ y))
    return np.vstack([shares @ (y - X @ coef), coef]), np.linalg.matrix_rank(stacked, 1e-9) + 1


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(30, 6), (8, 20), (10, 300)], ids=str)
@given(seed=st.integers(0, 10_000), rank=st.integers(1, 6), penalised=st.sampled_from([0, 0.5, 1]))
def test_it_gives_the_pseudo_inverses_answer(dtype, shape, seed, rank, penalised):
    rng = np.random.default_rng(seed)
    n_rows, n_columns = shape
    # Small whole numbers, so that float32 holds the dependence exactly.
    X = rng.integers(-3, 4, (n_rows, rank)) @ rng.integers(-3, 4, (rank, n_columns))
    X = X * 2.0 ** rng.integers(-2, 3, n_columns)
    y, weight = rng.normal(size=(n_rows, 2)), np.r_[0, rng.integers(1, 4, n_rows - 1)]
    l2 = 0.5 * (rng.random(n_columns) < penalised)
    result = sl.fit(sl.LinearRegression(l2=l2), X, y, sample_weight=weight)
    answer, true_rank = pseudo_inverse_fit(X, y, weight, l2)
    assert result.info.rank == true_rank
    assert_close(coefficients(result), answer, 2e-4, 1e-10, floor=np.abs(answer).max())


@pytest.mark.slow
def test_collinear_columns_over_many_blocks_of_rows(dtype, rng):
    X = rng.integers(-1000, 1000, (300_001, 4)).astype(float)
    X[:, 3] = 8 * X[:, 0] + rng.integers(0, 2, len(X))
    result = sl.fit(MODEL, X, 7 + X @ [1, 2, 3, 4])
    assert_close(coefficients(result), [7, 1, 2, 3, 4], 1e-6, 1e-14)


def test_it_refuses_another_loss():
    with pytest.raises(TypeError, match="Squared loss alone, not Logistic"):
        sl.fit(sl.LogisticRegression(solver=sl.solvers.LeastSquares()), column(0, 1), [0, 1])


def test_one_huge_column_hides_none_of_a_wide_matrix(dtype, rng):
    X, y = rng.normal(size=(10, 300)) * np.r_[1, 1, 1e9, np.ones(297)], rng.normal(size=(10, 2))
    result = sl.fit(sl.LinearRegression(l2=np.zeros(300)), X, y, sample_weight=np.ones(10))
    assert result.info.rank == 10
    assert_close(sl.predict(result, X), y, 1e-5, 1e-12)
