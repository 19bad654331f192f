"""Modules as parameters, fits by epochs, given parameters, and models of one's own."""

import dataclasses
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from sklearn.neighbors import NearestCentroid

import jaxsl as sl
from jaxsl.losses import Softmax, Squared
from jaxsl.solvers import GradientDescent, Optax
from tests.contract_entries import ShrunkenMeans
from tests.support import assert_close, coefficients, count_compilations

KEY = jax.random.key(0)
ADAM = Optax(optax.adam, learning_rate=0.05, batch_size=16, epochs=30)


@pytest.fixture
def rows(rng):
    X = rng.normal(size=(70, 3)).astype(np.float32)
    return X, X @ np.float32([1, -2, 0.5]) + rng.normal(size=70).astype(np.float32) / 4


def each_row(module, X):
    return jax.vmap(module)(X)


def whole(module, X):
    return module(X)


class Picky(eqx.Module):
    """A line on some columns, with one of each kind of leaf that is not trained."""

    layer: eqx.nn.Linear
    columns: jax.Array
    gain: float
    is_on: bool
    activation: object

    def __call__(self, x):
        return self.gain * self.layer(self.activation(x[self.columns])) if self.is_on else None


class Normalised(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(3, use_running_average=True, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, deterministic=True, rngs=rngs)
        self.layer = nnx.Linear(3, 2, rngs=rngs)

    def __call__(self, X):
        return self.layer(self.dropout(self.norm(X)))


def picky():
    return Picky(eqx.nn.Linear(2, "scalar", key=KEY), jnp.array([2, 0]), 2.0, True, jnp.tanh)


@pytest.mark.slow
def test_an_equinox_module_is_trained_in_its_float_arrays_alone(rows, dtype):
    X, y = (part.astype(dtype) for part in rows)
    model = sl.Differentiable(each_row, picky(), Squared())
    line = sl.fit(sl.LinearRegression(), np.tanh(X[:, [2, 0]]), y)
    for result in (sl.fit(model, X, y), jax.jit(sl.fit)(model, X, y)):
        module = result.params
        assert (module.gain, module.is_on, module.activation) == (2.0, True, jnp.tanh)
        assert module.columns.tolist() == [2, 0]
        assert_close(2 * module.layer.weight[0], line.params.coef)
        assert_close(each_row(module, X), sl.predict(result, X))


@pytest.mark.slow
def test_a_module_goes_through_the_other_verbs(rows, tmp_path):
    X, y = rows
    model = sl.Differentiable(each_row, picky(), Squared())
    result = sl.fit(model, X, y)
    expected = sl.predict(result, X)
    assert sl.init_params(model, X, y).gain == 2
    assert_close(sl.apply(model, result.params, X), expected)
    assert_close(sl.objective(model, result.params, X, y), result.info.objective)
    assert_close(sl.predict(sl.fit(model, X, y, init=result), X), expected)
    assert_close(sl.predict(sl.from_params(model, result.params), X), expected)
    assert_close(sl.predict(sl.selection.path(model, X, y, grid={"l2": [1, 0]})[1], X), expected)
    assert "layer.weight[0, 1]" in str(result)
    assert "columns" not in result.to_frame()["term"].tolist()
    features = np.tanh(X[:, [2, 0]])
    errors = sl.inference.summary(sl.fit(sl.LinearRegression(), features, y), features, y).se
    assert_close(2 * sl.inference.summary(result, X, y).se, np.roll(errors, -1), 1e-3)
    sl.save(tmp_path / "fit.npz", result)
    loaded = sl.load(tmp_path / "fit.npz", functions=[each_row, picky()])
    np.testing.assert_array_equal(sl.predict(loaded, X), expected)


@pytest.mark.slow
def test_flax_statistics_and_keys_are_held_fixed(rows, tmp_path):
    X, y = rows[0], rows[1] > 0
    module = Normalised(nnx.Rngs(0))
    before = np.array(module.layer.kernel[...])
    model = sl.Differentiable(whole, module, Softmax(), l2=1e-3, solver=ADAM)
    results = sl.selection.path(model, X, y, grid={"l2": [1e-2, 1e-3]}, key=KEY)
    result = results[1]
    assert np.mean(sl.predict(result, X) == y) > 0.9
    np.testing.assert_array_equal(result.params.norm.var[...], np.ones(3))
    np.testing.assert_array_equal(module.layer.kernel[...], before)
    assert "UNCHECKED" in str(results)
    sl.save(tmp_path / "fit.npz", result)
    loaded = sl.load(tmp_path / "fit.npz", functions=[whole, module])
    assert_close(loaded.params(X), sl.decision_function(result, X))


@pytest.mark.slow
def test_a_network_survives_pickling_and_plain_numbers_are_still_trained(rows):
    X, y = rows
    network = eqx.nn.MLP(3, "scalar", 4, 1, activation=_bend, final_activation=_bend, key=KEY)
    result = sl.fit(sl.Differentiable(each_row, network, Squared(), solver=ADAM), X, y, key=KEY)
    assert_close(sl.predict(pickle.loads(pickle.dumps(result)), X), sl.predict(result, X))
    level = sl.Differentiable(lambda p, X: jnp.full(len(X), p["level"]), {"level": 0}, Squared())
    assert_close(sl.fit(level, X, y).params["level"], y.mean())


def _bend(x):
    return jnp.tanh(x)


@pytest.mark.slow
def test_an_embedding_gets_integers_when_asked(rng):
    X = rng.integers(1000, 1004, size=(40, 2))
    y = rng.normal(size=40)
    table = linen.Embed(1004, 1)
    model = sl.Differentiable(
        lambda p, X: table.apply(p, X[:, 0])[:, 0], table.init, Squared(), integers=True
    )
    result = sl.fit(model, X, y, key=KEY)
    means = [y[X[:, 0] == level].mean() for level in X[:, 0]]
    assert_close(sl.predict(result, X), means, 1e-3)
    for bad in (0.5, 2**24 + 1):
        with pytest.raises(ValueError, match="whole numbers"):
            sl.predict(result, [[bad, 0]])
        assert np.isnan(jax.jit(sl.predict)(result, jnp.array([[bad, 0]]))).all()


@pytest.mark.slow
def test_whole_batches_take_the_steps_of_a_plain_loop(rows, dtype):
    X, y = (part.astype(dtype) for part in rows)
    solver = Optax(optax.adam, learning_rate=0.1, epochs=7, history=True)
    model = sl.LinearRegression(l2=0.1, solver=solver)
    optimiser = optax.adam(0.1)
    params = sl.init_params(model, X, y)
    memory = optimiser.init(params)
    for _ in range(7):
        gradient = jax.grad(sl.objective, 1)(model, params, X, y)
        update, memory = optimiser.update(gradient, memory)
        params = optax.apply_updates(params, update)
    result = sl.check(sl.fit(model, X, y))
    assert (result.info.status, result.info.n_iter) == (sl.Status.UNCHECKED, 7)
    assert_close(result.params.coef, params.coef)
    assert_close(result.info.history.objective[-1], sl.objective(model, params, X, y))
    assert result.info.history.params.coef.shape == (8, 3)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_minibatches_find_the_weighted_minimum(rows, rng, fit_intercept):
    X, y = (part.copy() for part in rows)
    weight = rng.choice([0, 0, 0, 1, 10], size=len(y))
    X[np.argmin(weight)], y[np.argmin(weight)] = np.nan, np.nan
    exact = sl.LinearRegression(l2=0.3, fit_intercept=fit_intercept)
    rate = optax.cosine_decay_schedule(0.01, 400 * 24)
    model = exact.replace(solver=Optax(optax.sgd, learning_rate=rate, batch_size=3, epochs=400))
    found = [sl.fit(model, X, y + 1, sample_weight=weight, key=k) for k in jax.random.split(KEY)]
    expected = coefficients(sl.fit(exact, X, y + 1, sample_weight=weight))
    assert_close(coefficients(found[0]), expected, 3e-3)
    assert not np.array_equal(*map(coefficients, found))


@pytest.mark.slow
def test_a_budget_is_no_failure_but_an_overflow_is(rows):
    X, y = rows
    model = sl.LinearRegression(solver=ADAM)
    folds = sl.selection.kfold(len(y), 2)
    grid = {"solver.learning_rate": [1e-4, 0.05]}
    error = sl.metrics.mean_squared_error
    search = sl.selection.grid_search(model, X, y, folds, grid=grid, metric=error, key=KEY)
    assert_close(search.model.solver.learning_rate, 0.05)
    wild = Optax(optax.sgd, learning_rate=1e3, batch_size=16, epochs=30)
    with pytest.warns(sl.ConvergenceWarning, match="NONFINITE"):
        sl.fit(model.replace(solver=wild), X, y, key=KEY)
    with pytest.raises(ValueError, match="pass key="):
        sl.fit(model, X, y)
    with pytest.raises(TypeError, match="needs epochs"):
        Optax(optax.adam, learning_rate=0.1, batch_size=8)
    with pytest.raises(TypeError, match="use max_iter"):
        sl.minimize(jnp.square, 1.0, solver=ADAM)


def test_a_factory_keeps_its_own_argument_named_epochs():
    solver = Optax(lambda epochs: optax.sgd(1 / epochs), epochs=2)
    best, info = sl.minimize(jnp.square, 1.0, solver=solver)
    assert (best, info.n_iter) == (0, 1)


def test_gradient_descent_follows_a_schedule():
    solver = GradientDescent(step_size=lambda step: 0.25 / (1 + step), max_iter=3, history=True)
    with pytest.warns(sl.ConvergenceWarning):
        info = sl.minimize(jnp.square, 8.0, solver=solver)[1]
    assert info.history.params.tolist() == [8, 4, 3, 2.5]


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        sl.SoftmaxRegression(l2=0.1),
        sl.QDA(),
        sl.OrdinalRegression(l2=0.1),
        sl.OneVsRest(sl.LogisticRegression(l2=0.1)),
        sl.Pipeline([sl.features.Standardize()], sl.LDA()),
        sl.KernelMachine(sl.OneVsRest(sl.LinearRegression(l2=0.1))),
        sl.KNNClassifier(3),
    ],
    ids=lambda model: type(model).__name__,
)
def test_given_parameters_predict_as_their_fit_does(rows, model, tmp_path):
    X, y = rows[0], np.digitize(rows[1], [-1, 1])
    fitted = sl.fit(model, X, y)
    sl.save(tmp_path / "fit.npz", sl.from_params(model, fitted.params, classes=["c", "b", "a"]))
    result = sl.load(tmp_path / "fit.npz")
    assert_close(sl.decision_function(result, X), sl.decision_function(fitted, X))
    assert sl.predict(result, X).tolist() == ["cba"[k] for k in sl.predict(fitted, X)]
    assert "UNCHECKED" in str(result)
    with pytest.raises((TypeError, ValueError), match=r"columns|shape"):
        sl.predict(result, X[:, :2])
    with pytest.raises(ValueError, match=r"classes|shape"):
        sl.predict(sl.from_params(model, fitted.params, classes=["a", "b"]), X)


class Ridge(sl.Model):
    l2: float = 0.0
    degree: int = dataclasses.field(default=1, metadata={"static": True})

    def learn(self, X, y, weight, key):
        Z = self.powers(X)
        shares = weight / weight.sum()
        gram = Z.T @ (shares[:, None] * Z) + self.l2 * jnp.eye(Z.shape[1])
        return jnp.linalg.solve(gram, Z.T @ (shares * y))

    def scores(self, coef, X):
        return self.powers(X) @ coef

    def powers(self, X):
        return jnp.hstack([X**power for power in range(1, self.degree + 1)])


@pytest.mark.slow
def test_a_model_of_ones_own_is_searched_and_wrapped_as_a_built_in_one_is(rows):
    X, y = rows
    built_in = sl.LinearRegression(fit_intercept=False)
    folds = sl.selection.kfold(len(y), 3)
    options = {"grid": {"l2": [0.01, 1]}, "metric": sl.metrics.mean_squared_error}
    own, theirs = (sl.selection.grid_search(m, X, y, folds, **options) for m in (Ridge(), built_in))
    assert_close(own.scores, theirs.scores)
    labels = np.digitize(y, [-1, 1])
    squares = sl.features.Function(lambda X: jnp.hstack([X, X**2]))
    own, theirs = (
        sl.decision_function(sl.fit(sl.OneVsOne(base), X, labels), X)
        for base in (Ridge(degree=2), sl.Pipeline([squares], built_in))
    )
    assert_close(own, theirs, 1e-3)
    centroids = sl.predict(sl.fit(ShrunkenMeans(), X, labels), X)
    np.testing.assert_array_equal(centroids, NearestCentroid().fit(X, labels).predict(X))


def test_a_model_of_ones_own_is_told_what_it_got_wrong(rows):
    class Flat(Ridge):
        kind = "multiclass"

        def learn(self, X, y, weight, key):
            return X[0]

    X, y = rows
    with pytest.raises(ValueError, match=r"scores must give shape \(70, 2\)"):
        sl.fit(Flat(), X, y > 0)
    with pytest.raises(NotImplementedError, match="must define learn"):
        sl.fit(sl.Model(), X, y)
    with pytest.warns(sl.ConvergenceWarning, match="NONFINITE"):
        sl.fit(Ridge(), 0 * X, y)


@pytest.mark.parametrize("name", ["mean", "support", "objective", "scores"])
def test_a_field_may_not_hide_what_the_verbs_call(name):
    with pytest.raises(TypeError, match=f"Mine cannot have a field called '{name}'"):
        type("Mine", (Ridge,), {"__annotations__": {name: float}, name: 0.0})


@pytest.mark.slow
def test_a_functions_own_arrays_are_leaves(rows):
    X, y = rows

    def slope(scale):
        step = sl.features.Function(jax.tree_util.Partial(jnp.multiply, scale))
        return sl.fit(sl.Pipeline([step], sl.LinearRegression()), X, y).params.coef[0]

    first = slope(1.0)
    with count_compilations() as compilations:
        assert_close(slope(2.0), np.asarray(first) / 2)
    assert not compilations
    assert_close(jax.grad(slope)(1.0), -first)
    with pytest.raises(ValueError, match="a row for each row"):
        sl.fit(sl.Pipeline([sl.features.Function(jnp.sum)], sl.LinearRegression()), X, y)
