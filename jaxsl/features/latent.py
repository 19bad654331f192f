"""What a formula leaves for the fit to give a variance: its smooths and its random effects."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.dataset import Columns
from jaxsl.features.base import mean_row
from jaxsl.features.coding import Coding, term_width
from jaxsl.features.grammar import label_of
from jaxsl.features.syntax import SMOOTHS
from jaxsl.linalg.arrowhead import Grouping
from jaxsl.linalg.coded import Factor

MAX_EFFECTS = 16

# Each term of a grouping, with its columns but the intercept.
Slopes = list[tuple[Coding, Columns]]


class Smooth(NamedTuple):
    """One curve's features, of which the last is its straight line.

    Attributes:
        rises: for a monotone curve, a matrix whose product with its coefficients is not negative.
    """

    columns: np.ndarray
    rises: Array | None


class Latent(NamedTuple):
    smooths: tuple[Smooth, ...]
    groupings: dict[str, Grouping]

    def constraints(self, n_features: int) -> Array | None:
        """Those of all the monotone curves, on all the features."""
        parts = [
            jnp.zeros((len(rises), n_features), rises.dtype).at[:, columns].set(rises)
            for columns, rises in self.smooths
            if rises is not None
        ]
        return jnp.vstack(parts) if parts else None


def smooths_of(coding: Coding, learned: dict[str, Any]) -> tuple[Smooth, ...]:
    smooths, start = [], 0
    for sides in coding.sides():
        variable = sides[0].variable
        columns = np.arange(start, start := start + term_width(sides))
        if variable.kind in SMOOTHS:
            sign = SMOOTHS[variable.kind]
            rises = sign * learned[variable.label].rises() if sign else None
            # The levels of a `by` vary fastest.
            smooths += [Smooth(own, rises) for own in columns.reshape(sides[0].width, -1).T]
    return tuple(smooths)


def by_grouping(coding: Coding) -> dict[str, list[Coding]]:
    """For each grouping by name, the codings of its terms."""
    found: dict[str, list[Coding]] = {}
    for group, terms in coding.terms.random:
        found.setdefault(label_of(group), []).append(coding._replace(terms=terms))
    for name, own in found.items():
        if sum(map(_width, own)) > MAX_EFFECTS:
            raise ValueError(
                f"Each level of {name} would have {sum(map(_width, own))} random effects, and the "
                f"limit is {MAX_EFFECTS}. For a factor's, write (1 | {name}:factor)."
            )
    return found


def typical_slopes(slopes: Slopes, weights: Array) -> Columns:
    """A row to measure the slopes from. Only a term with an intercept is the same from any."""
    rows = [
        jax.tree.map(lambda part, own=own: part * own.terms.has_intercept, mean_row(X, weights))
        for own, X in slopes
    ]
    return lax.stop_gradient(jax.tree.map(lambda *parts: jnp.concatenate(parts), *rows))


def grouping_of(factor: Factor, slopes: Slopes, centre: Columns) -> Grouping:
    columns = jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), *(X for _, X in slopes))
    codings = [coding for coding, _ in slopes]
    values = jnp.insert(columns.relative_to(centre), _intercepts(codings), 1, axis=1)
    values = jnp.where(factor.is_gap[:, None], jnp.nan, values)
    codes = jnp.where((factor.codes == 0) | factor.is_gap, factor.width, factor.codes - 1)
    return Grouping(codes, values, factor.width, tuple(map(_width, codings)))


def uncentring(codings: list[Coding], centre: Columns) -> Array:
    widths = list(map(_width, codings))
    means = jnp.insert(centre.values + centre.origin, _intercepts(codings), 0)
    firsts = np.repeat(np.cumsum([0, *widths[:-1]]), widths)
    return jnp.eye(len(means), dtype=means.dtype).at[firsts, np.arange(len(means))].add(-means)


def _width(coding: Coding) -> int:
    return coding.terms.has_intercept + sum(map(term_width, coding.sides()))


def _intercepts(codings: list[Coding]) -> np.ndarray:
    """Where they go among the slopes."""
    has_intercept = np.array([coding.terms.has_intercept for coding in codings])
    n_slopes = np.array(list(map(_width, codings))) - has_intercept
    return (np.cumsum(n_slopes) - n_slopes)[has_intercept]
