"""A shape as points on its outline, free of position, size and order."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.ndimage import map_coordinates

from jaxsl.core.pytree import Pytree
from jaxsl.distances.base import safe_sqrt
from jaxsl.distances.spline import squared_distances
from jaxsl.runtime.precision import safe_divide

# Blank pixels round the image, so that an outline that touches the border still closes.
_MARGIN = 2
# A small image is enlarged to about this many pixels a side, to have enough edge crossings.
_WORKING_SIDE = 64
_CANDIDATES_PER_POINT = 4
# Sorting along an oblique line seldom meets a tie, even on a grid or a symmetric shape.
_OBLIQUE = 0.6180339887

_SKETCH_CELLS = 7
_SKETCH_REACH = 1.6
_SKETCH_BLUR = 0.3
_SKETCH_DIRECTIONS = 8


class Outline(Pytree):
    """Points with a mean of zero and a mean distance of one from each other.

    Attributes:
        centre, size: the user's coordinates are `centre + size * points`.
        normals: for an image, unit vectors into the ink.
        ink: for an image, its padded grey levels, from 0 for the background to 1.
    """

    points: Array
    centre: Array
    size: Array
    normals: Array | None = None
    ink: Array | None = None

    def restore(self, points: Array) -> Array:
        return self.centre[None] + self.size * points

    def ink_at(self, points: Array) -> Array:
        """Interpolate the grey level at (..., 2) points."""
        assert self.ink is not None
        pixels = self.restore(points.reshape(-1, 2)) + _MARGIN
        return _interpolate(self.ink, pixels).reshape(points.shape[:-1])


def is_point_set(shape: tuple[int, ...]) -> bool:
    return shape[-1] == 2


def outline(shape: Array, n_points: int) -> Outline:
    """All the points of an (n, 2) point set, or `n_points` from an image's edges."""
    if is_point_set(shape.shape):
        along = (shape - shape.min(axis=0, keepdims=True)) @ jnp.array([1, _OBLIQUE], shape.dtype)
        return _normalised(shape[jnp.argsort(along)])
    ink = _ink(shape)
    pixels = _edge_points(lax.stop_gradient(ink), n_points)
    slopes = jnp.stack([_interpolate(slope, pixels) for slope in _slopes(ink)], axis=1)
    return _normalised(pixels - _MARGIN).replace(normals=unit_vectors(slopes), ink=ink)


def sketch(shape: Array) -> Array:
    """A short vector that similar shapes share: how much outline lies in each cell of a grid.

    The grid follows the shape's centre and size. An image's edges are counted by direction.
    """
    if is_point_set(shape.shape):
        mass = jnp.ones_like(shape[:, 0])
        down, across = _cells(shape[:, 0], mass, shape[:, 1], mass)
        counts = down @ across.T
    else:
        ink = _ink(shape)
        rows, columns = (jnp.arange(side, dtype=ink.dtype) for side in ink.shape)
        down, across = _cells(rows, ink.sum(axis=1), columns, ink.sum(axis=0))
        counts = jnp.einsum("ir,drc,jc->dij", down, _edges_by_direction(ink), across)
    return safe_sqrt(safe_divide(counts, counts.sum())).ravel()


def unit_vectors(vectors: Array) -> Array:
    return safe_divide(vectors, safe_sqrt(jnp.sum(vectors**2, axis=-1, keepdims=True)))


def mean_distance(points: Array) -> Array:
    return safe_sqrt(squared_distances(points, points)).sum() / (len(points) * (len(points) - 1))


def _normalised(points: Array) -> Outline:
    # Measured from one of the points and in units of the extent, nothing cancels or overflows.
    moves = points - points[:1]
    extent = lax.stop_gradient(jnp.abs(moves).max())
    moves /= extent
    middle = moves.mean(axis=0)
    size = mean_distance(moves)
    return Outline((moves - middle[None]) / size, points[0] + extent * middle, extent * size)


def _ink(image: Array) -> Array:
    """Contrast with the background, which is whichever extreme the border is nearer to."""
    low = image.min()
    high = image.max()
    levels = (image - low) / (high - low)
    border = jnp.concatenate([levels[0], levels[-1], levels[:, 0], levels[:, -1]])
    return jnp.pad(jnp.where(border.mean() > 0.5, 1 - levels, levels), _MARGIN)


def _slopes(ink: Array) -> tuple[Array, Array]:
    """Sobel's derivatives down and across."""
    padded = jnp.pad(ink, 1)
    down = padded[2:] - padded[:-2]
    across = padded[:, 2:] - padded[:, :-2]
    return down[:, 2:] + 2 * down[:, 1:-1] + down[:, :-2], across[2:] + 2 * across[1:-1] + across[
        :-2
    ]


def _interpolate(image: Array, pixels: Array) -> Array:
    return map_coordinates(image, list(pixels.T), order=1, mode="nearest")


def _edge_points(ink: Array, count: int) -> Array:
    """Evenly spread places, between pixels, where the ink crosses half its strength."""
    zoom = -(-_WORKING_SIDE // max(ink.shape))
    fine = (
        _enlarger(ink.shape[0], zoom, ink.dtype) @ ink @ _enlarger(ink.shape[1], zoom, ink.dtype).T
    )
    # Not exactly a half, which the pixels of an enlarged two-level image would sit on.
    fine -= 0.499
    here = fine[:-1, :-1]
    onward = jnp.stack([fine[1:, :-1], fine[:-1, 1:]], axis=-1)
    crosses = (here[..., None] > 0) != (onward > 0)
    places = _thinned(crosses.ravel(), _CANDIDATES_PER_POINT * count)
    row, column, axis = jnp.unravel_index(places, crosses.shape)
    fraction = here[row, column] / (here[row, column] - onward[row, column, axis])
    corners = jnp.stack([row, column], axis=1)
    steps = fraction[:, None] * jax.nn.one_hot(axis, 2, dtype=ink.dtype)
    # From the first corner, the same shape gives the same numbers wherever it lies in the image.
    spread = _farthest_first((corners - corners[:1]).astype(ink.dtype) + steps, count)
    return (spread + corners[:1].astype(ink.dtype)) / zoom


def _enlarger(side: int, zoom: int, dtype: np.dtype) -> np.ndarray:
    """The matrix of linear interpolation at `zoom` places to a pixel."""
    places = np.arange((side - 1) * zoom + 1) / zoom
    return np.maximum(0, 1 - np.abs(places[:, None] - np.arange(side))).astype(dtype)


def _thinned(flags: Array, count: int) -> Array:
    """The positions of `count` of the true flags, evenly spaced, with repeats if they are few."""
    running = jnp.cumsum(flags, dtype=jnp.int32)
    ranks = (jnp.arange(count, dtype=jnp.float32) + 0.5) * (running[-1].astype(jnp.float32) / count)
    return jnp.searchsorted(running, ranks.astype(jnp.int32), side="right")


def _farthest_first(candidates: Array, count: int) -> Array:
    """Choose `count` points, each as far as possible from those before it."""
    # The slight stretch keeps rounding from deciding between equal gaps on the pixel grid.
    stretch = 1 + 1e-2 * jnp.linspace(0, 1, len(candidates), dtype=candidates.dtype)

    def choose(gaps: Array, _: None) -> tuple[Array, Array]:
        point = candidates[jnp.argmax(gaps)]
        return jnp.minimum(gaps, stretch * squared_distances(point[None], candidates)[0]), point

    return lax.scan(choose, jnp.full_like(stretch, jnp.inf), length=count)[1]


def _edges_by_direction(ink: Array) -> Array:
    """The slope's length, shared between the compass directions nearest to its own."""
    down, across = _slopes(ink)
    angles = 2 * np.pi * np.arange(_SKETCH_DIRECTIONS)[:, None, None] / _SKETCH_DIRECTIONS
    cos = np.cos(angles).astype(ink.dtype)
    sin = np.sin(angles).astype(ink.dtype)
    along = cos * down[None] + sin * across[None]
    length = safe_sqrt(down**2 + across**2)
    return jnp.maximum(along - float(cos[1, 0, 0]) * length[None], 0)


def _cells(rows: Array, row_mass: Array, columns: Array, column_mass: Array) -> list[Array]:
    """Each coordinate's share in each band of the grid, down and across: (cells, n) twice."""
    rows -= jnp.average(rows, weights=row_mass)
    columns -= jnp.average(columns, weights=column_mass)
    variance = jnp.average(rows**2, weights=row_mass) + jnp.average(columns**2, weights=column_mass)
    bands = jnp.linspace(-_SKETCH_REACH, _SKETCH_REACH, _SKETCH_CELLS, dtype=rows.dtype)[:, None]
    # A single pixel of ink has no spread, and still has edges.
    radius = jnp.sqrt(jnp.where(variance > 0, variance, 1))
    return [
        jnp.exp(-(((c[None] / radius - bands) / _SKETCH_BLUR) ** 2) / 2) for c in (rows, columns)
    ]
