"""What is saved comes back the same: now, in another process, and from files of every version."""

import copy
import dataclasses
import functools
import inspect
import json
import os
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.tree_util import Partial

import jaxsl as sl
from jaxsl.core.pytree import Pytree
from jaxsl.storage import archive, files, registry
from tests.storage.specimens import HERE, OWN, REAL, SPECIMENS, Exponential, X, log_cosh

FILES = sorted(HERE.glob("version*/*.npz"))
BASES = {sl.Model, sl.losses.Loss, sl.losses.Binary, sl.losses.Multiclass}


def specimen(name):
    return sl.load(HERE / "version1" / f"{name}.npz", functions=OWN)


@pytest.fixture
def reloaded(tmp_path):
    def through_a_file(result, **options):
        sl.save(tmp_path / "fit.npz", result)
        return sl.load(tmp_path / "fit.npz", **options)

    return through_a_file


def assert_identical(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for first, second in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert type(first) is type(second)
        np.testing.assert_array_equal(first, second, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_an_old_file_predicts_as_it_did_and_survives_every_copy(path, reloaded):
    expected = json.loads((path.parent / "expected.json").read_text())[path.stem]
    with jax.enable_x64(SPECIMENS[path.stem].x64):
        result = sl.load(path, functions=OWN)
        answers = SPECIMENS[path.stem].answers(result)
        assert_identical(reloaded(result, functions=OWN), result)
    tolerance = 1e-12 if SPECIMENS[path.stem].x64 else 1e-5
    np.testing.assert_allclose(answers.pop("scores"), expected.pop("scores"), tolerance, tolerance)
    assert answers == expected
    # With x64 off, as it is in a worker of joblib's.
    assert_identical(pickle.loads(pickle.dumps(result)), result)
    assert_identical(copy.deepcopy(result), result)


def test_every_public_class_is_registered_and_in_a_kept_file():
    spaces = [sl, sl.losses, sl.solvers, sl.features, sl.distances]
    exported = {getattr(space, name) for space in spaces for name in space.__all__}
    public = {kind for kind in exported if inspect.isclass(kind) and issubclass(kind, Pytree)}
    assert public - BASES <= registry.NAMES.keys()
    assert {path.stem for path in FILES} == SPECIMENS.keys()
    kept = "".join(json.dumps(archive.read(path, np.inf)[0]) for path in FILES)
    assert [name for name in registry.TYPES if f'"type": "{name}"' not in kept] == []


@pytest.mark.slow
def test_a_new_process_predicts_the_same_bits(tmp_path):
    result = sl.fit(sl.LinearRegression(), X + 1e6, REAL)
    sl.save(tmp_path / "fit", result)
    code = (
        "import sys, jaxsl as sl; result = sl.load(sys.argv[1]);"
        f"print(sl.predict(result, {(X + 1e6).tolist()}).tolist())"
    )
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "fit"], text=True)
    assert json.loads(output) == sl.predict(result, X + 1e6).tolist()


def test_a_batch_loads_as_a_batch():
    results = specimen("batch")
    assert results.info.status.shape == (2, 3)
    assert results[1, 2].model.l2 == 1


def test_a_fit_always_gives_the_same_bytes_which_numpy_reads(tmp_path):
    result = specimen("frame")
    for name in "ab":
        sl.save(tmp_path / name, result)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    with np.load(tmp_path / "a", allow_pickle=False) as arrays:
        params = json.loads(arrays["jaxsl"].tobytes())["fit"]["fields"]["params"]
        np.testing.assert_array_equal(arrays[params["fields"]["coef"]["array"]], result.params.coef)


def test_float64_is_never_rounded(tmp_path):
    with pytest.raises(ValueError, match=r"float64 fit.* jax.enable_x64\(True\)"):
        specimen("float64")
    single = specimen("firth")
    with jax.enable_x64(True):
        assert specimen("firth").params.coef.dtype == np.float32
        sl.save(tmp_path / "exact", single.replace(classes=[0.0, 0.5]))
        sl.save(tmp_path / "wide", single.replace(classes=[0, 2**40 + 1]))
    assert sl.load(tmp_path / "exact").classes.tolist() == [0, 0.5]
    with pytest.raises(ValueError, match="int64 numbers, and JAX's x64 is off"):
        sl.load(tmp_path / "wide")


PLAIN = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
TREES = st.recursive(
    PLAIN,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@given(TREES)
def test_any_tree_of_plain_values_comes_back(reloaded, tree):
    assert repr(reloaded(specimen("lda").replace(params=tree)).params) == repr(tree)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_random_keys_come_back(reloaded, impl):
    key = jax.random.key(3, impl=impl)
    assert reloaded(specimen("lda").replace(params=key)).params == key


def test_a_missing_function_is_named_with_its_place():
    with pytest.raises(ValueError, match=r"'bent' \(at model.function\), 'start'.* functions="):
        sl.load(HERE / "version1" / "differentiable.npz")
    path = HERE / "version1" / "own_class.npz"
    for functions in (Exponential, [Exponential(rate=9.0)], {"Exponential": Exponential}):
        assert sl.load(path, functions=functions).model.loss.rate == 0.5
    with pytest.raises(ValueError, match="needs your class 'Exponential'"):
        sl.load(path, functions={"Exponential": log_cosh})


@pytest.mark.parametrize(
    "loss", [lambda score, y: score - y, functools.partial(log_cosh), Partial(log_cosh)]
)
def test_one_function_without_a_name_needs_no_key(reloaded, loss):
    result = specimen("own_loss").replace(model=sl.Linear(loss))
    assert_identical(reloaded(result, functions=[loss]), result)


def test_two_functions_without_names_are_never_matched_by_order(reloaded):
    distance, weights = (lambda a, b: a @ b), (lambda distance: distance)
    model = sl.KNNRegressor(distance=distance, weights=weights)
    result = specimen("knn_cosine").replace(model=model)
    with pytest.raises(ValueError, match=r"'model.distance.function': ..., 'model.weights': ..."):
        reloaded(result, functions=[distance, weights])
    functions = {"model.distance.function": distance, "model.weights": weights}
    assert_identical(reloaded(result, functions=functions), result)


def test_an_optax_schedule_or_line_search_is_passed_again(reloaded):
    schedule, search = optax.linear_schedule(0.1, 0, 9), optax.scale_by_zoom_linesearch(5)
    solver = sl.solvers.Optax(optax.lbfgs, learning_rate=schedule, linesearch=search)
    result = specimen("optax").replace(model=sl.LinearRegression(solver=solver))
    assert_identical(reloaded(result, functions=[schedule, search]), result)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["w"], meta_fields=["tag"])
@dataclasses.dataclass(frozen=True)
class Tagged:
    w: jax.Array
    tag: str


@jax.tree_util.register_pytree_node_class
class Box:
    def __init__(self, *contents):
        self.contents = contents

    def tree_flatten(self):
        return self.contents, None

    @classmethod
    def tree_unflatten(cls, _, contents):
        return cls(*contents)


def test_parameters_may_be_any_pytree(reloaded):
    params = Tagged(jnp.ones(2), "a"), Box(np.arange(3.0), 2.0)
    result = specimen("lda").replace(params=params)
    assert_identical(reloaded(result, functions=[Tagged, Box(0, 0)]), result)
    with pytest.raises(ValueError, match="an instance of your 'Box' with 2 leaves"):
        reloaded(result, functions=[Tagged, Box])


def test_a_field_added_later_takes_its_default(monkeypatch):
    class Later(sl.losses.Huber):
        softness: float = 2.5

    monkeypatch.setitem(registry.TYPES, "losses.Huber", Later)
    loss = specimen("history").model.loss
    assert (loss.delta, loss.softness) == (np.float32(0.3), 2.5)


def test_an_older_file_passes_through_each_migration(monkeypatch):
    def rename(description, arrays):
        description["fit"]["fields"]["schema"][0]["fields"]["name"] += "+"

    monkeypatch.setattr(files, "VERSION", 3)
    monkeypatch.setattr(files, "MIGRATIONS", {1: rename, 2: rename})
    assert specimen("frame").feature_names[0] == "dose++"


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, step):
    def fail(*_):
        raise OSError("No space left on device")

    path = tmp_path / "fit.npz"
    path.write_bytes(b"earlier")
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(OSError, match="No space"):
        sl.save(path, specimen("lda"))
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, b"earlier")]


def test_saving_keeps_a_link_and_the_files_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(mode=0o600)
    link.symlink_to(target)
    sl.save(link, specimen("lda"))
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o600
    assert isinstance(sl.load(target).model, sl.LDA)


def test_what_cannot_be_saved_is_named(tmp_path):
    result, path = specimen("lda"), tmp_path / "fit.npz"
    for attempt, error, message in [
        (lambda: sl.save(result, path), TypeError, "path comes first"),
        (lambda: sl.save(path, result.model), TypeError, "must be the Fit"),
        (lambda: jax.jit(functools.partial(sl.save, path))(result), TypeError, "on the host"),
        (lambda: sl.save(path, result.replace(params=np.array([None]))), TypeError, "params has"),
        (lambda: sl.save(path / "deeper", result), FileNotFoundError, "folder does not exist"),
        (lambda: sl.save(tmp_path, result), ValueError, "not a plain file"),
    ]:
        with pytest.raises(error, match=message):
            attempt()
    assert not list(tmp_path.iterdir())
