"""What the models that need no solver share."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsl.core.dataset import Dataset
from jaxsl.core.model import Model, Solution
from jaxsl.core.status import Info, Status
from jaxsl.runtime.precision import nan_unless
from jaxsl.runtime.sizes import padded_size


class Direct(Model):
    """A model in closed form, or one that keeps its rows. It has no use for `init` or `key`."""

    def learn(self, data: Dataset) -> Solution:
        raise NotImplementedError

    def padded_rows(self, n_rows: int, n_columns: int, cost: int) -> int | None:
        return padded_size(n_rows, n_columns * cost)

    def fit(self, data: Dataset, init: Any, key: Array | None) -> Solution:
        if data.offset is not None:
            raise TypeError(f"{type(self).__name__} has no score to offset; leave offset= out.")
        if not data.X.values.size:
            raise ValueError(f"X has no columns, and {type(self).__name__} needs at least one.")
        return self.learn(data)

    def init_params(self, data: Dataset, key: Array | None) -> Any:
        return self.fit(data, None, key).params

    def require_params(self, params: Any, kind: type) -> None:
        if not isinstance(params, kind):
            raise TypeError(
                f"{type(self).__name__} takes the params of its own fit, a {kind.__name__}, not "
                f"{type(params).__name__}."
            )


def solved(data: Dataset, params: Any, state: Any, is_valid: Array) -> Solution:
    """The solution, or NaN and `INVALID_INPUT` unless it is `is_valid`."""
    status = jnp.where(is_valid, Status.CONVERGED.value, Status.INVALID_INPUT.value).astype(
        jnp.int32
    )
    zero = jnp.zeros((), data.X.dtype)
    return nan_unless(is_valid, Solution(params, Info(status, jnp.int32(0), zero, zero), state))
