import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Perceptron

import jaxsl as sl
from tests.support import assert_close, coefficients, column

SQUARE, XOR = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]]), [0, 1, 1, 0]


def clusters(seed, n_classes):
    """Whole numbers, so that float32 and a peer take exactly the same steps."""
    rng = np.random.default_rng(seed)
    y = np.arange(30) % n_classes
    return 9.0 * np.eye(3)[y] + rng.integers(-2, 3, (30, 3)) + 4, y


def test_the_batch_rule_follows_the_mean_gradient(dtype):
    # At zero every row is a mistake, and the step is the mean of y * [1, x].
    result = sl.fit(sl.Perceptron(step_size=3.0), column(-2, -1, 3), [0, 0, 1])
    assert_close(coefficients(result), [-1, 6])
    assert (result.info.n_iter, result.info.optimality, result.info.objective) == (1, 0, 0)


@given(st.integers(0, 2**32 - 1))
def test_the_row_rule_matches_scikit_learn(dtype, seed):
    X, y = clusters(seed, 2)
    peer = Perceptron(shuffle=False, tol=None, max_iter=100).fit(X, y)
    result = sl.fit(sl.Perceptron(rule="row"), X, y)
    np.testing.assert_array_equal(coefficients(result), np.r_[peer.intercept_, peer.coef_[0]])


@pytest.mark.parametrize("rule", ["batch", "row"])
def test_k_classes_are_separated_whatever_their_spelling(rule):
    X, y = clusters(0, 3)
    plain, renamed = (sl.fit(sl.Perceptron(rule=rule), X, labels) for labels in (y, 2 - y))
    np.testing.assert_array_equal(sl.predict(plain, X), y)
    assert_close(renamed.params.coef[:, ::-1], plain.params.coef)


def test_a_weight_presents_its_row_again(rng):
    X, y = clusters(1, 3)
    counts, model = rng.multinomial(30, np.full(30, 1 / 30)), sl.Perceptron(rule="row")
    repeated = sl.fit(model, X.repeat(counts, axis=0), y.repeat(counts))
    X[counts == 0] = np.nan
    assert_close(coefficients(sl.fit(model, X, y, sample_weight=counts)), coefficients(repeated))


def test_a_key_shuffles_the_rows():
    X, y = clusters(2, 2)
    a, again, b = (
        sl.fit(sl.Perceptron(rule="row"), X, y, key=jax.random.key(k)) for k in (0, 0, 1)
    )
    assert np.array_equal(a.params.coef, again.params.coef)
    assert not np.array_equal(a.params.coef, b.params.coef)


@pytest.mark.slow
def test_it_keeps_the_best_weights_and_says_why_it_stopped(dtype, rng):
    X = rng.normal(size=(50, 2))
    y, model = X[:, 0] + rng.normal(size=50) > 0, sl.Perceptron(max_iter=40, history=True)
    with pytest.warns(sl.ConvergenceWarning, match="MAX_ITER: the perceptron still makes mistakes"):
        result = sl.fit(model, X, y)
    seen = result.info.history.params
    margins = np.where(y, 1, -1) * (
        np.asarray(seen.coef) @ X.T + np.asarray(seen.intercept)[:, None]
    )
    mistakes = np.mean(margins <= 0, axis=1)
    assert mistakes.min() < mistakes[-1]
    assert_close([np.mean(sl.predict(result, X) != y), result.info.optimality], mistakes.min())
    assert_close(result.info.objective, sl.objective(model, result.params, X, y))

    with pytest.warns(sl.ConvergenceWarning, match="STALLED"):
        early = sl.fit(model.replace(tol=0.02), X, y)
    changes = np.abs(np.diff(result.info.history.objective))
    assert early.info.n_iter == 1 + np.argmax(changes < 0.02)


def test_zero_weights_do_not_pass_for_a_solution():
    with pytest.warns(sl.ConvergenceWarning):
        result = sl.fit(sl.Perceptron(), SQUARE, XOR)
    assert result.info.status == sl.Status.MAX_ITER
    with pytest.raises(TypeError, match="no probabilities"):
        sl.predict_proba(result, SQUARE)


def test_an_unknown_rule_is_refused():
    with pytest.raises(ValueError, match="rule must be one of"):
        sl.Perceptron(rule="online")
