"""What a fit learned of a formula's smooths and random effects."""

import jax.numpy as jnp
from jax import Array

from jaxsl.core.pytree import Pytree
from jaxsl.runtime.precision import safe_divide


class RandomEffects(Pytree):
    """One grouping's random effects, as `result.params.random["school"]` holds them.

    A grouping has r effects for each level, in the order of its terms in the formula.
    `inference.random_effects` gives them with their names and errors.

    Examples:
        >>> import jaxsl as sl, pandas as pd
        >>> frame = pd.DataFrame({"farm": list("aabbcc"), "y": [1, 3, 4, 6, 7, 9]})
        >>> farms = sl.fit(sl.LinearRegression(), frame, "y ~ (1 | farm)").params.random["farm"]
        >>> print(f"sd {farms.sd[0]:.2f}, the first farm {farms.effects[0, 0]:.2f}")
        sd 2.83, the first farm -2.67
    """

    # Both are for slopes measured from a typical row, which keeps their digits.
    _effects: Array
    _root: Array
    _to_user: Array

    @property
    def effects(self) -> Array:
        """(levels, r): each level's likeliest effects, given the data."""
        return self._effects @ self._to_user.mT

    @property
    def covariance(self) -> Array:
        """(r, r): how the effects vary between levels."""
        root = self._to_user @ self._root
        return root @ root.mT

    @property
    def sd(self) -> Array:
        """(r,): their standard deviations."""
        variances = jnp.diagonal(self.covariance, axis1=-2, axis2=-1)
        return jnp.sqrt(jnp.where(variances == 0, 1, variances)) * (variances != 0)

    @property
    def correlation(self) -> Array:
        """(r, r): their correlations, which are zero for an effect that does not vary."""
        return safe_divide(self.covariance, self.sd[..., None] * self.sd[..., None, :])


class Variances(Pytree):
    """`scales` has each smooth's prior standard deviation, over the root of the `dispersion`."""

    scales: Array
    groupings: dict[str, RandomEffects]
    dispersion: Array
