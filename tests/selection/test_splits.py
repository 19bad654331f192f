import jax
import numpy as np
import pytest
from sklearn.model_selection import KFold, TimeSeriesSplit

from jaxsl.selection import bootstrap, forward, group_kfold, kfold, stratified_kfold

Y = np.random.default_rng(0).choice(list("aaaabbc"), 47)


def indices(splits):
    return [
        [np.flatnonzero(part).tolist() for part in pair]
        for pair in zip(splits.train, splits.test, strict=True)
    ]


@pytest.mark.parametrize(
    ("ours", "peer"),
    [(lambda: kfold(47, 5), KFold(5)), (lambda: forward(47, 4, gap=2), TimeSeriesSplit(4, gap=2))],
)
def test_they_match_scikit_learn(ours, peer):
    assert indices(ours()) == [[part.tolist() for part in pair] for pair in peer.split(Y)]


@pytest.mark.parametrize("seed", [None, 0])
def test_folds_partition_the_rows_and_respect_classes_and_groups(seed):
    key = None if seed is None else jax.random.key(seed)
    groups = np.arange(47) ** 2 % 13
    plain, stratified, grouped = (
        kfold(47, 3, key=key),
        stratified_kfold(Y, 3, key=key),
        group_kfold(groups, 3, key=key),
    )
    for splits in (plain, stratified, grouped):
        assert (splits.test.sum(axis=0) == 1).all()
        assert (splits.train + splits.test == 1).all()
    assert (plain.test[0, :16] == 1).all() == (key is None)
    assert np.ptp(np.asarray(stratified.test) @ (Y[:, None] == np.unique(Y)), axis=0).max() <= 1
    assert all(not set(groups[train]) & set(groups[test]) for train, test in indices(grouped))


def test_bootstrap_draws_n_rows_and_tests_on_the_rest():
    splits = bootstrap(47, 2000, key=jax.random.key(0))
    assert (splits.train.sum(axis=1) == 47).all()
    assert (splits.train * splits.test == 0).all()
    assert abs(splits.test.mean() - (46 / 47) ** 47) < 0.005


def test_too_many_folds_are_refused():
    with pytest.raises(ValueError, match="number of groups must be at least 4, not 3"):
        group_kfold(Y, 4)
