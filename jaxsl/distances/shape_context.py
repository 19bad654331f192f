"""The shape distance of Belongie, Malik and Puzicha (2002)."""

import math
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.core.dataset import Columns
from jaxsl.core.pytree import (
    NON_NEGATIVE,
    POSITIVE,
    UNIT_INTERVAL,
    Pytree,
    number,
    require_count,
    static,
)
from jaxsl.distances.base import Distance, as_row
from jaxsl.distances.histograms import chi_squared, log_polar_histograms
from jaxsl.distances.outline import Outline, is_point_set, outline, sketch, unit_vectors
from jaxsl.distances.spline import Spline, fit_spline, squared_distances
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.limits import check_matrix_memory
from jaxsl.runtime.precision import nan_unless
from jaxsl.runtime.tiles import map_rows, tile_size

# Matching and the spline both take time in the cube of the number of points.
# The first matches are rough, so the first spline is all but affine.
_FIRST_STIFFENING = 1000.0
# At most this share of the points may go unmatched.
_OUTLIER_SHARE = 0.25
# Between points with equal histograms, the nearer one is matched.
_NEARNESS = 1e-3
# The window of grey levels round a point: 5 x 5 places, this far apart, with Gaussian weights.
_WINDOW_STEP = 0.08
_SKETCHED_PIXELS = 2**16


class ShapeMatch(Pytree):
    """Shape `a` laid over shape `b`, as `ShapeContext.match` returns it.

    Points are in the user's units, which are (row, column) in an image. The three terms of the
    distance are given before they are weighted.

    Attributes:
        a: The `(n, 2)` points of the first shape, in an order of the method's own.
        b: The `(m, 2)` points of the second, likewise.
        warped: `(n, 2)`, where the spline takes `a`, in the coordinates of `b`.
        partner: `(n,)`, the position in `b` of each point's match, or -1 if it has none.
        context: The mean cost of each point's best match, summed over both shapes.
        appearance: The mean squared difference of the grey levels round matched points. It is zero
            for point sets.
        bending: The spline's bending energy.

    Examples:
        >>> import jaxsl as sl, numpy as np
        >>> angles = np.linspace(0, 6, 30)
        >>> ellipse = np.column_stack([2 * np.cos(angles), np.sin(angles)])
        >>> match = sl.distances.ShapeContext().match(ellipse, 3 * ellipse + 10)
        >>> match.warped.shape, int((match.partner >= 0).sum())
        ((30, 2), 30)
    """

    a: Array
    b: Array
    warped: Array
    partner: Array
    context: Array
    appearance: Array
    bending: Array


class ShapeContext(Distance):
    """The distance between two outlines, once the first is warped on to the second.

    A shape is an `(n, 2)` set of points or a `(height, width)` image. Its points are matched to the
    other's by their log-polar histograms, and a thin-plate spline warps it along the matches,
    `n_iter` times over. Then:

    $$
    d(a, b) = C + w_A A + w_B B
    $$

    The context term `C` is the mean cost of each point's best match, summed over both shapes. The
    appearance term `A` is the mean squared difference of the grey levels round matched points, and
    is zero for point sets. `B` is the spline's bending energy.

    It ignores translation, scale and the order of points. A moderate affine map costs little, and
    the distance is not symmetric. Its time grows with the cube of the number of points, so by
    default k-NN applies it to a shortlist of 20 rows.

    Args:
        n_points: How many edge points to take from an image.
        n_radii: The rings of a histogram.
        n_angles: The sectors of a histogram.
        n_iter: The rounds of matching and warping.
        tangent_weight: In an image, the part of a match's cost that is `(1 - cos(turn)) / 2`
            between the two edges. The rest is the chi-squared distance between the histograms.
        outlier_cost: The cost of leaving a point unmatched, as up to a quarter may be.
        stiffness: The spline's penalty on bending.
        appearance_weight: The weight of `A`. The paper has 1.6; 10 does better on held-out MNIST
            training images.
        bending_weight: The weight of `B`.

    Examples:
        A shape is at no distance from itself, reordered, enlarged and moved.

        >>> import jaxsl as sl, numpy as np
        >>> angles = np.linspace(0, 6, 30)
        >>> ellipse = np.column_stack([2 * np.cos(angles), np.sin(angles)])
        >>> distance = sl.distances.ShapeContext()
        >>> print(f"{abs(distance(ellipse, 3 * ellipse[::-1] + 10)):.3f}")
        0.000

    References:
        Belongie, Malik and Puzicha (2002), "Shape matching and object recognition using shape
        contexts", *IEEE Transactions on Pattern Analysis and Machine Intelligence*.
    """

    _: KW_ONLY
    n_points: int = static(default=100)
    n_radii: int = static(default=5)
    n_angles: int = static(default=12)
    n_iter: int = static(default=3)
    tangent_weight: ArrayLike = number(UNIT_INTERVAL, default=0.1)
    outlier_cost: ArrayLike = number(POSITIVE, default=0.25)
    stiffness: ArrayLike = number(POSITIVE, default=1.0)
    appearance_weight: ArrayLike = number(NON_NEGATIVE, default=10.0)
    bending_weight: ArrayLike = number(NON_NEGATIVE, default=0.3)

    is_costly: ClassVar[bool] = True
    shortlist: ClassVar[int | None] = 20

    def __post_init__(self) -> None:
        for name, least in (("n_points", 3), ("n_radii", 1), ("n_angles", 1), ("n_iter", 1)):
            require_count(name, getattr(self, name), least)

    def __call__(self, a: ArrayLike, b: ArrayLike) -> Array:
        return super().__call__(_near_origin(as_row(a)), _near_origin(as_row(b)))

    def match(self, a: ArrayLike, b: ArrayLike) -> ShapeMatch:
        """The points, the matches, the warp and the three terms behind `distance(a, b)`.

        Args:
            a: The shape to warp, as `(n, 2)` points or a `(height, width)` image.
            b: The shape to lay it over, in either form.

        Returns:
            A `ShapeMatch`.

        Examples:
            Each point is warped on to its partner.

            >>> import jaxsl as sl, numpy as np
            >>> angles = np.linspace(0, 6, 30)
            >>> ellipse = np.column_stack([2 * np.cos(angles), np.sin(angles)])
            >>> match = sl.distances.ShapeContext().match(ellipse, 3 * ellipse + 10)
            >>> np.allclose(match.warped, match.b[match.partner], atol=0.01)
            True
        """
        distance, shapes = self._prepare(a, b)
        return _match(distance, *shapes)

    def between(self, a: Array, b: Array) -> Array:
        match = _match(self, a, b)
        weighted = self.appearance_weight * match.appearance + self.bending_weight * match.bending
        return match.context + weighted

    def embed(self, rows: Array, centre: Array) -> Array:
        return map_rows(
            sketch, rows, tile_size(len(rows), math.prod(rows.shape[1:]), _SKETCHED_PIXELS)
        )

    def coordinates(self, X: Columns) -> Array:
        # Points far from the origin would lose their digits if all of it were added back.
        return X.values + (X.origin - X.origin[:1])[None] if is_point_set(X.shape) else X.dense()

    def is_measurable(self, rows: Any) -> Any:
        first = rows[:, :1] if is_point_set(rows.shape) else rows[:, :1, :1]
        return (rows != first).any(axis=(1, 2))

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if len(shape) != 2 or min(shape) < 2:
            raise ValueError(
                "A shape must be (points, 2) with two or more points, or a (height, width) image, "
                f"but this one is {shape}. Reshape flattened images first."
            )
        n_points = shape[0] if is_point_set(shape) else self.n_points
        work = "ShapeContext would match {} pairs of points"
        dtype = jnp.result_type(float)
        check_matrix_memory(work, n_points, dtype, "use fewer points")

    def check_pair(self, a: tuple[int, ...], b: tuple[int, ...]) -> None:
        """Any two shapes can be compared."""

    def refuse(self, name: str) -> None:
        raise ValueError(
            f"{name} is empty: an image of one grey level, or points in one place, has no shape."
        )


def _near_origin(shape: Any) -> Any:
    """Move concrete points to the origin before they are rounded."""
    is_movable = isinstance(shape, np.ndarray) and shape.ndim == 2 and is_point_set(shape.shape)
    return shape - shape.min(axis=0) if is_movable and len(shape) else shape


@compiled
def _match(settings: ShapeContext, a: Array, b: Array) -> ShapeMatch:
    source = outline(a, settings.n_points)
    target = outline(b, settings.n_points)
    contexts = log_polar_histograms(target.points, settings.n_radii, settings.n_angles)

    def costs_after(spline: Spline) -> Array:
        warped = log_polar_histograms(spline(source.points), settings.n_radii, settings.n_angles)
        cost = chi_squared(warped, contexts)
        if source.normals is None or target.normals is None:
            return cost
        turn = (
            squared_distances(
                _warped_normals(spline, source.points, source.normals), target.normals
            )
            / 4
        )
        return (1 - settings.tangent_weight) * cost + settings.tangent_weight * turn

    def align(state: tuple[Spline, Array], stiffness: Array) -> tuple[tuple[Spline, Array], Array]:
        spline, cost = state
        cost += _NEARNESS * squared_distances(spline(source.points), target.points)
        partner = _partners(cost, settings.outlier_cost)
        matched = (partner >= 0).astype(a.dtype)
        spline = fit_spline(source.points, target.points[partner], matched, stiffness)
        return (spline, costs_after(spline)), partner

    still = Spline(source.points, jnp.zeros_like(source.points), jnp.zeros((3, 2), a.dtype))
    schedule = jnp.full(settings.n_iter, settings.stiffness, a.dtype)
    schedule = schedule.at[: min(1, settings.n_iter - 1)].multiply(_FIRST_STIFFENING)
    (spline, cost), partners = lax.scan(align, (still, costs_after(still)), schedule)
    match = ShapeMatch(
        a=source.restore(source.points),
        b=target.restore(target.points),
        warped=target.restore(spline(source.points)),
        partner=partners[-1],
        context=cost.min(axis=1).mean() + cost.min(axis=0).mean(),
        appearance=_appearance(spline, source, target, cost),
        bending=spline.bending_energy,
    )
    is_valid = [jnp.isfinite(s).all() & settings.is_measurable(s[None])[0] for s in (a, b)]
    return nan_unless(is_valid[0] & is_valid[1], match)


def _partners(cost: Array, outlier_cost: ArrayLike) -> Array:
    """Match rows to columns one to one, or to one of a few dummies, which gives -1."""
    n, m = cost.shape
    n_dummies = max(n - m, 0) + int(_OUTLIER_SHARE * min(n, m))
    cost = jnp.hstack([cost, jnp.full((n, n_dummies), outlier_cost, cost.dtype)])
    from optax.assignment import hungarian_algorithm  # Slow to import.

    # NaN compares false with everything, which could keep the search for a path going for ever.
    with jax.numpy_dtype_promotion("standard"):
        rows, columns = hungarian_algorithm(lax.stop_gradient(jnp.nan_to_num(cost, posinf=0)))
    return (
        jnp.zeros(n, jnp.int32).at[rows].set(jnp.where(columns < m, columns, -1).astype(jnp.int32))
    )


def _warped_normals(spline: Spline, points: Array, normals: Array) -> Array:
    """A warp carries tangents along with it, so turn each normal to one and back."""
    quarter_turn = jnp.array([[0, 1], [-1, 0]], points.dtype)
    tangents = jax.jvp(spline, (points,), (normals @ quarter_turn,))[1]
    return unit_vectors(tangents @ quarter_turn.T)


def _appearance(spline: Spline, source: Outline, target: Outline, cost: Array) -> Array:
    """Compare a window round each point, warped as the point is, with one round its best match."""
    if source.ink is None or target.ink is None:
        return jnp.zeros((), cost.dtype)
    grid = np.mgrid[-2:3, -2:3].reshape(2, -1).T
    weight = np.exp(-np.sum(grid**2, axis=1) / 4).astype(cost.dtype)
    window = (_WINDOW_STEP * grid).astype(cost.dtype)
    warped = jnp.einsum("wi,nij->nwj", window, spline.jacobians(source.points))
    seen = source.ink_at(source.points[:, None] + window[None])
    matched = target.ink_at(target.points[cost.argmin(axis=1)][:, None] + warped)
    return jnp.mean((seen - matched) ** 2 @ weight) / weight.sum()
