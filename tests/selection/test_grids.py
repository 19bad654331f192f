from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import pytest

import jaxsl as sl
from jaxsl.selection import Splits, bootstrap_interval, grid_search, penalties
from tests import tables
from tests.support import assert_close, coefficients, with_formula

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 3)) + np.array([0, 1e3, 0])
SIGNAL = X[:, 0] + RNG.normal(size=120)


def test_a_cross_validated_lasso_matches_cv_glmnet(dtype):
    X, y, recorded = tables.hitters()
    recorded = recorded["alpha_1"]
    model = sl.Pipeline([sl.features.Standardize()], sl.LinearRegression())
    grid = penalties(model, X, y)[: len(recorded["lambda"])]
    assert_close(grid, recorded["lambda"], 1e-5, 1e-10, floor=0)
    test = np.arange(len(y)) % 10 == np.arange(10)[:, None]
    metric = sl.metrics.mean_squared_error
    search = grid_search(
        model, X, y, grid={"model.l1": grid}, splits=Splits(~test, test), metric=metric
    )
    assert_close(search.model.model.l1, recorded["min"], 1e-5, 1e-10)
    best = sl.unstandardize(search.fit)
    found = dict(zip(("(Intercept)", *best.feature_names), coefficients(best), strict=True))
    np.testing.assert_allclose(
        [found[name] for name in recorded["terms"]], recorded["cmin"], 2e-3, 1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "y"),
    [
        (sl.LogisticRegression(), SIGNAL > 1),
        (sl.SoftmaxRegression(), np.digitize(SIGNAL, [0, 1])),
        (sl.OrdinalRegression(), np.digitize(SIGNAL, [0, 1])),
        (sl.Linear(sl.losses.Poisson()), np.floor(np.exp(SIGNAL))),
    ],
)
def test_the_first_penalty_is_the_least_that_zeroes_everything(model, y):
    rows = {"sample_weight": np.arange(120) % 3, "offset": X[:, 2] / 3}
    largest = penalties(model, X, y, **rows)[0]
    for factor, is_empty in ((1, True), (0.99, False)):
        coef = sl.fit(model.replace(l1=factor * largest), X, y, **rows).params.coef
        assert np.all(coef == 0) == is_empty


def test_wide_data_get_a_shorter_range_and_bad_input_is_refused():
    grid = penalties(sl.LinearRegression(), X[:2], SIGNAL[:2], n=5)
    np.testing.assert_allclose(grid[-1] / grid[0], 0.01, 1e-5)
    with pytest.raises(TypeError, match="takes l1"):
        penalties(sl.LDA(), X, SIGNAL > 0)
    with pytest.raises(ValueError, match="vary"):
        penalties(sl.LinearRegression(), X, np.ones(120))


@pytest.mark.slow
def test_a_bootstrap_of_groups_has_names_and_the_errors_of_clusters():
    rng = np.random.default_rng(1)
    groups = np.arange(600) // 6
    frame = pd.DataFrame({"dose": np.exp(rng.normal(size=100))[groups] + 3})
    y = rng.normal(size=100)[groups] + rng.normal(size=600) / 3
    model = with_formula("log(dose)", sl.LinearRegression())
    found = bootstrap_interval(model, frame, y, groups=groups, key=jax.random.key(0))
    assert found.names == ("log(dose)", "intercept")
    table = sl.inference.summary(sl.fit(model, frame, y), frame, y, cov="cluster", groups=groups)
    np.testing.assert_allclose([found.se.intercept, *found.se.coef], table.se, 0.2)
    np.testing.assert_allclose(
        found.to_frame()["se"],
        np.std([*found.draws.coef.T, found.draws.intercept], 1, ddof=1),
        1e-4,
    )


class Slope(NamedTuple):
    coef: float


@pytest.mark.slow
def test_a_bootstrap_names_the_users_own_parameters_by_their_paths():
    model = sl.Differentiable(lambda p, X: p.coef * X[:, 0], Slope(1.0), sl.losses.Squared())
    frame = pd.DataFrame(X, columns=list("abc"))
    found = bootstrap_interval(model, frame, SIGNAL, key=jax.random.key(0), n_resamples=5)
    assert found.names == ("coef",)
