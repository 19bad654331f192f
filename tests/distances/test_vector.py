import jax
import numpy as np
import pytest
from scipy.spatial import distance as peer

from jaxsl.distances import Cosine, Euclidean, Mahalanobis, Minkowski
from tests.support import assert_close

COVARIANCE = np.array([[2, 0.5, 0], [0.5, 1, -0.3], [0, -0.3, 4]])
PAIRS = [
    (Euclidean(), peer.euclidean),
    (Cosine(), peer.cosine),
    (Minkowski(1.5), lambda a, b: peer.minkowski(a, b, 1.5)),
    (Mahalanobis(COVARIANCE), lambda a, b: peer.mahalanobis(a, b, np.linalg.inv(COVARIANCE))),
]


@pytest.mark.parametrize(("distance", "reference"), PAIRS)
def test_a_call_equals_scipy(distance, reference, dtype, rng):
    a, b = rng.normal(size=(2, 3))
    assert_close(distance(a, b), reference(a, b), 1e-6, 1e-13)


@pytest.mark.parametrize("distance", [pair[0] for pair in PAIRS])
def test_the_slope_between_equal_rows_is_zero(distance):
    row = np.array([1.0, 0.0, 3.0], np.float32)
    assert jax.jit(jax.grad(lambda a: distance(a, row)))(row).tolist() == [0, 0, 0]


def test_extremes_keep_their_digits():
    assert_close(Cosine()([1, 0, 0], [1, 1e-5, 0]), 5e-11, 1e-6, floor=0)
    assert_close(Cosine()([1e30, 0, 0], [1e-30, 1e-30, 0]), 1 - 0.5**0.5, 1e-6)
    assert_close(Cosine()([0, 0, 0], [1, 2, 3]), 1, 1e-6)
    assert_close(Minkowski(50)([0, 0, 0], [1e3, 1e3, 1]), 1e3 * 2**0.02, 1e-6)
    assert Euclidean()([1.7e9, 0, 0], [1.7e9 + 3, 4, 0]) == 5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Euclidean()([1, 2], [1]), "same shape"),
        (lambda: Minkowski(0.5)([1], [2]), "p must be at least 1"),
        (lambda: Mahalanobis([[1, 1], [1, 1]]), "positive definite"),
        (lambda: Mahalanobis(COVARIANCE)([1], [2]), r"must have shape \(1, 1\)"),
        (lambda: Mahalanobis()([1], [2]), "pass a covariance"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
