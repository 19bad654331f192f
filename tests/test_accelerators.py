"""What can be checked of a GPU's programs without one."""

import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from scipy import sparse
from sklearn.linear_model import Lasso

import jaxsl as sl
from jaxsl.inputs.training import prepare_inputs
from jaxsl.runtime.compiling import compiled, forget_programs
from jaxsl.runtime.limits import current_limit
from jaxsl.runtime.tiles import tile_size
from jaxsl.selection.budget import DEFAULT_MEMORY, map_within
from tests.contract_entries import ENTRIES
from tests.support import assert_close, coefficients, equations_of
from tests.test_contract import Trial

SMOOTH = ("logistic", "lasso", "differentiable", "qda", "local")


def rounded_products(function, *arguments):
    """The products that a GPU would be free to take in TF32."""
    program = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", program)
    return [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    yield
    forget_programs()
    jax.clear_caches()


def test_a_plain_product_is_found():
    assert rounded_products(jnp.matmul, np.eye(2), np.eye(2))


@pytest.mark.slow
@pytest.mark.parametrize("name", ENTRIES)
def test_no_product_of_a_batch_of_fits_is_rounded(name):
    """Batching and derivative rules are traced late, outside the verb that called them."""
    trial = Trial(ENTRIES[name], np.float32)

    def run(h):
        return trial.run(h, trial.X, trial.y, trial.ones + h)[0].sum()

    function = jax.value_and_grad(run) if name in SMOOTH else run
    assert not rounded_products(jax.vmap(function), np.array([0.1, 0.2]))


@pytest.mark.slow
def test_no_product_of_inference_selection_or_sparse_fits_is_rounded(rng):
    X, y = rng.normal(size=(40, 3)), np.arange(40) % 2
    wide = sparse.random_array((40, 3000), density=0.01, rng=rng)

    def analyse(l2):
        model, score = sl.LogisticRegression(l2=l2), {"metric": sl.metrics.log_loss}
        result = sl.fit(model, X, y)
        posterior = sl.inference.laplace(result, X, y)
        return (
            sl.inference.summary(result, X, y, cov="HC3").conf_int,
            sl.inference.confidence_interval(result, X, y, X),
            posterior.covariance,
            posterior.predict_proba(X),
            sl.selection.leave_one_out(model, X, y, **score).score,
            sl.selection.cross_validate(model, X, y, sl.selection.kfold(40, 2), **score).scores,
            sl.predict_proba(sl.fit(model, wide, y), wide),
        )

    assert not rounded_products(jax.vmap(analyse), np.array([0.1, 0.2]))


@pytest.mark.slow
def test_an_accelerators_blocks_and_tiles_give_the_same_answers(rng, request):
    X = rng.normal(size=(70_000, 32)).astype(np.float32)
    y = X[:, 0] + rng.logistic(size=len(X)) > 0

    def answers():
        found = sl.neighbors(sl.fit(sl.KNNClassifier(3), X, y), X[:300] + 0.1)
        return coefficients(sl.fit(sl.LogisticRegression(), X, y)), found.index

    coef, index = answers()
    request.getfixturevalue("as_on_a_gpu")
    whole_coef, whole_index = answers()
    assert_close(whole_coef, coef)
    np.testing.assert_array_equal(whole_index, index)


def outline(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def most_steps(jaxpr):
    """How many times its busiest operation is launched, if every open loop runs once."""
    counts = [1]
    for equation in jaxpr.eqns:
        repeats = equation.params["length"] if equation.primitive.name == "scan" else 1
        counts += [repeats * most_steps(inner) for inner in jaxprs_in_params(equation.params)]
    return max(counts)


RIDGE = sl.LinearRegression(l2=0.1)
LARGE_WORK = {
    "nystroem": (sl.Pipeline([sl.features.Nystroem(500, bandwidth=9.0)], RIDGE), 128, None),
    "qda": (sl.QDA(), 64, 10),
    "k-nn": (sl.KNNClassifier(10), 128, 10),
    "lasso": (sl.LogisticRegression(l1=0.1), 500, 2),
    "softmax": (sl.SoftmaxRegression(l2=0.1), 64, 20),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LARGE_WORK)
def test_a_million_rows_take_few_launches_and_no_vast_array(as_on_a_gpu, name):
    model, n_columns, n_classes = LARGE_WORK[name]
    classes = n_classes and np.arange(n_classes)

    def run(X, y):
        result = sl.fit(model, X, y, classes=classes, key=jax.random.key(0))
        return sl.decision_function(result, X[:4096])

    X = outline(10**6, n_columns)
    traced = jax.jit(run).trace(X, outline(10**6, dtype=np.int32))
    assert most_steps(traced.jaxpr.jaxpr) <= 600
    sizes = [getattr(v.aval, "size", 0) for eq in equations_of(traced.jaxpr) for v in eq.outvars]
    assert max(sizes) <= max(5 * 10**8 if name == "nystroem" else X.size, 2**27)
    assert "lapack" not in traced.lower(lowering_platforms=("cuda",)).as_text()


def fits_at_once(n_rows=10**6, n_columns=128):
    sizes = []

    def measure(X, y):
        model, data, *_ = prepare_inputs(sl.LogisticRegression(), X, y)
        problem = model.problem(data)
        sizes.append(problem.chunk_size(None, jax.tree.map(lambda _: False, problem), None))

    jax.eval_shape(measure, outline(n_rows, n_columns), outline(n_rows, dtype=bool))
    return sizes[0]


def test_batches_and_limits_grow_with_the_card(request, monkeypatch):
    on_cpu = fits_at_once()
    request.getfixturevalue("as_on_a_gpu")
    on_small_card = fits_at_once()
    card = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 60e9})
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    assert on_cpu <= on_small_card < fits_at_once() / 3
    assert current_limit() == 15e9
    with sl.scale.memory_limit(1e9):
        assert current_limit() == 1e9

    def chunks_of(memory):
        seen = []

        def mapped(_, batch):
            seen.append(len(batch))
            return (batch[:, None] * jnp.ones((1, 10**7))).sum(axis=1)

        jax.eval_shape(lambda batch: map_within(memory, mapped, (), batch), outline(30))
        return seen[-1]

    assert (chunks_of(2**30), chunks_of(DEFAULT_MEMORY)) == (2, 30)


def test_tiles_follow_the_device_that_the_data_is_on(as_on_a_gpu):
    size = compiled(lambda X: jnp.zeros(tile_size(len(X), 1, cpu_budget=10)))
    X = np.ones(100)
    assert len(size(X)) == 100
    assert len(size(jax.device_put(X, jax.devices("cpu")[0]))) == 10
    with jax.default_device("cpu"):
        assert len(size(X)) == 10


@pytest.mark.parametrize("kind", [np.int32, np.uint32, np.int8])
def test_whole_numbers_stay_on_their_device_with_all_their_digits(rng, kind):
    ends = np.iinfo(kind)
    X = rng.integers(100, size=(50, 3)) + np.array([ends.max - 100, ends.min, 0])
    y = (X - X[0]) @ [1.0, -2.0, 3.0]
    X[1] = ends.min
    placed = jax.device_put(X.astype(kind), jax.devices("cpu")[0])
    result = sl.fit(sl.LinearRegression(), placed, y, sample_weight=np.arange(50) != 1)
    assert result.params.coef.committed
    assert_close(result.params.coef, [1, -2, 3])
    assert_close(np.delete(sl.predict(result, placed), 1), np.delete(y, 1), floor=100)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(60, 6), (30, 400)], ids=["tall", "wide"])
def test_the_lassos_joint_steps_match_scikit_learn(as_on_a_gpu, rng, shape):
    X = rng.normal(size=shape) + rng.normal(size=(shape[0], 1))
    y = X[:, 0] - X[:, 1] + rng.normal(size=len(X))
    for l1 in (0.3, 0.01):
        coef = sl.fit(sl.LinearRegression(l1=l1), X, y).params.coef
        expected = Lasso(l1, tol=1e-13, max_iter=10**6).fit(X, y).coef_
        assert_close(coef, expected, 3e-4)
        np.testing.assert_array_equal(coef == 0, expected == 0)
