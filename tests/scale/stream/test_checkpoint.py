import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsl as sl
from jaxsl.scale.stream.checkpoint import _fingerprint
from tests.streams import Source, fit_stream, logistic_rows
from tests.support import assert_close

LOGISTIC = sl.LogisticRegression()
KILLED_IN_BATCH_3 = """
import os, sys
import numpy as np
import jaxsl as sl

def batches():
    for number, (X, y) in enumerate(zip(*np.load(sys.argv[1]).values())):
        if number == 3:
            os.kill(os.getpid(), 9)
        yield X, y

sl.scale.fit_stream(sl.LogisticRegression(), batches, checkpoint=sys.argv[2])
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.checkpoint"


def interrupt(model, source, path, after):
    source.n_served, source.fails_after = 0, after
    with pytest.raises(KeyboardInterrupt):
        fit_stream(model, source, checkpoint=path)
    source.n_passes, source.fails_after = 0, None


def assert_identical(result, other):
    jax.tree.map(np.testing.assert_array_equal, result, other)


@pytest.mark.slow
@pytest.mark.parametrize(("n_passes", "n_batches"), [(0, 4), (1, 0), (1, 6), (2, 3)])
def test_an_interrupted_run_resumes_to_the_same_bits(rng, path, n_passes, n_batches):
    X, y = logistic_rows(rng)
    source = Source(X, np.where(y, "a", "b"))
    whole, passes_in_all = fit_stream(LOGISTIC, source), source.n_passes
    interrupt(LOGISTIC, source, path, n_passes * len(source.batches) + n_batches)
    assert_identical(fit_stream(LOGISTIC, source, checkpoint=path), whole)
    assert source.n_passes == passes_in_all - n_passes
    # A finished run's checkpoint gives the answer again, after one pass to check the source.
    assert_identical(fit_stream(LOGISTIC, source, checkpoint=str(path)), whole)
    assert source.n_passes == passes_in_all - n_passes + 1
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("model", [sl.LinearRegression(), sl.LDA()], ids=["squares", "lda"])
def test_a_run_resumes_once_its_bad_batch_is_mended(rng, path, model):
    source = Source(*logistic_rows(rng))
    whole, good = fit_stream(model, source), source.batches[-1]
    source.batches[-1] = good | {"X": good["X"] * np.nan}
    with pytest.raises(ValueError, match="batch 6"):
        fit_stream(model, source, checkpoint=path)
    source.batches[-1] = good
    assert_identical(fit_stream(model, source, checkpoint=path), whole)


@pytest.mark.slow
def test_a_killed_process_leaves_a_checkpoint_that_another_resumes(rng, path):
    X, y = logistic_rows(rng)
    X, y, rows = X.reshape(5, -1, 3), y.reshape(5, -1), path.with_name("rows.npz")
    np.savez(rows, X, y)
    command = [sys.executable, "-c", KILLED_IN_BATCH_3, rows, path]
    assert subprocess.run(command, capture_output=True).returncode == -9
    assert path.exists()
    batches = list(zip(X, y, strict=True))
    assert_identical(fit_stream(LOGISTIC, batches, checkpoint=path), fit_stream(LOGISTIC, batches))


def assert_refused(path, message, model, source):
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        fit_stream(model, source, checkpoint=path)
    assert path.read_bytes() == before


def test_another_model_is_refused(rng, path):
    def model(scale, l2=0.0):
        return sl.Linear(lambda score, y: jnp.hypot(scale, score - y), l2=l2)

    source = Source(*logistic_rows(rng))
    interrupt(model(1.0), source, path, 3)
    for other in (model(2.0), model(1.0, l2=0.1), LOGISTIC):
        assert_refused(path, "another model", other, source)
    interrupt(model(1.0), source, path, 4)


def test_another_source_is_refused(rng, path):
    X, y = logistic_rows(rng)
    interrupt(LOGISTIC, Source(X, y), path, 8)
    assert_refused(path, "another source: batch 0", LOGISTIC, Source(X + 1, y))
    assert_refused(path, "had 7 batches, and now has 5", LOGISTIC, Source(X, y).batches[:5])
    X[-1, 0] += 1e-6
    assert_refused(path, "another source: batch 6", LOGISTIC, Source(X, y))


def test_a_damaged_file_is_refused(rng, path):
    source = Source(*logistic_rows(rng))
    interrupt(LOGISTIC, source, path, 3)
    is_valid, middle = path.read_bytes(), path.stat().st_size // 2
    flipped = is_valid[:middle] + bytes([is_valid[middle] ^ 1]) + is_valid[middle + 1 :]
    for damaged in (b"", b"my notes", is_valid[:middle], flipped):
        path.write_bytes(damaged)
        assert_refused(path, "is damaged", LOGISTIC, source)


# Each model, its labels, and how many batches had been read when release 0.1.0 was interrupted.
VERSION_1 = {
    "first_pass": (sl.LogisticRegression(l2=1e-3), ["no", "yes"], 1),
    "newton_pass": (sl.LogisticRegression(l2=1e-3), ["no", "yes"], 19),
    "lasso_pass": (sl.LogisticRegression(l1=1e-3), [0, 1], 12),
    "softmax_pass": (sl.SoftmaxRegression(l2=1e-3), ["no", "yes"], 1),
    "least_squares": (sl.LinearRegression(), [0.0, 1.0], 3),
    "discriminant": (sl.QDA(), ["no", "yes"], 3),
}


def repeating_batches(labels):
    """Rows that repeat, so that the files are small."""
    for number in range(10):
        count = 200 if number == 0 else 4500
        row = np.arange(count) + number
        X = np.stack([row % 5, row % 3], axis=1).astype(np.float32)
        yield X, np.array(labels)[(X[:, 0] - X[:, 1] + row % 4 > 2).astype(int)]


@pytest.mark.slow
@pytest.mark.parametrize("name", VERSION_1)
def test_a_checkpoint_of_the_first_release_resumes(path, name):
    model, labels, _ = VERSION_1[name]
    shutil.copy(Path(__file__).with_name("version1") / f"{name}.npz", path)
    batches = list(repeating_batches(labels))
    X, y = map(np.concatenate, zip(*batches, strict=True))
    resumed = fit_stream(model, batches, checkpoint=path)
    expected = sl.decision_function(sl.fit(model, X, y), X[:15])
    assert_close(sl.decision_function(resumed, X[:15]), expected)


@pytest.mark.parametrize(
    ("model", "released"),
    [
        (sl.Linear(sl.losses.Huber(delta=1.0), l2=0.1), "26c37e861c57"),
        (sl.Linear(sl.losses.NegativeBinomial(alpha=0.5)), "c061f94e926c"),
        (sl.Linear(sl.losses.Tweedie(power=1.3)), "449ebc0f1028"),
        (sl.Linear(sl.losses.Binomial(link="probit")), "339caed3a1b0"),
        (sl.Linear(sl.losses.Softmax(smoothing=0.1)), "2e48f55d150f"),
        (sl.LinearRegression(l1=np.ones(3), fit_intercept=False), "8ffad863110d"),
        (sl.ProbitRegression(solver=sl.solvers.Auto(tol=1e-3)), "649037f706f0"),
        (sl.SoftmaxRegression(), "924497343bc8"),
        (sl.LDA(), "423f8f1e0988"),
    ],
)
def test_a_model_is_known_by_the_fingerprint_that_a_release_wrote(model, released):
    assert _fingerprint(model, None).startswith(released)


def test_the_fit_goes_on_after_one_refused_rename_and_stops_if_all_are(rng, path, monkeypatch):
    refusals = iter([True])
    replace = os.replace

    def sometimes(draft, target):
        if next(refusals, False):
            raise PermissionError(13, "Access is denied", str(draft))
        replace(draft, target)

    monkeypatch.setattr(os, "replace", sometimes)
    source = Source(*logistic_rows(rng))
    assert fit_stream(LOGISTIC, source, checkpoint=path).info.converged
    assert list(path.parent.iterdir()) == [path]
    path.unlink()
    refusals = itertools.repeat(True)
    with pytest.raises(PermissionError, match=r"fit\.checkpoint"):
        fit_stream(LOGISTIC, source, checkpoint=path)
    assert not list(path.parent.iterdir())
