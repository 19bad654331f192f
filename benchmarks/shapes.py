"""Shape contexts on MNIST. Progress is saved under build/, so a stopped run carries on."""

import hashlib
import time
from pathlib import Path

import jax
import numpy as np
from tqdm import tqdm

import jaxsl as sl
from benchmarks._mnist import MISSING, PATH, load_mnist

MODEL = sl.KNNClassifier(3, distance=sl.distances.ShapeContext())
QUERIES_AT_ONCE = 250


def resumable(name, function, items, step):
    """`function` on `step` items at a time, joined, and the seconds that they all took."""
    sources = sorted(Path(sl.distances.__file__).parent.glob("*.py"))
    version = hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + repr(MODEL).encode())
    folder = Path(__file__).parents[1] / "build" / f"{name}-{version.hexdigest()[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    answers, seconds = [], 0
    for start in tqdm(range(0, len(items), step), desc=f"  {name}", unit_scale=step, leave=False):
        path = folder / f"{start}.npz"
        if not path.exists():
            began = time.perf_counter()
            answer = np.asarray(function(items[start : start + step]))
            np.savez(folder / "partial.npz", answer=answer, seconds=time.perf_counter() - began)
            (folder / "partial.npz").replace(path)
        with np.load(path) as saved:
            answers.append(saved["answer"])
            seconds += saved["seconds"]
    return np.concatenate(answers), seconds


def sketches(images):
    return np.asarray(jax.jit(MODEL.distance.embed)(images, images[0]))


def three_votes(labels):
    """The verdict of the first three labels, with a tie going to the first."""
    return np.where(labels[:, 1] == labels[:, 2], labels[:, 1], labels[:, 0])


def mnist():
    """3-NN on the 10,000 test images, among the 60,000 training images."""
    if not PATH.exists():
        yield MISSING
        return
    (X, y), (X_test, y_test) = load_mnist()
    result = sl.fit(MODEL, X, y)
    labels, seconds = resumable("mnist", lambda q: sl.predict(result, q), X_test, QUERIES_AT_ONCE)
    yield f"shape contexts: {np.sum(labels != y_test)} errors, in {seconds:.0f} s"
    plain = {
        "their shortlist alone": (result.params.sketches, sketches(X_test)),
        "pixels": (X, X_test),
    }
    for name, (rows, queries) in plain.items():
        labels = sl.predict(sl.fit(sl.KNNClassifier(3), rows, y), queries)
        yield f"{name}: {np.sum(labels != y_test)} errors"


def settings():
    """The weights of the terms, on the last 10,000 training images among the first 50,000."""
    if not PATH.exists():
        yield MISSING
        return
    (X, y), _ = load_mnist()
    rows, queries = np.split(sketches(X), [50_000])
    nearest = sl.neighbors(sl.fit(sl.KNNClassifier(20), rows, y[:50_000]), queries)
    shortlists, truth = np.asarray(nearest.index), y[50_000:]
    # With fewer wrong labels than this on its shortlist, an image is seldom in doubt.
    doubtful = np.flatnonzero(np.sum(y[shortlists] != truth[:, None], axis=1) >= 4)

    def terms(image, other):
        match = MODEL.distance.match(image, other)
        return match.context, match.appearance, match.bending

    def measure(chosen):
        return [[terms(X[50_000 + i], X[row]) for row in shortlists[i]] for i in chosen]

    measured, _ = resumable("settings", measure, doubtful, 10)
    yield f"errors on the {len(doubtful)} images in doubt, at bending weights 0, 0.3 and 1"
    for appearance in (0, 1.6, 5, 10, 20):
        orders = [np.argsort(measured @ [1, appearance, bending]) for bending in (0, 0.3, 1)]
        ranked = [np.take_along_axis(y[shortlists[doubtful]], order, axis=1) for order in orders]
        errors = [int(np.sum(three_votes(labels) != truth[doubtful])) for labels in ranked]
        yield f"appearance weight {appearance}: {errors}"


CASES = [mnist, settings]
