"""`penalty=`, and strengths by term, against optimality conditions, SciPy and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy
from hypothesis import given
from hypothesis import strategies as st

import jaxsl as sl
from jaxsl.penalties import Bounds, GroupL1, Penalty, Quadratic
from tests.support import assert_close, coefficients

GROUPS = np.array([0, 0, 0, 1, 1, 2, 3, 3])
seeds = given(st.integers(0, 2**16))


def rows(seed=0, n_rows=60, spread=0):
    """Correlated columns, whose units differ by up to 10^spread each way."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 8)) + rng.normal(size=(n_rows, 1))
    y = X @ (rng.normal(size=8) * (GROUPS != 1)) + rng.normal(size=n_rows)
    X = X * 10.0 ** rng.uniform(-spread, spread, 8)[None]
    return np.float32(X).astype(float), np.float32(y).astype(float)


def table():
    X, y = rows()
    levels = np.array(["b", "a", "c"])[np.digitize(X[:, 2], [-0.5, 0.5])]
    return pd.DataFrame({"u": X[:, 0], "v": X[:, 1], "site": levels, "y": y})


def assert_meets_the_group_conditions(coef, gradient, strength, scale):
    for group in np.unique(GROUPS):
        own, slope = coef[group == GROUPS], gradient[group == GROUPS]
        limit = strength * np.sqrt(own.size)
        if own.any():
            missed = slope + limit * own / np.linalg.norm(own)
            assert np.abs(missed.T / scale[group == GROUPS]).max() < 2e-4
        else:
            assert np.linalg.norm(slope) <= limit * (1 + 1e-4)


@seeds
def test_the_group_lasso_meets_its_optimality_conditions(seed):
    X, y = rows(seed, spread=3 * (seed % 2))
    strength = 0.5 ** (seed % 7)
    result = sl.fit(sl.LinearRegression(penalty=GroupL1(strength, groups=GROUPS)), X, y)
    coef = np.asarray(result.params.coef, float)
    centred = X - X.mean(axis=0)
    gradient = centred.T @ (centred @ coef - y) / len(y)
    assert_meets_the_group_conditions(coef, gradient, strength, X.std(axis=0) * y.std())


@pytest.mark.slow
def test_the_group_lasso_on_wide_data_and_on_a_softmax():
    X, y = rows(n_rows=6)
    coef = np.float64(
        sl.fit(sl.LinearRegression(penalty=GroupL1(0.01, groups=GROUPS)), X, y).params.coef
    )
    centred = X - X.mean(axis=0)
    assert_meets_the_group_conditions(coef, centred.T @ (centred @ coef - y) / 6, 0.01, np.ones(8))

    X, y = rows()
    labels = np.digitize(y, [-1, 1])
    result = sl.fit(sl.SoftmaxRegression(penalty=GroupL1(0.04, groups=GROUPS)), X, labels)
    gradient = X.T @ (np.float64(sl.predict_proba(result, X)) - np.eye(3)[labels]) / len(y)
    coef = np.float64(result.params.coef)
    assert 0 < np.count_nonzero(coef) < coef.size
    assert_meets_the_group_conditions(coef, gradient, 0.04, np.ones(8))


@seeds
def test_bounds_agree_with_scipy(seed):
    X, y = rows(seed, spread=4 * (seed % 2))
    scale = X.std(axis=0)
    lower, upper = np.float32([-0.2 / scale, np.where(GROUPS == 0, np.inf, 0.3) / scale])
    result = sl.fit(sl.LinearRegression(penalty=Bounds(lower, upper)), X, y)
    limits = lower * scale, upper * scale
    peer = scipy.optimize.lsq_linear((X - X.mean(0)) / scale, y - y.mean(), limits, "bvls", 1e-14)
    coef = np.asarray(result.params.coef)
    assert_close(coef * scale, peer.x)
    np.testing.assert_array_equal((coef == lower) | (coef == upper), peer.active_mask != 0)


@pytest.mark.slow
def test_a_lasso_within_bounds_agrees_with_scipy(dtype):
    X, y = rows()
    sign = np.sign(y)
    result = sl.fit(sl.LogisticRegression(l1=0.02, l2=0.01, penalty=Bounds(0, 0.5)), X, sign)

    def objective(x):
        margins = sign * (x[0] + X @ x[1:])
        slopes = -sign * scipy.special.expit(-margins) / len(y)
        value = np.logaddexp(0, -margins).mean() + 0.02 * x[1:].sum() + 0.005 * x[1:] @ x[1:]
        return value, np.r_[slopes.sum(), slopes @ X + 0.02 + 0.01 * x[1:]]

    options = {"bounds": [(None, None)] + 8 * [(0, 0.5)], "jac": True, "tol": 1e-15}
    peer = scipy.optimize.minimize(objective, np.zeros(9), **options)
    assert_close(coefficients(result), peer.x, double=1e-6)
    np.testing.assert_array_equal(result.params.coef == 0, peer.x[1:] == 0)
    assert_close(result.info.objective, peer.fun)
    assert_close(sl.objective(result.model, result.params, X, sign), peer.fun)


@pytest.mark.slow
@pytest.mark.parametrize(
    "penalty", [GroupL1(0.2, groups=GROUPS), Bounds(0), lambda coef: jnp.sum(coef**4)]
)
def test_sparse_columns_give_the_fit_of_dense_ones(penalty):
    X, y = rows()
    X = np.where(np.abs(X) > 1, X, 0)
    model = sl.LinearRegression(penalty=penalty)
    sparse, dense = (sl.fit(model, each, y).params for each in (scipy.sparse.csr_array(X), X))
    assert_close(sparse.coef, dense.coef)
    np.testing.assert_array_equal(sparse.coef == 0, dense.coef == 0)


@pytest.mark.slow
def test_a_quadratic_and_a_function_have_the_closed_form(dtype):
    X, y = rows()
    differences = np.diff(np.eye(8), axis=0)
    matrix, centred = differences.T @ differences, X - X.mean(axis=0)
    desired = np.linalg.solve(centred.T @ centred / len(y) + 3 * matrix, centred.T @ y / len(y))
    for penalty in Quadratic(matrix, strength=3), lambda coef: 1.5 * jnp.sum(jnp.diff(coef) ** 2):
        assert_close(sl.fit(sl.LinearRegression(penalty=penalty), X, y).params.coef, desired)
    sparse = sl.fit(
        sl.LinearRegression(penalty=Quadratic(3 * matrix)), scipy.sparse.csr_array(X), y
    )
    assert_close(sparse.params.coef, desired)


class Ball(Penalty):
    radius: float

    def value(self, coef):
        return jnp.where(jnp.linalg.norm(coef) <= self.radius * (1 + 1e-9), 0.0, jnp.inf)

    def prox(self, coef, step):
        return coef * jnp.minimum(1, self.radius / jnp.linalg.norm(coef))


@pytest.mark.slow
def test_a_users_constraint_gives_the_ridge_that_has_its_norm(dtype):
    X, y = rows(spread=1)
    ridge = sl.fit(sl.LinearRegression(l2=0.7), X, y)
    result = sl.fit(sl.LinearRegression(penalty=Ball(np.linalg.norm(ridge.params.coef))), X, y)
    assert_close(coefficients(result), coefficients(ridge), double=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    "penalty",
    [
        lambda h: GroupL1(h / 4, groups=GROUPS),
        lambda h: Bounds(-h, h),
        lambda h: Ball(h),
        lambda h: lambda coef: h * jnp.sum(coef**4),
    ],
    ids=["group", "bounds", "own", "function"],
)
def test_gradients_match_finite_differences(penalty):
    X, y = rows()

    def outcome(h, shift):
        result = sl.fit(sl.LogisticRegression(penalty=penalty(h)), X + shift * X**2, y > 0)
        return jnp.sum(jnp.sin(result.params.coef)) + result.params.intercept

    at, step = np.float32([0.3, 0.0]), np.float32(2e-3 * np.eye(2))
    around = jax.vmap(outcome)(*np.vstack([at + step, at - step]).T)
    desired = (around[:2] - around[2:]) / 4e-3
    np.testing.assert_allclose(jax.grad(outcome, (0, 1))(*at), desired, 3e-3, 3e-4)


@pytest.mark.slow
def test_a_path_and_a_search_take_a_group_lasso_whose_groups_are_the_terms(tmp_path):
    frame, formula = table(), "y ~ spline(u, 3) + v + site"
    model, grid = sl.LinearRegression(penalty=GroupL1(1.0)), {"penalty.strength": [9, 0.2, 0.01]}
    path = sl.selection.path(model, frame, formula, grid=grid)
    is_zero = np.asarray(path.params.coef) == 0
    assert path.feature_names[-3:] == ("site[a]", "site[b]", "site[c]")
    assert 7 == is_zero[0].sum() > is_zero[1].sum() > is_zero[2].sum() == 0
    assert is_zero[1, :3].std() == is_zero[1, 4:].std() == 0
    search = sl.selection.grid_search(model, frame, formula, 3, grid=grid)
    assert search.candidates[search.best]["penalty.strength"] < 9
    sl.save(tmp_path / "fit.npz", path)
    assert_close(sl.predict(sl.load(tmp_path / "fit.npz"), frame), sl.predict(path, frame))


def test_strengths_by_term_are_those_by_feature():
    frame = table()
    named = sl.fit(sl.LinearRegression(l2={"site": 2.0, "u": 0.5}, l1={"v": 0.1}), frame, "y")
    assert named.feature_names == ("u", "v", "site[a]", "site[b]", "site[c]")
    placed = sl.LinearRegression(l2=[0.5, 0, 2, 2, 2], l1=[0, 0.1, 0, 0, 0])
    assert_close(coefficients(named), coefficients(sl.fit(placed, frame, "y")))
    # A factor that is not penalised keeps its reference level.
    assert "site[a]" not in sl.fit(sl.LinearRegression(l2={"u": 1}), frame, "y").feature_names


@pytest.mark.slow
def test_a_coefficient_at_its_bound_has_no_test_and_the_others_are_given_it():
    frame = table()
    free = sl.fit(sl.LinearRegression(), frame, "y ~ u + v + site")
    limit = float(free.params.coef[0]) + 1
    bounds = Bounds(lower={"u": limit, "site[b]": -100})
    result = sl.fit(sl.LinearRegression(penalty=bounds), frame, "y ~ u + v + site")
    held = sl.fit(sl.LinearRegression(), frame, f"y ~ v + site + offset({limit} * u)")
    ours, desired = (sl.inference.summary(each, frame) for each in (result, held))
    assert "no test: at its bound" in str(ours)
    assert np.isnan(ours.p_value[1])
    assert_close(np.delete(ours.se, 1), desired.se)
    assert_close(np.delete(ours.p_value, 1), desired.p_value, 1e-3)


@pytest.mark.slow
def test_bounds_that_leave_the_data_separated_say_so():
    X, y = np.array([[-2.0], [-1], [1], [2]]), [0, 0, 1, 1]
    with pytest.warns(sl.SeparationWarning):
        sl.fit(sl.LogisticRegression(penalty=Bounds(0, np.inf)), X, y)
    assert sl.fit(sl.LogisticRegression(penalty=Bounds(0, 3)), X, y).params.coef[0] == 3


GROUPED = sl.LinearRegression(penalty=GroupL1(0.1))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: sl.LinearRegression(penalty="l1"), "a lasso l1="),
        (lambda: sl.LinearRegression(penalty=GroupL1(-1)), "strength must be finite and not neg"),
        (lambda: sl.LinearRegression(penalty=GroupL1(1, groups=[0, 1])), "groups has 2 entries"),
        (lambda: sl.LinearRegression(penalty=Quadratic(np.eye(2))), "X has 8 columns"),
        (lambda: sl.LinearRegression(penalty=jnp.square), "must give one number"),
        (lambda: sl.LinearRegression(l2={"age": 1}), "names 'age', which is no term"),
        (lambda: sl.LinearRegression(l2={"x0": [1, 2]}), "to one number"),
        (lambda: sl.LinearRegression(l2="auto"), 'numbers or "evidence"'),
        (lambda: sl.Linear(sl.losses.Absolute(), penalty=Bounds(0)), "needs a smooth loss"),
        (lambda: GROUPED.replace(solver=sl.solvers.LBFGS()), "the default solver"),
        (lambda: sl.KernelMachine(GROUPED), "no l1 or penalty"),
        (lambda: sl.FirthRegression(penalty=Bounds(0)), "no penalty="),
        pytest.param(
            lambda: sl.LinearRegression(penalty=Bounds(1, 0)),
            "above its upper",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_what_is_not_served_is_refused(model, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sl.fit(model(), *rows())


def test_no_verb_overlooks_a_penalty():
    X, y = rows()
    result = sl.fit(GROUPED.replace(penalty=GroupL1(0.1, groups=GROUPS)), X, y)
    with pytest.raises(TypeError, match="use a bootstrap"):
        sl.inference.summary(result, X, y)
    with pytest.raises(TypeError, match="no other penalty"):
        sl.scale.fit_stream(GROUPED, [(X, y)])
    with pytest.raises(TypeError, match="absorbed factors takes numbers"):
        sl.fit(GROUPED, table(), "y ~ u | site")
