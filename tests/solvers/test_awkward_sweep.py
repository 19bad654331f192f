"""A seeded slice of the accuracy benchmark."""

import collections
import dataclasses

import numpy as np
import pytest

from benchmarks import accuracy
from benchmarks._awkward import awkward_table

SHAPE = (1000, 9)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["logistic", "poisson", "huber", "lasso", "quantile", "hinge"])
def test_statuses_of_small_fits_can_be_believed(family):
    _assert_believable(accuracy.verdicts("eager", family, range(20), SHAPE))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "family"), [("jit", "probit"), ("vmap", "tweedie"), ("stream", "gamma")]
)
def test_statuses_of_large_fits_can_be_believed(mode, family):
    _assert_believable(accuracy.verdicts(mode, family, range(6)))


def test_heavy_rows_on_their_kinks_are_fitted_whatever_the_rounding():
    """Powers of years make each score a difference of large terms. Row order varies its error."""
    table = awkward_table(1, "quantile", *SHAPE)
    assert {"years_and_powers", "a few huge weights"} <= set(table.flaws)
    for seed in range(24):
        order = np.random.default_rng(seed).permutation(SHAPE[0])
        rows = {name: getattr(table, name)[order] for name in ("X", "y", "weight")}
        [(result, _)] = accuracy.fits("eager", "quantile", dataclasses.replace(table, **rows))
        assert accuracy.verdict("quantile", result, table) == "right"


def _assert_believable(verdicts):
    verdicts = list(verdicts)
    assert [each for each in verdicts if each[0].isupper()] == []
    counts = collections.Counter(each[0] for each in verdicts)
    assert not counts["gave up"]
    assert counts["right"] >= 0.8 * len(verdicts)


@pytest.mark.parametrize("family", ["poisson", "lasso", "quantile"])
def test_the_judge_sees_a_fit_to_other_rows(family):
    table = awkward_table(1, family, *SHAPE)
    table.weight[:] = 1
    half = dataclasses.replace(table, weight=np.arange(SHAPE[0], dtype=np.float32) % 2)
    [(result, _)] = accuracy.fits("eager", family, half)
    assert accuracy.verdict(family, result, half) == "right"
    assert accuracy.verdict(family, result, table) == "WRONG"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "family", "seed", "desired"),
    [("vmap", "gamma", 4, "right"), ("stream", "probit", 9, "gave up")],
    ids=["a shared sample that misleads", "a rank lost to rows of high leverage"],
)
def test_a_hidden_direction_is_found_or_reported(mode, family, seed, desired):
    assert {each[0] for each in accuracy.verdicts(mode, family, [seed])} == {desired}
