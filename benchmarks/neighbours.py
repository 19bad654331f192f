"""Exact k-NN in float32, from NumPy rows to the neighbours' positions.

The error is the share of 200 queries whose neighbours differ from those of a float64 search.
"""

import faiss
import numpy as np
from sklearn.neighbors import NearestNeighbors
from threadpoolctl import threadpool_info

import jaxsl as sl
from benchmarks._harness import ours, peer
from benchmarks._mnist import MISSING, PATH, load_mnist
from benchmarks._peers import wrong_neighbours


def compare(X, queries, k):
    error = wrong_neighbours(X, queries, k)

    def with_jaxsl():
        return sl.neighbors(sl.fit(sl.KNNRegressor(k), X, X[:, 0]), queries).index

    def with_faiss(_):
        index = faiss.IndexFlatL2(X.shape[1])
        index.add(X)
        return index.search(queries, k)[1]

    def with_sklearn(_):
        return NearestNeighbors(n_neighbors=k, algorithm="brute").fit(X).kneighbors(queries)[1]

    yield ours("jaxsl", with_jaxsl, error, 0)
    yield peer("faiss flat index", with_faiss, error, 0)
    yield peer("scikit-learn brute force", with_sklearn, error, 0)
    if any(
        "faiss" in pool["filepath"] and pool.get("architecture") == "Prescott"
        for pool in threadpool_info()
    ):
        yield "faiss's BLAS did not recognise this CPU: set OPENBLAS_CORETYPE=SkylakeX or Haswell"


def mnist():
    """The 3 nearest of MNIST's 60,000 x 784, for 10,000 queries."""
    if not PATH.exists():
        yield MISSING
        return
    (X, _), (queries, _) = load_mnist(flat=True)
    yield from compare(X, queries, 3)


def noisy():
    """The same with normal noise of 40 grey levels, so that no projection holds enough."""
    if not PATH.exists():
        yield MISSING
        return
    rng = np.random.default_rng(0)
    X, queries = (
        images + 40 * rng.standard_normal(images.shape, np.float32)
        for images, _ in load_mnist(flat=True)
    )
    yield from compare(X, queries, 3)


def narrow():
    """The 10 nearest of 262,144 x 32 normal rows, for 10,000 queries."""
    points = np.random.default_rng(0).standard_normal((272_144, 32), np.float32)
    yield from compare(points[10_000:], points[:10_000], 10)


CASES = [mnist, noisy, narrow]
