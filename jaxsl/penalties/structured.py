"""The group lasso, bounds, and a quadratic form."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsl.core.pytree import FINITE, NON_NEGATIVE, Domain, number
from jaxsl.penalties.base import Features, Penalty
from jaxsl.penalties.separable import along
from jaxsl.runtime.precision import inner, safe_divide, where
from jaxsl.runtime.tracing import is_traced

_LOWER = Domain("a number or minus infinity", lambda value: value < np.inf)
_UPPER = Domain("a number or infinity", lambda value: value > -np.inf)


class GroupL1(Penalty):
    r"""The group lasso, which sets whole groups of coefficients to exactly zero.

    For groups g of `size` coefficients each:

    $$
    P(\beta) = \text{strength} \sum_g \sqrt{\text{size}_g} \, \|\beta_g\|_2
    $$

    With K classes or outputs, a group has all K coefficients of its features.

    Args:
        strength: one number, or `{term: number}`, in which the other terms have none. An array has
            one for each feature, and a group takes their root mean square.
        groups: a label for each feature. By default each term, such as a factor or a spline, is a
            group.

    Examples:
        >>> import jaxsl as sl
        >>> X, y = [[-1, -1, 1], [-1, 1, -1], [1, -1, -1], [1, 1, 1]], [-6, 0, -2, 8]
        >>> model = sl.LinearRegression(penalty=sl.penalties.GroupL1(2.5, groups=["a", "a", "b"]))
        >>> [round(coef, 2) for coef in sl.fit(model, X, y).params.coef.tolist()]
        [0.88, 1.17, 0.0]

    References:
        Yuan and Lin (2006), "Model selection and estimation in regression with grouped variables",
        *Journal of the Royal Statistical Society, Series B*.
    """

    strength: Any = number(NON_NEGATIVE, max_ndim=1, by_term=True)
    _: KW_ONLY
    groups: Any = number(NON_NEGATIVE, default=None, max_ndim=1)

    def __post_init__(self) -> None:
        if self.groups is not None and not is_traced(self.groups):
            if np.ndim(self.groups) != 1:
                raise ValueError(f"groups must have a label for each feature, not {self.groups!r}.")
            codes = np.unique(np.asarray(self.groups), return_inverse=True)[1]
            is_series = hasattr(self.groups, "keys")
            vars(self)["groups"] = (
                type(self.groups)(codes, self.groups.keys()) if is_series else codes
            )

    def for_features(self, features: Features) -> Self:
        groups = features.term_numbers() if self.groups is None else self.groups
        parts = features.spread("strength", self.strength), features.spread("groups", groups)
        return self.replace(strength=parts[0], groups=parts[1])

    def value(self, coef: Array) -> Array:
        return inner(self._norms(along(self.strength, coef)), self._norms(coef))

    def prox(self, coef: Array, step: ArrayLike) -> Array:
        limits = step * along(self._norms(along(self.strength, coef))[self._codes], coef)
        norms = along(self._norms(coef)[self._codes], coef)
        return where((norms > limits) | (limits == 0), coef * (1 - safe_divide(limits, norms)), 0)

    def steps(self, longest: Array) -> Array:
        by_feature = longest.reshape(len(longest), -1).min(axis=1)
        by_group = jax.ops.segment_min(by_feature, self._codes, len(longest))
        return along(by_group[self._codes], longest)

    @property
    def _codes(self) -> Array:
        return self.groups.astype(jnp.int32)

    def _norms(self, coef: Array) -> Array:
        """Of each group, with a derivative of zero at zero."""
        squares = jnp.sum(coef.reshape(len(coef), -1) ** 2, axis=1)
        squares = jax.ops.segment_sum(squares, self._codes, len(coef))
        return where(squares > 0, jnp.sqrt(where(squares > 0, squares, 1)), 0)


class Bounds(Penalty):
    r"""Limits on the coefficients, which the fit meets exactly. The intercept has none.

    $$
    P(\beta) = \begin{cases} 0 & \text{lower} \le \beta \le \text{upper} \\
    \infty & \text{otherwise} \end{cases}
    $$

    A factor's coefficients stay differences from its first level, unless something else is
    penalised.

    Args:
        lower: one number, one for each feature, or `{term: number}`. None is no limit.
        upper: likewise.

    Examples:
        Non-negative least squares:

        >>> import jaxsl as sl
        >>> X, y = [[-1, -1], [-1, 1], [1, -1], [1, 1]], [0, -2, 4, 2]
        >>> result = sl.fit(sl.LinearRegression(penalty=sl.penalties.Bounds(lower=0)), X, y)
        >>> [round(coef, 3) for coef in result.params.coef.tolist()]
        [2.0, 0.0]
    """

    lower: Any = number(_LOWER, default=None, max_ndim=1, by_term=True)
    upper: Any = number(_UPPER, default=None, max_ndim=1, by_term=True)

    penalises_levels: ClassVar[bool] = False

    def for_features(self, features: Features) -> Self:
        lower = features.spread("lower", self.lower, -np.inf)
        return self.replace(lower=lower, upper=features.spread("upper", self.upper, np.inf))

    def is_feasible(self) -> Array:
        return jnp.all(self.lower <= self.upper)

    def value(self, coef: Array) -> Array:
        return where(jnp.all(self.prox(coef, 1) == coef), coef.dtype.type(0), np.inf)

    def prox(self, coef: Array, step: ArrayLike) -> Array:
        lower, upper = along(self.lower, coef), along(self.upper, coef)
        return where(coef <= lower, lower, where(coef >= upper, upper, coef))

    def steps(self, longest: Array) -> Array:
        return longest

    def holds(self, coef: Array) -> Array:
        """Whether each coefficient is at one of its bounds."""
        return (coef <= along(self.lower, coef)) | (coef >= along(self.upper, coef))


class Quadratic(Penalty):
    r"""A quadratic form, such as one that keeps neighbouring coefficients alike.

    $$
    P(\beta) = \frac{\text{strength}}{2} \, \beta^T M \beta
    $$

    With K classes or outputs, it is the sum over them.

    Args:
        matrix: M, (d, d), which should be positive semidefinite.
        strength: a number to multiply it by.

    Examples:
        The slopes would be 2 and -1, and their difference is penalised.

        >>> import jaxsl as sl
        >>> X, y = [[-1, -1], [-1, 1], [1, -1], [1, 1]], [0, -2, 4, 2]
        >>> model = sl.LinearRegression(penalty=sl.penalties.Quadratic([[2, -2], [-2, 2]]))
        >>> [round(coef, 3) for coef in sl.fit(model, X, y).params.coef.tolist()]
        [0.8, 0.2]
    """

    matrix: Any = number(FINITE, max_ndim=2)
    _: KW_ONLY
    strength: ArrayLike = number(NON_NEGATIVE, default=1.0)

    def for_features(self, features: Features) -> Self:
        if jnp.shape(self.matrix) != (features.count, features.count):
            raise ValueError(
                f"Quadratic's matrix has shape {jnp.shape(self.matrix)}, but X has "
                f"{features.count} columns."
            )
        return self

    def value(self, coef: Array) -> Array:
        return self.strength * inner(coef, self.matrix @ coef) / 2
