"""What a penalty is: a function of the coefficients, with a proximal map if it is not smooth."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxsl.core.pytree import Pytree
from jaxsl.core.schema import Term, first_features


class Penalty(Pytree):
    r"""The base class of penalties, and of your own.

    A linear model's `penalty=` is added to its mean loss. Subclass this and write `value` with
    `jax.numpy`. If that has kinks, or is a constraint, write `prox` too:

    $$
    \mathrm{prox}(v, t) = \mathrm{argmin}_z \; t \, P(z) + \frac{1}{2} \|z - v\|^2
    $$

    Each annotated field becomes an argument of the constructor and a traceable hyperparameter.
    JAX takes the derivatives of both methods, so the fit is differentiable.

    Examples:
        A lasso that keeps the coefficients from being negative:

        >>> import jax.numpy as jnp, jaxsl as sl
        >>> class PositiveL1(sl.penalties.Penalty):
        ...     strength: float
        ...     def value(self, coef):
        ...         return self.strength * coef.sum()
        ...     def prox(self, coef, step):
        ...         return jnp.maximum(coef - step * self.strength, 0)
        >>> X, y = [[-1, -1], [-1, 1], [1, -1], [1, 1]], [0, -2, 4, 2]
        >>> result = sl.fit(sl.LinearRegression(penalty=PositiveL1(0.5)), X, y)
        >>> [round(coef, 3) for coef in result.params.coef.tolist()]
        [1.5, 0.0]
    """

    # Whether a factor's first level needs a column, so that it does not escape.
    penalises_levels: ClassVar[bool] = True

    def value(self, coef: Array) -> Array:
        """The penalty.

        Args:
            coef: shaped as `params.coef` is, in the units of X's columns.

        Returns:
            One number.
        """
        raise NotImplementedError(f"{type(self).__name__} must define value(self, coef).")

    def prox(self, coef: Array, step: ArrayLike) -> Array:
        """The proximal map. Leave it out if `value` is smooth.

        Args:
            coef: the point v.
            step: t, a positive number.

        Returns:
            The z, shaped as `coef`.
        """
        raise NotImplementedError

    @property
    def is_smooth(self) -> bool:
        return type(self).prox is Penalty.prox

    def steps(self, longest: Array) -> Array:
        """What `prox` can take for a step, given the longest that suits each coefficient."""
        return longest.min()

    def for_features(self, features: "Features") -> Self:
        """With an entry for each feature wherever it has one number, or one for each term."""
        return self

    def is_feasible(self) -> Any:
        return True


class FunctionPenalty(Penalty):
    """The user's plain smooth `penalty(coef)`."""

    function: Partial

    def value(self, coef: Array) -> Array:
        return self.function(coef)


def as_penalty(penalty: Any) -> Any:
    """None, a `Penalty`, or a tuple of them to be added up."""
    if isinstance(penalty, list | tuple):
        return tuple(part for each in penalty for part in parts_of(as_penalty(each))) or None
    if isinstance(penalty, type):
        raise TypeError(f"penalty must be an instance: write {penalty.__name__}(...).")
    if penalty is None or isinstance(penalty, Penalty):
        return penalty
    if not callable(penalty):
        raise TypeError(
            "penalty must be one of jaxsl.penalties, a smooth function of coef, or a list of them, "
            f'not {penalty!r}. A ridge is l2=0.1 or l2="evidence", and a lasso l1=0.1.'
        )
    return FunctionPenalty(Partial(penalty))


def parts_of(penalty: Any) -> tuple[Penalty, ...]:
    return penalty if isinstance(penalty, tuple) else () if penalty is None else (penalty,)


class Features:
    """A model's columns, and the terms that they make up if those are known."""

    def __init__(self, count: int, dtype: Any, terms: tuple[Term, ...] | None) -> None:
        self.count, self.dtype, self.terms = count, dtype, terms or ()

    def term_numbers(self) -> np.ndarray:
        """Each feature's term. With none known, each is its own."""
        widths = [term.width for term in self.terms]
        return np.repeat(np.arange(len(widths)), widths) if widths else np.arange(self.count)

    def spans(self, name: str, named: Mapping[str, Any]) -> dict[str, slice]:
        """Where each of the `named` lies. A term comes before any of its own features."""
        known: dict[str, slice] = {}
        for term, start in zip(self.terms, first_features(self.terms), strict=True):
            known[term.name] = slice(start, start + term.width)
            for place, feature in enumerate(term.features[: term.width], start):
                known.setdefault(feature, slice(place, place + 1))
        if unknown := [key for key in named if key not in known]:
            names = [term.name for term in self.terms]
            listed = f"The terms are {names[:20]}." if names else "Pass one entry for each feature."
            raise ValueError(f"{name} names {unknown[0]!r}, which is no term or feature. {listed}")
        return {key: span for key, span in known.items() if key in named}

    def spread(self, name: str, given: Any, default: float = 0.0) -> Array:
        """One number for each feature, from one for all, for each, or for some terms."""
        if given is None or isinstance(given, Mapping):
            values, named = jnp.full(self.count, default, self.dtype), given or {}
            for key, span in self.spans(name, named).items():
                values = values.at[span].set(named[key])
            return values
        if jnp.ndim(given) == 2:
            raise ValueError(
                f"{name} has shape {jnp.shape(given)}, which means a penalty for each output. Only "
                "fit, objective and selection's searches take that; here, take one at a time."
            )
        if jnp.shape(given) not in ((), (self.count,)):
            raise ValueError(
                f"{name} has {jnp.size(given)} entries, but X has {self.count} columns. An array "
                "means one penalty for each feature; to try several penalties, use jax.vmap."
            )
        return jnp.full(self.count, given, self.dtype)
