"""Sums, samples and moments of rows."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxsl.linalg.moments import Classes
from jaxsl.linalg.order import median
from jaxsl.linalg.sampling import spread_rows, typical_row
from jaxsl.linalg.segments import segment_totals
from tests.support import assert_close

totals_of_fifty = jax.jit(lambda values, segments: segment_totals(values, segments, 50))


@given(st.integers(0, 2**32 - 1), st.floats(0.01, 10))
def test_segment_totals_keep_their_digits_however_uneven_the_segments(seed, concentration):
    rng = np.random.default_rng(seed)
    segments = rng.choice(50, 100_000, p=rng.dirichlet(np.full(50, concentration)))
    values = np.full(100_000, rng.random(), np.float32)
    desired = np.bincount(segments, values.astype(float), 50)
    assert_close(totals_of_fifty(values, segments), desired, 5e-6, floor=0)


def test_rows_are_drawn_in_proportion_to_their_weights():
    rows = jax.jit(spread_rows, static_argnums=1)(np.float32([0, 1, 0, 3, 6]), 100)
    assert np.bincount(rows).tolist() == [0, 10, 0, 30, 60]


def test_a_typical_row_ignores_outliers_and_deleted_rows(rng):
    values = rng.normal(size=(100, 2))
    values[:50] = np.nan
    values[60] = 1e30
    found = jax.jit(typical_row)(values, (np.arange(100) >= 50) / 50)
    assert (np.abs(found) < 1).all()


def test_a_weighted_median_is_that_of_the_repeated_rows(dtype, rng):
    values = rng.random(20)
    counts = rng.integers(0, 4, 20)
    assert_close(jax.jit(median)(values, counts * 1.0), np.median(np.repeat(values, counts)))


def test_class_scatters_of_off_centre_rows(dtype, rng):
    X = (1000 + rng.normal(size=(90, 3))).astype(dtype)
    index = np.arange(90, dtype=np.int32) % 3

    @jax.jit
    def scatters(X, index):
        classes = Classes.of(X, index, jnp.ones(90), 3)
        return classes.scatters(diagonal=False), classes.pooled_scatter(diagonal=False)

    desired = np.array([29 * np.cov(X[index == k].T.astype(float)) for k in range(3)])
    jax.tree.map(assert_close, scatters(X, index), (desired, desired.sum(axis=0)))
