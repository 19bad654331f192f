"""A few numbers by which a fit knows its own rows, whatever their order, origin or padding."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.dataset import Dataset
from jaxsl.runtime.placement import can_copy
from jaxsl.runtime.precision import epsilon, tiny
from jaxsl.runtime.tracing import is_traced

# Other rows from the same source differ by about 1 / sqrt(n).
TOLERANCE = 1e-4
_MOST_ROWS_ON_HOST = 2**17


def is_quick_on_host(data: Dataset) -> bool:
    """NumPy then does the work, which would be a sixth of a small fit's program."""
    parts = _parts(data)
    return not is_traced(parts) and len(data.y) <= _MOST_ROWS_ON_HOST and can_copy(parts)


def fingerprint(data: Dataset) -> Array:
    """The count and total weight of the rows, then some moments of y and of X's first column."""
    return _measured(data)[0]


def has_fingerprint(data: Dataset, expected: Array) -> Array:
    """The total weight aside, since a survey's weights are rescaled."""
    found, rounding = _measured(data)
    allowed = (TOLERANCE + rounding) * abs(found[2:-1])
    gaps = abs(found - expected)
    is_near = (gaps[2:-1] <= allowed).all() & (gaps[-1] <= TOLERANCE + rounding)
    return (found[0] == expected[0]) & (is_near | (rounding > 1))


def counted_rows(weight: Any) -> Any:
    """XLA reads a subnormal weight or share as zero, and so must NumPy."""
    relative = weight / weight.max()
    return (weight >= tiny(weight)) & (relative / relative.sum() >= tiny(weight))


def _parts(data: Dataset) -> tuple[Any, ...]:
    return getattr(data.X.values, "filled", data.X.values), data.X.origin, data.y, data.weight


@np.errstate(all="ignore")
def _measured(data: Dataset) -> tuple[Array, Array]:
    """With the share of the moments that the rounding of X and y can account for."""
    xp: Any = np if is_quick_on_host(data) else jnp
    numbers, origin, y, given = (jax.device_get if xp is np else lax.stop_gradient)(_parts(data))
    dtype = data.X.dtype
    weights = xp.full(len(y), 1 / len(y), dtype) if given is None else given / given.max()
    weights = weights if given is None else weights / weights.sum()
    total = xp.asarray(len(y) if given is None else given.sum(), dtype)
    is_live = weights > 0 if given is None else counted_rows(given)
    count = is_live.sum(dtype=np.int32).astype(dtype)
    numbers = numbers.reshape(len(y), -1)
    x = numbers[:, 0] if numbers.shape[1] else xp.zeros_like(weights)

    def mean(rows: Array) -> Array:
        terms = rows * weights[None]  # Those that underflow are zero to XLA.
        return xp.where(abs(terms) < tiny(terms), 0, terms).sum(axis=1)

    def ratio(top: Array, bottom: Array) -> Array:
        return xp.where(bottom != 0, top / xp.where(bottom != 0, bottom, 1), 0)

    # Side by side, as each sum is a kernel to compile.
    pair = xp.stack([x, y.reshape(len(y), -1)[:, 0].astype(dtype)])
    is_known = is_live[None] & (pair == pair)  # A gap may yet be imputed.
    top = xp.where(is_known, pair, -np.inf).max(axis=1)
    pair = xp.where(is_known, pair - top[:, None], 0)
    pair -= mean(pair)[:, None]
    spread = mean(abs(pair))
    origin = abs(origin).max(initial=0) * np.array([1, 0], dtype)
    lost = 4 * epsilon(pair) * (abs(top) + origin) + count * tiny(pair)
    rounding = ratio(lost, spread).sum()
    product = ratio(pair, spread[:, None]).prod(axis=0)
    sums = mean(xp.stack([weights, product, abs(product)]))
    return xp.stack([count, total, sums[0], *spread, ratio(sums[1], sums[2])]), rounding
