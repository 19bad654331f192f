"""A fit as inference sees it: the minimiser of a loss on some well-scaled columns."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.core.dataset import Columns, Dataset, add_offset, replace_rows
from jaxsl.core.fit import Fit
from jaxsl.core.model import Model, Task
from jaxsl.core.modules import ravel_trained
from jaxsl.core.pytree import Pytree, static
from jaxsl.core.status import Status, first_status
from jaxsl.linalg.coded import CodedColumns, Factor
from jaxsl.linalg.design import Design
from jaxsl.linalg.doubled import Doubled
from jaxsl.losses.base import Loss
from jaxsl.losses.cumulative import Cumulative
from jaxsl.losses.families import NegativeBinomial
from jaxsl.losses.piecewise import Absolute, Quantile
from jaxsl.losses.regression import Squared
from jaxsl.losses.unknowns import coordinates_of, fitted_loss, unknowns
from jaxsl.models.differentiable import Differentiable
from jaxsl.models.firth import FirthRegression
from jaxsl.models.linear import Linear
from jaxsl.models.ordinal import OrdinalRegression
from jaxsl.models.pipeline import Pipeline, innermost
from jaxsl.models.polynomial import PolynomialRegression, exact_response
from jaxsl.runtime.limits import check_matrix_memory, check_row_memory
from jaxsl.runtime.precision import epsilon, inner
from jaxsl.runtime.shards import row_at
from jaxsl.solvers.glm.problem import LinearProblem
from jaxsl.solvers.glm.rows import RowLoss

T = TypeVar("T")


class Absorption(NamedTuple):
    """What absorbed factors have used up.

    Attributes:
        n_effects: their degrees of freedom, the intercept's among them.
        n_nested: those of the factors that are nested in the clusters.
        set_aside: the counts of groups and of rows that say nothing about the slopes.
    """

    n_effects: Array
    n_nested: Array
    set_aside: Array


class Own(NamedTuple):
    """A loss with None for each parameter that was estimated, and the estimates' coordinates."""

    loss: Loss
    coordinates: Array


class View(Pytree):
    """A linear problem at its minimum `x`. Arrays that end in K have an entry for each score.

    Attributes:
        coef: the user's coefficients, the intercept first: (columns, K).
        to_user: the matrix that turns a change in `x` into a change in `coef`.
        response: for a regression, y less any offset, up to a constant if there is an intercept.
        centre: the row that a linear model's columns are measured from.
        status: the fit's, or INVALID_INPUT if these are not the rows that it was fitted to.
        factors: absorbed ones, with their effects in the offset. They give way to `absorption`.
        own: the loss's own parameters, at which `problem` holds it.
        bend: for the user's own function, which is linearised, what its curvature adds to the
            Hessian.
        jacobian: the slopes of its scores, (n, K, parameters), if a row has several.
    """

    problem: LinearProblem
    x: Array
    coef: Array
    to_user: Array
    weight: Array
    response: Array | None
    centre: Columns | None
    status: Array
    has_intercept: bool = static()
    factors: tuple[Factor, ...] = ()
    absorption: Absorption | None = None
    own: Own | None = None
    bend: Array | None = None
    jacobian: Array | None = None

    @property
    def loss(self) -> Loss:
        return self.problem.rows.loss

    @property
    def n_own(self) -> int:
        return 0 if self.own is None else len(self.own.coordinates)

    @property
    def n_absorbed(self) -> Array | int:
        return self.absorption.n_effects if self.absorption else 0

    @property
    def has_one_score(self) -> bool:
        """And one residual. A negative binomial's dispersion is orthogonal to its mean."""
        is_plain = self.own is None or isinstance(self.loss, NegativeBinomial)
        return (
            is_plain and self.problem.rows.n_outputs == 1 and not isinstance(self.loss, Cumulative)
        )

    @property
    def has_expected_information(self) -> bool:
        return self.has_one_score or self.loss.task is Task.MULTICLASS

    def usable_rows(self) -> tuple[Array, Array]:
        return self.problem.usable_rows(self.x)

    def with_one_score(self, what: str) -> Self:
        """With any dispersion held at its estimate."""
        if not self.has_one_score:
            raise ValueError(
                f"{what} need one score a row, and a loss with no cutpoints or other parameters "
                "of its own."
            )
        return self.replace(own=None)

    def per_output(self, function: Callable[[Self], T]) -> T:
        """The outputs of a regression are separate fits: map over them, and put their axis last."""
        problem = self.problem
        if self.loss.task is not Task.REGRESSION or problem.y.ndim == 1:
            return function(self)

        def one(x: Array, coef: Array, y: Array, offset: Any, response: Any) -> T:
            x, coef, offset, response = jax.tree.map(
                lambda a: a[:, None], (x, coef, offset, response)
            )
            rows = problem.rows.replace(score_shape=())
            single = problem.replace(rows=rows, y=y, offset=offset, centring=None)
            return function(self.replace(problem=single, x=x, coef=coef, response=response))

        return jax.vmap(one, -1, -1)(self.x, self.coef, problem.y, problem.offset, self.response)


def served_model(model: Model) -> Any:
    """The model whose coefficients are reported, if inference can serve it."""
    model = innermost(model)
    if not isinstance(model, Linear | PolynomialRegression | OrdinalRegression | Differentiable):
        raise TypeError(
            f"Inference serves linear models, not {type(model).__name__}; use a bootstrap."
        )
    loss = getattr(model, "loss", Squared())
    is_quantile = isinstance(model, Linear) and isinstance(loss, Quantile | Absolute)
    if not (loss.smooth or is_quantile) or getattr(model, "l1", None) is not None:
        raise TypeError(
            "Inference needs curvature, which a kinked loss or l1 hides; use a bootstrap."
        )
    if getattr(loss, "smoothing", None) is not None:
        raise TypeError(
            "Inference needs a likelihood, which smoothed labels lack; fit with smoothing=None, or "
            "use a bootstrap."
        )
    return model


def view_of(result: Fit, data: Dataset) -> View:
    model = result.model
    params = result.params
    state = result._state
    factors: list[Factor] = []
    given = data
    while isinstance(model, Pipeline):
        factors += [factor.finite() for factor in model.absorbed(data.X).values()]
        data = model.features_and_effects(params, data)
        model = model.model
        params = params.model
    model = served_model(model)
    if isinstance(model, OrdinalRegression):
        params = model.as_linear(params, state)
        state = state and state.anchor
        model = model.linear(data.n_classes or 0)
    if isinstance(model, Linear):
        model = model.replace(fit_intercept=True) if factors else model
        view = _linear_view(model, params, state, data)
        if factors and view.response is not None:
            explained: Any = data.offset
            explained = explained if given.offset is None else explained - given.offset
            view = view.replace(response=view.response + explained[:, None])
        view = view.replace(factors=tuple(factors))
    elif isinstance(model, Differentiable):
        view = _linearised_view(model, params, data)
    else:
        view = _polynomial_view(params, state, data)
    # Firth's objective depends on which collinear columns were dropped, and on the weights' scale.
    matches = data.valid & (isinstance(model, FirthRegression) | _has_objective(view, result))
    is_other_data = result.info.converged & ~matches
    return view.replace(
        status=first_status((is_other_data, Status.INVALID_INPUT), otherwise=result.info.status)
    )


def query_rows(result: Fit, centre: Columns | None, X: Columns) -> Array:
    """New rows in the columns of the view whose centre this is."""
    model = result.model
    params = result.params
    while isinstance(model, Pipeline):
        X = model.transform(params.transforms, X)
        model = model.model
        params = params.model
    if isinstance(model, PolynomialRegression):
        return result._state.columns(X).high
    if isinstance(model, Differentiable):
        flat, unravel = ravel_trained(params)
        return jax.jacfwd(lambda flat: model.apply(unravel(flat), X))(flat)
    X = X.written_out() if isinstance(X, CodedColumns) else X
    return X.dense() if centre is None else Design(X.relative_to(centre), intercept=True).dense()


def _linear_view(model: Linear, params: Any, anchor: Any, data: Dataset) -> View:
    own = None
    if unknowns(model.loss):
        loss = fitted_loss(model.loss, params)
        own = Own(model.loss, coordinates_of(model.loss, params.own, data.X.dtype))
        model = model.replace(loss=loss)
    problem = model.problem(data)
    coef = model.stack(params)
    x = problem.from_user(coef)
    to_user = jnp.eye(len(coef), dtype=coef.dtype)
    centre = None
    if problem.centring is not None and problem.design.centre is not None:
        centre = Columns(problem.design.centre, data.X.origin)
        to_user = to_user.at[0, 1:].set(-problem.centring.columns)
        if anchor is not None:
            moved = centre.replace(values=centre.values[None]).relative_to(anchor.row)[0]
            level = anchor.level.ravel() - problem.centring.response
            x = coef.at[0].set(level + anchor.above_level.ravel() + moved @ coef[1:])
    response = None
    if data.n_classes is None and not model.loss.score_names:
        response = problem.y.reshape(len(data.y), -1) - (
            0 if problem.offset is None else problem.offset
        )
    ok = jnp.int32(Status.CONVERGED)
    return View(
        problem,
        x,
        coef,
        to_user,
        data.row_weights,
        response,
        centre,
        ok,
        model.fit_intercept,
        own=own,
    )


def _linearised_view(model: Differentiable, params: Any, data: Dataset) -> View:
    """A linear model on the scores' Jacobian, as in the method of Gauss and Newton."""
    flat, unravel = ravel_trained(params)
    if data.y.ndim > 1:
        raise ValueError("Inference for a Differentiable model takes one response.")
    weights = data.normalised_weights
    X = data.X
    if data.weight is not None:
        X = X.replace(values=replace_rows(weights == 0, X.values, weights))

    def scores_at(flat: Array) -> Array:
        return model.apply(unravel(flat), X).reshape(len(weights), -1)

    rows = RowLoss(model.loss, model.score_shape(data))
    remedy = "use a smaller model, or a bootstrap"
    check_matrix_memory("Inference would invert a {} matrix", flat.size, flat.dtype, remedy)
    shape = (len(weights), rows.n_outputs, flat.size)
    check_row_memory("The scores would have {} derivatives", shape, X, remedy, copies=3)
    jacobian = jax.jacfwd(scores_at)(flat)
    scores = add_offset(model.apply(params, X), data.offset).reshape(len(weights), -1)
    y = model.target(data)
    slopes = rows.terms(scores, y, weights).slope
    bend = jax.hessian(lambda flat: inner(slopes, scores_at(flat)))(flat)

    zeros = jnp.zeros_like(flat)[:, None]
    ridge = jnp.full_like(flat, model.l2)
    problem = LinearProblem(
        Design(jacobian[:, 0]), rows, y, weights, scores, ridge, None, data.valid
    )
    response = None
    if model.task is Task.REGRESSION and not rows.score_shape:
        response = (y if data.offset is None else y - data.offset.ravel())[:, None]
    identity = jnp.eye(len(flat), dtype=flat.dtype)
    ok = jnp.int32(Status.CONVERGED)
    view = View(problem, zeros, flat[:, None], identity, data.row_weights, response, None, ok, True)
    return view.replace(bend=bend, jacobian=jacobian if rows.n_outputs > 1 else None)


def _polynomial_view(params: Any, form: Any, data: Dataset) -> View:
    if form is None:
        raise TypeError(
            "This Fit's params were replaced, so it has no standard errors; fit it again."
        )
    columns = form.columns(data.mask_deleted_rows())
    y = exact_response(data)
    # Posed on the residuals, which doubled precision gives exactly, so the minimum is at zero.
    residuals = (y - (columns[:, :, None] * form.coef[None]).sum(axis=1)).high.reshape(data.y.shape)
    zeros = jnp.zeros_like(form.coef.high)
    design = Design(columns.high, zeros[:, 0])
    rows = RowLoss(Squared(), data.y.shape[1:])
    problem = LinearProblem(
        design, rows, residuals, data.normalised_weights, None, zeros[:, 0], None, data.valid
    )
    coef = jnp.concatenate([params.intercept[None], params.coef]).reshape(zeros.shape)
    to_user = form.basis.to_powers(Doubled.of(jnp.eye(len(zeros), dtype=zeros.dtype)), form.origin)
    heaviest = jax.tree.map(lambda part: row_at(part, jnp.argmax(data.normalised_weights))[None], y)
    response = (y - heaviest).high
    ok = jnp.int32(Status.CONVERGED)
    return View(problem, zeros, coef, to_user, data.row_weights, response, None, ok, True)


def _has_objective(view: View, result: Fit) -> Array:
    """Whether these rows give the objective that the fit reported, as its own rows would."""
    view, reported = jax.lax.stop_gradient((view, result.info.objective))
    problem = view.problem
    x = view.x
    if view.own is not None:
        saturated = view.loss.saturated(problem.y, problem.weights, jnp.ones_like(reported))
        reported += jnp.sum(saturated, where=problem.weights > 0)
    if view.bend is not None:
        reported -= problem.penalty(view.coef)
    point, sizes, _, _ = problem.evaluate(x)
    spread = (
        0
        if view.response is None
        else jnp.abs(view.response).max(where=view.weight[:, None] > 0, initial=0)
    )
    rounding = epsilon(x) * sizes.curvature * (sizes.score + spread) ** 2
    return jnp.abs(point.value - reported) <= 4 * epsilon(x) ** 0.5 * point.magnitude + rounding
