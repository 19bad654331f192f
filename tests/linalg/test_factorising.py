"""Inverses, bases and whiteners against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsl.linalg import panels
from jaxsl.linalg.basis import find_basis
from jaxsl.linalg.cholesky import (
    bare_inverse_root,
    inverse_root,
    inverted,
    solve_definite,
    solve_symmetric,
)
from jaxsl.linalg.conjugate import conjugate_gradients
from jaxsl.linalg.design import Design
from jaxsl.linalg.whitening import find_whitener
from tests.support import assert_close


@pytest.mark.parametrize("size", [5, 20], ids=["by elimination", "by LAPACK"])
def test_an_inverse_and_its_inflation_do_not_depend_on_units(dtype, rng, size):
    correlation = np.corrcoef(rng.normal(size=(size, 100)))
    units = 10.0 ** rng.integers(-8, 8, size)
    found = jax.jit(bare_inverse_root)(correlation * np.outer(units, units))
    inverse = np.linalg.inv(correlation)
    assert_close(found.root.T @ found.root * np.outer(units, units), inverse)
    assert_close(found.inflation, inverse.diagonal().max())
    assert jax.jit(bare_inverse_root)(-correlation).inflation == np.inf


def test_one_matrix_can_avoid_lapack_where_a_batch_does_not(dtype, rng):
    rows = rng.normal(size=(2, 200, 40))
    rows[1, :, 1] = rows[1, :, 0]
    matrices = rows.mT @ rows

    def root(matrix):
        return inverse_root(matrix, np.finfo(dtype).eps, 40).root

    assert "lapack" not in jax.jit(root).lower(matrices[0]).as_text()
    assert "lapack" in jax.jit(jax.vmap(root)).lower(matrices).as_text()
    for regular, singular in (map(root, matrices), jax.vmap(root)(matrices)):
        assert_close(regular.T @ regular @ matrices[0], np.eye(40))
        assert np.isfinite(singular).all()


@pytest.mark.parametrize("shape", [(43,), (48, 3)], ids=str)
def test_a_factorisation_in_panels(dtype, rng, monkeypatch, shape):
    monkeypatch.setattr(panels, "_MOST_WHOLE", 16)
    matrix, rhs = np.cov(rng.normal(size=(shape[0], 200))), rng.normal(size=shape)
    solve = jax.jit(lambda matrix, rhs: panels.cholesky_solver(matrix)(rhs))
    assert solve.lower(matrix, rhs).as_text().count("potrf") == 8
    assert_close(solve(matrix, rhs), np.linalg.solve(matrix, rhs))
    assert np.isnan(solve(-matrix, rhs)).all()


@pytest.mark.parametrize("size", [1, 7, 40])
def test_an_inverse_that_needs_pivots_and_its_derivative(dtype, rng, size):
    matrix = np.roll(np.diag(rng.choice([-3.0, 3], size)), 1, axis=0)
    matrix += rng.normal(size=matrix.shape) * (1 - np.eye(size)) / size
    change = rng.normal(size=matrix.shape)
    above, below = (np.linalg.inv(matrix + step * change) for step in (1e-5, -1e-5))
    found = jax.jit(lambda a, b: jax.jvp(inverted, (a,), (b,)))(matrix, change)
    assert_close(found[0], np.linalg.inv(matrix))
    assert_close(found[1], (above - below) / 2e-5, 1e-4, 1e-7)
    assert not np.isfinite(jax.jit(inverted)(0 * matrix)).all()


def test_singular_and_indefinite_systems(dtype):
    with_zero = np.diag([4.0, 0, 1])
    assert_close(jax.jit(solve_definite)(with_zero, np.ones(3)), [0.25, 0, 1])
    assert_close(jax.jit(solve_symmetric)(np.diag([4.0, 0, -1]), np.ones(3)), [0.25, 0, -1])


def test_conjugate_gradients_solve_a_definite_system(dtype, rng):
    root = rng.normal(size=(30, 8))
    matrix = jnp.asarray(root.T @ root)
    vector = jnp.asarray(rng.normal(size=(8, 1)))
    found = conjugate_gradients(lambda v: matrix @ v, vector, jnp.diagonal(matrix)[:, None])
    assert_close(found, np.linalg.solve(root.T @ root, vector), 1e-4, 1e-7)


@pytest.mark.parametrize(("gap", "rank"), [(1, 3), (1e-4, 3), (0, 2)])
def test_a_basis_whitens_collinear_columns_and_finds_their_rank(dtype, rng, gap, rank):
    X = rng.normal(size=(200, 3))
    X[:, 2] = X[:, 1] + gap * X[:, 2]
    X = (X * [2.0**40, 1, 2.0**-20]).astype(dtype)
    weight = np.full(200, 1 / 200)
    basis = jax.jit(find_basis)(Design(X), weight, np.zeros(3))
    white = X.astype(float) @ np.asarray(basis.whitener, float)
    assert basis.rank == rank
    assert_close(white.T @ white / 200, np.diag(basis.kept), 1e-2)


def test_a_whitener_has_the_log_determinant_and_skips_a_constant(dtype, rng):
    covariance = np.cov(rng.normal(size=(3, 50)))
    found = jax.jit(find_whitener)(np.pad(covariance, (0, 1)))
    assert found.rank == 3
    assert_close(found.log_determinant, np.linalg.slogdet(covariance)[1])
    assert_close((found.matrix @ found.matrix.T)[:3, :3], np.linalg.inv(covariance))
