"""A fit as inference sees it: the minimiser of a loss on some well-scaled columns."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxsl.core.dataset import Columns, Dataset
from jaxsl.core.model import Task
from jaxsl.core.pytree import Pytree, static
from jaxsl.linalg.coded import CodedColumns, Factor
from jaxsl.linalg.design import Design
from jaxsl.losses.base import Loss
from jaxsl.losses.unknowns import can_be_zero, values_at

if TYPE_CHECKING:
    from jaxsl.solvers.evidence.criterion import Estimate, Hierarchy
    from jaxsl.solvers.linear.problem import LinearProblem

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

    @property
    def is_at_edge(self) -> Array:
        return can_be_zero(self.loss) & (self.coordinates == 0)

    def moved(self, du: Array) -> dict[str, Array]:
        """The parameters. One at the edge of its range is given a slope, to show who uses it."""
        inside = jnp.where(self.is_at_edge, 1, self.coordinates)
        places = self.coordinates, inside + du, inside
        values = (values_at(self.loss, place) for place in places)
        return jax.tree.map(lambda value, after, before: value + (after - before), *values)


class Prior(Pytree):
    """The smooths and random effects of a fit, and what it found for them.

    Attributes:
        groupings: their names, in the hierarchy's order.
        smooths: each one's features.
    """

    hierarchy: "Hierarchy"
    estimate: "Estimate"
    groupings: tuple[str, ...] = static()
    smooths: tuple[tuple[int, ...], ...] = static()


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
        nonlinearity: for the user's own function, which is linearised, what its curvature adds to
            the Hessian.
        jacobian: the slopes of its scores, (n, K, parameters), if a row has several.
        is_held: which coefficients are at a bound, and have a ridge that stands for it.
        has_same_objective: whether `problem` gives the objective that the fit reports.
    """

    problem: "LinearProblem"
    x: Array
    coef: Array
    to_user: Array
    weight: Array
    response: Array | None
    centre: Columns | None = None
    has_intercept: bool = static(default=True)
    status: Any = None
    factors: tuple[Factor, ...] = ()
    absorption: Absorption | None = None
    own: Own | None = None
    nonlinearity: Array | None = None
    jacobian: Array | None = None
    has_same_objective: bool = static(default=True)
    prior: Prior | None = None
    is_held: Array | None = None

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
        is_plain = self.own is None or self.loss.has_orthogonal_estimates
        return is_plain and self.problem.rows.n_outputs == 1 and not self.loss.has_cutpoints

    @property
    def has_expected_information(self) -> bool:
        return self.has_one_score or self.loss.task is Task.MULTICLASS

    def usable_rows(self) -> tuple[Array, Array]:
        return self.problem.usable(self.problem.scores(self.x))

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


class Change(NamedTuple):
    """A small change in a view's `x`, and the same in the user's terms.

    Attributes:
        own: the loss's own parameters after it, if it has any.
        centre: as in `View`.
    """

    x: Array
    coef: Array
    own: dict[str, Array] | None
    centre: Columns | None

    def applied_to(self, params: Any) -> Any:
        """For parameters with a `coef` and an `intercept`."""
        change = self.coef.reshape(-1, *params.intercept.shape)
        if len(change) > len(params.coef):
            params = params.replace(intercept=params.intercept + change[0])
        params = params.replace(coef=params.coef + change[len(change) - len(params.coef) :])
        return params if self.own is None else params.replace(own=self.own)


class Viewable:
    """A model that inference can serve."""

    # Whether its view is the model itself, and not a linearisation.
    is_linear: ClassVar[bool] = True

    def view(self, params: Any, state: Any, data: Dataset) -> View:
        """The fit with these `params` and `state`, on the rows that it was fitted to."""
        raise NotImplementedError

    def view_rows(self, params: Any, state: Any, centre: Columns | None, X: Columns) -> Array:
        """New rows in the columns of the view whose centre this is. By default, X's own."""
        X = X.written_out() if isinstance(X, CodedColumns) else X
        return (
            X.dense() if centre is None else Design(X.relative_to(centre), intercept=True).dense()
        )

    def moved(self, params: Any, state: Any, change: Change) -> tuple[Any, Any]:
        """The parameters and state after a change in the view."""
        raise NotImplementedError
