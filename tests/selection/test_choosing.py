"""The choice of a candidate for each output is the one that each would make alone."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxsl.selection.choosing import chosen


@given(st.integers(0, 999), st.booleans())
def test_each_output_gets_the_best_or_the_least_within_an_error(seed, has_ranks):
    rng = np.random.default_rng(seed)
    gains, ranks = rng.normal(size=(6, 4, 5)), rng.integers(4, size=6).tolist()
    gains[0, 1] = gains[:, :, 4] = np.nan
    expected = []
    for own in gains.T[:4, :, 1:]:
        means = own.mean(axis=0)
        least = means.max() - has_ranks * own[:, means.argmax()].std(ddof=1) / 2
        near = [(ranks[i + 1], -mean, i + 1) for i, mean in enumerate(means) if mean >= least]
        expected.append(min(near)[2])
    assert chosen(gains, ranks if has_ranks else None).tolist() == [*expected, 1]
    assert chosen(gains[:, :, 0], ranks if has_ranks else None) == expected[0]
