"""Fitting a linear model whose penalties choose their own strength.

Those are `l2="evidence"`, and a formula's smooths and random effects.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.model import Solution, Task
from jaxsl.core.status import Status, first_status
from jaxsl.features.latent import Latent
from jaxsl.linalg.arrowhead import Grouping
from jaxsl.linalg.sparse import SparseColumns
from jaxsl.losses.unknowns import unknowns, values_at
from jaxsl.models.linear import JointParams, Linear
from jaxsl.penalties.evidence import blocks_of, found, given_part, is_chosen
from jaxsl.penalties.separable import Ridge
from jaxsl.runtime.limits import check_row_memory
from jaxsl.runtime.precision import nan_unless, where
from jaxsl.solvers.evidence.criterion import Estimate, Hierarchy
from jaxsl.solvers.evidence.fitting import maximise_evidence
from jaxsl.solvers.newton.profile import JointProblem

# A variance of zero is reported as a ridge this many times the columns' own curvature.
_ENDLESS_RIDGE = 1e12


class Layout(NamedTuple):
    """A `Hierarchy`, and what it is made of.

    Attributes:
        model: the plain one, with only the ridge that was given.
        order: the names of its groupings.
    """

    hierarchy: Hierarchy
    model: Linear
    order: list[str]


def fit_hierarchy(
    model: Linear, data: Dataset, latent: Latent
) -> tuple[Solution, Estimate, Layout]:
    """The estimate's first scales are those of the smooths."""
    layout = layout_of(
        model, data, latent, model._first_guess(data) if unknowns(model.loss) else None
    )
    hierarchy = layout.hierarchy
    is_known = jnp.array([_is_identified(each, hierarchy) for each in hierarchy.groupings]).all()
    problem = hierarchy.problem.replace(valid=data.valid & is_known)
    estimate, info = maximise_evidence(hierarchy.replace(problem=problem))
    status = first_status((~is_known, Status.INVALID_INPUT), otherwise=info.status)
    params, info, anchor = layout.model.solution(
        problem, data, estimate.x, info.replace(status=status)
    )
    if unknowns(model.loss):
        params = JointParams(params.coef, params.intercept, values_at(model.loss, estimate.own))
    if is_chosen(model.l2):
        first = int(model.fit_intercept)
        blocks = np.array(hierarchy.blocks[first:], int) - len(latent.smooths)
        ridge = ridge_of(hierarchy, estimate.scales)[first:]
        anchor = anchor.replace(l2=found(model.l2, model.features(data), blocks, ridge))
    return Solution(nan_unless(is_known, params), info, anchor), estimate, layout


def fit_by_evidence(model: Linear, data: Dataset) -> Solution:
    """It reports the objective of the plain ridge that it has become."""
    (params, info, anchor), estimate, (hierarchy, *_) = fit_hierarchy(model, data, Latent((), {}))
    problem = hierarchy.problem.replace(penalty=Ridge(ridge_of(hierarchy, estimate.scales)))
    if unknowns(model.loss):
        problem = problem.replace(rows=JointProblem(problem).likelihood_at(estimate.own))
    return Solution(params, info.replace(objective=problem.objective(estimate.x)), anchor)


def layout_of(model: Linear, data: Dataset, latent: Latent, own: Array | None) -> Layout:
    _require_served(model, data, latent)
    features = model.features(data)
    blocks, is_plain = blocks_of(model.l2, features), np.ones(features.count, bool)
    for smooth in latent.smooths:
        is_plain[smooth.columns] = False
    blocks[~is_plain] = -1
    blocks[blocks >= 0] = np.unique(blocks[blocks >= 0], return_inverse=True)[1] + len(
        latent.smooths
    )
    for number, smooth in enumerate(latent.smooths):
        blocks[smooth.columns[:-1]] = number
    plain = model.replace(l2=features.spread("l2", given_part(model.l2)) * is_plain)

    X = data.X
    if isinstance(X, SparseColumns):
        remedy = "use fewer columns, or make a large factor a random effect"
        check_row_memory("Estimating variances would write out {} numbers", X.shape, X, remedy)
        X = _written_out(X)
    problem = plain.problem(data.replace(X=X))
    first = int(model.fit_intercept)
    constraints = latent.constraints(features.count)
    order = sorted(latent.groupings, key=lambda name: latent.groupings[name].size)
    hierarchy = Hierarchy(
        problem,
        data.total_weight,
        data.counts,
        jnp.zeros(0, X.dtype) if own is None else own,
        (-1,) * first + tuple(blocks.tolist()),
        bool(latent.smooths or model.loss.is_quadratic or not order),
        tuple(latent.groupings[name] for name in order),
        None if constraints is None else jnp.pad(constraints, ((0, 0), (first, 0))),
    )
    return Layout(hierarchy, plain, order)


def ridge_of(hierarchy: Hierarchy, scales: Array) -> Array:
    """For each column of the design, the `l2` that its prior amounts to."""
    problem, blocks = hierarchy.problem, np.array(hierarchy.blocks, int)
    squares = problem.design.absolute_moment(problem.weights[:, None], 2)[:, 0]
    shared = jnp.zeros(len(scales) + 1, scales.dtype).at[blocks].max(squares)
    largest = (_ENDLESS_RIDGE * where(shared > 0, shared, 1)).clip(max=1e30)
    variances = jnp.concatenate([scales, jnp.ones(1, scales.dtype)]) ** 2 * hierarchy.total
    chosen = 1 / jnp.maximum(variances, 1 / largest)
    return where(blocks >= 0, chosen[blocks], problem.penalty.quadratic())


def _written_out(X: Any) -> Any:
    return Columns(X.values.take(jnp.arange(X.shape[0], dtype=jnp.int32)), X.origin)


def _is_identified(grouping: Grouping, hierarchy: Hierarchy) -> Array:
    """A variance needs two levels, and beside a dispersion it needs more rows than effects."""
    counts = hierarchy.counts
    n_seen = jnp.zeros(grouping.n_levels, bool).at[grouping.codes].max(counts > 0).sum()
    n_effects = n_seen.astype(counts.dtype) * max(grouping.terms)
    return (n_seen > 1) & (
        (n_effects < counts.sum()) | (not hierarchy.problem.rows.loss.is_quadratic)
    )


def _require_served(model: Linear, data: Dataset, latent: Latent) -> None:
    loss = model.loss
    what = 'Smooths, random effects and l2="evidence"'
    is_users = not type(loss).__module__.startswith("jaxsl.") or hasattr(loss, "function")
    if (
        not (loss.smooth and (loss.is_likelihood or is_users))
        or getattr(loss, "smoothing", None) is not None
    ):
        raise TypeError(
            f"{what} need a likelihood, and this {type(loss).__name__} is none. Use spline() or a "
            "number for l2, and choose it by cross-validation."
        )
    if model.l1 is not None or model.penalty is not None or model.solver is not None:
        raise TypeError(f"{what} go with l2 alone, and with no l1, penalty or solver.")
    if model.task is Task.REGRESSION and data.y.ndim > 1:
        raise ValueError(f"{what} take one response; vmap over the columns of y.")
    is_monotone = any(smooth.rises is not None for smooth in latent.smooths)
    if model.task is Task.MULTICLASS and (latent.groupings or is_monotone):
        raise TypeError("Random effects and monotone smooths need one score, and a softmax has K.")
