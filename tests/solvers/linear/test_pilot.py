"""The averaged pass, which only a design of some 30 million numbers takes."""

import jax
import numpy as np
import pytest
from scipy.special import expit

import jaxsl as sl
from jaxsl.inputs.training import prepare_inputs
from jaxsl.solvers.newton.pilot import find_start
from tests.support import assert_close, coefficients

pytestmark = pytest.mark.slow
N_ROWS, N_COLUMNS, L2 = 490_001, 60, 1e-3


@pytest.fixture(scope="module")
def table():
    """Off-centre columns, an offset, and deleted rows that hold anything."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((N_ROWS, N_COLUMNS), np.float32)
    offset, weight = rng.normal(size=N_ROWS) / 2, rng.integers(3, size=N_ROWS).astype(float)
    y = (rng.random(N_ROWS) < expit(X @ rng.normal(size=N_COLUMNS) / 8 + offset)).astype(int)
    X[:, 3] += 5
    design, x = np.c_[np.ones(N_ROWS), X], np.zeros(N_COLUMNS + 1)
    shares, ridge = weight / weight.sum(), L2 * np.sign(np.arange(N_COLUMNS + 1))
    for _ in range(6):
        p = expit(design @ x + offset)
        hessian = design.T @ (design * (shares * p * (1 - p))[:, None]) + np.diag(ridge)
        x -= np.linalg.solve(hessian, design.T @ (shares * (p - y)) + ridge * x)
    X[np.flatnonzero(weight == 0)[:3]] = np.array([np.nan, np.inf, 1e30])[:, None]
    return (X, y, weight, offset), x


def fitted(l2, X, y, weight, offset):
    return sl.fit(sl.LogisticRegression(l2=l2), X, y, sample_weight=weight, offset=offset)


@pytest.mark.parametrize(("is_sorted", "n_gradients"), [(False, 2), (True, 3)])
def test_few_gradients_follow_the_pass(table, is_sorted, n_gradients):
    """Without it there are four. Rows that are sorted by class make the parts less alike."""
    rows, expected = table
    order = np.lexsort([rows[0][:, 0], rows[1]]) if is_sorted else slice(None)
    result = fitted(L2, *(part[order] for part in rows))
    assert_close(coefficients(result), expected, 2e-4)
    assert result.info.n_iter <= n_gradients


def test_the_pass_starts_near_the_minimum_and_finds_the_largest_entries(dtype, table):
    (X, y, weight, offset), expected = table
    X = X.astype(dtype)
    model, data, *_ = prepare_inputs(sl.LogisticRegression(l2=L2), X, y, weight, offset, None)

    @jax.jit
    def start(model, data):
        problem = model.problem(data)
        found = find_start(problem, problem.informed_start(None), is_cold=True)
        return problem.to_user(found.guess)[:, 0], found.largest, problem.centring.columns

    guess, largest, centre = start(model, data)
    assert np.abs(guess - expected)[1:].max() < 2e-3
    assert_close(largest, np.r_[1, np.abs(X[weight > 0] - np.asarray(centre)).max(axis=0)])


def test_a_batch_goes_without_the_pass_to_the_same_fit(table):
    rows, expected = table
    batch = jax.vmap(lambda l2: fitted(l2, *rows))(np.array([L2, -1.0]))
    assert batch.info.status.tolist() == [sl.Status.CONVERGED, sl.Status.INVALID_INPUT]
    assert_close(coefficients(batch[0]), expected, 2e-4)
