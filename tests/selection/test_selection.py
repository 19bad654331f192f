import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from sklearn import linear_model, model_selection, neighbors, pipeline, preprocessing

import jaxsl as sl
from jaxsl import metrics, selection
from jaxsl.selection.budget import map_within
from tests.support import assert_close, coefficients, column

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3)) * [1, 5, 1] + [0, 100, 0]
Y = X[:, 0] + X[:, 0] ** 2 + RNG.normal(size=60)
LABELS = np.where(X[:, 0] + RNG.logistic(size=60) > 0, "yes", "no")
MSE, RIDGE = metrics.mean_squared_error, sl.LinearRegression(l2=0.1)


def peer_scores(model, y, scoring, cv=None):
    return model_selection.cross_val_score(
        model, X, y, scoring=scoring, cv=cv or model_selection.KFold(5)
    )


@pytest.mark.slow
def test_cross_validation_under_vmap_matches_scikit_learn(dtype):
    def scores(l2):
        model = sl.LogisticRegression(l2=l2)
        return selection.cross_validate(
            model, X, LABELS, selection.kfold(60, 5), metric=metrics.log_loss
        ).scores

    peers = [
        linear_model.LogisticRegression(C=1 / (48 * l2), solver="newton-cholesky", tol=1e-13)
        for l2 in (0.01, 1)
    ]
    desired = [-peer_scores(peer, LABELS, "neg_log_loss") for peer in peers]
    assert_close(jax.vmap(scores)(jnp.array([0.01, 1])), desired, 1e-5, 1e-9)


@pytest.mark.slow
def test_a_search_over_a_pipeline_matches_scikit_learn_and_applies_the_one_se_rule(dtype):
    model = sl.Pipeline([sl.features.Standardize(), sl.features.Polynomial(1)], RIDGE)
    grid, splits = (
        {"transforms.1.degree": [1, 2], "model.l2": [1e-3, 0.1, 0.7, 30]},
        selection.kfold(60, 5),
    )
    search = selection.grid_search(model, X, Y, splits, grid=grid, metric=MSE, rule="one_se")
    desired = np.array(
        [
            -peer_scores(
                pipeline.make_pipeline(
                    preprocessing.StandardScaler(),
                    preprocessing.PolynomialFeatures(degree),
                    linear_model.Ridge(48 * l2),
                ),
                Y,
                "neg_mean_squared_error",
            )
            for degree, l2 in (settings.values() for settings in search.candidates)
        ]
    )
    assert_close(search.scores, desired, 1e-5, 1e-10)
    means, best = desired.mean(axis=1), desired.mean(axis=1).argmin()
    near = np.flatnonzero(means <= means[best] + desired[best].std(ddof=1) / np.sqrt(5))
    assert near.min() >= 4
    assert best < search.best == near.max()
    assert_close(search.fit.model.model.l2, search.candidates[search.best]["model.l2"])


@pytest.mark.slow
def test_a_class_absent_from_a_fold_is_reported_and_never_chosen():
    X, y, splits = column(*range(9)), [0, 0, 0, 0, 1, 1, 1, 1, 2], selection.kfold(9, 3)
    options = {"grid": {"l2": [0.1, 1]}, "metric": metrics.log_loss}
    with pytest.raises(sl.FitError, match=r"2 of 2 candidates .* SEPARATED on split 2"):
        selection.grid_search(sl.SoftmaxRegression(), X, y, splits, **options)


@pytest.mark.slow
def test_a_failed_candidate_is_never_chosen():
    X, y = column(*range(12)), np.arange(12) > 5
    options = {"grid": {"l2": [0, 100]}, "metric": metrics.log_loss, "refit": False}
    with pytest.warns(sl.ConvergenceWarning, match="1 of 2 candidates"):
        search = selection.grid_search(
            sl.LogisticRegression(), X, y, selection.stratified_kfold(y, 2), **options
        )
    assert search.best == 1
    assert (search.status[0] == sl.Status.SEPARATED).all()
    assert np.isnan(search.mean[0])


def test_your_own_metric_sees_your_labels_and_the_test_weights():
    def mean_label(y, prediction, *, sample_weight):
        return jnp.average(y, weights=sample_weight)

    y, weight = np.where(LABELS == "yes", 7, -2), 1.0 + np.arange(60) % 2
    own = metrics.metric(mean_label, needs="labels", greater_is_better=True)
    cv = selection.cross_validate(
        sl.LDA(), X, y, selection.kfold(60, 2), metric=own, sample_weight=weight
    )
    assert_close(cv.scores, np.average(y.reshape(2, 30), 1, weight.reshape(2, 30)))


def test_chunks_obey_the_budget_and_change_nothing():
    def outer(_, vectors):
        return jax.vmap(jnp.outer)(vectors, vectors).sum(axis=(1, 2))

    batch, budget = RNG.normal(size=(23, 100)).astype(np.float32), 12 * 40_000 * 5.5
    assert_close(map_within(budget, outer, (), batch), batch.sum(axis=1) ** 2, 1e-3)
    traced = jax.make_jaxpr(lambda batch: map_within(budget, outer, (), batch))(batch)
    assert "f32[5,100,100]" in str(traced)
    assert_close(
        jax.jit(lambda batch: map_within(budget, outer, (), batch))(batch),
        batch.sum(axis=1) ** 2,
        1e-3,
    )


@pytest.mark.slow
def test_fit_many_in_chunks_and_a_warm_path_equal_a_loop():
    model, penalties = sl.LogisticRegression(), [0.3, 0.2, 0.1]
    labels = np.array([LABELS, LABELS, LABELS[::-1]])
    models = [model.replace(l2=l2) for l2 in penalties]
    many = selection.fit_many(models, X, labels, in_axes={"model": 0, "y": 0}, memory=1)
    along = selection.path(model, X, LABELS, grid={"l2": penalties})
    for index, model in enumerate(models):
        assert_close(coefficients(many[index]), coefficients(sl.fit(model, X, labels[index])), 1e-5)
        assert_close(coefficients(along[index]), coefficients(sl.fit(model, X, LABELS)), 1e-5)
    assert many.classes.tolist() == ["no", "yes"]
    assert along.info.n_iter[1] < many.info.n_iter[1]


@pytest.mark.slow
def test_a_bootstrap_interval_agrees_with_the_robust_error():
    X = RNG.normal(size=(400, 1))
    y = X[:, 0] + RNG.normal(size=400) * X[:, 0]
    interval = selection.bootstrap_interval(
        sl.LinearRegression(), X, y, key=jax.random.key(0), n_resamples=2000
    )
    centred = X[:, 0] - X.mean()
    residuals = y - np.polyval(np.polyfit(centred, y, 1), centred)
    error = np.linalg.norm(centred * residuals) / (centred @ centred)
    reach = np.r_[
        interval.estimate.coef - interval.lower.coef, interval.upper.coef - interval.estimate.coef
    ]
    np.testing.assert_allclose(reach, 1.96 * error, rtol=0.1)


@pytest.mark.slow
def test_leave_one_out_is_exact_for_weighted_ridge(dtype):
    weight = np.arange(60) % 3 + 0.5

    def without(row):
        kept = weight * (np.arange(60) != row)
        return linear_model.Ridge(0.1 * kept.sum()).fit(X, Y, kept).predict(X[[row]])[0]

    desired = np.array([without(row) for row in range(60)])
    for refit in (False, True):
        left_out = selection.leave_one_out(
            RIDGE, X, Y, metric=MSE, sample_weight=weight, weights="precision", refit=refit
        )
        assert left_out.exact
        assert_close(left_out.decision_function, desired, 1e-5, 1e-10)
        assert_close(left_out.score, np.average((desired - Y) ** 2, weights=weight), 1e-5, 1e-10)


def test_leave_one_out_takes_one_newton_step_and_refits_where_that_is_long(dtype):
    model, y = sl.SoftmaxRegression(l2=0.05), np.digitize(Y, [0, 1.5])
    start = coefficients(sl.fit(model, X, y)).astype(float)
    design, ridge = np.c_[np.ones(60), X], np.array([0, 0.05, 0.05, 0.05])

    def without(row, steps):
        x, shares = start, (np.arange(60) != row) / 59
        for _ in range(steps):
            p = special.softmax(design @ x, axis=1)
            gradient = design.T @ (shares[:, None] * (p - np.eye(3)[y])) + ridge[:, None] * x
            curvature = p[:, :, None] * (np.eye(3) - p[:, None])
            hessian = np.einsum("n,ni,nkl,nj->ikjl", shares, design, curvature, design)
            hessian = hessian.reshape(12, 12) + np.diag(np.repeat(ridge, 3))
            hessian += np.pad(np.ones((3, 3)), (0, 9))
            x = x - np.linalg.solve(hessian, gradient.ravel()).reshape(4, 3)
        return design[row] @ x

    left_out = selection.leave_one_out(model, X, y, metric=metrics.log_loss)
    assert not left_out.exact
    stepped, refitted = (np.array([without(row, steps) for row in range(60)]) for steps in (1, 6))
    is_refitted = np.abs(left_out.decision_function - stepped).max(axis=1) > 1e-4
    assert 0 < is_refitted.sum() < 15
    desired = np.where(is_refitted[:, None], refitted, stepped)
    assert_close(left_out.decision_function, desired, 1e-5, 1e-9)


@pytest.mark.slow
def test_influence_is_the_slope_of_refits_and_close_to_deleting_the_row():
    def refit(weight):
        peer = linear_model.LogisticRegression(
            C=1 / (0.05 * weight.sum()), solver="newton-cholesky", tol=1e-13
        )
        return peer.fit(X, LABELS, weight).predict_proba(X[:1])[0, 1]

    def changes(fraction):
        return np.array([refit(1 - fraction * row) for row in np.eye(60)]) - refit(np.ones(60))

    model = sl.LogisticRegression(l2=0.05)
    influence = selection.influence(
        model, X, LABELS, on=lambda fit: sl.predict_proba(fit, X[:1])[0, 1]
    )
    assert_close(influence, changes(1e-5) / 1e-5, 1e-4, floor=0.1)
    assert np.corrcoef(influence, changes(1))[0, 1] > 0.99


def test_every_k_comes_from_one_search():
    ks, y = [1, 4, 9], Y
    options = {"grid": {"k": ks}, "metric": MSE, "refit": False}
    search = selection.grid_search(sl.KNNRegressor(1), X, y, selection.kfold(60, 7), **options)
    peers, folds = [neighbors.KNeighborsRegressor(k) for k in ks], model_selection.KFold(7)
    assert_close(
        search.scores,
        [-peer_scores(peer, y, "neg_mean_squared_error", folds) for peer in peers],
        1e-5,
    )
    left_out = selection.leave_one_out(sl.KNNRegressor(9), X, y, metric=MSE, every_k=True)
    desired = [np.mean((peer.fit(X, y).predict(None) - y) ** 2) for peer in peers]
    assert_close(left_out.score[np.array(ks) - 1], desired, 1e-5)


def test_a_row_is_never_its_own_neighbour():
    left_out = selection.leave_one_out(
        sl.KNNRegressor(1), column(2, 2, 2, 7), [1, 2, 3, 4], metric=MSE
    )
    assert left_out.decision_function.tolist() == [2, 1, 1, 1]


@pytest.mark.slow
def test_tuning_finds_the_best_penalty_for_each_feature(dtype):
    splits = selection.kfold(60, 5)
    tuned = selection.tune(RIDGE.replace(l2=np.ones(3)), X, Y, splits, over="l2", metric=MSE)

    def error(l2):
        scale = preprocessing.FunctionTransformer(lambda X: X / np.sqrt(l2))
        return -peer_scores(
            pipeline.make_pipeline(scale, linear_model.Ridge(48)), Y, "neg_mean_squared_error"
        ).mean()

    best = np.asarray(tuned.model.l2, float)
    assert_close(tuned.score, error(best), 1e-5, 1e-9)
    neighbours = [error(best * factor**unit) for unit in np.eye(3) for factor in (0.5, 2)]
    assert tuned.score < min(neighbours) + 1e-3
    assert tuned.score < min(error(np.full(3, l2)) for l2 in np.geomspace(0.01, 10, 7))


@pytest.mark.slow
def test_tuning_a_bandwidth_finds_a_local_minimum():
    model = sl.Pipeline([sl.features.RBF(20.0)], RIDGE.replace(l2=1e-3))
    path, rows = "transforms.0.bandwidth", (X[:, :1], Y, selection.kfold(60, 3))
    tuned = selection.tune(model, *rows, over=path)
    grid = {path: tuned.model.transforms[0].bandwidth * np.array([0.7, 1, 1.4, 10])}
    search = selection.grid_search(model, *rows, grid=grid, metric=MSE, refit=False)
    assert search.best == 1
    # The model's own loss is half the squared error.
    assert_close(2 * tuned.score, search.mean[1])


def test_mistakes_are_named():
    splits = selection.kfold(60, 5)
    with pytest.raises(TypeError, match="needs labels, and this LinearRegression is a regression"):
        selection.cross_validate(RIDGE, X, Y, splits, metric=metrics.accuracy)
    with pytest.raises(ValueError, match=r"\(splits, 50\)"):
        selection.cross_validate(RIDGE, X[:50], Y[:50], splits, metric=MSE)
    with pytest.raises(ValueError, match="no hyperparameter 'alpha'"):
        selection.grid_search(RIDGE, X, Y, splits, grid={"alpha": [1]}, metric=MSE)
    with pytest.raises(ValueError, match="positive start"):
        selection.tune(sl.LinearRegression(), X, Y, splits, over="l2")


def test_folds_that_need_the_fallbacks_get_them(rng):
    X, y = rng.normal(size=(40, 2)), np.arange(40) % 2
    splits, model = selection.kfold(40, 2), sl.LogisticRegression()
    plain, collinear = (
        selection.cross_validate(model, columns, y, splits, metric=sl.metrics.log_loss)
        for columns in (X, X[:, [0, 1, 1]])
    )
    assert collinear.info.rank.tolist() == [3, 3]
    assert_close(collinear.scores, plain.scores)
