"""Linear scores measured from a typical row."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxsl.core.dataset import Columns
from jaxsl.core.pytree import Pytree
from jaxsl.runtime.shards import map_shards
from jaxsl.runtime.tiles import map_rows, tile_size

# The numbers of X that are in float64 at once, on a CPU.
_TILE = 2**18


def scores_from(row: Columns, X: Columns, coef: Array) -> Array:
    """`(X - row) @ coef`. A batch of fits centres X once, where each would make its own copy."""
    common = jax.tree.map(_nearest_zero, lax.stop_gradient(row))
    remainder = row.replace(values=row.values[None]).relative_to(common)
    return X.product_from(common, coef) - remainder @ coef


class Tiled(Pytree):
    """X as an argument of `in_float64`, which converts it a tile at a time."""

    X: Columns

    def widened(self) -> "Tiled":
        return self

    def scores_from(self, row: Columns, coef: Array) -> Array:
        """`(X - row) @ coef`, in the precision of `row` and `coef`, which has digits to spare."""
        values = self.X.values
        level = ((self.X.origin - row.origin - row.values) @ coef)[None]
        if type(self.X) is not Columns:
            return values @ coef + level

        def in_tiles(part: Array) -> Array:
            size = tile_size(part.shape[0], part.shape[1], _TILE)
            return map_rows(lambda entries: entries @ coef, part, size)

        return map_shards(in_tiles, values) + level


@custom_vmap
def _nearest_zero(values: Array) -> Array:
    """Over each enclosing `vmap`. No entry is then centred worse than if it were not centred."""
    return values


@_nearest_zero.def_vmap
def _nearest_zero_batched(size: int, batched: list[bool], values: Array) -> tuple[Array, bool]:
    if batched[0]:
        values = jnp.nan_to_num(jnp.clip(0, jnp.nanmin(values, axis=0), jnp.nanmax(values, axis=0)))
    return _nearest_zero(values), False
