import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from scipy.stats import multivariate_normal
from sklearn.covariance import shrunk_covariance
from sklearn.naive_bayes import GaussianNB

import jaxsl as sl
from tests.real_data import mnist, vowel
from tests.support import assert_close, column, expected

BOTH = pytest.mark.parametrize("kind", [sl.LDA, sl.QDA])
LINE = column(0, 1, 2, 4, 6, 8), [0, 0, 0, 1, 1, 1]


def blobs(seed=0):
    """Three unequal classes of 3 correlated columns; one shape, so that few programs compile."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.repeat([0, 1, 2], [12, 18, 30]))
    mixing = np.eye(3) + 0.3 * rng.normal(size=(3, 3))
    return (rng.normal(size=(60, 3)) * (1 + y[:, None] / 2) + np.eye(3)[y]) @ mixing, y


def covariances(kind, X, y):
    labels, counts = np.unique_counts(y)
    own = np.stack([np.cov(X[y == k].T) for k in labels])
    return own if kind is sl.QDA else [np.average(own, axis=0, weights=counts - 1)] * len(own)


def fit(model, X, y, weight=None):
    """Always with weights, which makes one program serve the tests that have them too."""
    weight = np.ones(len(y)) if weight is None else weight
    return sl.fit(model, X, y, sample_weight=weight, classes=np.unique(y))


def probabilities(model, X, y, queries=None, weight=None):
    return sl.predict_proba(fit(model, X, y, weight), X if queries is None else queries)


def log_densities(kind, X, y):
    """Each row's under each class that has rows, by SciPy."""
    groups = [X[y == k] for k in np.unique(y)]
    spreads = covariances(kind, X, y)
    pairs = zip(groups, spreads, strict=True)
    return np.stack([multivariate_normal(g.mean(axis=0), S).logpdf(X) for g, S in pairs], axis=1)


def posteriors(kind, X, y):
    return softmax(log_densities(kind, X, y) + np.log(np.unique_counts(y).counts), axis=1)


@BOTH
def test_vowel_has_the_errors_and_posteriors_of_r(kind, dtype):
    (X, y), (X_test, y_test) = vowel()
    name, known = kind.__name__.lower(), expected("vowel")
    result = sl.fit(kind(), X, y)
    assert np.sum(sl.predict(result, X) != y) == known["R"][name]["train_errors"]
    assert np.sum(sl.predict(result, X_test) != y_test) == known["R"][name]["test_errors"]
    posteriors = known[f"{name}_posterior_first5_test"]
    assert_close(sl.predict_proba(result, X_test)[:5], posteriors, 5e-4, 1e-9, floor=1e-6)


def test_mnist_with_its_blank_border_has_the_errors_of_the_pseudo_inverse():
    (X, y), (X_test, y_test) = mnist()
    result = sl.fit(sl.LDA(), X.reshape(len(X), -1), y)
    errors = np.sum(sl.predict(result, X_test.reshape(len(X_test), -1)) != y_test)
    assert errors == expected("mnist")["test_errors"]["lda_pinv"]
    assert result.info.rank == 712


@pytest.mark.parametrize(("unbiased", "answer"), [(True, 0.2689414), (False, 0.1824255)])
def test_the_divisor(unbiased, answer):
    assert_close(probabilities(sl.LDA(unbiased=unbiased), *LINE, [[3.0]])[0, 1], answer, 1e-6)


@BOTH
def test_densities_and_given_priors_follow_bayes_rule(kind, float64):
    X, y = blobs()
    priors, logs = np.array([0.5, 0.3, 0.2]), log_densities(kind, X, y)
    result = fit(kind(priors=priors), X, y)
    assert_close(sl.class_log_density(result, X), logs, double=1e-11)
    answers = softmax(logs + np.log(priors), axis=1)
    assert_close(sl.predict_proba(result, X), answers, double=1e-11)
    assert_close(softmax(sl.apply(kind(), result.params, X), axis=1), answers, double=1e-11)


@pytest.mark.slow
def test_shrinkage_and_diagonal_covariances_equal_scikit_learn():
    X, y = blobs()
    for kind, field in ((sl.LDA, "covariance"), (sl.QDA, "covariances")):
        shrunk = np.stack([shrunk_covariance(S, 0.3) for S in covariances(kind, X, y)])
        found = getattr(fit(kind(shrinkage=0.3), X, y).params, field)
        assert_close(np.broadcast_to(found, shrunk.shape), shrunk, 1e-5)
    found = probabilities(sl.QDA(diagonal=True, unbiased=False), X, y)
    assert_close(found, GaussianNB(var_smoothing=0).fit(X, y).predict_proba(X), 1e-5)
    variances = fit(sl.LDA(diagonal=True), X, y).params.covariance
    assert_close(variances, np.diagonal(covariances(sl.LDA, X, y)[0]), 1e-5)


def test_lda_exposes_its_softmax_and_its_logistic_form():
    X, y = blobs()
    params = jax.tree.map(np.asarray, fit(sl.LDA(), X + 3, y).params)
    scores = (X + 3) @ params.coef + params.intercept
    assert_close(softmax(scores, axis=1), posteriors(sl.LDA, X, y), 1e-5)
    # The pooled variance is (3 * 2 + 8) / (12 - 2), the means are 1 and 6, and the odds 1 to 3.
    result = fit(sl.LDA(), *LINE, np.repeat([3, 1], 3))
    assert_close(result.params.coef, [5 / 1.4], 1e-6)
    assert_close(result.params.x0, [3.5 + np.log(3) * 1.4 / 5], 1e-6)
    score = (LINE[0][:, 0] - float(result.params.x0[0])) * 5 / 1.4
    assert_close(sl.predict_proba(result, LINE[0])[:, 1], expit(score), 1e-6)


@BOTH
@given(
    seed=st.integers(0, 99),
    powers=st.lists(st.integers(-8, 8), min_size=3, max_size=3),
    origin=st.sampled_from([0, 1e3, 1e5]),
)
def test_units_origins_and_row_order_change_nothing(kind, seed, powers, origin):
    X, y = blobs(seed)
    moved = (X + origin) * 10.0 ** np.array(powers)
    found = probabilities(kind(), moved[::-1], y[::-1], moved)
    assert_close(found, probabilities(kind(), X, y), 2e-4)


@pytest.mark.parametrize("mixture", [(0, 0), (1, -2), (1e6, 0)])
def test_lda_sets_a_constant_or_dependent_column_aside(mixture, dtype):
    X, y = blobs()
    X[:, 2] = X[:, :2] @ mixture + 0.1
    result = fit(sl.LDA(), X, y)
    assert result.info.rank == 2
    assert_close(sl.predict_proba(result, X), posteriors(sl.LDA, X[:, :2], y), 1e-5, 1e-10)


@pytest.mark.slow
def test_lda_with_more_columns_than_rows_uses_the_pseudo_inverse(rng):
    X, y = rng.normal(size=(30, 70)), np.arange(30) % 2
    spread = covariances(sl.LDA, X, y)[0]
    units = np.outer(*2 * [np.sqrt(np.diagonal(spread))])
    coef = np.linalg.pinv(spread / units, 1e-9) / units @ (X[1::2] - X[::2]).mean(axis=0)
    assert_close(fit(sl.LDA(), X, y).params.coef, coef, 1e-4, floor=np.abs(coef).max())


@BOTH
def test_nearly_dependent_columns_keep_what_tells_them_apart(kind):
    X, y = blobs()
    close = X @ np.array([[1, 1, 0], [0, 3e-4, 0], [0, 0, 1]])
    assert_close(probabilities(kind(), close, y), probabilities(kind(), X, y), 3e-3)


def test_a_column_that_only_varies_between_classes_is_reported():
    X, y = blobs()
    X[:, 1] = y
    with pytest.warns(sl.SeparationWarning, match="shrinkage"):
        fit(sl.LDA(), X, y)
    assert fit(sl.LDA(shrinkage=0.01), X, y).info.converged


@pytest.mark.slow
@pytest.mark.parametrize("tilt", [0, 0.3], ids=["constant", "dependent"])
def test_a_singular_class_is_named_and_shrinkage_mends_it(tilt):
    X = np.array([[0, 0], [1, 0], [2, 0], [3, 0], [0, 2], [1, 4], [2, 3], [3, 5]], float)
    X[:, 1] += tilt * X[:, 0]
    y = np.repeat([0, 1], 4)
    with pytest.raises(ValueError, match=r"singular in class 0:.*shrinkage"):
        fit(sl.QDA(), X, y)
    with pytest.raises(ValueError, match="singular in class 'flat':"):
        fit(sl.QDA(), X, np.where(y, "bent", "flat"))
    with pytest.raises(ValueError, match="covariance of class 1 needs more than one row"):
        fit(sl.QDA(), X, y, np.arange(8) < 5)
    assert sl.predict(fit(sl.QDA(shrinkage=0.1), X, y), X).tolist() == y.tolist()


@pytest.mark.slow
def test_a_traced_singular_class_fails_alone():
    X, y = blobs()
    X[y == 1, 2] = 7

    def standardised(shrinkage):
        # The column is then made inside the program, and must still be seen as constant.
        return sl.fit(sl.Pipeline([sl.features.Standardize()], sl.QDA(shrinkage=shrinkage)), X, y)

    batch = jax.vmap(standardised)(jnp.array([0, 0.1]))
    assert batch.info.status.tolist() == [sl.Status.INVALID_INPUT, sl.Status.CONVERGED]
    assert np.isnan(sl.predict_proba(batch, X)).all(axis=(1, 2)).tolist() == [True, False]


@BOTH
def test_a_class_without_rows_has_no_probability(kind):
    X, y = blobs()
    found = np.asarray(probabilities(kind(), X, y, weight=y != 0))
    assert not found[:, 0].any()
    assert_close(found[y != 0, 1:], posteriors(kind, X[y != 0], y[y != 0]), 1e-5)


@BOTH
def test_samples_have_the_fitted_moments(kind):
    X, y = blobs()
    names = np.array(["a", "b", "c"])
    rows, labels = sl.sample(fit(kind(), X, names[y]), 200_000, key=jax.random.key(0))
    for k, spread in enumerate(covariances(kind, X, y)):
        drawn = np.asarray(rows)[labels == names[k]]
        assert_close(len(drawn) / len(rows), np.mean(y == k), 0.005)
        assert_close(drawn.mean(axis=0), X[y == k].mean(axis=0), 0.03)
        assert_close(np.cov(drawn.T), spread, 0.03, floor=spread.max())


@pytest.mark.slow
def test_derivatives_in_shrinkage_and_a_weight_equal_finite_differences(float64):
    X, y = blobs()
    X[0] = np.nan

    def loss(point):
        weight = jnp.ones(60).at[0].set(0).at[1].set(point[1])
        found = probabilities(sl.QDA(shrinkage=point[0]), X, y, X[1:], weight)
        return -jnp.log(found[np.arange(59), y[1:]]).mean()

    point, steps, both = np.array([0.2, 2.0]), 1e-5 * np.eye(2), jax.jit(jax.value_and_grad(loss))
    differences = [(both(point + step)[0] - both(point - step)[0]) / 2e-5 for step in steps]
    assert_close(both(point)[1], differences, double=1e-6, floor=1e-3)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (sl.LDA(priors=[0.5, 0.6]), {}, "priors must be probabilities that sum to 1"),
        (sl.LDA(priors=[0.5, 0.2, 0.3]), {}, "each of the 2 classes"),
        (sl.LDA(shrinkage=1.5), {}, "shrinkage must be from 0 to 1"),
        (sl.LDA(), {"sample_weight": np.full(6, 1 / 6)}, "sample_weight counts rows"),
        (sl.LDA(), {"offset": 1.0}, "leave offset= out"),
    ],
)
def test_bad_input_is_refused(model, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sl.fit(model, *LINE, **options)


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_a_variance_out_of_range_is_refused(unit):
    with pytest.raises(ValueError, match="column 0 is too large or too small"):
        fit(sl.LDA(), LINE[0] * unit, LINE[1])
