"""The sampling covariance of the coefficients: `inverse @ meat @ inverse`."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.core.model import Task
from jaxsl.core.pytree import Pytree
from jaxsl.core.status import Status
from jaxsl.inference.information import Information, information_of
from jaxsl.inference.inputs import Method
from jaxsl.inference.view import View
from jaxsl.inputs.hyperparameters import in_domain
from jaxsl.runtime.limits import check_row_memory
from jaxsl.runtime.precision import epsilon, nan_unless, safe_divide


class Sandwich(Pytree):
    """`matrix` is in the information's coordinates. `df` is infinite for a z statistic."""

    information: Information
    matrix: Array
    dispersion: Array
    n_obs: Array
    df_residual: Array
    df: Array

    def covariance(self, rows: Array) -> Array:
        """Of linear functions of the coefficients: (m, K, m, K)."""
        functionals = self.information.functionals(rows)
        return jnp.einsum("mkp,pr,nlr->mknl", functionals, self.matrix, functionals)

    def standard_errors(self, rows: Array) -> Array:
        """(m, K). Each function is scaled first, since its variance may not fit in a float."""
        functionals = self.information.functionals(rows)
        size = jax.lax.stop_gradient(jnp.abs(functionals).max(axis=2))
        units = functionals / jnp.where(size > 0, size, 1)[:, :, None]
        return size * jnp.sqrt(jnp.einsum("mkp,pr,mkr->mk", units, self.matrix, units).clip(0))


def sandwich_of(view: View, method: Method) -> Sandwich:
    loss = view.loss
    weight = view.weight
    is_classical = method.cov == "classical"
    if is_classical and not (loss.is_likelihood or loss.depends_on_residual):
        raise ValueError(
            f"{type(loss).__name__} is not a known likelihood, so it has no classical errors; "
            'pass cov="HC0" or another robust kind.'
        )
    if loss.task is Task.MULTICLASS and (method.pearson or method.cov in ("HC2", "HC3")):
        raise ValueError("HC2, HC3 and Pearson's dispersion need one score a row; use HC0 or HC1.")
    pooled = is_classical and not loss.is_likelihood
    information = information_of(view, "pooled" if pooled else method.information)
    n_obs = (
        weight.sum() if method.weights == "frequency" else jnp.sum(weight > 0, dtype=weight.dtype)
    )
    df_residual = n_obs - information.n_parameters
    usable_df = nan_unless(df_residual > epsilon(n_obs) ** 0.5, df_residual)

    estimates = estimates_dispersion(view, method)
    dispersion = jnp.asarray(1 if method.dispersion is None else method.dispersion, weight.dtype)
    if estimates:
        dispersion = _pearson(view, information, method) / usable_df
    df = usable_df if estimates else jnp.full_like(n_obs, jnp.inf)
    if is_classical:
        meat = dispersion * information.data / weight.sum()
    elif method.groups is None:
        meat = _row_meat(view, information, method) * (
            n_obs / usable_df if method.cov == "HC1" else 1
        )
    else:
        meat, n_groups = _cluster_meat(view, information, method.groups, method.most_groups)
        meat *= n_groups / (n_groups - 1) * (n_obs - 1) / usable_df
        meat = nan_unless(n_groups > 1, meat)
        df = n_groups - 1 if estimates else df
    matrix = information.inverse @ meat @ information.inverse
    is_valid = (view.status == Status.CONVERGED.value) & in_domain(method)
    return Sandwich(information, nan_unless(is_valid, matrix), dispersion, n_obs, df_residual, df)


def estimates_dispersion(view: View, method: Method) -> bool:
    has_scale = view.loss.has_dispersion or view.loss.depends_on_residual
    return method.pearson or (has_scale and method.dispersion is None)


def _pearson(view: View, information: Information, method: Method) -> Array:
    """The sum of squared residuals over their variances, which is slope^2 / expected curvature."""
    if view.loss.is_likelihood and method.information == "observed":
        information = information_of(view, "expected")
    return view.weight @ safe_divide(information.slopes[:, 0] ** 2, information.curvatures[:, 0, 0])


def _row_meat(view: View, information: Information, method: Method) -> Array:
    # How many observations a row's one residual stands for.
    bundle = view.weight if method.weights == "precision" else jnp.ones_like(view.weight)
    total = view.weight.sum()
    weights = view.problem.weights
    factor = weights * bundle / total
    if method.cov in ("HC2", "HC3"):
        spread = information.design.per_row(
            lambda block: jnp.sum(block.matvec(information.inverse) * block.dense(), axis=1)
        )
        room = jnp.where(
            weights > 0, 1 - bundle / total * information.curvatures[:, 0, 0] * spread, 1
        )
        # A row that the fit must pass through has no residual to rescale.
        room = nan_unless(jnp.all(room > 64 * epsilon(room)), room)
        factor /= room if method.cov == "HC2" else room**2
    slopes = information.slopes
    return information.gram(factor[:, None, None] * slopes[:, :, None] * slopes[:, None])


def _cluster_meat(
    view: View, information: Information, groups: Array, most_groups: int | None
) -> tuple[Array, Array]:
    weights = view.problem.weights
    work = "Cluster errors would hold {} gradients"
    shape = (len(weights), len(information.data))
    check_row_memory(work, shape, view.problem.design.values, 'use cov="HC1"', copies=2)
    room = most_groups or len(weights)
    pulls = (
        information.design.dense()[:, :, None] * (weights[:, None] * information.slopes)[:, None]
    )
    totals = jax.ops.segment_sum(pulls.reshape(len(weights), -1), groups, room)
    n_groups = jnp.sum(jax.ops.segment_sum(weights, groups, room) > 0, dtype=weights.dtype)
    return totals.T @ totals, n_groups
