"""What weights mean is never guessed, and no default is a number in the data's units."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from scipy.spatial.distance import pdist
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, cross_val_score

import jaxsl as sl
from tests.support import assert_close, coefficients

OLS, LOGIT = sl.LinearRegression(), sl.LogisticRegression()
KEY = jax.random.key(0)


@pytest.fixture
def rows(rng):
    X = rng.normal(size=(120, 2))
    return X, X[:, 0] + rng.standard_t(2, 120), rng.integers(1, 6, 120)


def test_every_verb_whose_answer_depends_on_the_kind_of_weights_asks_for_it(rows):
    X, y, w = rows
    result = sl.fit(OLS, X, y, sample_weight=w)
    metric = sl.metrics.mean_squared_error
    for call in (
        lambda: sl.inference.summary(result, X, y, sample_weight=w),
        lambda: sl.inference.laplace(result, X, y, sample_weight=w),
        lambda: sl.selection.bootstrap_interval(OLS, X, y, sample_weight=w, key=KEY),
        lambda: sl.selection.leave_one_out(OLS, X, y, sample_weight=w, metric=metric),
    ):
        with pytest.raises(ValueError, match=r"frequency.*precision.*sampling"):
            call()


def test_a_fit_keeps_the_kind_through_a_file(rows, tmp_path):
    X, y, w = rows
    sl.save(tmp_path / "fit.npz", sl.fit(OLS, X, y, sample_weight=w, weights="precision"))
    table = sl.inference.summary(sl.load(tmp_path / "fit.npz"), X, y, sample_weight=w)
    assert_close(table.se, sm.WLS(y, sm.add_constant(X), w).fit().bse, floor=0)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "refit"), [(OLS, False), (OLS, True), (LOGIT, False)])
def test_leaving_out_one_repeat_is_leaving_out_one_of_the_repeated_rows(model, refit, rows):
    X, y, w = rows
    y, metric = (y, sl.metrics.mean_squared_error) if model is OLS else (y > 0, sl.metrics.log_loss)
    options = {"metric": metric, "refit": refit}
    weighted = sl.selection.leave_one_out(
        model, X, y, sample_weight=w, weights="frequency", **options
    )
    repeated = sl.selection.leave_one_out(model, X.repeat(w, 0), y.repeat(w), **options)
    assert_close(weighted.score, repeated.score)


@pytest.mark.slow
def test_the_bootstrap_draws_each_repeat(rows):
    X, y, w = rows
    found = sl.selection.bootstrap_interval(
        OLS, X, y, sample_weight=9 * w, weights="frequency", key=KEY
    )
    expected = sm.OLS(y.repeat(9 * w), sm.add_constant(X.repeat(9 * w, 0))).fit(cov_type="HC0")
    assert_close(found.se.coef, expected.bse[1:], 0.1, floor=0)


def test_balanced_classes_are_for_fitting_alone(rows):
    X, y, _ = rows
    model, splits = sl.Balanced(LOGIT), sl.selection.kfold(120, 3)
    found = sl.selection.cross_validate(model, X, y > 1.5, splits, metric=sl.metrics.precision)
    peer = LogisticRegression(C=np.inf, class_weight="balanced", tol=1e-9)
    assert_close(found.scores, cross_val_score(peer, X, y > 1.5, cv=KFold(3), scoring="precision"))
    assert "mean score" in str(found)


def test_rates_have_the_likelihood_of_their_counts(rows, rng):
    X, _, years = rows
    counts = rng.poisson(years * np.exp(X[:, 0] / 2))
    given = X, counts / years
    options = {"sample_weight": years, "weights": "precision"}
    rates = sl.inference.summary(
        sl.fit(sl.Linear(sl.losses.Poisson()), *given, **options), *given, **options
    )
    expected = sm.GLM(counts, sm.add_constant(X), sm.families.Poisson(), exposure=years).fit()
    assert_close(rates.aic, expected.aic)


def test_a_surveys_degrees_of_freedom_are_its_clusters_less_its_coefficients(rows):
    X, y, w = rows
    options = {"sample_weight": w, "weights": "sampling"}
    result = sl.fit(OLS, X, y, **options)
    groups = np.arange(120) % 12
    assert_close(sl.inference.summary(result, X, y, cov="cluster", groups=groups, **options).df, 9)


@pytest.mark.parametrize("unit", [1, 1e-4, 1e5])
def test_hubers_threshold_is_that_of_rlm_in_any_units(unit, rows, dtype):
    X, y, _ = rows
    expected = sm.RLM(y, sm.add_constant(X)).fit(tol=1e-12, conv="coefs")
    result = sl.fit(sl.Linear(sl.losses.Huber()), X, unit * y)
    # R divides by 0.6745, and statsmodels by the quantile itself.
    assert_close(coefficients(result) / unit, expected.params, 2e-4, 2e-5)
    assert_close(result.params.delta / unit, 1.345 * expected.scale, 2e-4, 2e-5)
    assert_close(
        sl.inference.summary(result, X, unit * y).se / unit, expected.bse, 0.1, 0.1, floor=0
    )


@pytest.mark.slow
def test_a_derivative_follows_hubers_threshold(rows, float64):
    X, y, _ = rows

    def slope(power):
        return sl.fit(sl.Linear(sl.losses.Huber()), X, y + power * y**2).params.coef[0]

    assert_close(jax.grad(slope)(0.02), (slope(0.02001) - slope(0.01999)) / 2e-5, double=1e-3)


def test_the_negative_binomial_estimates_its_dispersion():
    assert sl.losses.NegativeBinomial().alpha is None


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["RBF", "Nystroem", "RandomFourier"])
def test_kernel_features_take_the_median_distance(kind, rows):
    X, y, _ = rows
    make = getattr(sl.features, kind)

    def features(step, X):
        return sl.transform(
            sl.fit(sl.Pipeline([step], sl.LinearRegression(l2=1)), X, y, key=KEY), X
        )

    given = make(bandwidth=1000 * np.median(pdist(X)))
    assert_close(features(make(), 1000 * X), features(given, 1000 * X), 2e-3)


def test_no_approximation_replaces_an_exact_kernel_machine_unasked(rows):
    X, y, _ = rows
    with sl.scale.memory_limit(1e5), pytest.raises(ValueError, match="n_components="):
        sl.fit(sl.KernelMachine(sl.LinearRegression(l2=0.1)), X, y)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_rows_of_high_leverage_are_left_out_by_refitting(wrap, rng):
    X = rng.normal(size=(40, 14))
    y = X[:, 0] + rng.logistic(size=40) > 0

    def score(l2, refit=False):
        model = sl.LogisticRegression(l2=l2)
        return sl.selection.leave_one_out(
            model, X, y, metric=sl.metrics.log_loss, refit=refit
        ).score

    assert_close(wrap(score)(1e-4), score(1e-4, True), 0.01)


def test_a_split_must_train_on_each_common_class_that_it_tests(rows):
    y = np.repeat(["a", "b", "c"], 40)
    with pytest.raises(ValueError, match="40 rows of the class 'a'"):
        sl.selection.cross_validate(
            sl.LDA(), rows[0], y, sl.selection.kfold(120, 3), metric=sl.metrics.accuracy
        )


@pytest.mark.slow
def test_auto_takes_a_lean_method_under_a_low_limit(rng):
    X = rng.normal(size=(900, 200)).astype(np.float32)
    with sl.scale.memory_limit(1e6):
        result = sl.fit(OLS, X, X[:, 3])
    assert_close(result.params.coef, np.arange(200) == 3)
