"""The sampling covariance of the coefficients: `inverse @ meat @ inverse`."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.core.model import Task
from jaxsl.core.pytree import Pytree
from jaxsl.inference.information import Information, information_of
from jaxsl.inference.inputs import Method
from jaxsl.inference.leverage import deletions, is_near_one
from jaxsl.inference.separation import informative_rows
from jaxsl.inference.view import View
from jaxsl.inputs.hyperparameters import in_domain
from jaxsl.linalg.coded_design import CodedDesign
from jaxsl.linalg.sparse_design import in_dense_blocks
from jaxsl.runtime.fallback import fallback
from jaxsl.runtime.limits import check_row_memory
from jaxsl.runtime.precision import epsilon, nan_unless, safe_divide


class Sandwich(Pytree):
    """`matrix` is in the information's coordinates. `df` is infinite for a z statistic.

    Attributes:
        apart: a root of what the rows of leverage near one add, in the problem's coordinates.
    """

    information: Information
    matrix: Array
    apart: Array | None
    dispersion: Array
    n_obs: Array
    df_residual: Array
    df: Array

    def covariance(self, rows: Array) -> Array:
        """Of linear functions of the coefficients: (m, K, m, K)."""
        functionals = self.information.functionals(rows)
        matrix = jnp.einsum("mkp,pr,nlr->mknl", functionals, self.matrix, functionals)
        if self.apart is None:
            return matrix
        root = rows @ self.apart
        return matrix + (root @ root.T)[:, None, :, None]

    def standard_errors(self, rows: Array) -> Array:
        """(m, K). Each function is scaled first, since its variance may not fit in a float."""
        functionals = self.information.functionals(rows)
        size = jax.lax.stop_gradient(jnp.abs(functionals).max(axis=2))
        unit = jnp.where(size > 0, size, 1)
        units = functionals / unit[:, :, None]
        variances = jnp.einsum("mkp,pr,mkr->mk", units, self.matrix, units)
        if self.apart is not None:
            variances += jnp.sum((rows @ self.apart / unit) ** 2, axis=1, keepdims=True)
        return size * jnp.sqrt(variances.clip(0))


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
    kept, has_errors = informative_rows(view)
    information = information_of(view, "pooled" if pooled else method.information, kept)
    n_rows = jnp.sum(weight > 0, dtype=weight.dtype)
    n_obs = weight.sum() if method.weights == "frequency" else n_rows
    n_effects, n_nested, _ = view.absorption or (0, 0, None)
    df_residual = n_obs - information.n_parameters - n_effects
    usable_df = nan_unless(df_residual > epsilon(n_obs) ** 0.5, df_residual)
    is_survey = method.weights == "sampling"

    estimates = estimates_dispersion(view, method)
    dispersion = jnp.asarray(1 if method.dispersion is None else method.dispersion, weight.dtype)
    if estimates:
        dispersion = _pearson(view, information, method) / usable_df
    df = usable_df if estimates or is_survey else jnp.full_like(n_obs, jnp.inf)
    apart = None
    if is_classical:
        meat = dispersion * information.data / weight.sum()
        if view.absorption and not estimates and method.dispersion is None:
            meat *= (n_obs - 1) / usable_df
    elif method.groups is not None:
        meat, n_groups = _cluster_meat(view, information, method.groups, method.most_groups)
        meat *= (
            n_groups / (n_groups - 1) * (1 if is_survey else (n_obs - 1) / (usable_df + n_nested))
        )
        meat = nan_unless(n_groups > 1, meat)
        df = n_groups - 1 if estimates or is_survey else df
    else:
        meat, apart = _row_meat(view, information, method)
        if method.cov == "HC1":
            meat *= n_obs / usable_df
        if method.cov == "survey":
            meat *= n_obs / (n_obs - 1)
    matrix = information.inverse @ meat @ information.inverse
    matrix = nan_unless(has_errors & in_domain(method), matrix)
    return Sandwich(information, matrix, apart, dispersion, n_obs, df_residual, df)


def estimates_dispersion(view: View, method: Method) -> bool:
    has_scale = view.loss.has_dispersion or view.loss.depends_on_residual
    return method.pearson or (has_scale and method.dispersion is None)


def _pearson(view: View, information: Information, method: Method) -> Array:
    """The sum of squared residuals over their variances, which is slope^2 / expected curvature."""
    slopes = information.slopes[:, 0]
    if view.loss.is_likelihood and method.information == "observed":
        information = information_of(view, "expected")
    return jnp.sum(view.weight * safe_divide(slopes**2, information.curvatures[:, 0, 0]))


def _row_meat(view: View, information: Information, method: Method) -> tuple[Array, Array | None]:
    # How many observations a row's one residual stands for.
    bundle = jnp.ones_like(view.weight) if method.weights == "frequency" else view.weight
    total = view.weight.sum()
    weights = view.problem.weights
    factor = weights * bundle / total
    apart = None
    if method.cov in ("HC2", "HC3"):
        spread = in_dense_blocks(information.design).per_row(
            lambda block: jnp.sum(block.matvec(information.inverse) * block.dense(), axis=1)
        )
        leverage = bundle / total * information.curvatures[:, 0, 0] * spread
        complement = jnp.where(weights > 0, 1 - leverage, 1)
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
    weights = view.problem.weights
    count = most_groups or len(weights)
    design = information.design
    work = "Cluster errors would hold {} gradients"
    shape = (count if isinstance(design, CodedDesign) else len(weights), len(information.data))
    check_row_memory(work, shape, view.problem.design.values, 'use cov="HC1"', copies=2)
    totals = design.group_totals(weights[:, None] * information.slopes, groups, count)
    totals = totals.reshape(count, -1)
    n_groups = jnp.sum(jax.ops.segment_sum(weights, groups, count) > 0, dtype=weights.dtype)
    return totals.T @ totals, n_groups
