"""A pipeline's linear or ordinal model, under its formula's smooths and random effects."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxsl.core.dataset import Dataset
from jaxsl.core.model import Model, Solution
from jaxsl.features.latent import Latent
from jaxsl.losses.unknowns import coordinates_of, unknowns
from jaxsl.models.hierarchical import fit_hierarchy, layout_of, ridge_of
from jaxsl.models.linear import Linear
from jaxsl.models.ordinal import OrdinalRegression
from jaxsl.models.variances import RandomEffects, Variances
from jaxsl.models.view import Prior, View
from jaxsl.penalties.separable import Ridge
from jaxsl.solvers.evidence.criterion import Estimate
from jaxsl.solvers.linear.problem import with_offset


def fit_mixed(
    model: Model, data: Dataset, latent: Latent, to_user: dict[str, Array]
) -> tuple[Solution, Variances]:
    """`to_user` takes each grouping's effects to those of its columns as they were given."""
    solution, estimate, layout = fit_hierarchy(_linear(model, data), data, latent)
    if isinstance(model, OrdinalRegression):
        solution = model.from_solution(solution, data, is_penalised=True)
    groupings = {
        name: RandomEffects(effects, root * jnp.sqrt(estimate.dispersion), to_user[name])
        for name, effects, root in zip(layout.order, estimate.effects, estimate.roots, strict=True)
    }
    scales = estimate.scales[: len(latent.smooths)]
    return solution, Variances(scales, groupings, estimate.dispersion)


def mixed_view(
    model: Any, params: Any, state: Any, data: Dataset, latent: Latent, variances: Variances
) -> View:
    """It has the random effects in its offset, and the smooths' priors in its ridge."""
    linear = _linear(model, data)
    if isinstance(model, OrdinalRegression):
        params, state = model.as_linear(params, state), state and state.anchor
    own = coordinates_of(linear.loss, params.own, data.X.dtype) if unknowns(linear.loss) else None
    hierarchy, plain, order = layout_of(linear, data, latent, own)
    view = plain.view(params, state, data)
    random = [variances.groupings[name] for name in order]
    estimate = Estimate(
        view.x,
        tuple(each._effects for each in random),
        variances.scales,
        tuple(each._root / jnp.sqrt(variances.dispersion) for each in random),
        hierarchy.own,
        variances.dispersion,
    )
    offset = view.problem.offset
    for grouping, effects in zip(hierarchy.groupings, estimate.effects, strict=True):
        others = (0, 0), (0, view.x.shape[1] - 1)
        offset = with_offset(jnp.pad(grouping.times(effects)[:, None], others), offset)
    penalty = Ridge(ridge_of(hierarchy, variances.scales))
    return view.replace(
        problem=view.problem.replace(offset=offset, penalty=penalty),
        has_same_objective=False,
        prior=Prior(
            hierarchy,
            estimate,
            tuple(order),
            tuple(tuple(s.columns.tolist()) for s in latent.smooths),
        ),
    )


def _linear(model: Any, data: Dataset) -> Linear:
    return model.linear(data.n_classes or 0) if isinstance(model, OrdinalRegression) else model
