"""Centring and scaling."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.dataset import Columns, normalised
from jaxsl.core.pytree import Pytree
from jaxsl.core.schema import Term
from jaxsl.features.base import Transform, mean_row, plain
from jaxsl.runtime.precision import safe_divide


class Moments(Pytree):
    mean: Columns
    scale: Array


class Standardize(Transform):
    r"""Centre and scale each column by its weighted mean and standard deviation in training.

    $$
    z = \frac{x - \mu}{\sigma}, \quad \sigma^2 = \frac{\sum_i w_i (x_i - \mu)^2}{\sum_i w_i}
    $$

    A column that is constant on the training rows is centred and not scaled.

    Examples:
        The mean is 20 and the standard deviation is 10.

        >>> import jaxsl as sl, numpy as np
        >>> model = sl.Pipeline([sl.features.Standardize()], sl.LinearRegression())
        >>> result = sl.fit(model, [[10], [10], [30], [30]], [1, 0, 3, 2])
        >>> print(np.array(sl.transform(result, [[10], [50]])).round(2))
        [[-1.]
         [ 3.]]
    """

    def learn(self, X: Columns, weights: Array, key: Array | None) -> Moments:
        mean = mean_row(X, weights)
        deviations = X.relative_to(mean)
        # In units of the largest deviation, so that squares stay in range.
        unit = lax.stop_gradient(
            jnp.where(weights[:, None] > 0, jnp.abs(deviations), 0).max(axis=0)
        )
        variance = normalised(weights) @ safe_divide(deviations, unit[None]).clip(-1e9, 1e9) ** 2
        return Moments(
            mean, jnp.where(unit > 0, unit, 1) * jnp.sqrt(jnp.where(unit > 0, variance, 1))
        )

    def apply(self, learned: Moments, X: Columns) -> Columns:
        self.check_memory(X, X.origin.size, "standardize X beforehand", learned)
        return plain(X.relative_to(learned.mean) / learned.scale[None])

    def padded_width(self, n_rows: int, n_columns: int) -> int:
        return n_columns

    def names(self, inputs: tuple[str, ...]) -> tuple[str, ...]:
        return inputs

    def terms(self, inputs: tuple[Term, ...]) -> tuple[Term, ...]:
        return inputs
