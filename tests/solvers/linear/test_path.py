"""The path method, alone and with its fallback."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import ElasticNet, LassoCV

import jaxsl as sl
from jaxsl.runtime.compiling import forget_programs
from jaxsl.runtime.fallback import without_fallbacks
from jaxsl.solvers.newton import path
from tests.support import assert_close

GRID = np.geomspace(1, 0.02, 30)


def sparse_signal(seed, n_rows=60, n_columns=8):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_columns)) + rng.normal(size=(n_rows, 1))
    return X, X[:, 0] - X[:, 1] + rng.normal(size=n_rows)


def mapped(model, X, y, grid=GRID, **rows):
    return jax.vmap(lambda l1: sl.fit(model.replace(l1=l1), X, y, **rows))(grid)


def by_path_alone(*args, **rows):
    """A fit that it gives up on is then NaN."""
    with without_fallbacks():
        return mapped(*args, **rows)


@pytest.fixture
def paths(monkeypatch):
    """The number of penalties in each path that is traced."""
    counts = []
    method = path.lasso_path

    def counted(solver, entry, order):
        counts.append(len(order))
        return method(solver, entry, order)

    monkeypatch.setattr(path, "lasso_path", counted)
    forget_programs()
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(60, 8), (40, 300)], ids=["tall", "wide"])
def test_an_elastic_net_in_any_order_matches_scikit_learn(rng, dtype, paths, shape):
    X, y = sparse_signal(0, *shape)
    weight = rng.integers(3, size=len(y))
    grid = rng.permutation(GRID)
    spoiled = np.where(weight[:, None] > 0, X, np.nan)

    def fit(alpha):
        model = sl.LinearRegression(l1=0.8 * alpha, l2=0.2 * alpha)
        return sl.fit(model, spoiled, y, sample_weight=weight)

    with without_fallbacks():
        results = sl.check(jax.vmap(fit)(grid))
    assert paths == [len(GRID)]
    for alpha, coef in zip(grid, np.asarray(results.params.coef), strict=True):
        peer = ElasticNet(alpha, l1_ratio=0.8, tol=1e-13, max_iter=10**6).fit(X, y, weight)
        assert_close(coef, peer.coef_, 1e-4, 1e-7)
        np.testing.assert_array_equal(coef == 0, peer.coef_ == 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "response", "n_columns"),
    [
        (sl.LogisticRegression(), lambda y: y > 0, 8),
        (sl.LogisticRegression(fit_intercept=False), lambda y: y > 0, 300),
        (sl.Linear(sl.losses.Poisson()), lambda y: np.floor(np.exp(y / 2)), 8),
        pytest.param(sl.Linear(sl.losses.Huber(delta=1.0)), lambda y: y, 8, marks=pytest.mark.slow),
    ],
    ids=["logistic", "wide", "poisson", "huber"],
)
def test_other_losses_meet_the_conditions(dtype, paths, model, response, n_columns):
    X, y = sparse_signal(1, n_columns=n_columns)
    rows = X, response(y)
    offset = np.linspace(-1, 1, len(y))
    results = sl.check(by_path_alone(model, *rows, offset=offset))
    assert paths == [len(GRID)]
    smooth = jax.value_and_grad(lambda params: sl.objective(model, params, *rows, offset=offset))
    value, gradient = jax.vmap(smooth)(results.params)
    coef, slope = np.asarray(results.params.coef), np.asarray(gradient.coef)
    l1 = GRID[:, None]
    assert_close(slope + np.where(coef == 0, -slope.clip(-l1, l1), l1 * np.sign(coef)), 0, 2e-5)
    assert_close(model.fit_intercept * gradient.intercept, 0, 2e-5)
    assert_close(results.info.objective, value + GRID * np.abs(coef).sum(axis=1))


@given(st.integers(0, 2**16), st.integers(-15, 15))
def test_a_columns_units_go_with_its_penalty(seed, power):
    X, y = sparse_signal(seed)
    units = np.r_[10.0**power, -2, np.ones(6)]
    model = sl.LinearRegression()
    plain = by_path_alone(model, X, y, np.outer(GRID, np.ones(8)))
    moved = by_path_alone(model, (X + 1e4) * units, y + 1e5, np.outer(GRID, np.abs(units)))
    assert_close(np.asarray(moved.params.coef) * units, plain.params.coef)


def _with_codes(X, y):
    X[:2, :2] = 500
    return sl.LinearRegression(), X, y, GRID


def _with_a_free_separating_column(X, y):
    X[:, 0] = (y > 1) * 1.0
    return sl.LogisticRegression(), X, y > 0, np.outer(GRID, np.arange(8) > 0)


def _with_a_vanishing_penalty(X, y):
    return sl.LinearRegression(), X[:5], y[:5], 1e-9 * GRID


@pytest.mark.slow
@pytest.mark.parametrize(
    "spoil", [_with_codes, _with_a_free_separating_column, _with_a_vanishing_penalty]
)
@pytest.mark.filterwarnings("ignore::jaxsl.SeparationWarning", "ignore::jaxsl.ConvergenceWarning")
def test_what_needs_safeguards_is_handed_to_proximal_newton(spoil):
    model, X, y, grid = spoil(*sparse_signal(2))
    assert not by_path_alone(model, X, y, grid).info.converged.any()
    results = mapped(model, X, y, grid)
    alone = sl.fit(model.replace(l1=grid[0]), X, y)
    assert results.info.status[0] == alone.info.status
    assert_close(results.params.coef[0], alone.params.coef, 1e-3)


@pytest.mark.slow
def test_the_verbs_take_the_path_method(paths):
    X, y = sparse_signal(3, 3000, 40)
    grid = np.geomspace(1, 1e-3, 200)
    model = sl.LinearRegression(l1=1.0)
    peer = LassoCV(alphas=grid, cv=5, tol=1e-10, max_iter=10**5).fit(X, y)
    error = sl.metrics.mean_squared_error
    splits = sl.selection.kfold(len(y), 5)
    search = sl.selection.grid_search(
        model, X, y, splits, grid={"l1": grid}, metric=error, refit=False
    )
    assert_close(search.scores, peer.mse_path_)
    assert set(paths) == {200}
    paths.clear()
    forget_programs()
    jax.clear_caches()
    results = sl.selection.path(model, X, y, grid={"l1": grid})
    assert paths == [200]
    assert_close(results.params.coef[grid.tolist().index(peer.alpha_)], peer.coef_)


@pytest.mark.slow
def test_paths_are_mapped_and_differentiated_under_jit(paths):
    X, y = sparse_signal(4)
    model = sl.LinearRegression()

    def totals(y):
        return mapped(model, X, y).params.coef.sum(axis=1)

    responses = np.stack([y, -y])
    slopes = jax.jit(jax.vmap(jax.grad(lambda y: totals(y)[15])))(responses)
    assert paths
    used = X[:, np.asarray(sl.fit(model.replace(l1=GRID[15]), X, y).params.coef) != 0]
    assert_close(slopes, jnp.tile(np.linalg.pinv(used - used.mean(axis=0)).sum(axis=0), (2, 1)))


@pytest.mark.slow
def test_a_support_that_grows_through_each_share_of_the_working_set(paths):
    X, y = sparse_signal(0, 900, 520)
    X = X - X.mean(axis=1, keepdims=True) / 2
    grid = np.geomspace(0.3, 0.001, 75)
    result = by_path_alone(sl.LogisticRegression(), X, y > 0, grid)
    coef, intercept = (np.asarray(a, float) for a in (result.params.coef, result.params.intercept))
    gradient = (1 / (1 + np.exp(-coef @ X.T - intercept[:, None])) - (y > 0)) @ X / len(X)
    missed = np.where(
        coef == 0,
        np.abs(gradient) - grid[:, None],
        np.abs(gradient + grid[:, None] * np.sign(coef)),
    )
    sizes = np.count_nonzero(coef, axis=1)
    assert paths == [75]
    assert sizes[24] < 20
    assert sizes[-1] > 0.6 * 520
    assert missed.max() < 1e-5
