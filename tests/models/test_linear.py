import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special
from sklearn.linear_model import LogisticRegression

import jaxsl as sl
from tests import tables
from tests.support import assert_close, coefficients, column, expected, read_csv


def test_saheart_matches_r_and_the_book(dtype):
    X, y, reference = tables.saheart()
    result = sl.fit(sl.LogisticRegression(), X, y)
    assert_close(coefficients(result), reference["coef"], 2e-5, 1e-10, floor=0.01)
    assert_close(2 * len(y) * result.info.objective, reference["deviance"], 1e-6, 1e-12)
    published = expected("saheart")["published"]["table_4_2"]["coef"]
    np.testing.assert_allclose(coefficients(result), published, atol=5e-4)


def test_probit_matches_statsmodels(dtype):
    X, y, _ = tables.saheart()
    peer = sm.Probit(y, sm.add_constant(X)).fit(tol=1e-13, disp=False)
    result = sl.fit(sl.ProbitRegression(), X, y)
    assert_close(coefficients(result), peer.params, 2e-5, 1e-10, floor=0.01)
    assert_close(sl.predict_proba(result, X)[:, 1], peer.predict(), 1e-5, 1e-10)


def test_vowel_softmax_matches_r(dtype):
    train, test = read_csv("vowel/train.csv"), read_csv("vowel/test.csv")
    y, y_test, reference = train.pop("y"), test.pop("y"), expected("vowel")["R"]["softmax"]
    result = sl.fit(sl.SoftmaxRegression(), train, y)
    assert np.sum(np.asarray(sl.predict(result, train)) != y) == reference["train_errors"]
    assert np.sum(np.asarray(sl.predict(result, test)) != y_test) == reference["test_errors"]
    assert_close(2 * len(y) * result.info.objective, reference["deviance"], 1e-5, 1e-9)
    assert_close(coefficients(result).sum(axis=1), 0, 1e-4, 1e-11)


def test_prostate_least_squares_and_ridge_match_r(dtype):
    X, y, X_test, y_test = tables.prostate()
    reference = expected("prostate")["R"]
    result = sl.fit(sl.LinearRegression(), X, y)
    assert_close(coefficients(result), reference["ls"]["coef"], 2e-6, 1e-13)
    assert round(np.mean((np.asarray(sl.predict(result, X_test)) - y_test) ** 2), 3) == 0.521
    ridge = reference["ridge"]["df5"]
    result = sl.fit(sl.LinearRegression(l2=ridge["lambda"] / len(y)), X, y)
    assert_close(coefficients(result), ridge["coef"], 2e-6, 1e-12)


def test_adult_unscaled_matches_r(dtype):
    reference = expected("adult")["R"]["logit"]
    result = sl.fit(sl.LogisticRegression(), *tables.adult("train", reference["terms"]))
    errors = np.abs(coefficients(result) - reference["coef"]) / reference["se"]
    assert_close(errors, 0, 2e-3, 1e-6)
    X, y = tables.adult("test", reference["terms"])
    assert np.sum(sl.predict(result, X) != y) == reference["test_errors"]


def test_a_large_off_centre_column(dtype):
    X, y = 1.7e9 + 86400 * column(0, 0, 0, 0, 1, 1, 1, 1), [0, 0, 0, 1, 0, 1, 1, 1]
    result = sl.fit(sl.LogisticRegression(), X, y)
    assert_close(result.params.coef, [2 * np.log(3) / 86400], 1e-6, 1e-12, floor=0)
    assert_close(sl.predict_proba(result, X)[[0, -1], 1], [0.25, 0.75], 1e-6, 1e-12)


def test_weights_against_repeats(dtype):
    X, y = column(0, 1, 2, 3, 4, 5), [0, 0, 1, 0, 1, 1]
    result = sl.fit(sl.LogisticRegression(), X, y, sample_weight=[3, 1, 1, 4, 0, 1])
    assert_close(coefficients(result), [-3.8625004, 0.9470281], 2e-6, 1e-7)


def test_the_intercept_is_not_penalised(dtype):
    result = sl.fit(sl.LogisticRegression(l2=1), np.zeros((10, 1)), [0] + [1] * 9)
    assert_close(sl.predict_proba(result, [[0.0]]), [[0.1, 0.9]], 1e-6, 1e-12)


def sample(seed, n_classes=2):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(120, 3))
    logits = X @ rng.normal(size=(3, n_classes)) / 2
    return X, np.argmax(logits + rng.gumbel(size=logits.shape), axis=1)


def test_penalised_softmax_matches_scikit_learn_and_temperature_scales_it(dtype):
    X, y = sample(0, 4)
    peer = LogisticRegression(C=1 / (0.05 * len(y)), solver="newton-cg", tol=1e-13).fit(X, y)
    result = sl.fit(sl.Linear(sl.losses.Softmax(), l2=0.05), X, y)
    assert_close(result.params.coef, peer.coef_.T, 1e-5, 1e-8)
    warm = sl.fit(sl.Linear(sl.losses.Softmax(temperature=3), l2=0.05 / 9), X, y)
    assert_close(warm.params.coef, 3 * peer.coef_.T, 1e-5, 1e-8)
    assert_close(sl.predict_proba(warm, X), peer.predict_proba(X), 1e-5, 1e-8)


def test_offset_weights_and_a_penalty_for_each_feature_without_an_intercept(dtype, rng):
    X, y = sample(1)
    X, l2, offset, weight = X + 2, np.array([0, 0.1, 3]), rng.normal(size=120), rng.random(120)
    model = sl.LogisticRegression(l2=l2, fit_intercept=False)

    def gradient(coef):
        return X.T @ (weight * (special.expit(X @ coef + offset) - y)) / weight.sum() + l2 * coef

    result = sl.fit(model, X, y, sample_weight=weight, offset=offset)
    coef = optimize.root(gradient, np.zeros(3), tol=1e-14).x
    assert_close(coefficients(result), [0, *coef], 1e-5, 1e-10)
    assert_close(sl.decision_function(result, X, offset=offset), X @ coef + offset, 1e-5, 1e-10)


@pytest.mark.parametrize("delta", [1e-2, 1.0, 1e4])
def test_huber_with_wild_outliers_is_stationary(dtype, rng, delta):
    X = rng.normal(size=(120, 3)) * [1, 1e3, 1e-3]
    y = 50 + X @ [2, 1e-3, 1e3] + rng.normal(size=120) + 1e6 * (np.arange(120) < 6)
    result = sl.fit(sl.Linear(sl.losses.Huber(delta=delta)), X, y)
    design = np.c_[np.ones(120), X]
    slopes = np.clip(design @ coefficients(result) - y, -delta, delta)
    assert_close(slopes @ design / (np.abs(slopes) @ np.abs(design)), 0, 1e-4, 1e-9)


@pytest.mark.slow
def test_a_plain_function_is_a_loss_and_may_close_over_a_traced_value(dtype, rng):
    X, y = sample(2)[0], rng.poisson(3, 120)

    def slope(scale):
        model = sl.Linear(lambda score, y: jnp.exp(scale * score) - y * scale * score)
        return sl.fit(model, X, y).params.coef[0]

    peer = sm.Poisson(y, sm.add_constant(X)).fit(tol=1e-13, disp=False).params[1]
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(slope)))(jnp.array([1.0, 2.0]))
    assert_close(values, [peer, peer / 2], 1e-5, 1e-9, floor=0.1)
    assert_close(slopes, [-peer, -peer / 4], 1e-5, 1e-9, floor=0.1)


class Cauchy(sl.losses.Loss):
    scale: float = 1.0

    def __call__(self, score, y):
        return jnp.log1p(((score - y) / self.scale) ** 2)


@pytest.mark.slow
def test_a_loss_that_is_not_convex(dtype, rng):
    X = sample(3)[0]
    y = 5 + X @ [1, 2, 3] + rng.standard_cauchy(120)
    design = np.c_[np.ones(120), X]

    def gradient(coef):
        residual = design @ coef - y
        return design.T @ (residual / (4 + residual**2))

    result = sl.fit(sl.Linear(Cauchy(scale=2)), X, y)
    peer = optimize.root(gradient, [5, 1, 2, 3], tol=1e-14).x
    assert_close(coefficients(result), peer, 1e-5, 1e-9)


def test_a_warm_start_saves_steps_and_a_wild_one_does_no_harm(dtype):
    X, y = sample(4)
    cold = sl.fit(sl.LogisticRegression(), X, y)
    warm = sl.fit(sl.LogisticRegression(), X, y, init=cold)
    overflows = sl.fit(sl.LogisticRegression(), X, y, init=sl.LinearParams(np.full(3, 1e6), -1e6))
    assert warm.info.n_iter == 1 < cold.info.n_iter
    assert_close(coefficients(overflows), coefficients(cold), 1e-6, 1e-12)


SEEDS = st.integers(0, 10_000)
MODELS = st.sampled_from([sl.LogisticRegression(), sl.LinearRegression()])


@pytest.mark.slow
@given(model=MODELS, seed=SEEDS, power=st.integers(-25, 25), origin=st.floats(-1e6, 1e6))
def test_units_origin_and_row_order_change_nothing(dtype, model, seed, power, origin):
    X, y = sample(seed)
    order = np.random.default_rng(seed).permutation(len(y))
    moved = (X + np.array([origin, 0, 1e3])) * 10.0 ** np.array([power, -power, 0])
    scores = sl.decision_function(sl.fit(model, moved[order], y[order]), moved)
    assert_close(scores, sl.decision_function(sl.fit(model, X, y), X), 2e-5, 1e-8)


@given(
    seed=SEEDS, names=st.lists(st.text("abcXYZ", min_size=1), min_size=2, max_size=2, unique=True)
)
def test_the_spelling_of_labels_changes_nothing(dtype, seed, names):
    X, y = sample(seed)
    plain, spelt = (
        sl.fit(sl.LogisticRegression(), X, labels) for labels in (y, np.array(names)[y])
    )
    columns = np.argsort(names)
    assert_close(sl.predict_proba(spelt, X), sl.predict_proba(plain, X)[:, columns], 1e-5, 1e-10)


@pytest.mark.slow
@given(seed=SEEDS, noise=st.sampled_from([0, 1e-3]))
def test_a_repeated_column_leaves_the_probabilities_alone(dtype, seed, noise):
    X, y = sample(seed)
    mixed = np.c_[X[:, :2], 3 * X[:, 0] - X[:, 1] + noise * X[:, 2]]
    plain = np.c_[X[:, :2], X[:, 2] * (noise > 0)]
    results = [sl.fit(sl.LogisticRegression(), columns, y) for columns in (mixed, plain)]
    assert results[0].info.rank == results[1].info.rank == 3 + (noise > 0)
    assert_close(sl.predict_proba(results[0], mixed), sl.predict_proba(results[1], plain), 1e-3)
