"""Parameters of a loss that are fitted with the coefficients, such as a dispersion."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.pytree import FINITE, NON_NEGATIVE, POSITIVE, fields_of
from jaxsl.losses.base import Loss


class Range(NamedTuple):
    """The values that a parameter may take, as a function of a coordinate that may take any."""

    value: Callable[[Array], Array]
    coordinate: Callable[[Array], Array]


_RANGES = {
    "real": Range(jnp.positive, jnp.positive),
    "positive": Range(jnp.exp, jnp.log),
    # A minimum at zero is then an ordinary one, which Newton's method reaches.
    "non-negative": Range(jnp.square, jnp.sqrt),
    # Likewise at either end. Nearer to 1, a Tweedie's likelihood has a peak at every rounding of y.
    "between 1 and 2": Range(
        lambda u: 1.5 + 0.49 * jnp.sin(u), lambda p: jnp.arcsin((p - 1.5) / 0.49)
    ),
}


class Unknown(NamedTuple):
    name: str
    range: str
    start: float
    shape: tuple[int, ...] = ()


def estimated(range: str = "real", *, start: float = 1.0, default: Any = None) -> Any:
    """Declare a field of a `Loss` that is fitted with the coefficients whenever it is None.

    The fit minimises `loss.negative_log_likelihood` over both. That is the loss itself unless you
    define it, so keep every term that depends on the field.

    Args:
        range: The values that the estimate may take: `"real"`, `"positive"` or `"non-negative"`.
        start: The first guess, which must be positive unless the range is `"real"`.
        default: A number to hold the field at, unless None is passed.

    Returns:
        The field, to assign in the body of the class. The estimate is `result.params.<its name>`.

    Examples:
        Every residual here is 2 or -2.

        >>> import jax.numpy as jnp, jaxsl as sl
        >>> class Normal(sl.losses.Loss):
        ...     sd: float | None = sl.losses.estimated("positive")
        ...     def __call__(self, score, y):
        ...         return jnp.log(self.sd) + ((y - score) / self.sd) ** 2 / 2
        >>> result = sl.fit(sl.Linear(Normal()), [[0], [0], [1], [1]], [0, 4, 1, 5])
        >>> print(f"{result.params.sd:.2f}")
        2.00
    """
    if range not in _RANGES:
        raise ValueError(f"range must be one of {tuple(_RANGES)}, not {range!r}.")
    domain = FINITE if range == "real" else POSITIVE
    if not domain.contains(start):
        raise ValueError(f"start must be {domain.description}, not {start}.")
    # A start of zero would have no gradient, but an estimate of zero can be passed back in.
    domain = NON_NEGATIVE if range == "non-negative" else domain
    metadata = {"domain": domain, "max_ndim": 0, "to_fit": None, "estimated": (range, start)}
    return dataclasses.field(default=default, metadata=metadata)


def unknowns(loss: Loss) -> list[Unknown]:
    """The fields that are left to the fit, those of any loss inside this one among them."""
    found = []
    for field in fields_of(loss):
        value = getattr(loss, field.name)
        if isinstance(value, Loss):
            found += unknowns(value)
        elif value is None and "estimated" in field.metadata:
            range, start = field.metadata["estimated"]
            found.append(Unknown(field.name, range, start, loss.estimate_shape))
    return found


def filled(loss: Loss, values: Mapping[str, Array]) -> Loss:
    """The loss with its unknowns at these values."""
    changes: dict[str, Any] = {}
    for field in fields_of(loss):
        value = getattr(loss, field.name)
        if isinstance(value, Loss):
            changes[field.name] = filled(value, values)
        elif value is None and "estimated" in field.metadata:
            changes[field.name] = values[field.name]
    return loss.replace(**changes) if changes else loss


def fitted_loss(loss: Loss, params: Any) -> Loss:
    """The loss with its unknowns as `params` has them."""
    names = [unknown.name for unknown in unknowns(loss)]
    if absent := [name for name in names if not hasattr(params, name)]:
        raise TypeError(f"This loss estimates {absent[0]}, and these parameters do not hold it.")
    return filled(loss, {name: getattr(params, name) for name in names})


def values_at(loss: Loss, coordinates: Array) -> dict[str, Array]:
    """The unknowns, from one vector."""
    values = {}
    first = 0
    for unknown in unknowns(loss):
        own = coordinates[first : first + _size(unknown)]
        values[unknown.name] = _RANGES[unknown.range].value(own).reshape(unknown.shape)
        first += _size(unknown)
    return values


def coordinates_of(loss: Loss, values: Mapping[str, Any], dtype: jnp.dtype) -> Array:
    """The inverse of `values_at`. An unknown that has no value takes its declared start."""

    def of(unknown: Unknown) -> Array:
        value = jnp.full(unknown.shape, values.get(unknown.name, unknown.start), dtype)
        return _RANGES[unknown.range].coordinate(value).ravel()

    return jnp.concatenate([of(unknown) for unknown in unknowns(loss)])


def can_be_zero(loss: Loss) -> np.ndarray:
    """For each coordinate, whether its zero is the edge of its range."""
    found = unknowns(loss)
    return np.repeat([u.range == "non-negative" for u in found], [_size(u) for u in found])


def require_known(loss: Loss, verb: str) -> None:
    if found := unknowns(loss):
        name = found[0].name
        raise TypeError(
            f"{verb} cannot estimate {name}, which this {type(loss).__name__} leaves open. Give "
            f"{name} a number, such as the estimate from a plain fit of a Linear model."
        )


def _size(unknown: Unknown) -> int:
    return int(np.prod(unknown.shape))


class Likelihood(Loss):
    """A loss with the terms that depend on its own parameters alone."""

    loss: Loss

    def __call__(self, score: Array, y: Array) -> Array:
        return self.loss.negative_log_likelihood(score, y)
