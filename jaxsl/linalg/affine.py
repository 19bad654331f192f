"""Linear scores measured from a typical row."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxsl.core.dataset import Columns


def scores_from(row: Columns, X: Columns, coef: Array) -> Array:
    """`(X - row) @ coef`. A batch of fits centres X once, where each would make its own copy."""
    common = jax.tree.map(_nearest_zero, lax.stop_gradient(row))
    remainder = row.replace(values=row.values[None]).relative_to(common)
    return X.product_from(common, coef) - remainder @ coef


@custom_vmap
def _nearest_zero(values: Array) -> Array:
    """Over each enclosing `vmap`. No entry is then centred worse than if it were not centred."""
    return values


@_nearest_zero.def_vmap
def _nearest_zero_batched(size: int, batched: list[bool], values: Array) -> tuple[Array, bool]:
    if batched[0]:
        values = jnp.nan_to_num(jnp.clip(0, jnp.nanmin(values, axis=0), jnp.nanmax(values, axis=0)))
    return _nearest_zero(values), False
