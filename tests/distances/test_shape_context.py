import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import RBFInterpolator
from scipy.spatial.distance import pdist

import jaxsl as sl
from jaxsl.distances import ShapeContext
from jaxsl.distances.histograms import chi_squared, log_polar_histograms
from jaxsl.distances.shape_context import _partners
from jaxsl.distances.spline import fit_spline
from tests.real_data import mnist
from tests.support import assert_close

DISTANCE = ShapeContext()
ANGLES = np.linspace(0, 2 * np.pi, 30, endpoint=False)
ELLIPSE = np.column_stack([2 * np.cos(ANGLES), np.sin(ANGLES)])


def flower(petals, rng):
    radius = 1 + 0.4 * np.cos(petals * ANGLES) + rng.normal(size=30) / 50
    return radius[:, None] * ELLIPSE / [2, 1]


def disc(radius, row=14, column=14, hole=0):
    """A 28 x 28 image whose grey level is a half at `radius` from its centre."""
    distances = np.hypot(*(np.mgrid[:28, :28] - np.array([row, column])[:, None, None]))
    inside = np.minimum(radius - distances, distances - hole if hole else np.inf)
    return np.clip(0.5 + inside / 2, 0, 1).astype(np.float32)


@pytest.mark.parametrize("n_angles", [12, 5])
def test_histograms_and_their_costs_follow_the_formulas(n_angles, rng):
    points = rng.standard_t(3, size=(30, 2)).astype(np.float32)
    edges = [np.r_[1e-9, np.geomspace(0.125, 2, 5)], np.linspace(0, 2 * np.pi, n_angles + 1)]
    moves = (points[None] - points[:, None]) @ [1, 1j] / pdist(points).mean() * np.exp(-0.0123j)
    counts = [np.histogram2d(abs(m), np.angle(m) % (2 * np.pi), edges)[0].ravel() for m in moves]
    shares = counts / np.maximum(np.sum(counts, axis=1, keepdims=True), 1)
    assert_close(jax.jit(log_polar_histograms, static_argnums=(1, 2))(points, 5, n_angles), shares)
    g, h = shares[:, None], shares[None]
    costs = np.sum((g - h) ** 2 / np.where(g + h > 0, g + h, 1), axis=2) / 2
    assert_close(jax.jit(chi_squared)(shares, shares), costs, 1e-6)


def test_matching_is_the_cheapest_with_one_point_of_four_left_out_at_most(rng):
    for cost in rng.random((10, 4, 4)):
        padded = np.column_stack([cost, np.full(4, 0.25)])
        best = min(itertools.permutations(range(5), 4), key=lambda to: padded[range(4), to].sum())
        assert (jax.jit(_partners)(cost, 0.25) % 5).tolist() == list(best)


def test_the_spline_equals_scipys(float64, rng):
    knots, moves, points = rng.normal(size=(3, 30, 2))
    targets = knots + moves / 5
    weight = np.arange(30) >= 5
    spline = jax.jit(fit_spline)(knots, targets, weight.astype(float), 1.0)
    # SciPy's kernel is r^2 log(r), half of ours. Our slight ridge is all that differs.
    peer = RBFInterpolator(knots[weight], targets[weight], smoothing=0.5)
    assert_close(spline(points), peer(points), double=1e-3)
    sheared = jax.jit(fit_spline)(knots, knots @ [[1, 0.4], [0, 2]], np.ones(30), 1.0)
    assert sheared.bending_energy < 1e-4 * spline.bending_energy


@pytest.mark.slow
def test_an_ellipse_is_at_no_distance_from_itself_reversed(dtype, rng):
    assert DISTANCE(ELLIPSE, ELLIPSE[::-1]) < 1e-9
    assert DISTANCE(ELLIPSE, 7 * ELLIPSE[::-1] + 100) < 1e-6
    assert DISTANCE(ELLIPSE, flower(3, rng)) > 0.05


@given(seed=st.integers(0, 99), power=st.integers(-20, 20), shift=st.floats(-1e6, 1e6))
def test_translation_scale_and_order_change_nothing(seed, power, shift):
    rng = np.random.default_rng(seed)
    a, b = flower(3, rng), flower(4, rng)
    moved = rng.permutation(a + shift) * 10.0**power
    assert_close(DISTANCE(moved, rng.permutation(b) * 3), DISTANCE(a, b), 1e-4)


@pytest.mark.slow
def test_a_bent_copy_with_stray_points_is_matched_point_to_point(rng):
    a = flower(3, rng)
    bent = 5 * (a + 0.08 * a[:, ::-1] ** 2) + 20
    match = DISTANCE.match(np.vstack([a, [[0, 0], [0.1, 0]]]), bent)
    order = np.linalg.norm(np.asarray(match.a)[None] - a[:, None], axis=2).argmin(axis=1)
    assert_close(match.b[match.partner[order]], bent)
    assert np.sum(match.partner < 0) == 2
    assert_close(match.warped[order], bent, 0.02, floor=5)
    assert match.bending > 0


def test_points_on_a_line_have_a_distance():
    line = np.column_stack([np.arange(30.0), np.zeros(30)])
    assert DISTANCE(line, line) < 1e-9
    assert 0.1 < DISTANCE(line, ELLIPSE) < 5


@pytest.mark.slow
def test_edge_points_lie_evenly_on_the_outline():
    points = np.asarray(DISTANCE.match(disc(8), disc(8)).a) - 14
    assert_close(np.linalg.norm(points, axis=1), 8, 0.01)
    gaps = np.diff(np.sort(np.arctan2(*points.T)))
    assert 0 < gaps.min() < gaps.max() < 2 * (2 * np.pi / 100)


@pytest.mark.slow
def test_an_image_may_move_fade_or_be_inverted_and_nearly_ignores_scale():
    ring = disc(8, hole=4)
    assert DISTANCE(ring, disc(8, 11, 17, hole=4)) < 1e-4
    assert DISTANCE(ring, 200 - 100 * ring) < 1e-4
    assert DISTANCE(ring, disc(12, hole=6)) < DISTANCE(ring, disc(8)) / 5


@pytest.mark.slow
def test_an_empty_image_is_refused_wherever_it_is_concrete():
    blank, model = np.zeros((28, 28), np.float32), sl.KNNClassifier(1, distance=DISTANCE)
    images, y = np.stack([disc(8), disc(8, hole=4), blank]), [0, 1, 1]
    with pytest.raises(ValueError, match="b is empty"):
        DISTANCE(disc(8), blank)
    with pytest.raises(ValueError, match="Row 2 of X is empty"):
        sl.fit(model, images, y)
    with pytest.raises(ValueError, match="Row 2 of X is empty"):
        sl.predict(sl.fit(model, images, y, sample_weight=[1, 1, 0]), jnp.asarray(images))
    assert jax.jit(lambda X: sl.fit(model, X, y))(images).info.status == sl.Status.INVALID_INPUT


@pytest.mark.parametrize(
    ("shape", "message"), [((784,), "Reshape flattened"), ((20_000, 2), "use fewer points")]
)
def test_other_shapes_are_refused(shape, message, rng):
    with pytest.raises(ValueError, match=message):
        DISTANCE(rng.random(shape), ELLIPSE)


@pytest.mark.slow
def test_k_nn_tells_point_sets_apart_wherever_they_lie(rng):
    y = np.arange(36) % 3
    shapes = [
        rng.permutation(flower(3 + k, rng)) * rng.uniform(1, 9) + rng.normal(size=2) * 50 for k in y
    ]
    result = sl.fit(sl.KNNClassifier(3, distance=DISTANCE), shapes[:30], y[:30])
    assert sl.predict(result, shapes[30:]).tolist() == y[30:].tolist()


def test_few_digits_teach_shape_contexts_far_more_than_pixels():
    (X, y), _ = mnist()

    def errors(model):
        return np.sum(sl.predict(sl.fit(model, X[:300], y[:300]), X[-60:]) != y[-60:])

    assert 3 * errors(sl.KNNClassifier(1, distance=DISTANCE, shortlist=5)) < errors(
        sl.KNNClassifier(1)
    )
