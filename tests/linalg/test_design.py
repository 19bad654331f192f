"""Products with a design, dense in blocks or sparse, equal those of the matrix written out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxsl as sl
from jaxsl.linalg.design import Design
from jaxsl.linalg.leverage import second_largest
from jaxsl.linalg.sparse_design import SparseDesign, curvature_gram
from tests.support import assert_close


def designs(rng, kind):
    X = rng.normal(size=(700, 4)) * (rng.random((700, 4)) < [1, 0.2, 0.1, 0.1])
    A = np.c_[np.ones(700), X]
    if kind == "sparse":
        values = sl.scale.sparse(scipy.sparse.csr_array(X)).values
        return SparseDesign(values, jnp.zeros(4), intercept=True), A
    # So much scratch for each row makes blocks of 256, and the last is ragged.
    scratch = 2**18 if kind == "blocks" else 1
    design = Design(jnp.asarray(X + 5), jnp.full(4, 5.0), intercept=True, row_scratch=scratch)
    assert design.is_one_block == (kind != "blocks")
    return design.for_many_products() if kind == "by column" else design, A


@pytest.mark.parametrize("kind", ["whole", "blocks", "by column", "sparse"])
def test_products(dtype, rng, kind):
    design, A = designs(rng, kind)
    weight = rng.random(700) * (rng.random(700) < 0.9)
    x = rng.normal(size=(5, 2))
    curvature = rng.random((700, 2, 2))

    @jax.jit
    def products(design, weight, x, curvature):
        return (
            design.per_row(lambda block: block.matvec(x)),
            design.total(lambda block, w, _: block.rmatvec(w[:, None]), weight)[:, 0],
            design.total(lambda block, w, _: block.gram(w), weight),
            design.largest_entries(weight),
            curvature_gram(design, curvature),
            second_largest(design, jnp.ones(5).at[0].set(jnp.inf)),
        )

    desired = (
        A @ x,
        weight @ A,
        A.T @ (weight[:, None] * A),
        np.abs(A[weight > 0]).max(axis=0),
        np.einsum("ni,nj,nkl->ikjl", A, A, curvature).reshape(10, 10),
        np.sort(np.abs(A[:, 1:]))[:, -2],
    )
    jax.tree.map(assert_close, products(design, weight, x, curvature), desired)


def test_blocks_for_one_vector_pass_over_deleted_rows_and_blank_columns(rng):
    X, weight = rng.normal(size=(40_001, 3)), rng.integers(3, size=40_001).astype(float)
    A = np.c_[np.ones(len(X)), (X - 2) * [1, 0, 1]]
    X[np.flatnonzero(weight == 0)[[0, -1]]] = [[np.nan], [np.inf]]
    is_blank = jnp.array([False, True, False])
    design = Design(jnp.asarray(X), jnp.full(3, 2.0), intercept=True, is_blank=is_blank)

    def products(block, weight, _):
        return block.rmatvec(weight[:, None] * block.matvec(jnp.ones((4, 1)))), block.gram(weight)

    gram = A.T @ (weight[:, None] * A)
    found = design.for_one_vector().total(products, jnp.asarray(weight))
    jax.tree.map(assert_close, found, (gram.sum(axis=1, keepdims=True), gram))


def test_the_largest_entries_in_blocks_pass_over_deleted_rows_and_blank_columns(rng):
    X, weight = rng.standard_normal((700, 3), np.float32), np.ones(700, np.float32)
    X[[0, 300, 699]] = [[np.nan], [np.inf], [1e30]]
    weight[[0, 300, 699]] = 0
    is_blank = jnp.array([False, True, False])
    design = Design(jnp.asarray(X), jnp.ones(3), row_scratch=2**18, is_blank=is_blank)
    expected = np.abs(X[weight > 0] - 1).max(axis=0) * [1, 0, 1]
    assert_close(jax.jit(Design.largest_entries)(design, weight), expected)


@pytest.mark.parametrize("shape", [(1200, 5), (1201, 5), (1200, 97)], ids=str)
def test_the_normal_equations_by_halves(dtype, rng, shape):
    X, y = rng.normal(size=shape), rng.normal(size=(shape[0], 2))
    weight = rng.random(len(X)) / len(X)
    A = np.c_[np.ones(len(X)), X - 1]
    design = Design(jnp.asarray(X), jnp.ones(shape[1]), intercept=True)
    found = jax.jit(Design.normal_equations)(design, weight, y)
    jax.tree.map(assert_close, found, (A.T @ (weight[:, None] * A), A.T @ (weight[:, None] * y)))


def test_a_large_fit_is_the_same_alone_and_in_a_batch_though_its_blocks_differ(rng):
    X = rng.standard_normal((21_001, 101), np.float32) + 3
    y = X[:, 0] + rng.standard_normal((2, len(X)), np.float32)
    expected = np.linalg.lstsq(np.c_[np.ones(len(X)), X], y.T.astype(float))[0][1:].T

    def coef(y):
        return sl.fit(sl.LinearRegression(), X, y).params.coef

    assert_close(coef(y[0]), expected[0])
    assert_close(jax.vmap(coef)(y), expected)
