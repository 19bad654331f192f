import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import jaxsl as sl
from jaxsl.inputs.training import prepare_inputs
from jaxsl.linalg.sparse_design import SparseDesign
from tests.support import assert_close

# An empty row, an empty column, and a column that is nearly full.
DENSE = np.array([[1, 0, 0, 2], [0, 0, 0, 0], [3, 4, 0, 0], [5, 0, 0, 0], [6, 0, 0, 7]])
Y = np.arange(5.0)
FORMATS = ["bsr", "coo", "csc", "csr", "dia", "dok", "lil"]


@jax.jit
def written_out(X):
    rows = X.take(np.arange(len(X), dtype=np.int32)).dense()
    identities = (jnp.eye(size, dtype=X.dtype) for size in X.shape)
    by_column, by_row = X.values.contract(next(identities)).T, X.values @ next(identities)
    return rows, by_column + X.origin[None], by_row + X.origin[None]


def assert_reads_as(X, dense):
    before = pickle.dumps(X)
    for matrix in written_out(sl.scale.sparse(X)):
        np.testing.assert_array_equal(matrix, dense)
    assert pickle.dumps(X) == before


@pytest.mark.parametrize("kind", ["matrix", "array"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_read(name, kind):
    assert_reads_as(getattr(sparse, f"{name}_{kind}")(DENSE), DENSE)


@pytest.mark.parametrize("kind", [bool, np.uint8, np.int64, np.float32, np.float64])
def test_any_real_type_is_read(kind):
    assert_reads_as(sparse.csr_array(DENSE.astype(kind)), DENSE.astype(kind))


@pytest.mark.parametrize("shape", [(5, 4), (5, 0)])
def test_there_may_be_no_entries(shape):
    assert_reads_as(sparse.csr_array(shape), np.zeros(shape))


@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 3), st.integers(-2, 2)), max_size=12))
def test_duplicates_add_up_in_any_order_with_explicit_zeros_and_long_indices(entries):
    rows, columns, values = np.array(sorted(entries, key=lambda e: e[0]), np.int64).reshape(-1, 3).T
    dense = np.zeros((5, 4))
    np.add.at(dense, (rows, columns), values)
    X = sparse.csr_array((values, columns, np.searchsorted(rows, np.arange(6))), shape=(5, 4))
    assert_reads_as(X, dense)
    assert_reads_as(sparse.coo_array((values, (rows, columns)), shape=(5, 4)), dense)


def test_one_long_line_costs_its_own_length_and_sums_accurately():
    size = 400_000
    places, zeros = np.arange(1, size // 2), np.zeros(size // 2 - 1, int)
    ends = np.r_[places, zeros], np.r_[zeros, places]
    X = sparse.coo_array((np.full(len(ends[0]), 0.1, np.float32), ends), shape=(size, size))
    matrix = sl.scale.sparse(X).values
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(matrix)) < 64 * X.nnz
    ones = jnp.ones((size, 1), np.float32)
    for sums in jax.jit(lambda matrix: (matrix @ ones, matrix.contract(ones)))(matrix):
        np.testing.assert_allclose(sums[0, 0], 0.1 * len(places), 3e-6)


@pytest.mark.parametrize("intercept", [False, True])
def test_the_design_agrees_with_the_dense_one(rng, intercept):
    dense = np.where(rng.random((700, 600)) < 0.01, rng.normal(size=(700, 600)), 0)
    dense[:, 3], dense[5, [3, 8]], dense[6, 9] = 100 + rng.normal(size=700), np.nan, 1e30
    weight = rng.random(700) * ~np.isin(np.arange(700), [5, 6])
    model, x = sl.LinearRegression(fit_intercept=intercept), rng.normal(size=(600 + intercept, 2))

    @jax.jit
    def readings(data):
        problem = model.problem(data)
        design, shares = problem.design, problem.weights
        moment, scores = design.absolute_moment(shares[:, None], 2), design.matvec(jnp.array(x))[7:]
        return moment, scores, design.rmatvec(shares[:, None]), design.largest_entries(shares)

    with jax.enable_x64(True):
        data = prepare_inputs(model, sparse.csr_array(dense), weight, weight).data
        design = jax.jit(model.problem)(data).design
        assert isinstance(design, SparseDesign)
        centred = np.nan_to_num(dense) - np.asarray(design.centre)
        matrix = np.column_stack([np.ones((700, int(intercept))), centred]) * (weight > 0)[:, None]
        shares = weight[:, None] / weight.sum()
        wanted = matrix.T**2 @ shares, matrix[7:] @ x, matrix.T @ shares, np.abs(matrix).max(axis=0)
        for actual, desired in zip(readings(data), wanted, strict=True):
            assert_close(actual, desired)
        assert_close(jax.jit(SparseDesign.gram)(design, shares[:, 0]), matrix.T @ (shares * matrix))


@pytest.mark.parametrize(
    "prepare", [sparse.csc_array, lambda X: sl.scale.sparse(sparse.coo_array(X))]
)
@pytest.mark.parametrize(("column", "value"), [(0, np.nan), (1, np.nan), (3, -np.inf)])
def test_a_bad_entry_is_named_and_spoils_the_score_of_its_row_alone(prepare, column, value):
    dense = DENSE.astype(float)
    dense[2, column] = value
    with pytest.raises(ValueError, match=f"row 2, column {column} is {value}"):
        sl.fit(sl.LinearRegression(), prepare(dense), Y)
    scores = sl.apply(sl.LinearRegression(), sl.LinearParams(np.ones(4), 0.0), prepare(dense))
    np.testing.assert_array_equal(scores, dense.sum(axis=1))


@pytest.mark.parametrize(
    ("X", "error", "message"),
    [
        (sparse.csr_array(DENSE * 1e300), ValueError, "row 0, column 0 is 1e.300, which is too"),
        (sparse.csr_array(DENSE * 1j), TypeError, "real numbers"),
        (sparse.coo_array(Y), ValueError, r"\(rows, columns\), but its shape is \(5,\)"),
        (sparse.csr_array((0, 4)), ValueError, "no rows"),
        (sparse.coo_array((5, 2**40)), ValueError, "can have 2,130,706,432 rows or columns"),
        (sparse.csr_array(([1], [9], [0, 1, 1, 1, 1, 1]), shape=(5, 4)), ValueError, "must be < 4"),
    ],
)
def test_a_matrix_that_cannot_be_used_says_why(X, error, message):
    with pytest.raises(error, match=message):
        sl.fit(sl.LinearRegression(), X, Y)


@pytest.mark.parametrize(
    "model",
    [
        sl.LDA(),
        sl.QDA(),
        sl.Perceptron(),
        sl.FirthRegression(),
        sl.KNNClassifier(1),
        sl.LocalRegression(span=0.5),
        sl.PolynomialRegression(2),
        sl.Differentiable(lambda p, X: X @ p, np.zeros(4), sl.losses.Logistic()),
        sl.Pipeline([sl.features.Standardize()], sl.LogisticRegression()),
        sl.OneVsRest([sl.LogisticRegression(), sl.LDA()]),
    ],
    ids=lambda model: type(model).__name__,
)
def test_other_models_ask_for_dense_input(model):
    X, message = sparse.csr_array(DENSE), f"{type(model).__name__} needs dense input"
    with pytest.raises(TypeError, match=message):
        sl.fit(model, X, Y > 2)
    with pytest.raises(TypeError, match=message):
        sl.apply(model, None, X)


def test_only_a_sparse_matrix_can_be_laid_out():
    with pytest.raises(TypeError, match="SciPy sparse matrix or array, not ndarray"):
        sl.scale.sparse(DENSE)
