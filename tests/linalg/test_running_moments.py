import numpy as np
import pytest

from jaxsl.linalg import running_moments
from jaxsl.linalg.running_moments import Moments


@pytest.mark.parametrize(
    ("gap", "unit", "is_condensed"),
    [(1, 1, True), (1e-7, 1, False), (1, 1e-170, False), (1, 1e170, False)],
    ids=["well conditioned", "collinear", "squares vanish", "squares overflow"],
)
def test_a_running_root_is_that_of_one_factorisation(rng, gap, unit, is_condensed):
    rows = rng.normal(size=(6000, 4))
    rows[:, 1] = rows[:, 0] + gap * rows[:, 1]
    rows[:2000, 2] = 0
    units = np.array([1, 1, 1, unit])
    moments = Moments.empty(4)
    with np.errstate(all="ignore"):
        for block in np.split(rows * units, 3):
            assert (len(running_moments._condensed(block)) <= 4) == is_condensed
            moments.add(block, np.ones(len(block)))
    desired = np.linalg.qr(rows - rows.mean(axis=0), mode="r")
    actual = np.diagonal(moments.roots[0]) / units
    np.testing.assert_allclose(np.abs(actual), np.abs(np.diagonal(desired)), rtol=1e-13 / gap)
