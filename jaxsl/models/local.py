"""Local regression: a weighted polynomial fit around each query."""

from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.model import Solution, Task
from jaxsl.core.precision import epsilon, safe_divide
from jaxsl.core.pytree import POSITIVE, Pytree, number, require_count, static
from jaxsl.core.tiles import map_rows, tile_size
from jaxsl.distances.base import safe_sqrt
from jaxsl.linalg.local_polynomial import count_terms, polynomial_at
from jaxsl.linalg.order import median, ranked, trimmed_deviation
from jaxsl.models.direct import Direct, solved
from jaxsl.models.memory import Memory

_TILE_ELEMENTS = 2**18


class LocalParams(Pytree):
    """The rows, (d,) units of distance, and (n,) weights that robust iterations gave the rows."""

    rows: Memory
    scale: Array
    robustness: Array | None


class LocalRegression(Direct):
    """At each query q, minimise `sum(w * kernel(x, q) * (y - polynomial(x))^2)` and read it at q.

    Where the rows in reach cannot determine the polynomial's value, the degree is lowered.

    Args:
        bandwidth: h in the Gaussian kernel `exp(-|(x - q) / h|^2 / 2)`: one number, or one for
            each input.
        span: the tricube kernel `(1 - (|x - q| / r)^3)^3` out to r, the distance of the
            `floor(span * n)`-th nearest row, as in R's `loess(surface="direct")`.
        degree: 0, 1 or 2.
        robust_iterations: how many times to refit with bisquare weights on the residuals. R's
            `family="symmetric"` is 3.
        normalize: with `span`, measure each input in its trimmed standard deviation, as R does.

    >>> import jaxsl as sl
    >>> result = sl.fit(sl.LocalRegression(bandwidth=1.0), [[0], [1], [2], [3]], [0, 1, 4, 9])
    >>> print(f"{sl.predict(result, [[1.5]])[0]:.3f}")
    3.038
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
        sound = jnp.array(True) if self.span is None else self._neighbours(rows) >= 1
        return solved(data, params, None, sound)

    def apply(self, params: LocalParams, X: Columns) -> Array:
        self.require_params(params, LocalParams)
        return self._smooth(params, params.rows.relative(X))

    def explain_invalid(self, state: Any, classes: list[Any] | None) -> str | None:
        return (
            f"span={self.span:g} takes in less than one row. Raise it; or, as sample_weight counts "
            "rows, scale the weights up."
        )

    def _smooth(self, params: LocalParams, queries: Array) -> Array:
        rows = params.rows
        inputs, outputs = rows.X.values.T, rows.y.reshape(len(rows.y), -1).T

        def at(query: Array) -> Array:
            weight = self._kernel(params, inputs - query[:, None]) * rows.weight
            if params.robustness is not None:
                # If every row in reach is an outlier, they are still all that there is to go on.
                robust = weight * params.robustness
                weight = jnp.where((robust > 0).any(), robust, weight)
            value = polynomial_at(query, inputs, outputs, weight, self.degree)
            return value * jnp.where(jnp.isfinite(query).all() & (weight.max() > 0), 1, jnp.nan)

        cost = len(rows.y) * (count_terms(len(inputs), self.degree) + len(inputs) + len(outputs))
        values = map_rows(at, queries, tile_size(len(queries), cost, _TILE_ELEMENTS))
        return values.reshape(len(queries), *rows.y.shape[1:])

    def _kernel(self, params: LocalParams, moves: Array) -> Array:
        scale = params.scale if self.bandwidth is None else params.scale * self.bandwidth
        live = params.rows.weight > 0
        if self.span is None:
            return _gaussian(_squared_lengths(moves / scale[:, None]), live)
        # A span has no units, so choose some in which squares neither overflow nor underflow.
        moves /= scale[:, None]
        extent = lax.stop_gradient(jnp.where(live[None], jnp.abs(moves), 0).max())
        squares = _squared_lengths(moves / jnp.where(extent > 0, extent, 1))
        reach = ranked(squares, params.rows.weight, self._neighbours(params.rows))
        return _tricube(squares, reach * jnp.maximum(self.span, 1), live)

    def _neighbours(self, rows: Memory) -> Array:
        """`floor(span * n)`, with R's allowance for a product that rounds just short."""
        count = jnp.minimum(jnp.asarray(self.span), 1) * rows.weight.sum()
        return jnp.floor(count * (1 + 2 * epsilon(count)) + 1e-5)

    def _made_robust(self, params: LocalParams) -> LocalParams:
        rows = params.rows
        if rows.y.ndim > 1:
            raise ValueError(f"robust_iterations needs a y of shape (n,), not {rows.y.shape}.")
        queries = rows.X.values
        # Residuals this small are rounding, and tell no row from another.
        floor = 64 * epsilon(rows.y) * median(jnp.abs(rows.y), rows.weight)

        def reweigh(robustness: Array, _: None) -> tuple[Array, None]:
            misses = jnp.abs(rows.y - self._smooth(params.replace(robustness=robustness), queries))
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


def _tricube(squares: Array, reach: Array, live: Array) -> Array:
    """Zero at the radius; but if no row is nearer than that, those at the radius count equally."""
    ratio = safe_divide(jnp.minimum(squares, reach), reach)
    kernel = jnp.where(squares < reach, (1 - ratio * safe_sqrt(ratio)) ** 3, 0)
    return jnp.where((live & (kernel > 0)).any(), kernel, (squares <= reach).astype(kernel.dtype))


def _bisquare(misses: Array, limit: Array) -> Array:
    """`(1 - (miss / limit)^2)^2`, rounded to 0 and 1 at its ends as R rounds it."""
    ratio = safe_divide(jnp.minimum(misses, limit), limit)
    return jnp.where(ratio > 0.999, 0, jnp.where(ratio > 0.001, (1 - ratio**2) ** 2, 1))
