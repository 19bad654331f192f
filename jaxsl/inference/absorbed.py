"""Inference for the slopes of a fit with absorbed factors, with fixest's degrees of freedom."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.status import Status, first_status
from jaxsl.inference.inputs import Method
from jaxsl.linalg.coded import Factor
from jaxsl.linalg.design import Design
from jaxsl.linalg.factor_rank import ranks
from jaxsl.linalg.within import within
from jaxsl.models.view import Absorption, View
from jaxsl.runtime.batching import repeat_while
from jaxsl.solvers.implicit import without_derivatives


def without_factors(view: View, method: Method) -> View:
    """The view of the slopes alone, on what the absorbed factors leave of their columns."""
    if not view.factors:
        return view
    if method.cov in ("HC2", "HC3"):
        raise ValueError('With absorbed factors there are no leverages; use "HC1" or "cluster".')
    if len(view.x) == 1:
        raise ValueError("The formula has nothing before the bar, so there is nothing to test.")
    view = without_derivatives(view, "its errors hold the absorbed factors fixed")
    problem = view.problem
    factors = view.factors
    repeats = view.weight if method.weights == "frequency" else jnp.sign(view.weight)
    from jaxsl.models.absorbed import endless_groups  # It imports the solvers.

    is_kept = _without_singletons(endless_groups(problem, factors).is_kept, repeats, factors)
    kept = jnp.where(is_kept, problem.weights, 0)
    weights = kept / kept.sum()

    scores = problem.scores(view.x)
    curvatures = problem.rows.derivatives(scores, problem.y)[2]
    if method.information == "expected":
        curvatures = view.problem.rows.expected_curvatures(scores, curvatures)
    stiffness = jnp.where(is_kept, weights * jnp.abs(curvatures[:, 0, 0]), 0)
    columns = problem.design.replace(intercept=False).dense()
    centre = problem.design.centre
    residuals, _, has_converged, _ = within(
        columns, stiffness / stiffness.sum(), factors, None, centre
    )

    slopes = view.x[1:]
    reduced = problem.replace(
        design=Design(residuals),
        weights=weights,
        offset=scores - residuals @ slopes,
        penalty=problem.penalty.map(lambda part: part[1:] / kept.sum()),
        centring=None,
    )
    return view.replace(
        problem=reduced,
        x=slopes,
        coef=view.coef[1:],
        to_user=view.to_user[1:, 1:],
        weight=jnp.where(is_kept, view.weight, 0),
        status=first_status((~has_converged, Status.STALLED), otherwise=view.status),
        factors=(),
        absorption=_absorption(factors, view.weight > 0, is_kept, method.groups, weights.dtype),
    )


class _Rows(NamedTuple):
    is_kept: Array
    has_changed: Array


def _without_singletons(is_kept: Array, repeats: Array, factors: tuple[Factor, ...]) -> Array:
    """A row that is alone in its group is fitted exactly, and says nothing about the slopes."""

    def sweep(last: _Rows) -> _Rows:
        is_kept = last.is_kept
        for factor in factors:
            counts = jnp.where(is_kept, jnp.maximum(repeats, 1), 0)[:, None]
            is_kept &= factor.times(factor.totals(counts)[1:])[:, 0] > 1
        return _Rows(is_kept, jnp.any(is_kept != last.is_kept))

    return repeat_while(
        lambda last: last.has_changed, sweep, _Rows(is_kept, jnp.array(True))
    ).is_kept


def _absorption(
    factors: tuple[Factor, ...],
    is_live: Array,
    is_kept: Array,
    groups: Array | None,
    dtype: jnp.dtype,
) -> Absorption:
    flags = jnp.stack([is_live, is_kept], axis=1).astype(dtype)
    n_live, n_kept = sum(jnp.sum(f.totals(flags)[1:] > 0, axis=0, dtype=jnp.int32) for f in factors)  # type: ignore[misc]
    ways = () if groups is None else groups.T[:2]
    is_nested = [
        jnp.array([_is_nested(f, way, is_kept) for way in ways], bool).any() for f in factors
    ]
    n_effects, n_nested = ranks(factors, is_kept, jnp.stack(is_nested), dtype).astype(dtype)
    n_rows_aside = jnp.sum(is_live & ~is_kept, dtype=jnp.int32)
    return Absorption(n_effects, n_nested - 1, jnp.stack([n_live - n_kept, n_rows_aside]))


def _is_nested(factor: Factor, groups: Array, is_kept: Array) -> Array:
    """Whether each level lies within one cluster."""
    codes = jnp.where(is_kept, factor.codes, 0)
    cluster = jnp.zeros(1 + factor.width, groups.dtype).at[codes].set(lax.stop_gradient(groups))
    return jnp.all(~is_kept | (cluster[codes] == groups))
