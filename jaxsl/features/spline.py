"""Natural cubic splines, in the basis of R's `ns`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.dataset import Columns
from jaxsl.core.pytree import Pytree, require_count, static
from jaxsl.core.schema import Term
from jaxsl.features.base import Transform, plain, row_counts
from jaxsl.linalg.order import ranked
from jaxsl.runtime.precision import safe_divide

_DEGREE = 3
# A knot that falls on a boundary moves this share of the way to the next one.
_INWARD = 1 / 8


class Knots(Pytree):
    """For each column: its least value, its range, and the inner knots as shares of that range."""

    low: Columns
    extent: Array
    inner: Array


class Spline(Transform):
    """A natural spline of each column: `df` features, cubic between knots and straight beyond.

    The `df - 1` inner knots lie at the weighted quantiles `k / df` of the training rows, and the
    outer two at their ends. With an intercept, the features span every such curve. The basis is
    that of R's `ns`.

    Args:
        df: The number of features for each column. 1 is a straight line.

    Examples:
        >>> import jaxsl as sl, numpy as np
        >>> x = np.linspace(0, 3, 30)
        >>> model = sl.Pipeline([sl.features.Spline(df=5)], sl.LinearRegression())
        >>> result = sl.fit(model, x[:, None], np.sin(x))
        >>> print(f"{sl.predict(result, [[np.pi / 2]])[0]:.2f}")
        1.00

    References:
        Hastie, Tibshirani and Friedman (2009), *The Elements of Statistical Learning*, 2nd ed.,
        Springer.
    """

    df: int = static(default=4)

    def __post_init__(self) -> None:
        require_count("df", self.df, least=1)

    def learn(self, X: Columns, weights: Array, key: Array | None) -> Knots:
        self.check_memory(X, X.shape[1] * self.df, "lower df")
        values, counts = lax.stop_gradient((X.values, row_counts(weights)))
        is_live = counts[:, None] > 0
        low = values.min(axis=0, where=is_live, initial=jnp.inf)
        extent = values.max(axis=0, where=is_live, initial=-jnp.inf) - low
        extent = jnp.where(extent > 0, extent, 1)
        shares = jnp.where(is_live, (values - low[None]) / extent[None], 0)
        inner = lax.map(functools.partial(_inner_knots, counts=counts, df=self.df), shares.T)
        return Knots(Columns(low, lax.stop_gradient(X.origin)), extent, inner)

    def apply(self, learned: Knots, X: Columns) -> Columns:
        self.check_memory(X, X.shape[1] * self.df, "lower df", learned)
        shares = X.relative_to(learned.low) / learned.extent[None]
        features = jax.vmap(_natural_basis, (1, 0), 1)(shares, learned.inner)
        return plain(features.reshape(X.shape[0], X.shape[1] * self.df))

    def padded_width(self, n_rows: int, n_columns: int) -> int:
        return n_columns * self.df

    def names(self, inputs: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(f"spline({x}, {self.df})[{k + 1}]" for x in inputs for k in range(self.df))

    def terms(self, inputs: tuple[Term, ...]) -> tuple[Term, ...]:
        return tuple(
            Term(f"spline({term.name}, {self.df})", term.width * self.df, term.sources, term.parts)
            for term in inputs
        )


def at_knots(found: Knots, knots: tuple[float, ...]) -> Knots:
    """One column's ends, with the given inner knots. An end gives way to a knot beyond it."""
    # In two parts, as the column is.
    leading = np.array(knots, found.extent.dtype)
    rest = (np.array(knots) - leading).astype(leading.dtype)
    places = (leading - found.low.origin) + rest - found.low.values
    margin = _INWARD * found.extent
    low = jnp.where(places[:1] > 0, 0, places[:1] - margin)
    extent = jnp.where(places[-1:] < found.extent, found.extent, places[-1:] + margin) - low
    return Knots(
        found.low.replace(values=found.low.values + low), extent, ((places - low) / extent)[None]
    )


def _inner_knots(shares: Array, counts: Array, df: int) -> Array:
    """R's default quantiles, which interpolate between the order statistics."""
    places = (counts.sum() - 1) * np.arange(1, df, dtype=shares.dtype) / df
    whole = jnp.floor(places)
    ranks = jnp.concatenate([whole + 0.5, whole + 1.5])
    below, above = jnp.split(jax.vmap(ranked, (None, None, 0))(shares, counts, ranks), 2)
    knots = below + (places - whole) * (above - below)
    first = knots.min(where=knots > 0, initial=1)
    knots = jnp.where(knots > 0, knots, _INWARD * first)
    last = knots.max(where=knots < 1, initial=0)
    return jnp.where(knots < 1, knots, 1 - _INWARD * (1 - last))


def _natural_basis(x: Array, inner: Array) -> Array:
    """The B-splines but the first, less the two combinations that bend at the ends."""
    knots = jnp.pad(inner, _DEGREE + 1, constant_values=(0, 1))
    ends = jnp.array([0, 1], x.dtype)
    inside = x.clip(0, 1)
    slopes = _b_splines(ends, knots, n_derivatives=1)
    beyond = (x - inside)[:, None] * jnp.where(x[:, None] < 0.5, slopes[:1], slopes[1:])
    splines = _b_splines(inside, knots) + beyond
    return splines[:, 1:] @ _null_space(_b_splines(ends, knots, n_derivatives=2)[:, 1:].T)


def _b_splines(x: Array, knots: Array, n_derivatives: int = 0) -> Array:
    """By the recurrence of Cox and de Boor, or that of their derivatives for its last rounds."""
    x = x[:, None]
    starts = knots[None, :-1]
    stops = knots[None, 1:]
    splines = ((starts <= x) & ((x < stops) | (stops == 1)) & (starts < stops)).astype(x.dtype)
    for degree in range(1, _DEGREE + 1):
        starts = knots[None, :-degree]
        stops = knots[None, degree:]
        scaled = splines * safe_divide(1, stops - starts)
        if degree > _DEGREE - n_derivatives:
            splines = degree * (scaled[:, :-1] - scaled[:, 1:])
        else:
            splines = ((x - starts) * scaled)[:, :-1] + ((stops - x) * scaled)[:, 1:]
    return splines


def _null_space(constraints: Array) -> Array:
    """The last columns of Householder's Q for two constraints, with the signs that R has."""
    rotation = jnp.eye(len(constraints), dtype=constraints.dtype)
    for column in range(2):
        vector = (constraints[:, column] @ rotation).at[:column].set(0)
        vector /= jnp.abs(vector).max()
        length = jnp.linalg.norm(vector)
        vector = vector.at[column].add(jnp.where(vector[column] < 0, -length, length))
        rotation -= jnp.outer(rotation @ vector, 2 * vector / (vector @ vector))
    return rotation[:, 2:]
