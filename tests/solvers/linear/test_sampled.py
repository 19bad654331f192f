"""The tuned path, on data that a sample of rows misrepresents."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import jaxsl as sl
from jaxsl.solvers import auto
from tests.routes import forced
from tests.support import assert_close, coefficients

N_ROWS = 40_003
SAMPLED = forced(auto.sampled_lbfgs_until_in_doubt, auto.careful_newton_onward)
WITHOUT_FALLBACK = forced(auto.sampled_lbfgs_until_in_doubt)


def awkward(kind):
    rng = np.random.default_rng(0)
    X, weight = rng.normal(size=(N_ROWS, 5)), np.ones(N_ROWS)
    X[:, 1] += 2 * X[:, 0]
    if kind == "heavy tails":
        X[:, 2:4] = rng.standard_cauchy((N_ROWS, 2))
    level = {"rare class": -9.5}.get(kind, 0.3)
    steepness = {"nearly separated": 60}.get(kind, 1)
    y = rng.random(N_ROWS) < expit(level + steepness * X @ [1, -0.5, 0.3, 0.2, 0])
    rare = np.array([11, 2222, 33_333, 40_002])
    if kind in ("rare dummy", "rare reference level"):
        X[:, 4], y[rare] = np.isin(np.arange(N_ROWS), rare), [0, 1, 1, 1]
    if kind == "rare reference level":
        X[:, 3] = (X[:, 3] > 0) * (1 - X[:, 4])
        X[:, 4] = 1 - X[:, 3] - X[:, 4]
    if kind == "unscaled":
        X = X * [1e-6, 1, 1e7, 50, 1] + [0, 2000, 0, 1.7e9, 0]
    if kind == "collinear":
        X[:, 4] = X[:, 0] + 1e-2 * X[:, 4]
    if kind == "one far row":
        X[17], y[17] = 1e6 * np.array([1, -1, 1, 1, 0]), 1
    if kind == "mostly deleted":
        weight = (rng.random(N_ROWS) < 0.005) * rng.lognormal(size=N_ROWS)
    order = np.lexsort([X[:, 0], y]) if kind == "sorted" else np.arange(N_ROWS)
    return X[order], y[order].astype(int), weight


def newton_reference(X, y, weight, l2=0.0):
    """Scores and coefficients from damped Newton steps in float64, written without the library."""
    centre = np.median(X, axis=0)
    scale = np.percentile(np.abs(X - centre), 90, axis=0)
    scale[scale == 0] = 1
    design, shares = np.c_[np.ones(len(X)), (X - centre) / scale], weight / weight.sum()
    x, ridge = np.zeros(design.shape[1]), np.r_[0, l2 / scale**2]
    for step in range(80):
        p, q = expit(design @ x), expit(-design @ x)
        hessian = design.T @ (design * (shares * p * q)[:, None]) + np.diag(ridge)
        gradient = design.T @ (shares * np.where(y, -q, p)) + ridge * x
        x -= np.linalg.solve(hessian, gradient) / (2 if step < 20 else 1)
    return x[1:] / scale, scale


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        "plain",
        "unscaled",
        "sorted",
        "rare dummy",
        "rare reference level",
        "rare class",
        "heavy tails",
        "one far row",
        "collinear",
        "nearly separated",
        "mostly deleted",
    ],
)
def test_it_reaches_the_minimiser(dtype, kind):
    X, y, weight = awkward(kind)
    result = sl.fit(sl.LogisticRegression(solver=SAMPLED), X, y, sample_weight=weight)
    coef, scale = newton_reference(X, y, weight)
    assert_close(result.params.coef * scale, coef * scale, 2e-4, 2e-8)


def with_far_rows(seed, n_far, power):
    rng, truth = np.random.default_rng(seed), np.array([1, -0.5, 0.3, 0.2, 0])
    X, weight = rng.normal(size=(300, 5)), np.arange(300) >= n_far
    y = rng.random(300) < expit(X @ truth)
    coef, _ = newton_reference(X, y, weight)
    X[:n_far] = 10**power * (X[:n_far] + 3 * coef)
    y[:n_far] = X[:n_far] @ coef > 0
    return X, y, coef


@pytest.mark.slow
@given(seed=st.integers(0, 10_000), n_far=st.integers(1, 3), power=st.integers(3, 6))
@example(seed=1011, n_far=3, power=6)  # Two rows' scores dwarf the change in the third's.
@example(seed=138, n_far=1, power=5)  # Cholesky's pivots hide the weak direction.
def test_far_rows_on_their_own_side_leave_the_fit_of_the_others(dtype, seed, n_far, power):
    X, y, coef = with_far_rows(seed, n_far, power)
    assume(np.abs(X[:n_far] @ coef).min() > 100)
    assert_close(sl.fit(sl.LogisticRegression(), X, y).params.coef, coef)


@pytest.mark.slow
def test_a_gradient_that_far_rows_make_small_does_not_pass_for_convergence():
    X, y, coef = with_far_rows(seed=2, n_far=3, power=7)
    assert_close(sl.fit(sl.LogisticRegression(solver=sl.solvers.LBFGS()), X, y).params.coef, coef)


@pytest.mark.parametrize("kind", ["plain", "unscaled", "sorted"])
def test_it_takes_few_passes_and_no_fallback_on_ordinary_data(dtype, kind):
    X, y, weight = awkward(kind)
    result = sl.fit(sl.LogisticRegression(solver=WITHOUT_FALLBACK), X, y, sample_weight=weight)
    coef, scale = newton_reference(X, y, weight)
    assert_close(result.params.coef * scale, coef * scale, 2e-4, 2e-8)
    assert result.info.n_iter <= (4 if dtype == np.float32 else 8)


@pytest.mark.parametrize("seed", range(3))
def test_levels_that_only_the_sample_separates_need_no_fallback(seed):
    rng = np.random.default_rng(seed)
    level = rng.choice(21, N_ROWS, p=np.r_[0.98, np.full(20, 0.001)])
    X = np.c_[level[:, None] == np.arange(1, 21), rng.normal(size=N_ROWS)]
    y = (rng.random(N_ROWS) < expit(X[:, -1])).astype(int)
    result = sl.fit(sl.LogisticRegression(solver=WITHOUT_FALLBACK), X, y)
    assert_close(result.params.coef, newton_reference(X, y, np.ones(N_ROWS))[0], 2e-4)


@pytest.mark.parametrize("kind", ["complete", "rare dummy", "rare reference level"])
def test_separation_is_found_among_many_rows(dtype, kind):
    X, y, weight = awkward(kind)
    y[11] = 1
    y = (X[:, 0] > X[:, 2]).astype(int) if kind == "complete" else y
    with pytest.warns(sl.SeparationWarning):
        sl.fit(sl.LogisticRegression(solver=SAMPLED), X, y, sample_weight=weight)


@pytest.mark.slow
def test_a_sweep_shares_its_work_and_keeps_its_entries_apart():
    X, y, _ = awkward("rare dummy")
    rows = np.arange(N_ROWS)
    weights = np.array([rows % 7 > 0, (rows > 5) & (rows < 9000), rows != 11, -1.0 * rows], float)

    def fit(l2, weight):
        return sl.fit(sl.LogisticRegression(l2=l2, solver=SAMPLED), X, y, sample_weight=weight)

    sweep = jax.vmap(jax.vmap(fit, (0, None)), (None, 0))(jnp.array([0, 0.1]), jnp.array(weights))
    converged, separated, invalid = (
        sl.Status.CONVERGED,
        sl.Status.SEPARATED,
        sl.Status.INVALID_INPUT,
    )
    expected = [[converged] * 2, [converged] * 2, [separated, converged], [invalid] * 2]
    assert sweep.info.status.tolist() == expected
    for fold, penalty in [(0, 0), (0, 1), (1, 0), (1, 1), (2, 1)]:
        coef, _ = newton_reference(X, y, weights[fold], l2=0.1 * penalty)
        assert_close(sweep[fold, penalty].params.coef, coef, 2e-4)


@pytest.mark.slow
def test_an_entry_is_not_misled_by_rows_that_only_the_others_weigh(rng):
    """The last entry keeps only a few rows of the reference level."""
    level = rng.integers(4, size=N_ROWS)
    X = np.c_[level[:, None] == np.arange(1, 4), rng.normal(size=(N_ROWS, 9))]
    y = (rng.random(N_ROWS) < expit(X @ rng.normal(size=12) / 3)).astype(int)
    model = sl.LogisticRegression(solver=SAMPLED)
    fit = jax.vmap(lambda weight: sl.fit(model, X, y, sample_weight=weight))
    for _ in range(12):
        weights = np.array([np.ones(N_ROWS), np.ones(N_ROWS), level > 0])
        for label in (0, 1):
            weights[-1, rng.choice(np.flatnonzero((level == 0) & (y == label)), 2)] = 1
        batch = fit(weights)
        assert batch.info.converged.all()
        assert_close(batch.params.coef[-1], newton_reference(X, y, weights[-1])[0], 2e-3)


@pytest.mark.slow
def test_ordinary_folds_and_penalties_need_no_fallback():
    X, y, _ = awkward("ordinary")
    weights = 1.0 * (np.arange(N_ROWS) % 3 != np.arange(3)[:, None])

    def fit(l2, weight):
        model = sl.LogisticRegression(l2=l2, solver=WITHOUT_FALLBACK)
        return sl.fit(model, X, y, sample_weight=weight).info.converged

    assert jax.vmap(fit)(np.array([0, 1e-3, 1]), weights).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_rows", "n_columns", "n_classes"),
    [(20_000, 4, 3), (2000, 110, 20), (150, 2100, 2)],
    ids=["coupled classes", "a block for each class", "diagonal"],
)
def test_each_form_of_metric_matches_scikit_learn(rng, n_rows, n_columns, n_classes):
    X = rng.normal(size=(n_rows, n_columns))
    logits = X @ rng.normal(size=(n_columns, n_classes)) / n_columns**0.5
    y = np.argmax(2 * logits + rng.gumbel(size=logits.shape), axis=1)
    peer = LogisticRegression(C=1 / (0.01 * n_rows), solver="newton-cg", tol=1e-10).fit(X, y)
    model = sl.LogisticRegression if n_classes == 2 else sl.SoftmaxRegression
    result = sl.fit(model(l2=0.01, solver=forced(auto.sampled_lbfgs)), X, y)
    fitted = coefficients(result).reshape(n_columns + 1, -1)
    assert_close(fitted, np.vstack([peer.intercept_, peer.coef_.T]), 2e-4)


@pytest.mark.slow
def test_scratch_memory_stays_under_half_of_x():
    X, y = (
        jax.ShapeDtypeStruct((524_288, 128), np.float32),
        jax.ShapeDtypeStruct((524_288,), np.int32),
    )
    compiled = jax.jit(sl.fit).lower(sl.LogisticRegression(), X, y).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * X.size / 2
