"""The sampling covariance of the coefficients: `inverse @ meat @ inverse`."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.inference.distribution import Distribution
from jaxsl.inference.information import Information, information_of
from jaxsl.inference.inputs import Method
from jaxsl.inference.leverage import deletions, is_near_one, leverages
from jaxsl.inference.quantile import density_at_quantile, level_and_scale
from jaxsl.inference.separation import (
    has_finite_cutpoints,
    informative_rows,
    without_lost_classes,
    without_lost_directions,
)
from jaxsl.inputs.hyperparameters import in_domain
from jaxsl.linalg.coded_design import CodedDesign
from jaxsl.models.view import View
from jaxsl.runtime.fallback import fallback
from jaxsl.runtime.limits import check_row_memory
from jaxsl.runtime.precision import epsilon, nan_unless, safe_divide

if TYPE_CHECKING:
    from jaxsl.solvers.evidence.posterior import Posterior


class Sandwich(NamedTuple):
    """`n_clusters` has a count for each way of clustering, if there are any.

    `n_parameters` counts those that separation has left with no finite estimate too.
    """

    distribution: Distribution
    information: Information
    dispersion: Array
    n_obs: Array
    df_residual: Array
    n_clusters: Array | None
    n_parameters: Array
    posterior: "Posterior | None" = None

    def score_errors(self, view: View, rows: Array, groupings: Any) -> Array:
        """Of rows' scores with their random effects, for a view that has a `prior`."""
        from jaxsl.solvers.evidence.posterior import score_variances

        prior: Any = view.prior
        conditional, outer = score_variances(prior.hierarchy, prior.estimate, rows, groupings)
        return jnp.sqrt(self.dispersion * conditional + outer)


def sandwich_of(view: View, method: Method) -> Sandwich:
    if method.pearson or method.cov in ("HC2", "HC3"):
        view = view.with_one_score("HC2, HC3 and Pearson's dispersion")
    _require_served(view, method)
    loss = view.loss
    weight = view.weight
    is_classical = method.cov == "classical"
    n_rows = jnp.sum(weight > 0, dtype=weight.dtype)
    n_obs = weight.sum() if method.weights == "frequency" else n_rows

    pooled = is_classical and not loss.is_likelihood and view.prior is None
    kept, has_errors, rank = informative_rows(view)
    loses_classes = loss.is_shift_invariant and view.nonlinearity is None
    if loses_classes:
        view, has_errors, rank = without_lost_classes(view)
    density = None if loss.smooth else density_at_quantile(view, n_obs)
    information = information_of(view, "pooled" if pooled else method.information, kept, density)
    n_parameters = jnp.where(rank > 0, rank, information.n_parameters)
    posterior = None if view.prior is None else _posterior(view, information)
    n_parameters = n_parameters if posterior is None else posterior.edf
    lost = None
    if loss.score_names:
        information, lost, has_errors = without_lost_directions(view, information)
    elif loses_classes:
        information, lost, _ = without_lost_directions(view, information)
    elif loss.has_cutpoints and view.n_own:
        has_errors &= has_finite_cutpoints(view, information)
    df_residual = n_obs - n_parameters - view.n_absorbed
    usable_df = nan_unless(df_residual > epsilon(n_obs) ** 0.5, df_residual)

    estimates = estimates_dispersion(view, method)
    uses_t = estimates or method.weights == "sampling"
    dispersion = jnp.asarray(1 if method.dispersion is None else method.dispersion, weight.dtype)
    if estimates and loss.smooth:
        dispersion = _pearson(view, information, method) / usable_df
    df = usable_df if uses_t else jnp.full_like(n_obs, jnp.inf)
    if posterior is not None:
        prior: Any = view.prior
        if estimates and not prior.hierarchy.is_restricted:
            dispersion, df = prior.estimate.dispersion, jnp.full_like(df, jnp.inf)
        df = df if posterior.df is None or not estimates else posterior.df.min()
        matrix = dispersion * posterior.conditional + posterior.outer
        is_smooth = jnp.isin(
            jnp.arange(len(view.x)) - view.has_intercept,
            jnp.array(sum(prior.smooths, ()), jnp.int32),
        )
        is_penalised = is_smooth | (view.problem.penalty.quadratic() > 0)
        matrix = nan_unless(has_errors & in_domain(method), matrix)
        distribution = Distribution(
            information.coordinates, matrix, None, df, is_penalised, lost, True
        )
        counts = n_obs, df_residual, None, n_parameters
        return Sandwich(distribution, information, dispersion, *counts, posterior)
    apart = None
    n_clusters = None
    if is_classical and not loss.smooth:
        q, scale = level_and_scale(view)
        meat = scale**2 * q * (1 - q) * information.gram(_row_factors(view, method)[:, None, None])
    elif is_classical:
        meat = dispersion * information.data / weight.sum()
        if view.absorption and not estimates and method.dispersion is None:
            meat *= (n_obs - 1) / usable_df
    elif method.groups is not None:
        meat, n_clusters = _cluster_meat(view, information, method.groups, method.most_groups)
        if method.weights != "sampling":
            meat *= (n_obs - 1) / (usable_df + (view.absorption.n_nested if view.absorption else 0))
        df = n_clusters.min() - 1 if uses_t else df
        if method.weights == "sampling":  # As in R's svyglm.
            df = nan_unless(df + 1 > n_parameters, df + 1 - n_parameters)
    else:
        meat, apart = _row_meat(view, information, method)
        if method.cov == "HC1":
            meat *= n_obs / usable_df
        if method.cov == "survey":
            meat *= n_obs / (n_obs - 1)
    matrix = information.inverse @ meat @ information.inverse
    matrix = nan_unless(has_errors & in_domain(method), matrix)
    distribution = Distribution(
        information.coordinates, matrix, apart, df, view.problem.penalty.quadratic() > 0, lost
    )
    return Sandwich(
        distribution, information, dispersion, n_obs, df_residual, n_clusters, n_parameters
    )


def _posterior(view: View, information: Information) -> "Posterior":
    from jaxsl.solvers.evidence.posterior import posterior_of  # It imports the solvers.

    prior: Any = view.prior
    basis, free = information.basis, information.coordinates.free
    to_white = jnp.kron(basis.to_white(jnp.eye(len(view.x), dtype=free.dtype)), free.T)
    return posterior_of(prior.hierarchy, prior.estimate, to_white, view.to_user, prior.smooths)


def estimates_dispersion(view: View, method: Method) -> bool:
    has_scale = view.loss.has_dispersion or (view.loss.depends_on_residual and view.prior is None)
    return method.pearson or (has_scale and method.dispersion is None and view.own is None)


def bundles(view: View, method: Method) -> Array:
    """How many observations each row's one residual stands for."""
    return jnp.ones_like(view.weight) if method.weights == "frequency" else view.weight


def _require_served(view: View, method: Method) -> None:
    loss = view.loss
    name = type(loss).__name__
    is_known = loss.is_likelihood or view.prior is not None
    is_known = is_known or (loss.depends_on_residual and view.own is None)
    if method.cov == "classical" and not is_known:
        raise ValueError(
            f'{name} is not a known likelihood, so it has no classical errors; pass cov="HC0" or '
            "another robust kind."
        )
    has_scale = method.pearson or method.dispersion is not None
    if not loss.smooth and (has_scale or method.cov in ("HC2", "HC3")):
        raise ValueError(
            f"{name} has no dispersion or leverages; use the default, HC1 or clusters."
        )


def _pearson(view: View, information: Information, method: Method) -> Array:
    """The sum of squared residuals over their variances, which is slope^2 / expected curvature."""
    slopes = information.slopes[:, 0]
    if view.loss.is_likelihood and method.information == "observed":
        information = information_of(view, "expected")
    return jnp.sum(view.weight * safe_divide(slopes**2, information.curvatures[:, 0, 0]))


def _row_factors(view: View, method: Method) -> Array:
    return view.problem.weights * bundles(view, method) / view.weight.sum()


def _row_meat(view: View, information: Information, method: Method) -> tuple[Array, Array | None]:
    weights = view.problem.weights
    factor = _row_factors(view, method)
    apart = None
    if method.cov in ("HC2", "HC3"):
        bundle = bundles(view, method)
        complement = jnp.where(weights > 0, 1 - leverages(view, information, bundle), 1)
        is_apart = is_near_one(complement)

        def by_deletion() -> Array:
            """A row's part in HC3 is the square of the step that deleting it causes."""
            found = deletions(view, information, complement, safe_divide(bundle, view.weight), 1)
            shares = safe_divide(view.weight, bundle)[found.rows]
            # A row that the fit must pass through has no residual to rescale, and gives NaN.
            shares *= found.complements if method.cov == "HC2" else jnp.sign(found.complements)
            is_used = is_apart[found.rows]
            steps = jnp.sqrt(jnp.where(is_used, shares, 1))[None] * found.steps
            # Under one repeat of a row cannot be deleted.
            is_whole = jnp.all(~is_apart | (bundle <= view.weight))
            return nan_unless(is_whole, jnp.where(is_used[None], steps, 0))

        nothing = jnp.zeros((len(view.x), min(len(weights), len(view.x))), weights.dtype)
        apart = fallback(is_apart.any(), by_deletion, nothing)
        complement = jnp.where(is_apart, 1, complement)
        factor = jnp.where(is_apart, 0, factor) / complement ** (1 if method.cov == "HC2" else 2)
    slopes = information.slopes
    return information.gram(factor[:, None, None] * slopes[:, :, None] * slopes[:, None]), apart


def _cluster_meat(
    view: View, information: Information, groups: Array, most_groups: int | None
) -> tuple[Array, Array]:
    """Two ways add up, less their intersection (Cameron, Gelbach and Miller, 2011)."""
    weights = view.problem.weights
    count = most_groups or len(weights)
    work = "Cluster errors would hold {} gradients"
    is_coded = isinstance(information.design, CodedDesign)
    shape = (count if is_coded else len(weights), len(information.data))
    check_row_memory(work, shape, view.problem.design.values, 'use cov="HC1"', copies=2)

    def one_way(groups: Array) -> Any:
        totals = information.group_totals(weights[:, None] * information.slopes, groups, count)
        is_present = jax.ops.segment_sum(weights, groups, count) > 0
        return totals.T @ totals, is_present.sum(dtype=weights.dtype)

    meats, counts = jax.lax.map(one_way, groups.T)
    # With absorbed factors, as in fixest, the fewest clusters set the correction for all.
    corrected = jnp.full_like(counts, counts.min()) if view.absorption else counts
    signs = jnp.array([1, 1, -1][: len(counts)], counts.dtype)
    meat = jnp.tensordot(signs * corrected / (corrected - 1), meats, 1)
    return nan_unless(counts.min() > 1, meat), counts[:2]
