"""What every model promises. Enter a new one in `contract_entries.py`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jaxsl as sl
from jaxsl.core.model import Model
from tests.contract_entries import ENTRIES, ShrunkenMeans, bent_line, pseudo_huber
from tests.support import assert_close, count_compilations

N_ROWS = 60


class Trial:
    """One entry and its data. Every call has the same shapes, so that few programs compile."""

    def __init__(self, entry, dtype):
        rng = np.random.default_rng(1)
        self.entry = entry
        self.X = rng.normal(size=(N_ROWS, entry.n_features)).astype(dtype)
        self.queries = rng.normal(size=(7, entry.n_features)).astype(dtype) / 2
        signal = self.X @ np.linspace(1, -0.5, entry.n_features) + rng.normal(size=N_ROWS)
        self.y = {
            "real": signal.astype(dtype),
            "positive": np.exp(signal / 2).astype(dtype),
            "count": rng.poisson(np.exp(signal / 2)).astype(dtype),
            "inflated": (np.arange(N_ROWS) % 3 > 0) * np.ceil(4 * np.exp(signal / 2)).astype(dtype),
            "binary": (signal > 0).astype(np.int32),
            "multiclass": np.digitize(signal, [-0.6, 0.6]).astype(np.int32),
            "separable": np.arange(N_ROWS, dtype=np.int32) % 3,
        }[entry.response]
        if entry.response == "separable":
            self.X += 8 * np.eye(entry.n_features, dtype=dtype)[self.y]
        self.ones = np.ones(N_ROWS, dtype)
        self.counts = rng.multinomial(N_ROWS, np.full(N_ROWS, 1 / N_ROWS)).astype(dtype)

    def fit(self, h, X, y, weight):
        classes = np.arange(3) if self.entry.response in ("multiclass", "separable") else None
        model, key = self.entry.model(h), jax.random.key(0)
        return sl.fit(model, X, y, sample_weight=weight, classes=classes, key=key)

    def run(self, h, X, y, weight):
        result = self.fit(h, X, y, weight)
        return sl.decision_function(result, self.queries), result.info.status

    def scores(self, h=0.1, X=None, y=None, weight=None):
        given = [(X, self.X), (y, self.y), (weight, self.ones)]
        scores, status = self.run(h, *(default if a is None else a for a, default in given))
        assert status == sl.Status.CONVERGED
        return scores


@pytest.fixture(
    params=[
        pytest.param(name, marks=[pytest.mark.slow] * (not entry.quick))
        for name, entry in ENTRIES.items()
    ]
)
def trial(request, dtype):
    return Trial(ENTRIES[request.param], dtype)


# For the tests that compile every fallback, which has its own tests in float64.
in_float32 = pytest.mark.parametrize("dtype", [np.float32], ids=["float32"], indirect=True)


def test_every_public_model_is_entered():
    public = {getattr(sl, name) for name in sl.__all__ if isinstance(getattr(sl, name), type)}
    entered = {kind for entry in ENTRIES.values() for kind in type(entry.model(0.1)).__mro__}
    assert {model for model in public if issubclass(model, Model)} <= entered


@in_float32
def test_jit_equals_eager(trial, dtype):
    """Only the eager fit is padded, and only the other holds its fallbacks."""
    scores, status = jax.jit(trial.run)(0.1, trial.X, trial.y, trial.ones)
    assert status == sl.Status.CONVERGED
    assert scores.dtype == dtype
    assert_close(scores, trial.scores(), 1e-4, 1e-7)


def test_other_sizes_share_the_programs_of_the_first(trial, dtype):
    assert trial.scores().dtype == dtype
    with count_compilations() as compilations:
        result = trial.fit(0.1, trial.X[:53], trial.y[:53], trial.ones[:53])
        scores = sl.decision_function(result, trial.queries[:5])
    assert len(scores) == 5
    # The user's own function may count its rows, so they are never padded.
    assert bool(compilations) == isinstance(result.model, sl.Differentiable | sl.Model)


@in_float32
def test_vmap_equals_a_loop_and_a_bad_entry_fails_alone(trial):
    good = [(0.1, trial.X, trial.y, trial.ones), (0.4, -trial.X, trial.y, trial.counts)]
    with_nan, negative = trial.X.copy(), trial.ones.copy()
    with_nan[5, 0], negative[9] = np.nan, -1
    bad = [(0.1, with_nan, trial.y, trial.ones), (0.1, trial.X, trial.y, negative)]
    bad += [(np.nan, trial.X, trial.y, trial.ones)] * (
        trial.entry.tunable and trial.entry.checks_numbers
    )
    batch = [jnp.asarray(np.stack(argument)) for argument in zip(*good, *bad, strict=True)]
    scores, status = jax.jit(jax.vmap(trial.run))(*batch)
    assert status.tolist() == [sl.Status.CONVERGED] * 2 + [sl.Status.INVALID_INPUT] * len(bad)
    assert_close(scores[:2], np.stack([trial.scores(*entry) for entry in good]), 1e-4, 1e-7)
    assert np.isnan(scores[2:]).all()


def test_a_new_hyperparameter_does_not_recompile(trial):
    first = trial.scores(0.1)
    with count_compilations() as compilations:
        second = trial.scores(0.3)
    assert not compilations
    assert np.allclose(first, second, rtol=1e-4) != trial.entry.tunable


def test_a_saved_fit_predicts_the_same_bits(trial, tmp_path):
    sl.save(tmp_path / "fit.npz", trial.fit(0.1, trial.X, trial.y, trial.ones))
    loaded = sl.load(tmp_path / "fit.npz", functions=[bent_line, pseudo_huber, ShrunkenMeans])
    np.testing.assert_array_equal(sl.decision_function(loaded, trial.queries), trial.scores())


def test_predictions_are_exported_for_any_number_of_rows(trial, dtype, serve):
    result = trial.fit(0.1, trial.X, trial.y, trial.ones)
    rows = jax.ShapeDtypeStruct(export.symbolic_shape(f"n, {trial.entry.n_features}"), dtype)
    predict = export.export(jax.jit(lambda X: sl.predict(result, X)))
    if hasattr(result.params, "rows") and not isinstance(result.model, sl.KernelMachine):
        with pytest.raises(TypeError, match="fixed number of rows"):
            predict(rows)
        return
    served = serve(predict(rows), trial.queries)
    assert_close(served, sl.predict(result, trial.queries), 1e-5, 1e-10)


def test_weights_are_repeated_rows(trial):
    if trial.entry.repeats:
        rows = np.repeat(np.arange(N_ROWS), trial.counts.astype(int))
        weight, plain = trial.counts, trial.ones
    else:
        rows = np.flatnonzero(trial.counts)
        weight, plain = np.sign(trial.counts), trial.ones[rows]
    repeated = trial.scores(X=trial.X[rows], y=trial.y[rows], weight=plain)
    assert_close(trial.scores(weight=weight), repeated, 1e-4, 1e-7)


def test_a_deleted_row_may_hold_anything(trial):
    X, y = trial.X.copy(), trial.y.copy()
    deleted = np.flatnonzero(trial.counts == 0)
    X[deleted[:3], 0] = np.nan, np.inf, 1e30
    y[deleted[3]] = np.nan if y.dtype.kind == "f" else 7
    spoiled = trial.scores(X=X, y=y, weight=trial.counts)
    assert_close(spoiled, trial.scores(weight=trial.counts), 1e-5, 1e-10)
