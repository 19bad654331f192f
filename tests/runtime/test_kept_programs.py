"""The programs that are kept on disk: when they are used, what they hold, and what can go wrong."""

import errno
import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxsl as sl
from jaxsl.runtime import keys, store
from jaxsl.runtime.compiling import forget_programs
from tests.support import assert_close, with_formula

X = np.arange(8.0)[:, None]
Y = 1 + 2 * X[:, 0]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXSL_CACHE", str(tmp_path / "kept"))
    forget_programs()
    return tmp_path / "kept"


def traces(call):
    """Whether a process that held no program would trace anything, and the call's result."""
    forget_programs()
    events = []

    def listen(event, duration, fun_name=None, **_):
        # Binding LAPACK traces a Cholesky factor.
        events.append(event.endswith("jaxpr_trace_duration") and "cholesky" not in fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        result = call()
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    return any(events), result


def error(y=Y):
    return float(sl.metrics.mean_absolute_error(y, y + 3))


def slopes(l2):
    return sl.fit(sl.LinearRegression(l2=l2), X, Y).params.coef


def search():
    grid, splits = {"l2": np.geomspace(1, 1e-3, 20)}, sl.selection.kfold(8, 2)
    model = sl.LinearRegression()
    return sl.selection.grid_search(
        model, X, Y, splits, grid=grid, metric=sl.metrics.mean_squared_error
    ).scores


def many():
    ys = np.stack([Y, -Y])
    return sl.selection.fit_many(sl.LinearRegression(), X, ys, in_axes={"y": 0}).params.coef


CALLS = {
    "fit": lambda: slopes(0.1),
    "a sort": lambda: sl.predict(sl.fit(sl.KNNRegressor(2), X, Y), X),
    "vmap": lambda: jax.vmap(slopes)(np.ones(3)),
    "two vmaps": lambda: jax.vmap(jax.vmap(slopes), 1)(np.ones((2, 3))),
    "search": search,
    "fit_many": many,
}
SLOW = ("two vmaps", "search", "fit_many")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in CALLS]
)
def test_a_kept_program_needs_no_trace_and_gives_the_same_bits(name):
    was_traced, first = traces(CALLS[name])
    is_traced, second = traces(CALLS[name])
    assert (was_traced, is_traced) == (True, False)
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.enable_x64(True),
        lambda: jax.numpy_rank_promotion("allow"),
        lambda: jax.threefry_partitionable(False),
        lambda: sl.scale.memory_limit(1e8),
    ],
)
def test_a_setting_that_can_change_a_trace_has_its_own_program(setting):
    y = Y.astype(np.float32)
    error(y)
    with setting():
        assert traces(lambda: error(y)) == (True, 3)


@pytest.mark.parametrize("part", ["_installation", "_hardware", "XLA_FLAGS"])
def test_another_machine_or_installation_has_its_own_program(part, monkeypatch):
    error()
    if part.isupper():
        monkeypatch.setenv(part, os.environ.get(part, "") + " ")
    else:
        monkeypatch.setattr(keys, part, lambda: "other")
    assert traces(error) == (True, 3)


def test_the_key_tells_equal_values_of_different_types_apart():
    values = [1, True, 1.0, np.float32(1), np.int32(1), "1", (1,), [1]]
    assert len(set(map(keys.key_of, values)) - {None}) == len(values)


@pytest.mark.slow
def test_a_kept_programs_constants_stay_float64(float64, rng):
    """JAX 0.12 keeps large ones beside the executable, and this check of X has two."""
    X = sparse.random_array((300, 400), density=0.1, rng=rng)

    def slopes():
        return sl.fit(sl.LinearRegression(l2=1.0), X, np.arange(300)).params.coef

    (_, first), (was_traced, second) = traces(slopes), traces(slopes)
    assert not was_traced
    np.testing.assert_array_equal(first, second)


def test_nothing_of_the_users_is_kept(folder):
    class Doubled(sl.losses.Squared):
        pass

    @functools.wraps(sl.metrics.mean_absolute_error.formula)
    def borrowed(*args):
        return 0

    sl.metrics.mean_absolute_error(Y, Y)
    assert len(os.listdir(folder)) == 1
    for loss in Doubled(), lambda score, y: (score - y) ** 2:
        assert_close(sl.objective(sl.Linear(loss), sl.LinearParams(np.array([2.0]), 1.0), X, Y), 0)
    assert len(os.listdir(folder)) == 1
    assert keys.key_of(borrowed) is None


@pytest.mark.slow
def test_no_entry_holds_a_value_a_label_a_level_or_a_name(folder, rng):
    frame = pd.DataFrame({"salary": rng.normal(size=60), "clinic": ["Kiruna", "Umbria"] * 30})
    y = rng.choice(["relapse", "remission"], 60)
    model = with_formula("spline(salary, 2) + C(clinic, ref='Umbria')", sl.LogisticRegression())
    result = sl.fit(model, frame, y)
    sl.predict(result, frame)
    sl.inference.summary(result, frame, y)
    sl.selection.path(sl.LogisticRegression(), frame, y, grid={"l2": [1.0, 0.1]})
    jax.vmap(lambda l2: sl.fit(sl.LogisticRegression(l2=l2), frame, y))(np.ones(2))
    entries = [path.read_bytes() for path in folder.iterdir()]
    assert len(entries) >= 5
    words = [b"salary", b"clinic", b"Kiruna", b"Umbria", b"relapse", b"remission"]
    words.append(__file__.encode())
    numbers = [
        value.tobytes() for value in frame["salary"].to_numpy(np.float32)[:58].reshape(-1, 2)
    ]
    assert not [secret for secret in words + numbers for entry in entries if secret in entry]
    assert not traces(lambda: sl.predict(sl.fit(model, frame, y), frame))[0]


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-1], lambda b: b"", lambda b: b[:999] + b"?" * 9 + b[1008:]]
)
def test_a_damaged_entry_is_compiled_again_and_replaced(damage, folder):
    error()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [traces(error), traces(error)] == [(True, 3), (False, 3)]


def test_an_entry_under_anothers_name_is_not_loaded(folder):
    error()
    (entry,) = folder.iterdir()
    sl.metrics.mean_squared_error(Y, Y)
    (other,) = set(folder.iterdir()) - {entry}
    other.replace(entry)
    assert traces(error) == (True, 3)


def test_only_the_owner_can_write_and_a_folder_that_others_can_is_not_used(folder, monkeypatch):
    error()
    (entry,) = folder.iterdir()
    assert [path.stat().st_mode & 0o777 for path in (folder, entry)] == [0o700, 0o600]
    for path, mode in (entry, 0o660), (folder, 0o702):
        path.chmod(mode)
        assert traces(error) == (True, 3)
    sl.metrics.mean_squared_error(Y, Y)
    assert list(folder.iterdir()) == [entry]
    folder.chmod(0o700)
    assert not traces(error)[0]
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert traces(error) == (True, 3)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_is_no_error_and_leaves_no_draft(code, folder, monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "replace", refuse)
    assert error() == 3
    assert not os.listdir(folder)


@pytest.mark.parametrize("place", ["off", "a file"])
def test_the_cache_may_be_off_or_out_of_reach(place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a file").touch()
    monkeypatch.setenv("JAXSL_CACHE", place)
    assert [traces(error), traces(error)] == [(True, 3)] * 2
    assert os.listdir() == ["a file"]


def test_the_entries_used_longest_ago_are_dropped_and_no_other_file(folder, monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 3500)
    for age, key in enumerate([b"a", b"b", b"c"]):
        store.write(key, bytes(1000))
        os.utime(store._path(key), (age, age))
    (folder / "notes.txt").write_bytes(bytes(9000))
    store.read(b"a")
    store.write(b"d", bytes(1000))
    store.write(b"e", bytes(4000))
    assert [key for key in b"abcde" if store.read(bytes([key]))] == list(b"acd")
    assert (folder / "notes.txt").exists()


JOB = """
import sys, jax, jaxsl as sl
events = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
exec(sys.argv[1])
result = sl.fit(sl.LDA(), [[0], [1], [2], [4]], [0, 0, 1, 1])
found = sl.predict(sl.fit(sl.KNNRegressor(1), [[0], [1]], [5, 7]), [[0]]).item()
print(sl.predict(result, [[9]]).item(), found, any("backend_compile" in e for e in events))
"""


def start(before="", **options):
    command = [sys.executable, "-c", JOB, before]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)


def job(before="", **options):
    return start(before, **options).communicate()[0].decode().split()


@pytest.mark.slow
def test_eight_processes_at_once_fill_one_cache_for_a_ninth(folder):
    outputs = [process.communicate()[0].split()[:2] for process in [start() for _ in range(8)]]
    assert outputs == [[b"1", b"5.0"]] * 8
    assert job() == ["1", "5.0", "False"]
    assert len(os.listdir(folder)) == 4


@pytest.mark.slow
def test_an_edit_of_the_source_is_never_served_a_stale_program(tmp_path):
    shutil.copytree(Path(sl.__file__).parent, tmp_path / "jaxsl")
    file = tmp_path / "jaxsl" / "api" / "prediction.py"
    source = file.read_text()
    edited = source.replace("result.model.mean(scores)", "result.model.mean(scores) + 1")
    # Edited after the package was imported, and before this module of it is.
    assert job(f"open({str(file)!r}, 'w').write({edited!r})", cwd=tmp_path)[1] == "6.0"
    file.write_text(source)
    assert [job(cwd=tmp_path)[1:] for _ in range(2)] == [["5.0", "True"], ["5.0", "False"]]
    file.write_text(edited)
    assert job(cwd=tmp_path)[1] == "6.0"


@pytest.mark.slow
def test_jaxs_own_cache_serves_the_users_jit_and_does_not_spoil_an_entry(folder, tmp_path):
    before = f"sl.enable_cache({str(tmp_path / 'jax')!r}); jax.jit(lambda x: x + 1)(1)"
    assert job(before)[:2] == ["1", "5.0"]
    assert any(name.startswith("jit__lambda") for name in os.listdir(tmp_path / "jax"))
    shutil.rmtree(folder)
    assert job(before)[-3:-1] == ["1", "5.0"]  # JAX's own loader may log first.
    assert job() == ["1", "5.0", "False"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME is Linux's")
def test_by_default_it_is_in_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("JAXSL_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    error()
    assert len(os.listdir(tmp_path / "jaxsl")) == 1
