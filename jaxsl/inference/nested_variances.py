"""Testing a model against a larger one that has smooths or random effects."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsl.core.fit import Fit
from jaxsl.core.status import Status
from jaxsl.inference.information import Information, information_of
from jaxsl.inference.view import view_of
from jaxsl.linalg.sparse_design import SparseDesign, in_dense_blocks
from jaxsl.models.view import View
from jaxsl.penalties.separable import Ridge
from jaxsl.runtime.precision import epsilon, inner, nan_unless, where
from jaxsl.solvers.evidence.criterion import Estimate, Hierarchy
from jaxsl.solvers.evidence.posterior import comparable_evidence

DIFFERENT_FIXED_EFFECTS = (
    "These are REML fits whose fixed effects differ, so their likelihoods are of different data "
    "and cannot be compared. Test the terms in the larger fit, with test or anova."
)


def added_variances(smaller: Fit, larger: Fit) -> tuple[int, int]:
    """How many variances the larger fit adds, and how many of those and of correlations."""
    (small_smooths, small), (large_smooths, large) = map(_variances, (smaller, larger))
    if not (small_smooths <= large_smooths and small <= large):
        raise ValueError(
            "The first fit must be a special case of the second, whose smooths and random effects "
            "include its own. To compare other models, use their aic or cross-validation."
        )
    if any(name.startswith(("increasing(", "decreasing(")) for name in large_smooths):
        raise TypeError("A monotone smooth's fit has no likelihood to compare; use summary's test.")
    added = len(large_smooths - small_smooths)
    return added + sum(len(pair) == 1 for _, pair in large - small), added + len(large - small)


def _variances(result: Fit) -> tuple[set[str], set[tuple[str, frozenset[str]]]]:
    formula = result.model.formula
    if not formula:
        return set(), set()
    groups = formula.effect_names(result._schema).items()
    pairs = {(g, frozenset((a, b))) for g, terms in groups for t in terms for a in t for b in t}
    return set(formula.smooth_names(result._schema)), pairs


def likelihood_ratio(small: Any, large: Any, n_added: int) -> tuple[Any, Any]:
    """The test's figures and statuses, and whether the fits are nested, and can be compared."""
    views = [view_of(fit, data) for fit, data, _ in (small, large)]
    prior = views[1].prior
    assert prior is not None
    is_restricted = prior.hierarchy.is_restricted
    lesser = _hierarchy(views[0], small[1], large[2], is_restricted)
    parts = lesser, (prior.hierarchy, prior.estimate)
    if parts[0][0].is_restricted != is_restricted:
        raise TypeError(
            "With a smooth the fixed effects are integrated out, and without one they are "
            "maximised over, so these likelihoods cannot be compared. Use summary's test."
        )
    few, many = (_fixed_part(view, given) for view, (given, _) in zip(views, parts, strict=True))
    n_scores = views[1].problem.rows.n_outputs - bool(views[1].loss.is_shift_invariant)
    n_fixed = n_scores * (many.basis.rank - few.basis.rank)
    df = (n_added + n_fixed + views[1].n_own - views[0].n_own).astype(views[1].x.dtype)
    ridges = jnp.concatenate([given.problem.penalty.quadratic() for given, _ in parts])
    is_spanned = _is_spanned(few, many, views[1].problem.weights)
    is_same = is_spanned & (n_fixed == 0)
    is_nested = is_spanned & (df > 0) & ~jnp.any(ridges > 0)
    # Both are large, and their difference would lose its digits if they were rounded first.
    rise = comparable_evidence(*parts)
    has_converged = views[0].status == Status.CONVERGED.value
    status = jnp.where(has_converged, views[1].status, views[0].status)
    is_comparable = is_same | (not is_restricted)
    is_sound = is_nested & is_comparable & (status == Status.CONVERGED.value)
    figures = nan_unless(is_sound, 2 * rise.clip(0)), df, jnp.full_like(df, jnp.inf)
    return (figures, (views[0].status, views[1].status, status)), (is_nested, is_comparable)


def _hierarchy(
    view: View, data: Any, method: Any, is_restricted: bool
) -> tuple[Hierarchy, Estimate]:
    """A plain fit is one with no variances."""
    if view.prior is not None:
        return view.prior.hierarchy, view.prior.estimate
    loss = view.loss
    if view.factors or view.nonlinearity is not None or view.is_held is not None:
        raise TypeError("Only a plain linear fit can be set against smooths or random effects.")
    if is_restricted and not loss.is_quadratic and (view.own or loss.has_dispersion):
        raise TypeError(
            "The smaller fit did not estimate its dispersion by REML, so the likelihoods cannot be "
            "compared. Use summary's test."
        )
    counts = data.replace(has_precisions=method.weights != "frequency").counts
    problem, own = view.problem, view.x[:0, 0]
    if view.own is not None:
        problem = problem.replace(rows=problem.rows.replace(loss=view.own.loss))
        own = view.own.coordinates
    if isinstance(problem.design, SparseDesign):
        problem = problem.replace(
            design=problem.design.take(jnp.arange(len(counts), dtype=jnp.int32))
        )
    given = Hierarchy(problem, data.total_weight, counts, own, (-1,) * len(view.x), is_restricted)
    dispersion = 2 * view.problem.value(view.x) * data.total_weight / counts.sum()
    return given, Estimate(view.x, (), own[:0], (), own, dispersion)


def _fixed_part(view: View, given: Hierarchy) -> Information:
    """Of the columns that have no variance."""
    is_fixed = jnp.array(given.blocks[int(view.has_intercept) :]) < 0
    design = given.problem.design
    centre = None if design.centre is None else design.centre * is_fixed
    design = design.replace(values=where(is_fixed[None], design.values, 0), centre=centre)
    problem = view.problem.replace(design=design, penalty=Ridge(jnp.zeros_like(view.x[:, 0])))
    return information_of(view.replace(problem=problem, own=None), "pooled")


def _is_spanned(small: Information, large: Information, weights: Array) -> Array:
    inside, columns = (
        in_dense_blocks(e.design).per_row(lambda b: b.dense()) for e in (small, large)
    )
    inside, columns = (where(weights[:, None] > 0, part, 0) for part in (inside, columns))
    weighted = weights[:, None] * columns
    gram = weighted.T @ columns + jnp.diag(~large.basis.kept)
    missed = inside - columns @ jnp.linalg.solve(gram, weighted.T @ inside)
    outside, whole = (inner(weights[:, None], part**2) for part in (missed, inside))
    return outside <= epsilon(weights) ** 0.5 * whole
