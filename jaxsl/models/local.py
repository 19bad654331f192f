"""Local regression: a weighted polynomial fit around each query."""

import functools
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.model import Solution, Task
from jaxsl.core.pytree import POSITIVE, Axis, Pytree, along, number, require_count, static
from jaxsl.core.status import Info
from jaxsl.distances.base import safe_sqrt
from jaxsl.linalg.local_polynomial import count_terms, polynomial_at
from jaxsl.linalg.order import median, radii_on_line, ranked, trimmed_deviation
from jaxsl.models.direct import Direct, solved
from jaxsl.models.memory import Memory, require_fixed_rows
from jaxsl.runtime.limits import check_memory
from jaxsl.runtime.precision import epsilon, nan_unless, safe_divide
from jaxsl.runtime.tiles import map_rows, tile_size

_TILE_ELEMENTS = 2**19
_WORTH_SORTING = 1000
# Two rows and a query, each rounded, leave this many roundings in a difference of distances.
_TIE_ROUNDINGS = 4
# However coarse the places, a row this far inside the radius has weight. Its kernel is 3e-5.
_MOST_SLACK = 0.01


class LocalParams(Pytree):
    """The rows, (d,) units of distance, and (n,) weights that robust iterations gave the rows."""

    rows: Memory = along()
    scale: Array
    robustness: Array | None = along(Axis.ROWS)


class _Table(Pytree):
    """The rows along the last axis, where work on them vectorises."""

    inputs: Array
    outputs: Array
    weight: Array
    robustness: Array | None


class LocalRegression(Direct):
    r"""Local regression, or loess: a weighted polynomial fit around each query.

    With weights w and a kernel K, the prediction at q is p(q), for the polynomial p that minimises

    $$
    \sum_i w_i \, K(x_i, q) \, (y_i - p(x_i))^2
    $$

    Where the rows in reach cannot determine that value, the degree is lowered. Give either
    `bandwidth` or `span`, and not both.

    `sl.fit` keeps the data, and gives `params` with the training `rows`; `scale`, the (d,) units of
    distance; and `robustness`, the (n,) weights that robust iterations gave the rows, or None.

    Args:
        bandwidth: h in the Gaussian kernel `exp(-|(x - q) / h|^2 / 2)`: one number, or one for
            each input.
        span: the tricube kernel `(1 - (|x - q| / r)^3)^3` out to r, the distance of the
            `floor(span * n)`-th nearest row, as in R's `loess(surface="direct")`. Above 1, r is
            `sqrt(span)` times the distance of the farthest row.
        degree: that of the polynomial: 0, 1 or 2. With 0, the prediction is a weighted mean.
        robust_iterations: how many times to refit with bisquare weights on the residuals. R's
            `family="symmetric"` is 3. It needs a y of shape (n,).
        normalize: with `span`, measure each input in its trimmed standard deviation, as R does.

    Examples:
        On `y = x**2`, a local line lies above the curve, and a local parabola is exact.

        >>> import jaxsl as sl
        >>> X, y = [[0], [1], [2], [3]], [0, 1, 4, 9]
        >>> for degree in (1, 2):
        ...     result = sl.fit(sl.LocalRegression(bandwidth=1.0, degree=degree), X, y)
        ...     print(f"{sl.predict(result, [[1.5]])[0]:.2f}")
        3.04
        2.25

    References:
        Cleveland (1979), "Robust locally weighted regression and smoothing scatterplots", *Journal
        of the American Statistical Association*.
    """

    _: KW_ONLY
    bandwidth: ArrayLike | None = number(POSITIVE, default=None, max_ndim=1)
    span: ArrayLike | None = number(POSITIVE, default=None)
    degree: int = static(default=1)
    robust_iterations: int = static(default=0)
    normalize: bool = static(default=True)

    def __post_init__(self) -> None:
        if (self.bandwidth is None) == (self.span is None):
            raise ValueError(
                "Give either bandwidth= (a Gaussian kernel of that width) or span= (a share of the "
                "rows), and not both."
            )
        require_count("robust_iterations", self.robust_iterations, 0)
        require_count("degree", self.degree, 0)
        if self.degree > 2:
            raise ValueError(f"degree must be 0, 1 or 2, not {self.degree}.")

    @property
    def task(self) -> Task:
        return Task.REGRESSION

    @property
    def shifts_with_y(self) -> bool:
        return True

    def padded_rows(self, n_rows: int, n_columns: int, cost: int) -> int | None:
        # Robust iterations compare every row with every other.
        cost *= max(1, self.robust_iterations * n_rows)
        return super().padded_rows(n_rows, n_columns, cost)

    def learn(self, data: Dataset) -> Solution:
        rows = Memory.of(data)
        scale = jnp.ones(data.X.shape[1], data.X.dtype)
        if self.span is not None and self.normalize and len(scale) > 1:
            deviations = jax.vmap(trimmed_deviation, (1, None))(rows.X.values, rows.weight)
            scale = jnp.where(deviations > 0, deviations, 1)
        if jnp.shape(1 if self.bandwidth is None else self.bandwidth) not in ((), scale.shape):
            raise ValueError(
                f"bandwidth must be one number, or one for each of X's {len(scale)} columns. To "
                "try several bandwidths, use jax.vmap."
            )
        params = LocalParams(rows, scale, None)
        if self.robust_iterations:
            params = self._made_robust(params)
        is_valid = jnp.array(True) if self.span is None else self._neighbours(rows) >= 1
        return solved(data, params, None, is_valid)

    def apply(self, params: LocalParams, X: Columns) -> Array:
        self.require_params(params, LocalParams)
        require_fixed_rows(X)
        return self._smooth(params, params.rows.relative(X))

    def smoother(self, params: LocalParams, queries: Array) -> Array:
        """The weight of each row's y in each prediction, for queries measured as the rows are."""
        rows = params.rows
        table = _Table(rows.X.values.T, rows.y[None], rows.weight, params.robustness)

        def at(query: Array) -> Array:
            value, weights = jax.value_and_grad(
                lambda y: self._at(params, table.replace(outputs=y[None]), query)[0]
            )(rows.y)
            return nan_unless(jnp.isfinite(value), weights)

        return map_rows(at, queries, self._tile(table, len(queries), len(rows.y)))

    def explain_invalid(self, state: Any, info: Info, classes: list[Any] | None) -> str | None:
        return (
            f"span={self.span:g} takes in less than one row. Raise it; or, as sample_weight counts "
            "rows, scale the weights up."
        )

    def _smooth(self, params: LocalParams, queries: Array) -> Array:
        rows = params.rows
        outputs = rows.y.reshape(len(rows.y), -1).T
        table = _Table(rows.X.values.T, outputs, rows.weight, params.robustness)
        if self.span is not None and len(table.inputs) == 1 and len(rows.y) >= _WORTH_SORTING:
            values = self._along_line(params, table, queries)
        else:
            tile = self._tile(table, len(queries), len(rows.y))
            values = map_rows(lambda query: self._at(params, table, query), queries, tile)
        return values.reshape(len(queries), *rows.y.shape[1:])

    def _along_line(self, params: LocalParams, table: _Table, queries: Array) -> Array:
        """With one input, the rows in reach are a run of the sorted rows, and only it is read."""
        assert self.span is not None
        order = jnp.argsort(table.inputs[0])
        table = jax.tree.map(lambda column: column[..., order], table)
        places = table.inputs[0]
        at = queries[:, 0]
        radii = radii_on_line(places, table.weight, self._neighbours(params.rows), at)
        reach = radii * jnp.maximum(self.span, 1) + 2 * _TIE_ROUNDINGS * epsilon(at) * (
            radii + jnp.abs(at)
        )
        starts = jnp.searchsorted(places, at - reach)
        longest = jnp.max(jnp.searchsorted(places, at + reach, side="right") - starts, initial=0)

        def with_runs_of(length: int) -> Array:
            def on_run(task: tuple[Array, Array, Array]) -> Array:
                query, radius, start = task
                run = jax.tree.map(lambda c: lax.dynamic_slice_in_dim(c, start, length, -1), table)
                return self._at(params, run, query, radius)

            return map_rows(on_run, (queries, radii, starts), self._tile(table, len(at), length))

        # The span is traced, and a run's length cannot be, so one of a few lengths is chosen.
        lengths = [len(places) // parts for parts in (16, 4, 1)]
        branches = [functools.partial(with_runs_of, length) for length in lengths]
        return lax.switch(jnp.sum(longest > jnp.array(lengths, longest.dtype)), branches)

    def _at(
        self, params: LocalParams, table: _Table, query: Array, radius: Array | None = None
    ) -> Array:
        weight = self._kernel(params, table, query, radius) * table.weight
        if table.robustness is not None:
            # If every row in reach is an outlier, they are still all that there is to go on.
            robust = weight * table.robustness
            weight = jnp.where(robust.max() > 0, robust, weight)
        value = polynomial_at(query, table.inputs, table.outputs, weight, self.degree)
        return nan_unless(jnp.isfinite(query).all() & (weight.max() > 0), value)

    def _kernel(
        self, params: LocalParams, table: _Table, query: Array, radius: Array | None
    ) -> Array:
        scale = params.scale if self.bandwidth is None else params.scale * self.bandwidth
        moves = (table.inputs - query[:, None]) / scale[:, None]
        live = table.weight > 0
        if self.span is None:
            return _gaussian(_squared_lengths(moves), live)
        # A span has no units, so choose some in which squares neither overflow nor underflow.
        extent = jnp.where(live[None], jnp.abs(moves), 0).max()
        unit = lax.stop_gradient(jnp.where(extent > 0, extent, 1))
        squares = _squared_lengths(moves / unit)
        if radius is None:
            reach = ranked(squares, table.weight, self._neighbours(params.rows))
        else:
            # Read from a row, it is rounded exactly as that row's own square is.
            reach = jnp.where(
                live & (jnp.abs(table.inputs[0] - query[0]) <= radius), squares, 0
            ).max()
        reach *= jnp.maximum(self.span, 1)
        # Rows at one distance, as on a grid of tenths, differ by the rounding of their places.
        off_centre = safe_divide(jnp.abs(query / scale).sum() / unit, safe_sqrt(reach))
        slack = jnp.minimum(_TIE_ROUNDINGS * epsilon(query) * (1 + off_centre), _MOST_SLACK)
        return _tricube(squares, reach, live, lax.stop_gradient(slack))

    def _tile(self, table: _Table, n_queries: int, n_rows: int) -> int:
        n_inputs = len(table.inputs)
        width = count_terms(n_inputs, self.degree) + n_inputs + len(table.outputs)
        work = "Each local fit would have {} terms"
        remedy = "lower the degree, or use fewer columns"
        check_memory(work, (n_rows, width), table.inputs.dtype, remedy, copies=3)
        return tile_size(n_queries, n_rows * width, _TILE_ELEMENTS)

    def _neighbours(self, rows: Memory) -> Array:
        """`floor(span * n)`, with R's allowance for a product that rounds just short."""
        count = jnp.minimum(jnp.asarray(self.span), 1) * rows.weight.sum()
        return jnp.floor(count * (1 + 2 * epsilon(count)) + 1e-5)

    def _made_robust(self, params: LocalParams) -> LocalParams:
        rows = params.rows
        if rows.y.ndim > 1:
            raise ValueError(f"robust_iterations needs a y of shape (n,), not {rows.y.shape}.")
        # Residuals this small are rounding, and tell no row from another.
        floor = 64 * epsilon(rows.y) * median(jnp.abs(rows.y), rows.weight)

        def reweigh(robustness: Array, _: None) -> tuple[Array, None]:
            misses = jnp.abs(
                rows.y - self._smooth(params.replace(robustness=robustness), rows.X.values)
            )
            return _bisquare(misses, jnp.maximum(6 * median(misses, rows.weight), floor)), None

        start = jnp.ones_like(rows.weight)
        return params.replace(robustness=lax.scan(reweigh, start, length=self.robust_iterations)[0])


def _squared_lengths(moves: Array) -> Array:
    # The cap also keeps XLA from fusing a square into a later difference, which must be exact.
    return jnp.minimum(jnp.sum(moves**2, axis=0), jnp.finfo(moves.dtype).max / 4)


def _gaussian(squares: Array, live: Array) -> Array:
    """The kernel relative to the nearest row's, so that it cannot underflow in every row."""
    decay = (squares - lax.stop_gradient(squares.min(where=live, initial=jnp.inf))) / 2
    # Past this gap the nearest rows are interpolated to working precision. Closing a wider one
    # changes nothing, and keeps in range the other rows, which a slope needs.
    widest = -2 * jnp.log(epsilon(squares)).astype(squares.dtype)
    gap = decay.min(where=live & (decay > 0), initial=jnp.finfo(decay.dtype).max)
    closed = (decay - lax.stop_gradient(gap)) + widest
    return jnp.exp(-jnp.clip(jnp.where((gap > widest) & (decay > 0), closed, decay), -widest))


def _tricube(squares: Array, reach: Array, live: Array, slack: Array) -> Array:
    """Zero at the radius; but if no row is nearer than that, those at the radius count equally.

    A row is at the radius if it is within the share `slack` of it.
    """
    ratio = safe_divide(jnp.minimum(squares, reach), reach)
    kernel = jnp.where(squares < reach * (1 - slack) ** 2, (1 - ratio * safe_sqrt(ratio)) ** 3, 0)
    is_in_reach = squares <= reach * (1 + slack) ** 2
    return jnp.where(jnp.where(live, kernel, 0).max() > 0, kernel, is_in_reach.astype(kernel.dtype))


def _bisquare(misses: Array, limit: Array) -> Array:
    """`(1 - (miss / limit)^2)^2`, rounded to 0 and 1 at its ends as R rounds it."""
    ratio = safe_divide(jnp.minimum(misses, limit), limit)
    return jnp.where(ratio > 0.999, 0, jnp.where(ratio > 0.001, (1 - ratio**2) ** 2, 1))
