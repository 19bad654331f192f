"""A linear model with an unpenalised effect for each level of some factors.

Least squares on what the factors leave of X and y has the same slopes (Frisch, Waugh and Lovell).
A GLM fits the slopes and the effects together, on columns from which the factors have been taken.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsl.core.dataset import Dataset
from jaxsl.core.model import Model, Solution, Task
from jaxsl.core.status import Info, Status, first_status
from jaxsl.linalg.coded import CodedMatrix, Factor
from jaxsl.linalg.coded_design import CodedDesign
from jaxsl.linalg.design import Design
from jaxsl.linalg.within import within
from jaxsl.losses.unknowns import require_known
from jaxsl.models.linear import Linear
from jaxsl.models.linear_fitting import ENDLESS, solve
from jaxsl.runtime.batching import repeat_while
from jaxsl.runtime.precision import inner, nan_unless
from jaxsl.solvers.auto import Auto
from jaxsl.solvers.implicit import solve_differentiably
from jaxsl.solvers.linear.problem import LinearProblem
from jaxsl.solvers.newton.checks import can_separate, stalled_if

# With T trials for each effect, a binary model's slopes are too large by about 1 / (T - 1).
LEAST_TRIALS = 8


class Absorbed(NamedTuple):
    """Each factor's effects, of weighted mean zero, and how many groups have no finite one."""

    solution: Solution
    effects: tuple[Array, ...]
    n_set_aside: Array


class Limits(NamedTuple):
    """The rows that are kept, and for each level 0, or the effect that fits all its rows."""

    is_kept: Array
    effects: tuple[Array, ...]
    has_changed: Array


def require_absorbing(model: Model) -> None:
    is_linear = isinstance(model, Linear) and type(model).fit is Linear.fit
    loss: Any = model.loss if is_linear else None  # type: ignore[attr-defined]
    if not is_linear or not loss.is_likelihood or model.task is Task.MULTICLASS or loss.score_names:
        raise TypeError(
            "Factors after | are absorbed by least squares and the GLMs with one score a row. For "
            "any other model, put them before the bar."
        )
    require_known(loss, "A fit with absorbed factors")
    model.require_separable("A fit with absorbed factors")  # type: ignore[attr-defined]
    solver = model.solver  # type: ignore[attr-defined]
    if solver is not None and (type(solver) is not Auto or solver.history):
        raise TypeError("Absorbed factors need the default solver, without a history.")


def has_biased_slopes(model: Any) -> bool:
    """Whether an effect for each of many small groups inflates them, as in any binary model."""
    return model.task is Task.BINARY or model.loss.takes_shares


def fit_absorbed(model: Linear, data: Dataset, factors: Sequence[Factor]) -> Absorbed:
    model = model.replace(fit_intercept=True)
    problem = model.problem(data)
    if problem.rows.score_shape:
        raise ValueError("Absorbed factors take one response; vmap over the columns of y.")
    factors = tuple(factor.finite() for factor in factors)
    limits = endless_groups(problem, factors)
    kept = jnp.where(limits.is_kept, problem.weights, 0)
    share = kept.sum()

    # The rows that are set aside have no loss, but they count in the mean.
    n_own = problem.design.n_columns
    n_effects = sum(factor.width for factor in factors)
    design = _beside(problem.design.replace(intercept=False).dense(), factors)
    joint = problem.replace(
        design=design,
        weights=kept / share,
        penalty=problem.penalty.map(lambda part: jnp.pad(part / share, (0, n_effects))),
    )
    x, info = solve_differentiably(_solve, (model, problem.design.centre), joint, None)
    if has_biased_slopes(model):
        n_levels = sum(jnp.sum(f.totals(kept[:, None])[1:] > 0, dtype=kept.dtype) for f in factors)
        n_trials = jnp.sum(jnp.maximum(data.row_weights, 1), where=kept > 0)
        is_too_small = n_trials < LEAST_TRIALS * (n_levels - len(factors) + 1)
        x = nan_unless(~is_too_small, x)
        status = first_status((is_too_small, Status.INVALID_INPUT), otherwise=info.status)
        info = info.replace(status=status)

    own = x[:n_own]
    effects = []
    for factor, span, limit in zip(factors, design.values.spans, limits.effects, strict=True):
        weight = factor.totals(joint.weights[:, None])[1:, 0]
        effect = x[1:][span, 0]
        mean = inner(weight, effect)
        own = own.at[0].add(mean)
        effects.append(jnp.where(weight > 0, effect - mean, limit))
    info = info.replace(objective=share * info.objective)
    n_set_aside = sum(jnp.sum(limit != 0, dtype=jnp.int32) for limit in limits.effects)
    return Absorbed(model.solution(problem, data, own, info), tuple(effects), n_set_aside)  # type: ignore[arg-type]


def endless_groups(problem: LinearProblem, factors: Sequence[Factor]) -> Limits:
    """Set aside each group whose rows all gain from one endless move, as zero counts do.

    That can leave another factor's group with only such rows, so it goes on until none is left.
    """
    dtype = problem.design.dtype
    is_live = problem.weights > 0
    start = Limits(is_live, tuple(jnp.zeros(f.width, dtype) for f in factors), jnp.array(True))
    if not can_separate(problem):
        return start
    signs = jnp.array([-1, 1], dtype)

    def resists(sign: Array) -> Array:
        margins = problem.rows.margins(jnp.full((len(is_live), 1), sign), problem.y)
        return jnp.any(margins < 0, axis=1)  # type: ignore[operator]

    resistance = lax.stop_gradient(jax.vmap(resists, out_axes=1)(signs))

    def sweep(last: Limits) -> Limits:
        is_kept = last.is_kept
        effects = list(last.effects)
        for place, factor in enumerate(factors):
            is_held = factor.totals((resistance & is_kept[:, None]).astype(dtype))[1:] > 0
            moves = jnp.where(is_held.any(axis=1), (~is_held).astype(dtype) @ signs, 0)
            is_kept &= factor.times(moves[:, None])[:, 0] == 0
            # A group that went earlier may share rows with these, and must outweigh them.
            effects = [e + ENDLESS * moves.any() * jnp.sign(e) for e in effects]
            effects[place] += ENDLESS * moves
        return Limits(is_kept, tuple(effects), jnp.any(is_kept != last.is_kept))

    return repeat_while(lambda last: last.has_changed, sweep, start)


def _beside(columns: Array, factors: tuple[Factor, ...]) -> CodedDesign:
    starts = np.cumsum([columns.shape[1], *(factor.width for factor in factors[:-1])])
    matrix = CodedMatrix(columns, factors, tuple(starts.tolist()), is_redundant=True)
    return CodedDesign(matrix, intercept=True)


def _solve(given: tuple[Linear, Array], joint: LinearProblem, _: None) -> tuple[Array, Info]:
    model, centre = given
    matrix: Any = joint.design.values
    n_slopes = matrix.filled.shape[1]
    if joint.rows.loss.is_quadratic:
        y = joint.y[:, None] - (0 if joint.offset is None else joint.offset)
        both = jnp.hstack([matrix.filled, jnp.where(joint.weights[:, None] > 0, y, 0)])
        parts = within(both, joint.weights, matrix.factors, n_slopes, centre)
        reduced = joint.replace(
            design=Design(parts.residuals[:, :-1], intercept=True),
            y=parts.residuals[:, -1],
            offset=None,
            penalty=joint.penalty.map(lambda part: part[: 1 + n_slopes]),
        )
        x, info = solve(model, reduced, None)
        explained = jnp.vstack(parts.effects)
        x = jnp.vstack([x, explained[:, -1:]])
    else:
        parts = within(matrix.filled, joint.weights, matrix.factors, None, centre)
        x, info = solve(model, joint.replace(design=_beside(parts.residuals, matrix.factors)), None)
        explained = jnp.vstack(parts.effects)
    x = x.at[1 + n_slopes :].add(-explained[:, :n_slopes] @ x[1 : 1 + n_slopes])
    return x, stalled_if(~parts.has_converged, info)
