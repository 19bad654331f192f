import numpy as np
import pytest
from scipy import interpolate, linalg

import jaxsl as sl
from tests.support import assert_close


def features(x, df, queries):
    model = sl.Pipeline([sl.features.Spline(df)], sl.LinearRegression(l2=1.0))
    return sl.transform(sl.fit(model, x[:, None], x), queries[:, None])


@pytest.mark.parametrize("df", [1, 4])
def test_the_basis_is_the_null_space_of_the_b_splines_end_curvatures(dtype, rng, df):
    x = 1.7e9 + 1e3 * rng.lognormal(size=57)
    ends = np.array([x.min(), x.max()])
    knots = np.pad(np.quantile(x, np.linspace(0, 1, df + 1)), 3, "edge")
    splines = interpolate.BSpline(knots, np.eye(df + 3)[:, 1:], 3)
    rotation = linalg.qr(splines(ends, 2).T)[0][:, 2:]
    queries = np.append(x, [ends[0] - 500, ends[1] + 500])
    beyond = splines(ends) + [[-500], [500]] * splines(ends, 1)
    desired = np.vstack([splines(x), beyond]) @ rotation
    assert_close(features(x, df, queries), desired, 2e-5, 1e-8)


def test_knots_that_tie_with_an_end_leave_a_full_basis(rng):
    x = np.append(np.zeros(40), rng.uniform(size=17))
    assert np.linalg.matrix_rank(features(x, 4, x), 1e-4) == 4


def test_a_constant_column_gives_constant_features():
    assert np.ptp(features(np.ones(57), 4, np.ones(57)), axis=0).max() == 0
