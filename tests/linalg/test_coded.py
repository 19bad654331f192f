"""A matrix of codes, against the same matrix written out."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxsl.linalg.coded import CodedMatrix, Factor
from jaxsl.linalg.coded_design import CodedDesign
from jaxsl.linalg.segments import level_totals
from tests.support import assert_close

N = 500


@pytest.fixture
def both(dtype, rng):
    filled, values = rng.normal(size=(N, 2)).astype(dtype), rng.normal(size=N).astype(dtype)
    a, b = (rng.integers(size, size=N, dtype=np.int32) for size in (4, 3))
    factors = Factor(jnp.array(a), None, 3), Factor(jnp.array(b), jnp.array(values), 2)
    design = CodedDesign(CodedMatrix(jnp.array(filled), factors, (1, 5)), intercept=True)
    slopes = np.eye(3)[b, 1:] * values[:, None]
    return design, np.c_[np.ones(N), filled[:, 0], np.eye(4)[a, 1:], filled[:, 1], slopes]


@pytest.mark.slow
def test_products_and_totals(both, rng, dtype):
    design, dense = both
    x, rows = (rng.normal(size=(side, 2)).astype(dtype) for side in (8, N))
    weight = np.abs(rows[:, 0])
    groups = jnp.arange(N, dtype=jnp.int32) % 7
    assert_close(design.take(jnp.arange(N)).dense(), dense)
    assert_close(design.matvec(x), dense @ x)
    assert_close(design.rmatvec(rows), dense.T @ rows)
    assert_close(design.absolute_moment(rows, 2), dense.T**2 @ rows)
    assert_close(design.largest_entries(weight), np.abs(dense).max(axis=0))
    assert_close(design.gram(weight), dense.T * weight @ dense)
    scaled = dense * x[:, 0]
    assert_close(design.scaled_gram(jnp.array(x[:, 0]), weight), scaled.T * weight @ scaled)
    assert_close(design.group_totals(rows, groups, 7)[3], dense[3::7].T @ rows[3::7])


@pytest.mark.parametrize("trouble", ["a rare reference", "collinear columns"])
def test_a_gram_matrix_in_a_whitening_basis_keeps_its_digits(both, trouble, dtype):
    design, dense = both
    weight = np.ones(N)
    if trouble == "a rare reference":
        weight[~dense[:, 2:5].any(axis=1)] = 1e-5
    else:
        dense[:, 5] = (dense[:, 1] + 1e-3 * dense[:, 5]).astype(dtype)
        design = design.replace(values=design.values.replace(filled=jnp.array(dense[:, [1, 5]])))
    basis = np.linalg.inv(np.linalg.qr(dense * weight[:, None] ** 0.5)[1])
    gram = design.replace(basis=jnp.array(basis)).gram(jnp.array(weight))
    assert_close(gram, np.eye(8), 3e-4, 1e-9)


def test_a_long_total_does_not_drift():
    totals = level_totals(jnp.full(2**22, 0.1), jnp.arange(2**22, dtype=jnp.int32) // 2**21, 2)
    assert_close(totals, [2**21 / 10] * 2, 2e-5)
