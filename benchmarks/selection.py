"""Cross-validation, the bootstrap and searches, with the same scores as the peer."""

import jax
import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KNeighborsClassifier

import jaxsl as sl
from benchmarks._harness import largest_difference, ours, peak_memory, peer, timed
from benchmarks._mnist import load_mnist
from benchmarks._peers import logistic_cv
from benchmarks._synthetic import correlated_columns, logistic_data
from tests import tables


def cross_validation():
    """20 penalties x 5 folds, logistic, 65,536 x 64: held-out log losses within 1e-5."""
    X, y = logistic_data(65_536, 64)
    n_train = 65_536 * 4 / 5
    penalties = np.geomspace(1, 1e-5, 20)

    def peer_scores(X, solver, tol):
        model = logistic_cv(X, y, 1 / (penalties * n_train), KFold(5), solver, tol, "neg_log_loss")
        return -model.scores_.reshape(5, 20).T

    @jax.jit
    def our_scores(X, y, splits):
        def scores(l2):
            model = sl.LogisticRegression(l2=l2)
            return sl.selection.cross_validate(
                model, X, y, splits, metric=sl.metrics.log_loss
            ).scores

        return jax.vmap(scores)(penalties)

    error = largest_difference(peer_scores(X.astype(float), "newton-cholesky", 1e-10))
    data = jnp.asarray(X), jnp.asarray(y), sl.selection.kfold(len(X), 5)
    yield ours("jaxsl, cross_validate under vmap", lambda: our_scores(*data), error, 1e-5)
    # logistic.sweep shows that this is its fastest solver here.
    yield peer(
        "LogisticRegressionCV newton-cholesky",
        lambda tol: peer_scores(X, "newton-cholesky", tol),
        error,
        1e-5,
        (1e-3, 1e-4, 1e-5),
    )


def ridge_for_each_output():
    """One of 20 ridge penalties for each of 2,000 responses, 1,000 x 300, to equal test error."""
    rng = np.random.default_rng(0)
    X = correlated_columns(rng, 3000, 300)
    coef = rng.standard_normal((300, 2000)) * np.geomspace(1e-3, 0.3, 2000)
    y = (X @ coef + rng.standard_normal((3000, 2000))).astype(np.float32)
    penalties, reached = np.geomspace(1e-3, 100, 20), []

    def test_error(params):
        return np.mean((y[1000:] - X[1000:] @ np.asarray(params[0]) - np.asarray(params[1])) ** 2)

    def theirs(_):
        model = RidgeCV(1000 * penalties, alpha_per_target=True).fit(X[:1000], y[:1000])
        return model.coef_.T, model.intercept_

    def our_params():
        options = {"metric": sl.metrics.mean_squared_error, "per_output": True}
        model, grid = sl.LinearRegression(), {"l2": penalties}
        params = sl.selection.grid_search(
            model, X[:1000], y[:1000], grid=grid, **options
        ).fit.params
        return params.coef, params.intercept

    yield peer("RidgeCV, by leave-one-out", theirs, lambda p: reached.append(test_error(p)) or 0, 0)
    yield ours(
        "jaxsl, 5 folds, within 0.5%", our_params, lambda p: test_error(p) / reached[0] - 1, 5e-3
    )


def bootstrap():
    """1,000 bootstrap fits of saheart, coefficients within 1e-3."""
    X, y, _ = tables.saheart()
    X, y, key = X.to_numpy(), y.to_numpy(), jax.random.key(0)
    counts = sl.selection.bootstrap(len(X), 1000, key=key).train
    resamples = [np.repeat(np.arange(len(X)), row) for row in np.asarray(counts, int)]
    design = sm.add_constant(X)

    def peer_coef(tol):
        return [sm.Logit(y[r], design[r]).fit(disp=False, tol=tol).params[1:] for r in resamples]

    def our_coef():
        return sl.selection.bootstrap_interval(sl.LogisticRegression(), X, y, key=key).draws.coef

    error = largest_difference(np.array(peer_coef(1e-12)))
    yield ours("jaxsl, bootstrap_interval", our_coef, error, 1e-3)
    yield peer("statsmodels Logit loop", peer_coef, error, 1e-3, (1e-1, 1e-2, 1e-4))


def every_k():
    """k = 1..25 x 5 folds on 10,000 MNIST digits, votes by inverse distance."""
    X, y = (array[:10_000] for array in load_mnist(flat=True)[0])
    ks, splits = list(range(1, 26)), sl.selection.kfold(len(X), 5)
    votes = {"weights": "distance"}
    latest = {}

    def peer_scores(_):
        search = GridSearchCV(
            KNeighborsClassifier(**votes), {"n_neighbors": ks}, cv=KFold(5), refit=False
        )
        latest["scores"] = search.fit(X, y).cv_results_["mean_test_score"]
        return latest["scores"]

    def our_scores():
        options = {"grid": {"k": ks}, "metric": sl.metrics.accuracy, "refit": False}
        return sl.selection.grid_search(sl.KNNClassifier(1, **votes), X, y, splits, **options).mean

    yield peer("GridSearchCV", peer_scores, lambda _: 0, 0)
    yield ours("jaxsl, grid_search", our_scores, largest_difference(latest["scores"]), 2e-4)


def memory():
    """1,000 fits on 1,000,000 x 50 (200 penalties x 5 folds), within the default budget."""
    X, y = map(jnp.asarray, logistic_data(1_000_000, 50))
    options = {
        "grid": {"l2": np.geomspace(1, 1e-6, 200)},
        "metric": sl.metrics.log_loss,
        "refit": False,
    }
    splits = sl.selection.kfold(len(X), 5)
    peak, (seconds, search) = peak_memory(
        lambda: timed(
            lambda: sl.selection.grid_search(sl.LogisticRegression(), X, y, splits, **options)
        )
    )
    converged = np.sum(search.status == sl.Status.CONVERGED)
    yield f"{converged} converged in {seconds:.0f} s and {peak / 1e6:.0f} MB, compiling included"


CASES = [cross_validation, ridge_for_each_output, bootstrap, every_k, memory]
