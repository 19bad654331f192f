"""Testing a model against a larger one that contains it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.dataset import Dataset
from jaxsl.core.fit import Fit
from jaxsl.core.padding import padded
from jaxsl.core.status import Status, first_status
from jaxsl.inference.absorbed import without_factors
from jaxsl.inference.distribution import wald
from jaxsl.inference.information import Information, information_of
from jaxsl.inference.inputs import (
    Method,
    describe_method,
    needs_fallback,
    prepare_training_rows,
    require_one_response,
    require_own_rows,
)
from jaxsl.inference.joint_table import Tests
from jaxsl.inference.likelihood_ratio import rise_in_loss
from jaxsl.inference.sandwich import Sandwich, sandwich_of
from jaxsl.inference.view import served_model, view_of
from jaxsl.inputs.queries import require_fit
from jaxsl.inputs.sharded import on_host
from jaxsl.linalg.sparse_design import curvature_gram, in_dense_blocks
from jaxsl.losses.base import Loss
from jaxsl.losses.families import NegativeBinomial, Poisson
from jaxsl.losses.inflated import ZeroInflated
from jaxsl.losses.regression import Squared
from jaxsl.losses.unknowns import unknowns
from jaxsl.models.firth import FirthRegression
from jaxsl.models.view import View
from jaxsl.reports.text import describe
from jaxsl.runtime.batching import over_batch
from jaxsl.runtime.compiling import compiled_with
from jaxsl.runtime.fallback import fallbacks_on_demand, with_fallbacks
from jaxsl.runtime.precision import epsilon, inner, nan_unless
from jaxsl.runtime.tracing import is_traced
from jaxsl.solvers.linear.rows import weighted

Training = tuple[Fit, Dataset, Method]

_NOT_NESTED = (
    "The first fit must be a special case of the second, with fewer parameters and no penalty on "
    "either. To compare other models, use their aic or cross-validation."
)


def compare(smaller: Fit, larger: Fit, X: Any, y: Any = None, **options: Any) -> Tests:
    r"""Test a fit against a larger one that contains it, by their likelihood ratio.

    $$
    \chi^2 = 2 (\log L_1 - \log L_0)
    $$

    The degrees of freedom are the parameters that the larger model adds. Where the dispersion is
    estimated, it is the F test of the fall in deviance. With a robust `cov`, a loss that is no
    likelihood, or Firth's correction, it is Wald's test of what the larger model adds.

    A Poisson fit may be set against a negative binomial that estimates `alpha`. The p-value then
    allows for `alpha = 0` being the edge of its range.

    With smooths or random effects it is the ratio of the marginal likelihoods, with the same
    allowance for a variance. REML fits, which least squares and smooths give, must have the same
    fixed effects.

    Args:
        smaller: An unpenalised fit that is a special case of `larger`.
        larger: An unpenalised fit to the same rows.
        X: A data frame that has the columns of both, or a tuple of each one's own X. Of one array,
            the smaller fit takes the first columns.
        y: The responses or labels that both were fitted to, unless the fit keeps their name.
        **options: Those of `summary`, such as `sample_weight=` and `cov=`.

    Returns:
        A `Tests`, with one `statistic`, `df`, `df_denominator` and `p_value`.

    Raises:
        ValueError: If the first fit is no special case of the second, or either has a penalty.

    Examples:
        Does a square improve on a straight line?

        >>> import jaxsl as sl, numpy as np
        >>> x, y = np.arange(6.0), [9, 4, 2, 1, 3, 10]
        >>> X = np.column_stack([x, x**2])
        >>> line = sl.fit(sl.LinearRegression(), X[:, :1], y)
        >>> curve = sl.fit(sl.LinearRegression(), X, y)
        >>> found = sl.inference.compare(line, curve, X, y)
        >>> print(f"F = {found.statistic:.0f} on {found.df:.0f} df, p = {found.p_value:.3f}")
        F = 100 on 1 df, p = 0.002

    References:
        Self and Liang (1987), "Asymptotic properties of maximum likelihood estimators and
        likelihood ratio tests under nonstandard conditions", *Journal of the American Statistical
        Association*.
    """
    require_fit(smaller)
    require_fit(larger)
    batch = larger.info.status.shape
    if smaller.info.status.shape != batch:
        raise ValueError(f"The batches differ in shape: {smaller.info.status.shape} and {batch}.")
    is_at_edge = _adds_dispersion(smaller, larger)
    own_rows = _rows_of_each(smaller, X)
    is_mixed = any(fit.model.is_mixed for fit in (smaller, larger))

    def for_one(fits: tuple[Fit, Fit]) -> Tests:
        pairs = zip(fits, own_rows, strict=True)
        small, large = (prepare_training_rows(fit, rows, y, **options) for fit, rows in pairs)
        require_one_response("compare", large[1])
        _require_same_rows(small[1].weight, large[1].weight)
        if is_mixed:
            return _by_evidence(fits, small, large, is_at_edge)
        by_ratio = _has_likelihood_ratio(fits[1], large[2])
        figures, statuses, is_nested = fallbacks_on_demand(_compare, small, large, by_ratio)
        for fit, status in zip(fits, statuses, strict=False):
            require_own_rows(fit, status)
        _require(is_nested, _NOT_NESTED)
        kind = "Test of the fall in deviance" if by_ratio else "Wald test of the larger model"
        text = describe_method(fits[1], *large[1:])
        statistic, df, denominator = figures
        return Tests(statistic, df, denominator, statuses[2], None, kind, text, is_at_edge)

    larger._require_precision()
    return over_batch(for_one, len(batch))((smaller, larger))


def _by_evidence(fits: Any, small: Training, large: Training, is_at_edge: bool) -> Tests:
    from jaxsl.inference import nested_variances  # It imports the solvers.

    n_variances, n_added = nested_variances.added_variances(*fits)
    with with_fallbacks():
        (figures, statuses), (is_nested, is_comparable) = _ratio(small, large, n_added)
    for fit, status in zip(fits, statuses, strict=False):
        require_own_rows(fit, status)
    _require(is_comparable, nested_variances.DIFFERENT_FIXED_EFFECTS)
    _require(is_nested, _NOT_NESTED)
    title, text = "Test of the marginal likelihoods", describe_method(fits[1], *large[1:])
    return Tests(*figures, statuses[2], None, title, text, is_at_edge or n_variances > 0)  # type: ignore[call-arg]


@padded()
@compiled_with("n_added")
def _ratio(small: Training, large: Training, n_added: int) -> Any:
    from jaxsl.inference.nested_variances import likelihood_ratio

    return likelihood_ratio(small, large, n_added)


def _require(holds: Any, message: str) -> None:
    if not is_traced(holds) and not holds:
        raise ValueError(message)


def _require_same_rows(*weights: Any) -> None:
    if is_traced(weights):
        return
    small, large = (True if own is None else np.asarray(on_host(own)) > 0 for own in weights)
    if np.any(small != large):
        raise ValueError(
            'The fits are to different rows, as when missing="drop" finds gaps in a column that '
            "only one uses. Drop those rows from the table, and fit both again."
        )


def _rows_of_each(smaller: Fit, X: Any) -> tuple[Any, Any]:
    if isinstance(X, tuple) and len(X) == 2 and np.ndim(X[0]) > 1:
        return X
    if isinstance(X, np.ndarray | Array) and X.ndim == 2 and smaller._schema is None:
        return X[:, : len(smaller._inputs())], X
    return X, X


def _loss_of(result: Fit) -> Any:
    """For an ordinal regression, its link."""
    model = served_model(result.model)
    return getattr(model, "link", None) or getattr(model, "loss", Squared())


def _adds_dispersion(smaller: Fit, larger: Fit) -> bool:
    """Whether a negative binomial is set against its limit. Other losses must be of one kind."""
    small, large = map(_loss_of, (smaller, larger))
    if isinstance(small, ZeroInflated) and isinstance(large, ZeroInflated):
        small = small.count
        large = large.count
    if isinstance(small, Poisson) and isinstance(large, NegativeBinomial) and unknowns(large):
        return True
    kinds = [
        (type(loss), getattr(loss, "link", None)) if isinstance(loss, Loss) else loss
        for loss in (small, large)
    ]
    if kinds[0] != kinds[1]:
        raise TypeError(
            f"{describe(small)} is no special case of {describe(large)} that this test serves; "
            "compare their aic."
        )
    return False


def _has_likelihood_ratio(result: Fit, method: Method) -> bool:
    loss = _loss_of(result)
    is_likelihood = isinstance(loss, str) or loss.is_likelihood
    is_firth = isinstance(served_model(result.model), FirthRegression)
    return method.cov == "classical" and is_likelihood and not is_firth


@padded()
@compiled_with("by_ratio")
def _compare(small: Training, large: Training, by_ratio: bool) -> tuple[Any, Array]:
    method = large[2]
    wholes = [view_of(fit, data) for fit, data, _ in (small, large)]
    views = [without_factors(view, method) for view in wholes]
    sandwiches = [sandwich_of(view, method) for view in views]
    sandwich = sandwiches[1]
    counts = [_count(view, each) for view, each in zip(views, sandwiches, strict=True)]
    df = jnp.round(counts[1] - counts[0])
    is_nested = (df > 0) & _have_one_loss(*wholes)
    is_nested &= ~jnp.any(jnp.concatenate([view.problem.penalty.quadratic() for view in views]) > 0)

    is_plain = not any(view.absorption or view.nonlinearity is not None for view in views)
    if is_plain:
        # Separation takes columns out of the information, and not out of the model.
        information = information_of(views[1], "pooled") if by_ratio else sandwich.information
        gap, is_spanned = _gap(views[0], views[1], information)
        is_nested &= is_spanned
    if by_ratio:
        statistic = 2 * rise_in_loss(*wholes).clip(0) / sandwich.dispersion
    elif is_plain and views[0].n_own == views[1].n_own:
        statistic = _wald_of_addition(gap, sandwiches[0].information, views[1], sandwich)
    else:
        raise TypeError(
            "These models can be compared only by their likelihoods, with classical errors; for "
            "other errors, use test on the larger one."
        )
    denominator = sandwich.distribution.df
    statistic = sandwich.distribution.test_statistic(statistic, df)
    has_converged = views[0].status == Status.CONVERGED.value
    status = jnp.where(has_converged, views[1].status, views[0].status)
    # A separated fit's likelihood has a limit, which it is at if its other errors could be found.
    has_limit = [by_ratio & jnp.isfinite(each.distribution.matrix).all() for each in sandwiches]
    is_sound = (status == Status.CONVERGED.value) | (has_limit[0] & has_limit[1])
    statistic = nan_unless(is_nested & is_sound, statistic)
    is_nested |= ~is_sound | jnp.isnan(df)
    statuses = (
        views[0].status,
        views[1].status,
        first_status((~is_nested, Status.INVALID_INPUT), otherwise=status),
    )
    return ((statistic, df, denominator), statuses, is_nested), needs_fallback(views[1], statistic)


def _count(view: View, sandwich: Sandwich) -> Array:
    """The parameters, in a way that rows set aside by an absorbed factor do not upset."""
    count = sandwich.n_parameters + view.n_own
    if view.absorption is None:
        return count
    return count + view.absorption.n_effects + view.absorption.set_aside[0]


def _have_one_loss(small: View, large: View) -> Array:
    """Whether any numbers that both losses hold fixed are the same."""
    is_fixed = large.own is None and not large.loss.has_robust_scale
    pairs = zip(*(jax.tree.leaves(view.loss) for view in (small, large)), strict=False)
    return jnp.array([jnp.all(a == b) for a, b in pairs if is_fixed], bool).all()


def _gap(small: View, large: View, information: Information) -> tuple[Array, Array]:
    """The change in whitened coefficients between the fits, and whether it gives all the change."""

    def comparable(view: View) -> Array:
        scores, y = view.usable_rows()
        # Each may have centred y differently, which leaves the residuals as they are.
        return scores - y[:, None] if large.loss.depends_on_residual else scores

    weights = large.problem.weights[:, None]
    scores = jnp.where(weights > 0, comparable(large), 0)
    change = jnp.where(weights > 0, scores - comparable(small), 0) @ information.coordinates.free
    gap = _regressed(change, large, information)
    design = information.design.replace(basis=None)
    fitted = design.per_row(lambda block: block.matvec(information.basis.whitener @ gap))
    miss = inner(weights, jnp.where(weights > 0, change - fitted, 0) ** 2)
    eps = epsilon(miss)
    return gap, miss <= eps**0.5 * inner(weights, change**2) + eps * inner(weights, scores**2)


def _regressed(columns: Array, view: View, information: Information) -> Array:
    """Their least-squares coefficients on the view's whitened design."""
    weights = view.problem.weights
    dropped = jnp.diag(~information.basis.kept).astype(weights.dtype)
    gram = curvature_gram(information.design, weights[:, None, None]) + dropped
    return jnp.linalg.solve(gram, information.total(weighted(weights, columns)))


def _wald_of_addition(gap: Array, small: Information, view: View, sandwich: Sandwich) -> Array:
    """Along the directions that the larger model has and the smaller lacks."""
    basis = sandwich.information.basis
    columns = in_dense_blocks(small.design).per_row(lambda block: block.dense())
    dropped = jnp.diag(~basis.kept).astype(gap.dtype)
    spanned = jnp.hstack([_regressed(columns, view, sandwich.information), dropped])
    vectors, lengths, _ = jnp.linalg.svd(jax.lax.stop_gradient(spanned), full_matrices=False)
    is_added = jnp.repeat(lengths < epsilon(gap) ** 0.5 * lengths[0], gap.shape[1])
    directions = is_added[:, None] * jnp.kron(vectors.T, jnp.eye(gap.shape[1], dtype=gap.dtype))

    distribution = sandwich.distribution
    covariance = distribution.matrix[: gap.size, : gap.size]
    if distribution.apart is not None:
        root = basis.to_white(distribution.apart)
        covariance += root @ root.T
    covariance = directions @ covariance @ directions.T + jnp.diag(~is_added).astype(gap.dtype)
    return wald(directions @ gap.ravel(), jnp.eye(gap.size, dtype=gap.dtype), covariance)
