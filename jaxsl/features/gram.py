"""Kernels, their matrices, and the bandwidth that suits the data."""

from collections.abc import Callable
from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsl.core.dataset import Columns, normalised, overflow_limit
from jaxsl.core.pytree import NON_NEGATIVE, Pytree, number, require_count, static
from jaxsl.features.landmarks import sampled_with_weights
from jaxsl.linalg.sampling import typical_row
from jaxsl.runtime.batching import any_entry, pooled
from jaxsl.runtime.placement import on_cpu
from jaxsl.runtime.tiles import Block, map_rows, scan_blocks, tile_size
from jaxsl.runtime.tracing import is_open

Kernel = Callable[[Array, Array], Array]

# The numbers in a tile of kernel values on a CPU.
_TILE = 2**22
# On up to this many columns, differences are as quick as a matrix product.
_FEW_COLUMNS = 8
# Expanding the square loses digits in proportion to a row's squared distance from the centre, in
# bandwidths. Past this, its tile is taken by differences.
_FAR = 16.0
# The median distance is exact on up to this many distinct rows.
_MEDIAN_ROWS = 1024


class PolynomialKernel(Pytree):
    r"""The polynomial kernel, a function of two rows to pass as a `KernelMachine`'s `kernel=`.

    $$
    k(a, b) = (a \cdot b + c)^p
    $$

    The machine first divides the rows by its bandwidth, so scikit-learn's `gamma` is
    `1 / bandwidth**2`, and its `coef0` is `offset`.

    Args:
        degree: `p`, the highest power of the columns that a score can hold.
        offset: `c`, the weight of the lower powers. At zero there are none.

    Examples:
        >>> import jaxsl as sl, numpy as np
        >>> kernel = sl.features.PolynomialKernel(2)
        >>> float(kernel(np.array([1.0, 2.0]), np.array([3.0, 0.5])))  # (4 + 1)**2
        25.0
    """

    degree: int = static(default=3)
    _: KW_ONLY
    offset: ArrayLike = number(NON_NEGATIVE, default=1.0)

    def __post_init__(self) -> None:
        require_count("degree", self.degree, least=1)

    def __call__(self, a: Array, b: Array) -> Array:
        return (a @ b + self.offset) ** self.degree


def kernel_matrix(
    X: Columns,
    rows: Columns,
    bandwidth: ArrayLike,
    kernel: Kernel | None,
    centre: Array,
    then: Callable[[Array], Array] = lambda tile: tile,
) -> Array:
    """`then(k(X, rows))`, a tile of X at a time. No `kernel` means the Gaussian.

    `centre` is a typical one of `rows.values`, and affects only the rounding.
    """
    require_widths(bandwidth, X)
    widths = jnp.asarray(bandwidth, X.dtype)
    count = rows.shape[0]
    if kernel is None:
        anchor = Columns(centre, rows.origin)
        gaussian = _gaussian(rows.relative_to(anchor), widths)
        cost = count

        def tile(values: Array) -> Array:
            return then(gaussian(X.replace(values=values).relative_to(anchor)))
    else:
        scale = jnp.broadcast_to(widths, X.shape[1:])[None]
        others = rows.dense() / scale
        cost = _numbers_per_row(kernel, others)

        def tile(values: Array) -> Array:
            scaled = X.replace(values=values).dense() / scale
            pairs = jax.vmap(jax.vmap(kernel, (None, 0)), (0, None))(scaled, others)
            return then(pairs.astype(X.dtype))

    n_rows = X.shape[0]
    # A number of rows that is left open, for export, cannot be cut into tiles.
    if is_open(n_rows) or (size := tile_size(n_rows, cost, _TILE)) >= n_rows:
        return tile(X.values)
    tile = jax.jit(jax.checkpoint(tile))  # Traced once for its shape and for the loop.
    part = jax.eval_shape(tile, X.values[:size])

    def fill(whole: Array, block: Block) -> tuple[Array, None]:
        # In place, since to join the tiles would copy the matrix.
        return lax.dynamic_update_slice_in_dim(
            whole, tile(block.of(X.values)), block.start, 0
        ), None

    return scan_blocks(fill, jnp.zeros((n_rows, *part.shape[1:]), part.dtype), n_rows, size)[0]


def median_distance(X: Columns, weights: Array) -> Array:
    """The median over the pairs of distinct rows, where a weight is a repeat count; 1 with none."""
    values = X.values
    if len(weights) > _MEDIAN_ROWS:
        chosen, weights = sampled_with_weights(X, weights, _MEDIAN_ROWS)
        values = values[chosen]
    weights = lax.stop_gradient(weights / weights.max())
    values = values - lax.stop_gradient(typical_row(values, normalised(weights)))[None]
    # In units of a usual entry, so that squares stay in range.
    unit = lax.stop_gradient(normalised(weights) @ jnp.abs(values)).max()
    values = jnp.where(weights[:, None] > 0, values / jnp.where(unit > 0, unit, 1), 0)
    squares = _differences(*2 * [values.clip(-overflow_limit(X.dtype), overflow_limit(X.dtype))])
    pairs = jnp.where(squares > 0, weights[:, None] * weights[None], 0)
    total = pairs.sum()
    slack = 4 * jnp.finfo(total.dtype).eps
    shares = jnp.stack([1 - slack, 1 + slack]) * total / 2
    ends = jax.vmap(_least_with_share, (None, None, 0))(lax.stop_gradient(squares), pairs, shares)
    # Read from the matrix, so that a derivative follows the pairs in the middle. XLA may compute it
    # anew with other roundings, so the nearest entry stands for an equal one.
    misses = jnp.where(pairs[None] > 0, jnp.abs(squares[None] - ends[:, None, None]), jnp.inf)
    middle = squares.ravel()[misses.reshape(2, -1).argmin(axis=1)]
    return jnp.where(total > 0, unit * jnp.sqrt(jnp.where(total > 0, middle, 1)).mean(), 1)


def kernel_roundings(X: Columns) -> float:
    """How many roundings an entry of a Gaussian kernel matrix can be out by, beyond its own."""
    return 0 if X.shape[1] <= _FEW_COLUMNS else _FAR


def require_widths(bandwidth: ArrayLike, X: Columns) -> None:
    if jnp.shape(bandwidth) not in ((), X.shape[1:]):
        raise ValueError(
            f"bandwidth has {jnp.size(bandwidth)} entries, but X has {X.shape[1]} columns. To try "
            "several bandwidths, use jax.vmap."
        )


def _gaussian(rows: Array, widths: Array) -> Callable[[Array], Array]:
    # A batch of single bandwidths shares the distances, in the units of their mean.
    scale = widths if widths.ndim else pooled(widths[None], unless_batched=rows)
    divisor = 1 if widths.ndim else (widths / scale[0]) ** 2
    limit = overflow_limit(rows.dtype)
    rows = (rows / scale[None]).clip(-limit, limit)
    norms = jnp.sum(rows**2, axis=1)

    def kernel(queries: Array) -> Array:
        queries = (queries / scale[None]).clip(-limit, limit)
        if rows.shape[1] <= _FEW_COLUMNS:
            return jnp.exp(_differences(queries, rows) / (-2 * divisor))
        own = jnp.sum(queries**2, axis=1)
        squares = lax.cond(
            any_entry(jnp.any(own > _FAR * divisor)),
            lambda: _differences(queries, rows),
            lambda: own[:, None] + norms[None] - 2 * queries @ rows.T,
        )
        return jnp.exp(squares / (-2 * divisor))

    return kernel


def _differences(queries: Array, rows: Array) -> Array:
    """Squared distances, with no digits lost however far the rows lie from the origin."""
    if rows.shape[1] <= _FEW_COLUMNS:
        return sum((q[:, None] - r[None]) ** 2 for q, r in zip(queries.T, rows.T, strict=True))  # type: ignore[return-value]
    # An accelerator sums the differences as it makes them, and a CPU would write them all out.
    size = 1 if on_cpu() else tile_size(queries.shape[0], rows.size, _TILE)
    return map_rows(lambda query: jnp.sum((rows - query[None]) ** 2, axis=1), queries, size)


def _least_with_share(squares: Array, weights: Array, share: Array) -> Array:
    """The least square with `share` of the weight at or below it, found a bit at a time."""
    n_bits = jnp.finfo(squares.dtype).bits
    bits = lax.bitcast_convert_type(squares, f"int{n_bits}")

    def settle(place: Array, below: Array) -> Array:
        trial = below | (jnp.ones_like(below) << (n_bits - 2 - place).astype(bits.dtype))
        return jnp.where(jnp.where(bits < trial, weights, 0).sum() < share, trial, below)

    found = lax.fori_loop(0, n_bits - 1, settle, jnp.zeros((), bits.dtype))
    return lax.bitcast_convert_type(found, squares.dtype)


def _numbers_per_row(kernel: Kernel, rows: Array) -> int:
    """The largest array that the kernel makes of one query, which bounds a tile."""
    one = jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype)
    result = jax.eval_shape(lambda a, b: jnp.asarray(kernel(a, b)), one, one)
    if result.shape:
        raise ValueError(f"kernel(a, b) must give one number for two rows, not {result.shape}.")
    equations = jax.make_jaxpr(lambda a, b: jax.vmap(kernel, (None, 0))(a, b))(one, rows).eqns
    sizes = [getattr(out.aval, "size", 1) for equation in equations for out in equation.outvars]
    return max(len(rows), *sizes, 1)
