"""Measures of fit: the footer of a summary."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsl.core.model import Task
from jaxsl.inference.information import Information
from jaxsl.inference.inputs import Method
from jaxsl.inference.sandwich import Sandwich
from jaxsl.losses.cumulative import Cumulative, class_shares
from jaxsl.losses.families import Poisson
from jaxsl.models.view import View
from jaxsl.runtime.batching import repeat_while
from jaxsl.runtime.precision import epsilon, inner, nan_unless, safe_divide
from jaxsl.solvers.linear.problem import with_offset
from jaxsl.solvers.linear.rows import weighted

_MAX_LEVEL_STEPS = 100
# In a log mean or log odds, Newton's step cannot be trusted further than this.
_LONGEST_STEP = 2.0


def goodness(view: View, sandwich: Sandwich, method: Method) -> dict[str, Any]:
    information = sandwich.information
    is_gaussian = view.loss.is_quadratic
    deviance = 2 * _half_deviance(view, information)
    # R's likelihoods take the dispersion from the deviance, and not from Pearson's statistic.
    from_deviance = deviance / (sandwich.n_obs if is_gaussian else view.weight.sum())
    is_free = view.loss.has_dispersion and method.dispersion is None
    scale = from_deviance if is_free else sandwich.dispersion
    likelihood = log_likelihood(view, information, method, scale)
    if not view.loss.has_dispersion:
        # A quasi-likelihood is no likelihood.
        likelihood = nan_unless(sandwich.dispersion == 1, likelihood)
    n_coefficients = sandwich.n_parameters + view.n_absorbed
    n_parameters = n_coefficients + is_free + view.n_own
    figures = {
        "dispersion": nan_unless(jnp.array(view.loss.smooth), sandwich.dispersion),
        "deviance": deviance,
        "null_deviance": _total_squares(view) if is_gaussian else _null_deviance(view, information),
        "log_likelihood": likelihood,
        "aic": 2 * (n_parameters - likelihood),
        "bic": jnp.log(sandwich.n_obs) * n_parameters - 2 * likelihood,
        "r_squared": None,
        "noise_variance": None,
    }
    if view.prior is not None and not view.prior.smooths:
        return figures | _of_marginal_likelihood(view, sandwich)
    if sandwich.posterior is not None:
        figures["log_evidence"] = sandwich.posterior.log_evidence
    if not is_gaussian:
        return figures
    total: Any = figures["null_deviance"]
    n_constants = int(view.has_intercept)
    unexplained = deviance / total * (sandwich.n_obs - n_constants) / sandwich.df_residual
    figures["r_squared"] = 1 - deviance / total
    figures["adjusted_r_squared"] = 1 - unexplained
    figures["noise_variance"] = from_deviance
    if view.absorption:
        unabsorbed = jnp.where(view.weight > 0, view.problem.y - view.problem.offset[:, 0], 0)  # type: ignore[index]
        figures["within_r_squared"] = 1 - deviance / inner(view.weight, unabsorbed**2)
    if method.cov == "classical" and view.nonlinearity is None and view.prior is None:
        df_model = n_coefficients - n_constants
        f_statistic = (total - deviance) / df_model / sandwich.dispersion
        figures["f_statistic"] = nan_unless(df_model > epsilon(df_model) ** 0.5, f_statistic)
        figures["df_model"] = df_model
    return figures


def _of_marginal_likelihood(view: View, sandwich: Sandwich) -> dict[str, Any]:
    """As in lme4, the parameters are the fixed effects, the variances and the correlations."""
    prior: Any = view.prior
    likelihood = sandwich.posterior.log_evidence  # type: ignore[union-attr]
    widths = [width for grouping in prior.hierarchy.groupings for width in grouping.terms]
    count = sandwich.information.basis.rank.astype(likelihood.dtype) * view.x.shape[1]
    count += sum(w * (w + 1) // 2 for w in widths) + view.loss.has_dispersion + view.n_own
    return {
        "log_evidence": likelihood,
        "log_likelihood": likelihood,
        "aic": 2 * (count - likelihood),
        "bic": jnp.log(sandwich.n_obs) * count - 2 * likelihood,
        "null_deviance": None,
    }


def log_likelihood(
    view: View, information: Information, method: Method, dispersion: Array
) -> Array:
    loss = view.loss
    weight = view.weight
    if not loss.is_likelihood or method.weights == "sampling":
        return jnp.full_like(dispersion, jnp.nan)
    if loss.is_quadratic and method.weights != "frequency":
        saturated = loss.saturated(
            information.y, jnp.sign(weight), dispersion / jnp.where(weight > 0, weight, 1)
        )
    elif loss.takes_counts and method.weights == "precision":
        # A Poisson rate over an exposure is a count. No other family of counts scales so.
        is_poisson = jnp.array(isinstance(loss, Poisson))
        counts = jnp.where(weight > 0, information.y * weight, 0)
        saturated = nan_unless(is_poisson, loss.saturated(counts, jnp.sign(weight), dispersion))
    else:
        saturated = loss.saturated(information.y, weight, dispersion)
    return jnp.sum(saturated, where=weight > 0) - _half_deviance(view, information) / dispersion


def _half_deviance(view: View, information: Information) -> Array:
    return inner(view.weight, information.losses)


def _total_squares(view: View) -> Array:
    assert view.response is not None
    y = jnp.where(view.weight > 0, view.response[:, 0], 0)
    centred = y - inner(view.problem.weights, y) if view.has_intercept else y
    return inner(view.weight, centred**2)


def _null_deviance(view: View, information: Information) -> Array | None:
    """Of the intercept and the offset alone; None where that would take a fit of its own."""
    problem = view.problem
    loss = view.loss
    y = information.y
    if (
        not loss.is_likelihood
        or view.absorption
        or (view.prior is not None and view.prior.groupings)
        or view.nonlinearity is not None
        or loss.score_names
    ):
        return None
    if loss.task is Task.MULTICLASS or loss.has_cutpoints:
        if problem.offset is not None or not view.has_intercept:
            return None
        count = loss.n_classes if isinstance(loss, Cumulative) else problem.rows.n_outputs
        shares = class_shares(y, problem.weights, count)
        return -2 * view.weight.sum() * inner(shares, jnp.log(jnp.where(shares > 0, shares, 1)))
    level = loss.constant_score(y, problem.weights) if view.has_intercept else 0
    if level is None:
        return None
    scores = jnp.full((len(y), 1), level, view.x.dtype)
    if problem.offset is not None and view.has_intercept:
        scores += _best_shift(view, y, scores + problem.offset)
    return 2 * problem.rows.values(with_offset(scores, problem.offset), y, view.weight).sum()


class _Shift(NamedTuple):
    size: Array
    last_step: Array
    n_steps: Array


def _best_shift(view: View, y: Array, scores: Array) -> Array:
    """The number to add to every score, by Newton's method; NaN if that does not settle."""
    problem, y, scores = lax.stop_gradient((view.problem, y, scores))
    rows = problem.rows
    weights = problem.weights
    mean = weighted(weights, scores).sum()
    # Scores that must stay within a range, as under an inverse link, set their own unit.
    is_bounded = rows.loss.score_range is not None
    unit = jnp.abs(mean) if is_bounded else 1

    def is_moving(shift: _Shift) -> Array:
        return jnp.abs(shift.last_step) > epsilon(scores) ** 0.5 * unit

    def improve(shift: _Shift) -> _Shift:
        terms = rows.terms(scores + shift.size, y, weights)
        step = -safe_divide(terms.gradient.sum(), terms.curvature.sum())
        step = step.clip(-_LONGEST_STEP * unit, _LONGEST_STEP * unit)
        return _Shift(shift.size + step, step, shift.n_steps + 1)

    start = jnp.zeros_like(mean) if is_bounded else -weighted(weights, problem.offset).sum()  # type: ignore[arg-type]
    first = _Shift(start, jnp.full_like(start, jnp.inf), jnp.int32(0))
    end = repeat_while(lambda s: is_moving(s) & (s.n_steps < _MAX_LEVEL_STEPS), improve, first)
    return nan_unless(~is_moving(end), end.size)
