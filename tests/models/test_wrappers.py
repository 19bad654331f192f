import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier

import jaxsl as sl
from jaxsl.core.model import Model, Solution, Task
from jaxsl.models import codes
from tests.support import assert_close, column, expected, read_csv

LEAST_SQUARES = sl.LinearRegression()


class NearestMean(Model):
    """A model from outside the library, which scores each of its classes."""

    task = Task.MULTICLASS

    def fit(self, data, init, key):
        member = data.normalised_weights[:, None] * jax.nn.one_hot(
            data.y, data.n_classes, dtype=data.X.dtype
        )
        means = member.T @ data.X.dense() / member.sum(axis=0)[:, None]
        zero = jnp.zeros((), means.dtype)
        return Solution(means, sl.Info(jnp.int32(0), jnp.int32(0), zero, zero))

    def apply(self, params, X):
        return -jnp.sum((X.dense()[:, None] - params[None]) ** 2, axis=2)

    def probabilities(self, scores):
        return jax.nn.softmax(scores, axis=1)


def vowel(part):
    table = read_csv(f"vowel/{part}.csv").to_numpy()
    return table[:, 1:], table[:, 0].astype(int)


def blobs(seed=0):
    y = np.arange(45) % 3
    return np.eye(3)[y] + np.random.default_rng(seed).normal(size=(45, 3)), y


def test_one_vs_rest_least_squares_is_the_books_indicator_regression(dtype):
    result = sl.fit(sl.OneVsRest(LEAST_SQUARES), *vowel("train"))
    for part in ("train", "test"):
        X, y = vowel(part)
        errors = expected("vowel")["R"]["indicator_regression"][f"{part}_errors"]
        assert np.sum(sl.predict(result, X) != y) == errors


def test_one_vs_rest_logistic_matches_scikit_learn(dtype):
    (X, y), (queries, _) = vowel("train"), vowel("test")
    peer = OneVsRestClassifier(LogisticRegression(solver="newton-cholesky", tol=1e-12)).fit(X, y)
    result = sl.fit(sl.OneVsRest(sl.LogisticRegression(l2=1 / len(y))), X, y)
    scores, reference = sl.decision_function(result, queries), peer.decision_function(queries)
    assert_close(scores, reference, double=1e-7)
    assert_close(sl.predict_proba(result, queries), peer.predict_proba(queries), double=1e-7)
    claims = result.model.claims(scores)
    np.testing.assert_array_equal(claims, (reference > 0).sum(axis=1))
    assert {0, 1, 2} <= set(claims.tolist())


def test_one_vs_one_matches_scikit_learn_with_its_tied_votes(dtype):
    (X, y), (queries, _) = vowel("train"), vowel("test")
    peer = OneVsOneClassifier(LogisticRegression(solver="newton-cholesky", tol=1e-12)).fit(X, y)
    result = sl.fit(sl.OneVsOne(sl.LogisticRegression(l2=1 / 96)), X, y)
    votes = np.round(peer.decision_function(queries))
    assert np.any((votes == votes.max(axis=1, keepdims=True)).sum(axis=1) > 1)
    np.testing.assert_array_equal(np.round(sl.decision_function(result, queries)), votes)
    np.testing.assert_array_equal(sl.predict(result, queries), peer.predict(queries))


@pytest.mark.parametrize("unit", [1e-20, 1.0, 1e20])
def test_a_tied_vote_goes_to_the_margins_in_any_units(unit):
    model = sl.OneVsOne(LEAST_SQUARES)
    # 0 beats 1, 2 beats 0 and 1 beats 2; each row has a different widest win.
    scores = unit * jnp.array([[-3.0, 1, -1], [-1, 1, -3], [-1, 3, -1]])
    decoded = model.decode(scores, jnp.asarray(model.code_for(3), scores.dtype))
    assert decoded.argmax(axis=1).tolist() == [0, 1, 2]


@given(st.integers(0, 2**32 - 1), st.permutations(range(3)))
@pytest.mark.parametrize("wrapper", [sl.OneVsRest, sl.OneVsOne, sl.OutputCode])
def test_the_spelling_of_labels_changes_nothing(wrapper, seed, names):
    (X, y), names = blobs(seed), np.array(names)
    plain, renamed = (sl.fit(wrapper(NearestMean()), X, labels) for labels in (y, names[y]))
    np.testing.assert_array_equal(sl.predict(renamed, X), names[sl.predict(plain, X)])


def test_a_base_for_each_class_with_an_offset(float64, rng):
    (X, y), offset = blobs(), rng.normal(size=(45, 3))
    bases = [sl.LinearRegression(l2=1), NearestMean(), sl.LinearRegression(l2=3)]
    model = sl.OneVsRest(bases)
    result = sl.fit(model, X, y, offset=offset)
    scores = sl.decision_function(result, X, offset=0)
    for k in (0, 2):
        peer = Ridge(45 * bases[k].l2).fit(X, np.where(y == k, 1, -1) - offset[:, k])
        assert_close(scores[:, k], peer.predict(X))
    assert_close(result.params.members[1], [X[y != 1].mean(axis=0), X[y == 1].mean(axis=0)])
    assert_close(sl.apply(model, result.params, X), scores)


@pytest.mark.slow
def test_the_objective_sums_the_members_and_a_fit_can_be_differentiated(float64):
    X, y = blobs()

    def fitted(l2):
        return sl.fit(sl.OneVsOne(sl.LinearRegression(l2=l2)), X, y)

    (value, result), slope = jax.value_and_grad(
        lambda l2: ((result := fitted(l2)).info.objective, result), has_aux=True
    )(0.5)
    assert_close(value, sl.objective(result.model, result.params, X, y))
    assert_close(slope, jnp.sum(result.params.members.coef**2) / 2)
    assert sl.init_params(result.model, X, y).members.coef.shape == (3, 3)


@pytest.mark.slow
def test_a_member_that_fails_shows_in_the_status():
    X, y = column(0, 1, 2, 3, 4, 5, 9, 10), [0, 1, 0, 1, 1, 0, 2, 2]
    with pytest.warns(sl.SeparationWarning):
        result = sl.fit(sl.OneVsRest(sl.LogisticRegression()), X, y)
    assert result.info.members.status.tolist() == [0, 0, sl.Status.SEPARATED]


@pytest.mark.parametrize("wrapper", [sl.OneVsRest, sl.OneVsOne, sl.OutputCode])
def test_an_absent_class_keeps_its_column_and_is_never_chosen(wrapper):
    X, y = column(0, 1, 2, 3, 4, 5, 6, 7, 8), np.array([0, 0, 0, 0, 1, 1, 1, 1, 2])
    with pytest.warns(sl.SeparationWarning):
        result = sl.fit(wrapper(NearestMean()), X, y, sample_weight=y < 2, classes=[0, 1, 2])
    assert sl.predict(result, X).tolist() == [0, 0, 0, 0, 1, 1, 1, 1, 1]
    if wrapper is sl.OneVsRest:
        later = 1 / (1 + np.exp(28 - 8 * X[:, 0]))
        assert_close(sl.predict_proba(result, X), np.column_stack([1 - later, later, 0 * later]))


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", [sl.OneVsRest, sl.OneVsOne])
def test_members_share_one_copy_of_x(wrapper):
    X, y = jax.ShapeDtypeStruct((200_000, 200), np.float32), jnp.zeros(200_000, np.int32)
    fit = jax.jit(lambda X, y: sl.fit(wrapper(LEAST_SQUARES), X, y, classes=np.arange(5)).params)
    assert fit.lower(X, y).compile().memory_analysis().temp_size_in_bytes < 4 * X.size


@pytest.mark.parametrize("n_classes", [*range(2, 20), 33, 100])
def test_generated_codes_are_sound(n_classes):
    code = codes.error_correcting(n_classes)
    assert len(np.unique(code * code[0], axis=1).T) == code.shape[1]
    assert (code.min(axis=0) < code.max(axis=0)).all()
    distances = [np.sum(a != b) for a, b in itertools.combinations(code, 2)]
    assert codes.min_distance(code) == min(distances) > code.shape[1] / 2
    assert n_classes > 7 or code.shape[1] == 2 ** (n_classes - 1) - 1


@pytest.mark.parametrize("n_classes", [4, 5, 11])
def test_any_few_wrong_members_are_corrected(n_classes):
    model, code = sl.OutputCode(LEAST_SQUARES), codes.error_correcting(n_classes)
    most, members = (codes.min_distance(code) - 1) // 2, range(code.shape[1])
    assert most >= 1
    wrong = [set(c) for count in range(most + 1) for c in itertools.combinations(members, count)]
    # The wrong members are also the most confident.
    flips = np.array([[-100.0 if m in chosen else 1.0 for m in members] for chosen in wrong])
    scores = jnp.asarray((code[:, None] * flips[None]).reshape(-1, code.shape[1]))
    decided = model.decode(scores, jnp.asarray(code, scores.dtype)).argmax(axis=1)
    np.testing.assert_array_equal(decided, np.arange(n_classes).repeat(len(wrong)))


def test_three_classes_get_a_code_that_is_not_degenerate():
    X, y = 10 * np.eye(3).repeat(2, axis=0), [0, 0, 1, 1, 2, 2]
    result = sl.fit(sl.OutputCode(NearestMean()), X, y, key=jax.random.key(3))
    assert sl.predict(result, X).tolist() == y
    assert result.params.min_distance == 2


def test_the_users_code_decoded_by_loss(dtype):
    (X, y), code = blobs(), np.array([[1, 1, 0, -1], [-1, 0, 1, 1], [1, -1, -1, 1]])
    model = sl.OutputCode(NearestMean(), code, decoding="loss", loss=sl.losses.Hinge())
    distances = [
        [np.sum((X - X[sides[y] == side].mean(axis=0)) ** 2, axis=1) for side in (-1, 1)]
        for sides in code.T
    ]
    scores = np.array([negative - positive for negative, positive in distances]).T
    losses = np.maximum(0, 1 - scores[:, None] * code[None]).sum(axis=2)
    assert_close(sl.decision_function(sl.fit(model, X, y), X), -losses)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: sl.OneVsRest(sl.LogisticRegression), TypeError, "with brackets"),
        (lambda: sl.OneVsOne([LEAST_SQUARES]), TypeError, "base must be a jaxsl model"),
        (lambda: sl.OneVsRest([LEAST_SQUARES] * 2), ValueError, "2 models, but there are 3"),
        (lambda: sl.OneVsRest(sl.Linear(sl.losses.Poisson())), TypeError, "-1 and \\+1"),
        (lambda: sl.OutputCode(LEAST_SQUARES, np.eye(4)), ValueError, "4 rows, but there are 3"),
        (lambda: sl.OutputCode(LEAST_SQUARES, [[1, 1], [0, 1]]), ValueError, "Column 1"),
        (lambda: sl.OutputCode(LEAST_SQUARES, [[1], [0], [1]]), ValueError, "rows 0 and 2"),
        (lambda: sl.OutputCode(LEAST_SQUARES, [[2], [0]]), ValueError, "only 0 and 1"),
        (lambda: sl.OutputCode(LEAST_SQUARES, decoding="vote"), ValueError, "decoding must be"),
    ],
)
def test_refusals(build, error, message):
    with pytest.raises(error, match=message):
        sl.fit(build(), *blobs())


@pytest.mark.slow
@pytest.mark.parametrize("base", [sl.QDA(), [sl.LDA(), sl.LDA(), sl.QDA()]])
def test_a_member_that_cannot_be_fitted_names_its_class(rng, base):
    X, y = rng.normal(size=(30, 2)), np.repeat(["a", "b", "c"], 10)
    X[20:, 1] = 0
    with pytest.raises(ValueError, match="singular in class 'c'"):
        sl.fit(sl.OneVsRest(base), X, y)
