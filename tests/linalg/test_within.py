"""The within transformation, against least squares on indicators."""

import jax
import numpy as np
import pytest
from scipy import sparse

from jaxsl.linalg.coded import Factor
from jaxsl.linalg.within import within

N = 50_001
ROWS = np.arange(N)
DRAWN = np.random.default_rng(1).integers(2**20, size=(3, N))
LAYOUTS = {
    "one factor": [DRAWN[0] % 40],
    "a cross-table": [DRAWN[0] % 7, DRAWN[1] % 40],
    "two groups that never meet": [DRAWN[0] % 3 + 3 * (ROWS % 2), 2 * (DRAWN[1] % 20) + ROWS % 2],
    "nested": [DRAWN[0] % 40, DRAWN[0] % 40 // 8],
    "a chain": [ROWS // 200, (ROWS + 100) // 200],
    "too many cells for a table": [DRAWN[0] % 400, DRAWN[1] % 300],
    "three factors": [DRAWN[0] % 7, DRAWN[1] % 40, DRAWN[2] % 5],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_residuals_and_rank_with_effects_that_dwarf_them(layout, dtype, rng):
    codes = LAYOUTS[layout]
    dummies = sparse.hstack([sparse.csr_array((np.ones(N), (ROWS, c))) for c in codes]).tocsr()
    effects = rng.integers(-1000, 1000, size=(dummies.shape[1], 3))
    columns = (dummies @ effects + rng.normal(size=(N, 3)) * [1, 0, 100]).astype(dtype)
    weights = (rng.integers(3, size=N) / N).astype(dtype)
    weighted = dummies.multiply(weights[:, None].astype(float)).T
    inverse = np.linalg.pinv((weighted @ dummies).toarray(), 1e-11, hermitian=True)
    exact = columns.astype(float)
    for _ in range(2):
        exact = exact - dummies @ (inverse @ (weighted @ exact))

    factors = [Factor(c.astype(np.int32) + 1, None, int(c.max()) + 1) for c in codes]
    found = jax.jit(within)(columns, weights, factors)
    live = weights > 0
    assert found.has_converged
    assert found.rank == 2
    assert not np.asarray(found.residuals)[:, 1].any()
    rounding = 4000 * np.finfo(dtype).eps * (1 if dtype is np.float32 else 100)
    np.testing.assert_allclose(np.asarray(found.residuals)[live], exact[live], atol=rounding)
    rebuilt = dummies @ np.vstack(found.effects).astype(float) + exact
    np.testing.assert_allclose(rebuilt[live], columns[live], atol=10 * rounding)
