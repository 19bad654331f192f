"""A fit's parameters as linear functions of whitened coordinates, with their distribution.

It holds no rows, so the tests and the delta method share the one program that makes it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.fit import Fit
from jaxsl.core.padding import padded
from jaxsl.inference.absorbed import without_factors
from jaxsl.inference.distribution import Distribution
from jaxsl.inference.inputs import Method, needs_fallback
from jaxsl.inference.sandwich import sandwich_of
from jaxsl.inference.view import view_of
from jaxsl.losses.cumulative import Cumulative
from jaxsl.models.pipeline import Pipeline
from jaxsl.models.view import Change, Own, View
from jaxsl.runtime.compiling import compiled
from jaxsl.runtime.precision import nan_unless


class Reported(NamedTuple):
    """A summary's coefficients, (terms, K), and their (terms, K, parameters) loadings.

    Attributes:
        identified, missed, scale: each coefficient's parts within and outside of what the data
            determine, and its size, as `Coordinates` has them.
    """

    coef: Array
    loadings: Array
    distribution: Distribution
    is_penalised: Array
    identified: Array
    missed: Array
    scale: Array


class Chart(NamedTuple):
    """What a view's coordinates mean; see `View`. Absorbed factors leave the intercept out."""

    to_user: Array
    centre: Columns | None
    own: Own | None
    x: Array

    @classmethod
    def of(cls, view: View) -> "Chart":
        return cls(view.to_user, view.centre, view.own, view.x)

    @property
    def origin(self) -> tuple[Array, Array]:
        """No change in the coefficients, and none in the loss's own coordinates."""
        own = self.x[:0, 0] if self.own is None else self.own.coordinates
        return jnp.zeros_like(self.x), jnp.zeros_like(own)

    def moved(self, result: Fit, dx: Array, du: Array) -> Fit:
        change = Change(dx, self.to_user @ dx, self.own and self.own.moved(du), self.centre)
        params, state = _moved(result.model, result.params, result._state, change)
        return result.replace(params=params, _state=state)

    def loadings(self, distribution: Distribution, by_x: Array, by_own: Array) -> Array:
        """Of m functions, from their gradients. One that has no error gets NaN."""
        has_error = jnp.ones(len(by_x), bool)
        if len(distribution.coordinates.basis.kept) < len(self.x):
            has_error = jnp.all(by_x[:, 0] == 0, axis=1)
            by_x = by_x[:, 1:]
        if self.own is not None:
            is_held = self.own.is_at_edge | (distribution.coordinates.n_own == 0)
            has_error &= jnp.all((by_own == 0) | ~is_held[None], axis=1)
            by_own = by_own[:, : distribution.coordinates.n_own]
        return jax.vmap(nan_unless)(has_error, distribution.of_gradients(by_x, by_own))


def for_each_output(function: Callable[[Reported], Any], reported: Reported) -> Any:
    return jax.vmap(function, -1, -1)(reported) if reported.coef.ndim > 2 else function(reported)


def _moved(model: Any, params: Any, state: Any, change: Change) -> tuple[Any, Any]:
    if not isinstance(model, Pipeline):
        return model.moved(params, state, change)
    inner, state = _moved(model.model, params.model, state, change)
    return params.replace(model=inner), state


def reported(view: View, distribution: Distribution, contrast: Array | None = None) -> Reported:
    """`contrast` turns a softmax's K scores into differences from one class."""
    coef = view.coef
    if contrast is not None:
        coordinates = distribution.coordinates
        coordinates = coordinates.replace(free=contrast @ coordinates.free)
        distribution = distribution.replace(coordinates=coordinates)
        coef = coef @ contrast.T
    loadings = distribution.of_rows(view.to_user)
    unidentified = distribution.coordinates.unidentified_part(view.to_user)
    others = distribution.is_penalised, distribution.of_identified_part(view.to_user), *unidentified
    if isinstance(loss := view.loss, Cumulative):
        # The cutpoints come last, in place of the intercept. The gaps' coordinates are logarithms.
        gaps = jnp.pad(jnp.cumsum(jnp.diag(loss.gaps), axis=0), ((1, 0), (0, 0)))  # type: ignore[arg-type]
        by_x = jnp.broadcast_to(-view.to_user[:1, :, None], (len(gaps), *view.x.shape))
        coef = jnp.vstack([coef[1:], loss.cutpoints[:, None] - coef[:1]])
        loadings = jnp.concatenate([loadings[1:], distribution.of_gradients(by_x, gaps)[:, None]])
        spare = jnp.zeros(len(gaps), bool), loadings[-len(gaps) :]
        spare += jnp.zeros_like(by_x[:, :, 0]), jnp.ones_like(by_x[:, 0, 0])  # type: ignore[assignment]
        others = jax.tree.map(lambda a, b: jnp.concatenate([a[1:], b]), others, spare)
    return Reported(coef, loadings, distribution, *others)


@padded()
@compiled
def linearised(
    result: Fit, data: Dataset, method: Method
) -> tuple[tuple[Reported, Chart, Array], Array]:
    """For several outputs, each array of the first part has a last axis over them."""
    whole = view_of(result, data)
    view = without_factors(whole, method)
    each = view.per_output(
        lambda view: reported(view, sandwich_of(view, method).distribution, method.contrast)
    )
    return (each, Chart.of(whole), view.status), needs_fallback(view, each)
